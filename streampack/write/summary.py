"""The count of what happened to a job's records, and what the finished job tells the user."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampack.errors import Message, Option, options_in, spell
from streampack.formats.keys import input_of
from streampack.formats.manifest import KIND_WORDS, Manifest
from streampack.media.kinds import KINDS
from streampack.records.shapes.content import Example
from streampack.storage.urls import join, redact
from streampack.write.rejects import REJECTS_NAME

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
        """Count samples of one input that lie end to end. A first token never has a loss."""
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
        optional: dict[str, Mapping[Any, Any]] = {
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


_MOST_REMARKS = 10
_WORTH_COMPRESSING = 500  # samples


@dataclass(frozen=True)
class JobResult:
    manifest: Manifest
    remarks: list[str]  # about whole files
    reused_parts: int = 0
    first_reject: str | None = None
    added: Manifest | None = None  # what it wrote itself, where that joined a dataset
    task: tuple[int, int] | None = None  # I and N, for a job of an array. `manifest` is then not stored.
    content_bytes: int | None = None  # of what it wrote, without headers and padding


def unused_lines(info: Mapping[str, Any]) -> Iterator[str]:
    for name, count in info["unused_columns"].items():
        example = info.get("examples", {}).get(name)
        yield f"{name!r} in {count:,} of {info['written']:,} records" + (
            f", such as {example}" if example else ""
        )


def _size_lines(manifest: Manifest, content: int | None) -> Iterator[str]:
    """Yield advice, where plain tars hold more headers than samples."""
    size = sum(shard.size for shard in manifest.shards)
    is_plain = all(shard.name.endswith(".tar") for shard in manifest.shards)
    if content and is_plain and size > 2 * content and manifest.samples >= _WORTH_COMPRESSING:
        yield (
            f"size     {size / max(manifest.tokens, 1):,.1f} bytes a token, {1 - content / size:.0%} of them "
            "headers and padding, which " + Option("prepare.compress", "zstd") + " removes"
        )
        if "json" in manifest.fields:
            yield (
                "         an id or a kept column takes 1 KiB a sample; "
                + Option("prepare.ignore", ["id"])
                + " leaves ids out"
            )


def summary_lines(result: JobResult, out: str) -> Iterator[str]:
    manifest = result.added or result.manifest
    info, longest = manifest.info, max((shard.max_length for shard in manifest.shards), default=0)
    megabytes = sum(shard.size for shard in manifest.shards) / 2**20
    split = f", as {manifest.samples:,} samples" if manifest.samples != info["written"] else ""
    if any(shard.sequences for shard in manifest.shards):
        split = f", with {sum(shard.sequences or shard.samples for shard in manifest.shards):,} sequences"
    written = f"{info['written']:,} written{split}"
    yield f"records  {info['records']:,} read, {written}, {info['rejected']:,} rejected"
    yield "shapes   " + ", ".join(f"{shape} ({count:,})" for shape, count in info["shapes"].items())
    yield (
        f"tokens   {manifest.tokens:,}, with loss on {manifest.loss_tokens:,} "
        f"({manifest.loss_tokens / max(manifest.tokens, 1):.0%}); the longest sample has {longest:,}"
    )
    yield from (f"{kind.plural:8} {count:,}" for kind in KINDS if (count := manifest.span_count(kind)))
    yield f"shards   {len(manifest.shards):,} in {redact(out)}, {megabytes:,.1f} MiB"
    yield from _size_lines(manifest, result.content_bytes)
    if manifest.columns:
        yield "columns  " + ", ".join(
            f"{name} ({KIND_WORDS[kind]})" for name, kind in manifest.columns.items()
        )
    if result.added:
        whole = result.manifest
        yield f"in all   {len(whole.shards):,} shards, {whole.samples:,} samples and {whole.tokens:,} tokens"
    if result.task:
        number, total = result.task
        command = f"streampack merge {redact(out)} --expect {total}"
        yield f"part     {number}/{total}; once all are done, run `{command}`"
    if result.reused_parts:
        yield f"resumed  {result.reused_parts:,} parts of an earlier run were kept"
    yield from (f"unused   {line}" for line in unused_lines(info))
    if info["unused_columns"]:
        yield (
            "         see "
            + Option("prepare.columns")
            + ", "
            + Option("prepare.keep")
            + " and "
            + Option("prepare.ignore")
        )
    if result.first_reject:
        when = " after the merge" if result.task else ""
        yield f"rejects  in {redact(join(out, REJECTS_NAME))}{when}; the first is at " + result.first_reject
    for note, count in notes_in(info).items():
        yield f"note     in {count:,} of {info['written']:,} samples, " + note
    yield from remark_lines(result.remarks)


def remark_lines(remarks: list[str]) -> Iterator[str]:
    yield from ("note     " + remark for remark in remarks[:_MOST_REMARKS])
    if len(remarks) > _MOST_REMARKS:
        yield f"note     and {len(remarks) - _MOST_REMARKS:,} more notes about files"
