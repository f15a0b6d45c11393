"""The shapes of a record: the columns that each needs, how it reads them, and which one a record has."""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from streampack.config.prepare import PrepareConfig, as_names
from streampack.errors import ConfigError, Hint, InputError, Option
from streampack.formats.samples.group import SEQUENCES
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.records.checks import as_text, is_missing, listed, quote
from streampack.records.shapes.answers import COMPLETIONS, as_answer, choose_side, read_completions
from streampack.records.shapes.choices import CHOICES, read_choices
from streampack.records.shapes.content import TOKEN_SHAPE, Answers, Conversation, Document, Pieces
from streampack.records.shapes.forms import is_messages, peek
from streampack.records.shapes.items import (
    ROLE_KEYS,
    is_saved_messages,
    is_transcript,
    items_of,
    transcript_pieces,
)
from streampack.records.shapes.layouts import (
    only_instance,
    pretraining_text,
    sorted_responses,
    source_messages,
)
from streampack.records.shapes.messages import CONTENT_KEYS, ROLES, MessageReader, Turn
from streampack.records.shapes.open_record import OpenRecord, up_to_last_question
from streampack.records.shapes.parts import add_unused
from streampack.records.shapes.unused_keys import UnusedKeys, is_empty
from streampack.records.shapes.values import JsonValues, as_flag, as_list, as_object, filled, snake_name

Content = Document | Conversation
F = TypeVar("F", bound=Callable[[dict[str, Any]], Mapping[str, Any]])

_CHATS = {"messages": "messages", "conversations": "ShareGPT", "conversation": "ShareGPT"}
_LATE_ANSWERS = ("response", "completion", "output", "answer", "reply", "replies", "responses")
_SHARED_PROMPTS = (*_CHATS, "instruction", "prompt", "question", "input", "query", "problem", "context")


class Shape(NamedTuple):
    name: str
    columns: tuple[str, ...]
    # It takes the reading and the columns' names. Token ids have none.
    read: Callable[..., Content | Answers] | None


def _text(record: OpenRecord, name: str) -> Document:
    text = as_text(record.columns.pop(name), quote(name))
    if not text or text.isspace():
        raise InputError(f"{quote(name)} is empty. Fill it, or remove the record.")
    if is_transcript(text):
        record.notes.add(
            "a Human:/Assistant: transcript is trained whole; to train its answers, pass "
            + Option("prepare.columns", {"messages": name})
        )
    return Document(text)


def _segments(record: OpenRecord, name: str) -> Document:
    """Read Axolotl's template-free form."""
    pieces = []
    for item in as_list(record.columns.pop(name), quote(name)):
        keys = filled(as_object(item, "a segment"))
        if (trained := as_flag(keys.pop("label", None))) is None:
            raise InputError(f"the segment {quote(item)} has no 'label' that is true or false. Add one.")
        pieces.append((as_text(keys.pop("text", None), "a segment's 'text'"), trained))
        add_unused(record.reader.unused, "messages", keys)
    if not any(trained and text.strip() for text, trained in pieces) and record.config.train_on != "all":
        raise InputError(
            "no segment with text has the label true, so nothing would be trained. Remove the record."
        )
    return Document("".join(text for text, _ in pieces), None if record.config.train_on == "all" else pieces)


def _chat(record: OpenRecord, name: str) -> Content:
    value = record.columns.pop(name)
    if (keys := pretraining_text(value)) is not None:
        record.columns[name] = keys.pop("content", None)
        add_unused(record.reader.unused, "messages", keys)
        return _text(record, name)
    turns = record.reader.messages(value, name)
    if CHOICES in record.config.columns:
        read_choices(record, turns)
    if record.has_sides:
        _read_shared_prompt(record, turns)
    elif "context" in record.config.columns:
        record.add_context(turns, ["context"])
    if name == "conversation" and len(turns) == 2 and _is_bare_output(value, turns[0].message["content"]):
        record.columns["output"] = turns[1].message["content"]
        return _text(record, "output")
    beside = [each for each in _LATE_ANSWERS if each in record.columns and each not in record.kept]
    late = next((each for each in beside if each in record.config.columns), beside[0] if beside else None)
    if late in record.config.columns and turns and turns[-1].message["role"] == "assistant":
        record.notes.add("the mapped answer took the place of the last answer in the messages")
        turns = up_to_last_question(turns)
    if late and turns and turns[-1].message["role"] != "assistant":
        record.mark_as_prompt(turns)
        return record.conversation(turns + record.answer(late, turns, True), late)
    plain = None
    if _is_transcript_of(value, turns):
        plain = transcript_pieces(value, trains_last_only=record.config.train_on == "last")
    return record.conversation(turns, name, plain)


