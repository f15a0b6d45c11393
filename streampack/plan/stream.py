"""The run's packs by position. The planner goes on from the nearest progress that is remembered."""

import contextlib
import dataclasses
import functools
from collections import OrderedDict, deque
from collections.abc import Callable

import numpy as np

from streampack.base.container import Container, Format
from streampack.base.lru import Lru
from streampack.catalog.lazy_units import NoTotalsError
from streampack.errors import StateError, StorageError
from streampack.plan.blending import Blended, lanes_of
from streampack.plan.changes import resume
from streampack.plan.packs import Packs
from streampack.plan.phases import UNLIMITED
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor, Progress
from streampack.plan.saved import SavedRun, SavedSource, save
from streampack.plan.seeking import Seeker
from streampack.plan.settings import digest
from streampack.plan.steering import with_weights
from streampack.storage.urls import join

EPOCH_FORMAT = Format(b"SPEPOCH\0")
_STRIDE_SLOTS, _STRIDE_PACKS = 1 << 23, (64, 4096)  # walked at a time
_FIRST_LAZY_SLOTS = 1 << 15
_STRIDE_STEPS = 24
# For a step of so many packs or more, a progress and a stride take megabytes, and fewer are kept.
_LARGE_BATCH, _KEPT_PROGRESSES, _STRIDES = 1024, (128, 16), (10, 3)
_WORTH_A_TABLE = 64  # strides


