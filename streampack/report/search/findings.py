"""What a search has found, and its words. The fields of these classes are the keys of `--json`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampack.catalog.naming import sample_id
from streampack.errors import printable
from streampack.report.search.steps import Delivery

_MOST_DELIVERIES = 8  # in a line


@dataclasses.dataclass
class Hit:
    id: str  # as in `batch.sample_ids`
    key: str
    source_name: str
    source: str | None  # such as "train.jsonl, line 19", or "train.jsonl, record 17" if the file is gone
    line: int | None = None
    left_out: str | None = None  # why the run does not read it from here on, such as "data.holdout"
    has_loss: bool = False  # whether any token that was found has one
    before: str = ""
    text: str = ""  # what was found; of several runs, the longest
    after: str = ""
    item: str | None = None  # the place of the evaluation item
    overlap: float | None = None  # the share that the sample holds of that item's text
    copy_of: str | None = None  # the id of the copy that is kept
    steps: list[Delivery] = dataclasses.field(default_factory=list)

    @property
    def is_trained(self) -> bool:
        return self.has_loss and not self.left_out


@dataclasses.dataclass
class Findings:
    searched_samples: int
    searched_tokens: int
    addresses: np.ndarray = dataclasses.field(repr=False)  # `shard << 32 | sample`, rising
    labels: list[str] = dataclasses.field(repr=False)
    by_source: dict[str, int]
    hits: list[Hit] = dataclasses.field(default_factory=list)  # the first samples
    across_sources: int | None = None  # the copies whose original lies in another source
    items: int | None = None
    found_items: list[str] = dataclasses.field(default_factory=list)
    unsearched_items: list[str] = dataclasses.field(default_factory=list)  # with too few letters of their own
    steps: range | None = None  # that were looked at
    world_size: int = 1
    notes: list[str] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.addresses)

    def each_id(self) -> Iterator[str]:
        return (sample_id(self.labels[at >> 32], at & 0xFFFFFFFF) for at in map(int, self.addresses))

    @property
    def ids(self) -> list[str]:
        """Those of all samples that were found."""
        return list(self.each_id())

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in ("addresses", "labels")}
        hits = [dataclasses.asdict(hit) | {"is_trained": hit.is_trained} for hit in self.hits]
        steps = {"first": self.steps[0], "last": self.steps[-1]} if self.steps else None
        return fields | {"ids": self.ids, "hits": hits, "steps": steps}

    def __str__(self) -> str:
        return "\n".join(text for text, _ in self.lines())

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield each line and its style. A user's text starts no line, and holds no control code."""
        return ((printable(text).replace("\n", "\\n"), style) for text, style in self._lines())

    def _lines(self) -> Iterator[tuple[str, str]]:
        for hit in self.hits:
            yield f"{hit.id} (key {hit.key})" + (f": {hit.source}" if hit.source else ""), "bold"
            yield from ((f"  {label:<9}{text}", "") for label, text in self._facts(hit))
            yield "", ""
        yield from ((text, "") for text in self._summary())
        yield from ((note, "yellow") for note in self.notes)

    def _facts(self, hit: Hit) -> Iterator[tuple[str, str]]:
        if hit.copy_of:
            yield "copy of", hit.copy_of
        if hit.item:
            yield "item", f"{hit.item}; {hit.overlap:.0%} of one of its texts"
        yield "text", hit.text if hit.copy_of else f"{hit.before}[[{hit.text}]]{hit.after}"
        how = "yes, with loss" if hit.has_loss else "as context: the model reads it, without loss"
        yield "trained", f"no: {hit.left_out} leaves it out" if hit.left_out else how
        if self.steps:
            shown = [
                f"step {each.step} on rank {each.rank}" + " (past)" * each.is_past
                for each in hit.steps[:_MOST_DELIVERIES]
            ]
            shown += [f"{len(hit.steps) - len(shown):,} more"] * (len(hit.steps) > len(shown))
            yield "steps", ", ".join(shown) or f"none up to {self.steps[-1]}"

    def _summary(self) -> Iterator[str]:
        share = len(self) / max(self.searched_samples, 1)
        yield (
            f"Found {len(self):,} of {self.searched_samples:,} samples ({share:.2%}), in "
            f"{self.searched_tokens:,} tokens."
            + f" The first {len(self.hits):,} are shown."
            * (len(self) > len(self.hits) > 0)
        )
        if len(self.by_source) > 1 and len(self):
            yield f"By source: {', '.join(f'{name} {n:,}' for name, n in self.by_source.items() if n)}."
            if self.across_sources is not None:
                yield f"Copies of a sample in another source: {self.across_sources:,}."
        if self.items is not None:
            yield f"They overlap {len(self.found_items):,} of {self.items:,} evaluation items."
            if unsearched := self.unsearched_items:
                yield f"Items with too little text of their own: {len(unsearched):,}, as at {unsearched[0]}."
            yield "Paraphrases, translations and small parts of a text are not found."
        if self.steps:
            yield (
                f"Steps {self.steps[0]} to {self.steps[-1]} were looked at; --last-step N chooses another "
                f"end. Steps to come are for a world size of {self.world_size}."
            )