def _is_transcript_of(value: Any, turns: list[Turn]) -> bool:
    """Whether the value is a transcript of just these turns, to which no other column has added."""
    if not (isinstance(value, str) and is_transcript(value)):
        return False
    return [item["content"] for item in items_of(value, "")] == [turn.message["content"] for turn in turns]


def _read_shared_prompt(record: OpenRecord, turns: list[Turn]) -> None:
    """Files whose sides are whole chats repeat the prompt, and often the chosen side, in other columns.

    Those are dropped. A context joins the question, and any other prompt is left to be judged as unused.
    """
    columns, said = record.columns, "\n".join(turn.message["content"] for turn in turns)
    names = [name for name in _SHARED_PROMPTS if name in columns and name not in record.kept]
    for name in names:
        if isinstance(columns[name], str) and not is_messages(columns[name]):
            texts = [columns[name]]
        elif is_messages(columns[name]):
            other = peek(columns[name], name, record.reader)
            texts = [turn.message["content"] for turn in other if turn.message["role"] in ("system", "user")]
        else:
            continue
        if all(text.strip() in said for text in texts):
            del columns[name]
    record.add_context(
        turns, [name for name in names if name in ("input", "context") or name in record.config.columns]
    )


def _is_bare_output(value: Any, question: str) -> bool:
    """XTuner keeps a plain document as one pair with an empty `input`."""
    return not question and isinstance(value, list) and isinstance(value[0], Mapping) and "output" in value[0]


def _pair(record: OpenRecord, prompt: str, answer: str) -> Conversation:
    if type(value := record.columns[answer]) is not str:
        record.columns[answer] = as_answer(value)
    return _answered(record, prompt, answer, can_join=prompt == "prompt")


def _task(record: OpenRecord, prompt: str, _: str) -> Conversation:
    record.columns.update(only_instance(record.columns))
    return _pair(record, prompt, "output")


def _source_chat(record: OpenRecord, *_: str) -> Content:
    record.columns["src"] = source_messages(record.columns)
    return _chat(record, "src")


def _source_preference(record: OpenRecord, *_: str) -> Content:
    columns = record.columns
    columns["src"] = source_messages(columns)
    columns["chosen"], columns["rejected"] = sorted_responses(columns)
    name = record.side("chosen", "rejected")
    del columns["rejected" if name == "chosen" else "chosen"]
    return _answered(record, "src", name, can_join=False)


def _answered(record: OpenRecord, prompt: str, answer: str, *, can_join: bool) -> Conversation:
    """`can_join` says that two plain texts also make sense end to end, with no template."""
    prompt_value, answer_value = record.columns[prompt], record.columns[answer]
    prompt_turns = record.prompt(prompt)
    has_choices = len(record.columns) > 1 and read_choices(record, prompt_turns, answer_value, answer)
    turns = prompt_turns + record.answer(answer, prompt_turns, is_messages(prompt_value))
    plain: Pieces | None = None
    if can_join and isinstance(prompt_value, str) and isinstance(answer_value, str):
        if is_transcript(prompt_value) and not has_choices:
            if _is_transcript_of(prompt_value, prompt_turns):
                plain = [(prompt_value, False), (answer_value, True)]
            turns[-1].message["content"] = turns[-1].message["content"].removeprefix(" ")
        elif len(turns) == 2:
            plain = [(turns[0].message["content"], False), (turns[1].message["content"], True)]
    return record.conversation(turns, answer, plain)


