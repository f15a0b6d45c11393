"""A whole run: its steps, its phases, and what it takes from each source."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from streampack.plan.cursor import Cursor
from streampack.plan.phases import asked_of
from streampack.plan.planner import Planner
from streampack.plan.progress import Progress
from streampack.plan.saved import passes_of
from streampack.plan.steps import RankLayout, count_steps_between
from streampack.plan.stream import MixedStream
from streampack.report.course import Stint, capped_sources, has_an_end


@dataclasses.dataclass(frozen=True)
class RunPhase:
    number: int
    tokens: int | None  # as the config has them
    width: int
    weights: dict[str, float]  # they add up to 1
    passes: dict[str, float]  # of the sources that have no weight
    first_step: int | None  # None if the run gives it no tokens
    steps: int


@dataclasses.dataclass(frozen=True)
class RunSource:
    """With all that was consumed before a state."""

    name: str
    tokens: int
    passes: float
    max_passes: float | None
    last_step: int | None  # where `max_passes` ends it


@dataclasses.dataclass(frozen=True)
class RunStretch:
    phase: int
    first_step: int
    tokens: list[int]  # of each source


@dataclasses.dataclass(frozen=True)
class Run:
    """From its start or from a state. One without an end is taken as far as anything changes."""

    estimated: bool
    has_an_end: bool
    epochs: int  # that it touches
    steps: int
    tokens: int
    phases: list[RunPhase]
    sources: list[RunSource]
    stretches: list[RunStretch]


def count_run_steps(stream: MixedStream, deal: RankLayout, start: Cursor) -> int | None:
    """From a cursor to the run's end, if it has one. It walks all of the way."""
    end = stream.end()
    return None if end is None else count_steps_between(stream.count_packs, deal, start, end)


def _steps_of(stints: list[Stint], deal: RankLayout) -> Iterator[tuple[int, int]]:
    """For each stint, the steps with its first and its last pack."""
    before, packs, size = 0, 0.0, deal.global_batch_size  # whole epochs' steps, and the packs since
    for at, stint in enumerate(stints):
        if at and stint.epoch != stints[at - 1].epoch and not deal.endless:
            before, packs = before + deal.count_steps(round(packs)), 0
        first = before + round(packs) // size
        if deal.endless:
            packs += stint.packs
        else:
            before += (stint.epochs - 1) * deal.count_steps(round(stint.packs / stint.epochs))
            packs += stint.packs / stint.epochs
        yield first, before + max(round(packs) - 1, 0) // size


def _phases(plan: Planner, firsts: dict[int, int], steps: int) -> Iterator[RunPhase]:
    for number, phase in enumerate(plan.phases):
        asked = dict(zip(plan.names, asked_of(plan.config, plan.names, number), strict=True))
        total = sum(weight or 0 for weight, _ in asked.values())
        weights = {name: weight / total for name, (weight, _) in asked.items() if weight}
        passes = {name: own for name, (_, own) in asked.items() if own}
        first = firsts.get(number)
        stop = min((step for later, step in firsts.items() if later > number), default=steps)
        yield RunPhase(
            number, phase.tokens, phase.width, weights, passes, first, 0 if first is None else stop - first
        )


def describe_run(
    plan: Planner, deal: RankLayout, start: Progress, stints: list[Stint], steps: int | None, estimated: bool
) -> Run:
    """`steps` are the run's, if they have been counted."""
    spans, end = list(_steps_of(stints, deal)), stints[-1].after if stints else start
    if steps is None:
        steps = spans[-1][1] + 1 if spans else 0
    firsts = {stint.phase: first for stint, (first, _) in reversed(list(zip(stints, spans, strict=True)))}
    last_steps, capped = dict[int, int](), capped_sources(plan, end)
    for stint, (_, last) in zip(stints, spans, strict=True):
        last_steps |= dict.fromkeys(capped.intersection(np.flatnonzero(stint.tokens).tolist()), last)
    sources = [
        RunSource(name, end.sources[at].tokens, passes_of(plan, end, at), own.max_passes, last_steps.get(at))
        for at, (name, own) in enumerate(zip(plan.names, plan.config.data.sources, strict=True))
    ]
    return Run(
        estimated=estimated,
        has_an_end=has_an_end(plan),
        epochs=stints[-1].epoch + stints[-1].epochs - stints[0].epoch if stints else 0,
        steps=steps,
        tokens=end.tokens - start.tokens,
        phases=list(_phases(plan, firsts, steps)),
        sources=sources,
        stretches=[
            RunStretch(stint.phase, first, list(map(int, stint.tokens)))
            for stint, (first, _) in zip(stints, spans, strict=True)
        ],
    )
