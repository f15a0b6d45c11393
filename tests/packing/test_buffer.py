import hashlib
import itertools

import numpy as np
import pytest

from streampack import pack_lengths
from streampack.base.randomness import draw
from streampack.errors import ConfigError, PackingError
from streampack.packing.pack import pack_buffered, pack_incrementally
from streampack.packing.registry import BUILT_IN
from streampack.packing.rounds import PATIENCE
from tests.packing.support import assert_packs, random_cases

every_algorithm = pytest.mark.parametrize("algorithm", BUILT_IN)
PLUG_IN = f"{__name__}:plug_in"


def plug_in(lengths, capacity, max_sequences_per_bin, seed):
    return pack_lengths(lengths, capacity, "first_fit_shuffle", max_sequences_per_bin, seed=seed)


def standard_lengths(count):
    lengths = np.clip(np.random.default_rng(0).lognormal(6, 1, count), 8, 4096).astype(np.int64)
    return -(-lengths // 16) * 16


def watch(lengths, capacity, algorithm, **settings):
    """The bins, the most samples ever held, and the longest wait in samples read."""
    bins, read, emitted, most, wait = [], 0, 0, 0, 0

    def positions():
        nonlocal read, most
        for position in range(len(lengths)):
            read += 1
            most = max(most, read - emitted)
            yield position

    for members in pack_incrementally(positions(), lengths.__getitem__, capacity, algorithm, **settings):
        bins.append(members)
        emitted += len(members)
        wait = max(wait, read - min(members))
    return bins, most, wait


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*BUILT_IN, PLUG_IN])
def test_both_forms_give_the_same_valid_bins_within_the_buffer(algorithm):
    for (lengths, capacity, cap), size in zip(
        random_cases(200), itertools.cycle([1, 2, 3, 8, 31, 64, 10**12])
    ):
        settings = {"buffer_size": size, "max_sequences_per_bin": cap, "seed": 2**63 - 1}
        bins, most, _ = watch(lengths, capacity, algorithm, **settings)
        assert_packs(bins, lengths, capacity, cap)
        assert most <= size
        assert pack_buffered(np.array(lengths, np.int64), capacity, algorithm, **settings) == bins


def test_a_plug_in_gets_the_same_buffer_as_a_built_in():
    lengths = standard_lengths(2000)
    ours, theirs = (
        pack_buffered(lengths, 4096, name, buffer_size=64, seed=5) for name in ("first_fit_shuffle", PLUG_IN)
    )
    assert ours == theirs != pack_buffered(lengths, 4096, "first_fit_shuffle", buffer_size=64, seed=6)


@every_algorithm
def test_a_sample_that_completes_no_pack_does_not_starve(algorithm):
    _, _, wait = watch([7, *[5] * 3000], 10, algorithm, buffer_size=16)
    assert wait <= (PATIENCE + 1) * 16


def test_each_tight_pack_starts_with_the_oldest_sample():
    lengths, emitted = standard_lengths(5000).tolist(), set()
    bins, _, wait = watch(lengths, 4096, "tight", buffer_size=64, max_sequences_per_bin=16)
    oldest = 0
    for members in bins:
        assert members[0] == oldest
        emitted.update(members)
        while oldest in emitted:
            oldest += 1
    assert wait < 4 * 64


@every_algorithm
def test_small_cases(algorithm):
    assert len(pack_buffered([1] * 5, 100, algorithm, buffer_size=64, max_sequences_per_bin=2)) == 3
    assert pack_buffered([1] * 3, 100, algorithm, buffer_size=1) == [[0], [1], [2]]
    assert pack_buffered([], 100, algorithm, buffer_size=4, min_bin_count=2) == []
    assert len(pack_buffered([1] * 9, 100, algorithm, buffer_size=64, bin_count_multiple=4)) == 4


def test_concatenative_keeps_the_input_order():
    bins = pack_buffered(standard_lengths(1000), 4096, "concatenative", buffer_size=7)
    assert bins.indices.tolist() == list(range(1000))


@pytest.mark.parametrize(
    ("algorithm", "cap", "least"),
    [
        ("tight", 16, 0.999),
        ("tight", 8, 0.995),
        ("first_fit_decreasing", 16, 0.965),
        ("first_fit_decreasing", None, 0.99),
    ],
)
def test_a_buffer_of_64_fills_the_standard_workload(algorithm, cap, least):
    lengths = standard_lengths(40_000)
    bins = pack_buffered(lengths, 4096, algorithm, buffer_size=64, max_sequences_per_bin=cap)
    assert lengths.sum() / (4096 * len(bins)) >= least


def test_tight_nears_the_lower_bound_where_cap_and_width_both_bind():
    lengths = standard_lengths(40_000)
    bins = pack_buffered(lengths, 10_240, "tight", buffer_size=64, max_sequences_per_bin=16)
    assert len(bins) <= 1.01 * max(lengths.sum() / 10_240, len(lengths) / 16)


GOLDEN = {
    "tight": "fe03253d746a4ba7",
    "best_fit_decreasing": "bd2daad4614a4e4a",
    "first_fit_decreasing": "faee7309ef929a7c",
    "first_fit_shuffle": "34ef5a00eb527c78",
    "modified_first_fit_decreasing": "aa1864ee3abffcfb",
    "greedy_knapsack": "37030670c2441a66",
    "balanced_greedy_knapsack": "79464b7d16e5a3e8",
    "concatenative": "5bb640574fc6806c",
}


@every_algorithm
def test_bins_are_pinned_because_saved_states_depend_on_them(algorithm):
    digest = hashlib.sha256()
    draws = np.array([draw(1, index) for index in range(3000)])
    skewed = (draws % 4096 >> draws // 4096 % 6) + 1
    workloads = [(-(-skewed // 16) * 16, 4096), (skewed, 12_000), (draws % 131_072 + 1, 131_072)]
    for (lengths, capacity), size, cap in itertools.product(workloads, (5, 64, 1024), (None, 16)):
        bins = pack_buffered(
            lengths, capacity, algorithm, buffer_size=size, max_sequences_per_bin=cap, seed=3
        )
        digest.update(str(bins.tolist()).encode())
    assert digest.hexdigest()[:16] == GOLDEN[algorithm]


def test_wrong_settings_of_a_stream_fail_before_it_is_read():
    with pytest.raises(ConfigError, match="buffer_size"):
        pack_incrementally(itertools.count(), int, 8, "tight", buffer_size=0)
    with pytest.raises(ConfigError, match="all bins at once"):
        pack_incrementally(itertools.count(), int, 8, "tight", buffer_size=4, bin_count_multiple=2)


@pytest.mark.parametrize("length", [9, -1, 1.5])
def test_a_wrong_length_in_a_stream_is_named(length):
    with pytest.raises(PackingError, match=f"Sample 1 has length {length}"):
        list(pack_incrementally([1, length], lambda item: item, 8, "tight", buffer_size=4))


def test_tight_refuses_samples_beyond_its_table():
    with pytest.raises(PackingError, match="best_fit_decreasing"):
        pack_buffered([2**25], 2**26, "tight", buffer_size=4)
