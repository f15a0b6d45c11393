"""Render conversations with a model's chat template, in the forms that this template wants."""

import contextlib
import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from streampack.errors import ConfigError, InputError, Option, require
from streampack.media.kind import MediaKind
from streampack.records.shapes.content import ANY_MARK, Conversation, Message

Span = tuple[int, int]

_PINNED_DATE = datetime.date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")

# A made-up exchange that shows how a template behaves. No template holds these words.
ASKED, SAID, ARGUMENT, RESULT = "Zqasked", "Zqsaid", "Zqargument", "Zqresult"
_FIRST, _SECOND, _NAME = "Zqfirst", "Zqsecond", "Zqname"
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": SAID}
REASONED: Message = {**ANSWER, "reasoning_content": "Zqthought"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "call00001",
            "type": "function",
            "function": {"name": "zqtool", "arguments": {"zqkey": ARGUMENT}},
        }
    ],
}
REPLY: Message = {"role": "tool", "content": RESULT, "tool_call_id": "call00001", "name": "zqtool"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "zqtool",
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {"zqkey": {"type": "string", "description": "A key."}},
                "required": ["zqkey"],
            },
        },
    }
]


class MediaMarker(NamedTuple):
    """What a model's text has for one kind of media until the processor expands it."""

    kind: MediaKind
    token: str
    before: str
    after: str

    def spelt(self, text: str) -> str:
        """Return the text with this kind's marks spelt out, for where no template takes parts."""
        return text.replace(self.kind.mark, self.before + self.token + self.after)

    def in_text(self, token: str) -> InputError:
        kind = self.kind
        return InputError(
            f"its text holds {token}, which the model would take for a {kind.noun}. Mark {kind.plural} with "
            f"<{kind.record_name}>, or remove such tokens with "
            + Option("prepare.special_text", "strip")
            + "."
        )

    def check_count(self, markers: int, items: int) -> None:
        if markers > items:
            raise self.in_text(self.token)
        if markers < items:
            raise InputError(
                f"the chat template shows {markers} of its {items} {self.kind.plural}. Move them to the "
                "user's messages, or pass another " + Option("prepare.chat_template") + "."
            )

    def find(self, text: str) -> list[Span]:
        before, token, after = map(re.escape, (self.before, self.token, self.after))
        return [match.span() for match in re.finditer(f"(?:{before})?{token}(?:{after})?", text)]


class PartJoiner(NamedTuple):
    """What a template does where two text parts of a message meet."""

    separator: str = ""
    trims: bool = False


