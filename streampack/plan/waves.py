"""Planning a lazy source, of which only a few units at a time need to be tokenised.

A pass reads the units in a seeded order, in *waves*. A wave is a small source of its own, which is shuffled
and packed like any other. Wave n has the positions from n * 2**24 on, so a progress says which wave is open
without any count of the earlier ones. Saved states depend on the waves: never change them.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import copy_table
from streampack.base.lru import Lru
from streampack.base.randomness import derive_key, draw, permutation
from streampack.catalog.catalog import Catalog
from streampack.catalog.lazy_units import LazyUnits, NoTotalsError
from streampack.config.schema import WRAPPED, Config
from streampack.errors import ConfigError, StateError
from streampack.plan.cutting import PassTotals
from streampack.plan.order import Interleaving
from streampack.plan.overlong import Edges, OverlongCounts
from streampack.plan.packs import Packs
from streampack.plan.pieces import PieceTable
from streampack.plan.policy import check_policy
from streampack.plan.progress import LaneProgress, Mixing, PassOrder, SourceProgress, Unread
from streampack.plan.segment import Segment
from streampack.plan.settings import digest
from streampack.plan.shard_pieces import ShardPieces
from streampack.plan.source import Begun, SourcePacker
from streampack.plan.wrapping import wrap

_WAVE_POSITIONS = 1 << 24
_FEWEST_UNITS, _USUAL_UNITS, _MOST_UNITS = 4, 16, 256
# A wave of small files has more of them, since its last pack is seldom full. But a small source still has
# several waves, so that little of it is tokenised again after a resume.
_LEAST_BYTES, _FEWEST_WAVES = 512 << 10, 12


def cut_waves(source: LazyUnits, pass_order: PassOrder) -> list[np.ndarray]:
    """The units of each wave. The first has the small first units of many files, and the next few double."""
    units = np.arange(pass_order.first, pass_order.end)
    count, heads = len(units), units[:0]
    usual = min(max(count // _FEWEST_WAVES, _FEWEST_UNITS), _USUAL_UNITS)
    least = min(int(source.sizes[units].sum()) // _FEWEST_WAVES, _LEAST_BYTES)
    if pass_order.interleaving.shuffle:
        units = units[permutation(count, draw(pass_order.key, 0))]
        # Those of a compressed file come in their order, since each is reached through the earlier ones.
        places = np.flatnonzero(source.is_sequential[units])
        places = places[np.argsort(source.file_of[units[places]], kind="stable")]
        units[places] = np.sort(units[places])
        firsts = np.flatnonzero(source.is_small_head[units])[:_USUAL_UNITS]
        heads, units = units[firsts], np.delete(units, firsts)
    waves, ends, start = [heads] * bool(len(heads)), np.cumsum(source.sizes[units]), 0
    for size in itertools.chain([_FEWEST_UNITS, min(2 * _FEWEST_UNITS, usual)], itertools.repeat(usual)):
        if start >= len(units):
            break
        enough = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + least)) + 1 - start
        waves.append(units[start : start + min(max(size, enough), _MOST_UNITS)])
        start += len(waves[-1])
    return waves


class _WaveTable(PieceTable):
    """It keeps each unit's pieces with the run's table, under the run's number for it among `shards`."""

    def __init__(self, catalog: Catalog, config: Config, of_run: PieceTable, shards: list[int]) -> None:
        super().__init__(catalog, config)
        self.of_units, self._shards = of_run.of_units, shards

    def _load(self, number: int) -> ShardPieces:
        if (kept := self.of_units.get(key := (self.width, self._shards[number]))) is None:
            loaded = super()._load(number)
            return self.of_units.put(key, loaded, loaded.nbytes)
        others = copy_table(kept.others)
        others["shard"] = number
        return dataclasses.replace(kept, others=others)


class _Wave(NamedTuple):
    packer: SourcePacker
    table: PieceTable
    shards: np.ndarray  # the run's number for each of its own
    samples: int


class _WaveSegment(Segment):
    """Its own positions count from 0, and `positions` has the pass's for each of them, and for its end.

    If it `is_bridge`, all but its packs are left for the next one.
    """

    def __init__(
        self,
        anchor: Unread,
        positions: np.ndarray,
        packs: Packs,
        owners: np.ndarray,
        lengths: np.ndarray,
        *,
        is_bridge: bool,
    ) -> None:
        super().__init__(anchor, range(len(lengths)), packs, owners, lengths)
        self.positions, self.is_bridge = positions, is_bridge

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.positions.nbytes

    def next_anchor(self) -> Unread:
        if self.is_bridge or self.leaves_pieces:
            return self.unread_after(len(self.tokens))
        return Unread(int(self.positions[-1]))

    def unread_after(self, packs: int, mark: int | None = None) -> Unread:
        if mark is None and packs >= len(self.tokens) and not self.is_bridge:
            mark = self.end
        own = super().unread_after(packs, mark)
        spans = own.table.copy()
        spans["position"] = self.positions[spans["position"]]
        return Unread(int(self.positions[own.mark]), spans.tobytes())


