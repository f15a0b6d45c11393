import json

import numpy as np
import pytest

from streampack import PackedLoader, ShardWriter, load_config, show_samples
from streampack.errors import ConfigError
from streampack.formats.manifest import TokenizerInfo
from streampack.records.tokenizers.tokenizer import ByteTokenizer
from streampack.report.report import make_report
from streampack.report.samples import cut_stretches
from streampack.report.target import open_target
from tests.catalog.test_raw import command
from tests.support import (
    COMPRESSIONS,
    make_config,
    make_samples,
    random_lengths,
    write_dataset,
    write_lengths,
)
from tests.write.support import chat, convert, save


def show(folder, count, *overrides, width=None, **options):
    return make_report(open_target(str(folder), overrides, width), overview=False, show=count, **options)


def stretches(sample):
    return [(stretch.text, stretch.trained) for stretch in sample.stretches]


@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_the_marks_on_a_steps_ids_are_the_loaders_labels(tmp_path, compress):
    write_lengths(tmp_path, random_lengths(9, 100), compress=compress)
    config = make_config(tmp_path, packing={"overlong": "split"}, loader={"batch_size": 20})
    (batch,) = PackedLoader(config)
    report = show(tmp_path, 99, "packing.overlong=split", "loader.batch_size=20", width=64, step=0)
    rows = batch.samples()
    assert len(report.samples) > 9 and "name no tokenizer" in report.notes[0]
    for sample, ids, labels in zip(report.samples, rows["input_ids"], rows["labels"], strict=True):
        shown = [(int(token), trained) for text, trained in stretches(sample) for token in text.split()]
        assert shown == list(zip(ids.tolist(), (labels != -100).tolist(), strict=True))


def test_each_source_of_a_blend_is_shown_in_turn(tmp_path):
    write_dataset(tmp_path / "a", [make_samples([3], "a"), make_samples([3, 3], "b")])
    write_dataset(tmp_path / "c", [make_samples([3], "c")])
    sources = f"data.sources=[{{path: {tmp_path}/a, weight: 1}}, {{path: {tmp_path}/c, weight: 1}}]"
    assert [sample.key for sample in show(tmp_path, 9, sources).samples] == ["a0", "c0", "b0", "b1"]


def test_a_character_is_not_cut_in_two():
    ids = np.frombuffer("日本 ok".encode(), np.uint8)
    parts = cut_stretches(ids, np.array([0, 1, 1, 1, 1, 1, 0, 1, 1], bool), ByteTokenizer())
    assert [(part.text, part.trained) for part in parts] == [("日本", True), (" ", False), ("ok", True)]


def test_a_tokenizer_that_drops_leading_spaces_loses_none(tmp_path):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = {word: number for number, word in enumerate(["<unk>", "</s>", "▁red", "▁green", "▁blue"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(
        tmp_path / "t"
    )
    with ShardWriter(tmp_path / "data", str(tmp_path / "t")) as writer:
        writer.write({"input_ids": [2, 3, 4, 2], "loss_mask": [0, 0, 1, 1]})
    assert stretches(show(tmp_path / "data", 1).samples[0]) == [("red green", False), (" blue red", True)]


def test_a_tokenizer_that_does_not_fit_never_decodes(tmp_path):
    sample = {"__key__": "k", "input_ids": np.array([104, 105, 900])}
    write_dataset(tmp_path / "changed", [[sample]], tokenizer=TokenizerInfo("bytes", "other", 1000))
    report = show(tmp_path / "changed", 1)
    assert stretches(report.samples[0]) == [("104", False), ("105 900", True)]
    assert "another vocabulary" in report.notes[0]
    write_dataset(tmp_path / "unnamed", [[sample]])
    with pytest.raises(ConfigError, match="266 tokens, but the shards hold id 900"):
        show(tmp_path / "unnamed", 1, tokenizer="bytes")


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
    assert [list(totals.values())[1:] for totals in inputs] == [[6, 74, 68], [1, 18, 4]]
    assert "Input files" in command(capsys, "inspect", shards)


def test_other_packers_are_shown_only_where_one_would_gain(shards, capsys):
    assert "Other algorithms" not in command(capsys, "inspect", shards, "--width", 128)
    assert "Other algorithms" in command(
        capsys, "inspect", shards, "--width", 128, "packing.packing_buffer_size=null"
    )
