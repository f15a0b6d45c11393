"""The many ways of saving messages, tool calls and tools, brought to one form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampack.errors import InputError, did_you_mean
from streampack.prepare.checks import (
    MAX_DEPTH,
    TOO_DEEP,
    as_text,
    is_missing,
    kind_of,
    parse_json,
    quote,
    with_plain_names,
)
from streampack.prepare.records.content import Message

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_NULLS_REMOVED = (
    "null keys that Arrow adds to tools and calls were removed; saved as JSON strings, these stay exact"
)
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class MessageReader:
    """Reads the messages and tools of one record.

    Arrow gives every object in a column the keys of all the others, set to null. `from_arrow` removes them.
    """

    notes: set[str]
    from_arrow: bool = False
    _open_calls: list[str] = field(default_factory=list)
    _call_count: int = 0

    def messages(self, value: Any, column: str) -> list[tuple[Message, bool]]:
        """Each message, and whether its weight lets it be trained."""
        result = []
        for number, item in enumerate(_as_list(value, quote(column)), 1):
            try:
                result.append(self._message(_as_object(item, "it")))
            except InputError as error:
                raise InputError(f"message {number} of {quote(column)}: {error}") from None
        return result

    def tools(self, value: Any) -> list[dict[str, Any]]:
        result = []
        for item in _as_list(value, "'tools'"):
            tool = self._plain(_as_object(item, "a tool"), schema=True)
            if "function" not in tool:  # the legacy form has no wrapper
                tool = {"type": "function", "function": tool}
            if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
                raise InputError(f"a tool has no 'name': {quote(item)}. Add one.")
            if isinstance(parameters := tool["function"].get("parameters"), str):
                tool["function"]["parameters"] = self._plain(parse_json(parameters, "'parameters'"))
            result.append(tool)
        return result

    def _message(self, given: Mapping[str, Any]) -> tuple[Message, bool]:
        rest = {name: value for name, value in with_plain_names(given).items() if not is_missing(value)}
        if (speaker := _take(rest, _ROLE_KEYS)) is None:
            raise InputError(f"it has no 'role'; its keys are {quote(list(given))}. Add or rename one.")
        speaker = as_text(speaker, "its role").strip().lower()
        if speaker not in _ROLES:
            raise InputError(
                f"the role {quote(speaker)} is unknown.{did_you_mean(speaker, _ROLES)} "
                "Use system, user, assistant or tool."
            )
        role, content, weight = _ROLES[speaker], _take(rest, _CONTENT_KEYS), _take(rest, _WEIGHT_KEYS)
        calls = _as_list(rest.pop("tool_calls"), "'tool_calls'") if "tool_calls" in rest else []
        reasoning = as_text(_take(rest, _REASONING_KEYS) or "", "its reasoning")
        bare_calls = [rest.pop("function_call")] if "function_call" in rest else []
        if speaker == "function_call":  # ShareGPT keeps the call in the place of the text
            call = parse_json(content, "the call") if isinstance(content, str) else content
            bare_calls, content = call if isinstance(call, list) else [call], ""
        elif role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
            content = json.dumps(self._plain(content), ensure_ascii=False)
        elif isinstance(content, list | np.ndarray):
            content, thought, part_calls = _read_parts(content)
            reasoning, bare_calls = reasoning + thought, bare_calls + part_calls
        if (calls or bare_calls) and role != "assistant":
            raise InputError(f"a {role} message has tool calls. Give it the role 'assistant'.")
        if content is None and role in ("user", "system") and (rest or role == "user"):
            raise InputError(f"it has no 'content'; its keys are {quote(list(given))}. Add or rename one.")
        message: Message = {
            "role": role,
            "content": as_text("" if content is None else content, "its content"),
        }
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls or bare_calls:
            self._open_calls.clear()
            message["tool_calls"] = [*map(self._call, calls), *map(self._bare_call, bare_calls)]
        elif role == "tool" and self._open_calls:
            message["tool_call_id"] = self._open_calls.pop(0)
        if rest:
            message.update(self._plain(rest))
        return message, self._is_trained(role, weight)

    def _is_trained(self, role: str, weight: Any) -> bool:
        if weight is not None and (not isinstance(weight, int | float | np.number) or weight not in (0, 1)):
            raise InputError(
                f"its weight is {quote(weight)}, but a loss mask holds only 0 or 1. Use one of them."
            )
        if role != "assistant" and weight:
            self.notes.add("a weight of 1 outside the assistant's turns has no effect; see --train-on all")
        return role == "assistant" and bool(weight != 0)

    def _call(self, value: Any) -> dict[str, Any]:
        call = with_plain_names(_as_object(value, "a tool call"))
        function = with_plain_names(_as_object(call.get("function") or call, "a tool call's 'function'"))
        if not isinstance(name := function.get("name"), str) or not name:
            raise InputError(f"a tool call has no 'name': {quote(value)}. Add one.")
        arguments = _take(function, ("arguments", "parameters", "args"))
        others = [
            key for key, item in function.items() if item and key not in ("name", "id", "type", "index")
        ]
        if arguments is None and others:
            raise InputError(
                f"the call of {quote(name)} has {quote(others[0])} but no 'arguments'. Rename it."
            )
        what = f"'arguments' in the call of {quote(name)}"
        if isinstance(arguments, str):  # Arrow cannot have touched the nulls inside a string
            arguments = _as_object(arguments.strip() or "{}", what)
            as_text(json.dumps(arguments, ensure_ascii=False), what)
        else:
            arguments = self._plain(_as_object({} if arguments is None else arguments, what))
        head = {} if is_missing(call.get("id")) else {"id": as_text(call["id"], "a call's id")}
        return {
            **head,
            "type": "function",
            "function": {"name": as_text(name, "a name"), "arguments": arguments},
        }

    def _bare_call(self, value: Any) -> dict[str, Any]:
        """A call from a format without ids, given one: some templates pair calls and replies by id."""
        self._call_count += 1
        call = {"id": f"call{self._call_count:05d}", **self._call(value)}
        self._open_calls.append(call["id"])
        return call

    def _plain(self, value: Any, *, schema: bool = False, depth: int = 0) -> Any:
        """A copy in JSON's types. In a schema, a null means something only as a `default` or a `const`."""
        if isinstance(value, str):
            return as_text(value, "a string")
        if depth > MAX_DEPTH:
            raise InputError(TOO_DEEP)
        if isinstance(value, Mapping):
            result = {}
            for name, item in value.items():
                if item is None and (self.from_arrow or (schema and name not in ("default", "const"))):
                    self.notes.add(_NULLS_REMOVED)
                else:
                    result[as_text(name, "a key")] = self._plain(item, schema=schema, depth=depth + 1)
            if (
                schema
                and isinstance(value.get("properties"), Mapping)
                and isinstance(result.get("required"), list)
            ):
                _restore_order(result, merged=len(result["properties"]) < len(value["properties"]))
            return result
        if isinstance(value, list | tuple | np.ndarray):
            return [self._plain(item, schema=schema, depth=depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, np.generic):
            return value.item()
        raise InputError(f"{quote(value)} is not a JSON value. Save tools and arguments as JSON strings.")


def _restore_order(schema: dict[str, Any], *, merged: bool) -> None:
    """Arrow's merging loses the order of parameters. Its best trace is `required`, which is a list."""
    if merged:
        properties = schema["properties"]
        first = {
            name: properties[name]
            for name in schema["required"]
            if isinstance(name, str) and name in properties
        }
        schema["properties"] = first | properties


def _take(mapping: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of the names that has a value."""
    for name in names:
        if mapping.get(name) is not None:
            return mapping.pop(name)
    return None


def _as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else []
    if isinstance(value, Mapping):
        return [value]
    if not isinstance(value, list | tuple | np.ndarray):
        raise InputError(f"{what} must be a list, but is {kind_of(value)}. Save it as one.")
    return list(value)


def _as_object(value: Any, what: str) -> Mapping[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, what)
    if not isinstance(value, dict | Mapping):
        raise InputError(f"{what} must be a JSON object, but is {quote(value)}. Save it as one.")
    return value


def _is_parts(content: Any) -> bool:
    """Whether a tool's reply is typed parts, rather than data that happens to be a list."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, "image") for part in content)
    )


def _read_parts(parts: Any) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the calls in a list of typed parts."""
    text, reasoning, calls = "", "", []
    for item in parts:
        part = (
            {"text": item} if isinstance(item, str) else with_plain_names(_as_object(item, "a content part"))
        )
        kind = str(part.get("type") or "text").lower()
        value = _take(part, ("text", "value", "content", "thinking"))
        if kind in _TEXT_PARTS:
            text += as_text(value, "a text part")
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value, "a reasoning part")
        elif kind == "tool_call":
            calls.append(value)
        else:
            raise InputError(
                f"it has a content part of type {quote(kind)}, and only text can be tokenised here. "
                "Run the model's processor yourself and write its input_ids."
            )
    return text, reasoning, calls
