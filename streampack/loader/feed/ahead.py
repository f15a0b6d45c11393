"""Fetching one task ahead in a thread, while this one plans and collates. Kernels are free of the GIL."""

import functools
import os
from collections.abc import Callable, Generator, Iterator

from streampack.base.jobs import JobThread, QueuedJob
from streampack.batch.compact import CompactBatches
from streampack.errors import StateError, StreampackError
from streampack.loader.feed.fetch import Fetcher
from streampack.loader.feed.schedule import Task


def _raise(error: Exception) -> CompactBatches:
    raise error


def fetch_ahead(
    tasks: Iterator[Task], fetcher: Fetcher, afterwards: Callable[[], None]
) -> Generator[CompactBatches, None, None]:
    """Each task's batches, and each error in its turn. `afterwards` is called once the fetcher is free."""
    thread, owner = JobThread("streampack-fetch", afterwards), os.getpid()

    def start_next() -> QueuedJob[CompactBatches] | None:
        try:
            task = next(tasks, None)
        except StreampackError as error:
            return thread.submit(functools.partial(_raise, error))
        return None if task is None else thread.submit(functools.partial(fetcher.fetch, task))

    try:
        current = start_next()
        while current:
            coming = start_next()
            yield current.result()
            if os.getpid() != owner:
                raise StateError("This loop was begun before the process forked. Start a new loop in it.")
            current = coming
    finally:
        thread.abandon()
