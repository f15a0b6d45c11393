"""A segment's pieces into packs, with so little reordering that a state can list it."""

from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of, run_sums, span_indices
from streampack.base.jit import kernel
from streampack.base.randomness import draw, permutation
from streampack.config.schema import AUTO, DEFAULT_BUFFER
from streampack.packing.bins import Bins
from streampack.packing.built_in import BUILT_IN
from streampack.packing.picture_cap import PictureCap
from streampack.plan.opened import keep_picture_cap, pack_slots, sized_for
from streampack.plan.progress import PassOrder

# The bundle that each unit belongs to, for half a pack. Packers need several sizes to fill one well.
_UNITS = np.repeat(np.arange(16), np.arange(1, 17))


@kernel
def shuffled_nearby(first: int, end: int, window: int, run: int, key: int) -> np.ndarray:
    """first..end, where both are edges of windows, with the runs of each window shuffled.

    The last window may be short, and what is left over in it stays in place.
    """
    order = np.arange(first, end)
    for start in range(first, end, window):
        runs = permutation(min(window, end - start) // run, draw(key, start))
        for number in range(len(runs)):
            for at in range(run):
                order[start - first + number * run + at] = start + runs[number] * run + at
    return order


def _bundles(slots: np.ndarray, width: int) -> np.ndarray:
    """Offsets that cut the pieces into runs of 1 to 16 units, in turn. A longer piece is alone."""
    unit = max(width // (2 * len(_UNITS)), 1)
    is_long, numbers = slots > 16 * unit, _UNITS[np.cumsum(slots) // unit % len(_UNITS)]
    is_first = np.append(True, (numbers[1:] != numbers[:-1]) | is_long[1:] | is_long[:-1])
    return np.append(np.flatnonzero(is_first), len(slots))


def _replaced(bins: Bins, starts: np.ndarray, counts: np.ndarray) -> Bins:
    """Each index stands for a run of others."""
    sizes = counts[bins.indices]
    return Bins(span_indices(starts[bins.indices], sizes), offsets_of(sizes)[bins.offsets])


def pack_segment(
    slots: np.ndarray,
    packer: dict[str, Any],
    leg: PassOrder,
    key: int,
    owner: str,
    pictures: PictureCap | None = None,
) -> Bins:
    built_in, sized = BUILT_IN.get(packer["algorithm"]), sized_for(packer, slots, leg.lanes)
    if not len(slots) or (built_in and built_in.pack_items):  # it takes the oldest samples first
        return pack_slots(slots, sized, key, owner, pictures)
    # The others pack a buffer as a whole. They would scatter one of thousands, so they get bundles instead.
    if (
        packer["buffer_size"] == AUTO
        and sized["buffer_size"] > 2 * DEFAULT_BUFFER
        and not packer["max_sequences_per_bin"]
    ):
        edges = _bundles(slots, packer["capacity"])
        bins = pack_segment(run_sums(slots, edges), packer | {"buffer_size": DEFAULT_BUFFER}, leg, key, owner)
        return keep_picture_cap(_replaced(bins, edges[:-1], np.diff(edges)), slots, sized, owner, pictures)
    bins = pack_slots(slots, sized, key, owner, pictures)
    if not leg.seating.shuffle:
        return bins
    # Their packs come sorted by length.
    order = shuffled_nearby(0, len(bins), max(2, sized["buffer_size"] * len(bins) // len(slots)), 1, key)
    counts = np.diff(bins.offsets)[order]
    return Bins(bins.indices[span_indices(bins.offsets[order], counts)], offsets_of(counts))
