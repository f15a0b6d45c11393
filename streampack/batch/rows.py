"""The compiled loops that fill a batch's rows: with plain samples, or with groups, whole or as trees."""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of, run_sums
from streampack.base.jit import kernel, lean_kernel
from streampack.batch.sequences import FILLER, SKIPPED, filler, unit_offsets
from streampack.formats.samples.tokens import IGNORE
from streampack.plan.packs import slots_of


@lean_kernel
def _widen(source: np.ndarray, trains: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> int:
    """Copy tokens into ids and labels, and return how many have a loss."""
    losses = np.uint32(0)  # a narrow sum and no branch, so that the loop is vectorised well
    for index in range(len(source)):
        token, has_loss = np.int64(source[index]), trains[index] != 0
        ids[index], labels[index] = token, token if has_loss else IGNORE
        losses = np.uint32(losses + np.uint32(has_loss))
    return np.int64(losses)  # type: ignore[return-value]


@lean_kernel
def fill_rows(
    out: np.ndarray,
    sequences: np.ndarray,
    real_ends: np.ndarray,
    padded_ends: np.ndarray,
    pack_offsets: np.ndarray,
    token_offsets: np.ndarray,
    skipped: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    multiple: int,
    pad_token_id: int,
) -> tuple[int, int, int]:
    """Fill `out` ([3, packs, width]: ids, labels, positions), the sequence table and both `cu_seqlens`.

    The table has a row for each sample, and for each pack without one. Returns the real tokens, the longest
    padded sequence and the loss tokens. A row's tail belongs to its last sequence, whose positions run on.
    """
    packs, width = out.shape[1], out.shape[2]
    real_ends[0] = padded_ends[0] = sequence = total = longest = losses = 0
    for pack in range(packs):
        first, stop, at = pack_offsets[pack], pack_offsets[pack + 1], 0
        for sample in range(first, max(stop, first + 1)):
            start = token_offsets[sample]
            length = token_offsets[sample + 1] - start if sample < stop else 0
            slots = (
                max(length, 1) if multiple == 1 else (max(length, 1) + multiple - 1) // multiple * multiple
            )
            number = FILLER if sample >= stop else SKIPPED if skipped[sample] else sample
            length = length if number >= 0 else 0
            end = width if sample + 1 >= stop else at + slots
            ids, labels, positions = out[0, pack, at:end], out[1, pack, at:end], out[2, pack, at:end]
            trained = _widen(tokens[start : start + length], mask[start : start + length], ids, labels)
            ids[length:] = pad_token_id
            labels[length:] = IGNORE
            trained -= labels[0] != IGNORE
            labels[0] = IGNORE
            for index in range(end - at):
                positions[index] = index
            row = sequences[sequence]
            row["start"], row["length"] = pack * width + at, length
            row["slots"], row["sample"] = slots, number
            row["group"] = row["unit"] = sample - pack_offsets[0] if sample < stop else FILLER
            row["shared"], row["loss_tokens"] = 0, trained
            sequence, total, losses = sequence + 1, total + length, losses + trained
            real_ends[sequence], padded_ends[sequence] = total, pack * width + end
            longest, at = max(longest, end - at), end
    return total, longest, losses


class Filled(NamedTuple):
    repeats: np.ndarray  # by number: whether a sequence has a loss on a token on which an earlier one has too
    misfit: int  # the number of a sequence whose shared tokens are not its own, or -1
    losses: int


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
        run_ids, trains = whole[shared:], whole_trains[shared:]
        for index in range(len(run_ids)):
            ids[index] = run_ids[index]
        for index in range(len(run_ids)):
            labels[index] = np.int64(run_ids[index]) if trains[index] else IGNORE
            losses += trains[index] != 0
        ids[len(run_ids) :] = pad
        labels[len(run_ids) :] = IGNORE
        losses -= labels[0] != IGNORE
        labels[0] = IGNORE
        for index in range(end - start):
            positions[index] = shared + index
        if at + 1 < len(runs) and runs[at + 1]["shared"]:
            for index in range(len(run_ids)):
                path[shared + index] = start + index
    return -1, losses
