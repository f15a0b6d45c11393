"""The streams that a data worker serves, and how long one request may plan."""

import time
from collections.abc import Sequence

from streampack.base.lru import Lru
from streampack.loader.feed.protocol import StreamStart
from streampack.loader.feed.run_updates import encode_updates, max_steps
from streampack.plan.cursor import Cursor
from streampack.plan.old_states import PlanOneRun, convert
from streampack.plan.planner import Planner
from streampack.plan.saved import SavedRun
from streampack.plan.stream import MixedStream
from streampack.service.limits import PLANNING_SECONDS, Refusal

_RESTORED_RUNS = 16
_UPDATE_BYTES = 2 << 20  # that are kept for each stream


class PlanningDeadline:
    """When a request that still plans is told to ask again.

    Its time in the queue counts, so when many ranks wait for one plan, each request plans a part of it.
    """

    def __init__(self) -> None:
        self._deadline, self._checks = float("inf"), 0

    def start(self, arrived: float) -> None:
        self._deadline = arrived + PLANNING_SECONDS

    def check(self) -> None:
        """The planner calls it after each piece of work that it keeps."""
        self._checks += 1
        if time.monotonic() > self._deadline:
            raise Refusal("planning", "It is planning its way to this step. Ask again.", self._checks)


class ServedStream(MixedStream):
    """A stream that keeps what it has told one rank of a job, since all the others ask for the same."""

    def __init__(self, plan: Planner, origin: SavedRun | None, deadline: PlanningDeadline) -> None:
        super().__init__(plan, origin)
        self.pause = deadline.check
        self.stores_tables = origin is None  # no request decides what other trainers are told
        self._start: StreamStart | None = None
        self._updates: Lru[tuple[Cursor, ...], bytes] = Lru(_UPDATE_BYTES)

    def start(self) -> StreamStart:
        if self._start is None:
            run = self.saved_at(self.origin.cursor)
            self._start = StreamStart(run=run, shares=self.plan.shares(), max_steps=max_steps(self.plan))
        return self._start

    def updates(self, start: Cursor, cursors: Sequence[Cursor]) -> bytes:
        """The encoded updates that lead from the run at `start` to that at each of the cursors."""
        key = start, *cursors
        if (updates := self._updates.get(key)) is None:
            updates = encode_updates(self, self.progress_at(start), cursors)
            self._updates.put(key, updates, len(updates))
        return updates


class Streams:
    """Each restored run is a stream of its own. They share the segments that are packed."""

    def __init__(self, plan: Planner) -> None:
        self._plan, self.deadline = plan, PlanningDeadline()
        self._new = ServedStream(plan, None, self.deadline)
        self._restored: Lru[str, ServedStream] = Lru(_RESTORED_RUNS)

    def of(self, origin: SavedRun | PlanOneRun | None) -> ServedStream:
        """The stream that goes on from a run, or that of a new run."""
        if origin is None:
            return self._new
        key = origin.model_dump_json()
        if (stream := self._restored.get(key)) is None:
            run = (
                convert(self._plan, origin, self.deadline.check) if isinstance(origin, PlanOneRun) else origin
            )
            stream = self._restored.put(key, ServedStream(self._plan, run, self.deadline))
        return stream
