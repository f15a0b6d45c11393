"""A shard's index: lengths for the planner, and places and checksums for the reader.

It is a container (`base/container.py`) beside its shard, as `NAME.index`. Its `meta` is an `IndexHeader`; an
index without `misreading` is checked by reading its shard. Each column has the narrowest unsigned type that
holds its values. The planner reads only the first two, and `edges` where it cuts over-long samples.

    lengths, loss_tokens      each sample's counts. Its first token never has a loss.
    starts, sizes, checksums  each sample's bytes in the tar, headers included, and their XXH64
    members, member_offsets   a row of FILE for each file. Its `type` is 16 * kind + the bytes of a value, and
                              the kinds are 1 for bool, 2 for unsigned, 3 for signed and 4 for float.
    keys, key_offsets         the bytes of each sample's key
    edges, edge_offsets       for each sample, the tokens where loss turns on, off, on, and so on
    extents                   a row of EXTENT for each extent, and one more

Only some shards have these:

    places                    With packed rows: each sample's place among those of its row, which all name the
                              same bytes.
    sequences,                With groups: a row of MEMBER for each sequence. The other columns take a group
    sequence_offsets          as its sequences end to end.
    pictures,                 With pictures: a row of SPAN for each. Every other kind of media has two such
    picture_offsets           columns of its own.
    frames                    Where the shard is zstd frames of at most SMALL_FRAME_BYTES: the size of each
                              one's content, and its own. The `compression` is then `zstd`, so a reader that
                              ignores this column unpacks the shard whole. Under `zstd-frames`, each extent is
                              one large frame.
    chunk_checksums           Where ids are plain arrays and a sample has over LONG_TOKENS: the XXH64 of each
                              CHUNK_BYTES of each such sample, in order. A sample's last chunk may be short. A
                              piece of such a sample is checked only by the chunks that hold it.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic import Field as Bounded

from streampack.base.arrays import as_matrix, as_table, is_offsets, make_table, offsets_of, row_type
from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format, NewerFormatError
from streampack.errors import ShardError
from streampack.formats.manifest import FEATURES, TOKEN_RECORDS, NewerDataError, ShardEntry, ShardSummary
from streampack.formats.samples.fields import Field
from streampack.formats.samples.folded import MEMBER
from streampack.formats.tar import npy
from streampack.formats.tar.headers import BLOCK, MAX_SAMPLE_BYTES
from streampack.media.kind import SPAN, MediaKind

INDEX_FORMAT = Format(b"SPINDEX\0", FEATURES)
# The plan shuffles samples within blocks of this many, so no extent of a shard straddles a block. Large
# samples make several extents of one block.
BLOCK_SAMPLES = 128
EXTENT_BYTES = 4 << 20
MAX_FRAME_BYTES = MAX_SAMPLE_BYTES + 2 * EXTENT_BYTES
SMALL_FRAME_BYTES = 32 << 10
# A sample's file. `offset` counts from the sample's start, and `skip` is the size of the .npy header.
FILE = row_type(np.int32, "field", "offset", "size", "skip", "type")
# An extent's first sample, and its offsets in the tar stream and in the stored file.
EXTENT = row_type(np.int64, "first_sample", "raw", "stored")
# A longer sample also has a checksum for each chunk of its bytes, so that a piece of it can be read alone.
LONG_TOKENS = 4096
CHUNK_BYTES = 4096
# What reading a sample needs, together in memory. `key` and `chunk` say where its key and its chunks'
# checksums start, and the next row where they end. `ids` and `mask` are the offsets of their values in the
# sample, and a width is the bytes of one value: 0 if the sample has no such array.
SAMPLE = np.dtype(
    [
        ("checksum", np.uint64),
        *((name, np.int64) for name in ("start", "key")),
        *((name, np.int32) for name in ("size", "length", "chunk", "ids", "mask")),
        *((name, np.int8) for name in ("ids_width", "mask_width")),
    ]
)


class IndexHeader(BaseModel):
    summary: ShardSummary
    compression: Literal["none", "zstd-frames", "zstd", "gzip", "bzip2", "xz"]
    end: int = Bounded(ge=0, lt=1 << 50)  # where the tar's end marker starts
    names: list[str]  # of the fields that `members` numbers
    fields: dict[str, Field]
    field_map: dict[str, str]
    # The numbers of the files with ids and mask, where those are plain arrays that a kernel can copy.
    ids_field: int | None
    mask_field: int | None
    mask_is_labels: bool
    requires: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what the user should know of how the samples were read
    # What a sample would be trained without: empty if nothing, and None in an index that does not say.
    misreading: str | None = None

    @property
    def is_version_1(self) -> bool:
        """Whether it is of the version that has no list of requirements."""
        return "requires" not in self.model_fields_set

    @property
    def is_read_in_place(self) -> bool:
        """Whether any sample can be read from the stored file without many others."""
        return self.compression == "none" or self.summary.frames is not None

    @property
    def has_token_arrays(self) -> bool:
        """Whether a kernel can copy ids and masks as they are stored."""
        return self.ids_field is not None and TOKEN_RECORDS not in self.requires


def count_chunks(lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return how many chunks with checksums each sample has. Its last one may be short."""
    return np.where(lengths > LONG_TOKENS, -(-sizes // CHUNK_BYTES), 0)


def encode_index(header: IndexHeader, columns: Mapping[str, np.ndarray]) -> bytes:
    """Return the index file. Columns are as narrow as their values allow, since every node fetches them."""
    narrow = {}
    for name, column in columns.items():
        numbers = as_matrix(column) if column.dtype.names else column
        narrow[name] = numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))))
    return b"".join(INDEX_FORMAT.encode(header.model_dump(), narrow))


