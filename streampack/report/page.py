"""A report as one HTML file that runs no script and loads nothing. The caller spells out control codes."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from streampack.report import plots, sections
from streampack.report.dataset import Dataset
from streampack.report.epoch import Epoch, Excerpt
from streampack.report.report import Report
from streampack.report.run import Run
from streampack.report.samples import ShownSample, SpanStretch
from streampack.report.target import Target

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"


def _section(title: str, caption: str, *parts: str) -> str:
    lead = f"<p>{escape(caption)}</p>" if caption else ""
    return f"<section><h2>{escape(title)}</h2>{lead}{''.join(parts)}</section>"


def _facts(facts: Iterable[sections.Fact]) -> str:
    return f"<dl>{''.join(f'<dt>{label}</dt><dd>{escape(text)}</dd>' for label, text in facts)}</dl>"


def _table(table: sections.Table) -> str:
    def row(tag: str, cells: list[str], number: int = -1) -> str:
        parts = []
        for column, (cell, side) in enumerate(zip(cells, table.align, strict=True)):
            classes = ["number"] if side == ">" else []
            if table.highlighted == (number, column):
                classes.append("chosen")
            parts.append(f'<{tag} class="{" ".join(classes)}">{escape(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", cells, number) for number, cells in enumerate(table.rows))
    markup = f"<table><thead>{row('th', table.header)}</thead><tbody>{body}</tbody></table>"
    return _section(table.title, table.caption, f'<div class="table">{markup}</div>')


def _headlines(dataset: Dataset, epoch: Epoch | None, run: Run | None) -> str:
    figures = {
        "samples": f"{sections.about(dataset.estimated)}{dataset.samples:,}",
        "tokens": f"{sections.about(dataset.estimated)}{dataset.tokens:,}",
        "of them with loss": sections.percent(dataset.loss_tokens, dataset.tokens),
    }
    if epoch:
        roughly = sections.about(epoch.estimated)
        figures["steps an epoch"] = f"{roughly}{epoch.steps:,}"
        figures["fill"] = roughly + sections.percent(epoch.fill)
    if run and run.has_an_end and run.epochs > 1:
        figures["steps in the run"] = f"{sections.about(run.estimated)}{run.steps:,}"
    cards = "".join(f"<div><b>{value}</b>{label}</div>" for label, value in figures.items())
    return f'<div class="headlines">{cards}</div>'


def _plots(target: Target, epoch: Epoch, excerpt: Excerpt) -> Iterator[str]:
    owner = "source" if len(target.catalog.sources) > 1 else "shard"
    if plot := plots.pack_rows(target, excerpt.packs):
        yield _section("Packs", f"Each row is a pack, and each block a sample in its {owner}'s colour.", plot)
    whose = " of the largest source" if sum(share.tokens > 0 for share in epoch.sources) > 1 else ""
    per_turn = target.config.data.max_samples_per_sequence or 1
    if plot := plots.read_order(target, excerpt.read_order):
        yield _section(
            "Read order",
            f"Some samples{whose} as they enter the packing buffer, line by line. "
            f"Each shard gives {sections.count(per_turn, 'sample')} at a turn.",
            plot,
        )


def _run(target: Target, run: Run) -> Iterator[str]:
    plot = plots.shares(run) if run.tokens else ""
    if plot or run.has_schedule:
        yield _section("Run", "", _facts(sections.run_facts(target, run)), plot)


def _sample(sample: ShownSample, separator: str) -> str:
    tags = {True: "mark", False: "span"}
    parts = (f"<{tags[part.trained]}>{escape(part.text)}</{tags[part.trained]}>" for part in sample.stretches)
    figures = "".join(
        f"<figure>{part.media_kind.preview(part.payload)}<figcaption>{escape(part.text)}</figcaption></figure>"
        for part in sample.stretches
        if isinstance(part, SpanStretch)
    )
    return f"<h3>{escape(sections.sample_title(sample))}</h3>{figures}<pre>{separator.join(parts)}</pre>"


def _body(report: Report) -> Iterator[str]:
    target, dataset, epoch = report.target, report.dataset, report.epoch
    yield f"<h1>{escape(target.name)}</h1>"
    if dataset:
        yield _headlines(dataset, epoch, report.run)
    yield from (f'<p class="note">{escape(note)}</p>' for note in report.notes)
    if target.checkpoint:
        yield _section("State", "", _facts(sections.state_facts(target.checkpoint)))
    yield from map(_table, sections.state_tables(report))
    if dataset:
        plot = plots.histogram(dataset, target.max_fitting_length) if dataset.samples else ""
        yield _section("Data", "", _facts(sections.dataset_facts(target, dataset)), plot)
    if report.run:
        yield from _run(target, report.run)
    yield from map(_table, sections.run_tables(report))
    if epoch and report.excerpt:
        plot = plots.slots(epoch) if epoch.packs else ""
        yield _section(sections.epoch_title(epoch), "", _facts(sections.epoch_facts(target, epoch)), plot)
        if epoch.packs and len(report.excerpt.packs.pieces):
            yield from _plots(target, epoch, report.excerpt)
    if report.waiting:
        yield _section("Waiting for the slowest rank", "", _facts(sections.waiting_facts(report.waiting)))
    if report.mix:
        facts = sections.mix_facts(report.mix, len(target.catalog.shards))
        yield _section("The mix of a step", "", _facts(facts))
    yield from map(_table, [*sections.mix_tables(report), *sections.other_tables(report)])
    if report.samples:
        samples = (_sample(sample, "" if sample.decoded else " ") for sample in report.samples)
        yield _section("Samples", "Highlighted tokens have a loss.", *samples)


def render_page(report: Report) -> str:
    style = files("streampack.report").joinpath("page.css").read_text("utf-8")
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Streampack: {escape(report.target.name)}</title>",
        f"<style>{style}</style><body>",
    ]
    return "\n".join([*head, *_body(report), "</body></html>\n"])
