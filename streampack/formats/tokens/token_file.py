"""A token file of any format, opened and cut into virtual shards."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.checks import FormatError
from streampack.base.container import Container, Format
from streampack.base.waiting import beat, in_threads
from streampack.errors import Option, ShardError, StorageError
from streampack.formats.tokens.arrow import open_arrow
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.checksums import DATA, Checksums
from streampack.formats.tokens.documents import DocumentIndex, Documents, FileDescription, mask_of
from streampack.formats.tokens.flat import open_flat
from streampack.formats.tokens.megatron import MegatronIndex
from streampack.formats.tokens.names import ARROW, companion_urls
from streampack.formats.tokens.scanned import ScannedIndex, entry_name, index_cache
from streampack.storage.files import Storage
from streampack.storage.urls import redact, split

# Saved states depend on these.
_FEWEST_DOCUMENTS, _MOST_DOCUMENTS, _SHARDS_A_FILE = 1 << 10, 1 << 15, 64
_SURVEY_FORMAT = Format(b"SPSURVY\0")
_WORTH_STORING = 1 << 20  # documents
_REQUESTS = 8
_IDS_AT_ONCE = 1 << 21


class DocumentRun(NamedTuple):
    """The documents `first` to `end`, which make one virtual shard. Its counts leave out empty ones."""

    first: int
    end: int
    samples: int
    tokens: int
    loss_tokens: int
    longest: int
    digest: int
    places: int  # a checksum of those that the digest leaves out


class ReadDocuments(NamedTuple):
    """Consecutive documents with their ids and masks, end to end."""

    first: int
    lengths: np.ndarray
    ids: np.ndarray
    mask: np.ndarray | None


def documents_per_shard(count: int) -> int:
    """Many shards shuffle a small file well, and large ones keep the catalog of a large file short."""
    size = _FEWEST_DOCUMENTS
    while size < _MOST_DOCUMENTS and size * _SHARDS_A_FILE < count:
        size *= 2
    return size


def _places(found: Documents) -> int:
    return 0 if found.scattered is None else xxh3_64_intdigest(found.scattered.data)


def files_of(url: str, storage: Storage) -> dict[str, ByteFile]:
    """The data and its companions, by role."""
    urls = {DATA: url, **companion_urls(url)}
    files = {role: file for role, each in urls.items() if (file := ByteFile.if_present(each, storage))}
    if DATA not in files:
        raise ShardError(f"{redact(url)} does not exist. Check the path, or restore the file.")
    for file in files.values():
        if file.size < 1024 and file.head(32).startswith(b"version https://git-lfs"):
            raise file.fault("is a Git LFS pointer and not the data", "Fetch the data with `git lfs pull`.")
    return files


@dataclasses.dataclass(eq=False)
class TokenFile:
    files: Mapping[str, ByteFile]
    said: FileDescription
    checksums: Checksums | None = None

    @classmethod
    def open(cls, url: str, storage: Storage, said: FileDescription) -> "TokenFile":
        files = files_of(url, storage)
        if checksums := Checksums.find(files[DATA]):
            checksums.check_sizes(files)
            said = checksums.complete(said)
        return cls(files, said, checksums)

    def __post_init__(self) -> None:
        self.data, self.unread_columns = self.files[DATA], list[str]()
        self.fingerprint = b""
        self.index: DocumentIndex
        name = split(self.data.url)[1]
        if name.endswith(ARROW):
            self.dtype, self.index = open_arrow(self.data, self.said)
            self.unread_columns = self.index.findings["unread"]
        elif name.endswith(".bin") and "index" in self.files:
            self.index = MegatronIndex.open(self.files["index"], self.data)
            self.dtype = self.said.agreeing(self.index.dtype, self.files["index"])
        else:
            self.dtype, self.index = open_flat(self.data, self.files, self.said)
        self.top_id = self.said.top_id(self.dtype)

    def _cuts(self) -> list[tuple[int, int]]:
        count = self.index.count
        size = documents_per_shard(count)
        return [(first, min(first + size, count)) for first in range(0, count, size)]

    @functools.cached_property
    def _survey_url(self) -> str:
        said = self.said
        name = entry_name(
            list(self.files.values()), "survey", self.dtype.name, said.eos_token_id, {**said.fields}
        )
        return os.path.join(index_cache(self.data.storage).folder, f"{name}.survey")

    def survey(self) -> list[DocumentRun]:
        """Its shards; it also sets `fingerprint`. The cache may keep both."""
        storage = self.data.storage
        is_slow = self.data.is_remote or self.index.count >= _WORTH_STORING
        is_stored = is_slow or isinstance(self.index, ScannedIndex)  # whose damage only the digests show
        if is_stored:
            with contextlib.suppress(StorageError, FormatError):  # a damaged file is made again
                stored = Container.from_buffer(_SURVEY_FORMAT, storage.read(self._survey_url))
                rows = stored.get("shards", np.uint64, 2).tolist()
                self.fingerprint = stored.get("fingerprint").tobytes()
                return [DocumentRun(*row) for row in rows]
        cuts = self._cuts()
        found = in_threads(self._count, cuts, _REQUESTS) if self.data.is_remote else map(self._count, cuts)
        self.fingerprint, runs = self.data.fingerprint(), [each for each in found if each.samples]
        if is_stored:
            table = np.array(runs, np.uint64).reshape(-1, len(DocumentRun._fields))
            columns: dict[str, np.ndarray] = {
                "fingerprint": np.frombuffer(self.fingerprint, np.uint8),
                "shards": table,
            }
            with contextlib.suppress(StorageError):  # it only saves time
                storage.write(self._survey_url, b"".join(_SURVEY_FORMAT.encode({}, columns)))
        return runs

    def _count(self, cut: tuple[int, int]) -> DocumentRun:
        found = self.index.read(*cut)
        samples, tokens = int(np.count_nonzero(found.lengths)), int(found.lengths.sum(dtype=np.int64))
        losses = tokens - samples if found.edges is None else int(found.losses().sum())
        beat()
        return DocumentRun(
            *cut, samples, tokens, losses, int(found.lengths.max()), found.digest(), _places(found)
        )

    def documents(self, run: DocumentRun, *, thorough: bool = False) -> tuple[Documents, np.ndarray | None]:
        """Those that are not empty, and their numbers in the run unless those are all."""
        found = self.index.read(run.first, run.end, thorough=thorough)
        if (found.digest(), _places(found)) != (run.digest, run.places):
            if isinstance(self.index, ScannedIndex):
                raise self.index.discard()
            raise self.files.get("index", self.data).changed()
        return found.without_empty()

    def wrong_id(self, document: int, token_id: int) -> str:
        fix = (
            Option("vocab_size") + ", " + Option("dtype") + " and the tokenizer"
            if token_id >= 0
            else Option("dtype") + ", or mend the file"
        )
        return (
            f"{self.data.name}: document {document:,} has the token id {token_id:,}, outside "
            f"0..{self.top_id:,}. Check " + fix + "."
        )

    def read_all(self) -> Iterator[ReadDocuments]:
        """One pass over the storage itself. The ids are not checked."""
        for first, end in self._cuts():
            found = self.index.read(first, end, thorough=True)
            starts, lengths = found.starts(), found.lengths.astype(np.int64)
            cuts = np.flatnonzero(np.diff(offsets_of(lengths)[:-1] // _IDS_AT_ONCE, prepend=-1)).tolist()
            for low, high in zip(cuts, [*cuts[1:], len(lengths)], strict=True):
                own, mask = lengths[low:high], None
                if found.edges is not None:
                    offsets = found.edges[0][low : high + 1]
                    mask = mask_of((offsets - offsets[0], found.edges[1][offsets[0] : offsets[-1]]), own)
                yield ReadDocuments(
                    first + low, own, self._ids(starts[low:high][own > 0], own[own > 0]), mask
                )
                beat()

    def _ids(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if not len(starts):
            return np.empty(0, self.dtype)
        low, high, width = int(starts.min()), int((starts + lengths).max()), self.dtype.itemsize
        ids = np.frombuffer(self.data.read(low * width, (high - low) * width), self.dtype)
        return ids if len(ids) == lengths.sum() else ids[span_indices(starts - low, lengths)]
