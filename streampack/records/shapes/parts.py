"""A message's content as typed parts: OpenAI's, Anthropic's, Bedrock's and Gemini's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from streampack.errors import InputError, Option
from streampack.media.kind import MediaKind
from streampack.media.kinds import KINDS, plurals
from streampack.records.checks import as_text, listed, parse_json, quote
from streampack.records.shapes.content import Message, Pieces
from streampack.records.shapes.media_items import Beside
from streampack.records.shapes.reasoning import ENCRYPTED
from streampack.records.shapes.unused_keys import is_empty
from streampack.records.shapes.values import JsonValues, as_flag, as_list, as_object, filled, take

_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_PART_TYPES = {
    kind: (
        kind.record_name,
        f"{kind.record_name}_url",
        f"input_{kind.record_name}",
        "inline_data",
        "file_data",
    )
    for kind in KINDS
}
_MEDIA = (*(name for names in _PART_TYPES.values() for name in names), "document")
# Bedrock and Gemini give a part no type: its one key says what it is.
_UNTYPED = (
    "tool_use",
    "function_call",
    "tool_result",
    "function_response",
    "reasoning_content",
    "json",
    *_MEDIA,
)
_SAVED_MEDIA = re.compile(rf"""\s*[\[{{].*?"type"\s*:\s*"({"|".join(_MEDIA)})\"""", re.DOTALL)
_ENCODED = re.compile(r"data:\w+/|[A-Za-z0-9+/]{64}[A-Za-z0-9+/=\s]*\Z")
_WEIGHT_KEYS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
_FLAG_KEYS = frozenset((*_WEIGHT_KEYS, "masked"))


def take_flag(keys: dict[str, Any]) -> bool | None:
    """Remove the keys that say whether a message or a part is trained. None if there is none."""
    if _FLAG_KEYS.isdisjoint(keys):
        return None
    trained = True
    for name in sorted(_FLAG_KEYS & keys.keys()):
        if (flag := as_flag(value := keys.pop(name))) is None:
            raise InputError(
                f"its {name} is {quote(value)}, but a loss mask holds only 0 or 1. Use one of them; for "
                "another factor, give the whole message a number as its loss_weight."
            )
        trained &= flag != (name == "masked")
    return trained


def is_parts(content: Any) -> bool:
    """Whether a tool's reply is parts, rather than data that happens to be a list."""

    def is_part(item: Any) -> bool:
        return isinstance(item, dict) and item.get("type") in (*_TEXT, *_MEDIA, "tool_result")

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _has_bytes(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_has_bytes(value.get(key)) for kind in KINDS for key in kind.source_keys)
    return isinstance(value, bytes) or (isinstance(value, str) and _ENCODED.match(value) is not None)


def add_unused(unused: dict[str, Any], path: str, keys: Mapping[str, Any]) -> None:
    """Of the values that one key has in several messages, the longest is judged, since it says most."""
    for name, value in keys.items():
        key = f"{path}.{name}"
        if key not in unused or _weight(value) >= _weight(unused[key]):
            unused[key] = value


def _weight(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_weight, value.values() if isinstance(value, Mapping) else value))
    return 1 if value else 2  # a no may be a verdict, which a later yes must not hide


def _media_kind(part_type: str, value: Any) -> MediaKind | None:
    """Gemini gives all media one type of part, so a MIME type counts too."""
    for kind, part_types in _PART_TYPES.items():
        if part_type in part_types:
            keys, start = filled(value) if isinstance(value, Mapping) else {}, f"{kind.record_name}/"
            if str(take(keys, ("mime_type", "mimetype")) or start).startswith(start):
                return kind
    return None


@dataclass
class Parts:
    """What the parts of one message hold. Keys that mean nothing here go into `unused`."""

    values: JsonValues
    unused: dict[str, Any]
    pieces: Pieces = field(default_factory=list)
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)

    def read(self, items: Any) -> "Parts":
        for item in as_list(items, "its content"):
            part = {"text": item} if isinstance(item, str) else filled(as_object(item, "a content part"))
            self._read_part(part)
            if part:
                add_unused(self.unused, "messages.content", part)
        return self

    def read_embedded(self, content: Any, role: str) -> bool:
        """Read parts that hold media and lie where text is expected. False if the content is not that.

        They may be saved as a string of JSON, or be the `content` of a tool's reply, as in MCP.
        """
        is_saved = isinstance(content, str)
        if is_saved:
            if role not in ("user", "tool") or not _SAVED_MEDIA.match(content):
                return False
            try:
                content = parse_json(content, "its content")
            except InputError:
                return False
        around = filled(content) if role == "tool" and isinstance(content, Mapping) else {"content": content}
        if not is_parts(items := around.pop("content", None)):
            return False
        # An address alone may be data, such as a search's result, or JSON that the user asks about.
        takes_addresses = role == "user" and self.values.takes_media
        media = [part for part in items if part["type"] in _MEDIA]
        if not any(takes_addresses or _has_bytes(part) for part in media):
            return False
        self.read(items)
        add_unused(self.unused, "messages.content", around)
        return True

    def _read_part(self, part: dict[str, Any]) -> None:
        """Removes the keys that it uses."""
        untyped = next((name for name in _UNTYPED if name in part), None)
        kind, trained = str(part.pop("type", untyped or "text")).lower(), take_flag(part) is not False
        if kind in _TEXT and not part.pop("thought", False):
            if (text := take(part, ("text", "value", "content", "refusal"))) is not None:
                self.pieces.append((as_text(text, "a text part"), trained))
            elif part.keys() != {"cachepoint"}:
                fix = (
                    f"; its keys are {listed(part)}. Add or rename one"
                    if part
                    else ". Add it, or remove the part"
                )
                raise InputError(f"a content part has no 'text'{fix}.")
            return
        if not trained:
            raise InputError(
                f"a part of type {quote(kind)} is marked as not trained, and only text can be. Mark its "
                "whole message."
            )
        if kind in (*_TEXT, "reasoning", "thinking"):
            self.reasoning += as_text(
                take(part, ("text", "value", "content", "thinking")), "a reasoning part"
            )
        elif kind == "reasoning_content":
            inner = filled(as_object(part.pop(kind, {}), "'reasoningContent'")).get("reasoning_text", {})
            self.reasoning += as_text(as_object(inner, "'reasoningText'").get("text", ""), "a reasoning part")
        elif kind == "redacted_thinking":
            part.clear()
            self.values.notes.add(ENCRYPTED)
        elif kind in ("tool_call", "tool_use", "function_call"):
            inner = take(part, (kind, "text", "value", "content"))
            self.calls.append(dict(part) if inner is None else inner)
            if inner is None:
                part.clear()
        elif kind in ("tool_result", "function_response"):
            self._read_reply(filled(as_object(part.pop(kind), quote(kind))) if kind in part else part)
        elif media_kind := _media_kind(kind, part.get(kind)):
            if not self.values.takes_media:
                raise InputError(
                    f"it has a content part of type {quote(kind)}. To write {media_kind.plural}, name the "
                    "model with " + Option("prepare.processor") + ", in place of a tokenizer."
                )
            self._read_media(part, media_kind)
        elif kind == "json":
            self.pieces.append((self.values.text(part.pop(kind, None)), True))
        else:
            raise InputError(
                f"it has a content part of type {quote(kind)}, and only text and {plurals(KINDS)} can be "
                "written. Turn it into text, or remove it."
            )

    def _read_media(self, part: dict[str, Any], kind: MediaKind) -> None:
        source = {name: part.pop(name) for name in kind.source_keys if not is_empty(part.get(name, ""))}
        if not source and not is_empty(part.get("value", "")):  # LLaMA-Factory's
            source = {"source": part.pop("value")}
        index = part.pop("index") if type(part.get("index")) is int else None
        options = {name: part.pop(name) for name in kind.option_keys if name in part}
        given = source | options if source else Beside(index, options) if options else index
        self.pieces.append((self.values.mark(kind, given), True))
        if isinstance(inner := source.get(f"{kind.record_name}_url"), Mapping):
            part |= {
                name: value for name, value in filled(inner).items() if name not in ("url", *kind.option_keys)
            }

    def _read_reply(self, reply: dict[str, Any]) -> None:
        content = take(reply, ("content", "response", "output"))
        inner = Parts(self.values, self.unused)
        if isinstance(content, list):
            inner.read(content)
        elif content is not None and not inner.read_embedded(content, "tool"):
            text = self.values.text(content) if isinstance(content, Mapping) else content
            inner.pieces.append((as_text(text, "a tool's reply"), True))
        inner.read(reply.pop("parts", []))  # Gemini's, for media
        message: Message = {"role": "tool", "content": inner.text}
        if (call := take(reply, ("tool_use_id", "id"))) is not None:
            message["tool_call_id"] = as_text(call, "a call's id")
        if "name" in reply:
            message["name"] = as_text(reply.pop("name"), "a name")
        self.replies.append(message)
        add_unused(self.unused, "messages.content", reply)
