"""Rows that hold groups: each sequence whole, or each group as a tree."""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of, run_sums
from streampack.base.jit import kernel
from streampack.base.tables import make_table
from streampack.batch.sequences import FILLER, SEQUENCE
from streampack.formats.samples.tokens import IGNORE
from streampack.plan.packs import slots_of


class Filled(NamedTuple):
    repeats: np.ndarray  # by number: whether a sequence has a loss on a token on which an earlier one has too
    misfit: int  # the number of a sequence whose shared tokens are not its own, or -1
    losses: int


def unit_offsets(units: np.ndarray) -> np.ndarray:
    """Where the runs of equal numbers start, and the last one's end."""
    return np.append(np.flatnonzero(np.diff(units, prepend=units[:1] - 1)), len(units))


def place_sequences(
    rows: np.ndarray, places: np.ndarray | None, pack_offsets: np.ndarray, multiple: int, width: int
) -> tuple[np.ndarray, int]:
    """The table with `start` and `slots`, and with filler for empty packs; and the width that it needs.

    With `places`, each unit is a tree whose runs lie in that order, and which is padded only at its end.
    """
    units = unit_offsets(rows["unit"])
    order, slots = np.arange(len(rows)), slots_of(rows["length"], multiple)
    if places is not None:
        order = np.lexsort((places, np.repeat(np.arange(len(units) - 1), np.diff(units))))
        slots = slots_of(rows["length"] - rows["shared"], 1)[order]
        slots[units[1:] - 1] += -run_sums(slots, units) % multiple
    ends, counts = offsets_of(slots), np.diff(pack_offsets)
    width = max(width, int(np.diff(ends[pack_offsets]).max()))
    row_starts = np.arange(len(counts)) * width
    rows["start"][order] = ends[:-1] + np.repeat(row_starts - ends[pack_offsets[:-1]], counts)
    rows["slots"][order] = slots
    if len(empty := np.flatnonzero(counts == 0)):
        rows = np.insert(rows, pack_offsets[empty], filler(row_starts[empty], multiple))
    return rows, width


def filler(starts: np.ndarray, multiple: int) -> np.ndarray:
    return make_table(
        SEQUENCE, len(starts), start=starts, slots=multiple, sample=FILLER, group=FILLER, unit=FILLER
    )


def fill_runs(
    out: np.ndarray, runs: np.ndarray, offsets: np.ndarray, tokens: np.ndarray, mask: np.ndarray, pad: int
) -> Filled:
    """Fill `out` ([3, slots]: ids, labels, positions) from rows of the sequence table in slot order.

    Sequence i has the tokens and the mask offsets[i]..offsets[i + 1]. A slot has a label if any sequence
    through it has a loss there. The first slot of a run repeats a token, and has none.
    """
    repeats = np.zeros(len(offsets) - 1, np.bool_)
    return Filled(repeats, *_fill(out, runs, offsets, tokens, mask, pad, repeats))


@kernel
def _fill(
    out: np.ndarray,
    runs: np.ndarray,
    offsets: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    pad: int,
    repeats: np.ndarray,
) -> tuple[int, int]:
    all_ids, all_labels = out[0], out[1]
    path, losses = np.zeros(runs["length"].max() + 1, np.int64), 0
    for at in range(len(runs)):
        start, length, shared, number = (
            runs[at]["start"],
            runs[at]["length"],
            runs[at]["shared"],
            runs[at]["sample"],
        )
        end = runs[at + 1]["start"] if at + 1 < len(runs) else out.shape[1]
        first = offsets[number] if length else 0
        whole, whole_trains = tokens[first : first + length], mask[first : first + length]
        for position in range(shared):
            slot = path[position]
            if (
                slot + 1 >= start
                or all_ids[slot] != whole[position]
                or all_ids[slot + 1] != whole[position + 1]
            ):
                return number, losses
            if whole_trains[position + 1]:
                repeats[number] |= all_labels[slot + 1] != IGNORE
                all_labels[slot + 1] = whole[position + 1]
                losses += 1
        ids, labels, positions = out[0, start:end], out[1, start:end], out[2, start:end]
        own, trains = whole[shared:], whole_trains[shared:]
        for index in range(len(own)):
            ids[index] = own[index]
        for index in range(len(own)):
            labels[index] = np.int64(own[index]) if trains[index] else IGNORE
            losses += trains[index] != 0
        ids[len(own) :] = pad
        labels[len(own) :] = IGNORE
        losses -= labels[0] != IGNORE
        labels[0] = IGNORE
        for index in range(end - start):
            positions[index] = shared + index
        if at + 1 < len(runs) and runs[at + 1]["shared"]:
            for index in range(len(own)):
                path[shared + index] = start + index
    return -1, losses


def boundaries(runs: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """`cu_seqlens` and `cu_seqlens_padded`, for rows of the sequence table in slot order."""
    real, padded = offsets_of(runs["length"] - runs["shared"]), np.append(runs["start"], slots)
    return real.astype(np.int32), padded.astype(np.int32)
