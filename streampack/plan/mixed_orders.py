"""Two read orders for a source whose shards are all open: one spreads each shard, and one shuffles in full.

Saved states depend on both: never change their results.
"""

import numpy as np

from streampack.base.arrays import count_below, offsets_of
from streampack.base.jit import kernel, lean_kernel
from streampack.base.randomness import draw
from streampack.plan.order import ReadOrder, ShardSamples

_FEISTEL_ROUNDS, _MIN_HALF_BITS = 6, 3  # narrower halves would favour some orders


@lean_kernel
def _due_before(count: int, rounds: int, end: int) -> int:
    """How many of a shard's samples are due before a round."""
    return (2 * count * end + rounds - 1) // (2 * rounds)


@kernel
def _taken_evenly(counts: np.ndarray, rounds: int, position: int) -> np.ndarray:
    low, high = 0, rounds
    while low < high:  # the last round that starts at or before the position
        middle, total = (low + high + 1) // 2, 0
        for count in counts:
            total += _due_before(count, rounds, middle)
        if total <= position:
            low = middle
        else:
            high = middle - 1
    taken = np.empty(len(counts), np.int64)
    for shard in range(len(counts)):
        taken[shard] = _due_before(counts[shard], rounds, low)
        position -= taken[shard]
    for shard in range(len(counts)):
        if position and _due_before(counts[shard], rounds, low + 1) > taken[shard]:
            taken[shard] += 1
            position -= 1
    return taken


@kernel
def _sorting_places(values: np.ndarray, count: int) -> np.ndarray:
    """Where a stable sort puts each of some values, which lie in 0..count-1."""
    firsts, places = np.zeros(count + 1, np.int64), np.empty(len(values), np.int64)
    for value in values:
        firsts[value + 1] += 1
    for value in range(count):
        firsts[value + 1] += firsts[value]
    for at in range(len(values)):
        places[at] = firsts[values[at]]
        firsts[values[at]] += 1
    return places


@kernel
def _by_round(counts: np.ndarray, starts: np.ndarray, stops: np.ndarray, rounds: int) -> np.ndarray:
    """The read order of starts[i]..stops[i] of each shard, as indices into those ranges laid end to end."""
    total, first, last = 0, rounds, 0
    for shard in range(len(counts)):
        total += stops[shard] - starts[shard]
        first = min(first, (2 * starts[shard] + 1) * rounds // (2 * counts[shard]))
        last = max(last, (2 * stops[shard] - 1) * rounds // (2 * counts[shard]))
    due, order, filled = np.empty(total, np.int64), np.empty(total, np.int64), 0
    for shard in range(len(counts)):
        for place in range(starts[shard], stops[shard]):
            due[filled] = (2 * place + 1) * rounds // (2 * counts[shard]) - first
            filled += 1
    places = _sorting_places(due, max(last + 1 - first, 0))
    for at in range(total):
        order[places[at]] = at
    return order


class EvenOrder(ReadOrder):
    """Each shard's samples are spread over the whole pass, where plain turns would use up small shards early.

    There are as many rounds as the largest shard has samples. Of a shard with n, number i is due
    (i + 1/2) / n of the way through them. So shards of 4 and 2 samples give the rounds a, ab, a, ab.
    """

    def _taken(self, position: int) -> np.ndarray:
        return _taken_evenly(self._counts, max(self._rounds, 1), position)

    def _places(self, used: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return _by_round(self._counts[used], starts, stops, self._rounds)


@kernel
def permuted(start: int, stop: int, count: int, key: int) -> np.ndarray:
    """Places start..stop of a permutation of 0..count-1, in time that does not depend on the count.

    A Feistel network permutes the next power of four, and is applied until the value lies in range again.
    """
    bits = _MIN_HALF_BITS
    while 1 << 2 * bits < count:
        bits += 1
    mask, values = (1 << bits) - 1, np.empty(stop - start, np.int64)
    waiting, left_over = np.empty(len(values), np.int64), len(values)
    for at in range(len(values)):
        values[at], waiting[at] = start + at, at
    drawn = np.empty((mask + 1) * _FEISTEL_ROUNDS if left_over > mask else 0, np.int64)  # if most are needed
    for index in range(len(drawn)):
        drawn[index] = draw(key, index)
    while left_over:  # all values take each turn together, since a branch on each would be hard to predict
        turn, left_over = left_over, 0
        for at in waiting[:turn]:
            left, right = values[at] >> bits, values[at] & mask
            for number in range(_FEISTEL_ROUNDS):
                index = right * _FEISTEL_ROUNDS + number
                left, right = right, left ^ (drawn[index] if len(drawn) else draw(key, index)) & mask
            values[at] = left << bits | right
        for at in waiting[:turn]:
            waiting[left_over] = at
            left_over += values[at] >= count
    return values


@kernel
def _by_shard(numbers: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort samples by shard. Return their places, their numbers in the shards as sorted, and their shards.

    With the offsets [0, 4, 9], the numbers [7, 2, 4] give [1, 0, 2], [2, 3, 0] and [1, 0, 1].
    """
    shards, samples = np.empty(len(numbers), np.int64), np.empty(len(numbers), np.int64)
    for at in range(len(numbers)):
        shards[at] = count_below(offsets, len(offsets), numbers[at] + 1) - 1
    places = _sorting_places(shards, len(offsets) - 1)
    for at in range(len(numbers)):
        samples[places[at]] = numbers[at] - offsets[shards[at]]
    return places, samples, shards


class FullShuffle:
    """Any sample of the shards from `first_shard` on is as likely at one position as at another."""

    def __init__(self, first_shard: int, counts: np.ndarray, key: int) -> None:
        self._first_shard, self._offsets, self._key = first_shard, offsets_of(counts), key

    def between(self, start: int, stop: int) -> tuple[ShardSamples, np.ndarray]:
        numbers = permuted(start, stop, int(self._offsets[-1]), self._key)
        places, samples, shards = _by_shard(numbers, self._offsets)
        used = np.flatnonzero(counts := np.bincount(shards))
        return ShardSamples(self._first_shard + used, offsets_of(counts[used]), samples), places
