import json
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict

from streampack import MicroBatchSpec, StreampackError, pack_batch, rearrange_micro_batches, restore_order
from streampack.errors import ConfigError, InputError, PackingError
from tests.batch.micro.support import as_rows, every_kind, jagged
from tests.packing.models import load
from tests.packing.support import assert_packs, random_cases, vectors


def dense_batch(lengths, width=None):
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    return TensorDict(input_ids=mask.long(), attention_mask=mask, batch_size=[len(lengths)])


def jagged_batch(lengths):
    return TensorDict(input_ids=jagged(lengths), batch_size=[len(lengths)])


@pytest.mark.parametrize("make_batch", [dense_batch, jagged_batch])
def test_rows_equal_those_of_verl_wherever_it_keeps_the_cap(shared, make_batch):
    equal = 0
    for case in vectors(shared, "verl", "rearrange_micro_batches"):
        lengths, expected, cap = case["lengths"], case["expected"], case["args"]["max_token_len"]
        if isinstance(expected, dict):
            with pytest.raises(PackingError):
                rearrange_micro_batches(make_batch(lengths), **case["args"])
            continue
        _, indices = rearrange_micro_batches(make_batch(lengths), **case["args"])
        assert_packs(indices, lengths, cap)
        if max(load(rows, lengths) for rows in expected) <= cap:
            assert indices == expected
            equal += 1
    assert equal >= 5


def test_the_cap_and_the_count_limits_always_hold():
    random = np.random.default_rng(0)
    for lengths, capacity, _ in random_cases(300):
        if len(lengths) < 12 or capacity > 5000:
            continue
        least, divisor = random.integers(1, 4, 2)
        lengths = [*lengths, 0, 0]  # so that rounding up always finds a sample
        options = {"min_num_micro_batch": least, "num_batches_divided_by": divisor}
        _, indices = rearrange_micro_batches(jagged_batch(lengths), capacity, **options)
        assert_packs(indices, lengths, capacity)
        assert len(indices) >= least
        assert len(indices) % divisor == 0


def test_real_lengths_set_the_count():
    assert len(rearrange_micro_batches(dense_batch([7] * 8), 8)[0]) == 8
    assert rearrange_micro_batches(dense_batch([3, 4], width=100), 8)[1] == [[0, 1]]
    with pytest.raises(PackingError, match="Sample 1 has length 9, but max_token_len is 8"):
        rearrange_micro_batches(dense_batch([1, 9]), 8)


def test_the_heaviest_micro_batch_runs_in_the_middle():
    batch = dense_batch([6, 7, 8, 9, 10])
    assert rearrange_micro_batches(batch, 10)[1] == [[0], [2], [4], [3], [1]]
    assert rearrange_micro_batches(batch, 10, use_dynamic_bsz_balance=False)[1] == [[4], [3], [2], [1], [0]]


@pytest.mark.parametrize("cap", [11, 100])
def test_restoring_gives_back_every_field(cap):
    batch = every_kind([4, 0, 7, 1, 3, 3, 5, 6])
    parts, indices = rearrange_micro_batches(batch, cap, force_group_size=2)
    restored = restore_order(parts, indices)
    assert as_rows(restored) == as_rows(batch)
    assert restored["temperature"] == 0.7
    assert restored["input_ids"].lengths() is None


def test_outputs_of_any_kind_are_restored_with_their_gradients():
    indices = [[2, 0], [1]]
    weights = torch.tensor([20.0, 0.0, 10.0], requires_grad=True)
    assert restore_order([["c", "a"], ["b"]], indices) == ["a", "b", "c"]
    assert restore_order(weights, indices).tolist() == [0, 10, 20]
    assert restore_order(weights.split([2, 1]), indices).tolist() == [0, 10, 20]
    rows = [
        torch.nested.as_nested_tensor(part, layout=torch.jagged)
        for part in ([weights[:2], weights[2:]], [weights])
    ]
    restored = restore_order(rows, indices)
    assert [row.tolist() for row in restored.unbind()] == [[10], [20, 0, 10], [20, 0]]
    restored.values().sum().backward()
    assert weights.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("has_lengths", [False, True])
