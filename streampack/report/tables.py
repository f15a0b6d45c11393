"""A report's figures as the tables that the terminal and the page share."""

import dataclasses
from collections.abc import Iterator

from streampack.report.dataset import Dataset
from streampack.report.epoch import Alternative, Epoch, Together, buffer_order
from streampack.report.mix import MixSummary, StepMix
from streampack.report.report import Report
from streampack.report.resuming import Checkpoint
from streampack.report.run import Run, RunPhase
from streampack.report.step import Step
from streampack.report.subject import Subject
from streampack.report.wording import about, count, is_eventful, origin, percent

_MOST_ROWS = 40
_MOST_WEIGHTS = 6
_VERDICTS = {
    None: "No other setting would gain half a point of fill.",
    "width": "The width limits the fill: these lengths do not add up to it.",
    "picture cap": "The cap on pictures limits the fill: packs reach it before they are full.",
    "cap": "The cap limits the fill: packs reach their most samples before they are full.",
    "multiple": "The multiple limits the fill: each sample is padded up to it.",
    "buffer": "The buffer limits the fill: the packer has too few samples to choose from.",
    "algorithm": "The algorithm limits the fill: it leaves gaps that another would close.",
    "sources": "Packing each source apart limits the fill.",
    "cap and buffer": "The cap and the buffer limit the fill together: lifting only one gains nothing.",
}


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    align: str  # < or > for each column
    chosen: tuple[int, int] | None = None  # the row and column of a cell that stands out


def _cut(total: int, which: str = "first") -> str:
    return f"The {which} {_MOST_ROWS} of {total:,}; --json has all." if total > _MOST_ROWS else ""


def _sources(dataset: Dataset, epoch: Epoch | None) -> Table:
    header = ["source", "shards", "samples", "tokens", "loss tokens"]
    header += ["samples left out", "tokens left out"] * bool(dataset.left_out_samples)
    rows = [
        [source.name, *(f"{n:,}" for n in dataclasses.astuple(source)[1 : len(header)])]
        for source in dataset.sources
    ]
    if epoch is None:
        return Table("Sources", "", header, rows, "<".ljust(len(header), ">"))
    total = sum(share.tokens for share in epoch.sources)
    for row, share in zip(rows, epoch.sources, strict=True):
        row += [f"{share.tokens:,}", percent(share.tokens, total), f"{share.passes:.3g}"]
    caption = "Passes say how often one epoch goes through a source."
    header += ["tokens an epoch", "share", "passes"]
    return Table("Sources", caption, header, rows, "<".ljust(len(header), ">"))


def _inputs(dataset: Dataset) -> Table:
    shown = dataset.inputs[:_MOST_ROWS]
    rows = [
        [
            each.name,
            *(f"{n:,}" for n in (each.samples, each.tokens, each.loss_tokens)),
            percent(each.loss_tokens, each.tokens),
        ]
        for each in shown
    ]
    caption = ("Before the selection. " * bool(dataset.left_out_samples) + _cut(len(dataset.inputs))).strip()
    return Table("Input files", caption, ["file", "samples", "tokens", "loss tokens", ""], rows, "<>>>>")


def _limits(epoch: Epoch) -> Table:
    rows = [
        [
            limit.name,
            " ".join(f"{key}={value or 'null'}" for key, value in limit.changes.items()),
            percent(limit.fill),
            _points(limit.fill - epoch.fill),
        ]
        for limit in epoch.limits
    ]
    header = ["limit", "lifted by", "fill", "gain"]
    chosen = next(((at, 0) for at, row in enumerate(rows) if row[0] == epoch.limited_by), None)
    return Table("What limits the fill", _VERDICTS[epoch.limited_by], header, rows, "<<>>", chosen)


def _together(epoch: Epoch, together: Together) -> Table:
    rows = [
        ["apart", f"{about(epoch.estimated)}{epoch.packs:,}", percent(epoch.fill)],
        ["together", f"about {together.packs:,}", percent(together.fill)],
    ]
    caption = (
        f"A pack holds one source, which takes {percent(epoch.packs / together.packs - 1)} more packs here. "
        "Lift a cap, or join sources that are tiny or differ in length."
    )
    return Table("Packing the sources apart", caption, ["packed", "packs", "fill"], rows, "<>>", (0, 0))


def _alternatives(subject: Subject, epoch: Epoch) -> Table:
    packing = subject.config.packing

    def cell(found: Alternative) -> str:
        is_own = (found.algorithm, found.buffer_size) == (packing.algorithm, packing.packing_buffer_size)
        return f"{'yours' if is_own else format(found.steps_saved, ',')} ({percent(found.fill)})"

    cells = {(found.algorithm, found.buffer_size): cell(found) for found in epoch.alternatives}
    sizes = sorted({size for _, size in cells}, key=buffer_order)
    names = list(dict.fromkeys(name for name, _ in cells))
    rows = [[name, *(cells.get((name, size), "") for size in sizes)] for name in names]
    return Table(
        "Other algorithms and buffer sizes",
        f"Steps saved out of {about(epoch.estimated)}{epoch.steps:,}, and the fill. Below 0 is more steps.",
        ["algorithm", *(f"buffer {size}" if size else "no buffer" for size in sizes)],
        rows,
        "<" + ">" * len(sizes),
        (names.index(packing.algorithm), 1 + sizes.index(packing.packing_buffer_size)),
    )


def _points(difference: float) -> str:
    return f"{round(100 * difference, 1) + 0:+.1f}"


