"""Packing a segment's pieces with the config's packer, with so little reordering that a state can list it."""

from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of, run_sums, span_indices
from streampack.base.jit import kernel
from streampack.base.randomness import draw, permutation
from streampack.config.schema import AUTO, DEFAULT_BUFFER, WRAPPED, Config
from streampack.errors import ConfigError, warn
from streampack.packing.bins import Bins
from streampack.packing.pack import BinCountError, pack_buffered, reach_bin_count
from streampack.packing.registry import BUILT_IN, get_packer
from streampack.plan.progress import PassOrder
from streampack.plan.spans import SpanCap

_MIN_AUTO_BUFFER, _MAX_AUTO_BUFFER = 32, 1 << 17


def packer_arguments(config: Config) -> dict[str, Any]:
    """The config's packing keys as `pack_buffered` and `pack_incrementally` take them, but for `auto`."""
    packing = config.packing
    try:
        get_packer(packing.algorithm)
    except ConfigError as error:
        raise ConfigError(f"{config.key('packing.algorithm')} is {packing.algorithm!r}: {error}") from None
    return {
        "capacity": packing.max_input_seq_length,
        "algorithm": packing.algorithm,
        "buffer_size": packing.packing_buffer_size or 1,
        "max_sequences_per_bin": packing.max_sequences_per_bin,
        **packing.packer_options(),
    }


def sized_for(packer: dict[str, Any], slots: np.ndarray, lanes: int = 1) -> dict[str, Any]:
    """With an `auto` buffer made large enough for two packs of the short ones among these pieces.

    A state lists what waits in each lane's buffer, so more lanes have smaller ones.
    """
    if packer["buffer_size"] != AUTO:
        return packer
    width = packer["capacity"]
    short = int(np.partition(slots, len(slots) // 4)[len(slots) // 4]) if len(slots) else width
    wanted = 2 * min(width // short, packer["max_sequences_per_bin"] or width)
    return packer | {
        "buffer_size": min(max(DEFAULT_BUFFER // lanes, _MIN_AUTO_BUFFER, wanted), _MAX_AUTO_BUFFER)
    }


def check_packer(config: Config) -> None:
    """Wrong options fail here, at start-up."""
    if config.packing.algorithm != WRAPPED:
        nothing = np.empty(0, np.int64)
        pack_buffered(nothing, **sized_for(packer_arguments(config), nothing))


def pack_slots(
    slots: np.ndarray, packer: dict[str, Any], seed: int, owner: str, span_cap: SpanCap | None = None
) -> Bins:
    """Pack a segment. If it has too few samples for the count of packs that is asked for, only warn."""
    try:
        bins = pack_buffered(slots, seed=seed, **packer)
    except BinCountError as error:
        _warn_of_the_count(owner, error)
        packer = packer | {"min_bin_count": 1, "bin_count_multiple": 1}
        bins = pack_buffered(slots, seed=seed, **packer)
    return keep_span_cap(bins, slots, packer, owner, span_cap)


def keep_span_cap(
    bins: Bins, slots: np.ndarray, packer: dict[str, Any], owner: str, span_cap: SpanCap | None
) -> Bins:
    """The packer's own bins, unless one has too many spans."""
    if span_cap is None or span_cap.is_kept_by(bins):
        return bins
    width, size = packer["capacity"], packer["buffer_size"]
    cap = min(packer["max_sequences_per_bin"] or size, size)
    if packer["algorithm"] == "concatenative":
        bins = span_cap.in_order(slots, width, cap)
    else:
        bins = span_cap.refilled(bins, slots, width, cap, size)
    try:
        return reach_bin_count(bins, packer.get("min_bin_count", 0), packer.get("bin_count_multiple", 1))
    except BinCountError as error:
        _warn_of_the_count(owner, error)
        return bins


def _warn_of_the_count(owner: str, error: BinCountError) -> None:
    warn(f"A segment of {owner} keeps its own number of packs: {error}", stacklevel=3)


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
    pass_order: PassOrder,
    key: int,
    owner: str,
    span_cap: SpanCap | None = None,
) -> Bins:
    built_in, sized = BUILT_IN.get(packer["algorithm"]), sized_for(packer, slots, pass_order.buffers)
    if not len(slots) or (built_in and built_in.pack_items):  # it takes the oldest samples first
        return pack_slots(slots, sized, key, owner, span_cap)
    # The others pack a buffer as a whole. They would scatter one of thousands, so they get bundles instead.
    if (
        packer["buffer_size"] == AUTO
        and sized["buffer_size"] > 2 * DEFAULT_BUFFER
        and not packer["max_sequences_per_bin"]
    ):
        edges = _bundles(slots, packer["capacity"])
        bins = pack_segment(
            run_sums(slots, edges), packer | {"buffer_size": DEFAULT_BUFFER}, pass_order, key, owner
        )
        return keep_span_cap(_replaced(bins, edges[:-1], np.diff(edges)), slots, sized, owner, span_cap)
    bins = pack_slots(slots, sized, key, owner, span_cap)
    if not pass_order.interleaving.shuffle:
        return bins
    # Their packs come sorted by length.
    order = shuffled_nearby(0, len(bins), max(2, sized["buffer_size"] * len(bins) // len(slots)), 1, key)
    counts = np.diff(bins.offsets)[order]
    return Bins(bins.indices[span_indices(bins.offsets[order], counts)], offsets_of(counts))
