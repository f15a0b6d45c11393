"""Tar members as the writer makes them: plain USTAR headers with no owner and no time."""

import tarfile
from typing import Any

import numpy as np

from streampack.base.checks import check
from streampack.base.npy import make_header
from streampack.jit import kernel
from streampack.sample.tokens import MAX_TOKEN_ID
from streampack.shards.tar.headers import BLOCK, MAX_NAME_BYTES, MAX_SAMPLE_BYTES

_NAME_BYTES, _NPY_BYTES = 100, 128
_IDS_FILE, _MASK_FILE = b".input_ids.npy", b".loss_mask.npy"
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_AFTER_NAME = _BLANK[_NAME_BYTES:148] + b" " * 8 + _BLANK[156:]
# The sum of a header whose name is empty and whose size is twelve zero bytes.
_BLANK_SUM = sum(_AFTER_NAME) - sum(_BLANK[124:136])
_LENGTH_AT = BLOCK + make_header(np.dtype("u1"), (0,)).index(b"(") + 1
_AFTER_LENGTH = np.frombuffer(b",), }", np.uint8)
_PLAIN_IDS = {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
_PLAIN_MASKS = _PLAIN_IDS | {np.dtype(bool)}
_NO_MASK = np.empty(0, np.uint8)


def member(name: bytes, data: bytes | bytearray) -> bytes:
    """A longer name than USTAR holds gets a PAX header."""
    if len(name) <= _NAME_BYTES:
        size = b"%011o\0" % len(data)
        checksum = b"%06o\0 " % (_BLANK_SUM + sum(name) + sum(size))
        parts = [
            name.ljust(_NAME_BYTES, b"\0"),
            _BLANK[100:124],
            size,
            _BLANK[136:148],
            checksum,
            _BLANK[156:],
        ]
    else:
        check(len(name) < MAX_NAME_BYTES, f"its key and field name are over {MAX_NAME_BYTES} bytes")
        header = tarfile.TarInfo(name.decode())
        header.size = len(data)
        parts = [header.tobuf(tarfile.PAX_FORMAT, "utf-8")]
    return b"".join([*parts, data, bytes(-len(data) % BLOCK)])


def array_member(name: bytes, array: np.ndarray) -> bytes:
    return member(name, make_header(array.dtype, array.shape) + array.tobytes())


def _template(file: bytes, dtype: np.dtype) -> np.ndarray:
    """Both headers of an array's member, with only the end of its name, and no size, length or checksum."""
    header = bytearray(file.ljust(_NAME_BYTES, b"\0") + _AFTER_NAME + make_header(dtype, (0,)))
    header[_LENGTH_AT:-1] = b" " * (len(header) - 1 - _LENGTH_AT)
    return np.frombuffer(header, np.uint8)


@kernel
def _put_octal(out: np.ndarray, value: int) -> int:
    """Fill `out` with the value's digits, and return the sum of their bytes."""
    total = 0
    for at in range(len(out)):
        digit = 48 + (value >> 3 * (len(out) - 1 - at) & 7)
        out[at], total = digit, total + digit
    return total


@kernel
def _put_headers(out: np.ndarray, template: np.ndarray, key: Any, length: int, width: int) -> int:
    """Write a member's headers and zero its padding. Returns the member's size."""
    for at in range(BLOCK + _NPY_BYTES):
        out[at] = template[at]
    checksum = _BLANK_SUM
    for at in range(len(key) + len(_IDS_FILE)):
        out[at] = key[at] if at < len(key) else template[at - len(key)]
        checksum += out[at]
    size = _NPY_BYTES + length * width
    _put_octal(out[148:154], checksum + _put_octal(out[124:135], size))
    out[154] = 0
    end, power = _LENGTH_AT + 1, 10
    while power <= length:
        end, power = end + 1, power * 10
    for at in range(end - 1, _LENGTH_AT - 1, -1):
        out[at], length = 48 + length % 10, length // 10
    for at in range(len(_AFTER_LENGTH)):
        out[end + at] = _AFTER_LENGTH[at]
    padding = out[BLOCK + size : BLOCK + (size + BLOCK - 1) // BLOCK * BLOCK]
    for at in range(len(padding)):
        padding[at] = 0
    return BLOCK + size + len(padding)


@kernel
def _put_values(values: np.ndarray, out: np.ndarray, limit: int) -> bool:
    """Copy the values, and say whether all lie in 0..limit-1."""
    low = high = values[0]
    for index in range(len(values)):
        out[index] = values[index]
        low, high = min(low, values[index]), max(high, values[index])
    return bool(low >= 0 and np.uint64(high) < np.uint64(limit))


@kernel
def _put_sample(
    out: np.ndarray,
    typed: np.ndarray,
    templates: np.ndarray,
    key: Any,
    ids: np.ndarray,
    mask: np.ndarray,
    limit: int,
) -> int:
    """Write both members and return their size, or -1 for a value out of range. `typed` views `out`."""
    first = BLOCK + _NPY_BYTES
    size = _put_headers(out, templates[0], key, len(ids), typed.itemsize)
    if not _put_values(ids, typed[first // typed.itemsize :], limit):
        return -1
    if len(mask):
        if not _put_values(mask, out[size + first :], np.int64(2)):  # type: ignore[arg-type]
            return -1
        size += _put_headers(out[size:], templates[1], key, len(mask), out.itemsize)
    return size


class TokenMembers:
    """Makes the members that nearly every sample has, ids and mask, in one compiled call.

    Ids take the narrowest type that holds the vocabulary. Without one they keep theirs, up to 4 bytes.
    """

    def __init__(self, vocab_size: int | None) -> None:
        self._limit = vocab_size or MAX_TOKEN_ID + 1
        self._dtype: np.dtype | None = None
        if vocab_size:
            self._dtype = np.dtype("u1" if vocab_size <= 1 << 8 else "u2" if vocab_size <= 1 << 16 else "i4")
        self._out = np.empty(0, np.uint8)
        self._view, self._room = self._out.data, 0
        self._targets: dict[np.dtype, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def _stored_type(self, dtype: np.dtype) -> np.dtype:
        return self._dtype or (dtype if dtype.itemsize <= 4 else np.dtype(np.int32))

    def encode(self, key: bytes, ids: Any, mask: Any) -> memoryview | None:
        """Bytes that last until the next call.

        None unless all is plainly right: a short key, and integer arrays of one length and in range.
        """
        if type(ids) is not np.ndarray or ids.ndim != 1 or len(key) > _NAME_BYTES - len(_IDS_FILE):
            return None
        if mask is None:
            mask = _NO_MASK
        elif type(mask) is not np.ndarray or mask.shape != ids.shape or mask.dtype not in _PLAIN_MASKS:
            return None
        if not 0 < len(ids) <= self._room:
            if not 0 < len(ids) < MAX_SAMPLE_BYTES // 8:
                return None
            self._room, self._targets = 2 * len(ids), {}
            self._out = np.empty(8 * self._room + 8 * BLOCK, np.uint8)
            self._view = self._out.data
        if (target := self._targets.get(ids.dtype)) is None:
            if ids.dtype not in _PLAIN_IDS:
                return None
            stored = self._stored_type(ids.dtype)
            templates = np.stack([_template(_IDS_FILE, stored), _template(_MASK_FILE, np.dtype("u1"))])
            target = self._targets[ids.dtype] = self._out, self._out.view(stored), templates
        out, typed, templates = target
        size = _put_sample(out, typed, templates, key, ids, mask, self._limit)
        return None if size < 0 else self._view[:size]

    def encode_checked(self, key: bytes, ids: np.ndarray, mask: np.ndarray | None) -> bytes:
        """The same bytes, for any key, from ids and a mask that are known to be right."""
        data = array_member(key + _IDS_FILE, ids.astype(self._stored_type(ids.dtype), copy=False))
        return (
            data if mask is None else data + array_member(key + _MASK_FILE, mask.astype(np.uint8, copy=False))
        )
