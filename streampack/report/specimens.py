"""Segments of the sources, which tell how each source packs without walking the run."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.randomness import derive_key
from streampack.base.tables import join_tables
from streampack.plan.packs import PIECE
from streampack.plan.planner import Planner
from streampack.plan.progress import PassOrder, Unread
from streampack.plan.source import SourcePacker
from streampack.report.course import count_pieces
from streampack.report.dataset import spread
from streampack.report.trial import Specimen, Trial

_PIECES = 800_000  # that are read, beyond one segment of each source, and that a trial packs
_POOLED_PIECES = 400_000
_ENOUGH_PACKS, _PASSES = 256, 64  # of one tiny source; of all of them together


class Supply(NamedTuple):
    """A source as it is packed at one width."""

    source: int
    width: int


class _Sampled(NamedTuple):
    specimens: list[Specimen]
    segments: int  # in a pass
    tokens: int
    packs: int


def _read(packer: SourcePacker, leg: PassOrder, lane: int, mark: int, width: int) -> tuple[Specimen, int]:
    """The segment that begins at a position, and its end."""
    positions, samples, _ = packer.read(leg, lane, Unread(mark))
    pieces = packer.pieces_in_order(leg, samples)[0]
    return Specimen(pieces, derive_key(leg.key, "packer", mark), width, leg), positions.stop


def _whole_pass(packer: SourcePacker, leg: PassOrder, width: int) -> Iterator[Specimen]:
    for lane in range(leg.lanes):
        mark = packer.lane(leg, lane).start
        while mark < packer.lane(leg, lane).stop:
            specimen, mark = _read(packer, leg, lane, mark, width)
            yield specimen


def _some_segments(
    packer: SourcePacker, leg: PassOrder, width: int, share: float
) -> tuple[list[Specimen], int]:
    """About this share of a pass's segments, from all over it, and how many it has."""
    firsts = {0: _read(packer, leg, 0, 0, width)}
    in_a_lane = -(-len(packer.lane(leg, 0)) // firsts[0][1])
    segments, found = in_a_lane * leg.lanes, [firsts[0][0]]
    for number in spread(segments, math.ceil(share * segments))[1:]:
        lane, within = divmod(number, in_a_lane)
        positions = packer.lane(leg, lane)
        if lane not in firsts:  # it gives the size of that lane's segments
            firsts[lane] = _read(packer, leg, lane, positions.start, width)
        if not within:
            found.append(firsts[lane][0])
        elif (mark := positions.start + within * (firsts[lane][1] - positions.start)) < positions.stop:
            found.append(_read(packer, leg, lane, mark, width)[0])
    if not any(each.tokens for each in found):  # all that is selected lies elsewhere
        found = [next(each for each in _whole_pass(packer, leg, width) if each.tokens)]
    return found, segments


def _thinned(specimens: list[Specimen], count: int) -> list[Specimen]:
    """So many of them, picked in proportion to the tokens that they stand for."""
    ends = np.cumsum([each.tokens * each.scale for each in specimens])
    hits = Counter(np.searchsorted(ends, spread(max(int(ends[-1]), 1), count), "right").tolist())
    return [specimens[at]._replace(scale=times / specimens[at].tokens) for at, times in hits.items()]


class SourceSpecimens:
    """Each source is read once for each width, when it is first asked for."""

    def __init__(self, plan: Planner) -> None:
        self._plan, self._phases = plan, {phase.width: phase for phase in plan.phases}
        self._sampled: dict[Supply, _Sampled] = {}

    def pass_tokens(self, supply: Supply) -> int:
        return self._phases[supply.width].packers[supply.source].totals_per_pass.tokens

    def read(self, tokens: Mapping[Supply, float], passes: Sequence[int]) -> None:
        """Sources that give more tokens have more segments read, each from the pass with that number."""
        total = sum(tokens.values())
        pieces = {own: count_pieces(self._phases[own.width], own.source) for own in tokens}
        are_few = sum(pieces.values()) <= _PIECES
        for supply in (own for own in tokens if own not in self._sampled):
            packer = self._phases[supply.width].packers[supply.source]
            leg = packer.begin_order(passes[supply.source], 0)[0]
            if are_few or (share := _PIECES * tokens[supply] / total / pieces[supply]) >= 1:
                segments = len(found := list(_whole_pass(packer, leg, supply.width)))
                # A tiny source's few packs differ much from pass to pass.
                wanted = min(tokens[supply], _ENOUGH_PACKS * supply.width) / self.pass_tokens(supply)
                for later in range(1, min(math.ceil(wanted), _PASSES // len(tokens))):
                    found += _whole_pass(
                        packer, packer.begin_order(passes[supply.source] + later, 0)[0], supply.width
                    )
            else:
                found, segments = _some_segments(packer, leg, supply.width, share)
            found = list(map(self._with_picture_cap, found))
            packs = sum(each.count_packs(self._plan.config) for each in found)
            self._sampled[supply] = _Sampled(found, segments, sum(each.tokens for each in found), packs)

    def _with_picture_cap(self, specimen: Specimen) -> Specimen:
        return specimen._replace(pictures=self._plan.pieces.picture_cap(specimen.pieces))

    def count_packs(self, supply: Supply, tokens: float) -> float:
        return tokens * self._sampled[supply].packs / self._sampled[supply].tokens

    def count_segments(self, tokens: Mapping[Supply, float]) -> tuple[int, int]:
        """The segments that give these tokens, and how many of them have been read."""
        total = read = 0
        for supply, amount in tokens.items():
            needed = math.ceil(self._sampled[supply].segments * amount / self.pass_tokens(supply))
            total, read = total + needed, read + min(needed, len(self._sampled[supply].specimens))
        return total, read

    def standing_for(self, tokens: Mapping[Supply, float]) -> list[Specimen]:
        return [
            each._replace(scale=amount / self._sampled[supply].tokens)
            for supply, amount in tokens.items()
            for each in self._sampled[supply].specimens
            if len(each.pieces)
        ]

    def apart(self, tokens: Mapping[Supply, float], packs: dict[int, float]) -> Trial:
        """As the plan packs them, into so many packs of each width."""
        specimens = self.standing_for(tokens)
        if (pieces := sum(len(each.pieces) for each in specimens)) > 2 * _PIECES:
            by_width = [[each for each in specimens if each.width == width] for width in packs]
            specimens = [each for own in by_width for each in _thinned(own, len(own) * _PIECES // pieces + 1)]
        return Trial(self._plan.config, specimens, round(sum(tokens.values()))).fitted_to(packs)

    def together(self, tokens: Mapping[Supply, float]) -> Trial:
        """As if the sources' samples were mixed evenly, and then packed."""
        specimens = []
        for width in dict.fromkeys(supply.width for supply in tokens):
            own = {supply: amount for supply, amount in tokens.items() if supply.width == width}
            parts = [join_tables(PIECE, [each.pieces for each in self._sampled[at].specimens]) for at in own]
            counts = [
                len(part) * own[at] / self._sampled[at].tokens for at, part in zip(own, parts, strict=True)
            ]
            kept = min(1, _POOLED_PIECES / sum(counts))
            parts = [np.resize(part, math.ceil(n * kept)) for part, n in zip(parts, counts, strict=True)]
            due = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in parts])
            pieces = join_tables(PIECE, parts).take(np.argsort(due, kind="stable"))
            pooled = self._sampled[max(own, key=own.__getitem__)].specimens[0]._replace(pieces=pieces)
            pooled = self._with_picture_cap(pooled)
            specimens.append(pooled._replace(scale=sum(own.values()) / max(pooled.tokens, 1)))
        return Trial(self._plan.config, specimens, round(sum(tokens.values())))
