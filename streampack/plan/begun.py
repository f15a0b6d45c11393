"""What is left to pack of samples that a progress lists as read, or as read in part."""

import numpy as np

from streampack.base.arrays import join_tables, make_table, span_indices
from streampack.plan.cutting import stored_sequences
from streampack.plan.order import ShardSamples
from streampack.plan.overlong import apply_policy, fill_losses
from streampack.plan.packs import PIECE, Packs, slots_of
from streampack.plan.pieces import PieceTable
from streampack.plan.progress import Unread


def unread_pieces(
    table: PieceTable, anchor: Unread, samples: Packs, runs: ShardSamples, places: np.ndarray
) -> Packs:
    """The pieces of the samples from the anchor's first position on, without what has been read of them.

    `places` has each one's place among the runs, or -1 for a sample of another source.
    """
    listed, first = anchor.table, anchor.first
    is_partial = (listed["start"] > 0) | (listed["stop"] > 0)
    is_read = np.arange(first, anchor.last + 1) < anchor.mark
    is_read[listed["position"][~is_partial] - first] ^= True
    spans = listed[is_partial & (places[listed["position"] - first] >= 0)]
    begun, firsts = np.unique(spans["position"] - first, return_index=True)
    is_read[begun] = False
    read, left = np.flatnonzero(is_read), _of_spans(table, runs, places[spans["position"] - first], spans)
    # A pack for each sample that is read, which is empty, and then one for each that is begun.
    offsets = left.offsets[np.concatenate([0 * read, firsts, [len(spans)]])]
    return samples.replaced(np.append(read, begun), Packs(offsets, left.pieces))


def _of_spans(table: PieceTable, runs: ShardSamples, places: np.ndarray, spans: np.ndarray) -> Packs:
    """The pieces of each span, whose samples lie at these places among the runs."""
    shards = runs.shards[np.searchsorted(runs.offsets, places, "right") - 1]
    samples = runs.samples[places]
    rows = {shard: np.flatnonzero(shards == shard) for shard in sorted(set(shards.tolist()))}
    parts = [
        rests(table, shard, samples[of_shard], spans["start"][of_shard], spans["stop"][of_shard])
        for shard, of_shard in rows.items()
    ]
    return Packs.join(parts).take(np.argsort(np.concatenate([places[:0], *rows.values()])))


def rests(
    table: PieceTable, number: int, samples: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> Packs:
    """For spans of begun samples in an open shard, the pieces of each. A stop of 0 is the sample's end.

    They are split whatever the policy is now, since their samples were not refused or dropped. But a
    chat's turn that still has its start is a sample of its own, and the policy decides on it.
    """
    if table.selection.is_left_out(number):
        return Packs(np.zeros(len(samples) + 1, np.int64), make_table(PIECE, 0))
    shard, packing = table.catalog.shards[number], table.config.packing
    lengths, is_wanted, edges = table.of_begun(number, samples)
    if shard.summary.sequences:
        stored = stored_sequences(shard, number)
        firsts = np.searchsorted(stored["sample"], samples)
        counts = np.searchsorted(stored["sample"], samples, "right") - firsts
    else:
        stored = make_table(PIECE, len(samples), shard=number, sample=samples, length=lengths)
        firsts, counts = np.arange(len(samples)), np.ones(len(samples), np.int64)
    if is_wanted is not None:
        counts *= is_wanted
    parts, spans = stored.take(span_indices(firsts, counts)), np.repeat(np.arange(len(samples)), counts)
    is_turn = np.repeat(counts > 1, counts) & (starts[spans] <= parts["start"])
    ends = np.minimum(parts["start"] + parts["length"], np.where(stops, stops, 1 << 62)[spans])
    parts["start"] = np.maximum(parts["start"], starts[spans])
    parts["length"] = np.maximum(ends - parts["start"], 0)
    parts["slots"] = spans  # each cut keeps it, and so tells its span
    cut = table.cut_for(number)
    if packing.overlong in ("truncate", "drop") and is_turn.any():
        is_long = is_turn & ((parts["length"] > table.limit) | table.crowded_samples(number)[parts["sample"]])
        kept = apply_policy(parts[is_long], shard.loss_edges(), packing.overlong, cut)[0]
        parts = join_tables(PIECE, [parts[~is_long], kept])
        parts = parts.take(np.lexsort((parts["start"], parts["slots"])))
    pieces = cut(parts, keeps_all=True)
    offsets = np.searchsorted(pieces["slots"], np.arange(len(samples) + 1))
    fill_losses(pieces, edges)
    pieces["slots"] = slots_of(pieces["length"], packing.make_sequence_length_divisible_by)
    return Packs(offsets, pieces)
