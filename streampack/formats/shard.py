"""What a source format provides. The plan, the fetcher and the report know shards only through this."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from streampack.base.arrays import row_type
from streampack.config.schema import DataConfig, SourceConfig
from streampack.formats.columns import Column
from streampack.formats.listing import Listing
from streampack.formats.manifest import ShardSummary, TokenizerInfo
from streampack.formats.samples.fields import Field
from streampack.formats.target import Target
from streampack.media.kind import MediaKind
from streampack.media.processor import ProcessorInfo
from streampack.storage.files import Storage


class Shard(Protocol):
    """A numbered run of samples. It is small and picklable, and keeps no file open."""

    @property
    def url(self) -> str:
        """Its identity: a source may not name it twice."""

    @property
    def name(self) -> str:
        """For messages, without credentials."""

    @property
    def summary(self) -> ShardSummary:
        """Its counts and its digest, known without reading anything. `max_token_id` may be a bound."""

    @property
    def excluded(self) -> tuple[int, ...]:
        """Samples that are never delivered. The summary and the methods below still count them."""

    @property
    def is_remote(self) -> bool: ...

    @property
    def is_solid(self) -> bool:
        """Whether it is compressed so that a sample can be read only with many of its neighbours."""

    def check_tokens(self) -> None:
        """Raise a ShardError if a sample that would be delivered has no token ids."""

    def warm(self, *, columns: bool = False) -> None:
        """Fetch what `lengths` will read, and if asked, what `columns` and `content_digests` will.

        It is called in threads, for several remote shards at once.
        """

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's tokens and loss tokens, as int32. A sample's first token never has a loss."""

    def loss_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return int64 offsets, which cut int32 edges into one run for each sample.

        The edges are the tokens where loss turns on, off, on, and so on: the mask [0, 1, 1] has [1, 3].
        """

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return int64 offsets, which cut rows of MEMBER into one run for each sample.

        It is called only if the summary counts `sequences`. The methods above, and readers, take a group as
        its sequences end to end.
        """

    def spans(self, kind: MediaKind) -> tuple[np.ndarray, np.ndarray]:
        """Return int64 offsets, which cut rows of SPAN into one run for each sample.

        It is called only if the summary counts this kind. A sample's spans rise and do not overlap.
        """

    @property
    def column_names(self) -> tuple[str, ...]:
        """The columns that samples can be selected by, known without reading anything."""

    def column_digest(self, name: str) -> str:
        """Return a digest that changes with this column's values, and with no others. It reads nothing."""

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Return some of `column_names`. A column of numbers may have another type in the next shard."""

    @property
    def content_key(self) -> str:
        """Names what a cache derives from its samples. Unlike the digest, it changes with any token."""

    def content_digests(self) -> np.ndarray:
        """Return a uint64 for each sample, for `holdout_by: stored`. It reads no token.

        They are equal within a record and, if possible, for equal records.
        """

    def keys(self, samples: np.ndarray) -> list[str]: ...

    def origin(self, key: str) -> str | None:
        """Return the record that a sample was made from, such as "train.jsonl, record 17", if known."""

    def new_reader(self, *, salvage: bool) -> "SampleReader":
        """Return a reader for all shards of this class.

        With `salvage`, it reads what it can of damaged ones.
        """


class PartlyReadShard(Protocol):
    """A `Shard` that gives the lengths of a few neighbouring samples for less than those of all."""

    def lengths_between(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """As `lengths`, for these samples. The arrays are writable. Several threads may call it."""

    @property
    def has_masks(self) -> bool:
        """False if it is known that every token of it trains, first ones too."""


# A piece on slow storage, and the run of its shard's samples, `first` to `end`, that it is cached with. The
# run is fetched if it `is_kept`. Otherwise only the piece is, unless the cache has the run. A node
# reads so little of a source that `is_sparse` that whole indexes are not worth fetching.
FETCH = row_type(np.int32, "shard", "sample", "start", "length", "first", "end", "is_kept", "is_sparse")


class Wanted(NamedTuple):
    """Samples of one shard, in rising order, and the row of each among the pieces of a task."""

    shard: Any
    samples: np.ndarray
    rows: np.ndarray
    fetches: np.ndarray | None = None  # rows of FETCH; without them, only the samples themselves are fetched

    def take(self, which: slice | np.ndarray) -> "Wanted":
        fetches = None if self.fetches is None else self.fetches[which]
        return Wanted(self.shard, self.samples[which], self.rows[which], fetches)

    def runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for each sample the first and the end of its run, and whether that is kept."""
        if self.fetches is None:
            return self.samples, self.samples + 1, np.zeros_like(self.samples)
        return self.fetches["first"], self.fetches["end"], self.fetches["is_kept"]


class SampleReader(Protocol):
    """The open files and caches of one format. It is picklable, and for one thread at a time."""

    def start_task(self, coming: Sequence[Wanted]) -> None:
        """Begin a task. `coming` are samples on slow storage that will be needed soon."""

    def read_into(self, wanted: Wanted, target: Target) -> None:
        """Give the target each sample's key, and its tokens and fields or else its damage."""

    def close(self) -> None:
        """Let go of files and threads. The reader stays usable."""


@dataclasses.dataclass(frozen=True)
class InputTotals:
    """What became of one of the files that shards were written from."""

    name: str
    samples: int
    tokens: int
    loss_tokens: int


@dataclasses.dataclass
class OpenedPath:
    """What one entry of `data.sources` holds. The dicts are keyed by the folder or file that says so."""

    shards: list[Shard]
    fields: dict[str, dict[str, Field]] = dataclasses.field(default_factory=dict)
    tokenizers: dict[str, TokenizerInfo] = dataclasses.field(default_factory=dict)
    processors: dict[str, ProcessorInfo] = dataclasses.field(default_factory=dict)
    token_names: set[str] = dataclasses.field(default_factory=set)  # JSON keys that hold ids and masks
    inputs: list[InputTotals] = dataclasses.field(default_factory=list)
    prepared: tuple[str, Any] | None = None  # a raw source's name, and the lease on its shards
    has_unknown_ids: bool = False  # its summaries' `max_token_id` is only what the type of the ids allows


class SourceFormat(Protocol):
    """A way of storing samples that is read in place. One object is made for each config."""

    source_keys: tuple[str, ...]  # the keys of a source that only this format takes

    def __init__(self, data: DataConfig, storage: Storage) -> None: ...

    def accepts(self, listing: Listing) -> bool:
        """Whether a path is in this format, going by what the resolver has listed. It reads no data."""

    def open(self, source: SourceConfig, listings: Sequence[Listing]) -> OpenedPath:
        """Return the shards of a source, all of whose listings it has accepted."""
