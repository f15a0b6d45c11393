"""Marks that a record spells out and the template would add again."""

import re
from dataclasses import replace

from streampack.records.shapes.content import Conversation, Message
from streampack.records.tokenizers.marks import TurnMarks


def without_doubled_marks(chat: Conversation, marks: TurnMarks, notes: set[str]) -> Conversation:
    """An answer loses its own end-of-turn token, and a tool's reply the tags that the template adds."""
    messages = [_mended(message, marks, notes) for message in chat.messages]
    return chat if messages == chat.messages else replace(chat, messages=messages)


def _mended(message: Message, marks: TurnMarks, notes: set[str]) -> Message:
    content = message["content"]
    if message["role"] == "assistant" and marks.closers and content[-200:].rstrip().endswith(marks.closers):
        notes.add(
            "an answer ended in an end-of-turn token of its own, which the template adds, so it was removed"
        )
        while closer := next((each for each in marks.closers if content.rstrip().endswith(each)), None):
            content = content.rstrip().removesuffix(closer)
        return message | {"content": content}
    tag = marks.reply_tag if message["role"] == "tool" else None
    # Between several replies in one message the tags stay, so the text is that of separate messages.
    if tag and (wrapped := re.fullmatch(rf"\s*<{tag}>\n?(.*?)\n?</{tag}>\s*", content, re.DOTALL)):
        notes.add(f"a tool's reply was in <{tag}> tags, which the template adds, so they were removed")
        return message | {"content": wrapped[1]}
    return message
