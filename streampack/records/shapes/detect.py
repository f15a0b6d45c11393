"""Which shape a record has, going by its column names; and what to say of one that has none."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from streampack.errors import InputError, Option
from streampack.records.checks import is_missing, listed, quote
from streampack.records.shapes.adapters import SHAPES, Shape
from streampack.records.shapes.answers import COMPLETIONS
from streampack.records.shapes.items import ROLE_KEYS
from streampack.records.shapes.leftovers import Leftovers
from streampack.records.shapes.messages import CONTENT_KEYS, ROLES, MessageReader
from streampack.records.shapes.values import JsonValues, filled, snake_name

SHAPES_HELP = (
    "A record needs 'messages', 'conversations', 'instruction' and 'output', 'prompt' and 'completion', "
    "'question' and 'answer', 'text' or 'input_ids'. To train on answers, name your columns with "
    + Option("prepare.columns", {"prompt": "COLUMN", "completion": "COLUMN"}, is_example=True)
    + "; for a whole text, with "
    + Option("prepare.columns", {"text": "COLUMN"}, is_example=True)
    + "."
)
ANSWER_COLUMNS = ("output", "completion", "answer", "response")
LEADING_COLUMNS = (
    *("input_ids", "chosen", "rejected", "messages", "conversations", "conversation"),
    *("instruction", "prompt", "question", "text", "query", "contents", "segments"),
)

Names = tuple[str, ...]


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = {snake_name(name): item for name, item in value.items()}
    # A misspelt or null `role` still makes a message, so that the error speaks of the role.
    has_role = "role" in keys or any(str(keys.get(name)).strip().lower() in ROLES for name in ROLE_KEYS)
    return has_role and not keys.keys().isdisjoint(CONTENT_KEYS)


@lru_cache(maxsize=256)
def detect(full: Names, present: Names = (), mapped: Names = ()) -> Shape | None:
    """With one of its two columns empty a shape still fits, so that `text` cannot quietly take its place."""
    known = {*full, *present}
    fitting = [each for each in SHAPES if known.issuperset(each.columns) and set(each.columns) & set(full)]
    fitting = [each for each in fitting if each.name != COMPLETIONS or COMPLETIONS in full]
    if chosen := set(mapped) & {*LEADING_COLUMNS, *ANSWER_COLUMNS}:
        fitting = _chosen_by_mapping(fitting, chosen)
    if chosen & set(ANSWER_COLUMNS):  # one mapped answer is meant, and not the list
        fitting = [each for each in fitting if each.name != COMPLETIONS]
    alike = [shape for shape in fitting if shape.columns[0] == fitting[0].columns[0]]
    return min(
        alike,
        key=lambda shape: (shape.columns[-1] not in mapped, shape.columns[-1] not in full),
        default=None,
    )


def _chosen_by_mapping(fitting: list[Shape], chosen: set[str]) -> list[Shape]:
    """The shapes that read a mapped column. A preference takes a prompt too, and a chat an answer."""
    takes_prompt = "preference" if "prompt" in chosen else None
    direct = [shape for shape in fitting if chosen & set(shape.columns) or shape.name == takes_prompt]
    if direct or not chosen <= set(ANSWER_COLUMNS):
        return direct
    return [shape for shape in fitting if shape.name in ("messages", "ShareGPT")]


def unknown_shape(given: dict[str, Any]) -> str:
    for name in LEADING_COLUMNS:
        if name in given and is_missing(given[name]):
            return f"{name!r} is empty. Fill it, or remove the record."
    problem = f"no known shape has the fields {listed(given)}."
    if is_message(given):
        return f"{problem} It is one message. Save each conversation on one line, as a list of its messages."
    objects = {name: value for name, value in given.items() if isinstance(value, Mapping)}
    nested = {f"{name}.{key}": item for name, value in objects.items() for key, item in value.items()}
    for name, value in (given | nested).items():
        if not isinstance(value, list) or not value:
            continue
        if isinstance(first := value[0], Mapping) and not is_message(first) and detect(tuple(filled(first))):
            return f"{problem} {quote(name)} seems to hold the records: save that list as the whole file."
        if _holds_turns(value):
            return (
                f"{problem} If {quote(name)} holds a conversation, pass "
                + Option("prepare.columns", {"messages": name})
                + "."
            )
    return f"{problem} " + SHAPES_HELP


def _holds_turns(value: list[Any]) -> bool:
    try:
        turns = MessageReader(JsonValues(set()), Leftovers(set())).messages(value, "")
    except InputError:
        return False
    return any(turn.is_trainable for turn in turns)
