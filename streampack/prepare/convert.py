"""From examples to samples, and the count of what happened to them."""

import datetime
import decimal
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from streampack.errors import ConfigError, InputError
from streampack.prepare.records.content import Example, Tokens
from streampack.prepare.tokens.tokenizer import Tokenizer

# Enough work to keep the tokenizer's threads busy, and little enough to keep its memory small.
BATCH_EXAMPLES = 256
BATCH_SIZE = 1 << 20
_MAX_NAMES = 50

Outcome = dict[str, Any] | InputError


def make_samples(examples: Sequence[Example], tokenizer: Tokenizer | None) -> list[Outcome]:
    """For each example, a sample without its key, or the reason why there is none."""
    texts = [example for example in examples if not isinstance(example.content, Tokens)]
    if texts and tokenizer is None:
        raise ConfigError(
            f"Records of the shape {texts[0].shape!r} need a tokenizer. Pass --tokenizer (tokenizer=) with a "
            "model's name or folder, or 'bytes' for the built-in one."
        )
    encoded = iter(tokenizer.encode(texts) if tokenizer and texts else ())
    samples: list[Outcome] = []
    for example in examples:
        fields = example.content.fields if isinstance(example.content, Tokens) else next(encoded)
        samples.append(fields if isinstance(fields, InputError) else {**fields, **_stored(example.extras)})
    return samples


def _stored(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Bytes become files of their own, and all else goes into the sample's JSON."""
    stored: dict[str, Any] = {}
    for name, value in extras.items():
        if isinstance(value, bytes):
            stored[name] = value
        else:
            is_text = isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID)
            stored.setdefault("json", {})[name] = str(value) if is_text else value
    return stored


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
