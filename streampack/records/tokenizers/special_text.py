"""What becomes of a record's text where it spells a control token: the option `special_text`.

A *control token* is a special token, or any added token with which the template frames turns. Under `auto`,
a spelling in a chat becomes characters. The tags of reasoning, calls and replies stay tokens where a message
uses them as the template does, and an end token that closes an answer is taken for the end of its turn.

A text that no template frames may hold control tokens on purpose. Its spellings become tokens if it has only
a BOS at its start or end tokens at its end; if it begins and ends with a control token, as a rendered chat
does (a prompt need only begin with one); or if it came as segments. They become characters if it only speaks
of a token. Any other such text is a bad record, until the user chooses.

`strip` and `reject` do not look at the definitions of tools.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streampack.errors import ConfigError, InputError, Option
from streampack.records.shapes.content import Conversation, Message, Pieces
from streampack.records.tokenizers.escapes import BREAK, spellings, with_breaks
from streampack.records.tokenizers.marks import OWN_END, TurnMarks
from streampack.records.tokenizers.template import ANSWER, CALL, QUESTION, REPLY, TOOLS, ChatTemplate
from streampack.records.tokenizers.words import any_of

_KEEP, _ESCAPE = (Option("prepare.special_text", choice) for choice in ("keep", "escape"))
_HAS_BRACKET = re.compile(r"[<\[#].*\w")
_MARKUP = re.compile("think|thought|reason|answer|tool_call|tool_response|tools>", re.IGNORECASE)
# Templates read these out of a message's content, so there they are tokens even where they are special.
_ANSWER_TAGS = re.compile(r"[<\[]/?(think|tool_call)[>\]]", re.IGNORECASE)
_REPLY_TAGS = re.compile("</?tool_response>")
_END_OF_TEXT = re.compile(r"</s>|\W+(eos|end.?of.?(text|sentence))\W+", re.IGNORECASE)
_QUOTES = "\"'`"
_WORD_BEFORE, _WORD_AFTER = re.compile(r"\w,? \Z"), re.compile(r" [a-z]|[.,;:?!](\s|\Z)")


def turn_markers(templates: Iterable[ChatTemplate], added: Iterable[str]) -> set[str]:
    """Return those of the added tokens with which the templates frame turns, such as DeepSeek's for the user.

    The tokens around reasoning, calls and replies are not among them, since data rightly spells those.
    """
    candidates = [token for token in added if _HAS_BRACKET.search(token) and not _MARKUP.search(token)]
    markers: set[str] = set()
    for template in templates if candidates else ():
        for chat in ([QUESTION, ANSWER] * 2, [{**QUESTION, "role": "system"}, QUESTION, ANSWER]):
            markers |= _shown(template, candidates, chat)
        replied = _shown(template, candidates, [QUESTION, CALL, REPLY, ANSWER], TOOLS)
        markers |= replied - _shown(template, candidates, [QUESTION, CALL], TOOLS)
    return markers


def _shown(
    template: ChatTemplate, tokens: list[str], chat: list[Message], tools: Sequence[Any] = ()
) -> set[str]:
    with contextlib.suppress(InputError, ConfigError):  # a chat that needs the template reports its fault
        text = template.render(chat, tools)
        return {token for token in tokens if token in text}
    return set()


class SpecialText:
    """Each method returns its text after the policy, and whether that must go to an `EscapedEncoder`."""

    def __init__(
        self, policy: str, specials: Iterable[str], markers: Iterable[str], named: Mapping[str, Any]
    ) -> None:
        """`markers` are further control tokens, and `named` is the tokenizer's `special_tokens_map`."""
        self._policy, self._escapes = policy, policy in ("auto", "escape")
        self.controls = frozenset(filter(str.strip, (*specials, *markers)) if self._escapes else specials)
        self._spelling = any_of(self.controls)
        self._in_json = any_of(json.dumps(token, ensure_ascii=False)[1:-1] for token in self.controls)
        self._breakable = any_of([*self.controls, BREAK])
        self._bos = named.get("bos_token") or ""
        self._ends = tuple(
            sorted(
                each
                for each in self.controls
                if each == named.get("eos_token") or _END_OF_TEXT.fullmatch(each)
            )
        )
        self._well_known = {
            *self._ends,
            *markers,
            *(each for each in named.values() if isinstance(each, str)),
        }

    def in_chat(self, chat: Conversation, marks: TurnMarks, notes: set[str]) -> tuple[Conversation, bool]:
        if not self._is_spelt_in(chat):
            return chat, False
        if not self._escapes:
            messages, pieces = self._checked(chat.messages, notes), self._checked(chat.pieces, notes)
            return replace(chat, messages=messages, pieces=pieces), False
        if self._policy == "auto" and chat.plain:
            self._check_not_rendered(chat.plain[0][0].strip(), marks)
        messages, pieces = [], {}
        for index, message in enumerate(chat.messages):
            content = self._content(message, chat.pieces.get(index), marks, notes)
            others = {name: value for name, value in message.items() if name not in ("role", "content")}
            messages.append(
                {"role": message["role"], "content": _joined(content)} | self._escaped(others, notes)
            )
            if index in chat.pieces:
                pieces[index] = content
        tools, variables = self._escaped(chat.tools, notes), self._escaped(chat.variables, notes)
        return replace(chat, messages=messages, pieces=pieces, tools=tools, variables=variables), True

    def _is_spelt_in(self, chat: Conversation) -> bool:
        if any(self._spelling.search(message["content"]) for message in chat.messages):
            return True
        others = [message for message in chat.messages if len(message) > 2]
        if not (others or chat.tools or chat.variables):
            return False
        text = json.dumps([others, chat.tools, chat.variables], ensure_ascii=False, default=str)
        return self._in_json.search(text) is not None

    def _check_not_rendered(self, prompt: str, marks: TurnMarks) -> None:
        if marks.header and self._spelling.match(prompt) and prompt.endswith(marks.header.fixed.strip()):
            raise InputError(
                "its prompt looks as if a chat template had rendered it already. If so, pass "
                + Option("prepare.chat_template", "none")
                + "; if it is plain text, pass "
                + _ESCAPE
                + "."
            )

    def _content(self, message: Message, pieces: Pieces | None, marks: TurnMarks, notes: set[str]) -> Pieces:
        text, tags = message["content"], None
        pieces, end = pieces or [(text, True)], len(text)
        if self._policy == "auto" and message["role"] == "assistant":
            tags, end = _ANSWER_TAGS, _before_ends(text, (*marks.closers, *self._ends))
            if end < len(text) and not text[:end].strip() and "tool_calls" not in message:
                raise _unclear(text.strip(), "an answer is nothing but")
            if end < len(text) and marks.closers:
                notes.add(OWN_END)
                pieces = _first_characters(pieces, end)
        elif self._policy == "auto" and _REPLY_TAGS.match(text.lstrip()):
            tags = _REPLY_TAGS
        matches = [
            each for each in spellings(self._breakable, text[:end]) if not (tags and tags.fullmatch(each[0]))
        ]
        return self._broken(pieces, matches, notes)

    def _escaped(self, value: Any, notes: set[str]) -> Any:
        if isinstance(value, str):
            return _joined(self._broken([(value, True)], list(spellings(self._breakable, value)), notes))
        if isinstance(value, dict):
            return {self._escaped(name, notes): self._escaped(item, notes) for name, item in value.items()}
        return [self._escaped(item, notes) for item in value] if isinstance(value, list | tuple) else value

    def _broken(self, pieces: Pieces, matches: list[re.Match[str]], notes: set[str]) -> Pieces:
        if token := next((match[0] for match in matches if match[0] != BREAK), None):
            notes.add(
                f"the text spells {token}, and was encoded as plain text; if the token is meant, pass "
                + _KEEP
            )
        return with_breaks(pieces, matches)

    def in_text(
        self, pieces: Pieces, notes: set[str], *, is_prompted: bool = False, is_laid_out: bool = False
    ) -> tuple[Pieces, bool]:
        """Apply the policy to a text that no template frames.

        `is_prompted` says that it is a prompt and its answer, and `is_laid_out` that it came as segments,
        whose purpose is to spell out a chat's layout.
        """
        text = _joined(pieces)
        if not self._spelling.search(text):
            return pieces, False
        if not self._escapes:
            return self._checked(pieces, notes), False
        start, end = 0, len(text)
        if self._policy == "auto":
            start = len(self._bos) if text.startswith(self._bos) else 0
            end = _before_ends(text, self._ends)
            inner = list(spellings(self._spelling, text[:end], start))
            if not inner:
                return pieces, False
            is_closed = end < len(text) or not text[inner[-1].end() :].strip()
            if is_laid_out or ((is_closed or is_prompted) and self._spelling.match(text.lstrip())):
                notes.add("the text is laid out with control tokens, which were kept as tokens")
                return pieces, False
            for match in inner:
                if not self._is_mention(text, match, is_closed):
                    raise _unclear(match[0], "its text spells")
        return self._broken(pieces, list(spellings(self._breakable, text[:end], start)), notes), True

    def _is_mention(self, text: str, match: re.Match[str], is_closed: bool) -> bool:
        """Return whether the text speaks of the token: in quotes, or as a word in the middle of a sentence.

        A token that a user added for a purpose, or that also ends the text, may well be meant between words.
        """
        before, after = text[max(match.start() - 3, 0) : match.start()], text[match.end() : match.end() + 2]
        if before and before[-1] in _QUOTES and after[:1] == before[-1]:
            return True
        is_in_sentence = _WORD_BEFORE.search(before) and _WORD_AFTER.match(after)
        return bool(is_in_sentence) and match[0] in self._well_known and not is_closed

    def _checked(self, value: Any, notes: set[str]) -> Any:
        """Return the value after `keep`, `strip` or `reject`."""
        if isinstance(value, str):
            return self._checked_text(value, notes)
        if isinstance(value, dict):
            return {name: self._checked(item, notes) for name, item in value.items()}
        return [self._checked(item, notes) for item in value] if isinstance(value, list | tuple) else value

    def _checked_text(self, text: str, notes: set[str]) -> str:
        if (match := self._spelling.search(text)) is None:
            return text
        if self._policy == "reject":
            raise InputError(
                f"its text holds the special token {match.group()!r}. Remove it, or use "
                + Option("prepare.special_text", "strip")
                + "."
            )
        if self._policy == "keep":
            notes.add(
                f"the text holds {match.group()}, which became a special token; see "
                + Option("prepare.special_text")
            )
            return text
        notes.add(f"{match.group()} was removed from the text")
        while self._spelling.search(text):
            text = self._spelling.sub("", text)
        if not text.strip():
            raise InputError("a text holds nothing but special tokens. Fill it, or remove the record.")
        return text


def _unclear(token: str, what: str) -> InputError:
    return InputError(
        f"{what} {token[:60]}, and it is not clear whether the token or its characters are meant. Pass "
        + _ESCAPE
        + " for the characters, as in a web page, or "
        + _KEEP
        + " for the token."
    )


def _joined(pieces: Pieces) -> str:
    return "".join([text for text, _ in pieces])


def _before_ends(text: str, ends: tuple[str, ...]) -> int:
    """Return where the end tokens with which the text closes begin; its length if it has none."""
    position = end = len(text)
    while True:
        while position and text[position - 1].isspace():
            position -= 1
        if (token := next((each for each in ends if text.endswith(each, 0, position)), None)) is None:
            return end
        position = end = position - len(token)


def _first_characters(pieces: Pieces, count: int) -> Pieces:
    result = []
    for text, trained in pieces:
        result.append((text[: max(count, 0)], trained))
        count -= len(text)
    return result
