"""Which bytes of a remote tar file hold some of its samples."""

import numpy as np

from streampack.base.arrays import count_below, make_table
from streampack.base.jit import lean_kernel
from streampack.formats.shard import Wanted
from streampack.formats.tar.frames import stored_spans
from streampack.formats.tar.index import ShardIndex
from streampack.formats.tar.kernels import chunks_of_cut
from streampack.formats.tar.sparse_index import SparseIndex
from streampack.storage.ranges import SPAN, Range, RemoteFile, block_sizes, ranges_for


def sample_spans(index: ShardIndex | SparseIndex, wanted: Wanted) -> np.ndarray:
    """Return a row of SPAN for each wanted sample."""
    starts, sizes = index.starts, index.sizes
    firsts, ends, is_kept = wanted.runs()
    firsts, ends = firsts.astype(np.int64), ends.astype(np.int64)
    blocks = block_sizes(starts[ends - 1] + sizes[ends - 1] - starts[firsts])
    spans = make_table(SPAN, len(firsts), is_kept=is_kept)
    _fill_spans(starts, sizes, wanted.samples, firsts, ends, blocks, spans)
    for start, end in (("start", "end"), ("block_start", "block_end")) if index.frames is not None else ():
        spans[start], spans[end] = stored_spans(index.frames, spans[start], spans[end])
    return spans


@lean_kernel
def _fill_spans(
    starts: np.ndarray,
    sizes: np.ndarray,
    samples: np.ndarray,
    firsts: np.ndarray,
    ends: np.ndarray,
    blocks: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Each sample's run is cut into blocks of its size. A block holds the samples that begin in it."""
    for at in range(len(samples)):
        span, start = spans[at], starts[samples[at]]
        low = start - (start - starts[firsts[at]]) % blocks[at]
        last = count_below(starts, ends[at], low + blocks[at]) - 1
        span.start, span.end = start, start + sizes[samples[at]]
        span.block_start = starts[count_below(starts, ends[at], low)]
        span.block_end = starts[last] + sizes[last]


def sample_ranges(
    file: RemoteFile, index: ShardIndex, wanted: Wanted, *, in_parts: bool
) -> list[tuple[Range, int, int]]:
    """Return ranges for the wanted samples, each with the first and the end of those that it holds.

    With `in_parts`, an exact range for a cut of a long sample leaves out what that cut does not need.
    """
    samples, fetches, spans = wanted.samples, wanted.fetches, sample_spans(index, wanted)
    if fetches is None or not (in_parts and index.is_plain and len(index.chunks)):
        return ranges_for(file, spans)
    chunks = index.samples["chunk"]
    is_cut = (fetches["length"] < index.lengths[samples]) & (chunks[samples + 1] > chunks[samples])
    is_cut[is_cut] = index.chunks[chunks[samples[is_cut]]] != 0  # or only the whole has a checksum
    return [
        (
            _with_parts(found, index, index.samples[samples[first]], fetches[first])
            if is_cut[first] and not found.is_cached
            else found,
            first,
            end,
        )
        for found, first, end in ranges_for(file, spans, is_cut)
    ]


def _with_parts(whole: Range, index: ShardIndex, sample: np.void, cut: np.void) -> Range:
    """Return a sample's range with only the checksummed chunks that hold a cut's ids and mask."""
    parts = []
    for array in ("ids", "mask"):
        if width := sample[f"{array}_width"]:
            parts.append(
                chunks_of_cut(sample[array], width, int(cut["start"]), int(cut["length"]), sample["size"])
            )
    return with_parts(whole, index, int(sample["start"]), parts)


def with_parts(
    whole: Range, index: ShardIndex | SparseIndex, start: int, parts: list[tuple[int, int]]
) -> Range:
    """Return the range of a sample that begins at `start` in the tar, with only these spans of its bytes."""
    stored = (stored_spans(index.frames, start + low, start + high) for low, high in parts)
    return whole._replace(parts=tuple((int(low), int(high)) for low, high in stored))
