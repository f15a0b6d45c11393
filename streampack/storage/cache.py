"""A node's disk cache: size-limited, and shared safely by any number of processes and threads."""

import contextlib
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from streampack.base.locks import locked
from streampack.errors import ConfigError, StorageError
from streampack.storage.urls import absolute, is_local, redact

_LEDGER = ".size"  # the file that holds the total size of the entries
_UNRECORDED_SHARE = 64  # a process records its entries before they are one part in so many of the cache


class _Additions:
    """What one process is adding to one cache."""

    def __init__(self) -> None:
        self.drafts: set[str] = set()
        self.sizes: list[int] = []  # of new entries that the ledger lacks
        self.lock = threading.Lock()


_additions: dict[tuple[int, str], _Additions] = {}  # by process and folder


def cache_folder(given: str | None) -> str:
    """The absolute path of the node's cache, whether a folder is given or not."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = given or os.environ.get("STREAMPACK_CACHE") or os.path.join(home, "streampack")
    if not is_local(folder):
        raise ConfigError(f"The cache is {redact(folder)}. Set storage.cache_dir to a local folder.")
    return absolute(folder)


class DiskCache:
    """Whole files by name. The least recently opened go first; an open one stays readable."""

    def __init__(self, folder: str, size: int, patience: float) -> None:
        self.folder, self.size, self.patience = folder, size, patience

    def open(self, name: str, fill: Callable[[BinaryIO], object]) -> int:
        """A descriptor of the entry, which `fill` writes unless someone else has done or is doing so."""
        descriptor = self._open(name, fill, self.patience)
        assert descriptor is not None
        return descriptor

    def warm(self, name: str, fill: Callable[[BinaryIO], object]) -> None:
        """Like `open`, but neither waits for others nor keeps the entry open."""
        descriptor = self._open(name, fill, 0)
        if descriptor is not None:
            os.close(descriptor)

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.folder, name))

    def temporary(self, fill: Callable[[BinaryIO], object]) -> int:
        """A descriptor of a file that `fill` writes, and that is gone once it is closed."""
        try:
            os.makedirs(self.folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder, suffix=".draft") as file:
                fill(file)
                file.flush()
                return os.dup(file.fileno())
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot write to the cache {self.folder} ({error.strerror or error}). Point "
            "storage.cache_dir or STREAMPACK_CACHE at a writable disk, or lower storage.cache_size."
        )

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, name))

    def _existing(self, path: str) -> int | None:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with contextlib.suppress(OSError):
            os.utime(descriptor)
        return descriptor

    def _open(self, name: str, fill: Callable[[BinaryIO], object], patience: float) -> int | None:
        path = os.path.join(self.folder, name)
        if (descriptor := self._existing(path)) is not None:
            return descriptor
        with locked(path + ".lock", patience) as is_held:
            if not is_held and not patience:
                return None
            try:
                descriptor = self._existing(path)
                return self._add(path, fill) if descriptor is None else descriptor
            finally:
                self.discard(name + ".lock")

    def _add(self, path: str, fill: Callable[[BinaryIO], object]) -> int:
        draft = f"{path}.{uuid.uuid4().hex[:12]}.draft"
        additions = _additions.setdefault((os.getpid(), self.folder), _Additions())
        try:
            with open(draft, "w+b") as file:
                try:
                    additions.drafts.add(draft)
                    fill(file)
                    file.flush()
                    os.replace(draft, path)
                    additions.sizes.append(file.tell())
                finally:
                    additions.drafts.discard(draft)
                    self._account(additions)
                return os.dup(file.fileno())
        except OSError as error:
            raise self._unwritable(error) from None
        finally:
            self.discard(os.path.basename(draft))

    def _account(self, additions: _Additions) -> None:
        """The ledger's lock is slow to take, so of threads that add together, the last records for all."""
        sizes = additions.sizes
        if additions.drafts and sum(sizes) * _UNRECORDED_SHARE < self.size:
            return
        with additions.lock:
            if sizes:
                self._record(sum(sizes.pop() for _ in range(len(sizes))))

    def _record(self, added: int) -> None:
        ledger = Path(self.folder, _LEDGER)
        with locked(f"{ledger}.lock", 1.0) as is_held:
            recorded = ledger.read_bytes() if is_held and ledger.exists() else b""
            total = int.from_bytes(recorded, "little") + added
            if len(recorded) != 8 or total > self.size:
                total = self._evict()
            if is_held:
                # A file that is emptied and then written makes ext4 wait for the disk, so write it in place.
                with open(ledger, "r+b" if len(recorded) == 8 else "wb") as file:
                    file.write(total.to_bytes(8, "little"))

    def _evict(self) -> int:
        """Count the entries; if they are too many, make a fifth of the cache free."""
        entries = []
        abandoned = time.time() - 3600
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                if entry.name.startswith(_LEDGER):
                    continue
                if entry.name.endswith((".draft", ".lock")):
                    if status.st_mtime < abandoned:
                        self.discard(entry.name)
                else:
                    entries.append((status.st_mtime_ns, status.st_size, entry.name))
        total = sum(size for _, size, _ in entries)
        if total > self.size:
            for _, size, name in sorted(entries):
                if total <= self.size * 4 // 5:
                    break
                self.discard(name)
                total -= size
        return total
