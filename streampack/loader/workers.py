"""Fetching in the workers of a torch DataLoader, which are replaced if they die or freeze.

Tasks and batches cross in shared buffers, and the DataLoader's queues carry only buffer numbers. That is
several times faster than sending tensors, and a worker cannot die with half a message in a pipe.
"""

import itertools
import math
import pickle
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import Dataset

from streampack.base import signals, waiting
from streampack.batch.compact import CompactBatches, decode_batches
from streampack.config.schema import LoaderConfig
from streampack.errors import StreampackError, WorkerError, warn
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.fetch import Fetcher
from streampack.loader.feed.schedule import Task
from streampack.loader.shared_buffer import SharedBuffer, SharedPickle
from streampack.loader.torch_workers import POLL_SECONDS, PREFETCH, DeadWorkerError, TorchWorkers
from streampack.media.processed import ProcessedMedia

_WARN_SECONDS = 30.0
_IMPORT_SECONDS = 120.0  # the least that a spawned worker gets to import the user's script
_DEAD_FIX = (
    "Look for a lack of memory; with spawn, keep the script's work under `if __name__ == '__main__':`."
)
_FROZEN_FIX = "Look for a stuck transform or mount, or raise loader.worker_timeout."


class _FrozenError(Exception):
    pass


class _FetchDataset(Dataset[tuple[int, int, int]]):
    """Replaces the task in a buffer with its batches, their media and their values, or with an error.

    Meanwhile it counts its signs of life in `beats`, which has an integer for each buffer.
    """

    def __init__(
        self, fetcher: Fetcher, decoder: Decoder, buffers: list[SharedBuffer], beats: SharedBuffer
    ) -> None:
        self._fetcher_and_decoder = SharedPickle((fetcher, decoder))
        self._buffers, self._beats = buffers, beats

    def __getitem__(self, message: Any) -> tuple[int, int, int]:
        (number, size), (fetcher, decoder) = message, self._fetcher_and_decoder.value
        buffer, counts = self._buffers[number], self._beats.view(8 * len(self._buffers)).cast("q")

        def count_beat() -> None:
            counts[number] += 1

        waiting.listen_for_beats(count_beat)
        count_beat()
        media: list[Any] = []
        try:
            batches = decoder(fetcher.fetch(pickle.loads(buffer.view(size))))
            wire, rest = batches.encode(), pickle.dumps(batches.values)
            media = batches.media.encode() if batches.media else []
        except StreampackError as error:
            if error.__cause__:
                error.add_note("".join(traceback.format_exception(error.__cause__)))
            wire, rest = [], pickle.dumps(error)
        except Exception:
            failure = WorkerError(f"A DataLoader worker failed:\n{traceback.format_exc()}")
            wire, rest = [], pickle.dumps(failure)
        size = buffer.write([*wire, *media, rest])
        return sum(map(len, wire)), size - len(rest), size


class _TaskSampler:
    """It puts each task into the next buffer, for the DataLoader to draw. Unanswered tasks are kept."""

    def __init__(self, buffers: list[SharedBuffer], tasks: Iterator[Task]) -> None:
        self._buffers, self._tasks = buffers, tasks
        self.sent: deque[tuple[int, Task]] = deque()
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[tuple[int, int]]:
        try:
            for number in itertools.cycle(range(len(self._buffers))):
                with signals.allowed():  # planning may be long, and may wait for storage
                    task = next(self._tasks, None)
                if task is None:
                    return
                self.sent.append((number, task))
                yield number, self._buffers[number].write([pickle.dumps(task)])
        except StreampackError as error:  # raised once the batches before it have been delivered
            self.error = error


