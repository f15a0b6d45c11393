"""A record means the same through the command, `ShardWriter`, `pack_stream` and foreign shards."""

import random

import numpy as np
import pytest
import torch

from streampack import StreampackError, pack_dataset
from tests.formats.samples.doors import DOORS, WRITERS, delivered

X = -100
VERL = {
    "input_ids": [0, 0, 1, 2, 3, 4, 0],
    "attention_mask": [0, 0, 1, 1, 1, 1, 0],
    "position_ids": [0, 0, 0, 1, 2, 3, 3],
    "response_mask": [1, 1, 0],
    "advantages": [0.5, 0.25, 9.0],
}

# The records, the fields named as per-token, and the samples that they must give.
CASES = {
    "left padding": (
        [{"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1]}],
        [],
        [{"input_ids": [5, 6, 7], "labels": [X, 6, 7]}],
    ),
    "padding leaves labels and fields": (
        [
            {
                "input_ids": [0, 5, 6, 7, 0],
                "attention_mask": [0, 1, 1, 1, 0],
                "labels": [X, X, X, 7, 0],
                "gain": [9, 1, 2, 3, 9],
            }
        ],
        [],
        [{"input_ids": [5, 6, 7], "labels": [X, X, 7], "gain": [1, 2, 3]}],
    ),
    "every mask counts": (
        [{"input_ids": [1, 2, 3, 4], "assistant_masks": [0, 1, 1, 1], "completion_mask": [0, 0, 1, 1]}],
        [],
        [{"input_ids": [1, 2, 3, 4], "labels": [X, X, 3, 4]}],
    ),
    "a whole response mask": (
        [{"input_ids": [1, 2, 3], "response_mask": [0, 0, 1]}],
        [],
        [{"input_ids": [1, 2, 3], "labels": [X, X, 3], "response_mask": [0, 0, 1]}],
    ),
    "a response mask beside a loss mask": (
        [{"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1], "response_mask": [1]}],
        [],
        [{"input_ids": [1, 2, 3, 4], "labels": [X, X, 3, 4], "response_mask": [0, 0, 0, 1]}],
    ),
    "a row of verl": (
        [VERL],
        ["advantages"],
        [
            {
                "input_ids": [1, 2, 3, 4],
                "labels": [X, X, 3, 4],
                "response_mask": [0, 0, 1, 1],
                "advantages": [0, 0, 0.5, 0.25],
            }
        ],
    ),
    "a field that the first sample lacks": (
        [{"input_ids": [1, 2]}, {"input_ids": [3, 4], "gain": [0.5, 1.5]}, {"input_ids": [5, 6]}],
        ["gain"],
        [
            {"input_ids": [1, 2], "labels": [X, 2], "gain": [0, 0]},
            {"input_ids": [3, 4], "labels": [X, 4], "gain": [0.5, 1.5]},
            {"input_ids": [5, 6], "labels": [X, 6], "gain": [0, 0]},
        ],
    ),
    "response-only rows": (
        [{"input_ids": [1, 2, 3], "top": [[4, 5], [6, 7]]}],
        ["top"],
        [{"input_ids": [1, 2, 3], "labels": [X, 2, 3], "top": [[0, 0], [4, 5], [6, 7]]}],
    ),
    "whole numbers and then floats": (
        [{"input_ids": [at, 9], "gain": gain} for at, gain in enumerate([[0, 0], [0, 2], [0, 0.75], [3, 0]])],
        [],
        [
            {"input_ids": [at, 9], "labels": [X, 9], "gain": gain}
            for at, gain in enumerate([[0, 0], [0, 2], [0, 0.75], [3, 0]])
        ],
    ),
    "int8 and then 300": (
        [{"input_ids": [1, 2], "gain": np.array([-1, 2], np.int8)}, {"input_ids": [3, 4], "gain": [300, 4]}],
        [],
        [
            {"input_ids": [1, 2], "labels": [X, 2], "gain": [-1, 2]},
            {"input_ids": [3, 4], "labels": [X, 4], "gain": [300, 4]},
        ],
    ),
    "packed rows": (
        [
            {"input_ids": [1, 2, 3, 4, 5], "gain": [1, 2, 3, 4, 5], "seq_lengths": [2, 3]},
            {"input_ids": [6, 7], "gain": [6, 7], "seq_lengths": [2]},
            {
                "input_ids": [8, 9, 10, 0],
                "gain": [8, 9, 10, 0],
                "seq_lengths": [1, 2],
                "attention_mask": [1, 1, 1, 0],
            },
        ],
        [],
        [
            {"input_ids": ids, "labels": [X, *ids[1:]], "gain": ids}
            for ids in ([1, 2], [3, 4, 5], [6, 7], [8], [9, 10])
        ],
    ),
}

datasets = pytest.importorskip("datasets")


def name_of(door):
    return door.__name__.removeprefix("through_")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In . of . samples, (padding|a row with)")
@pytest.mark.filterwarnings("error:(?!In . of . samples)(In |Shards in|Every token)")
@pytest.mark.parametrize("door", DOORS, ids=name_of)
@pytest.mark.parametrize("case", CASES)
def test_every_door_gives_the_same_samples(tmp_path, door, case):
    records, per_token, expected = CASES[case]
    batches = door(tmp_path, records, per_token)
    assert delivered(batches) == expected
    for batch in batches:
        assert set(batch.samples().keys()) == {"input_ids", "labels", "position_ids", *batch.fields}
        assert all(field.dtype != torch.float64 for field in batch.fields.values())
    assert len({key for batch in batches for key in batch.keys}) == len(expected)


@pytest.mark.parametrize("door", DOORS, ids=name_of)
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2], "assistant_masks": [0, 0]}, "assistant_masks are all 0"),
        ({"input_ids": [1, 2], "response_mask": [0, 1, 1]}, "response_mask has 3 values for 2 tokens"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [1, 1]}, "seq_lengths add up to 2, but it has 3"),
        ({"input_ids": [1, 2], "seq_lengths": [3, -1]}, "seq_lengths add up to"),
        ({"input_ids": [1, 2], "advantages": [0.5, 0.5, 0.5]}, "'advantages' has 3 values for 2 tokens"),
        (VERL | {"response_mask": [1, 1]}, "'response_mask' is shorter .* lies on padding"),
        (VERL | {"advantages": [0.5, 0.25]}, "'advantages' is shorter .* lies on padding"),
    ],
)
def test_every_door_refuses_the_same_records(tmp_path, door, record, message):
    with pytest.raises(StreampackError, match=message):
        door(tmp_path, [record], ["advantages"])


