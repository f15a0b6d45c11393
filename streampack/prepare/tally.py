"""The count of what happened to a job's records."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from streampack.prepare.records.content import Example

_MAX_NAMES = 50


@dataclass
class Tally:
    """Numbers of records. Records read are always those written plus those rejected."""

    written: int = 0
    rejected: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)

    def count(self, example: Example) -> None:
        self.written += 1
        self.shapes[example.shape] += 1
        for note in example.notes:
            self.notes[note] += 1
        for name in example.unused:
            known = name in self.unused_columns or len(self.unused_columns) < _MAX_NAMES
            self.unused_columns[name if known else "..."] += 1

    def add(self, info: Mapping[str, Any]) -> None:
        """Add what another tally's `as_info` gave."""
        self.written += info["written"]
        self.rejected += info["rejected"]
        self.shapes.update(info["shapes"])
        self.notes.update(info["notes"])
        self.unused_columns.update(info["unused_columns"])

    def as_info(self) -> dict[str, Any]:
        return {
            "records": self.written + self.rejected,
            "written": self.written,
            "rejected": self.rejected,
            "shapes": _in_order(self.shapes),
            "notes": _in_order(self.notes),
            "unused_columns": _in_order(self.unused_columns),
        }


def _in_order(counts: Counter[str]) -> dict[str, int]:
    return {name.encode(errors="replace").decode(): count for name, count in sorted(counts.items())}