def read_header(index: bytes) -> tuple[IndexHeader, str]:
    """Return the header and the digest of an index that was just made."""
    container = Container.from_buffer(INDEX_FORMAT, index)
    return IndexHeader.model_validate(container.meta), container.digest


class IndexFile:
    """An opened index, whose columns are read on demand and checked before any kernel sees them."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self.stored = Container(INDEX_FORMAT, read, size)
        try:
            self.header = IndexHeader.model_validate(self.stored.meta)
        except ValidationError as error:
            raise FormatError("its header is malformed: {loc}: {msg}".format(**error.errors()[0])) from None
        self.digest = self.stored.digest
        check(self.header.summary.samples <= size, "it claims more samples than it has room for")

    def entry(self, name: str) -> ShardEntry:
        return ShardEntry(**dict(self.header.summary), name=name, index_digest=self.digest)

    def column(self, name: str, dtype: Any, ndim: int = 1) -> np.ndarray:
        return self._narrowed(name, self.stored.get(name, None, ndim), dtype)

    @staticmethod
    def _narrowed(name: str, stored: np.ndarray, dtype: Any) -> np.ndarray:
        check(stored.dtype.kind == "u", f"column {name!r} has the wrong type")
        check(stored.max(initial=0) <= np.iinfo(dtype).max, f"column {name!r} is out of range")
        column = stored.astype(dtype, copy=False)
        column.flags.writeable = False
        return column

    def table(self, name: str, row: np.dtype) -> np.ndarray:
        return as_table(self.column(name, row[0], 2), row, name)

    def per_sample(self, name: str, dtype: Any) -> np.ndarray:
        column = self.column(name, dtype)
        check(len(column) == self.header.summary.samples, f"column {name!r} has the wrong length")
        return column

    def runs(self, name: str, total: int) -> np.ndarray:
        offsets = self.column(name, np.int64)
        check(is_offsets(offsets, self.header.summary.samples, total), f"column {name!r} is out of order")
        return offsets

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Return tokens and loss tokens of each sample. A sample's first token never has a loss."""
        lengths, losses = self.per_sample("lengths", np.int32), self.per_sample("loss_tokens", np.int32)
        summary = self.header.summary
        check(((losses >= 0) & (losses <= lengths)).all(), "its lengths are out of range")
        totals = lengths.sum(dtype=np.int64), lengths.max(initial=0)
        check(totals == (summary.tokens, summary.max_length), "its lengths disagree with its totals")
        return lengths, losses

    def places(self) -> np.ndarray | None:
        """Return each sample's place among those of its record; None where every record is one sample."""
        return self.per_sample("places", np.int32) if "places" in self.stored.names else None

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return offsets that cut rows of MEMBER into one run for each sample.

        Only a shard with groups has them.
        """
        table = self.table("sequences", MEMBER)
        offsets = self.runs("sequence_offsets", len(table))
        counts, lengths = np.diff(offsets), table["length"]
        check(counts.all() and len(table) == self.header.summary.sequences, "a sample has no sequence")
        check((np.diff(offsets_of(lengths)[offsets]) == self.lengths()[0]).all(), "its sequences do not fit")
        places = np.repeat(offsets[:-1], counts) + table["place"]
        is_order = (table["place"] < np.repeat(counts, counts)).all() and len(np.unique(places)) == len(table)
        check(is_order and (table["first_loss"] <= lengths).all(), "its sequences are out of order")
        return offsets, table

    def spans(self, kind: MediaKind) -> tuple[np.ndarray, np.ndarray]:
        """Return offsets that cut rows of SPAN into one run for each sample, if the shard holds this kind."""
        table = self.table(kind.plural, SPAN)
        offsets = self.runs(f"{kind.noun}_offsets", len(table))
        lengths, counts, summary = self.lengths()[0], np.diff(offsets), self.header.summary
        totals = summary.span_count(kind), summary.max_spans(kind)
        check((len(table), counts.max(initial=0)) == totals, f"its {kind.plural} disagree with its totals")
        origins = np.repeat(offsets_of(lengths)[:-1], counts)
        starts, ends = origins + table["start"], origins + table["end"]
        is_inside = (starts < ends) & (table["end"] <= np.repeat(lengths, counts))
        check(
            is_inside.all() and (ends[:-1] <= starts[1:]).all(), f"its {kind.plural} do not fit its samples"
        )
        return offsets, table

    def mask_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return offsets and values: for each sample, the tokens where loss turns on, off, on, and so on."""
        edges = self.column("edges", np.int32)
        offsets = self.runs("edge_offsets", len(edges))
        check(not (offsets & 1).any(), "its loss spans are not in pairs")
        return offsets, edges

    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        keys = self.column("keys", np.uint8)
        return self.runs("key_offsets", len(keys)), keys

    def frames(self) -> np.ndarray | None:
        """Return the bounds of the small frames in the tar and in the file, as [2, frames + 1]."""
        summary = self.header.summary
        if summary.frames is None:
            return None
        sizes = self.column("frames", np.int64, 2)
        is_sound = (
            sizes.shape == (summary.frames, 2) and ((sizes > 0) & (sizes <= 2 * SMALL_FRAME_BYTES)).all()
        )
        check(is_sound and self.header.compression == "zstd", "its frames are out of range")
        frames = np.stack([offsets_of(column) for column in sizes.T])
        check(
            frames[0, -1] >= self.header.end and frames[1, -1] == summary.size, "its frames miss some bytes"
        )
        return frames

    def chunk_checksums(self, count: int) -> np.ndarray:
        """Return a writable copy. An index that has none gives zeros, which a reader fills in as it goes."""
        if "chunk_checksums" not in self.stored.names:
            return np.zeros(count, np.uint64)
        checksums = self.column("chunk_checksums", np.uint64)
        check(len(checksums) == count, "column 'chunk_checksums' has the wrong length")
        return checksums.copy()