def _preference(record: OpenRecord, chosen: str, rejected: str) -> Content:
    columns, name = record.columns, record.side(chosen, rejected)
    other = columns.pop(rejected if name == chosen else chosen)
    if isinstance(columns.get("input"), dict):  # OpenAI nests messages and tools under `input`
        columns.update(filled(columns.pop("input")))
    side = columns[name]
    prompt = next((each for each in _SHARED_PROMPTS if each in columns and not is_empty(columns[each])), None)
    opening = _opening(record, side)
    # Beside a prompt, strings that open differently are two answers that each hold a dialogue.
    if opening and (prompt is None or not isinstance(side, str) or opening == _opening(record, other)):
        return _chat(record, name)
    if prompt is not None:
        return _answered(record, prompt, name, can_join=prompt == "prompt")
    return (
        _text(record, name) if isinstance(side, str) and not is_saved_messages(side) else _chat(record, name)
    )


def _completions(record: OpenRecord, prompt: str, _: str) -> Content | Answers:
    answers, values = read_completions(record.columns)
    record.has_sides, side, given = True, record.config.side, dict(record.columns)

    def read(number: int) -> Content:
        record.columns.update(given, completion=answers[number])
        try:
            return _answered(record, prompt, "completion", can_join=prompt == "prompt")
        except InputError as error:
            raise InputError(f"in completion {number + 1}, " + str(error)) from None

    if side in ("chosen", "rejected"):
        if values[number := choose_side(values, side)].get(LOSS_WEIGHT, 1) != 1:
            raise InputError(f"the {side} completion's {LOSS_WEIGHT} would be lost. Give it to the record.")
        return read(number)
    check_train_on(record.config)
    if "completion" in given:
        raise ConfigError(
            "it has both 'completion' and 'completions'."
            + Hint("To write the list", Option("prepare.ignore", ["completion"]))
            + Hint("To write the one answer", Option("prepare.ignore", [COMPLETIONS]))
        )
    return Answers(list(map(read, range(len(answers)))), values, len(values) == 2 and "rank" in values[0])


def check_train_on(config: PrepareConfig) -> None:
    if config.train_on in ("all", "each", "none"):
        raise ConfigError(
            "in a group only the answers get loss, but "
            + Option("prepare.train_on")
            + f" is {config.train_on}. Leave it out."
        )


def _opening(record: OpenRecord, side: Any) -> str | None:
    """Return the first message of a side that is a whole chat, with its role; None if it is an answer."""
    turns = peek(side, "the chosen or rejected side", record.reader) if is_messages(side) else []
    if not turns or (first := turns[0].message)["role"] == "assistant":
        return None
    return f"{first['role']}: {first['content']}"


def _prompt(record: OpenRecord, name: str) -> Conversation:
    """Other columns are for the reward, as in TRL, so beside a `prompt` only a mapped context joins it."""
    value = record.columns[name]
    if name in _CHATS:
        turns = record.reader.messages(record.columns.pop(name), name)
    elif name == "prompt" and not record.config.columns.keys() & {"input", "context"}:
        turns = record.history() + record.turns(name, "user")
    else:
        turns = record.prompt(name)
    if not any(turn.message["content"].strip() for turn in turns):
        raise InputError(f"{quote(name)} is empty. Fill it, or remove the record.")
    if turns[-1].message["role"] == "assistant":
        raise InputError(
            f"{quote(name)} ends with an answer, so it is no prompt. Remove the answer; or, to train on it, "
            "leave " + Option("prepare.train_on") + " out."
        )
    if name not in ("prompt", *_CHATS) or CHOICES in record.config.columns:
        read_choices(record, turns)
    plain: Pieces | None = None
    if _is_transcript_of(value, turns):
        plain = [(value, False)]
    elif len(turns) == 1 and not is_messages(value):
        plain = [(turns[0].message["content"], False)]
    return record.conversation(turns, name, plain)


def _pairs(name: str, prompt: str, answers: str) -> list[Shape]:
    return [Shape(name, (prompt, answer), _pair) for answer in answers.split()]


