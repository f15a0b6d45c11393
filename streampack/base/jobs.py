"""A thread that runs jobs in turn, for a caller that may be interrupted at any moment.

`concurrent.futures` will not do for that: an interrupt can leave one of its locks taken.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from streampack.base import signals, waiting

Result = TypeVar("Result")

_CLOSING_SECONDS = 1.0
_FEWEST_ROWS, _RUNS = 64, 4  # of work that is shared
_thread = threading.local()


class _Offer:
    """Work that is done by whichever thread comes to it first."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()

    def take(self) -> None:
        """It is done when this returns. If another thread was interrupted in it, it is done again."""
        with self._lock:
            if self._work:
                self._work()
                self._work = None


def share(rows: int, work: Callable[[int, int, bool], None]) -> None:
    """Call `work(first, end, is_helper)` for runs that cover the rows. It must be safe to do a run twice.

    In a job, a caller that waits for the result helps: it takes runs from the end, one at a time.
    """
    if rows < _FEWEST_ROWS or not hasattr(_thread, "messages"):
        work(0, rows, False)
        return

    def run(number: int) -> None:
        work(rows * number // _RUNS, rows * (number + 1) // _RUNS, threading.get_ident() != owner)

    owner = threading.get_ident()
    with contextlib.ExitStack() as stack:  # which takes them from the start, even after an error
        for number in reversed(range(_RUNS)):
            stack.callback((offer := _Offer(functools.partial(run, number))).take)
            if number:
                _thread.messages.put(offer)


class QueuedJob(Generic[Result]):
    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._messages: SimpleQueue[Any] = SimpleQueue()  # offers, and then the outcome

    def run(self) -> None:
        try:
            _thread.messages = self._messages
            self._messages.put((self._function(), None))
        except BaseException as error:
            self._messages.put((None, error))

    def result(self) -> Result:
        """Waits for it, and meanwhile takes what it offers. The result is given once."""
        while isinstance(message := self._messages.get(), _Offer):
            message.take()
        result, error = message
        if error is not None:
            raise error
        return result


class JobThread:
    """It starts with the first job. `afterwards` is called once it is abandoned and no job runs."""

    def __init__(self, name: str, afterwards: Callable[[], None]) -> None:
        self._jobs: SimpleQueue[QueuedJob[Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._afterwards, self._is_abandoned = afterwards, False

    def _work(self) -> None:
        waiting.give_up_when(lambda: self._is_abandoned)
        while (job := self._jobs.get()) and not self._is_abandoned:
            job.run()
            del job
        self._afterwards()

    def submit(self, function: Callable[[], Result]) -> QueuedJob[Result]:
        self._jobs.put(job := QueuedJob(function))
        if self._thread.ident is None:
            with signals.held():
                self._thread.start()
        return job

    def abandon(self) -> None:
        """Jobs that have not begun never do. One that runs is waited for, but not long."""
        self._is_abandoned = True
        self._jobs.put(None)
        if self._thread.ident is None:
            self._afterwards()
        elif self._thread is not threading.current_thread():  # the collector may call from any
            self._thread.join(_CLOSING_SECONDS)
