"""A pass as lanes of positions, each of which is packed a segment at a time.

`plan/chunks.py` has the lanes of a large source. Saved states depend on both: never change their results.
"""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from streampack.base.randomness import derive_key, draw
from streampack.plan.mixed_orders import EvenOrder, FullShuffle
from streampack.plan.order import Order, ReadOrder, ShardSamples
from streampack.plan.progress import Mixing, PassOrder, Unread
from streampack.plan.segment_packing import shuffled_nearby

MANY_OPEN_SHARDS = 32


class Extent(NamedTuple):
    """Where a segment lies, and how it is packed."""

    positions: range
    key: int  # seeds its packer
    is_last: bool  # whether it may leave nothing over for the next one


class Lanes(Protocol):
    def lane(self, lane: int) -> range:
        """Return the positions that a lane reads."""

    def reach(self, lane: int, position: int) -> range:
        """Return the positions of a lane that may be in one segment with this one."""

    def extent(self, lane: int, anchor: Unread) -> Extent:
        """Return the segment that holds what is unread first."""

    def addresses(self, lane: int, positions: range) -> tuple[ShardSamples, np.ndarray]:
        """Return a segment's samples by shard, and the place of each position's among them."""


def _unit_for(open_shards: int) -> int:
    """Adjacent samples that a shard gives in turn, so that one read takes them. Other shards' lie between."""
    return 1 if open_shards < MANY_OPEN_SHARDS else min(1 << (open_shards // 8).bit_length() - 1, 16)


class EqualLanes:
    """One order, cut into equal lanes, and each lane into equal segments of about `segment_size` positions.

    `counts` are the samples of the shards from `first_shard` on.
    """

    def __init__(
        self, first_shard: int, counts: np.ndarray, pass_order: PassOrder, segment_size: int
    ) -> None:
        self._first_shard, self._counts, self._pass_order = first_shard, counts, pass_order
        self._positions, self._segment_size = int(counts.sum()), segment_size
        self._unit = _unit_for(pass_order.interleaving.open_shards)

    def lane(self, lane: int) -> range:
        lanes = self._pass_order.lanes
        return range(self._positions * lane // lanes, self._positions * (lane + 1) // lanes)

    def reach(self, lane: int, position: int) -> range:
        return self.lane(lane)

    def extent(self, lane: int, anchor: Unread) -> Extent:
        positions, size = self.lane(lane), self._segment_size
        size = -(-len(positions) // max(1, (len(positions) + size // 2) // size))
        end = min(positions.start + ((anchor.last - positions.start) // size + 1) * size, positions.stop)
        key = derive_key(self._pass_order.key, "packer", anchor.mark)
        return Extent(range(anchor.first, end), key, end == positions.stop)

    def _keyed_order(self, shards_key: int, samples_key: int, unit: int = 1) -> Order:
        mixing, interleaving = self._pass_order.mixing, self._pass_order.interleaving
        if mixing == Mixing.FULL:
            return FullShuffle(self._first_shard, self._counts, samples_key)
        kind = EvenOrder if mixing == Mixing.EVEN else ReadOrder
        return kind(self._first_shard, self._counts, interleaving, shards_key, samples_key, unit)

    @functools.cached_property
    def _order(self) -> Order:
        return self._keyed_order(draw(self._pass_order.key, 0), draw(self._pass_order.key, 1), self._unit)

    def addresses(self, lane: int, positions: range) -> tuple[ShardSamples, np.ndarray]:
        """After the shards have taken their turns, the samples of each window are shuffled."""
        pass_order, first, end, whole = self._pass_order, positions.start, positions.stop, self.lane(lane)
        (_, run, shuffle), most = pass_order.interleaving, pass_order.window // self._unit
        if pass_order.mixing == Mixing.FULL or not shuffle or 2 * run > most:
            return self._order.between(first, end)
        window = most // run * run
        start = first - (first - whole.start) % window
        stop = min(end + (whole.start - end) % window, whole.stop)
        runs, places = self._order.between(start, stop)
        nearby = shuffled_nearby(start, stop, window, run, draw(pass_order.key, 2))
        return runs, places[nearby[first - start : end - start] - start]


class StretchLanes(EqualLanes):
    """The lanes of a state from `plan/old_states.py`, each of which is a stretch of an order of its own."""

    def lane(self, lane: int) -> range:
        stretch = self._pass_order.stretches[lane]
        return range(stretch.start, stretch.stop)

    def addresses(self, lane: int, positions: range) -> tuple[ShardSamples, np.ndarray]:
        shards_key, samples_key, _, _ = self._pass_order.stretches[lane]
        return self._keyed_order(shards_key, samples_key).between(positions.start, positions.stop)