# A record takes the first that fits. Rows with one prompt list its answers from the likeliest down.
SHAPES = (
    Shape(TOKEN_SHAPE, ("input_ids",), None),
    Shape("preference", ("chosen", "rejected"), _preference),
    Shape("preference", ("chosen_messages", "rejected_messages"), _preference),
    Shape("preference", ("chosen_response", "rejected_response"), _preference),
    Shape("preference", ("response_chosen", "response_rejected"), _preference),
    Shape("preference", ("preferred_output", "non_preferred_output"), _preference),
    *(Shape(COMPLETIONS, (prompt, COMPLETIONS), _completions) for prompt in _SHARED_PROMPTS),
    *(Shape(name, (column,), _chat) for column, name in _CHATS.items()),
    *_pairs("Alpaca", "instruction", "output response answer completion"),
    *_pairs("prompt/completion", "prompt", "completion response output answer"),
    *_pairs("question/answer", "question", "answer response output completion"),
    Shape("text", ("text",), _text),
    *_pairs("query/response", "query", "response answer output completion"),
    *_pairs("input/output", "input", "output response answer completion"),
    Shape("Gemini", ("contents",), _chat),
    Shape("segments", ("segments",), _segments),
    Shape(TOKEN_SHAPE, (SEQUENCES,), None),
    Shape("Self-Instruct", ("instruction", "instances"), _task),
    Shape("preference", ("src", "response", "sort"), _source_preference),
    Shape("src/tgt", ("src", "tgt"), _source_chat),
)
# With no answer beside it, `input` is a shape only where it holds the Responses API's items.
RESPONSES = Shape("Responses", ("input",), _chat)
# Only `train_on: none` chooses these. Otherwise an answer under an unknown name would be lost in silence.
PROMPT_SHAPE = "prompts"
_PROMPT_SHAPES = tuple(
    Shape(PROMPT_SHAPE, (name,), _prompt)
    for name in ("prompt", *_CHATS, "instruction", "question", "problem", "query", "input")
)


def has_prompt(names: Container[str]) -> bool:
    return any(shape.columns[0] in names for shape in _PROMPT_SHAPES)


def prompt_shape(columns: Mapping[str, Any], mapped: Mapping[str, str]) -> Shape:
    """Return the shape that reads the record's prompt alone."""
    fitting = [shape for shape in _PROMPT_SHAPES if shape.columns[0] in columns]
    if not fitting:
        raise InputError(
            Option("prepare.train_on")
            + f" is none, but it has no 'prompt'; its fields are {listed(columns)}. Name the column with "
            + Option("prepare.columns", {"prompt": "COLUMN"}, is_example=True)
            + "."
        )
    return min(fitting, key=lambda shape: shape.columns[0] not in mapped)


class CustomShape(NamedTuple):
    name: str
    columns: tuple[str, ...]
    optional: tuple[str, ...]
    adapt: Callable[[dict[str, Any]], Mapping[str, Any]]


CUSTOM_SHAPES: dict[str, CustomShape] = {}


def register_shape(name: str, columns: Iterable[str], optional: Iterable[str] = ()) -> Callable[[F], F]:
    """Decorate a function that turns a record with these columns into a record of a built-in shape.

    It gets the `columns`, and those of `optional` that have a value. The record's other columns are read or
    reported as usual. A ValueError marks a bad record. Registered shapes are tried first.
    """
    columns, optional = as_names(columns), as_names(optional)
    if not isinstance(name, str) or not columns:
        raise ConfigError(
            'A shape needs a name and its columns, as in @register_shape("quiz", ["ask", "key"]).'
        )

    def register(function: F) -> F:
        CUSTOM_SHAPES[name] = CustomShape(name, tuple(columns), tuple(optional), function)
        return function

    return register


SHAPES_HELP = (
    "A record needs 'messages', 'conversations', 'instruction' and 'output', 'prompt' and 'completion', "
    "'question' and 'answer', 'text' or 'input_ids'. To train on answers, name your columns with "
    + Option("prepare.columns", {"prompt": "COLUMN", "completion": "COLUMN"}, is_example=True)
    + "; for a whole text, with "
    + Option("prepare.columns", {"text": "COLUMN"}, is_example=True)
    + "."
)
ANSWER_COLUMNS = ("output", "completion", "answer", "response")
LEADING_COLUMNS = (
    *("input_ids", "chosen", "rejected", "messages", "conversations", "conversation"),
    *("instruction", "prompt", "question", "text", "query", "contents", "segments"),
)

