"""Checks that stand between a caller and the compiled loops, which check nothing."""

import struct
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from streampack.errors import ConfigError, PackingError

# Stands for "no limit". Sums of lengths stay below it, so adding two of them cannot overflow.
UNLIMITED = 1 << 61


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """A setting as a plain int, at most UNLIMITED."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ConfigError(f"{name} must be an integer of at least {least}, but is {value!r}.")
    return min(int(value), UNLIMITED)


def optional_limit(name: str, value: Any) -> int:
    return UNLIMITED if value is None else whole_number(name, value)


def as_lengths(lengths: Iterable[int], limit: int = UNLIMITED, limit_name: str = "capacity") -> np.ndarray:
    """Lengths from a list, an array or a tensor as contiguous int64, each between 0 and `limit`."""
    if hasattr(lengths, "cpu"):
        lengths = lengths.cpu()
    try:
        array = np.asarray(lengths if hasattr(lengths, "__array__") else _from_iterable(lengths))
    except (TypeError, ValueError, RuntimeError) as error:
        raise PackingError(f"lengths must be a flat sequence of integers ({error}).") from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise PackingError(
            f"lengths must be a flat sequence of integers, but has shape {array.shape} and type "
            f"{array.dtype}. Pass one token count for each sample."
        )
    if array.size:
        if array.min() < 0:
            raise PackingError(f"Sample {array.argmin()} has the negative length {array.min()}.")
        longest = int(array.max())
        if longest * array.size >= UNLIMITED:
            raise PackingError(f"Sample {array.argmax()} has length {longest}: sums would overflow 64 bits.")
        if longest > limit:
            over = np.flatnonzero(array > limit)
            raise PackingError(
                f"Sample {over[0]} has length {array[over[0]]}, but {limit_name} is {limit} ({len(over)} of "
                f"{array.size} samples are too long). Raise {limit_name} to {longest}, or truncate, split "
                "or drop them first."
            )
    # A read-only array is another type to numba, and would compile every kernel again.
    return np.require(array, np.int64, ["C", "A", "W", "E"])


def _from_iterable(lengths: Iterable[int]) -> np.ndarray:
    """Plain integers are copied several times faster than numpy reads them."""
    items = lengths if isinstance(lengths, list) else list(lengths)
    array = np.empty(len(items), np.int64)
    try:
        struct.Struct(f"{len(items)}q").pack_into(array.data, 0, *items)
    except (struct.error, TypeError):
        return np.asarray(items)
    return array
