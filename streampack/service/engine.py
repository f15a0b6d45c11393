"""Answers to requests, each from the request and the data alone. What is kept between them is only cache."""

import contextlib
import copy
import dataclasses
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from streampack.base.lru import Lru
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.config.schema import Config
from streampack.errors import StateError, StreampackError
from streampack.loader.feed import protocol
from streampack.loader.feed.feed import DataFacts, Demands, open_planner
from streampack.loader.feed.fetch import ShardFetcher
from streampack.loader.feed.run_updates import encode_updates, max_steps
from streampack.loader.feed.schedule import Layout, Schedule, Task, micro_batch_spec
from streampack.loader.feed.sketches import sketch_sources
from streampack.plan.costs import CostModel
from streampack.plan.old_states import PlanOneRun, convert
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.steps import MAX_BATCH_SLOTS, RankLayout
from streampack.plan.stream import PackStream
from streampack.service.limits import (
    MAX_EPOCHS_PER_ANSWER,
    MAX_GLOBAL_BATCH_SIZE,
    PLANNING_SECONDS,
    Limits,
    Refusal,
    max_request_bytes,
)

_RESTORED_RUNS = 16
_UPDATE_BYTES = 2 << 20  # that are kept for each stream


def _check_step(packs: int) -> None:
    if packs > MAX_GLOBAL_BATCH_SIZE:
        raise Refusal(
            "limit",
            f"A step of all ranks has {packs} packs, and the limit is {MAX_GLOBAL_BATCH_SIZE}. "
            "Lower loader.batch_size, and accumulate gradients.",
        )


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


class ServedStream(PackStream):
    """A stream that keeps what it has told one rank of a job, since all the others ask for the same."""

    def __init__(
        self, planner: Planner, origin: SavedRun | None, batch_size: int, deadline: PlanningDeadline
    ) -> None:
        super().__init__(planner, origin, batch_size)
        self.pause = deadline.check
        self.stores_tables = origin is None  # no request decides what other trainers are told
        self._start: protocol.StreamStart | None = None
        self._updates: Lru[tuple[Cursor, ...], bytes] = Lru(_UPDATE_BYTES)

    def start(self) -> protocol.StreamStart:
        if self._start is None:
            run = self.saved_at(self.origin.cursor)
            self._start = protocol.StreamStart(
                run=run, shares=self.planner.shares(), max_steps=max_steps(self)
            )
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

    def __init__(self, planner: Planner) -> None:
        self._planner, self.deadline = planner, PlanningDeadline()
        self._new: Lru[int, ServedStream] = Lru(_RESTORED_RUNS)
        self._restored: Lru[tuple[str, int], ServedStream] = Lru(_RESTORED_RUNS)

    def of(self, origin: SavedRun | PlanOneRun | None, batch_size: int) -> ServedStream:
        """The stream that goes on from a run, or that of a new run, under a global batch size."""
        _check_step(batch_size)
        is_sized = self._planner.config.has_phase_sizes
        size = batch_size if is_sized else self._planner.chunk_batch_size(batch_size)
        if origin is None:
            stream = self._new.get(size)
            return stream or self._new.put(size, ServedStream(self._planner, None, size, self.deadline))
        key = origin.model_dump_json(), size
        if (stream := self._restored.get(key)) is None:
            run = convert(self._planner, origin, self.deadline.check)
            stream = self._restored.put(key, ServedStream(self._planner, run, size, self.deadline))
        return stream


class Reply(NamedTuple):
    buffers: list[Any]
    content_type: str = "application/json"
    tokens: int = 0
    skipped: int = 0
    epoch_packs: int | None = None

    @classmethod
    def of(cls, message: BaseModel) -> "Reply":
        return cls([message.model_dump_json().encode()])


