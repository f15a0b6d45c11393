"""A shard's sidecar: a value for each sample in each of some columns, and a digest of each one's content."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.formats.manifest import ColumnKind, ShardSummary, Sidecar

SIDECAR_FORMAT = Format(b"SPCOLMN\0")
_CONTENT = "content"
_KINDS: dict[str, ColumnKind] = {"|b1": "bool", "<i8": "number", "<f4": "number", "<f8": "number"}


class Column(NamedTuple):
    values: np.ndarray  # one for each sample: int64, float32, float64 or bool; for text, codes into `labels`
    labels: tuple[str, ...] | None = None
    missing: np.ndarray | None = None  # true where a sample has no value. `values` is 0 there.

    @property
    def kind(self) -> ColumnKind:
        return "text" if self.labels is not None else _KINDS[self.values.dtype.str]


def absent_column(kind: ColumnKind, samples: int) -> Column:
    """Return the column of a shard in which no sample has a value."""
    values = np.zeros(samples, bool if kind == "bool" else np.int64)
    return Column(values, ("",) if kind == "text" else None, np.ones(samples, bool))


def _arrays(name: str, column: Column) -> dict[str, np.ndarray]:
    arrays = {f"values:{name}": column.values}
    if column.labels is not None:
        arrays[f"values:{name}"] = column.values.astype(np.min_scalar_type(len(column.labels)))
        labels = json.dumps(column.labels, separators=(",", ":")).encode()
        arrays[f"labels:{name}"] = np.frombuffer(labels, np.uint8)
    if column.missing is not None:
        arrays[f"missing:{name}"] = np.packbits(column.missing)
    return arrays


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxh3_64()
    for array in arrays.values():
        digest.update(f"{array.dtype.str} {len(array)} ".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def encode_sidecar(
    shard: ShardSummary, content: np.ndarray | None, columns: Mapping[str, Column], revision: int = 0
) -> tuple[bytes, Sidecar]:
    """Return the file, and what the manifest says of it.

    Of a shard's sidecars, the highest revision is newest.
    """
    arrays = {} if content is None else {_CONTENT: content}
    digests = {}
    for name in sorted(columns):
        column_arrays = _arrays(name, columns[name])
        arrays |= column_arrays
        digests[name] = _digest(column_arrays)
    meta = {"shard": shard.digest, "samples": shard.samples, "revision": revision, "columns": digests}
    data = b"".join(SIDECAR_FORMAT.encode(meta, arrays))
    return data, Sidecar(digest=Container.from_buffer(SIDECAR_FORMAT, data).digest, columns=digests)


class SidecarFile:
    """An opened sidecar of this shard, and of no other. Its columns are read on demand."""

    def __init__(self, container: Container, shard: ShardSummary) -> None:
        self._container, self._samples, meta = container, shard.samples, container.meta
        is_own = (meta.get("shard"), meta.get("samples")) == (shard.digest, shard.samples)
        check(is_own, "it describes other samples")
        is_sound = type(meta.get("revision")) is int and isinstance(meta.get("columns"), dict)
        check(is_sound, "its header is malformed")
        self.digest, self.revision = container.digest, meta["revision"]
        self.column_digests: dict[str, str] = meta["columns"]

    def _per_sample(self, name: str, dtype: type | None = None) -> np.ndarray:
        values = self._container.get(name, dtype)
        check(len(values) == self._samples, f"column {name!r} has the wrong length")
        return values

    def content(self) -> np.ndarray | None:
        """Return None for a shard that came without digests."""
        return self._per_sample(_CONTENT, np.uint64) if _CONTENT in self._container.names else None

    def column(self, name: str) -> Column:
        values, names = self._per_sample(f"values:{name}"), self._container.names
        missing = None
        if f"missing:{name}" in names:
            bits = self._container.get(f"missing:{name}", np.uint8)
            check(len(bits) == -(-self._samples // 8), f"column {name!r} has the wrong length")
            missing = np.unpackbits(bits, count=self._samples).view(bool)
        if f"labels:{name}" not in names:
            check(values.dtype.str in _KINDS, f"column {name!r} has the wrong type")
            return Column(values, None, missing)
        labels = self._labels(name)
        is_codes = values.dtype.kind == "u" and values.max(initial=0) < len(labels)
        check(is_codes, f"column {name!r} is out of range")
        return Column(values.astype(np.int64), labels, missing)

    def _labels(self, name: str) -> tuple[str, ...]:
        data = self._container.get(f"labels:{name}", np.uint8).tobytes()
        try:
            labels = json.loads(data)
        except (ValueError, RecursionError):
            raise FormatError(f"the labels of {name!r} are malformed") from None
        check(isinstance(labels, list) and set(map(type, labels)) <= {str}, f"{name!r} has other than text")
        return tuple(labels)

    def columns(self) -> dict[str, Column]:
        return {name: self.column(name) for name in self.column_digests}
