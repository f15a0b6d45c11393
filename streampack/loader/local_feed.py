"""A loader's feed of batches that are planned in this process."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence

from streampack.batch.compact import CompactBatches, sum_counts
from streampack.batch.means import StepCounts
from streampack.config.schema import Config
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.feed import DataFacts, Demands, open_planner
from streampack.loader.feed.fetch import ShardFetcher, fetch_ahead
from streampack.loader.feed.fetch_policy import node_share
from streampack.loader.feed.schedule import Layout, Schedule, Task, micro_batch_spec
from streampack.loader.workers import WorkerPool
from streampack.plan.costs import CostModel
from streampack.plan.old_states import PlanOneRun, convert
from streampack.plan.overlong import OverlongCounts
from streampack.plan.phases import SourceShare
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream


class LocalFeed:
    def __init__(
        self, config: Config, rank_layout: RankLayout, decoder: Decoder, recipes: Sequence[str] = ()
    ) -> None:
        self._planner = open_planner(config, recipes, node_share=node_share(rank_layout.world_size))
        self._batch_size = rank_layout.global_batch_size
        self._stream = self._stream_from(None)
        self._schedule = Schedule(self._stream, rank_layout, micro_batch_spec(config))
        self._carried: tuple[SavedRun, PackStream] | None = None  # so that `follow` need not resume again
        self._idle: list[ShardFetcher] = []
        self._decoder = decoder
        has_workers = config.loader.num_workers > 0
        self._pool = WorkerPool(self._take_fetcher(), decoder, config.loader) if has_workers else None
        self.facts, self.shape = DataFacts.of(self._planner), self._schedule.shape
        self.prepared = self._planner.catalog.prepared

    def _stream_from(self, run: SavedRun | None) -> PackStream:
        return PackStream(self._planner, run, self._batch_size)

    @property
    def source_names(self) -> list[str]:
        return self._stream.planner.names

    @property
    def restarts(self) -> int:
        return self._pool.restarts if self._pool else 0

    @property
    def rejected_records(self) -> int:
        return sum(sum(lazy.rejected.values()) for lazy in self._planner.catalog.lazy)

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        return self._stream.count_packs(epoch, limit)

    def bookmark(self, cursor: Cursor) -> Callable[[], SavedRun]:
        return functools.partial(self._stream.saved_at, cursor)

    def seek(self, cursor: Cursor) -> None:
        """The planner is at hand, so nothing has to be learnt ahead."""

    def carry_over(self, run: SavedRun | PlanOneRun) -> tuple[SavedRun, list[str]]:
        stream = self._stream_from(convert(self._planner, run))
        self._carried = stream.saved_at(stream.origin.cursor), stream
        return self._carried[0], stream.changes

    def follow(self, run: SavedRun | None) -> None:
        carried, self._carried = self._carried, None
        stream = carried[1] if carried and carried[0] is run else self._stream_from(run)
        self._schedule.stream = self._stream = stream

    def run_end(self) -> Cursor | None:
        return self._stream.end()

    def overlong(self) -> OverlongCounts:
        return self._planner.overlong()

    def overlong_if_cheap(self) -> OverlongCounts | None:
        return self._planner.overlong_if_cheap()

    def sources(self) -> tuple[SourceShare, ...]:
        return self._stream.planner.shares()

    def demands(self, exact: bool = False) -> Demands:
        return Demands.of(self._planner, exact)

    def count_as(self, layout: Layout, costs: CostModel | None = None) -> None:
        self._schedule.count_as(layout, costs)

    def batches(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        if self._pool:
            yield from self._pool.run(self._schedule.tasks(cursor))
        else:
            yield from self._in_thread(self._schedule.tasks(cursor, grows=True))

    def _in_thread(self, tasks: Iterator[Task]) -> Generator[CompactBatches, None, None]:
        fetcher = self._take_fetcher()
        give_back = functools.partial(self._give_back, fetcher)
        is_lazy = bool(self._planner.catalog.lazy)  # so that to plan a task may be to tokenise it
        with contextlib.closing(fetch_ahead(tasks, fetcher, give_back, first_alone=is_lazy)) as fetched:
            yield from map(self._decoder, fetched)

    def epoch_counts(self, cursor: Cursor) -> StepCounts:
        tasks = self._schedule.tasks(cursor)
        return StepCounts.sum([sum_counts(task.steps, task.totals, task.provenance) for task in tasks])

    def _take_fetcher(self) -> ShardFetcher:
        """One that nobody else uses. An idle one still knows the shards that it has read."""
        if self._idle:
            return self._idle.pop()
        return ShardFetcher(self._planner.catalog, skip=self._planner.config.loader.on_error == "skip")

    def _give_back(self, fetcher: ShardFetcher) -> None:
        fetcher.close()
        self._idle = [fetcher]

    def peek(self, cursor: Cursor) -> CompactBatches:
        fetcher = self._take_fetcher()
        try:
            return self._decoder(fetcher.fetch(self._schedule.task(cursor, 1)))
        finally:
            self._give_back(fetcher)

    def fetch_here(
        self, cursor: Cursor, worker: int = 0, workers: int = 1
    ) -> Generator[CompactBatches, None, None]:
        """In this process; of `workers` that take batches in turn, those of one."""
        if self._planner.catalog.is_remote:  # exact ranges are asked for only when their task begins
            yield from self._in_thread(self._schedule.tasks(cursor, worker, workers))
            return
        fetcher = self._take_fetcher()
        try:
            for task in self._schedule.tasks(cursor, worker, workers):
                yield self._decoder(fetcher.fetch(task))
        finally:
            self._give_back(fetcher)

    def keep_workers(self) -> None:
        if self._pool:
            self._pool.goes_on = True

    def close(self) -> None:
        self._idle = []
        for lazy in self._planner.catalog.lazy:
            lazy.stop()
        if self._pool:
            self._pool.stop()
