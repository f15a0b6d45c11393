"""What the samples of a shard hold: their lengths, their loss, and their further fields.

A kernel measures the usual ones. Any other goes to the reader of token records, which reads or refuses it.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, make_table, offsets_of
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.errors import Option, ShardError
from streampack.formats.manifest import GROUPS, MIXED_TYPES, TOKEN_RECORDS, span_keys
from streampack.formats.samples import tokens
from streampack.formats.samples.fields import Field, common_type
from streampack.formats.samples.folded import GROUP_FILE, MEMBER
from streampack.formats.samples.group import prompt_length
from streampack.formats.samples.record import (
    RESPONSE_MASK,
    ROUTINE_NOTES,
    SEQ_LENGTHS,
    FieldRules,
    Sample,
    is_packed,
    make_samples,
)
from streampack.formats.samples.stored import StoredRecord, find_record
from streampack.formats.tar import measure, npy
from streampack.formats.tar.scan import Chunk
from streampack.media.kind import MediaKind
from streampack.media.kinds import KINDS


class SpanColumns:
    """Gathers where the spans of one kind lie, from a shard's chunks in order.

    A kind's table with no payload beside it is an ordinary field, unless the shard holds that kind.
    """

    def __init__(self, kind: MediaKind, shard: str, names: list[str]) -> None:
        self.kind, self._shard, self._names = kind, shard, names
        self._spans: dict[int, np.ndarray] = {}  # by the sample's number
        self._stray: str | None = None  # the key of a sample with the table alone, or the files alone

    def __len__(self) -> int:
        return sum(map(len, self._spans.values()))

    def add(
        self,
        chunk: Chunk,
        numbers: np.ndarray,
        samples: np.ndarray,
        lengths: np.ndarray,
        is_reshaped: np.ndarray,
    ) -> None:
        """`numbers` are those of the members' endings. The other arrays have an entry for each record.

        A group's length is that of its prompt.
        """
        kind = self.kind
        if kind.table_file not in self._names and not kind.payload_files(self._names):
            return
        related = {kind.table_file, *kind.payload_files(self._names)}
        members = np.flatnonzero(np.array([name in related for name in self._names], bool)[numbers])
        for record in np.unique(np.searchsorted(chunk.bounds, members, "right") - 1).tolist():
            member_of = {self._names[numbers[at]]: at for at in range(*chunk.bounds[record : record + 2])}
            if not (files := kind.payload_files(member_of)) or kind.table_file not in member_of:
                self._stray = self._stray or chunk.key(record)
                continue
            start, size = (chunk.members[name][member_of[kind.table_file]] for name in ("data", "size"))
            try:
                check(not is_reshaped[record], f"a padded or packed row cannot hold {kind.plural}")
                stored = read_array(chunk.raw[start : start + size].tobytes())
                self._spans[int(samples[record])] = kind.checked_table(stored, files, lengths[record])[:, :2]
            except FormatError as error:
                raise self._fault(chunk.key(record), error) from None

    def _fault(self, key: str, problem: object) -> ShardError:
        return ShardError(
            f"Shard {self._shard}, sample {key!r}: {problem}. Write it again with "
            + Option("prepare.processor")
            + "."
        )

    def columns(self, samples: int) -> dict[str, np.ndarray]:
        """Return the index's columns for a shard that holds this kind."""
        kind = self.kind
        if self._stray is not None:
            raise self._fault(self._stray, f"it has only one of {kind.table_file} and {kind.noun} files")
        counts = np.zeros(samples, np.int64)
        counts[list(self._spans)] = list(map(len, self._spans.values()))
        return {
            kind.plural: np.concatenate(list(self._spans.values())),
            f"{kind.noun}_offsets": offsets_of(counts),
        }

    def totals(self) -> dict[str, int]:
        """Return the summary's counts for a shard that holds this kind."""
        return dict(zip(span_keys(self.kind), (len(self), max(map(len, self._spans.values()))), strict=True))


