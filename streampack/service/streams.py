"""The streams that a data worker serves, and the ration of planning that a request gets."""

import time

from streampack.base.lru import Lru
from streampack.config.schema import Config
from streampack.plan.planner import Planner
from streampack.plan.saved import SavedRun
from streampack.plan.stream import MixedStream
from streampack.service.limits import PLANNING_SECONDS, Refusal

_RESTORED_RUNS = 16


class _Ration:
    """How long a request may plan before it is told to ask again.

    Its time in the queue counts, so when many ranks wait for one plan, each request plans a segment of it.
    """

    def __init__(self) -> None:
        self._deadline, self._strides = float("inf"), 0

    def begin(self, arrived: float) -> None:
        self._deadline = arrived + PLANNING_SECONDS

    def after_stride(self) -> None:
        self._strides += 1
        if time.monotonic() > self._deadline:
            raise Refusal("planning", "It is planning its way to this step. Ask again.", self._strides)


class Streams:
    """Each restored run is a stream of its own. They share the segments that are packed."""

    def __init__(self, config: Config) -> None:
        self.ration = _Ration()
        self.plan = Planner(config)
        self._first = self._mixed(None)
        self._restored: Lru[str, MixedStream] = Lru(_RESTORED_RUNS)

    def _mixed(self, origin: SavedRun | None) -> MixedStream:
        stream = MixedStream(self.plan, origin)
        stream.pause = self.ration.after_stride
        stream.stores_tables = origin is None  # no request decides what other trainers are told
        return stream

    def of(self, origin: SavedRun | None) -> MixedStream:
        if origin is None:
            return self._first
        key = origin.model_dump_json()
        return self._restored.get(key) or self._restored.put(key, self._mixed(origin))
