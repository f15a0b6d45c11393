"""Fetching a task's samples from shards into compact batches. It needs no torch, and keeps no position."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from streampack.base.arrays import copy_bytes, offsets_of, span_indices
from streampack.base.tables import make_table
from streampack.errors import ShardError
from streampack.feed.compact import FILE_SPAN, KEY, CompactBatches
from streampack.feed.schedule import Task
from streampack.sample.tokens import IGNORE, read_tokens
from streampack.shards.extract import CUT, copy_integers, find_members
from streampack.shards.index import ShardIndex
from streampack.shards.reader import STALE, ShardReader
from streampack.sources.catalog import Catalog

_MAX_DAMAGE_NOTES = 8


class Fetcher(Protocol):
    def fetch(self, task: Task) -> CompactBatches: ...


def _by_shard(addresses: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each shard among the rows: its number, its rows by rising sample, and those samples."""
    keys = addresses["shard"].astype(np.int64) << 32 | addresses["sample"]
    order = np.argsort(keys)
    keys = keys[order]
    shards, samples = keys >> 32, keys & 0xFFFFFFFF
    cuts = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(keys)]
    for start, stop in zip(cuts, cuts[1:] if len(keys) else (), strict=False):
        yield int(shards[start]), order[start:stop], samples[start:stop]


