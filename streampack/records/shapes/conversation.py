"""From a record's turns to a conversation: which turns belong together, and which are trained."""

import json
import re
from typing import Any

from streampack.errors import InputError, Option
from streampack.records.shapes.content import Conversation, Message, Pieces
from streampack.records.shapes.messages import Turn

_SAID = {"role", "content", "reasoning_content", "tool_calls", "id", "status"}


def make_conversation(turns: list[Turn], tools: list[Any], train_on: str, notes: set[str]) -> Conversation:
    if not turns:
        raise InputError("it has no messages. Remove the record.")
    turns = _joined(turns, notes)
    messages = [turn.message for turn in turns]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    trained = [_is_trained(turn) for turn in turns]
    if train_on == "last":
        trained = [flag and index == answers[-1] for index, flag in enumerate(trained)]
    if not any(trained) and train_on != "all":
        if not answers:
            raise InputError(
                "it has no assistant turn, so nothing would be trained. Remove the record, or use "
                + Option("prepare.train_on", "all")
                + "."
            )
        raise InputError(
            "the assistant turns to train on have weight 0, so nothing would be trained. Remove the record."
        )
    pieces = {}
    for index, turn in enumerate(turns):
        message = turn.message
        if trained[index] and not message["content"].strip() and "tool_calls" not in message:
            raise InputError(
                f"the answer in message {index + 1} is empty, which would teach silence. Fill it, or remove "
                "it."
            )
        if turn.pieces and (trained[index] or train_on == "all"):
            pieces[index] = turn.pieces
        if turn.flag is False and train_on == "all" and message["role"] != "assistant":
            pieces[index] = [(message["content"], False)]
    if tools and _lists_all(messages[0], tools):
        notes.add("the system message lists the tools already, so they are not listed a second time")
        tools = []
    parts = {index: turn.parts for index, turn in enumerate(turns) if turn.parts}
    return Conversation(messages, trained, tools, train_on == "all", pieces=pieces, parts=parts)


def _is_trained(turn: Turn) -> bool:
    if turn.pieces is None or "tool_calls" in turn.message:
        return turn.is_trainable
    return turn.is_trainable and any(trained and text.strip() for text, trained in turn.pieces)


def _lists_all(first: Message, tools: list[Any]) -> bool:
    names = (re.escape(json.dumps(tool["function"]["name"], ensure_ascii=False)[1:-1]) for tool in tools)
    return first["role"] == "system" and all(
        re.search(rf"""["']name["']\s*:\s*["']{name}["']""", first["content"]) for name in names
    )


def _joined(turns: list[Turn], notes: set[str]) -> list[Turn]:
    """Adjacent assistant messages are one turn. Apart, the first would teach the model to stop."""
    result = turns[:1]
    for turn in turns[1:]:
        before = result[-1]
        if before.message["role"] != "assistant" or turn.message["role"] != "assistant":
            result.append(turn)
        elif _others(before.message) != _others(turn.message):  # two speakers, or two channels
            notes.add("adjacent assistant messages differ in a further key, so each ends a turn of its own")
            result.append(turn)
        else:
            notes.add("adjacent assistant messages were joined into one turn")
            result[-1] = _join(before, turn, notes)
    return result


def _others(message: Message) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in _SAID}


def _join(first: Turn, second: Turn, notes: set[str]) -> Turn:
    one, other = first.message, second.message
    if first.is_trainable != second.is_trainable:
        untrained = other if first.is_trainable else one
        if untrained.keys() & {"tool_calls", "reasoning_content"}:
            raise InputError(
                "of two adjacent assistant messages only one is trained, and the other has calls or "
                "reasoning, which cannot be masked inside a turn. Give both the same weight, or put a "
                "reply between them."
            )
    if "tool_calls" in one and other["content"].strip():
        notes.add("an assistant's text that followed its calls was put before them")
    # A prompt's last message is a prefill, which the answer continues. Two finished messages are paragraphs.
    is_new_paragraph = (
        not first.is_context and re.search(r"[.!?:]\Z", one["content"]) and re.match(r"\S", other["content"])
    )
    pieces = [*_pieces(first), ("\n\n" if is_new_paragraph else "", second.is_trainable), *_pieces(second)]
    message = one | other | {"content": "".join(text for text, _ in pieces)}
    if reasoning := [each["reasoning_content"] for each in (one, other) if "reasoning_content" in each]:
        message["reasoning_content"] = "\n\n".join(reasoning)
    if calls := one.get("tool_calls", []) + other.get("tool_calls", []):
        message["tool_calls"] = calls
    pieces = [piece for piece in pieces if piece[0]]
    is_trainable = first.is_trainable or second.is_trainable
    return Turn(message, is_trainable, None if all(trained for _, trained in pieces) else pieces)


def _pieces(turn: Turn) -> Pieces:
    return (turn.is_trainable and turn.pieces) or [(turn.message["content"], turn.is_trainable)]
