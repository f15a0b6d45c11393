"""A torch DataLoader whose workers may be killed and replaced.

All that relies on torch's private behaviour is in this file: a stand-in for the multiprocessing context,
the iterator's `_shutdown_workers`, the watch on worker processes, and the wording of its time-out.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from streampack.loader.shared_buffer import SharedBuffer

PREFETCH = 2  # messages in flight for each worker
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


def _unchanged(result: Any) -> Any:
    return result


class TorchWorkers:
    """Persistent workers that answer each of the `messages` with `work[message]`, in order."""

    def __init__(self, work: Dataset[Any], messages: Iterable[Any], count: int, method: str | None) -> None:
        self._context = _Context(method)
        self._iterator: Any = None
        self._owner = os.getpid()
        self._loader = DataLoader(
            work,
            batch_size=None,
            sampler=messages,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=PREFETCH,
            persistent_workers=True,
            timeout=_POLL_SECONDS,
            multiprocessing_context=self._context,
            generator=torch.Generator(),  # or starting workers would draw from the user's random stream
        )

    def answers(self) -> Iterator[Any]:
        """One pass over the messages. It raises once a worker has died."""
        if self._iterator is None:
            self._iterator = iter(self._loader)
            self._stop_watching()
        else:
            self._patiently(lambda: iter(self._loader))
        while (answer := self._patiently(lambda: next(self._iterator, None))) is not None:
            yield answer

    def deaths(self) -> list[str]:
        """How each worker that has ended did so."""
        deaths = []
        for process in self._context.processes:
            if (code := process.exitcode) is not None:
                ending = f"got signal {-code}" if code < 0 else f"exited with {code}"
                deaths.append(f"process {process.pid} {ending}")
        return deaths

    def _patiently(self, action: Callable[[], Any]) -> Any:
        """The DataLoader's short time-out only gives a chance to look for dead workers."""
        while True:
            try:
                return action()
            except RuntimeError as error:
                if self.deaths() or "timed out" not in str(error):
                    raise

    def _stop_watching(self) -> None:
        """When a worker dies, torch's SIGCHLD handler would raise in the middle of the user's step."""
        with contextlib.suppress(AttributeError, ValueError):
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(self._iterator))
            self._iterator._worker_pids_set = False

    def stop(self) -> None:
        """Workers hold no state, so there is nothing to wait for."""
        if os.getpid() != self._owner:  # a copy that a fork inherited
            return
        for process in self._context.processes:
            if process.pid is not None:
                process.kill()
                process.join()
        if shutdown := getattr(self._iterator, "_shutdown_workers", None):
            shutdown()
        for process in self._context.processes:
            process.close()
        self._context.processes = []
