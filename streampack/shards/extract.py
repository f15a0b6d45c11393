"""Compiled loops that read samples' bytes and copy their fields. `ShardIndex` has checked the bounds."""

from typing import Any

import numba
import numpy as np
from numba import types

from streampack.base.arrays import convert
from streampack.base.tables import row_type
from streampack.jit import kernel

# A file among the bytes that were read. Its size is -1 if the sample has none.
FOUND = row_type(np.int64, "start", "size", "skip", "type")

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
    """Each sample's file of one field, as a row of FOUND."""
    found = np.empty(len(samples), FOUND)
    for at in range(len(samples)):
        row = found[at]
        row["start"] = row["size"] = row["skip"] = row["type"] = -1
        for number in range(member_offsets[samples[at]], member_offsets[samples[at] + 1]):
            member = members[number]
            if member["field"] == field:
                row["start"], row["size"] = starts[at] + member["offset"], member["size"]
                row["skip"], row["type"] = member["skip"], member["type"]
    return found


@kernel
def copy_integers(raw: np.ndarray, found: np.ndarray, cuts: np.ndarray, out: np.ndarray) -> None:
    """Copy `count` values from `first` of each found array, whatever their width, to `place` in `out`."""
    for at in range(len(cuts)):
        cut, file = cuts[at], found[at]
        target = out[cut["place"] : cut["place"] + cut["count"]]
        if file["size"] < 0:
            target[:] = 1  # only a mask can be absent, and then every token trains
            continue
        width = file["type"] & 15
        start = file["start"] + file["skip"] + cut["first"] * width
        data = raw[start : start + cut["count"] * width]
        if width == 1:
            convert(data, target)
        elif width == 2:
            convert(data.view(np.uint16), target)
        elif width == 4:
            convert(data.view(np.uint32), target)
        else:
            convert(data.view(np.uint64), target)
