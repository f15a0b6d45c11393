"""Tables of integers with named columns. They are numpy's structured arrays, which kernels take too."""

from typing import Any

import numpy as np

from streampack.base.checks import check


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
