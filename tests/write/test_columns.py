"""`index_columns`, and the digests of records' content."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from streampack import ShardWriter
from streampack.errors import ConfigError, InputError, ShardError
from streampack.records.shapes.recognise import ShapeReader
from tests.write.support import (
    chat,
    column_in,
    convert,
    digests_in,
    example_of,
    files_of,
    save,
    say,
    shards_in,
)

VALUES = {
    "score": [0.7, 1, None, 0.25, None, None],
    "lang": ["en", "de", "en", None, "7", "é"],
    "year": [2020, -1, 2**62 + 1, 0, None, 5],
    "safe": [True, False, None, True, True, False],
}
CONTENTS = {
    "text": lambda n: {"text": f"Document {n}"},
    "chat": lambda n: chat(f"Q{n}", "A"),
    "pair": lambda n: {"prompt": f"Q{n}", "chosen": "Yes", "rejected": "No"},
    "ids": lambda n: {"input_ids": [n, 2, 3]},
}


def records_of(kind):
    return [CONTENTS[kind](n) | {name: values[n] for name, values in VALUES.items()} for n in range(6)]


def save_parquet(path, records, **types):
    table = pyarrow.Table.from_pylist(records)
    fields = [field.with_type(types.get(field.name, field.type)) for field in table.schema]
    pyarrow.parquet.write_table(table.cast(pyarrow.schema(fields)), path)
    return path


def tars_and_indexes(folder):
    return files_of(folder, "*.tar") | files_of(folder, "*.index")


@pytest.mark.parametrize("kind", CONTENTS)
def test_columns_go_beside_the_index_and_change_no_tar(tmp_path, kind):
    options = {"max_shard_samples": 2, "side": "both" if kind == "pair" else None}
    source = save(tmp_path / "in.jsonl", records_of(kind))
    convert(source, tmp_path / "plain", **options)
    manifest = convert(source, tmp_path / "out", index_columns=list(VALUES), **options).manifest
    assert tars_and_indexes(tmp_path / "out") == tars_and_indexes(tmp_path / "plain")
    assert {name: column_in(tmp_path / "out", name) for name in VALUES} == VALUES
    assert manifest.columns == {"lang": "text", "safe": "bool", "score": "number", "year": "number"}
    assert not manifest.info["unused_columns"]
    convert(
        save_parquet(tmp_path / "in.parquet", records_of(kind)),
        tmp_path / "arrow",
        index_columns=list(VALUES),
        **options,
    )
    assert files_of(tmp_path / "arrow") == files_of(tmp_path / "out")


def test_columns_move_no_shard_end_where_rejects_are_kept(tmp_path):
    source = save(tmp_path / "in.jsonl", [{"text": "a", "blob": "x" * 20_000, "tag": "y" * 3000}] * 12)
    for name, columns in {"plain": (), "out": ["tag"]}.items():
        convert(source, tmp_path / name, index_columns=columns, on_error="skip", max_shard_bytes=40_000)
    assert tars_and_indexes(tmp_path / "out") == tars_and_indexes(tmp_path / "plain")


@pytest.mark.parametrize("kind", ["text", "ids"])
def test_the_writer_stores_columns_and_a_bad_value_harms_nothing(tmp_path, kind):
    with ShardWriter(tmp_path, "bytes", index_columns=list(VALUES), max_shard_samples=4) as writer:
        writer.write_all(records_of(kind)[:3])
        with pytest.raises(
            InputError, match="Record 4: its 'score' is 'high', but earlier records have numbers"
        ):
            writer.write(CONTENTS[kind](9) | {"score": "high"})
        writer.write_all(records_of(kind)[3:])
    assert {name: column_in(tmp_path, name) for name in VALUES} == VALUES


def test_cells_of_a_table_become_numbers_flags_and_text(tmp_path):
    rows = "text,Score,code,safe\na,n/a,007,TRUE\nb, 1e-3,12,false\nc,0.7,NA,\n"
    convert(save(tmp_path / "in.csv", rows), tmp_path / "out", index_columns=["score", "code", "safe"])
    assert [column_in(tmp_path / "out", name) for name in ("score", "code", "safe")] == [
        [None, 0.001, 0.7],
        ["007", "12", "NA"],
        [True, False, None],
    ]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("a;0,7", "line 2: its 'score' is '0,7', where the comma"),
        ("a;#DIV/0!", "line 2: .* a spreadsheet's error"),
        ("a;NA\nb;DE", "line 3: .* an earlier 'NA' there may be text too"),
    ],
)
def test_a_cell_that_may_mean_two_things_is_refused(tmp_path, cells, message):
    with pytest.raises((ConfigError, InputError), match=message):
        convert(save(tmp_path / "in.csv", f"text;score\n{cells}\n"), tmp_path / "out", index_columns="score")


@pytest.mark.parametrize("shuffle", [False, True])
def test_arrow_rows_of_ids_keep_their_quick_path_and_their_float32(tmp_path, monkeypatch, shuffle):
    records = [{"input_ids": [n, 70_000], "score": n / 10, "lang": f"l{n}"} for n in range(300)]
    source = save_parquet(tmp_path / "in.parquet", records, score=pyarrow.float32())
    options = {"index_columns": ["score", "lang"], "max_shard_samples": 130, "shuffle": shuffle}
    convert(save(tmp_path / "in.jsonl", records), tmp_path / "slow", None, **options)
    monkeypatch.delattr(ShapeReader, "read")
    convert(source, tmp_path / "out", None, **options)
    assert {shard.columns(["score"])["score"].values.dtype.name for shard in shards_in(tmp_path / "out")} == {
        "float32"
    }
    assert column_in(tmp_path / "out", "score") == list(np.float32(column_in(tmp_path / "slow", "score")))
    assert column_in(tmp_path / "out", "lang") == column_in(tmp_path / "slow", "lang")
    assert digests_in(tmp_path / "out") == digests_in(tmp_path / "slow")


@pytest.mark.parametrize(("meta", "ignore"), [('{"score": 2}', []), ({"score": 2}, ["meta"])])
def test_a_dot_reaches_into_a_column_beside_arrow_rows_of_ids(tmp_path, meta, ignore):
    records = [{"input_ids": [1, 2], "meta": meta}]
    inputs = [save(tmp_path / "a.jsonl", records), save_parquet(tmp_path / "b.parquet", records)]
    convert(inputs, tmp_path / "out", None, index_columns=["meta.score"], ignore=ignore)
    assert column_in(tmp_path / "out", "meta.score") == [2, 2]


@pytest.mark.parametrize("case", ["float32", "beside float64", "through JSON", "half", "nested"])
def test_a_float_equals_the_number_that_was_saved(tmp_path, case):
    record, name = {"text": "a", "score": 0.7}, "meta.score" if case == "nested" else "score"
    inputs = [save_parquet(tmp_path / "a.parquet", [record], score=pyarrow.float32())]
    if case == "beside float64":
        inputs.append(save(tmp_path / "b.jsonl", [record]))
    elif case == "through JSON":
        inputs = [save(tmp_path / "b.jsonl", [record | {"score": float(np.float32(0.7))}])]
    elif case == "half":
        pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "score": np.float16([0.7])}), inputs[0])
    elif case == "nested":
        inner = pyarrow.struct({"score": pyarrow.float32()})
        save_parquet(inputs[0], [{"text": "a", "meta": {"score": 0.7}}], meta=inner)
        inputs.append(save(tmp_path / "b.jsonl", [{"text": "b", "meta": {"score": 0.7}}]))
    convert(inputs, tmp_path / "out", index_columns=[name])
    values = shards_in(tmp_path / "out")[0].columns([name])[name].values
    assert values.tolist() == [values.dtype.type(0.7)] * len(inputs)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([1, "a"], InputError, r"in\.jsonl, line 2: its 'score' is 'a', but earlier records have numbers"),
        ([1, True], InputError, "line 2: its 'score' is True"),
        ([{"mean": 1}], InputError, r"line 1: its 'score' is an object.* as in score\.mean"),
        ([2**64], InputError, "line 1: .* over 64 bits"),
        ([2**62 + 1, 0.5], ConfigError, "no float holds exactly"),
        ([None], ConfigError, "names 'score', but no record has a value there. Did you mean 'scores'"),
    ],
)
def test_a_column_that_cannot_be_stored_is_refused(tmp_path, values, error, message):
    source = save(tmp_path / "in.jsonl", [{"text": "a", "score": value, "scores": 1} for value in values])
    with pytest.raises(error, match=message):
        convert(source, tmp_path / "out", index_columns=["score"])
    assert not list((tmp_path / "out").iterdir())


def test_a_named_column_is_no_suspect_and_an_unnamed_one_is_unknown(tmp_path):
    convert(
        save(tmp_path / "in.jsonl", [{"text": "a", "weight": 0.5}]), tmp_path / "out", index_columns="weight"
    )
    (shard,) = shards_in(tmp_path / "out")
    assert shard.column_names == ("weight",)
    with pytest.raises(ShardError, match="has no column 'score'; it has weight"):
        shard.columns(["score"])


def test_all_samples_of_a_packed_row_share_its_values_and_digest(tmp_path):
    with (
        pytest.warns(UserWarning, match="several"),
        ShardWriter(tmp_path, index_columns="n", max_shard_samples=2) as writer,
    ):
        writer.write({"input_ids": [1, 2, 3], "seq_lengths": [1, 1, 1], "n": np.int8(4)})
        writer.write({"input_ids": [4], "n": 5})
    first, second, third, other = digests_in(tmp_path)
    assert first == second == third != other and column_in(tmp_path, "n") == [4, 4, 4, 5]


def asking(arguments, **more):
    call = {"function": {"name": "weather", "arguments": arguments}, **more}
    return {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call], reasoning_content="Hm")]}


PAIR = {"prompt": "Q", "chosen": "Yes", "rejected": "No"}


@pytest.mark.parametrize(
    ("record", "digest"),
    [
        ({"text": "Héllo"}, 0x2B25246EF540B89D),
        (chat("Q", "A"), 0x2F8F3A89D87B81A5),
        (asking({"city": "Oslo", "days": 2}), 0x27052FC117D07C9D),
        (PAIR, 0xC65CB9621F305EDC),
        ({"input_ids": [1, 2, 70_000]}, 0x9E739C44B2344F8A),
    ],
)
def test_digests_never_change(record, digest):
    assert example_of(record, side="chosen").digest == digest


@pytest.mark.parametrize(
    "copies",
    [
        [chat("Q", "A") | {"id": 7}, {"question": "Q", "answer": "A"}, {"conversations": [["Q", "A"]]}],
        [asking({"a": 1, "b": 2}, id="x"), asking('{"b": 2.0, "a": 1, "c": null}', id="y")],
        [
            {"input_ids": [5, 6]},
            {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "loss_mask": [0, 0, 1]},
        ],
    ],
)
def test_copies_of_a_record_share_a_digest(copies):
    assert len({example_of(record).digest for record in copies}) == 1


def test_other_records_have_other_digests():
    records = [
        chat("Q", "A"),
        chat("QA", "A"),
        chat("A", "Q"),
        {"text": "A"},
        asking({"a": 1}),
        asking({"a": 2}),
    ]
    records += [PAIR, PAIR | {"rejected": "Never"}, {"input_ids": [65]}]
    assert len({example_of(record, side="chosen").digest for record in records}) == len(records)


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"chosen": "The sky is blue", "rejected": "The sky is green"},
        {"chosen": chat("Q", "A", "More?", "B")["messages"], "rejected": chat("Q", "C")["messages"]},
        chat("Q", "A") | {"rejected_response": "B"},
        {"prompt": "Q", "completions": ["A", "B", "C"], "rewards": [0, 2, 1]},
    ],
)
def test_the_sides_of_a_record_share_its_digest(record):
    assert len({example_of(record, side=side).digest for side in ("chosen", "rejected", "both")}) == 1


def test_a_digest_outlasts_the_tokenizer_the_labels_and_the_way_in(tmp_path, chatml):
    records = [chat("Q", "A", "More?", "B"), {"text": "abc"}, {"input_ids": np.uint8([1, 2, 3]).tolist()}]
    convert(save(tmp_path / "in.json", json.dumps(records)), tmp_path / "each", chatml, train_on="each")
    with ShardWriter(tmp_path / "last", "bytes", train_on="last") as writer:
        writer.write({"__key__": "ids", "input_ids": np.int64([1, 0, 2, 0, 3])[::2]})
        writer.write_all(records[1::-1])
    assert digests_in(tmp_path / "each") == digests_in(tmp_path / "last")[::-1]
