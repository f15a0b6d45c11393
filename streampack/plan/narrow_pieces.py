"""Pieces in a quarter of their room, since every rank holds those of all open chunks: millions of them.

Each column is kept as its values above the least, in as many *planes* of 16 bits as those need. So the
samples 70000, 70002 and 70001 are the plane 0, 2, 1, and a column of equal values has no plane. `loss` and
`slots` count from `length`, which nearly always makes them such columns.
"""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import as_matrix
from streampack.base.jit import kernel, lean_kernel
from streampack.plan.packs import PIECE

_NAMES = PIECE.names or ()
_COLUMNS, _LENGTH = len(_NAMES), _NAMES.index("length")


@kernel
def _narrow(rows: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Returns the planes, and fills in the layout."""
    count = 0
    for column in range(_COLUMNS):
        low, high, relative = 1 << 32, -1 << 32, int(column > _LENGTH)
        for at in range(len(rows)):
            value = rows[at, column] - relative * rows[at, _LENGTH]
            low, high = min(low, value), max(high, value)
        layout[column, 0], layout[column, 1] = low, int(high > low) + int(high - low > 0xFFFF)
        count += layout[column, 1]
    planes, count = np.empty((count, len(rows)), np.uint16), 0
    for column in range(_COLUMNS):
        low, relative = layout[column, 0], int(column > _LENGTH)
        for shift in range(0, 16 * layout[column, 1], 16):
            for at in range(len(rows)):
                planes[count, at] = (rows[at, column] - relative * rows[at, _LENGTH] - low) >> shift
            count += 1
    return planes


@lean_kernel
def _widen(planes: np.ndarray, layout: np.ndarray, first: int, rows: np.ndarray) -> None:
    plane = 0
    for column in range(_COLUMNS):
        low, count, relative = layout[column, 0], layout[column, 1], int(column > _LENGTH)
        for at in range(len(rows)):
            value = low + rows[at, _LENGTH] if relative else low
            if count > 0:
                value += planes[plane, first + at]
            if count > 1:
                value += np.int64(planes[plane + 1, first + at]) << 16
            rows[at, column] = value
        plane += count


class NarrowPieces(NamedTuple):
    planes: np.ndarray
    layout: np.ndarray  # for each column, its least value and its number of planes

    @classmethod
    def of(cls, pieces: np.ndarray) -> "NarrowPieces":
        layout = np.empty((_COLUMNS, 2), np.int64)
        return cls(_narrow(as_matrix(pieces), layout), layout)

    def widen(self, first: int, rows: np.ndarray) -> None:
        """Fill the rows of a table's matrix with the pieces from `first` on."""
        _widen(self.planes, self.layout, first, rows)
