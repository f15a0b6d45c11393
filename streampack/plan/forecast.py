"""What a run takes from each source, epoch by epoch and phase by phase.

`forecast` works that out from the weights and limits alone, and packs nothing, so a run of any length is
quick. `planned_intervals` gives the same account exactly, at the cost of planning every pack.

A change to when sources, phases or epochs end must be made both here and in the planner.
`tests/plan/test_forecast.py` compares the two.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streampack.plan.phases import UNLIMITED, Phase, tokens_until
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor, Progress, SourceProgress
from streampack.plan.stream import PackStream

_SINGLE_EPOCHS = 16  # after so many, a forecast takes equal epochs together


class RunInterval(NamedTuple):
    """Part of one epoch in one phase, or several whole epochs that take the same from each source."""

    before: Progress
    after: Progress
    epochs: int = 1
    packs: float = 0  # a forecast does not know them

    @property
    def epoch(self) -> int:
        """The first epoch that the interval covers."""
        return self.before.cursor.epoch

    @property
    def phase(self) -> int:
        return self.after.phase

    @property
    def tokens(self) -> np.ndarray:
        """The tokens that the interval takes from each source."""
        pairs = zip(self.before.sources, self.after.sources, strict=True)
        return np.array([after.tokens - before.tokens for before, after in pairs], np.float64)


def pass_tokens(phase: Phase, source: int) -> int:
    """Returns the tokens in one pass over a source, at the phase's width."""
    return phase.packers[source].totals_per_pass.tokens


def _tokens_to_max_passes(phase: Phase, number: int, source: SourceProgress) -> int:
    max_passes = phase.demands[number].most
    if max_passes == UNLIMITED:
        return UNLIMITED
    return tokens_until(max_passes, source, pass_tokens(phase, number))


def exhausted_sources(planner: Planner, progress: Progress) -> set[int]:
    """Returns the numbers of the sources that have had their `max_passes`."""
    phase = planner.phases[progress.phase]
    return {
        number
        for number, source in enumerate(progress.sources)
        if source.tokens and _tokens_to_max_passes(phase, number, source) <= 0
    }


def _tokens_to_phase_end(phase: Phase, progress: Progress) -> int:
    """The last phase goes on after its end, and is then unlimited."""
    if phase.tokens is None or (phase.is_last and progress.phase_tokens >= phase.tokens):
        return UNLIMITED
    return phase.tokens - progress.phase_tokens


def _consume(phase: Phase, progress: Progress, taken: list[int]) -> Progress:
    """Returns the progress after so many more tokens of each source."""
    sources = list(progress.sources)
    for number, (source, tokens) in enumerate(zip(progress.sources, taken, strict=True)):
        if tokens:
            passes, rest = divmod(source.pass_tokens + tokens, pass_tokens(phase, number))
            sources[number] = source._replace(
                passes=source.passes + passes, pass_tokens=rest, tokens=source.tokens + tokens
            )
    weighted = sum(tokens for tokens, demand in zip(taken, phase.demands, strict=True) if not demand.passes)
    return dataclasses.replace(
        progress,
        sources=tuple(sources),
        tokens=progress.tokens + sum(taken),
        epoch_tokens=progress.epoch_tokens + sum(taken),
        weighted_tokens=progress.weighted_tokens + weighted,
        phase_tokens=progress.phase_tokens + sum(taken),
    )