class PackStream:
    """The run from `origin` on.

    `lineage` is a digest of the data, the settings and every change so far, and so names the stream's tables.
    During a long walk, `pause` is called after each stride. It may raise, and the walk is not lost.
    `batch_size` is the global one, of phases that set none. Unset, it is the origin's.
    """

    def __init__(
        self, planner: Planner, origin: SavedRun | None = None, batch_size: int | None = None
    ) -> None:
        self.planner = with_weights(planner)  # those that were set belong to a run, and come with its origin
        self.origin, self.lineage = planner.start, planner.identity.settings
        self.retired = dict[str, SavedSource]()
        self.changes = list[str]()  # since the origin was saved
        if origin is not None:
            self.planner, self.origin, self.lineage, self.retired, self.changes = resume(planner, origin)
        size = self.origin.batch_size if batch_size is None else self.planner.chunk_batch_size(batch_size)
        sizes, self._batch_size = self.origin.step_sizes, size if batch_size is None else batch_size
        if batch_size is not None:
            config = planner.config
            sizes = tuple(config.global_batch_sizes(batch_size)) if config.has_phase_sizes else ()
        if (size, sizes) != (self.origin.batch_size, self.origin.step_sizes):
            self.origin = dataclasses.replace(self.origin, batch_size=size, step_sizes=sizes).at_a_step()
            self.origin = self.planner.with_enough_lanes(self.origin)
            self.lineage = digest([self.lineage, self.origin.cursor, size, *sizes], 24)
        self.pause: Callable[[], None] | None = None
        self.stores_tables = True
        self._progresses: OrderedDict[Cursor, Progress] = OrderedDict()
        self._passed: Cursor | None = None  # a place that was only walked through
        self._kept_progresses = _KEPT_PROGRESSES[size >= _LARGE_BATCH]
        self._strides: deque[Blended] = deque(maxlen=_STRIDES[size >= _LARGE_BATCH])
        self._counts: Lru[int, int] = Lru(1 << 16)
        self._end: Cursor | None = None
        self._toward_end, self._seeker = self.origin, Seeker(self.planner)

    def _remember(self, at: Progress) -> None:
        self._progresses[at.cursor] = at
        self._progresses.move_to_end(at.cursor)
        if len(self._progresses) > self._kept_progresses:
            self._progresses.popitem(last=False)

    def _nearest(self, cursor: Cursor) -> Progress:
        if cursor < self.origin.cursor:
            raise StateError(
                f"Epoch {cursor.epoch}, position {cursor.position}, lies before the state's own."
            )
        known = max((each for each in self._progresses if each <= cursor), default=None)
        return self.origin if known is None else self._progresses[known]

    def table_url(self, epoch: int) -> str:
        return join(self.planner.table_folder(), f"{self.lineage}-{epoch}.epoch")

    def _stored_end(self, epoch: int) -> Progress | None:
        """Where the next epoch begins, if some process has walked through all of this one."""
        with contextlib.suppress(StorageError, ValueError):  # a damaged table is made again
            data = self.planner.catalog.storage.read(self.table_url(epoch))
            stored = Container.from_buffer(EPOCH_FORMAT, data)
            resumed = resume(
                self.planner, SavedRun.model_validate_json(stored.get("run", np.uint8).tobytes())
            )
            if resumed.lineage == self.lineage and resumed.progress.cursor == (epoch + 1, 0):
                self._counts.put(epoch, int(stored.get("packs", np.int64).sum()))
                return resumed.progress
        return None

    def store_table(self, epoch: int) -> None:
        packs, text = self.count_packs(epoch), self.saved_at(Cursor(epoch + 1, 0)).model_dump_json()
        columns: dict[str, np.ndarray] = {
            "packs": np.array([packs], np.int64),
            "run": np.frombuffer(text.encode(), np.uint8),
        }
        self.planner.catalog.storage.write(self.table_url(epoch), b"".join(EPOCH_FORMAT.encode({}, columns)))

    def _stride(self, at: Progress) -> int:
        """Each stride costs a look at every lane, so it takes many packs of each."""
        packs = max(_STRIDE_SLOTS // self.planner.phases[at.phase].width, _STRIDE_PACKS[0])
        packs = max(min(packs, _STRIDE_PACKS[1]), _STRIDE_STEPS * at.batch_size)
        if self.planner.catalog.lazy:  # what is planned must be tokenised first, so strides grow with the run
            slots = max((at.tokens - self.origin.tokens) // 4, _FIRST_LAZY_SLOTS)
            return min(packs, slots // self.planner.phases[at.phase].width + 1)
        return packs

    def _is_long(self, at: Progress) -> bool:
        """Whether walking through an epoch takes longer than asking for its table."""
        phase = self.planner.phases[at.phase]
        return (
            not self.planner.catalog.lazy
            and sum(phase.quotas()) > _WORTH_A_TABLE * self._stride(at) * phase.width
        )

    def _walk(self, at: Progress) -> Blended:
        """Plan the next stride: a run of packs, of about the same number of slots at any width."""
        stride = self.planner.advance(at, self._stride(at))
        if self._passed == at.cursor:
            self._progresses.pop(at.cursor, None)
        self._remember(stride.after)
        self._passed = stride.after.cursor if len(stride) else None
        if not len(stride):
            self._counts.put(at.cursor.epoch, at.cursor.position)
            if self.stores_tables and self._is_long(at):
                with contextlib.suppress(StorageError):  # it only saves time
                    self.store_table(at.cursor.epoch)
        return stride

    def _sought(self, at: Progress, tokens: int = UNLIMITED, packs: int = UNLIMITED) -> Progress:
        """A progress at most so far on. Where a walk must pause, it does not stop to count chunks."""
        if (after := self._seeker.seek(at, tokens, packs, may_count=self.pause is None)) is not at:
            self._remember(after)
        return after

    def _pause(self) -> None:
        if self.pause:
            self.pause()

    def _walk_to(self, cursor: Cursor) -> Progress:
        """The progress at some place in the cursor's epoch, at or before the cursor."""
        at, asked = self._nearest(cursor), None
        while at.cursor.epoch < cursor.epoch:
            if self.planner.is_over(at) and not at.cursor.position:
                return at.in_epoch(cursor.epoch)
            if asked != at.cursor.epoch and self._is_long(at):
                asked = at.cursor.epoch
                if stored := self._stored_end(asked):
                    self._remember(at := stored)
                    continue
            at = self._walk(self._sought(at)).after
            self._pause()
        return at

    def _stride_with(self, cursor: Cursor) -> Blended | None:
        """The stride that holds the pack at the cursor, or None if the epoch has ended by then."""
        for stride in self._strides:
            if stride.start <= cursor < stride.after.cursor:
                return stride
        if (count := self._counts.get(cursor.epoch)) is not None and cursor.position >= count:
            return None
        at = self._walk_to(cursor)
        while len(stride := self._walk(at := self._sought(at, packs=cursor.position - at.cursor.position))):
            if cursor < stride.after.cursor:
                self._remember(at)
                self._strides.append(stride)
                self._passed = None
                return stride
            at = stride.after
            self._pause()
        return None

    def _require_totals(self) -> None:
        if lazy := self.planner.catalog.lazy:
            raise NoTotalsError.of("Counting steps", [lazy[0].name])

    def packs_planned_together(self, cursor: Cursor) -> int:
        """How many packs were planned with the one at the cursor."""
        return len(self._stride_with(cursor) or ())

    def known_packs(self, epoch: int) -> int | None:
        return self._counts.get(epoch)

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        """The epoch's packs, or `limit` if there are more. Plans only as far as it must."""
        if limit is None:
            self._require_totals()
        if epoch < self.origin.cursor.epoch:
            return self._from_the_start.count_packs(epoch, limit)
        if limit is not None and Cursor(epoch, limit) <= max(self.origin.cursor, Cursor(epoch, 0)):
            return limit
        if limit is not None and epoch not in self._counts and self._stride_with(Cursor(epoch, limit - 1)):
            return limit
        if epoch not in self._counts and self._is_long(self.origin) and (stored := self._stored_end(epoch)):
            self._remember(stored)
        self._stride_with(Cursor(epoch, UNLIMITED))
        count = self._counts.get(epoch) or 0
        return count if limit is None else min(count, limit)

    @functools.cached_property
    def _from_the_start(self) -> "PackStream":
        """Of epochs before a change, only this is known: what they would be under today's settings."""
        stream = PackStream(self.planner, batch_size=self._batch_size)
        stream.pause = self.pause
        return stream

    def take(self, epoch: int, start: int, stop: int) -> Packs:
        """The packs at these positions; fewer at the epoch's end."""
        runs = []
        while start < stop and (stride := self._stride_with(Cursor(epoch, start))):
            first = stride.start.position
            runs.append(stride.packs.cut(start - first, min(stop - first, len(stride))))
            start = first + len(stride)
        return Packs.join(runs)

    def width_at(self, cursor: Cursor) -> int:
        stride = self._stride_with(cursor)
        return stride.width if stride else self.planner.pieces.width

    def lanes_of(self, positions: np.ndarray) -> np.ndarray:
        return lanes_of(np.ascontiguousarray(positions), self.planner.config.data.lanes)

    def is_over(self, epoch: int) -> bool:
        """Whether this epoch and all later ones are empty."""
        return self.planner.is_over(self.progress_at(max(Cursor(epoch, 0), self.origin.cursor)))

    def progress_at(self, cursor: Cursor) -> Progress:
        """The progress at a cursor. Nothing is begun for the next pack, so earlier walks do not change it."""
        if cursor == self.origin.cursor or not cursor.position:
            return self._walk_to(cursor)
        if (stride := self._stride_with(Cursor(cursor.epoch, cursor.position - 1))) is None:
            count = self.count_packs(cursor.epoch, cursor.position)
            raise StateError(
                f"Position {cursor.position} lies past the {count} packs of epoch {cursor.epoch}."
            )
        return self.planner.advance(stride.before, cursor.position - stride.start.position).after

    def saved_at(self, cursor: Cursor) -> SavedRun:
        return save(self.planner, self.progress_at(cursor), self.lineage, self.retired)

    def end(self) -> Cursor | None:
        """After the last phase's last pack, or the last that `max_passes` allows. None if neither comes."""
        if not self.planner.has_end:
            return None
        self._require_totals()
        if self._end is None and self._tokens_to_end(self.origin) <= 0:
            self._end = self.origin.cursor
        if self._end is None and self.planner.phases[-1].tokens and not self.planner.config.data.epoch_tokens:
            # The phases are one epoch, whose length may be known from a stored table.
            self._end = Cursor(self.origin.cursor.epoch, self.count_packs(self.origin.cursor.epoch))
        while self._end is None:
            at = self._sought(self._toward_end, self._tokens_to_end(self._toward_end))
            stride = self._walk(at)
            if (left := self._tokens_to_end(stride.after)) <= 0:
                ends = np.cumsum(stride.packs.sums(stride.packs.pieces["length"]))
                count = 1 + int(np.searchsorted(ends, ends[-1] + left))
                self._end = Cursor(at.cursor.epoch, at.cursor.position + count)
            elif not len(stride) and self.planner.is_over(stride.after):
                self._end = at.cursor
            self._toward_end = stride.after
            self._pause()
        return self._end

    def _tokens_to_end(self, at: Progress) -> int:
        phase = self.planner.phases[at.phase]
        return phase.tokens - at.phase_tokens if phase.is_last and phase.tokens else UNLIMITED
