"""The packs of an epoch and of a run: counted where they are few, and estimated where they are many."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from streampack.plan.cursor import Cursor
from streampack.plan.opened import SourceShare
from streampack.plan.packs import Packs
from streampack.plan.progress import Progress
from streampack.plan.steps import RankLayout
from streampack.plan.stream import MixedStream
from streampack.report import course
from streampack.report.run import Run, count_run_steps, describe_run
from streampack.report.specimens import SourceSpecimens, Supply
from streampack.report.trial import Specimen, Trial

_DRAWN_PACKS = 1024
_STINTS, _STINT_PACKS = 100, 64  # of a walk: about so many, each with at least so many packs


@dataclasses.dataclass(frozen=True)
class Survey:
    """An epoch, from `start` on."""

    start: Cursor
    estimated: bool
    segments: int
    segments_packed: int
    shares: list[SourceShare]
    contents: list[Specimen]  # they stand for all of its pieces
    trial: Trial
    together: Trial | None  # where sources are packed apart
    at_hand: Cursor  # from where steps can be planned quickly
    drawn_packs: Packs
    read_order: np.ndarray  # the pieces of one segment


class Surveyor:
    """It walks what is short, and forecasts what is long."""

    def __init__(self, stream: MixedStream, start: Cursor) -> None:
        self._stream, self._plan, self._start = stream, stream.plan, start
        self._specimens = SourceSpecimens(stream.plan)

    @functools.cached_property
    def _origin(self) -> Progress:
        return self._stream.progress_at(self._start)

    def _supplies(self, stints: Iterable[course.Stint], per_epoch: bool = False) -> dict[Supply, float]:
        tokens = defaultdict[Supply, float](float)
        for stint in stints:
            given = stint.tokens / (stint.epochs if per_epoch else 1)
            for source in np.flatnonzero(given).tolist():
                tokens[Supply(source, self._plan.phases[stint.phase].width)] += float(given[source])
        return tokens

    def _count(self, start: Cursor) -> tuple[Packs, dict[Supply, float], dict[int, float]]:
        """The rest of an epoch, with its tokens, and its packs of each width."""
        packs = self._stream.take(*start, self._stream.count_packs(start.epoch))
        tokens, counts = dict[Supply, float](), dict[int, float]()
        for width in [] if packs.widths is None else np.unique(packs.widths).tolist():
            own = packs.take(np.flatnonzero(packs.widths == width))
            given = np.bincount(self._plan.catalog.source_of[own.pieces["shard"]], own.pieces["length"])
            tokens |= {Supply(at, width): float(given[at]) for at in np.flatnonzero(given).tolist()}
            counts[width] = len(own)
        return packs, tokens, counts

    def _shares(self, tokens: dict[Supply, float]) -> list[SourceShare]:
        given, passes = np.zeros((2, len(self._plan.names)))
        for supply, amount in tokens.items():
            given[supply.source] += amount
            passes[supply.source] += amount / self._specimens.pass_tokens(supply)
        return list(map(SourceShare, self._plan.names, map(round, given.tolist()), passes.tolist()))

    def survey(self, epoch: int) -> Survey:
        plan, specimens, start = self._plan, self._specimens, max(Cursor(epoch, 0), self._start)
        way = course.through_epoch(course.forecast(plan, self._origin), epoch)
        own = [stint for stint in way if stint.epoch + stint.epochs > epoch]
        passes = [source.passes for source in (own[0].before if own else self._origin).sources]
        if estimated := not course.is_worth_walking(plan, way):
            specimens.read(tokens := self._supplies(own, per_epoch=True), passes)
            counts: dict[int, float] = defaultdict(float)
            for supply, amount in tokens.items():
                counts[supply.width] += specimens.count_packs(supply, amount)
            contents, at_hand = specimens.standing_for(tokens), self._start
            packs = self._stream.take(*at_hand, at_hand.position + _DRAWN_PACKS)
        else:
            packs, tokens, counts = self._count(start)
            specimens.read(tokens, passes)
            contents, at_hand = [Specimen(packs.pieces, 0, plan.pieces.width)], start
        segments, read = specimens.count_segments(tokens)
        largest = sorted(tokens.items(), key=lambda pair: -pair[1])[:1]
        return Survey(
            start=start,
            estimated=estimated,
            segments=segments,
            segments_packed=read if estimated else segments,
            shares=self._shares(tokens),
            contents=contents,
            trial=specimens.apart(tokens, counts),
            together=specimens.together(tokens) if len({own.source for own in tokens}) > 1 else None,
            at_hand=at_hand,
            drawn_packs=packs,
            read_order=specimens.standing_for(dict(largest))[0].pieces if largest else packs.pieces,
        )

    def due(self, cursor: Cursor, tokens: int) -> np.ndarray:
        """In what ratio the sources should give so many tokens from the cursor on."""
        due, left = np.zeros(len(self._plan.names)), float(tokens)
        for stint in course.forecast(self._plan, self._stream.progress_at(cursor)):
            given = stint.tokens
            due += given * min(left / given.sum(), 1)
            if (left := left - given.sum()) <= 0:
                break
        return due

    def run(self, deal: RankLayout) -> Run:
        plan, origin = self._plan, self._origin
        stints = course.within_run(plan, course.forecast(plan, origin))
        if course.is_worth_walking(plan, stints):
            packs = sum(amount / supply.width for supply, amount in self._supplies(stints).items())
            walked = course.walk(self._stream, origin, max(int(packs) // _STINTS, _STINT_PACKS))
            steps = count_run_steps(self._stream, deal, self._start)
            return describe_run(plan, deal, origin, course.within_run(plan, walked), steps, estimated=False)
        self._specimens.read(self._supplies(stints), [source.passes for source in origin.sources])
        count = self._specimens.count_packs
        stints = [
            stint._replace(packs=sum(count(*pair) for pair in self._supplies([stint]).items()))
            for stint in stints
        ]
        return describe_run(plan, deal, origin, stints, None, estimated=True)
