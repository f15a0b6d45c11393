"""Raw files that are tokenised as they are read."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
from collections import Counter

import pytest

from streampack import PackedLoader, register_shape
from streampack.base.locks import acquire_lock
from streampack.catalog import lazy, unit_cache, units
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, StateError, StreampackWarning
from streampack.formats.tar.source import TarShard
from streampack.loader.feed.schedule import Schedule
from streampack.records.shapes.adapters import CUSTOM_SHAPES
from tests.catalog.raw_text import END, documents, pieces_of, put, shards_in, text_config, texts_of
from tests.support import endlessly, keys_of, run_epoch, snapshot, write_lengths

NAMES = {"a": "a.jsonl", "b": "b.parquet", "c": "c.jsonl.gz", "d": "d.jsonl"}
TEXTS = [text for name in NAMES for text in documents(name, 120)]


@pytest.fixture(autouse=True)
def _small_units(monkeypatch):
    monkeypatch.setattr(units, "_HEAD_BYTES", 256)
    monkeypatch.setattr(units, "_UNITS_A_FILE", 5)
    monkeypatch.setattr(units, "SMALL_BYTES", 512)
    monkeypatch.setattr(lazy, "SMALL_BYTES", 512)
    monkeypatch.setattr("streampack.plan.stream._FIRST_LAZY_SLOTS", 1)


@pytest.fixture
def folder(tmp_path):
    for name, file in NAMES.items():
        put(tmp_path / "text" / file, documents(name, 120), **{"row_group_size": 50} if name == "b" else {})
    return tmp_path / "text"


@pytest.fixture
def config(folder, tmp_path):
    return text_config(folder, tmp_path / "cache", lazy=True) | {"loader": {"global_batch_size": 4}}


def with_cache(config, name):
    return config | {"storage": {"cache_dir": f"{config['storage']['cache_dir']}-{name}"}}


def resumed(config, state, allow_changes=False, **place):
    loader = PackedLoader(config, **place)
    loader.load_state_dict(json.loads(json.dumps(state)), allow_changes=allow_changes)
    return loader


@pytest.fixture
def written(monkeypatch):
    """Each unit that this process has begun to write."""
    spans, write = [], unit_cache.write_dataset

    def watched(inputs, *more, **options):
        spans.append((inputs[0].short_name, inputs[0].span.start if inputs[0].span else 0))
        return write(inputs, *more, **options)

    monkeypatch.setattr(unit_cache, "write_dataset", watched)
    return spans


def test_a_pass_has_each_record_once_mixes_the_files_and_is_written_once(config, written):
    loader = PackedLoader(config)
    assert len(written) == 4
    first, second = list(loader), texts_of(loader)
    assert sorted(texts_of(first)) == sorted(second) == sorted(TEXTS) and texts_of(first) != second
    assert len(set(keys_of(first))) == len(TEXTS) and {text[0] for text in texts_of(first[:2])} == set(NAMES)
    assert len(written) == len(set(written)) > 15
    written.clear()
    assert run_epoch(PackedLoader(config)) == list(map(snapshot, first)) and not written


@pytest.mark.parametrize("file", ["a.txt", "a.parquet", "a.txt.gz"])
def test_without_a_shuffle_the_records_keep_their_order(tmp_path, file):
    put(tmp_path / file, texts := [f"{text}!" for text in documents("a", 150, 40)])
    config = text_config(tmp_path / file, tmp_path / "cache", lazy=True)
    config["data"]["shuffle"], config["packing"]["packing_buffer_size"] = False, None
    config["loader"] = {"batch_size": 50}
    config["packing"]["max_input_seq_length"] = 256
    assert texts_of(PackedLoader(config)) == texts and len(shards_in(tmp_path / "cache")) > 1


@pytest.mark.parametrize("layout", ["array", "utf-16", "crlf", "long lines", "no last break"])
def test_a_file_is_cut_only_between_records(tmp_path, layout):
    texts = documents("a", 6, 400) if layout == "long lines" else documents("a", 60)
    records = [{"text": text} for text in texts]
    text = json.dumps(records, indent=1) if layout == "array" else "\n".join(map(json.dumps, records))
    text = text.replace("\n", "\r\n\r\n") if layout == "crlf" else text
    (tmp_path / "a.json").write_bytes(text.encode("utf-16" if layout == "utf-16" else "utf-8"))
    config = text_config(tmp_path / "a.json", tmp_path / "cache", 1024, lazy=True)
    assert sorted(texts_of(PackedLoader(config))) == sorted(texts)


PACKINGS = {
    "tight": {},
    "split": {"overlong": "split", "max_input_seq_length": 32, "overlap": 1},
    "wrapped": {"algorithm": "wrapped"},
    "joined": {"algorithm": "wrapped", "document_masking": False, "overlap": 1},
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_it_resumes_at_every_step_and_goes_on_at_any_width(config, packing):
    config["packing"] |= PACKINGS[packing]
    config["loader"] = {"batch_size": 1024 // config["packing"]["max_input_seq_length"] - 1}
    loader, other = PackedLoader(config), PackedLoader(config)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    if packing in ("wrapped", "joined"):
        assert all(batch.num_tokens == batch.input_ids.numel() for batch in batches[:-1])
    if packing in ("tight", "wrapped"):
        wider = PackedLoader(config | {"packing": config["packing"] | {"max_input_seq_length": 200}})
        expected = Counter(itertools.chain(*([*text.encode(), END] for text in TEXTS)))
    for step, state in enumerate(states[:-1]):
        other.load_state_dict(json.loads(json.dumps(state)))
        assert other.state_dict() == state and run_epoch(other) == list(map(snapshot, batches[step:]))
        if packing in ("tight", "wrapped"):
            wider.load_state_dict(state, allow_changes=True)
            assert Counter(itertools.chain(*pieces_of([*batches[:step], *wider]))) == expected


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_later_pass_reads_no_lengths_again_and_is_that_of_a_new_process(config, packing, monkeypatch):
    """Its waves number the units otherwise, and the pieces that are kept of split samples name their unit."""
    config["packing"] |= PACKINGS[packing]
    loader, other = PackedLoader(config), PackedLoader(config)
    run_epoch(loader)
    other.load_state_dict(loader.state_dict())
    expected = run_epoch(other)
    monkeypatch.setattr(TarShard, "lengths", lambda _: pytest.fail("it reads an index again"))
    assert run_epoch(loader) == expected


def test_the_first_batch_waits_for_no_unit_that_only_later_batches_need(config, monkeypatch):
    config["loader"] = {"batch_size": 2}
    loader, planned, task = PackedLoader(config), [], Schedule.task
    monkeypatch.setattr(Schedule, "task", lambda *arguments: planned.append(arguments) or task(*arguments))
    next(batches := iter(loader))
    assert len(planned) == 1
    assert len(list(batches)) > 10


def test_a_resume_on_other_ranks_with_an_empty_cache_tokenises_only_what_is_open_or_unread(config, written):
    loader = PackedLoader(config)
    read = texts_of(itertools.islice(loader, 20))
    state, rest = loader.state_dict(), list(loader)
    everything = set(written)
    written.clear()
    ranks = [list(resumed(with_cache(config, "empty"), state, rank=at, world_size=2)) for at in range(2)]
    assert [sorted(texts_of(step)) for step in zip(*ranks, strict=True)] == [
        sorted(texts_of([batch])) for batch in rest
    ]
    assert len(read) > 0.6 * len(TEXTS) and len(written) == len(set(written)) < 0.7 * len(everything)


def test_selections_and_blends(config, folder, tmp_path):
    config["prepare"]["index_columns"] = ["score"]
    config["data"] = {"sources": [{"path": str(folder), "where": "score < 3"}], "holdout": 0.2}
    batches = list(PackedLoader(config))
    held = texts_of(PackedLoader(config | {"data": config["data"] | {"split": "validation"}}))
    assert sorted(texts_of(batches) + held) == sorted(each for each in TEXTS if int(each.split()[1]) % 4 < 3)
    eager = config | {"prepare": config["prepare"] | {"lazy": False}}
    assert sorted(texts_of(PackedLoader(eager))) == sorted(texts_of(batches))
    config["data"]["exclude"] = list(batches[9].sample_ids)
    assert sorted(texts_of(PackedLoader(config))) == sorted(texts_of(batches[:9] + batches[10:]))

    write_lengths(tmp_path / "shards", [30] * 50)
    sources = [{"path": str(folder), "weight": 3}, {"path": str(tmp_path / "shards"), "weight": 1}]
    loader = PackedLoader(config | {"data": {"sources": sources}})
    list(itertools.islice(endlessly(loader), 60))
    consumed = loader.stats.consumed
    assert consumed["text"].tokens / consumed["shards"].tokens == pytest.approx(3, abs=0.1)
    bare = PackedLoader(config | {"data": {"sources": [str(folder), str(tmp_path / "shards")]}})
    assert len(keys := keys_of(bare)) == len(set(keys)) == len(TEXTS) + 50


def test_what_needs_totals_says_so(config, folder, tmp_path, capsys):
    loader = PackedLoader(config)
    for count in (len, lambda each: each.count_steps(0), PackedLoader.count_steps_left):
        with pytest.raises(TypeError, match=r"Counting steps needs all .* prepare\.lazy"):
            count(loader)
    assert "as it is read" in repr(loader)
    for data in (
        {"sources": [{"path": str(folder), "passes": 0.5}]},
        {"sources": str(folder), "exclude": "1-1"},
    ):
        with pytest.raises(ConfigError, match="needs all of the data tokenised"):
            PackedLoader(config | {"data": data})
    with pytest.raises(ConfigError, match="no samples to train on"):
        sources = [{"path": str(folder), "where": "length > 999", "weight": 1}]
        next(iter(PackedLoader(config | {"data": {"sources": sources, "epoch_tokens": 100}})))
    (path := tmp_path / "config.yaml").write_text(json.dumps(with_cache(config, "filled")))
    for command, code in (("inspect", 1), ("plan", 1), ("prepare", 0)):
        with pytest.raises(SystemExit) as exit:
            main([command, str(path)])
        assert exit.value.code == code and ("needs all of the data" in capsys.readouterr().err) == code
    assert len(shards_in(tmp_path / "cache-filled")) == len(shards_in(tmp_path / "cache"))


def test_inspect_names_and_shows_the_samples_of_a_step(config, tmp_path, capsys):
    def inspect(*arguments):
        with pytest.raises(SystemExit):
            main(["inspect", str(tmp_path / "config.yaml"), "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        return json.loads(printed.out) if printed.out else printed.err

    def texts_in(report):
        texts = ("".join(part["text"] for part in each["stretches"]) for each in report["samples"])
        return [text.rpartition("<|")[0] for text in texts]

    loader = PackedLoader(config)
    batch = list(itertools.islice(loader, 4))[2]
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    (tmp_path / "config.yaml").write_text(json.dumps(with_cache(config, "empty")))
    report = inspect("--state", tmp_path / "state.json", "--step", 2, "--show", 999)
    listed = [(each["id"], each["key"]) for each in report["step"]["records"]]
    assert listed == list(zip(batch.sample_ids, batch.keys, strict=True))
    assert texts_in(report) == texts_of([batch])
    assert texts_in(inspect("--key", batch.sample_ids[1])) == texts_of([batch])[1:2]
    assert texts_in(inspect("--show", 20)) == TEXTS[:20]
    for arguments in (("--pick", "random"), ("--pick", "longest"), ("--key", batch.keys[0])):
        assert "needs all of the data tokenised" in inspect(*arguments)


def test_the_first_start_names_the_files_that_are_passed_over(config, folder, capsys):
    (folder / "code.bin").write_bytes(bytes(8))
    for is_first in (True, False):
        PackedLoader(config).close()
        assert ("passed over (1): code.bin" in capsys.readouterr().err) == is_first


def test_a_late_bad_record_has_its_place_and_the_run_can_go_on_by_skipping_it(config, folder):
    lines = (folder / "d.jsonl").read_text().splitlines()
    (folder / "d.jsonl").write_text("\n".join([*lines[:100], "{oops", *lines[100:]]))
    loader, read = PackedLoader(config), []
    with pytest.raises(InputError, match=r"d\.jsonl, line 101: it is not valid JSON.*on_error"):
        for batch in loader:
            read += texts_of([batch])
    skipping = config | {"prepare": config["prepare"] | {"on_error": "skip"}}
    with pytest.warns(StreampackWarning, match=r"set aside.*d\.jsonl, line \d+ after byte"):
        read += texts_of(loader := resumed(skipping, loader.state_dict()))
    assert sorted(read) == sorted(TEXTS) and loader.stats.as_dict()["rejected_records"] == 1
    with pytest.raises(InputError, match=r"d\.jsonl, line"):  # whatever the cache holds
        list(PackedLoader(config))


def test_the_sample_is_checked_at_the_start_and_later_records_must_be_like_it(config, folder, monkeypatch):
    with pytest.raises(ConfigError, match="longer than"):
        PackedLoader(config | {"packing": {"max_input_seq_length": 16}})
    cutting = PackedLoader(config | {"packing": {"max_input_seq_length": 32, "overlong": "drop"}})
    assert len(keys_of(cutting)) + cutting.stats.overlong.dropped == len(TEXTS) > cutting.stats.samples
    with open(folder / "d.jsonl", "a") as file:
        file.write('{"text": "late", "id": 5}\n')
    with pytest.raises(ConfigError, match=r"d\.jsonl has 'json', which the records that were sampled"):
        list(PackedLoader(config))
    monkeypatch.setitem(CUSTOM_SHAPES, "timed", None)
    del CUSTOM_SHAPES["timed"]
    register_shape("timed", ["text"])(lambda record: {"text": record["text"] + str(os.getpid())})
    with pytest.raises(ConfigError, match=r"'timed'.* uses more than its own code"):
        PackedLoader(config)


@pytest.mark.parametrize("name", ["0", "z"])
def test_a_new_file_is_tokenised_alone_and_joins_a_resumed_run(config, folder, written, name):
    list(PackedLoader(config))
    read = texts_of(itertools.islice(loader := PackedLoader(config), 10))
    put(folder / f"{name}.jsonl", documents(name, 120))
    written.clear()
    with pytest.raises(StateError, match="more shards"):
        resumed(config, loader.state_dict())
    read += texts_of(itertools.islice(loader := resumed(config, loader.state_dict(), True), 10))
    read += texts_of(resumed(config, loader.state_dict()))
    assert sorted(read) == sorted(TEXTS + documents(name, 120))
    assert {file for file, _ in written} == {f"{name}.jsonl"}


def test_moved_files_resume_and_changed_ones_do_not(config, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "_TAIL_BYTES", 8)
    next(iter(loader := PackedLoader(config)))
    state, rest = loader.state_dict(), run_epoch(loader)
    moved = config | {"data": {"sources": str(shutil.copytree(folder, tmp_path / "moved"))}}
    assert run_epoch(resumed(moved, state)) == rest
    running, text = PackedLoader(with_cache(config, "running")), (folder / "a.jsonl").read_text()
    (folder / "a.jsonl").write_text(text.replace("a 1 ", "x 1 "))
    with pytest.raises(StateError, match="give other samples than when the state was saved"):
        resumed(config, state, True)
    with pytest.raises(InputError, match=r"a\.jsonl has changed since the run began"):
        list(running)
    (folder / "a.jsonl").write_text(text + '{"text": "more"}\n')
    with pytest.raises(StateError, match="its files changed"):
        resumed(config, state, True)


def hold(path, is_held):
    lock = acquire_lock(path, 0)  # noqa: F841
    is_held.set()
    signal.pause()


def test_a_unit_that_another_process_holds_is_left_to_it_until_it_dies(config, written, monkeypatch):
    expected = run_epoch(PackedLoader(with_cache(config, "calm")))
    written.clear()
    loader, context = PackedLoader(config), multiprocessing.get_context("fork")
    (source,) = loader.feed._planner.catalog.lazy
    file, span = unit = source.units[3]
    is_held = context.Event()
    holder = context.Process(target=hold, args=(source.cache.folder_of(unit) + ".write", is_held))
    holder.start()
    is_held.wait()

    def kill_the_holder_once_it_is_waited_for(path, patience):
        if patience and holder.is_alive():
            assert (file.input.short_name, span.start) not in written
            holder.kill()
        return acquire_lock(path, patience)

    monkeypatch.setattr(unit_cache, "acquire_lock", kill_the_holder_once_it_is_waited_for)
    try:
        assert run_epoch(loader) == expected and len(written) == len(set(written))
        holder.join(5)
        assert holder.exitcode == -signal.SIGKILL
    finally:
        holder.kill()
