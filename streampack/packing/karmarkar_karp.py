"""Balanced partitions by the largest differencing method of Karmarkar and Karp (1982), with verl's ties."""

from collections.abc import Iterable

import numpy as np

from streampack.base.jit import kernel
from streampack.errors import PackingError
from streampack.packing.bins import Bins, as_lengths, whole_number
from streampack.packing.ordering import group, longest_first, variable


def balanced_partitions(values: Iterable[int], count: int, *, equal_size: bool = False) -> Bins:
    """Split the indices of `values` into `count` parts of nearly equal sum.

    The heaviest part comes first, none is empty, and indices rise within each. With `equal_size`, all
    parts hold equally many values.
    """
    values, count = as_lengths(values), whole_number("count", count)
    if len(values) < count:
        raise PackingError(f"{len(values)} values cannot fill {count} parts. Ask for fewer parts.")
    if equal_size and len(values) % count:
        raise PackingError(
            f"{len(values)} values do not divide into {count} parts of equal size. "
            "Change the count, or turn equal_size off."
        )
    return Bins(*group(np.arange(len(values)), difference(values, count, equal_size), count))


def difference(values: np.ndarray, count: int, equal_size: bool = False) -> np.ndarray:
    """The part of each value. There must be at least `count` values."""
    total = len(values)
    # The kernel starts from one state for each run of `width` in `order`, whose sets must fall.
    order = total - 1 - longest_first(values[::-1].copy()) if equal_size else np.arange(total)
    work = (*np.empty((8, total), np.int64), np.full(2 * total, -1))
    return _difference(values.copy(), order, count if equal_size else 1, count, *work)


@kernel
def _heavier(sums: np.ndarray, sizes: np.ndarray, one: int, other: int) -> bool:
    if sums[one] != sums[other]:
        return sums[one] > sums[other]
    return sizes[one] > sizes[other] or (sizes[one] == sizes[other] and one > other)


@kernel
def _enter(
    tree: np.ndarray, spreads: np.ndarray, sums: np.ndarray, sizes: np.ndarray, state: int, entry: int
) -> None:
    """Set a state's leaf of the tournament tree to `entry` (-1 for none), and replay its matches."""
    node = len(sums) + state
    tree[node] = entry
    while node > 1:
        rival = tree[node ^ 1]
        if entry < 0 or (
            rival >= 0
            and (
                spreads[rival] > spreads[entry]
                or (spreads[rival] == spreads[entry] and _heavier(sums, sizes, rival, entry))
            )
        ):
            entry = rival
        node >>= 1
        tree[node] = entry


@kernel
def _sort_sets(sets: np.ndarray, count: int, spare: np.ndarray, sums: np.ndarray, sizes: np.ndarray) -> None:
    """A merge sort, heaviest first, that skips what is in order already."""
    width = 1
    while width < count:
        middle = width
        while middle < count:
            if _heavier(sums, sizes, sets[middle], sets[middle - 1]):
                left, right, end = middle - width, middle, min(middle + width, count)
                for place in range(left, middle):
                    spare[place] = sets[place]
                while left < middle:
                    if right < end and _heavier(sums, sizes, sets[right], spare[left]):
                        sets[left + right - middle] = sets[right]
                        right += 1
                    else:
                        sets[left + right - middle] = spare[left]
                        left += 1
            middle += 2 * width
        width *= 2


@kernel
def _difference(
    sums: np.ndarray,
    order: np.ndarray,
    width: int,
    count: int,
    sizes: np.ndarray,
    next_set: np.ndarray,
    spreads: np.ndarray,
    joined: np.ndarray,
    hosts: np.ndarray,
    sets: np.ndarray,
    spare: np.ndarray,
    owners: np.ndarray,
    tree: np.ndarray,
) -> np.ndarray:
    """A set is named by its first value, and a state by its heaviest set; empty sets are not stored."""
    total = len(sums)
    for start in range(total // width):
        for rank in range(start * width, (start + 1) * width):
            sizes[order[rank]] = 1
            next_set[order[rank]] = order[rank + 1] if (rank + 1) % width else -1
        state = order[start * width]
        spreads[state] = sums[state] - (sums[order[(start + 1) * width - 1]] if width == count else 0)
        _enter(tree, spreads, sums, sizes, state, state)

    joins, nobody = 0, variable(-1)
    for _ in range(total // width - 1):
        member, filled = tree[1], 0
        _enter(tree, spreads, sums, sizes, member, nobody)
        while member >= 0:
            sets[filled] = member
            filled += 1
            member = next_set[member]
        member, place, sets_held = tree[1], count - 1, filled
        _enter(tree, spreads, sums, sizes, member, nobody)
        while member >= 0:
            if place < sets_held:
                sums[sets[place]] += sums[member]
                sizes[sets[place]] += sizes[member]
                joined[joins], hosts[joins] = member, sets[place]
                joins += 1
            else:
                sets[filled] = member
                filled += 1
            place -= 1
            member = next_set[member]
        _sort_sets(sets, variable(filled), spare, sums, sizes)
        for place in range(filled):
            next_set[sets[place]] = sets[place + 1] if place + 1 < filled else -1
        spreads[sets[0]] = sums[sets[0]] - (sums[sets[count - 1]] if filled == count else 0)
        _enter(tree, spreads, sums, sizes, sets[0], sets[0])

    member = tree[1]
    for part in range(count):
        owners[member] = part
        member = next_set[member]
    while joins:
        joins -= 1
        owners[joined[joins]] = owners[hosts[joins]]
    return owners
