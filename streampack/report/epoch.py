"""How an epoch packs, and how it would under other settings. A large one is estimated from some segments."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streampack.config.schema import AUTO, WRAPPED, Config
from streampack.media.kinds import span_caps
from streampack.packing.registry import BUILT_IN
from streampack.plan.forecast import forecast
from streampack.plan.packs import Packs
from streampack.plan.phases import SourceShare
from streampack.plan.progress import Cursor
from streampack.plan.step_sizes import StepCounter
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream
from streampack.report.sampling import PackingResult, Repacker, SegmentSampler, SourceAtWidth, SourceTokens

_BUFFER_SIZES = (64, 256, 1024, 4096)
_MIN_GAIN = 0.005  # the fill that is worth a change of settings
_FULL_ENOUGH = 0.98
_EXCERPT_PACKS = 1024


@dataclasses.dataclass(frozen=True)
class LiftedLimit:
    """The fill with one limit lifted."""

    name: str
    changes: dict[str, Any]  # by config key
    fill: float


@dataclasses.dataclass(frozen=True)
class Alternative:
    """The result of another algorithm or buffer size."""

    algorithm: str
    buffer_size: int | str | None
    fill: float
    steps: int
    steps_saved: int


@dataclasses.dataclass(frozen=True)
class PackedTogether:
    """The result of packing all sources' samples together, which the planner does not do."""

    packs: int
    fill: float


@dataclasses.dataclass(frozen=True)
class Epoch:
    number: int
    first_pack: int  # above 0 where the figures are for what a state has left of it
    estimated: bool
    segments: int
    segments_packed: int
    samples: int  # each piece of a split sample counts
    tokens: int
    loss_tokens: int
    alignment_slots: int  # padding up to the multiple
    packs: int
    slots: int
    fill: float
    steps: int
    filler_packs: int
    dropped_packs: int
    sources: list[SourceShare]
    limited_by: str | None
    limits: list[LiftedLimit]
    alternatives: list[Alternative]
    together: PackedTogether | None  # only where it would gain


class Excerpt(NamedTuple):
    """Real packs that were quick to plan: the epoch's own, unless that is estimated."""

    start: Cursor
    packs: Packs
    read_order: np.ndarray  # the pieces of one segment of the largest source


def buffer_order(size: int | str | None) -> tuple[bool, int]:
    """Returns a key that sorts no buffer first, then the sizes, and then `auto`."""
    return size == AUTO, size if isinstance(size, int) else 0


def _wider(config: Config, factor: int) -> dict[str, int]:
    """Returns the overrides that multiply every width of the config."""
    widths: dict[str, int | None] = {
        config.key("packing.max_input_seq_length"): config.packing.max_input_seq_length
    }
    for number, phase in enumerate(config.phases):
        widths[f"data.phases.{number}.max_input_seq_length"] = phase.max_input_seq_length
    return {key: factor * width for key, width in widths.items() if width}


def _lift_limits(repacker: Repacker, fill: float) -> list[LiftedLimit]:
    """Returns the fill with each limit lifted in turn, the best first."""
    config, packing = repacker.config, repacker.config.packing

    def lift(name: str, **changes: Any) -> LiftedLimit:
        keys = {config.key(f"packing.{key}"): value for key, value in changes.items()}
        return LiftedLimit(name, keys, repacker.pack(**changes).fill)

    buffer_size = max(_BUFFER_SIZES[-1], 4 * repacker.max_buffer_size())
    limits = [lift("buffer", packing_buffer_size=buffer_size)]
    if packing.max_sequences_per_bin:
        limits.append(lift("cap", max_sequences_per_bin=None))
    if any(segment.span_cap for segment in repacker.segments):
        caps = list(span_caps(packing))
        limits.append(lift(f"{caps[0].noun} cap", **{cap.key: None for cap in caps}))
    if packing.make_sequence_length_divisible_by > 1:
        limits.append(lift("multiple", make_sequence_length_divisible_by=1))
    if packing.algorithm != "tight":
        limits.append(lift("algorithm", algorithm="tight"))
    twice, fourfold = (LiftedLimit("width", _wider(config, n), repacker.pack(n).fill) for n in (2, 4))
    only_fourfold_gains = twice.fill < fill + _MIN_GAIN <= fourfold.fill
    limits.append(fourfold if only_fourfold_gains else twice)
    # A cap and a buffer of the same size hide each other.
    if packing.max_sequences_per_bin and all(limit.fill < fill + _MIN_GAIN for limit in limits):
        both = lift("cap and buffer", max_sequences_per_bin=None, packing_buffer_size=buffer_size)
        if both.fill >= fill + _MIN_GAIN:
            limits.append(both)
    return sorted(limits, key=lambda limit: -limit.fill)


