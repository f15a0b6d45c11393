"""A stretch of one source's order, packed, and what is unread after some of its packs."""

from collections.abc import Sequence

import numpy as np

from streampack.base.arrays import as_matrix, join_tables, make_table, offsets_of
from streampack.base.jit import kernel
from streampack.plan.narrow_pieces import NarrowPieces
from streampack.plan.packs import PIECE, Packs
from streampack.plan.progress import SPAN, Unread
from streampack.plan.shard_pieces import narrowed

# A sample with so many pieces is long. Its pieces are spread among those of a run of long samples. A state
# lists each sample of an open run, so the lanes divide the number in a run among them.
_MANY_PIECES, _LONG_SAMPLES_PER_RUN, _MIN_LONG_SAMPLES_PER_RUN = 4, 96, 4


def owners_of(counts: np.ndarray) -> np.ndarray:
    """The number of each piece's sample, from the samples' counts of pieces."""
    numbers = np.arange(len(counts), dtype=np.int32)
    return numbers if (counts == 1).all() else numbers.repeat(counts)


@kernel
def _spread_keys(counts: np.ndarray, total: int, runs: int) -> np.ndarray:
    """Each piece's run, and how far through it the piece is due, in fixed point. `total` samples are long."""
    others, seen, rank = np.zeros(runs, np.int64), np.zeros(runs, np.int64), -1
    for count in counts:
        rank += count >= _MANY_PIECES
        others[max(rank, 0) * runs // total] += count if count < _MANY_PIECES else 0
    keys, filled, rank = np.empty(counts.sum(), np.int64), 0, -1
    for count in counts:
        rank += count >= _MANY_PIECES  # of the last long sample so far
        run = max(rank, 0) * runs // total
        first, end = -(-run * total // runs), -(-(run + 1) * total // runs)
        for number in range(count):
            if count >= _MANY_PIECES:
                due = ((number << 28) + ((2 * (rank - first) + 1) << 27) // (end - first)) // count
            else:
                due = ((seen[run] << 28) + (1 << 27)) // others[run]
                seen[run] += 1
            keys[filled] = run << 28 | due
            filled += 1
    return keys


@kernel
def _listed(
    owners: np.ndarray, cut: int, before: np.ndarray, first: int, size: int, old_mark: int, mark: int
) -> tuple[int, np.ndarray, np.ndarray]:
    """The mark, the samples that differ from it as a whole, and the waiting pieces of begun samples.

    The pieces before `cut` have left. Without a mark, which is -1, it goes where the fewest must be listed.
    """
    waits, is_begun = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
    for at in range(len(owners)):
        (is_begun if at < cut else waits)[owners[at]] = True
    for span in before:
        if span["position"] - first >= old_mark or span["start"] > 0 or span["stop"] > 0:
            is_begun[span["position"] - first] = True
    if mark < 0:
        mark, gain, least = old_mark, 0, 0
        for at in range(old_mark, size):
            gain += int(waits[at]) - int(is_begun[at])
            if gain < least:
                mark, least = at + 1, gain
    whole, rows, wholes, partial = np.empty(size, np.int64), np.empty(len(owners) - cut, np.int64), 0, 0
    for at in range(size):
        whole[wholes] = at
        wholes += waits[at] != is_begun[at] and waits[at] == (at < mark)
    for at in range(cut, len(owners)):
        rows[partial] = at
        partial += is_begun[owners[at]]
    return mark, whole[:wholes], rows[:partial]


@kernel
def _joined_spans(pieces: np.ndarray, owners: np.ndarray, lengths: np.ndarray, mark: int) -> np.ndarray:
    """The spans of pieces that are sorted by their `owners` and starts, with neighbours joined."""
    spans, count = np.empty(len(pieces), SPAN), 0
    for at in range(len(pieces)):
        start = pieces[at]["start"]
        if not count or owners[at] != spans[count - 1]["position"] or start > spans[count - 1]["stop"]:
            spans[count]["position"], spans[count]["start"], count = owners[at], start, count + 1
        spans[count - 1]["stop"] = start + pieces[at]["length"]
    for span in spans[:count]:
        # With an overlap, all of a begun sample may still wait. From the mark on, 0 to 0 would mean "read".
        if span["stop"] == lengths[span["position"]] and (span["start"] > 0 or span["position"] < mark):
            span["stop"] = 0
    return spans[:count]


def spread_long_samples(counts: np.ndarray, lanes: int) -> np.ndarray | None:
    """An order for the pieces of samples that have so many each; None where they stay as they are.

    Long samples are taken in runs of equal numbers. Each one's pieces lie evenly over its run's part of the
    order, and so do the other pieces there. A run of samples with the pieces aaaa and bbbb gives abababab.
    """
    if not (total := int(np.count_nonzero(counts >= _MANY_PIECES))):
        return None
    runs = -(-total // max(_LONG_SAMPLES_PER_RUN // lanes, _MIN_LONG_SAMPLES_PER_RUN))
    return _spread_keys(np.ascontiguousarray(counts, np.int64), total, runs).argsort(kind="stable")


class Segment:
    """The packs of positions `first` to `end`. Any pieces after the last pack's are left for the next one.

    `anchor` is what was unread when it was packed. `owners` has each piece's position, counted from `first`,
    and `lengths` each position's uncut length. If it is a `chunk`, that is its first shard and sample, and
    its number of samples.
    """

    def __init__(
        self,
        anchor: Unread,
        positions: range,
        packs: Packs,
        owners: np.ndarray,
        lengths: np.ndarray,
        chunk: tuple[int, int, int] | None = None,
    ) -> None:
        self.anchor, self.first, self.end, self.chunk = anchor, positions.start, positions.stop, chunk
        self.tokens = packs.sums(packs.pieces["length"]).astype(np.int32)  # of each pack
        self.offsets, self.pieces = packs.offsets.astype(np.int32), NarrowPieces.of(packs.pieces)
        self._owners, self._lengths = narrowed(owners), narrowed(lengths)

    @property
    def nbytes(self) -> int:
        arrays = self.tokens, self.offsets, self.pieces.planes, self._owners, self._lengths
        return 2048 + sum(array.nbytes for array in arrays)

    @property
    def leaves_pieces(self) -> bool:
        return bool(self.offsets[-1] < len(self._owners))

    def next_anchor(self) -> Unread:
        if not self.leaves_pieces:
            return Unread(self.end)
        return self.unread_after(len(self.tokens), self.end - self.first)

    def unread_after(self, packs: int, mark: int | None = None) -> Unread:
        """Samples that no piece stands for, such as filtered ones, count as read only before the mark."""
        cut, size = int(self.offsets[min(packs, len(self.tokens))]), self.end - self.first
        before, old_mark = self.anchor.table.copy(), self.anchor.mark - self.first
        owners = self._owners.astype(np.int32)
        mark, whole, rows = _listed(
            owners, cut, before, self.first, size, old_mark, -1 if mark is None else mark
        )
        spans = make_table(SPAN, len(whole), position=whole)
        if len(rows):
            spans = join_tables(SPAN, [spans, self._spans(rows, owners[rows], mark)])
            spans = spans.take(spans["position"].argsort(kind="stable"))
        spans["position"] += self.first
        return Unread(self.first + mark, spans.tobytes())

    def _spans(self, rows: np.ndarray, owners: np.ndarray, mark: int) -> np.ndarray:
        """The spans of the pieces in these rising rows, with neighbours joined."""
        pieces = np.empty(rows[-1] + 1 - rows[0], PIECE)
        self.pieces.widen(int(rows[0]), as_matrix(pieces))
        pieces = pieces.take(rows - rows[0])
        order = np.lexsort((pieces["length"], pieces["start"], owners))  # an overlap can repeat a start
        return _joined_spans(pieces.take(order), owners[order], self._lengths.astype(np.int32), mark)


def packs_of(runs: Sequence[tuple[Segment, int, int]]) -> Packs:
    """The packs `first` to `end` of each of some segments, end to end."""
    bounds = [segment.offsets[first : end + 1] for segment, first, end in runs]
    counts = [np.empty(0, np.int32), *(each[1:] - each[:-1] for each in bounds)]
    offsets, packs = offsets_of(np.concatenate(counts)), 0
    rows = as_matrix(pieces := np.empty(offsets[-1], PIECE))
    for (segment, first, end), each in zip(runs, bounds, strict=True):
        segment.pieces.widen(int(each[0]), rows[offsets[packs] : offsets[packs := packs + end - first]])
    return Packs(offsets, pieces)
