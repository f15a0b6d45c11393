"""Recognise a record's shape from its column names, and read its content."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.prepare.checks import (
    as_text,
    is_missing,
    kind_of,
    listed,
    plain_name,
    quote,
    with_plain_names,
)
from streampack.prepare.records.content import TOKEN_SHAPE, Conversation, Document, Example, Message, Tokens
from streampack.prepare.records.messages import MessageReader
from streampack.prepare.records.token_fields import read_token_columns
from streampack.sample.reader import RecordReader
from streampack.sample.record import RESPONSE_MASK, SEQ_LENGTHS

SIDES = ("chosen", "rejected")

_PREFERENCE_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_CHAT_COLUMNS = {"messages": "messages", "conversations": "ShareGPT", "conversation": "ShareGPT"}
# The shape that a prompt column stands for, and its answer columns from the likeliest down.
_PROMPT_COLUMNS = {
    "instruction": ("Alpaca", ("output", "response", "answer", "completion")),
    "prompt": ("prompt/completion", ("completion", "response", "output", "answer")),
    "question": ("question/answer", ("answer", "response", "output", "completion")),
}
SHAPES_HELP = (
    "A record needs 'messages', 'conversations', 'instruction' and 'output', 'prompt' and 'completion', "
    "'question' and 'answer', 'text' or 'input_ids'. Name your columns with --map, as in --map text=COLUMN."
)
_LEADING_COLUMNS = ("input_ids", "chosen", "rejected", *_CHAT_COLUMNS, *_PROMPT_COLUMNS, "text")
_ANSWER_COLUMNS = ("output", "completion", "answer")
_FIELDS = (
    *_LEADING_COLUMNS,
    *_ANSWER_COLUMNS,
    *("input", "system", "history", "tools", "id", "loss_mask", "labels", "attention_mask"),
    *(RESPONSE_MASK, SEQ_LENGTHS),
)

Names = tuple[str, ...]
Turns = list[tuple[Message, bool]]


class ShapeReader:
    """Turns the records of one dataset into examples, in their order."""

    def __init__(self, config: PrepareConfig) -> None:
        self.columns, self.side, self.train_on = config.columns, config.side, config.train_on
        self._kept = [plain_name(name) for name in dict.fromkeys([*config.keep, *config.per_sample])]
        self._must_keep = set(map(plain_name, config.keep))
        self.tokens = RecordReader(config.per_token, config.per_sample, config.pad_values)
        for name, column in self.columns.items():
            if name not in _FIELDS:
                hint = f" Did you mean {column}={name}?" if column in _FIELDS else did_you_mean(name, _FIELDS)
                raise ConfigError(
                    f"--map takes FIELD=COLUMN, and {name!r} is not a field.{hint} "
                    f"Fields: {', '.join(_FIELDS)}."
                )

    def is_header(self, cells: Iterable[str]) -> bool:
        """Whether a table with these column names could hold records."""
        names = set(map(plain_name, cells))
        if not names.issuperset(map(plain_name, self.columns.values())):
            return False
        return _detect((*names, *self.columns), (), tuple(self.columns)) is not None

    def read(self, record: Any, *, from_arrow: bool = False) -> Example:
        if not isinstance(record, dict | Mapping):
            raise InputError(f"a record must be an object with named fields, but this is {kind_of(record)}.")
        given = with_plain_names(record)
        if self.columns:
            given = self._renamed(given)
        columns = {name: value for name, value in given.items() if not is_missing(value)}
        found = _detect(tuple(columns), tuple(given), tuple(self.columns))
        if found is None:
            raise InputError(_unknown_shape(given))
        shape, names = found
        for name in names:
            if name not in columns:
                raise InputError(
                    f"{quote(self.columns.get(name, name))} is empty. Fill it, or remove the record."
                )
        extras = {name: columns[name] for name in (*self._kept, "id") if name in columns}
        notes = {f"there is no {name!r} to keep" for name in self._must_keep if name not in columns}
        content: Document | Conversation | Tokens
        if shape == "text":
            content = _document(columns.pop("text"), "'text'")
        elif shape == TOKEN_SHAPE:
            content = Tokens(read_token_columns(columns, self.tokens, notes))
            extras = {name: value for name, value in extras.items() if name in columns}
        else:
            content = self._chat(shape, names, columns, MessageReader(notes, from_arrow))
        if not isinstance(content, Tokens):
            self._accept_text()
        unused = tuple(name for name in columns if name not in extras and not name.startswith("__"))
        return Example(shape, content, extras, notes, unused)

    def _accept_text(self) -> None:
        """Text has no per-token fields, so it cannot follow token records that must have some."""
        try:
            self.tokens.check_fields(())
        except ValueError as error:
            raise InputError(f"{error}.") from None
        self.tokens.accept([])

    def _renamed(self, given: dict[str, Any]) -> dict[str, Any]:
        sources = set(map(plain_name, self.columns.values()))
        renamed = {name: value for name, value in given.items() if name not in sources}
        for name, column in self.columns.items():
            value: Any = given
            for step in [column] if plain_name(column) in given else column.split("."):
                value = with_plain_names(value) if isinstance(value, Mapping) else {}
                if plain_name(step) not in value:
                    raise InputError(
                        f"--map names the column {quote(column)}, but this record has {listed(given)}."
                        f"{did_you_mean(column, given)}"
                    )
                value = value[plain_name(step)]
            renamed[name] = value
        return renamed

    def _chat(
        self, shape: str, names: tuple[str, ...], columns: dict[str, Any], reader: MessageReader
    ) -> Conversation | Document:
        joinable = shape == "prompt/completion" and all(isinstance(columns[name], str) for name in names)
        if shape == "preference":
            if self.side is None:
                raise ConfigError(
                    f"this is a preference record, with {names[0]!r} and {names[1]!r}. "
                    "Say which to write: --side chosen or --side rejected."
                )
            name = names[SIDES.index(self.side)]
            reply = {side: columns.pop(side) for side in names}[name]
            prompt = _preference_prompt(columns, reply, reader)
            if not prompt and isinstance(reply, str) and not _is_saved_messages(reply):
                return _document(reply, quote(name))
            turns = prompt + _turns(reply, name, "assistant", reader)
        elif len(names) == 1:
            turns = reader.messages(columns.pop(names[0]), names[0])
        else:
            if columns.get("label") is False:
                raise InputError(
                    "its 'label' is false, which marks an answer not to learn. Filter these out first."
                )
            turns = _prompt(columns, names[0], reader) + _turns(
                columns.pop(names[1]), names[1], "assistant", reader
            )
        for name in ("system", "system_prompt"):
            if name in columns and not (turns and turns[0][0]["role"] == "system"):
                text = as_text(columns.pop(name), quote(name))
                turns = [({"role": "system", "content": text}, False), *turns] if text else turns
        tools = [
            tool
            for name in ("tools", "functions")
            if name in columns
            for tool in reader.tools(columns.pop(name))
        ]
        messages = [message for message, _ in turns]
        trained = self._trained(turns)
        return Conversation(messages, trained, tools, self.train_on == "all", joinable and len(turns) == 2)

    def _trained(self, turns: Turns) -> list[bool]:
        answers = [index for index, (message, _) in enumerate(turns) if message["role"] == "assistant"]
        trained = [
            weight and (self.train_on != "last" or index == answers[-1])
            for index, (_, weight) in enumerate(turns)
        ]
        if not turns:
            raise InputError("it has no messages. Remove the record.")
        if not any(trained) and self.train_on != "all":
            cause = "the assistant turns to train on have weight 0" if answers else "it has no assistant turn"
            raise InputError(
                f"{cause}, so nothing would be trained. Remove the record, or use --train-on all."
            )
        for index in answers:
            message = turns[index][0]
            if trained[index] and not message["content"].strip() and "tool_calls" not in message:
                raise InputError(
                    f"the answer in message {index + 1} is empty, which would teach silence. "
                    "Fill it, or remove it."
                )
        return trained


@lru_cache(maxsize=256)
def _detect(filled: Names, present: Names, mapped: Names) -> tuple[str, Names] | None:
    """The shape and the columns that it cannot do without. Mapped columns choose first."""
    shapes: list[tuple[str, Names]] = [(TOKEN_SHAPE, ("input_ids",))] if "input_ids" in filled else []
    for pair in _PREFERENCE_PAIRS:
        if set(pair) & set(filled) and set(pair) <= {*filled, *present}:
            shapes.append(("preference", pair))
    shapes += [(shape, (name,)) for name, shape in _CHAT_COLUMNS.items() if name in filled]
    for prompt, (shape, answers) in _PROMPT_COLUMNS.items():
        known = [name for group in (mapped, filled, present) for name in answers if name in group]
        # With one of the two empty, a `text` column must not quietly take their place.
        if known and (prompt in filled or (prompt in present and known[0] in filled)):
            shapes.append((shape, (prompt, known[0])))
    if "text" in filled:
        shapes.append(("text", ("text",)))
    chosen = set(mapped) & {*_LEADING_COLUMNS, *_ANSWER_COLUMNS}
    for shape, names in shapes:
        if not chosen or chosen & set(names) or (shape == "preference" and "prompt" in chosen):
            return shape, names
    return None


def _document(value: Any, what: str) -> Document:
    text = as_text(value, what)
    if not text or text.isspace():
        raise InputError(f"{what} is empty. Fill it, or remove the record.")
    return Document(text)


def _is_saved_messages(text: str) -> bool:
    """Whether text is a list of messages saved as a string, as in a CSV cell."""
    start = "".join(text[:40].lower().split()).replace("'", '"')
    return start.startswith(('[{"role":', '[{"from":')) or (
        start.startswith('[{"content":') and "role" in text
    )


def _turns(value: Any, column: str, role: str, reader: MessageReader) -> Turns:
    """A column that holds either one speaker's text or a list of messages."""
    if isinstance(value, list) or (isinstance(value, str) and _is_saved_messages(value)):
        return reader.messages(value, column)
    if isinstance(value, dict):
        return reader.messages([value], column)
    return [({"role": role, "content": as_text(value, quote(column))}, role == "assistant")]


