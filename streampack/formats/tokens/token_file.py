"""A token file of any format, opened and cut into virtual shards."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, offsets_of, span_indices
from streampack.base.waiting import beat, in_threads
from streampack.config.schema import NO_EOS
from streampack.errors import Option, ShardError
from streampack.formats.names import ARROW, companion_urls
from streampack.formats.tokens.arrow import open_arrow
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.checksums import DATA, Checksums, url_beside
from streampack.formats.tokens.documents import (
    DocumentIndex,
    Documents,
    FileDescription,
    ScannedIndex,
    entry_name,
    mask_of,
)
from streampack.formats.tokens.flat import open_flat
from streampack.formats.tokens.megatron import MegatronIndex
from streampack.formats.tokens.runs import (
    BLOCK,
    BLOCK_DOCUMENTS,
    DocumentRun,
    checksums_of,
    count_run,
    described,
    read_lengths,
)
from streampack.formats.tokens.sense import cannot_be_read, lone_ends
from streampack.storage.files import Storage
from streampack.storage.urls import redact, split

# Saved states depend on these.
_MIN_DOCUMENTS, _MAX_DOCUMENTS, _SHARDS_PER_FILE = 1 << 10, 1 << 15, 64
_REQUESTS = 8
_IDS_AT_ONCE = 1 << 21


class Samples(NamedTuple):
    """Consecutive samples of a run, which are its documents that are not empty."""

    first: int  # its number among the run's samples
    documents: Documents
    first_document: int  # in the file
    kept: np.ndarray | None  # each one's document, counted from there; None if none is empty


class ReadDocuments(NamedTuple):
    """Consecutive documents with their ids and masks, end to end."""

    first: int
    lengths: np.ndarray
    ids: np.ndarray
    mask: np.ndarray | None


def documents_per_shard(count: int) -> int:
    """Many shards shuffle a small file well, and large ones keep the catalog of a large file short."""
    size = _MIN_DOCUMENTS
    while size < _MAX_DOCUMENTS and size * _SHARDS_PER_FILE < count:
        size *= 2
    return size


def files_of(url: str, storage: Storage) -> dict[str, ByteFile]:
    """Return the data and its companions, by role."""
    urls = {DATA: url, **companion_urls(url)}
    files = {role: file for role, each in urls.items() if (file := ByteFile.if_present(each, storage))}
    if DATA not in files:
        raise ShardError(f"{redact(url)} does not exist. Check the path, or restore the file.")
    for file in files.values():
        if file.size < 1024 and file.head(32).startswith(b"version https://git-lfs"):
            raise file.fault("is a Git LFS pointer and not the data", "Fetch the data with `git lfs pull`.")
    return files


class FileSet(NamedTuple):
    """A token file and its companions by role, and their checksums."""

    files: Mapping[str, ByteFile]
    checksums: Checksums | None

    @classmethod
    def look_up(cls, url: str, storage: Storage) -> "FileSet":
        files = files_of(url, storage)
        return cls(files, Checksums.find(files[DATA]))

    @property
    def is_megatron(self) -> bool:
        return "index" in self.files and split(self.files[DATA].url)[1].endswith(".bin")

    def first_changed(self) -> ByteFile | None:
        """Ask remote storage for a file that has changed or gone. A new companion changes the data."""
        data = self.files[DATA]
        known = {file.url: file for file in self.files.values()}
        known |= {self.checksums.file.url: self.checksums.file} if self.checksums else {}
        for url in (data.url, *companion_urls(data.url).values(), url_beside(data.url)):
            if not known[url].is_current() if url in known else ByteFile.if_present(url, data.storage):
                return known.get(url, data)
        return None


class FoundFile(NamedTuple):
    """A token file and its companions, of which nothing has been read."""

    files: Mapping[str, ByteFile]
    description: FileDescription
    checksums: Checksums | None
    key: str  # changes with any of its files, and with what decides its documents

    @property
    def data(self) -> ByteFile:
        return self.files[DATA]

    @property
    def bytes_to_summarise(self) -> int:
        return sum(file.size for file in self.files.values()) - self.data.size * ("index" in self.files)


def describe_file(found: FileSet, description: FileDescription, *, may_lack_eos: bool = False) -> FoundFile:
    """With `may_lack_eos`, a file that has neither an index nor a known end id is one document."""
    files, checksums = found
    if checksums:
        checksums.check_sizes(files)
        description = checksums.complete(description)
    if may_lack_eos and description.eos_token_id is None and "index" not in files:
        description = dataclasses.replace(description, eos_token_id=NO_EOS)
    settings = description.dtype, *description.borders, {**description.fields}
    return FoundFile(files, description, checksums, entry_name(list(files.values()), *settings))


class FileSummary(NamedTuple):
    """What a loader needs of a file before it reads any of it."""

    fingerprint: bytes
    runs: list[DocumentRun]  # those with samples, which make its virtual shards
    blocks: np.ndarray  # rows of BLOCK, of all runs
    megatron: Sequence[Any] | None  # the `layout` of its index, if that is Megatron's


@dataclasses.dataclass(eq=False)
class TokenFile:
    """Only with a `summary` can it give `samples`."""

    files: Mapping[str, ByteFile]
    description: FileDescription
    checksums: Checksums | None = None
    summary: dataclasses.InitVar[FileSummary | None] = None

    @classmethod
    def open(cls, url: str, storage: Storage, description: FileDescription) -> "TokenFile":
        found = describe_file(FileSet.look_up(url, storage), description)
        return cls(found.files, found.description, found.checksums)

    def __post_init__(self, summary: FileSummary | None) -> None:
        self.data, self.unread_columns, self._misreading = self.files[DATA], list[str](), ""
        self._blocks: np.ndarray
        self.fingerprint, _, self._blocks, layout = summary or (b"", [], np.empty(0, BLOCK), None)
        self._is_confirmed = self.data.record_url is None
        if not summary:
            self._confirm()
        if summary and self.data.is_remote and "index" in self.files:
            self.files = {**self.files, "index": self.files["index"].in_small_extents()}
        self.index: DocumentIndex
        name = split(self.data.url)[1]
        if name.endswith(ARROW):
            self.dtype, self.index = open_arrow(self.data, self.description)
            self.unread_columns = self.index.metadata["unread"]
            self._misreading = (problem := self.index.metadata["misreading"]) and f"{problem}."
        elif name.endswith(".bin") and "index" in self.files:
            index = self.files["index"]
            self.index = (
                MegatronIndex(index, self.data, np.dtype(layout[0]), *layout[1:])
                if layout
                else MegatronIndex.open(index, self.data)
            )
            self.dtype = self.description.check_dtype(self.index.dtype, index)
        else:
            self.dtype, self.index, self._misreading = open_flat(self.data, self.files, self.description)
        self.top_id = self.description.top_id(self.dtype)
        self._run_size = documents_per_shard(self.index.count)

    def _confirm(self) -> None:
        """Check recorded versions once, before anything is read: the cache may still hold the old bytes."""
        if not self._is_confirmed and (file := FileSet(self.files, self.checksums).first_changed()):
            raise file.changed()
        self._is_confirmed = True

    @functools.cached_property
    def misreading(self) -> str:
        """Why it should not be read as it is described, as a whole error's text. Empty for a sound file."""
        problem, description = self._misreading, self.description
        is_cut_at_eos = "index" not in self.files and not split(self.data.url)[1].endswith(ARROW)
        if is_cut_at_eos and not problem and description.repeated_eos is None:
            problem = lone_ends(self.index, description.eos_token_id)
        return problem and cannot_be_read(self.data, problem)

    def _cuts(self) -> list[tuple[int, int]]:
        count, size = self.index.count, self._run_size
        return [(first, min(first + size, count)) for first in range(0, count, size)]

    def summarise(self) -> FileSummary:
        """Read all of its index."""

        def count(cut: tuple[int, int]) -> tuple[DocumentRun, np.ndarray]:
            return count_run(self.index, *cut)

        cuts = self._cuts()
        counted = in_threads(count, cuts, _REQUESTS) if self.data.is_remote else list(map(count, cuts))
        return FileSummary(
            self.data.fingerprint(),
            [run for run, _ in counted if run.samples],
            join_tables(BLOCK, [blocks for _, blocks in counted]),
            self.index.layout if isinstance(self.index, MegatronIndex) else None,
        )

    def samples(self, run: DocumentRun, first: int, end: int, *, thorough: bool = False) -> Samples:
        """Return a run's samples `first` to `end`, with the others of their blocks."""
        self._confirm()
        blocks = self._blocks[run.first // self._run_size * -(-self._run_size // BLOCK_DOCUMENTS) :]
        if run.samples == run.end - run.first:
            low, high = first // BLOCK_DOCUMENTS, -(-end // BLOCK_DOCUMENTS)
        else:
            before = blocks["samples"][: run.blocks]
            low, high = int(before.searchsorted(first, "right")) - 1, int(before.searchsorted(end))
        checksums, (_, samples, tokens) = blocks["checksum"][low:high].tolist(), blocks[low].item()
        first_document = run.first + low * BLOCK_DOCUMENTS
        if run.lengths_at:
            lengths = read_lengths(self.files["index"], run, low, checksums)
            return Samples(samples, Documents(run.start + tokens, lengths), first_document, None)
        end_document = min(run.first + high * BLOCK_DOCUMENTS, run.end)
        documents = self.index.read(first_document, end_document, thorough=thorough)
        if checksums_of(described(documents)) != checksums:
            if isinstance(self.index, ScannedIndex):
                raise self.index.discard()
            raise self.files.get("index", self.data).changed()
        documents, kept = documents.without_empty()
        return Samples(samples, documents, first_document, kept)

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
        """Yield all documents, in one pass over the storage itself. The ids are not checked."""
        for first, end in self._cuts():
            documents = self.index.read(first, end, thorough=True)
            starts, lengths = documents.starts(), documents.lengths.astype(np.int64)
            cuts = np.flatnonzero(np.diff(offsets_of(lengths)[:-1] // _IDS_AT_ONCE, prepend=-1)).tolist()
            for low, high in zip(cuts, [*cuts[1:], len(lengths)], strict=True):
                sizes, mask = lengths[low:high], None
                if documents.edges is not None:
                    offsets = documents.edges[0][low : high + 1]
                    mask = mask_of(
                        (offsets - offsets[0], documents.edges[1][offsets[0] : offsets[-1]]), sizes
                    )
                yield ReadDocuments(
                    first + low, sizes, self._ids(starts[low:high][sizes > 0], sizes[sizes > 0]), mask
                )
                beat()

    def _ids(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if not len(starts):
            return np.empty(0, self.dtype)
        low, high, width = int(starts.min()), int((starts + lengths).max()), self.dtype.itemsize
        ids = np.frombuffer(self.data.read(low * width, (high - low) * width), self.dtype)
        return ids if len(ids) == lengths.sum() else ids[span_indices(starts - low, lengths)]
