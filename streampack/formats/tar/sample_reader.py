"""From the bytes of tar samples to their tokens and fields."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base import jobs
from streampack.base.arrays import copy_bytes, offsets_of, span_indices
from streampack.base.checks import FormatError, check
from streampack.base.waiting import beat
from streampack.errors import ShardError
from streampack.formats.manifest import TOKEN_RECORDS
from streampack.formats.samples.fields import holds
from streampack.formats.samples.folded import GROUP_FILE
from streampack.formats.samples.record import (
    KEY,
    SEQ_LENGTHS,
    FieldRules,
    Sample,
    is_packed,
    make_samples,
    sample_keys,
)
from streampack.formats.samples.stored import StoredRecord, find_record
from streampack.formats.samples.tokens import token_names
from streampack.formats.samples.weights import is_sample_weight
from streampack.formats.shard import Wanted
from streampack.formats.tar import npy
from streampack.formats.tar.frames import read_framed_tokens
from streampack.formats.tar.index import ShardIndex
from streampack.formats.tar.kernels import (
    READ_BYTES,
    SHARD_READ,
    copy_cuts,
    find_members,
    read_keys,
    read_tokens,
)
from streampack.formats.tar.reader import STALE, Extent, ExtentBytes, ShardReader
from streampack.formats.tar.sparse_reader import SparseReader
from streampack.formats.target import DAMAGE_ADVICE, Target
from streampack.storage.files import Storage

# Files and frames are held until the call, even if the reader's caches have let go of them.
_MAX_RETIRED_FILES, _MAX_FRAME_BYTES = 24, 32 << 20
_MAX_PIECES = 4096  # so that a worker on a slow disk shows signs of life


class BulkReader:
    """The fast way to read shards of tokens alone: it collects pieces of many, and reads them in one call."""

    def __init__(self, reader: ShardReader, target: Target) -> None:
        self._reader, self._target = reader, target
        self._held: list[tuple[Wanted, ShardIndex, ExtentBytes]] = []
        self._numbers: list[int] = []  # rows of SHARD_READ, end to end
        self._pieces = self._frame_bytes = 0

    def add(self, wanted: Wanted, index: ShardIndex, stored: ExtentBytes) -> bool:
        """Add located pieces, and return whether it is time to `read`."""
        descriptor, base, frame = stored
        address, size = (0, 0) if frame is None else (frame.ctypes.data, len(frame))
        first, end = self._pieces, self._pieces + len(wanted.samples)
        self._numbers += index.addresses
        self._numbers += descriptor, base, address, size, index.header.mask_is_labels, first, end
        self._held.append((wanted, index, stored))
        self._pieces = end
        self._frame_bytes += size
        return (
            end >= _MAX_PIECES
            or self._frame_bytes >= _MAX_FRAME_BYTES
            or len(self._reader.retired) >= _MAX_RETIRED_FILES
        )

    def read(self) -> list[Wanted]:
        """Give the target the pieces that are sound, and return the others."""
        held, target, reads = self._held, self._target, np.array(self._numbers, np.int64).view(SHARD_READ)
        if not held:
            return []
        self._held, self._numbers, self._pieces, self._frame_bytes = [], [], 0, 0
        wanted, indexes, _ = zip(*held, strict=True)
        _, samples, rows, _ = zip(*wanted, strict=True)
        all_samples, all_rows = np.concatenate(samples), np.concatenate(rows)
        offsets, keys = read_keys(reads, all_samples)
        target.put_files(KEY, all_rows, keys, offsets[:-1], offsets[1:] - offsets[:-1])
        failed = self._gather(reads, all_samples, all_rows, max(index.largest for index in indexes))
        self._reader.release()
        if not failed.any():
            return []
        return [
            part.take(has_failed)
            for part, has_failed in zip(wanted, np.split(failed, reads["first"][1:]), strict=True)
            if has_failed.any()
        ]

    def _gather(self, reads: np.ndarray, samples: np.ndarray, rows: np.ndarray, largest: int) -> np.ndarray:
        """Copy the pieces to the target, and return which of them failed."""
        target, size = self._target, max(READ_BYTES, largest)
        cuts, failed = target.cuts.take(rows), np.empty(len(rows), np.bool_)
        room = self._reader.scratch(2 * size).view()
        room.flags.writeable = False

        is_framed = reads["frames"] != 0
        plain, framed = (reads[~is_framed], reads[is_framed]) if is_framed.any() else (reads, None)

        def gather(first: int, end: int, is_helper: bool) -> None:
            scratch, out = room[size * is_helper :][:size], (target.tokens, target.mask, failed)
            read_tokens(plain, first, end, samples, cuts, scratch, *out)
            if framed is not None:
                read_framed_tokens(framed, first, end, samples, cuts, *out)

        if reads["memory"].any():  # the decompressors have use for any core that is free
            gather(0, len(rows), False)
        else:
            jobs.share(len(rows), gather)
        return failed


@dataclasses.dataclass(slots=True)
class _CheckedSamples:
    """Sound samples of one shard, with their bytes."""

    name: str
    index: ShardIndex
    samples: np.ndarray
    rows: np.ndarray
    raw: np.ndarray
    starts: np.ndarray  # of each sample in `raw`

    def find(self, field: int | None) -> np.ndarray:
        index = self.index
        return find_members(
            index.members, index.member_offsets, self.samples, self.starts, -1 if field is None else field
        )

    def records(self, wanted: Sequence[str]) -> Iterator[tuple[StoredRecord, list[tuple[int, int]]]]:
        """Yield each record, with the samples that are taken from it and their rows."""
        index, header = self.index, self.index.header
        firsts = np.flatnonzero(np.diff(self.starts, prepend=-1)).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(self.starts)], strict=False):
            sample, start = self.samples[first], self.starts[first]
            members = index.members[index.member_offsets[sample] : index.member_offsets[sample + 1]]
            files = {
                header.names[field]: self.raw[start + offset : start + offset + size].tobytes()
                for field, offset, size in members[["field", "offset", "size"]].tolist()
            }
            record = find_record(files, header.field_map, wanted)
            if record is None:
                raise FormatError(f"sample {index.key(sample)!r} has no token ids")
            yield (
                record,
                list(zip(self.samples[first:end].tolist(), self.rows[first:end].tolist(), strict=True)),
            )

    def check_length(self, number: int, sample: Sample) -> None:
        if len(sample.ids) != self.index.lengths[number]:
            raise FormatError(f"sample {self.index.key(number)!r} does not fit its index")


class TarReader:
    def __init__(self, storage: Storage, *, salvage: bool) -> None:
        self._bytes = ShardReader(storage, salvage=salvage)
        self._sparse = SparseReader(self._bytes, storage)

    def close(self) -> None:
        self._bytes.close()

    def start_task(self, coming: Sequence[Wanted]) -> None:
        self._bytes.start_task()
        self._bytes.read_ahead(self._sparse.start_task(coming))

    def read_all(self, all_wanted: Sequence[Wanted], target: Target) -> None:
        """Plain shards are read together. `read_into` takes all others, and judges whatever fails."""
        reader, bulk = self._bytes, BulkReader(self._bytes, target)

        def finish(*others: Wanted) -> None:
            for wanted in (*bulk.read(), *others):
                self.read_into(wanted, target)
            beat()

        sparse, all_wanted = self._sparse.request(all_wanted)
        reader.fetch_indexes(all_wanted)
        requested = {at: self._request(each) for at, each in enumerate(all_wanted) if each.shard.is_remote}
        all_wanted += self._sparse.read(sparse, target)
        for at, wanted in enumerate(all_wanted):
            shard, samples = wanted.shard.file, wanted.samples
            index = reader.index(shard)
            if not index.is_plain:
                finish(wanted)
                continue
            for extent, first, end in requested.get(at) or reader.group(wanted, index):
                is_all = end - first == len(samples)
                part = wanted if is_all else wanted.take(slice(first, end))
                try:
                    stored = reader.locate(shard, index, extent)
                except ShardError:
                    stored = None
                if stored is None:
                    finish(part)
                elif bulk.add(part, index, stored):
                    finish()
        finish()

    def _request(self, wanted: Wanted) -> Sequence[tuple[Extent, int, int]]:
        """Start fetching a remote shard's samples, and return them grouped by extent."""
        groups = self._bytes.group(wanted, self._bytes.index(wanted.shard.file), in_parts=True)
        for extent, _, _ in groups:
            self._bytes.request(wanted.shard.file, extent)
        return groups

    def read_into(self, wanted: Wanted, target: Target) -> None:
        shard = wanted.shard.file
        index = self._bytes.index(shard)
        key_starts, key_ends = index.samples["key"][wanted.samples], index.samples["key"][wanted.samples + 1]
        target.put_files(KEY, wanted.rows, index.keys, key_starts, key_ends - key_starts)
        for extent, first, end in self._bytes.group(wanted, index):
            samples, rows = wanted.samples[first:end], wanted.rows[first:end]
            try:
                raw, starts, damaged = self._bytes.read(shard, index, extent, samples)
            except ShardError as error:
                target.damaged(rows, str(error))
                continue
            if damaged.any():
                problem = f"Shard {shard.name}: sample {index.key(samples[damaged][0])!r} fails its checksum."
                target.damaged(rows[damaged], f"{problem} {STALE}", DAMAGE_ADVICE)
                samples, rows, starts = samples[~damaged], rows[~damaged], starts[~damaged]
            try:
                _extract(_CheckedSamples(shard.name, index, samples, rows, raw, starts), target)
            except FormatError as error:
                raise ShardError(f"Shard {shard.name}: {error}. Run `streampack index`.") from None


