"""Learn from a few made-up chats how a template opens and ends the assistant's turns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from streampack.errors import ConfigError, InputError, Option
from streampack.records.shapes.content import Conversation, Message
from streampack.records.tokenizers.template import (
    ANSWER,
    ARGUMENT,
    ASKED,
    CALL,
    QUESTION,
    REASONED,
    REPLY,
    RESULT,
    SAID,
    TOOLS,
    ChatTemplate,
)

OWN_END = "an answer ended in an end-of-turn token of its own, which the template adds, so it was removed"
_LOOKS_LIKE_CONTROL = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class Opening:
    """Text that comes before an assistant turn: `fixed` always, and then as much of `optional` as is there.

    After a question, Qwen3.5 has fixed `<|im_end|>\\n<|im_start|>assistant\\n` and optional `<think>`, `\\n`.
    """

    fixed: str
    optional: tuple[str, ...]

    def end(self, text: str, start: int) -> int:
        """Return where the turn begins, if the fixed text is at `start`."""
        position = start + len(self.fixed)
        for piece in self.optional:
            if not text.startswith(piece, position):
                break
            position += len(piece)
        return position


class TurnMarks:
    """`after` maps a role to the opening that follows its text, and `header` is that opening's own part.

    `answer_stops` and `call_stops` are the tokens that can end a turn, in the order to look for them.
    `closers` are those that an answer need not end in, and `reply_tag` is what a tool's reply is wrapped in.
    `final_stops` end the last turn of a chat, so they are where generation has to stop.
    """

    def __init__(self, template: ChatTemplate, tokens: Iterable[str]) -> None:
        self._template = template
        odd = [token for token in tokens if token.strip() and not re.fullmatch(_LOOKS_LIKE_CONTROL, token)]
        control = "|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _LOOKS_LIKE_CONTROL])
        self._control = re.compile(control)
        self._piece = re.compile(rf"{control}|\w+|.", re.DOTALL)
        self.after: dict[str, Opening] = {}
        self._learn_answers()
        self.call_stops = self.answer_stops
        self.reply_end: Opening | None = None
        self.reply_tag = self._learn_reply_tag()
        self._learn_calls()

    def _learn_answers(self) -> None:
        prompt = self._tail([QUESTION], ASKED, prompt=True)
        last = self._tail([QUESTION, ANSWER], ASKED)
        if prompt is None or last is None:
            raise ConfigError(
                "The chat template cannot open an assistant turn. Pass another "
                + Option("prepare.chat_template")
                + "."
            )
        earlier = self._tail([QUESTION, ANSWER, QUESTION, ANSWER], ASKED) or last
        calling = self._tail([QUESTION, CALL], ASKED, tools=True) or ""
        thinking = self._tail([QUESTION, REASONED], ASKED) or last
        openings = [text.partition(SAID)[0] for text in (last, earlier, thinking)]
        closing = self._tail([QUESTION], ASKED) or ""
        if prompt == closing and not prompt.startswith(openings[0].rstrip()):
            prompt = openings[0]  # the template ignores the request for a prompt
        if ARGUMENT in calling:
            openings.append(calling)
        self.after["user"] = opening = self._opening(prompt, openings)
        own_part = opening.fixed[len("".join(self._shared(opening.fixed, [closing]))) :]
        self.header = Opening(own_part, opening.optional) if own_part.strip() else None

        eos = self._template.variables.get("eos_token")
        middle, ending = earlier.partition(SAID)[2].partition(ASKED)[0], last.partition(SAID)[2]
        # Tokens that follow every answer and never a question end the assistant's turn, as in Inkling.
        end_tokens = [piece for piece in self._shared(ending, [middle]) if self._control.fullmatch(piece)]
        likely = [eos] if eos else []
        likely += [token for token in end_tokens[-1:] if token not in prompt]
        likely += self._control.findall(closing)[:1]
        between = self._stop(middle, likely)
        final = self._stop(ending, between + likely)
        self.answer_stops = tuple(dict.fromkeys(between + final))
        self.final_stops = final or between  # gpt-oss's token between turns also ends its reasoning
        self._header_stops = bool(between) and not ending.strip()  # GLM: the next role's token ends a turn
        is_closed = any(stop in ending for stop in self.answer_stops)
        self.closers = tuple(filter(None, (*self.answer_stops, eos))) if is_closed else ()

    def _learn_reply_tag(self) -> str | None:
        try:
            text = self._template.render([QUESTION, CALL, REPLY], TOOLS)
        except InputError:
            return None
        wrapped = re.search(rf"<(\w+)>\s*{RESULT}\s*</\1>", text)
        return wrapped[1] if wrapped else None

    def _learn_calls(self) -> None:
        ending = self._tail([QUESTION, CALL], ARGUMENT, tools=True)
        if ending is None:
            return
        rest = self._tail([QUESTION, CALL, REPLY, ANSWER], ARGUMENT, tools=True) or ""
        if not any(stop in ending for stop in self.answer_stops):
            following = self._control.findall(rest[len(ending) :])[:1] if self._header_stops else []
            end_tokens = self._control.findall(ending)[-1:] or [ending.rstrip()]
            self.call_stops = tuple(filter(None, (*following, *self.answer_stops, *end_tokens)))
            self.final_stops = [*self.final_stops, *(following or end_tokens)]
        prompt = self._tail([QUESTION, CALL, REPLY], RESULT, tools=True, prompt=True)
        if prompt is not None and RESULT in rest:
            sequels = [ANSWER], [REASONED], [CALL], [ANSWER, QUESTION, ANSWER]
            tails = [self._tail([QUESTION, CALL, REPLY, *sequel], RESULT, tools=True) for sequel in sequels]
            seen = [tail.partition(SAID)[0] for tail in tails if tail]
            self.after["tool"] = opening = self._opening(prompt, seen)
            # A reply may be followed by its call's id, so its last token is the only sure landmark.
            for match in self._control.finditer(opening.fixed):
                self.reply_end = Opening(opening.fixed[match.start() :], opening.optional)

    def _tail(
        self, chat: list[Message], word: str, *, tools: bool = False, prompt: bool = False
    ) -> str | None:
        """Return what the template prints after the word's first use; None if it fails or omits the word."""
        try:
            _, separator, tail = self._template.render(chat, TOOLS if tools else (), prompt=prompt).partition(
                word
            )
        except InputError:
            return None
        return tail if separator else None

    def _shared(self, text: str, others: Sequence[str]) -> list[str]:
        """Return the whole words and tokens with which the text and all the others begin."""
        columns = zip(*map(self._piece.findall, (text, *others)), strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

    def _opening(self, prompt: str, seen: Sequence[str]) -> Opening:
        fixed = self._shared(prompt, seen)
        return Opening("".join(fixed), tuple(self._piece.findall(prompt)[len(fixed) :]))

    def _stop(self, text: str, likely: Sequence[str]) -> list[str]:
        return ([token for token in likely if token in text] or self._control.findall(text))[:1]


def without_doubled_marks(chat: Conversation, marks: TurnMarks, notes: set[str]) -> Conversation:
    """An answer loses its own end-of-turn token, and a tool's reply the tags that the template adds."""
    messages = [_mended(message, marks, notes) for message in chat.messages]
    return chat if messages == chat.messages else replace(chat, messages=messages)


def _mended(message: Message, marks: TurnMarks, notes: set[str]) -> Message:
    content = message["content"]
    if message["role"] == "assistant" and marks.closers and content[-200:].rstrip().endswith(marks.closers):
        notes.add(OWN_END)
        while closer := next((each for each in marks.closers if content.rstrip().endswith(each)), None):
            content = content.rstrip().removesuffix(closer)
        return message | {"content": content}
    tag = marks.reply_tag if message["role"] == "tool" else None
    # Between several replies in one message the tags stay, so the text is that of separate messages.
    if tag and (wrapped := re.fullmatch(rf"\s*<{tag}>\n?(.*?)\n?</{tag}>\s*", content, re.DOTALL)):
        notes.add(f"a tool's reply was in <{tag}> tags, which the template adds, so they were removed")
        return message | {"content": wrapped[1]}
    return message