def _step_mix(number: int, mix: StepMix) -> Table:
    used = [own for own in mix.sources if own.weight or own.tokens]
    furthest = sorted(used, key=lambda own: -abs(own.share - own.weight))[:_MOST_ROWS]
    rows = [
        [
            own.name,
            f"{own.tokens:,}",
            percent(own.share),
            percent(own.weight),
            _points(own.share - own.weight),
        ]
        for own in used
        if own in furthest
    ]
    caption = (
        f"It draws on {count(mix.shards, 'shard')}. Its largest sample, {mix.largest_sample}, is "
        f"{percent(mix.largest_share)} of its tokens. {_cut(len(used), 'most uneven')}"
    )
    header = ["source", "tokens", "share", "weight", "points off"]
    return Table(f"The mix of step {number:,}", caption.strip(), header, rows, "<>>>>")


def _mix(mix: MixSummary) -> Table:
    used = [own for own in mix.sources if own.weight or own.highest]
    furthest = sorted(used, key=lambda own: -own.furthest)[:_MOST_ROWS]
    rows = [
        [
            own.name,
            *map(percent, (own.weight, own.share, own.lowest, own.highest)),
            f"{100 * own.furthest:.1f}",
        ]
        for own in used
        if own in furthest
    ]
    caption = f"Their shares of a step's tokens, in those steps. {_cut(len(used), 'most uneven')}"
    header = ["source", "weight", "mean", "lowest", "highest", "most points off"]
    return Table("Sources in a step", caption.strip(), header, rows, "<>>>>>")


def _asked(phase: RunPhase) -> str:
    weights = sorted(phase.weights.items(), key=lambda pair: -pair[1])
    parts = [f"{name} {percent(weight)}" for name, weight in weights]
    parts += [f"{name} {passes:g} pass{'es' * (passes != 1)}" for name, passes in phase.passes.items()]
    more = len(parts) - _MOST_WEIGHTS
    return ", ".join(parts[:_MOST_WEIGHTS]) + (f" and {more:,} more" if more > 0 else "")


def _phases(run: Run) -> Table:
    rows = [
        [
            f"{phase.number:,}",
            f"{phase.tokens:,}" if phase.tokens else "no end",
            f"{phase.width:,}",
            "none" if phase.first_step is None else f"{phase.first_step:,}",
            f"{phase.steps:,}" if phase.tokens or run.has_an_end else "no end",
            _asked(phase),
        ]
        for phase in run.phases
    ]
    header = ["phase", "tokens", "width", "first step", "steps", "weights"]
    return Table("Phases", "The steps are estimated." * run.estimated, header, rows, ">>>>><")


def _run_sources(run: Run, has_state: bool) -> Table:
    total, rows = sum(own.tokens for own in run.sources), []
    for own in run.sources:
        cap = f"{own.max_passes:g}" if own.max_passes else ""
        cap += "" if own.last_step is None else f", reached in {about(run.estimated)}step {own.last_step:,}"
        rows.append([own.name, f"{own.tokens:,}", percent(own.tokens, total), f"{own.passes:,.2f}", cap])
    caption = "Estimated. " * run.estimated + "What the state has consumed counts too." * has_state
    header = ["source", "tokens", "share", "passes", "max_passes"]
    return Table("Sources over the run", caption.strip(), header, rows, "<>>><")


def _consumed(checkpoint: Checkpoint) -> Table:
    rows = [
        [own.name, f"{own.tokens:,}", f"{own.passes:,.4f}", "not in the config" * own.retired]
        for own in checkpoint.sources
    ]
    return Table("Consumed before the state", "", ["source", "tokens", "passes", ""], rows, "<>><")


def _step(step: Step) -> Table:
    records = step.records
    caption = (
        f"In epoch {step.epoch:,}, from its pack {step.first_pack:,}: {count(len(records), 'sample')}, "
        f"{count(sum(record.tokens for record in records), 'token')}, "
        f"{count(sum(record.loss_tokens for record in records), 'loss token')}."
    )
    rows = [
        [
            *(f"{n:,}" for n in (item.rank, item.pack, item.tokens, item.loss_tokens)),
            item.source_name,
            item.key,
            item.id,
            origin(item),
        ]
        for item in records
    ]
    header = ["rank", "pack", "tokens", "loss tokens", "source", "key", "id", "record"]
    return Table(f"Step {step.number:,}", caption, header, rows, ">>>>".ljust(len(header), "<"))


def state_tables(report: Report) -> Iterator[Table]:
    if (checkpoint := report.subject.checkpoint) and checkpoint.sources:
        yield _consumed(checkpoint)


def run_tables(report: Report) -> Iterator[Table]:
    if (run := report.run) and is_eventful(run):
        if len(run.phases) > 1 or run.phases[0].tokens:
            yield _phases(run)
        yield _run_sources(run, report.subject.checkpoint is not None)


def mix_tables(report: Report) -> Iterator[Table]:
    if report.mix and len(report.mix.sources) > 1:
        yield _mix(report.mix)


def other_tables(report: Report) -> Iterator[Table]:
    subject, dataset, epoch = report.subject, report.dataset, report.epoch
    if dataset and (len(dataset.sources) > 1 or subject.config.data.epoch_tokens):
        yield _sources(dataset, epoch)
    if dataset and dataset.inputs:
        yield _inputs(dataset)
    if epoch and epoch.packs:
        yield _limits(epoch)
        if epoch.together:
            yield _together(epoch, epoch.together)
        if any(other.steps_saved > 0 for other in epoch.alternatives):
            yield _alternatives(subject, epoch)
    if step := report.step:
        yield _step_mix(step.number, step.mix)
        yield _step(step)
