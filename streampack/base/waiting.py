"""Long waits that show signs of life, and that end when nobody wants their result any more."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_BEAT_SECONDS = 0.1
_thread = threading.local()
_listener: Callable[[], object] | None = None


def listen_for_beats(listener: Callable[[], object]) -> None:
    global _listener
    _listener = listener


def beat() -> None:
    """Tell whoever watches this process that it is slow, and not frozen."""
    if _listener:
        _listener()


def give_up_when(is_abandoned: Callable[[], bool]) -> None:
    """Makes the calling thread's waits raise once `is_abandoned` says so, or Python exits."""
    _thread.abandoned = lambda: is_abandoned() or _is_exiting()


def check_in() -> None:
    """Shows a sign of life during a wait. In a thread of an abandoned pool, it raises instead."""
    if (is_abandoned := getattr(_thread, "abandoned", None)) and is_abandoned():
        raise CancelledError
    beat()


def pause(seconds: float) -> None:
    """Sleeps, and checks in meanwhile."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_in()
        time.sleep(min(left, _BEAT_SECONDS))


class ThreadPool(ThreadPoolExecutor):
    """Python waits for a pool's threads at exit, so they must not sit out an outage that nobody cares for."""

    def __init__(self, threads: int, name: str = "streampack") -> None:
        flag = self._abandoned = [False]  # no lock, since the collector may abandon it from any thread

        super().__init__(threads, name, give_up_when, (lambda: flag[0],))

    def abandon(self) -> None:
        self._abandoned[0] = True
        self.shutdown(wait=False, cancel_futures=True)


def _is_exiting() -> bool:
    """The wait for pools comes before `atexit`, and before the main thread counts as ended."""
    return getattr(threading, "_SHUTTING_DOWN", False)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Returns the results in order. An error or an interrupt comes out at once."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPool(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.abandon()