class _Generation:
    """One set of workers, with the buffers that they share with this process."""

    def __init__(self, fetcher: Fetcher, decoder: Decoder, config: LoaderConfig) -> None:
        # One for each task in flight, one that the consumer reads, and one for the task sent meanwhile.
        self._buffers = [SharedBuffer() for _ in range(config.num_workers * PREFETCH + 2)]
        beats = SharedBuffer()
        self._beats = beats.view(8 * len(self._buffers)).cast("q")
        self._timeout, self._polls, self._seen = config.worker_timeout or math.inf, 0, b""
        self.messages = _TaskSampler(self._buffers, iter(()))
        work = _FetchDataset(fetcher, decoder, self._buffers, beats)
        self.workers = TorchWorkers(work, config.num_workers, config.multiprocessing_context, self._watch)

    def _watch(self) -> None:
        """Polls are counted, and not the clock's seconds, so that a job which was suspended blames nobody."""
        seen = self._beats.tobytes()  # of any worker: once the others have filled their buffers, they rest
        self._polls, self._seen = self._polls + 1 if seen == self._seen else 0, seen
        is_importing = not self.workers.is_forked and not any(seen)
        timeout = max(self._timeout, _IMPORT_SECONDS) if is_importing else self._timeout
        if self._polls * POLL_SECONDS >= timeout:
            raise _FrozenError(f"froze (no sign of life for {timeout:g} seconds: loader.worker_timeout)")
        if self._polls == math.ceil(min(_WARN_SECONDS, timeout / 2) / POLL_SECONDS):
            then = f"It is replaced after {timeout:g}" if timeout < math.inf else "It is never replaced"
            warn(
                f"A DataLoader worker has shown no sign of life for {self._polls * POLL_SECONDS:.3g} "
                f"seconds. {then} (loader.worker_timeout). Look for a stuck transform or mount.",
                stacklevel=2,
            )

    def run(self, tasks: Iterator[Task]) -> Iterator[CompactBatches]:
        self.messages, self._polls = _TaskSampler(self._buffers, tasks), 0
        for wire_end, media_end, size in self.workers.answers(self.messages):
            buffer, self._polls = self._buffers[self.messages.sent.popleft()[0]], 0
            view = buffer.view(size)
            rest = pickle.loads(view[media_end:])  # from our own child process
            if isinstance(rest, Exception):
                raise rest
            batches = decode_batches(view[:wire_end])
            batches.values = rest
            if media_end > wire_end:
                batches.media = ProcessedMedia.decode(view[wire_end:media_end])
            yield batches
        if self.messages.error:
            raise self.messages.error


class WorkerPool:
    """When a worker dies or freezes, a new generation of them gets the tasks that were not answered."""

    def __init__(self, fetcher: Fetcher, decoder: Decoder, config: LoaderConfig) -> None:
        self._arguments, self._config = (fetcher, decoder, config), config
        self._generation: _Generation | None = None
        self.restarts = 0
        self.goes_on = False  # set before a run is left, it keeps the workers for the next

    def stop(self) -> None:
        generation, self._generation = self._generation, None
        if generation:
            generation.workers.stop()

    def run(self, tasks: Iterator[Task]) -> Generator[CompactBatches, None, None]:
        """Each task's batches, in order. They are valid until the next ones are asked for."""
        again: deque[Task] = deque()
        allowed, keep = self.restarts + self._config.max_worker_restarts, False
        planning_error: Exception | None = None
        self.goes_on = False

        def remaining() -> Iterator[Task]:
            while task := again.popleft() if again else next(tasks, None):
                yield task
            if planning_error:
                raise planning_error

        try:
            while True:
                generation = self._generation = self._generation or _Generation(*self._arguments)
                try:
                    yield from generation.run(remaining())
                    keep = self._config.persistent_workers
                    return
                except _FrozenError as error:
                    failure, fix = str(error), _FROZEN_FIX
                except DeadWorkerError as error:
                    failure, fix = f"died ({error})", _DEAD_FIX
                again.extendleft(task for _, task in reversed(generation.messages.sent))
                planning_error = planning_error or generation.messages.error
                self.stop()
                if self.restarts == allowed:
                    raise WorkerError(
                        f"A DataLoader worker {failure} after {self._config.max_worker_restarts} "
                        f"restarts (loader.max_worker_restarts). {fix}"
                    )
                self.restarts += 1
                warn(f"A DataLoader worker {failure} and is replaced.", stacklevel=2)
        finally:
            if not (keep or self.goes_on):
                self.stop()
