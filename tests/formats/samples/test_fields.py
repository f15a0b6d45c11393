"""A field's values arrive as they were given, or the field is refused by name."""

import numpy as np
import pytest
import torch

from streampack import PackedLoader, ShardWriter, pack_stream
from streampack.errors import ConfigError, InputError, ShardError
from streampack.formats.samples.fields import holds, widened
from tests.formats.samples.doors import delivered, load, through_stream, through_writer
from tests.support import make_config, write_dataset
from tests.write.support import convert, save

TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "f2", "f4"]


def extremes(dtype):
    limits = {"b": None, "f": np.finfo}.get(np.dtype(dtype).kind, np.iinfo)
    values = [False, True] if limits is None else [limits(dtype).min, limits(dtype).max]
    return np.array(values, dtype)


@pytest.mark.parametrize("first", TYPES)
def test_a_widened_type_holds_both_exactly_or_there_is_none(first):
    for second in TYPES:
        one, other = extremes(first), extremes(second)
        try:
            dtype = widened("x", one.dtype, other, one)
        except ValueError:
            assert {first, second} in ({"i8", "f2"}, {"i8", "f4"})
            continue
        for values in (one, other):
            assert holds(dtype, values) and values.astype(dtype).tolist() == values.tolist()


@pytest.mark.parametrize("door", [through_writer, through_stream])
def test_large_integers_and_floats_meet_in_float64_or_are_refused(tmp_path, door):
    records = [{"input_ids": [1, 2], "x": [2**40 + 1, 0]}, {"input_ids": [3, 4], "x": [0.5, 0.0]}]
    assert [row["x"] for row in delivered(door(tmp_path / "a", records))] == [[2**40 + 1, 0], [0.5, 0]]
    records[0]["x"][0] = 2**60 + 1
    with pytest.raises(InputError, match="no type holds all values of 'x'"):
        door(tmp_path / "b", records)


def test_sources_that_store_a_field_in_other_types_are_widened_but_never_rounded(tmp_path):
    for name, values in {"floats": [0.5, 1.5], "small": [1, 2], "large": [2**40 + 1, 0]}.items():
        write_dataset(tmp_path / name, [[{"input_ids": [len(name), 2], "x": values}]])
    batches = load([tmp_path / "small", tmp_path / "floats"], loader={"num_workers": 1})
    assert [row["x"] for row in delivered(batches)] == [[1, 2], [0.5, 1.5]]
    with pytest.raises(ShardError, match=r"'x\.npy' has int64 values that float32.*cannot hold"):
        load([tmp_path / "large", tmp_path / "floats"])


def test_a_pad_value_widens_the_field_and_fills_the_prompt(tmp_path):
    with ShardWriter(tmp_path, per_token="x", pad_values={"x": -0.5}) as writer:
        writer.write_all([{"input_ids": [1, 2, 3], "x": [7]}, {"input_ids": [4]}])
    assert [row["x"] for row in delivered(load(tmp_path))] == [[-0.5, -0.5, 7], [-0.5]]


def test_a_list_that_is_as_long_as_the_tokens_by_chance_stays_per_sample(tmp_path):
    records = [{"input_ids": [1, 2, 3], "tags": [7]}, {"input_ids": [4, 5], "tags": [8, 9]}]
    assert (
        convert(save(tmp_path / "in.jsonl", records), tmp_path / "command", keep="tags").manifest.samples == 2
    )
    for (batch,) in (
        through_writer(tmp_path / "writer", records),
        through_stream(None, records),
        load(tmp_path / "command"),
    ):
        assert batch.fields == {} and sorted(batch.samples()["tags"]) == [[7], [8, 9]]


def test_per_sample_keeps_seq_lengths_from_cutting_a_record(tmp_path):
    with ShardWriter(tmp_path, per_sample="seq_lengths") as writer:
        writer.write({"input_ids": [1, 2, 3], "seq_lengths": np.array([1, 1])})
    (batch,) = load(tmp_path)
    assert (batch.num_tokens, list(batch.samples()["seq_lengths"])) == (3, [[1, 1]])


def test_a_refused_record_teaches_the_writer_nothing(tmp_path):
    with ShardWriter(tmp_path) as writer:
        with pytest.raises(InputError, match="no dot"):
            writer.write({"__key__": "a.b", "input_ids": [1, 2], "x": [0.5, 0.5], "seq_lengths": [1, 1]})
        writer.write({"input_ids": [3]})
    assert (writer.manifest.samples, writer.manifest.fields) == (1, {})


def test_names_in_per_token_are_checked(tmp_path):
    with pytest.warns(UserWarning, match="'advantage', which no record has"):
        through_writer(tmp_path, [{"input_ids": [1], "advantages": [0.5]}], ["advantage"])
    with pytest.raises(ConfigError, match="both per_token and per_sample"):
        pack_stream([], 8, per_token=["x"], per_sample=["x"])
    with pytest.raises(InputError, match="'x' must be per-token"):
        list(pack_stream([{"input_ids": [1], "x": "text"}], 8, per_token="x"))


def _halve(sample):
    return sample | {"gain": sample["gain"] * 0.5, "count": sample["count"].astype(np.int64) * 100}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_widens_a_field_that_it_outgrows(tmp_path, workers):
    write_dataset(tmp_path, [[{"input_ids": [1, 2, 3], "gain": [0, 1, 1], "count": np.int8([1, 2, 3])}]])
    (batch,) = PackedLoader(make_config(tmp_path, 4, loader={"num_workers": workers}), transform=_halve)
    assert batch.fields["gain"].tolist() == [[0, 0.5, 0.5, 0]] and batch.fields["gain"].dtype == torch.float32
    assert batch.fields["count"].tolist() == [[100, 200, 300, 0]]
