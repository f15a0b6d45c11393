"""Where a shard's media lie among its tokens, the cuts that leave each span whole, and the caps on a pack.

Packers see only tokens. A pack of theirs with too many spans is taken apart, and so are some with room
for more. Their samples wait, and are packed by all limits. Saved states depend on every choice made here.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, offsets_of, span_indices
from streampack.base.jit import kernel, lean_kernel
from streampack.config.schema import PackingConfig
from streampack.errors import ConfigError, StateError
from streampack.formats.shard import Shard
from streampack.media.kind import Cap, MediaKind
from streampack.media.kinds import kinds_under
from streampack.media.processor import ProcessorInfo
from streampack.packing.bins import Bins
from streampack.plan.groups import ShardGroups
from streampack.plan.overlong import name_sample
from streampack.plan.packs import PIECE, WHOLE_GROUP

_BEYOND = 1 << 62
_REACH = 512  # of the waiting samples, a pack chooses among so many of the oldest


class MediaLoad(NamedTuple):
    """For each of some pieces, its spans under each cap, and what all its spans cost their encoders."""

    counts: np.ndarray  # a column for each cap
    costs: np.ndarray  # in tokens of text


def may_be_crowded(shard: Shard, caps: Mapping[Cap, int]) -> bool:
    """Whether a sample of it may have more spans than a pack may have. It reads nothing."""
    copies = shard.summary.sequences or 1  # each sequence of a group may have its own
    return any(
        copies * sum(map(shard.summary.max_spans, kinds_under(cap))) > most for cap, most in caps.items()
    )


def _places(samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Numbers that order all tokens of a shard."""
    return (samples.astype(np.int64) << 32) + tokens


def _bounds(pieces: np.ndarray) -> list[np.ndarray]:
    is_group = pieces["start"] == WHOLE_GROUP
    starts = _places(pieces["sample"], np.where(is_group, 0, pieces["start"]))
    return [starts, starts + np.where(is_group, np.int64(1 << 31), pieces["length"])]


def _encoded_spans(shard: Shard, kind: MediaKind, packing: PackingConfig) -> list[np.ndarray]:
    """The places at which a kind's spans start and end. Each sequence has those that it does not share."""
    offsets, rows = shard.spans(kind)
    samples, starts = np.arange(shard.summary.samples), np.zeros(shard.summary.samples, np.int64)
    shared = starts
    if shard.summary.sequences:
        groups = ShardGroups(0, *shard.sequences(), packing)
        _, pieces, branches = groups.sequences(groups.lengths)
        samples, starts, shared = pieces["sample"], pieces["start"], branches["shared"]
    counts = np.diff(offsets)[samples]
    rows, origins = rows.take(span_indices(offsets[samples], counts)), _places(samples, starts).repeat(counts)
    is_own = rows["start"] >= shared.repeat(counts)
    return [(origins + rows[side])[is_own] for side in ("start", "end")]


