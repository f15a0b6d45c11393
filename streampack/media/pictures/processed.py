"""Pictures that a family has processed, and their places among a run of tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.container import Container, Format
from streampack.base.tables import as_matrix, as_table, make_table, row_type

Arrays = dict[str, np.ndarray]

PIXELS = "pixel_values"
# Where a picture's first placeholder is, how many it has, and their grid in a family that has one.
PLACE = row_type(np.int64, "token", "placeholders", "rows", "columns")
_FORMAT = Format(b"SPPIXEL\0")  # it only passes from a worker process to its parent


class Processed(NamedTuple):
    """One picture."""

    arrays: Arrays
    placeholders: int
    grid: tuple[int, int] = (0, 0)


@dataclasses.dataclass(frozen=True)
class ProcessedPictures:
    places: np.ndarray  # a row of PLACE for each, in the order of the tokens
    arrays: dict[str, Any]  # those of all pictures, joined
    offsets: Arrays  # which cut them apart again

    @classmethod
    def join(cls, tokens: Sequence[int], pictures: Sequence[Processed]) -> "ProcessedPictures":
        rows, columns = np.array([picture.grid for picture in pictures], np.int64).reshape(-1, 2).T
        counts = [picture.placeholders for picture in pictures]
        names = pictures[0].arrays if pictures else ()
        parts = {name: [picture.arrays[name] for picture in pictures] for name in names}
        return cls(
            make_table(PLACE, len(tokens), token=tokens, placeholders=counts, rows=rows, columns=columns),
            {name: np.concatenate(own) for name, own in parts.items()},
            {name: offsets_of(np.array(list(map(len, own)))) for name, own in parts.items()},
        )

    def within(self, tokens: slice) -> "ProcessedPictures":
        first, end = np.searchsorted(self.places["token"], [tokens.start, tokens.stop]).tolist()
        places = self.places[first:end].copy()
        places["token"] -= tokens.start
        return ProcessedPictures(
            places,
            {name: self.arrays[name][own[first] : own[end]] for name, own in self.offsets.items()},
            {name: own[first : end + 1] - own[first] for name, own in self.offsets.items()},
        )

    def encode(self) -> list[Any]:
        columns = {"places": as_matrix(self.places)}
        for name, array in self.arrays.items():
            columns |= {f"array:{name}": array, f"offsets:{name}": self.offsets[name]}
        return _FORMAT.encode({"names": list(self.arrays)}, columns)

    @classmethod
    def decode(cls, data: Any) -> "ProcessedPictures":
        """Read-only views of the data."""
        columns = Container.from_buffer(_FORMAT, data)
        return cls(
            as_table(columns.get("places", np.int64, 2), PLACE, "places"),
            {name: columns.get(f"array:{name}", ndim=None) for name in columns.meta["names"]},
            {name: columns.get(f"offsets:{name}", np.int64) for name in columns.meta["names"]},
        )
