"""Turns that are no messages yet: transcripts, bare strings, pairs, and the Responses API's items."""

import re
from collections.abc import Mapping
from typing import Any

from streampack.errors import InputError
from streampack.records.checks import parse_json, quote
from streampack.records.shapes.content import Pieces
from streampack.records.shapes.values import as_list, as_object, filled, take

ROLE_KEYS = ("role", "from", "speaker")
_ASKING = ("human", "user", "input", "prompt", "query", "question", "instruction")
_ANSWERING = ("assistant", "gpt", "bot", "output", "response", "answer", "completion")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_SAYS_SOMETHING = re.compile(
    r"""["'](content|value|text|parts|(tool|function)_?calls?|refusal)["']\s*:""", re.IGNORECASE
)
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def is_saved_messages(text: str) -> bool:
    """Whether text is a list of messages saved as a string, as in a CSV cell."""
    if "[" not in text[:8]:
        return False
    start = "".join(text[:40].lower().split()).replace("'", '"')
    if start.startswith(('[{"role":', '[{"from":')):
        return _SAYS_SOMETHING.search(text) is not None  # a trip's legs have a `from` too
    return start.startswith('[{"content":') and "role" in text


def is_transcript(text: str) -> bool:
    """Whether text has the form of Anthropic's preference data."""
    return text[:16].lstrip().startswith("Human:") and "\n\nAssistant:" in text


def transcript_pieces(text: str, *, trains_last_only: bool) -> Pieces:
    """Return the transcript as it is, for a tokenizer without a template. Adjacent answers are one turn."""
    pieces, start, trained = [], 0, False
    for match in _SPEAKER.finditer(text):
        pieces += [(text[start : match.start()], trained), (match[0], False)]
        start, trained = match.end(), match[1] == "Assistant"
    pieces.append((text[start:], trained and bool(text[start:].strip())))
    turn_starts = [at for at in range(2, len(pieces), 2) if pieces[at][1] and not pieces[at - 2][1]]
    first = max(turn_starts, default=0) if trains_last_only else 0
    return [(piece, flag and at >= first) for at, (piece, flag) in enumerate(pieces)]


def items_of(value: Any, column: str) -> list[Any]:
    """Return the column's turns, in which a string or a pair of strings has been given its roles."""
    if isinstance(value, str) and is_transcript(value):
        _, *pieces = _SPEAKER.split(value)
        turns = [
            {"role": who, "content": text.removeprefix(" ")}
            for who, text in zip(pieces[::2], pieces[1::2], strict=True)
        ]
        return turns if pieces[-1].strip() else turns[:-1]  # a prompt ends in the opening of the answer
    items = as_list(value, quote(column))
    if items and all(isinstance(item, str) and not item.lstrip().startswith('{"') for item in items):
        if len(items) % 2:
            raise InputError(
                f"{quote(column)} is a list of {len(items)} strings, so it is not clear who says which. The "
                "user and the assistant must take turns, and the assistant must end. Give each string a "
                "role."
            )
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(items)]
    return items


def messages_in(item: Any) -> list[dict[str, Any]]:
    """Return one item of a list as messages with a role, each with the keys that have a value."""
    if type(item) is not dict:
        if isinstance(item, list | tuple) and len(item) == 2:
            item = {"user": item[0], "assistant": item[1]}
        item = as_object(item, "it")
    keys = filled(item)
    if keys.get("type") == "message":
        del keys["type"]
    if "author" in keys and keys.keys().isdisjoint(ROLE_KEYS) and isinstance(keys["author"], Mapping):
        keys |= filled(keys.pop("author"))  # Harmony's holds the role and the name
    if (speaker := take(keys, ROLE_KEYS)) is not None:
        return [keys | {"role": speaker}]
    if str(keys.get("type")) in _RESPONSE_ITEMS:
        return [_RESPONSE_ITEMS[keys.pop("type")](keys)]
    if "parts" in keys:  # Gemini leaves the user's role out
        return [keys | {"role": "user"}]
    asking, answering = (
        next((name for name in names if name in item or name in keys), None)
        for names in (_ASKING, _ANSWERING)
    )
    if asking is None or answering is None:
        raise InputError(f"it has no 'role'; its keys are {quote(list(item))}. Add or rename one.")
    system, question = keys.pop("system", ""), keys.pop(asking, None)
    before = [{"role": "system", "content": system}] if system else []
    answer = {"role": "assistant", "content": keys.pop(answering, None)}
    return [*before, {"role": "user", "content": question}, keys | answer]


def _reasoning_item(keys: dict[str, Any]) -> dict[str, Any]:
    """Return its full text if the log has that, and otherwise its summary."""
    parts = as_list(keys.get("content") or keys.get("summary") or [], "its reasoning")
    texts = [str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in parts]
    return {"role": "assistant", "content": "", "reasoning_content": "\n\n".join(texts)}


def _reply_item(keys: dict[str, Any]) -> dict[str, Any]:
    call = {"tool_call_id": keys.pop("call_id")} if "call_id" in keys else {}
    content = keys.pop("output", "")
    return keys | call | {"role": "tool", "content": content}


_RESPONSE_ITEMS: dict[Any, Any] = {
    "function_call": lambda keys: {"role": "assistant", "function_call": keys},
    "function_call_output": _reply_item,
    "reasoning": _reasoning_item,
}


def calls_in_text(content: Any) -> tuple[str, list[Any]]:
    """Return the reasoning and the calls of a message that holds its calls in the place of text."""
    if not isinstance(content, str):
        return "", content if isinstance(content, list) else [content]
    thought = _THOUGHT.match(content)
    content = content[thought.end() :] if thought else content
    tagged = _TAGGED_CALL.findall(content) if not _TAGGED_CALL.sub("", content).strip() else []
    parsed = [parse_json(text, "the call") for text in tagged or [content]]
    calls = [call for each in parsed for call in (each if isinstance(each, list) else [each])]
    return thought[1].strip() if thought else "", calls
