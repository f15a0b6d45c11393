"""The many ways of saving messages, brought to one form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampack.errors import InputError, Option, did_you_mean
from streampack.records.checks import as_text, quote
from streampack.records.shapes.calls import read_call
from streampack.records.shapes.content import Message, Pieces
from streampack.records.shapes.items import calls_in_text, items_of, messages_in
from streampack.records.shapes.leftovers import Leftovers
from streampack.records.shapes.parts import Parts, is_parts, take_flag
from streampack.records.shapes.values import JsonValues, as_flag, as_list, as_object, take

_CALLERS = ("function_call", "tool_call")  # these keep their calls in the place of text
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
CONTENT_KEYS = ("content", "value", "text", "parts")
_REPLY_KEYS = (*CONTENT_KEYS, "output", "result", "response")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_FOR_TEMPLATES = ("name", "tool_call_id", "id")


@dataclass(slots=True)
class Turn:
    message: Message
    flag: bool | None = None  # whether the record says that it is trained
    pieces: Pieces | None = None  # its content, if only some of that is trained
    is_context: bool = False  # it is part of a prompt
    parts: list[str] | None = None  # its content, if that came in several parts and a processor will read it

    @property
    def is_trainable(self) -> bool:
        return self.message["role"] == "assistant" and self.flag is not False and not self.is_context


@dataclass
class MessageReader:
    """Reads the messages of one record. Keys that mean nothing here go into `leftovers`."""

    values: JsonValues
    judge: Leftovers
    leftovers: dict[str, Any] = field(default_factory=dict)
    has_read: bool = False  # any list of messages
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
        """More than one where a user's message carries the replies of tools."""
        speaker = keys.pop("role")
        if type(speaker) is not str or speaker not in ROLES:
            speaker = as_text(speaker, "its role").strip().lower()
        if (role := ROLES.get(speaker)) is None:
            raise InputError(
                f"the role {quote(speaker)} is unknown.{did_you_mean(speaker, ROLES)} "
                "Use system, user, assistant or tool."
            )
        content = take(keys, _REPLY_KEYS if role == "tool" else CONTENT_KEYS)
        if type(content) is str and not keys and role != "tool" and speaker not in _CALLERS:
            self._last_role = role
            return [Turn({"role": role, "content": as_text(content, "its content")})]
        keys = {
            name: value
            for name, value in keys.items()
            if value is not None and not self.judge.is_ignored(f"messages.{name}")
        }
        if content is None and role == "assistant":
            content = keys.pop("refusal", None)
        if content is None and (role == "user" or (role == "system" and keys)):
            raise InputError(_no_content(given))
        parts = self._parts(speaker, role, content)
        flag, ranges = take_flag(keys), take(keys, ("train_detail", "training_detail"))
        if role != "assistant" and flag:
            self.values.notes.add(
                "a weight of 1 outside the assistant's turns has no effect; see "
                + Option("prepare.train_on", "all")
            )
        message: Message = {"role": role, "content": parts.text}
        if reasoning := as_text(take(keys, _REASONING_KEYS) or "", "its reasoning") + parts.reasoning:
            message["reasoning_content"] = reasoning
        self._add_calls(message, keys, parts)
        message.update(self.values.plain(keys))
        self.leftovers.update({f"messages.{name}": keys[name] for name in keys if name not in _FOR_TEMPLATES})
        pieces = parts.pieces if ranges is None else _ranged(parts.text, ranges)
        turns = [Turn(reply) for reply in parts.replies]
        if not turns or parts.text.strip() or len(message) > 2:
            turns.append(Turn(message, flag, None if all(trained for _, trained in pieces) else pieces))
            if self.values.takes_pictures and len(parts.pieces) > 1:
                turns[-1].parts = [text for text, _ in parts.pieces]
        for turn in turns:
            if turn.message["role"] == "tool":
                self._pair_with_call(turn.message)
            self._last_role = turn.message["role"]
        return turns

    def _parts(self, speaker: str, role: str, content: Any) -> Parts:
        parts = Parts(self.values, self.leftovers)
        if speaker in _CALLERS:
            parts.reasoning, parts.calls = calls_in_text(content)
        elif role == "tool" and isinstance(content, dict | list) and not _holds_parts(content):
            parts.pieces = [(self.values.text(content), True)]
        elif isinstance(content, list | np.ndarray):
            parts.read(content)
        elif content is not None:
            parts.pieces = [(as_text(content, "its content"), True)]
        return parts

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
    """Axolotl's `train_detail`: ranges of characters, both ends included. Only marked ones are trained."""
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
