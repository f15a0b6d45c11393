"""A report's figures in words: the lists of facts and the tables that the terminal and the page share."""

import dataclasses
from collections.abc import Iterator

from streampack.media.kinds import KINDS, kinds_under, span_caps
from streampack.plan.step_sizes import phase_layouts
from streampack.report.dataset import Dataset
from streampack.report.epoch import Alternative, Epoch, PackedTogether, buffer_order
from streampack.report.report import Report
from streampack.report.run import Run, RunPhase
from streampack.report.step import MixSummary, Step, StepMix, TracedSample
from streampack.report.target import Checkpoint, Target
from streampack.report.waiting import Waiting

Fact = tuple[str, str]  # a label and its text

_MAX_ROWS = 40
_MAX_WEIGHTS = 6
_CAP_EXPLANATION = "The cap on {}s limits the fill: packs reach it before they are full."
_LIMIT_EXPLANATIONS: dict[str | None, str] = {
    None: "No other setting would gain half a point of fill.",
    "width": "The width limits the fill: these lengths do not add up to it.",
    **{f"{kind.cap.noun} cap": _CAP_EXPLANATION.format(kind.cap.noun) for kind in KINDS},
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
    highlighted: tuple[int, int] | None = None  # the row and column of a cell that stands out


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole if whole else 0:.1%}"


def about(estimated: bool) -> str:
    return "about " if estimated else ""


def _size(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 4)
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def _overlong(target: Target, dataset: Dataset) -> str:
    counts, roughly = dataset.overlong, about(dataset.lengths.estimated)
    if not counts.samples:
        return f"none over {target.width:,}"
    text = f"{roughly}{count(counts.samples, 'sample')} ({percent(counts.samples, dataset.samples)})"
    text += f" over {target.width:,}"
    caps = span_caps(target.config.packing).items()
    if held := [
        count(most, cap.noun)
        for cap, most in caps
        if any(dataset.media[kind.plural] for kind in kinds_under(cap))
    ]:
        text += f" tokens or {' or '.join(held)}"
    if target.overlong_policy == "error":
        reason = "which a loader refuses" if target.overlong_refusal else "in sources not read at that width"
        return f"{text}, {reason}"
    outcomes = [
        f"{n:,} {outcome}" for outcome in ("truncated", "split", "dropped") if (n := getattr(counts, outcome))
    ]
    if counts.no_loss and target.overlong_policy == "truncate":
        outcomes[-1] += " as no loss token was left"
    elif counts.no_loss:
        outcomes.append(f"leaving {count(counts.no_loss, 'piece')} with no loss token")
    if counts.lost_targets:
        fix = "" if any(dataset.media.values()) else " (packing.overlap: 1 keeps them)"
        outcomes.append(f"losing {count(counts.lost_targets, 'target')} at the cuts{fix}")
    lost = f"{count(counts.lost_tokens, 'token')} ({percent(counts.lost_tokens, dataset.tokens)})"
    for kind in KINDS:
        if (media := dataset.media[kind.plural]) and media.lost:
            lost += f" and {count(media.lost, kind.noun)}"
    return f"{text}: {', '.join(outcomes)}; {lost} lost"


def dataset_facts(target: Target, dataset: Dataset) -> Iterator[Fact]:
    lengths, roughly = dataset.lengths, about(dataset.lengths.estimated)
    total = about(dataset.estimated)
    yield "samples", f"{total}{dataset.samples:,} in {count(dataset.shards, 'shard')}, {_size(dataset.bytes)}"
    tokenizer = f", from the tokenizer {dataset.tokenizer}" if dataset.tokenizer else ""
    yield "tokens", f"{total}{dataset.tokens:,}{tokenizer}"
    without = (
        f"; {roughly}{count(lengths.without_loss, 'sample')} without any" if lengths.without_loss else ""
    )
    share = percent(dataset.loss_tokens, dataset.tokens)
    yield "loss tokens", f"{total}{dataset.loss_tokens:,} ({share}){without}"
    if samples := dataset.left_out_samples:
        tokens = dataset.left_out_tokens
        yield (
            "left out",
            f"{total}{count(samples, 'sample')} ({percent(samples, samples + dataset.samples)}) with "
            f"{count(tokens, 'token')} ({percent(tokens, tokens + dataset.tokens)}), not counted above",
        )
    yield (
        "lengths",
        f"median {roughly}{lengths.median:,}, 90% up to {lengths.p90:,}, 99% up to {lengths.p99:,}, "
        f"longest {'at most ' * dataset.estimated}{lengths.longest:,}",
    )
    if (copies := dataset.duplicates) is None:
        yield "duplicates", "not counted; `streampack find --duplicates` reads all tokens to count them"
    else:
        listing = "; `streampack find --duplicates` lists them" * bool(copies)
        yield "duplicates", f"{count(copies, 'sample')} ({percent(copies, dataset.samples)}){listing}"
    if groups := dataset.groups:
        saves = "saves" if target.config.packing.share_prefix else "would save"
        yield (
            "groups",
            f"{roughly}{groups.groups:,}, with {count(groups.sequences, 'sequence')}; packing.share_prefix "
            f"{saves} {groups.shared_tokens:,} tokens ({percent(groups.shared_tokens, dataset.tokens)})",
        )
    for plural, media in dataset.media.items():
        if media:
            yield (
                plural,
                f"{roughly}{media.count:,} in {count(media.samples, 'sample')}, up to {media.most:,} in one; "
                f"they take {percent(media.tokens, dataset.tokens)} of the tokens; family {media.family}",
            )
    if target.width:
        yield "over-long", _overlong(target, dataset)
    if lengths.estimated:
        yield "estimate", f"lengths come from {lengths.indexes_read:,} of {dataset.shards:,} indexes"


