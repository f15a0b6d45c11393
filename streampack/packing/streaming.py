"""The buffers of packers that take samples as they come, and so need no rounds."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from streampack.packing.bins import Bins
from streampack.packing.first_fit import concatenative
from streampack.packing.ordering import Arrays
from streampack.packing.tight import TightBuffer

T = TypeVar("T")


def lengths_in_order(lengths: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return concatenative(lengths, capacity, min(cap, size), 0)


def tight_lengths(lengths: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    return TightBuffer(capacity, cap, size, int(lengths.max(initial=0))).feed(lengths, last=True)


def items_in_order(stream: Iterator[tuple[T, int]], capacity: int, cap: int, size: int) -> Iterator[list[T]]:
    pack: list[T] = []
    load = 0
    for item, length in stream:
        if load + length > capacity:
            yield pack
            pack, load = [], 0
        pack.append(item)
        load += length
        if len(pack) == min(cap, size):
            yield pack
            pack, load = [], 0
    if pack:
        yield pack


def tight_items(stream: Iterator[tuple[T, int]], capacity: int, cap: int, size: int) -> Iterator[list[T]]:
    held: dict[int, T] = {}
    read = 0
    buffer = None
    while True:
        lengths = []
        for item, length in islice(stream, size - len(held)):
            held[read] = item
            lengths.append(length)
            read += 1
        last = len(held) < size
        # Made after the first read, so that a vast buffer over a short stream takes no vast table.
        buffer = buffer or TightBuffer(capacity, cap, len(held) + 1 if last else len(held), capacity)
        for positions in Bins(*buffer.feed(np.array(lengths, np.int64), last)):
            yield [held.pop(position) for position in positions]
        if last:
            return