def _binding_limit(
    limits: list[LiftedLimit], current: PackingResult, together: PackedTogether | None
) -> str | None:
    """A wider pack dilutes other limits too, so the width is named only where none gains half as much."""
    packs, _, fill = current
    gains = {limit.name: limit.fill - fill for limit in limits if limit.fill >= fill + _MIN_GAIN}
    for name, gain in gains.items():
        if name != "width" and 2 * gain >= gains.get("width", 0):
            return name
    if together and 2 * (together.fill - fill) >= gains.get("width", 0):
        return "sources"
    empty_packs = packs * (1 - fill)  # up to one is the end of the data
    return "width" if gains or (fill < _FULL_ENOUGH and empty_packs > 1) else None


def _alternatives(repacker: Repacker, count_steps: Callable[[int], int], steps: int) -> list[Alternative]:
    packing = repacker.config.packing
    buffer_sizes = sorted({packing.packing_buffer_size, *_BUFFER_SIZES, AUTO}, key=buffer_order)
    pairs = list(itertools.product(BUILT_IN, buffer_sizes))
    if packing.algorithm not in BUILT_IN:  # a plug-in may be slow, so it runs with one size only
        pairs.insert(0, (packing.algorithm, packing.packing_buffer_size))
    alternatives = []
    for algorithm, size in pairs:
        packs, _, fill = repacker.pack(algorithm=algorithm, packing_buffer_size=size)
        needed = count_steps(packs)
        alternatives.append(Alternative(algorithm, size, fill, needed, steps - needed))
    return alternatives


def _packed_together(
    sampler: SegmentSampler, tokens: SourceTokens, apart: PackingResult
) -> PackedTogether | None:
    if len({key.source for key in tokens}) < 2:
        return None
    packs, _, fill = sampler.pooled_repacker(tokens).pack()
    return PackedTogether(packs, fill) if fill >= apart.fill + _MIN_GAIN and packs < apart.packs - 1 else None


def _count_by_width(packs: Packs, source_of_shard: np.ndarray) -> tuple[SourceTokens, dict[int, float]]:
    """Returns the tokens of each source at each width, and the packs of each width."""
    tokens, packs_by_width = dict[SourceAtWidth, float](), dict[int, float]()
    for width in [] if packs.widths is None else np.unique(packs.widths).tolist():
        of_width = packs.take(np.flatnonzero(packs.widths == width))
        by_source = np.bincount(source_of_shard[of_width.pieces["shard"]], of_width.pieces["length"])
        for source in np.flatnonzero(by_source).tolist():
            tokens[SourceAtWidth(source, width)] = float(by_source[source])
        packs_by_width[width] = len(of_width)
    return tokens, packs_by_width


def _source_shares(names: list[str], sampler: SegmentSampler, tokens: SourceTokens) -> list[SourceShare]:
    totals, passes = np.zeros((2, len(names)))
    for key, count in tokens.items():
        totals[key.source] += count
        passes[key.source] += count / sampler.pass_tokens(key)
    return list(map(SourceShare, names, map(round, totals.tolist()), passes.tolist()))


