"""Compiled loops that read, check and copy the pieces of many plain shards in one call.

A kernel takes no list of arrays, so indexes and frames reach it as addresses. The caller keeps them alive.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from streampack.base.arrays import convert
from streampack.base.jit import kernel, lean_kernel
from streampack.base.tables import row_type
from streampack.formats.tar.checksum import checksum
from streampack.formats.tar.extract import copy_cut, read_bytes
from streampack.formats.tar.index import CHUNK_BYTES, SAMPLE

# The pieces `first` to `end` of a call, which lie in one file or frame. That begins at `base` in the tar.
VISIT = row_type(
    np.int64,
    *("samples", "sample_count", "keys", "key_bytes", "chunks", "chunk_count"),  # `ShardIndex.addresses`
    *("descriptor", "base", "frame", "frame_bytes"),
    *("is_labels", "first", "end"),
)
# Neighbours are read together up to this size, at which they are still in the CPU's cache when copied.
READ_BYTES = 64 << 10
_GAP_BYTES = 4096  # between two of them, which cost less to read than a system call does


@intrinsic
def _pointer(_typing: Any, address: Any) -> Any:
    def cast(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), cast


_carray: Any = numba.carray
_at: Any = _pointer


@kernel
def gather_keys(visits: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Offsets, and the bytes that they cut into the pieces' keys."""
    offsets = np.empty(len(samples) + 1, np.int64)
    offsets[0] = 0
    for visit in visits:
        table = _carray(_at(visit["samples"]), visit["sample_count"], SAMPLE)
        for at in range(visit["first"], visit["end"]):
            offsets[at + 1] = offsets[at] + table[samples[at] + 1]["key"] - table[samples[at]]["key"]
    out = np.empty(offsets[-1], np.uint8)
    for visit in visits:
        table = _carray(_at(visit["samples"]), visit["sample_count"], SAMPLE)
        keys = _carray(_at(visit["keys"]), visit["key_bytes"], np.uint8)
        for at in range(visit["first"], visit["end"]):
            convert(keys[table[samples[at]]["key"] :], out[offsets[at] : offsets[at + 1]])
    return offsets, out


@lean_kernel
def _has_sound_chunks(visit: Any, sample: Any, cut: Any, chunks: np.ndarray, raw: np.ndarray) -> bool:
    """Check the chunks that hold a cut. `raw` is the sample, where a file's chunks are first read to."""
    for values, width in ((sample["ids"], sample["ids_width"]), (sample["mask"], sample["mask_width"])):
        if width:
            first = (values + cut["first"] * width) // CHUNK_BYTES
            end = -(-(values + (cut["first"] + cut["count"]) * width) // CHUNK_BYTES)
            data = raw[first * CHUNK_BYTES : end * CHUNK_BYTES]
            offset = sample["start"] - visit["base"] + first * CHUNK_BYTES
            if not visit["frame"] and read_bytes(visit["descriptor"], offset, data) < len(data):
                return False
            for chunk in range(first, end):
                if checksum(raw[chunk * CHUNK_BYTES : (chunk + 1) * CHUNK_BYTES]) != chunks[chunk]:
                    return False
    return True


@lean_kernel
def _end_of_neighbours(table: np.ndarray, samples: np.ndarray) -> int:
    """Where a read that begins with the first of these samples should end."""
    start = table[samples[0]]["start"]
    end = start + table[samples[0]]["size"]
    for at in range(1, len(samples)):
        sample = table[samples[at]]
        if sample["start"] > end + _GAP_BYTES or sample["start"] + sample["size"] > start + READ_BYTES:
            break
        end = sample["start"] + sample["size"]
    return end


@lean_kernel
def _gather_visit(
    visit: Any,
    pieces: tuple[int, int],
    table: np.ndarray,
    all_chunks: np.ndarray,
    raw: np.ndarray,
    samples: np.ndarray,
    cuts: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    failed: np.ndarray,
) -> None:
    """`raw` is the visit's frame, or else room to read into."""
    held, held_end = visit["base"], visit["base"] + visit["frame_bytes"]  # what `raw` has of the tar
    checked, is_sound = -1, False  # the last sample that was checked as a whole
    for at in range(pieces[0], pieces[1]):
        number, cut = samples[at], cuts[at]
        sample = table[number]
        start, end = sample["start"], sample["start"] + sample["size"]
        chunks = all_chunks[sample["chunk"] : table[number + 1]["chunk"]]
        is_part = len(chunks) > 0 and cut["count"] < sample["length"]
        if is_part and chunks[0] and not (checked == number and is_sound):
            if not visit["frame"]:
                held, held_end, checked = start, start, -1
            failed[at] = not _has_sound_chunks(visit, sample, cut, chunks, raw[start - held : end - held])
        else:
            if checked != number:
                if end > held_end and not visit["frame"]:
                    size = _end_of_neighbours(table, samples[at : pieces[1]]) - start
                    count = read_bytes(visit["descriptor"], start - visit["base"], raw[:size])
                    held, held_end = start, start + count
                whole = raw[start - held : end - held]
                checked, is_sound = number, end <= held_end and checksum(whole) == sample["checksum"]
                # The first is noted last, since it says that all are known.
                for chunk in range(len(chunks) - 1 if is_part and is_sound else -1, -1, -1):
                    chunks[chunk] = checksum(whole[chunk * CHUNK_BYTES : (chunk + 1) * CHUNK_BYTES])
            failed[at] = not is_sound
        if not failed[at]:
            copy_cut(raw, start - held, sample, cut, visit["is_labels"] != 0, tokens, mask)


@kernel
def gather_tokens(
    visits: np.ndarray,
    first: int,
    end: int,
    samples: np.ndarray,
    cuts: np.ndarray,
    scratch: np.ndarray,
    tokens: np.ndarray,
    mask: np.ndarray,
    failed: np.ndarray,
) -> None:
    """Of the pieces `first` to `end`, copy each that passes its checksums, and note which ones `failed`.

    A part of a long sample is checked by the chunks that hold it. Where the index has no checksums for
    those, they are noted once the whole has passed. `scratch` has room for any sample, and for READ_BYTES.
    """
    for visit in visits:
        table = _carray(_at(visit["samples"]), visit["sample_count"], SAMPLE)
        chunks = _carray(_at(visit["chunks"]), visit["chunk_count"], np.uint64)
        raw = _carray(_at(visit["frame"]), visit["frame_bytes"], np.uint8) if visit["frame"] else scratch
        own = max(first, visit["first"]), min(end, visit["end"])
        _gather_visit(visit, own, table, chunks, raw, samples, cuts, tokens, mask, failed)
