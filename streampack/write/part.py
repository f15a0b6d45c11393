"""Writing one part of a dataset: shards with their indexes, and a receipt that says it is finished."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import zstandard
from pydantic import BaseModel, ConfigDict
from xxhash import xxh3_128

from streampack.base.checks import check
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, StorageError
from streampack.formats.columns import Scalar, SidecarDraft, encode_sidecar
from streampack.formats.manifest import ColumnKind, ShardEntry, merge_descriptions
from streampack.formats.names import INDEX_SUFFIX, sidecar_name
from streampack.formats.samples.fields import Field
from streampack.formats.samples.record import Sample, sample_keys
from streampack.formats.samples.tokens import TokenRows
from streampack.formats.shared_media import SharingPayload
from streampack.formats.tar.encode import SampleEncoder
from streampack.formats.tar.frames import frame_ends
from streampack.formats.tar.index import IndexHeader, read_header
from streampack.formats.tar.indexer import Indexer
from streampack.formats.tar.scan import parse_chunk
from streampack.media.kinds import recorded_for
from streampack.media.processor import ProcessorInfo
from streampack.storage.files import Storage
from streampack.storage.urls import join

_END_MARKER = bytes(1024)
_ZSTD_LEVEL = 1
_FLUSH_BYTES = 2 << 20  # enough to spread the indexer's cost for each call


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    number: int
    shards: tuple[ShardEntry, ...]  # under their names in the scratch folder
    suffix: str  # of their final names
    fields: dict[str, Field]
    requires: tuple[str, ...] = ()
    columns: dict[str, ColumnKind] = {}
    processor: ProcessorInfo | None = None  # set only if it holds media
    shared: tuple[str, ...] = ()  # the files of media that its samples name
    content_bytes: int = 0  # of its tars, without headers and padding
    info: dict[str, Any]


def unwritable(key: str, fault: object) -> InputError:
    return InputError(f"Sample {key[:200]!r} cannot be written: " + str(fault) + ".")


def receipt_name(number: int) -> str:
    return f"part-{number:06d}.receipt"


class _ShardFile:
    """One shard being written, some megabytes at a time."""

    def __init__(self, url: str, storage: Storage, compress: bool) -> None:
        self.url, self._storage = url, storage
        self.file = contextlib.ExitStack()
        self._append = self.file.enter_context(storage.create(url))
        self._compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True) if compress else None
        self.indexer = Indexer(url, {})
        self._digest = xxh3_128()
        self._frames: list[tuple[int, int]] = []
        self._pending = io.BytesIO()  # written over again, which is cheaper than fresh memory
        self._ends = [0]  # of what is written, and then of each pending sample
        self.size = 0
        self.keys: set[str] = set()

    def add(self, key: str, data: bytes | memoryview) -> None:
        self._pending.write(data)
        self.keys.add(key)
        self.size += len(data)
        self._ends.append(self.size)
        if self.size - self._ends[0] >= _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        data, first = self._pending.getbuffer()[: self._pending.tell()], self._ends[0]
        self.indexer.add(parse_chunk(data, first, f"Shard {self.url}")[0])
        self._digest.update(data)
        self._append(self._compressed(data, self._compressor) if self._compressor else data)
        self._pending.seek(0)
        self._ends = self._ends[-1:]

    @property
    def _stored(self) -> int:
        """The bytes that the file has so far."""
        if not self._compressor:
            return self._ends[0]
        return self._frames[-1][1] if self._frames else 0

    def _compressed(self, data: memoryview, compressor: zstandard.ZstdCompressor) -> bytes:
        first, *sample_ends = self._ends
        ends = list(frame_ends(sample_ends, first))
        bounds = itertools.pairwise([first, *ends])
        frames = [compressor.compress(data[start - first : end - first]) for start, end in bounds]
        _, *stored_ends = itertools.accumulate(map(len, frames), initial=self._stored)
        self._frames += zip(ends, stored_ends, strict=True)
        return b"".join(frames)

    def close(self, name: str, fields: Mapping[str, Field]) -> tuple[ShardEntry, IndexHeader]:
        self._pending.write(_END_MARKER)
        self._ends.append(self.size + len(_END_MARKER))
        self._flush()
        self.file.close()
        index = self.indexer.finish(
            size=self._stored,
            digest=self._digest.hexdigest(),
            end=self.size,
            compression="zstd" if self._compressor else "none",
            frames=self._frames,
            declared=fields,
        )
        self._storage.write(self.url + INDEX_SUFFIX, index)
        header, digest = read_header(index)
        return ShardEntry(**dict(header.summary), name=name, index_digest=digest), header


class PartWriter:
    """Writes into the scratch folder of a `Staging`. A refused record leaves it as it was."""

    def __init__(self, staging_url: str, number: int, storage: Storage, config: PrepareConfig) -> None:
        self._folder, self._number, self._storage, self._config = staging_url, number, storage, config
        self._encoder = SampleEncoder(config.vocab_size, config.pad_values)
        self._declared: dict[str, Field] = {}
        self._shard: _ShardFile | None = None
        self._entries: list[ShardEntry] = []
        self._headers: dict[str, IndexHeader] = {}
        self._draft = SidecarDraft(config.index_columns)
        self._kinds: dict[str, ColumnKind] = {}
        self._sidecars = 0  # of the closed shards, those that have theirs
        self._content_bytes = 0
        self._shared: set[str] = set()
        self._part: Part | None = None
        self._open = True

    def _shard_name(self) -> str:
        return f"part-{self._number:06d}-{len(self._entries):06d}.staged"

    def _refuse_if_stopped(self) -> None:
        if not self._open:
            raise StorageError("This writer is closed, or has failed to write. Start a new one.")

    def write_plain(self, key: str, ids: Any, mask: Any) -> bool:
        """Write ids and a mask alone, the quick way. If anything is not plainly right, it writes nothing."""
        self._refuse_if_stopped()
        data = None if self._has_key(key) else self._encoder.encode_plain(key, ids, mask)
        if data is not None:
            self._add(key, data)
        return data is not None

    def write_rows(self, keys: list[str], rows: TokenRows) -> bool:
        """Do as `write_plain` does, for many samples whose keys are known to be safe and new."""
        self._refuse_if_stopped()
        encoded = self._encoder.encode_rows(keys, rows)
        for key, data in zip(keys, encoded, strict=True) if encoded else ():
            self._add(key, data)
        return encoded is not None

    def write(self, key: str, samples: list[Sample]) -> None:
        """Write all of a record's samples, or none."""
        if (
            len(samples) == 1
            and not (samples[0].fields or samples[0].members)
            and self.write_plain(key, samples[0].ids, samples[0].mask)
        ):
            return
        self._refuse_if_stopped()
        encoded, fields = {}, dict[str, Field]()
        try:
            for sample_key, sample in zip(sample_keys(key, len(samples)), samples, strict=True):
                check(not self._has_key(sample_key), "an earlier sample has this key; give each its own")
                encoded[sample_key] = self._encoder.encode(sample_key, sample, fields)
            for file, field in fields.items():
                same_kind = self._declared.get(file, field).kind == field.kind
                check(same_kind, f"its {file!r} is {field.describe()}, but not in earlier samples")
        except ValueError as error:
            raise unwritable(key, error) from None
        self._declared |= fields
        for value in (value for sample in samples for value in sample.fields.values()):
            if isinstance(value, SharingPayload):
                self._share(value.files)
        for sample_key, data in encoded.items():
            self._add(sample_key, data)

    def _share(self, files: dict[str, bytes]) -> None:
        """Another part may have written the same file, and then it has the same bytes."""
        for name in files.keys() - self._shared:
            if not self._storage.exists(url := join(self._folder, name)):
                self._storage.write(url, files[name])
            self._shared.add(name)

    def annotate(self, digests: Iterable[int], scalars: Iterable[tuple[Scalar, ...]] = ()) -> None:
        """Note what the sidecars hold of the samples that were just written. Call it for all, or for none."""
        self._draft.digests += digests
        if self._config.index_columns:
            self._draft.rows += scalars
        if self._sidecars < len(self._entries):
            self._write_sidecars()

    def _write_sidecars(self) -> None:
        try:
            for at, entry in enumerate(self._entries[self._sidecars :], self._sidecars):
                digests, columns = self._draft.take(entry.samples)
                data, sidecar = encode_sidecar(entry, digests, columns)
                self._storage.write(join(self._folder, sidecar_name(entry.name, sidecar.digest)), data)
                self._entries[at] = entry.model_copy(update={"sidecar": sidecar})
                self._kinds |= {name: column.kind for name, column in columns.items()}
        except BaseException as error:
            self.abort()
            if isinstance(error, InputError):  # it is no one record's fault, so none may be set aside for it
                raise ConfigError(str(error)) from None
            raise
        self._sidecars = len(self._entries)

    def _has_key(self, key: str) -> bool:
        return self._shard is not None and key in self._shard.keys

    def _add(self, key: str, data: bytes | memoryview) -> None:
        shard, config = self._shard, self._config
        try:
            if shard and (
                shard.size + len(data) + len(_END_MARKER) > config.max_shard_bytes
                or len(shard.keys) >= config.max_shard_samples
            ):
                self._close_shard()
            if self._shard is None:
                url = join(self._folder, self._shard_name())
                self._shard = _ShardFile(url, self._storage, bool(config.compress))
            self._shard.add(key, data)
        except BaseException:
            self.abort()  # samples that were accepted may be gone, so this part must never be finished
            raise

    def _close_shard(self) -> None:
        if self._shard:
            entry, header = self._shard.close(self._shard_name(), self._declared)
            self._entries.append(entry)
            self._content_bytes += self._shard.indexer.content_bytes
            self._headers[entry.name], self._shard = header, None

    def close(self, info: dict[str, Any] | None = None, processor: ProcessorInfo | None = None) -> Part:
        if self._part is None:
            self._refuse_if_stopped()
            try:
                self._close_shard()
            finally:
                self.abort()
            if self._draft.digests:
                self._write_sidecars()
            fields, requires = merge_descriptions(self._headers)
            part = Part(
                number=self._number,
                shards=tuple(self._entries),
                suffix=".tar.zst" if self._config.compress else ".tar",
                fields=fields,
                requires=requires,
                columns=self._kinds,
                processor=recorded_for(processor, requires),
                shared=tuple(sorted(self._shared)),
                content_bytes=self._content_bytes,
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
