"""One record while it is being read: its columns that are still unused, and what all shapes do with them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, Hint, InputError, Option
from streampack.records.checks import as_text, quote
from streampack.records.shapes.answers import alternatives
from streampack.records.shapes.content import Conversation, Pieces
from streampack.records.shapes.forms import AnswerForms, is_messages, repeated_turns
from streampack.records.shapes.items import is_transcript
from streampack.records.shapes.messages import MessageReader, Turn, make_conversation, read_tools
from streampack.records.shapes.parts import Parts, is_parts
from streampack.records.shapes.reasoning import (
    REASONING_COLUMNS,
    add_reasoning,
    reasoning_column,
    without_think_tags,
)
from streampack.records.shapes.unused_keys import is_empty
from streampack.records.shapes.values import as_flag, as_object, as_verdict, filled, take

# What joins a prompt after a blank line, in this order.
PROMPT_PARTS = ("instruction", "question", "prompt", "query", "problem", "input", "context")
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_REJECTED = ("rejected_response", "rejected_messages", "rejected")
_AROUND = frozenset(
    (*_SYSTEM, *_REJECTED, "tools", "functions", "tool_config", "chat_template_kwargs", "label", "kto_tag")
)
# Arguments of the function that renders a template, which no record may set.
_NOT_VARIABLES = (
    "messages conversations tools chat_template add_generation_prompt continue_final_message "
    "return_assistant_tokens_mask"
)


class OpenRecord:
    """A shape removes the columns that it uses."""

    def __init__(
        self,
        columns: dict[str, Any],
        config: PrepareConfig,
        reader: MessageReader,
        kept: Mapping[str, Any],
        forms: AnswerForms,
    ) -> None:
        self.columns, self.config, self.reader, self.kept = columns, config, reader, kept
        self.forms = forms
        # Where each rejected answer is wanted in turn: which one is read, and how many there are.
        self.rejected_number: int | None = None
        self.rejected_count = 1
        self.notes = reader.values.notes
        self.has_sides, self.wanted = False, "chosen" if config.side == "both" else config.side

    def turns(self, name: str, role: str) -> list[Turn]:
        """Read a column that holds either one speaker's text or a list of messages."""
        value = self.columns.pop(name)
        if is_messages(value):
            return self.reader.messages(value, name)
        return [Turn({"role": role, "content": self._text(value, name)})]

    def answer(self, name: str, prompt: list[Turn], follows_chat: bool) -> list[Turn]:
        """Read the column that follows a prompt. `follows_chat` says that the prompt was given as turns."""
        value = self.columns[name]
        if isinstance(value, str) and not self.forms.holds_turns(
            value, name, prompt, follows_chat, self.reader
        ):
            return [Turn({"role": "assistant", "content": as_text(self.columns.pop(name), quote(name))})]
        turns = self.turns(name, "assistant")
        return turns[repeated_turns(prompt, turns) :] if len(turns) > 1 else turns

    def add_context(self, turns: list[Turn], names: Iterable[str]) -> None:
        """Add these columns' texts to the first question of a whole chat, unless the chat has them."""
        question = next((turn for turn in turns if turn.message["role"] == "user"), None)
        for name in names:
            if question is not None and name in self.columns and not is_messages(self.columns[name]):
                text = self._text(self.columns.pop(name), name)
                if not any(text.strip() in turn.message["content"] for turn in turns):
                    question.message["content"] += f"\n\n{text}"
                    question.pieces = None

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, list | tuple | Mapping):
            return as_text(value, quote(name))
        if is_parts(value):
            return Parts(self.reader.values, self.reader.unused).read(value).text
        if not isinstance(value, Mapping) and all(isinstance(item, str) for item in value):
            if len(set(value)) <= 1 or name in ("input", "context"):
                return as_text(
                    "\n\n".join(dict.fromkeys(value) if len(set(value)) <= 1 else value), quote(name)
                )
            column = self.config.columns.get(name, name)
            field = "answer" if name in ("replies", "responses", "answers") else name
            raise InputError(
                f"{quote(column)} holds {len(value)} texts, and it is not clear which is meant. To take the "
                "first, pass " + Option("prepare.columns", {field: f"{column}.0"}) + "."
            )
        self.notes.add(
            f"{quote(name)} is a list or an object, and was written as JSON; "
            + Option("prepare.columns")
            + " can pick a part of it"
        )
        return self.reader.values.text(value)

    def prompt(self, name: str) -> list[Turn]:
        """Return the turns before the answer."""
        is_chat = is_messages(self.columns[name])
        turns = self.turns(name, "user")
        self.mark_as_prompt(turns)
        for extra in PROMPT_PARTS if turns else ():
            if extra in self.columns and self._adds_to(turns, extra, is_chat):
                text, question = self._text(self.columns.pop(extra), extra), turns[-1].message
                question["content"] = "\n\n".join(
                    part for part in (question["content"], text) if part.strip()
                )
                turns[-1].pieces = None
        if not any(turn.message["content"].strip() for turn in turns):
            raise InputError(f"{quote(name)} is empty. Fill it, or remove the record.")
        return self.history() + turns

    def mark_as_prompt(self, turns: list[Turn]) -> None:
        """The answers among a prompt's turns are not trained, unless every token is."""
        for turn in turns:
            turn.is_context = True
            if self.config.train_on != "all":
                turn.flag = False

    def _adds_to(self, turns: list[Turn], name: str, is_chat: bool) -> bool:
        """Whether a column joins the prompt.

        A second prompt does, unless it is a copy or a rendering of the first, or the user chose one.
        """
        value = self.columns[name]
        if name in ("input", "context"):
            if not isinstance(value, str) or not is_messages(value):
                return not is_messages(value)
            # A dialogue beside a prompt is what the prompt asks about, unless it is a rendering of it.
            is_subject = name == "input" or is_transcript(value)
            is_new = turns[-1].message["content"].strip() not in value
            return name in self.config.columns or (is_subject and is_new and not is_chat)
        if (
            is_chat
            or name in self.kept
            or not isinstance(value, str)
            or self.config.columns.keys() & PROMPT_PARTS[:-2]
        ):
            return False
        first = turns[-1].message["content"].strip()
        return value.strip() not in first and not (first and first in value)

    def history(self) -> list[Turn]:
        return (
            self.reader.messages(self.columns.pop("history"), "history") if "history" in self.columns else []
        )

    def side(self, chosen: str, rejected: str) -> str:
        """Return the column of the side that the user has asked for."""
        self.has_sides = True
        if self.config.side is None:
            raise ConfigError(
                f"this is a preference record, with {chosen!r} and {rejected!r}. "
                "Say which to write: "
                + Option("prepare.side", "chosen")
                + " or "
                + Option("prepare.side", "rejected")
                + ", or "
                + Option("prepare.side", "both")
                + " for the pair."
            )
        if self.rejected_number is not None:
            answers = alternatives(self.columns[rejected], self.columns.get(chosen))
            self.columns[rejected], self.rejected_count = answers[self.rejected_number], len(answers)
        return chosen if self.wanted == "chosen" else rejected

    def conversation(self, turns: list[Turn], answer: str, plain: Pieces | None = None) -> Conversation:
        """Return the conversation, with the columns that any chat may have.

        `answer` is the column that holds the last turn.
        """
        tools, variables, count = [], {}, len(turns)
        if not _AROUND.isdisjoint(self.columns):
            sided = turns
            if self.config.train_on != "none":
                self._check_label(turns)
                sided = self._with_side(turns, answer)
            plain = plain if sided is turns else plain and [*plain[:-1], (sided[-1].message["content"], True)]
            turns = self._system(sided) + sided
            tools, variables = self._tools(), self._variables()
        if self.reader.tools:
            tools += [tool for tool in read_tools(self.reader.tools, self.reader.values) if tool not in tools]
        reasoning = None
        if not REASONING_COLUMNS.isdisjoint(self.columns) and self.config.train_on != "none":
            reasoning = self._add_reasoning(turns)
            if plain and "inline_reasoning" in self.config.columns:
                plain = [*plain[:-1], (turns[-1].message["content"], True)]
        chat = make_conversation(turns, tools, self.config.train_on, self.notes)
        chat.plain, chat.variables = plain if len(turns) == count and not tools else None, variables
        chat.reasoning_column = reasoning
        return chat

    def _add_reasoning(self, turns: list[Turn]) -> str | None:
        """Give an answer the reasoning of a column, and return that column's name.

        A mapped column belongs to the last answer. Any other is read only where there is just one.
        """
        answers = [turn for turn in turns if turn.is_trainable and not turn.is_context]
        mapped = self.config.columns
        name: str | None = next((each for each in ("inline_reasoning", "reasoning") if each in mapped), None)
        if name is None and len(answers) == 1 and not self.has_sides:
            name = reasoning_column(self.columns, self.kept, answers[0].message["content"])
            if name is not None:
                self.notes.add(f"{quote(name)} was read as the reasoning before the answer")
        if name is None or name not in self.columns or not answers:
            return None
        if self.has_sides and self.config.side not in ("chosen", "rejected"):
            raise ConfigError(
                "it has several answers, and one column of reasoning. Give each answer as a message with its "
                "own 'reasoning_content', or write one answer, with " + Option("prepare.side", "chosen") + "."
            )
        value, answer = self.columns.pop(name), answers[-1]
        column = self.config.columns.get(name, name)
        if self.config.columns.get("reasoning") == column:  # it may be mapped to both fields
            self.columns.pop("reasoning", None)
        steps = value if isinstance(value, list | tuple) else [value]
        text = without_think_tags("\n\n".join(as_text(step, quote(name)) for step in steps))
        if text.strip():
            add_reasoning(answer.message, text, column)
        if name == "inline_reasoning" and (text := answer.message.pop("reasoning_content", "")):
            thought = f"<think>\n{text}\n</think>\n\n"
            answer.message["content"] = thought + answer.message["content"]
            answer.pieces = answer.pieces and [(thought, True), *answer.pieces]
        return column

    def _check_label(self, turns: list[Turn]) -> None:
        for name in ("label", "kto_tag"):
            value = self.columns.get(name)
            is_good = as_verdict(value)
            # Where a word is also how the answer begins, as with yes and no, it is the task's class.
            if is_good is not None and as_flag(value) is None and turns:
                begins = re.match(
                    rf"\W*{re.escape(str(value))}\b", turns[-1].message["content"], re.IGNORECASE
                )
                is_good = None if begins and name not in self.config.columns else is_good
            if name not in self.kept and is_good is not None:
                del self.columns[name]
                if not is_good:
                    column = self.config.columns.get(name)
                    hint = Hint("If it means something else", Option("prepare.ignore", [name]))
                    raise InputError(
                        f"its {quote(column or name)} is {quote(value)}, which marks an answer not to learn. "
                        "Filter these out first." + ("" if column else hint)
                    )

    def _with_side(self, turns: list[Turn], answer: str) -> list[Turn]:
        """As in ms-swift, a column beside a whole chat may hold the rejected form of its last answer."""
        name = next((name for name in _REJECTED if name in self.columns and name not in self.kept), None)
        if name is None or as_flag(self.columns[name]) is not None or is_empty(self.columns[name]):
            return turns
        if self.side(answer, name) == answer:
            del self.columns[name]
            return turns
        asked = up_to_last_question(turns)
        other = (
            self.answer(name, asked, True) if name == "rejected_response" else self.turns(name, "assistant")
        )
        if other and other[0].message["role"] != "assistant":
            return other
        return asked + other

    def _system(self, turns: list[Turn]) -> list[Turn]:
        """A column beside a system message is left for the check of unused keys."""
        if turns and turns[0].message["role"] == "system":
            return []
        for name in _SYSTEM:
            if name in self.columns:
                value = self.columns.pop(name)
                if isinstance(value, Mapping):  # Gemini's is a message
                    value = take(filled(value), ("parts", "content", "text")) or ""
                is_list = isinstance(value, list | np.ndarray)
                pieces = Parts(self.reader.values, self.reader.unused).read(value).pieces if is_list else []
                text = "\n\n".join(text for text, _ in pieces) if is_list else as_text(value, quote(name))
                if text:
                    return [Turn({"role": "system", "content": text})]
        return []

    def _tools(self) -> list[dict[str, Any]]:
        lists = [self.columns.pop(name) for name in ("tools", "functions") if name in self.columns]
        if "tool_config" in self.columns:  # Bedrock's holds the tools; Gemini's says when to call them
            lists.append(filled(as_object(self.columns.pop("tool_config"), "'toolConfig'")).get("tools", []))
        return [tool for value in lists for tool in read_tools(value, self.reader.values)]

    def _variables(self) -> dict[str, Any]:
        value = self.columns.pop("chat_template_kwargs", {})
        variables = (
            {} if is_empty(value) else self.reader.values.plain(as_object(value, "'chat_template_kwargs'"))
        )
        if taken := variables.keys() & _NOT_VARIABLES.split():
            raise InputError(
                f"'chat_template_kwargs' sets {min(taken)!r}, which is no variable of a template. Remove it."
            )
        return variables


def up_to_last_question(turns: list[Turn]) -> list[Turn]:
    asked = [index for index, turn in enumerate(turns) if turn.message["role"] == "user"]
    return turns[: max(asked, default=-1) + 1]