@dataclasses.dataclass
class _ArrayStats:
    types: set[np.dtype] = dataclasses.field(default_factory=set)
    shapes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    always_fits: bool = True

    def as_field(self) -> Field | None:
        if not self.always_fits or len(self.shapes) != 1:
            return None
        dtype, *others = sorted(self.types, key=lambda each: each.str)
        for other in others:
            if (common := common_type(dtype, other)) is None:
                return None
            dtype = common
        return Field(kind="token", dtype=dtype.name, shape=min(self.shapes))


class FieldInference:
    """An array is per-token if every sample that has it has one row for each token, all of one shape."""

    def __init__(self) -> None:
        self._seen: dict[str, _ArrayStats] = defaultdict(_ArrayStats)  # by file name

    def add_files(self, file: str, arrays: np.ndarray, lengths: np.ndarray) -> None:
        """Count in some samples' files, given as rows of `measure.ARRAY`, with those samples' lengths."""
        seen = self._seen[file]
        seen.always_fits &= bool(((arrays["code"] > 0) & (arrays["rows"] == lengths)).all())
        if seen.always_fits:
            seen.types.update(map(npy.dtype_of, np.unique(arrays["code"]).tolist()))
            seen.shapes.update(map(npy.trailing_shape, np.unique(arrays["trailing"]).tolist()))

    def add_sample(self, sample: Sample, names: Iterable[str]) -> None:
        """Count in these fields of a sample that was read in Python."""
        for name in names:
            seen = self._seen[f"{name}.npy"]
            seen.always_fits &= name in sample.per_token
            if seen.always_fits:
                seen.types.add(sample.fields[name].dtype)
                seen.shapes.add(sample.fields[name].shape[1:])

    def describe(self, files: Iterable[str], declared: Mapping[str, Field]) -> dict[str, Field]:
        """Return the fields of these files, and of per-token JSON keys.

        A writer's `declared` word counts first.
        """
        fields = {file: Field(kind="sample" if file.endswith(("npy", "json")) else "bytes") for file in files}
        fields |= {file: field for file, seen in self._seen.items() if (field := seen.as_field())}
        for file, field in declared.items():
            if (inferred := fields.get(file)) and field.kind != "token":
                fields[file] = field
            elif inferred and inferred.kind == "token" and inferred.shape == field.shape:
                fields[file] = inferred.model_copy(update={"pad": field.pad})
        return fields

    def has_mixed_types(self, fields: Mapping[str, Field]) -> bool:
        return any(
            field.kind == "token" and len(self._seen[file].types) > 1 for file, field in fields.items()
        )


_ROLES = {
    "input_ids": measure.IDS,
    "loss_mask": measure.MASK,
    "labels": measure.LABELS,
    "attention_mask": measure.ATTENTION,
}


class Measured(NamedTuple):
    """A chunk's tar samples. Each is a record, which holds one sample or, if it is a packed row, several."""

    counts: np.ndarray  # of samples, for each record
    measures: np.ndarray  # a row of `measure.MEASURES` for each sample
    edges: np.ndarray


class SampleLayout(NamedTuple):
    """The part of an index's header that says how to read the samples."""

    fields: dict[str, Field]
    ids_field: int | None
    mask_field: int | None
    mask_is_labels: bool
    requires: tuple[str, ...]
    notes: tuple[str, ...]


