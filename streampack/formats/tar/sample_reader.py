"""From the bytes of tar samples to their tokens and fields."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base.arrays import copy_bytes, offsets_of, span_indices
from streampack.base.checks import FormatError, check
from streampack.base.waiting import beat
from streampack.errors import ShardError
from streampack.formats.manifest import TOKEN_RECORDS
from streampack.formats.samples.fields import holds
from streampack.formats.samples.folded import GROUP_FILE
from streampack.formats.samples.record import (
    KEY,
    RESPONSE_MASK,
    SEQ_LENGTHS,
    FieldRules,
    Sample,
    is_packed,
    make_samples,
    sample_keys,
)
from streampack.formats.samples.stored import StoredRecord, find_record
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import Wanted
from streampack.formats.tar import npy
from streampack.formats.tar.extract import copy_cuts, find_members
from streampack.formats.tar.index import ShardIndex
from streampack.formats.tar.reader import STALE, ShardReader
from streampack.formats.tar.visits import Visits
from streampack.formats.target import DAMAGE_ADVICE, Target
from streampack.storage.files import Storage
from streampack.storage.urls import split


@dataclasses.dataclass(slots=True)
class _SoundRun:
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
        """Each record, with the samples that are taken from it and their rows."""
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

    def close(self) -> None:
        self._bytes.close()

    def start_task(self, coming: Sequence[Wanted]) -> None:
        self._bytes.start_task()
        self._bytes.read_ahead((wanted.shard.file, wanted.samples, wanted.rows) for wanted in coming)

    def read_all(self, all_wanted: Sequence[Wanted], target: Target) -> None:
        """Plain shards are read together. `read_into` takes all others, and judges whatever fails."""
        reader, visits = self._bytes, Visits(self._bytes, target)

        def finish(*others: Wanted) -> None:
            for wanted in (*visits.read(), *others):
                self.read_into(wanted, target)
            beat()

        for wanted in all_wanted:
            shard, samples = wanted.shard.file, wanted.samples
            index = reader.index(shard)
            if not index.is_plain:
                finish(wanted)
                continue
            for extent, first, end in reader.group(shard, index, samples):
                is_all = end - first == len(samples)
                part = wanted if is_all else Wanted(wanted.shard, samples[first:end], wanted.rows[first:end])
                try:
                    stored = reader.locate(shard, index, extent)
                except ShardError:
                    stored = None
                if stored is None:
                    finish(part)
                elif visits.add(part, index, stored):
                    finish()
        finish()

    def read_into(self, wanted: Wanted, target: Target) -> None:
        shard = wanted.shard.file
        index = self._bytes.index(shard)
        key_starts, key_ends = index.samples["key"][wanted.samples], index.samples["key"][wanted.samples + 1]
        target.put_files(KEY, wanted.rows, index.keys, key_starts, key_ends - key_starts)
        for extent, first, end in self._bytes.group(shard, index, wanted.samples):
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
                _extract(_SoundRun(shard.name, index, samples, rows, raw, starts), target)
            except FormatError as error:
                raise ShardError(f"Shard {shard.name}: {error}. Run `streampack index`.") from None


def _extract(run: _SoundRun, target: Target) -> None:
    header = run.index.header
    files = [file for file in header.fields if file in target.fields]
    for file in files:
        own, common = header.fields[file], target.fields[file]
        agree = (own.kind == "token") == (common.kind == "token") and own.shape == common.shape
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
        found = run.find(_number_of(file, run))
        target.put_files(file, run.rows, run.raw, found["start"].copy(), found["size"].copy())


def _number_of(file: str, run: _SoundRun) -> int | None:
    names = run.index.header.names
    return names.index(file) if file in names else None


def _read_tokens(run: _SoundRun, target: Target) -> None:
    """Of a shard whose index has the first meaning of a record."""
    header, is_outdated = run.index.header, False
    if header.ids_field is None:
        for record, taken in run.records(()):
            sample = record.first_meaning()
            is_outdated = is_outdated or record.has_newer_meaning()
            for number, row in taken:
                run.check_length(number, sample)
                target.put_tokens(row, sample.ids, sample.mask, {})
    else:
        samples, cuts = run.index.samples.take(run.samples), target.cuts.take(run.rows)
        copy_cuts(run.raw, run.starts, samples, cuts, header.mask_is_labels, target.tokens, target.mask)
        # Today's indexer leaves no sample with these to the kernels.
        unread = [SEQ_LENGTHS, RESPONSE_MASK] if header.mask_field is None else [SEQ_LENGTHS]
        is_outdated = bool(header.fields) and any(f"{name}.npy" in header.fields for name in unread)
    if is_outdated:
        folder = split(run.name)[0]
        target.warn(
            f"Shards in {folder} were indexed by an earlier release, which left padding in the sequence and "
            f"took no notice of {RESPONSE_MASK} or {SEQ_LENGTHS}. They are still read that way, so that "
            f"saved states resume. To mend it, run `streampack index {folder}` and start a new run."
        )


def _copy_per_token(run: _SoundRun, target: Target, file: str) -> None:
    """Arrays of the field's own type are copied as bytes, and those of a narrower one are converted."""
    values, found = target.per_token[file], run.find(_number_of(file, run))
    for code in np.unique(found["type"][found["size"] >= 0]).tolist():
        chosen = np.flatnonzero(found["type"] == code)
        files, cuts, dtype = found.take(chosen), target.cuts.take(run.rows[chosen]), npy.dtype_of(code)
        row_bytes = dtype.itemsize * math.prod(values.shape[1:])
        starts, sizes = files["start"] + files["skip"] + cuts["first"] * row_bytes, cuts["count"] * row_bytes
        if dtype == values.dtype:
            copy_bytes(run.raw, starts, sizes, values.reshape(-1).view(np.uint8), cuts["place"] * row_bytes)
            continue
        stored = np.empty((cuts["count"].sum(), *values.shape[1:]), dtype)
        copy_bytes(run.raw, starts, sizes, stored.reshape(-1).view(np.uint8), offsets_of(sizes))
        _check_cast(run, file, stored, values.dtype)
        values[span_indices(cuts["place"], cuts["count"])] = stored


