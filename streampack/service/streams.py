"""The streams that a data worker serves, and the ration of planning that a request gets."""

import time

from streampack.base.lru import Lru
from streampack.config.schema import Config
from streampack.plan.cursor import PackStream
from streampack.plan.packs import Packs
from streampack.plan.plan import Plan
from streampack.plan.planner import Planner
from streampack.plan.saved import SavedRun
from streampack.plan.stream import MixedStream
from streampack.service.limits import PLANNING_SECONDS, Refusal

_STEPS_BYTES = 16 << 20
_RESTORED_RUNS = 16


class _Ration:
    """How long a request may plan before it is told to ask again.

    Its time in the queue counts, so when many ranks wait for one plan, each request plans a segment of it.
    """

    def __init__(self) -> None:
        self.deadline, self.has_advanced, self._strides = float("inf"), False, 0

    def begin(self, arrived: float) -> None:
        self.deadline, self.has_advanced = arrived + PLANNING_SECONDS, False

    def after_stride(self) -> None:
        self._strides += 1
        if time.monotonic() > self.deadline:
            raise Refusal("planning", "It is planning its way to this step. Ask again.", self._strides)


class _RationedPlan(Plan):
    """Stops at a deadline on its way through an epoch. The table keeps what is done for the next request."""

    def __init__(self, config: Config, ration: _Ration) -> None:
        self._ration = ration
        super().__init__(config)

    def segment(self, epoch: int, number: int) -> Packs:
        if number and number >= self.known_segments(epoch):
            if self._ration.has_advanced and time.monotonic() > self._ration.deadline:
                total = self.segment_count(epoch)
                raise Refusal("planning", f"It has planned {number} of {total} segments. Ask again.", number)
            self._ration.has_advanced = True
        return super().segment(epoch, number)


class _SharedStream(PackStream):
    """All ranks of a job ask for the same steps, so those are put together once."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._taken: Lru[tuple[int, int, int], Packs] = Lru(_STEPS_BYTES)

    def take(self, epoch: int, start: int, stop: int) -> Packs:
        if (packs := self._taken.get((epoch, start, stop))) is None:
            found = super().take(epoch, start, stop)
            packs = Packs(found.offsets, found.pieces.copy())  # a view would keep more than it weighs
            self._taken.put((epoch, start, stop), packs, packs.offsets.nbytes + packs.pieces.nbytes + 1024)
        return packs


class Streams:
    """Under plan 2, each restored run is a stream of its own. They share the segments that are packed."""

    def __init__(self, config: Config) -> None:
        self.ration = _Ration()
        self.plan = _RationedPlan(config, self.ration) if config.plan_version == 1 else Planner(config)
        self._first = _SharedStream(self.plan) if isinstance(self.plan, Plan) else self._mixed(None)
        self._restored: Lru[str, MixedStream] = Lru(_RESTORED_RUNS)

    def mixer(self) -> Planner:
        if not isinstance(self.plan, Planner):
            raise Refusal("malformed", "Only plan 2 has saved runs.")
        return self.plan

    def _mixed(self, origin: SavedRun | None) -> MixedStream:
        stream = MixedStream(self.mixer(), origin)
        stream.pause = self.ration.after_stride
        stream.stores_tables = origin is None  # no request decides what other trainers are told
        return stream

    def of(self, origin: SavedRun | None) -> PackStream | MixedStream:
        if origin is None:
            return self._first
        key = origin.model_dump_json()
        return self._restored.get(key) or self._restored.put(key, self._mixed(origin))
