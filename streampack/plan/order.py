"""Read order: one pass over a source, as a function of position.

Each of the open shards has a seat. A round visits the seats in turn and takes a run of samples from
each; a finished shard gives its seat to the next one from the following round.
"""

from typing import NamedTuple

import numpy as np

from streampack.base.randomness import draw, permutation
from streampack.jit import kernel
from streampack.shards.index import BLOCK_SAMPLES


@kernel
def _seat_shards(counts: np.ndarray, run: int, seat_count: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Each shard's seat and first round, and the number of rounds."""
    free_at = np.zeros(seat_count, np.int64)
    seats, firsts = np.empty(len(counts), np.int64), np.empty(len(counts), np.int64)
    rounds = 0
    for shard in range(len(counts)):
        seat = 0
        for other in range(1, seat_count):
            if free_at[other] < free_at[seat]:
                seat = other
        seats[shard], firsts[shard] = seat, free_at[seat]
        free_at[seat] += (counts[shard] + run - 1) // run
        rounds = max(rounds, free_at[seat])
    return seats, firsts, rounds


@kernel
def _taken(
    counts: np.ndarray,
    seats: np.ndarray,
    firsts: np.ndarray,
    run: int,
    seat_count: int,
    rounds: int,
    position: int,
) -> np.ndarray:
    low, high = 0, rounds
    while low < high:  # the last round that starts at or before the position
        middle, total = (low + high + 1) // 2, 0
        for shard in range(len(counts)):
            total += min(max(middle - firsts[shard], 0) * run, counts[shard])
        if total <= position:
            low = middle
        else:
            high = middle - 1
    taken = np.empty(len(counts), np.int64)
    seated = np.full(seat_count, -1, np.int64)
    for shard in range(len(counts)):
        taken[shard] = min(max(low - firsts[shard], 0) * run, counts[shard])
        position -= taken[shard]
        if firsts[shard] <= low and taken[shard] < counts[shard]:
            seated[seats[shard]] = shard
    for seat in range(seat_count):
        shard = seated[seat]
        if shard >= 0:
            more = min(run, counts[shard] - taken[shard], position)
            taken[shard] += more
            position -= more
    return taken


@kernel
def _interleave(
    starts: np.ndarray, stops: np.ndarray, seats: np.ndarray, firsts: np.ndarray, run: int, seat_count: int
) -> np.ndarray:
    """The read order of starts[i]..stops[i] of each shard, as indices into those ranges laid end to end."""
    bases = np.empty(len(starts), np.int64)
    total, current = 0, 1 << 62
    for shard in range(len(starts)):
        bases[shard] = total - starts[shard]
        total += stops[shard] - starts[shard]
        current = min(current, firsts[shard] + starts[shard] // run)
    order = np.empty(total, np.int64)
    seated = np.full(seat_count, -1, np.int64)
    filled = opened = 0
    while filled < total:
        while opened < len(starts) and firsts[opened] <= current:
            seated[seats[opened]] = opened
            opened += 1
        for seat in range(seat_count):
            shard = seated[seat]
            if shard >= 0:
                first = (current - firsts[shard]) * run
                for position in range(max(first, starts[shard]), min(first + run, stops[shard])):
                    order[filled] = bases[shard] + position
                    filled += 1
        current += 1
    return order


@kernel
def _shuffled_samples(count: int, key: int, start: int, stop: int, unit: int) -> np.ndarray:
    """Places start..stop of a shard whose blocks, and the units of adjacent samples in each, are shuffled."""
    samples = np.empty(stop - start, np.int64)
    place = 0
    for block in permutation((count + BLOCK_SAMPLES - 1) // BLOCK_SAMPLES, draw(key, np.int64(0))):  # type: ignore[arg-type]
        size = min(BLOCK_SAMPLES, count - block * BLOCK_SAMPLES)
        if place < stop and place + size > start:
            own = unit if size % unit == 0 else 1
            within = permutation(size // own, draw(key, block + 1))
            for at in range(max(start - place, 0), min(stop - place, size)):
                samples[place + at - start] = block * BLOCK_SAMPLES + within[at // own] * own + at % own
        place += size
    return samples


class Seating(NamedTuple):
    seats: int  # shards that are open
    run: int  # samples in a row from one
    shuffle: bool


class ReadOrder:
    """Shards are numbered within `counts`."""

    def __init__(
        self, counts: np.ndarray, seating: Seating, shards_key: int, samples_key: int, unit: int = 1
    ) -> None:
        self._shuffle, self._key, self._unit = seating.shuffle, samples_key, unit
        self._shards = permutation(len(counts), shards_key) if seating.shuffle else np.arange(len(counts))
        self._counts = counts[self._shards]
        self._run = min(seating.run, int(counts.max(initial=1)))
        self._seat_count = min(seating.seats, len(counts))
        self._seats, self._firsts, self._rounds = _seat_shards(self._counts, self._run, self._seat_count)

    def _taken(self, position: int) -> np.ndarray:
        seating = self._counts, self._seats, self._firsts, self._run, self._seat_count
        return _taken(*seating, self._rounds, position)

    def _samples(self, at: int, start: int, stop: int) -> tuple[int, np.ndarray]:
        shard = int(self._shards[at])
        if self._shuffle:
            return shard, _shuffled_samples(self._counts[at], draw(self._key, shard), start, stop, self._unit)
        return shard, np.arange(start, stop)

    def between(self, start: int, stop: int) -> tuple[list[tuple[int, np.ndarray]], np.ndarray]:
        """The samples of each shard between two positions, and how to order them once they are joined."""
        starts, stops = self._taken(start), self._taken(stop)
        used = np.flatnonzero(stops > starts)
        seating = self._seats[used], self._firsts[used], self._run, self._seat_count
        order = _interleave(starts[used], stops[used], *seating)
        return [self._samples(at, starts[at], stops[at]) for at in used.tolist()], order

    def before(self, position: int) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
        """The shards that are finished at a position, and the samples read so far of the open ones."""
        taken = self._taken(position)
        partial = np.flatnonzero((taken > 0) & (taken < self._counts))
        return self._shards[taken == self._counts], [
            self._samples(at, 0, taken[at]) for at in partial.tolist()
        ]