def _extract(run: _CheckedSamples, target: Target) -> None:
    header = run.index.header
    files = [file for file in header.fields if file in target.fields]
    for file in files:
        in_shard, common = header.fields[file], target.fields[file]
        agree = (in_shard.kind == "token") == (common.kind == "token") and in_shard.shape == common.shape
        check(agree, f"field {file!r} differs between its index and the manifest")
    per_token = [file for file in files if file in target.per_token]
    per_sample = [file for file in files if file not in per_token]
    if TOKEN_RECORDS in header.requires:
        rewritten = _read_records(run, target, per_token)
        per_sample = [file for file in per_sample if file not in rewritten]
    else:
        _read_tokens(run, target)
        for file in per_token:
            _copy_per_token(run, target, file)
    for file in per_sample:
        spans = run.find(_number_of(file, run))
        target.put_files(file, run.rows, run.raw, spans["start"].copy(), spans["size"].copy())


def _number_of(file: str, run: _CheckedSamples) -> int | None:
    names = run.index.header.names
    return names.index(file) if file in names else None


def _read_tokens(run: _CheckedSamples, target: Target) -> None:
    """Fill in the ids and masks of a shard whose index does not require token records."""
    header = run.index.header
    if header.ids_field is None:
        for record, taken in run.records(()):
            sample = record.first_meaning()
            for number, row in taken:
                run.check_length(number, sample)
                target.put_tokens(row, sample.ids, sample.mask, {})
    else:
        samples, cuts = run.index.samples.take(run.samples), target.cuts.take(run.rows)
        copy_cuts(run.raw, run.starts, samples, cuts, header.mask_is_labels, target.tokens, target.mask)


