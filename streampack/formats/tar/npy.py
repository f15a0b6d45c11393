"""A compiled parser for the usual .npy header. `base/npy.py` reads any other."""

import numpy as np

from streampack.base.jit import kernel
from streampack.formats.tar.headers import matches, read_digits

# A type code is 16 * kind + bytes per value. Code 0 stands for all that the compiled parser leaves.
KINDS = "?buif"
BOOL, UNSIGNED, SIGNED, FLOAT = 1, 2, 3, 4
CODES = [
    16 * kind + width
    for kind, widths in {BOOL: (1,), UNSIGNED: (1, 2, 4, 8), SIGNED: (1, 2, 4, 8), FLOAT: (2, 4, 8)}.items()
    for width in widths
]
_DIMENSION_BITS = 20

_MAGIC = np.frombuffer(b"\x93NUMPY", np.uint8)
_OPENING = np.frombuffer(b"{'descr': '", np.uint8)
_MIDDLE = np.frombuffer(b"', 'fortran_order': False, 'shape': (", np.uint8)
_KIND_LETTERS = np.frombuffer(KINDS.encode(), np.uint8)


def dtype_of(code: int) -> np.dtype:
    return np.dtype(f"<{KINDS[code >> 4]}{code & 15}")


def trailing_shape(packed: int) -> tuple[int, ...]:
    sizes = ((packed >> shift) % (1 << _DIMENSION_BITS) for shift in range(0, 60, _DIMENSION_BITS))
    return tuple(size for size in sizes if size)


@kernel
def parse_header(raw: np.ndarray, start: int, size: int) -> tuple[int, int, int, int]:
    """Return a C-order array's type code, header size, first dimension and up to three more, packed."""
    end = start + size
    if size < 12 or not matches(raw, start, end, _MAGIC) or raw[start + 6] != 1:
        return 0, 0, 0, 0
    skip = 10 + np.int64(raw[start + 8]) + 256 * np.int64(raw[start + 9])
    end = min(end, int(start + skip))
    at = start + 10 + len(_OPENING)
    if skip > size or not matches(raw, start + 10, end, _OPENING) or not matches(raw, at + 3, end, _MIDDLE):
        return 0, 0, 0, 0
    kind, width = 0, np.int64(raw[at + 2]) - 48
    for index in range(1, len(_KIND_LETTERS)):
        if raw[at + 1] == _KIND_LETTERS[index]:
            kind = index
    known = width == 1 if kind == BOOL else width in (2, 4, 8) or (width == 1 and kind != FLOAT)
    if kind == 0 or not known or (raw[at] != 60 and raw[at] != 124):  # "<" or "|"
        return 0, 0, 0, 0
    at += 3 + len(_MIDDLE)
    rows, after = read_digits(raw, at, end, np.int64(10))  # type: ignore[arg-type]
    total, trailing, shift = rows * width, 0, 0
    while after > at and after + 2 < end and raw[after] == 44 and raw[after + 1] == 32:  # ", "
        at = after + 2
        extent, after = read_digits(raw, at, end, np.int64(10))  # type: ignore[arg-type]
        if shift == 60 or total > size or not 0 < extent < 1 << _DIMENSION_BITS:
            return 0, 0, 0, 0
        total, trailing, shift = total * extent, trailing | extent << shift, shift + _DIMENSION_BITS
    if after == at or total != size - skip:
        return 0, 0, 0, 0
    return 16 * kind + width, skip, rows, trailing  # type: ignore[return-value]
