"""Keeping a second writer out of a folder. Object storage has no locks: see `Staging` for what it gets."""

import contextlib
import fcntl
import os
import time

from streampack.errors import StorageError
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, join, redact

LOCK_NAME = "lock"
# Record locks do not keep out their own process, so it remembers them here.
_HELD: set[tuple[int, int] | str] = set()
_TRIES = 60


class BusyFolderError(StorageError):
    """Another writer holds the lock."""


def _busy(folder: str) -> BusyFolderError:
    return BusyFolderError(
        f"Another writer is at work in {redact(folder)}. Wait for it, or choose another folder."
    )


class WriterLock:
    """A file in the scratch folder, which goes with that. A remote one keeps out only this process."""

    def __init__(self, scratch: str, folder: str, storage: Storage) -> None:
        self._held: tuple[int, int] | str | None = None
        self._descriptor: int | None = None
        self._scratch, self._path = scratch, join(scratch, LOCK_NAME)
        while not self._take(folder, storage):
            self.release()

    def _take(self, folder: str, storage: Storage) -> bool:
        """False if the writer that was waited for has deleted the file."""
        if not is_local(self._path):
            if self._path in _HELD:
                raise _busy(folder)
            self._held = self._path
            _HELD.add(self._held)
            return True
        storage.attempt("write", folder, lambda: os.makedirs(self._scratch, exist_ok=True))
        if _identity(self._path) in _HELD:
            raise _busy(folder)
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            return False
        self._held = _identity(self._descriptor)
        assert self._held is not None
        _HELD.add(self._held)
        if not _lock_soon(self._descriptor):
            self.release()
            raise _busy(folder)
        return _identity(self._path) == self._held

    def release(self) -> None:
        if self._held is not None:
            _HELD.discard(self._held)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._held = self._descriptor = None

    __del__ = release

    def remove(self) -> None:
        """Release it, and leave no trace in a folder where nothing else is being written."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
                os.rmdir(self._scratch)
        self.release()


def _lock_soon(descriptor: int) -> bool:
    """Take a record lock, which forked helpers that outlive a killed writer do not hold.

    A dying writer's locks go one by one, so whoever waited for another of them may come a moment early.
    """
    for _ in range(_TRIES):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(0.05)
            continue
        except OSError:
            pass  # a file system without locks
        return True
    return False


def _identity(file: int | str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino
