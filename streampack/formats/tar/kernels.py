"""Compiled loops that read samples' bytes, check them, and copy their tokens and fields.

`ShardIndex` has checked the bounds. A kernel takes no list of arrays, so the indexes and frames of many
shards reach it as addresses, which the caller keeps alive.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from streampack.base.arrays import convert, row_type
from streampack.base.jit import kernel, lean_kernel
from streampack.formats.samples.tokens import IGNORE
from streampack.formats.tar.index import CHUNK_BYTES, SAMPLE

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_ZERO = np.uint64(0)
_P1_PLUS_P2 = np.uint64((int(_P1) + int(_P2)) % 2**64)
_MINUS_P1 = np.uint64(2**64 - int(_P1))


@kernel
def _rotate(value: Any, bits: int) -> Any:
    return (value << np.uint64(bits)) | (value >> np.uint64(64 - bits))


@kernel
def _round(state: Any, word: Any) -> Any:
    return _rotate(state + word * _P2, np.int64(31)) * _P1  # type: ignore[arg-type]


@lean_kernel
def checksum(data: np.ndarray) -> Any:
    """Return XXH64 with seed 0, of bytes whose number is a multiple of 32, as that of tar blocks is."""
    words = data.view(np.uint64)
    a, b, c, d = _P1_PLUS_P2, _P2, _ZERO, _MINUS_P1
    for stripe in range(len(words) >> 2):
        a = _round(a, words[np.uint64(4 * stripe)])
        b = _round(b, words[np.uint64(4 * stripe + 1)])
        c = _round(c, words[np.uint64(4 * stripe + 2)])
        d = _round(d, words[np.uint64(4 * stripe + 3)])
    state = _ZERO
    for lane, bits in ((a, 1), (b, 7), (c, 12), (d, 18)):
        state += _rotate(lane, bits)
    for lane in (a, b, c, d):
        state = (state ^ _round(_ZERO, lane)) * _P1 + _P4
    state += np.uint64(len(data))
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))


@kernel
def checksum_spans(raw: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    checksums = np.empty(len(starts), np.uint64)
    for span in range(len(starts)):
        checksums[span] = checksum(raw[starts[span] : starts[span] + sizes[span]])
    return checksums


# A file among the bytes that were read. Its size is -1 if the sample has none.
MEMBER_SPAN = row_type(np.int64, "start", "size", "skip", "type")

# The C library's own, called without Python: a sample costs one system call and nothing more.
_pread: Any = types.ExternalFunction("pread", numba.intp(numba.intc, numba.uintp, numba.uintp, numba.int64))


@lean_kernel
def read_bytes(descriptor: int, offset: int, out: np.ndarray) -> int:
    """Fill `out`, even if it is marked read-only, and return how many bytes could be had."""
    filled, size, address = 0, len(out), np.int64(out.ctypes.data)
    while filled < size:
        count = _pread(
            np.intc(descriptor), np.uintp(address + filled), np.uintp(size - filled), offset + filled
        )
        if count <= 0:
            break
        filled += count
    return filled


@kernel
def read_spans(descriptor: int, offsets: np.ndarray, sizes: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """Read rising spans of a file into `raw`, back to back, and say where each starts.

    Neighbours take one call, and a repeated span is read once. What cannot be read is zeroed.
    """
    starts = np.empty(len(offsets), np.int64)
    filled = span = 0
    while span < len(offsets):
        first = end = offsets[span]
        while span < len(offsets) and offsets[span] <= end:
            starts[span] = filled + offsets[span] - first
            end = offsets[span] + sizes[span]
            span += 1
        stop = filled + end - first
        count = read_bytes(descriptor, first, raw[filled:stop])
        raw[filled + count : stop] = 0
        filled = stop
    return starts


@lean_kernel
def read_to_places(
    descriptor: int, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray, places: np.ndarray
) -> None:
    """Read spans of a file. What cannot be read is left as it is."""
    for at in range(len(offsets)):
        read_bytes(descriptor, offsets[at], out[places[at] : places[at] + sizes[at]])


@kernel
def find_members(
    members: np.ndarray, member_offsets: np.ndarray, samples: np.ndarray, starts: np.ndarray, field: int
) -> np.ndarray:
    """Return each sample's file of one field, as a row of MEMBER_SPAN."""
    spans = np.empty(len(samples), MEMBER_SPAN)
    for at in range(len(samples)):
        row = spans[at]
        row["start"] = row["size"] = row["skip"] = row["type"] = -1
        for number in range(member_offsets[samples[at]], member_offsets[samples[at] + 1]):
            member = members[number]
            if member["field"] == field:
                row["start"], row["size"] = starts[at] + member["offset"], member["size"]
                row["skip"], row["type"] = member["skip"], member["type"]
    return spans


