"""The count of what happened to a job's records."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampack.errors import Message, options_in, spell
from streampack.formats.keys import input_of
from streampack.records.shapes.content import Example

_MAX_NAMES = 50


@dataclass
class Tally:
    """Numbers of records. Records read are always those written plus those rejected."""

    written: int = 0
    rejected: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # of the unused columns
    # By the input's number: its samples, tokens and loss tokens.
    by_input: dict[str, list[int]] = field(default_factory=dict)
    # By the input's number, the sum of its records' digests: the same for any copy of it, in any order.
    contents: Counter[str] = field(default_factory=Counter)

    def count(self, example: Example) -> None:
        self.written += 1
        self.shapes[example.shape] += 1
        for note in example.notes:
            self.notes[note] += 1
        self.count_unused(example.unused)

    def count_samples(self, key: str, starts: np.ndarray, tokens: int, mask: np.ndarray | None) -> None:
        """Samples of one input that lie end to end. A first token never has a loss."""
        totals = self.by_input.setdefault(input_of(key), [0, 0, 0])
        totals[0] += len(starts)
        totals[1] += tokens
        totals[2] += (
            tokens - len(starts)
            if mask is None
            else int(np.count_nonzero(mask) - np.count_nonzero(mask[starts]))
        )

    def forget_unused(self, names: Iterable[str]) -> None:
        for name in names:
            self.unused_columns.pop(name, None)
            self.examples.pop(name, None)

    def count_unused(self, unused: Mapping[str, str], records: int = 1) -> None:
        for name, shown in unused.items():
            known = name in self.unused_columns or len(self.unused_columns) < _MAX_NAMES
            self.unused_columns[name if known else "..."] += records
            if known and shown:
                self.examples.setdefault(name, shown)

    def add(self, info: Mapping[str, Any]) -> None:
        """Add what another tally's `as_info` gave."""
        self.written += info["written"]
        self.rejected += info["rejected"]
        self.shapes.update(info["shapes"])
        self.notes.update(notes_in(info))
        self.unused_columns.update(info["unused_columns"])
        self.examples = info.get("examples", {}) | self.examples
        self.contents.update({number: int(total, 16) for number, total in info.get("contents", {}).items()})
        for number, totals in info.get("by_input", {}).items():
            self.by_input[number] = [
                a + b for a, b in zip(self.by_input.get(number, (0, 0, 0)), totals, strict=True)
            ]

    def as_info(self) -> dict[str, Any]:
        notes: Counter[Message] = Counter()
        for note, count in self.notes.items():
            notes[spell(note, "command")] += count
        optional = {
            "examples": self.examples,
            "note_parts": {note: note.to_json() for note in notes if options_in(note)},
        }
        return {
            "records": self.written + self.rejected,
            "written": self.written,
            "rejected": self.rejected,
            "shapes": _in_order(self.shapes),
            "notes": _in_order(notes),
            "unused_columns": _in_order(self.unused_columns),
            "by_input": _in_order(self.by_input),
            "contents": {
                number: f"{total % (1 << 64):016x}" for number, total in sorted(self.contents.items())
            },
        } | {name: _in_order(values) for name, values in optional.items() if values}


def notes_in(info: Mapping[str, Any]) -> dict[str, int]:
    """Return the counts of a stored tally's notes. These are stored as text, with their options beside it."""
    parts = info.get("note_parts", {})
    return {Message.from_json(parts.get(text, [text])): count for text, count in info["notes"].items()}


def _in_order(counts: Mapping[Any, Any]) -> dict[str, Any]:
    return {name.encode(errors="replace").decode(): count for name, count in sorted(counts.items())}