def epoch_facts(target: Target, epoch: Epoch) -> Iterator[Fact]:
    packing, layout, roughly = target.config.packing, target.layout, about(epoch.estimated)
    widths = " and ".join(f"{width:,}" for width in dict.fromkeys(target.config.widths))
    width, multiple = epoch.slots / max(epoch.packs, 1), packing.make_sequence_length_divisible_by
    spans = "".join(f"{cap.noun} cap {most}, " for cap, most in span_caps(packing).items())
    yield (
        "settings",
        f"width {widths}, {packing.algorithm}, buffer {packing.packing_buffer_size or 'none'}, "
        f"cap {packing.max_sequences_per_bin or 'none'}, {spans}multiple {multiple}",
    )
    each = f", with {epoch.samples / epoch.packs:,.1f} samples each" if epoch.packs else ""
    yield "packs", f"{roughly}{epoch.packs:,}{each}"
    fewest, *_, most = sorted(2 * [each.batch_size for each in phase_layouts(target.config, layout)])
    steps = f"{roughly}{epoch.steps:,}, of {f'{fewest:,} to ' * (fewest < most)}{count(most, 'pack')} on "
    steps += f"each of {layout.world_size:,} ranks" if layout.world_size > 1 else "1 rank"
    fill = f"{roughly}{percent(epoch.fill)}"
    if epoch.filler_packs and not epoch.estimated:
        steps += f"; the last has {count(epoch.filler_packs, 'filler pack')}"
        fill += f" ({percent(epoch.tokens, (epoch.packs + epoch.filler_packs) * width)} with the filler)"
    if epoch.dropped_packs and not epoch.estimated:
        steps += f"; a tail of {count(epoch.dropped_packs, 'pack')} is dropped"
    yield "steps", steps
    yield "fill", f"{fill}; one sample a row would fill {percent(epoch.tokens, epoch.samples * width)}"
    if epoch.estimated:
        yield "estimate", f"{epoch.segments_packed} of the epoch's {epoch.segments:,} segments were packed"


def epoch_title(epoch: Epoch) -> str:
    return f"Epoch {epoch.number:,}" + (f", from its pack {epoch.first_pack:,}" if epoch.first_pack else "")


def mix_facts(mix: MixSummary, shards: int) -> Iterator[Fact]:
    steps = f"the first {mix.steps:,} in" if mix.are_first else f"{mix.steps:,} from all over"
    yield "steps", f"{steps} epoch {mix.epoch:,}"
    usual, most = percent(mix.median_largest_share), percent(mix.largest_share)
    yield "one sample", f"the largest is usually {usual} of a step, and at most {most}"
    drawn = " to ".join(f"{n:,}" for n in sorted({mix.fewest_shards, mix.most_shards}))
    yield "shards", f"a step draws on {drawn} of {shards:,}"


def waiting_facts(waiting: Waiting) -> Iterator[Fact]:
    meetings = f"each of {waiting.passes:,} passes" if waiting.passes > 1 else "each step"
    yield "lost", f"{percent(waiting.lost)} of {count(waiting.steps, 'step')}, if ranks meet after {meetings}"
    yield "cost", f"{waiting.cost} for a sample of n tokens; loader.cost sets it"
    for at, remedy in enumerate(waiting.remedies):
        yield "" if at else "to lower it", f"{percent(remedy.lost)} with {remedy.change}"


