"""One source's legs and segments, at one width."""

import functools
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.lru import Lru
from streampack.base.randomness import derive_key, draw
from streampack.config.schema import AUTO, WRAPPED
from streampack.plan.opened import packer_arguments
from streampack.plan.order import Interleaving, ReadOrder, ShardSamples
from streampack.plan.packs import Packs
from streampack.plan.pieces import PassTotals, PieceTable
from streampack.plan.progress import LaneProgress, PassOrder, Unread
from streampack.plan.segment import Segment, owners_of, spread_long_samples
from streampack.plan.segment_packing import pack_segment, shuffled_nearby
from streampack.plan.totals import source_totals
from streampack.plan.wrapping import wrap

# Saved states depend on all of these.
_FEWEST_SEATS, _MOST_SEATS = 16, 256
_SEATED_SAMPLES = 16 << 20  # in the open shards of all sources, whose indexes readers hold
_WINDOW = 1024  # samples that are shuffled among themselves, after the shards' turns
_LANE_PACKS = 32  # a lane has at least so many, since its last one is seldom full
_SEGMENT_PACKS, _SEGMENT_PIECES, _PIECES_A_SEAT = 256, 8192, 256
_SEGMENT_POSITIONS = 384, 1 << 22


def _unit_for(seats: int) -> int:
    """Adjacent samples that a shard gives in turn, so that one read takes them. Other shards' lie between."""
    return 1 if seats < 32 else min(1 << (seats // 8).bit_length() - 1, 16)


class SourcePacker:
    def __init__(self, table: PieceTable, number: int, totals_url: str) -> None:
        self._table, self._config, self._totals_url = table, table.config, totals_url
        self._source, self._source_count = table.catalog.sources[number], len(table.catalog.sources)
        counts = [table.catalog.shards[shard].summary.samples for shard in self._source.shards]
        self._counts = np.array(counts, np.int64)
        self._before = offsets_of(self._counts).tolist()
        self._orders: Lru[PassOrder, ReadOrder] = Lru(2)
        self.name, self.shards = self._source.name, len(counts)

    @functools.cached_property
    def totals_per_pass(self) -> PassTotals:
        """In one pass."""
        return source_totals(self._table, self._source.shards, self._totals_url)

    @functools.cached_property
    def _packer(self) -> dict[str, Any]:
        return packer_arguments(self._config)

    def begin_order(self, passes: int, first: int) -> tuple[PassOrder, tuple[LaneProgress, ...]]:
        """From shard `first` to the last that there is now."""
        data, shards = self._config.data, self.shards - first
        samples = self._before[-1] - self._before[first]
        packs = self.totals_per_pass.tokens * samples // max(self._before[-1], 1) // self._table.width
        lanes = max(1, min(data.lanes, samples, packs // _LANE_PACKS))
        seats = data.open_shards
        if seats == AUTO:
            affordable = _SEATED_SAMPLES // max(self._source_count, 4) * shards // max(samples, 1)
            seats = max(_FEWEST_SEATS, -(-min(_MOST_SEATS, affordable) // lanes))
        seating = Interleaving(min(seats, shards), data.max_samples_per_sequence or 1, data.shuffle)
        key = derive_key(data.seed, f"source {self.name}", passes if data.shuffle else 0, first)
        leg = PassOrder(first, self.shards, key, seating, lanes)
        return leg, tuple(LaneProgress(Unread(self.lane(leg, lane).start)) for lane in range(lanes))

    def lane(self, leg: PassOrder, lane: int) -> range:
        """Its positions."""
        samples = self._before[leg.end] - self._before[leg.first]
        return range(samples * lane // leg.lanes, samples * (lane + 1) // leg.lanes)

    def _segment_end(self, leg: PassOrder, lane: range, last: int) -> int:
        """A lane is cut into equal segments. This is the end of the one that holds position `last`.

        A segment has enough pieces for many packs, and for many from each open shard.
        """
        gives, width = self.totals_per_pass, self._table.width
        pieces = max(gives.samples, gives.tokens // width, 1)
        for_packs = _SEGMENT_PACKS * width * pieces // max(gives.tokens, 1)
        wanted = max(_SEGMENT_PIECES, _PIECES_A_SEAT * leg.seating.seats, for_packs)
        size = min(max(wanted * self._before[-1] // pieces, _SEGMENT_POSITIONS[0]), _SEGMENT_POSITIONS[1])
        size = -(-len(lane) // max(1, (len(lane) + size // 2) // size))
        return min(lane.start + ((last - lane.start) // size + 1) * size, lane.stop)

    def _addresses(
        self, leg: PassOrder, lane: range, first: int, end: int
    ) -> tuple[ShardSamples, np.ndarray]:
        """Samples by shard, and for each of the positions its place among them all."""
        unit = _unit_for(leg.seating.seats)
        if (order := self._orders.get(leg)) is None:
            shards = self._source.shards.start + leg.first, self._counts[leg.first : leg.end]
            order = self._orders.put(
                leg, ReadOrder(*shards, leg.seating, draw(leg.key, 0), draw(leg.key, 1), unit)
            )
        run, most = leg.seating.run, _WINDOW // unit
        window = most // run * run if leg.seating.shuffle and 2 * run <= most else 1
        start = first - (first - lane.start) % window
        stop = min(end + (lane.start - end) % window, lane.stop)
        runs, places = order.between(start, stop)
        if window > 1:
            places = places[shuffled_nearby(start, stop, window, run, draw(leg.key, 2)) - start]
        return runs, places[first - start : end - start]

    def read(self, leg: PassOrder, lane: int, anchor: Unread) -> tuple[range, Packs, np.ndarray]:
        """The next segment's positions, the unread pieces of each, and each one's uncut length."""
        positions, _, samples, lengths = self._read(leg, lane, anchor)
        return positions, samples, lengths

    def _read(
        self, leg: PassOrder, lane: int, anchor: Unread
    ) -> tuple[range, ShardSamples, Packs, np.ndarray]:
        listed = anchor.table
        positions = [anchor.mark, *listed["position"][[0, -1]].tolist()] if len(listed) else [anchor.mark]
        first, end = min(positions), self._segment_end(leg, self.lane(leg, lane), max(positions))
        runs, places = self._addresses(leg, self.lane(leg, lane), first, end)
        samples, lengths = self._table.gather(runs, places)
        if len(listed):
            is_partial = (listed["start"] > 0) | (listed["stop"] > 0)
            is_read = np.arange(first, max(positions) + 1) < anchor.mark
            is_read[listed["position"][~is_partial] - first] ^= True
            spans = listed[is_partial]
            begun, firsts = np.unique(spans["position"] - first, return_index=True)
            is_read[begun] = False
            read, rests = np.flatnonzero(is_read), self._rests(runs, places[spans["position"] - first], spans)
            # A pack for each sample that is read, which is empty, and then one for each that is begun.
            offsets = rests.offsets[np.concatenate([0 * read, firsts, [len(spans)]])]
            samples = samples.replaced(np.append(read, begun), Packs(offsets, rests.pieces))
        return range(first, end), runs, samples, lengths

    def _rests(self, runs: ShardSamples, places: np.ndarray, spans: np.ndarray) -> Packs:
        """The pieces of each span, whose samples lie at these places among the runs."""
        shards = runs.shards[np.searchsorted(runs.offsets, places, "right") - 1]
        samples = runs.samples[places]
        rows = {shard: np.flatnonzero(shards == shard) for shard in sorted(set(shards.tolist()))}
        parts = [
            self._table.rests(shard, samples[own], spans["start"][own], spans["stop"][own])
            for shard, own in rows.items()
        ]
        return Packs.join(parts).take(np.argsort(np.concatenate([places[:0], *rows.values()])))

    @staticmethod
    def pieces_in_order(leg: PassOrder, samples: Packs) -> tuple[np.ndarray, np.ndarray]:
        """As they enter the packing buffer, and the number of each one's sample."""
        counts = np.diff(samples.offsets)
        owners = owners_of(counts)
        if leg.seating.shuffle and (order := spread_long_samples(counts, leg.lanes)) is not None:
            return samples.pieces.take(order), owners[order]
        return samples.pieces, owners

    def pack(self, leg: PassOrder, lane: int, anchor: Unread) -> Segment:
        positions, runs, samples, lengths = self._read(leg, lane, anchor)
        if self._config.packing.algorithm == WRAPPED:
            is_last = positions.stop == self.lane(leg, lane).stop
            packs, owners = wrap(
                samples, self._config.packing, self._table.masked(runs.shards), leg, is_last=is_last
            )
        else:
            pieces, owners = self.pieces_in_order(leg, samples)
            slots, key = pieces["slots"].astype(np.int64), derive_key(leg.key, "packer", anchor.mark)
            bins = pack_segment(
                slots, self._packer, leg, key, f"source {self.name}", self._table.picture_cap(pieces)
            )
            packs, owners = Packs(bins.offsets, pieces.take(bins.indices)), owners.take(bins.indices)
        tokens = packs.sums(packs.pieces["length"])
        return Segment(anchor, positions.start, positions.stop, packs, tokens, owners, lengths)
