"""A `.tar.zst` of small frames, in which any sample can be read alone, as it can in a plain tar.

Short samples share a frame, and a long one has several. The frames that a task needs are read by one kernel
and decompressed in one call, since a call for each would wait for the GIL thousands of times.
"""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streampack.base.arrays import count_below, make_table, row_type
from streampack.base.jit import kernel, lean_kernel
from streampack.formats.tar.index import CHUNK_BYTES, SAMPLE
from streampack.formats.tar.kernels import (
    carray,
    checksum,
    chunks_of_cut,
    chunks_pass,
    copy_cut,
    pointer,
    read_bytes,
)
from streampack.storage.compression import decompress_frames

# Larger frames would take 25% to 40% less room, but a pack that balancing moves to another node would
# then cost that node many times its own bytes.
_SHARED_BYTES, _PART_BYTES = 4 << 10, 2 * CHUNK_BYTES
_FRAMES_AT_ONCE = 512
# The bytes `start` to `end` of a tar. Its `ShardIndex.frames` lie at an address, and its stored bytes from
# `base` on lie in an open file.
FRAMED_SPAN = row_type(np.int64, "frames", "frame_count", "descriptor", "base", "start", "end")


def frame_ends(sample_ends: Sequence[int], start: int) -> Iterator[int]:
    """Yield where the frames end, for samples that lie end to end from `start` on."""
    filled = start
    for end in sample_ends:
        if start < filled and end - start > _SHARED_BYTES:
            yield (start := filled)
        while end - start >= 2 * _PART_BYTES:
            yield (start := start + _PART_BYTES)
        filled = end
    if start < filled:
        yield filled


def stored_spans(frames: np.ndarray | None, starts: Any, ends: Any) -> tuple[Any, Any]:
    """Return where the bytes that hold these spans of the tar begin and end in the file."""
    if frames is None:
        return starts, ends
    raw, stored = frames
    return stored[raw.searchsorted(starts, "right") - 1], stored[raw.searchsorted(ends)]


