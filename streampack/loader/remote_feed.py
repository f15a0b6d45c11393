"""A loader's feed of batches from data workers, whose media its own worker processes decode."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from streampack.batch.compact import CompactBatches
from streampack.config.schema import Config
from streampack.loader.client.remote import RemoteFeed
from streampack.loader.feed.decode import Decoder
from streampack.loader.workers import WorkerPool
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout


class _Fetched(NamedTuple):
    """A task whose samples are here already."""

    batches: CompactBatches


class _Unwrapper:
    def fetch(self, task: Any) -> CompactBatches:
        return task.batches


class PooledRemoteFeed(RemoteFeed):
    """A `RemoteFeed` that hands its answers to worker processes if they hold media."""

    def __init__(self, config: Config, rank_layout: RankLayout, decoder: Decoder) -> None:
        self._pool: WorkerPool | None = None
        super().__init__(config, rank_layout, decoder)
        if self.shape.processor and config.loader.num_workers:
            self._pool = WorkerPool(_Unwrapper(), decoder, config.loader)

    @property
    def restarts(self) -> int:
        return super().restarts + (self._pool.restarts if self._pool else 0)

    def batches(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        if self._pool is None:
            yield from super().batches(cursor)
            return
        with contextlib.closing(self.undecoded(cursor)) as fetched:
            tasks: Any = map(_Fetched, fetched)
            yield from self._pool.run(tasks)

    def keep_workers(self) -> None:
        if self._pool:
            self._pool.goes_on = True

    def close(self) -> None:
        if self._pool:
            self._pool.stop()
        super().close()
