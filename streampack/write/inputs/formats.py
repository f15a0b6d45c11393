"""Open an input, undo its compression, work out its format, and stream its records."""

import codecs
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, get_args

from streampack.base.text import EncodingError, text_blocks
from streampack.config.prepare import FileFormat, PrepareConfig
from streampack.errors import ConfigError, InputError, Option, ShardError
from streampack.formats.names import FORMAT_OF_EXTENSION
from streampack.formats.other_formats import (
    OtherFormat,
    format_by_content,
    format_by_extension,
)
from streampack.formats.tokens.documents import FileDescription, UndescribedFileError
from streampack.formats.tokens.token_file import TokenFile
from streampack.records.record import ExpectedRecords, FileFaultError, Record
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.urls import absolute
from streampack.write.inputs.arrow_values import ColumnUse
from streampack.write.inputs.files import STDIN, Input
from streampack.write.inputs.read_binary import (
    ARROW_FILE_MAGIC,
    arrow_records,
    dataset_batches,
    read_arrow,
    read_tar,
    read_token_file,
)
from streampack.write.inputs.read_loaders import read_loader_shard
from streampack.write.inputs.read_table import read_table
from streampack.write.inputs.read_text import has_json_lines, read_json, read_text
from streampack.write.inputs.read_wet import WARC_START, read_wet
from streampack.write.inputs.spans import Span, lines_in, open_seekable