@pytest.mark.parametrize("door", WRITERS, ids=name_of)
@pytest.mark.parametrize("order", [1, -1])
def test_a_field_that_only_some_records_have_is_refused_with_both_choices(tmp_path, door, order):
    records = [{"input_ids": [1, 2]}, {"input_ids": [3, 4], "gain": [0.5, 1.5]}][::order]
    with pytest.raises(StreampackError, match=r"per.token.*gain.*per.sample.*gain"):
        door(tmp_path, records)


@pytest.mark.parametrize("door", DOORS, ids=name_of)
def test_a_field_that_covers_the_response_is_pointed_out(tmp_path, door, capsys, recwarn):
    (batch,) = door(tmp_path, [{"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1], "gain": [0.5, 1.5]}])
    told = " ".join([*capsys.readouterr().out.split(), *(str(each.message) for each in recwarn)])
    assert batch.fields == {} and "'gain' is as long as the response" in told
    assert ("in per_token" if door in WRITERS[1:] else "in --per-token") in told


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In .* samples")
@pytest.mark.parametrize("door", DOORS, ids=name_of)
def test_rows_of_pack_dataset_give_the_samples_that_went_in(tmp_path, door):
    rng = random.Random(0)
    ids = [[number, *rng.choices(range(1, 99), k=rng.randrange(1, 12))] for number in range(300)]
    masks = [[rng.randrange(2) for _ in row[1:]] + [1] for row in ids]
    rows = pack_dataset(datasets.Dataset.from_dict({"input_ids": ids, "completion_mask": masks}), 24)
    expected = [
        {"input_ids": row, "labels": [X, *np.where(mask, row, X)[1:].tolist()]}
        for row, mask in zip(ids, masks, strict=True)
    ]
    assert delivered(door(tmp_path, list(rows))) == expected