@lean_kernel
def copy_cut(
    raw: np.ndarray, start: int, sample: Any, cut: Any, is_labels: bool, tokens: np.ndarray, mask: np.ndarray
) -> None:
    """Copy a cut of the ids and mask of a row of SAMPLE, whose bytes begin at `start` in `raw`."""
    place, count = cut["place"], cut["count"]
    width = np.int64(sample["ids_width"])
    first = start + sample["ids"] + cut["first"] * width
    data, ids = raw[first : first + count * width], tokens[place : place + count]
    if width == 1:
        convert(data, ids)
    elif width == 2:
        convert(data.view(np.uint16), ids)
    elif width == 4:
        convert(data.view(np.uint32), ids)
    else:
        convert(data.view(np.uint64), ids)
    width = np.int64(sample["mask_width"])
    first = start + sample["mask"] + cut["first"] * width
    data, out = raw[first : first + count * width], mask[place : place + count]
    if width == 0:  # without a mask, every token trains
        out[:] = 1
    elif width == 1:
        convert(data, out)
    elif is_labels:  # indexing has seen that each is its token or -100
        labels = data.view(np.uint32)
        for at in range(len(out)):
            out[at] = np.int32(labels[np.uint64(at * (width >> 2))]) != IGNORE
    else:  # the lowest byte of each
        for at in range(len(out)):
            out[at] = data[np.uint64(at * width)]


@lean_kernel
def copy_cuts(
    raw: np.ndarray,
    starts: np.ndarray,
    samples: np.ndarray,
    cuts: np.ndarray,
    is_labels: bool,
    tokens: np.ndarray,
    mask: np.ndarray,
) -> None:
    for at in range(len(cuts)):
        copy_cut(raw, starts[at], samples[at], cuts[at], is_labels, tokens, mask)


# The pieces `first` to `end` of a call, which lie in one file or run of memory. That begins at `base`.
SHARD_READ = row_type(
    np.int64,
    *("samples", "sample_count", "keys", "key_bytes", "chunks", "chunk_count"),  # `ShardIndex.addresses`,
    *("frames", "frame_count"),  # up to here
    *("descriptor", "base", "memory", "memory_bytes"),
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


carray: Any = numba.carray
pointer: Any = _pointer


@kernel
def read_keys(reads: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return offsets, and the bytes that they cut into the pieces' keys."""
    offsets = np.empty(len(samples) + 1, np.int64)
    offsets[0] = 0
    for read in reads:
        table = carray(pointer(read["samples"]), read["sample_count"], SAMPLE)
        for at in range(read["first"], read["end"]):
            offsets[at + 1] = offsets[at] + table[samples[at] + 1]["key"] - table[samples[at]]["key"]
    out = np.empty(offsets[-1], np.uint8)
    for read in reads:
        table = carray(pointer(read["samples"]), read["sample_count"], SAMPLE)
        keys = carray(pointer(read["keys"]), read["key_bytes"], np.uint8)
        for at in range(read["first"], read["end"]):
            convert(keys[table[samples[at]]["key"] :], out[offsets[at] : offsets[at + 1]])
    return offsets, out


@lean_kernel
def chunks_of_cut(values: int, width: int, first: int, count: int, size: int) -> tuple[int, int]:
    """Return the span of a sample's `size` bytes, in whole chunks, with a cut of the array at `values`."""
    low, high = values + first * width, values + (first + count) * width
    return low - low % CHUNK_BYTES, min(high + -high % CHUNK_BYTES, size)


@lean_kernel
def chunks_pass(data: np.ndarray, checksums: np.ndarray) -> bool:
    """Whether consecutive chunks have the first of these checksums."""
    for chunk in range(-(-len(data) // CHUNK_BYTES)):
        if checksum(data[chunk * CHUNK_BYTES : (chunk + 1) * CHUNK_BYTES]) != checksums[chunk]:
            return False
    return True


@lean_kernel
def _cut_passes(read: Any, sample: Any, cut: Any, chunks: np.ndarray, raw: np.ndarray) -> bool:
    """Check the chunks that hold a cut. `raw` is the sample, where a file's chunks are first read to."""
    for values, width in ((sample["ids"], sample["ids_width"]), (sample["mask"], sample["mask_width"])):
        if width:
            low, high = chunks_of_cut(values, width, cut["first"], cut["count"], sample["size"])
            data, offset = raw[low:high], sample["start"] - read["base"] + low
            if not read["memory"] and read_bytes(read["descriptor"], offset, data) < len(data):
                return False
            if not chunks_pass(data, chunks[low // CHUNK_BYTES :]):
                return False
    return True


@lean_kernel
def _end_of_neighbours(table: np.ndarray, samples: np.ndarray) -> int:
    """Return where a read that begins with the first of these samples should end."""
    start = table[samples[0]]["start"]
    end = start + table[samples[0]]["size"]
    for at in range(1, len(samples)):
        sample = table[samples[at]]
        if sample["start"] > end + _GAP_BYTES or sample["start"] + sample["size"] > start + READ_BYTES:
            break
        end = sample["start"] + sample["size"]
    return end


@lean_kernel
def _copy_pieces(
    read: Any,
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
    """Check and copy one shard's pieces. `raw` is the memory to read from, or else room to read into."""
    held, held_end = read["base"], read["base"] + read["memory_bytes"]  # what `raw` has of the tar
    checked, is_sound = -1, False  # the last sample that was checked as a whole
    for at in range(pieces[0], pieces[1]):
        number, cut = samples[at], cuts[at]
        sample = table[number]
        start, end = sample["start"], sample["start"] + sample["size"]
        chunks = all_chunks[sample["chunk"] : table[number + 1]["chunk"]]
        is_part = len(chunks) > 0 and cut["count"] < sample["length"]
        if is_part and chunks[0] and not (checked == number and is_sound):
            if not read["memory"]:
                held, held_end, checked = start, start, -1
            failed[at] = not _cut_passes(read, sample, cut, chunks, raw[start - held : end - held])
        else:
            if checked != number:
                if end > held_end and not read["memory"]:
                    size = _end_of_neighbours(table, samples[at : pieces[1]]) - start
                    count = read_bytes(read["descriptor"], start - read["base"], raw[:size])
                    held, held_end = start, start + count
                whole = raw[start - held : end - held]
                checked, is_sound = number, end <= held_end and checksum(whole) == sample["checksum"]
                # The first is noted last, since it says that all are known.
                for chunk in range(len(chunks) - 1 if is_part and is_sound else -1, -1, -1):
                    chunks[chunk] = checksum(whole[chunk * CHUNK_BYTES : (chunk + 1) * CHUNK_BYTES])
            failed[at] = not is_sound
        if not failed[at]:
            copy_cut(raw, start - held, sample, cut, read["is_labels"] != 0, tokens, mask)


@kernel
def read_tokens(
    reads: np.ndarray,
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
    for read in reads:
        table = carray(pointer(read["samples"]), read["sample_count"], SAMPLE)
        chunks = carray(pointer(read["chunks"]), read["chunk_count"], np.uint64)
        raw = carray(pointer(read["memory"]), read["memory_bytes"], np.uint8) if read["memory"] else scratch
        pieces = max(first, read["first"]), min(end, read["end"])
        _copy_pieces(read, pieces, table, chunks, raw, samples, cuts, tokens, mask, failed)
