"""Checks on the values inside records, and the limits on their size."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from streampack.errors import InputError

MAX_RECORD_CHARACTERS = 64 << 20
MAX_DEPTH = 100

TOO_LARGE = (
    f"the record is larger than the limit of {MAX_RECORD_CHARACTERS >> 20} MiB. "
    "Split it, or save the file with one record on each line."
)
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}


def quote(value: Any) -> str:
    """Return a value as an error shows it: escaped and short."""
    text = repr(value[:61] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def listed(names: Iterable[str]) -> str:
    shown = [quote(name) for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "no field"


def kind_of(value: Any) -> str:
    return (
        f"the number {value}"
        if type(value) in (int, float)
        else _KINDS.get(type(value), type(value).__name__)
    )


def load_fault(name: str, error: Exception) -> str:
    """Why a tokenizer or processor was not loaded. The Hub takes a missing folder for a misspelt name."""
    if name.startswith((".", "/", "~")) and not os.path.exists(name):
        return "there is no such folder."
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def is_missing(value: Any) -> bool:
    """Return True for null, and for the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and value != value)


@lru_cache(maxsize=4096)
def plain_name(name: Any) -> str:
    """Return a column name as it is compared: `Input IDs` and `input_ids` are one name."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").lower().split())


def with_plain_names(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    result = {plain_name(name): value for name, value in mapping.items()}
    if len(result) < len(mapping):
        check_distinct(mapping)
    return result


def check_distinct(names: Collection[Any], plain: Callable[[Any], str] = plain_name) -> None:
    for clash, count in Counter(map(plain, names)).most_common(1):
        if count > 1:
            same = listed(name for name in names if plain(name) == clash)
            raise InputError(f"the names {same} mean the same. Remove or rename one.")


def as_text(value: Any, what: str) -> str:
    """Return text that a tokenizer can take. Whole numbers count, as they have only one spelling."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, but is {kind_of(value)}. Save it as a string.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise InputError(TOO_LARGE)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{what} holds half a character, {quote(value[error.start])}, as when text is cut inside an "
                "emoji. Remove it."
            ) from None
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InputError(f"the key {quote(name)} appears twice in one object. Remove one.")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Return the JSON value at `start`, and where it ends. Bad syntax raises JSONDecodeError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except (json.JSONDecodeError, InputError):
        raise
    except ValueError:
        raise InputError("a number has thousands of digits. Save it as a string.") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        check_depth(value)
    return value, end


def parse_json(text: str, what: str) -> Any:
    """Return the one JSON value that the text holds."""
    text = text.strip()
    try:
        value, end = decode_json(text)
        if end < len(text):
            raise json.JSONDecodeError("More follows the value", text, end)
    except json.JSONDecodeError as error:
        raise InputError(f"{what} is not valid JSON: {json_fault(error)}") from None
    return value


def json_fault(error: json.JSONDecodeError) -> str:
    """Return what is wrong, where, and the likely cure."""
    rest = error.doc[error.pos : error.pos + 30]
    fault = error.msg.removesuffix(" at").removesuffix(" starting")
    if rest.startswith(("'", "None", "True", "False")):
        fix = "This looks like Python's notation: save it with json.dumps."
    elif rest.startswith(("//", "/*", "#")):
        fix = "JSON has no comments: remove it."
    elif not rest.strip() or fault.startswith("Unterminated"):
        fix = "It seems to be cut short: complete or remove it."
    else:
        fix = "Mend or remove it."
    return f"{fault[0].lower()}{fault[1:]} at {quote(rest) if rest.strip() else 'the end'}. {fix}"


def check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, dict | list)
        ]
        if not level:
            return
    raise InputError(TOO_DEEP)
