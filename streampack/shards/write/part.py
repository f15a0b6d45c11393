"""Writing one part of a dataset: shards with their indexes, and a receipt that says it is finished."""

import contextlib
import dataclasses
import io
import itertools
from collections.abc import Mapping
from typing import Any

import zstandard
from pydantic import BaseModel, ConfigDict
from xxhash import xxh3_128

from streampack.base.container import Container
from streampack.errors import ConfigError, InputError, StorageError
from streampack.sample.fields import Field
from streampack.shards.index import BLOCK_SAMPLES, EXTENT_BYTES, INDEX_FORMAT, INDEX_SUFFIX
from streampack.shards.indexer import Indexer
from streampack.shards.manifest import MAX_SHARD_SAMPLES, ShardEntry
from streampack.shards.tar.scan import parse_chunk
from streampack.shards.write.encode import SampleEncoder
from streampack.storage.files import Storage
from streampack.storage.urls import join

_END_MARKER = bytes(1024)
_ZSTD_LEVEL = 1
_FLUSH_BYTES = 2 << 20  # enough to spread the indexer's cost for each call


@dataclasses.dataclass(frozen=True)
class ShardOptions:
    vocab_size: int | None = None
    max_shard_bytes: int = 256 << 20  # of the tar, headers included; one larger sample gets its own shard
    max_shard_samples: int = 100_000
    compress: str | None = None
    per_sample: tuple[str, ...] = ()
    pad_values: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.compress not in (None, "zstd"):
            raise ConfigError(f"compress is {self.compress!r}; the only choice is 'zstd'.")
        for name in ("vocab_size", "max_shard_bytes", "max_shard_samples"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ConfigError(f"{name} is {value}; it must be 1 or more.")
        if self.max_shard_samples > MAX_SHARD_SAMPLES:
            raise ConfigError(
                f"max_shard_samples is {self.max_shard_samples}; the limit is {MAX_SHARD_SAMPLES:,}."
            )


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    number: int
    shards: tuple[ShardEntry, ...]  # under their names in the scratch folder
    suffix: str  # of their final names
    fields: dict[str, Field]
    info: dict[str, Any]


def receipt_name(number: int) -> str:
    return f"part-{number:06d}.receipt"


class _ShardFile:
    """One shard being written, an extent at a time. Each extent is a zstd frame of its own."""

    def __init__(self, url: str, storage: Storage, compress: bool) -> None:
        self.url, self._storage = url, storage
        self.file = contextlib.ExitStack()
        self._append = self.file.enter_context(storage.create(url))
        self._compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True) if compress else None
        self._indexer = Indexer(url, {})
        self._digest = xxh3_128()
        self._frames: list[tuple[int, int]] = []
        self._pending = io.BytesIO()  # written over again, which is cheaper than fresh memory
        self._extent_ends = [0]  # of what is written, and then of each pending extent
        self._stored = 0
        self.size = 0
        self.keys: set[str] = set()

    def add(self, key: str, data: bytes | memoryview) -> None:
        self._pending.write(data)
        self.keys.add(key)
        self.size += len(data)
        if len(self.keys) % BLOCK_SAMPLES == 0 or self.size - self._extent_ends[-1] >= EXTENT_BYTES:
            self._extent_ends.append(self.size)
            if self.size - self._extent_ends[0] >= _FLUSH_BYTES:
                self._flush()

    def _flush(self) -> None:
        data, first = self._pending.getbuffer()[: self._pending.tell()], self._extent_ends[0]
        self._indexer.add(parse_chunk(data, first, f"Shard {self.url}")[0])
        self._digest.update(data)
        for start, end in itertools.pairwise(self._extent_ends):
            extent = data[start - first : end - first]
            stored = self._compressor.compress(extent) if self._compressor else extent
            self._append(stored)
            self._stored += len(stored)
            self._frames.append((end, self._stored))
        self._pending.seek(0)
        self._extent_ends = self._extent_ends[-1:]

    def close(self, name: str, fields: Mapping[str, Field]) -> ShardEntry:
        self._pending.write(_END_MARKER)
        self._extent_ends.append(self.size + len(_END_MARKER))
        self._flush()
        self.file.close()
        index = self._indexer.finish(
            size=self._stored,
            digest=self._digest.hexdigest(),
            end=self.size,
            compression="zstd" if self._compressor else "none",
            frames=self._frames,
            declared=fields,
        )
        self._storage.write(self.url + INDEX_SUFFIX, index)
        written = Container.from_buffer(INDEX_FORMAT, index)
        return ShardEntry(**written.meta["summary"], name=name, index_digest=written.digest)


class PartWriter:
    """Writes into the scratch folder of a `Staging`. A refused sample leaves it as it was."""

    def __init__(self, staging_url: str, number: int, storage: Storage, options: ShardOptions) -> None:
        self._folder, self._number, self._storage, self._options = staging_url, number, storage, options
        self._encoder = SampleEncoder(options.vocab_size, options.per_sample, options.pad_values)
        self._key_format = f"{number}-%09d" if number else "%09d"
        self._shard: _ShardFile | None = None
        self._entries: list[ShardEntry] = []
        self._count = 0
        self._part: Part | None = None
        self._open = True

    def _shard_name(self) -> str:
        return f"part-{self._number:06d}-{len(self._entries):06d}.staged"

    def _refuse_if_stopped(self) -> None:
        if not self._open:
            raise StorageError("This writer is closed, or has failed to write. Start a new one.")

    def write(self, sample: Mapping[str, Any], default_key: str | None = None) -> None:
        self._refuse_if_stopped()
        key = sample.get("__key__", default_key)
        key = self._key_format % self._count if key is None else str(key)
        shard, options = self._shard, self._options
        try:
            if shard and key in shard.keys:
                raise ValueError("an earlier sample has this key; give each its own")
            data = self._encoder.encode(key, sample)
        except ValueError as error:
            raise InputError(f"Sample {key[:200]!r} cannot be written: {error}.") from None
        try:
            if shard and (
                shard.size + len(data) + len(_END_MARKER) > options.max_shard_bytes
                or len(shard.keys) >= options.max_shard_samples
            ):
                self._close_shard()
            if self._shard is None:
                url = join(self._folder, self._shard_name())
                self._shard = _ShardFile(url, self._storage, bool(options.compress))
            self._shard.add(key, data)
        except BaseException:
            self.abort()  # samples that were accepted may be gone, so this part must never be finished
            raise
        self._count += 1

    def _close_shard(self) -> None:
        if self._shard:
            self._entries.append(self._shard.close(self._shard_name(), self._encoder.fields))
            self._shard = None

    def close(self, info: dict[str, Any] | None = None) -> Part:
        if self._part is None:
            self._refuse_if_stopped()
            try:
                self._close_shard()
            finally:
                self.abort()
            part = Part(
                number=self._number,
                shards=tuple(self._entries),
                suffix=".tar.zst" if self._options.compress else ".tar",
                fields=self._encoder.fields,
                info=info or {},
            )
            self._storage.write(
                join(self._folder, receipt_name(self._number)), part.model_dump_json().encode()
            )
            self._part = part
        return self._part

    def abort(self) -> None:
        """Stop, and delete the shard that is being written."""
        self._open = False
        if shard := self._shard:
            self._shard = None
            shard.file.__exit__(InterruptedError, InterruptedError(), None)
