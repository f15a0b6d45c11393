"""Fetching in the workers of a torch DataLoader, which are replaced if they are killed.

Tasks and batches cross in shared buffers, and the DataLoader's queues carry only buffer numbers. That is
several times faster than sending tensors, and a worker cannot die with half a message in a pipe.
"""

import pickle
import traceback
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import Dataset

from streampack.config.schema import LoaderConfig
from streampack.errors import StreampackError, WorkerError
from streampack.feed.compact import CompactBatches, decode_batches
from streampack.feed.decode import Decoder
from streampack.feed.fetch import Fetcher
from streampack.feed.schedule import Task
from streampack.loader.shared_buffer import SharedBuffer
from streampack.loader.torch_workers import PREFETCH, TorchWorkers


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
    """One set of workers, with the buffers that they share with this process."""

    def __init__(self, fetcher: Fetcher, decoder: Decoder, config: LoaderConfig) -> None:
        # One for each task in flight, one that the consumer reads, and one for the task sent meanwhile.
        buffers = [SharedBuffer() for _ in range(config.num_workers * PREFETCH + 2)]
        self.messages = _Messages(buffers)
        work = _Work(fetcher, decoder, buffers)
        self.workers = TorchWorkers(work, self.messages, config.num_workers, config.multiprocessing_context)

    def run(self, tasks: Iterator[Task]) -> Iterator[CompactBatches]:
        self.messages.tasks, self.messages.error = tasks, None
        for wire_size, size in self.workers.answers():
            buffer, _ = self.messages.sent.popleft()
            view = buffer.view(size)
            rest = pickle.loads(view[wire_size:])  # from our own child process
            if isinstance(rest, Exception):
                raise rest
            batches = decode_batches(view[:wire_size])
            batches.values = rest
            yield batches
        if self.messages.error:
            raise self.messages.error


class WorkerPool:
    def __init__(self, fetcher: Fetcher, decoder: Decoder, config: LoaderConfig) -> None:
        self._arguments, self._config = (fetcher, decoder, config), config
        self._crew: _Crew | None = None
        self.restarts = 0

    def stop(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.workers.stop()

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
                    deaths = crew.workers.deaths()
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