def _check_cast(run: _SoundRun, file: str, stored: np.ndarray, dtype: np.dtype) -> None:
    if not holds(dtype, stored):
        raise ShardError(
            f"Shard {run.name}: field {file!r} has {stored.dtype} values that {dtype}, its type elsewhere, "
            "cannot hold exactly. Write it with one type throughout."
        )


def _read_records(run: _SoundRun, target: Target, per_token: list[str]) -> list[str]:
    """Fill in tokens and per-token fields. Returns the per-sample files that it has given the target too."""
    header = run.index.header
    names = {file.removesuffix(".npy"): file for file in per_token}
    rules = FieldRules(per_token=names, pads={name: target.fields[file].pad for name, file in names.items()})
    used, remainders = token_names(header.field_map) | names.keys(), []
    own_fields: list[bytes | None] = []
    for record, taken in run.records(list(names)):
        own_fields += _of_members(run, record, taken, target) if record.folding else [None] * len(taken)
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
        target.put_bytes(GROUP_FILE, run.rows, own_fields)
    if "json" not in target.fields or not any(remainders):
        return [GROUP_FILE]
    found = run.find(_number_of("json", run))
    stored = [
        None if size < 0 else run.raw[start : start + size].tobytes()
        for start, size in found[["start", "size"]].tolist()
    ]
    target.put_bytes(
        "json", run.rows, [rest or whole for rest, whole in zip(remainders, stored, strict=True)]
    )
    return ["json", GROUP_FILE]


def _of_members(
    run: _SoundRun, record: StoredRecord, taken: list[tuple[int, int]], target: Target
) -> list[bytes | None]:
    """The fields of the sequence that each row takes from a group. Turns also get keys of their own."""
    assert record.folding
    members, rows = record.folding.members, np.array([row for _, row in taken])
    numbers = np.searchsorted(np.cumsum(members.lengths)[:-1], target.cuts["first"][rows], "right").tolist()
    if members.are_turns:
        keys = sample_keys(run.index.key(taken[0][0]), len(members.lengths))
        target.put_bytes(KEY, rows, [keys[number].encode(errors="surrogateescape") for number in numbers])
    return [json.dumps(own).encode() if (own := members.values[number]) else None for number in numbers]


def _remainder(record: StoredRecord, used: set[str]) -> bytes | None:
    """The `json` file without the keys that became tokens and per-token fields; None if it was not read."""
    if not record.json_keys:
        return None
    used = used | {SEQ_LENGTHS} if is_packed(record.fields) else used
    return json.dumps({key: value for key, value in record.json_keys.items() if key not in used}).encode()