def _tokens_until_change(phase: Phase, progress: Progress) -> list[int]:
    """Returns what each source gives, in the ratio of the weights, until a source, phase or epoch ends."""
    budgets, weights, weighted_budget = [], [], phase.weighted_tokens_left(progress)
    for number, (source, demand) in enumerate(zip(progress.sources, phase.demands, strict=True)):
        budget = 0
        if source.weight and (demand.passes or weighted_budget > 0):
            budget = max(tokens_until(demand.limit(source), source, pass_tokens(phase, number)), 0)
        budgets.append(budget)
        weights.append(source.weight if budget else 0)
    total = sum(weights)
    weighted = sum(weight for weight, demand in zip(weights, phase.demands, strict=True) if not demand.passes)
    limits = [*zip(budgets, weights, strict=True), (weighted_budget, weighted)]
    ends = [-(-budget * total // weight) for budget, weight in limits if weight]
    length = min(_tokens_to_phase_end(phase, progress), phase.epoch_tokens_left(progress), *ends)
    if length <= 0 or not total:
        return [0] * len(weights)
    # Sources that end together but for the rounding of their weights do so in one interval.
    slack, taken, weight_before = 1 + (length >> 20), [], 0
    for budget, weight in zip(budgets, weights, strict=True):
        tokens = length * (weight_before + weight) // total - length * weight_before // total
        taken.append(budget if tokens + slack >= budget else tokens)
        weight_before += weight
    return taken


def _equal_epochs(planner: Planner, previous: Progress, progress: Progress, limit: int) -> RunInterval | None:
    """Returns fewer than `limit` further epochs like the one since `previous`, if nothing ends in them."""
    phase = planner.phases[progress.phase]
    taken = [int(tokens) for tokens in RunInterval(previous, progress).tokens]
    if (
        previous.phase != progress.phase
        or not any(taken)
        or exhausted_sources(planner, previous) != exhausted_sources(planner, progress)
    ):
        return None
    ends = [
        _tokens_to_max_passes(phase, number, progress.sources[number]) // tokens
        for number, tokens in enumerate(taken)
        if tokens
    ]
    if (epochs := min(limit, _tokens_to_phase_end(phase, progress) // sum(taken), *ends) - 1) < 2:
        return None
    after = _consume(phase, progress, [tokens * epochs for tokens in taken])
    sources = tuple(
        source._replace(epoch_began=min(source.epoch_began + demand.passes * epochs, demand.most))
        if demand.passes
        else source
        for source, demand in zip(after.sources, phase.demands, strict=True)
    )
    cursor = Cursor(progress.cursor.epoch + epochs, 0)
    after = dataclasses.replace(after, sources=sources, cursor=cursor, epoch_tokens=0, weighted_tokens=0)
    return RunInterval(progress, after, epochs)


def _end_full_passes(planner: Planner, progress: Progress) -> Progress:
    """Ends each pass that has given all its tokens. The planner does so only when it wants a further pack."""
    phase = planner.phases[progress.phase]
    sources = tuple(
        source._replace(passes=source.passes + 1, pass_tokens=0)
        if source.pass_tokens and source.pass_tokens >= pass_tokens(phase, number)
        else source
        for number, source in enumerate(progress.sources)
    )
    return dataclasses.replace(progress, sources=sources)


def forecast(planner: Planner, progress: Progress) -> Iterator[RunInterval]:
    """Yields, perhaps without end, what `Planner.advance` would take if every pack were one token."""
    first_epoch, epoch_start = progress.cursor.epoch, progress
    # Without lanes, a change of width has nothing to pack again.
    sources = tuple(source._replace(pass_order=None, lanes=()) for source in progress.sources)
    progress = dataclasses.replace(progress, sources=sources)
    progress = _end_full_passes(planner, progress if progress.cursor.position else planner.weighed(progress))
    while not planner.is_over(progress):
        phase = planner.phases[progress.phase]
        if any(taken := _tokens_until_change(phase, progress)):
            yield (interval := RunInterval(progress, _consume(phase, progress, taken)))
            progress = interval.after
            continue
        progress = planner.turn(progress)
        if planner.phases[progress.phase] is not phase:
            progress = _end_full_passes(planner, progress)
            continue
        epochs = progress.cursor.epoch - first_epoch
        if epochs >= _SINGLE_EPOCHS and (joined := _equal_epochs(planner, epoch_start, progress, epochs)):
            yield joined
            progress = joined.after
        epoch_start = progress = planner.weighed(progress)


def planned_intervals(stream: PackStream, progress: Progress, max_packs: int) -> Iterator[RunInterval]:
    """Yields the run's real packs. An interval ends where the run does, and where a source is exhausted."""
    planner, end = stream.planner, stream.end()
    while end is None or progress.cursor < end:
        count = max_packs
        if end and end.epoch == progress.cursor.epoch:
            count = min(count, end.position - progress.cursor.position)
        planned = planner.advance(progress, count)
        used = np.flatnonzero(RunInterval(progress, planned.after).tokens).tolist()
        if exhausted := exhausted_sources(planner, planned.after).intersection(used):
            source_of_piece = planner.catalog.source_of[planned.packs.pieces["shard"]]
            last_piece = min(np.flatnonzero(source_of_piece == number)[-1] for number in exhausted)
            count = int(np.searchsorted(planned.packs.offsets, last_piece, "right"))
            planned = planner.advance(progress, count)
        if len(planned):
            yield RunInterval(progress, planned.after, packs=len(planned))
        progress = planned.after


def _is_steady(planner: Planner, progress: Progress) -> bool:
    """Returns whether the last phase has had half an epoch, and no source has its `max_passes` to come."""
    phase = planner.phases[progress.phase]
    limited = {
        number
        for number, demand in enumerate(phase.demands)
        if demand.most < UNLIMITED and (demand.weight or demand.passes)
    }
    return (
        phase.is_last
        and 2 * progress.phase_tokens >= sum(phase.quotas())
        and limited <= exhausted_sources(planner, progress)
    )


def until_run_end(planner: Planner, intervals: Iterable[RunInterval]) -> list[RunInterval]:
    """Returns the intervals of the run. One without an end is cut after an epoch that later ones are like."""
    kept, last_phase_tokens = list[RunInterval](), planner.phases[-1].tokens
    for interval in intervals:
        start = interval.before
        if (
            last_phase_tokens
            and planner.phases[start.phase].is_last
            and start.phase_tokens >= last_phase_tokens
        ):
            break
        begins_epoch = kept and interval.epoch != kept[-1].epoch
        if begins_epoch and not planner.has_end and _is_steady(planner, start):
            break
        kept.append(interval)
    return kept
