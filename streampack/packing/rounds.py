"""The buffer for packers that need all their samples at once: pack it, emit the fullest bins, refill.

Saved states depend on every choice made here.
"""

from collections.abc import Callable

import numba
import numpy as np

from streampack.base.jit import kernel
from streampack.base.randomness import draw
from streampack.packing import by_load, first_fit
from streampack.packing.ordering import Arrays, longest_first

# A sample leaves, however empty its bin, once this many buffers of samples were read after it.
PATIENCE = 8


@kernel
def bins_to_emit(
    lengths: np.ndarray,
    positions: np.ndarray,
    indices: np.ndarray,
    offsets: np.ndarray,
    capacity: int,
    size: int,
    read: int,
) -> np.ndarray:
    """1 for each bin that leaves now: full, overdue, or among the fullest that free a quarter of the buffer.

    A buffer that could not be filled marks the end of the stream, and all its bins leave.
    """
    bins = len(offsets) - 1
    loads, leaving = np.empty(bins, np.int64), np.empty(bins, np.int64)
    freed = 0
    for number in range(bins):
        load, oldest = 0, read
        for place in range(offsets[number], offsets[number + 1]):
            load += lengths[indices[place]]
            oldest = min(oldest, positions[indices[place]])
        loads[number] = load
        overdue = (read - oldest) // PATIENCE >= size
        leaving[number] = len(lengths) < size or overdue or capacity - load <= capacity >> 8
        freed += leaving[number] * (offsets[number + 1] - offsets[number])
    if 4 * freed < len(lengths):
        for number in longest_first(loads):
            if 4 * freed < len(lengths) and not leaving[number]:
                leaving[number] = 1
                freed += offsets[number + 1] - offsets[number]
    return leaving


# Inlined, because a kernel that is handed another kernel cannot be cached.
@numba.njit(inline="always")
def _run(
    pack: Callable[..., Arrays],
    seeded: bool,
    stream: np.ndarray,
    capacity: int,
    cap: int,
    option: int,
    size: int,
) -> Arrays:
    count = len(stream)
    emitted, ends = np.empty(count, np.int64), np.empty(count + 1, np.int64)
    positions, lengths = np.empty(size, np.int64), np.empty(size, np.int64)
    ends[0] = held = read = packs = 0
    while held or read < count:
        while held < size and read < count:
            positions[held], lengths[held] = read, stream[read]
            held += 1
            read += 1
        indices, offsets = pack(lengths[:held], capacity, cap, draw(option, read) if seeded else option)
        leaving = bins_to_emit(lengths[:held], positions, indices, offsets, capacity, size, read)
        packs, held = _emit(lengths[:held], positions, indices, offsets, leaving, emitted, ends, packs)
    return emitted, ends[: packs + 1]


@kernel
def _emit(
    lengths: np.ndarray,
    positions: np.ndarray,
    indices: np.ndarray,
    offsets: np.ndarray,
    leaving: np.ndarray,
    emitted: np.ndarray,
    ends: np.ndarray,
    packs: int,
) -> tuple[int, int]:
    """Append the leaving bins and close the gaps. Returns the new counts of packs and of held samples."""
    for number in range(len(leaving)):
        if leaving[number]:
            end = ends[packs]
            for place in range(offsets[number], offsets[number + 1]):
                emitted[end] = positions[indices[place]]
                positions[indices[place]] = -1
                end += 1
            packs += 1
            ends[packs] = end
    held = 0
    for place in range(len(lengths)):
        positions[held], lengths[held] = positions[place], lengths[place]
        held += positions[place] >= 0
    return packs, held


# One entry point for each packer, so that using one compiles none of the others.
@kernel
def best_fit(stream: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return _run(by_load.best_fit_decreasing, False, stream, capacity, cap, option, size)


@kernel
def balanced(stream: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return _run(by_load.balanced_greedy_knapsack, False, stream, capacity, cap, option, size)


@kernel
def decreasing(stream: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return _run(first_fit.first_fit_decreasing, False, stream, capacity, cap, option, size)


@kernel
def shuffled(stream: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return _run(first_fit.first_fit_shuffle, True, stream, capacity, cap, option, size)


@kernel
def modified(stream: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return _run(first_fit.modified_first_fit_decreasing, False, stream, capacity, cap, option, size)


@kernel
def greedy(stream: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return _run(first_fit.greedy_knapsack, False, stream, capacity, cap, option, size)
