"""One stop with all the questions: take each one's first hint for granted, and see what is asked next."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from streampack.config.prepare import PrepareConfig, prepare_config
from streampack.errors import (
    ConfigError,
    Hint,
    InputError,
    Message,
    Option,
    Settings,
    StreampackError,
    hints_in,
    safe_text,
)
from streampack.records.record import Record, singly
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.shapes.unused_keys import LABEL, key_kind_of
from streampack.storage.urls import is_local
from streampack.write.build import Preparation
from streampack.write.inputs.files import Input
from streampack.write.inputs.formats import InputReader

_MAX_QUESTIONS = 30
_MAX_INPUTS = 8
_MAX_SIZE = 1 << 20  # characters, over all the records that are tried
TRIED_RECORDS = 200  # of each input
# A tokenizer that is loaded already cannot follow these.
_OF_THE_TOKENIZER = {"tokenizer", "processor", "chat_template", "template_variables", "special_text"}

Placed = tuple[str, Record]  # a record, and where it is
# Gives some records, as a config would read them.
Records = Callable[[PrepareConfig, ShapeReader], Iterable[Placed]]


def answers_to(error: object) -> list[Hint]:
    """Return the hints that change how a record is read. Skipping it, or its bad label, is no such answer."""

    def only_skips(hint: Hint) -> bool:
        option = hint.options[0]
        is_label = option.name == "ignore" and any(key_kind_of(name) is LABEL for name in option.value or ())
        return option.name == "on_error" or (is_label and not isinstance(error, ConfigError))

    return [hint for hint in hints_in(error) if not only_skips(hint)]


def following(config: PrepareConfig, options: Iterable[Option]) -> PrepareConfig:
    """Return the config with these options added to its own."""
    values: dict[str, Any] = dict(config)
    for option in options:
        values[option.name] = _merged(values[option.name], option.value)
    return prepare_config(**values)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict):
        return old | new
    return list(dict.fromkeys([*old, *new])) if isinstance(old, tuple | list) else new


def first_records(inputs: Sequence[Input], preparation: Preparation) -> Records:
    """Return the starts of those inputs that cost little to read again."""
    cheap = [each for each in inputs if each.dataset is not None or (is_local(each.url) and not each.is_pipe)]
    spread = cheap[:: -(-len(cheap) // _MAX_INPUTS)] if cheap else []

    def records(config: PrepareConfig, shapes: ShapeReader) -> Iterator[Placed]:
        reader = InputReader(preparation.storage, config, shapes, [], preparation.token_file_options)
        for source in spread:
            shapes.start_file()
            with contextlib.closing(singly(reader.read(source))) as items:
                yield from ((f"{source.name}, {each.place}", each) for each in islice(items, TRIED_RECORDS))

    return records


@contextlib.contextmanager
def all_at_once(preparation: Preparation, records: Records, *, can_skip: bool = True) -> Iterator[None]:
    """Add to a question that leaves this block those that would follow it, and the settings to paste."""
    try:
        yield
    except (InputError, ConfigError) as error:
        error.args = (_all_questions(error, preparation, records, can_skip),)
        raise


def _all_questions(error: StreampackError, preparation: Preparation, records: Records, can_skip: bool) -> str:
    questions = [error]
    pasted: list[Option] = []
    config, is_complete = preparation.config, True
    for question in islice(questions, _MAX_QUESTIONS):  # the list grows
        answers = answers_to(question)
        for hint in (each for each in answers if can_follow(each, config)):
            after = next_question(preparation, following(config, hint.options), records, can_skip)
            if after is None or not is_same(after, question):
                break
        else:
            is_complete = False
            break
        # A later hint only shows what else would be asked. It may drop what the first one would use.
        pasted += hint.options if hint is answers[0] else ()
        is_complete &= hint is answers[0]
        config = following(config, hint.options)
        if after is not None and not any(is_same(after, each) for each in questions):
            questions.append(after)
    if len(questions) == 1 and not (pasted and isinstance(error, ConfigError)):
        return str(error)
    text = Message(str(error))
    if len(questions) > 1:
        text = Message(f"The records raise {len(questions)} questions.")
        for number, question in enumerate(questions, 1):
            text += f"\n{number}. " + str(question)
    if pasted:
        which = "the first answer" if len(questions) == 1 else "the first answer to each"
        rest = "" if is_complete else " that needs no value from you"
        text += f"\nFor {which}{rest}, add:" + _settings(preparation.config, pasted)
    return safe_text(text)


def is_same(one: StreampackError, other: StreampackError) -> bool:
    """Whether two errors ask the same, even of different records."""
    return answers_to(one) == answers_to(other)


def can_follow(hint: Hint, config: PrepareConfig) -> bool:
    is_known = all(each.key == f"prepare.{each.name}" and hasattr(config, each.name) for each in hint.options)
    try:
        return is_known and hint.is_usable and following(config, hint.options) != config
    except ConfigError:
        return False


def _settings(config: PrepareConfig, options: list[Option]) -> Settings:
    added: dict[str, Any] = {}
    for option in options:
        added[option.key] = _merged(added.get(option.key), option.value)
    merged = [Option(key, _merged(getattr(config, Option(key).name), value)) for key, value in added.items()]
    return Settings(tuple(Option(key, value) for key, value in added.items()), tuple(merged))


def next_question(
    preparation: Preparation, config: PrepareConfig, records: Records, can_skip: bool = True
) -> StreampackError | None:
    """Return the first question that some records raise under the config. Nothing is written."""
    faults: list[InputError] = []
    examples, count, size = [], 0, 0
    try:
        shapes = ShapeReader(config, can_skip=can_skip)
        for count, (where, record) in enumerate(records(config, shapes), 1):  # noqa: B007
            try:
                if record.fault is None:
                    example = shapes.read(
                        record.value, from_arrow=record.from_arrow, value_types=record.value_types
                    )
                    if not example.media and size < _MAX_SIZE:  # media is not fetched for this
                        size += example.size()
                        examples.append((where, example))
            except ConfigError as error:
                return ConfigError(f"{where}: " + str(error))
            except InputError as error:
                faults.append(InputError(f"{where}: " + str(error)))
        if fault := _first_that_stops(faults, count, config):
            return fault
        if any(getattr(config, name) != getattr(preparation.config, name) for name in _OF_THE_TOKENIZER):
            return None
        outcomes = preparation.under(config).convert([example for _, example in examples])
    except StreampackError as error:
        return error if answers_to(error) else None
    faults = [
        InputError(f"{where}: " + str(outcome))
        for (where, _), outcome in zip(examples, outcomes, strict=True)
        if isinstance(outcome, InputError)
    ]
    return _first_that_stops(faults, len(examples), config)


def _first_that_stops(faults: list[InputError], records: int, config: PrepareConfig) -> InputError | None:
    questions = [fault for fault in faults if answers_to(fault)]
    stops = questions and (config.on_error != "skip" or is_most(len(questions), records))
    return questions[0] if stops else None


def is_most(rejected: int, records: int) -> bool:
    """Whether so many of an input's records were rejected that the fault is in how the input is read."""
    return rejected > max(records / 2, 1)


def refuse_lost_inputs(rejects: Iterable[tuple[str, str]], records: Counter[str]) -> None:
    """Stop if skipping has lost most of an input over something that one setting would answer.

    Each reject is given as its input's number, and its place with its error.
    """
    counts: Counter[tuple[str, str]] = Counter()
    firsts: dict[tuple[str, str], str] = {}
    for number, error in rejects:
        if answers := answers_to(error):
            counts[question := (number, answers[0].options[0].key)] += 1
            firsts.setdefault(question, error)
    for question, count in counts.items():
        number = question[0]
        if is_most(count, records[number]):
            raise InputError(
                f"{count:,} of an input's {records[number]:,} records would be rejected, which is too many "
                "to skip. Filter them out, or answer for the first, at " + firsts[question]
            )
