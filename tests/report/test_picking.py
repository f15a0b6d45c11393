import json

import pytest

from streampack import load_config, show_samples
from streampack.errors import ConfigError
from tests.catalog.test_raw import command
from tests.support import make_config
from tests.write.support import chat, convert, save


@pytest.fixture
def shards(tmp_path):
    texts = [{"text": "x" * length} for length in (3, 30, 1, 12, 20, 2)]
    paths = [save(tmp_path / "a.jsonl", texts), save(tmp_path / "b.jsonl", [chat("Q", "A", "R", "\x1b")])]
    convert(paths, tmp_path / "shards", max_shard_samples=2, train_on="each")
    return tmp_path / "shards"


def keys(*given, **options):
    return [sample.key for sample in show_samples(*given, **options)]


def test_samples_are_picked_first_longest_at_random_or_by_key(shards):
    assert keys(shards, 2) == ["1-000000001", "1-000000002"]
    assert keys(shards, 3, pick="longest") == ["1-000000002", "1-000000005", "1-000000004"]
    drawn = [
        keys(load_config(make_config(shards), [f"data.seed={seed}"]), 99, pick="random") for seed in (0, 0, 1)
    ]
    assert drawn[0] == drawn[1] != drawn[2] and sorted(drawn[0]) == sorted(drawn[2]) == keys(shards, 99)
    assert keys(shards, keys=["2-000000001", "1-000000003"]) == [
        "2-000000001#1",
        "2-000000001#2",
        "1-000000003",
    ]
    assert str(show_samples(shards, keys="2-000000001#2")[0]).endswith("<|assistant|>[[\\x1b<|end|>]]")
    with pytest.raises(ConfigError, match="No sample has the key 'x'"):
        show_samples(shards, keys="x")
    with pytest.raises(ConfigError, match="Did you mean 'longest'"):
        show_samples(shards, pick="longst")


def test_the_command_picks_too_and_counts_each_input(shards, capsys):
    assert "1-000000002 (" in command(capsys, "inspect", shards, "--pick", "longest")
    assert "1-000000004 (" in command(capsys, "inspect", shards, "--key", "1-000000004")
    inputs = json.loads(command(capsys, "inspect", shards, "--json"))["dataset"]["inputs"]
    assert [list(each.values())[1:] for each in inputs] == [[6, 74, 68], [1, 18, 4]]
    assert "Input files" in command(capsys, "inspect", shards)


def test_other_packers_are_shown_only_where_one_would_gain(shards, capsys):
    assert "Other algorithms" not in command(capsys, "inspect", shards, "--width", 128)
    assert "Other algorithms" in command(
        capsys, "inspect", shards, "--width", 128, "packing.packing_buffer_size=null"
    )
