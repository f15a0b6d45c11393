"""Compiled loops that read samples' bytes and copy their fields. `ShardIndex` has checked the bounds."""

from typing import Any

import numba
import numpy as np
from numba import types

from streampack.base.arrays import convert
from streampack.jit import kernel
from streampack.shards.index import FIELD, OFFSET, SIZE, SKIP, TYPE

# The C library's own, called without Python: a sample costs one system call and nothing more.
_pread: Any = types.ExternalFunction("pread", numba.intp(numba.intc, numba.uintp, numba.uintp, numba.int64))


@kernel
def read_spans(descriptor: int, offsets: np.ndarray, sizes: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """Read rising spans of a file into `raw`, back to back, and say where each starts.

    Neighbours take one call, and a repeated span is read once. What cannot be read is zeroed.
    """
    starts = np.empty(len(offsets), np.int64)
    filled = span = 0
    while span < len(offsets):
        first = end = offsets[span]
        while span < len(offsets) and offsets[span] <= end:
            starts[span] = filled + offsets[span] - first
            end = offsets[span] + sizes[span]
            span += 1
        stop = filled + end - first
        while filled < stop:
            count = _pread(
                np.intc(descriptor),
                np.uintp(raw.ctypes.data + filled),
                np.uintp(stop - filled),
                end - stop + filled,
            )
            if count <= 0:
                raw[filled:stop] = 0
                break
            filled += count
        filled = stop
    return starts


@kernel
def find_members(
    members: np.ndarray, member_offsets: np.ndarray, samples: np.ndarray, starts: np.ndarray, field: int
) -> np.ndarray:
    """Each sample's file of one field: where it starts in `raw`, its size (-1 if absent), skip and type."""
    found = np.full((len(samples), 4), -1, np.int64)
    for at in range(len(samples)):
        for member in range(member_offsets[samples[at]], member_offsets[samples[at] + 1]):
            if members[member, FIELD] == field:
                found[at, 0] = starts[at] + members[member, OFFSET]
                found[at, 1] = members[member, SIZE]
                found[at, 2] = members[member, SKIP]
                found[at, 3] = members[member, TYPE]
    return found


@kernel
def copy_integers(raw: np.ndarray, found: np.ndarray, cuts: np.ndarray, out: np.ndarray) -> None:
    """For each row (first token, count, place) of `cuts`, copy those values of any width into `out`."""
    for at in range(len(cuts)):
        first, count, place = cuts[at, 0], cuts[at, 1], cuts[at, 2]
        target = out[place : place + count]
        if found[at, 1] < 0:
            target[:] = 1  # only a mask can be absent, and then every token trains
            continue
        width = found[at, 3] & 15
        start = found[at, 0] + found[at, 2] + first * width
        data = raw[start : start + count * width]
        if width == 1:
            convert(data, target)
        elif width == 2:
            convert(data.view(np.uint16), target)
        elif width == 4:
            convert(data.view(np.uint32), target)
        else:
            convert(data.view(np.uint64), target)
