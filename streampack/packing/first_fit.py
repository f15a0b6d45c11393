"""Packers that give a sample to the earliest bin with room.

Every packing kernel takes (lengths, capacity, cap, option) and returns (indices, offsets). `cap` limits
the samples in a bin; `option` is the one integer that some packers need, such as a seed.
"""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from streampack.base.jit import kernel
from streampack.base.randomness import permutation
from streampack.packing.bins import UNLIMITED
from streampack.packing.ordering import Arrays, group, longest_first, replace_least, sift_up, variable

T = TypeVar("T")


@kernel
def concatenative(lengths: np.ndarray, capacity: int, cap: int, option: int) -> Arrays:
    indices = np.empty(len(lengths), np.int64)
    offsets = np.empty(len(lengths) + 1, np.int64)
    bins = room = slots = 0
    for index in range(len(lengths)):
        if lengths[index] > room or slots == 0:
            offsets[bins] = index
            bins += 1
            room, slots = capacity, cap
        indices[index] = index
        room -= lengths[index]
        slots -= 1
    offsets[bins] = len(lengths)
    return indices, offsets[: bins + 1]


@kernel
def first_fit_shuffle(lengths: np.ndarray, capacity: int, cap: int, seed: int) -> Arrays:
    count = len(lengths)
    order = permutation(count, seed)
    leaves = 1
    while leaves < count:
        leaves *= 2
    room = np.full(2 * leaves, capacity, np.int64)  # a tree: each node holds the most room below it
    sizes = np.zeros(leaves, np.int64)
    owners = np.empty(count, np.int64)
    bins = 0
    for rank in range(count):
        length = lengths[order[rank]]
        node = 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < length)
        owner = owners[rank] = node - leaves
        bins = max(bins, owner + 1)
        sizes[owner] += 1
        room[node] = room[node] - length if sizes[owner] < cap else -1
        while node > 1:
            room[node >> 1] = max(room[node], room[node ^ 1])
            node >>= 1
    return group(order, owners, bins)


@kernel
def _rank(lengths: np.ndarray, order: np.ndarray) -> Arrays:
    """The lengths in `order`, and links that skip placed samples: an unplaced one links to itself."""
    ranked = np.empty(len(order), np.int64)
    skips = np.empty(len(order) + 1, np.int64)
    for rank in range(len(order)):
        ranked[rank] = lengths[order[rank]]
        skips[rank] = rank
    skips[len(order)] = len(order)
    return ranked, skips


@kernel
def _first_within(ranked: np.ndarray, room: int) -> int:
    """The first rank with a length of at most `room`, or the end."""
    low, span = 0, len(ranked)
    while span:
        half = span >> 1
        low += (span - half) * (ranked[low + half] > room)
        span = half
    return low


@kernel
def _unplaced(skips: np.ndarray, rank: int) -> int:
    """The first unplaced rank from `rank` on, or the end."""
    while skips[rank] != rank:
        skips[rank] = skips[skips[rank]]
        rank = skips[rank]
    return rank


@kernel
def _fill_in_turn(lengths: np.ndarray, order: np.ndarray, capacity: int, cap: int) -> Arrays:
    """First fit over a falling order. Filling one bin at a time gives the same bins, without a tree."""
    count = len(order)
    ranked, skips = _rank(lengths, order)
    indices = np.empty(count, np.int64)
    offsets = np.empty(count + 1, np.int64)
    offsets[0] = placed = bins = 0
    while placed < count:
        room = capacity
        rank = _unplaced(skips, variable(0))
        while rank < count and placed - offsets[bins] < cap:
            indices[placed] = order[rank]
            placed += 1
            room -= ranked[rank]
            skips[rank] = rank + 1
            rank = _unplaced(skips, rank + 1)
            if rank < count and ranked[rank] > room:
                rank = _unplaced(skips, _first_within(ranked, room))
        bins += 1
        offsets[bins] = placed
    return indices, offsets[: bins + 1]


@kernel
def greedy_knapsack(lengths: np.ndarray, capacity: int, cap: int, option: int) -> Arrays:
    return _fill_in_turn(lengths, longest_first(lengths), capacity, cap)


