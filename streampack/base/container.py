"""A versioned, checksummed container of named arrays. Indexes and compact batches are stored in it.

magic (8 bytes) | version (u32) | header size (u32) | XXH3-64 of the header (u64) | header | columns

Every file is written in one version, and all earlier versions are read. Content that an older reader may
ignore is simply added. Content that it would misread has a name, which the file lists under `requires`.

Numbers are little-endian. The header's checksum is also the file's digest. The header is JSON of at most
4 MiB, with `meta`, and with `columns` as a list of name, dtype, shape and XXH3-64. The columns follow in that
order. Each is padded to 8 bytes, and its checksum includes the padding. A column whose name ends in `offsets`
holds the boundaries that cut another column into one run for each sample.

Indexes, sidecars, checksums of token files, reference log-probs and manifests all have `VERSION`. Version 1
has the layout of version 2, without requirements. A file with an unknown version or requirement is refused,
and `streampack index` leaves it alone.
"""

import json
import math
import struct
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from streampack.base.checks import FormatError, check

VERSION = 2


class NewerFormatError(FormatError):
    """A later release wrote the data, so it must not be rebuilt as if it were damaged."""


def check_version(version: Any) -> None:
    check(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > VERSION:
        raise NewerFormatError(f"it has format version {version}, and this release reads up to {VERSION}")


def check_requirements(requires: Any, known: Collection[str]) -> None:
    is_names = isinstance(requires, list | tuple) and all(isinstance(name, str) for name in requires)
    check(is_names, "its list of requirements is malformed")
    if unknown := sorted(set(requires) - set(known)):
        raise NewerFormatError(f"it requires {unknown[0][:80]!r}, which this release does not know")


MAX_HEADER_BYTES = 4 << 20
_PREFIX = struct.Struct("<8sIIQ")
PREFIX_BYTES = _PREFIX.size
_DTYPES = {"|b1", "|u1", "|i1", *(f"<{kind}{size}" for kind in "uif" for size in (2, 4, 8))}


def digest_in_prefix(prefix: bytes) -> str:
    """Return the digest that a container's first PREFIX_BYTES claim."""
    check(len(prefix) == PREFIX_BYTES, "it is cut short")
    return f"{_PREFIX.unpack(prefix)[-1]:016x}"


@dataclass(frozen=True)
class Format:
    magic: bytes
    features: tuple[str, ...] = ()  # what `meta["requires"]` may name

    def encode(self, meta: Mapping[str, Any], columns: Mapping[str, np.ndarray]) -> list[Any]:
        """Return buffers that make the file when joined. Each column is padded to 8 bytes."""
        entries, buffers = [], []
        for name, column in columns.items():
            data = np.ascontiguousarray(column).reshape(-1).view(np.uint8).data
            padding = bytes(-len(data) % 8)
            checksum = xxh3_64(data)
            checksum.update(padding)
            entries.append([name, column.dtype.str, column.shape, checksum.hexdigest()])
            buffers += [data, padding]
        header = json.dumps({"meta": meta, "columns": entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        prefix = _PREFIX.pack(self.magic, VERSION, len(header), xxh3_64_intdigest(header))
        return [prefix + header, *buffers]


class Container:
    """An opened container. A column is read, and checked, only when it is asked for."""

    def __init__(self, kind: Format, read: Callable[[int, int], Any], size: int) -> None:
        check(size >= _PREFIX.size, "it is cut short")
        magic, version, header_size, checksum = _PREFIX.unpack(read(0, _PREFIX.size))
        check(magic == kind.magic, "it does not start with the right bytes")
        check_version(version)
        check(header_size <= min(MAX_HEADER_BYTES, size - _PREFIX.size), "its header is cut or too large")
        header = bytes(read(_PREFIX.size, header_size))
        check(xxh3_64_intdigest(header) == checksum, "its header fails its checksum")
        self.digest = f"{checksum:016x}"  # covers all columns, through their checksums
        self._read = read
        self._places: dict[str, tuple[np.dtype, tuple[int, ...], int, int, str]] = {}
        offset = _PREFIX.size + header_size
        try:
            parsed = json.loads(header)
            self.meta: dict[str, Any] = dict(parsed["meta"])
            for name, dtype, shape, digest in parsed["columns"]:
                check(dtype in _DTYPES, "unknown type")
                check(
                    1 <= len(shape) <= 8 and all(type(n) is int and 0 <= n < 1 << 40 for n in shape), "shape"
                )
                check(math.prod(max(n, 1) for n in shape) < 1 << 48, "shape")
                length = math.prod(shape) * np.dtype(dtype).itemsize
                length += -length % 8
                self._places[name] = np.dtype(dtype), tuple(shape), offset, length, digest
                offset += length
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FormatError(f"its header is malformed ({error})") from None
        check(offset == size, f"it has {size} bytes where its header describes {offset}")
        check_requirements(self.meta.get("requires", ()), kind.features)

    @property
    def names(self) -> list[str]:
        """Its columns. A reader looks here for optional ones, and passes over those that are unknown."""
        return list(self._places)

    @classmethod
    def from_buffer(cls, kind: Format, data: Any) -> "Container":
        view = memoryview(data).toreadonly()
        return cls(kind, lambda start, size: view[start : start + size], len(view))

    def place(self, name: str) -> tuple[np.dtype, tuple[int, ...], int]:
        """Return a column's type, its shape and the offset of its first byte."""
        check(name in self._places, f"it has no column {name!r}")
        return self._places[name][:3]

    def holds(self, name: str, values: np.ndarray) -> bool:
        """Return whether a column has these values, by its checksum and without reading it."""
        dtype, shape, _ = self.place(name)
        stored = values.astype(dtype)
        checksum = xxh3_64(stored.tobytes() + bytes(-stored.nbytes % 8)).hexdigest()
        return values.shape == shape and checksum == self._places[name][-1] and np.array_equal(stored, values)

    def get(self, name: str, dtype: Any = None, ndim: int | None = 1) -> np.ndarray:
        """A read-only column that has the given type and number of dimensions; None allows any."""
        check(name in self._places, f"it has no column {name!r}")
        stored_dtype, shape, offset, length, digest = self._places[name]
        fits = (dtype is None or stored_dtype == dtype) and ndim in (None, len(shape))
        check(fits, f"column {name!r} has the wrong type")
        data = self._read(offset, length)
        check(
            len(data) == length and xxh3_64(data).hexdigest() == digest, f"column {name!r} fails its checksum"
        )
        return np.frombuffer(data, stored_dtype, math.prod(shape)).reshape(shape)
