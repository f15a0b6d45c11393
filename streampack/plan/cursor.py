"""The stream of packs that all ranks consume together: lanes, and the shuffle of nearby packs."""

from typing import NamedTuple, Protocol

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.lru import Lru
from streampack.base.randomness import derive_key, permutation
from streampack.plan.opened import OpenPlan
from streampack.plan.packs import Packs
from streampack.plan.plan import Plan

# Packs are shuffled within windows of about this many slots. Wider ones would scatter reads over more
# extents than the caches hold.
WINDOW_SLOTS = 1 << 21


class Cursor(NamedTuple):
    epoch: int
    position: int  # packs of this epoch that all ranks together have consumed


class Stream(Protocol):
    """What steps are cut from, under any plan."""

    @property
    def plan(self) -> OpenPlan: ...

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        """The epoch's packs, or `limit` if there are more. Plans only as far as it must."""

    def known_packs(self, epoch: int) -> int | None:
        """The epoch's packs, if they have been counted."""

    def take(self, epoch: int, start: int, stop: int) -> Packs:
        """The packs at these positions; fewer at the epoch's end."""

    def width_at(self, cursor: Cursor) -> int: ...

    def lanes_of(self, positions: np.ndarray) -> np.ndarray: ...

    def is_over(self, epoch: int) -> bool:
        """Whether this epoch and all later ones are empty."""


class PackStream:
    """Plan 1's. Each lane is a run of the epoch's packs. Position p is pack p // lanes of lane p % lanes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._data, packing = plan.config.data, plan.config.packing
        # A window also spans a buffer's packs, since those leave it sorted by length.
        wanted = max(WINDOW_SLOTS // packing.max_input_seq_length, int(packing.packing_buffer_size or 1), 16)
        self.window = min(wanted, 16_384)
        self._windows: Lru[tuple[int, int, int], Packs] = Lru(self._data.lanes + 2)

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        return self.plan.count_packs(epoch, limit)

    def known_packs(self, epoch: int) -> int | None:
        is_planned = self.plan.known_segments(epoch) == self.plan.segment_count(epoch)
        return self.plan.count_packs(epoch) if is_planned else None

    def width_at(self, cursor: Cursor) -> int:
        return self.plan.pieces.width

    def lanes_of(self, positions: np.ndarray) -> np.ndarray:
        return positions % self._data.lanes

    def is_over(self, epoch: int) -> bool:
        return False

    def saved_at(self, cursor: Cursor) -> None:
        """Plan 1 saves nothing but the cursor."""

    def end(self) -> None:
        """Under plan 1, a run has no end."""

    def _lane_window(self, epoch: int, lane: int, number: int) -> Packs:
        if (packs := self._windows.get((epoch, lane, number))) is None:
            start, stop = number * self.window, (number + 1) * self.window
            if self._data.lanes > 1:  # one lane needs no total, so it starts without planning the epoch
                sizes = self._taken_from_lanes(self.plan.count_packs(epoch))
                first = int(sizes[:lane].sum())
                start, stop = first + start, first + min(stop, int(sizes[lane]))
            packs = self.plan.packs(epoch, start, stop)
            if self._data.shuffle:
                packs = packs.take(
                    permutation(len(packs), derive_key(self._data.seed, "packs", epoch, lane, number))
                )
            self._windows.put((epoch, lane, number), packs)
        return packs

    def _lane(self, epoch: int, lane: int, start: int, stop: int) -> list[Packs]:
        runs = []
        while start < stop:
            number, first = divmod(start, self.window)
            count = min(stop - start, self.window - first)
            runs.append(self._lane_window(epoch, lane, number).cut(first, first + count))
            start += count
        return runs

    def take(self, epoch: int, start: int, stop: int) -> Packs:
        stop, lanes = self.plan.count_packs(epoch, stop), self._data.lanes
        if lanes == 1:
            return Packs.join(self._lane(epoch, 0, start, stop))
        firsts = self._taken_from_lanes(start)
        ends = self._taken_from_lanes(max(start, stop))
        runs = [run for lane in range(lanes) for run in self._lane(epoch, lane, firsts[lane], ends[lane])]
        # The runs lie lane after lane. Find each position's pack among them.
        place_in_lane, lane_of = np.divmod(np.arange(start, stop), lanes)
        run_starts = offsets_of(ends - firsts)[:-1]
        return Packs.join(runs).take(run_starts[lane_of] + place_in_lane - firsts[lane_of])

    def _taken_from_lanes(self, position: int) -> np.ndarray:
        """The packs that each lane has given before a position: with 3 lanes, 7 gives [3, 2, 2]."""
        rounds, rest = divmod(position, self._data.lanes)
        taken = np.full(self._data.lanes, rounds)
        taken[:rest] += 1
        return taken
