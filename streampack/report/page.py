"""A report as one HTML file that runs no script and loads nothing. The caller spells out control codes."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from streampack.report import plots, tables, wording
from streampack.report.dataset import Dataset
from streampack.report.epoch import Epoch
from streampack.report.pictures import preview
from streampack.report.report import Report
from streampack.report.run import Run
from streampack.report.samples import PictureStretch, ShownSample
from streampack.report.subject import Subject
from streampack.report.surveys import Survey

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def _section(title: str, caption: str, *parts: str) -> str:
    lead = f"<p>{escape(caption)}</p>" if caption else ""
    return f"<section><h2>{escape(title)}</h2>{lead}{''.join(parts)}</section>"


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{label}</dt><dd>{escape(text)}</dd>' for label, text in facts)}</dl>"


def _table(table: tables.Table) -> str:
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


def _headlines(dataset: Dataset, epoch: Epoch | None, run: Run | None) -> str:
    figures = {
        "samples": f"{wording.about(dataset.estimated)}{dataset.samples:,}",
        "tokens": f"{wording.about(dataset.estimated)}{dataset.tokens:,}",
        "of them with loss": wording.percent(dataset.loss_tokens, dataset.tokens),
    }
    if epoch:
        roughly = wording.about(epoch.estimated)
        figures["steps an epoch"] = f"{roughly}{epoch.steps:,}"
        figures["fill"] = roughly + wording.percent(epoch.fill)
    if run and run.has_an_end and run.epochs > 1:
        figures["steps in the run"] = f"{wording.about(run.estimated)}{run.steps:,}"
    cards = "".join(f"<div><b>{value}</b>{label}</div>" for label, value in figures.items())
    return f'<div class="headlines">{cards}</div>'


def _plots(subject: Subject, survey: Survey) -> Iterator[str]:
    yield _section(
        "Packs",
        "Each row is a pack, and each block a sample in the colour of its shard.",
        plots.pack_rows(subject, survey.drawn_packs),
    )
    run, whose, blended = subject.config.data.max_samples_per_sequence or 1, "", ""
    if survey.together:
        whose = " of the largest source"
    elif sum(share.tokens > 0 for share in survey.shares) > 1:
        blended = ", and the sources are mixed evenly"
    yield _section(
        "Read order",
        f"Some samples{whose} as they enter the packing buffer, line by line. "
        f"Each shard gives {wording.count(run, 'sample')} at a turn{blended}.",
        plots.read_order(subject, survey.read_order),
    )


def _run(subject: Subject, run: Run) -> Iterator[str]:
    plot = plots.shares(run) if run.tokens and (len(run.sources) > 1 or len(run.phases) > 1) else ""
    if plot or wording.is_eventful(run):
        yield _section("Run", "", _facts(wording.run_facts(subject, run)), plot)


def _sample(sample: ShownSample, separator: str) -> str:
    tags = {True: "mark", False: "span"}
    parts = (f"<{tags[part.trained]}>{escape(part.text)}</{tags[part.trained]}>" for part in sample.stretches)
    figures = "".join(
        f"<figure>{preview(part.file)}<figcaption>{escape(part.text)}</figcaption></figure>"
        for part in sample.stretches
        if isinstance(part, PictureStretch)
    )
    return f"<h3>{escape(wording.sample_title(sample))}</h3>{figures}<pre>{separator.join(parts)}</pre>"


def _body(report: Report) -> Iterator[str]:
    subject, dataset, epoch = report.subject, report.dataset, report.epoch
    yield f"<h1>{escape(subject.name)}</h1>"
    if dataset:
        yield _headlines(dataset, epoch, report.run)
    yield from (f'<p class="note">{escape(note)}</p>' for note in report.notes)
    if subject.checkpoint:
        yield _section("State", "", _facts(wording.state_facts(subject.checkpoint)))
    yield from map(_table, tables.state_tables(report))
    if dataset:
        plot = plots.histogram(dataset, subject.longest_fitting) if dataset.samples else ""
        yield _section("Data", "", _facts(wording.dataset_facts(subject, dataset)), plot)
    if report.run:
        yield from _run(subject, report.run)
    yield from map(_table, tables.run_tables(report))
    if epoch and report.survey:
        plot = plots.slots(epoch) if epoch.packs else ""
        yield _section(wording.epoch_title(epoch), "", _facts(wording.epoch_facts(subject, epoch)), plot)
        if epoch.packs and len(report.survey.drawn_packs.pieces):
            yield from _plots(subject, report.survey)
    if report.mix:
        facts = wording.mix_facts(report.mix, len(subject.catalog.shards))
        yield _section("The mix of a step", "", _facts(facts))
    yield from map(_table, [*tables.mix_tables(report), *tables.other_tables(report)])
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
