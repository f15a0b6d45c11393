"""The shapes of a record: a table of the columns that each needs, and a small function that reads them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from streampack.config.prepare import PrepareConfig, as_names
from streampack.errors import ConfigError, InputError, Option
from streampack.formats.samples.group import SEQUENCES
from streampack.records.checks import as_text, quote
from streampack.records.shapes.answers import COMPLETIONS, choose_side, read_completions
from streampack.records.shapes.content import TOKEN_SHAPE, Answers, Conversation, Document, Pieces
from streampack.records.shapes.items import is_saved_messages, is_transcript, transcript_pieces
from streampack.records.shapes.leftovers import PROMPT, is_empty
from streampack.records.shapes.messages import MessageReader
from streampack.records.shapes.reading import Reading, is_messages, up_to_last_question
from streampack.records.shapes.values import JsonValues, as_flag, as_list, as_object, filled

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


def _text(record: Reading, name: str) -> Document:
    text = as_text(record.columns.pop(name), quote(name))
    if not text or text.isspace():
        raise InputError(f"{quote(name)} is empty. Fill it, or remove the record.")
    if is_transcript(text):
        record.notes.add(
            "a Human:/Assistant: transcript is trained whole; to train its answers, pass "
            + Option("prepare.columns", {"messages": name})
        )
    return Document(text)


def _segments(record: Reading, name: str) -> Document:
    """Axolotl's template-free form."""
    pieces = []
    for item in as_list(record.columns.pop(name), quote(name)):
        keys = filled(as_object(item, "a segment"))
        if (trained := as_flag(keys.pop("label", None))) is None:
            raise InputError(f"the segment {quote(item)} has no 'label' that is true or false. Add one.")
        pieces.append((as_text(keys.pop("text", None), "a segment's 'text'"), trained))
        record.reader.leftovers.update({f"messages.{key}": value for key, value in keys.items()})
    if not any(trained and text.strip() for text, trained in pieces) and record.config.train_on != "all":
        raise InputError(
            "no segment with text has the label true, so nothing would be trained. Remove the record."
        )
    return Document("".join(text for text, _ in pieces), None if record.config.train_on == "all" else pieces)


def _chat(record: Reading, name: str) -> Content:
    value = record.columns.pop(name)
    turns = record.reader.messages(value, name)
    if name == "conversation" and len(turns) == 2 and _is_bare_output(value, turns[0].message["content"]):
        record.columns["output"] = turns[1].message["content"]
        return _text(record, "output")
    beside = [each for each in _LATE_ANSWERS if each in record.columns and each not in record.kept]
    late = next((each for each in beside if each in record.config.columns), beside[0] if beside else None)
    if late in record.config.columns and turns and turns[-1].message["role"] == "assistant":
        record.notes.add("the mapped answer took the place of the last answer in the messages")
        turns = up_to_last_question(turns)
    if late and turns and turns[-1].message["role"] != "assistant":
        for turn in turns:
            turn.is_context = True
        return record.conversation(turns + record.turns(late, "assistant"), late)
    is_text = isinstance(value, str) and is_transcript(value)
    return record.conversation(turns, name, transcript_pieces(value) if is_text else None)


def _is_bare_output(value: Any, question: str) -> bool:
    """XTuner keeps a plain document as one pair with an empty `input`."""
    return not question and isinstance(value, list) and isinstance(value[0], Mapping) and "output" in value[0]


def _pair(record: Reading, prompt: str, answer: str) -> Conversation:
    return _answered(record, prompt, answer, can_join=prompt == "prompt")


def _answered(record: Reading, prompt: str, answer: str, *, can_join: bool) -> Conversation:
    """`can_join` says that two plain texts also make sense end to end, with no template."""
    asked, said = record.columns[prompt], record.columns[answer]
    turns = record.prompt(prompt) + record.turns(answer, "assistant")
    plain: Pieces | None = None
    if can_join and isinstance(asked, str) and isinstance(said, str):
        if is_transcript(asked):
            plain = [(asked, False), (said, True)]
            turns[-1].message["content"] = turns[-1].message["content"].removeprefix(" ")
        elif len(turns) == 2:
            plain = [(turns[0].message["content"], False), (turns[1].message["content"], True)]
    return record.conversation(turns, answer, plain)


def _preference(record: Reading, chosen: str, rejected: str) -> Content:
    columns, name = record.columns, record.side(chosen, rejected)
    del columns[rejected if name == chosen else chosen]
    if isinstance(columns.get("input"), dict):  # OpenAI nests messages and tools under `input`
        columns.update(filled(columns.pop("input")))
    side = columns[name]
    if is_messages(side) and _opens_a_chat(record, side):
        # Such files repeat the prompt, and often the chosen side, in other columns.
        record.excused = (PROMPT,)
        return _chat(record, name)
    prompt = next((each for each in _SHARED_PROMPTS if each in columns and not is_empty(columns[each])), None)
    if prompt is not None:
        return _answered(record, prompt, name, can_join=prompt == "prompt")
    return (
        _text(record, name) if isinstance(side, str) and not is_saved_messages(side) else _chat(record, name)
    )


def _completions(record: Reading, prompt: str, _: str) -> Content | Answers:
    answers, values = read_completions(record.columns)
    record.has_sides, side, given = True, record.config.side, dict(record.columns)

    def read(number: int) -> Content:
        record.columns.update(given, completion=answers[number])
        try:
            return _answered(record, prompt, "completion", can_join=prompt == "prompt")
        except InputError as error:
            raise InputError(f"in completion {number + 1}, " + str(error)) from None

    if side in ("chosen", "rejected"):
        return read(choose_side(values, side))
    check_train_on(record.config)
    if "completion" in given:
        raise ConfigError(
            "it has both 'completion' and 'completions'. Pass "
            + Option("prepare.ignore")
            + " for one of them."
        )
    return Answers(list(map(read, range(len(answers)))), values, len(values) == 2 and "rank" in values[0])


def check_train_on(config: PrepareConfig) -> None:
    if config.train_on in ("all", "each"):
        raise ConfigError(
            "in a group only the answers get loss, but "
            + Option("prepare.train_on")
            + f" is {config.train_on}. Leave it out."
        )


def _opens_a_chat(record: Reading, side: Any) -> bool:
    reader = MessageReader(JsonValues(set(), record.reader.values.from_arrow), record.reader.judge)
    turns = reader.messages(side, "the chosen or rejected side")
    return bool(turns) and turns[0].message["role"] != "assistant"


def _pairs(name: str, prompt: str, answers: str) -> list[Shape]:
    return [Shape(name, (prompt, answer), _pair) for answer in answers.split()]


# A record takes the first that fits. Rows with one prompt list its answers from the likeliest down.
SHAPES = (
    Shape(TOKEN_SHAPE, ("input_ids",), None),
    Shape("preference", ("chosen", "rejected"), _preference),
    Shape("preference", ("chosen_messages", "rejected_messages"), _preference),
    Shape("preference", ("chosen_response", "rejected_response"), _preference),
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
)
# With no answer beside it, `input` is a shape only where it holds the Responses API's items.
RESPONSES = Shape("Responses", ("input",), _chat)


class OwnShape(NamedTuple):
    name: str
    columns: tuple[str, ...]
    optional: tuple[str, ...]
    adapt: Callable[[dict[str, Any]], Mapping[str, Any]]


OWN_SHAPES: dict[str, OwnShape] = {}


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
        OWN_SHAPES[name] = OwnShape(name, tuple(columns), tuple(optional), function)
        return function

    return register
