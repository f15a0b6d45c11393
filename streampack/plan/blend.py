"""Which samples an epoch and each of its segments take from each source, and in what order."""

import bisect
import functools

import numpy as np

from streampack.base.lru import Lru
from streampack.base.randomness import derive_key
from streampack.catalog.catalog import Catalog
from streampack.config.schema import DataConfig
from streampack.errors import ConfigError
from streampack.plan.opened import SourceShare
from streampack.plan.order import Interleaving, ReadOrder
from streampack.plan.packs import Packs
from streampack.plan.pieces import PieceTable


class _SourceOrder:
    """An endless order: pass after pass over the source's shards, each with a shuffle of its own."""

    def __init__(self, number: int, catalog: Catalog, table: PieceTable, data: DataConfig) -> None:
        self._number, self._table, self._data = number, table, data
        self.name, self._shards = catalog.sources[number].name, catalog.sources[number].shards
        self._summaries = [catalog.shards[shard].summary for shard in self._shards]
        self._counts = np.array([summary.samples for summary in self._summaries], np.int64)
        self._orders: Lru[int, ReadOrder] = Lru(4)
        self.samples = int(self._counts.sum())

    def _order(self, pass_number: int) -> ReadOrder:
        if (order := self._orders.get(pass_number)) is None:
            data = self._data
            seating = Interleaving(int(data.open_shards), data.max_samples_per_sequence or 1, data.shuffle)
            keys = (derive_key(data.seed, use, self._number, pass_number) for use in ("shards", "samples"))
            order = self._orders.put(pass_number, ReadOrder(self._shards.start, self._counts, seating, *keys))
        return order

    @functools.cached_property
    def _shard_tokens(self) -> np.ndarray:
        tokens = np.array([summary.tokens for summary in self._summaries], np.int64)
        altered = [shard for shard in self._shards if self._table.loses_tokens(shard)]
        for shard, found in zip(altered, self._table.each(altered), strict=True):
            tokens[shard - self._shards.start] = found.tokens
        return tokens

    @property
    def tokens(self) -> int:
        """Those that one pass delivers."""
        return int(self._shard_tokens.sum())

    def position_of(self, token: int) -> int:
        """The first position of the endless order that has at least this many tokens before it."""
        pass_number, token = divmod(token, self.tokens)

        def tokens_before(position: int) -> int:
            finished, runs = self._order(pass_number).before(position)
            tokens = int(self._shard_tokens[finished].sum())
            if len(runs.shards):
                begun = self._table.gather(runs, np.arange(len(runs.samples))).samples
                tokens += int(begun.pieces["length"].sum(dtype=np.int64))
            return tokens

        within = bisect.bisect_left(range(self.samples), token, key=tokens_before) if token else 0
        return pass_number * self.samples + within

    def read(self, start: int, stop: int) -> Packs:
        """The pieces of each sample between two positions, in read order."""
        passes = []
        while start < stop:
            pass_number, first = divmod(start, self.samples)
            count = min(stop - start, self.samples - first)
            runs, places = self._order(pass_number).between(first, first + count)
            passes.append(self._table.gather(runs, places).samples)
            start += count
        return Packs.join(passes)


class Blend:
    """Each source has a quota of tokens for an epoch, and epoch e takes the samples that start within
    tokens e * quota to (e + 1) * quota of its endless order. So shares never drift by more than a sample.
    """

    def __init__(self, catalog: Catalog, table: PieceTable, data: DataConfig) -> None:
        self._sources = [_SourceOrder(number, catalog, table, data) for number in range(len(catalog.sources))]
        self._quotas: list[int] | None = None  # None: an epoch is one pass over the only source
        self._starts: Lru[int, list[int]] = Lru(16)
        blended = len(self._sources) > 1 or data.epoch_tokens is not None
        for source in self._sources:
            if not source.samples or (blended and not source.tokens):
                raise ConfigError(
                    f"{source.name} has no samples to train on. Check the data and packing.overlong."
                )
        if blended:
            weights = [source.weight or 1 for source in catalog.sources]
            total = data.epoch_tokens or sum(source.tokens for source in self._sources)
            self._quotas = [max(1, int(total * weight // sum(weights))) for weight in weights]

    def _start(self, epoch: int) -> list[int]:
        if self._quotas is None:
            return [epoch * self._sources[0].samples]
        quotas = zip(self._sources, self._quotas, strict=True)
        return self._starts.get(epoch) or self._starts.put(
            epoch, [s.position_of(epoch * q) for s, q in quotas]
        )

    def samples(self, epoch: int) -> int:
        return sum(self._start(epoch + 1)) - sum(self._start(epoch))

    def shares(self) -> tuple[SourceShare, ...]:
        quotas = self._quotas or [self._sources[0].tokens]
        pairs = zip(self._sources, quotas, strict=True)
        return tuple(
            SourceShare(source.name, quota, quota / max(source.tokens, 1)) for source, quota in pairs
        )

    def read(self, epoch: int, segment: int, segments: int) -> np.ndarray:
        """A segment's pieces in read order. Each source is spread evenly over segments and within each."""
        parts = []
        for source, start, stop in zip(
            self._sources, self._start(epoch), self._start(epoch + 1), strict=True
        ):
            first, end = (
                start + ((stop - start) * at + segments // 2) // segments for at in (segment, segment + 1)
            )
            parts.append(source.read(first, end))
        if len(parts) == 1:
            return parts[0].pieces
        # Sample i of a source's n is due at (i + 1/2) / n of the way through, in fixed point.
        due = [((2 * np.arange(len(part)) + 1) << 36) // max(len(part), 1) for part in parts]
        return Packs.join(parts).take(np.argsort(np.concatenate(due), kind="stable")).pieces