class SampleAnalyzer:
    """Takes a shard's chunks in order. `names` are the shard's file endings so far, by their numbers."""

    def __init__(
        self, shard: str, names: list[str], field_map: Mapping[str, str], per_token: Collection[str]
    ) -> None:
        self._shard, self._names, self._field_map = shard, names, field_map
        self._rules = FieldRules(per_token=per_token)
        self._role_of = {
            file: code if file.endswith("npy") else measure.UNUSUAL
            for role, code in _ROLES.items()
            for file in tokens.files_for(role, field_map)
        }
        self._inference = FieldInference()
        self._notes: set[str] = set()
        self._all_compiled, self._has_newer_meaning, self._has_packed_rows = True, False, False
        self.untokenized = 0
        self._samples = 0
        self._groups: dict[int, np.ndarray] = {}  # rows of MEMBER, by the sample's number
        self._spans = [SpanColumns(kind, shard, names) for kind in KINDS]

    @property
    def spans(self) -> list[SpanColumns]:
        """Those of the kinds that the shard holds."""
        return list(filter(None, self._spans))

    def _roles(self) -> np.ndarray:
        return np.array([self._role_of.get(name, measure.OTHER) for name in self._names], np.int64)

    def add(self, chunk: Chunk, numbers: np.ndarray, arrays: np.ndarray) -> Measured:
        """Measure a chunk. `numbers` has the number of each member's ending, and `arrays` its .npy header."""
        roles, owners = self._roles()[numbers], np.repeat(np.arange(len(chunk)), np.diff(chunk.bounds))
        measures, edges, unusual = measure.measure_samples(
            chunk.raw, chunk.members, arrays, roles, chunk.bounds
        )
        unusual |= self._needs_reader(numbers, roles, arrays, owners, measures)
        further = [
            n for n in np.unique(numbers[roles == measure.OTHER]).tolist() if self._names[n].endswith(".npy")
        ]
        if further and chunk.offset == 0 and not unusual[0]:
            self._read(chunk, 0)  # only for its notes
        measured, is_newer = (
            Measured(np.ones(len(chunk), np.int64), measures, edges),
            np.zeros(len(chunk), bool),
        )
        prompts: dict[int, int] = {}
        if len(records := np.flatnonzero(unusual)):
            measured = self._measure_in_python(chunk, measured, records.tolist(), is_newer, prompts)
        lengths = measured.measures["length"][offsets_of(measured.counts)[:-1]]
        for number in further:
            members = np.flatnonzero((numbers == number) & ~is_newer[owners])
            self._inference.add_files(self._names[number], arrays.take(members), lengths[owners[members]])
        lengths[list(prompts)], is_newer[list(prompts)] = list(prompts.values()), False
        for spans in self._spans:
            spans.add(chunk, numbers, self._samples + offsets_of(measured.counts), lengths, is_newer)
        self._samples += len(measured.measures)
        return measured

    def _needs_reader(
        self,
        numbers: np.ndarray,
        roles: np.ndarray,
        arrays: np.ndarray,
        owners: np.ndarray,
        measures: np.ndarray,
    ) -> np.ndarray:
        """Return the records that the kernel has measured, but about which it does not know enough."""

        def having(members: np.ndarray) -> np.ndarray:
            return np.bincount(owners[members], minlength=len(measures)) > 0

        def named(name: str) -> np.ndarray:
            return np.isin(
                numbers, [at for at, file in enumerate(self._names) if file in tokens.files_named(name)]
            )

        needed = np.zeros(len(measures), bool)
        if GROUP_FILE in self._names:
            needed |= having(numbers == self._names.index(GROUP_FILE))
        for role in self._field_map.keys() - {"input_ids"}:  # a mask that the user named must be there
            needed |= ~having(roles == _ROLES[role])
        if "loss_mask" not in self._field_map and "assistant_masks.npy" in self._names:
            needed |= having(named("assistant_masks")) & (measures["edges"] == 0)
        further = roles == measure.OTHER
        if further.any():
            fits = (arrays["code"] > 0) & (arrays["rows"] == measures["length"][owners])
            response, has_mask = (
                named(RESPONSE_MASK) & further,
                having(np.isin(roles, [measure.MASK, measure.LABELS])),
            )
            needed |= having(response & ~fits) | (having(response) & ~has_mask) | having(named(SEQ_LENGTHS))
            for name in self._rules.per_token:
                needed |= ~having(named(name) & fits)
        return needed

    def _read(self, chunk: Chunk, number: int) -> tuple[StoredRecord, list[Sample]] | None:
        try:
            record = find_record(chunk.files(number), self._field_map, self._rules.per_token, all_fields=True)
            return record and (record, make_samples(record.columns, record.fields, self._rules, self._notes))
        except FormatError as error:
            raise ShardError(
                f"Shard {self._shard}, sample {chunk.key(number)!r}: "
                + str(error)
                + ". Mend the sample, or name the "
                "right files in " + Option("data.fields") + "."
            ) from None

    def _measure_in_python(
        self, chunk: Chunk, known: Measured, records: list[int], is_newer: np.ndarray, prompts: dict[int, int]
    ) -> Measured:
        """Measure these records, and mark in `is_newer` those whose arrays cannot be copied as stored.

        `prompts` gains the length of the prompt of each group that may have media.
        """
        measures = [[row] for row in known.measures.tolist()]
        edges = [[run] for run in np.split(known.edges, np.cumsum(known.measures["edges"])[:-1])]
        groups = {}
        for number in records:
            if (decoded := self._read(chunk, number)) is None:
                self.untokenized += 1
                continue
            record, samples = decoded
            if record.folding:
                groups[number] = record.folding.table(record.columns["loss_mask"])
                if any(kind.table_file in self._names for kind in KINDS):
                    prompts[number] = prompt_length(samples[0].ids, samples[0].mask, record.folding.lengths)
            is_newer[number] = record.has_newer_meaning() or any(
                name in record.fields for name in self._rules.per_token
            )
            self._all_compiled = False
            self._has_newer_meaning |= bool(is_newer[number])
            self._has_packed_rows |= is_packed(record.fields)
            names = [name for name in samples[0].fields if is_newer[number] or name in record.json_keys]
            self._inference.add_sample(samples[0], names)
            masks = [
                np.ones(len(sample.ids), bool) if sample.mask is None else sample.mask for sample in samples
            ]
            edges[number] = [tokens.loss_edges(mask) for mask in masks]
            measures[number] = [
                (len(sample.ids), mask[1:].sum(), sample.ids.max(initial=0), len(run))
                for sample, mask, run in zip(samples, masks, edges[number], strict=True)
            ]
        counts = np.array([len(rows) for rows in measures])
        firsts = (self._samples + offsets_of(counts)).tolist()
        self._groups |= {firsts[number]: table for number, table in groups.items()}
        return Measured(
            counts,
            np.array([row for rows in measures for row in rows], measure.MEASURES),
            np.concatenate([run for runs in edges for run in runs]),
        )

    def sequence_columns(self, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """Return the index's columns of sequences, if any sample is a group. Any other has one sequence."""
        if not self._groups:
            return {}
        single = make_table(MEMBER, len(lengths), length=lengths)
        tables = [self._groups.get(at, single[at : at + 1]) for at in range(len(lengths))]
        offsets = offsets_of(np.array([len(table) for table in tables]))
        return {"sequences": join_tables(MEMBER, tables), "sequence_offsets": offsets}

    def layout(self, declared: Mapping[str, Field]) -> SampleLayout:
        used_up = tokens.files_named(SEQ_LENGTHS) if self._has_packed_rows else []
        files = [name for name in self._names if name not in self._role_of and name not in used_up]
        requires = []
        for spans in self.spans:
            declared = {**declared, spans.kind.table_file: Field(kind="sample")}
            requires.append(spans.kind.plural)
        fields = self._inference.describe(files, declared)
        if self._has_newer_meaning or fields.keys() - set(files):
            requires.append(TOKEN_RECORDS)
        if self._inference.has_mixed_types(fields):
            requires.append(MIXED_TYPES)
        if self._groups:
            requires.append(GROUPS)
        # A manifest that declares the fields has settled what the notes would ask.
        notes = () if declared else tuple(sorted(self._notes - ROUTINE_NOTES))
        roles = self._roles()
        ids = np.flatnonzero(roles == measure.IDS).tolist()
        masks = np.flatnonzero(np.isin(roles, [measure.MASK, measure.LABELS])).tolist()
        if not self._all_compiled or len(ids) != 1 or len(masks) > 1:
            return SampleLayout(fields, None, None, False, tuple(requires), notes)
        mask_is_labels = bool(masks) and bool(roles[masks[0]] == measure.LABELS)
        return SampleLayout(
            fields, ids[0], masks[0] if masks else None, mask_is_labels, tuple(requires), notes
        )
