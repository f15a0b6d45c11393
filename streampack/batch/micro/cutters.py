"""The two ways to cut a batch into a planned number of micro-batches: packed rows, and padded rows."""

import dataclasses
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of, run_sums
from streampack.base.jit import kernel
from streampack.batch.micro.allocate import allocate_exactly, allowed_counts, checked_cap, count_micro_batches
from streampack.batch.micro.balance import to_bins, to_owners
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.config.schema import AUTO
from streampack.errors import PackingError
from streampack.packing.bins import Bins, as_lengths


class Units(NamedTuple):
    """What stays together in a micro-batch: a sequence, or a group of them."""

    slots: np.ndarray  # in a packed row
    rows: np.ndarray  # its sequences, each of which takes a padded row
    longest: np.ndarray
    extra_cost: np.ndarray | None = None  # the work of its media or its attention, in tokens

    @property
    def weights(self) -> np.ndarray:
        """What micro-batches are evened out by."""
        return self.slots if self.extra_cost is None else self.slots + self.extra_cost

    @classmethod
    def single(cls, slots: np.ndarray) -> "Units":
        return cls(slots, np.ones(len(slots), np.int64), slots)

    @classmethod
    def of_runs(cls, slots: np.ndarray, offsets: np.ndarray) -> "Units":
        """Unit i has the sequences offsets[i]..offsets[i + 1], and none is empty."""
        longest = np.maximum.reduceat(slots, offsets[:-1]) if len(slots) else slots
        return cls(np.diff(offsets_of(slots)[offsets]), np.diff(offsets), longest)


@dataclasses.dataclass(frozen=True)
class PackedCutter:
    """A micro-batch takes the sum of its units' slots."""

    spec: MicroBatchSpec

    def count(self, units: Units, offsets: np.ndarray) -> np.ndarray:
        """For each batch of the units offsets[i]..offsets[i + 1], a count that `allocate` can reach."""
        return count_micro_batches(units.slots, offsets, self.spec)

    def allocate(self, units: Units, count: int) -> Bins:
        """Exactly `count` bins. They are empty, and last, only when there are fewer units than bins.

        Where bins are evened out, their extra cost counts beside their slots.
        """
        costs = None if units.extra_cost is None else units.weights
        bins = allocate_exactly(units.slots, self.spec, count, costs)
        if self.spec.packing_algorithm != AUTO:
            return bins
        # The costliest come first on every rank, so that they run at the same time.
        order = np.argsort(-run_sums(units.weights[bins.indices], bins.offsets), kind="stable")
        return to_bins(np.argsort(order)[to_owners(bins)], count)


@dataclasses.dataclass(frozen=True)
class PaddedCutter:
    """A micro-batch takes its longest sequence's slots for each sequence, so like lengths go together."""

    spec: MicroBatchSpec
    is_strict: bool = True  # or a unit that is over the cap gets a micro-batch to itself

    def _checked(self, units: Units) -> tuple[np.ndarray, np.ndarray, int]:
        cap = checked_cap(self.spec, single_samples=True)
        if self.is_strict:
            as_lengths(units.longest * units.rows, cap, "max_tokens_per_mb")
        return as_lengths(units.longest), as_lengths(units.rows), cap

    def count(self, units: Units, offsets: np.ndarray) -> np.ndarray:
        return allowed_counts(_count_groups(*self._checked(units), as_lengths(offsets)), self.spec)

    def allocate(self, units: Units, count: int) -> Bins:
        lengths, rows, cap = self._checked(units)
        order = np.argsort(-lengths, kind="stable")
        falling, rows = lengths[order], rows[order]
        ends = _group_ends(falling, rows, _least_cap(falling, rows, cap, count)).tolist()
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
    cap = spec.max_tokens_per_mb
    return PaddedCutter(dataclasses.replace(spec, max_tokens_per_mb=cap or batch_slots), cap is not None)


def _least_cap(falling: np.ndarray, rows: np.ndarray, cap: int, count: int) -> int:
    """The smallest cap under which `count` groups are enough, which evens the groups out."""
    low, high = int(falling.max(initial=1)), cap
    while low < high:
        middle = (low + high) // 2
        if len(_group_ends(falling, rows, middle)) <= count:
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
def _group_ends(falling: np.ndarray, rows: np.ndarray, cap: int) -> np.ndarray:
    """Each bin starts at the longest unit left and takes all that fit. No cut has fewer bins."""
    ends, count, at = np.empty(len(falling), np.int64), 0, 0
    while at < len(falling):
        room = cap // max(falling[at], 1) - rows[at]
        at += 1
        while at < len(falling) and rows[at] <= room:
            room -= rows[at]
            at += 1
        ends[count] = at
        count += 1
    return ends[:count]


@kernel
def _count_groups(lengths: np.ndarray, rows: np.ndarray, cap: int, offsets: np.ndarray) -> np.ndarray:
    counts = np.empty(len(offsets) - 1, np.int64)
    for batch in range(len(counts)):
        order = offsets[batch] + np.argsort(-lengths[offsets[batch] : offsets[batch + 1]], kind="mergesort")
        counts[batch] = len(_group_ends(lengths[order], rows[order], cap))
    return counts
