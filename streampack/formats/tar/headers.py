"""Tar headers: a compiled parser for USTAR, PAX and GNU, and the WebDataset rules for member names."""

import numpy as np

from streampack.base.arrays import row_type
from streampack.base.jit import kernel, lean_kernel

BLOCK = 512
MAX_SAMPLE_BYTES = 1 << 30
MAX_NAME_BYTES = 4096
MAX_EXTENDED_HEADER_BYTES = 1 << 20

# A file in a tar: the offsets of its first header and of its data, and its name within the buffer of names.
MEMBER = row_type(
    np.int64,
    "header",
    "data",
    "size",
    "name",
    "key_size",
    "name_size",
    "field_hash",
    "key_hash",
    "opens_sample",
)
# Why parsing stopped.
NEEDS_MORE, ENDED, BAD_HEADER, TOO_LARGE, SPARSE = range(5)

_SLASH, _DOT, _UNDERSCORE, _SPACE = b"/._ "
_PAX, _PAX_GLOBAL, _LONG_NAME, _LONG_LINK, _GNU_SPARSE = b"xgLKS"
_PATH_IS = np.frombuffer(b"path=", np.uint8)
_SIZE_IS = np.frombuffer(b"size=", np.uint8)
_SPARSE_IS = np.frombuffer(b"GNU.sparse", np.uint8)
_USTAR = np.frombuffer(b"ustar\0", np.uint8)


@kernel
def matches(raw: np.ndarray, at: int, end: int, text: np.ndarray) -> bool:
    if at + len(text) > end:
        return False
    for index in range(len(text)):  # noqa: SIM110
        if raw[at + index] != text[index]:
            return False
    return True


@kernel
def read_digits(raw: np.ndarray, at: int, end: int, base: int) -> tuple[int, int]:
    """Return the number that starts at `at`, capped at 2**50, and the position after it."""
    value = 0
    while at < end and 48 <= raw[at] < 48 + base:
        value = min(value * base + np.int64(raw[at]) - 48, 1 << 50)  # type: ignore[assignment]
        at += 1
    return value, at


@kernel
def _read_number(raw: np.ndarray, at: int, end: int) -> int:
    """Return an octal or base-256 header field; -1 if it is neither."""
    if raw[at] == 0x80:
        value = 0
        for position in range(at + 1, end):
            value = min(value * 256 + np.int64(raw[position]), 1 << 50)  # type: ignore[assignment]
        return value
    while at < end and raw[at] == _SPACE:
        at += 1
    value, at = read_digits(raw, at, end, np.int64(8))  # type: ignore[arg-type]
    return value if at == end or raw[at] == 0 or raw[at] == _SPACE else -1


@kernel
def _append_text(raw: np.ndarray, at: int, end: int, names: np.ndarray, filled: int) -> int:
    while at < end and raw[at] != 0:
        names[filled] = raw[at]
        filled += 1
        at += 1
    return filled


@kernel
def _read_pax(raw: np.ndarray, at: int, end: int) -> tuple[int, int, int, int]:
    """Return the path's span, the size, and a problem (-1 for none), from records like "13 path=a.txt"."""
    path, path_end, size = -1, -1, -1
    while at < end and raw[at] != 0:
        length, key = read_digits(raw, at, end, np.int64(10))  # type: ignore[arg-type]
        last = at + length - 1
        if last >= end or key >= last or raw[key] != _SPACE or raw[last] != 10:
            return -1, -1, -1, BAD_HEADER
        if matches(raw, key + 1, last, _PATH_IS):
            path, path_end = key + 6, last
        elif matches(raw, key + 1, last, _SIZE_IS):
            size = read_digits(raw, key + 6, last, np.int64(10))[0]  # type: ignore[arg-type]
        elif matches(raw, key + 1, last, _SPARSE_IS):
            return -1, -1, -1, SPARSE
        at = last + 1
    return path, path_end, size, -1


