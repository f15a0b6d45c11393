"""A raw folder that gains files: each is tokenised alone, and joins a resumed run."""

import itertools
import json
import shutil

import pytest

from streampack import PackedLoader
from streampack.catalog import by_file, raw, raw_options, unit_cache
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, StateError
from tests.catalog.raw_text import documents, put, shards_in, text_config, texts_of
from tests.support import keys_of, run_epoch

WAYS = {"plain": {}, "shuffled": {"shuffle": True}, "compressed": {"compress": "zstd"}, "together": {}}


def config_of(way, folder, cache):
    config = text_config(folder, cache, **WAYS[way])
    if way == "together":
        config["prepare"]["shuffle"], config["data"]["shuffle"] = True, False
    return config


@pytest.fixture
def folder(tmp_path):
    for name in "bdf":
        put(tmp_path / "text" / f"{name}.jsonl", documents(name, 40))
    return tmp_path / "text"


def resumed(config, state, **options):
    loader = PackedLoader(config)
    loader.load_state_dict(json.loads(json.dumps(state)), **options)
    return loader


@pytest.mark.parametrize("names", ["gh", "ca"])
@pytest.mark.parametrize("way", WAYS)
def test_new_files_join_a_resumed_run_wherever_they_sort(folder, tmp_path, monkeypatch, way, names):
    monkeypatch.setattr(raw_options, "_UNSHUFFLED_BYTES", 4000)  # between a file and the folder
    config = config_of(way, folder, tmp_path / "cache")
    loader = PackedLoader(config)
    read = texts_of(itertools.islice(loader, 3))
    for name in names:
        state, before = loader.state_dict(), shards_in(tmp_path / "cache")
        put(folder / f"{name}.jsonl", documents(name, 40))
        with pytest.raises(StateError, match="more shards"):
            resumed(config, state)
        loader = resumed(config, state, allow_changes=True)
        read += texts_of(itertools.islice(loader, 3))
        after = shards_in(tmp_path / "cache")
        assert before.items() < after.items() and (way == "together" or len(after) == len(before) + 1)
    elsewhere = resumed(config_of(way, folder, tmp_path / "empty"), loader.state_dict())
    assert (rest := texts_of(loader)) == texts_of(elsewhere)
    assert sorted(read + rest) == sorted(text for name in "bdf" + names for text in documents(name, 40))
    assert sorted(texts_of(loader)) == sorted(read + rest)


