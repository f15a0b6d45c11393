"""Estimates of how sources pack: some of their segments are read, packed, and scaled up to the whole."""

import dataclasses
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import join_tables
from streampack.base.randomness import derive_key
from streampack.config.schema import WRAPPED, Config
from streampack.media import kinds
from streampack.plan.forecast import RunInterval, pass_tokens
from streampack.plan.packs import PIECE, slots_of
from streampack.plan.planner import Planner
from streampack.plan.progress import PassOrder, Progress, Unread
from streampack.plan.segment_packing import pack_segment, packer_arguments, sized_for
from streampack.plan.source import SourcePacker
from streampack.plan.spans import SpanCap

# Figures are exact if planning them costs no more than packing so many pieces. For each source, a pass or an
# epoch costs as much as `_OVERHEAD_PIECES`.
MAX_EXACT_PIECES, _OVERHEAD_PIECES = 2_000_000, 500
MAX_SAMPLED_PIECES = 800_000  # beyond one segment of each source
_MAX_POOLED_PIECES = 400_000
_ENOUGH_PACKS = 256  # of one tiny source
_MAX_PASSES = 64  # of all tiny sources together


def spread_evenly(total: int, count: int) -> list[int]:
    """Returns one number from each of `count` equal parts of 0..total, or all numbers if they are fewer.

    Their places within the parts vary, so data with a period does not show the same side to all.
    """
    if total <= count:
        return list(range(total))
    cuts = [total * at // count for at in range(count + 1)]
    return [cuts[at] + (cuts[at + 1] - cuts[at]) * ((at + 1) * 618 % 1000) // 1000 for at in range(count)]


class SourceAtWidth(NamedTuple):
    source: int
    width: int


SourceTokens = Mapping[SourceAtWidth, float]


class SampledSegment(NamedTuple):
    """A segment's pieces as they enter the packing buffer."""

    pieces: np.ndarray
    seed: int
    width: int
    order: PassOrder
    scale: float = 1.0  # how many such segments it stands for
    span_cap: SpanCap | None = None

    @property
    def tokens(self) -> int:
        return int(self.pieces["length"].sum(dtype=np.int64))

    def buffer_size(self, config: Config) -> int:
        packer = packer_arguments(config) | {"capacity": self.width}
        return sized_for(packer, self.pieces["slots"], self.order.buffers)["buffer_size"]

    def count_packs(self, config: Config, width_factor: int = 1) -> int:
        slots, width = self.pieces["slots"].astype(np.int64), width_factor * self.width
        if config.packing.algorithm == WRAPPED:
            total = slots.sum() if config.packing.document_masking else self.tokens
            return int(-(-total // (width - config.packing.overlap)))
        packer = packer_arguments(config) | {"capacity": width}
        span_cap = self.span_cap if kinds.span_caps(config.packing) else None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # these settings are only tried
            return len(pack_segment(slots, packer, self.order, self.seed, "a report", span_cap))

    def min_packs(self, config: Config) -> int:
        """Returns a number of packs that no packer can go below."""
        by_slots = -(-int(self.pieces["slots"].sum(dtype=np.int64)) // self.width)
        cap = config.packing.max_sequences_per_bin
        return max(by_slots, -(-len(self.pieces) // cap)) if cap else by_slots

    def padded_to(self, multiple: int) -> "SampledSegment":
        pieces = self.pieces.copy()
        pieces["slots"] = slots_of(pieces["length"], multiple)
        return self._replace(pieces=pieces)


class PackingResult(NamedTuple):
    packs: int
    slots: int
    fill: float


@dataclasses.dataclass(frozen=True)
class Repacker:
    """Packs sampled segments under changed settings, and scales the result up to all of their `tokens`."""

    config: Config
    segments: list[SampledSegment]
    tokens: int

    def _packs_by_width(self, config: Config, width_factor: int = 1) -> dict[int, float]:
        packs, multiple = defaultdict[int, float](float), config.packing.make_sequence_length_divisible_by
        for segment in self.segments:
            if multiple != self.config.packing.make_sequence_length_divisible_by:
                segment = segment.padded_to(multiple)
            packs[width_factor * segment.width] += segment.count_packs(config, width_factor) * segment.scale
        return packs

    def pack(self, width_factor: int = 1, **changes: Any) -> PackingResult:
        """Returns the result with the widths multiplied, and with these keys of `packing` changed."""
        if changes.get("algorithm", self.config.packing.algorithm) != self.config.packing.algorithm:
            changes |= {"balanced_knapsack_delta": None, "options": {}}
        by_width = self._packs_by_width(self.config.with_packing(**changes), width_factor)
        slots = sum(width * round(packs) for width, packs in by_width.items())
        fill = min(self.tokens / slots, 1.0) if slots else 0.0  # a few packs may have been rounded down
        return PackingResult(sum(map(round, by_width.values())), slots, fill)

    def calibrated(self, packs_by_width: Mapping[int, float]) -> "Repacker":
        """Returns a repacker that is scaled to give these packs under the config's own settings."""
        unscaled = self._packs_by_width(self.config)
        segments = [
            segment._replace(scale=segment.scale * packs_by_width[segment.width] / unscaled[segment.width])
            for segment in self.segments
        ]
        return dataclasses.replace(self, segments=segments)

    def min_packs(self) -> float:
        return sum(segment.min_packs(self.config) * segment.scale for segment in self.segments)

    def max_buffer_size(self) -> int:
        return max((segment.buffer_size(self.config) for segment in self.segments), default=1)


def _read_segment(
    packer: SourcePacker, order: PassOrder, lane: int, position: int, width: int
) -> tuple[SampledSegment, int]:
    """Returns the segment that begins at a position, and the position of the next."""
    positions, samples, _ = packer.read(order, lane, Unread(position))
    pieces = packer.pieces_in_order(order, samples)[0]
    return SampledSegment(pieces, derive_key(order.key, "packer", position), width, order), positions.stop


def _read_pass(packer: SourcePacker, order: PassOrder, width: int) -> Iterator[SampledSegment]:
    for lane in range(order.lanes):
        position = packer.lane(order, lane).start
        while position < packer.lane(order, lane).stop:
            segment, position = _read_segment(packer, order, lane, position, width)
            yield segment


def _read_part_of_pass(
    packer: SourcePacker, order: PassOrder, width: int, share: float
) -> tuple[list[SampledSegment], int]:
    """Returns about this share of a pass's segments, from all over it, and how many the pass has."""
    if order.chunk:
        chunks = packer.chunks(order)
        places = spread_evenly(chunks.count, math.ceil(share * chunks.count))
        segments = [_read_segment(packer, order, 0, chunks.start(place), width)[0] for place in places]
        return _with_tokens(segments, packer, order, width), chunks.count
    lane_heads = {0: _read_segment(packer, order, 0, 0, width)}  # they give the size of each lane's segments
    per_lane = -(-len(packer.lane(order, 0)) // lane_heads[0][1])
    total, segments = per_lane * order.lanes, [lane_heads[0][0]]
    for number in spread_evenly(total, math.ceil(share * total))[1:]:
        lane, within = divmod(number, per_lane)
        positions = packer.lane(order, lane)
        if lane not in lane_heads:
            lane_heads[lane] = _read_segment(packer, order, lane, positions.start, width)
        head, head_end = lane_heads[lane]
        if not within:
            segments.append(head)
        elif (position := positions.start + within * (head_end - positions.start)) < positions.stop:
            segments.append(_read_segment(packer, order, lane, position, width)[0])
    return _with_tokens(segments, packer, order, width), total


def _with_tokens(
    segments: list[SampledSegment], packer: SourcePacker, order: PassOrder, width: int
) -> list[SampledSegment]:
    """Returns these segments, or another if all that is selected lies elsewhere."""
    if any(segment.tokens for segment in segments):
        return segments
    return [next(segment for segment in _read_pass(packer, order, width) if segment.tokens)]


def _subsample(segments: list[SampledSegment], count: int) -> list[SampledSegment]:
    """Returns up to `count` of the segments, picked in proportion to the tokens that they stand for."""
    ends = np.cumsum([segment.tokens * segment.scale for segment in segments])
    hits = Counter(np.searchsorted(ends, spread_evenly(max(int(ends[-1]), 1), count), "right").tolist())
    return [segments[at]._replace(scale=times / segments[at].tokens) for at, times in hits.items()]


class _SampledSource(NamedTuple):
    segments: list[SampledSegment]
    segments_per_pass: int
    tokens: int  # in `segments`, as `packs` are
    packs: int


class SegmentSampler:
    """Reads segments of each source once for each width. Estimates are for what `read` has been given."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._phase_by_width = planner, {phase.width: phase for phase in planner.phases}
        self._sampled: dict[SourceAtWidth, _SampledSource] = {}

    def _packer(self, key: SourceAtWidth) -> SourcePacker:
        return self._phase_by_width[key.width].packers[key.source]

    def pass_tokens(self, key: SourceAtWidth) -> int:
        return pass_tokens(self._phase_by_width[key.width], key.source)

    def _pass_pieces(self, key: SourceAtWidth) -> int:
        """Returns about how many pieces one pass has."""
        return max(self._packer(key).totals_per_pass.samples, self.pass_tokens(key) // key.width)

    def tokens_in(self, intervals: Iterable[RunInterval], *, per_epoch: bool = False) -> SourceTokens:
        """Returns what the intervals take from each source at each width, in all or in one epoch of each."""
        tokens = defaultdict[SourceAtWidth, float](float)
        for interval in intervals:
            taken = interval.tokens / (interval.epochs if per_epoch else 1)
            width = self._planner.phases[interval.phase].width
            for source in np.flatnonzero(taken).tolist():
                tokens[SourceAtWidth(source, width)] += float(taken[source])
        return tokens

    def must_estimate(self, intervals: Iterable[RunInterval]) -> bool:
        """Returns whether planning every pack of these intervals would take too long for a report."""
        cost = 0.0
        for interval in intervals:
            for key, tokens in self.tokens_in([interval]).items():
                passes = tokens / self.pass_tokens(key)
                cost += passes * self._pass_pieces(key) + (passes + interval.epochs) * _OVERHEAD_PIECES
        return cost > MAX_EXACT_PIECES

    def read(self, tokens: SourceTokens, progress: Progress) -> None:
        """Reads from the pass that each source is in, and more segments of those that give more tokens."""
        total, are_few = sum(tokens.values()), sum(map(self._pass_pieces, tokens)) <= MAX_SAMPLED_PIECES
        for key in (key for key in tokens if key not in self._sampled):
            packer, first_pass = self._packer(key), progress.sources[key.source].passes
            has_chunks = progress.batch_size and key.source in self._planner.large_sources
            order = (packer.chunked() if has_chunks else None) or packer.begin_order(first_pass, 0)[0]
            share = MAX_SAMPLED_PIECES * tokens[key] / total / self._pass_pieces(key)
            if are_few or share >= 1:
                per_pass = len(segments := list(_read_pass(packer, order, key.width)))
                # A tiny source's few packs differ much from pass to pass.
                passes = math.ceil(min(tokens[key], _ENOUGH_PACKS * key.width) / self.pass_tokens(key))
                for later in range(1, min(passes, _MAX_PASSES // len(tokens))):
                    segments += _read_pass(packer, packer.begin_order(first_pass + later, 0)[0], key.width)
            else:
                segments, per_pass = _read_part_of_pass(packer, order, key.width, share)
            segments = list(map(self._with_span_cap, segments))
            self._sampled[key] = _SampledSource(
                segments,
                per_pass,
                tokens=sum(segment.tokens for segment in segments),
                packs=sum(segment.count_packs(self._planner.config) for segment in segments),
            )

    def _with_span_cap(self, segment: SampledSegment) -> SampledSegment:
        return segment._replace(span_cap=self._planner.pieces.span_cap(segment.pieces))

    def estimate_packs(self, tokens: SourceTokens) -> dict[int, float]:
        """Returns the packs of each width that these tokens make."""
        packs = defaultdict[int, float](float)
        for key, count in tokens.items():
            packs[key.width] += count * self._sampled[key].packs / self._sampled[key].tokens
        return packs

    def count_segments(self, tokens: SourceTokens) -> tuple[int, int]:
        """Returns how many segments give these tokens, and how many of those have been read."""
        total = read = 0
        for key, count in tokens.items():
            needed = math.ceil(self._sampled[key].segments_per_pass * count / self.pass_tokens(key))
            total, read = total + needed, read + min(needed, len(self._sampled[key].segments))
        return total, read

    def scaled_segments(self, tokens: SourceTokens) -> list[SampledSegment]:
        """Returns the segments that have been read, scaled to stand for these tokens."""
        return [
            segment._replace(scale=count / self._sampled[key].tokens)
            for key, count in tokens.items()
            for segment in self._sampled[key].segments
            if len(segment.pieces)
        ]

    def repacker(self, tokens: SourceTokens, packs_by_width: Mapping[int, float]) -> Repacker:
        """Returns a repacker that keeps the sources apart, as the planner does to make these packs."""
        segments = self.scaled_segments(tokens)
        if (pieces := sum(len(segment.pieces) for segment in segments)) > 2 * MAX_SAMPLED_PIECES:
            groups = [[segment for segment in segments if segment.width == width] for width in packs_by_width]
            segments = [
                segment
                for group in groups
                for segment in _subsample(group, len(group) * MAX_SAMPLED_PIECES // pieces + 1)
            ]
        return Repacker(self._planner.config, segments, round(sum(tokens.values()))).calibrated(
            packs_by_width
        )

    def pooled_repacker(self, tokens: SourceTokens) -> Repacker:
        """Returns a repacker that mixes the sources' samples evenly before it packs them."""
        segments = [
            self._pooled_segment({key: count for key, count in tokens.items() if key.width == width})
            for width in dict.fromkeys(key.width for key in tokens)
        ]
        return Repacker(self._planner.config, segments, round(sum(tokens.values())))

    def _pooled_segment(self, tokens: SourceTokens) -> SampledSegment:
        parts, counts = [], []
        for key, count in tokens.items():
            parts.append(join_tables(PIECE, [segment.pieces for segment in self._sampled[key].segments]))
            counts.append(len(parts[-1]) * count / self._sampled[key].tokens)
        share = min(1, _MAX_POOLED_PIECES / sum(counts))
        parts = [np.resize(part, math.ceil(count * share)) for part, count in zip(parts, counts, strict=True)]
        # Parts of 2 and 4 pieces get the places [1/4, 3/4] and [1/8, 3/8, 5/8, 7/8].
        places = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in parts])
        pieces = join_tables(PIECE, parts).take(np.argsort(places, kind="stable"))
        largest = self._sampled[max(tokens, key=tokens.__getitem__)]
        pooled = self._with_span_cap(largest.segments[0]._replace(pieces=pieces))
        return pooled._replace(scale=sum(tokens.values()) / max(pooled.tokens, 1))
