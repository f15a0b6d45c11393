"""Fetching in the workers of a torch DataLoader, which are replaced if they are killed.

Tasks and batches cross in shared buffers, and the DataLoader's queues carry only buffer numbers. That is
several times faster than sending tensors, and a worker cannot die with half a message in a pipe.
"""

import contextlib
import multiprocessing
import os
import pickle
import traceback
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from streampack.config.schema import LoaderConfig
from streampack.errors import StreampackError, WorkerError
from streampack.feed.compact import CompactBatches, decode_batches
from streampack.feed.decode import Decoder
from streampack.feed.fetch import Fetcher
from streampack.feed.schedule import Task
from streampack.loader.shared_buffer import SharedBuffer

_PREFETCH = 2
_POLL_SECONDS = 0.25


class _Flag:
    """An event without a lock. A worker killed while it held a real event's lock would block shutdown."""

    def __init__(self) -> None:
        self._memory = SharedBuffer()

    def set(self) -> None:
        self._memory.view(1)[0] = 1

    def is_set(self) -> bool:
        return bool(self._memory.view(1)[0])


class _Context(BaseContext):
    """What the DataLoader takes from multiprocessing, with its processes known to us."""

    def __init__(self, method: str | None) -> None:
        self._base = multiprocessing.get_context(
            method
            or multiprocessing.get_start_method(allow_none=True)
            or multiprocessing.get_all_start_methods()[0]
        )
        self._name = self._base.get_start_method()
        self.processes: list[Any] = []

    def Process(self, **arguments: Any) -> Any:
        self.processes.append(self._base.Process(**arguments))  # type: ignore[attr-defined]
        return self.processes[-1]

    def Queue(self, maxsize: int = 0) -> Any:
        return self._base.Queue(maxsize)

    def Event(self) -> Any:
        flag = _Flag()
        flag.is_set()  # sizes its memory before it is shared
        return flag


class _Work(Dataset[tuple[int, int]]):
    """Replaces the task in a buffer with its batches and their values, or with an error."""

    def __init__(self, fetcher: Fetcher, decoder: Decoder, buffers: list[SharedBuffer]) -> None:
        self._fetcher, self._decoder, self._slots = fetcher, decoder, buffers

    def __getitem__(self, message: Any) -> tuple[int, int]:
        buffer, size = self._slots[message[0]], message[1]
        try:
            batches = self._decoder(self._fetcher.fetch(pickle.loads(buffer.view(size))))
            wire, rest = batches.encode(), pickle.dumps(batches.values)
        except StreampackError as error:
            if error.__cause__:
                error.add_note("".join(traceback.format_exception(error.__cause__)))
            wire, rest = [], pickle.dumps(error)
        except Exception:
            wire, rest = (
                [],
                pickle.dumps(WorkerError(f"A DataLoader worker failed:\n{traceback.format_exc()}")),
            )
        size = buffer.write([*wire, rest])
        return size - len(rest), size


def _unchanged(result: Any) -> Any:
    return result


class _Messages:
    """The DataLoader's sampler: it puts each task into the next buffer. Unanswered tasks are kept."""

    def __init__(self, buffers: list[SharedBuffer]) -> None:
        self.buffers = buffers
        self.tasks: Iterator[Task] = iter(())
        self.sent: deque[tuple[SharedBuffer, Task]] = deque()
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[tuple[int, int]]:
        try:
            for number, task in enumerate(self.tasks):
                buffer = self.buffers[number % len(self.buffers)]
                self.sent.append((buffer, task))
                yield number % len(self.buffers), buffer.write([pickle.dumps(task)])
        except Exception as error:  # raised once the batches before it have been delivered
            self.error = error


