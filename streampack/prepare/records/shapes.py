"""Recognise a record's shape from its column names, read its content, and account for every other key."""

import importlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.prepare.checks import is_missing, kind_of, listed, quote, with_plain_names
from streampack.prepare.files.record import TokenColumns
from streampack.prepare.records import leftovers
from streampack.prepare.records.adapters import OWN_SHAPES, RESPONSES, SHAPES, OwnShape, Shape
from streampack.prepare.records.content import Conversation, Document, Example, Tokens
from streampack.prepare.records.items import ROLE_KEYS
from streampack.prepare.records.leftovers import Leftovers
from streampack.prepare.records.messages import CONTENT_KEYS, ROLES, MessageReader
from streampack.prepare.records.reading import Reading, is_messages
from streampack.prepare.records.token_fields import read_plain_rows, read_token_columns
from streampack.prepare.records.values import JsonValues, filled, snake_name
from streampack.sample.reader import RecordReader
from streampack.sample.record import RESPONSE_MASK, SEQ_LENGTHS
from streampack.sample.tokens import TokenRows

SHAPES_HELP = (
    "A record needs 'messages', 'conversations', 'instruction' and 'output', 'prompt' and 'completion', "
    "'question' and 'answer', 'text' or 'input_ids'. Name your columns with --map: --map prompt=COLUMN --map "
    "completion=COLUMN trains the answers, and --map text=COLUMN a whole text."
)
_ANSWER_COLUMNS = ("output", "completion", "answer", "response")
_LEADING_COLUMNS = (
    *("input_ids", "chosen", "rejected", "messages", "conversations", "conversation"),
    *("instruction", "prompt", "question", "text", "query", "contents", "segments"),
)
_FIELDS = (
    *_LEADING_COLUMNS,
    *_ANSWER_COLUMNS,
    *("input", "context", "system", "history", "tools", "label", "chat_template_kwargs", "id"),
    *("loss_mask", "labels", "attention_mask", RESPONSE_MASK, SEQ_LENGTHS),
)
_BESIDE_TOKENS = (leftovers.PROMPT, leftovers.ANSWER, leftovers.CALL)

Names = tuple[str, ...]


