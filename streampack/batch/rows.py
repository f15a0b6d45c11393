"""Rows of a batch: where each sample lies in them, and the compiled loop that fills them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampack.jit import kernel
from streampack.microbatch.spec import MicroBatchSpec
from streampack.sample.tokens import IGNORE

# The rows of `Layout.spans`. START counts in the flattened batch; SLOTS is LENGTH with its padding.
START, LENGTH, SLOTS, SAMPLE = range(4)
# In place of a sample's number: a masked dummy sequence, and a damaged sample that keeps its room.
FILLER, SKIPPED = -1, -2


@dataclasses.dataclass(frozen=True, slots=True)
class Source:
    """What the host knows of the samples that a layout numbers."""

    key_spans: np.ndarray
    key_bytes: np.ndarray
    values: Sequence[Mapping[str, Any]] | None
    multiple: int
    pads: Mapping[str, float]  # of every per-token field
    spec: MicroBatchSpec

    def key(self, sample: int) -> str:
        start, size = self.key_spans[sample]
        return self.key_bytes[start : start + size].tobytes().decode(errors="surrogateescape")


@dataclasses.dataclass(slots=True)
class Layout:
    """A batch's sequences, on the host: nothing that is asked of it waits for the device."""

    spans: np.ndarray  # int64, [4, sequences]
    source: Source
    micro_batches: int

    @property
    def real(self) -> np.ndarray:
        """The spans of real samples."""
        return self.spans[:, self.spans[SAMPLE] >= 0]


@kernel
def fill_rows(
    out: np.ndarray,
    pack_offsets: np.ndarray,
    token_offsets: np.ndarray,
    skipped: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    multiple: int,
    pad_token_id: int,
) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Fill `out` ([3, packs, width]: ids, labels, positions).

    Returns the spans, the real and padded boundaries, the longest padded sequence and the loss tokens.
    A row's tail belongs to its last sequence, whose positions run on through it.
    """
    packs, width = out.shape[1], out.shape[2]
    count = 0
    for pack in range(packs):
        count += max(pack_offsets[pack + 1] - pack_offsets[pack], 1)
    spans, bounds = np.empty((4, count), np.int64), np.zeros((2, count + 1), np.int32)
    sequence = longest = losses = 0
    for pack in range(packs):
        first, stop, at = pack_offsets[pack], pack_offsets[pack + 1], 0
        for sample in range(first, max(stop, first + 1)):
            start = token_offsets[sample]
            length = token_offsets[sample + 1] - start if sample < stop else 0
            slots = (max(length, 1) + multiple - 1) // multiple * multiple
            number = FILLER if sample >= stop else SKIPPED if skipped[sample] else sample
            length = length if number >= 0 else 0
            end = width if sample + 1 >= stop else at + slots
            ids, labels, positions = out[0, pack, at:end], out[1, pack, at:end], out[2, pack, at:end]
            source, trains = tokens[start : start + length], mask[start : start + length]
            for index in range(length):
                ids[index] = source[index]
            for index in range(length):
                labels[index] = np.int64(source[index]) if trains[index] else IGNORE
                losses += trains[index] != 0
            ids[length:] = pad_token_id
            labels[length:] = IGNORE
            losses -= labels[0] != IGNORE
            labels[0] = IGNORE
            for index in range(end - at):
                positions[index] = index
            spans[START, sequence], spans[LENGTH, sequence] = pack * width + at, length
            spans[SLOTS, sequence], spans[SAMPLE, sequence] = slots, number
            sequence += 1
            bounds[0, sequence], bounds[1, sequence] = bounds[0, sequence - 1] + length, pack * width + end
            longest, at = max(longest, end - at), end
    return spans, bounds, longest, losses
