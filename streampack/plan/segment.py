"""A stretch of one source's order, packed, and what is unread after some of its packs."""

import dataclasses

import numpy as np

from streampack.base.arrays import make_table, offsets_of, span_indices
from streampack.plan.packs import Packs
from streampack.plan.progress import SPAN, Unread

# A sample with so many pieces is long. Its pieces are spread among those of a run of long samples. A state
# lists each sample of an open run, so the lanes divide the number in a run among them.
_MANY_PIECES, _LONG_SAMPLES_PER_RUN, _MIN_LONG_SAMPLES_PER_RUN = 4, 96, 4


def owners_of(counts: np.ndarray) -> np.ndarray:
    """The number of each piece's sample, from the samples' counts of pieces."""
    numbers = np.arange(len(counts), dtype=np.int32)
    return numbers if (counts == 1).all() else numbers.repeat(counts)


def spread_long_samples(counts: np.ndarray, lanes: int) -> np.ndarray | None:
    """An order for the pieces of samples that have so many each; None where they stay as they are.

    Long samples are taken in runs of equal numbers. Each one's pieces lie evenly over its run's part of the
    order, and so do the other pieces there. A run of samples with the pieces aaaa and bbbb gives abababab.
    """
    is_long = counts >= _MANY_PIECES
    if not (total := np.count_nonzero(is_long)):
        return None
    runs = -(-total // max(_LONG_SAMPLES_PER_RUN // lanes, _MIN_LONG_SAMPLES_PER_RUN))
    rank = np.repeat(np.maximum(np.cumsum(is_long) - 1, 0), counts)  # of the last long sample so far
    run = rank * runs // total
    firsts = -(-np.arange(runs + 1) * total // runs)
    of_long = np.repeat(is_long, counts)
    others = offsets_of(np.bincount(run[~of_long], minlength=runs))
    # A piece is due (number + offset) / count of the way through its run, in fixed point.
    number = np.where(of_long, span_indices(0 * counts, counts), np.cumsum(~of_long) - 1 - others[run])
    offset = ((2 * (rank - firsts[run]) + 1) << 27) // np.diff(firsts)[run]
    count = np.where(of_long, np.repeat(counts, counts), np.diff(others)[run])
    due = ((number << 28) + np.where(of_long, offset, 1 << 27)) // count
    return np.argsort(run << 28 | due, kind="stable")


@dataclasses.dataclass(frozen=True)
class Segment:
    anchor: Unread  # what was unread when it was packed
    first: int  # its positions are first..end
    end: int
    packs: Packs  # any pieces after the last pack's are left for the next segment
    tokens: np.ndarray  # of each pack
    owners: np.ndarray  # each piece's position, from `first`
    lengths: np.ndarray  # of each position's sample
    chunk: tuple[int, int, int] | None = None  # if it is one: its first shard and sample, and its samples

    @property
    def nbytes(self) -> int:
        return 32 * len(self.owners) + 16 * len(self.tokens) + 4 * (self.end - self.first) + 2048

    def next_anchor(self) -> Unread:
        if self.packs.offsets[-1] == len(self.owners):
            return Unread(self.end)
        return self.unread_after(len(self.packs), self.end - self.first)

    def unread_after(self, packs: int, mark: int | None = None) -> Unread:
        """Samples that no piece stands for, such as filtered ones, count as read only before the mark."""
        cut, size, before = (
            self.packs.offsets[min(packs, len(self.packs))],
            self.end - self.first,
            self.anchor.table,
        )
        places, old_mark = before["position"] - self.first, self.anchor.mark - self.first
        waits, is_begun = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        begun, waiting = self.owners[:cut], self.owners[cut:]
        if mark == size:  # then only those that also wait matter
            begun = begun[begun >= waiting.min(initial=size)]
        waits[waiting] = is_begun[begun] = True
        is_begun[places[(places >= old_mark) | (before["start"] > 0) | (before["stop"] > 0)]] = True
        if mark is None:  # it goes where the fewest samples must be listed
            gains = offsets_of(waits[old_mark:].view(np.int8) - is_begun[old_mark:].view(np.int8))
            mark = old_mark + int(gains.argmin())
        is_listed = np.concatenate([waits[:mark], is_begun[mark:]])
        is_partial = waits & is_begun
        whole = np.flatnonzero(is_listed & ~is_partial)
        spans = make_table(SPAN, len(whole), position=whole)
        if len(rows := cut + np.flatnonzero(is_partial[self.owners[cut:]])):
            spans = np.sort(np.concatenate([spans, self._spans(rows, mark)]), kind="stable")
        spans["position"] += self.first
        return Unread(self.first + mark, spans.tobytes())

    def _spans(self, rows: np.ndarray, mark: int) -> np.ndarray:
        """Of these pieces, with neighbours joined."""
        pieces, owners = self.packs.pieces.take(rows), self.owners[rows]
        order = np.lexsort((pieces["length"], pieces["start"], owners))  # an overlap can repeat a start
        owners, starts = owners[order], pieces["start"][order]
        stops = starts + pieces["length"][order]
        is_first = np.append(True, (owners[1:] != owners[:-1]) | (starts[1:] > stops[:-1]))
        owners, starts, stops = owners[is_first], starts[is_first], stops[np.roll(is_first, -1)]
        # With an overlap, all of a begun sample may still wait. From the mark on, 0 to 0 would mean "read".
        stops[(stops == self.lengths[owners]) & ((starts > 0) | (owners < mark))] = 0
        return make_table(SPAN, len(owners), position=owners, start=starts, stop=stops)
