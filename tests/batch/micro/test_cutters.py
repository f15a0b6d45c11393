import numpy as np
import pytest

from streampack import MicroBatchSpec
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.errors import PackingError


def groups_of(lengths, count, cap=None):
    bins = cutter_for(MicroBatchSpec(cap), True, 1000).allocate(
        Units.single(np.array(lengths, np.int64)), count
    )
    return [group.tolist() for group in np.split(bins.indices, bins.offsets[1:-1])]


def fewest_groups(falling, cap):
    if not falling:
        return 0
    sizes = range(1, min(cap // falling[0], len(falling)) + 1)
    return 1 + min(fewest_groups(falling[size:], cap) for size in sizes)


def test_like_lengths_go_together_and_empty_groups_come_last():
    assert groups_of([2, 9, 3, 10, 2], 2, cap=20) == [[0, 2, 4], [1, 3]]
    assert groups_of([4] * 8, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert groups_of([5, 7], 4) == [[0], [1], [], []]
    assert groups_of([], 2) == [[], []]
    with pytest.raises(PackingError, match="need 2 padded micro-batches"):
        groups_of([9, 1, 1], 1, cap=20)


def test_any_count_from_the_fewest_up_is_reached_under_the_cap():
    random = np.random.RandomState(0)
    for _ in range(200):
        lengths, cap = random.randint(1, 20, random.randint(1, 10)), random.randint(20, 60)
        (count,) = cutter_for(MicroBatchSpec(cap), True, 1000).count(
            Units.single(lengths), np.array([0, len(lengths)])
        )
        assert count == fewest_groups(sorted(lengths, reverse=True), cap)
        for asked in range(count, len(lengths) + 2):
            groups = groups_of(lengths, asked, cap)
            assert len(groups) == asked and sum(map(bool, groups)) == min(asked, len(lengths))
            assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
            assert all(len(group) * lengths[group].max() <= cap for group in groups if group)


def test_counts_keep_the_spec_and_without_a_cap_the_batchs_size():
    lengths, offsets = np.array([50, 1, 1, 1, 5, 5]), np.array([0, 4, 6, 6])
    assert cutter_for(MicroBatchSpec(), True, 64).count(Units.single(lengths), offsets).tolist() == [2, 1, 1]
    spec = MicroBatchSpec(50, n_mbs=3, n_mbs_divisor=2)
    assert cutter_for(spec, True, 64).count(Units.single(lengths), offsets).tolist() == [4, 4, 4]


def test_even_micro_batches_count_the_cost_of_media():
    units = Units.single(np.full(6, 10))._replace(extra_cost=np.array([10, 0, 10, 0, 0, 0]))
    for algorithm in ("kk", "ffd"):
        bins = cutter_for(MicroBatchSpec(30, packing_algorithm=algorithm), False, 60).allocate(units, 4)
        assert [0] in bins.tolist() and [2] in bins.tolist()
    lopsided = units._replace(extra_cost=np.array([10, 10, 10, 0, 0, 0]))
    bins = cutter_for(MicroBatchSpec(30, packing_algorithm="kk"), False, 60).allocate(lopsided, 2)
    assert bins.loads(units.slots).tolist() == [30, 30] and sorted(bins.loads(lopsided.extra_cost)) == [
        10,
        20,
    ]
