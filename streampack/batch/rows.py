"""The compiled loop that fills a batch's rows."""

import numpy as np

from streampack.base.jit import lean_kernel
from streampack.batch.sequences import FILLER, SKIPPED
from streampack.formats.samples.tokens import IGNORE


@lean_kernel
def _widen(source: np.ndarray, trains: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> int:
    """Returns how many train."""
    losses = 0
    for index in range(len(source)):
        ids[index] = source[index]
    for index in range(len(source)):
        labels[index] = np.int64(source[index]) if trains[index] else IGNORE
        losses += trains[index] != 0
    return losses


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
            losses += _widen(tokens[start : start + length], mask[start : start + length], ids, labels)
            ids[length:] = pad_token_id
            labels[length:] = IGNORE
            losses -= labels[0] != IGNORE
            labels[0] = IGNORE
            for index in range(end - at):
                positions[index] = index
            row = sequences[sequence]
            row["start"], row["length"] = pack * width + at, length
            row["slots"], row["sample"] = slots, number
            row["group"] = row["unit"] = sample - pack_offsets[0] if sample < stop else FILLER
            row["shared"] = 0
            sequence, total = sequence + 1, total + length
            real_ends[sequence], padded_ends[sequence] = total, pack * width + end
            longest, at = max(longest, end - at), end
    return total, longest, losses
