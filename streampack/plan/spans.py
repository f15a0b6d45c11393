"""Where a shard's pictures lie among its tokens, and the cuts that leave each one whole.

Packers see only tokens. A pack of theirs with too many pictures is taken apart, and so are some with room
for more. Their samples wait, and are packed by both limits. Saved states depend on every choice made here.
"""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, offsets_of
from streampack.base.jit import kernel, lean_kernel
from streampack.errors import ConfigError, StateError
from streampack.formats.shard import Shard
from streampack.packing.bins import Bins
from streampack.plan.overlong import name_sample
from streampack.plan.packs import PIECE

_BEYOND = 1 << 62


class PictureLoad(NamedTuple):
    """For each of some pieces, its pictures and the tokens of their blocks."""

    counts: np.ndarray
    tokens: np.ndarray


def _places(samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Numbers that order all tokens of a shard."""
    return (samples.astype(np.int64) << 32) + tokens


class ShardPictures:
    """The block of tokens of each picture in a shard."""

    def __init__(self, shard: Shard) -> None:
        offsets, rows = shard.pictures()
        self._shard, self.counts = shard, np.diff(offsets)  # of each sample
        samples = np.repeat(np.arange(len(self.counts)), self.counts)
        self._starts = np.append(_places(samples, rows["start"]), _BEYOND)
        self._ends = _places(samples, rows["end"])
        self._tokens = offsets_of(rows["end"] - rows["start"])
        self.nbytes = self.counts.nbytes + 3 * self._starts.nbytes

    def load_of(self, pieces: np.ndarray) -> PictureLoad:
        starts = _places(pieces["sample"], pieces["start"])
        first, end = np.searchsorted(self._starts, [starts, starts + pieces["length"]])
        return PictureLoad(end - first, self._tokens[end] - self._tokens[first])

    def named(self, sample: int) -> str:
        return f"Sample {name_sample(self._shard, sample)}"

    def cut(self, whole: np.ndarray, width: int, most: int | None, *, keeps_all: bool) -> np.ndarray:
        """Each one's first piece, or all its pieces. Their losses are not filled in.

        A piece is as long as the width and `most` pictures allow, and ends before a block that it would cut.
        """
        self._check_widths(whole["sample"], width)
        rows = np.flatnonzero(whole["length"] > 0)
        left, cuts, owners = whole.take(rows), [], [rows[:0]]
        while len(left):
            starts = _places(left["sample"], left["start"])
            stops = starts + np.minimum(left["length"], width)
            if most is not None:
                one_too_many = np.minimum(np.searchsorted(self._starts, starts) + most, len(self._ends))
                stops = np.minimum(stops, self._starts[one_too_many])
            stops = np.minimum(stops, self._starts[np.searchsorted(self._ends, stops, "right")])
            if len(stuck := left["sample"][stops <= starts]):
                raise StateError(f"{self.named(stuck[0])} is to go on within a picture. Use another state.")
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
            raise ConfigError(
                f"{self.named(self._ends[wide[0]] >> 32)} has a picture of {sizes[wide[0]]:,} tokens, but "
                f"the width is {width:,}, and a picture is never cut. Raise the width, write the shards "
                "with smaller pictures, or set packing.overlong to 'drop'."
            )


_REACH = 512  # of the waiting samples, a pack chooses among so many of the oldest


class PictureCap(NamedTuple):
    counts: np.ndarray  # each sample's pictures, as int64. None has more than `most`.
    most: int

    def is_kept_by(self, bins: Bins) -> bool:
        return bool(bins.loads(self.counts).max(initial=0) <= self.most)

    def refilled(self, bins: Bins, lengths: np.ndarray, capacity: int, cap: int, size: int) -> Bins:
        """A pack has at most `cap` samples, and one is made whenever `size` of them wait."""
        limits = capacity, self.most, cap, size
        return Bins(*_refill(bins.indices, bins.offsets, lengths, self.counts, *limits))

    def in_order(self, lengths: np.ndarray, capacity: int, cap: int) -> Bins:
        """Each pack ends where the next sample would break a limit."""
        tokens, pictures = offsets_of(lengths), offsets_of(self.counts)
        fitting = np.minimum(
            np.searchsorted(tokens, tokens + capacity, "right"),
            np.searchsorted(pictures, pictures + self.most, "right"),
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
    pictures: np.ndarray,
    capacity: int,
    most: int,
    cap: int,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    out, ends = np.empty(len(indices), np.int64), np.zeros(len(indices) + 1, np.int64)
    waiting = np.empty(len(indices), np.int64)  # first..end, oldest first
    first = end = packs = 0
    excess = 0  # by how much the waiting pictures need more packs than their tokens, times both limits
    for number in range(len(offsets) - 1):
        tokens = count = 0
        for place in range(offsets[number], offsets[number + 1]):
            tokens += lengths[indices[place]]
            count += pictures[indices[place]]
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
            taken = _choose(waiting[first : min(first + _REACH, end)], lengths, pictures, capacity, most, cap)
            for place in range(taken):
                sample = out[ends[packs] + place] = waiting[first + place]
                excess -= pictures[sample] * capacity - lengths[sample] * most
            ends[packs + 1] = ends[packs] + taken
            first, packs = first + taken, packs + 1
    return out, ends[: packs + 1]


@lean_kernel
def _choose(
    waiting: np.ndarray, lengths: np.ndarray, pictures: np.ndarray, capacity: int, most: int, cap: int
) -> int:
    """Moves one pack's samples to the front, and returns their number."""
    all_tokens = all_pictures = 0
    for place in range(len(waiting)):
        all_tokens += lengths[waiting[place]]
        all_pictures += pictures[waiting[place]]
    taken = tokens = count = best = 0  # the oldest is first
    while best >= 0:
        sample = waiting[best]
        for place in range(best, taken, -1):
            waiting[place] = waiting[place - 1]
        waiting[taken] = sample
        taken, tokens, count = taken + 1, tokens + lengths[sample], count + pictures[sample]
        # Next is the one that brings the pack's pictures for each token nearest to those of all.
        best, least = -1, 1 << 62
        for place in range(taken, len(waiting) if taken < cap else 0):
            with_tokens, with_count = tokens + lengths[waiting[place]], count + pictures[waiting[place]]
            off = abs(with_count * all_tokens - with_tokens * all_pictures)
            if with_tokens <= capacity and with_count <= most and off < least:
                best, least = place, off
    # One exchange, not of the oldest, fills what room it can.
    most_gain, leaving = 0, -1
    for member in range(1, taken):
        for place in range(taken, len(waiting)):
            gain, more = (
                lengths[waiting[place]] - lengths[waiting[member]],
                pictures[waiting[place]] - pictures[waiting[member]],
            )
            if most_gain < gain <= capacity - tokens and 0 <= more <= most - count:
                most_gain, leaving, best = gain, member, place
    if leaving >= 0:
        waiting[leaving], waiting[best] = waiting[best], waiting[leaving]
    return taken
