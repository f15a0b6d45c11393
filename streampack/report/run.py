"""A whole run: its steps, its phases, and what it takes from each source. A long one is estimated."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from streampack.plan.forecast import (
    RunInterval,
    exhausted_sources,
    forecast,
    planned_intervals,
    until_run_end,
)
from streampack.plan.phases import amounts_of
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.saved import passes_of
from streampack.plan.step_sizes import StepCounter, phase_layouts
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream
from streampack.report.sampling import SegmentSampler

# A run that is planned exactly is cut into about so many intervals, each of at least so many packs.
_INTERVALS, _MIN_INTERVAL_PACKS = 100, 64


@dataclasses.dataclass(frozen=True)
class RunPhase:
    number: int
    tokens: int | None  # as the config has them
    width: int
    global_batch_size: int
    weights: dict[str, float]  # they add up to 1
    passes: dict[str, float]  # of the sources that have no weight
    first_step: int | None  # None if the run gives it no tokens
    steps: int


@dataclasses.dataclass(frozen=True)
class RunSource:
    """What the run takes from a source, with all that was consumed before a state."""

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
    """A run from its start or from a state. One without an end is followed as far as anything changes."""

    estimated: bool
    has_an_end: bool
    epochs: int  # that it touches
    steps: int
    tokens: int
    phases: list[RunPhase]
    sources: list[RunSource]
    stretches: list[RunStretch]

    @property
    def has_schedule(self) -> bool:
        """Whether it has an end, phases or `max_passes`, so that there is more to tell than of an epoch."""
        return self.has_an_end or len(self.phases) > 1 or any(source.max_passes for source in self.sources)


def count_run_steps(stream: PackStream, layout: RankLayout, start: Cursor) -> int | None:
    """Returns the steps from a cursor to the run's end, if it has one. It plans all of the way."""
    end = stream.end()
    return None if end is None else StepCounter.of(stream, layout).between(start, end)


def _step_ranges(intervals: list[RunInterval], layouts: list[RankLayout]) -> Iterator[tuple[int, int]]:
    """Yields, for each interval, the steps that hold its first and its last pack. Each phase has a layout."""
    steps, packs, held = 0, 0.0, 0  # the steps that have begun; the epoch's packs, and those that they hold
    for at, interval in enumerate(intervals):
        layout = layouts[interval.phase]
        if at and interval.epoch != intervals[at - 1].epoch and not layout.endless:
            steps, packs, held = steps - (layout.tail == "drop" and held > round(packs)), 0, 0
        first = steps - (held > round(packs))
        if layout.endless:
            packs += interval.packs
        else:
            steps += (interval.epochs - 1) * layout.count_steps(round(interval.packs / interval.epochs))
            packs += interval.packs / interval.epochs
        begun = max(-((held - round(packs)) // layout.global_batch_size), 0)
        steps, held = steps + begun, held + begun * layout.global_batch_size
        yield first, max(steps - 1, first)


def _describe_phases(
    planner: Planner, layouts: list[RankLayout], first_steps: dict[int, int], run_steps: int
) -> Iterator[RunPhase]:
    for number, phase in enumerate(planner.phases):
        amounts = dict(
            zip(planner.names, amounts_of(planner.config, planner.catalog.sources, number), strict=True)
        )
        if phase.set_weights:
            amounts = {name: (weight, None) for name, weight in zip(amounts, phase.set_weights, strict=True)}
        total_weight = sum(weight or 0 for weight, _ in amounts.values())
        first = first_steps.get(number)
        stop = min((step for later, step in first_steps.items() if later > number), default=run_steps)
        yield RunPhase(
            number=number,
            tokens=phase.tokens,
            width=phase.width,
            global_batch_size=layouts[number].global_batch_size,
            weights={name: weight / total_weight for name, (weight, _) in amounts.items() if weight},
            passes={name: passes for name, (_, passes) in amounts.items() if passes},
            first_step=first,
            steps=0 if first is None else stop - first,
        )


def describe_run(stream: PackStream, layout: RankLayout, sampler: SegmentSampler, origin: Cursor) -> Run:
    """Returns the figures of the run from `origin` on."""
    planner, start = stream.planner, stream.progress_at(origin)
    intervals, steps = until_run_end(planner, forecast(planner, start)), None
    tokens = sampler.tokens_in(intervals)
    if estimated := sampler.must_estimate(intervals):
        sampler.read(tokens, start)
        intervals = [
            interval._replace(packs=sum(sampler.estimate_packs(sampler.tokens_in([interval])).values()))
            for interval in intervals
        ]
    else:
        packs = int(sum(count / key.width for key, count in tokens.items()))
        steps = count_run_steps(stream, layout, origin)
        interval_packs = max(packs // _INTERVALS, _MIN_INTERVAL_PACKS)
        intervals = until_run_end(planner, planned_intervals(stream, start, interval_packs))

    layouts = phase_layouts(planner.config, layout)
    end, last_step = intervals[-1].after if intervals else start, -1
    stretches, phase_first_steps, source_last_steps = [], dict[int, int](), dict[int, int]()
    for interval, (first_step, last_step) in zip(intervals, _step_ranges(intervals, layouts), strict=True):
        stretches.append(RunStretch(interval.phase, first_step, list(map(int, interval.tokens))))
        phase_first_steps.setdefault(interval.phase, first_step)
        source_last_steps |= dict.fromkeys(np.flatnonzero(interval.tokens).tolist(), last_step)
    steps, exhausted = last_step + 1 if steps is None else steps, exhausted_sources(planner, end)
    sources = [
        RunSource(
            name=source.name,
            tokens=end.sources[number].tokens,
            passes=passes_of(planner, end, number),
            max_passes=source.config.max_passes,
            last_step=source_last_steps.get(number) if number in exhausted else None,
        )
        for number, source in enumerate(planner.catalog.sources)
    ]
    return Run(
        estimated=estimated,
        has_an_end=planner.has_end,
        epochs=intervals[-1].epoch + intervals[-1].epochs - intervals[0].epoch if intervals else 0,
        steps=steps,
        tokens=end.tokens - start.tokens,
        phases=list(_describe_phases(planner, layouts, phase_first_steps, steps)),
        sources=sources,
        stretches=stretches,
    )
