"""A report as one HTML file that runs no script and loads nothing. The caller spells out control codes."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from streampack.plan.plan import Plan
from streampack.report import plots, wording
from streampack.report.dataset import Dataset
from streampack.report.epoch import Epoch
from streampack.report.report import Report
from streampack.report.samples import ShownSample
from streampack.report.subject import Subject

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _section(title: str, caption: str, *parts: str) -> str:
    lead = f"<p>{escape(caption)}</p>" if caption else ""
    return f"<section><h2>{escape(title)}</h2>{lead}{''.join(parts)}</section>"


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{label}</dt><dd>{escape(text)}</dd>' for label, text in facts)}</dl>"


def _table(table: wording.Table) -> str:
    def row(tag: str, cells: list[str], number: int = -1) -> str:
        parts = []
        for column, (cell, side) in enumerate(zip(cells, table.align, strict=True)):
            classes = ["number"] if side == ">" else []
            if table.chosen == (number, column):
                classes.append("chosen")
            parts.append(f'<{tag} class="{" ".join(classes)}">{escape(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", cells, number) for number, cells in enumerate(table.rows))
    markup = f"<table><thead>{row('th', table.header)}</thead><tbody>{body}</tbody></table>"
    return _section(table.title, table.caption, f'<div class="table">{markup}</div>')


def _headlines(dataset: Dataset, epoch: Epoch | None) -> str:
    figures = {
        "samples": f"{dataset.samples:,}",
        "tokens": f"{dataset.tokens:,}",
        "of them with loss": wording.percent(dataset.loss_tokens, dataset.tokens),
    }
    if epoch:
        roughly = wording.about(epoch.estimated)
        figures["steps an epoch"] = f"{roughly}{epoch.steps:,}"
        figures["fill"] = roughly + wording.percent(epoch.fill)
    cards = "".join(f"<div><b>{value}</b>{label}</div>" for label, value in figures.items())
    return f'<div class="headlines">{cards}</div>'


def _pictures(subject: Subject, plan: Plan, epoch: Epoch) -> Iterator[str]:
    segment = next(number for number in range(epoch.segments) if len(plan.read_order(epoch.number, number)))
    yield _section(
        "Packs",
        "Each row is a pack from the epoch, and each block a sample in the colour of its shard.",
        plots.pack_rows(subject, plan.segment(epoch.number, segment)),
    )
    run = subject.config.data.max_samples_per_sequence or 1
    blended = ", and the sources are mixed evenly" if len(epoch.sources) > 1 else ""
    yield _section(
        "Read order",
        "The first samples as they enter the packing buffer, line by line. "
        f"Each shard gives {wording.count(run, 'sample')} at a turn{blended}.",
        plots.read_order(subject, plan.read_order(epoch.number, segment)),
    )


def _sample(sample: ShownSample, separator: str) -> str:
    tags = {True: "mark", False: "span"}
    parts = (f"<{tags[part.trained]}>{escape(part.text)}</{tags[part.trained]}>" for part in sample.stretches)
    return f"<h3>{escape(wording.sample_title(sample))}</h3><pre>{separator.join(parts)}</pre>"


def _body(report: Report) -> Iterator[str]:
    subject, dataset, epoch = report.subject, report.dataset, report.epoch
    yield f"<h1>{escape(subject.name)}</h1>"
    if dataset:
        yield _headlines(dataset, epoch)
    yield from (f'<p class="note">{escape(note)}</p>' for note in report.notes)
    if dataset:
        plot = plots.histogram(dataset, subject.width) if dataset.samples else ""
        yield _section("Data", "", _facts(wording.dataset_facts(subject, dataset)), plot)
    if epoch and subject.plan and subject.width:
        plot = plots.slots(epoch, subject.width) if epoch.packs else ""
        yield _section(f"Epoch {epoch.number:,}", "", _facts(wording.epoch_facts(subject, epoch)), plot)
        if epoch.packs:
            yield from _pictures(subject, subject.plan, epoch)
    yield from map(_table, wording.tables(report))
    if report.samples:
        samples = (_sample(sample, "" if sample.decoded else " ") for sample in report.samples)
        yield _section("Samples", "Highlighted tokens have a loss.", *samples)


def render_page(report: Report) -> str:
    style = files("streampack.report").joinpath("page.css").read_text("utf-8")
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Streampack: {escape(report.subject.name)}</title>",
        f"<style>{style}</style><body>",
    ]
    return "\n".join([*head, *_body(report), "</body></html>\n"])
