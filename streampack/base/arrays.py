"""Flat arrays of runs, and tables of integers with named columns, which kernels take too."""

from typing import Any

import numpy as np

from streampack.base.checks import check
from streampack.base.jit import lean_kernel


def row_type(dtype: type, *names: str) -> np.dtype:
    return np.dtype([(name, dtype) for name in names])


def make_table(row: np.dtype, count: int, /, **columns: Any) -> np.ndarray:
    """A table of `count` rows. Columns that are not given hold 0."""
    table = np.zeros(count, row)
    for name, values in columns.items():
        table[name] = values
    return table


def join_tables(row: np.dtype, tables: list[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, which is several times slower on named columns."""
    return np.concatenate([np.empty(0, row[0]), *(table.view(row[0]) for table in tables)]).view(row)


def copy_table(table: np.ndarray) -> np.ndarray:
    """As `table.copy()`, which is several times slower on named columns."""
    return np.ascontiguousarray(table).view(np.uint8).copy().view(table.dtype)


def as_table(matrix: np.ndarray, row: np.dtype, name: str) -> np.ndarray:
    """A stored [rows, columns] matrix as a table. `name` is for the error."""
    check(matrix.shape[1] == len(row.descr), f"{name!r} has the wrong number of columns")
    return np.ascontiguousarray(matrix, row[0]).reshape(-1).view(row)


def as_matrix(table: np.ndarray) -> np.ndarray:
    """A table as the [rows, columns] matrix that is stored or sent."""
    return np.ascontiguousarray(table).view(table.dtype[0]).reshape(len(table), len(table.dtype.descr))


def offsets_of(counts: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def run_sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The sum of each run: [1, 2, 3] and [0, 2, 2, 3] give [3, 0, 3]."""
    if len(values) < 16 * len(offsets):
        totals = offsets_of(values)[offsets]
        return totals[1:] - totals[:-1]
    # That is faster for long runs, but takes no empty one.
    sums, is_used = np.zeros(len(offsets) - 1, np.int64), offsets[1:] > offsets[:-1]
    sums[is_used] = np.add.reduceat(values[: offsets[-1]], offsets[:-1][is_used], dtype=np.int64)
    return sums


def span_indices(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges start..start + count, joined: [5, 0] and [2, 3] give [5, 6, 0, 1, 2]."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


def sorted_with_places(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stable `argsort` of non-negative int64, and the values in that order.

    Numpy sorts several times faster than it finds an order, so the places ride in the values' low bits.
    """
    bits = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + bits > 63:
        return (places := np.argsort(values, kind="stable")), values[places]
    both = values << bits | np.arange(len(values))
    both.sort()
    return both & (1 << bits) - 1, both >> bits


def is_offsets(offsets: np.ndarray, count: int, total: int) -> bool:
    """Whether the array cuts `total` items into `count` runs."""
    return bool(
        offsets.shape == (count + 1,)
        and offsets[0] == 0
        and offsets[-1] == total
        and (offsets[1:] >= offsets[:-1]).all()
    )


@lean_kernel
def count_below(values: np.ndarray, end: int, limit: int) -> int:
    """Return how many of the first `end` values, which rise, lie below the limit.

    It is a binary search with no branch on a value, which for shuffled limits would be hard to predict.
    """
    count, left = 0, end + 1
    while left > 1:
        count += (values[count + left // 2 - 1] < limit) * (left // 2)
        left -= left // 2
    return count


@lean_kernel
def convert(values: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = values[index]


@lean_kernel
def copy_bytes(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray, places: np.ndarray
) -> None:
    for at in range(len(starts)):
        if sizes[at] > 0:
            convert(source[starts[at] : starts[at] + sizes[at]], out[places[at] : places[at] + sizes[at]])
