import numpy as np
import pytest

from streampack.packing.registry import BUILT_IN
from streampack.plan.order import Interleaving
from streampack.plan.progress import PassOrder
from streampack.plan.segment_packing import pack_segment, pack_slots
from streampack.plan.spans import SpanCap

WIDTH = 1024
PLUG_IN = f"{__name__}:halves"


def span_cap(counts, most):
    return SpanCap(counts[:, None].copy(), np.array([most]))


def halves(lengths, capacity):
    """Neighbours in pairs, where they fit."""
    for first in range(0, len(lengths), 2):
        pair = list(range(first, min(first + 2, len(lengths))))
        yield from [pair] if sum(lengths[at] for at in pair) <= capacity else ([at] for at in pair)


def samples(count=1500):
    """Two of three have up to three pictures. A full pack has about eight."""
    random = np.random.RandomState(0)
    pictures = random.randint(1, 4, count) * (random.randint(0, 3, count) > 0)
    return random.randint(5, 250, count) + 30 * pictures, pictures


def packer(algorithm, **others):
    return {
        "capacity": WIDTH,
        "algorithm": algorithm,
        "buffer_size": 64,
        "max_sequences_per_bin": None,
    } | others


def assert_keeps_the_limits(bins, lengths, pictures, most):
    assert sorted(bins.indices) == list(range(len(lengths))) and np.diff(bins.offsets).all()
    assert bins.loads(lengths).max() <= WIDTH and bins.loads(pictures).max() <= most


@pytest.mark.parametrize("algorithm", [*BUILT_IN, PLUG_IN])
def test_every_packer_keeps_the_cap_and_fills_well(algorithm):
    lengths, pictures = samples()
    own = pack_slots(lengths, packer(algorithm), 0, "")
    assert pack_slots(lengths, packer(algorithm), 0, "", span_cap(pictures, 60)) == own
    for most in (3, 5, 8, 11):
        bins = pack_slots(lengths, packer(algorithm), 0, "", span_cap(pictures, most))
        assert_keeps_the_limits(bins, lengths, pictures, most)
        fewest = max(len(own), pictures.sum() / most)
        assert len(bins) <= fewest * (1.35 if algorithm == "concatenative" else 1.07)


def test_concatenative_keeps_its_order_and_ends_a_pack_at_either_limit():
    lengths, pictures = (
        np.array([500, 500, 30, 30, 30, 30, 30, 30, 30]),
        np.array([0, 1, 1, 2, 1, 0, 0, 0, 0]),
    )
    bins = pack_slots(lengths, packer("concatenative", max_sequences_per_bin=4), 0, "", span_cap(pictures, 3))
    assert bins == [[0, 1], [2, 3], [4, 5, 6, 7], [8]]


def test_the_other_limits_still_hold():
    lengths, pictures = samples()
    limits = packer("tight", max_sequences_per_bin=5, bin_count_multiple=64)
    bins = pack_slots(lengths, limits, 0, "", span_cap(pictures, 6))
    assert_keeps_the_limits(bins, lengths, pictures, 6)
    assert np.diff(bins.offsets).max() == 5 and len(bins) % 64 == 0
    with pytest.warns(UserWarning, match="keeps its own number of packs"):
        few = np.full(3, 2)
        assert len(pack_slots(few, packer("tight", bin_count_multiple=2), 0, "", span_cap(few, 2))) == 3


def test_bundles_of_short_samples_keep_the_cap_too():
    lengths, pictures = np.full(3000, 2), np.arange(3000) % 2
    arguments = (
        packer("greedy_knapsack", buffer_size="auto"),
        PassOrder(0, 1, 0, Interleaving(1, 1, True), 1),
        0,
        "",
    )
    bins = pack_segment(lengths, *arguments, span_cap(pictures, 100))
    assert_keeps_the_limits(bins, lengths, pictures, 100)
    assert len(bins) <= 16
