"""Where the documents of a token file are, and what type its ids have, whatever its format."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, get_args

import numpy as np
from xxhash import xxh3_64, xxh3_128_hexdigest

from streampack.base.arrays import is_offsets, offsets_of, run_sums
from streampack.base.console import say
from streampack.config.schema import RepeatedEos, SourceConfig
from streampack.errors import ConfigError, Option, ShardError, StorageError
from streampack.formats.samples.tokens import MAX_TOKEN_ID
from streampack.formats.tokens.byte_file import ByteFile
from streampack.storage.cache import DiskCache
from streampack.storage.files import Storage
from streampack.storage.urls import join

MAX_LENGTH = 2**31 - 1
ID_TYPES: tuple[str, ...] = get_args(get_args(SourceConfig.model_fields["dtype"].annotation)[0])


class UndescribedFileError(ConfigError):
    """Neither a file nor its source says what type its ids have, or where its documents end."""


@dataclasses.dataclass(frozen=True)
class FileDescription:
    """What the user says of a file."""

    dtype: str | None = None
    eos_token_id: int | Literal["none"] | None = None
    vocab_size: int | None = None
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Arrow's columns, by their role
    repeated_eos: RepeatedEos | None = None

    @property
    def borders(self) -> list[Any]:
        """What decides where the documents of a file without an index lie. It names a cache's entry."""
        return [self.eos_token_id, *filter(None, [self.repeated_eos])]

    def check_dtype(self, dtype: np.dtype, file: ByteFile) -> np.dtype:
        """Return the type that a file gives, and raise if the user has named another."""
        if self.dtype is not None and self.dtype != dtype.name:
            raise ConfigError(
                "The source has "
                + Option("dtype", self.dtype)
                + f", but {file.name} gives {dtype.name}. Leave it out."
            )
        return dtype

    def top_id(self, dtype: np.dtype) -> int:
        bits = 8 * dtype.itemsize - (dtype.kind == "i")
        return min(1 << bits, self.vocab_size or MAX_TOKEN_ID + 1) - 1