def _prompt(columns: dict[str, Any], name: str, reader: MessageReader) -> Turns:
    """The turns before the answer. A prompt given as messages is context, so none of it is trained."""
    turns = [(message, False) for message, _ in _turns(columns.pop(name), name, "user", reader)]
    for extra in ("input", "context"):
        if extra in columns and turns and isinstance(columns[extra], str | int):
            text = as_text(columns.pop(extra), quote(extra))
            question = turns[-1][0]
            question["content"] = "\n\n".join(part for part in (question["content"], text) if part.strip())
    if not any(message["content"].strip() for message, _ in turns):
        raise InputError(f"{quote(name)} is empty. Fill it, or remove the record.")
    history = columns.pop("history", None)
    if history is None:
        return turns
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return reader.messages(history, "history") + turns


def _preference_prompt(columns: dict[str, Any], reply: Any, reader: MessageReader) -> Turns:
    """The turns that both sides share; none if the side is a whole conversation."""
    if isinstance(columns.get("input"), dict):  # OpenAI nests messages and tools under `input`
        nested = with_plain_names(columns.pop("input"))
        columns.update({name: value for name, value in nested.items() if value is not None})
    side = [] if isinstance(reply, str) and not _is_saved_messages(reply) else reply
    opening = MessageReader(set(), reader.from_arrow).messages(side, "the chosen or rejected side")[:1]
    if opening and opening[0][0]["role"] != "assistant":
        return []
    for name in (*_CHAT_COLUMNS, *_PROMPT_COLUMNS, "input"):
        if name in columns:
            return _prompt(columns, name, reader)
    return []


def _unknown_shape(given: dict[str, Any]) -> str:
    for name in _LEADING_COLUMNS:
        if name in given and is_missing(given[name]):
            return f"{name!r} is empty. Fill it, or remove the record."
    for name, value in given.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return (
                f"no known shape has the fields {listed(given)}. If {quote(name)} holds messages, pass "
                f"--map messages={name}; if it holds the records, save that list as the whole file."
            )
    return f"no known shape has the fields {listed(given)}. {SHAPES_HELP}"
