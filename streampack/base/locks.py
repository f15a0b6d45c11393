"""File locks. The system releases one when its holder dies, and a fork of the holder does not keep it."""

import contextlib
from collections.abc import Iterator

from filelock import FileLock

from streampack.base import waiting

_POLL_SECONDS = 0.002


def acquire_lock(path: str, patience: float) -> FileLock:
    """Returns the lock, which any thread may release. The file and its folder are made if they are absent.

    It raises a TimeoutError if another still holds the lock after `patience` seconds, and another OSError
    if the file cannot be written or its file system has no locks.
    """

    def is_cancelled() -> bool:
        waiting.check_in()
        return False

    # A soft lock would outlive a holder that is killed.
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    lock.acquire(patience, _POLL_SECONDS, cancel_check=is_cancelled)
    return lock


@contextlib.contextmanager
def locked(path: str, patience: float) -> Iterator[bool]:
    """Holds a lock that only saves doubled work, and yields whether it could be had in `patience` seconds.

    So neither a frozen holder nor a read-only folder stops anyone.
    """
    lock = None
    with contextlib.suppress(OSError):
        lock = acquire_lock(path, patience)
    try:
        yield lock is not None
    finally:
        if lock:
            lock.release()