class ShapeReader:
    """Turns the records of one dataset into examples, in their order."""

    def __init__(self, config: PrepareConfig) -> None:
        self._config, self.columns = config, config.columns
        self._kept = [snake_name(name) for name in dict.fromkeys([*config.keep, *config.per_sample])]
        self._must_keep = set(map(snake_name, config.keep))
        self._ignored = set(map(snake_name, config.ignore))
        self._leftovers = Leftovers(self._ignored)
        self._own_shapes = load_own_shapes(config)
        self.tokens = RecordReader(config.per_token, config.per_sample, config.pad_values)
        for name, column in self.columns.items():
            if name not in _FIELDS:
                hint = f" Did you mean {column}={name}?" if column in _FIELDS else did_you_mean(name, _FIELDS)
                raise ConfigError(
                    f"--map takes FIELD=COLUMN, and {name!r} is not a field.{hint} "
                    f"Fields: {', '.join(_FIELDS)}."
                )
        # Whoever has mapped the prompt or the answer has chosen it over the other columns that could be one.
        mapped, whole = (
            self.columns.keys(),
            {"text", "input_ids", "messages", "conversations", "conversation", "chosen"},
        )
        self._excused = (leftovers.PROMPT,) * bool(
            mapped & {*_LEADING_COLUMNS, *_ANSWER_COLUMNS} - {*_ANSWER_COLUMNS}
        )
        self._excused += (leftovers.ANSWER,) * bool(mapped & {*whole, *_ANSWER_COLUMNS})

    def is_header(self, cells: Iterable[str]) -> bool:
        """Whether a table with these column names could hold records."""
        names = set(map(snake_name, cells))
        if not all(
            snake_name(column) in names or snake_name(column.partition(".")[0]) in names
            for column in self.columns.values()
        ):
            return False
        is_own = any(names.issuperset(map(snake_name, own.columns)) for own in self._own_shapes)
        return is_own or _detect((*names, *self.columns), (), tuple(self.columns)) is not None

    def is_message(self, value: Any) -> bool:
        """Whether a value is one message of a conversation, rather than a record."""
        return _is_message(value) and not self.is_header(value)

    def read(self, record: Any, *, from_arrow: bool = False) -> Example:
        if isinstance(record, list) and record and _is_message(record[0]):
            record = {"messages": record}
        if not isinstance(record, dict | Mapping):
            raise InputError(f"a record must be an object with named fields, but this is {kind_of(record)}.")
        given, around, own = self._columns_of(record)
        columns = {name: value for name, value in given.items() if not is_missing(value)}
        shape = _detect(tuple(columns), tuple(given), tuple(self.columns))
        if shape is None and is_messages(columns.get("input")):
            shape = RESPONSES
        if shape is None:
            raise InputError(_unknown_shape(given))
        for name in shape.columns:
            if name not in columns:
                raise InputError(
                    f"{quote(self.columns.get(name, name))} is empty. Fill it, or remove the record."
                )
        extras = {name: columns[name] for name in (*self._kept, "id") if name in columns}
        notes = {f"there is no {name!r} to keep" for name in self._must_keep if name not in columns}
        content: Document | Conversation | Tokens
        if shape.read is None:
            content = Tokens(read_token_columns(columns, self.tokens, notes))
            extras = {name: value for name, value in extras.items() if name in columns}
            unused = self._judge_beside_tokens(
                {name: columns[name] for name in columns if name not in extras} | around
            )
        else:
            content, unused = self._read_text(
                shape,
                Reading(columns, self._config, self._messages(notes, from_arrow), extras),
                around,
                extras,
            )
        return Example(own or shape.name, content, extras, notes, unused)

    def read_columns(self, rows: TokenColumns) -> tuple[TokenRows, dict[str, str]] | None:
        """Each row's ids and mask, and their unused keys. None if `read` must take them one by one."""
        config, others = self._config, rows.others
        is_plain = not (
            self.columns or self._kept or self._own_shapes or config.per_token or self.tokens.needs_fields
        )
        # Other columns must be single values, which can be neither fields nor the borders of packed rows.
        if (
            not is_plain
            or self._ignored & rows.flat.keys()
            or any(
                name in ("id", RESPONSE_MASK, SEQ_LENGTHS)
                or column.null_count
                or column.type.num_fields
                or leftovers.suspect_of(name) not in (None, *_BESIDE_TOKENS)
                for name, column in others.items()
            )
        ):
            return None
        if (samples := read_plain_rows(rows.flat, rows.sizes)) is None:
            return None
        self.tokens.accept([])
        return samples, self._judge_beside_tokens(
            {name: column[0].as_py() for name, column in others.items()}
        )

    def _messages(self, notes: set[str], from_arrow: bool) -> MessageReader:
        return MessageReader(JsonValues(notes, from_arrow), self._leftovers)

    def _read_text(
        self, shape: Shape, reading: Reading, around: dict[str, Any], extras: Mapping[str, Any]
    ) -> tuple[Document | Conversation, dict[str, str]]:
        assert shape.read
        content = shape.read(reading, *shape.columns)
        if self._config.side == "rejected" and not reading.has_sides:
            raise InputError(
                "--side is rejected, but it has no rejected answer. Write such records on their own."
            )
        if isinstance(content, Document) and content.pieces and self._config.train_on == "all":
            content.pieces = None
        self._accept_text()
        if not (reading.columns or around or reading.reader.leftovers):
            return content, {}
        rest = {name: value for name, value in reading.columns.items() if name not in extras} | around
        excused = self._excused + reading.excused
        if isinstance(content, Document):
            used: Any = content.text
            if not isinstance(
                rest.get("label"), bool | str
            ):  # the number of a class says nothing against a text
                excused += (leftovers.LABEL,)
        else:
            used = [message["content"] for message in content.messages if message["role"] != "system"] + [
                content.messages
            ]
        inner = self._leftovers.judge(reading.reader.leftovers, used, ())
        return content, self._leftovers.judge(rest, used, excused) | inner

    def _judge_beside_tokens(self, rest: Mapping[str, Any]) -> dict[str, str]:
        """Token ids usually lie beside the texts that they were made from."""
        return self._leftovers.judge(rest, (), _BESIDE_TOKENS)

    def _accept_text(self) -> None:
        """Text has no per-token fields, so it cannot follow token records that must have some."""
        try:
            self.tokens.check_fields(())
        except ValueError as error:
            raise InputError(f"{error}.") from None
        self.tokens.accept([])

    def _columns_of(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], str | None]:
        """The columns to read; the keys beside those that `--map` reached into; and any own shape's name."""
        given = {snake_name(name): value for name, value in record.items()}
        if len(given) < len(record):
            filled(record)
            with_plain_names(record)
        around: dict[str, Any] = {}
        if self.columns:
            given = self._renamed(given, around)
        if self._ignored:
            given = {name: given[name] for name in given if name not in self._ignored or name in self.columns}
        for own in self._own_shapes:
            if all(not is_missing(given.get(snake_name(name))) for name in own.columns):
                return _adapted(own, given), around, own.name
        return given, around, None

    def _renamed(self, given: dict[str, Any], around: dict[str, Any]) -> dict[str, Any]:
        renamed, taken = {}, set()
        for name, column in self.columns.items():
            steps = [
                snake_name(step) for step in ([column] if snake_name(column) in given else column.split("."))
            ]
            value: Any = given
            for depth, step in enumerate(steps):
                inner = _keys_of(value)
                if step not in inner:
                    place = f"{quote('.'.join(steps[:depth]))} has" if depth else "this record has"
                    raise InputError(
                        f"--map names the column {quote(column)}, but {place} "
                        f"{listed(inner)}.{did_you_mean(step, inner)}"
                    )
                if depth and isinstance(value, Mapping):
                    around |= {
                        ".".join([*steps[:depth], key]): item
                        for key, item in inner.items()
                        if not is_missing(item)
                    }
                taken.add(".".join(steps[: depth + 1]))
                value = inner[step]
            renamed[name] = value
        for key in taken:
            around.pop(key, None)
        # A column that a mapped one replaces is still told of.
        around |= {
            name: given[name] for name in renamed if name not in taken and not is_missing(given.get(name))
        }
        return {
            name: value for name, value in given.items() if name not in taken or name in self._kept
        } | renamed


