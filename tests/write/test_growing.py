"""Appending to a dataset, and writing one from a job array."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import warnings
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from streampack import PackedLoader, ShardWriter
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, ShardError, StorageError
from streampack.formats.tar.reindex import reindex
from streampack.storage import lock
from streampack.storage.files import Storage
from streampack.write.job_array import ArrayTask, merge
from tests.formats.tar.tars import token_members, write_tar
from tests.support import keys_of, make_config, make_samples
from tests.write.support import (
    chat,
    column_in,
    convert,
    digests_in,
    files_of,
    keys_in,
    problems_in,
    save,
    shards_in,
)

SMALL = {"max_shard_samples": 2}


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        save(Path(f"{name}.jsonl"), [{"text": f"{name}{n}", "n": n} for n in range(3)])


@pytest.fixture(params=["local", "remote"])
def out(request, tmp_path):
    return "out" if request.param == "local" else f"memory://{tmp_path.name}/out"


def keys(*inputs, records=3):
    return [f"{number}-{record:09d}" for number in inputs for record in range(1, records + 1)]


def contents(folder):
    return {name: Storage().read(f"{folder}/{name}") for name in Storage().list(folder, recursive=True)}


def command(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    return stop.value.code, "".join(capsys.readouterr())


def killed_at(fatal, function):
    """Runs it in a process that dies after that many renames. Returns whether it did."""

    def run():
        calls, replace = itertools.count(1), os.replace

        def replace_then_die(*names):
            replace(*names)
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = replace_then_die
        function()

    process = multiprocessing.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def test_an_append_adds_shards_at_the_end_while_a_job_reads_the_old_ones(out):
    convert("a.jsonl", out, append=True, index_columns="n", **SMALL)
    before, running = contents(out), PackedLoader(make_config(out))
    del before["manifest.json"]
    convert(["b.jsonl", "c.jsonl"], out, append=True, index_columns="n", **SMALL)
    whole = convert(["a.jsonl", "b.jsonl", "c.jsonl"], "whole", index_columns="n").manifest
    assert contents(out).items() > before.items() and sorted(keys_of(running)) == keys(1)
    assert keys_in(out) == keys(1, 2, 3) and column_in(out, "n") == [0, 1, 2] * 3
    assert sorted(keys_of(PackedLoader(make_config(out)))) == keys(1, 2, 3) and not problems_in(out)
    last = shards_in(out)[-1]
    assert last.info == whole.info and last.origin("3-000000002") == "c.jsonl, record 2"
    assert not any(name.startswith(".") for name in contents(out))


def test_programs_and_files_append_to_each_other_with_keys_of_their_own():
    with ShardWriter("out", "bytes") as writer:
        writer.write_all([{"text": "x"}, {"__key__": "3-000000001", "text": "y"}])
    convert("a.jsonl", "out", append=True)
    with ShardWriter("out", "bytes", append=True) as writer:
        writer.write({"text": "z"})
    assert keys_in("out") == ["1-000000001", "3-000000001", *keys(4), "5-000000001"]
    origins = list(map(shards_in("out")[0].origin, keys_in("out")))
    assert origins == [None, None, *(f"a.jsonl, record {n}" for n in (1, 2, 3)), None]
    assert writer.manifest.info["written"] == writer.manifest.samples == 6


def test_shards_that_are_appended_to_foreign_ones_stay_last_when_indexed():
    write_tar(Path("out/z.tar"), token_members(make_samples([3])))
    with pytest.raises(InputError, match="run `streampack index` on it first"):
        ShardWriter("out", append=True)
    reindex("out", Storage(), field_map={})
    with ShardWriter("out", append=True) as writer:
        writer.write({"input_ids": [1, 2]})
    assert reindex("out", Storage(), field_map={})[0].manifest == writer.manifest
    assert keys_in("out") == ["s0", "2-000000001"]


def test_the_rejects_of_all_appends_are_kept(capsys):
    for name in "xy":
        save(Path(f"{name}.jsonl"), [{"text": name}, {"wrong": name}])
    for name in "xay":
        code, output = command(
            f"write {name}.jsonl --out out --tokenizer bytes --append --on-error skip", capsys
        )
    assert (
        code == 0 and "2 read, 1 written, 1 rejected" in output and "in all   3 shards, 5 samples" in output
    )
    lines = map(json.loads, Path("out/rejects.jsonl").read_text().splitlines())
    assert [line["key"] for line in lines] == ["1-000000002", "3-000000002"]
    assert shards_in("out")[0].info["rejected"] == 2


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (
            [{"input_ids": [1], "n": 1}],
            {"tokenizer": None},
            "written with the tokenizer bytes .* no tokenizer",
        ),
        ([{"text": "x"}], {"index_columns": ()}, "Pass --index-columns n"),
        ([{"text": "x", "n": 1, "m": 1}], {"index_columns": ["n", "m"]}, "has no column 'm'"),
        ([{"text": "x", "n": "one"}], {}, "line 1: its 'n' is 'one', but earlier records have numbers"),
        ([{"input_ids": [1, 2], "gain": [0.5, 1]}], {}, "'gain' is in the new records but not in"),
        (
            [{"text": f"a{n}"} for n in (2, 0, 1)],
            {},
            r"already holds the records of new\.jsonl, as its input 1",
        ),
        ([{"text": "x"}], {"overwrite": True}, "Choose one"),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(out, records, options, message):
    convert("a.jsonl", out, index_columns="n")
    before = contents(out)
    with pytest.raises((ConfigError, InputError), match=message):
        convert(save(Path("new.jsonl"), records), out, append=True, **{"index_columns": "n"} | options)
    assert contents(out) == before


def test_another_template_is_refused(chatml, build_tokenizer):
    convert(save(Path("chat.jsonl"), [chat("Q", "A")]), "out", chatml)
    convert("a.jsonl", "out", chatml, append=True)
    template = save(Path("other.jinja"), "{% for m in messages %}{{ m.content }}{% endfor %}")
    with pytest.raises(ConfigError, match="another chat template"):
        ShardWriter("out", build_tokenizer(), chat_template=template, append=True)
    with (
        pytest.warns(UserWarning, match="no chat"),
        ShardWriter("bare", build_tokenizer(), chat_template="none") as writer,
    ):
        writer.write({"prompt": "Q", "completion": "A"})
    with pytest.raises(ConfigError, match="another chat template"):
        convert("chat.jsonl", "bare", chatml, append=True)


def test_a_file_that_has_grown_is_remarked_on_and_a_programs_repeat_is_refused():
    convert("a.jsonl", "out")
    (remark,) = convert(save(Path("a.jsonl"), [{"text": "more"}]), "out", append=True).remarks
    assert "an input named a.jsonl was written before" in remark
    with (
        pytest.raises(InputError, match="already holds these records"),
        ShardWriter("out", "bytes", append=True) as writer,
    ):
        writer.write({"text": "more"})
    with ShardWriter("out", "bytes", append=True) as writer:
        pass
    assert writer.manifest.samples == 4 and not Path("out/.staging").exists()


@pytest.mark.slow
def test_a_killed_append_leaves_the_old_dataset_and_a_rerun_finishes_it():
    save(Path("b.jsonl"), [{"text": "b0"}, {"wrong": 1}, {"text": "b1"}])
    outcomes, expected = set(), None

    def append(folder):
        convert("b.jsonl", folder, append=True, on_error="skip", **SMALL)

    for fatal in itertools.count(0):
        convert("a.jsonl", folder := f"out{fatal}")
        was_killed = killed_at(fatal, lambda folder=folder: append(folder))
        with warnings.catch_warnings(action="error"):
            outcomes.add(count := len(keys_in(folder)))
        assert not problems_in(folder)
        assert reindex(folder, Storage(), field_map={})[0].manifest.samples == count
        with pytest.raises(InputError, match="already holds") if count == 5 else contextlib.nullcontext():
            append(folder)
        assert contents(folder) == (expected := expected or contents(folder))
        if fatal and not was_killed:
            break
    assert outcomes == {3, 5} and fatal > 15


def test_a_second_appender_is_refused(out):
    convert("a.jsonl", out)
    with ShardWriter(out, "bytes", append=True) as writer:
        with pytest.raises(StorageError, match="Another writer"):
            convert("b.jsonl", out, append=True)
        writer.write({"text": "x"})
    assert len(keys_in(out)) == 4


@pytest.mark.parametrize("later_ends_first", [False, True])
def test_without_locks_the_earlier_of_two_appenders_adds_nothing(tmp_path, later_ends_first):
    convert("a.jsonl", out := f"memory://{tmp_path.name}")
    earlier = ShardWriter(out, "bytes", append=True, max_shard_samples=1)
    lock._HELD.clear()  # as if on another machine
    later = ShardWriter(out, "bytes", append=True, max_shard_samples=1)
    later.write_all({"text": text} for text in "xy")
    earlier.write_all({"text": text} for text in "lmn")
    if later_ends_first:
        later.close()
    with pytest.raises(StorageError, match="Another writer has been at work"):
        earlier.close()
    assert later.close().samples == len(keys_in(out)) == 5 and not problems_in(out)
    assert not any(name.startswith(".") for name in contents(out))


def write_parts(out, inputs, total, numbers=None, **options):
    for number in range(total) if numbers is None else numbers:
        convert(inputs, out, task=ArrayTask(number, total), **options)


@pytest.mark.slow
@pytest.mark.parametrize("total", [1, 2, 4, 12])
def test_parts_together_write_each_record_once_with_a_single_jobs_keys(out, total, monkeypatch):
    save(Path("b.jsonl"), [{"text": "b0", "n": 7}, {"wrong": 1}, {"text": "b2"}])
    options = {"index_columns": "n", "on_error": "skip", **SMALL}
    single = convert("*.jsonl", "single", **options).manifest
    write_parts(out, "*.jsonl", total, reversed(range(total)), **options)
    with pytest.raises(ShardError, match="not a whole dataset"):
        shards_in(out)
    written = {name: data for name, data in contents(out).items() if name.startswith("shard")}
    monkeypatch.delattr(MemoryFileSystem, "cp_file")
    manifest = merge(out, total, Storage()).manifest

    def rows(folder):
        return sorted(zip(keys_in(folder), digests_in(folder), column_in(folder, "n"), strict=True))

    assert rows(out) == rows("single") and (total > 3 or keys_in(out) == keys_in("single"))
    assert manifest.info == single.info | {"merged": manifest.info["merged"]}
    after = contents(out)
    assert after.pop("rejects.jsonl") == Path("single/rejects.jsonl").read_bytes()
    assert after.pop("manifest.json") and after == written and not problems_in(out)
    assert merge(out, total, Storage()).manifest == manifest


def test_concurrent_parts_share_the_rows_of_one_arrow_file(capsys):
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[n, 1] for n in range(700)]}), "in.parquet")
    jobs = [
        multiprocessing.Process(
            target=main, args=[["write", "in.parquet", "--out", "out", "--part", f"{n + 1}/3"]]
        )
        for n in range(3)
    ]
    for job in jobs:
        job.start()
    assert [job.join() or job.exitcode for job in jobs] == [0, 0, 0]
    code, output = command("merge out --expect 3", capsys)
    assert code == 0 and "700 read, 700 written" in output
    assert sorted(keys_of(PackedLoader(make_config("out")))) == keys(1, records=700)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_readers_see_the_old_dataset_until_the_merge(out, mode):
    convert("a.jsonl", out)
    write_parts(out, "[bc].jsonl", 2, [0, 1, 0], **{mode: True})
    with warnings.catch_warnings(action="error"):
        assert keys_in(out) == keys(1)
    with pytest.raises(InputError, match="holds the parts of a job array"):
        convert("c.jsonl", out, **{mode: True})
    shards = merge(out, 2, Storage()).manifest.shards
    assert keys_in(out) == (keys(1, 2, 3) if mode == "append" else keys(1, 2))
    assert contents(out).keys() == {"manifest.json", *(name for shard in shards for name in shard.files)}
    before = contents(out)
    with pytest.raises(InputError, match=r"merged into .* already|already holds a dataset"):
        write_parts(out, "[bc].jsonl", 2, [1], append=mode == "append")
    assert contents(out) == before


@pytest.mark.parametrize(
    ("inputs", "total", "options", "message"),
    [
        (None, 2, {}, r"\(missing: part 1\)"),
        ("*.jsonl", 3, {}, "Part 1 .* was written as 1/3, but --expect is 2"),
        ("[ab].jsonl", 2, {}, "differ in the inputs: 3 from"),
        ("*.jsonl", 2, {"train_on": "all"}, "differ in the option train_on: 'assistant' against 'all'"),
        ("*.jsonl", 2, {"tokenizer": "chatml"}, "differ in the tokenizer"),
    ],
)
def test_merge_refuses_parts_that_disagree_until_they_are_run_again(request, inputs, total, options, message):
    write_parts("out", "*.jsonl", 2, [0])
    if "tokenizer" in options:
        options = {"tokenizer": request.getfixturevalue("chatml")}
    if inputs:
        write_parts("out", inputs, total, [1], **options, **SMALL if total == 3 else {})
    before = contents("out")
    with pytest.raises(InputError, match=message):
        merge("out", 2, Storage())
    assert contents("out") == before
    write_parts("out", "*.jsonl", 2, [1])
    assert merge("out", 2, Storage()).manifest.samples == 9 and len(files_of("out")) == 6


def test_merge_refuses_a_killed_part_and_a_lost_shard_and_may_be_killed_itself():
    write_parts("out", "*.jsonl", 2)
    assert killed_at(6, lambda: write_parts("out", "*.jsonl", 2, [1]))
    with pytest.raises(InputError, match="unfinished, or still at work: part 1"):
        merge("out", 2, Storage())
    write_parts("out", "*.jsonl", 2, [1])
    next(Path("out").glob("*-p000000-*.tar")).unlink()
    with pytest.raises(InputError, match=r"missing or cut\. Run part 0 again"):
        merge("out", 2, Storage())
    write_parts("out", "*.jsonl", 2, [0])
    for fatal in (1, 2):  # before the manifest has its name, and after
        assert killed_at(fatal, lambda: merge("out", 2, Storage()))
    assert merge("out", 2, Storage()).manifest.samples == 9
    assert keys_in("out") == keys(1, 2, 3) and not Path("out/.staging").exists()


def test_merge_refuses_what_no_single_part_can_see():
    save(Path("x.json"), [{"input_ids": [1, 2], "gain": [0.5, 1], "n": 1}, {"input_ids": [1, 2], "n": "a"}])
    for options, message in [
        ({}, "'gain' is in part 0 but not in part 1"),
        ({"per_token": "gain", "index_columns": "n"}, "'n' holds numbers in .* but text in"),
        ({"per_token": "gain", "index_columns": "m"}, "no record has a value there"),
    ]:
        write_parts("out", "x.json", 2, **options)
        with pytest.raises((ConfigError, InputError, ShardError), match=message):
            merge("out", 2, Storage())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("write a.jsonl --out out --part 5/4", "these parts are 0 to 3, or else 1 to 4"),
        ("write a.jsonl --out out --part 1", "--part takes I/N"),
        ("write - --out out --part 0/2", "standard input is none"),
        ("merge out --expect 2", "holds no parts to merge"),
    ],
)
def test_a_wrong_command_says_so_and_leaves_no_folder(capsys, arguments, message):
    code, output = command(arguments, capsys)
    assert code == 1 and message in output and not Path("out").exists()
