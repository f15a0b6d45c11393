"""Other programs' token files as a source, read in place as virtual shards.

Saved states depend on these rules, so never change them. Numbers are little-endian.

- A virtual shard is a run of N documents, empty ones included. N is the smallest power of two from 1,024 to
  32,768 that gives at most 64 runs, or else 32,768. A run without tokens is no shard.
- Its samples are its documents that are not empty.
- It is named `FILE@FIRST`, by its first document. A sample's key is the file's name without its last ending,
  a colon, and the document's number from 0.
- A file's fingerprint is the XXH3-128 of the data's size (u64) and all its bytes. Above 128 KiB, it is that
  of the size and 8 windows of 16 KiB, of which window i begins at (size - 16,384) * i // 7.
- A run's digest is the XXH3-64 of its first document's place in the file, counted in ids (u64), and its
  lengths (i32). With a mask, its edge offsets (i64) and its edges (i32) follow.
- A shard's digest is the XXH3-128 of the fingerprint (its 16 bytes, highest first), the first document's
  number (u64) and the run's digest (u64).
- Under `holdout_by: stored`, a sample's digest is the fingerprint's high 64 bits plus the document's number,
  modulo 2**64.

So a saved state notices changed lengths, a changed mask, and changed ids within those windows. A change to
any other id is noticed only if the file has checksums.
"""

import dataclasses
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.console import say
from streampack.base.waiting import in_threads
from streampack.config.schema import DataConfig, SourceConfig
from streampack.errors import Option, ShardError, warn
from streampack.formats.columns import Column
from streampack.formats.listing import Kind, Listing
from streampack.formats.loader_index import is_listed_chunk
from streampack.formats.manifest import ShardSummary
from streampack.formats.names import key_prefix
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import OpenedPath
from streampack.formats.tokens.arrow import NoTokenColumnError
from streampack.formats.tokens.checksums import CHUNK_BYTES, DATA, has_cached_checksums
from streampack.formats.tokens.documents import Documents, FileDescription, UndescribedFileError, entry_name
from streampack.formats.tokens.runs import DocumentRun
from streampack.formats.tokens.sample_reader import TokenFileReader
from streampack.formats.tokens.summaries import SourceSummary, summary_urls
from streampack.formats.tokens.token_file import FileSet, FoundFile, TokenFile, describe_file
from streampack.formats.tokens.versions import VersionRecord
from streampack.media.kind import MediaKind
from streampack.storage.files import Storage
from streampack.storage.listing import real_urls
from streampack.storage.urls import is_local, join, redact, split

Item = TypeVar("Item")
Result = TypeVar("Result")

_REQUESTS = 32
_FEW_FILES = 16  # of all sources, which cost little to ask for
_LONG_SECONDS = 10.0
_SLOW_START = (
    "Reading the indexes of the token files. This node's cache will keep their summary. To make it once for "
    "all nodes, and on many cores, set storage.plan_dir to a shared folder and run `streampack plan`."
)


@dataclasses.dataclass(slots=True)
class _RunSummary:
    """It stands for a `ShardSummary`, in a tenth of the time and memory. A run has no groups or media."""

    size: int
    digest: str
    samples: int
    tokens: int
    loss_tokens: int
    max_length: int
    max_token_id: int

    untokenized, sequences, kinds = 0, None, ()

    def span_count(self, kind: MediaKind) -> int:
        return 0

    max_spans = span_count


