"""One sample as tar bytes, with plain USTAR headers that have no owner and no time.

    KEY.input_ids.npy          uint8, uint16 or int32: the narrowest that holds the vocabulary
    KEY.loss_mask.npy          uint8, 1 where a token trains. It is absent if all do.
    KEY.NAME.npy               a per-token or per-sample array
    KEY.json                   other per-sample values
    KEY.EXTENSION              bytes, such as an image
    KEY.streampack_group.json  how to unfold a group, as `formats/samples/folded.py` describes

Media are described in `media/kind.py`. Only a name over 100 bytes gets a PAX header. A `.tar.zst` is the same
tar as small zstd frames, which `frames.py` describes.
"""

import functools
import itertools
import json
import re
import tarfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.jit import kernel
from streampack.base.npy import make_header
from streampack.formats.samples.fields import Field
from streampack.formats.samples.folded import GROUP_FILE, fold
from streampack.formats.samples.record import RESERVED, RESPONSE_MASK, SEQ_LENGTHS, Sample
from streampack.formats.samples.tokens import MAX_TOKEN_ID, TokenRows, check_ids, to_numpy, token_names
from streampack.formats.tar.headers import BLOCK, MAX_NAME_BYTES, MAX_SAMPLE_BYTES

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
    """Return a file's header and padded data. A name that is too long for USTAR gets a PAX header."""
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
    """Return both headers of an array's member, without its key, size, length and checksum."""
    header = bytearray(file.ljust(_NAME_BYTES, b"\0") + _AFTER_NAME + make_header(dtype, (0,)))
    header[_LENGTH_AT:-1] = b" " * (len(header) - 1 - _LENGTH_AT)
    return np.frombuffer(header, np.uint8)


@functools.cache
def _templates(ids: np.dtype) -> np.ndarray:
    return np.stack([_template(_IDS_FILE, ids), _template(_MASK_FILE, np.dtype("u1"))])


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
    """Write a member's headers and zero its padding, and return the member's size."""
    for at in range(BLOCK + _NPY_BYTES):
        out[at] = template[at]
    checksum = _BLANK_SUM
    for at in range(len(key) + len(_IDS_FILE)):
        out[at] = key[at] if at < len(key) else template[at - len(key)]
        checksum += int(out[at])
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


