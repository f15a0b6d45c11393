"""Concat-and-chunk: a segment's samples end to end, cut into full rows."""

import numpy as np

from streampack.base.arrays import offsets_of, span_indices
from streampack.jit import kernel
from streampack.plan.mix.segment import spread_long_samples
from streampack.plan.mix.standing import Leg
from streampack.plan.overlong import count_losses
from streampack.plan.packs import Packs
from streampack.plan.pieces import PieceTable


@kernel
def _cut_rows(
    pieces: np.ndarray, width: int, multiple: int, overlap: int, is_joined: bool, most_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cuts, the number of each one's piece, and the offsets of the full rows. Cuts may be left over."""
    cuts = np.empty(len(pieces) + most_rows, pieces.dtype)
    numbers, ends = np.empty(len(cuts), np.int64), np.zeros(most_rows + 1, np.int64)
    count, rows, room = 0, 0, width
    for number in range(len(pieces)):
        start, left = int(pieces[number]["start"]), int(pieces[number]["length"])
        while True:
            taken = min(left, room)
            cuts[count], numbers[count] = pieces[number], number
            cut = cuts[count]
            cut["start"], cut["length"] = start, taken
            cut["slots"] = taken if is_joined else (max(taken, 1) + multiple - 1) // multiple * multiple
            count, room, start, left = count + 1, room - cut["slots"], start + taken, left - taken
            if room == 0:
                rows, room = rows + 1, width
                ends[rows] = count
                if left or is_joined:
                    start, left = start - overlap, left + overlap
            if left == 0:
                break
    return cuts[:count], numbers[:count], ends[: rows + 1]


def _count_losses(table: PieceTable, cuts: np.ndarray, rows: np.ndarray, follows: np.ndarray) -> None:
    """Of some cuts. The first token of one that `follows` another in its sequence is a target too."""
    rows = rows[np.argsort(cuts["shard"][rows], kind="stable")]
    own = cuts.take(rows)
    own["start"] -= follows[rows]
    own["length"] += follows[rows]
    shards, firsts = np.unique(own["shard"], return_index=True)
    for found, part in zip(table.of_open(shards.tolist()), np.split(own, firsts[1:]), strict=False):
        assert found.edges
        count_losses(part, *found.edges)
    cuts["loss"][rows] = own["loss"]


def wrap(samples: Packs, table: PieceTable, leg: Leg, *, is_last: bool) -> tuple[Packs, np.ndarray]:
    """The rows, and the number of each cut's sample.

    What does not fill a row follows the packs' pieces, for the next segment; in a lane's last, it is a row.
    """
    packing, pieces = table.config.packing, samples.pieces
    is_joined, multiple = not packing.document_masking, packing.make_sequence_length_divisible_by
    # A row holds the end of a piece, or else is full of one.
    most_rows = len(pieces) + int(pieces["length"].sum(dtype=np.int64)) // (table.width - packing.overlap) + 1
    cuts, numbers, offsets = _cut_rows(pieces, table.width, multiple, packing.overlap, is_joined, most_rows)
    if is_last and is_joined and packing.overlap and len(offsets) > 1 and offsets[-1] == len(cuts) - 1:
        cuts, numbers = cuts[:-1], numbers[:-1]  # a row of the overlap alone
    if is_last and offsets[-1] < len(cuts):
        offsets = np.append(offsets, len(cuts))
    follows = is_joined & (offsets_of(cuts["slots"])[:-1] % table.width > 0)
    is_changed = follows | (cuts["length"] != pieces["length"][numbers])
    _count_losses(table, cuts, np.flatnonzero(is_changed), follows)
    owners = np.repeat(np.arange(len(samples), dtype=np.int32), np.diff(samples.offsets))[numbers]
    # Rows that end within one sample are spread out as the pieces of a split one are.
    runs = np.unique(owners[offsets[1:] - 1], return_counts=True)[1]
    if leg.seating.shuffle and (order := spread_long_samples(runs, leg.lanes)) is not None:
        counts = np.diff(offsets)[order]
        moved = np.append(span_indices(offsets[order], counts), np.arange(offsets[-1], len(cuts)))
        cuts, owners, offsets = cuts.take(moved), owners[moved], offsets_of(counts)
    return Packs(offsets, cuts), owners