def test_many_tiny_files_mention_the_quicker_way(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(by_file, "_MANY_FILES", 2)
    PackedLoader(config := text_config(folder, tmp_path / "cache"))
    assert "3 files are so small" in capsys.readouterr().err
    put(folder / "a.jsonl", documents("a", 40))
    PackedLoader(config)
    assert "so small" not in capsys.readouterr().err


def test_files_are_shuffled_together_if_the_loader_does_not_mix_them_and_the_cost_is_said(
    folder, tmp_path, capsys
):
    config = text_config(folder, tmp_path / "cache", shuffle=True)
    config["data"]["open_shards"] = 1
    assert {text[0] for text in texts_of(PackedLoader(config))[:30]} == set("bdf")
    assert "a new file will have all the others tokenised again" in capsys.readouterr().err


def test_a_validation_loader_in_a_fixed_order_shares_the_files_that_training_shuffled(folder, tmp_path):
    config = text_config(folder, tmp_path / "cache", shuffle=True)
    config["data"]["holdout"] = 0.3
    trained, before = texts_of(PackedLoader(config)), shards_in(tmp_path / "cache")
    config["data"] |= {"split": "validation", "shuffle": False}
    assert len({*trained, *texts_of(PackedLoader(config))}) == 120 and shards_in(tmp_path / "cache") == before


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_new_file_may_have_the_name_and_the_size_of_an_old_one(tmp_path, is_lazy):
    put(tmp_path / "days" / "2" / "log.jsonl", documents("b", 40))
    config = text_config(tmp_path / "days" / "*" / "log.jsonl", tmp_path / "cache", lazy=is_lazy)
    read = texts_of(itertools.islice(loader := PackedLoader(config), 3))
    put(tmp_path / "days" / "1" / "log.jsonl", documents("a", 40))
    read += texts_of(resumed(config, loader.state_dict(), allow_changes=True))
    assert sorted(read) == sorted(documents("a", 40) + documents("b", 40))


def test_a_new_run_is_the_same_whatever_was_prepared_before_and_keys_count_the_files(folder, tmp_path):
    PackedLoader(config := text_config(folder, tmp_path / "cache"))
    put(folder / "a.jsonl", documents("a", 40))
    assert run_epoch(PackedLoader(config)) == run_epoch(PackedLoader(text_config(folder, tmp_path / "empty")))
    batches = list(PackedLoader(config))
    expected = {
        f"{number}-{at:09d}": text
        for number, name in enumerate("abdf", 1)
        for at, text in enumerate(documents(name, 40), 1)
    }
    assert dict(zip(keys_of(batches), texts_of(batches), strict=True)) == expected
    config["data"]["exclude"] = ["2-000000007", batches[0].sample_ids[0]]
    assert set(expected) - set(keys_of(PackedLoader(config))) == {"2-000000007", batches[0].keys[0]}


@pytest.mark.parametrize("way", ["plain", "together"])
@pytest.mark.parametrize("harm", ["edited", "removed"])
def test_an_old_file_must_stay_as_it_was(folder, tmp_path, way, harm):
    loader = PackedLoader(config := config_of(way, folder, tmp_path / "cache"))
    next(iter(loader))
    path = folder / "d.jsonl"
    path.unlink() if harm == "removed" else path.write_text(path.read_text().replace("d 7", "x 7"))
    with pytest.raises(StateError, match="its files changed"):
        resumed(config, loader.state_dict(), allow_changes=True)


def test_a_state_that_lists_no_files_resumes_and_takes_new_ones(folder, tmp_path, monkeypatch):
    """Releases wrote all files of a folder together, and saved only the recipe."""
    config = text_config(folder, tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(raw.RawSource, "is_one_file", lambda _: True)
        read = texts_of(itertools.islice(loader := PackedLoader(config), 3))
    state, rest = loader.state_dict(), texts_of(loader)
    assert texts_of(resumed(text_config(folder, tmp_path / "empty"), state)) == rest
    put(folder / "a.jsonl", documents("a", 40))
    assert sorted(texts_of(resumed(config, state, allow_changes=True))) == sorted(rest + documents("a", 40))
    assert len(read + rest) == 120
    with pytest.raises(StateError, match="resume once without them"):
        resumed(text_config(folder, tmp_path / "other"), state, allow_changes=True)


def test_sample_ids_of_files_that_were_written_together_keep_their_meaning(folder, tmp_path):
    (tmp_path / "leaked.txt").write_text("text/shard-000000.tar#41\n")
    config = text_config(folder, tmp_path / "cache")
    config["data"]["exclude"] = str(tmp_path / "leaked.txt")
    read = texts_of(PackedLoader(config))
    assert len(read) == 119 and documents("d", 40)[1] not in read


def test_files_that_are_prepared_apart_are_judged_together(folder, tmp_path):
    (folder / "empty.jsonl").write_text("")
    (folder / "bad.jsonl").write_text("{oops\n")
    (folder / "scored.jsonl").write_text('{"text": "good", "grade": 1}\n')
    shutil.copytree(folder, folder.parent / "copy")
    config = text_config(folder.parent / "[tc]*/*.jsonl", tmp_path / "kept", on_error="skip")
    config["prepare"]["index_columns"] = ["grade"]
    assert len(keys_of(PackedLoader(config))) == 242
    config["data"]["sources"] = [{"path": str(folder), "where": "grade is not null"}]
    assert texts_of(PackedLoader(config)) == ["good"]
    with pytest.raises(ConfigError, match=r"'grad', but no record has a value there. Did you mean"):
        PackedLoader(text_config(folder, tmp_path / "kept", on_error="skip", index_columns=["grad"]))
    with pytest.raises(InputError, match=r"All 1 records were rejected; the first at .*bad\.jsonl, line 1"):
        PackedLoader(text_config(folder / "[be]?[dp]*.jsonl", tmp_path / "kept", on_error="skip"))


def test_only_some_files_may_weigh_their_messages(tmp_path):
    for name, further in {"a": {}, "b": {"weight": 0.5}}.items():
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": name, **further}]
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"messages": messages}))
    (batch,) = PackedLoader(text_config(tmp_path / "*.jsonl", tmp_path / "cache"))
    _, targets, weights = batch.loss_targets()
    by_token = dict(zip(targets.tolist(), (weights * batch.loss_divisor).tolist(), strict=True))
    assert (by_token[ord("a")], by_token[ord("b")]) == (1, 0.5)


def test_a_long_preparation_mentions_lazy(folder, tmp_path, monkeypatch, capsys):
    PackedLoader(text_config(folder, tmp_path / "first"))
    assert "lazy" not in capsys.readouterr().err.replace(str(tmp_path), "")
    monkeypatch.setattr(raw, "_LONG_SECONDS", 0)
    PackedLoader(text_config(folder, tmp_path / "second"))
    assert "prepare.lazy" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", [False, True])
def test_several_processes_prepare_the_same_shards(folder, tmp_path, monkeypatch, is_lazy):
    monkeypatch.setattr(by_file, "_POOL_BYTES", 0)
    monkeypatch.setattr(unit_cache, "_FEW_UNITS", 0)
    for name in "xyz":
        put(folder / f"{name}.jsonl", documents(name, 5))
    config = text_config(folder, tmp_path / "ahead", lazy=is_lazy)
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match="0"):
        main(["prepare", str(tmp_path / "config.yaml"), "--processes", "2"])
    shards = shards_in(tmp_path / "ahead")
    expected = run_epoch(PackedLoader(text_config(folder, tmp_path / "alone", lazy=is_lazy)))
    assert run_epoch(PackedLoader(config)) == expected and shards_in(tmp_path / "ahead") == shards
