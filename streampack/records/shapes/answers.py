"""Records with several answers to one prompt: preference pairs, and lists of completions."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np

from streampack.base.checks import FormatError
from streampack.errors import InputError, Option
from streampack.formats.samples.group import SCORES, add_scores
from streampack.records.checks import quote
from streampack.records.shapes.content import Answers, Conversation, Document, Pieces
from streampack.records.shapes.forms import is_messages
from streampack.records.shapes.signs import is_prose
from streampack.records.shapes.values import as_flag, as_list, filled

COMPLETIONS = "completions"
EQUAL_SIDES = "its two sides are equal, so it prefers nothing. Remove the record."
MEDIA_OF_ONE_ANSWER = (
    "its answers do not follow the same media, and a pair or group holds only those of its common prompt. "
    "Move them there, or write one answer, with " + Option("prepare.side", "chosen") + "."
)
_ANSWER_KEYS = ("completion", "response", "text", "content", "answer", "output")
_LONGEST_NUMBER = 12  # characters. Further digits are likely to be the error of a narrower float.


def as_answer(value: Any) -> Any:
    """Spell a number or a truth value as JSON does, and unwrap answers that each lie in a list."""
    if type(value) is bool or (type(value) is float and math.isfinite(value)):
        return text if len(text := json.dumps(value)) <= _LONGEST_NUMBER else value
    if isinstance(value, list) and all(isinstance(each, list) and len(each) == 1 for each in value):
        texts = [each[0] for each in value]
        return texts if all(isinstance(text, str) and is_prose(text) for text in texts) else value
    return value


def make_pairs(chosen: Document | Conversation, rejected: list[Document | Conversation]) -> Answers:
    """Return a pair for each rejected answer."""
    return Answers([side for other in rejected for side in _sides(chosen, other)], [{}, {}], is_pair=True)


def check_same_media(one: Any, other: Any) -> None:
    """Refuse two answers whose chats give different items, or different places in a column."""
    if not _is_same(one, other):
        raise InputError(MEDIA_OF_ONE_ANSWER)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if hasattr(one, "shape") or hasattr(other, "shape"):
        return np.array_equal(one, other)
    return bool(one is other or one == other)


def alternatives(rejected: Any, chosen: Any) -> list[Any]:
    """Return the different answers that a rejected side lists. Most sides are one answer."""
    if not isinstance(rejected, list | tuple) or len(rejected) < 2:
        return [rejected]
    if all(isinstance(each, list | tuple) and is_messages(each) for each in rejected):
        return list(rejected)
    # Where the chosen side is a list of strings too, both are the turns of a chat.
    are_texts = [
        isinstance(side, list | tuple)
        and len(side) > 1
        and isinstance(side[0], str)
        and not is_messages(side)
        for side in (rejected, chosen)
    ]
    is_list = are_texts == [True, False] and all(isinstance(each, str) for each in rejected)
    return list(dict.fromkeys(rejected)) if is_list else [rejected]


def _sides(chosen: Document | Conversation, rejected: Document | Conversation) -> list[Any]:
    """Only what follows the sides' common start keeps its loss."""
    sides: list[Any]
    if isinstance(chosen, Document) and isinstance(rejected, Document):
        # As in TRL, a space before the first difference belongs to the answers.
        prompt = commonprefix([chosen.text, rejected.text]).removesuffix(" ")  # noqa: RUF071 (they are no paths)
        if chosen.text == rejected.text:
            raise InputError(EQUAL_SIDES)
        sides = [
            Document(side.text, [(prompt, False), (side.text[len(prompt) :], True)])
            for side in (chosen, rejected)
        ]
        has_answers = [bool(side.text[len(prompt) :].strip()) for side in sides]
    elif isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        if chosen.messages == rejected.messages:
            raise InputError(EQUAL_SIDES)
        sides = [_after_common_start(chosen, rejected), _after_common_start(rejected, chosen)]
        has_answers = [any(side.trained) for side in sides]
    else:
        raise InputError("one side is a conversation and the other plain text. Give both the same form.")
    if not all(has_answers):
        side = ("chosen", "rejected")[has_answers.index(False)]
        raise InputError(f"the {side} side has no answer after the start that both share. Remove the record.")
    return sides


def _common(one: list[Any], other: list[Any]) -> int:
    return next(
        (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]),
        min(len(one), len(other)),
    )


def _after_common_start(chat: Conversation, other: Conversation) -> Conversation:
    count = _common(chat.messages, other.messages)
    plain: Pieces | None = None
    if chat.plain and other.plain:
        same = _common(chat.plain, other.plain)
        plain = [(text, trained and at >= same) for at, (text, trained) in enumerate(chat.plain)]
    trained = [flag and at >= count for at, flag in enumerate(chat.trained)]
    return replace(
        chat,
        trained=trained,
        plain=plain,
        pieces={at: pieces for at, pieces in chat.pieces.items() if at >= count},
    )


def read_completions(columns: dict[str, Any]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return the answers and their own fields, the best rank first.

    Their columns are taken out of `columns`.
    """
    items = as_list(columns.pop(COMPLETIONS), quote(COMPLETIONS))
    labels = columns.get("labels")
    if isinstance(labels, list | np.ndarray) and all(as_flag(label) is not None for label in labels):
        raise InputError(
            "its completions have labels, as the steps of one solution do, and would be taken for answers to "
            "choose among. If they are that, pass " + Option("prepare.ignore", ["labels"]) + "."
        )
    if not len(items):
        raise InputError(f"{quote(COMPLETIONS)} is empty. Fill it, or remove the record.")
    answers, values = map(list, zip(*map(_answer_and_fields, items), strict=True))
    try:
        add_scores(values, columns, "completion")
    except FormatError as error:
        raise InputError(f"{error}. Give each completion one number.") from None
    order = sorted(range(len(answers)), key=lambda at: values[at].get("rank", 0))
    return [answers[at] for at in order], [values[at] for at in order]


def _answer_and_fields(item: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(item, Mapping):
        return "" if item is None else item, {}
    keys = filled(item)
    if is_messages(keys):
        return [keys], {name: keys.pop(name) for name in SCORES.values() if name in keys}
    if (name := next((name for name in (*_ANSWER_KEYS, "messages") if name in keys), None)) is None:
        raise InputError(f"the completion {quote(item)} has no answer. Put it under 'completion'.")
    return keys.pop(name), keys


def choose_side(values: list[dict[str, Any]], side: str) -> int:
    """Return the place of the best or the worst completion."""
    name = next((name for name in ("rank", "reward", "score") if name in values[0]), None)
    if name is None:
        raise InputError(
            Option("prepare.side")
            + f" is {side}, but its completions have no rewards or ranks. Leave it out."
        )
    is_lowest = (side == "chosen") == (name == "rank")
    return (min if is_lowest else max)(range(len(values)), key=lambda at: values[at][name])