def _moved(unread: Unread, wave: int, mark: int) -> Unread:
    """What is unread in one wave, by its own positions."""
    spans = unread.table[unread.table["position"] // _WAVE_POSITIONS == wave]
    spans["position"] -= wave * _WAVE_POSITIONS
    return Unread(mark, spans.tobytes())


class LazyPacker(SourcePacker):
    """Its order has one lane. Its totals are estimated from the units that were sampled at the start."""

    suits_chunks = False

    def __init__(self, table: PieceTable, number: int, shuffle_name: str) -> None:
        super().__init__(table, number, shuffle_name, self._estimate)
        assert self.source.lazy
        self._lazy = self.source.lazy
        self._all_waves: Lru[PassOrder, list[np.ndarray]] = Lru(2)
        self._open: Lru[tuple[int, ...], _Wave | None] = Lru(3)
        self._begun: Lru[tuple[PassOrder, int], tuple[_Wave, PassOrder] | None] = Lru(3)
        self._overlong: dict[int, OverlongCounts] = {}  # by unit
        self._empty: set[int] = set()  # the units that are known to give nothing
        self._has_begun = False
        amounts = self.source.config.passes, self.source.config.max_passes
        if any(passes and passes % 1 for passes in amounts) and not self._config.is_validation:
            raise NoTotalsError.of("A fraction of a pass", [self.name])

    @property
    def overlong(self) -> OverlongCounts:
        """What `packing.overlong` has done in the units that this process has planned."""
        return sum(self._overlong.values(), OverlongCounts())

    def _estimate(self) -> PassTotals:
        """A selection that is rarer than the sample shows is taken to keep a hundredth."""
        wave = self._wave_of(tuple(self._lazy.sample))
        assert wave
        if len(set(self._config.widths)) == 1:  # or else the source may never be read at this one
            check_policy(wave.table)
        stored, scale = wave.table.catalog.totals, int(self._lazy.sizes.sum())
        sampled = max(int(self._lazy.sizes[self._lazy.sample].sum()), 1)
        pairs = zip(wave.packer.totals_per_pass, (stored.samples, stored.tokens), strict=True)
        return PassTotals(*(max(kept, of_all // 100, 1) * scale // sampled for kept, of_all in pairs))

    def begin_order(self, passes: int, first: int, takes_turns: bool = False) -> Begun:
        data = self._config.data
        if len(self._empty) == self.shards and not self._config.is_validation:
            raise ConfigError(
                f"Source {self.name} has no samples to train on. Check its data and its where, data.exclude "
                "and packing.overlong; or give it a weight of 0."
            )
        key, run = self._key(passes, first), data.max_samples_per_sequence or 1
        interleaving = Interleaving(_MOST_UNITS if data.shuffle else 1, run, data.shuffle)
        mixing = Mixing.FULL if data.shuffle and run == 1 else Mixing.TURNS
        return PassOrder(first, self.shards, key, interleaving, 1, mixing=mixing), (LaneProgress(Unread(0)),)

    def _waves(self, pass_order: PassOrder) -> list[np.ndarray]:
        return self._all_waves.get(pass_order) or self._all_waves.put(
            pass_order, cut_waves(self._lazy, pass_order)
        )

    def lane(self, pass_order: PassOrder, lane: int) -> range:
        return range(len(self._waves(pass_order)) * _WAVE_POSITIONS)

    def can_hold(self, pass_order: PassOrder, lane: int, unread: Unread) -> bool:
        return not lane and unread.lies_in(self.lane(pass_order, lane))

    def _wave_of(self, units: tuple[int, ...]) -> _Wave | None:
        """None if the units have no sample."""
        if units in self._open:
            return self._open.get(units)
        catalog, selection, shards = self._table.catalog, self._table.selection, {}
        for unit in units:
            number, had_rejects = self.source.shards[unit], bool(self._lazy.rejected)
            for shard in self._lazy.shards_of(unit):
                excluded = selection.excluded_from(number, shard.summary.samples)
                shards[number] = dataclasses.replace(shard, excluded=excluded)
            if self._lazy.rejected and not had_rejects:
                self._lazy.warn_of_rejects(unit)
        if not shards:
            return self._open.put(units, None)
        labels = tuple(catalog.labels[number] for number in shards)
        source = dataclasses.replace(self.source, shards=range(len(shards)), labels=labels)
        own = Catalog([source], [self._lazy.as_path(list(shards.values()))], catalog.storage)
        if own.totals.samples >= _WAVE_POSITIONS:
            raise ConfigError(f"The records of source {self.name} are too short to be read lazily.")
        data = self._config.data.model_copy(update={"exclude": ()})
        table = _WaveTable(own, self._config.model_copy(update={"data": data}), self._table, list(shards))
        packer = SourcePacker(table, 0, "", functools.partial(table.totals_of, source.shards))
        return self._open.put(units, _Wave(packer, table, np.array(list(shards)), own.totals.samples))

    def _wave(self, pass_order: PassOrder, number: int) -> tuple[_Wave, PassOrder] | None:
        """A wave and its own order. It is read several times, since each segment reads what it has left."""
        if (key := (pass_order, number)) in self._begun:
            return self._begun.get(key)
        return self._begun.put(key, self._begin_wave(pass_order, number))

    def _begin_wave(self, pass_order: PassOrder, number: int) -> tuple[_Wave, PassOrder] | None:
        """The one or two waves after it are tokenised meanwhile."""
        waves = self._waves(pass_order)
        if (units := tuple(waves[number].tolist())) not in self._open or not self._has_begun:
            coming = [
                unit for each in waves[number + 1 : number + 2 + (number > 1)] for unit in each.tolist()
            ]
            if self._has_begun:
                self._lazy.start([*units, *coming])
            else:
                self._lazy.start(units, coming)
        self._has_begun = True
        if (wave := self._wave_of(units)) is None or not wave.packer.totals_per_pass.samples:
            self._empty.update(units)
        if wave is None:
            return None
        check_policy(wave.table)
        for own, shard in enumerate(wave.shards.tolist()):
            if shard not in self._overlong:
                self._overlong[shard] = wave.table.overlong_in([own])
        open_shards = min(pass_order.interleaving.open_shards, len(wave.shards))
        return wave, pass_order._replace(
            first=0,
            end=len(wave.shards),
            key=derive_key(pass_order.key, "wave", number),
            interleaving=pass_order.interleaving._replace(open_shards=open_shards),
        )

    def _open_waves(self, anchor: Unread) -> list[int]:
        """Under `wrapped`, what did not fill a row at the end of a wave waits for the next."""
        return np.unique(np.append(anchor.table["position"], anchor.mark) // _WAVE_POSITIONS).tolist()

    def digest_of_open(self, pass_order: PassOrder, lane: LaneProgress) -> str | None:
        anchor, waves = lane.anchor, self._waves(pass_order)
        if not (lane.packs or anchor.spans or anchor.mark % _WAVE_POSITIONS):
            return None
        units = [unit for at in self._open_waves(anchor) if at < len(waves) for unit in waves[at].tolist()]
        if not all(map(self._lazy.is_open, units)):
            self._lazy.start(units)
        return digest([shard.summary.digest for unit in units for shard in self._lazy.shards_of(unit)])

    def pack(self, pass_order: PassOrder, lane: int, anchor: Unread) -> Segment:
        *earlier, number = self._open_waves(anchor)
        start, count = number * _WAVE_POSITIONS, len(self._waves(pass_order))
        positions, samples, lengths = [np.empty(0, np.int64)], list[Packs](), [np.empty(0, np.int32)]
        masked, own_order, end = dict[int, Edges](), pass_order, min(number + 1, count) * _WAVE_POSITIONS
        for at in (*earlier, number):
            if at == count or not (opened := self._wave(pass_order, at)):
                continue
            wave, own_order = opened
            own_anchor = _moved(anchor, at, anchor.mark - start if at == number else wave.samples)
            if max(own_anchor.mark, own_anchor.table["position"].max(initial=-1) + 1) > wave.samples:
                raise StateError(
                    f"The state lies outside the samples of {self.name}. Use another checkpoint."
                )
            span, read, own_lengths = wave.packer.read(own_order, 0, own_anchor)
            pieces = read.pieces.copy()
            pieces["shard"] = wave.shards[pieces["shard"]]
            positions.append(np.arange(span.start, span.stop) + at * _WAVE_POSITIONS)
            samples.append(Packs(read.offsets, pieces))
            lengths.append(own_lengths)
            if at == number and span.stop < wave.samples:
                end = start + span.stop
            if self._config.packing.algorithm == WRAPPED:
                edges = wave.table.masked(np.arange(len(wave.shards)))
                masked |= {int(wave.shards[own]): each for own, each in edges.items()}
        places, joined = np.append(np.concatenate(positions), end), Packs.join(samples)
        if self._config.packing.algorithm == WRAPPED:
            is_last = end == count * _WAVE_POSITIONS
            packs, owners = wrap(joined, self._config.packing, masked, own_order, is_last=is_last)
        else:
            packs, owners = self._fitted(own_order, joined, derive_key(pass_order.key, "packer", anchor.mark))
        # The rows that use up the earlier waves are a segment, after which a resume needs those no more.
        carried = np.flatnonzero(places[owners] < start)
        rows = int(np.searchsorted(packs.offsets, carried[-1], "right")) if len(carried) else len(packs)
        is_bridge = rows < len(packs)
        packs = Packs(packs.offsets[: rows + 1], packs.pieces) if is_bridge else packs
        spans = anchor.table.copy()
        spans["position"] = np.searchsorted(places, spans["position"])
        own_anchor = Unread(int(np.searchsorted(places, anchor.mark)), spans.tobytes())
        return _WaveSegment(own_anchor, places, packs, owners, np.concatenate(lengths), is_bridge=is_bridge)


def digest_of_open(packer: SourcePacker, source: SourceProgress) -> str | None:
    """A digest of the shards on which a lazy source's progress rests, unless it lies between two waves."""
    if isinstance(packer, LazyPacker) and source.pass_order:
        return packer.digest_of_open(source.pass_order, source.lanes[0])
    return None