def run_facts(target: Target, run: Run) -> Iterator[Fact]:
    roughly, since = about(run.estimated), " from the state on" if target.checkpoint else ""
    if not run.has_an_end:
        yield "end", "none; the figures stop after an epoch that later ones are like"
    yield "steps", f"{roughly}{run.steps:,}{since}, in {count(run.epochs, 'epoch')}"
    yield "tokens", f"{roughly}{run.tokens:,}{since}"
    if run.estimated:
        yield (
            "estimate",
            "from the weights, the limits and each source's fill; `streampack plan` counts the steps",
        )


def state_facts(checkpoint: Checkpoint) -> Iterator[Fact]:
    yield "file", checkpoint.file
    yield (
        "place",
        f"epoch {checkpoint.epoch:,}, after {count(checkpoint.position, 'pack')}; "
        f"step {checkpoint.next_step:,} is the next"
        + ", and the figures count from there"
        * bool(checkpoint.next_step),
    )
    for at, change in enumerate(checkpoint.changes or ["none"]):
        yield "" if at else "changes", change


def _origin(record: TracedSample) -> str:
    parts = record.source, f"from token {record.start:,}" if record.start else None
    return ", ".join(part for part in parts if part)


def sample_title(record: TracedSample) -> str:
    names = ", ".join(filter(None, (record.id, _origin(record))))
    return f"{record.key} ({names}): {count(record.tokens, 'token')}, {record.loss_tokens:,} with loss"


def _omission_note(total: int, which: str = "first") -> str:
    return f"The {which} {_MAX_ROWS} of {total:,}; --json has all." if total > _MAX_ROWS else ""


def _sources_table(dataset: Dataset, epoch: Epoch | None) -> Table:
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


def _inputs_table(dataset: Dataset) -> Table:
    shown = dataset.inputs[:_MAX_ROWS]
    rows = [
        [
            file.name,
            *(f"{n:,}" for n in (file.samples, file.tokens, file.loss_tokens)),
            percent(file.loss_tokens, file.tokens),
        ]
        for file in shown
    ]
    caption = (
        "Before the selection. " * bool(dataset.left_out_samples) + _omission_note(len(dataset.inputs))
    ).strip()
    return Table("Input files", caption, ["file", "samples", "tokens", "loss tokens", ""], rows, "<>>>>")


def _limits_table(epoch: Epoch) -> Table:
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
    highlighted = next(((at, 0) for at, row in enumerate(rows) if row[0] == epoch.limited_by), None)
    return Table(
        "What limits the fill", _LIMIT_EXPLANATIONS[epoch.limited_by], header, rows, "<<>>", highlighted
    )


def _together_table(epoch: Epoch, together: PackedTogether) -> Table:
    rows = [
        ["apart", f"{about(epoch.estimated)}{epoch.packs:,}", percent(epoch.fill)],
        ["together", f"about {together.packs:,}", percent(together.fill)],
    ]
    caption = (
        f"A pack holds one source, which takes {percent(epoch.packs / together.packs - 1)} more packs here. "
        "Lift a cap, or join sources that are tiny or differ in length."
    )
    return Table("Packing the sources apart", caption, ["packed", "packs", "fill"], rows, "<>>", (0, 0))


def _alternatives_table(target: Target, epoch: Epoch) -> Table:
    packing = target.config.packing

    def cell(other: Alternative) -> str:
        is_current = (other.algorithm, other.buffer_size) == (packing.algorithm, packing.packing_buffer_size)
        return f"{'yours' if is_current else format(other.steps_saved, ',')} ({percent(other.fill)})"

    cells = {(other.algorithm, other.buffer_size): cell(other) for other in epoch.alternatives}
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


def _step_mix_table(number: int, mix: StepMix) -> Table:
    used = [source for source in mix.sources if source.weight or source.tokens]
    furthest = sorted(used, key=lambda source: -abs(source.share - source.weight))[:_MAX_ROWS]
    rows = [
        [
            source.name,
            f"{source.tokens:,}",
            percent(source.share),
            percent(source.weight),
            _points(source.share - source.weight),
        ]
        for source in used
        if source in furthest
    ]
    caption = (
        f"It draws on {count(mix.shards, 'shard')}. Its largest sample, {mix.largest_sample}, is "
        f"{percent(mix.largest_share)} of its tokens. {_omission_note(len(used), 'most uneven')}"
    )
    header = ["source", "tokens", "share", "weight", "points off"]
    return Table(f"The mix of step {number:,}", caption.strip(), header, rows, "<>>>>")


