"""The pieces of neighbouring samples, from only that part of their shard's index. Nothing is kept."""

import os
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from streampack.base.jit import kernel
from streampack.base.waiting import in_threads
from streampack.catalog.catalog import Catalog
from streampack.catalog.selection import Selection
from streampack.config.schema import PackingConfig
from streampack.formats.shard import PartlyReadShard, Shard
from streampack.plan.overlong import Edges
from streampack.plan.packs import PIECE, Packs
from streampack.plan.shard_pieces import Gathered

_REQUESTS = 64
_NO_EDGES: Edges = np.empty(0, np.int64), np.empty(0, np.int32)
_NO_FLAGS = np.empty(0, np.bool_)


class ShardPart(NamedTuple):
    """The samples of a shard from `first` on."""

    number: int
    first: int
    lengths: np.ndarray
    losses: np.ndarray
    is_wanted: np.ndarray | None  # None where all are selected


def has_parts(shard: Shard) -> bool:
    """Whether it is a `PartlyReadShard` with neither groups nor media."""
    return hasattr(shard, "lengths_between") and not (shard.summary.sequences or shard.summary.kinds)


def may_have_masks(shard: Shard) -> bool:
    return not has_parts(shard) or cast(PartlyReadShard, shard).has_masks


def read_part(shard: Shard, number: int, samples: range, selection: Selection) -> ShardPart:
    if selection.is_left_out(number):
        zeros = np.zeros(len(samples), np.int32)
        return ShardPart(number, samples.start, zeros, zeros, zeros > 0)
    lengths, losses = cast(PartlyReadShard, shard).lengths_between(samples.start, samples.stop)
    is_narrowed = selection.is_narrowed(number)
    is_wanted = selection.mask(number, lengths, losses, samples.start) if is_narrowed else None
    return ShardPart(number, samples.start, lengths, losses, is_wanted)


def warm_parts(catalog: Catalog, parts: Sequence[tuple[int, range]], selection: Selection) -> None:
    """Fetch together what `read_part` needs for these samples of each of these shards."""

    def fetch(part: tuple[int, range]) -> None:
        number, samples = part
        cast(PartlyReadShard, catalog.shards[number]).lengths_between(samples.start, samples.stop)

    remote = [
        part for part in parts if catalog.shards[part[0]].is_remote and not selection.is_left_out(part[0])
    ]
    if len(remote) > 1:
        first = os.getpid() % len(remote)  # so that the ranks of a node share the work
        in_threads(fetch, remote[first:] + remote[:first], _REQUESTS)
    selection.warm(sorted({number for number, _ in parts}), lengths=False)


def edges_for_cuts(shard: Shard, lengths: np.ndarray, losses: np.ndarray) -> Edges | None:
    """The shard's loss edges, or None if every token but the first has a loss in these samples."""
    return shard.loss_edges() if (losses < lengths - 1).any() else None


@kernel
def _pieces_of(
    shard: int,
    samples: np.ndarray,
    first: int,
    lengths: np.ndarray,
    losses: np.ndarray,
    is_wanted: np.ndarray,
    edge_offsets: np.ndarray,
    edges: np.ndarray,
    limit: int,
    overlap: int,
    most_cuts: int,
    multiple: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The offsets of each sample's pieces, the pieces, and each sample's uncut length.

    An over-long sample keeps `most_cuts` pieces, or all if that is negative. A truncated one needs a loss.
    """
    stride, room = limit - overlap, 0
    uncut = np.empty(len(samples), np.int32)
    for at in range(len(samples)):
        uncut[at] = lengths[samples[at] - first]
        room += 1 if uncut[at] <= limit or most_cuts >= 0 else uncut[at] // stride + 1
    offsets, pieces, count = np.zeros(len(samples) + 1, np.int64), np.empty(room, PIECE), 0
    for at in range(len(samples)):
        sample, length, cuts = samples[at], int(uncut[at]), 1
        if len(is_wanted) and not is_wanted[sample - first]:
            cuts = 0
        elif length > limit:
            cuts = (length - overlap + stride - 1) // stride if most_cuts < 0 else most_cuts
        for cut in range(cuts):
            start = cut * stride
            size = min(length - start, limit)
            loss = losses[sample - first] if length <= limit else size - 1
            if length > limit and len(edge_offsets):
                loss = 0
                for edge in range(edge_offsets[sample], edge_offsets[sample + 1], 2):
                    loss += max(min(edges[edge + 1], start + size) - max(edges[edge], start + 1), 0)
            if loss or length <= limit or most_cuts < 0:
                piece = pieces[count]
                piece["shard"], piece["sample"], piece["start"], piece["length"] = shard, sample, start, size
                piece["loss"], piece["slots"] = loss, (max(size, 1) + multiple - 1) // multiple * multiple
                count += 1
        offsets[at + 1] = count
    return offsets, pieces[:count], uncut


def cut_part(
    shard: Shard, part: ShardPart, samples: np.ndarray, packing: PackingConfig, limit: int
) -> Gathered:
    """The pieces of some samples of a part, of which those over `limit` go by `packing.overlong`."""
    is_long = part.lengths > limit
    edges = edges_for_cuts(shard, part.lengths[is_long], part.losses[is_long])
    edge_offsets, turns = _NO_EDGES if edges is None else map(np.array, edges)
    offsets, pieces, lengths = _pieces_of(
        part.number,
        np.ascontiguousarray(samples, np.int64),
        part.first,
        part.lengths,
        part.losses,
        _NO_FLAGS if part.is_wanted is None else part.is_wanted,
        edge_offsets,
        turns,
        limit,
        packing.overlap,
        {"split": -1, "truncate": 1}.get(packing.overlong, 0),
        packing.make_sequence_length_divisible_by,
    )
    return Gathered(Packs(offsets, pieces), lengths)


def joined(parts: Sequence[Gathered], places: np.ndarray) -> Gathered:
    """The samples at these places among those of the parts."""
    lengths = np.concatenate([part.lengths for part in parts])
    return Gathered(Packs.join([part.samples for part in parts]).take(places), lengths.take(places))
