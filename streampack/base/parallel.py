"""Run the parts of a job in this process, on a process pool or on Ray, with results in order."""

import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from urllib.parse import urlsplit

from streampack.errors import StreampackError, WorkerError, require

Item = TypeVar("Item")
Result = TypeVar("Result")

_RAY_RETRIES = 3
_CONNECT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Parallelism:
    """Where a job's parts run. The default starts no process, so a script needs no `__main__` guard."""

    processes: int = 1
    ray_address: str | None = None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_parts(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    processes: int,
    ray_address: str | None = None,
    describe: Callable[[Item], str] = str,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, taking items only as workers come free.

    The function must be picklable and, as Ray reruns the item of a lost worker, safe to run twice.
    On Ray as many items run at once as the cluster has CPUs, or `processes` if that is more.
    """
    if ray_address is not None:
        yield from _run_on_ray(function, items, processes, ray_address, describe)
    elif processes > 1:
        yield from _run_on_pool(function, items, processes, describe)
    else:
        yield from map(function, items)


def _run_on_pool(
    function: Callable[[Item], Result], items: Iterable[Item], processes: int, describe: Callable[[Item], str]
) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")  # the caller may have threads, which a fork would break
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(processes, context, _start_process, (lifeline,))
    # It goes with each item: a large start-up argument would block the parent if its process died early.
    pickled = pickle.dumps(function)
    pending: deque[tuple[str, Future[Result]]] = deque()

    def oldest() -> Result:
        result = pending[0][1].result()
        pending.popleft()
        return result

    try:
        for item in items:
            # Nothing queues inside the pool, so an unfinished item is a running one.
            running = [future for _, future in pending if not future.done()]
            if len(running) >= processes:
                wait(running, return_when=FIRST_COMPLETED)
            while pending and (pending[0][1].done() or len(pending) >= 4 * processes):
                yield oldest()
            pending.append((describe(item), pool.submit(_call_in_process, pickled, item)))
        while pending:
            yield oldest()
        pool.shutdown()
    except BrokenProcessPool as error:
        lost = [name for name, future in pending if not future.done() or future.exception()]
        raise WorkerError(
            f"A worker process died while these were running: {'; '.join(lost) or 'nothing'}. If it ran out "
            "of memory, use fewer processes. A script must start the job under `if __name__ == '__main__':`."
        ) from error
    finally:
        held_end.close()
        pool.shutdown(cancel_futures=True)
        lifeline.close()


def _start_process(lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_exit_when_closed, args=(lifeline,), daemon=True).start()


def _exit_when_closed(lifeline: Connection) -> None:
    """End this process as soon as the parent gives up or dies."""
    lifeline.poll(None)
    os._exit(1)


_load_once = functools.lru_cache(maxsize=1)(pickle.loads)


def _call_in_process(pickled_function: bytes, item: Any) -> Any:
    return _load_once(pickled_function)(item)


def _run_on_ray(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    processes: int,
    address: str,
    describe: Callable[[Item], str],
) -> Iterator[Result]:
    ray = require("ray", "ray")
    pending: deque[tuple[str, Any]] = deque()

    def oldest() -> Result:
        name, reference = pending.popleft()
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, StreampackError):
                raise cause from None
            raise WorkerError(f"Ray could not finish {name}: {error}") from error

    with _ray_session(ray, address):
        task = ray.remote(max_retries=_RAY_RETRIES)(_call_on_ray)
        shared_function = ray.put(function)
        try:
            for item in items:
                pending.append((describe(item), task.remote(shared_function, item)))
                while len(pending) > max(processes, ray.cluster_resources().get("CPU", 1)):
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for _, reference in pending:
                ray.cancel(reference, force=True)


def _call_on_ray(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


@contextlib.contextmanager
def _ray_session(ray: Any, address: str) -> Iterator[None]:
    """Join the cluster for the length of a job, unless the caller has joined one already."""
    if ray.is_initialized():
        yield
        return
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port:  # Ray itself would retry a closed port for minutes
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise WorkerError(
            f"No Ray cluster answers at {address!r} ({error}). Give the HOST:PORT that `ray start --head` "
            "printed, or 'auto' on one of the cluster's nodes."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
