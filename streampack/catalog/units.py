"""A lazy source's files, cut into *units* by their sizes alone. Each becomes a shard when it is needed.

Saved states rest on how files are cut: never change it.
"""

import dataclasses
import itertools
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.formats.names import is_compressed_name, record_format
from streampack.storage.files import Storage
from streampack.storage.listing import real_url
from streampack.storage.stamps import settled_status
from streampack.storage.urls import absolute, is_local, redact
from streampack.write.inputs.files import Input
from streampack.write.inputs.spans import Span

# A file's first unit is small, so that a run can begin with those of many files. It is half as large in
# Parquet and in a compressed file, where a byte holds more text.
_HEAD_BYTES = 64 << 10
SMALL_BYTES = 2 * _HEAD_BYTES  # such a file is one unit
_UNITS_A_FILE, _MOST_UNIT_BYTES = 16, 2 << 20
_MOST_COMPRESSED_UNITS = 32  # each is reached by unpacking all that comes before it
# Parquet ends in its table of contents, and a compressed file in a checksum.
_TAIL_BYTES = 4096


class RawFile(NamedTuple):
    input: Input
    size: int
    digest: str  # of its name, size and end. It is the same wherever the file lies.
    key: str  # of its shards in the cache. It changes whenever the file is written to.
    modified: int | None  # of a local one

    @classmethod
    def look_at(cls, source: Input, storage: Storage) -> "RawFile":
        """It reads the file's last few bytes, and no others."""
        url, modified = source.url, None
        if is_local(url):
            status = storage.attempt("read", url, lambda: settled_status(absolute(url)))
            size, modified = status.st_size, status.st_mtime_ns
            version = [real_url(absolute(url)), status.st_ino, modified, status.st_ctime_ns]
            with storage.open(url) as file:
                file.seek(max(size - _TAIL_BYTES, 0))
                tail = file.read(_TAIL_BYTES)
        else:
            if (stamp := storage.stamp(url)).size is None:
                raise ConfigError(f"The server of {source.name} tells no size. " + NOT_LAZY)
            size, version = stamp.size, [redact(url), stamp.with_query(url).text]
            tail = storage.read_range(url, max(size - _TAIL_BYTES, 0), size)[0] if size else b""
            source = dataclasses.replace(source, stamp=stamp)
        if source.may_be_token_file or source.described:
            raise ConfigError(f"{source.name} is read together with an index. " + NOT_LAZY)
        digest = _digest([source.short_name, size, sorted(source.excluded_keys), tail])
        return cls(source, size, digest, _digest([digest, version]), modified)

    @property
    def is_compressed(self) -> bool:
        return is_compressed_name(self.input.url)

    def _kind(self, options: PrepareConfig) -> str | None:
        return options.format or record_format(self.input.url)

    def can_be_cut(self, options: PrepareConfig) -> bool:
        kind = self._kind(options)
        is_lines = kind in ("json", "jsonl") or (kind == "text" and options.text_unit == "line")
        return is_lines or (kind == "parquet" and not self.is_compressed)

    def spans(self, options: PrepareConfig) -> list[Span]:
        if self.size <= SMALL_BYTES or not self.can_be_cut(options):
            return [Span(0, self.size, self.size)]
        head = _HEAD_BYTES // 2 if self.is_compressed or self._kind(options) == "parquet" else _HEAD_BYTES
        rest = self.size - head
        count = max(min(rest // _HEAD_BYTES, _UNITS_A_FILE), -(-rest // _MOST_UNIT_BYTES))
        count = min(count, _MOST_COMPRESSED_UNITS) if self.is_compressed else count
        edges = [0, *(head + rest * at // count for at in range(count + 1))]
        return [Span(start, stop, self.size) for start, stop in itertools.pairwise(edges)]

    def check_unchanged(self, storage: Storage) -> None:
        source = self.input
        if source.stamp:
            storage.check_unchanged(source.url, source.stamp)
            return
        status = storage.attempt("read", source.url, lambda: settled_status(absolute(source.url)))
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise InputError(
                f"{source.name} has changed since the run began. Restore it. New records belong in new files."
            )


NOT_LAZY = "Give its source `prepare: {lazy: false}`."


def _digest(values: list[object]) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())[:24]