@contextlib.contextmanager
def index_errors(name: str) -> Iterator[None]:
    """Turn what is wrong with an index into an error that names it."""
    try:
        yield
    except NewerFormatError as error:
        raise NewerDataError(f"The index {name} cannot be read: {error}. Upgrade Streampack.") from None
    except FormatError as error:
        raise ShardError(
            f"The index {name} is damaged or stale: {error}. Rebuild it with `streampack index`."
        ) from None


@contextlib.contextmanager
def reading_index(descriptor: int, name: str, digest: str | None = None) -> Iterator[IndexFile]:
    """Yield the index behind a descriptor, and close the descriptor afterwards."""
    try:
        with index_errors(name):
            size = os.fstat(descriptor).st_size
            file = IndexFile(lambda start, count: os.pread(descriptor, count, start), size)
            check(digest in (None, file.digest), "it is not the one that the dataset was opened with")
            yield file
    finally:
        os.close(descriptor)


def check_spans(starts: np.ndarray, sizes: np.ndarray, end: int, *, may_share: bool) -> None:
    """Check the places of all samples in a tar. With `may_share`, those of one record have the same bytes."""
    check(
        ((sizes > 0) & (sizes <= MAX_SAMPLE_BYTES) & (sizes % BLOCK == 0)).all(), "a sample's size is wrong"
    )
    check(((starts >= 0) & (starts < 1 << 60) & (starts % BLOCK == 0)).all(), "a sample's start is wrong")
    ends = starts + sizes
    apart = starts[1:] >= ends[:-1]
    if may_share:
        apart |= (starts[1:] == starts[:-1]) & (sizes[1:] == sizes[:-1])
    check(apart.all() and (ends <= end).all(), "its samples overlap")