class Documents(NamedTuple):
    """Consecutive documents, some of which may be empty. Places count ids from the file's first byte."""

    start: int
    lengths: np.ndarray
    scattered: np.ndarray | None = None  # each one's place, unless they lie end to end from `start`
    edges: tuple[np.ndarray, np.ndarray] | None = None  # as `Shard.loss_edges`; None if every token trains

    def starts(self) -> np.ndarray:
        return self.start + offsets_of(self.lengths)[:-1] if self.scattered is None else self.scattered

    def losses(self) -> np.ndarray:
        """Return each document's number of loss tokens. Its first token never has a loss."""
        if self.edges is None:
            return np.maximum(self.lengths - 1, 0)
        offsets, edges = self.edges
        return run_sums(edges[1::2] - np.maximum(edges[::2], 1), offsets // 2)

    def without_empty(self) -> "tuple[Documents, np.ndarray | None]":
        """Return the documents that have tokens, and their numbers unless those are all."""
        if self.lengths.all():
            return self, None
        kept = np.flatnonzero(self.lengths)
        edges = self.edges and (self.edges[0][np.append(kept, len(self.lengths))], self.edges[1])
        return Documents(self.start, self.lengths[kept], self.starts()[kept], edges), kept

    def digest(self) -> int:
        """Return a digest of the lengths and masks. Saved states depend on it."""
        digest = xxh3_64(self.start.to_bytes(8, "little"))
        digest.update(np.ascontiguousarray(self.lengths, "<i4").data)
        if self.edges is not None:
            digest.update(self.edges[0].astype("<i8").data)
            digest.update(self.edges[1].astype("<i4").data)
        return digest.intdigest()


class DocumentIndex(Protocol):
    """It is picklable, and keeps no file open."""

    @property
    def count(self) -> int: ...

    def read(self, first: int, end: int, *, thorough: bool = False) -> Documents:
        """Return at least one document, checked to lie inside the data.

        `thorough` also checks what is redundant.
        """


def check_lengths(lengths: np.ndarray, first: int, file: ByteFile) -> None:
    if len(lengths) and not 0 <= lengths.min() <= lengths.max() <= MAX_LENGTH:
        at = int(np.argmax((lengths < 0) | (lengths > MAX_LENGTH)))
        raise file.fault(f"gives document {first + at:,} a length of {lengths[at]:,} tokens")


def edges_of(mask: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each document's loss edges, from their bool masks end to end."""
    bounds = offsets_of(lengths)
    borders = bounds[(bounds > 0) & (bounds < len(mask))]
    turns_on, turns_off = mask.copy(), mask.copy()
    turns_on[1:] &= ~mask[:-1]
    turns_off[:-1] &= ~mask[1:]
    turns_on[borders], turns_off[borders - 1] = mask[borders], mask[borders - 1]
    firsts, lasts = np.flatnonzero(turns_on), np.flatnonzero(turns_off)
    offsets = np.searchsorted(firsts, bounds)
    edges = np.column_stack([firsts, lasts + 1]) - np.repeat(bounds[:-1], np.diff(offsets))[:, None]
    return 2 * offsets, edges.astype(np.int32).ravel()


def mask_of(edges: tuple[np.ndarray, np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """Return the reverse of `edges_of`, as uint8."""
    bounds = offsets_of(lengths)
    places = edges[1] + np.repeat(bounds[:-1], np.diff(edges[0]))
    runs = np.diff(places, prepend=0, append=bounds[-1])
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs)


# It yields documents in order, and notes what else it finds in the dict. It must be picklable.
Scan = Callable[[dict[str, Any]], Iterator[Documents]]
_ROW_BYTES = 24  # a document's place, its length, and the end of its edges
_LONG_PASS_BYTES = 1 << 30
_PATIENCE = 6 * 3600.0  # with another process that is making the entry
_FOLDER, _COPY_BYTES = "token-indexes", 8 << 20
_RULES = 1  # rises when the same files would give another entry


def index_cache(storage: Storage) -> DiskCache:
    """Return the cache of scanned indexes. It evicts nothing, since one may take a pass over terabytes."""
    return DiskCache(os.path.join(storage.cache_dir, _FOLDER), 1 << 62, _PATIENCE)


def entry_name(files: Sequence[ByteFile], *settings: Any) -> str:
    return xxh3_128_hexdigest(json.dumps([_RULES, [file.key for file in files], *settings]).encode())


@dataclasses.dataclass
class ScannedIndex:
    """The index of a file that has none to read in place. One pass makes it, and the node's cache keeps it.

    a row for each document | loss edges (i32) | the scan's metadata as JSON | the JSON's size (u64)
    """

    data: ByteFile
    entry: str
    scan: Scan

    def __post_init__(self) -> None:
        with self._opened() as file:
            end = file.seek(-8, os.SEEK_END)
            file.seek(end - (size := int.from_bytes(file.read(8), "little")))
            self.metadata: dict[str, Any] = json.loads(file.read(size))
            self.count: int = self.metadata["documents"]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with open(index_cache(self.data.storage).open(self.entry, self._write), "rb") as file:
            try:
                yield file
            except (ValueError, KeyError, OSError):
                raise self.discard() from None

    def discard(self) -> ShardError:
        """Remove an entry that has turned out to be wrong, and return the error to raise."""
        (cache := index_cache(self.data.storage)).discard(self.entry)
        if url := self._shared_url:
            with contextlib.suppress(StorageError):
                self.data.storage.remove(url)
        return self.data.fault(f"has changed, or its index in {cache.folder} was damaged", "Start again.")

    @property
    def _shared_url(self) -> str | None:
        return (folder := self.data.storage.plan_dir) and join(join(folder, _FOLDER), self.entry)

    def _write(self, out: BinaryIO) -> None:
        """Through `storage.plan_dir`, nodes share the pass."""
        storage, url = self.data.storage, self._shared_url
        if not url:
            return self._scan_into(out)
        with contextlib.suppress(StorageError), storage.open(url) as shared:
            return shutil.copyfileobj(shared, out)
        out.seek(out.truncate(0))
        self._scan_into(out)
        out.seek(0)
        with contextlib.suppress(StorageError), storage.create(url) as append:  # it only saves time
            while data := out.read(_COPY_BYTES):
                append(data)
        return None

    def _scan_into(self, out: BinaryIO) -> None:
        if self.data.size >= _LONG_PASS_BYTES:
            say(f"Finding the documents of {self.data.name}. The cache will keep them.", stderr=True)
        metadata: dict[str, Any] = {}
        count = edge_count = 0
        with tempfile.TemporaryFile(dir=os.path.dirname(out.name)) as edges:
            for documents in self.scan(metadata):
                check_lengths(documents.lengths, count, self.data)
                ends = np.zeros(len(documents.lengths), np.int64)
                if documents.edges is not None:
                    ends, metadata["has_mask"] = edge_count + documents.edges[0][1:], True
                    edge_count += edges.write(documents.edges[1].astype("<i4").tobytes()) // 4
                out.write(
                    np.column_stack([documents.starts(), documents.lengths, ends]).astype("<i8").tobytes()
                )
                count += len(ends)
            edges.seek(0)
            shutil.copyfileobj(edges, out)
        text = json.dumps(metadata | {"documents": count}).encode()
        out.write(text + len(text).to_bytes(8, "little"))

    def read(self, first: int, end: int, *, thorough: bool = False) -> Documents:
        with self._opened() as file:
            before = min(first, 1)
            file.seek((first - before) * _ROW_BYTES)
            size = (end - first + before) * _ROW_BYTES
            rows = np.frombuffer(file.read(size), "<i8").reshape(end - first + before, 3)
            starts, lengths, edges = rows[before:, 0].copy(), rows[before:, 1].copy(), None
            if self.metadata.get("has_mask"):
                ends = rows[:, 2] if before else np.append(0, rows[:, 2])
                file.seek(self.count * _ROW_BYTES + 4 * int(ends[0]))
                size = min(4 * int(ends[-1] - ends[0]), os.fstat(file.fileno()).st_size)
                edges = ends - ends[0], np.frombuffer(file.read(size), "<i4").copy()
                if not is_offsets(edges[0], len(lengths), len(edges[1])) or (edges[0] % 2).any():
                    raise ValueError
            if min(starts.min(), lengths.min()) < 0:
                raise ValueError
        return Documents(int(starts[0]), lengths, starts, edges)