def _mix_table(mix: MixSummary) -> Table:
    used = [source for source in mix.sources if source.weight or source.highest]
    furthest = sorted(used, key=lambda source: -source.furthest)[:_MAX_ROWS]
    rows = [
        [
            source.name,
            *map(percent, (source.weight, source.share, source.lowest, source.highest)),
            f"{100 * source.furthest:.1f}",
        ]
        for source in used
        if source in furthest
    ]
    caption = f"Their shares of a step's tokens, in those steps. {_omission_note(len(used), 'most uneven')}"
    header = ["source", "weight", "mean", "lowest", "highest", "most points off"]
    return Table("Sources in a step", caption.strip(), header, rows, "<>>>>>")


def _phase_weights(phase: RunPhase) -> str:
    weights = sorted(phase.weights.items(), key=lambda pair: -pair[1])
    parts = [f"{name} {percent(weight)}" for name, weight in weights]
    parts += [f"{name} {passes:g} pass{'es' * (passes != 1)}" for name, passes in phase.passes.items()]
    more = len(parts) - _MAX_WEIGHTS
    return ", ".join(parts[:_MAX_WEIGHTS]) + (f" and {more:,} more" if more > 0 else "")


def _phases_table(run: Run) -> Table:
    has_sizes = len({phase.global_batch_size for phase in run.phases}) > 1
    rows = [
        [
            f"{phase.number:,}",
            f"{phase.tokens:,}" if phase.tokens else "no end",
            f"{phase.width:,}",
            *[f"{phase.global_batch_size:,}"] * has_sizes,
            "none" if phase.first_step is None else f"{phase.first_step:,}",
            f"{phase.steps:,}" if phase.tokens or run.has_an_end else "no end",
            _phase_weights(phase),
        ]
        for phase in run.phases
    ]
    header = ["phase", "tokens", "width", *["packs a step"] * has_sizes, "first step", "steps", "weights"]
    return Table(
        "Phases", "The steps are estimated." * run.estimated, header, rows, "<".rjust(len(header), ">")
    )


def _run_sources_table(run: Run, has_state: bool) -> Table:
    total, rows = sum(source.tokens for source in run.sources), []
    for source in run.sources:
        cap = f"{source.max_passes:g}" if source.max_passes else ""
        cap += (
            ""
            if source.last_step is None
            else f", reached in {about(run.estimated)}step {source.last_step:,}"
        )
        rows.append(
            [source.name, f"{source.tokens:,}", percent(source.tokens, total), f"{source.passes:,.2f}", cap]
        )
    caption = "Estimated. " * run.estimated + "What the state has consumed counts too." * has_state
    header = ["source", "tokens", "share", "passes", "max_passes"]
    return Table("Sources over the run", caption.strip(), header, rows, "<>>><")


def _consumed_table(checkpoint: Checkpoint) -> Table:
    rows = [
        [source.name, f"{source.tokens:,}", f"{source.passes:,.4f}", "not in the config" * source.retired]
        for source in checkpoint.sources
    ]
    return Table("Consumed before the state", "", ["source", "tokens", "passes", ""], rows, "<>><")


def _step_table(step: Step) -> Table:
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
            _origin(item),
        ]
        for item in records
    ]
    header = ["rank", "pack", "tokens", "loss tokens", "source", "key", "id", "record"]
    return Table(f"Step {step.number:,}", caption, header, rows, ">>>>".ljust(len(header), "<"))


def state_tables(report: Report) -> Iterator[Table]:
    if checkpoint := report.target.checkpoint:
        yield _consumed_table(checkpoint)


def run_tables(report: Report) -> Iterator[Table]:
    if (run := report.run) and run.has_schedule:
        if len(run.phases) > 1 or run.phases[0].tokens:
            yield _phases_table(run)
        yield _run_sources_table(run, report.target.checkpoint is not None)


def mix_tables(report: Report) -> Iterator[Table]:
    if report.mix and len(report.mix.sources) > 1:
        yield _mix_table(report.mix)


def other_tables(report: Report) -> Iterator[Table]:
    target, dataset, epoch = report.target, report.dataset, report.epoch
    if dataset and (len(dataset.sources) > 1 or target.config.data.epoch_tokens):
        yield _sources_table(dataset, epoch)
    if dataset and dataset.inputs:
        yield _inputs_table(dataset)
    if epoch and epoch.packs:
        yield _limits_table(epoch)
        if epoch.together:
            yield _together_table(epoch, epoch.together)
        if any(other.steps_saved > 0 for other in epoch.alternatives):
            yield _alternatives_table(target, epoch)
    if step := report.step:
        yield _step_mix_table(step.number, step.mix)
        yield _step_table(step)
