"""Recognise a record's shape from its column names, read its content, and account for every other key."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, Option
from streampack.formats.columns import Scalar
from streampack.formats.samples.group import SCORES, SEQUENCES, is_group
from streampack.formats.samples.masks import FIELD_MASKS
from streampack.formats.samples.packed_rows import SEQ_LENGTHS
from streampack.formats.samples.reader import RecordReader
from streampack.formats.samples.record import Sample, is_packed
from streampack.formats.samples.tokens import ROLE_NAMES, TokenRows, check_ids, read_token_row
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.formats.tar.encode import has_usual_positions
from streampack.media.kinds import KINDS
from streampack.records.checks import MAX_RECORD_CHARACTERS, TOO_LARGE, is_missing, kind_of, parse_json, quote
from streampack.records.record import PLAIN, TokenColumns, ValueTypes
from streampack.records.shapes.adapters import (
    ANSWER_COLUMNS,
    LEADING_COLUMNS,
    PROMPT_SHAPE,
    RESPONSES,
    SHAPES_HELP,
    Shape,
    check_train_on,
    detect,
    has_prompt,
    is_message,
    prompt_shape,
    unknown_shape,
)
from streampack.records.shapes.answers import COMPLETIONS, check_same_media, make_pairs
from streampack.records.shapes.columns import ColumnReader, Columns
from streampack.records.shapes.content import (
    Answers,
    Conversation,
    Document,
    Example,
    Tokens,
    content_digest,
    sides_digest,
)
from streampack.records.shapes.forms import AnswerForms, is_messages
from streampack.records.shapes.index_columns import ColumnPicker
from streampack.records.shapes.media import take_media
from streampack.records.shapes.messages import MessageReader
from streampack.records.shapes.open_record import OpenRecord
from streampack.records.shapes.reached import Reached
from streampack.records.shapes.unused_keys import ANSWER, CALL, MEDIA, PROMPT, UnusedKeys, key_kind_of
from streampack.records.shapes.values import JsonValues, snake_name
from streampack.records.shapes.weights import record_weight

_TOKEN_LISTS = (*FIELD_MASKS, SEQ_LENGTHS, "position_ids")
# Token ids usually lie beside the texts that they were made from.
_BESIDE_TOKENS = (PROMPT, ANSWER, CALL)
_WHOLE_SAMPLES = ("text", "input_ids", "messages", "conversations", "conversation", "chosen")


class ShapeReader:
    """Turns the records of one dataset into examples, in their order."""

    def __init__(self, config: PrepareConfig, *, can_skip: bool = True) -> None:
        """`can_skip` says that a hint may name `on_error`."""
        self._config, self.columns = config, config.columns
        self._kept = [snake_name(name) for name in dict.fromkeys([*config.keep, *config.per_sample])]
        self._must_keep = set(map(snake_name, config.keep))
        self._reader = ColumnReader(config, self._kept)
        self._unused_keys = UnusedKeys(self._reader.ignored, config, can_skip=can_skip)
        self._all_sides = config.model_copy(update={"side": "both", "train_on": "assistant"})
        self.picker = ColumnPicker(config.index_columns)
        self.tokens = RecordReader(config.per_token, config.per_sample, config.pad_values)
        # Whoever has mapped a prompt or an answer has chosen it over the other columns that could be one.
        choosing = {PROMPT: LEADING_COLUMNS, ANSWER: (*ANSWER_COLUMNS, *_WHOLE_SAMPLES)}
        self._excused = tuple(kind for kind, fields in choosing.items() if self.columns.keys() & fields)
        self._forms = AnswerForms()

    def start_file(self) -> None:
        """Forget what the earlier files have shown of their columns."""
        self._forms = AnswerForms()

    def without_ignored(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._reader.without_ignored(record)

    def is_header(self, cells: Iterable[str]) -> bool:
        """Whether a table with these column names could hold records."""
        names = set(map(snake_name, cells))
        if not self._reader.has_mapped(names):
            return False
        is_custom = any(
            names.issuperset(map(snake_name, shape.columns)) for shape in self._reader.custom_shapes
        )
        if self._config.train_on == "none":
            return is_custom or has_prompt({*names, *self.columns})
        return is_custom or detect((*names, *self.columns), (), tuple(self.columns)) is not None

    def no_header(self, columns: str) -> str:
        return f"no header names a known shape; the columns seem to be {columns}. " + SHAPES_HELP

    def is_message(self, value: Any) -> bool:
        """Whether a value is one message of a conversation, rather than a record."""
        return is_message(value) and not self.is_header(value)

    def read(self, record: Any, *, from_arrow: bool = False, value_types: ValueTypes = PLAIN) -> Example:
        if isinstance(record, list) and record and is_message(record[0]):
            record = {"messages": record}
        if not isinstance(record, dict | Mapping):
            raise InputError(f"a record must be an object with named fields, but this is {kind_of(record)}.")
        mapped = self._reader.read(record)
        if not self.picker.names:
            return self._weighted_example(mapped, from_arrow)
        scalars = self.picker.pick({**mapped.given, **record}, value_types)
        example = self._weighted_example(mapped, from_arrow)
        example.scalars = scalars
        self.picker.accept(scalars)
        return example

    def _weighted_example(self, mapped: Columns, from_arrow: bool) -> Example:
        """A weight is stored as a field, unless it is 1. One that is kept is stored as it was given."""
        if LOSS_WEIGHT in self._kept or (weight := record_weight(mapped.given)) is None:
            return self._example(mapped, from_arrow)
        del mapped.given[LOSS_WEIGHT]
        example = self._example(mapped, from_arrow)
        example.extras.update({} if weight == 1 else {LOSS_WEIGHT: weight})
        return example

    def _example(self, mapped: Columns, from_arrow: bool) -> Example:
        given, around, custom_shape = mapped
        columns = {name: value for name, value in given.items() if not is_missing(value)}
        shape = self._shape_of(columns, given)
        extras = {name: columns[name] for name in (*self._kept, "id") if name in columns}
        notes = {f"there is no {name!r} to keep" for name in self._must_keep if name not in columns}
        takes_media = self._config.processor is not None
        if shape.read is None:
            tokens = Tokens(read_token_columns(columns, self.tokens, notes))
            for kind in KINDS if takes_media else ():
                stored = [name for name in (kind.plural, *kind.payload_files(columns)) if name in columns]
                tokens.samples[0].fields |= {name: columns.pop(name) for name in stored}
            extras = {name: value for name, value in extras.items() if name in columns}
            rest = {name: value for name, value in columns.items() if name not in extras} | around
            unused = self._unused_keys.check(rest, Reached([], given), _BESIDE_TOKENS) if rest else {}
            return Example(custom_shape or shape.name, tokens, extras, notes, unused, content_digest(tokens))

        def start() -> OpenRecord:
            reader = MessageReader(JsonValues(notes, from_arrow, takes_media), self._unused_keys)
            return OpenRecord(
                dict(columns) if self._config.side else columns, self._config, reader, extras, self._forms
            )

        is_both = self._config.side == "both"
        content = shape.read(reading := start(), *shape.columns)
        if self._config.side in ("rejected", "both") and not reading.has_sides:
            raise InputError(
                Option("prepare.side")
                + f" is {self._config.side}, but it has no rejected answer. Write such records on their "
                "own."
            )
        if is_both and not isinstance(content, Answers):
            check_train_on(self._config)
            rejected: list[Any] = []
            while len(rejected) < reading.rejected_count:
                other = start()
                other.wanted, other.rejected_number = "rejected", len(rejected)
                rejected.append(shape.read(other, *shape.columns))
                reading.rejected_count = other.rejected_count
                reading.reader.unused.update(other.reader.unused)
                check_same_media(reading.reader.values.media, other.reader.values.media)
            content = make_pairs(content, rejected)
        media = take_media(content, reading) if takes_media else ()
        if shape.name == PROMPT_SHAPE:  # a reward may need any other column
            extras |= {
                name: value for name, value in reading.columns.items() if key_kind_of(name) is not MEDIA
            }
        self._accept_text()
        contents = content.contents if isinstance(content, Answers) else [content]
        reached = Reached(contents, given, reading.columns, reading.has_sides, bool(media))
        unused, digest = self._check_unused(reading, reached, around), None
        if reached.has_answer or media:
            reached.check_texts(self._unused_keys.is_ignored, takes_media)
        if reading.has_sides and not isinstance(content, Answers):
            reader = MessageReader(JsonValues(set(), from_arrow), self._unused_keys)
            digest = self._digest_of_sides(
                shape, content, OpenRecord(columns, self._all_sides, reader, extras, self._forms)
            )
        digest = digest or content_digest(content)
        return Example(custom_shape or shape.name, content, extras, notes, unused, digest, (), media)

    def _digest_of_sides(
        self, shape: Shape, written: Document | Conversation, rest: OpenRecord
    ) -> int | None:
        """Return the digest of the whole record, of which one side is written.

        None if the rest cannot be read.
        """
        assert shape.read is not None
        rest.wanted = "rejected" if self._config.side == "chosen" else "chosen"
        with contextlib.suppress(InputError, ConfigError):
            other = shape.read(rest, *shape.columns)
            if isinstance(other, Answers):
                return sides_digest(other.contents)
            if self._config.processor is not None:  # so that both sides mark their media alike
                take_media(other, rest)
            return sides_digest([written, other])
        return None

    def _shape_of(self, columns: dict[str, Any], given: dict[str, Any]) -> Shape:
        if self._config.train_on == "none":
            return prompt_shape(columns, self.columns)
        full = tuple(name for name in columns if name != COMPLETIONS or name not in self._kept)
        shape = detect(full, tuple(given), tuple(self.columns))
        if shape is None and is_messages(columns.get("input")):
            shape = RESPONSES
        if shape is None:
            raise InputError(unknown_shape(given))
        for name in shape.columns:
            if name not in columns:
                raise InputError(
                    f"{quote(self.columns.get(name, name))} is empty. Fill it, or remove the record."
                )
        return shape

    def _check_unused(self, reading: OpenRecord, reached: Reached, around: dict[str, Any]) -> dict[str, str]:
        if not (reading.columns or around or reading.reader.unused):
            return {}
        rest = {name: value for name, value in reading.columns.items() if name not in reading.kept} | around
        inner = self._unused_keys.check(reading.reader.unused, reached, ()) if reading.reader.unused else {}
        return self._unused_keys.check(rest, reached, self._excused) | inner

    def read_columns(
        self, rows: TokenColumns
    ) -> tuple[TokenRows, dict[str, str], list[tuple[Scalar, ...]]] | None:
        """Return the rows' ids and masks, unused keys and scalars.

        None if `read` must take them one by one.
        """
        has_options = self.columns or self._kept or self._reader.custom_shapes or self._config.per_token
        if self._config.train_on == "none":
            return None
        if has_options or self.tokens.needs_fields or self._reader.ignored & rows.flat.keys():
            return None
        others = {name: column for name, column in rows.others.items() if name not in self._reader.ignored}
        if not all(_is_only_reported(name, column) for name, column in others.items()):
            return None
        if not rows.others.keys() >= set(map(snake_name, self.picker.names)):  # as with `meta.score`
            return None
        if (samples := read_plain_rows(rows.flat, rows.sizes)) is None:
            return None
        try:
            scalars = self._scalars_of(rows)
        except InputError:
            return None
        self.tokens.accept([])
        first_row = {name: column[0].as_py() for name, column in others.items()}
        return samples, self._unused_keys.check(first_row, Reached([], first_row), _BESIDE_TOKENS), scalars

    def _scalars_of(self, rows: TokenColumns) -> list[tuple[Scalar, ...]]:
        if not self.picker.names:
            return []
        columns = {name: rows.others[snake_name(name)].to_pylist() for name in self.picker.names}
        scalars = [
            self.picker.pick(dict(zip(columns, row, strict=True)), rows.value_types)
            for row in zip(*columns.values(), strict=True)
        ]
        self.picker.accept(scalars[0])  # an Arrow column has one type, and these have no nulls
        return scalars

    def _accept_text(self) -> None:
        """Text has no per-token fields, so it cannot follow token records that must have some."""
        try:
            self.tokens.check_fields(())
        except ValueError as error:
            raise InputError(str(error) + ".") from None
        self.tokens.accept([])


def _is_only_reported(name: str, column: Any) -> bool:
    """Whether an Arrow column beside token ids is, in every row, neither read nor a reason to stop."""
    is_read = name in ("id", LOSS_WEIGHT, *_TOKEN_LISTS) or column.type.num_fields  # a list may be per-token
    return not is_read and not column.null_count and key_kind_of(name) in (None, *_BESIDE_TOKENS)


def read_token_columns(columns: dict[str, Any], reader: RecordReader, notes: set[str]) -> list[Sample]:
    """Return samples that have per-token fields only.

    The columns that went into them are taken out of `columns`.
    """
    record = {name: columns[name] for name in sorted(columns) if name != "id"}
    of_group = (SEQUENCES, *SCORES) if is_group(record) else ()
    for name in (*ROLE_NAMES, *_TOKEN_LISTS, *of_group, *reader.per_token):
        if isinstance(record.get(name), str):  # as in a cell of a table
            record[name] = parse_json(record[name], quote(name))
    try:
        samples = reader.read(record, notes)
    except ValueError as error:
        raise InputError(str(error) + ". Mend the record, or remove it.") from None
    if 4 * sum(len(sample.ids) for sample in samples) > MAX_RECORD_CHARACTERS:
        raise InputError(TOO_LARGE)
    if not any(sample.mask is None or sample.mask.any() for sample in samples):
        raise InputError("its mask or labels leave no token to train on. Mend them, or remove the record.")
    reader.accept(samples)
    first = samples[0]
    used = [*ROLE_NAMES, *of_group, *first.per_token]
    if is_packed(record) and SEQ_LENGTHS not in first.fields:
        used.append(SEQ_LENGTHS)
    for name in used:
        columns.pop(name, None)
    return list(map(_without_values, samples))


def _without_values(sample: Sample) -> Sample:
    names = tuple(
        name for name in sample.per_token if name != "position_ids" or not has_usual_positions(sample)
    )
    mask = None if sample.mask is None else sample.mask.astype(np.uint8)
    return Sample(
        narrowest(sample.ids), mask, {name: sample.fields[name] for name in names}, names, sample.members
    )


def narrowest(ids: np.ndarray) -> np.ndarray:
    """Return checked ids in two bytes where they fit. A known vocabulary's size overrules this."""
    return ids.astype(np.uint16 if ids.max() < 1 << 16 else np.int32)


def read_plain_rows(flat: dict[str, np.ndarray], sizes: np.ndarray) -> TokenRows | None:
    """Many rows, read as one long row. None unless all are right and need no note."""
    if not sizes.all() or 4 * sizes.max() > MAX_RECORD_CHARACTERS:
        return None
    try:
        row = read_token_row(flat)
        check_ids(row.ids)
    except FormatError:
        return None
    bounds, mask = offsets_of(sizes), row.trained()
    if row.real is not None and not row.real.all():
        return None
    if mask is not None and not np.logical_or.reduceat(mask, bounds[:-1]).all():
        return None
    return TokenRows(narrowest(row.ids), None if mask is None else mask.view(np.uint8), bounds)