class Engine:
    """Answers the requests of several threads, which plan one at a time and fetch side by side."""

    def __init__(self, config: Config, limits: Limits) -> None:
        self._limits = limits
        self._sketches = sketch_sources(config)
        self._planner = planner = open_planner(config, node_share=1.0)
        self._streams, self._lock, self._local = Streams(planner), threading.Lock(), threading.local()
        catalog = planner.catalog
        self.max_request_bytes = max_request_bytes(
            len(catalog.entries), config.data.lanes, len(catalog.shards), bool(planner.large_sources)
        )
        self._schedules: Lru[tuple[RankLayout, MicroBatchSpec], Schedule] = Lru(64)
        self._settings, self.facts = protocol.stream_settings(config), DataFacts.of(planner)

    def warm_up(self) -> None:
        """Load or compile the kernels, so that no trainer waits for that."""
        rank_layout, spec = RankLayout(0, 2, 1), MicroBatchSpec(MAX_BATCH_SLOTS)
        with contextlib.suppress(StreampackError):  # a request that meets the same trouble reports it
            with self._planning(math.inf):
                self._streams.of(None, 1).start()
                self._planner.overlong_if_cheap()
                schedule = Schedule(self._streams.of(None, 1), rank_layout, spec)
                ways: dict[Layout, str] = {"padded": "kk", "packed": "auto"}
                for layout, balance in ways.items():
                    schedule.rank_layout = dataclasses.replace(rank_layout, balance=balance)
                    schedule.count_as(layout)
                    task = schedule.task(Cursor(0, 0), 1)
            self._fetcher(skip=False).fetch(task)

    @contextlib.contextmanager
    def _planning(self, arrived: float) -> Iterator[None]:
        with self._lock:
            self._streams.deadline.start(arrived)
            yield

    def _fetcher(self, *, skip: bool) -> ShardFetcher:
        name = "skipping" if skip else "strict"
        if not hasattr(self._local, name):
            setattr(self._local, name, ShardFetcher(self._planner.catalog, skip=skip))
        return getattr(self._local, name)

    def _stream(self, request: protocol.Request) -> ServedStream:
        return self._streams.of(request.origin, request.global_batch_size)

    def _optional_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._settings.items() if key in protocol.OPTIONAL_SETTINGS}

    def check_stream(self, request: protocol.Request) -> None:
        def shown(settings: dict[str, Any], key: str) -> str:
            return repr(settings[key])[:240] if key in settings else "absent"

        asked = self._optional_settings() | request.settings
        asked["the data's fingerprint"] = (
            self.facts.fingerprint if request.fingerprint is None else request.fingerprint
        )
        served = self._settings | {"the data's fingerprint": self.facts.fingerprint}
        if asked != served:
            changes = [
                f"{key[:80]} is {shown(asked, key)} in the trainer and {shown(served, key)} in the worker"
                for key in served | asked
                if key not in asked or key not in served or asked[key] != served[key]
            ]
            raise Refusal(
                "mismatch",
                f"It serves another stream: {'; '.join(changes[:16])}. Give both the same data and settings.",
            )

    def check_size(self, request: protocol.RankRequest) -> None:
        catalog, limits = self._planner.catalog, self._limits
        if request.rank >= request.world_size:
            raise Refusal("malformed", f"rank is {request.rank}, and must lie below world_size.")
        packs = max(self._planner.config.global_batch_sizes(request.batch_size * request.world_size))
        _check_step(packs)
        slots = packs // request.world_size * self._planner.pieces.width
        if slots > limits.max_batch_tokens:
            raise Refusal(
                "limit",
                f"A batch has room for {slots} tokens, and the limit is {limits.max_batch_tokens}. "
                "Lower loader.batch_size, or raise the worker's --max-batch-tokens.",
            )
        megabytes = slots * catalog.totals.size // max(catalog.totals.tokens, 1) >> 20
        if catalog.fields and megabytes > limits.max_buffer_mb:
            raise Refusal(
                "limit",
                f"A batch with its further fields takes about {megabytes} MiB, and the limit is "
                f"{limits.max_buffer_mb}. Lower loader.batch_size, or raise the worker's --max-buffer-mb.",
            )

    def _schedule(self, request: protocol.RankRequest) -> Schedule:
        rank_layout = RankLayout(
            0, request.world_size, request.batch_size, request.tail, request.endless, request.balance
        )
        spec = micro_batch_spec(self._planner.config.model_copy(update={"mb_spec": request.mb_spec}))
        # Making one may read indexes, so all ranks copy the same.
        if (known := self._schedules.get((rank_layout, spec))) is None:
            known = self._schedules.put(
                (rank_layout, spec), Schedule(self._streams.of(None, 1), rank_layout, spec)
            )
        schedule = copy.copy(known)
        schedule.stream = self._stream(request)
        pad = self._planner.catalog.pad_token_id if request.pad_token_id is None else request.pad_token_id
        schedule.rank_layout = dataclasses.replace(rank_layout, rank=request.rank)
        asked: dict[str, Any] = {"pad_token_id": pad, "loss_mean": request.loss_mean}
        if request.loss_weights is not None:
            if len(request.loss_weights) not in (0, len(self._planner.catalog.entries)):
                raise Refusal("malformed", "loss_weights must be empty, or hold one for each source.")
            asked["loss_weights"] = tuple(request.loss_weights)
        schedule.shape = schedule.shape.model_copy(update=asked)
        return schedule

    def describe(self, request: protocol.RankRequest, arrived: float) -> Reply:
        with self._planning(arrived):
            schedule = self._schedule(request)
            description = protocol.Description(
                facts=self.facts,
                start=self._streams.of(None, request.global_batch_size).start(),
                shape=schedule.shape,
                steps=schedule.steps_per_task,
                demands=Demands.of(self._planner, exact=False),
                overlong=self._planner.overlong_if_cheap(),
                optional_settings=self._optional_settings(),
                sources=self._sketches,
            )
        return Reply.of(description)

    def count(self, request: protocol.CountRequest, arrived: float) -> Reply:
        with self._planning(arrived):
            packs = self._stream(request).count_packs(request.epoch, request.limit)
        return Reply.of(protocol.PackCount(packs=packs))

    def progress(self, request: protocol.ProgressRequest, arrived: float) -> Reply:
        with self._planning(arrived):
            run = self._stream(request).saved_at(Cursor(request.epoch, request.position))
        return Reply.of(run)

    def carry(self, request: protocol.CarryRequest, arrived: float) -> Reply:
        with self._planning(arrived):
            try:
                stream = self._streams.of(request.run, request.global_batch_size)
                return Reply.of(protocol.CarryAnswer(start=stream.start(), changes=stream.changes))
            except StateError as error:
                return Reply.of(protocol.CarryAnswer(problem=str(error)))

    def end(self, request: protocol.Request, arrived: float) -> Reply:
        with self._planning(arrived):
            return Reply.of(protocol.RunEnd(end=self._stream(request).end()))

    def overlong(self, request: protocol.Request, arrived: float) -> Reply:
        with self._planning(arrived):
            return Reply.of(protocol.OverlongAnswer(overlong=self._planner.overlong()))

    def demands(self, request: protocol.Request, arrived: float) -> Reply:
        with self._planning(arrived):
            return Reply.of(protocol.DemandsAnswer(demands=Demands.of(self._planner, exact=True)))

    def _task(self, request: protocol.BatchRequest) -> Task:
        schedule, cursor = self._schedule(request), Cursor(request.epoch, request.position)
        schedule.count_as(request.layout, CostModel(*request.costs))
        steps = min(request.steps, schedule.steps_from(cursor), max_steps(schedule.stream))
        size = schedule.shape.batch_size * request.world_size
        if request.endless:  # every epoch that the steps touch is planned, however small
            packs = max(schedule.stream.count_packs(cursor.epoch, size), 1)
            if size > MAX_EPOCHS_PER_ANSWER * packs and not schedule.stream.is_over(cursor.epoch + 1):
                raise Refusal(
                    "limit",
                    f"A step of {size} packs spans over {MAX_EPOCHS_PER_ANSWER} epochs of {packs} packs. "
                    "Lower loader.batch_size, or raise data.epoch_tokens.",
                )
        schedule.node_share = 1.0  # any rank may ask this worker
        return schedule.task(cursor, steps)

    def batches(self, request: protocol.BatchRequest, arrived: float) -> Reply:
        with self._planning(arrived):
            task, stream = self._task(request), self._stream(request)
            cursors = protocol.cursors_after(task.steps, task.end)
            updates = stream.updates(Cursor(request.epoch, request.position), cursors)
            epoch_packs = stream.known_packs(request.epoch)
        if self._planner.catalog.is_remote or self._planner.catalog.has_solid_shards:
            # All of the task's extents at once; the trainer's prefetch does the rest.
            task = dataclasses.replace(task, ahead=task.fetches)
        batches = self._fetcher(skip=request.on_error == "skip").fetch(task)
        tokens = int(batches.lengths[~batches.skipped].sum())
        return Reply(
            protocol.join_answer(batches.encode(), updates),
            "application/octet-stream",
            tokens,
            int(batches.skipped.sum()),
            epoch_packs,
        )
