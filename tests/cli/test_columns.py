"""Adding columns with `streampack index`, and what becomes of sidecars afterwards."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from streampack import PackedLoader, ShardWriter
from streampack.cli.main import main
from streampack.errors import ShardError
from streampack.write import add_columns
from tests.formats.tar.tars import flip, npy, write_tar
from tests.servers import FileServer
from tests.support import make_config
from tests.write.support import column_in, convert, digests_in, files_of, problems_in, save, shards_in

KEYS = [f"1-00000000{n}" for n in range(1, 5)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside the dataset `out`: 2 shards, a column `n`, and a stored field `lang`."""
    monkeypatch.chdir(tmp_path)
    records = [{"text": f"Text {n}", "n": n, "lang": lang} for n, lang in enumerate(["en", "de", None, "en"])]
    convert(save(Path("in.jsonl"), records), "out", index_columns="n", keep="lang", max_shard_samples=2)

    def run(arguments):
        with pytest.raises(SystemExit) as stop:
            main([*arguments.split(), "--processes", "1"])
        return stop.value.code, "".join(capsys.readouterr())

    return run


def fingerprint(folder):
    return PackedLoader(make_config(folder)).state_dict()["data"]["fingerprint"]


@pytest.mark.slow
def test_a_stored_field_becomes_a_column_and_nothing_else_changes(run):
    before, digests, state, (old, _) = (
        files_of("out"),
        digests_in("out"),
        fingerprint("out"),
        shards_in("out"),
    )
    code, output = run("index out --column lang")
    assert code == 0 and "'lang' (text) for 3 of 4 samples" in output and "1 samples have no such" in output
    assert column_in("out", "lang") == ["en", "de", None, "en"] and column_in("out", "n") == [0, 1, 2, 3]
    assert files_of("out").items() > before.items() and not problems_in("out")
    assert (digests_in("out"), fingerprint("out")) == (digests, state)
    new = shards_in("out")[0]
    assert new.column_digest("n") == old.column_digest("n")
    assert new.column_digest("lang") != old.column_digest("lang")
    after = files_of("out", "*")
    assert run("index out --index-columns lang")[0] == 0 and files_of("out", "*") == after
    assert "No sample in" in run("index out --column nothing")[1] and files_of("out", "*") == after


@pytest.mark.slow
def test_a_running_job_keeps_the_values_that_it_opened(run):
    old = shards_in("out")[0]
    save(Path("new.csv"), f"key,n\n{KEYS[0]},0.5\n")
    assert "3 samples have no row" in run("index out --columns-from new.csv")[1]
    assert column_in("out", "n") == [0.5, 1, 2, 3]
    assert old.columns(["n"])["n"].values.tolist() == [0, 1]
    assert shards_in("out")[0].column_digest("n") != old.column_digest("n")
    assert run("index out")[0] == 0 and len(files_of("out", "*.columns")) == 2
    assert column_in("out", "n") == [0.5, 1, 2, 3]


