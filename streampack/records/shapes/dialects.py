"""Keys that only some formats give a message. Each row of `DIALECTS` rewrites one in the usual form."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streampack.errors import InputError, Option
from streampack.media.kind import MediaKind
from streampack.media.kinds import KINDS
from streampack.records.checks import decode_json, quote
from streampack.records.shapes.media_items import lists_members
from streampack.records.shapes.parts import Parts
from streampack.records.shapes.values import as_list

_CHANNELS = ("analysis", "commentary", "final")
_FUNCTIONS = "functions."  # Harmony's namespace for the tools that a chat defines
_CALL_START = re.compile(r"[\s,]*([^\s(),]+)\(")
_ARGUMENT = re.compile(r"[\s,]*(?:\)|([^\s=(),]+)\s*=\s*)")
_VALUE_END = re.compile(r"(?=\s*[,)])")
_MAX_TRIES = 1000


@dataclass
class OpenMessage:
    """A message whose content has been read. A dialect removes the keys that it uses."""

    role: str
    keys: dict[str, Any]
    parts: Parts
    tools: list[Any] = field(default_factory=list)


def _harmony(message: OpenMessage) -> None:
    """The channel says whether text is reasoning, and a recipient makes it the arguments of a call."""
    keys, parts = message.keys, message.parts
    channel, recipient = keys.get("channel"), str(keys.get("recipient", ""))
    if channel not in _CHANNELS and not recipient.startswith(_FUNCTIONS):
        return
    for name in ("channel", "recipient", "content_type"):
        keys.pop(name, None)
    if message.role == "tool" and isinstance(keys.get("name"), str):
        keys["name"] = keys["name"].removeprefix(_FUNCTIONS)
    if message.role != "assistant":
        return
    if recipient.startswith(_FUNCTIONS):
        parts.calls.append({"name": recipient.removeprefix(_FUNCTIONS), "arguments": parts.text})
        parts.pieces = []
    elif recipient not in ("", "all", "user"):
        raise InputError(
            f"it is sent to the built-in tool {quote(recipient)}, which chat templates cannot spell. Give it "
            "as 'tool_calls', or render the chat yourself and save it as 'segments'."
        )
    elif channel == "analysis":
        parts.reasoning, parts.pieces = parts.reasoning + parts.text, []


def _olmo_tools(message: OpenMessage) -> None:
    if message.role in ("system", "user"):
        message.tools += as_list(message.keys.pop("functions"), "'functions'")


def _olmo_calls(message: OpenMessage) -> None:
    value = message.keys.pop("function_calls")
    is_python = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
    message.parts.calls += _python_calls(value) if is_python else as_list(value, "'function_calls'")


def _python_calls(text: str) -> list[dict[str, Any]]:
    """Read calls such as `route(from="Oslo", fast=true)`, whose names and values need not be Python's."""
    calls, position = [], 0
    while text[position:].strip():
        if (match := _CALL_START.match(text, position)) is None:
            raise _unreadable(text[position:])
        name, arguments, position = match[1], {}, match.end()
        while (match := _ARGUMENT.match(text, position)) and match[1]:
            arguments[match[1]], position = _value_at(text, match.end())
        if match is None:
            raise _unreadable(text[position:])
        calls.append({"name": name, "arguments": arguments})
        position = match.end()
    return calls


def _value_at(text: str, start: int) -> tuple[Any, int]:
    with contextlib.suppress(json.JSONDecodeError):
        return decode_json(text, start)
    for end, _ in zip(_VALUE_END.finditer(text, start), range(_MAX_TRIES), strict=False):
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text[start : end.start()]), end.start()
    raise _unreadable(text[start:])


def _unreadable(rest: str) -> InputError:
    return InputError(
        f"its 'function_calls' cannot be read at {quote(rest)}. Write each call as name(key=value), with "
        "JSON values; or pass " + Option("prepare.ignore", ["messages.function_calls"]) + "."
    )


def _own_media(kind: MediaKind, column: str) -> Callable[[OpenMessage], None]:
    """As in Ollama, a message lists its own items. They take the places of its tags, or else come first."""

    def read(message: OpenMessage) -> None:
        parts, tag = message.parts, f"<{kind.record_name}>"
        if not parts.values.takes_media:
            return
        value = message.keys.pop(column)
        is_one = isinstance(value, bytes) or (isinstance(value, str) and value[:1] not in ("[", ""))
        items = [value] if is_one or kind.recognises(value) else as_list(value, quote(column))
        items = [items] if lists_members(items, kind) else items
        marks = [parts.values.mark(kind, item) for item in items]
        if marks and parts.text.count(tag) == len(marks):
            left = iter(marks)
            parts.pieces = [(re.sub(tag, lambda _: next(left), text), flag) for text, flag in parts.pieces]
        else:
            parts.pieces[:0] = [(mark, True) for mark in marks]

    return read


DIALECTS: dict[str, Callable[[OpenMessage], None]] = {
    "channel": _harmony,
    "recipient": _harmony,
    "functions": _olmo_tools,
    "function_calls": _olmo_calls,
    **{column: _own_media(kind, column) for kind in KINDS for column in kind.columns},
}