def _copy_per_token(run: _CheckedSamples, target: Target, file: str) -> None:
    """Arrays of the field's own type are copied as bytes, and those of a narrower one are converted."""
    values, spans = target.per_token[file], run.find(_number_of(file, run))
    for code in np.unique(spans["type"][spans["size"] >= 0]).tolist():
        chosen = np.flatnonzero(spans["type"] == code)
        files, cuts, dtype = spans.take(chosen), target.cuts.take(run.rows[chosen]), npy.dtype_of(code)
        row_bytes = dtype.itemsize * math.prod(values.shape[1:])
        starts, sizes = files["start"] + files["skip"] + cuts["first"] * row_bytes, cuts["count"] * row_bytes
        if dtype == values.dtype:
            copy_bytes(run.raw, starts, sizes, values.reshape(-1).view(np.uint8), cuts["place"] * row_bytes)
            continue
        stored = np.empty((cuts["count"].sum(), *values.shape[1:]), dtype)
        copy_bytes(run.raw, starts, sizes, stored.reshape(-1).view(np.uint8), offsets_of(sizes))
        _check_cast(run, file, stored, values.dtype)
        values[span_indices(cuts["place"], cuts["count"])] = stored


def _check_cast(run: _CheckedSamples, file: str, stored: np.ndarray, dtype: np.dtype) -> None:
    if not holds(dtype, stored):
        raise ShardError(
            f"Shard {run.name}: field {file!r} has {stored.dtype} values that {dtype}, its type elsewhere, "
            "cannot hold exactly. Write it with one type throughout."
        )


