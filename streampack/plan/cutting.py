"""From one shard's selected samples to the pieces that are packed. Nothing is kept."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, make_table
from streampack.catalog.catalog import Catalog
from streampack.catalog.selection import Selection
from streampack.config.schema import WRAPPED, Config, PackingConfig
from streampack.errors import ConfigError
from streampack.formats.shard import Shard
from streampack.media.kind import MediaKind
from streampack.media.kinds import span_caps
from streampack.plan.groups import ShardGroups
from streampack.plan.overlong import (
    Edges,
    OverlongCounts,
    apply_policy,
    count_losses,
    cut_evenly,
    cut_overlong,
    name_sample,
    whole_pieces,
)
from streampack.plan.packs import PIECE, slots_of
from streampack.plan.shard_pieces import (
    ShardPieces,
    longest_of,
    narrowed,
    unusual_edges,
    unusual_losses,
)
from streampack.plan.spans import ShardSpans, may_be_crowded


class PassTotals(NamedTuple):
    """What one pass over some shards delivers."""

    samples: int
    tokens: int


class Cutter:
    """Cuts the shards of a catalog for the config's width."""

    def __init__(self, catalog: Catalog, config: Config) -> None:
        self.catalog, self.config, self.selection = catalog, config, Selection(config, catalog)
        self.width = config.packing.max_input_seq_length
        self._caps = {
            cap: most
            for cap, most in span_caps(config.packing).items()
            if any(kind.cap == cap for kind in catalog.kinds)
        }

    @property
    def limit(self) -> int:
        """The most tokens in a piece. `wrapped` takes any number, and cuts as it packs."""
        packing = self.config.packing
        return 2**31 - 1 if packing.algorithm == WRAPPED else packing.longest_sample

    def is_cut(self, shard: int) -> bool:
        """Whether a shard's samples may have other pieces than themselves."""
        summary = self.catalog.shards[shard].summary
        is_read = not self.selection.is_left_out(shard)
        return is_read and (
            summary.max_length > self.limit or bool(summary.sequences) or self.is_crowded(shard)
        )

    def is_crowded(self, shard: int) -> bool:
        """Whether a sample of it may have more spans than a pack may have."""
        is_over = bool(self._caps) and may_be_crowded(self.catalog.shards[shard], self._caps)
        return is_over and not self.selection.is_left_out(shard)

    def is_altered(self, shard: int) -> bool:
        """Whether a shard's pieces may differ from its samples."""
        return self.is_cut(shard) or self.selection.is_narrowed(shard) or self.selection.is_left_out(shard)

    def loses_tokens(self, shard: int) -> bool:
        """Whether a shard's pieces may have fewer tokens than it holds."""
        may_cut_off = self.config.packing.overlong != "split" or self.catalog.shards[shard].summary.sequences
        return self.selection.is_narrowed(shard) or bool(may_cut_off and self.is_cut(shard))

    def _totals_of_shard(self, number: int) -> PassTotals:
        shard = self.catalog.shards[number]
        if shard.summary.sequences or shard.summary.kinds:
            loaded = self._load(number)
            return PassTotals(loaded.samples, loaded.tokens)
        lengths, losses = shard.lengths()
        if self.selection.is_narrowed(number):
            samples = np.flatnonzero(self.selection.mask(number, lengths, losses))
        else:
            samples = np.arange(len(lengths))
        lengths, lost, policy = lengths[samples], OverlongCounts(), self.config.packing.overlong
        if policy != "split" and len(long := np.flatnonzero(lengths > self.limit)):
            whole = make_table(PIECE, len(long), sample=samples[long], length=lengths[long])
            lost = cut_overlong(whole, shard.loss_edges(), self.limit, policy)[1]
        return PassTotals(len(lengths) - lost.dropped, int(lengths.sum(dtype=np.int64)) - lost.lost_tokens)

    def _load(self, number: int) -> ShardPieces:
        shard = self.catalog.shards[number]
        if self.selection.is_left_out(number):
            none = np.zeros(shard.summary.samples, bool)
            return ShardPieces(none.view(np.uint8), is_wanted=none, is_whole=none)
        if shard.summary.sequences:
            return self._load_groups(number)
        lengths, losses = shard.lengths()
        is_wanted = (
            self.selection.mask(number, lengths, losses) if self.selection.is_narrowed(number) else None
        )
        loaded = ShardPieces(narrowed(lengths), unusual_losses(lengths, losses), is_wanted, is_wanted)
        if self.config.packing.algorithm == WRAPPED:
            loaded.edges = unusual_edges(lengths, shard.loss_edges())
        if not self.is_cut(number):
            return loaded
        is_read, is_long = True if is_wanted is None else is_wanted, lengths > self.limit
        is_long |= self.crowded_samples(number)
        samples = np.flatnonzero(is_long & is_read)
        whole = make_table(PIECE, len(samples), shard=number, sample=samples, length=lengths[samples])
        cut, counts = self._cut(number, whole, shard.loss_edges())
        is_whole, longest = ~is_long & is_read, longest_of(whole["length"], samples)
        return dataclasses.replace(
            loaded, is_whole=is_whole, others=cut, overlong=counts, longest_overlong=longest
        )

    def crowded_samples(self, number: int) -> np.ndarray:
        """For each sample of a shard, whether it has more spans than a pack may have."""
        if not self.is_crowded(number):
            return np.zeros(self.catalog.shards[number].summary.samples, bool)
        return self.spans_of(number).crowded(self._caps)

    def spans_of(self, number: int) -> ShardSpans:
        return ShardSpans(self.catalog.shards[number], self.catalog.processor, self.config.packing)

    def cut_for(self, number: int) -> Callable[..., np.ndarray]:
        """The function that cuts a shard's over-long samples, as `apply_policy` takes it."""
        packing = self.config.packing
        if self.catalog.shards[number].summary.kinds:
            return functools.partial(self.spans_of(number).cut, width=self.limit, caps=self._caps)
        return functools.partial(cut_evenly, width=self.limit, overlap=packing.overlap)

    def _cut(self, number: int, whole: np.ndarray, edges: Edges) -> tuple[np.ndarray, OverlongCounts]:
        packing = self.config.packing
        pieces, counts = apply_policy(whole, edges, packing.overlong, self.cut_for(number))
        pieces["slots"] = slots_of(pieces["length"], packing.make_sequence_length_divisible_by)
        return pieces, counts

    def wanted(self, number: int) -> np.ndarray:
        """For each sample of a shard, whether it is selected."""
        shard = self.catalog.shards[number]
        if self.selection.is_narrowed(number):
            return self.selection.mask(number, *shard.lengths())
        return np.ones(shard.summary.samples, bool)

    def _load_groups(self, number: int) -> ShardPieces:
        shard, packing = self.catalog.shards[number], self.config.packing
        groups, edges = ShardGroups(number, *shard.sequences(), packing), shard.loss_edges()
        is_wanted = self.wanted(number)
        is_whole = groups.stay_whole() & is_wanted
        room = groups.room(groups.lengths)
        is_crowded = self.crowded_samples(number)
        if packing.overlong == "split" and (is_over := is_whole & is_crowded).any():
            raise ConfigError(
                f"Group {name_sample(shard, int(is_over.argmax()))} has more media than "
                f"{' or '.join(f'packing.{cap.key}' for cap in self._caps)} allows, and a group is never "
                "split. Raise that, or set packing.overlong to 'drop'."
            )
        is_long = is_whole & (~groups.fit(groups.lengths) | is_crowded)
        if packing.overlong == "split" and is_long.any():
            raise ConfigError(
                f"Group {name_sample(shard, int(is_long.argmax()))} is longer than the width ({self.width})"
                + f", or has a sequence over packing.max_sample_length ({self.limit})"
                * (self.limit < self.width)
                + ", and a group is never split. Raise the width, or set packing.overlong to 'truncate' or "
                "'drop'."
            )
        is_cut = is_long & ~is_crowded & (packing.overlong == "truncate")  # a prompt is never cut
        lengths, is_saved = groups.truncated(is_cut)
        sequences = groups.sequences(lengths)
        count_losses(sequences.pieces, *edges)
        is_kept, is_dropped = is_whole & ~is_long | is_saved, is_long & ~is_saved
        counts = OverlongCounts(
            samples=int(is_long.sum()),
            truncated=int(is_saved.sum()),
            dropped=int(is_dropped.sum()),
            no_loss=int((is_cut & is_dropped).sum()),
            lost_tokens=int(
                groups.sums(groups.lengths)[is_long].sum() - groups.sums(lengths)[is_saved].sum()
            ),
        )
        single = sequences.pieces.compress(np.repeat(is_wanted & ~is_whole, groups.counts))
        long = (single["length"] > self.limit) | is_crowded[single["sample"]]
        cut, of_single = self._cut(number, single[long], edges)
        pieces = join_tables(PIECE, [groups.whole_pieces(sequences)[is_kept], single[~long], cut])
        pieces = pieces.take(np.lexsort((pieces["start"], pieces["sample"])))
        uncut, none = narrowed(groups.sums(groups.lengths)), np.zeros(len(is_wanted), bool)
        longest = max(
            longest_of(room[is_long], np.flatnonzero(is_long)),
            longest_of(single["length"][long], single["sample"][long]),
        )
        return ShardPieces(uncut, None, is_wanted, none, pieces, counts + of_single, sequences, None, longest)

    def count_lost_spans(self, number: int, kind: MediaKind) -> int:
        """Those of a shard's selected samples that truncating or dropping leaves out."""
        if not self.is_cut(number):
            return 0
        loaded, spans = self._load(number), self.spans_of(number)
        assert loaded.is_whole is not None
        stored = spans.counts([kind])[self.wanted(number) & ~loaded.is_whole].sum()
        return int(stored - spans.counts_in(loaded.others, [kind]).sum())


def stored_sequences(shard: Shard, number: int) -> np.ndarray:
    """One piece for each of a shard's sequences, uncut."""
    if not shard.summary.sequences:
        return whole_pieces(number, *shard.lengths())
    groups = ShardGroups(number, *shard.sequences(), PackingConfig(max_input_seq_length=1))
    pieces = groups.sequences(groups.lengths).pieces
    count_losses(pieces, *shard.loss_edges())
    return pieces