def describe_epoch(
    stream: PackStream,
    layout: RankLayout,
    sampler: SegmentSampler,
    origin: Cursor,
    number: int,
    thorough: bool,
) -> tuple[Epoch, Excerpt]:
    """Returns the figures of an epoch, or of what is left of it at `origin`.

    Unless `thorough`, other packers are tried only where they could gain enough to be worth a change.
    """
    planner, start, progress = stream.planner, max(Cursor(number, 0), origin), stream.progress_at(origin)
    so_far = list(itertools.takewhile(lambda interval: interval.epoch <= number, forecast(planner, progress)))
    intervals = [interval for interval in so_far if interval.epoch + interval.epochs > number]
    progress = intervals[0].before if intervals else progress
    if estimated := sampler.must_estimate(so_far):
        planned = stream.take(*origin, origin.position + _EXCERPT_PACKS)
        sampler.read(tokens := sampler.tokens_in(intervals, per_epoch=True), progress)
        packs_by_width = sampler.estimate_packs(tokens)
        scaled_pieces = [(segment.pieces, segment.scale) for segment in sampler.scaled_segments(tokens)]
    else:
        planned = stream.take(*start, stream.count_packs(number))
        tokens, packs_by_width = _count_by_width(planned, planner.catalog.source_of)
        sampler.read(tokens, progress)
        scaled_pieces = [(planned.pieces, 1.0)]

    def total(column: str) -> float:
        return sum(int(pieces[column].sum(dtype=np.int64)) * scale for pieces, scale in scaled_pieces)

    repacker = sampler.repacker(tokens, packs_by_width)
    packs, slots, fill = current = repacker.pack()
    counter = StepCounter.of(stream, layout)
    layout = counter.layouts[0]
    if counter.is_uniform or not packs:
        steps = layout.count_steps(packs)
        room = steps * layout.global_batch_size
    elif estimated:
        by_interval = [
            sampler.estimate_packs(sampler.tokens_in([each], per_epoch=True)) for each in intervals
        ]
        sizes = [counter.layouts[each.phase].global_batch_size for each in intervals]
        steps = math.ceil(
            sum(sum(each.values()) / size for each, size in zip(by_interval, sizes, strict=True))
        )
        room = packs
    else:
        runs = list(counter.runs_in_epoch(start))
        steps, room = (
            sum(run.steps for run in runs),
            sum(run.steps * run.layout.global_batch_size for run in runs),
        )
    spare_packs = 0 if layout.endless else room - packs
    count_steps = layout.count_steps if counter.is_uniform else lambda other: round(steps * other / packs)
    has_choices = packs and planner.config.packing.algorithm != WRAPPED  # no other packer takes its samples
    limits = _lift_limits(repacker, fill) if has_choices else []
    together = _packed_together(sampler, tokens, current)
    could_gain = repacker.min_packs() <= packs * (1 - _MIN_GAIN)
    segments, segments_read = sampler.count_segments(tokens)
    epoch = Epoch(
        number=number,
        first_pack=start.position,
        estimated=estimated,
        segments=segments,
        segments_packed=segments_read if estimated else segments,
        samples=round(sum(len(pieces) * scale for pieces, scale in scaled_pieces)),
        tokens=repacker.tokens,
        loss_tokens=round(total("loss")),
        alignment_slots=round(total("slots") - total("length")),
        packs=packs,
        slots=slots,
        fill=fill,
        steps=steps,
        filler_packs=max(spare_packs, 0),
        dropped_packs=max(-spare_packs, 0),
        sources=_source_shares(planner.names, sampler, tokens),
        limited_by=_binding_limit(limits, current, together),
        limits=limits,
        alternatives=_alternatives(repacker, count_steps, steps)
        if has_choices and (thorough or could_gain)
        else [],
        together=together,
    )
    largest = max(tokens, key=tokens.__getitem__, default=None)
    read_order = sampler.scaled_segments({largest: 1})[0].pieces if largest else planned.pieces
    return epoch, Excerpt(origin if estimated else start, planned, read_order)
