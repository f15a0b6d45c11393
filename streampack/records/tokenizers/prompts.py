"""Find where the system's, the user's and the tools' messages lie in a rendered chat."""

import re

from streampack.errors import InputError, Option
from streampack.records.shapes.content import MARK, Conversation, Message, count_marks
from streampack.records.tokenizers.template import ChatTemplate, Span

OTHER_TEMPLATE = "Pass a " + Option("prepare.chat_template") + " that renders it, or change the record."

# Unicode reserves these for a program's own use. A mark is: edge, message index, edge.
_EDGES = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_WRAPPED = re.compile(r"(<\w+>).*(</\w+>)", re.DOTALL)
# Marks go around a message's words and not its pictures, since templates ask which of those comes first.
_WORDS = re.compile(rf"[^\s{MARK}](.*[^\s{MARK}])?", re.DOTALL)
_MAX_SKELETONS = 256


class PromptLocator:
    """Searching for a message's text could find it anywhere, so the template is made to show its place."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._skeletons: dict[tuple[str, ...], list[str]] = {}

    def locate(self, chat: Conversation, text: str) -> dict[int, Span]:
        """The span of each such message, less the spaces around it, by its index."""
        if self._template.picture and count_marks(chat):
            return self._with_pictures(chat, text)
        return self.by_skeleton(chat, text) or self.by_marks(chat, text)

    def _with_pictures(self, chat: Conversation, text: str) -> dict[int, Span]:
        """A message reaches as far as its words and its pictures, in any order."""
        assert self._template.picture is not None
        places, markers = self.by_marks(chat, text), self._template.picture.find(text)
        self._template.picture.check_count(len(markers), count_marks(chat))
        for index, message in enumerate(chat.messages):
            count = message["content"].count(MARK)
            spans, markers = markers[:count] + ([places[index]] if index in places else []), markers[count:]
            if spans:
                places[index] = min(start for start, _ in spans), max(end for _, end in spans)
        return places

    def by_skeleton(self, chat: Conversation, text: str) -> dict[int, Span] | None:
        """The quick way: most texts are one rendering of their roles with the contents filled in."""
        messages = chat.messages
        if chat.tools or not all(len(message) == 2 and message["content"].strip() for message in messages):
            return None
        pieces = self._skeleton(tuple(message["role"] for message in messages))
        places, position = {}, 0
        for literal, index in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            if not text.startswith(literal, position):
                return None
            position += len(literal)
            content = messages[index]["content"]
            core = content.strip()
            shown = content if text.startswith(content, position) else core
            if not text.startswith(shown, position):
                return None
            if messages[index]["role"] != "assistant":
                start = position + len(shown) - len(shown.lstrip())
                places[index] = (start, start + len(core))
            position += len(shown)
        return places if pieces and text[position:] == pieces[-1] else None

    def _skeleton(self, roles: tuple[str, ...]) -> list[str]:
        """Literal text and message indices in turn; empty if the template does not show each message once."""
        pieces = self._skeletons.get(roles)
        if pieces is None:
            edge = _EDGES[0]
            chat = [{"role": role, "content": f"{edge}{index}{edge}"} for index, role in enumerate(roles)]
            try:
                pieces = self._template.render(chat).split(edge)
            except InputError:
                pieces = []
            if sorted(pieces[1::2]) != sorted(map(str, range(len(roles)))):
                pieces = []
            if len(self._skeletons) < _MAX_SKELETONS:
                self._skeletons[roles] = pieces
        return pieces

    def by_marks(self, chat: Conversation, text: str) -> dict[int, Span]:
        """The general way: render again, with a mark at each end of those messages."""
        edge = next((edge for edge in _EDGES if edge not in text), None)
        if edge is None:
            raise InputError("its text holds every Unicode noncharacter. Remove them.")
        messages, margins = list(chat.messages), {}
        for index, message in enumerate(chat.messages):
            if self._template.picture and MARK in message["content"]:
                if words := _WORDS.search(content := message["content"]):
                    marked = f"{edge}{index}{edge}".join(
                        (content[: words.start()], words[0], content[words.end() :])
                    )
                    messages[index], margins[index] = {**message, "content": marked}, (0, 0)
            elif message["role"] != "assistant" and (
                message["role"] != "system" or message["content"].strip()
            ):
                messages[index], margins[index] = _marked(message, f"{edge}{index}{edge}")
        pieces = self._template.render(messages, chat.tools).split(edge)
        if "".join(pieces[::2]) != text or not set(pieces[1::2]) <= set(map(str, margins)):
            raise InputError(
                "the chat template's layout depends on what a message says, or on its being empty, so the "
                "assistant's turns cannot be found. Fill empty messages, or pass another "
                + Option("prepare.chat_template")
                + "."
            )
        positions: dict[int, list[int]] = {index: [] for index in margins}
        position = 0
        for literal, index in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            position += len(literal)
            positions[index].append(position)
        places = {}
        for index, found in positions.items():
            role = chat.messages[index]["role"]
            if len(found) >= 2:
                places[index] = (found[-2] - margins[index][0], found[-1] + margins[index][1])
            elif role != "tool":  # the caller first looks for a dropped call, the likelier cause
                raise InputError(f"the chat template drops message {index + 1} ({role}). " + OTHER_TEMPLATE)
        return places


def _marked(message: Message, mark: str) -> tuple[Message, tuple[int, int]]:
    """Marks go inside spaces and tags, which templates trim and test for. Also gives the tags' sizes."""
    content = message["content"]
    core = content.strip()
    wrapped = _WRAPPED.fullmatch(core)
    before, after = (len(wrapped[1]), len(wrapped[2])) if wrapped else (0, 0)
    first = content.find(core) + before
    last = first + len(core) - before - after
    marked = mark.join((content[:first], content[first:last], content[last:]))
    return {**message, "content": marked}, (before, after)