@dataclasses.dataclass(slots=True, eq=False)
class VirtualShard:
    """The shard protocol over consecutive documents of a token file."""

    file: TokenFile
    run: DocumentRun
    url: str
    name: str
    summary: ShardSummary

    excluded = ()
    is_solid = False
    column_names = ()

    @property
    def is_remote(self) -> bool:
        return self.file.data.is_remote

    @property
    def checked_bytes(self) -> int:
        """The size of the blocks that must be fetched whole to be checked, or 0."""
        return CHUNK_BYTES if self.file.checksums else 0

    def _documents(self) -> Documents:
        return self.file.samples(self.run, 0, self.run.samples).documents

    def _numbers(self, samples: np.ndarray) -> np.ndarray:
        """Return the numbers of some samples among the file's documents."""
        run = self.run
        kept = None if run.samples == run.end - run.first else self.file.samples(run, 0, run.samples).kept
        return run.first + (samples if kept is None else kept[samples])

    def check_tokens(self) -> None:
        """Do nothing, since every sample of a token file has tokens."""

    def warm(self, *, columns: bool = False) -> None:
        self._documents()

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        return self.lengths_between(0, self.run.samples)

    def lengths_between(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        before, documents, *_ = self.file.samples(self.run, first, end)
        wanted = slice(first - before, end - before)
        lengths = documents.lengths[wanted].astype(np.int32)
        return lengths, documents.losses()[wanted].astype(np.int32) if self.run.has_mask else lengths - 1

    def loss_edges(self) -> tuple[np.ndarray, np.ndarray]:
        if (documents := self._documents()).edges is not None:
            return documents.edges
        edges = np.zeros(2 * len(documents.lengths), np.int32)
        edges[1::2] = documents.lengths
        return np.arange(0, len(edges) + 1, 2), edges

    @property
    def has_masks(self) -> bool:
        return bool(self.run.has_mask)

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        raise ShardError(f"Shard {self.name} holds no groups.")

    def spans(self, kind: MediaKind) -> tuple[np.ndarray, np.ndarray]:
        raise ShardError(f"Shard {self.name} holds no {kind.plural}.")

    def column_digest(self, name: str) -> str:
        return ""

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        if names:
            raise ShardError(
                f"{self.file.data.name} is read in place, and has no column {names[0]!r} to select by. "
                "Convert it with `streampack write --index-columns`."
            )
        return {}

    @property
    def content_key(self) -> str:
        """The summary's digest covers only some of the ids, so the files' stamps stand for the others."""
        file = self.file
        return entry_name(
            list(file.files.values()), self.summary.digest, file.dtype.name, {**file.description.fields}
        )

    def content_digests(self) -> np.ndarray:
        """Return values that stand for each document's file and number, so that no token is read."""
        numbers = self._numbers(np.arange(self.run.samples))
        return numbers.astype(np.uint64) + np.frombuffer(self.file.fingerprint, ">u8")[0]

    def keys(self, samples: np.ndarray) -> list[str]:
        prefix = key_prefix(self.file.data.url)
        return [f"{prefix}{number}" for number in self._numbers(samples).tolist()]

    def origin(self, key: str) -> str | None:
        return f"{split(self.file.data.name)[1]}, document {key.rpartition(':')[2]}"

    def new_reader(self, *, salvage: bool) -> TokenFileReader:
        return TokenFileReader()


def _shards_of(file: TokenFile, real_url: str, runs: list[DocumentRun]) -> list[VirtualShard]:
    url, name, width, shards = redact(real_url), file.data.name, file.dtype.itemsize, []
    for run in runs:
        first, _, samples, tokens, loss_tokens, longest, digest, *_ = run
        marks = xxh3_128_hexdigest(file.fingerprint + (digest << 64 | first).to_bytes(16, "little"))
        summary = _RunSummary(tokens * width, marks, samples, tokens, loss_tokens, longest, file.top_id)
        shards.append(
            VirtualShard(file, run, f"{url}@{first}", f"{name}@{first}", cast(ShardSummary, summary))
        )
    return shards


def _each(function: Callable[[Item], Result], items: Sequence[Item], *, is_remote: bool) -> list[Result]:
    return in_threads(function, items, _REQUESTS) if is_remote else list(map(function, items))


# For each start, going by its storage: how long summaries have taken, and when the last was finished.
_waits: weakref.WeakKeyDictionary[Storage, tuple[float, float]] = weakref.WeakKeyDictionary()
_waits_lock = threading.Lock()


def _complete(summary: SourceSummary) -> None:
    """Make what is missing. A slow start is mentioned once, however many threads open its sources."""
    if not summary.missing():
        return
    began = time.monotonic()
    summary.complete()
    with _waits_lock:
        (before, last), now = _waits.get(summary.storage, (0.0, began)), time.monotonic()
        _waits[summary.storage] = (seconds := before + now - max(began, last)), now
    if before < _LONG_SECONDS <= seconds:
        say(_SLOW_START, stderr=True)


class NotTokensError(ShardError):
    """A path has files that are named like token files, but what it holds is raw data."""


class TokenFileFormat:
    source_keys: tuple[str, ...] = ("dtype", "eos_token_id", "repeated_eos", "vocab_size")

    def __init__(self, data: DataConfig, storage: Storage) -> None:
        self._storage, self._split = storage, data.split
        self._sources = max(len(data.sources), 1)
        self._fields = {str(role): name for role, name in data.fields.items()}

    def accepts(self, listing: Listing) -> bool:
        """LitData's chunks are only named like token files, and the index beside them tells."""
        first = next(iter(listing.token_files.values()), "")
        return listing.kind is Kind.TOKENS and not is_listed_chunk(first, self._storage)

    def summary_of(
        self, source: SourceConfig, listings: Sequence[Listing], *, trusts: bool = False
    ) -> SourceSummary:
        """Look up the source's files, and return what is known of them. It reads none of them.

        If it `trusts` the record of their versions, they are checked only when they are first read.
        """
        description = FileDescription(
            source.dtype, source.eos_token_id, source.vocab_size, self._fields, source.repeated_eos
        )
        # In YAML, `eos_token_id: null` is as natural a way to say that there is none.
        may_lack_eos = source.dtype is not None and "eos_token_id" in source.model_fields_set
        urls = [url for listing in listings for url in listing.token_files.values()]

        places = summary_urls(source.path, self._split, description, self._storage)
        found = self._look_up(urls, places[0], trusts=trusts)
        files = [describe_file(each, description, may_lack_eos=may_lack_eos) for each in found]
        return SourceSummary.load(places, files, self._storage)

    def _look_up(self, urls: list[str], summary_url: str, *, trusts: bool) -> list[FileSet]:
        """Many remote files are taken from the record of their versions.

        Only a shared record is trusted, since nodes with records of different ages would plan differently.
        And it is trusted only for Megatron's files: any other is read as it is opened.
        """
        storage, is_remote = self._storage, not is_local(urls[0])
        if not is_remote or len(urls) * self._sources <= _FEW_FILES or has_cached_checksums(storage):
            return _each(lambda url: FileSet.look_up(url, storage), urls, is_remote=is_remote)
        folder, name = split(summary_url)
        record = VersionRecord.load(join(folder, f"{name}.versions"), storage)

        def look_up(url: str) -> FileSet:
            return record.recall(url, is_trusted=False) or FileSet.look_up(url, storage)

        recalled = (
            (record.recall(url, is_trusted=True) for url in urls) if trusts and storage.plan_dir else ()
        )
        found = {each.files[DATA].url: each for each in recalled if each and each.is_megatron}
        asked = [url for url in urls if url not in found]
        found |= zip(asked, _each(look_up, asked, is_remote=True), strict=True)
        if asked:
            record.store({url: found[url] for url in urls})
        return [found[url] for url in urls]

    def open(self, source: SourceConfig, listings: Sequence[Listing]) -> OpenedPath:
        name = redact(source.path)
        summary = self.summary_of(source, listings, trusts=True)
        urls = [found.data.url for found in summary.files]
        real = dict(zip(urls, real_urls(urls), strict=True))

        def open_file(found: FoundFile) -> tuple[TokenFile, list[VirtualShard]]:
            known = summary.known[found.key]
            file = TokenFile(found.files, found.description, found.checksums, known)
            return file, _shards_of(file, real[found.data.url], known.runs)

        try:
            _complete(summary)
            opened = _each(open_file, summary.files, is_remote=not is_local(urls[0]))
        except UndescribedFileError as error:  # such as an array of scores beside the records
            raise NotTokensError(str(error)) if any(map(Listing.has_records, listings)) else error from None
        except NoTokenColumnError as error:
            raise error if self._fields else NotTokensError(str(error)) from None
        if not any(shards for _, shards in opened):
            raise ShardError(f"{name} holds no tokens. Check the path.")
        if unread := sorted({column for file, _ in opened for column in file.unread_columns}):
            warn(
                f"{name} is read in place, without its lists {', '.join(unread)}. If one is a loss mask, "
                "name it in "
                + Option("data.fields")
                + "; to get them in batches, use `streampack write --keep`.",
                stacklevel=2,
            )
        return OpenedPath(
            [shard for _, shards in opened for shard in shards],
            token_names=token_names(self._fields),
            has_unknown_ids=any(file.description.vocab_size is None for file, _ in opened),
        )
