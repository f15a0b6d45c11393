"""The result of every packer and allocator."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, overload

import numpy as np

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
