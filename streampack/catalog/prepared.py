"""The cache's folders of prepared shards: who writes one, who uses it, and when it may go."""

import contextlib
import fcntl
import json
import math
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from streampack.base.locks import acquire_lock
from streampack.errors import ShardError, StorageError
from streampack.formats.manifest import MANIFEST_NAME, Manifest, NewerDataError, decode_manifest
from streampack.formats.names import JOB_FILE

ABOUT_NAME = ".about"  # describes a folder that holds a dataset for each file or unit
_KEY = re.compile(r"[0-9a-f]{24}")


def prepared_folder(cache_dir: str, key: str) -> str:
    if not _KEY.fullmatch(key):
        raise ShardError(f"{key[:40]!r} is no key of prepared shards. `streampack cache` lists the keys.")
    return os.path.join(cache_dir, "prepared", key)


def _unwritable(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write {path}: {error.strerror}. Set storage.cache_dir to a folder that can be written."
    )


def _open_lock(path: str) -> int:
    """Lock files lie beside their folder and outlive it, so that all processes lock the same file."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        with contextlib.suppress(OSError):  # a cache that was filled ahead may be read-only
            return os.open(path, os.O_RDONLY)
        raise _unwritable(path, error) from None


class Lease:
    """While it lives, in any process, its folder is not removed. The folder need not exist yet.

    Its lock is a shared one that forked workers keep, and filelock has no such kind.
    """

    def __init__(self, folder: str, recipe: str = "", also: "Lease | None" = None) -> None:
        """`recipe` is what a state keeps of the source, and `also` holds the files that joined it later."""
        self.folder, self.recipe, self._also = folder, recipe, also
        descriptor = _open_lock(folder + ".use")
        weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # a file system without locks, or one that is read-only
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.folder, self.recipe, self._also)


def whole_manifest(folder: str) -> Manifest | None:
    """Return its manifest if it was finished, and nothing has taken files from it since."""
    try:
        manifest = decode_manifest(Path(folder, MANIFEST_NAME).read_bytes(), folder)
        has_files = manifest is not None and all(
            os.path.getsize(os.path.join(folder, shard.name)) == shard.size
            and all(os.path.exists(os.path.join(folder, name)) for name in shard.files)
            for shard in manifest.shards
        )
        return manifest if has_files else None
    except NewerDataError:
        raise
    except (OSError, ShardError):
        return None


def is_whole(folder: str) -> bool:
    return whole_manifest(folder) is not None


def clear_remains(folder: str) -> None:
    """Delete what damage or a killed removal has left. The parts of an unfinished job stay, to be reused."""
    if os.path.exists(os.path.join(folder, MANIFEST_NAME)) or not os.path.exists(
        os.path.join(folder, JOB_FILE)
    ):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)


@contextlib.contextmanager
def writing_turn(folder: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """One writer at a time. The lock goes with its process, so a killed writer keeps nobody waiting."""
    path = folder + ".write"
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(acquire_lock(path, 0).release)
        except TimeoutError:
            on_wait()
            stack.callback(acquire_lock(path, math.inf).release)
        except PermissionError as error:
            raise _unwritable(path, error) from None
        except OSError:
            pass  # a file system without locks
        yield


@contextlib.contextmanager
def _unused(folder: str) -> Iterator[bool]:
    """Whether no job uses the folder. If so, none starts to until the block ends."""
    with open(_open_lock(folder + ".use"), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_unused = True
        except OSError:  # where there are no locks, nobody can tell
            is_unused = False
        yield is_unused


class PreparedDataset(NamedTuple):
    key: str
    size: int
    last_used: float
    is_in_use: bool
    description: str


def folder_size(folder: str | Path) -> int:
    size = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(FileNotFoundError):
                size += os.path.getsize(os.path.join(parent, name))
    return size


def list_prepared(cache_dir: str) -> list[PreparedDataset]:
    """Returns the cache's prepared datasets, the most recently used first."""
    datasets = []
    for folder in Path(cache_dir, "prepared").glob("*"):
        if _KEY.fullmatch(folder.name):
            with _unused(str(folder)) as is_unused:
                used = os.path.getmtime(f"{folder}.use")
            datasets.append(
                PreparedDataset(folder.name, folder_size(folder), used, not is_unused, _describe(folder))
            )
    return sorted(datasets, key=lambda dataset: -dataset.last_used)


def _describe(folder: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return (folder / ABOUT_NAME).read_text()
    try:
        body = json.loads((folder / MANIFEST_NAME).read_bytes())
        first, *others = body["info"]["inputs"]
    except (OSError, ValueError, KeyError, TypeError):
        return "unfinished"
    tokenizer = f", {body['tokenizer']['name']}" if body.get("tokenizer") else ""
    return (f"{first} and {len(others):,} more" if others else first) + tokenizer


def remove_prepared(cache_dir: str, key: str) -> bool:
    """Removes a prepared dataset and returns True, or returns False if a job uses it."""
    folder = prepared_folder(cache_dir, key)
    with _unused(folder) as is_unused:
        if is_unused:
            Path(folder, MANIFEST_NAME).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):  # another command has just removed it
                shutil.rmtree(folder)
        return is_unused
