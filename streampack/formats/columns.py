"""A shard's sidecar, with columns to select by and a digest of each sample: building it, and reading it.

It is a container (`base/container.py`) beside its shard, as `NAME.DIGEST.columns`. Its `meta` has the
`shard`'s digest, its `samples`, a `revision` that rises with each change, and the digests of its `columns`.

    content       uint64: the XXH3-64 of each sample's record, as `records/shapes/content.py` spells it. It
                  decides the holdout under `holdout_by: stored`. A shard that came without digests lacks it,
                  and then the index's `checksums` decide.
    values:NAME   int64, float32, float64 or bool; for text, unsigned codes. It is 0 where a value is missing.
    labels:NAME   only for text: the sorted texts, as a JSON list
    missing:NAME  only if some values are missing: a bit for each sample, highest first
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.errors import InputError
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


Scalar = bool | int | float | np.float32 | str | None


def scalar_kind(value: Scalar) -> ColumnKind:
    return "text" if isinstance(value, str) else "bool" if isinstance(value, bool) else "number"


def make_column(name: str, values: Sequence[Scalar]) -> Column | None:
    """Return the column of these values, which are of one kind, or None if all are missing."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    labels = None
    if isinstance(present[0], str):
        labels = tuple(sorted(map(str, set(present))))
        codes: dict[Scalar, int] = {label: code for code, label in enumerate(labels)}
        known = np.array([codes[value] for value in present], np.int64)
    else:
        known = _numbers(name, present)
    if len(present) == len(values):
        return Column(known, labels)
    missing = np.array([value is None for value in values])
    column = Column(np.zeros(len(values), known.dtype), labels, missing)
    column.values[~missing] = known
    return column


def scalars_of(column: Column) -> list[Scalar]:
    """Return what `make_column` makes it from."""
    values: list[Scalar]
    if column.labels is not None:
        values = [column.labels[code] for code in column.values.tolist()]
    else:
        values = list(column.values) if column.values.dtype == np.float32 else column.values.tolist()
    for sample in () if column.missing is None else np.flatnonzero(column.missing).tolist():
        values[sample] = None
    return values


def _numbers(name: str, values: Sequence[Scalar]) -> np.ndarray:
    types = set(map(type, values))
    if types in ({bool}, {int}, {np.float32}):
        return np.array(values, np.int64 if types == {int} else types.pop())
    if len(types) > 1:
        if lost := [value for value in values if isinstance(value, int) and float(value) != value]:
            raise InputError(
                f"The column {name!r} has both fractions and {lost[0]}, which no float holds exactly. Give "
                "it one type throughout."
            )
        # A float32 is widened by its digits, since its 0.7 lies below a float64's.
        values = [float(str(value)) if isinstance(value, np.float32) else value for value in values]
    wide = np.array(values, np.float64)
    return wide.astype(np.float32) if _were_float32(wide) else wide


def _were_float32(values: np.ndarray) -> bool:
    """Whether they came through JSON or Python from float32, which spells its 0.7 as 0.699999988079071."""
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(values.astype(np.float32), values)
    return is_exact and bool((values[np.isfinite(values)] * 1024 % 1).any())  # 0.5 and 3.0 tell nothing


class SidecarDraft:
    """What is known of the samples whose shards have no sidecar yet."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.digests: list[int] = []
        self.rows: list[tuple[Scalar, ...]] = []  # empty where there are no names

    def take(self, samples: int) -> tuple[np.ndarray, dict[str, Column]]:
        """Return the digests and the columns of the first samples, which it then forgets."""
        digests, rows = np.array(self.digests[:samples], np.uint64), self.rows[:samples]
        del self.digests[:samples], self.rows[:samples]
        columns = {name: make_column(name, [row[at] for row in rows]) for at, name in enumerate(self._names)}
        return digests, {name: column for name, column in columns.items() if column}
