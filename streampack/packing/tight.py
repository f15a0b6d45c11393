"""The default packer: start from the oldest sample, and end on the pair that fills the pack.

Saved states depend on every choice made here.

It finds the nearest waiting length in a bitset of two levels: `words` holds a bit for each integer, and
`summary` a bit for each word in use.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
from numba import types
from numba.extending import intrinsic

from streampack.base.jit import lean_kernel
from streampack.base.randomness import permutation
from streampack.errors import PackingError
from streampack.packing.bins import Bins
from streampack.packing.first_fit import greedy_knapsack
from streampack.packing.ordering import Arrays, longest_first, variable

_ONE: Any = np.int64(1)  # so that shifts have 64 bits in Python too


def _bit_count(instruction: str) -> Callable[[int], int]:
    """One of LLVM's instructions that count zeros, for use in kernels."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], context.get_constant(types.boolean, False))

    def declare(typing_context: Any, word: Any) -> Any:
        return types.int64(types.int64), generate

    return cast(Callable[[int], int], intrinsic(declare))


_lowest_bit, _zeros_above = _bit_count("cttz"), _bit_count("ctlz")


def empty_set(largest: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((largest >> 6) + 1, np.int64), np.zeros((largest >> 12) + 1, np.int64)


@lean_kernel
def add(words: np.ndarray, summary: np.ndarray, value: int) -> None:
    words[value >> 6] |= _ONE << (value & 63)
    summary[value >> 12] |= _ONE << ((value >> 6) & 63)


@lean_kernel
def discard(words: np.ndarray, summary: np.ndarray, value: int) -> None:
    words[value >> 6] &= ~(_ONE << (value & 63))
    summary[value >> 12] &= ~(_ONE * (words[value >> 6] == 0) << ((value >> 6) & 63))


@lean_kernel
def at_most(words: np.ndarray, summary: np.ndarray, value: int) -> int:
    """The largest member up to `value`, or -1."""
    if value < 0:
        return -1
    value = min(value, 64 * len(words) - 1)
    word = words[value >> 6] << (63 - (value & 63))
    if word:
        return value - _zeros_above(word)
    block = value >> 12
    word = summary[block] & ~(-_ONE << ((value >> 6) & 63))
    while word == 0:
        if block == 0:
            return -1
        block -= 1
        word = summary[block]
    place = 64 * block + 63 - _zeros_above(word)
    return 64 * place + 63 - _zeros_above(words[place])


@lean_kernel
def at_least(words: np.ndarray, summary: np.ndarray, value: int) -> int:
    """The smallest member from the non-negative `value` on, or -1."""
    if value >= 64 * len(words):
        return -1
    word = words[value >> 6] >> (value & 63)
    if word:
        return value + _lowest_bit(word)
    block = value >> 12
    word = summary[block] & (-2 * _ONE << ((value >> 6) & 63))
    while word == 0:
        block += 1
        if block == len(summary):
            return -1
        word = summary[block]
    place = 64 * block + _lowest_bit(word)
    return 64 * place + _lowest_bit(words[place])


# The buffer has a table entry for each length.
LONGEST_SAMPLE = 1 << 24
_PAIRS_TRIED = 32
T = TypeVar("T")

# A held sample is a row of `rows`. Rows form a ring by age through row 0, and a ring for each length.
_LENGTH, _POSITION, _NEXT_ALIKE, _OLDER, _NEWER = range(5)
_HELD, _TOKENS, _READ, _FREE_ROW = range(4)


class TightBuffer:
    """Holds up to `size` samples, and emits a pack whenever it is full."""

    def __init__(self, capacity: int, cap: int, size: int, longest: int) -> None:
        self._limits = capacity, cap, size
        self._longest = min(longest, LONGEST_SAMPLE)
        self._rows = np.zeros((size + 1, 5), np.int64)
        self._newest = np.zeros(self._longest + 1, np.int64)
        self._present = empty_set(self._longest)
        self._counters = np.zeros(4, np.int64)

    def feed(self, lengths: np.ndarray, last: bool) -> Arrays:
        """The packs that these samples push out, as positions in the stream; all that is left if `last`."""
        if len(lengths) and lengths.max() > self._longest:
            raise PackingError(
                f"A sample has {lengths.max():,} tokens, but the buffer of 'tight' takes at most "
                f"{self._longest:,}. Choose another algorithm, such as best_fit_decreasing."
            )
        most = len(lengths) + self._counters[_HELD]
        indices, offsets = np.empty(most, np.int64), np.zeros(most + 1, np.int64)
        state = self._rows, self._newest, *self._present, self._counters
        packs = _advance(lengths, last, *self._limits, *state, indices, offsets)
        return indices[: offsets[packs]], offsets[: packs + 1]


def pack_all(lengths: np.ndarray, capacity: int, cap: int, option: int) -> Arrays:
    """With all samples in hand: the fewest bins of three attempts, stopping at the lower bound.

    One attempt is first-fit decreasing, so the result never has more bins than that.
    """
    count, longest = len(lengths), int(lengths.max(initial=0))
    fewest = max(-(-int(lengths.sum()) // capacity), -(-count // cap))
    best = greedy_knapsack(lengths, capacity, cap, option)
    for attempt in range(2):
        if len(best[1]) - 1 == fewest or longest > LONGEST_SAMPLE:
            break
        order = permutation(count, 0) if attempt else longest_first(lengths)
        ranks, offsets = TightBuffer(capacity, cap, count + 1, longest).feed(lengths[order], last=True)
        if len(offsets) < len(best[1]):
            best = order[ranks], offsets
    return best


@lean_kernel
def _advance(
    lengths: np.ndarray,
    last: bool,
    capacity: int,
    cap: int,
    size: int,
    rows: np.ndarray,
    newest: np.ndarray,
    words: np.ndarray,
    summary: np.ndarray,
    counters: np.ndarray,
    indices: np.ndarray,
    offsets: np.ndarray,
) -> int:
    held, tokens, free_row = counters[_HELD], counters[_TOKENS], counters[_FREE_ROW]
    read = placed = packs = 0
    share = capacity // cap
    while True:
        while held < size and read < len(lengths):
            length = lengths[read]
            held += 1
            tokens += length
            row = free_row if free_row else held
            free_row = rows[row, _NEWER]
            rows[row, _LENGTH], rows[row, _POSITION] = length, counters[_READ] + read
            rows[row, _OLDER], rows[row, _NEWER] = rows[0, _OLDER], 0
            rows[rows[0, _OLDER], _NEWER] = row
            rows[0, _OLDER] = row
            alike = newest[length] if newest[length] else row
            rows[row, _NEXT_ALIKE] = row
            rows[row, _NEXT_ALIKE] = rows[alike, _NEXT_ALIKE]
            rows[alike, _NEXT_ALIKE] = row
            newest[length] = row
            add(words, summary, length)
            read += 1
        if held == 0 or (held < size and not last):
            break

        room, slots = capacity, min(cap, held)
        length = rows[rows[0, _NEWER], _LENGTH]
        partner = -1
        while length >= 0:
            row = rows[newest[length], _NEXT_ALIKE]
            rows[newest[length], _NEXT_ALIKE] = rows[row, _NEXT_ALIKE]
            if row == newest[length]:
                newest[length] = 0
                discard(words, summary, length)
            rows[rows[row, _OLDER], _NEWER] = rows[row, _NEWER]
            rows[rows[row, _NEWER], _OLDER] = rows[row, _OLDER]
            rows[row, _NEWER] = free_row
            free_row = row
            indices[placed] = rows[row, _POSITION]
            placed += 1
            held -= 1
            tokens -= length
            room -= length
            slots -= 1
            if slots == 0:
                break
            if partner >= 0:
                length, partner = partner, -1
                continue
            # With short samples, `_choose` nearly always gives the oldest. This finds most such cases sooner.
            length, mean = rows[rows[0, _NEWER], _LENGTH], tokens // held
            is_roomy = slots > 2 and mean // 2 > share and 3 * mean <= capacity
            if not (is_roomy and room - (slots - 1) * 3 * mean <= length <= room - mean):
                length, partner = _choose(
                    rows, newest, words, summary, room, slots, held, tokens, capacity, cap
                )
        packs += 1
        offsets[packs] = placed
    counters[_HELD], counters[_TOKENS], counters[_FREE_ROW] = held, tokens, free_row
    counters[_READ] += read
    return packs


@lean_kernel
def _choose(
    rows: np.ndarray,
    newest: np.ndarray,
    words: np.ndarray,
    summary: np.ndarray,
    room: int,
    slots: int,
    held: int,
    tokens: int,
    capacity: int,
    cap: int,
) -> tuple[int, int]:
    """The length to take next, and the one after it if they were chosen as a pair; -1 for none."""
    oldest = rows[rows[0, _NEWER], _LENGTH]
    if tokens <= room and slots == held:
        return oldest, -1
    single = at_most(words, summary, room)
    if slots == 1 or single < 0:
        return single, -1
    mean = tokens // held
    # Where samples are short, the cap may close packs, and a slot left unused is lost as room is.
    crowded = mean // 2 <= capacity // cap
    # Where they are long, short ones are too scarce to spend two on a gap that one nearly fills.
    if not crowded and 3 * mean > capacity and (room - single <= capacity >> 4 or 2 * single > capacity):
        return single, -1

    if slots > 2:
        # The oldest sample goes in if the other slots can still fill what it leaves; else the nearest.
        shortest = at_least(words, summary, variable(0))
        low = room - (slots - 1) * 3 * mean
        high = room - ((slots - 1) * max(shortest, mean // 4) if crowded else mean)
        if low <= oldest <= high:
            return oldest, -1
        length = at_least(words, summary, low) if oldest < low else -1
        if not 0 <= length <= high:
            length = at_most(words, summary, high)
        if length >= 0 and (crowded or room > 2 * mean):
            return length, -1
        if crowded and 3 * shortest <= room:
            return shortest, -1

    # Try pairs from the most even outwards, which saves the shortest samples for the smallest gaps.
    best, partner = single, -1
    waste = room - single + (capacity // cap if crowded else 0)
    length = at_least(words, summary, (room + 1) // 2)
    if length < 0 or length > room:
        length = single
    for _ in range(_PAIRS_TRIED):
        if waste <= capacity >> 12 or not 0 <= length <= room:
            break
        other = at_most(words, summary, room - length)
        if other == length and rows[newest[length], _NEXT_ALIKE] == newest[length]:
            other = at_most(words, summary, length - 1)
        if other >= 0 and room - length - other < waste:
            best, partner, waste = length, other, room - length - other
        length = at_least(words, summary, length + 1)
    return best, partner


def pack_buffered(lengths: np.ndarray, capacity: int, cap: int, option: int, size: int) -> Arrays:
    """Returns the bins that a buffer of `size` samples emits."""
    return TightBuffer(capacity, cap, size, int(lengths.max(initial=0))).feed(lengths, last=True)


def pack_items(stream: Iterator[tuple[T, int]], capacity: int, cap: int, size: int) -> Iterator[list[T]]:
    """Yields the bins of `pack_buffered`, from pairs of an item and its length."""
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
