"""Where a folder's manifest and indexes are: beside its shards, or in the cache for read-only data."""

import contextlib
import functools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from xxhash import xxh3_128_hexdigest

from streampack.errors import ShardError, StorageError
from streampack.shards.index import INDEX_SUFFIX, IndexFile, IndexHeader, reading_index
from streampack.shards.indexer import index_shard
from streampack.shards.manifest import MANIFEST_NAME, Manifest, ShardEntry, decode_manifest
from streampack.shards.names import JOB_FILE
from streampack.storage.cache import locked
from streampack.storage.files import DeniedError, MissingFileError, Storage
from streampack.storage.urls import is_http, is_local, join, redact

logger = logging.getLogger("streampack")
_INDEXING_PATIENCE = 600.0


@dataclass(frozen=True, slots=True)
class IndexedShard:
    """A tar file, its index, and what the index says of the whole."""

    url: str
    index_url: str
    entry: ShardEntry

    @property
    def name(self) -> str:
        return redact(self.url)


def _if_present(url: str) -> contextlib.suppress:
    """A context that ends quietly if the file is absent.

    An HTTP server whose URLs are signed one by one answers "denied" for any other name, whether or not
    the file exists. So over HTTP a denial counts as absence too.
    """
    if is_http(url):
        return contextlib.suppress(MissingFileError, DeniedError)
    return contextlib.suppress(MissingFileError)


def _index_descriptor(url: str, digest: str | None, storage: Storage) -> tuple[int, str]:
    def download(file: BinaryIO) -> None:
        with storage.open(url) as stream:
            shutil.copyfileobj(stream, file)

    if is_local(url):
        return storage.attempt("read", url, lambda: os.open(url, os.O_RDONLY)), ""
    name = f"{digest or os.urandom(8).hex()}{INDEX_SUFFIX}"
    descriptor = storage.cache.open(name, download)
    if digest is None:  # the cache holds only what is named by its content
        storage.cache.discard(name)
    return descriptor, name


@contextlib.contextmanager
def open_index(shard: IndexedShard, storage: Storage, *, cached: bool = True) -> Iterator[IndexFile]:
    """The index that the shard's entry names, and no other."""
    try:
        descriptor, copy = _index_descriptor(
            shard.index_url, shard.entry.index_digest if cached else None, storage
        )
    except MissingFileError:
        raise ShardError(
            f"The index of shard {shard.name} is missing. Rebuild it with `streampack index`."
        ) from None
    try:
        with reading_index(descriptor, f"of shard {shard.name}", shard.entry.index_digest) as file:
            yield file
    except ShardError:
        if copy:
            storage.cache.discard(copy)
        raise


class Folder:
    """An index is specific to its field map, so one for another map than the folder's lives in the cache."""

    def __init__(self, url: str, storage: Storage, field_map: Mapping[str, str]) -> None:
        self.url, self.storage, self.field_map = url, storage, dict(field_map)
        self.name = redact(url)
        self.own_manifest = self._read(join(url, MANIFEST_NAME))
        # A new manifest beside the shards makes all that was cached for the old one void.
        identity = json.dumps([self.name, sorted(self.field_map.items())]).encode() + (
            self.own_manifest or b""
        )
        self.cache_url = os.path.join(storage.cache_dir, "indexes", xxh3_128_hexdigest(identity))

    def _read(self, url: str) -> bytes | None:
        with _if_present(url):
            return self.storage.read(url)
        return None

    @functools.cached_property
    def _manifest_file(self) -> tuple[bytes | None, str]:
        """The manifest that counts, and the folder that holds it and its indexes."""
        if (cached := self._read(join(self.cache_url, MANIFEST_NAME))) is not None:
            return cached, self.cache_url
        self.refuse_unfinished()
        return self.own_manifest, self.url

    @property
    def manifest_bytes(self) -> bytes | None:
        return self._manifest_file[0]

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        data, place = self._manifest_file
        return None if data is None else decode_manifest(data, redact(join(place, MANIFEST_NAME)))

    def read_index(self, name: str) -> bytes | None:
        """The bytes of the index that a shard has now, unchecked."""
        found = (self._read(join(place, name + INDEX_SUFFIX)) for place in (self.cache_url, self.url))
        return next(filter(None, found), None)

    @functools.cached_property
    def _entries(self) -> dict[str, ShardEntry]:
        fits = self.manifest is not None and self.field_map in ({}, self.manifest.field_map)
        return {entry.name: entry for entry in self.manifest.shards} if self.manifest and fits else {}

    def refuse_unfinished(self) -> None:
        if self.own_manifest is None and self._read(join(self.url, JOB_FILE)) is not None:
            raise ShardError(
                f"{redact(self.url)} is not a whole dataset: its writer was interrupted or is still at "
                "work. Run the same `streampack write` again to finish it."
            )

    @property
    def writable(self) -> bool:
        """Root may write anywhere, but leaves a folder that is marked read-only alone."""
        return is_local(self.url) and os.access(self.url, os.W_OK) and bool(os.stat(self.url).st_mode & 0o222)

    def listed(self, name: str) -> IndexedShard | None:
        if entry := self._entries.get(name):
            return IndexedShard(
                join(self.url, name), join(self._manifest_file[1], name + INDEX_SUFFIX), entry
            )
        return None

    def _indexed(self, name: str, folder: str) -> tuple[IndexedShard, IndexHeader] | None:
        url, index_url = join(self.url, name), join(folder, name + INDEX_SUFFIX)
        with _if_present(index_url):
            descriptor, _ = _index_descriptor(index_url, None, self.storage)
            with reading_index(descriptor, f"of shard {redact(url)}") as file:
                if self.field_map in ({}, file.header.field_map):
                    return IndexedShard(url, index_url, file.entry(name.rpartition("/")[2])), file.header
        return None

    def indexed(self, name: str) -> tuple[IndexedShard, IndexHeader] | None:
        """A shard with its index's header, as that index alone describes it; None if it has no index."""
        return self._indexed(name, self.cache_url) or self._indexed(name, self.url)

    def unlisted(self, name: str) -> tuple[IndexedShard, IndexHeader]:
        """A shard that no manifest lists, and its index's header. The first process to need it indexes it."""
        if found := self.indexed(name):
            return found
        url = join(self.url, name)
        with locked(join(self.cache_url, name + ".lock"), _INDEXING_PATIENCE):
            if found := self.indexed(name):
                return found
            logger.info("Indexing %s", redact(url))
            try:
                index = index_shard(url, self.storage, self.field_map)
            except MissingFileError:
                raise ShardError(f"Shard {redact(url)} is missing. Check its path, or restore it.") from None
            folder = self.url if self.writable and not self.field_map else self.cache_url
            try:
                self.storage.write(join(folder, name + INDEX_SUFFIX), index)
            except StorageError:
                folder = self.cache_url
                self.storage.write(join(folder, name + INDEX_SUFFIX), index)
        found = self._indexed(name, folder)
        assert found is not None
        return found
