"""Runs of packs, each a list of pieces. A piece is a whole sample, or a cut of an over-long one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streampack.base.arrays import join_tables, make_table, offsets_of, row_type, run_sums
from streampack.base.jit import kernel

# A piece's address, the first of its tokens within the sample, their number, how many of them have a
# loss, and the room that they take in a row.
PIECE = row_type(np.int32, "shard", "sample", "start", "length", "loss", "slots")
# The start of a piece that is a whole group. Its length counts shared tokens once, and its loss is that of
# all its sequences.
WHOLE_GROUP = -1
# A sequence in a task: the number of its piece, its place among the runs of its tree, and its shared slots.
BRANCH = row_type(np.int32, "group", "place", "shared")
HOMES = 1 << 30
# The chunk that a pack was made of. It begins at a sample of a shard, and may go on into the next shards. The
# pack's home is the rank that lies `home / HOMES` of the way through the ranks. With no chunk, that is -1.
CHUNK = row_type(np.int32, "home", "shard", "sample", "samples")


def no_chunks(packs: int) -> np.ndarray:
    return make_table(CHUNK, packs, home=-1)


def slots_of(lengths: np.ndarray, multiple: int) -> np.ndarray:
    """The room that samples take in a row. Even one with no tokens takes some."""
    slots = np.maximum(lengths, 1).astype(np.int64)
    return slots if multiple == 1 else (slots + (multiple - 1)) // multiple * multiple


@kernel
def _take(offsets: np.ndarray, pieces: np.ndarray, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = np.zeros(len(packs) + 1, np.int64)
    for at, pack in enumerate(packs):
        ends[at + 1] = ends[at] + (offsets[pack + 1] - offsets[pack] if pack >= 0 else 0)
    taken = np.empty(ends[-1], pieces.dtype)
    for at, pack in enumerate(packs):
        for piece in range(ends[at + 1] - ends[at]):
            taken[ends[at] + piece] = pieces[offsets[pack] + piece]
    return ends, taken


@dataclass(frozen=True, slots=True)
class Packs:
    offsets: np.ndarray  # pack i holds pieces[offsets[i] : offsets[i + 1]]
    pieces: np.ndarray  # rows of PIECE
    widths: np.ndarray | None = None  # of each pack, where a stream has several
    chunks: np.ndarray | None = None  # rows of CHUNK, where any source is read in chunks

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def homes(self) -> np.ndarray | None:
        return None if self.chunks is None else self.chunks["home"].astype(np.int64)

    def _chunks(self) -> np.ndarray:
        return no_chunks(len(self)) if self.chunks is None else self.chunks

    def take(self, packs: np.ndarray) -> "Packs":
        """The packs with these numbers, where -1 stands for an empty one."""
        if len(packs) and packs[0] >= 0 and (packs[1:] - packs[:-1] == 1).all():
            return self.cut(packs[0], packs[-1] + 1)
        widths = self.widths[packs] if self.widths is not None and len(self) else None
        chunks = None if self.chunks is None else join_tables(CHUNK, [self.chunks, no_chunks(1)]).take(packs)
        return Packs(*_take(self.offsets, self.pieces, np.ascontiguousarray(packs, np.int64)), widths, chunks)

    def replaced(self, numbers: np.ndarray, others: "Packs") -> "Packs":
        """With other packs in the place of those with these numbers. What follows the last is only copied."""
        end = int(numbers.max(initial=-1)) + 1
        head = np.arange(end)
        head[numbers] = end + np.arange(len(numbers))
        parts = [Packs.join([self.cut(0, end), others]).take(head), self.cut(end, len(self))]
        return Packs.join(parts) if end else self

    def with_pieces(self, counts: np.ndarray, pieces: np.ndarray) -> "Packs":
        """The same packs, in which each piece is replaced by so many of `pieces`."""
        return Packs(offsets_of(counts)[self.offsets], pieces, chunks=self.chunks)

    def cut(self, start: int, stop: int) -> "Packs":
        offsets = self.offsets[start : stop + 1]
        widths = None if self.widths is None else self.widths[start:stop]
        chunks = None if self.chunks is None else self.chunks[start:stop]
        return Packs(offsets - offsets[0], self.pieces[offsets[0] : offsets[-1]], widths, chunks)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each pack, the sum of a value that each piece has."""
        return run_sums(values, self.offsets)

    @staticmethod
    def join(runs: Sequence["Packs"]) -> "Packs":
        if len(runs) == 1:
            return runs[0]
        bases = itertools.accumulate((run.offsets[-1] for run in runs), initial=0)
        ends = [run.offsets[1:] + base for run, base in zip(runs, bases, strict=False)]
        widths = [run.widths for run in runs if run.widths is not None]
        pieces = join_tables(PIECE, [run.pieces for run in runs])
        has_chunks = any(run.chunks is not None for run in runs)
        return Packs(
            np.concatenate([np.zeros(1, np.int64), *ends]),
            pieces,
            np.concatenate(widths) if widths else None,
            join_tables(CHUNK, [run._chunks() for run in runs]) if has_chunks else None,
        )