class ShardSpans:
    """The spans of all kinds in a shard that holds some."""

    def __init__(self, shard: Shard, processor: ProcessorInfo | None, packing: PackingConfig) -> None:
        assert processor is not None
        self._shard, self._kinds = shard, shard.summary.kinds
        columns = []
        for number, kind in enumerate(self._kinds):
            starts, ends = _encoded_spans(shard, kind, packing)
            columns.append([starts, ends, kind.costs(ends - starts, processor), np.full(len(ends), number)])
        joined = np.hstack(columns)
        starts, self._ends, costs, self._kind_numbers = joined[:, np.argsort(joined[0])]
        self._starts, self._costs = np.append(starts, _BEYOND), offsets_of(costs)
        self.nbytes = 6 * self._starts.nbytes

    def _starts_of(self, kinds: Collection[MediaKind]) -> np.ndarray:
        is_counted = np.array([kind in kinds for kind in self._kinds])[self._kind_numbers]
        return self._starts[np.append(is_counted, True)]

    def counts(self, kinds: Collection[MediaKind]) -> np.ndarray:
        """Each sample's spans of these kinds."""
        return np.bincount(self._starts_of(kinds)[:-1] >> 32, minlength=self._shard.summary.samples)

    def crowded(self, caps: Mapping[Cap, int]) -> np.ndarray:
        """Whether each sample has more spans than a pack may have."""
        return np.any([self.counts(kinds_under(cap)) > most for cap, most in caps.items()], 0)

    def counts_in(self, pieces: np.ndarray, kinds: Collection[MediaKind]) -> np.ndarray:
        first, end = np.searchsorted(self._starts_of(kinds), _bounds(pieces))
        return end - first

    def costs_in(self, pieces: np.ndarray) -> np.ndarray:
        first, end = self._costs[np.searchsorted(self._starts, _bounds(pieces))]
        return end - first

    def _kind_of(self, span: int) -> MediaKind:
        return self._kinds[self._kind_numbers[span]]

    def named(self, sample: int) -> str:
        return f"Sample {name_sample(self._shard, sample)}"

    def cut(self, whole: np.ndarray, width: int, caps: Mapping[Cap, int], *, keeps_all: bool) -> np.ndarray:
        """Each one's first piece, or all its pieces. Their losses are not filled in.

        A piece is as long as the width and the caps allow, and ends before a span it would cut.
        """
        self._check_widths(whole["sample"], width)
        rows = np.flatnonzero(whole["length"] > 0)
        left, cuts, owners = whole.take(rows), [], [rows[:0]]
        limits = [(self._starts_of(kinds_under(cap)), most) for cap, most in caps.items()]
        while len(left):
            starts = _places(left["sample"], left["start"])
            stops = starts + np.minimum(left["length"], width)
            for counted, most in limits:
                one_too_many = np.searchsorted(counted, starts) + most
                stops = np.minimum(stops, counted.take(one_too_many, mode="clip"))
            next_spans = np.searchsorted(self._ends, stops, "right")
            stops = np.minimum(stops, self._starts[next_spans])
            if len(stuck := np.flatnonzero(stops <= starts)):
                sample, kind = self.named(left["sample"][stuck[0]]), self._kind_of(next_spans[stuck[0]])
                raise StateError(f"{sample} is to go on within a {kind.noun}. Use another state.")
            cuts.append(pieces := left.copy())
            owners.append(rows)
            pieces["length"] = stops - starts
            left["start"] += pieces["length"]
            left["length"] -= pieces["length"]
            goes_on = (left["length"] > 0) & keeps_all
            left, rows = left.compress(goes_on), rows[goes_on]
        return join_tables(PIECE, cuts).take(np.argsort(np.concatenate(owners), kind="stable"))

    def _check_widths(self, samples: np.ndarray, width: int) -> None:
        sizes = self._ends - self._starts[:-1]
        wide = np.flatnonzero(sizes > width)
        if len(wide := wide[np.isin(self._ends[wide] >> 32, samples)]):
            kind = self._kind_of(wide[0])
            raise ConfigError(
                f"{self.named(self._ends[wide[0]] >> 32)} has a {kind.noun} of {sizes[wide[0]]:,} tokens, "
                f"but the width is {width:,}, and a {kind.noun} is never cut. Raise the width, write the "
                f"shards with smaller {kind.plural}, or set packing.overlong to 'drop'."
            )


class SpanCap(NamedTuple):
    """`counts` has each sample's spans, as int64, with a column for each cap. None has more than `most`."""

    counts: np.ndarray
    most: np.ndarray

    def is_kept_by(self, bins: Bins) -> bool:
        return all(bins.loads(counts).max(initial=0) <= most for counts, most in self._each())

    def _each(self) -> list[tuple[np.ndarray, int]]:
        return list(zip(self.counts.T.copy(), self.most.tolist(), strict=True))

    def refilled(self, bins: Bins, lengths: np.ndarray, capacity: int, cap: int, size: int) -> Bins:
        """A pack has at most `cap` samples, and one is made whenever `size` of them wait."""
        limits = capacity, self.most, cap, size
        return Bins(*_refill(bins.indices, bins.offsets, lengths, self.counts, *limits))

    def in_order(self, lengths: np.ndarray, capacity: int, cap: int) -> Bins:
        """Each pack ends where the next sample would break a limit."""
        limits = [(offsets_of(loads), most) for loads, most in [(lengths, capacity), *self._each()]]
        fitting = np.min([np.searchsorted(sums, sums + most, "right") for sums, most in limits], 0).tolist()
        ends = [0]
        while ends[-1] < len(lengths):
            ends.append(min(fitting[ends[-1]] - 1, ends[-1] + cap))
        return Bins(np.arange(len(lengths)), np.array(ends, np.int64))


