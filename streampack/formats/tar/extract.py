"""Compiled loops that read samples' bytes and copy their fields. `ShardIndex` has checked the bounds."""

from typing import Any

import numba
import numpy as np
from numba import types

from streampack.base.arrays import convert
from streampack.base.jit import kernel, lean_kernel
from streampack.base.tables import row_type
from streampack.formats.samples.tokens import IGNORE

# A file among the bytes that were read. Its size is -1 if the sample has none.
FOUND = row_type(np.int64, "start", "size", "skip", "type")

# The C library's own, called without Python: a sample costs one system call and nothing more.
_pread: Any = types.ExternalFunction("pread", numba.intp(numba.intc, numba.uintp, numba.uintp, numba.int64))


@lean_kernel
def read_bytes(descriptor: int, offset: int, out: np.ndarray) -> int:
    """Fill `out`, even if it is marked read-only, and return how many bytes could be had."""
    filled, size, address = 0, len(out), np.int64(out.ctypes.data)
    while filled < size:
        count = _pread(
            np.intc(descriptor), np.uintp(address + filled), np.uintp(size - filled), offset + filled
        )
        if count <= 0:
            break
        filled += count
    return filled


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
        count = read_bytes(descriptor, first, raw[filled:stop])
        raw[filled + count : stop] = 0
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


@lean_kernel
def copy_cut(
    raw: np.ndarray, start: int, sample: Any, cut: Any, is_labels: bool, tokens: np.ndarray, mask: np.ndarray
) -> None:
    """Copy a cut of the ids and mask of a row of SAMPLE, whose bytes begin at `start` in `raw`."""
    place, count = cut["place"], cut["count"]
    width = np.int64(sample["ids_width"])
    first = start + sample["ids"] + cut["first"] * width
    data, ids = raw[first : first + count * width], tokens[place : place + count]
    if width == 1:
        convert(data, ids)
    elif width == 2:
        convert(data.view(np.uint16), ids)
    elif width == 4:
        convert(data.view(np.uint32), ids)
    else:
        convert(data.view(np.uint64), ids)
    width = np.int64(sample["mask_width"])
    first = start + sample["mask"] + cut["first"] * width
    data, out = raw[first : first + count * width], mask[place : place + count]
    if width == 0:  # without a mask, every token trains
        out[:] = 1
    elif width == 1:
        convert(data, out)
    elif is_labels:  # indexing has seen that each is its token or -100
        labels = data.view(np.uint32)
        for at in range(len(out)):
            out[at] = np.int32(labels[np.uint64(at * (width >> 2))]) != IGNORE
    else:  # the lowest byte of each
        for at in range(len(out)):
            out[at] = data[np.uint64(at * width)]


@lean_kernel
def copy_cuts(
    raw: np.ndarray,
    starts: np.ndarray,
    samples: np.ndarray,
    cuts: np.ndarray,
    is_labels: bool,
    tokens: np.ndarray,
    mask: np.ndarray,
) -> None:
    for at in range(len(cuts)):
        copy_cut(raw, starts[at], samples[at], cuts[at], is_labels, tokens, mask)
