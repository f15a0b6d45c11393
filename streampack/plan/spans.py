"""Where a shard's media lie among its tokens, the cuts that leave each span whole, and the cap on a pack.

Packers see only tokens. A pack of theirs with too many spans is taken apart, and so are some with room
for more. Their samples wait, and are packed by both limits. Saved states depend on every choice made here.
"""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, offsets_of
from streampack.base.jit import kernel, lean_kernel
from streampack.errors import ConfigError, StateError
from streampack.formats.shard import Shard
from streampack.media.kind import MediaKind
from streampack.media.kinds import CAPPED_KIND
from streampack.packing.bins import Bins
from streampack.plan.overlong import name_sample
from streampack.plan.packs import PIECE

_BEYOND = 1 << 62
_REACH = 512  # of the waiting samples, a pack chooses among so many of the oldest


class MediaLoad(NamedTuple):
    """For each of some pieces, its spans of the counted kind, and the tokens of all its spans."""

    counts: np.ndarray
    tokens: np.ndarray


def _places(samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Numbers that order all tokens of a shard."""
    return (samples.astype(np.int64) << 32) + tokens


class ShardSpans:
    """The spans of all kinds in a shard that holds some. Only those of one kind are counted."""

    def __init__(self, shard: Shard, counted: MediaKind = CAPPED_KIND) -> None:
        self._shard, self._kinds = shard, shard.summary.kinds
        self.counts = np.zeros(shard.summary.samples, np.int64)  # of each sample
        self._counted_starts = np.array([_BEYOND])
        columns = []
        for number, kind in enumerate(self._kinds):
            offsets, rows = shard.spans(kind)
            samples = np.repeat(np.arange(len(self.counts)), np.diff(offsets))
            starts = _places(samples, rows["start"])
            columns.append([starts, _places(samples, rows["end"]), np.full(len(rows), number)])
            if kind == counted:
                self.counts, self._counted_starts = np.diff(offsets), np.append(starts, _BEYOND)
        joined = np.hstack(columns)
        starts, self._ends, self._kind_numbers = joined[:, np.argsort(joined[0])]
        self._starts, self._tokens = np.append(starts, _BEYOND), offsets_of(self._ends - starts)
        self.nbytes = self.counts.nbytes + 6 * self._starts.nbytes

    def load_of(self, pieces: np.ndarray) -> MediaLoad:
        starts = _places(pieces["sample"], pieces["start"])
        bounds = [starts, starts + pieces["length"]]
        first, end = np.searchsorted(self._starts, bounds)
        first_counted, end_counted = np.searchsorted(self._counted_starts, bounds)
        return MediaLoad(end_counted - first_counted, self._tokens[end] - self._tokens[first])

    def _kind_of(self, span: int) -> MediaKind:
        return self._kinds[self._kind_numbers[span]]

    def named(self, sample: int) -> str:
        return f"Sample {name_sample(self._shard, sample)}"

    def cut(self, whole: np.ndarray, width: int, most: int | None, *, keeps_all: bool) -> np.ndarray:
        """Each one's first piece, or all its pieces. Their losses are not filled in.

        A piece is as long as the width and `most` counted spans allow, and ends before a span it would cut.
        """
        self._check_widths(whole["sample"], width)
        rows = np.flatnonzero(whole["length"] > 0)
        left, cuts, owners = whole.take(rows), [], [rows[:0]]
        while len(left):
            starts = _places(left["sample"], left["start"])
            stops = starts + np.minimum(left["length"], width)
            if most is not None:
                one_too_many = np.searchsorted(self._counted_starts, starts) + most
                stops = np.minimum(stops, self._counted_starts.take(one_too_many, mode="clip"))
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
        sizes = np.diff(self._tokens)
        wide = np.flatnonzero(sizes > width)
        if len(wide := wide[np.isin(self._ends[wide] >> 32, samples)]):
            kind = self._kind_of(wide[0])
            raise ConfigError(
                f"{self.named(self._ends[wide[0]] >> 32)} has a {kind.noun} of {sizes[wide[0]]:,} tokens, "
                f"but the width is {width:,}, and a {kind.noun} is never cut. Raise the width, write the "
                f"shards with smaller {kind.plural}, or set packing.overlong to 'drop'."
            )


class SpanCap(NamedTuple):
    counts: np.ndarray  # each sample's spans, as int64. None has more than `most`.
    most: int

    def is_kept_by(self, bins: Bins) -> bool:
        return bool(bins.loads(self.counts).max(initial=0) <= self.most)

    def refilled(self, bins: Bins, lengths: np.ndarray, capacity: int, cap: int, size: int) -> Bins:
        """A pack has at most `cap` samples, and one is made whenever `size` of them wait."""
        limits = capacity, self.most, cap, size
        return Bins(*_refill(bins.indices, bins.offsets, lengths, self.counts, *limits))

    def in_order(self, lengths: np.ndarray, capacity: int, cap: int) -> Bins:
        """Each pack ends where the next sample would break a limit."""
        tokens, spans = offsets_of(lengths), offsets_of(self.counts)
        fitting = np.minimum(
            np.searchsorted(tokens, tokens + capacity, "right"),
            np.searchsorted(spans, spans + self.most, "right"),
        ).tolist()
        ends = [0]
        while ends[-1] < len(lengths):
            ends.append(min(fitting[ends[-1]] - 1, ends[-1] + cap))
        return Bins(np.arange(len(lengths)), np.array(ends, np.int64))


@kernel
def _refill(
    indices: np.ndarray,
    offsets: np.ndarray,
    lengths: np.ndarray,
    spans: np.ndarray,
    capacity: int,
    most: int,
    cap: int,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    out, ends = np.empty(len(indices), np.int64), np.zeros(len(indices) + 1, np.int64)
    waiting = np.empty(len(indices), np.int64)  # first..end, oldest first
    first = end = packs = 0
    excess = 0  # by how much the waiting spans need more packs than their tokens, times both limits
    for number in range(len(offsets) - 1):
        tokens = count = 0
        for place in range(offsets[number], offsets[number + 1]):
            tokens += lengths[indices[place]]
            count += spans[indices[place]]
        needs_room = first < end and excess >= -capacity * most  # unless a pack's worth is to spare
        if count == most or (count < most and not needs_room):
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
            taken = _choose(waiting[first : min(first + _REACH, end)], lengths, spans, capacity, most, cap)
            for place in range(taken):
                sample = out[ends[packs] + place] = waiting[first + place]
                excess -= spans[sample] * capacity - lengths[sample] * most
            ends[packs + 1] = ends[packs] + taken
            first, packs = first + taken, packs + 1
    return out, ends[: packs + 1]


@lean_kernel
def _choose(
    waiting: np.ndarray, lengths: np.ndarray, spans: np.ndarray, capacity: int, most: int, cap: int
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
        taken, tokens, count = taken + 1, tokens + lengths[sample], count + spans[sample]
        # Next is the one that brings the pack's spans for each token nearest to those of all.
        best, least = -1, 1 << 62
        for place in range(taken, len(waiting) if taken < cap else 0):
            with_tokens, with_count = tokens + lengths[waiting[place]], count + spans[waiting[place]]
            off = abs(with_count * all_tokens - with_tokens * all_spans)
            if with_tokens <= capacity and with_count <= most and off < least:
                best, least = place, off
    # One exchange, not of the oldest, fills what room it can.
    most_gain, leaving = 0, -1
    for member in range(1, taken):
        for place in range(taken, len(waiting)):
            gain, more = (
                lengths[waiting[place]] - lengths[waiting[member]],
                spans[waiting[place]] - spans[waiting[member]],
            )
            if most_gain < gain <= capacity - tokens and 0 <= more <= most - count:
                most_gain, leaving, best = gain, member, place
    if leaving >= 0:
        waiting[leaving], waiting[best] = waiting[best], waiting[leaving]
    return taken
