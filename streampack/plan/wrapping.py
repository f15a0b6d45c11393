"""Concat-and-chunk: a segment's samples end to end, cut into full rows."""

from collections.abc import Mapping

import numpy as np

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.jit import kernel
from streampack.config.schema import PackingConfig
from streampack.plan.overlong import Edges, count_losses
from streampack.plan.packs import Packs
from streampack.plan.progress import PassOrder
from streampack.plan.segment import owners_of, spread_long_samples


@kernel
def _cut_rows(
    pieces: np.ndarray, width: int, multiple: int, overlap: int, is_joined: bool, most_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cuts, the number of each one's piece, and the offsets of the full rows. Cuts may be left over.

    Their losses are those where every token trains. A first token is a target if it follows another cut
    in its sequence.
    """
    cuts = np.empty(len(pieces) + most_rows, pieces.dtype)
    numbers, ends = np.empty(len(cuts), np.int64), np.zeros(most_rows + 1, np.int64)
    count, rows, room = 0, 0, width
    for number in range(len(pieces)):
        start, left = int(pieces[number]["start"]), int(pieces[number]["length"])
        while True:
            taken = min(left, room)
            slots = taken if is_joined else max(taken, 1)
            if multiple > 1 and not is_joined:
                slots = (slots + multiple - 1) // multiple * multiple
            cuts[count], numbers[count] = pieces[number], number
            cut = cuts[count]
            cut["start"], cut["length"], cut["slots"] = start, taken, slots
            cut["loss"] = taken if is_joined and room < width else max(taken - 1, 0)
            count, room, start, left = count + 1, room - slots, start + taken, left - taken
            if room == 0:
                rows, room = rows + 1, width
                ends[rows] = count
                if left or is_joined:
                    start, left = start - overlap, left + overlap
            if left == 0:
                break
    return cuts[:count], numbers[:count], ends[: rows + 1]


def _apply_masks(cuts: np.ndarray, uncut: np.ndarray, masked: Mapping[int, Edges]) -> None:
    """Mend the losses in the shards that have these edges. `uncut` is each cut's piece."""
    follows = cuts["loss"] == cuts["length"]
    is_changed = follows | (cuts["length"] != uncut["length"])
    cuts["loss"] = np.where(is_changed, cuts["loss"], uncut["loss"])
    rows = np.flatnonzero(is_changed)
    rows = rows[np.argsort(cuts["shard"][rows], kind="stable")]
    changed = cuts.take(rows)
    changed["start"] -= follows[rows]
    changed["length"] += follows[rows]
    shards = np.array(list(masked))
    bounds = np.searchsorted(changed["shard"], [shards, shards + 1]).tolist()
    for edges, first, end in zip(masked.values(), *bounds, strict=True):
        count_losses(changed[first:end], *edges)
    cuts["loss"][rows] = changed["loss"]


def wrap(
    samples: Packs,
    packing: PackingConfig,
    masked: Mapping[int, Edges],
    pass_order: PassOrder,
    *,
    is_last: bool,
) -> tuple[Packs, np.ndarray]:
    """The rows, and the number of each cut's sample. `masked` are the shards where not every token trains.

    What does not fill a row follows the packs' pieces, for the next segment; in a lane's last, it is a row.
    """
    pieces, width = samples.pieces, packing.max_input_seq_length
    is_joined, multiple = not packing.document_masking, packing.make_sequence_length_divisible_by
    # A row holds the end of a piece, or else is full of one.
    most_rows = len(pieces) + int(pieces["length"].sum(dtype=np.int64)) // (width - packing.overlap) + 1
    cuts, numbers, offsets = _cut_rows(pieces, width, multiple, packing.overlap, is_joined, most_rows)
    rest = cuts["length"][offsets[-1] :]
    if is_last and is_joined and packing.overlap and len(offsets) > 1 and rest.tolist() == [packing.overlap]:
        cuts, numbers = cuts[:-1], numbers[:-1]  # a row of the overlap alone
    if is_last and offsets[-1] < len(cuts):
        offsets = np.append(offsets, len(cuts))
    if masked:
        _apply_masks(cuts, pieces.take(numbers), masked)
    owners = owners_of(np.diff(samples.offsets)).take(numbers)
    # Rows that end within one sample are spread out as the pieces of a split one are.
    runs = np.unique(owners[offsets[1:] - 1], return_counts=True)[1]
    if (
        pass_order.interleaving.shuffle
        and (order := spread_long_samples(runs, pass_order.buffers)) is not None
    ):
        counts = np.diff(offsets)[order]
        moved = np.append(span_indices(offsets[order], counts), np.arange(offsets[-1], len(cuts)))
        cuts, owners, offsets = cuts.take(moved), owners[moved], offsets_of(counts)
    return Packs(offsets, cuts), owners
