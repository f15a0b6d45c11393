"""The many ways of saving messages, tools and calls, brought to one form and made a conversation."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampack.errors import InputError, Option, did_you_mean
from streampack.records.checks import as_text, is_missing, parse_json, quote, with_plain_names
from streampack.records.shapes.content import Conversation, Message, Pieces
from streampack.records.shapes.dialects import DIALECTS, OpenMessage
from streampack.records.shapes.items import calls_in_text, items_of, messages_in
from streampack.records.shapes.parts import Parts, add_unused, is_parts, take_flag
from streampack.records.shapes.reasoning import REASONING_KEYS, add_reasoning, take_reasoning
from streampack.records.shapes.unused_keys import UnusedKeys
from streampack.records.shapes.values import JsonValues, as_flag, as_list, as_object, filled, snake_name, take
from streampack.records.shapes.weights import take_message_weight

_CALLERS = ("function_call", "tool_call")  # these keep their calls in the place of text
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("ipython", "environment"), "tool"),
}
CONTENT_KEYS = ("content", "value", "text", "parts")
_REPLY_KEYS = (*CONTENT_KEYS, "output", "result", "response")
_FOR_TEMPLATES = ("name", "tool_call_id", "id")


@dataclass(slots=True)
class Turn:
    message: Message
    flag: bool | None = None  # whether it is to be trained, if that has been said
    pieces: Pieces | None = None  # its content, if only some of that is trained
    is_context: bool = False  # it is part of a prompt
    parts: list[str] | None = None  # its content, if that came in several parts and a processor will read it
    weight: float = 1.0  # of its tokens' losses

    @property
    def is_trainable(self) -> bool:
        return self.message["role"] == "assistant" and self.flag is not False


@dataclass
class MessageReader:
    """Reads the messages of one record. Keys that mean nothing here go into `unused`."""

    values: JsonValues
    unused_keys: UnusedKeys
    unused: dict[str, Any] = field(default_factory=dict)
    has_read: bool = False  # any list of messages
    tools: list[Any] = field(default_factory=list)  # those that messages define, as they were given
    _open_calls: list[str] = field(default_factory=list)
    _call_count: int = 0
    _last_role: str = ""

    def messages(self, value: Any, column: str) -> list[Turn]:
        turns: list[Turn] = []
        for number, item in enumerate(items_of(value, column), 1):
            try:
                for keys in messages_in(item):
                    turns += self._turns(keys, item)
            except InputError as error:
                raise InputError(f"message {number} of {quote(column)}: " + str(error)) from None
        self.has_read |= bool(turns)
        return turns

    def _turns(self, keys: dict[str, Any], given: Any) -> list[Turn]:
        """Return a message's turns. There are several where a user's message carries the replies of tools."""
        speaker = keys.pop("role")
        if type(speaker) is not str or speaker not in ROLES:
            speaker = as_text(speaker, "its role").strip().lower()
        if (role := ROLES.get(speaker)) is None:
            raise InputError(
                f"the role {quote(speaker)} is unknown.{did_you_mean(speaker, ROLES)} "
                "Use system, user, assistant or tool."
            )
        content = take(keys, _REPLY_KEYS if role == "tool" else CONTENT_KEYS)
        is_text = type(content) is str and content[:1] != "["
        if is_text and not keys and role != "tool" and speaker not in _CALLERS:
            self._last_role = role
            return [Turn({"role": role, "content": as_text(content, "its content")})]
        keys = {
            name: value
            for name, value in keys.items()
            if value is not None and not self.unused_keys.is_ignored(f"messages.{name}")
        }
        if content is None and role == "assistant":
            content = keys.pop("refusal", None)
        if content is None and (role == "user" or (role == "system" and keys.keys() - {"functions"})):
            raise InputError(_no_content(given))
        parts = self._parts(speaker, role, content)
        if not DIALECTS.keys().isdisjoint(keys):
            opened = OpenMessage(role, keys, parts)
            for name, read in DIALECTS.items():
                if name in keys:
                    read(opened)
            self.tools += [tool for tool in opened.tools if tool not in self.tools]
        weight = take_message_weight(keys, role)
        flag, ranges = take_flag(keys), take(keys, ("train_detail", "training_detail"))
        if role != "assistant" and flag:
            self.values.notes.add(
                "a weight of 1 outside the assistant's turns has no effect; see "
                + Option("prepare.train_on", "all")
            )
        message: Message = {"role": role, "content": parts.text}
        self._add_reasoning(message, keys, parts)
        self._add_calls(message, keys, parts)
        message.update(self.values.plain(keys))
        add_unused(self.unused, "messages", {name: keys[name] for name in keys if name not in _FOR_TEMPLATES})
        pieces = parts.pieces if ranges is None else _ranged(parts.text, ranges)
        turns = [Turn(reply) for reply in parts.replies]
        if not turns or parts.text.strip() or len(message) > 2:
            turns.append(Turn(message, flag, None if all(trained for _, trained in pieces) else pieces))
            turns[-1].weight = weight
            if self.values.takes_media and len(parts.pieces) > 1:
                turns[-1].parts = [text for text, _ in parts.pieces]
        for turn in turns:
            if turn.message["role"] == "tool":
                self._pair_with_call(turn.message)
            self._last_role = turn.message["role"]
        return turns

    def _parts(self, speaker: str, role: str, content: Any) -> Parts:
        parts = Parts(self.values, self.unused)
        if speaker in _CALLERS:
            parts.reasoning, parts.calls = calls_in_text(content)
        elif isinstance(content, str | dict) and parts.read_embedded(content, role):
            pass
        elif role == "tool" and isinstance(content, dict | list) and not _holds_parts(content):
            parts.pieces = [(self.values.text(content), True)]
        elif isinstance(content, list | np.ndarray):
            parts.read(content)
        elif content is not None:
            parts.pieces = [(as_text(content, "its content"), True)]
        return parts

    def _add_reasoning(self, message: Message, keys: dict[str, Any], parts: Parts) -> None:
        source = next((name for name in REASONING_KEYS if name in keys), "content")
        reasoning = take_reasoning(keys, self.values.notes)
        if reasoning := reasoning + ("" if parts.reasoning in reasoning else parts.reasoning):
            add_reasoning(message, reasoning, f"messages.{source}")
            extra = len(parts.text) - len(message["content"])  # an empty <think> block has gone
            for at, (text, trained) in enumerate(parts.pieces):
                parts.pieces[at], extra = (text[extra:], trained), max(extra - len(text), 0)

    def _add_calls(self, message: Message, keys: dict[str, Any], parts: Parts) -> None:
        calls = as_list(keys.pop("tool_calls"), "'tool_calls'") if "tool_calls" in keys else []
        bare_calls = ([keys.pop("function_call")] if "function_call" in keys else []) + parts.calls
        if not calls and not bare_calls:
            return
        if message["role"] != "assistant":
            raise InputError(f"a {message['role']} message has tool calls. Give it the role 'assistant'.")
        if self._last_role != "assistant":
            self._open_calls.clear()
        message["tool_calls"] = [read_call(call, self.values) for call in calls]
        for bare in bare_calls:  # its format may have no ids, and some templates pair calls and replies by id
            self._call_count += 1
            message["tool_calls"].append(
                call := {"id": f"call{self._call_count:05d}", **read_call(bare, self.values)}
            )
            self._open_calls.append(call["id"])

    def _pair_with_call(self, reply: Message) -> None:
        if reply.get("tool_call_id") in self._open_calls:
            self._open_calls.remove(reply["tool_call_id"])
        elif self._open_calls:
            reply.setdefault("tool_call_id", self._open_calls.pop(0))


def _holds_parts(content: Any) -> bool:
    is_gemini = isinstance(content, list) and any(
        isinstance(part, dict) and (part.get("functionResponse") or part.get("function_response"))
        for part in content
    )
    return is_gemini or is_parts(content)


def _no_content(given: Any) -> str:
    names = list(given) if hasattr(given, "keys") else []
    if null := [name for name in names if given[name] is None or given[name] != given[name]]:
        name = next((name for name in null if str(name).lower() in CONTENT_KEYS), None)
        if name is not None or not any(str(name).lower() in ("role", "from") for name in names):
            return f"its {quote(name or null[0])} is null. Fill it, or remove the record."
    return f"it has no 'content'; its keys are {quote(names)}. Add or rename one."


def _ranged(text: str, ranges: Any) -> Pieces:
    """Read Axolotl's `train_detail`: ranges of characters, both ends included.

    Only marked ones are trained.
    """
    pieces, start = [], 0
    for item in as_list(ranges, "'train_detail'"):
        item = as_object(item, "an entry of 'train_detail'")
        first, last, trained = item.get("begin_offset"), item.get("end_offset"), as_flag(item.get("train"))
        if (
            type(first) is not int
            or type(last) is not int
            or trained is None
            or not start <= first <= last <= len(text)
        ):
            raise InputError(
                f"its 'train_detail' has {quote(dict(item))}. Give each range a 'train', and a "
                f"'begin_offset' and an 'end_offset' that rise and lie within the {len(text)} characters."
            )
        pieces += [(text[start:first], False), (text[first : last + 1], trained)]
        start = last + 1
    return [piece for piece in [*pieces, (text[start:], False)] if piece[0]] if pieces else [(text, True)]


_CALL_KEYS = ("name", "id", "type", "index", "call_id", "tool_use_id", "status")
_SCHEMA_KEYS = ("input_schema", "parametersjsonschema", "parameters_json_schema")


def read_tools(value: Any, values: JsonValues) -> list[dict[str, Any]]:
    tools = []
    for item in as_list(value, "'tools'"):
        given = as_object(item, "a tool")
        named = filled(given)
        if "function_declarations" in named:  # Gemini
            tools += read_tools(named["function_declarations"], values)
        elif named.keys() != {"cachepoint"}:
            tools.append(_tool(values.plain(named.get("tool_spec", given), schema=True), values))
    return tools


def _tool(tool: dict[str, Any], values: JsonValues) -> dict[str, Any]:
    if "function" not in tool:  # only Chat Completions has the wrapper
        bare = {"parameters" if snake_name(key) in _SCHEMA_KEYS else key: item for key, item in tool.items()}
        if bare.get("type") in ("function", "custom"):
            del bare["type"]
        bare.pop("cache_control", None)
        if isinstance(schema := bare.get("parameters"), dict) and schema.keys() == {"json"}:  # Bedrock
            bare["parameters"] = schema["json"]
        tool = {"type": "function", "function": bare}
    function = tool["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool has no 'name': {quote(function)}. Add one.")
    if isinstance(parameters := function.get("parameters"), str):
        function["parameters"] = values.plain(parse_json(parameters, "'parameters'"))
    return tool


def read_call(value: Any, values: JsonValues) -> dict[str, Any]:
    call = with_plain_names(as_object(value, "a tool call"))
    function = filled(as_object(call.get("function") or call, "a tool call's 'function'"))
    if not isinstance(name := function.get("name"), str) or not name:
        raise InputError(f"a tool call has no 'name': {quote(value)}. Add one.")
    arguments = take(function, ("arguments", "parameters", "args", "input"))
    others = [key for key, item in function.items() if item and key not in _CALL_KEYS]
    if arguments is None and others:
        raise InputError(f"the call of {quote(name)} has {quote(others[0])} but no 'arguments'. Rename it.")
    what = f"'arguments' in the call of {quote(name)}"
    if isinstance(arguments, str):  # Arrow cannot have touched the nulls inside a string
        arguments = as_object(arguments.strip() or "{}", what)
        as_text(json.dumps(arguments, ensure_ascii=False), what)
    else:
        arguments = values.plain(as_object({} if arguments is None else arguments, what))
    own_id = take(function, ("call_id", "tool_use_id")) or call.get("id")
    head = {} if is_missing(own_id) else {"id": as_text(own_id, "a call's id")}
    return {**head, "type": "function", "function": {"name": as_text(name, "a name"), "arguments": arguments}}


_JOINABLE_KEYS = {"role", "content", "reasoning_content", "tool_calls", "id", "status"}


def make_conversation(turns: list[Turn], tools: list[Any], train_on: str, notes: set[str]) -> Conversation:
    if not turns:
        raise InputError("it has no messages. Remove the record.")
    turns = _joined(turns, notes)
    messages = [turn.message for turn in turns]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    trained = [_is_trained(turn) for turn in turns]
    if train_on == "last":
        trained = [flag and index == answers[-1] for index, flag in enumerate(trained)]
    if train_on == "none":
        trained = [False] * len(turns)
    elif not any(trained) and train_on != "all":
        if not answers:
            raise InputError(
                "it has no assistant turn, so nothing would be trained. Remove the record, or use "
                + Option("prepare.train_on", "all")
                + "; for prompts to sample from, "
                + Option("prepare.train_on", "none")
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
    weights = {index: turn.weight for index, turn in enumerate(turns) if turn.weight != 1}
    return Conversation(
        messages,
        trained,
        tools,
        train_on == "all",
        pieces=pieces,
        parts=parts,
        is_prompt=train_on == "none",
        weights=weights,
    )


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
    return {name: value for name, value in message.items() if name not in _JOINABLE_KEYS}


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
    if first.is_trainable and second.is_trainable and first.weight != second.weight:
        raise InputError(
            "two adjacent assistant messages are one turn, but they have different weights. Give both the "
            "same, or put a reply between them."
        )
    if "tool_calls" in one and other["content"].strip():
        notes.add("an assistant's text that followed its calls was put before them")
    # A prompt's last message is a prefill, which the answer continues. Two finished messages are paragraphs.
    is_new_paragraph = (
        not first.is_context and one["content"].endswith(tuple(".!?:")) and re.match(r"\S", other["content"])
    )
    pieces = [*_pieces(first), ("\n\n" if is_new_paragraph else "", second.is_trainable), *_pieces(second)]
    message = one | other | {"content": "".join(text for text, _ in pieces)}
    if reasoning := [each["reasoning_content"] for each in (one, other) if "reasoning_content" in each]:
        message["reasoning_content"] = "\n\n".join(reasoning)
    if calls := one.get("tool_calls", []) + other.get("tool_calls", []):
        message["tool_calls"] = calls
    pieces = [piece for piece in pieces if piece[0]]
    is_trainable = first.is_trainable or second.is_trainable
    weight = (first if first.is_trainable else second).weight
    return Turn(
        message, is_trainable, None if all(trained for _, trained in pieces) else pieces, weight=weight
    )


def _pieces(turn: Turn) -> Pieces:
    return (turn.is_trainable and turn.pieces) or [(turn.message["content"], turn.is_trainable)]
