"""The course of a run as stints: forecast from its weights and limits, or walked pack by pack."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streampack.plan.cursor import Cursor
from streampack.plan.phases import UNLIMITED, Phase, tokens_until
from streampack.plan.planner import Planner
from streampack.plan.progress import Progress, SourceProgress
from streampack.plan.stream import MixedStream

_SINGLE_EPOCHS = 16  # after so many, a forecast takes alike epochs together
# A run is walked if that costs no more than packing so many pieces. A pass or an epoch costs as much as
# _OVERHEAD of them, for each source.
_WORTH_WALKING, _OVERHEAD = 2_000_000, 500


class Stint(NamedTuple):
    """Part of one epoch in one phase, or several whole epochs that are alike."""

    before: Progress
    after: Progress
    epochs: int = 1
    packs: float = 0  # a forecast has none

    @property
    def epoch(self) -> int:
        return self.before.cursor.epoch

    @property
    def phase(self) -> int:
        return self.after.phase

    @property
    def tokens(self) -> np.ndarray:
        """Of each source."""
        pairs = zip(self.before.sources, self.after.sources, strict=True)
        return np.array([after.tokens - before.tokens for before, after in pairs], np.float64)


def _tokens_to_cap(phase: Phase, number: int, source: SourceProgress) -> int:
    most = phase.demands[number].most
    return (
        UNLIMITED
        if most == UNLIMITED
        else tokens_until(most, source, phase.packers[number].totals_per_pass.tokens)
    )


def capped_sources(plan: Planner, at: Progress) -> set[int]:
    """Those that have had their `max_passes`."""
    phase = plan.phases[at.phase]
    return {
        n for n, source in enumerate(at.sources) if source.tokens and _tokens_to_cap(phase, n, source) <= 0
    }


def _tokens_to_phase_end(phase: Phase, at: Progress) -> int:
    """The last phase goes on after its end."""
    is_past = phase.tokens is None or (phase.is_last and at.phase_tokens >= phase.tokens)
    return UNLIMITED if is_past else (phase.tokens or 0) - at.phase_tokens


def _after_giving(phase: Phase, at: Progress, given: list[int]) -> Progress:
    sources = list(at.sources)
    for number, (source, tokens) in enumerate(zip(at.sources, given, strict=True)):
        if tokens:
            passes, rest = divmod(source.pass_tokens + tokens, phase.packers[number].totals_per_pass.tokens)
            sources[number] = source._replace(
                passes=source.passes + passes, pass_tokens=rest, tokens=source.tokens + tokens
            )
    total = sum(given)
    weighted = sum(tokens for tokens, demand in zip(given, phase.demands, strict=True) if not demand.passes)
    counts = at.tokens + total, at.epoch_tokens + total, at.weighted_tokens + weighted
    return Progress(tuple(sources), at.cursor, *counts, at.phase, at.phase_tokens + total)


def _flow(phase: Phase, at: Progress) -> list[int]:
    """What each source gives, if tokens need no packs, until a source, the phase or the epoch ends."""
    rooms, weights, weighted_room = [], [], phase.weighted_tokens_left(at)
    for source, demand, packer in zip(at.sources, phase.demands, phase.packers, strict=True):
        room = source.weight and tokens_until(demand.limit(source), source, packer.totals_per_pass.tokens)
        rooms.append(room := max(room, 0) if demand.passes or weighted_room > 0 else 0)
        weights.append(source.weight if room else 0)
    weighted = sum(weight for weight, demand in zip(weights, phase.demands, strict=True) if not demand.passes)
    total, limits = sum(weights), [*zip(rooms, weights, strict=True), (weighted_room, weighted)]
    ends = [-(-room * total // weight) for room, weight in limits if weight]
    length = min(_tokens_to_phase_end(phase, at), phase.epoch_tokens_left(at), *ends)
    if length <= 0 or not total:
        return [0] * len(weights)
    # Sources that end together but for the rounding of their weights do so in one stint.
    slack, given, running = 1 + (length >> 20), [], 0
    for room, weight in zip(rooms, weights, strict=True):
        tokens = length * (running + weight) // total - length * running // total
        given.append(room if tokens + slack >= room else tokens)
        running += weight
    return given


def _repeated(plan: Planner, began: Progress, at: Progress, most: int) -> Stint | None:
    """Up to `most` further epochs like the one between two standings, and none in which anything ends."""
    phase, given = plan.phases[at.phase], [int(tokens) for tokens in Stint(began, at).tokens]
    if began.phase != at.phase or not any(given) or capped_sources(plan, began) != capped_sources(plan, at):
        return None
    ends = [_tokens_to_cap(phase, n, at.sources[n]) // tokens for n, tokens in enumerate(given) if tokens]
    if (epochs := min(most, _tokens_to_phase_end(phase, at) // sum(given), *ends) - 1) < 2:
        return None
    after = _after_giving(phase, at, [tokens * epochs for tokens in given])
    sources = tuple(
        source._replace(epoch_began=min(source.epoch_began + demand.passes * epochs, demand.most))
        if demand.passes
        else source
        for source, demand in zip(after.sources, phase.demands, strict=True)
    )
    cursor = Cursor(at.cursor.epoch + epochs, 0)
    return Stint(at, Progress(sources, cursor, after.tokens, 0, 0, at.phase, after.phase_tokens), epochs)


def _with_passes_ended(phase: Phase, at: Progress) -> Progress:
    """A real pass ends only when a further pack is wanted of it."""
    sources = tuple(
        source._replace(passes=source.passes + 1, pass_tokens=0)
        if source.pass_tokens and source.pass_tokens >= packer.totals_per_pass.tokens
        else source
        for source, packer in zip(at.sources, phase.packers, strict=True)
    )
    return dataclasses.replace(at, sources=sources)


def forecast(plan: Planner, at: Progress) -> Iterator[Stint]:
    """As `Planner.advance` goes from a standing, but for the sizes of packs. It may have no end."""
    first, began = at.cursor.epoch, None
    # Without lanes, a change of width has nothing to pack again.
    at = dataclasses.replace(at, sources=tuple(own._replace(leg=None, lanes=()) for own in at.sources))
    at = _with_passes_ended(plan.phases[at.phase], at if at.cursor.position else plan.weighed(at))
    while not plan.is_over(at):
        phase = plan.phases[at.phase]
        if any(given := _flow(phase, at)):
            yield (stint := Stint(at, _after_giving(phase, at, given)))
            at = stint.after
            continue
        at = plan.turn(at)
        if plan.phases[at.phase] is not phase:
            at = _with_passes_ended(plan.phases[at.phase], at)
            continue
        done = at.cursor.epoch - first
        if began and done >= _SINGLE_EPOCHS and (alike := _repeated(plan, began, at, done)):
            yield alike
            at = alike.after
        began = at = plan.weighed(at)


def walk(stream: MixedStream, at: Progress, stride: int) -> Iterator[Stint]:
    """Up to `stride` packs at a time. A stint ends where the run does, and where a source has given all."""
    plan, end = stream.plan, stream.end()
    while end is None or at.cursor < end:
        count = (
            min(stride, end.position - at.cursor.position) if end and end.epoch == at.cursor.epoch else stride
        )
        blended = plan.advance(at, count)
        givers = np.flatnonzero(Stint(at, blended.after).tokens).tolist()
        if capped := capped_sources(plan, blended.after).intersection(givers):
            owners = plan.catalog.source_of[blended.packs.pieces["shard"]]
            last = min(np.flatnonzero(owners == number)[-1] for number in capped)
            blended = plan.advance(at, int(np.searchsorted(blended.packs.offsets, last, "right")))
        if len(blended):
            yield Stint(at, blended.after, packs=len(blended))
        at = blended.after


def has_an_end(plan: Planner) -> bool:
    return bool(plan.phases[-1].tokens) or plan.phases[-1].can_be_spent()


def _is_settled(plan: Planner, at: Progress) -> bool:
    """Whether the last phase has had half an epoch, and none of its sources has `max_passes` to come."""
    phase = plan.phases[at.phase]
    caps = {n for n, own in enumerate(phase.demands) if own.most < UNLIMITED and (own.weight or own.passes)}
    return phase.is_last and 2 * at.phase_tokens >= sum(phase.quotas()) and caps <= capped_sources(plan, at)


def within_run(plan: Planner, stints: Iterable[Stint]) -> list[Stint]:
    """To the run's end. Where it has none, to the end of an epoch after which nothing changes."""
    found, length = list[Stint](), plan.phases[-1].tokens
    for stint in stints:
        at = stint.before
        if length and plan.phases[at.phase].is_last and at.phase_tokens >= length:
            break
        if found and stint.epoch != found[-1].epoch and not has_an_end(plan) and _is_settled(plan, at):
            break
        found.append(stint)
    return found


def through_epoch(stints: Iterable[Stint], epoch: int) -> list[Stint]:
    found = []
    for stint in stints:
        if stint.epoch > epoch:
            break
        found.append(stint)
    return found


def count_pieces(phase: Phase, number: int) -> int:
    """In one pass of a source, about."""
    gives = phase.packers[number].totals_per_pass
    return max(gives.samples, gives.tokens // phase.width)


def is_worth_walking(plan: Planner, stints: list[Stint]) -> bool:
    cost = 0.0
    for stint in stints:
        phase, tokens = plan.phases[stint.phase], stint.tokens
        for number in np.flatnonzero(tokens).tolist():
            passes = tokens[number] / phase.packers[number].totals_per_pass.tokens
            cost += passes * (count_pieces(phase, number) + _OVERHEAD) + stint.epochs * _OVERHEAD
    return cost <= _WORTH_WALKING
