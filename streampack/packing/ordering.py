"""Sorting, grouping and a heap for the kernels. Stable, and quicker to compile than numba's own."""

from collections.abc import Callable
from typing import cast

import numpy as np

from streampack.base.jit import kernel, lean_kernel

Arrays = tuple[np.ndarray, np.ndarray]

# A kernel that is handed a literal is compiled again for that one value. This hides the literal.
variable = cast(Callable[[int], int], np.int64)


@kernel
def longest_first(values: np.ndarray) -> np.ndarray:
    """The indices of non-negative values from largest to smallest; ties keep their order."""
    count = len(values)
    order = np.empty(count, np.int64)
    seen = 0
    for index in range(count):
        order[index] = index
        seen |= values[index]
    low = high = 0
    while seen >> high:
        high += 1
    while low < high and not (seen >> low) & 1:
        low += 1
    # A radix sort over the bits in use, with a table no larger than the input deserves.
    bits = min(high - low, 7 if count < 256 else 9 if count < 4096 else 13)
    mask = (1 << bits) - 1
    starts = np.empty(mask + 1, np.int64)
    spare = np.empty(count, np.int64)
    while low < high:
        for digit in range(mask + 1):
            starts[digit] = 0
        for index in range(count):
            starts[(values[index] >> low) & mask] += 1
        end = count
        for digit in range(mask + 1):
            end -= starts[digit]
            starts[digit] = end
        for rank in range(count):
            digit = (values[order[rank]] >> low) & mask
            spare[starts[digit]] = order[rank]
            starts[digit] += 1
        order, spare = spare, order
        low += bits
    return order


@kernel
def group(samples: np.ndarray, owners: np.ndarray, count: int) -> Arrays:
    """Indices and offsets of `count` bins, where `samples[i]` goes to bin `owners[i]`, in order."""
    offsets = np.empty(count + 1, np.int64)
    for number in range(count + 1):
        offsets[number] = 0
    for index in range(len(owners)):
        offsets[owners[index]] += 1
    for number in range(count):
        offsets[number + 1] += offsets[number]
    indices = np.empty(len(owners), np.int64)
    for index in range(len(owners) - 1, -1, -1):
        offsets[owners[index]] -= 1
        indices[offsets[owners[index]]] = samples[index]
    return indices, offsets


@lean_kernel
def sift_up(keys: np.ndarray, ties: np.ndarray, place: int, key: int, tie: int) -> None:
    """Add (key, tie) to a min-heap that has `place` entries."""
    while place:
        parent = (place - 1) >> 1
        if keys[parent] < key or (keys[parent] == key and ties[parent] < tie):
            break
        keys[place], ties[place] = keys[parent], ties[parent]
        place = parent
    keys[place], ties[place] = key, tie


@lean_kernel
def replace_least(keys: np.ndarray, ties: np.ndarray, size: int, key: int, tie: int) -> None:
    """Put (key, tie) in place of the least entry. Passing the entry just beyond `size` pops the heap."""
    place = 0
    child = 1
    while child < size:
        if child + 1 < size:
            left, right = keys[child], keys[child + 1]
            child += (right < left) | ((right == left) & (ties[child + 1] < ties[child]))
        if key < keys[child] or (key == keys[child] and tie < ties[child]):
            break
        keys[place], ties[place] = keys[child], ties[child]
        place = child
        child = 2 * place + 1
    keys[place], ties[place] = key, tie