@pytest.mark.parametrize("name", ["a.jsonl", "a.tsv", "a.parquet"])
def test_rows_name_samples_by_key_by_shard_and_key_or_by_id(run, name):
    rows = [
        {"__key__": KEYS[3], "shard": None, "Good Score": 0.5},
        {"__key__": KEYS[0], "shard": "shard-000000.tar", "Good Score": 0.25},
        {"__key__": "web/shard-000001.tar#0", "shard": None, "Good Score": 2.0},
    ]
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        lines = [
            "\t".join(str(cell or "") for cell in row) + "\n" for row in (rows[0], *map(dict.values, rows))
        ]
        save(Path(name), rows if name == "a.jsonl" else "".join(lines))
    assert run(f"index out --columns-from {name}")[0] == 0
    assert column_in("out", "good_score") == [0.25, None, 2.0, 0.5]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            f"{KEYS[0]},1\nother,2",
            "line 3: the dataset has no sample with the key 'other'. Of 2 rows, 1 name",
        ),
        ("shard-000001.tar#2,1", "line 2: shard-000001.tar has no sample 2"),
        ("shard-000009.tar#0,1", "line 2: the dataset has no shard 'shard-000009.tar'"),
        (f"{KEYS[0]},1\n{KEYS[0]},1", "line 3: a.csv, line 2 names the same sample"),
        (f"{KEYS[0]},1\nshard-000000.tar#0,1", "line 3: a.csv, line 2 names the same sample"),
        ("web/shard-000000.tar#0,1\ncode/shard-000000.tar#1,1", "line 3: it names a shard in 'code/'"),
        (f"{KEYS[0]},1\n{KEYS[1]},high", "line 3: its 'n' is 'high'"),
        (f"{KEYS[0]},high", "would hold both numbers and text"),
        (f"{KEYS[0]},high\n{KEYS[1]},low", "holds text in shard-000000.tar but numbers in shard-000001.tar"),
        (",1", "line 2: it has no key"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(run, rows, message):
    before = files_of("out", "*")
    save(Path("a.csv"), f"key,n\n{rows}\n")
    code, output = run("index out --columns-from a.csv")
    assert code == 1 and message in output and files_of("out", "*") == before


def test_foreign_shards_get_columns_and_keep_their_checksums_as_digests(run):
    for number in range(2):
        files = {
            "input_ids.npy": npy([1, number]),
            "score.npy": npy(0.7, np.float32),
            "cls": b"%d\n" % number,
        }
        write_tar(Path(f"foreign/{number}.tar"), [(f"a.{name}", data) for name, data in files.items()])
    digests = digests_in("foreign")
    assert run("index foreign --column score,cls")[0] == 0
    assert (column_in("foreign", "score"), column_in("foreign", "cls")) == ([np.float32(0.7)] * 2, [0, 1])
    assert digests_in("foreign") == digests and len(set(digests)) == 2
    save(Path("a.jsonl"), [{"key": "a", "x": 1}])
    assert "the key 'a' is in 0.tar and again in 1.tar" in run("index foreign --columns-from a.jsonl")[1]


def test_a_records_key_names_all_its_samples(run):
    with pytest.warns(UserWarning, match="several"), ShardWriter("rows", max_shard_samples=2) as writer:
        writer.write({"__key__": "a", "input_ids": [1, 2, 3], "seq_lengths": [1, 1, 1]})
        writer.write({"__key__": "b", "input_ids": [4]})
    save(Path("a.jsonl"), [{"key": "a", "x": 1}])
    assert run("index rows --columns-from a.jsonl")[0] == 0 and column_in("rows", "x") == [1, 1, 1, None]


def test_columns_of_read_only_data_go_to_the_cache(run):
    before, digests = files_of("out", "*"), digests_in("out")
    Path("out").chmod(0o555)
    save(Path("a.jsonl"), [{"key": KEYS[1], "x": True}])
    for arguments in ("--column lang", "--columns-from a.jsonl", ""):
        assert run(f"index out {arguments}")[0] == 0
    assert [column_in("out", name)[1] for name in ("n", "lang", "x")] == [1, "de", True]
    assert files_of("out", "*") == before and digests_in("out") == digests and not problems_in("out")


def test_remote_sidecars_are_fetched_once_and_only_when_asked_for(run):
    with FileServer("out") as server:
        shard = shards_in(server.url)[0]
        shard.warm()
        assert ".columns" not in repr(server.asked)
        shard.warm(columns=True)
        assert shard.columns(["n"])["n"].values.tolist() == [0, 1]
        assert shard.content_digests().tolist() == digests_in("out")[:2]
        assert repr(server.asked).count(".columns") == 1


def test_columns_are_added_on_object_storage(run, tmp_path):
    url = f"memory://{tmp_path.name}"
    convert("in.jsonl", url, keep="n")
    assert run(f"index {url} --column n")[0] == 0 and run(f"index {url}")[0] == 0
    assert column_in(url, "n") == [0, 1, 2, 3] and not problems_in(url)


def test_another_field_map_keeps_the_columns(run):
    shard = shards_in("out", fields={"input_ids": "input_ids"})[1]
    assert shard.columns(["n"])["n"].values.tolist() == [2, 3]


def test_an_append_during_the_adding_is_not_lost(run, monkeypatch):
    def append_first(*arguments):
        with ShardWriter("out", "bytes", index_columns="n", append=True) as writer:
            writer.write({"text": "Late", "n": 9})
        store(*arguments)

    store = add_columns.store_manifest
    monkeypatch.setattr(add_columns, "store_manifest", append_first)
    assert "Another job has changed" in run("index out --column lang")[1]
    assert column_in("out", "n") == [0, 1, 2, 3, 9]


def test_index_finds_the_newest_sidecars_without_a_manifest(run):
    run("index out --column lang")
    listed = json.loads(Path("out/manifest.json").read_text())
    Path("out/manifest.json").unlink()
    assert run("index out")[0] == 0
    rebuilt = json.loads(Path("out/manifest.json").read_text())
    assert (rebuilt["shards"], rebuilt["columns"]) == (listed["shards"], listed["columns"])


@pytest.mark.parametrize("damage", ["flipped", "missing", "swapped"])
def test_a_damaged_sidecar_is_found_and_index_says_what_is_lost(run, damage):
    first, second = sorted(Path("out").glob("*.columns"))
    if damage == "flipped":
        flip(first, first.stat().st_size - 1)
    else:
        first.unlink() if damage == "missing" else first.write_bytes(second.read_bytes())
    (problem,) = problems_in("out")
    assert first.name in problem
    with pytest.raises(ShardError, match=r"Sidecar .* Restore it"):
        column_in("out", "n")
    assert "The sidecar of shard-000000.tar is missing, damaged" in run("index out")[1]
    assert column_in("out", "n") == [None, None, 2, 3] and not problems_in("out")


def test_overwriting_removes_every_old_sidecar_and_none_is_taken_for_an_input(run):
    run("index out --column lang")
    assert ".columns" not in run("write out --out copy --index-column lang")[1]
    assert column_in("copy", "lang") == ["en", "de", None, "en"]
    code, output = run("write in.jsonl --out out --tokenizer bytes --overwrite --index-columns n,lang")
    assert code == 0 and "columns  lang (text), n (numbers)\n" in output and len(files_of("out", "*")) == 4


def test_a_file_of_columns_may_have_another_encoding(run):
    Path("scores.csv").write_bytes(f"key,name\n{KEYS[0]},café\n".encode("cp1252"))
    code, output = run("index out --columns-from scores.csv")
    assert code == 1 and "--encoding" in output
    assert run("index out --columns-from scores.csv --encoding cp1252")[0] == 0
    assert column_in("out", "name") == ["café", None, None, None]
