"""The forms in which a record may give one item of media, and what it may say of that item."""

import base64
import contextlib
import functools
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np

from streampack.errors import ConfigError, Hint, InputError, Option
from streampack.media.kind import ENCODED_KEYS, MediaError, MediaKind
from streampack.records.checks import as_text, kind_of, listed, quote
from streampack.records.shapes.content import GivenMedia
from streampack.records.shapes.values import filled, snake_name
from streampack.storage.urls import redact

_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_BASE64_START = re.compile(r"[\w+/-]{32}", re.ASCII)
_MAX_ADDRESS = 4096


class Beside(NamedTuple):
    """What a part says of an item that lies in the record's column."""

    position: int | None
    options: dict[str, Any]


def with_columns(items: list[GivenMedia], reading: Any) -> list[GivenMedia]:
    """Give one kind's items the options in their open record's columns: one value for all, or one each."""
    if not items:
        return items
    kind, options = items[0].kind, [dict(item.options or {}) for item in items]
    for column in kind.option_columns.keys() & reading.columns.keys():
        value = reading.columns.pop(column)
        values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value] * len(items)
        if len(values) != len(items):
            raise InputError(f"it has {len(items)} {kind.plural}, but {len(values)} in {column!r}. Mend it.")
        for own, each in zip(options, values, strict=True):
            if each not in (None, ""):  # as in a table's empty cell
                own.setdefault(kind.option_columns[column], each)
    columns = {option: column for column, option in kind.option_columns.items()}
    used = {*reading.kept, *map(snake_name, reading.config.index_columns)}
    for name, option in kind.option_keys.items():
        # It may as well tell where the file was cut from a longer one.
        if name in reading.columns and name not in used and option in columns and option not in options[0]:
            raise ConfigError(
                f"{quote(name)} may be the {option} of a part of its {kind.noun}, but nothing reads it."
                + Hint("If it is", Option("prepare.columns", {columns[option]: name}))
                + Hint("If the whole file is meant", Option("prepare.ignore", [name]))
            )
    return [item._replace(options=own or None) for item, own in zip(items, options, strict=True)]


def as_media(value: Any, kind: MediaKind, name: str, notes: set[str]) -> GivenMedia:
    """Take a file's bytes, a data URL, a library's object, a path or an address; or an object with one."""
    inner_keys, options = (*kind.source_keys, "file_uri", "fileuri"), dict[str, Any]()
    while isinstance(value, Mapping):
        keys = filled(value)
        options = {option: keys[key] for key, option in kind.option_keys.items() if key in keys} | options
        if (key := next((key for key in inner_keys if not _is_blank(keys.get(key, ""))), None)) is None:
            raise InputError(f"{name} has neither 'bytes', 'path' nor 'url', but {listed(keys)}. Add one.")
        value = keys[key]
        if key in ENCODED_KEYS and isinstance(value, str) and not _DATA_URL.match(value):
            value = _from_base64(value, name)
    if isinstance(value, str | os.PathLike):
        text = as_text(os.fspath(value), name).strip()
        if match := _DATA_URL.match(text):
            payload = unquote_to_bytes(text[match.end() :])
            value = _from_base64(payload, name) if match[1].lower().endswith("base64") else payload
        elif (value := bare_base64(text, kind)) is None:
            return _by_address(text, kind, name)._replace(options=options or None)
    try:
        value = kind.as_payload(value, notes)
    except MediaError as error:
        raise InputError(f"{name} {error}.") from None
    if (inner := kind.member_kind) and isinstance(value, list | tuple) and value:
        members = (
            as_media(each, inner, f"{inner.noun} {at} of {name}", notes) for at, each in enumerate(value, 1)
        )
        return GivenMedia(kind, name, b"", options=options or None, members=tuple(members))
    if not isinstance(value, bytes | bytearray):
        raise InputError(f"{name} is {kind_of(value)}. Give a path, a data URL or the bytes of its file.")
    check_size(len(value), kind, name)
    return GivenMedia(kind, name, bytes(value), options=options or None)


def bare_base64(text: str, kind: MediaKind) -> bytes | None:
    """Return the file that the text encodes. A path may have the same letters, but encodes no such file."""
    with contextlib.suppress(InputError):
        if _BASE64_START.match(text) and kind.recognises(data := _from_base64(text, "")):
            return data
    return None


def check_size(size: int, kind: MediaKind, name: str) -> None:
    if size > kind.max_bytes:
        raise InputError(f"{name} is over the limit of {kind.max_bytes >> 20} MiB. Scale it down.")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | bytes) and not value


def _by_address(text: str, kind: MediaKind, name: str) -> GivenMedia:
    if not 0 < len(text) <= _MAX_ADDRESS or "\0" in text:
        raise InputError(
            f"{name} is {quote(text)}, which is no path, and no {kind.noun} in base64. Encode its file again."
        )
    return GivenMedia(kind, f"{name} ({redact(text)[:200]!r})", b"", text)


def _from_base64(text: str | bytes, name: str) -> bytes:
    """Decode base64 in either alphabet, with or without line breaks and padding."""
    try:
        data = b"".join((text.encode("ascii") if isinstance(text, str) else text).split()).rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError(f"{name} is not valid base64. Encode its file again.") from None


@functools.cache
def _address(kind: MediaKind) -> re.Pattern[str]:
    ending = "|".join(kind.extensions)
    return re.compile(rf"data:{kind.record_name}/|[^\n?]{{1,1000}}\.({ending})(\?|\Z)", re.IGNORECASE)


def looks_like(value: Any, kind: MediaKind) -> bool:
    if isinstance(value, list | tuple):
        return any(looks_like(first, kind) for first in value[:1])
    if isinstance(value, dict):
        return kind.recognises(value) or any(looks_like(value.get(key), kind) for key in kind.source_keys)
    if isinstance(value, str):
        return bool(_address(kind).match(value) or bare_base64(value, kind))
    return kind.recognises(value)


def lists_members(value: Any, kind: MediaKind) -> bool:
    """Whether a list is one item, as a list of frames or of samples is, and not several."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, int | float | np.number):
        return "array" in kind.source_keys
    return bool(kind.member_kind and not isinstance(first, list) and looks_like(first, kind.member_kind))
