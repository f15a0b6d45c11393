"""The room that a shard's groups take, with or without sharing, and how over-long ones are cut."""

import dataclasses
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import make_table, offsets_of, run_sums, span_indices
from streampack.config.schema import PackingConfig
from streampack.formats.samples.tree import shared_slots
from streampack.plan.packs import BRANCH, PIECE, WHOLE_GROUP, slots_of


class Sequences(NamedTuple):
    """Some pieces' sequences, each as a piece of its own that starts within its sample's tokens."""

    counts: np.ndarray  # for each of those pieces
    pieces: np.ndarray
    branches: np.ndarray  # rows of BRANCH

    def of(self, numbers: np.ndarray) -> "Sequences":
        counts = self.counts[numbers]
        rows = span_indices(offsets_of(self.counts)[numbers], counts)
        return Sequences(counts, self.pieces.take(rows), self.branches.take(rows))

    def sums(self, values: np.ndarray) -> np.ndarray:
        return run_sums(values, offsets_of(self.counts))

    def longest(self) -> np.ndarray:
        """The slots of each one's longest sequence."""
        if not len(self.counts):
            return np.empty(0, np.int64)
        return np.maximum.reduceat(self.pieces["slots"].astype(np.int64), offsets_of(self.counts)[:-1])


@dataclasses.dataclass
class ShardGroups:
    """From a shard's `sequences`. `lengths` are by sequence, and all else that is asked is by sample."""

    shard: int
    offsets: np.ndarray
    members: np.ndarray  # rows of MEMBER
    packing: PackingConfig

    def __post_init__(self) -> None:
        self.counts = np.diff(self.offsets)
        self.lengths = self.members["length"].astype(np.int64)
        self._owners = np.repeat(np.arange(len(self.counts)), self.counts)
        sorted_at = self.offsets[self._owners] + self.members["place"]
        self._before = np.argsort(sorted_at)[sorted_at - 1]  # in its tree; a first has nothing in common

    def sums(self, values: np.ndarray) -> np.ndarray:
        return run_sums(values, self.offsets)

    def shared(self, lengths: np.ndarray) -> np.ndarray:
        if not self.packing.share_prefix:
            return np.zeros_like(lengths)
        common = np.minimum(self.members["common"], np.minimum(lengths, lengths[self._before]))
        return np.where(self.members["place"] > 0, shared_slots(common), 0)

    def room(self, lengths: np.ndarray) -> np.ndarray:
        """A tree is padded to the multiple as a whole, and otherwise each sequence is."""
        multiple = self.packing.make_sequence_length_divisible_by
        if self.packing.share_prefix:
            return slots_of(self.sums(lengths - self.shared(lengths)), multiple)
        return self.sums(slots_of(lengths, multiple))

    def fit(self, lengths: np.ndarray) -> np.ndarray:
        """Whether each sample fits a pack, and has no sequence that is too long."""
        has_long = self.sums(lengths > self.packing.longest_sample) > 0
        return (self.room(lengths) <= self.packing.max_input_seq_length) & ~has_long

    def stay_whole(self) -> np.ndarray:
        """A chat's turns do so only as a tree that fits. Otherwise each is packed as a sample of its own."""
        are_turns = self.members["is_turn"][self.offsets[:-1]] != 0
        return (self.counts > 1) & (~are_turns | (self.fit(self.lengths) & self.packing.share_prefix))

    def truncated(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lengths in which each answer of a chosen group keeps at most as many tokens as let the group fit.

        Also which groups fit so: an answer starts at its first loss token, and must keep that one.
        """

        def cut(most: np.ndarray) -> np.ndarray:
            kept = np.minimum(self.lengths, self.members["first_loss"] + most[self._owners])
            return np.where(chosen[self._owners], kept, self.lengths)

        width = self.packing.max_input_seq_length
        low, high = np.zeros(len(chosen), np.int64), np.where(chosen, width, 0)
        while (low < high).any():
            middle = (low + high + 1) // 2
            fits = self.fit(cut(middle))
            low, high = np.where(fits, middle, low), np.where(fits, high, np.maximum(middle - 1, low))
        return cut(low), chosen & (low > 0)

    def sequences(self, lengths: np.ndarray) -> Sequences:
        """The first so many tokens of every sequence. Their losses are not filled in."""
        bounds = offsets_of(self.lengths)
        pieces = make_table(
            PIECE,
            len(lengths),
            shard=self.shard,
            sample=self._owners,
            start=bounds[:-1] - bounds[self.offsets[self._owners]],
            length=lengths,
            slots=slots_of(lengths, self.packing.make_sequence_length_divisible_by),
        )
        branches = make_table(BRANCH, len(lengths), place=self.members["place"], shared=self.shared(lengths))
        return Sequences(self.counts, pieces, branches)

    def whole_pieces(self, sequences: Sequences) -> np.ndarray:
        lengths = sequences.pieces["length"].astype(np.int64)
        return make_table(
            PIECE,
            len(self.counts),
            shard=self.shard,
            sample=np.arange(len(self.counts)),
            start=WHOLE_GROUP,
            length=self.sums(lengths - sequences.branches["shared"]),
            loss=self.sums(sequences.pieces["loss"]),
            slots=self.room(lengths),
        )
