"""Token ids go column by column, and come out as they do row by row."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from streampack import PackedLoader
from streampack.records.shapes.recognise import ShapeReader
from tests.support import assert_delivers, make_config
from tests.write.support import convert, files_of, samples_in, save


def rows_of(count=600):
    random = np.random.RandomState(0)
    for number in range(count):
        ids = random.randint(0, 70_000 if number % 50 == 0 else 60_000, random.randint(2, 40)).tolist()
        yield {
            "input_ids": ids,
            "labels": [-100, *ids[1:]],
            "attention_mask": [1] * len(ids),
            "source": "web",
        }


def both_ways(tmp_path, rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    infos = [
        convert(path, tmp_path / name, None, max_shard_samples=250, **options).manifest.info
        for name, path in (("columns", tmp_path / "a.parquet"), ("rows", save(tmp_path / "a.jsonl", rows)))
    ]
    assert files_of(tmp_path / "columns") == files_of(tmp_path / "rows")
    assert infos[0] | {"inputs": None} == infos[1] | {"inputs": None}
    return infos[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"vocab_size": 60_000, "on_error": "skip"}])
def test_plain_columns_are_never_read_row_by_row(tmp_path, monkeypatch, options):
    read, by_row = ShapeReader.read, []
    monkeypatch.setattr(
        ShapeReader, "read", lambda *given, **more: by_row.append(more["from_arrow"]) or read(*given, **more)
    )
    info = both_ways(tmp_path, list(rows_of()), **options)
    assert by_row == [False] * 600
    assert bool(info["rejected"]) == ("vocab_size" in options) and info["unused_columns"] == {
        "source": info["written"]
    }
    if not info["rejected"]:
        stored = samples_in(tmp_path / "columns")
        assert_delivers(PackedLoader(make_config(tmp_path / "columns")), stored)
    for sample in samples_in(tmp_path / "columns").values():
        assert sample["input_ids"].dtype == (np.uint16 if sample["input_ids"].max() < 65_536 else np.int32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"input_ids": [0, 5, 6], "labels": [-100, -100, 6], "attention_mask": [0, 1, 1]},
        {"input_ids": [5, 6], "labels": [-100, -100], "attention_mask": [1, 1]},
        {"input_ids": [5, 6], "labels": [6, -100], "attention_mask": [1, 1]},
        {"input_ids": [5, -6], "labels": [5, -100], "attention_mask": [1, 1]},
        {"input_ids": [], "labels": [], "attention_mask": []},
        {"labels": [5]},
        {"labels": None},
        {"source": None},
    ],
)
def test_a_row_that_is_not_plain_gets_the_one_readers_verdict(tmp_path, change):
    rows = list(rows_of())
    rows[300] |= change
    assert both_ways(tmp_path, rows, on_error="skip")["written"] >= 599