Names = tuple[str, ...]


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = {snake_name(name): item for name, item in value.items()}
    # A misspelt or null `role` still makes a message, so that the error speaks of the role.
    has_role = "role" in keys or any(str(keys.get(name)).strip().lower() in ROLES for name in ROLE_KEYS)
    return has_role and not keys.keys().isdisjoint(CONTENT_KEYS)


@lru_cache(maxsize=256)
def detect(full: Names, present: Names = (), mapped: Names = ()) -> Shape | None:
    """With one of its two columns empty a shape still fits, so that `text` cannot quietly take its place."""
    known = {*full, *present}
    fitting = [each for each in SHAPES if known.issuperset(each.columns) and set(each.columns) & set(full)]
    fitting = [each for each in fitting if each.name != COMPLETIONS or COMPLETIONS in full]
    if chosen := set(mapped) & {*LEADING_COLUMNS, *ANSWER_COLUMNS}:
        fitting = _chosen_by_mapping(fitting, chosen)
    if chosen & set(ANSWER_COLUMNS):  # one mapped answer is meant, and not the list
        fitting = [each for each in fitting if each.name != COMPLETIONS]
    alike = [shape for shape in fitting if shape.columns[0] == fitting[0].columns[0]]
    return min(
        alike,
        key=lambda shape: (shape.columns[-1] not in mapped, shape.columns[-1] not in full),
        default=None,
    )


def _chosen_by_mapping(fitting: list[Shape], chosen: set[str]) -> list[Shape]:
    """Return the shapes that read a mapped column. A preference takes a prompt too, and a chat an answer."""
    takes_prompt = "preference" if "prompt" in chosen else None
    direct = [shape for shape in fitting if chosen & set(shape.columns) or shape.name == takes_prompt]
    if direct or not chosen <= set(ANSWER_COLUMNS):
        return direct
    return [shape for shape in fitting if shape.name in ("messages", "ShareGPT")]


def unknown_shape(given: dict[str, Any]) -> str:
    for name in LEADING_COLUMNS:
        if name in given and is_missing(given[name]):
            return f"{name!r} is empty. Fill it, or remove the record."
    problem = f"no known shape has the fields {listed(given)}."
    if is_message(given):
        return f"{problem} It is one message. Save each conversation on one line, as a list of its messages."
    objects = {name: value for name, value in given.items() if isinstance(value, Mapping)}
    nested = {f"{name}.{key}": item for name, value in objects.items() for key, item in value.items()}
    for name, value in (given | nested).items():
        if not isinstance(value, list) or not value or name == "prompt":
            continue
        if isinstance(first := value[0], Mapping) and not is_message(first) and detect(tuple(filled(first))):
            shared = [each for each in _SHARED_PROMPTS if each in given and each != name]
            fix = f", with {listed(shared)} in each." if shared else "."
            return f"{problem} {quote(name)} seems to hold the records: save that list as the whole file{fix}"
        if _holds_turns(value):
            return (
                f"{problem} If {quote(name)} holds a conversation, pass "
                + Option("prepare.columns", {"messages": name})
                + "."
            )
    if prompt := next((shape.columns[0] for shape in _PROMPT_SHAPES if shape.columns[0] in given), None):
        return (
            f"{problem} It has a prompt in {quote(prompt)}, but no answer."
            + Hint("To train on answers", Option("prepare.columns", {"answer": "COLUMN"}, is_example=True))
            + Hint("If these are prompts to sample from, as for GRPO", Option("prepare.train_on", "none"))
        )
    return f"{problem} " + SHAPES_HELP


def _holds_turns(value: list[Any]) -> bool:
    try:
        turns = MessageReader(JsonValues(set()), UnusedKeys(set())).messages(value, "")
    except InputError:
        return False
    return any(turn.is_trainable for turn in turns)
