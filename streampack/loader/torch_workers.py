"""A torch DataLoader whose workers may be killed and replaced.

All that relies on torch's private behaviour is in this file: a stand-in for the multiprocessing context,
the iterator's `_get_data` and `_shutdown_workers`, the watch on worker processes, and the wording of its
time-out.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from streampack.base import signals
from streampack.loader.shared_buffer import SharedBuffer

PREFETCH = 2  # messages in flight for each worker
POLL_SECONDS = 0.1
_KILL_SECONDS = 5.0  # a process that waits for a dead mount may not end even when it is killed


class DeadWorkerError(Exception):
    """Its message says how the worker ended."""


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


def _unchanged(result: Any) -> Any:
    return result


class _Sampler:
    """Torch draws from it while it starts its workers, so at first it is empty."""

    messages: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.messages)


class TorchWorkers:
    """Persistent workers that answer each message with `work[message]`, in order.

    `on_silence` is called after each `POLL_SECONDS` without an answer, and may raise. An exception in the
    middle of torch's code could leave a lock held, so signal handlers run only at those moments.
    """

    def __init__(
        self, work: Dataset[Any], count: int, method: str | None, on_silence: Callable[[], None]
    ) -> None:
        self._context, self._sampler, self._on_silence = _Context(method), _Sampler(), on_silence
        self._iterator: Any = None
        self._owner = os.getpid()
        self.is_forked = self._context._name == "fork"
        self._loader = DataLoader(
            work,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=PREFETCH,
            persistent_workers=True,
            timeout=POLL_SECONDS,
            worker_init_fn=functools.partial(become_worker, self._owner, gc.isenabled()),
            multiprocessing_context=self._context,
            generator=torch.Generator(),  # or starting workers would draw from the user's random stream
        )

    def _start(self) -> None:
        collects = gc.isenabled()
        gc.disable()  # a fork turns it on again once it has set aside what it inherited
        try:
            with self._noticing_deaths():
                self._iterator = iter(self._loader)
        finally:
            if collects:
                gc.enable()
        # When a worker dies, torch's SIGCHLD handler would raise in the middle of the user's step.
        with contextlib.suppress(AttributeError, ValueError):
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(self._iterator))
            self._iterator._worker_pids_set = False
        self._iterator._get_data = functools.partial(self._patiently, self._iterator._get_data)

    def answers(self, messages: Iterable[Any]) -> Iterator[Any]:
        """One pass over the messages. It raises DeadWorkerError once a worker has died."""
        with signals.held(), torch.device("cpu"):  # whatever the user's default device is
            if self._iterator is None:
                self._start()
            self._sampler.messages = messages
            iter(self._loader)
        while True:
            with signals.held():
                answer = next(self._iterator, None)
            if answer is None:
                return
            yield answer

    @contextlib.contextmanager
    def _noticing_deaths(self) -> Iterator[None]:
        """Only around torch's code, so that no error of the planner or of a handler is taken for one."""
        try:
            yield
        except (RuntimeError, OSError, EOFError):
            for process in self._context.processes:
                if (code := process.exitcode) is not None:
                    ending = f"got signal {-code}" if code < 0 else f"exited with {code}"
                    raise DeadWorkerError(f"process {process.pid} {ending}") from None
            raise

    def _patiently(self, get_data: Callable[[], Any]) -> Any:
        while True:
            try:
                with self._noticing_deaths():
                    return get_data()
            except RuntimeError as error:
                if "timed out" not in str(error):
                    raise
            signals.deliver()
            self._on_silence()

    def stop(self) -> None:
        """Workers hold no state, so there is nothing to wait for."""
        if os.getpid() != self._owner:  # a copy that a fork inherited
            return
        with signals.held():
            started = [process for process in self._context.processes if process.pid is not None]
            for process in started:
                process.kill()
            for process in started:
                process.join(_KILL_SECONDS)
            if self._iterator is not None:
                self._iterator._shutdown_workers()
                vars(self._iterator).pop("_get_data", None)
            for process in started:
                with contextlib.suppress(ValueError):  # it has not ended
                    process.close()
            self._context.processes, self._iterator, self._loader._iterator = [], None, None
            del self._on_silence  # a cycle would keep the buffers until the next collection


_WATCH_SECONDS = 0.5


def spare_inherited_objects() -> None:
    """A fork must not collect its parent's garbage: freeing a pinned tensor would call CUDA, and abort."""
    gc.freeze()


def become_worker(trainer: int, collects: bool, _number: int) -> None:
    spare_inherited_objects()
    if collects:
        gc.enable()
    signals.forget()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all, and the trainer answers it
    threading.Thread(target=_end_with, args=(trainer,), name="streampack-watch", daemon=True).start()


def _end_with(trainer: int) -> None:
    """Torch watches only the parent, which may be a fork server, and only between tasks."""
    starter, parent = multiprocessing.parent_process(), os.getppid()
    assert starter
    # Other forks of the trainer keep open the pipe that `is_alive` goes by, so there are two more signs.
    while starter.is_alive() and os.getppid() == parent and _exists(trainer):
        starter.join(_WATCH_SECONDS)
    os._exit(1)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
