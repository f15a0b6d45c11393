"""A report as lines for a terminal. The caller spells out control codes."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streampack.report import sections
from streampack.report.dataset import Dataset
from streampack.report.report import Report
from streampack.report.samples import ShownSample

_BAR_WIDTH = 40


class Line(NamedTuple):
    text: str = ""
    style: str = ""


def _title(text: str) -> Iterator[Line]:
    yield from (Line(), Line(text, "bold"))


def _facts(facts: Iterable[sections.Fact]) -> Iterator[Line]:
    return (Line(f"  {label:<13}{text}") for label, text in facts)


def _columns(rows: list[list[str]], align: str) -> Iterator[Line]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        yield Line(("  " + "  ".join(cells)).rstrip())


def _histogram(dataset: Dataset, width: int | None) -> Iterator[Line]:
    bars = dataset.lengths.histogram
    tallest = max(bar.samples for bar in bars)
    rows = [
        [
            f"{bar.shortest:,} to {bar.longest:,}",
            f"{bar.samples:,}",
            sections.percent(bar.samples, dataset.samples),
            "#" * -(-_BAR_WIDTH * bar.samples // tallest)
            + (" over-long" if width and bar.shortest > width else ""),
        ]
        for bar in bars
    ]
    return _columns([["tokens", "samples", "", ""], *rows], ">>><")


def _sample(sample: ShownSample) -> Iterator[Line]:
    """Every line starts with a margin, so no text can pass for a mark."""
    yield from _title(sections.sample_title(sample))
    for stretch in sample.stretches:
        margin, style = ("loss |", "green") if stretch.trained else ("     |", "")
        # A last newline stays on its line, where it is spelt out: it may or may not be trained.
        for line in re.split(r"\n(?!\Z)", stretch.text):
            yield Line(f"  {margin} {line}", style)


def _tables(tables: Iterable[sections.Table]) -> Iterator[Line]:
    for table in tables:
        yield from _title(table.title)
        if table.caption:
            yield Line(f"  {table.caption}")
        yield from _columns([table.header, *table.rows], table.align)


def _lines(report: Report) -> Iterator[Line]:
    target = report.target
    if target.checkpoint:
        yield from _title("State")
        yield from _facts(sections.state_facts(target.checkpoint))
    yield from _tables(sections.state_tables(report))
    if report.dataset:
        yield from _title(target.name)
        yield from _facts(sections.dataset_facts(target, report.dataset))
        if report.dataset.samples:
            yield from _title("Lengths")
            yield from _histogram(report.dataset, target.max_fitting_length)
    if report.epoch:
        yield from _title(sections.epoch_title(report.epoch))
        yield from _facts(sections.epoch_facts(target, report.epoch))
    if report.run and report.run.has_schedule:
        yield from _title("Run")
        yield from _facts(sections.run_facts(target, report.run))
    yield from _tables(sections.run_tables(report))
    if report.waiting:
        yield from _title("Waiting for the slowest rank")
        yield from _facts(sections.waiting_facts(report.waiting))
    if report.mix:
        yield from _title("The mix of a step")
        yield from _facts(sections.mix_facts(report.mix, len(target.catalog.shards)))
    yield from _tables([*sections.mix_tables(report), *sections.other_tables(report)])
    for sample in report.samples:
        yield from _sample(sample)
    for note in report.notes:
        yield from (Line(), Line(note, "yellow"))


def render_text(report: Report) -> list[Line]:
    """Returns the report's lines. A newline in a name or a key is spelt out, so that it starts none."""
    return [Line(text.replace("\n", "\\n"), style) for text, style in _lines(report)][1:]
