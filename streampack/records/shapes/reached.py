"""What a record's samples hold, against which its unused keys and its texts are judged."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from streampack.errors import Hint, InputError, Option
from streampack.media.kinds import KINDS
from streampack.records.checks import quote
from streampack.records.shapes.content import Conversation, Document
from streampack.records.shapes.signs import encoded_media_in, texts_in, words_of

_MEDIA = "(?:image|img|picture|video|audio)"
# Marks that no text means as words, each under the name by which `ignore` takes it.
_MARKS = {
    "<img>": r"<img>[^<>\n]{1,500}\.\w{3,4}</img>|<img>https?://[^<>\s]+</img>",
    "<image_1>": rf"<\|?{_MEDIA}[_ -]?\d{{1,2}}\|?>",
    "<__dj__image>": rf"<__dj__{_MEDIA}>",
    "<image_placeholder>": r"<image[_-]placeholder>|<ImageHere>",
    "<ref-object>": "<ref-object>",
    # In the middle of a line, these are as likely to be tags of HTML or SVG that the text speaks of.
    **{
        f"<{word}>": rf"\A<{word}>(?!.*</{word}>)|(?<!\S )<{word}>\s*\Z|(?<=[.?!:] )<{word}>\s*\Z"
        rf"|\n<{word}>\n(?!.*</{word}>)"
        for word in ("image", "video", "audio")
    },
}
_ANY_MARK = re.compile("|".join(f"({pattern})" for pattern in _MARKS.values()), re.DOTALL)
_MAY_BE_MARK = re.compile(r"<\|?(?:[iI]m|picture|video|audio|__dj|ref-)")
_BASE64 = "base64"
MARK_NAMES = frozenset(_MARKS)


@dataclass
class Reached:
    """Token ids have no `contents`."""

    contents: list[Document | Conversation]
    given: Mapping[str, Any]  # the record's columns
    unread: Collection[str] = ()  # the names of those that no shape took
    has_sides: bool = False
    has_media: bool = False

    def __post_init__(self) -> None:
        first = self.contents[0] if self.contents else None
        self.is_plain_text = isinstance(first, Document) and first.pieces is None and not self.has_sides
        self.has_answer = first is not None and not self.is_plain_text

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [each for chat in self.contents if isinstance(chat, Conversation) for each in chat.messages]

    def said(self) -> list[str]:
        """Return the texts of the first sequence, with a system message last."""
        if not self.contents or isinstance(first := self.contents[0], Document):
            return [each.text.strip() for each in self.contents[:1] if isinstance(each, Document)]
        ordered = sorted(first.messages, key=lambda message: message["role"] == "system")
        return [text for message in ordered if (text := message["content"].strip())]

    def answers_with(self, word: str) -> bool:
        """Whether the last message begins with the word."""
        words = words_of(word)
        return bool(words) and any(
            words_of(last["content"][:40])[: len(words)] == words for last in self.messages[-1:]
        )

    def is_in_a_message(self, text: str) -> bool:
        for content in self.contents:
            for message in content.messages if isinstance(content, Conversation) else ():
                if text in message["content"]:
                    return True
        return False

    def holds(self, text: str) -> bool:
        """Whether the text is in a sample, or in a side that the user has chosen to leave out."""
        if self.is_in_a_message(text):  # as most copies are
            return True
        return text in self._whole or (len(text) >= 20 and "".join(words_of(text)) in self._letters)

    @cached_property
    def _whole(self) -> str:
        read = [value for name, value in self.given.items() if name not in self.unread]
        texts = [each.text for each in self.contents if isinstance(each, Document)]
        for message in self.messages:  # its further keys are no proof of themselves
            texts += [message.get("reasoning_content", ""), message["content"]]
            texts += texts_in(message.get("tool_calls"))
        texts += [
            text for each in self.contents if isinstance(each, Conversation) for text in texts_in(each.tools)
        ]
        return "\n".join([*texts, *(_contents_of(read) if self.has_sides else ())])

    @cached_property
    def _letters(self) -> str:
        return "".join(words_of(self._whole))

    def check_texts(self, is_ignored: Callable[[str], bool], takes_media: bool) -> None:
        """Refuse a sample that would be trained on the mark or the bytes of media, in place of the media."""
        for content in self.contents:
            if isinstance(content, Document):
                _check_text(content.text, "its text", True, is_ignored, takes_media)
                continue
            for number, message in enumerate(content.messages, 1):
                text, may_mark = message["content"], message["role"] in ("user", "tool")
                if (may_mark and "<" in text and _MAY_BE_MARK.search(text)) or encoded_media_in(text):
                    _check_text(text, f"message {number}", may_mark, is_ignored, takes_media)


def _contents_of(values: list[Any]) -> Iterator[str]:
    """Yield the texts of columns, and of their messages' contents."""
    for value in values:
        for item in value if isinstance(value, list) else [value]:
            is_message = isinstance(item, Mapping)
            yield from texts_in([item.get("content"), item.get("value")] if is_message else item)


def _check_text(
    text: str, place: str, may_mark: bool, is_ignored: Callable[[str], bool], takes_media: bool
) -> None:
    found = []
    if match := encoded_media_in(text):
        found.append(
            (_BASE64, f"a media file in base64 ({quote(match[0])}), which would be tokenised as text")
        )
    for match in _ANY_MARK.finditer(text) if may_mark else ():
        name = list(_MARKS)[(match.lastindex or 1) - 1]
        found.append((name, f"{quote(match[0].strip())}, which looks like a mark for media that is not read"))
    for name, what in found:
        if not is_ignored(name):
            kind = next((kind for kind in KINDS if kind.record_name in name), KINDS[0])
            column, tag = kind.columns
            fix = f" {kind.plural.capitalize()} are read from {column!r}, each at its <{tag}>."
            processor = Hint("In place of a tokenizer", Option("prepare.processor", "NAME", is_example=True))
            raise InputError(
                f"{place} holds {what}."
                + (fix if takes_media else fix + processor)
                + Hint("To train on it as text", Option("prepare.ignore", [name]))
            )