_HEAD_BYTES = 1 << 16
_MAGIC = {b"PAR1\x15": "parquet", ARROW_FILE_MAGIC + b"\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LOOKS_LIKE_JSON_BYTES = re.compile(_LOOKS_LIKE_JSON.pattern.encode())


class _WholeReads(io.RawIOBase):
    """Fills every read, so that a look at the start of a slow pipe sees as much as one at a file."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        view, filled = memoryview(target), 0
        while filled < len(view) and (count := self._stream.readinto(view[filled:])):
            filled += count
        return filled


class InputReader:
    """Reads inputs one after another. `bytes_read` counts them as stored, for a progress bar.

    Once a span has given a record, `passed_over` is the number of rows before it, or of bytes before lines.
    """

    def __init__(
        self,
        storage: Storage,
        config: PrepareConfig,
        wanted: ExpectedRecords,
        remarks: list[str],
        token_file_options: FileDescription | None = None,
    ) -> None:
        self._token_file_options = token_file_options or FileDescription()
        self._storage, self._config, self._wanted, self._remarks = storage, config, wanted, remarks
        self._column_use = ColumnUse.of(config)
        self._finished_bytes = self.passed_over = 0
        self._stream: UnpackedStream | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._stream.stored_size if self._stream else 0)

    def read(self, source: Input) -> Iterator[Record]:
        if source.dataset is not None:
            try:
                yield from arrow_records(dataset_batches(source.dataset), self._column_use)
            except FileFaultError as error:
                raise InputError(f"{source.name}, " + str(error)) from None
            return
        if source.described:
            yield from read_loader_shard(
                source.described, self._storage, self._config, self._token_file_options
            )
            self._finished_bytes += source.size or 0
            return
        if source.may_be_token_file and self._config.format is None:
            try:
                file = TokenFile.open(absolute(source.url), self._storage, self._token_file_options)
                if file.misreading:
                    raise ShardError(file.misreading)
                yield from read_token_file(file)
            except (ShardError, UndescribedFileError) as error:
                if not holds_other_records(source, self._storage):
                    raise InputError(str(error)) from None
            else:
                self._finished_bytes += source.size or 0
                return
        remarks: list[str] = []
        opened = (
            contextlib.nullcontext(sys.stdin.buffer)
            if source.url == STDIN
            else open_seekable(source.url, source.stamp, self._storage)
            if source.span
            else self._storage.open(source.url)
        )
        with opened as stored:
            try:
                self._stream = UnpackedStream(stored, f"The input {source.name}")
                yield from self._records(source, stored, self._stream, remarks)
            except FileFaultError as error:
                raise InputError(f"{source.name}, " + str(error)) from None
            except ConfigError as error:
                raise ConfigError(f"{source.name}, " + str(error)) from None
            except ShardError as error:
                raise InputError(str(error)) from None
            except EncodingError as error:
                example = Option("prepare.encoding", "cp1252", is_example=True)
                raise InputError(
                    f"{source.name}, {error}. Save the file as UTF-8, or name its encoding, as in "
                    + example
                    + "."
                ) from None
        self._finished_bytes, self._stream = self._finished_bytes + (source.size or 0), None
        self._remarks += [f"{source.name}: " + remark for remark in remarks[:3]]

    def _records(
        self, source: Input, stored: BinaryIO, unpacked: UnpackedStream, remarks: list[str]
    ) -> Iterator[Record]:
        stream = io.BufferedReader(_WholeReads(unpacked), _HEAD_BYTES)
        head = stream.peek(_HEAD_BYTES)
        kind = _by_content(head)
        if kind is None:
            kind = self._config.format or FORMAT_OF_EXTENSION.get(source.extension)
            if other := _other_format(head, source.extension, kind):
                raise InputError(f"{source.name} is {other.name}. {other.fix}")
        if span := source.span:
            is_compressed = unpacked.compression != "none"
            if kind == "parquet" and not is_compressed:
                return self._rows_of(span, stored, head)
            if self._has_lines(kind, head):
                return self._lines_of(span, stream if is_compressed else stored, kind, head, is_compressed)
            if span.start:
                return iter(())
        if kind == "wet":
            return read_wet(stream)
        if kind == "tar":
            return read_tar(stream, source.name, source.excluded_keys)
        if kind in ("parquet", "arrow"):
            path = absolute(source.url) if source.size and unpacked.compression == "none" else None
            return read_arrow(stream, head, path, parquet=kind == "parquet", use=self._column_use)

        blocks = text_blocks(stream, self._config.encoding)
        start = next(blocks, "")
        if start.count("\0") > len(start) // 8:
            example = Option("prepare.encoding", "utf-16-le", is_example=True)
            raise InputError(
                f"{source.name} is full of zero bytes, so it is not {self._config.encoding} text. If it is "
                "text, name its encoding, as in " + example + "."
            )
        text = chain([start] if start else [], blocks)
        if self._is_json(kind, start):
            return read_json(text, start, self._wanted.is_message)
        if kind in ("csv", "tsv"):
            return read_table(
                text, start, "," if kind == "csv" else "\t", self._wanted, remarks, self._config.quoting
            )
        if kind == "text":
            return read_text(text, self._config.text_unit)
        formats = ", ".join(get_args(FileFormat))
        raise InputError(
            f"The format of {source.name} is not clear. Name it with "
            + Option("prepare.format")
            + f": one of {formats}."
        )

    def _rows_of(self, span: Span, file: BinaryIO, head: bytes) -> Iterator[Record]:
        def choose_rows(total: int) -> range:
            self.passed_over = span.rows(total).start
            return span.rows(total)

        return read_arrow(file, head, file, parquet=True, use=self._column_use, choose_rows=choose_rows)

    def _has_lines(self, kind: str | None, head: bytes) -> bool:
        """Whether each line is a record, and the file is UTF-8, in which a line break is one byte."""
        if b"\0" in head or codecs.lookup(self._config.encoding).name != "utf-8":
            return False
        if self._is_json(kind, start := _as_text(head)):
            return has_json_lines(start)
        return kind == "text" and self._config.text_unit == "line"

    def _is_json(self, kind: str | None, start: str) -> bool:
        is_guessed = self._config.format is None and (
            _LOOKS_LIKE_JSON.match(start) or not (kind or start.strip())
        )
        return bool(is_guessed) or kind in ("json", "jsonl")

    def _lines_of(
        self, span: Span, stream: Any, kind: str | None, head: bytes, is_compressed: bool
    ) -> Iterator[Record]:
        wanted = span.text(is_compressed=is_compressed)
        position = 0 if is_compressed else stream.seek(0 if span.counts_lines else max(wanted.start - 1, 0))
        self.passed_over = wanted.start
        text = text_blocks(lines_in(stream, position, wanted, keep_numbers=span.counts_lines))
        is_json = self._is_json(kind, start := _as_text(head))
        records = read_json(text, start, self._wanted.is_message) if is_json else read_text(text, "line")
        if span.counts_lines or not wanted.start:
            return records
        return (each._replace(place=f"{each.place} after byte {wanted.start}") for each in records)


def _as_text(head: bytes) -> str:
    return head.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _other_format(head: bytes, extension: str, expected: str | None) -> OtherFormat | None:
    """Return what a file is that no reader takes. Its extension counts only if nothing else speaks."""
    if other := format_by_content(head, expects_text=expected == "text"):
        return other
    return None if expected or _LOOKS_LIKE_JSON_BYTES.match(head) else format_by_extension(extension)


def _by_content(head: bytes) -> str | None:
    if WARC_START.match(head):
        return "wet"
    is_tar = head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]
    return "tar" if is_tar else next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)


def holds_other_records(source: Input, storage: Storage) -> bool:
    """Whether a file that is named like a token file shows by its content that it is something else."""
    try:
        with storage.open(source.url) as stored:
            head = io.BufferedReader(_WholeReads(UnpackedStream(stored, source.name))).read(1024)
    except (ShardError, MissingFileError):
        return False
    if _by_content(head):
        return True
    try:
        return bool(_LOOKS_LIKE_JSON.match(next(text_blocks(io.BytesIO(head)), "")))
    except EncodingError:  # JSON in another encoding must be refused as that, and not be read as ids
        return bool(_LOOKS_LIKE_JSON_BYTES.match(head))
