"""Compiled loops that read the pieces of token files. They write only where a task's cuts say."""

from typing import Any

import numpy as np

from streampack.base.jit import lean_kernel
from streampack.base.tables import row_type
from streampack.formats.tar.extract import read_bytes

# `count` ids from `start` on in a file, and their `place` among the tokens of the task.
READ = row_type(np.int64, "descriptor", "start", "count", "place", "top_id")
# Neighbours are read together up to this many ids, across gaps that cost less than a system call.
TOGETHER, _GAP = 1 << 15, 1 << 11


@lean_kernel
def _copy_ids(source: np.ndarray, target: np.ndarray) -> Any:
    """Returns the largest."""
    top = source.dtype.type(0)
    for step in range(len(source)):
        top = max(top, source[step])
        target[step] = target.dtype.type(source[step])
    return top


@lean_kernel
def read_ids(
    reads: np.ndarray,
    scratch: np.ndarray,
    raw: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    failed: np.ndarray,
) -> None:
    """A read fails if it is short, or has an id above its `top_id`.

    `scratch` is unsigned, so that negative ids are large, and has room for TOGETHER and for any read. `raw`
    is its bytes.
    """
    width, first = scratch.itemsize, 0
    while first < len(reads):
        descriptor, start = reads[first]["descriptor"], reads[first]["start"]
        stop, end = start + reads[first]["count"], first + 1
        while end < len(reads) and reads[end]["descriptor"] == descriptor:
            own_start, own_stop = reads[end]["start"], reads[end]["start"] + reads[end]["count"]
            if own_start < start or own_start > stop + _GAP or own_stop > start + TOGETHER:
                break
            stop, end = max(stop, own_stop), end + 1
        filled = read_bytes(descriptor, start * width, raw[: (stop - start) * width]) // width
        for at in range(first, end):
            skip, count, place = reads[at]["start"] - start, reads[at]["count"], reads[at]["place"]
            top = _copy_ids(scratch[skip : skip + count], tokens[place : place + count])
            mask[place : place + count] = 1
            failed[at] = skip + count > filled or np.uint64(top) > np.uint64(reads[at]["top_id"])
        first = end


@lean_kernel
def apply_edges(
    cuts: np.ndarray, samples: np.ndarray, offsets: np.ndarray, edges: np.ndarray, mask: np.ndarray
) -> None:
    for at in range(len(cuts)):
        first, count, place = cuts[at]["first"], cuts[at]["count"], cuts[at]["place"]
        mask[place : place + count] = 0
        for edge in range(offsets[samples[at]], offsets[samples[at] + 1], 2):
            low, high = max(edges[edge] - first, 0), min(edges[edge + 1] - first, count)
            if low < high:
                mask[place + low : place + high] = 1


@lean_kernel
def append_numbers(numbers: np.ndarray, text: np.ndarray, sizes: np.ndarray) -> None:
    """Each row of `text` holds `sizes` bytes, and has room for the digits of its number."""
    ten = np.uint64(10)
    for at in range(len(numbers)):
        number, digits, power = np.uint64(numbers[at]), 1, ten
        while number >= power:
            digits, power = digits + 1, power * ten
        sizes[at] += digits
        for digit in range(digits):
            text[at, sizes[at] - 1 - digit] = np.uint64(48) + number % ten
            number //= ten
