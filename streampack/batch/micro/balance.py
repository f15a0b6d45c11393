"""Spreading samples evenly over a given number of groups, under a cap on tokens.

A grouping is an array of owners: the group of each sample.
"""

import itertools
from collections.abc import Callable

import numpy as np

from streampack.base.jit import kernel
from streampack.packing.bins import UNLIMITED, Bins
from streampack.packing.ordering import group, longest_first, replace_least
from streampack.packing.pack import split_bins

_MOST_SWEEPS = 256
Cost = Callable[[int, int], int]  # the slots of the sorted sequences first..end, if they lie together


def to_bins(owners: np.ndarray, count: int) -> Bins:
    return Bins(*group(np.arange(len(owners)), owners, count))


def to_owners(bins: Bins) -> np.ndarray:
    owners = np.empty(len(bins.indices), np.int64)
    owners[bins.indices] = np.repeat(np.arange(len(bins)), np.diff(bins.offsets))
    return owners


def repair(
    owners: np.ndarray, count: int, lengths: np.ndarray, weights: np.ndarray, capacity: int
) -> Bins | None:
    """The grouping if it keeps the cap; else one near it that does; else None."""
    bins = to_bins(owners, count)
    if bins.loads(lengths).max() <= capacity:
        return bins
    _level(owners, count, lengths, lengths, UNLIMITED)
    if to_bins(owners, count).loads(lengths).max() > capacity:
        return None
    if weights is not lengths:
        _level(owners, count, lengths, weights, capacity)
    return to_bins(owners, count)


def widen(bins: Bins, count: int, lengths: np.ndarray, weights: np.ndarray, capacity: int) -> Bins:
    """From at most `count` bins that keep the cap, exactly `count` of even weight. This cannot fail."""
    owners = to_owners(split_bins(bins, count))
    _level(owners, count, lengths, weights, capacity)
    return to_bins(owners, count)


@kernel
def lightest_first(lengths: np.ndarray, count: int) -> np.ndarray:
    """Give each sample, longest first, to the group with the fewest tokens, then the fewest samples."""
    owners = np.empty(len(lengths), np.int64)
    loads, ties = np.empty(count, np.int64), np.empty(count, np.int64)  # a tie is samples * count + group
    for number in range(count):
        loads[number], ties[number] = 0, number
    order = longest_first(lengths)
    for rank in range(len(order)):
        owners[order[rank]] = ties[0] % count
        replace_least(loads, ties, count, loads[0] + lengths[order[rank]], ties[0] + count)
    return owners


@kernel
def _level(owners: np.ndarray, count: int, lengths: np.ndarray, weights: np.ndarray, capacity: int) -> None:
    """Pair off groups, heavy with light at first, and let each pair make its best move or swap.

    Each exchange narrows the gap of its pair, so the heaviest group never grows and none is emptied.
    """
    order = longest_first(weights)
    ranked_owners = np.empty(len(order), np.int64)
    sums, tokens = np.empty(count, np.int64), np.empty(count, np.int64)
    idle = 0
    for sweep in range(_MOST_SWEEPS):
        for number in range(count):
            sums[number] = tokens[number] = 0
        for rank in range(len(order)):
            owner = ranked_owners[rank] = owners[order[rank]]
            sums[owner] += weights[order[rank]]
            tokens[owner] += lengths[order[rank]]
        members, offsets = group(order, ranked_owners, count)
        by_weight = longest_first(sums)
        idle += 1
        for rank in range(count):
            heavy = by_weight[rank]
            light = by_weight[(count - 1 - rank + (sweep // 2 if sweep % 2 else 0)) % count]
            gap = sums[heavy] - sums[light]
            best, given, taken = gap, -1, -1
            # Both groups are in falling order, so the best partner of each sample only moves on.
            near, end = offsets[light], offsets[light + 1]
            for place in range(offsets[heavy], offsets[heavy + 1] if gap > 1 else 0):
                one = members[place]
                while near < end and 2 * (weights[one] - weights[members[near]]) < gap:
                    near += 1
                for other_place in range(max(near - 1, offsets[light]), near + 1):
                    other, weight, length = -1, weights[one], lengths[one]
                    if other_place < end:
                        other = members[other_place]
                        weight, length = weight - weights[other], length - lengths[other]
                    fits = tokens[light] + length <= capacity and tokens[heavy] - length <= capacity
                    if fits and -best < gap - 2 * weight < best:
                        best, given, taken = max(gap - 2 * weight, 2 * weight - gap), one, other
            if given >= 0:
                idle = 0
                owners[given] = light
                if taken >= 0:
                    owners[taken] = heavy
        if idle >= 2 * count:
            break


def split_group(first: int, end: int, shared: np.ndarray, cost: Cost, limit: int) -> list[int]:
    """Cut a group that is too large for one micro-batch, where that loses the least sharing.

    Returns the ends of the fewest and most even runs of the sequences first..end that each keep the limit.
    """
    subtrees, pending = [], [(first, end)]
    while pending:
        start, stop = pending.pop()
        if stop - start == 1 or cost(start, stop) <= limit:
            subtrees.append(stop)
        else:
            inner = shared[start + 1 : stop]
            forks = (start + 1 + np.flatnonzero(inner == inner.min())).tolist()
            pending += itertools.pairwise([start, *forks, stop])
    subtrees.sort()

    def join(most: int) -> list[int]:
        ends, start = [], first
        for before, stop in itertools.pairwise(subtrees):
            if cost(start, stop) > most:
                ends.append(start := before)
        return [*ends, end]

    fewest, low, high = len(join(limit)), 0, limit
    while len(subtrees) > fewest > 1 and high - low > limit // 64:
        middle = (low + high) // 2
        low, high = (low, middle) if len(join(middle)) <= fewest else (middle + 1, high)
    return join(high)
