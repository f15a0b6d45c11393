import pickle

import numpy as np
import pytest

from streampack import pack_lengths
from streampack.errors import ConfigError, PackingError
from streampack.packing.bins import Bins
from streampack.packing.registry import BUILT_IN
from tests.packing import models
from tests.packing.support import assert_packs, random_cases, vectors

every_algorithm = pytest.mark.parametrize("algorithm", BUILT_IN)


@pytest.mark.parametrize("algorithm", sorted(set(BUILT_IN) - {"tight", "best_fit_decreasing"}))
def test_bins_equal_those_of_nemo_rl(shared, algorithm):
    for case in vectors(shared, "nemo-rl", algorithm):
        options, expected = dict(case["args"]), case["expected"]
        capacity = options.pop("bin_capacity")
        if isinstance(expected, dict):
            with pytest.raises(PackingError):
                pack_lengths(case["lengths"], capacity, algorithm, **options)
            continue
        bins = pack_lengths(case["lengths"], capacity, algorithm, **options)
        assert_packs(bins, case["lengths"], capacity, options.get("max_sequences_per_bin"))
        assert len(bins) % options.get("bin_count_multiple", 1) == 0
        assert expected is None or bins == expected


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", sorted(set(BUILT_IN) - {"tight"}))
def test_bins_equal_those_of_a_slow_model(algorithm):
    for lengths, capacity, cap in random_cases(600):
        expected = getattr(models, algorithm)(lengths, capacity, cap)
        assert pack_lengths(lengths, capacity, algorithm, cap) == expected, (lengths, capacity, cap)


@pytest.mark.slow
@pytest.mark.parametrize("delta", [1, 20, 500])
def test_balanced_knapsack_delta_adds_starting_bins(delta):
    for lengths, capacity, cap in random_cases(60):
        bins = pack_lengths(lengths, capacity, "balanced_greedy_knapsack", cap, balanced_knapsack_delta=delta)
        assert bins == models.balanced_greedy_knapsack(lengths, capacity, cap, delta)


def test_tight_never_needs_more_bins_than_first_fit_decreasing_and_sometimes_fewer():
    saved = 0
    for lengths, capacity, cap in random_cases(1000):
        bins = pack_lengths(lengths, capacity, max_sequences_per_bin=cap)
        assert_packs(bins, lengths, capacity, cap)
        difference = len(pack_lengths(lengths, capacity, "first_fit_decreasing", cap)) - len(bins)
        assert difference >= 0
        saved += difference
    assert saved > 0


def test_tight_pairs_long_samples_with_short_ones_under_a_cap():
    lengths = [3] * 30 + [1] * 30
    assert len(pack_lengths(lengths, 12, "first_fit_decreasing", 6)) == 13
    assert len(pack_lengths(lengths, 12, "tight", 6)) == 10


@every_algorithm
@pytest.mark.parametrize("capacity", [8192, 8193])
def test_an_exact_fit_fits(algorithm, capacity):
    assert len(pack_lengths([4096] * 4, capacity, algorithm)) == 2


@every_algorithm
def test_padded_lengths_count_in_full(algorithm):
    assert len(pack_lengths([3, 3, 2], 8, algorithm)) == 1
    assert len(pack_lengths([4, 4, 4], 8, algorithm)) == 2


@every_algorithm
def test_an_overlong_sample_is_named(algorithm):
    with pytest.raises(PackingError, match=r"Sample 0 has length 5, but capacity is 4 \(1 of 4"):
        pack_lengths([5, 2, 3, 1], 4, algorithm)


@every_algorithm
def test_vast_numbers_need_no_vast_tables(algorithm):
    lengths = [6 * 10**11, 5 * 10**11 + 1, 7 * 10**11, 3]
    assert_packs(pack_lengths(lengths, 10**12, algorithm), lengths, 10**12)
    assert len(pack_lengths([3, 1, 2], 10**30, algorithm, 10**30)) == 1


@every_algorithm
def test_half_a_million_lengths_keep_every_limit(algorithm):
    lengths = np.random.default_rng(0).integers(1, 4097, 500_000)
    bins = pack_lengths(lengths, 4096, algorithm)
    assert np.array_equal(np.sort(bins.indices), np.arange(len(lengths)))
    assert bins.loads(lengths).max() <= 4096


def test_the_shuffle_follows_its_seed():
    first, again, other = (pack_lengths(range(50), 60, "first_fit_shuffle", seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_added_bins_drain_the_largest_bin_first():
    bins = pack_lengths([1] * 5, 3, "concatenative", min_bin_count=3, bin_count_multiple=5)
    assert bins == [[0], [3], [2], [1], [4]]


def test_lengths_may_be_any_flat_sequence_of_integers():
    import torch

    strided = np.array([5, 0, 3, 0, 4, 0], np.uint8)[::2]
    for lengths in ((5, 3, 4), iter([5, 3, 4]), strided, list(strided), torch.tensor([5, 3, 4])):
        assert pack_lengths(lengths, 8) == [[0, 1], [2]]


@pytest.mark.parametrize(
    "lengths", [[1.5], [[1, 2]], [[1], [1, 2]], ["3"], [None], [-1], [2**70], 5, [2**60] * 4]
)
def test_other_lengths_are_refused(lengths):
    with pytest.raises(PackingError):
        pack_lengths(lengths, 2**61)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 0}, "capacity must be an integer of at least 1, but is 0"),
        ({"capacity": 8.0}, "capacity must be"),
        ({"max_sequences_per_bin": 0}, "max_sequences_per_bin must be"),
        ({"bin_count_multiple": 0}, "bin_count_multiple must be"),
        ({"seed": "a"}, "seed must be"),
        ({"min_bins_count": 2}, "no option 'min_bins_count'. Did you mean 'min_bin_count'"),
        ({"balanced_knapsack_delta": 2}, "'tight' has no option"),
        ({"algorithm": "tihgt"}, "Did you mean 'tight'.*concatenative"),
    ],
)
def test_wrong_settings_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        pack_lengths([1], **{"capacity": 8, **arguments})


def test_bins_behave_as_a_list_of_lists():
    lists = [[2, 0], [], [1]]
    bins = Bins.from_lists(lists)
    assert bins == lists == list(bins)
    assert bins != lists[::-1]
    assert (len(bins), bins[0], bins[-1], bins[1:]) == (3, [2, 0], [1], [[], [1]])
    assert bins.loads([10, 20, 30]).tolist() == [40, 0, 20]
    assert pickle.loads(pickle.dumps(bins)) == bins
    assert repr(bins) == "Bins([[2, 0], [], [1]])"
    assert repr(pack_lengths([1] * 2000, 1)).endswith("[11], ... 1,988 more])")
    with pytest.raises(IndexError):
        bins[3]
