"""A sample's greatest length, below the width."""

import pytest

import streampack
from streampack.errors import ConfigError

LENGTHS = [5, 16, 17, 40, 70, 9]


def record(length):
    return {"input_ids": list(range(1, length + 1))}


def write(folder, records):
    with streampack.ShardWriter(folder) as writer:
        for each in records:
            writer.write(each)
    return str(folder)


def lengths_of(batches):
    return sorted(length for batch in batches for length in batch.sequences.real().length.tolist())


def packing(overlong):
    return {"max_input_seq_length": 64, "max_sample_length": 16, "overlong": overlong}


@pytest.mark.parametrize(
    ("overlong", "expected"),
    [("drop", [5, 9, 16]), ("truncate", [5, 9] + [16] * 4), ("split", [1, 5, 6, 8, 9] + [16] * 8)],
)
def test_samples_over_the_limit_are_over_long_and_share_wide_packs(tmp_path, overlong, expected):
    records = list(map(record, LENGTHS))
    loader = streampack.PackedLoader(
        {"data": {"sources": write(tmp_path, records)}, "packing": packing(overlong)}
    )
    batches = list(loader)
    assert lengths_of(batches) == expected
    assert max(batch.num_tokens for batch in batches) > 16
    assert loader.stats.overlong.samples == 3
    assert lengths_of(streampack.pack_stream(records, {"packing": packing(overlong)})) == expected


def test_the_refusal_names_the_limit(tmp_path):
    config = {"data": {"sources": write(tmp_path, map(record, LENGTHS))}, "packing": packing("error")}
    with pytest.raises(ConfigError, match=r"3 of 6 samples are longer than packing.max_sample_length \(16\)"):
        streampack.PackedLoader(config)


def test_the_limit_holds_for_each_sequence_of_a_group(tmp_path):
    groups = [{"sequences": [record(first), record(12)]} for first in (14, 20)]
    config = {"data": {"sources": write(tmp_path, groups)}, "packing": packing("truncate")}
    assert lengths_of(streampack.PackedLoader(config)) == [12, 12, 14, 16]
