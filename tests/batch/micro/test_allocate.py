import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from streampack import MicroBatchSpec, allocate_micro_batches
from streampack.batch.micro.allocate import allocate_exactly, count_micro_batches
from streampack.config.schema import MicroBatchConfig
from streampack.errors import ConfigError, PackingError
from tests.packing import models
from tests.packing.support import assert_packs, random_cases, vectors

both_algorithms = pytest.mark.parametrize("algorithm", ["ffd", "kk"])


def spread(groups, lengths):
    return np.ptp([models.load(members, lengths) for members in groups])


def beside_areal(shared, algorithm):
    """(lengths, our groups, AReaL's) for each vector where AReaL keeps the limits; we refuse the others."""
    for case in vectors(shared, "areal", f"{algorithm}_allocate"):
        lengths, theirs, arguments = case["lengths"], case["expected"], case["args"]
        least, divisor = arguments["min_groups"], arguments["n_groups_divisor"]
        spec = MicroBatchSpec(arguments["capacity"], least, divisor, packing_algorithm=algorithm)
        if isinstance(theirs, dict) or len(theirs) % divisor:
            with pytest.raises(PackingError):
                allocate_micro_batches(lengths, spec)
            continue
        ours = allocate_micro_batches(lengths, spec)
        assert_packs(ours, lengths, arguments["capacity"])
        assert len(ours) % divisor == 0
        assert len(ours) >= (least or 1)
        yield lengths, ours, theirs


@both_algorithms
def test_no_more_groups_than_areal(shared, algorithm):
    assert sum(len(theirs) - len(ours) for _, ours, theirs in beside_areal(shared, algorithm)) >= 0


def test_kk_has_no_wider_spread_than_areal(shared):
    cases = beside_areal(shared, "kk")
    assert sum(spread(theirs, lengths) - spread(ours, lengths) for lengths, ours, theirs in cases) >= 0


@both_algorithms
def test_every_limit_holds_or_the_call_fails(algorithm):
    random = np.random.default_rng(1)
    for lengths, capacity, _ in random_cases(400):
        least, divisor = random.integers(1, 6, 2)
        spec = MicroBatchSpec(capacity, least, divisor, packing_algorithm=algorithm)
        (planned,) = count_micro_batches(lengths, [0, len(lengths)], spec)
        try:
            groups = allocate_micro_batches(lengths, spec)
        except PackingError:
            assert planned > len(lengths)
            continue
        assert_packs(groups, lengths, capacity)
        assert least <= len(groups) <= planned
        assert len(groups) % divisor == 0
        assert groups == sorted(map(sorted, groups))


def test_ffd_is_first_fit_decreasing():
    assert allocate_micro_batches([7, 6, 3], MicroBatchSpec(10)) == [[0, 2], [1]]


def test_ffd_spreads_samples_over_the_groups_that_are_asked_for():
    for spec in (MicroBatchSpec(100, n_mbs=4), MicroBatchSpec(n_mbs_divisor=4)):
        assert list(map(len, allocate_micro_batches([5] * 12, spec))) == [3] * 4


def test_kk_stays_balanced_under_a_close_cap():
    random = np.random.default_rng(0)
    for _ in range(50):
        lengths = random.integers(1, 2049, 64).tolist()
        groups = allocate_micro_batches(lengths, MicroBatchSpec(4096, packing_algorithm="kk"))
        assert_packs(groups, lengths, 4096)
        assert len(groups) <= len(models.greedy_knapsack(lengths, 4096, None))
        assert spread(groups, lengths) < 4096 // 8


@both_algorithms
def test_the_token_total_alone_does_not_set_the_count(algorithm):
    assert len(allocate_micro_batches([7] * 8, MicroBatchSpec(8, packing_algorithm=algorithm))) == 8
    with pytest.raises(PackingError, match="Sample 1 has length 9, but max_tokens_per_mb is 8"):
        allocate_micro_batches([1, 9], MicroBatchSpec(8, packing_algorithm=algorithm))


@both_algorithms
def test_granularity_keeps_neighbours_together(algorithm):
    spec = MicroBatchSpec(10, granularity=2, packing_algorithm=algorithm)
    assert allocate_micro_batches([1, 4, 8, 2, 2, 3], spec) == [[0, 1, 4, 5], [2, 3]]
    with pytest.raises(PackingError, match="must divide the number of samples, 3"):
        allocate_micro_batches([1, 1, 1], spec)
    with pytest.raises(PackingError, match="samples 2 to 3 together, and they have 12 tokens"):
        allocate_micro_batches([1, 1, 6, 6], spec)


@both_algorithms
def test_any_count_from_the_planned_one_up_is_reached(algorithm):
    for lengths, capacity, _ in random_cases(300, seed=2):
        spec = MicroBatchSpec(capacity, packing_algorithm=algorithm)
        (planned,) = count_micro_batches(lengths, [0, len(lengths)], spec)
        for count in (planned, planned + 1, planned + 7):
            groups = allocate_exactly(lengths, spec, count).tolist()
            filled = min(count, len(lengths))
            assert groups[filled:] == [[]] * (count - filled)
            assert_packs(groups[:filled], lengths, capacity)
            assert groups == [sorted(members) for members in groups]


def test_counts_are_for_each_batch():
    lengths, offsets = np.array([7, 7, 7, 7, 7, 4, 4, 1]), np.array([0, 5, 5, 8])
    assert count_micro_batches(lengths, offsets, MicroBatchSpec(8)).tolist() == [5, 1, 2]
    assert count_micro_batches(lengths, offsets, MicroBatchSpec(8, 3, 2)).tolist() == [6, 4, 4]
    assert count_micro_batches(lengths, offsets, MicroBatchSpec()).tolist() == [1, 1, 1]
    with pytest.raises(PackingError, match="offsets"):
        count_micro_batches(lengths, [0, 9], MicroBatchSpec(8))
    with pytest.raises(PackingError, match="need 6 micro-batches"):
        allocate_exactly(lengths[:7], MicroBatchSpec(8), 5)
    with pytest.raises(ConfigError, match="granularity 1"):
        allocate_exactly(lengths, MicroBatchSpec(granularity=2), 2)


def test_a_spec_is_frozen_and_copied_with_changes():
    spec = MicroBatchSpec(max_tokens_per_mb=8, n_mbs=None)
    assert MicroBatchSpec.new(spec, n_mbs=2) == MicroBatchSpec(8, 2, 1, 1, "ffd")
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.n_mbs = 2
    with pytest.raises(ConfigError, match="Did you mean 'n_mbs'"):
        MicroBatchSpec.new(spec, n_mb=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens_per_mb", 0),
        ("n_mbs", 1.5),
        ("n_mbs_divisor", None),
        ("granularity", True),
        ("packing_algorithm", "bfd"),
    ],
)
def test_a_wrong_field_is_named(name, value):
    with pytest.raises(ConfigError, match=f"{name} must be .* but is {value!r}"):
        MicroBatchSpec(**{name: value})


def test_the_spec_loads_no_numba_and_allocation_no_torch():
    program = (
        "import sys, streampack.batch.micro.spec, streampack.packing.registry;"
        "assert 'numba' not in sys.modules;"
        "import streampack.batch.micro.allocate; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_spec_has_the_fields_of_the_configs_section():
    assert dataclasses.asdict(MicroBatchSpec()) == dict(MicroBatchConfig(packing_algorithm="ffd"))
