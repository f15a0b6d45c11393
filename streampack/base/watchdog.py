"""Running a library's code that may never return, such as a decoder's."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import TypeVar

from streampack.base.waiting import check_in

Result = TypeVar("Result")

_POLL_SECONDS = 0.1
_ATTEMPTS = 2
_thread = threading.local()


class StuckError(Exception):
    pass


class _Watch:
    steps = 0
    is_abandoned = False


def note_progress() -> None:
    """Shows that a watched function is slow, and not stuck. It raises once nobody waits for the function."""
    if watch := getattr(_thread, "watch", None):
        if watch.is_abandoned:
            raise CancelledError
        watch.steps += 1


def watched(function: Callable[[], Result], seconds: float | None) -> Result:
    """Returns the function's result. If it notes no progress for so long, it starts again in a new thread.

    The second time, that is a StuckError. A stuck thread cannot be ended, but does not keep Python alive.
    """
    if seconds is None:
        return function()
    for _ in range(_ATTEMPTS):
        watch, result = _Watch(), Future[Result]()
        threading.Thread(target=_run, args=(function, watch, result), daemon=True).start()
        try:
            if _ends(watch, result, seconds):
                return result.result()
        finally:
            watch.is_abandoned = True
    raise StuckError


def _run(function: Callable[[], Result], watch: _Watch, result: "Future[Result]") -> None:
    _thread.watch = watch
    try:
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)


def _ends(watch: _Watch, result: "Future[Result]", seconds: float) -> bool:
    """Polls are counted, and not the clock's seconds, so that a job which was suspended blames nobody."""
    steps = last_change = 0
    for poll in itertools.count(1):
        if wait([result], _POLL_SECONDS).done:
            return True
        check_in()
        if watch.steps != steps:
            steps, last_change = watch.steps, poll
        elif (poll - last_change) * _POLL_SECONDS >= seconds:
            break
    return False
