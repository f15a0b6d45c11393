"""Which bytes of a remote tar file hold some of its samples."""

import numpy as np

from streampack.base.arrays import make_table
from streampack.formats.shard import Wanted
from streampack.formats.tar.index import CHUNK_BYTES, ShardIndex
from streampack.storage.ranges import SPAN, Range, RemoteFile, block_sizes, ranges_for


def sample_spans(starts: np.ndarray, sizes: np.ndarray, wanted: Wanted) -> np.ndarray:
    """Return a row of SPAN for each wanted sample, from the starts and sizes of all."""
    samples = wanted.samples
    first, end, is_kept = wanted.runs()
    size = block_sizes(starts[end - 1] + sizes[end - 1] - starts[first])
    low = starts[samples] - (starts[samples] - starts[first]) % size
    firsts, ends = np.searchsorted(starts, [low, low + size])  # a block holds the samples that begin in it
    lasts = np.minimum(ends, end) - 1
    return make_table(
        SPAN,
        len(samples),
        start=starts[samples],
        end=starts[samples] + sizes[samples],
        block_start=starts[firsts],
        block_end=starts[lasts] + sizes[lasts],
        is_kept=is_kept,
    )


def sample_ranges(
    file: RemoteFile, index: ShardIndex, wanted: Wanted, *, in_parts: bool
) -> list[tuple[Range, int, int]]:
    """Return ranges for the wanted samples, each with the first and the end of those that it holds.

    With `in_parts`, an exact range for a cut of a long sample leaves out what that cut does not need.
    """
    samples, fetches, spans = wanted.samples, wanted.fetches, sample_spans(index.starts, index.sizes, wanted)
    if fetches is None or not (in_parts and index.is_plain and len(index.chunks)):
        return ranges_for(file, spans)
    chunks = index.samples["chunk"]
    is_cut = (fetches["length"] < index.lengths[samples]) & (chunks[samples + 1] > chunks[samples])
    is_cut[is_cut] = index.chunks[chunks[samples[is_cut]]] != 0  # or only the whole has a checksum
    return [
        (
            _with_parts(found, index.samples[samples[first]], fetches[first])
            if is_cut[first] and not found.is_cached
            else found,
            first,
            end,
        )
        for found, first, end in ranges_for(file, spans, is_cut)
    ]


def _with_parts(whole: Range, sample: np.void, cut: np.void) -> Range:
    """Return a sample's range with only the checksummed chunks that hold a cut's ids and mask."""
    parts = []
    for array in ("ids", "mask"):
        if width := int(sample[f"{array}_width"]):
            low = int(sample[array]) + int(cut["start"]) * width
            high = low + int(cut["length"]) * width
            start, end = whole.start + low - low % CHUNK_BYTES, whole.start + high + -high % CHUNK_BYTES
            parts.append((start, min(end, whole.end)))
    return whole._replace(parts=tuple(parts))