def _read_records(run: _CheckedSamples, target: Target, per_token: list[str]) -> list[str]:
    """Fill in tokens and per-token fields, and return the per-sample files that it has filled in too."""
    header = run.index.header
    names = {file.removesuffix(".npy"): file for file in per_token}
    rules = FieldRules(per_token=names, pads={name: target.fields[file].pad for name, file in names.items()})
    used, remainders = token_names(header.field_map) | names.keys(), []
    sequence_fields: list[bytes | None] = []
    for record, taken in run.records(list(names)):
        sequence_fields += (
            _sequence_fields(run, record, taken, target) if record.folding else [None] * len(taken)
        )
        samples = make_samples(record.columns, record.fields, rules, set())
        for number, row in taken:
            place = 0 if run.index.places is None else run.index.places[number]
            check(place < len(samples), "a packed row has fewer samples than its index says")
            run.check_length(number, sample := samples[place])
            arrays = {names[name]: sample.fields[name] for name in sample.per_token if name in names}
            for file, rows in arrays.items():
                check(rows.shape[1:] == target.fields[file].shape, f"field {file!r} does not fit")
                _check_cast(run, file, rows, target.per_token[file].dtype)
            target.put_tokens(row, sample.ids, sample.mask, arrays)
        remainders += [_remainder(record, used)] * len(taken)
    if GROUP_FILE in target.fields:
        target.put_bytes(GROUP_FILE, run.rows, sequence_fields)
    if "json" not in target.fields or not any(remainders):
        return [GROUP_FILE]
    spans = run.find(_number_of("json", run))
    stored = [
        None if size < 0 else run.raw[start : start + size].tobytes()
        for start, size in spans[["start", "size"]].tolist()
    ]
    target.put_bytes(
        "json", run.rows, [rest or whole for rest, whole in zip(remainders, stored, strict=True)]
    )
    return ["json", GROUP_FILE]


def _sequence_fields(
    run: _CheckedSamples, record: StoredRecord, taken: list[tuple[int, int]], target: Target
) -> list[bytes | None]:
    """Return the fields of the sequence that each row takes from a group.

    Turns also get keys of their own.
    """
    assert record.folding
    members, rows = record.folding.members, np.array([row for _, row in taken])
    numbers = np.searchsorted(np.cumsum(members.lengths)[:-1], target.cuts["first"][rows], "right").tolist()
    if members.are_turns:
        keys = sample_keys(run.index.key(taken[0][0]), len(members.lengths))
        target.put_bytes(KEY, rows, [keys[number].encode(errors="surrogateescape") for number in numbers])
    return [json.dumps(values).encode() if (values := members.values[number]) else None for number in numbers]


def _remainder(record: StoredRecord, used: set[str]) -> bytes | None:
    """Return the `json` file, if it was read, without the keys that became tokens and per-token fields."""
    if not record.json_keys:
        return None
    used = used | {SEQ_LENGTHS} if is_packed(record.fields) else used
    keys = record.json_keys.items()
    rest = {key: value for key, value in keys if key not in used or is_sample_weight(key, value)}
    return json.dumps(rest).encode()
