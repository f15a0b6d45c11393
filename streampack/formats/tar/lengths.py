"""The lengths of a remote shard without the rest of its index, which only those who read the shard need."""

import contextlib
import os
from typing import BinaryIO

import numpy as np

from streampack.errors import ShardError
from streampack.formats.names import INDEX_SUFFIX
from streampack.formats.tar.folder import IndexedShard, open_index
from streampack.formats.tar.index import reading_index
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.http import NoRangesError
from streampack.storage.urls import is_local

_HEADER_BYTES = 4 << 10  # more than all but unusual headers have
_FEW_SAMPLES = 1 << 10  # whose whole index costs less than a further request


def read_lengths(shard: IndexedShard, storage: Storage) -> tuple[np.ndarray, np.ndarray]:
    """Return what `IndexFile.lengths` does. The two columns come first in an index, right after its header.

    The node's cache keeps that much as a sparse file. Whatever is wrong with it, the whole index decides.
    """
    entry = shard.entry

    def download(out: BinaryIO) -> None:
        column_bytes = entry.samples * np.min_scalar_type(entry.max_length).itemsize + 8
        data, size = storage.read_range(shard.index_url, 0, _HEADER_BYTES + 2 * column_bytes)
        out.write(data)
        out.seek(out.truncate(storage.size(shard.index_url) if size is None else size))

    if not is_local(shard.index_url) and entry.samples > _FEW_SAMPLES and not _is_cached(shard, storage):
        name = f"{entry.index_digest}-lengths"
        with (
            contextlib.suppress(ShardError, MissingFileError, NoRangesError),
            reading_index(storage.cache.open(name, download), shard.name, entry.index_digest) as index,
        ):
            if vars(index.header.summary).items() <= vars(entry).items():
                return index.lengths()
        storage.cache.discard(name)
    with open_index(shard, storage) as index:
        return index.lengths()


def _is_cached(shard: IndexedShard, storage: Storage) -> bool:
    return os.path.exists(os.path.join(storage.cache.folder, shard.entry.index_digest + INDEX_SUFFIX))