def test_outputs_with_padding_after_their_rows_are_laid_out_like_the_rollouts(has_lengths):
    rows = [list(range(10 * number, 10 * number + length)) for number, length in enumerate([5, 9, 3, 7, 4])]
    micros, indices = pack_batch([{"input_ids": row} for row in rows], MicroBatchSpec(12))
    outputs = []
    for ids in (micro.samples()["input_ids"] for micro in micros):
        padded = torch.nn.functional.pad(ids.values(), (0, 3))
        lengths = ids.offsets().diff() if has_lengths else None
        outputs.append(torch.nested.nested_tensor_from_jagged(padded, ids.offsets(), lengths))
    assert [row.tolist() for row in restore_order(outputs, indices).unbind()] == rows


def test_outputs_that_do_not_match_are_refused():
    with pytest.raises(PackingError, match="exactly once"):
        restore_order(torch.zeros(2), [[0], [0]])
    with pytest.raises(PackingError, match=r"have \[1, 2\] rows, but the indices call for \[2, 1\]"):
        restore_order([torch.zeros(1), torch.zeros(2)], [[0, 1], [2]])
    with pytest.raises(InputError, match="pad them to one width"):
        restore_order([torch.zeros(1, 2), torch.zeros(1, 3)], [[0], [1]])
    with pytest.raises(InputError, match="one row for each sample"):
        restore_order([torch.tensor(1.0)], [[0]])
    with pytest.raises(InputError, match=r"differ in the keys \['attention_mask'\]"):
        restore_order([dense_batch([1]), jagged_batch([1])], [[0], [1]])


def test_wrong_arguments_are_named():
    with pytest.raises(InputError, match="has neither"):
        rearrange_micro_batches(TensorDict(input_ids=torch.zeros(2, 3), batch_size=[2]), 8)
    with pytest.raises(ConfigError, match="num_batches_divided_by"):
        rearrange_micro_batches(dense_batch([1]), 8, num_batches_divided_by=0)
    with pytest.raises(PackingError, match="force_group_size is 2, so it must divide"):
        rearrange_micro_batches(dense_batch([1, 1, 1]), 8, force_group_size=2)


EVEN = {"num_batches_divided_by": 2}
# For each of two ranks: its lengths, its options, and its count or a part of its error. The cap is 8.
SCENARIOS = [
    [([4] * 4, EVEN, 4), ([4] * 6, EVEN, 4)],
    [([7] * 8, {}, 8), ([1] * 9, {}, 8)],
    [([4] * 3, EVEN, "has only 3 samples"), ([4] * 6, EVEN, "has only 3 samples")],
    [([5] * 5, {}, "has only 4 samples"), ([1] * 4, {}, "has only 4 samples")],
    [([1, 1], {}, "Rank 1 of dp_group"), ([1, 9], {}, "has length 9")],
    [([1] * 4, EVEN, "equal on all ranks"), ([1] * 4, {}, "equal on all ranks")],
    [([8], {"same_micro_num_in_dp": False}, 1), ([8, 8], {"same_micro_num_in_dp": False}, 2)],
    [([1, 1], {}, 2), ([8, 8], {}, 2)],
]


def run_rank(rank, folder):
    rendezvous = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=120), world_size=2, rank=rank)
    outcomes = []
    for lengths, options, _ in (scenario[rank] for scenario in SCENARIOS):
        try:
            outcomes.append(rearrange_micro_batches(dense_batch(lengths), 8, dist.group.WORLD, **options)[1])
        except StreampackError as error:
            outcomes.append(str(error))
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.long
def test_all_ranks_get_one_count_or_all_fail(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        for scenario, outcome in zip(SCENARIOS, outcomes, strict=True):
            lengths, _, expected = scenario[rank]
            if isinstance(expected, str):
                assert expected in outcome
            else:
                assert len(outcome) == expected
                assert_packs(outcome, lengths, 8)
