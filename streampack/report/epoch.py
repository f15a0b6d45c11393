"""How an epoch packs, and how it would under other settings. Of a large one, some segments are packed."""

import dataclasses
from typing import Any

import numpy as np

from streampack.config.schema import AUTO, WRAPPED, Config
from streampack.packing.built_in import BUILT_IN
from streampack.plan.opened import SourceShare
from streampack.plan.steps import RankLayout
from streampack.report.surveys import Survey
from streampack.report.trial import Outcome, Trial

_BUFFERS = (64, 256, 1024, 4096)
_WORTH_A_CHANGE = 0.005  # of fill
_FULL_ENOUGH = 0.98


@dataclasses.dataclass(frozen=True)
class Limit:
    """The fill with one limit lifted."""

    name: str
    changes: dict[str, Any]  # by config key
    fill: float


@dataclasses.dataclass(frozen=True)
class Alternative:
    algorithm: str
    buffer_size: int | str | None
    fill: float
    steps: int
    steps_saved: int


@dataclasses.dataclass(frozen=True)
class Together:
    """The sources' samples packed together, which the planner does not do."""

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
    limits: list[Limit]
    alternatives: list[Alternative]
    together: Together | None  # only where it would gain


def buffer_order(size: int | str | None) -> tuple[bool, int]:
    """A sort key: no buffer, the sizes, and then `auto`."""
    return size == AUTO, size if isinstance(size, int) else 0


def _wider(config: Config, times: int) -> dict[str, int]:
    own = {
        f"data.phases.{number}.max_input_seq_length": phase.max_input_seq_length
        for number, phase in enumerate(config.phases)
    }
    widths = {config.key("packing.max_input_seq_length"): config.packing.max_input_seq_length} | own
    return {key: times * width for key, width in widths.items() if width}


def _limits(trial: Trial, fill: float) -> list[Limit]:
    """Best first."""
    config, packing = trial.config, trial.config.packing

    def lift(name: str, **changes: Any) -> Limit:
        keys = {config.key(f"packing.{key}"): value for key, value in changes.items()}
        return Limit(name, keys, trial.pack(**changes).fill)

    buffer = max(_BUFFERS[-1], 4 * trial.largest_buffer())
    limits = [lift("buffer", packing_buffer_size=buffer)]
    if packing.max_sequences_per_bin:
        limits.append(lift("cap", max_sequences_per_bin=None))
    if any(specimen.pictures for specimen in trial.specimens):
        limits.append(lift("picture cap", max_images_per_bin=None))
    if packing.make_sequence_length_divisible_by > 1:
        limits.append(lift("multiple", make_sequence_length_divisible_by=1))
    if packing.algorithm != "tight":
        limits.append(lift("algorithm", algorithm="tight"))
    twice, fourfold = (Limit("width", _wider(config, n), trial.pack(n).fill) for n in (2, 4))
    only_fourfold_gains = twice.fill < fill + _WORTH_A_CHANGE <= fourfold.fill
    limits.append(fourfold if only_fourfold_gains else twice)
    # A cap and a buffer of the same size hide each other.
    if packing.max_sequences_per_bin and all(limit.fill < fill + _WORTH_A_CHANGE for limit in limits):
        both = lift("cap and buffer", max_sequences_per_bin=None, packing_buffer_size=buffer)
        if both.fill >= fill + _WORTH_A_CHANGE:
            limits.append(both)
    return sorted(limits, key=lambda limit: -limit.fill)


def _verdict(limits: list[Limit], own: Outcome, together: Together | None) -> str | None:
    """A wider pack dilutes other limits too, so the width is named only where none gains half as much."""
    packs, _, fill = own
    gains = {limit.name: limit.fill - fill for limit in limits if limit.fill >= fill + _WORTH_A_CHANGE}
    for name, gain in gains.items():
        if name != "width" and 2 * gain >= gains.get("width", 0):
            return name
    if together and 2 * (together.fill - fill) >= gains.get("width", 0):
        return "sources"
    empty_packs = packs * (1 - fill)  # up to one is the end of the data
    return "width" if gains or (fill < _FULL_ENOUGH and empty_packs > 1) else None


def _alternatives(trial: Trial, deal: RankLayout, steps: int) -> list[Alternative]:
    config = trial.config
    own = config.packing.algorithm, config.packing.packing_buffer_size
    buffers = sorted({own[1], *_BUFFERS, AUTO}, key=buffer_order)
    pairs = [(algorithm, size) for algorithm in BUILT_IN for size in buffers]
    alternatives = []
    for algorithm, size in pairs if own in pairs else [own, *pairs]:  # a plug-in may be slow: it runs once
        packs, _, fill = trial.pack(algorithm=algorithm, packing_buffer_size=size)
        needed = deal.count_steps(packs)
        alternatives.append(Alternative(algorithm, size, fill, needed, steps - needed))
    return alternatives


def _together(trial: Trial | None, apart: Outcome) -> Together | None:
    if trial is None:
        return None
    packs, _, fill = trial.pack()
    return Together(packs, fill) if fill >= apart.fill + _WORTH_A_CHANGE and packs < apart.packs - 1 else None


def describe_epoch(survey: Survey, deal: RankLayout, *, thorough: bool = True) -> Epoch:
    """Unless `thorough`, other packers are tried only where they could gain what is worth a change."""

    def total(column: str) -> float:
        return sum(int(each.pieces[column].sum(dtype=np.int64)) * each.scale for each in survey.contents)

    trial = survey.trial
    packs, slots, fill = own = trial.pack()
    steps = deal.count_steps(packs)
    spare = 0 if deal.endless else steps * deal.global_batch_size - packs
    has_choices = packs and trial.config.packing.algorithm != WRAPPED  # no other packer takes its samples
    limits, together = _limits(trial, fill) if has_choices else [], _together(survey.together, own)
    could_gain = trial.fewest_packs() <= packs * (1 - _WORTH_A_CHANGE)
    return Epoch(
        number=survey.start.epoch,
        first_pack=survey.start.position,
        estimated=survey.estimated,
        segments=survey.segments,
        segments_packed=survey.segments_packed,
        samples=round(sum(len(each.pieces) * each.scale for each in survey.contents)),
        tokens=trial.tokens,
        loss_tokens=round(total("loss")),
        alignment_slots=round(total("slots") - total("length")),
        packs=packs,
        slots=slots,
        fill=fill,
        steps=steps,
        filler_packs=max(spare, 0),
        dropped_packs=max(-spare, 0),
        sources=survey.shares,
        limited_by=_verdict(limits, own, together),
        limits=limits,
        alternatives=_alternatives(trial, deal, steps) if has_choices and (thorough or could_gain) else [],
        together=together,
    )
