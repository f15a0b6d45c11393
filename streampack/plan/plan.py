"""Plan 1's packs. Segments are packed on their own, and a table of their counts gives `len` and seeking."""

import bisect
import contextlib
import itertools
import json
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.base.lru import Lru
from streampack.base.randomness import derive_key
from streampack.catalog.catalog import Catalog
from streampack.config.schema import Config
from streampack.errors import PackingError, StorageError
from streampack.packing.buffer import pack_buffered
from streampack.packing.pack import BinCountError
from streampack.plan.advice import warn_of_a_poor_fill, warn_of_a_poor_mix
from streampack.plan.blend import Blend
from streampack.plan.opened import OpenPlan, SourceShare, pack_slots, packer_arguments
from streampack.plan.packs import Packs
from streampack.plan.policy import check_policy
from streampack.plan.settings import plan_settings
from streampack.storage.urls import join

SEGMENT_SAMPLES = 65_536
TABLE_FORMAT = Format(b"SPTABLE\0")
_CHECKED_EPOCHS, _CHECKED_SAMPLES = 1000, 4_000_000
_SAVE_EVERY = 64  # segments, so that a job that is stopped mid-epoch resumes from a table too


class Plan(OpenPlan):
    """A pure function of the data's lengths, the settings and the epoch."""

    def __init__(self, config: Config, catalog: Catalog | None = None) -> None:
        super().__init__(config, catalog)
        self._packer = packer_arguments(config)
        check_policy(self.pieces)
        self.blend = Blend(self.catalog, self.pieces, config.data)
        self.fingerprint = self.catalog.fingerprint()
        warn_of_a_poor_mix(config, self.catalog)
        self._has_packed = False
        self._segments: Lru[tuple[int, int], Packs] = Lru(config.data.lanes + 3)
        self._tables: Lru[int, list[int]] = Lru(8)
        if (config.packing.min_bin_count or 1) * (config.packing.bin_count_multiple or 1) > 1:
            self._check_bin_counts()

    def _check_bin_counts(self) -> None:
        """Whether a segment has samples enough depends on the epoch, so the first epochs are packed now."""
        budget = _CHECKED_SAMPLES
        for epoch in range(_CHECKED_EPOCHS):
            for number in range(self.segment_count(epoch)):
                try:
                    slots = self.read_order(epoch, number)["slots"].astype(np.int64)
                    pack_buffered(slots, seed=self.packer_seed(epoch, number), **self._packer)
                    budget -= len(slots)
                except BinCountError as error:
                    raise BinCountError(f"Epoch {epoch} cannot be packed: {error}") from None
                if budget <= 0:
                    return

    def shares(self) -> tuple[SourceShare, ...]:
        return self.blend.shares()

    def segment_count(self, epoch: int) -> int:
        return max(1, (self.blend.samples(epoch) + SEGMENT_SAMPLES // 2) // SEGMENT_SAMPLES)

    def read_order(self, epoch: int, segment: int) -> np.ndarray:
        """A segment's pieces as they enter the packing buffer."""
        return self.blend.read(epoch, segment, self.segment_count(epoch))

    def packer_seed(self, epoch: int, segment: int) -> int:
        data = self.config.data
        return derive_key(data.seed, "packer", epoch if data.shuffle else 0, segment)

    def segment(self, epoch: int, number: int) -> Packs:
        """A segment's packs as they leave the packing buffer."""
        if (packs := self._segments.get((epoch, number))) is None:
            pieces = self.read_order(epoch, number)
            bins = pack_slots(
                pieces["slots"].astype(np.int64),
                self._packer,
                self.packer_seed(epoch, number),
                f"epoch {epoch}",
                self.pieces.picture_cap(pieces),
            )
            packs = self._segments.put((epoch, number), Packs(bins.offsets, pieces.take(bins.indices)))
            if not self._has_packed:
                self._has_packed = True
                warn_of_a_poor_fill(self.config, packs)
        return packs

    def table_url(self, epoch: int) -> str:
        settings = plan_settings(self.config) | {"data.lanes": None}  # lanes come after packing
        identity = json.dumps([1, SEGMENT_SAMPLES, self.fingerprint, settings], sort_keys=True)
        return join(self.table_folder(), f"{xxh3_128_hexdigest(identity.encode())}-{epoch}.table")

    def _table(self, epoch: int) -> list[int]:
        """The packs before each segment, as far as they are known."""
        if (table := self._tables.get(epoch)) is None:
            table = self._tables.put(epoch, [0])
            if self.segment_count(epoch) > 1:
                with contextlib.suppress(StorageError, FormatError):  # a damaged table is made again
                    stored = Container.from_buffer(
                        TABLE_FORMAT, self.catalog.storage.read(self.table_url(epoch))
                    )
                    counts = stored.get("packs", np.int64)
                    fits = (
                        len(counts) <= self.segment_count(epoch)
                        and ((counts >= 0) & (counts < 1 << 40)).all()
                    )
                    check(fits, "it is of another epoch")
                    table += itertools.accumulate(counts.tolist())
        return table

    def known_segments(self, epoch: int) -> int:
        return len(self._table(epoch)) - 1

    def save_table(self, epoch: int, counts: Sequence[int] = ()) -> None:
        """Store the table, after adding the pack counts of the segments that follow the known ones."""
        table = self._table(epoch)
        table += list(itertools.accumulate(counts, initial=table[-1]))[1:]
        buffers = TABLE_FORMAT.encode({}, {"packs": np.diff(np.array(table, np.int64))})
        self.catalog.storage.write(self.table_url(epoch), b"".join(buffers))

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        """The epoch's packs, or `limit` if there are more. Plans only as far as it must."""
        table, segments = self._table(epoch), self.segment_count(epoch)
        while len(table) <= segments and (limit is None or table[-1] < limit):
            table.append(table[-1] + len(self.segment(epoch, len(table) - 1)))
            if segments > 1 and (len(table) > segments or len(table) % _SAVE_EVERY == 0):
                with contextlib.suppress(StorageError):  # it only saves time
                    self.save_table(epoch)
        return table[-1] if limit is None else min(table[-1], limit)

    def packs(self, epoch: int, start: int, stop: int) -> Packs:
        """The epoch's packs start..stop, before lanes and the last shuffle; fewer at its end."""
        stop, table, runs = self.count_packs(epoch, stop), self._table(epoch), []
        while start < stop:
            number = bisect.bisect_right(table, start) - 1
            packs, first, end = self.segment(epoch, number), table[number], table[number + 1]
            if len(packs) != end - first:
                raise PackingError(
                    f"The packer {self.config.packing.algorithm!r} made {len(packs)} packs of a segment that "
                    f"had {end - first} before. A packer must always give the same bins. If you changed it, "
                    f"delete {self.table_url(epoch)}."
                )
            runs.append(packs.cut(start - first, min(stop, end) - first))
            start = end
        return Packs.join(runs)
