"""Reading and writing the .npy format, without pickles."""

import io
import math
import warnings
from typing import NamedTuple

import numpy as np

from streampack.base.checks import FormatError, check


class NpyHeader(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    is_fortran: bool
    size: int  # in bytes; the values follow


def read_npy_header(data: bytes) -> NpyHeader:
    """Returns the header that these first bytes of a file hold."""
    stream, formats = io.BytesIO(data), np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_old = formats.read_magic(stream) == (1, 0)
            read = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
            shape, is_fortran, dtype = read(stream)
    except Exception as error:  # numpy's header parser raises many kinds
        raise FormatError(str(error)) from None
    return NpyHeader(dtype, shape, is_fortran, stream.tell())


def read_array(data: bytes) -> np.ndarray:
    """Returns any array without pickles in it, as a read-only view. Its size is checked before use."""
    try:
        dtype, shape, is_fortran, skip = read_npy_header(data)
        check(not dtype.hasobject, "it holds pickled objects")
        size = len(data) - skip
        fits = min(shape, default=0) >= 0 and math.prod(shape) * dtype.itemsize == size
        check(fits, f"its header describes {shape} of {dtype} but {size} bytes follow")
        return np.frombuffer(data, dtype, offset=skip).reshape(shape, order="F" if is_fortran else "C")
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"it is not a readable .npy array: {error}") from None


def make_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
