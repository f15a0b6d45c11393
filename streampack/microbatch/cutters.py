"""The two ways to cut a batch into a planned number of micro-batches: packed rows, and padded rows."""

import dataclasses

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.errors import PackingError
from streampack.jit import kernel
from streampack.microbatch.allocate import allocate_exactly, allowed_counts, checked_cap, count_micro_batches
from streampack.microbatch.spec import MicroBatchSpec
from streampack.packing.bins import Bins
from streampack.packing.checks import as_lengths


@dataclasses.dataclass(frozen=True)
class PackedCutter:
    """A micro-batch takes the sum of its samples' slots."""

    spec: MicroBatchSpec

    def count(self, lengths: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """For each batch `lengths[offsets[i]:offsets[i + 1]]`, a count that `allocate` can reach."""
        return count_micro_batches(lengths, offsets, self.spec)

    def allocate(self, lengths: np.ndarray, count: int) -> Bins:
        """Exactly `count` groups. They are empty, and last, only when there are fewer samples than groups."""
        return allocate_exactly(lengths, self.spec, count)


@dataclasses.dataclass(frozen=True)
class PaddedCutter:
    """A micro-batch takes its longest sample's slots for each sample, so like lengths go together."""

    spec: MicroBatchSpec

    def count(self, lengths: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        cap = checked_cap(self.spec, single_samples=True)
        counts = _count_groups(as_lengths(lengths, cap, "max_tokens_per_mb"), as_lengths(offsets), cap)
        return allowed_counts(counts, self.spec)

    def allocate(self, lengths: np.ndarray, count: int) -> Bins:
        cap = checked_cap(self.spec, single_samples=True)
        lengths = as_lengths(lengths, cap, "max_tokens_per_mb")
        order = np.argsort(-lengths, kind="stable")
        falling = lengths[order]
        ends = _group_ends(falling, _least_cap(falling, cap, count)).tolist()
        if len(ends) > count:
            raise PackingError(
                f"These {len(lengths)} samples need {len(ends)} padded micro-batches of at most {cap} "
                f"tokens, but {count} were asked for."
            )
        while len(ends) < min(count, len(lengths)):
            ends = sorted([*ends, _best_cut(falling, ends)])
        groups = sorted((np.sort(group) for group in np.split(order, ends[:-1]) if len(group)), key=min)
        sizes = np.array([len(group) for group in groups] + [0] * (count - len(groups)))
        return Bins(np.concatenate([order[:0], *groups]), offsets_of(sizes))


def cutter_for(spec: MicroBatchSpec, is_padded: bool, batch_slots: int) -> PackedCutter | PaddedCutter:
    """Padded rows always have a cap: without one, they could take many times the packed batch's memory."""
    if not is_padded:
        return PackedCutter(spec)
    checked_cap(spec)
    return PaddedCutter(dataclasses.replace(spec, max_tokens_per_mb=spec.max_tokens_per_mb or batch_slots))


def _least_cap(falling: np.ndarray, cap: int, count: int) -> int:
    """The smallest cap under which `count` groups are enough, which evens the groups out."""
    low, high = int(falling.max(initial=1)), cap
    while low < high:
        middle = (low + high) // 2
        if len(_group_ends(falling, middle)) <= count:
            high = middle
        else:
            low = middle + 1
    return high


def _best_cut(falling: np.ndarray, ends: list[int]) -> int:
    """Where one more cut saves the most padding; among equals, nearest the middle of a large group."""
    places = np.arange(len(falling))
    groups = np.searchsorted(ends, places, side="right")
    firsts, stops = np.array([0, *ends])[groups], np.array(ends)[groups]
    saved = (falling[firsts] - falling) * (stops - places)
    return int(np.lexsort((np.minimum(places - firsts, stops - places), saved))[-1])


@kernel
def _group_ends(falling: np.ndarray, cap: int) -> np.ndarray:
    """Each group starts at the longest sample left and takes all that fit. No cut has fewer groups."""
    ends, count, at = np.empty(len(falling), np.int64), 0, 0
    while at < len(falling):
        at = min(at + cap // max(falling[at], 1), len(falling))
        ends[count] = at
        count += 1
    return ends[:count]


@kernel
def _count_groups(lengths: np.ndarray, offsets: np.ndarray, cap: int) -> np.ndarray:
    counts = np.empty(len(offsets) - 1, np.int64)
    for batch in range(len(counts)):
        counts[batch] = len(_group_ends(-np.sort(-lengths[offsets[batch] : offsets[batch + 1]]), cap))
    return counts