@kernel
def _split_name(names: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Return where the key starts, past any "./", and the dot that ends it: -1 for no sample's file."""
    while end - start > 2 and names[start] == _DOT and names[start + 1] == _SLASH:
        start += 2
    first_slash, base, dot = -1, start, -1
    for position in range(start, end):
        if names[position] == _SLASH:
            first_slash = position if first_slash < 0 else first_slash
            base, dot = position + 1, -1
        elif names[position] == _DOT and dot < 0:
            dot = position
    part_end = end if first_slash < 0 else first_slash
    is_meta = part_end - start >= 4
    for position in (start, start + 1, part_end - 2, part_end - 1):
        is_meta = is_meta and names[position] == _UNDERSCORE
    return start, -1 if is_meta or dot == base else dot


@lean_kernel
def _hash(names: np.ndarray, start: int, end: int) -> int:
    value = 0x4BF29CE484222325
    for position in range(start, end):
        value = (value ^ np.int64(names[position])) * 0x100000001B3  # type: ignore[assignment]
    return value


@kernel
def parse_members(raw: np.ndarray, members: np.ndarray, names: np.ndarray) -> tuple[int, int, int]:
    """Fill in the members that lie whole in `raw`; give their count, where parsing stopped, and why.

    `members` needs a row for each block of `raw`, and `names` as many bytes as `raw`.
    """
    count = filled = at = first_header = 0
    long_name = long_name_end = pax_size = -1
    while at + BLOCK <= len(raw):
        header = raw[at : at + BLOCK]
        total = np.uint32(0)
        for index in range(BLOCK):
            total = np.uint32(total + header[index])
        if total == 0:
            return count, first_header, ENDED if at == first_header else BAD_HEADER
        expected = np.int64(total)
        for index in range(148, 156):
            expected += _SPACE - np.int64(header[index])
        size = _read_number(raw, at + 124, at + 136)
        if size < 0 or _read_number(raw, at + 148, at + 156) != expected:
            return count, at, BAD_HEADER
        kind = header[156]
        extends = kind in (_PAX, _PAX_GLOBAL, _LONG_NAME, _LONG_LINK)
        if kind == _GNU_SPARSE:
            return count, at, SPARSE
        if 49 <= kind <= 54:  # links, devices and folders have no data
            size = 0
        elif pax_size >= 0 and not extends:
            size = pax_size
        if size > (MAX_EXTENDED_HEADER_BYTES if extends else MAX_SAMPLE_BYTES):
            return count, at, TOO_LARGE
        data = at + BLOCK
        after = data + (size + BLOCK - 1) // BLOCK * BLOCK
        if after > len(raw):
            break
        if kind == _PAX:
            long_name, long_name_end, pax_size, problem = _read_pax(raw, data, data + size)
            if problem >= 0:
                return count, at, problem
        elif kind == _LONG_NAME:
            long_name, long_name_end = data, data + size
        if long_name_end - long_name > MAX_NAME_BYTES:
            return count, at, TOO_LARGE
        if kind == 0 or kind == 48 or kind == 55:  # a regular file
            if long_name >= 0:
                end = _append_text(raw, long_name, long_name_end, names, filled)
            else:
                end = filled
                if header[345] != 0 and matches(raw, at + 257, data, _USTAR):
                    end = _append_text(raw, at + 345, at + 500, names, end) + 1
                    names[end - 1] = _SLASH
                end = _append_text(raw, at, at + 100, names, end)
            start, dot = _split_name(names, filled, end)
            if dot >= 0:
                for index in range(dot, end):
                    if 65 <= names[index] <= 90:
                        names[index] += 32
                row = members[count]
                row["header"], row["data"], row["size"] = first_header, data, size
                row["name"], row["key_size"], row["name_size"] = start, dot - start, end - start
                row["field_hash"], row["key_hash"] = _hash(names, dot + 1, end), _hash(names, start, dot)
                row["opens_sample"] = count == 0 or members[count - 1]["key_hash"] != row["key_hash"]
                count += 1
                filled = end
        at = after
        if not extends:
            first_header = at
            long_name = long_name_end = pax_size = -1
    return count, first_header, NEEDS_MORE