@kernel
def first_fit_decreasing(lengths: np.ndarray, capacity: int, cap: int, option: int) -> Arrays:
    """As `greedy_knapsack`, but of equal lengths the later sample goes first."""
    last = len(lengths) - 1
    mirrored = np.empty(last + 1, np.int64)
    for index in range(last + 1):
        mirrored[index] = lengths[last - index]
    indices, offsets = _fill_in_turn(mirrored, longest_first(mirrored), capacity, cap)
    for place in range(last + 1):
        indices[place] = last - indices[place]
    return indices, offsets


@kernel
def _place(placement: tuple[np.ndarray, ...], rank: int, owner: int, placed: int) -> int:
    order, ranked, skips, samples, owners, room = placement
    samples[placed], owners[placed] = order[rank], owner
    skips[rank] = rank + 1
    room[owner] -= ranked[rank]
    return placed + 1


@kernel
def modified_first_fit_decreasing(lengths: np.ndarray, capacity: int, cap: int, option: int) -> Arrays:
    """Johnson and Garey's packer, with NeMo-RL's ties and its worst fit for what is left over."""
    if cap < UNLIMITED:
        return first_fit_decreasing(lengths, capacity, cap, option)
    count = len(lengths)
    order = longest_first(lengths)
    ranked, skips = _rank(lengths, order)
    medium = _first_within(ranked, capacity // 2)
    small = _first_within(ranked, capacity // 3)
    tiny = _first_within(ranked, capacity // 6)
    samples, owners = np.empty(count, np.int64), np.empty(count, np.int64)
    room = np.empty(medium, np.int64)
    placement = order, ranked, skips, samples, owners, room

    placed = variable(0)
    for owner in range(medium):
        room[owner] = capacity
        placed = _place(placement, owner, owner, placed)
    for owner in range(medium):
        rank = _unplaced(skips, _first_within(ranked, room[owner]))
        if rank < small:
            placed = _place(placement, rank, owner, placed)

    # Small samples of one length leave from both ends of their run, so each run's end is tracked.
    ends = np.zeros(count, np.int64)
    shortest = tiny - 1
    for owner in range(medium - 1, -1, -1):
        if room[owner] != capacity - ranked[owner]:
            continue
        while shortest >= small and skips[shortest] != shortest:
            shortest -= 1
        if shortest <= small:
            break
        rank = _unplaced(skips, _first_within(ranked, ranked[shortest]))
        other = _unplaced(skips, _first_within(ranked, room[owner] - ranked[rank]))
        if other == rank:
            other = _unplaced(skips, rank + 1)
        if other < tiny:
            run = _first_within(ranked, ranked[other])
            ends[run] = (ends[run] or _first_within(ranked, ranked[other] - 1)) - 1
            placed = _place(placement, rank, owner, placed)
            placed = _place(placement, ends[run], owner, placed)

    for owner in range(medium):
        while True:
            rank = _unplaced(skips, _first_within(ranked, room[owner]))
            if rank == count:
                break
            placed = _place(placement, rank, owner, placed)

    # The heap holds (load, when the bin last changed); that moment's entry in `owners` names the bin.
    loads, moments = np.empty(count, np.int64), np.empty(count, np.int64)
    first_leftover, extra = placed, 0
    for rank in range(count):
        if skips[rank] == rank:
            samples[placed] = order[rank]
            if extra and loads[0] + ranked[rank] <= capacity:
                owners[placed] = owners[moments[0]]
                replace_least(loads, moments, extra, loads[0] + ranked[rank], placed)
            else:
                owners[placed] = extra
                sift_up(loads, moments, extra, ranked[rank], placed)
                extra += 1
            placed += 1
    numbers = np.empty(extra, np.int64)
    for left in range(extra - 1, -1, -1):
        numbers[owners[moments[0]]] = medium + extra - 1 - left
        replace_least(loads, moments, left, loads[left], moments[left])
    for moment in range(first_leftover, count):
        owners[moment] = numbers[owners[moment]]
    return group(samples, owners, medium + extra)


def concatenative_buffered(lengths: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    """Returns the bins of `concatenative` behind a buffer of `size` samples."""
    return concatenative(lengths, capacity, min(cap, size), 0)


def concatenative_items(
    stream: Iterator[tuple[T, int]], capacity: int, cap: int, size: int
) -> Iterator[list[T]]:
    """Yields the bins of `concatenative_buffered`, from pairs of an item and its length."""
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
