"""Files of ids end to end: datatrove's `.ds`, dolma's and OLMo's `.npy`, and many programs' `.bin`."""

import csv
import dataclasses
import functools
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import span_indices
from streampack.config.schema import NO_EOS
from streampack.errors import ConfigError, Option, ShardError
from streampack.formats.names import companion_urls
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.documents import (
    DocumentIndex,
    Documents,
    FileDescription,
    ScannedIndex,
    UndescribedFileError,
    check_lengths,
    edges_of,
    entry_name,
)
from streampack.formats.tokens.ends import find_documents
from streampack.formats.tokens.headers import HEAD_BYTES, Header, foreign_content, read_header
from streampack.formats.tokens.sense import cannot_be_read, likely_dtype, wrong_width
from streampack.storage.urls import split

_DOCUMENTS_AT_ONCE, _MASK_BYTES_AT_ONCE = 1 << 16, 8 << 20


@dataclasses.dataclass(frozen=True)
class EndsIndex:
    """Datatrove's: where each document ends, as u64."""

    file: ByteFile
    count: int
    tokens: int

    @classmethod
    def open(cls, file: ByteFile) -> "EndsIndex":
        if file.size % 8:
            raise file.fault(f"is cut short, or not datatrove's index: it has {file.size:,} bytes")
        return cls(file, file.size // 8, int(file.array("<u8", file.size - 8, 1)[0]) if file.size else 0)

    def read(self, first: int, end: int, *, thorough: bool = False) -> Documents:
        before = min(first, 1)
        ends = self.file.array("<i8", 8 * (first - before), end - first + before)
        ends = ends if before else np.append(0, ends)
        if ends.min() < 0 or ends.max() > self.tokens:
            raise self.file.fault(f"has an end outside the data, among documents {first:,} to {end - 1:,}")
        check_lengths(lengths := np.diff(ends), first, self.file)
        return Documents(int(ends[0]), lengths)


class FlatFile(NamedTuple):
    dtype: np.dtype
    documents: DocumentIndex
    misreading: str  # what shows that the description does not fit the file, if anything does


def open_flat(data: ByteFile, companions: Mapping[str, ByteFile], description: FileDescription) -> FlatFile:
    index: DocumentIndex
    name, listing = split(data.url)[1], companions.get("index")
    dtype, header, misreading = _declared_dtype(data, companions, description), Header(), ""
    if listing and name.endswith(".ds"):
        index = EndsIndex.open(listing)
        tokens = index.tokens
    else:
        head = data.head(HEAD_BYTES)
        header = read_header(data, head, description)
        dtype = dtype if header.dtype is None else description.check_dtype(header.dtype, data)
        if listing:
            skip = 0 if dtype is None else header.size // dtype.itemsize
            scan = functools.partial(_read_csv, listing, skip)
            index = ScannedIndex(data, entry_name([listing], skip), scan)
            tokens = index.metadata["tokens"]
        else:
            dtype, index, misreading = _open_unindexed(data, head, header, dtype, description)
            tokens = (data.size - header.size) // dtype.itemsize
    if dtype is None:
        dtype = np.dtype("<u4" if data.size > 2 * tokens else "<u2")  # both writers have only these
    if listing and data.size != header.size + tokens * dtype.itemsize:
        raise data.fault(
            f"has {data.size:,} bytes, but its index describes {tokens:,} tokens",
            f"It is cut short, {listing.name} belongs to another file, or the source needs another "
            + Option("dtype")
            + ".",
        )
    if mask := companions.get("mask"):
        if mask.size != tokens:
            raise mask.fault(
                f"has {mask.size:,} bytes for the {tokens:,} tokens of {name}", "Copy both again."
            )
        entry = entry_name([data, *companions.values()], dtype.name, *description.borders)
        index = ScannedIndex(
            data, entry, functools.partial(_add_masks, index, mask, header.size // dtype.itemsize)
        )
    return FlatFile(dtype, index, misreading)


def _open_unindexed(
    data: ByteFile, head: bytes, header: Header, dtype: np.dtype | None, description: FileDescription
) -> FlatFile:
    """A file that is not what it is said to be still opens if it can, since a saved state may count on it."""
    foreign = "" if header.size else foreign_content(data, head)
    misreading = foreign
    if not (foreign or header.size or dtype is None):
        misreading = wrong_width(head, dtype, data.size, description.vocab_size)
    try:
        if dtype is None or description.eos_token_id is None:
            raise _undescribed(data, head, dtype, description)
        if data.size % dtype.itemsize:
            raise data.fault(f"is cut short, or not {dtype.name}: it has {data.size:,} bytes")
        scan = functools.partial(find_documents, data, dtype, header, description)
        entry = entry_name([data], dtype.name, *description.borders, *header.marks)
        return FlatFile(dtype, ScannedIndex(data, entry, scan), misreading)
    except (ConfigError, ShardError):
        if not misreading:
            raise
        raise (ShardError if foreign else ConfigError)(cannot_be_read(data, misreading)) from None


def _undescribed(
    data: ByteFile, head: bytes, dtype: np.dtype | None, description: FileDescription
) -> UndescribedFileError:
    missing, without_ends = {}, ""
    if dtype is None:
        likely = likely_dtype(head, np.dtype("<u2"), data.size)
        missing["what type its ids have"] = Option("dtype", likely.name, is_example=True)
    if description.eos_token_id is None:
        missing["where its documents end"] = Option("eos_token_id", 50256, is_example=True)
        without_ends = (
            " A file that is all one document has " + Option("eos_token_id", NO_EOS, is_example=True) + "."
        )
    first, *others = missing.values()
    return UndescribedFileError(
        f"{data.name} has no {split(companion_urls(data.url)['index'])[1]} beside it, and does not say "
        f"{' or '.join(missing)}. Restore that index, or describe the source, as in "
        + (first + " and " + others[0] if others else first)
        + ". `streampack index` can record that for all later uses."
        + without_ends
    )


def _declared_dtype(
    data: ByteFile, companions: Mapping[str, ByteFile], description: FileDescription
) -> np.dtype | None:
    """Return the type that datatrove's metadata gives, or else the one that the user has named."""
    metadata = companions.get("metadata")
    first, count, *_ = [*(metadata.head(1 << 16) if metadata else b"").splitlines(), b"", b""]
    _, mark, width = first.rpartition(b"|")
    if not (metadata and mark):  # before datatrove had wider ids, it gave no width
        return np.dtype(description.dtype) if description.dtype else None
    if width not in (b"2", b"4") or not count.isdigit() or len(count) > 18:
        raise metadata.fault("does not give 2 or 4 bytes a token, and then their count")
    if data.size != int(count) * int(width):
        raise data.fault(
            f"has {data.size:,} bytes, but {metadata.name} describes {int(count) * int(width):,}"
        )
    return description.check_dtype(np.dtype(f"<u{int(width)}"), metadata)


def _read_csv(listing: ByteFile, skip: int, metadata: dict[str, Any]) -> Iterator[Documents]:
    """Yield the documents of dolma's index, in which each row begins with a start and an end."""
    done = place = 0
    with listing.storage.open(listing.url) as stored:
        rows = csv.reader(io.TextIOWrapper(gzip.GzipFile(fileobj=stored), errors="replace", newline=""))
        while True:
            try:
                some = itertools.islice(filter(None, rows), _DOCUMENTS_AT_ONCE)
                spans = np.array([(int(row[0]), int(row[1])) for row in some], np.int64)
            except (ValueError, IndexError, OverflowError, csv.Error, gzip.BadGzipFile, EOFError, zlib.error):
                raise listing.fault(
                    f"is cut short, or not dolma's list of starts and ends, near line {rows.line_num:,}"
                ) from None
            if not len(spans):
                break
            if (wrong := (spans[:, 0] != np.append(place, spans[:-1, 1])) | (spans[:, 1] < 0)).any():
                raise listing.fault(f"has a gap or an overlap at document {done + wrong.argmax():,}")
            check_lengths(lengths := spans[:, 1] - spans[:, 0], done, listing)
            yield Documents(skip + place, lengths)
            done, place = done + len(spans), int(spans[-1, 1])
    listing.check_unchanged()
    metadata["tokens"] = place


def _add_masks(index: DocumentIndex, file: ByteFile, skip: int, _: dict[str, Any]) -> Iterator[Documents]:
    for first in range(0, index.count, _DOCUMENTS_AT_ONCE):
        documents = index.read(first, min(first + _DOCUMENTS_AT_ONCE, index.count))
        places = documents.starts()
        cuts = np.flatnonzero(np.diff((places - places[0]) // _MASK_BYTES_AT_ONCE, prepend=-1)).tolist()
        for low, high in itertools.pairwise([*cuts, len(documents.lengths)]):
            starts, lengths = places[low:high], documents.lengths[low:high]
            start, end = int(starts[0]), int(starts[-1] + lengths[-1])
            mask = np.frombuffer(file.read(start - skip, end - start), np.uint8)
            if mask.max(initial=0) > 1:
                raise file.fault(f"has a value other than 0 and 1, at byte {start - skip + mask.argmax():,}")
            if len(mask) > lengths.sum():  # padding lies between the documents
                mask = mask[span_indices(starts - start, lengths)]
            yield Documents(start, lengths, starts, edges_of(mask.view(bool), lengths))