class ShardIndex:
    """All that is needed to read samples. Every offset in it has been checked against its bounds.

    `samples` has a row of SAMPLE for each, and one more. The samples of a plain shard hold only token
    arrays, so that table says all, and `members` is left empty.
    """

    def __init__(self, file: IndexFile) -> None:
        header = self.header = file.header
        self.is_plain = header.has_token_arrays and not header.fields
        self.lengths = file.lengths()[0]
        self.starts = file.per_sample("starts", np.int64)
        self.sizes = file.per_sample("sizes", np.int32)
        self.checksums = file.per_sample("checksums", np.uint64)
        self.members = file.table("members", FILE)
        self.member_offsets = file.runs("member_offsets", len(self.members))
        key_offsets, self.keys = file.keys()
        self.places, self.frames = file.places(), file.frames()
        self.extents = file.table("extents", EXTENT)
        file.mask_edges()  # not kept, but damage to it should not pass unseen
        for kind in header.summary.kinds:
            file.spans(kind)
        self._check_spans()
        self._check_members()
        chunks = offsets_of(count_chunks(self.lengths, self.sizes) * header.has_token_arrays)
        check(chunks[-1] < 1 << 31, "its samples are too large")
        self.chunks = file.chunk_checksums(chunks[-1])
        self.samples = make_table(SAMPLE, len(chunks), key=key_offsets, chunk=chunks)
        self._fill_samples()
        if self.is_plain:
            self.members, self.member_offsets = np.empty(0, FILE), np.empty(0, np.int64)
        kept = self.samples, self.keys, self.chunks, self.members, self.member_offsets, self.extents
        self.nbytes = sum(array.nbytes for array in (*kept, self.places, self.frames) if array is not None)
        self.largest = int(self.sizes.max(initial=0))
        self.addresses = tuple(n for array in kept[:3] for n in (array.ctypes.data, len(array)))
        self.addresses += (0, 0) if self.frames is None else (self.frames.ctypes.data, self.frames.shape[1])

    def key(self, sample: int) -> str:
        start, end = self.samples["key"][sample : sample + 2]
        return self.keys[start:end].tobytes().decode(errors="surrogateescape")

    def _fill_samples(self) -> None:
        """The columns move into the table, and become views of it."""
        rows = self.samples[:-1]
        rows["length"], rows["start"] = self.lengths, self.starts
        rows["size"], rows["checksum"] = self.sizes, self.checksums
        self.lengths, self.starts = rows["length"], rows["start"]
        self.sizes, self.checksums = rows["size"], rows["checksum"]
        if self.header.has_token_arrays:
            owners = np.repeat(np.arange(len(rows)), np.diff(self.member_offsets))
            for name, number in (("ids", self.header.ids_field), ("mask", self.header.mask_field)):
                chosen = np.flatnonzero(self.members["field"] == (-1 if number is None else number))
                files, samples = self.members.take(chosen), owners[chosen]
                rows[name][samples] = files["offset"] + files["skip"]
                rows[f"{name}_width"][samples] = files["type"] & 15

    def _check_spans(self) -> None:
        starts, sizes, extents = self.starts, self.sizes, self.extents
        check_spans(starts, sizes, self.header.end, may_share=self.places is not None)
        ends = starts + sizes
        check(len(extents) > 0, "it has no extents")
        check(is_offsets(extents["first_sample"], len(extents) - 1, len(starts)), "its extents miss samples")
        numbers = as_matrix(extents)
        check(
            (numbers < 1 << 50).all() and (np.diff(numbers, axis=0) >= 0).all(),
            "its extents are out of order",
        )
        owners = np.repeat(np.arange(len(extents) - 1), np.diff(extents["first_sample"]))
        inside = (starts >= extents["raw"][owners]) & (ends <= extents["raw"][owners + 1])
        check(inside.all(), "a sample lies outside its extent")
        if self.header.compression == "zstd-frames":
            for column in ("raw", "stored"):
                check((np.diff(extents[column]) <= MAX_FRAME_BYTES).all(), "a frame is too large")

    def _check_members(self) -> None:
        header = self.header
        field, offset, size, skip, code = (
            self.members[name].astype(np.int64) for name in ("field", "offset", "size", "skip", "type")
        )
        owners = np.repeat(np.arange(len(self.starts)), np.diff(self.member_offsets))
        inside = (field < len(header.names)) & (offset + size <= self.sizes[owners]) & (skip <= size)
        check(inside.all(), "a member lies outside its sample")
        if TOKEN_RECORDS in header.requires:  # no kernel reads its arrays
            return
        lengths = self.lengths[owners].astype(np.int64)
        for number in (header.ids_field, header.mask_field):
            if number is not None:
                rows = field == number
                kind, width = code[rows] >> 4, code[rows] & 15
                whole = (kind >= npy.BOOL) & (kind <= npy.SIGNED) & (width & (width - 1) == 0) & (width > 0)
                if header.mask_is_labels and number == header.mask_field:
                    whole &= width >= 4
                check((whole & ((size - skip)[rows] == lengths[rows] * width)).all(), "its tokens do not fit")
        if header.ids_field is not None:
            with_ids = np.bincount(owners[field == header.ids_field], minlength=len(self.starts))
            check(((with_ids == 1) | (self.lengths == 0)).all(), "a sample has a length but no tokens")
        for number, name in enumerate(header.names):
            if (described := header.fields.get(name)) and described.kind == "token":
                rows, values = field == number, math.prod(described.shape)
                known = values <= MAX_SAMPLE_BYTES // 8 and np.isin(code[rows], npy.CODES).all()
                fits = known and ((size - skip)[rows] == lengths[rows] * values * (code[rows] & 15)).all()
                check(fits, f"field {name!r} does not fit")