class _Assembly:
    """A task's compact batches while they are filled, in whatever order the shards are read."""

    def __init__(self, task: Task, token_dtype: type) -> None:
        pieces = task.packs.pieces
        self._task, self._count = task, len(pieces)
        offsets = offsets_of(pieces["length"])
        self._cuts = make_table(
            CUT, len(pieces), first=pieces["start"], count=pieces["length"], place=offsets[:-1]
        )
        self._tokens: np.ndarray = np.empty(offsets[-1], token_dtype)
        self._mask = np.empty(offsets[-1], np.uint8)
        self._skipped = np.zeros(len(pieces), np.bool_)
        self._damage: list[str] = []
        fields = task.shape.fields
        self._per_token = {
            name: np.full((offsets[-1], *field.shape), field.pad, field.dtype)
            for name, field in fields.items()
            if field.kind == "token"
        }
        names = [KEY, *(name for name in fields if name not in self._per_token)]
        self._spans = {name: make_table(FILE_SPAN, len(pieces), start=-1, size=-1) for name in names}
        self._blobs: dict[str, list[np.ndarray]] = {name: [np.empty(0, np.uint8)] for name in names}
        self._filled = dict.fromkeys(names, 0)

    def skip(self, rows: np.ndarray, problem: str) -> None:
        self._skipped[rows] = True
        for _, count, place in self._cuts[rows].tolist():  # so that no stray memory goes over the wire
            self._tokens[place : place + count] = self._mask[place : place + count] = 0
        if problem not in self._damage and len(self._damage) < _MAX_DAMAGE_NOTES:
            self._damage.append(problem)

    def add_files(
        self, name: str, rows: np.ndarray, source: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> None:
        places = offsets_of(np.maximum(sizes, 0))
        self._blobs[name].append(blob := np.empty(places[-1], np.uint8))
        copy_bytes(source, starts, sizes, blob, places)
        self._spans[name]["start"][rows], self._spans[name]["size"][rows] = (
            places[:-1] + self._filled[name],
            sizes,
        )
        self._filled[name] += len(blob)

    def add(
        self, index: ShardIndex, rows: np.ndarray, samples: np.ndarray, raw: np.ndarray, starts: np.ndarray
    ) -> None:
        header, cuts = index.header, self._cuts.take(rows)

        def find(field: int | None) -> np.ndarray:
            return find_members(
                index.members, index.member_offsets, samples, starts, -1 if field is None else field
            )

        if header.ids_field is None:
            self._decode_tokens(index, cuts, samples, raw, starts)
        else:
            copy_integers(raw, find(header.ids_field), cuts, self._tokens)
            if header.mask_is_labels:
                self._mask_from_labels(raw, find(header.mask_field), cuts)
            else:
                copy_integers(raw, find(header.mask_field), cuts, self._mask)
        for name in header.fields.keys() & self._task.shape.fields.keys():
            found = find(header.names.index(name))
            at, sizes, skips = found["start"].copy(), found["size"].copy(), found["skip"]
            if (values := self._per_token.get(name)) is None:
                self.add_files(name, rows, raw, at, sizes)
            elif header.fields[name].describe() == self._task.shape.fields[name].describe():
                firsts, counts, places = (
                    cuts[name] * values[:1].nbytes for name in ("first", "count", "place")
                )
                copy_bytes(
                    raw,
                    at + skips + firsts,
                    np.where(sizes < 0, 0, counts),
                    values.reshape(-1).view(np.uint8),
                    places,
                )
            else:
                raise ShardError(
                    f"Field {name!r} differs between an index and its manifest. Run `streampack index`."
                )

    def _mask_from_labels(self, raw: np.ndarray, found: np.ndarray, cuts: np.ndarray) -> None:
        """Indexing has seen that labels have 4 or 8 bytes, and that each is its token or -100."""
        places = offsets_of(cuts["count"])
        labels = np.empty(places[-1], np.int32)
        copy_integers(
            raw,
            found,
            make_table(CUT, len(cuts), first=cuts["first"], count=cuts["count"], place=places[:-1]),
            labels,
        )
        self._mask[span_indices(cuts["place"], cuts["count"])] = labels != IGNORE

    def _decode_tokens(
        self, index: ShardIndex, cuts: np.ndarray, samples: np.ndarray, raw: np.ndarray, starts: np.ndarray
    ) -> None:
        for (first, count, place), sample, start in zip(
            cuts.tolist(), samples.tolist(), starts.tolist(), strict=True
        ):
            members = index.members[index.member_offsets[sample] : index.member_offsets[sample + 1]]
            files = {
                index.header.names[field]: raw[start + offset : start + offset + size].tobytes()
                for field, offset, size in members[["field", "offset", "size"]].tolist()
            }
            found = read_tokens(files, index.header.field_map)
            if found is None or len(found[0]) != index.lengths[sample]:
                raise ShardError(
                    f"Sample {index.key(sample)!r} does not fit its index. Run `streampack index`."
                )
            self._tokens[place : place + count] = found[0][first : first + count]
            self._mask[place : place + count] = found[1][first : first + count]

    def finish(self) -> CompactBatches:
        task = self._task
        files = {name: (spans, np.concatenate(self._blobs[name])) for name, spans in self._spans.items()}
        return CompactBatches(
            shape=task.shape,
            steps=task.steps,
            pack_offsets=task.packs.offsets,
            lengths=task.packs.pieces["length"].copy(),
            skipped=self._skipped,
            tokens=self._tokens,
            mask=self._mask,
            per_token=self._per_token,
            files=files,
            end=task.end,
            dropped=task.dropped,
            damage=self._damage,
        )


class ShardFetcher:
    """Picklable, and for one thread at a time. With `skip`, damaged samples are masked in place."""

    def __init__(self, catalog: Catalog, *, skip: bool = False) -> None:
        self._shards, self._skip = catalog.shards, skip
        self._reader = ShardReader(catalog.shards, catalog.storage, salvage=skip)
        self._token_dtype = np.uint16 if catalog.totals.max_token_id < 1 << 16 else np.int32

    def close(self) -> None:
        """Let go of files and threads until the next fetch."""
        self._reader.close()

    def fetch(self, task: Task) -> CompactBatches:
        self._reader.start_task()
        if task.ahead is not None:
            self._reader.read_ahead(task.ahead["shard"], task.ahead["sample"])
        assembly = _Assembly(task, self._token_dtype)
        for shard, rows, samples in _by_shard(task.packs.pieces):
            index = self._reader.index(shard)
            key_starts = index.key_offsets[samples]
            assembly.add_files(KEY, rows, index.keys, key_starts, index.key_offsets[samples + 1] - key_starts)
            for extent, start, stop in self._reader.group(shard, index, samples):
                self._read(assembly, shard, index, extent, rows[start:stop], samples[start:stop])
        return assembly.finish()

    def _read(
        self,
        assembly: _Assembly,
        shard: int,
        index: ShardIndex,
        extent: int,
        rows: np.ndarray,
        samples: np.ndarray,
    ) -> None:
        try:
            raw, starts, damaged = self._reader.read(shard, index, extent, samples)
        except ShardError as error:
            if not self._skip:
                raise
            return assembly.skip(rows, str(error))
        if damaged.any():
            key, name = index.key(samples[damaged][0]), self._shards[shard].name
            problem = f"Shard {name}: sample {key!r} fails its checksum. {STALE}"
            if not self._skip:
                raise ShardError(
                    problem + " `streampack verify` lists all damage; loader.on_error: skip masks it."
                )
            assembly.skip(rows[damaged], problem)
            rows, samples, starts = rows[~damaged], samples[~damaged], starts[~damaged]
        return assembly.add(index, rows, samples, raw, starts)
