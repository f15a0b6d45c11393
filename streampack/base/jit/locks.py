"""File locks by which the processes of a machine share the compiling. Without them each does its own."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from streampack.base.waiting import pause

_POLL_SECONDS = 0.02


def take(path: str, kind: int) -> int | None:
    """A descriptor that holds the lock, or None if another has it. An OSError if there are no locks here."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


@contextlib.contextmanager
def locked(path: str, kind: int, seconds: float) -> Iterator[bool]:
    """Yields False if another process still has the lock after so long."""
    descriptor, is_free = None, True
    with contextlib.suppress(OSError):
        while (descriptor := take(path, kind)) is None and seconds > 0:
            pause(_POLL_SECONDS)
            seconds -= _POLL_SECONDS
        is_free = descriptor is not None
    try:
        yield is_free
    finally:
        if descriptor is not None:
            os.close(descriptor)
