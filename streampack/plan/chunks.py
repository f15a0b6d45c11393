"""The order of a large source: runs of neighbouring samples, called chunks, which are packed on their own.

A pass shuffles the chunks and divides them among its lanes, which give a pack each in turn. There is a lane
for each of a step's packs, or several, so a rank can keep to the same lanes and read only their bytes. A
chunk has the same packs in every pass, so with a table of their counts a run is counted without packing.

Saved states depend on the order: never change its results.
"""

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.randomness import draw, permutation
from streampack.plan.cutting import PassTotals
from streampack.plan.lanes import Extent
from streampack.plan.mixed_orders import permuted
from streampack.plan.order import ShardSamples
from streampack.plan.packs import HOMES
from streampack.plan.progress import MAX_CHUNK_SAMPLES, MAX_LANES, PassOrder, Unread

MIN_BATCH_SIZE = 16  # a smaller step would hold too few neighbourhoods, and has few nodes to spare
_CHUNK_PACKS, _MIN_CHUNK_TOKENS = 128, 1 << 20  # a chunk's last pack is seldom full
_MIN_CHUNKS, _MANY_CHUNKS = 8, 1024  # a source with many gets half as many, which are cheaper to plan
# Every rank holds the pieces of all open chunks. So a chunk has more than its least packs only up to so many
# samples, and a step shares lanes among its packs if they would hold more than the second number.
_CHUNK_SAMPLES, _OPEN_SAMPLES = 2048, 1 << 23
_MIN_LANES = 128  # of all sources together, so that a few steps draw on many neighbourhoods


def _chunk_tokens(width: int) -> int:
    return max(_CHUNK_PACKS * width, _MIN_CHUNK_TOKENS)


def tokens_in_open_chunks(sources: int, batch_size: int, width: int) -> int:
    """About how many there are, among so many large sources."""
    return (sources + max(batch_size, _MIN_LANES)) * _chunk_tokens(width)


def chunk_size(stored: int, given: PassTotals, width: int) -> int:
    """How many of a source's `stored` samples make a chunk, or 0 if it would have too few chunks."""
    chunks, most = given.tokens // _chunk_tokens(width), given.tokens // (_CHUNK_PACKS * width)
    chunks = max(
        chunks // 2 if chunks >= _MANY_CHUNKS else chunks, min(given.samples // _CHUNK_SAMPLES, most)
    )
    chunks = max(chunks, -(-stored // MAX_CHUNK_SAMPLES))
    return -(-stored // chunks) if chunks >= _MIN_CHUNKS else 0


def count_lanes(chunks: int, samples: int, seats: int, batch_size: int) -> int:
    """The lanes of a source that gives `seats` of a step's packs. Nearly all have equally many chunks."""
    affordable = seats * _OPEN_SAMPLES * chunks // (batch_size * max(samples, 1))
    wanted = max(min(seats * -(-_MIN_LANES // batch_size), affordable, MAX_LANES // 2), 1)
    return -(-chunks // max(chunks // wanted, 1))


def homes_of(
    lanes: np.ndarray, lane_counts: np.ndarray, shares: np.ndarray, starts: np.ndarray, size: int
) -> np.ndarray:
    """Where in a step of `size` packs each lane belongs.

    The lane's source fills `shares` of the step from `starts` on, both out of `HOMES`. Its lanes go round
    that stretch once for each step that it takes them all to give a pack. So 6 lanes on 3 seats have the
    seats 0, 1, 2, 0, 1, 2. The step's two halves are then interleaved: a rank that held only a source of
    long samples would have to give half of its packs away in every step.
    """
    laps = np.maximum((2 * lane_counts * HOMES // np.maximum(shares * size, 1) + 1) // 2, 1)
    laps = np.minimum(laps, lane_counts)
    halves = (2 * lanes + 1) * laps % (2 * lane_counts)
    seats = np.minimum((starts + halves * shares // (2 * lane_counts)) * size // HOMES, size - 1)
    half = (size + 1) // 2
    seats = np.where(seats < half, 2 * seats, 2 * (seats - half) + 1)
    return (2 * seats + 1) * HOMES // (2 * size)


class ChunkOrder:
    """`Lanes` whose segments are chunks. `counts` are the samples of the shards from `first_shard` on.

    Chunks are numbered as they are stored, and have *places* in the pass. Only the last one may be short.
    """

    def __init__(self, first_shard: int, counts: np.ndarray, pass_order: PassOrder) -> None:
        self._first_shard, self._offsets, self._pass_order = first_shard, offsets_of(counts), pass_order
        self._samples, self._size = int(self._offsets[-1]), pass_order.chunk
        self.count = max(-(-self._samples // self._size), 1)
        self._short_place = draw(pass_order.key, 2) % self.count
        self._missing = self.count * self._size - self._samples

    def start(self, place: int) -> int:
        """The position of the first sample of the chunk at a place."""
        return place * self._size - self._missing * (place > self._short_place)

    def place_of(self, position: int) -> int:
        return (position + self._missing * (position >= self.start(self._short_place + 1))) // self._size

    def places(self, lane: int) -> range:
        """The places that a lane reads."""
        lanes = self._pass_order.lanes
        return range(self.count * lane // lanes, self.count * (lane + 1) // lanes)

    def chunk_at(self, place: int) -> int:
        if place == self._short_place:
            return self.count - 1
        place -= place > self._short_place
        return int(permuted(place, place + 1, self.count - 1, self._pass_order.key)[0])

    def all_chunks(self) -> np.ndarray:
        """The chunk at each place."""
        whole = permuted(0, self.count - 1, self.count - 1, self._pass_order.key)
        return np.insert(whole, self._short_place, self.count - 1)

    def key_of(self, chunk: int) -> int:
        """What shuffles and packs a chunk, in any pass."""
        return draw(self._pass_order.chunk_key, chunk)

    def runs_of(self, chunk: int) -> ShardSamples:
        """A chunk's samples as they are stored."""
        first, end = chunk * self._size, min((chunk + 1) * self._size, self._samples)
        shard = int(self._offsets.searchsorted(first, "right")) - 1
        if end <= self._offsets[shard + 1]:
            samples = np.arange(first - self._offsets[shard], end - self._offsets[shard])
            return ShardSamples(np.array([self._first_shard + shard]), np.array([0, end - first]), samples)
        shards = np.arange(shard, self._offsets.searchsorted(end))
        counts = np.diff(self._offsets[shard : shards[-1] + 2].clip(first, end))
        samples = np.arange(first, end) - self._offsets[shards].repeat(counts)
        return ShardSamples(self._first_shard + shards[counts > 0], offsets_of(counts[counts > 0]), samples)

    def shuffled(self, chunk: int) -> tuple[ShardSamples, np.ndarray]:
        """A chunk's samples, and the place of each position's among them."""
        runs = self.runs_of(chunk)
        return runs, permutation(len(runs.samples), self.key_of(chunk))

    def lane(self, lane: int) -> range:
        places = self.places(lane)
        return range(self.start(places.start), self.start(places.stop))

    def reach(self, lane: int, position: int) -> range:
        return range(self.start(place := self.place_of(position)), self.start(place + 1))

    def extent(self, lane: int, anchor: Unread) -> Extent:
        place = self.place_of(first := anchor.first)
        return Extent(range(first, self.start(place + 1)), self.key_of(self.chunk_at(place)), is_last=True)

    def addresses(self, lane: int, positions: range) -> tuple[ShardSamples, np.ndarray]:
        first = self.start(place := self.place_of(positions.start))
        runs, places = self.shuffled(self.chunk_at(place))
        return runs, places[positions.start - first : positions.stop - first]
