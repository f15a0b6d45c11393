"""One shard's pieces, in a few bytes for each sample, since millions of samples are in the open shards."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, make_table, offsets_of, span_indices
from streampack.plan.groups import Sequences
from streampack.plan.order import ShardSamples
from streampack.plan.overlong import Edges, OverlongCounts
from streampack.plan.packs import PIECE, Packs, slots_of


def narrowed(counts: np.ndarray) -> np.ndarray:
    """A copy of counts that are 0 or more, in 16 bits if those hold them."""
    return counts.astype(np.uint16 if counts.max(initial=0) < 1 << 16 else np.int32)


def longest_of(lengths: np.ndarray, samples: np.ndarray) -> tuple[int, int]:
    """The greatest length, and the first sample that has it."""
    return (int(lengths.max()), int(samples[lengths.argmax()])) if len(samples) else (0, 0)


def _all_but_the_first(lengths: np.ndarray) -> np.ndarray:
    return lengths - (lengths > 0)


def unusual_losses(lengths: np.ndarray, losses: np.ndarray) -> np.ndarray | None:
    """The losses, or None if every token but each sample's first has one."""
    return None if np.array_equal(losses, _all_but_the_first(lengths)) else narrowed(losses)


def unusual_edges(lengths: np.ndarray, edges: Edges) -> Edges | None:
    """The edges, or None if every token trains."""
    offsets, turns = edges
    is_one_span = np.array_equal(offsets, np.arange(0, 2 * len(lengths) + 1, 2))
    return None if is_one_span and not turns[::2].any() and np.array_equal(turns[1::2], lengths) else edges


@dataclasses.dataclass
class ShardPieces:
    """Most samples are one piece, which is made when it is wanted. Only the other pieces are kept."""

    lengths: np.ndarray  # of each sample, as the next three are
    losses: np.ndarray | None = None  # None where every token but the first has a loss
    is_wanted: np.ndarray | None = None  # None where all are selected
    is_whole: np.ndarray | None = None  # whether it is its own one piece; None where all are
    others: np.ndarray = dataclasses.field(default_factory=lambda: make_table(PIECE, 0))  # in sample order
    overlong: OverlongCounts = dataclasses.field(default_factory=OverlongCounts)
    sequences: Sequences | None = None  # of each sample, in a shard with groups
    edges: Edges | None = None  # where rows are cut later, unless every token trains
    longest_overlong: tuple[int, int] = (0, 0)  # that sample's tokens, and its number

    def __post_init__(self) -> None:
        self._owners = self.others["sample"].astype(np.int64)

    @property
    def nbytes(self) -> int:
        arrays = [self.lengths, self.losses, self.is_wanted, self.is_whole, self.others, self._owners]
        arrays += [*(self.sequences or ()), *(self.edges or ())]
        return 1024 + sum(array.nbytes for array in arrays if array is not None)

    @property
    def whole_lengths(self) -> np.ndarray:
        return self.lengths if self.is_whole is None else self.lengths[self.is_whole]

    @property
    def samples(self) -> int:
        """Those that have a piece."""
        return len(self.whole_lengths) + len(np.unique(self._owners))

    @property
    def tokens(self) -> int:
        return int(self.whole_lengths.sum(dtype=np.int64) + self.others["length"].sum(dtype=np.int64))

    def losses_of(self, samples: np.ndarray) -> np.ndarray:
        return (
            _all_but_the_first(self.lengths.take(samples))
            if self.losses is None
            else self.losses.take(samples)
        )

    def others_of(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of samples that are not whole, and how many each one has."""
        if not (len(samples) and len(self.others)):
            return self.others[:0], np.zeros(len(samples), np.int64)
        firsts = self._owners.searchsorted(samples)
        counts = self._owners.searchsorted(samples, "right") - firsts
        return self.others.take(span_indices(firsts, counts)), counts


class Gathered(NamedTuple):
    samples: Packs  # the pieces of each
    lengths: np.ndarray  # of each, uncut


def gather(tables: Sequence[ShardPieces], runs: ShardSamples, places: np.ndarray, multiple: int) -> Gathered:
    """The samples at these places among the runs. There is a table for each run."""
    bounds = itertools.pairwise(runs.offsets.tolist())
    parts = [(table, runs.samples[first:end]) for table, (first, end) in zip(tables, bounds, strict=True)]
    lengths = np.concatenate([table.lengths.take(numbers) for table, numbers in parts], dtype=np.int32).take(
        places
    )
    whole = np.empty(len(places), PIECE)
    whole["shard"] = runs.shards.astype(np.int32).repeat(np.diff(runs.offsets)).take(places)
    whole["sample"], whole["start"], whole["length"] = runs.samples.take(places), 0, lengths
    whole["slots"] = slots_of(lengths, multiple)
    if all(table.losses is None for table in tables):
        whole["loss"] = _all_but_the_first(lengths)
    else:
        whole["loss"] = np.concatenate([table.losses_of(numbers) for table, numbers in parts]).take(places)
    samples = Packs(np.arange(len(places) + 1), whole)
    if all(table.is_whole is None for table in tables):
        return Gathered(samples, lengths)
    flags = [
        np.zeros(len(numbers), bool) if table.is_whole is None else ~table.is_whole.take(numbers)
        for table, numbers in parts
    ]
    pieces, counts = zip(
        *(table.others_of(numbers[flag]) for (table, numbers), flag in zip(parts, flags, strict=True)),
        strict=True,
    )
    others = Packs(offsets_of(np.concatenate(counts)), join_tables(PIECE, list(pieces)))
    is_other = np.concatenate(flags)
    rows = np.flatnonzero(is_other.take(places))
    return Gathered(samples.replaced(rows, others.take(is_other.cumsum()[places[rows]] - 1)), lengths)
