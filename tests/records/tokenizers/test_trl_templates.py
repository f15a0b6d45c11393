"""The check of every chat template that TRL ships, at the level of text. `pytest -s` prints the counts."""

import contextlib
import re
from collections import Counter

import pytest

from streampack.errors import InputError
from streampack.records.tokenizers.template import ChatTemplate
from streampack.records.tokenizers.turns import PromptLocator, TurnFinder
from tests.write.support import WEATHER, call, chat, example_of, reply, say, trl_templates

# Each word tells who says it: A is in an answer, C in a call, and P in anyone else's message.
CALLING = [say("user", "P1?"), say("assistant", None, tool_calls=[call("C1")])]
ONE_TURN, THREE_TURNS, CALL, CALL_AND_ANSWER, EMPTY_REPLY = (
    example_of(record).content
    for record in (
        chat("P1?", "A1."),
        chat("P1?", " A1, é.", " P2?\n", "A2.\n\n A3.", "P3?", "A4."),
        {"messages": CALLING, "tools": [WEATHER]},
        {"messages": [*CALLING, reply("P2"), say("assistant", "A1.")], "tools": [WEATHER]},
        {"messages": [*CALLING, reply(""), say("assistant", "A1.")], "tools": [WEATHER]},
    )
)
WORD = re.compile(r"\b[ACP]\d\b")
CONTROL_AT_END = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])\s*$")


def checked_spans(finder, conversation):
    """Each span must have its own turn's words, no others, and an end-of-turn token or a note."""
    notes = set()
    text, places, _ = finder.find(conversation, notes)
    spans = [text[start:end] for start, end in places.values()]
    answers = [message for message in conversation.messages if message["role"] == "assistant"]
    assert list(map(WORD.findall, spans)) == [WORD.findall(str(answer)) for answer in answers]
    for span, (_, end) in zip(spans, places.values(), strict=True):
        assert CONTROL_AT_END.search(span) or (
            end == len(text) and any("no end-of-turn" in note for note in notes)
        )
    return spans


def check_opening(finder):
    """The model is given the generation prompt, so loss starts where the text leaves it."""
    text, places, _ = finder.find(ONE_TURN, set())
    prompt = finder.template.render(ONE_TURN.messages[:1], prompt=True)
    shared = next(
        (index for index, pair in enumerate(zip(text, prompt, strict=False)) if len(set(pair)) > 1),
        len(prompt),
    )
    assert text[places[1][0] : shared] in ("", "<")


def check_calls(finder):
    try:
        checked_spans(finder, CALL)
        checked_spans(finder, CALL_AND_ANSWER)
    except InputError:
        with contextlib.suppress(InputError):
            text = finder.template.render(CALL_AND_ANSWER.messages, CALL_AND_ANSWER.tools)
            assert WORD.findall(text) != ["P1", "C1", "P2", "A1"], (
                "it renders the whole chat, yet was refused"
            )
        return "tool calls cannot be rendered, and are refused"
    assert checked_spans(finder, EMPTY_REPLY) == checked_spans(finder, CALL_AND_ANSWER)
    return "tool calls pass"


def check_template(source):
    """Yields what was seen to hold."""
    own, derived = (
        TurnFinder(ChatTemplate(source, {"bos_token": "<bos>", "eos_token": "<eos>"}), []) for _ in "ab"
    )
    derived.template.has_markers = False
    for finder in (own, derived):
        checked_spans(finder, ONE_TURN)
    pairs = list(
        zip(*([span.strip() for span in checked_spans(f, THREE_TURNS)] for f in (own, derived)), strict=True)
    )
    check_opening(derived)
    yield "plain chats pass"
    yield check_calls(own)
    if own.template.has_markers:
        assert all(theirs.endswith(ours) or ours.endswith(theirs) for theirs, ours in pairs)
        yield (
            "markers agree"
            if all(theirs == ours for theirs, ours in pairs)
            else "markers open a turn elsewhere"
        )
    locator, text = PromptLocator(own.template), own.template.render(THREE_TURNS.messages)
    if (places := locator.by_skeleton(THREE_TURNS, text)) is not None:
        assert places == locator.by_marks(THREE_TURNS, text)
        yield "prompts are found the quick way"


@pytest.mark.slow
@pytest.mark.long
def test_every_template_gives_right_spans_or_a_refusal():
    counts = Counter()
    for path in sorted(trl_templates().glob("*.jinja")):
        try:
            counts.update(check_template(path.read_text()))
        except (AssertionError, InputError) as error:
            error.add_note(f"The template is {path.name}.")
            raise
    print("".join(f"\n{count:4} {outcome}" for outcome, count in counts.items()))
    assert counts["tool calls pass"] > counts["plain chats pass"] / 2
    assert counts["markers agree"] > 4 * counts["markers open a turn elsewhere"]
    assert counts["prompts are found the quick way"] > counts["plain chats pass"] / 2