def load_own_shapes(config: PrepareConfig) -> list[OwnShape]:
    for module in config.shapes:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(
                f"--shapes names {module!r}, which cannot be imported ({error}). Put its folder on "
                "PYTHONPATH."
            ) from None
    return list(OWN_SHAPES.values())


def _adapted(own: OwnShape, given: dict[str, Any]) -> dict[str, Any]:
    rest = dict(given)
    values = {name: rest.pop(snake_name(name), None) for name in (*own.columns, *own.optional)}
    try:
        adapted = own.adapt({name: value for name, value in values.items() if not is_missing(value)})
    except ValueError as error:
        raise InputError(f"the shape {own.name!r} refuses it: {str(error).rstrip('.')}.") from None
    if not isinstance(adapted, Mapping):
        raise ConfigError(
            f"the shape {own.name!r} returned {kind_of(adapted)}. Return a record, such as a dict with "
            "'messages'."
        )
    return rest | {snake_name(name): value for name, value in adapted.items()}


def _keys_of(value: Any) -> dict[str, Any]:
    """An object's values by name, or a list's by their numbers from 0, and its `last`."""
    if isinstance(value, list | tuple):
        return {str(at): value[at] for at in range(len(value))} | ({"last": value[-1]} if value else {})
    return {snake_name(name): item for name, item in value.items()} if isinstance(value, Mapping) else {}


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = {snake_name(name): item for name, item in value.items()}
    has_role = any(str(keys.get(name)).strip().lower() in ROLES for name in ROLE_KEYS)
    return has_role and not keys.keys().isdisjoint(CONTENT_KEYS)


@lru_cache(maxsize=256)
def _detect(full: Names, present: Names, mapped: Names) -> Shape | None:
    """With one of its two columns empty a shape still fits, so that `text` cannot quietly take its place."""
    known = {*full, *present}
    fitting = [
        shape
        for shape in SHAPES
        if known.issuperset(shape.columns) and not set(full).isdisjoint(shape.columns)
    ]
    chosen = set(mapped) & {*_LEADING_COLUMNS, *_ANSWER_COLUMNS}
    if chosen:
        fitting = [
            shape
            for shape in fitting
            if chosen & set(shape.columns)
            or (shape.name == "preference" and "prompt" in chosen)
            or (
                shape.name in ("messages", "ShareGPT")
                and chosen <= set(_ANSWER_COLUMNS)
                and not any(chosen & set(other.columns) for other in fitting)
            )
        ]
    if not fitting:
        return None
    alike = [shape for shape in fitting if shape.columns[0] == fitting[0].columns[0]]
    return min(alike, key=lambda shape: (shape.columns[-1] not in mapped, shape.columns[-1] not in full))


def _unknown_shape(given: dict[str, Any]) -> str:
    for name in _LEADING_COLUMNS:
        if name in given and is_missing(given[name]):
            return f"{name!r} is empty. Fill it, or remove the record."
    problem = f"no known shape has the fields {listed(given)}."
    if _is_message(given):
        return f"{problem} It is one message. Save each conversation on one line, as a list of its messages."
    nested = {
        f"{name}.{key}": item
        for name, value in given.items()
        if isinstance(value, Mapping)
        for key, item in value.items()
    }
    for name, value in (given | nested).items():
        if isinstance(value, list) and value and _holds_turns(value):
            return f"{problem} If {quote(name)} holds a conversation, pass --map messages={name}."
        if (
            isinstance(value, list)
            and value
            and isinstance(value[0], Mapping)
            and _detect(tuple(filled(value[0])), (), ())
        ):
            return f"{problem} {quote(name)} seems to hold the records: save that list as the whole file."
    return f"{problem} {SHAPES_HELP}"


def _holds_turns(value: list[Any]) -> bool:
    try:
        turns = MessageReader(JsonValues(set()), Leftovers(set())).messages(value, "")
    except InputError:
        return False
    # Pairs of a question and an answer could as well be records.
    is_records = (
        isinstance(value[0], Mapping)
        and _detect(tuple(filled(value[0])), (), ())
        and not _is_message(value[0])
    )
    return any(turn.is_trainable for turn in turns) and not is_records