class _Crew:
    """One DataLoader with its processes."""

    def __init__(self, fetcher: Fetcher, decoder: Decoder, config: LoaderConfig) -> None:
        # One buffer for each task in flight, one that the consumer reads, and one for the task sent meanwhile.
        self.messages = _Messages([SharedBuffer() for _ in range(config.num_workers * _PREFETCH + 2)])
        self.context = _Context(config.multiprocessing_context)
        self._iterator: Any = None
        self._owner = os.getpid()
        self._loader = DataLoader(
            _Work(fetcher, decoder, self.messages.buffers),
            batch_size=None,
            sampler=self.messages,
            collate_fn=_unchanged,
            num_workers=config.num_workers,
            prefetch_factor=_PREFETCH,
            persistent_workers=True,
            timeout=_POLL_SECONDS,
            multiprocessing_context=self.context,
            generator=torch.Generator(),  # or starting workers would draw from the user's random stream
        )

    def deaths(self) -> list[str]:
        codes = [
            (process.pid, process.exitcode)
            for process in self.context.processes
            if process.exitcode is not None
        ]
        return [
            f"process {pid} " + (f"got signal {-code}" if code < 0 else f"exited with {code}")
            for pid, code in codes
        ]

    def _patiently(self, action: Any) -> Any:
        while True:
            try:
                return action()
            except RuntimeError as error:
                if self.deaths() or "timed out" not in str(error):
                    raise

    def run(self, tasks: Iterator[Task]) -> Iterator[CompactBatches]:
        self.messages.tasks, self.messages.error = tasks, None
        if self._iterator is None:
            self._iterator = iter(self._loader)
            _stop_watching(self._iterator)
        else:
            self._patiently(lambda: iter(self._loader))
        while (sizes := self._patiently(lambda: next(self._iterator, None))) is not None:
            view = self.messages.sent.popleft()[0].view(sizes[1])
            rest = pickle.loads(view[sizes[0] :])  # from our own child process
            if isinstance(rest, Exception):
                raise rest
            batches = decode_batches(view[: sizes[0]])
            batches.values = rest
            yield batches
        if self.messages.error:
            raise self.messages.error

    def stop(self) -> None:
        """Workers hold no state, so there is nothing to wait for."""
        if os.getpid() != self._owner:  # a copy that a fork inherited
            return
        for process in self.context.processes:
            if process.pid is not None:
                process.kill()
                process.join()
        if shutdown := getattr(self._iterator, "_shutdown_workers", None):
            shutdown()
        for process in self.context.processes:
            process.close()
        self.context.processes = []


def _stop_watching(iterator: Any) -> None:
    """Torch's SIGCHLD handler raises wherever the main thread is when a worker dies: in the user's step."""
    with contextlib.suppress(AttributeError, ValueError):
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


class WorkerPool:
    def __init__(self, fetcher: Fetcher, decoder: Decoder, config: LoaderConfig) -> None:
        self._arguments, self._config = (fetcher, decoder, config), config
        self._crew: _Crew | None = None
        self.restarts = 0

    def stop(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.stop()

    def run(self, tasks: Iterator[Task]) -> Generator[CompactBatches, None, None]:
        """Each task's batches, in order. They are valid until the next ones are asked for."""
        again: deque[Task] = deque()
        allowed, keep = self.restarts + self._config.max_worker_restarts, False

        def remaining() -> Iterator[Task]:
            while task := again.popleft() if again else next(tasks, None):
                yield task

        try:
            while True:
                crew = self._crew = self._crew or _Crew(*self._arguments)
                try:
                    yield from crew.run(remaining())
                    keep = self._config.persistent_workers
                    return
                except (RuntimeError, OSError, EOFError) as error:
                    deaths = crew.deaths()
                    if not deaths or error is crew.messages.error:
                        raise
                again.extendleft(task for _, task in reversed(crew.messages.sent))
                if crew.messages.error:
                    raise crew.messages.error
                self.stop()
                if self.restarts == allowed:
                    raise WorkerError(
                        f"A DataLoader worker died ({deaths[0]}) after {self._config.max_worker_restarts} "
                        "restarts (loader.max_worker_restarts). Look for a lack of memory; with spawn, keep "
                        "the script's work under `if __name__ == '__main__':`."
                    )
                self.restarts += 1
                warnings.warn(f"A DataLoader worker died ({deaths[0]}) and is replaced.", stacklevel=2)
        finally:
            if not keep:
                self.stop()