@kernel
def _read_frames(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the spans' frames end to end, the place and size of each, and the size of its content.

    The last result says where each span begins in those contents. A frame that a span shares with the one
    before it is read once.
    """
    needed, places = np.empty((len(spans), 2), np.int64), np.empty(len(spans), np.int64)
    count = stored_bytes = raw_bytes = held = held_end = 0
    for at in range(len(spans)):
        span = spans[at]
        raw, stored = carray(pointer(span["frames"]), (2, span["frame_count"]), np.int64)
        first = count_below(raw, len(raw), span["start"] + 1) - 1
        end = count_below(raw, len(raw), span["end"])
        if at == 0 or span["frames"] != spans[at - 1]["frames"] or not held <= first <= held_end:
            held = held_end = first
        places[at] = raw_bytes + span["start"] - raw[held_end]
        needed[at, 0], needed[at, 1] = held_end, (end := max(end, held_end))
        count += end - held_end
        stored_bytes += stored[end] - stored[held_end]
        raw_bytes += raw[end] - raw[held_end]
        held_end = end
    data = np.empty(stored_bytes, np.uint8)
    segments, sizes = np.empty((count, 2), np.uint64), np.empty(count, np.uint64)
    count = filled = 0
    for at in range(len(spans)):
        span, first, end = spans[at], needed[at, 0], needed[at, 1]
        raw, stored = carray(pointer(span["frames"]), (2, span["frame_count"]), np.int64)
        out = data[filled : filled + stored[end] - stored[first]]
        out[read_bytes(span["descriptor"], stored[first] - span["base"], out) :] = 0
        for frame in range(first, end):
            segments[count, 0], segments[count, 1] = filled, stored[frame + 1] - stored[frame]
            sizes[count] = raw[frame + 1] - raw[frame]
            count, filled = count + 1, filled + stored[frame + 1] - stored[frame]
    return data, segments, sizes, places


def unpack(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return read-only bytes that hold these rows of FRAMED_SPAN, unchecked, and where each one begins."""
    data, segments, sizes, places = _read_frames(spans)
    return decompress_frames(data, segments, sizes), places


def unpack_from(
    frames: np.ndarray, descriptor: int, base: int, starts: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `unpack`, for spans of one shard."""
    table = {"frames": frames.ctypes.data, "frame_count": frames.shape[1]}
    place = {"descriptor": descriptor, "base": base, "start": starts, "end": starts + sizes}
    return unpack(make_table(FRAMED_SPAN, len(starts), **table, **place))


@kernel
def _list_spans(reads: np.ndarray, first: int, end: int, samples: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Return two spans for each piece: the chunks that hold a cut's ids and its mask, or twice its sample."""
    spans, count = np.empty(2 * (end - first), FRAMED_SPAN), 0
    for read in reads:
        table = carray(pointer(read["samples"]), read["sample_count"], SAMPLE)
        chunks = carray(pointer(read["chunks"]), read["chunk_count"], np.uint64)
        for at in range(max(first, read["first"]), min(end, read["end"])):
            sample, cut = table[samples[at]], cuts[at]
            has_chunks = table[samples[at] + 1]["chunk"] > sample["chunk"] and chunks[sample["chunk"]] != 0
            low, high = 0, int(sample["size"])
            for values, width in (
                (sample["ids"], sample["ids_width"]),
                (sample["mask"], sample["mask_width"]),
            ):
                if width and has_chunks and cut["count"] < sample["length"]:
                    low, high = chunks_of_cut(values, width, cut["first"], cut["count"], sample["size"])
                span, count = spans[count], count + 1
                span.frames, span.frame_count = read["frames"], read["frame_count"]
                span.descriptor, span.base = read["descriptor"], read["base"]
                span.start, span.end = sample["start"] + low, sample["start"] + high
    return spans[:count]


@lean_kernel
def _is_sound(data: np.ndarray, low: int, sample: Any, chunks: np.ndarray) -> bool:
    """Whether a sample's bytes from `low` on pass their checksums."""
    if len(data) == sample["size"]:
        return bool(checksum(data) == sample["checksum"])
    return chunks_pass(data, chunks[sample["chunk"] + low // CHUNK_BYTES :])


@kernel
def _copy_pieces(
    reads: np.ndarray,
    first: int,
    end: int,
    samples: np.ndarray,
    cuts: np.ndarray,
    spans: np.ndarray,
    raw: np.ndarray,
    places: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    failed: np.ndarray,
) -> None:
    moved, count = np.empty(1, SAMPLE), 0
    for read in reads:
        table = carray(pointer(read["samples"]), read["sample_count"], SAMPLE)
        chunks = carray(pointer(read["chunks"]), read["chunk_count"], np.uint64)
        for at in range(max(first, read["first"]), min(end, read["end"])):
            moved[0] = table[samples[at]]
            sample, of_ids, of_mask, is_sound = moved[0], spans[count], spans[count + 1], True
            for row in range(count, count + 1 + (of_mask.start != of_ids.start or of_mask.end != of_ids.end)):
                data = raw[places[row] : places[row] + spans[row].end - spans[row].start]
                is_sound &= _is_sound(data, spans[row].start - sample["start"], sample, chunks)
            failed[at] = not is_sound
            if is_sound:  # what lies between the two spans in the sample is not between them in `raw`
                sample["mask"] += places[count + 1] - places[count] - (of_mask.start - of_ids.start)
                start = places[count] - (of_ids.start - sample["start"])
                copy_cut(raw, start, sample, cuts[at], read["is_labels"] != 0, tokens, mask)
            count += 2


def read_framed_tokens(
    reads: np.ndarray,
    first: int,
    end: int,
    samples: np.ndarray,
    cuts: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    failed: np.ndarray,
) -> None:
    """As `read_tokens`, for shards of small frames."""
    spans = _list_spans(reads, first, end, samples, cuts)
    _copy_pieces(reads, first, end, samples, cuts, spans, *unpack(spans), tokens, mask, failed)


class UnpackedFrames(io.RawIOBase):
    """The whole tar of a stream of small frames. Unlike `UnpackedStream`, it reads on past damage."""

    def __init__(self, stored: Any, frames: np.ndarray) -> None:
        self._stored, self._frames, self._ready = stored, frames, np.empty(0, np.uint8)

    def readinto(self, target: Any) -> int:
        if not len(self._ready):
            raw, stored = self._frames[:, : _FRAMES_AT_ONCE + 1]
            self._frames, size = self._frames[:, len(raw) - 1 :], int(stored[-1] - stored[0])
            segments = np.column_stack([stored[:-1] - stored[0], np.diff(stored)]).astype(np.uint64)
            data = self._stored.read(size).ljust(size, b"\0")
            self._ready = decompress_frames(data, segments, np.diff(raw).astype(np.uint64))
        count = min(len(target), len(self._ready))
        target[:count], self._ready = self._ready[:count].data, self._ready[count:]
        return count
