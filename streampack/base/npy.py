"""Reading and writing the .npy format, without pickles."""

import io
import math
import warnings

import numpy as np

from streampack.base.checks import FormatError, check


def read_array(data: bytes) -> np.ndarray:
    """Any array without pickles in it, as a read-only view. Its size is checked before use."""
    stream = io.BytesIO(data)
    formats = np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            old = formats.read_magic(stream) == (1, 0)
            shape, fortran, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
                stream
            )
        check(not dtype.hasobject, "it holds pickled objects")
        size = len(data) - stream.tell()
        fits = min(shape, default=0) >= 0 and math.prod(shape) * dtype.itemsize == size
        check(fits, f"its header describes {shape} of {dtype} but {size} bytes follow")
        return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # numpy's header parser raises many kinds
        raise FormatError(f"it is not a readable .npy array: {error}") from None


def make_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