class ChatTemplate:
    """Renders as `apply_chat_template` does, with the date pinned so that every run gives the same text."""

    def __init__(self, source: str, variables: Mapping[str, Any], media: Sequence[MediaMarker] = ()) -> None:
        self.media = media
        self.source = _TODAY.sub(lambda match: json.dumps(_PINNED_DATE.strftime(match[2])), source)
        self.variables = dict(variables)
        self._used = {name: value for name, value in variables.items() if name in source}  # each costs time
        self.has_markers = _MARKER.search(source) is not None
        self._joints: dict[str, PartJoiner] = {}

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), *, prompt: bool = False) -> str:
        """Return the text of the chat. With `prompt` it ends in the opening of a new assistant turn."""
        return self._run(self._adapted(messages), tools, prompt=prompt)[0]

    def render_marked(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[str, list[Span]]:
        """Return the text, and the spans inside the template's generation markers, if it has any."""
        return self._run(self._adapted(messages), tools, markers=self.has_markers)

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        typed = self._typed_parts
        if self.media:
            messages = list(map(self._with_media, messages))
        if key := self._reasoning_key:
            messages = [
                {**each, key: each["reasoning_content"]} if "reasoning_content" in each else each
                for each in messages
            ]
        return [
            _adapt(message, typed, *self._call_form) if "tool_calls" in message else _adapt(message, typed)
            for message in messages
        ]

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The key in which the template looks for reasoning, if that is not `reasoning_content`."""
        thought = REASONED["reasoning_content"]
        for key in ("reasoning_content", "thinking", "reasoning", "thought"):
            chat = [_adapt(message, self._typed_parts) for message in (QUESTION, {**ANSWER, key: thought})]
            with contextlib.suppress(InputError):
                if thought in self._run(chat, ())[0]:
                    return None if key == "reasoning_content" else key
        return None

    def _with_media(self, message: Message) -> Message:
        content = message["content"]
        if not (isinstance(content, str) and ANY_MARK.search(content)):
            return message
        for marker in self.media:
            content = content if marker.kind.mark in self.part_types else marker.spelt(content)
        return {**message, "content": _as_parts(content, self.part_types) if self.part_types else content}

    @cached_property
    def part_types(self) -> dict[str, str]:
        """By their marks, the types of the parts of media that the template shows."""
        shown: dict[str, str] = {}
        for marker in self.media:
            types = {marker.kind.mark: marker.kind.record_name}
            question = {**QUESTION, "content": _as_parts(marker.kind.mark + ASKED, types)}
            with contextlib.suppress(InputError):
                text, _ = self._run([question, _adapt(ANSWER, self._typed_parts)], ())
                shown |= types if marker.token in text and ASKED in text else {}
        return shown

    @cached_property
    def roles_with_names(self) -> set[str]:
        """The roles for which the template shows a message's `name`."""
        chats = {role: [{**QUESTION, "role": role}, QUESTION, ANSWER] for role in ("system", "developer")}
        chats |= {role: [QUESTION, ANSWER] for role in ("user", "assistant")}
        return {
            role
            for role, chat in chats.items()
            if self._shows(_NAME, [each | {"name": _NAME} if each["role"] == role else each for each in chat])
        }

    def _shows(self, word: str, chat: list[Message]) -> bool:
        try:
            return word in self.render(chat)
        except InputError:
            return False

    def joint(self, role: str) -> PartJoiner:
        """Return how two parts of this role's message are joined; the default if the template drops one."""
        if role not in self._joints:
            tight, spaced = (self._between_parts(role, space) for space in ("", " "))
            self._joints[role] = PartJoiner() if tight is None else PartJoiner(tight, spaced == tight)
        return self._joints[role]

    def _between_parts(self, role: str, space: str) -> str | None:
        parts = [{"type": "text", "text": text} for text in (_FIRST + space, space + _SECOND)]
        chat = {"system": [{"role": role}, QUESTION], "tool": [QUESTION, CALL, REPLY]}.get(
            role, [QUESTION, ANSWER]
        )
        try:
            text = self.render([each | {"content": parts} if each["role"] == role else each for each in chat])
        except InputError:
            return None
        match = re.search(f"{_FIRST}(.*){_SECOND}", text, re.DOTALL)
        return match[1] if match and "text" not in match[1] else None  # some print the list itself

    @cached_property
    def _typed_parts(self) -> bool:
        """Whether content must be a list of typed parts, as some vision models' templates demand."""
        if re.search(r"strftime_now\s*\(", self.source):
            raise ConfigError(
                "The chat template computes today's date in a way that cannot be pinned. "
                "Put a fixed date in a copy of it, and pass that with "
                + Option("prepare.chat_template")
                + "."
            )
        faults = []
        for typed_parts in (False, True):
            try:
                text, _ = self._run([_adapt(message, typed_parts) for message in (QUESTION, ANSWER)], ())
            except InputError as error:
                faults.append(f" It fails with: {error.__cause__}.")
                continue
            if ASKED in text and SAID in text:
                return typed_parts
        raise ConfigError(
            f"The chat template does not render a question and its answer.{''.join(faults[:1])} "
            "Pass a working one with " + Option("prepare.chat_template") + "."
        )

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether arguments go in as a JSON string, and whether empty content is left out."""
        working = []
        for as_string, omit_empty in product((False, True), repeat=2):
            chat = [_adapt(message, self._typed_parts, as_string, omit_empty) for message in (QUESTION, CALL)]
            with contextlib.suppress(InputError):
                text, _ = self._run(chat, TOOLS)
                if ARGUMENT in text and f'\\"{ARGUMENT}' not in text and "{'zqkey'" not in text:
                    working.append((as_string, len(text), omit_empty))  # shorter: no block for empty content
        # If no form shows the call, the check of each record reports that.
        as_string, _, omit_empty = min(working, default=(False, 0, False))
        return as_string, omit_empty

    @cached_property
    def _renderer(self) -> Callable[..., Any]:
        require("jinja2", "hf")
        return require("transformers.utils.chat_template_utils", "hf").render_jinja_template

    def _run(
        self, messages: list[Message], tools: Sequence[Any], *, prompt: bool = False, markers: bool = False
    ) -> tuple[str, list[Span]]:
        render = self._renderer
        try:
            texts, spans = render(
                conversations=[messages],
                tools=list(tools) or None,
                chat_template=self.source,
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=markers,
                **self._used,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"the chat template refuses it: {str(error)[:300]!r}. "
                "Mend the record, or pass another " + Option("prepare.chat_template") + "."
            ) from error
        return texts[0], spans[0] if markers else []


def _adapt(message: Message, typed_parts: bool, as_string: bool = False, omit_empty: bool = False) -> Message:
    if not (typed_parts or as_string or omit_empty):
        return message
    message = dict(message)
    if omit_empty and not message["content"]:
        del message["content"]
    elif typed_parts and isinstance(message["content"], str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    if as_string and "tool_calls" in message:
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message


def _as_parts(content: str, types: Mapping[str, str]) -> list[dict[str, str]]:
    """Some templates know a part of media by its type, and others, such as Qwen2-Audio's, by its key."""
    return [
        {"type": types[piece], types[piece]: ""} if piece in types else {"type": "text", "text": piece}
        for piece in filter(None, ANY_MARK.split(content))
    ]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def spaced_for(template: ChatTemplate, chat: Conversation) -> Conversation:
    """Each message stays one string, which the template renders as it would have rendered the parts."""

    def content(index: int, message: Message) -> str:
        text: str = message["content"]
        if not template.part_types:
            return chat.with_breaks.get(index, text)
        if parts := chat.parts.get(index):  # other columns of the record may have added text around them
            return text.replace("".join(parts), _joined(parts, template.joint(message["role"])), 1)
        return text

    return replace(
        chat, messages=[each | {"content": content(at, each)} for at, each in enumerate(chat.messages)]
    )


def _joined(parts: list[str], joint: PartJoiner) -> str:
    text = parts[0]
    for part in parts[1:]:
        if ANY_MARK.search(text[-1:] + part[:1]):  # the template is given these as separate parts
            text += part
        elif joint.trims:
            text = text.rstrip() + joint.separator + part.lstrip()
        else:
            text += joint.separator + part
    return text
