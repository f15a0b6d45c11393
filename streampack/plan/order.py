"""Read order: one pass over a source, as a function of position.

Each of the open shards has a seat. A round visits the seats in turn and takes a run of samples from
each; a finished shard gives its seat to the next one from the following round.
"""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.jit import kernel
from streampack.base.randomness import draw, permutation
from streampack.formats.tar.index import BLOCK_SAMPLES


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
def _shuffled_samples(
    shards: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    key: int,
    bits: int,
    out: np.ndarray,
) -> None:
    """Places start..stop of each shard. Its blocks are shuffled, and the units of 2**bits samples in each."""
    filled = 0
    for number in range(len(shards)):
        count, start, stop, place = counts[number], starts[number], stops[number], 0
        shard_key = draw(key, shards[number])
        for block in permutation((count + BLOCK_SAMPLES - 1) // BLOCK_SAMPLES, draw(shard_key, np.int64(0))):  # type: ignore[arg-type]
            size = min(BLOCK_SAMPLES, count - block * BLOCK_SAMPLES)
            if place + size > start:
                unit_bits = bits if size >> bits << bits == size else 0
                within = permutation(size >> unit_bits, draw(shard_key, block + 1))
                for at in range(max(start - place, 0), min(stop - place, size)):
                    out[filled] = (
                        block * BLOCK_SAMPLES
                        + at
                        + (within[at >> unit_bits] - (at >> unit_bits) << unit_bits)
                    )
                    filled += 1
            place += size
            if place >= stop:
                break


class ShardSamples(NamedTuple):
    """Some samples of each of some shards."""

    shards: np.ndarray
    offsets: np.ndarray
    samples: np.ndarray  # those of shards[i] are offsets[i]..offsets[i + 1]

    def within(self, shards: range, places: np.ndarray) -> tuple["ShardSamples", np.ndarray]:
        """Only the samples of these shards, and the new numbers of some places: -1 for any other sample."""
        is_kept, counts = (shards.start <= self.shards) & (self.shards < shards.stop), np.diff(self.offsets)
        has_place = np.repeat(is_kept, counts)
        kept = ShardSamples(self.shards[is_kept], offsets_of(counts[is_kept]), self.samples[has_place])
        return kept, np.where(has_place, np.cumsum(has_place) - 1, -1)[places]


class Interleaving(NamedTuple):
    seats: int  # shards that are open
    run: int  # samples in a row from one
    shuffle: bool


class ReadOrder:
    """`counts` are the samples of the shards from `first_shard` on. `unit` is a power of two."""

    def __init__(
        self,
        first_shard: int,
        counts: np.ndarray,
        seating: Interleaving,
        shards_key: int,
        samples_key: int,
        unit: int = 1,
    ) -> None:
        self._shuffle, self._key, self._bits = seating.shuffle, samples_key, unit.bit_length() - 1
        self._first_shard = first_shard
        self._shards = permutation(len(counts), shards_key) if seating.shuffle else np.arange(len(counts))
        self._counts = counts[self._shards]
        self._run = min(seating.run, int(counts.max(initial=1)))
        self._seat_count = min(seating.seats, len(counts))
        self._seats, self._firsts, self._rounds = _seat_shards(self._counts, self._run, self._seat_count)

    def _taken(self, position: int) -> np.ndarray:
        seating = self._counts, self._seats, self._firsts, self._run, self._seat_count
        return _taken(*seating, self._rounds, position)

    def _runs(self, used: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> ShardSamples:
        shards, offsets = self._shards[used], offsets_of(stops - starts)
        if self._shuffle:
            samples = np.empty(offsets[-1], np.int64)
            _shuffled_samples(shards, self._counts[used], starts, stops, self._key, self._bits, samples)
        else:
            samples = span_indices(starts, stops - starts)
        return ShardSamples(self._first_shard + shards, offsets, samples)

    def between(self, start: int, stop: int) -> tuple[ShardSamples, np.ndarray]:
        """The samples between two positions, and the place of each position's among them."""
        starts, stops = self._taken(start), self._taken(stop)
        used = np.flatnonzero(stops > starts)
        starts, stops = starts[used], stops[used]
        seating = self._seats[used], self._firsts[used], self._run, self._seat_count
        return self._runs(used, starts, stops), _interleave(starts, stops, *seating)

    def before(self, position: int) -> tuple[np.ndarray, ShardSamples]:
        """Which of `counts` are finished at a position, and the samples read so far of the open shards."""
        taken = self._taken(position)
        partial = np.flatnonzero((taken > 0) & (taken < self._counts))
        return self._shards[taken == self._counts], self._runs(partial, 0 * partial, taken[partial])
