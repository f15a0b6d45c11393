"""Keeping a second writer out of a folder. Object storage has no locks: see `Staging` for what it gets."""

import contextlib
import os

from filelock import FileLock

from streampack.base.locks import acquire_lock
from streampack.errors import StorageError
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, join, redact

LOCK_NAME = "lock"
# A dying writer's locks go one by one, so whoever waited for another of them may come a moment early.
_PATIENCE_SECONDS = 3.0
_HELD: set[tuple[int, str]] = set()  # the process and the path of each lock


class BusyFolderError(StorageError):
    """Another writer holds the lock."""


def _busy(folder: str) -> BusyFolderError:
    return BusyFolderError(
        f"Another writer is at work in {redact(folder)}. Wait for it, or choose another folder."
    )


class WriterLock:
    """A file in the scratch folder, which is deleted with it. A remote one keeps out only this process."""

    def __init__(self, scratch: str, folder: str, storage: Storage) -> None:
        self._key: tuple[int, str] | None = None
        self._lock: FileLock | None = None
        self._scratch, self._path = scratch, join(scratch, LOCK_NAME)
        if (key := (os.getpid(), self._path)) in _HELD:
            raise _busy(folder)
        if is_local(self._path):
            self._lock = storage.attempt("write", folder, lambda: self._acquire(folder))
        self._key = key
        _HELD.add(key)

    def _acquire(self, folder: str) -> FileLock | None:
        """Returns None on a file system without locks."""
        while True:
            os.makedirs(self._scratch, exist_ok=True)
            try:
                return acquire_lock(self._path, _PATIENCE_SECONDS)
            except TimeoutError:
                raise _busy(folder) from None
            except FileNotFoundError:
                continue  # the writer that was waited for has deleted the scratch folder
            except PermissionError:
                raise
            except OSError:
                return None

    def release(self) -> None:
        if self._key:
            _HELD.discard(self._key)
        if self._lock:
            self._lock.release()
        self._key = self._lock = None

    __del__ = release

    def remove(self) -> None:
        """Releases the lock, and leaves no trace in a folder where nothing else is being written."""
        if self._key and is_local(self._path):
            with contextlib.suppress(OSError):
                os.unlink(self._path)
                os.rmdir(self._scratch)
        self.release()
