"""The result of every packer, and the checks of the lengths and limits that packers are given."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from numbers import Integral
from typing import Any, overload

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


_BINS_SHOWN = 12


class Bins(Sequence[list[int]]):
    """Bins of sample indices. Reads and compares like a list of lists, but is stored as two arrays.

    Bin `i` is `indices[offsets[i]:offsets[i + 1]]`.
    """

    __slots__ = ("indices", "offsets")

    def __init__(self, indices: np.ndarray, offsets: np.ndarray) -> None:
        self.indices = indices
        self.offsets = offsets

    @classmethod
    def from_lists(cls, bins: Iterable[Sequence[int]]) -> "Bins":
        bins = list(bins)
        offsets = np.cumsum([0, *map(len, bins)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(bins), np.int64, offsets[-1]), offsets)

    def tolist(self) -> list[list[int]]:
        indices = self.indices.tolist()
        return [indices[start:end] for start, end in pairwise(self.offsets.tolist())]

    def loads(self, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
        """The sum of `lengths` in each bin."""
        sums = np.zeros(len(self.indices) + 1, np.int64)
        np.cumsum(np.asarray(lengths, np.int64)[self.indices], out=sums[1:])
        edges = sums[self.offsets]
        return edges[1:] - edges[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no bin {index} among {len(self)} bins.")
        index %= len(self)
        return self.indices[self.offsets[index] : self.offsets[index + 1]].tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.tolist())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Bins):
            return np.array_equal(self.offsets, other.offsets) and np.array_equal(self.indices, other.indices)
        return self.tolist() == other if isinstance(other, list) else NotImplemented

    def __repr__(self) -> str:
        shown = ", ".join(map(str, self[:_BINS_SHOWN]))
        more = f", ... {len(self) - _BINS_SHOWN:,} more" if len(self) > _BINS_SHOWN else ""
        return f"Bins([{shown}{more}])"