@kernel
def _put_rows(
    out: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    templates: np.ndarray,
    keys: np.ndarray,
    ids: np.ndarray,
    mask: np.ndarray,
    bounds: np.ndarray,
    limits: tuple[int, int],
) -> np.ndarray:
    """Write each row, in `narrow` if its ids lie below the first limit and else in `wide`. Both view `out`.

    Returns where each row ends, or nothing if an id is not below the second limit.
    """
    ends, at = np.empty(len(keys), np.int64), 0
    for row in range(len(keys)):
        row_ids, row_mask = ids[bounds[row] : bounds[row + 1]], mask[bounds[row] : bounds[row + 1]]
        size = _put_sample(
            out[at:], narrow[at // narrow.itemsize :], templates[0], keys[row], row_ids, row_mask, limits[0]
        )
        if size < 0:
            size = _put_sample(
                out[at:], wide[at // wide.itemsize :], templates[1], keys[row], row_ids, row_mask, limits[1]
            )
        if size < 0:
            return ends[:0]
        ends[row] = at = at + size
    return ends


class TokenMembers:
    """Makes the members that nearly every sample has, ids and mask, in one compiled call.

    Ids take the narrowest type that holds the vocabulary. Without one they keep theirs, up to 4 bytes.
    """

    def __init__(self, vocab_size: int | None) -> None:
        self._limit = vocab_size or MAX_TOKEN_ID + 1
        self._dtype: np.dtype | None = None
        if vocab_size:
            self._dtype = np.dtype("u1" if vocab_size <= 1 << 8 else "u2" if vocab_size <= 1 << 16 else "i4")
        self._out = self._rows_out = np.empty(0, np.uint8)
        self._view, self._room = self._out.data, 0
        self._targets: dict[np.dtype, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def _stored_type(self, dtype: np.dtype) -> np.dtype:
        return self._dtype or (dtype if dtype.itemsize <= 4 else np.dtype(np.int32))

    def encode(self, key: bytes, ids: Any, mask: Any) -> memoryview | None:
        """Return bytes that last until the next call.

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
            target = self._targets[ids.dtype] = self._out, self._out.view(stored), _templates(stored)
        out, typed, templates = target
        size = _put_sample(out, typed, templates, key, ids, mask, self._limit)
        return None if size < 0 else self._view[:size]

    def encode_rows(self, keys: list[str], rows: TokenRows) -> list[memoryview] | None:
        """Return each row's members, or None unless the keys are short and of one length.

        Without a vocabulary, a row's ids take two bytes if they fit.
        """
        names = np.frombuffer("".join(keys).encode(), np.uint8)
        if len(keys[0]) != len(keys[-1]) or len(names) != len(keys) * len(keys[0]) or len(keys[0]) > 40:
            return None
        narrow, wide = self._dtype or np.dtype("u2"), self._dtype or np.dtype("i4")
        limits = self._limit if self._dtype else 1 << 16, self._limit
        if len(self._rows_out) < (size := (5 * len(rows.ids) + 6 * BLOCK * len(keys)) // 8 * 8):
            self._rows_out = np.empty(2 * size, np.uint8)
        out, mask = self._rows_out, _NO_MASK if rows.mask is None else rows.mask
        templates = np.stack([_templates(narrow), _templates(wide)])
        typed = out.view(narrow), out.view(wide)
        ends = _put_rows(
            out, *typed, templates, names.reshape(len(keys), -1), rows.ids, mask, rows.bounds, limits
        )
        view = out.data
        return [view[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])] or None

    def encode_checked(self, key: bytes, ids: np.ndarray, mask: np.ndarray | None) -> bytes:
        """Return the same bytes, for any key, from ids and a mask that are known to be right."""
        data = array_member(key + _IDS_FILE, ids.astype(self._stored_type(ids.dtype), copy=False))
        return (
            data if mask is None else data + array_member(key + _MASK_FILE, mask.astype(np.uint8, copy=False))
        )


_SAFE_KEY = re.compile(r"(?!__[^/]*__/)(?:(?!\.\.?/)[^/\0]+/)*[^./\0]+")
_SAFE_FIELD = re.compile(r"[a-z0-9][a-z0-9_.\-]*")
# As files of their own, these would be taken for a mask and for the borders of a packed row.
_ONLY_IN_JSON = (RESPONSE_MASK, SEQ_LENGTHS)
_TOKEN_FILES = token_names({})


def _json_value(value: Any) -> Any:
    value = to_numpy(value)
    check(isinstance(value, np.ndarray | int | float), f"a {type(value).__name__} cannot be stored as JSON")
    return value.tolist() if isinstance(value, np.ndarray) else value


def _json_bytes(value: Any, owner: str) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, default=_json_value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{owner} cannot be stored: {error}") from None


def _folded(stem: bytes, group: Sample, fields: dict[str, Field]) -> tuple[Sample, list[bytes]]:
    """Return what is stored as any sample's files are, and the members that only a group has."""
    described, arrays = fold(group)
    data, fields[GROUP_FILE] = _json_bytes(described, "its sequences' fields"), Field(kind="sample")
    ids, mask = arrays.pop("input_ids"), arrays.pop("loss_mask")
    members = [array_member(stem + b".loss_mask.npy", mask), member(stem + b"." + GROUP_FILE.encode(), data)]
    return Sample(ids, None, group.fields | arrays, group.per_token), members


def _is_safe(key: str) -> bool:
    return bool(key and "." not in key and "/" not in key and "\0" not in key) or bool(
        _SAFE_KEY.fullmatch(key)
    )


def has_usual_positions(sample: Sample) -> bool:
    """Whether it has `position_ids` that are the ones which batches make, and so need no storing."""
    return "position_ids" in sample.per_token and np.array_equal(
        sample.fields["position_ids"], np.arange(len(sample.ids))
    )


class SampleEncoder:
    def __init__(self, vocab_size: int | None, pads: Mapping[str, float]) -> None:
        self._vocab_size, self._pads = vocab_size, pads
        self._members = TokenMembers(vocab_size)
        self.encode_rows = self._members.encode_rows

    def encode_plain(self, key: str, ids: Any, mask: Any) -> memoryview | None:
        """Return a sample without further fields, valid until the next call; None if anything is unusual."""
        data = self._members.encode(key.encode(), ids, mask) if _is_safe(key) else None
        return data if data is not None and len(data) <= MAX_SAMPLE_BYTES else None

    def encode(self, key: str, sample: Sample, fields: dict[str, Field]) -> bytes:
        """Return the sample's members. `fields` gains the description of each further file."""
        check(_is_safe(key), "readers would cut its key: use no dot in its last part, and no empty part")
        stem, group_members = key.encode(), list[bytes]()
        if sample.members:
            sample, group_members = _folded(stem, sample, fields)
        tokens: bytes | memoryview | None = self._members.encode(stem, sample.ids, sample.mask)
        if tokens is None:
            check(len(sample.ids), "input_ids is empty")
            check_ids(sample.ids, self._vocab_size)
            tokens = self._members.encode_checked(stem, sample.ids, sample.mask)
        data = b"".join([tokens, *group_members, *self._further_members(stem, sample, fields)])
        check(len(data) <= MAX_SAMPLE_BYTES, "it is over the limit of 1 GiB a sample; split it")
        return data

    def _further_members(self, stem: bytes, sample: Sample, fields: dict[str, Field]) -> list[bytes]:
        members: dict[str, bytes] = {}
        record: dict[str, Any] = {}
        for name, value in sample.fields.items():
            check(isinstance(name, str), f"its field name {name!r} is not text")
            if name == "position_ids" and has_usual_positions(sample):
                continue
            check(name not in RESERVED, f"batches make their own {name!r}; give this field another name")
            if (described := self._describe(name, value, name in sample.per_token)) is None:
                record |= value if name == "json" and isinstance(value, dict) else {name: value}
                continue
            file, field = described
            problem = f"field {name!r} becomes a file name: use lower-case letters, digits, '_', '-' and '.'"
            check(_SAFE_FIELD.fullmatch(file), problem)
            check(file not in members, "two of its fields would be stored under one name")
            write = array_member if isinstance(value, np.ndarray) else member
            members[file], fields[file] = write(b"%b.%b" % (stem, file.encode()), value), field
        if record:
            data = _json_bytes(record, f"its fields {sorted(map(str, record))}")
            members["json"], fields["json"] = member(stem + b".json", data), Field(kind="sample")
        return list(members.values())

    def _describe(self, name: str, value: Any, is_per_token: bool) -> tuple[str, Field] | None:
        """Return the file that a field becomes; None if it goes into the sample's JSON."""
        if isinstance(value, bytes | bytearray):
            file = name.lower()
            check(
                file not in ("json", GROUP_FILE) and file not in _TOKEN_FILES, f"{name!r} cannot hold bytes"
            )
            return file, Field(kind="sample" if file.endswith(("npy", "json")) else "bytes")
        file = name if name.endswith(".npy") else name + ".npy"
        if is_per_token:
            pad = self._pads.get(name, 0)
            return file, Field(kind="token", dtype=value.dtype.name, shape=value.shape[1:], pad=pad)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and name not in _ONLY_IN_JSON:
            return file, Field(kind="sample")
        return None
