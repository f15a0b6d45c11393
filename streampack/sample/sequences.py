"""The sequence table: where each sequence lies in a batch."""

import numpy as np

from streampack.base.tables import row_type

# `sample` numbers the samples that were fetched together, or is one of the two values below.
SEQUENCE = row_type(np.int64, "start", "length", "slots", "sample")
FILLER = -1  # a masked dummy sequence
SKIPPED = -2  # a damaged sample, which keeps its room


class SequenceTable:
    """A batch's sequences in the order of their slots, as int64 numpy columns.

    It lives on the host, so nothing that is asked of it waits for the device.
    """

    __slots__ = ("rows",)

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"SequenceTable(start={self.start}, length={self.length}, slots={self.slots})"

    @property
    def start(self) -> np.ndarray:
        """Each sequence's first slot, counted in the flattened batch."""
        return self.rows["start"]

    @property
    def length(self) -> np.ndarray:
        """Its real tokens."""
        return self.rows["length"]

    @property
    def slots(self) -> np.ndarray:
        """Its length with its padding up to the multiple. The empty end of a row is not counted."""
        return self.rows["slots"]

    @property
    def is_real(self) -> np.ndarray:
        """False for filler and for skipped samples."""
        return self.rows["sample"] >= 0

    def real(self) -> "SequenceTable":
        """The sequences that `batch.keys` and `batch.samples()` list, in that order."""
        return SequenceTable(self.rows.compress(self.is_real))