@kernel
def _refill(
    indices: np.ndarray,
    offsets: np.ndarray,
    lengths: np.ndarray,
    by_cap: np.ndarray,
    capacity: int,
    limits: np.ndarray,
    cap: int,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Every cap is kept. To choose among the samples that fit, the spans under all caps count alike."""
    spans, most, room = by_cap.sum(1), limits.sum(), limits.copy()
    out, ends = np.empty(len(indices), np.int64), np.zeros(len(indices) + 1, np.int64)
    waiting = np.empty(len(indices), np.int64)  # first..end, oldest first
    first = end = packs = 0
    excess = 0  # by how much the waiting spans need more packs than their tokens, times both limits
    for number in range(len(offsets) - 1):
        tokens = count = 0
        _empty(room, limits)
        for place in range(offsets[number], offsets[number + 1]):
            _take(room, by_cap, indices[place])
            tokens += lengths[indices[place]]
            count += spans[indices[place]]
        needs_room = first < end and excess >= -capacity * most  # unless a pack's worth is to spare
        if room.min() == 0 or (room.min() > 0 and not needs_room):
            ends[packs + 1] = ends[packs]
            packs += 1
            for place in range(offsets[number], offsets[number + 1]):
                out[ends[packs]] = indices[place]
                ends[packs] += 1
        else:
            excess += count * capacity - tokens * most
            for place in range(offsets[number], offsets[number + 1]):
                waiting[end] = indices[place]
                end += 1
        while end - first >= (size if number < len(offsets) - 2 else 1):
            _empty(room, limits)
            taken = _choose(
                waiting[first : min(first + _REACH, end)], lengths, spans, by_cap, capacity, room, cap
            )
            for place in range(taken):
                sample = out[ends[packs] + place] = waiting[first + place]
                excess -= spans[sample] * capacity - lengths[sample] * most
            ends[packs + 1] = ends[packs] + taken
            first, packs = first + taken, packs + 1
    return out, ends[: packs + 1]


@lean_kernel
def _empty(room: np.ndarray, limits: np.ndarray) -> None:
    for column in range(len(room)):
        room[column] = limits[column]


@lean_kernel
def _take(room: np.ndarray, by_cap: np.ndarray, sample: int) -> None:
    for column in range(len(room)):
        room[column] -= by_cap[sample, column]


@lean_kernel
def _fits(room: np.ndarray, by_cap: np.ndarray, sample: int, leaving: int) -> bool:
    """Whether a pack with this room under each cap takes a sample, if another leaves; -1 is none."""
    fits = True
    for column in range(len(room)):
        fits &= by_cap[sample, column] <= room[column] + (by_cap[leaving, column] if leaving >= 0 else 0)
    return fits


@lean_kernel
def _choose(
    waiting: np.ndarray,
    lengths: np.ndarray,
    spans: np.ndarray,
    by_cap: np.ndarray,
    capacity: int,
    room: np.ndarray,
    cap: int,
) -> int:
    """Moves one pack's samples to the front, and returns their number."""
    all_tokens = all_spans = 0
    for place in range(len(waiting)):
        all_tokens += lengths[waiting[place]]
        all_spans += spans[waiting[place]]
    taken = tokens = count = best = 0  # the oldest is first
    while best >= 0:
        sample = waiting[best]
        for place in range(best, taken, -1):
            waiting[place] = waiting[place - 1]
        waiting[taken] = sample
        _take(room, by_cap, sample)
        taken, tokens, count = taken + 1, tokens + lengths[sample], count + spans[sample]
        # Next is the one that brings the pack's spans for each token nearest to those of all.
        best, least = -1, 1 << 62
        for place in range(taken, len(waiting) if taken < cap else 0):
            with_tokens, with_count = tokens + lengths[waiting[place]], count + spans[waiting[place]]
            off = abs(with_count * all_tokens - with_tokens * all_spans)
            if with_tokens <= capacity and off < least and _fits(room, by_cap, waiting[place], -1):
                best, least = place, off
    # One exchange, not of the oldest, fills what room it can.
    most_gain, leaving = 0, -1
    for member in range(1, taken):
        for place in range(taken, len(waiting)):
            gain, more = (
                lengths[waiting[place]] - lengths[waiting[member]],
                spans[waiting[place]] - spans[waiting[member]],
            )
            if (
                most_gain < gain <= capacity - tokens
                and more >= 0
                and _fits(room, by_cap, waiting[place], waiting[member])
            ):
                most_gain, leaving, best = gain, member, place
    if leaving >= 0:
        waiting[leaving], waiting[best] = waiting[best], waiting[leaving]
    return taken
