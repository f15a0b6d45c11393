"""Which media a record has, where in its text each item belongs, and which of its files each one is.

Items lie in a column such as `image` or `images`, in a message's own `images`, in typed parts, between Qwen's
`<img>` tags, or in a tar sample's files, which go by name, with 2 before 10. Marks such as `<image_1>` count
only in a record without `<image>`. Items fill the marks in order, or by their parts' `index`, from 0 or 1, if
those all differ.

A line break that sets off a picture at either end of a message is dropped, since the template places pictures
in its own way; a template that takes only plain strings keeps it. ms-swift's `<ref-object>` is filled in from
`objects`. Its `<bbox>` is refused, since each model writes boxes in its own way. Where each answer of a chat
is a sample, it has the media before it, and shares no prefix.
"""

import copy
import functools
import re
from typing import Any

import numpy as np

from streampack.config.prepare import FIRST_OPTION
from streampack.errors import ConfigError, Hint, InputError, Option
from streampack.media.kind import MAX_SPANS, MediaKind
from streampack.media.kinds import KINDS
from streampack.records.checks import is_missing, quote
from streampack.records.shapes.answers import check_same_media
from streampack.records.shapes.content import Answers, Conversation, Document, GivenMedia
from streampack.records.shapes.media_items import Beside, as_media, lists_members, looks_like, with_columns
from streampack.records.shapes.open_record import OpenRecord
from streampack.records.shapes.places import (
    GIVERS,
    fill_objects,
    mark_addresses,
    mark_foreign,
    rewrite,
    texts_of,
)
from streampack.records.shapes.unused_keys import is_empty
from streampack.records.shapes.values import as_list, snake_name

_SAVED_LIST = re.compile(r"\s*\[\s*[\]\"'{]")  # as in a table's cell


class _Patterns:
    def __init__(self, kind: MediaKind) -> None:
        ending, name, mark = "|".join(kind.extensions), kind.record_name, kind.mark
        self.file = re.compile(rf"(.+\.)?({ending})")
        self.place = re.compile(rf"{mark}([0-9]{{1,9}}){mark}|<{name}>|{mark}")  # for the first, see `Parts`
        # LLaVA's data sets the tags at either end of a message apart with line breaks, as templates do too.
        self.set_apart = re.compile(rf"\A(?:<{name}>(?:\r?\n)?)+|(?:(?:\r?\n)?<{name}>)+(?:\r?\n)?\Z")


_patterns = functools.cache(_Patterns)


def take_media(content: Document | Conversation | Answers, reading: OpenRecord) -> tuple[GivenMedia, ...]:
    """Return each kind's items in the order of the text, which is left with a mark for each.

    Their columns leave the reading.

    A record that lists messages must say which of them holds an item. In any other, they may come first.
    """
    if "objects" in reading.columns and not isinstance(content, Answers):
        fill_objects(content, reading.columns)
    if isinstance(content, Answers):  # pairs may share their chosen side, whose marks are changed in place
        content.contents = list(map(copy.deepcopy, content.contents))
    media: list[GivenMedia] = []
    for kind in reversed(KINDS):  # a later kind may name a sample's files of an earlier one as its members
        values = enumerate(_take_values(content, reading, kind, media), 1)
        items = [as_media(value, kind, f"{kind.noun} {number}", reading.notes) for number, value in values]
        media[:0] = with_columns(items, reading)
    if not media:
        for kind in KINDS:
            if kind.tag_may_be_text:
                _refuse_unread(reading, kind)
    return tuple(media)


def _take_values(
    content: Document | Conversation | Answers, reading: OpenRecord, kind: MediaKind, taken: list[GivenMedia]
) -> list[Any]:
    files, given = _files_of(reading.columns, kind), _column_values(reading.columns, kind)
    contents = content.contents if isinstance(content, Answers) else [content]
    values, *of_others = (_place_values(each, reading, kind, given, files, taken) for each in contents)
    for other in of_others:
        check_same_media(values, other)
    if not values:
        return []
    # A record may name a file that another kind would take, as it does for the sound of `KEY.webm`.
    files = [name for each in KINDS for name in _files_of(reading.columns, each)]
    return _from_files(values, files, reading.columns, kind)


def _place_values(
    content: Document | Conversation,
    reading: OpenRecord,
    kind: MediaKind,
    given: list[Any],
    files: list[str],
    taken: list[GivenMedia],
) -> list[Any]:
    """Return the items of one text or chat in the order of its marks, which are made plain."""
    read = reading.reader.values
    mark_addresses(content, kind, read)
    is_foreign = False
    if (given or files) and not _marks_in(content, kind):
        is_foreign = mark_foreign(content, kind, given or files, read)
    parts = {at: source for at, (its_kind, source) in enumerate(read.media) if its_kind == kind}
    if not (given or files or parts):
        if kind.tag_may_be_text and not any(kind.mark in text for text in texts_of(content, None)):
            return []  # what looks like a mark is judged with the rest of the text
        if not taken:
            _refuse_unread(reading, kind)
    marks = _marks_in(content, kind)
    if any(mark is not None and mark not in parts for mark in marks):
        raise _stray_mark(kind)
    sources = [None if mark is None else parts[mark] for mark in marks]
    if not given and all(map(_is_wanted, sources)):
        given = files
    if (spelt := _answer_with_tag(content, kind)) and len(given) > sum(map(_is_wanted, sources)):
        raise _not_a_giver(*spelt, kind)
    if is_foreign and None not in sources:  # a number may come again
        values = [given[number] for number in sources if number is not None]
    else:
        values = _in_order(sources, given, kind) if marks else given
    if len(values) > MAX_SPANS:
        raise InputError(f"it has {len(values):,} {kind.plural}, and the limit is {MAX_SPANS}. Split it.")
    if marks:
        _plain_marks(content, kind)
    elif values:
        if reading.reader.has_read and not reading.config.puts_media_first:
            raise InputError(
                f"{_counts(len(values), 0, kind)} To put unmarked ones before the first question, pass "
                + FIRST_OPTION
                + "."
            )
        _put_first(content, len(values), kind)
    return values


def _stray_mark(kind: MediaKind) -> InputError:
    return InputError(f"its text holds the noncharacter U+{ord(kind.mark):X}. Remove it.")


def _counts(items: int, marks: int, kind: MediaKind) -> str:
    column, name = kind.columns
    fix = (
        f"Give each one an <{name}> in the text, or a part of type {name!r}."
        if items > marks
        else f"Add those that are missing to {column!r}, or remove their <{name}> or their part of type "
        f"{name!r}."
    )
    return f"it has {items} {kind.noun if items == 1 else kind.plural}, but marks the place of {marks}. {fix}"


def _refuse_unread(reading: OpenRecord, kind: MediaKind) -> None:
    """A caption would be trained without its subject, if that lay in a column such as `file_name`."""
    for name, value in reading.columns.items():
        is_used = name in reading.kept or name in map(snake_name, reading.config.index_columns)
        if not is_used and looks_like(value, kind):
            raise ConfigError(
                f"{quote(name)} looks like a {kind.noun} ({quote(value)}), but nothing reads it."
                + Hint("To read it", Option("prepare.columns", {kind.columns[0]: name}))
                + Hint("If the samples are right without it", Option("prepare.ignore", [name]))
            )


def _files_of(columns: dict[str, Any], kind: MediaKind) -> list[str]:
    """Return a tar sample's files of this kind, with 2.jpg before 10.jpg."""
    pattern = _patterns(kind).file
    names = [name for name, value in columns.items() if isinstance(value, bytes) and pattern.fullmatch(name)]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def _column_values(columns: dict[str, Any], kind: MediaKind) -> list[Any]:
    by_column = {}
    for name in kind.columns:
        value = columns.pop(name, None)
        is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
        if is_list or (isinstance(value, str) and _SAVED_LIST.match(value)):
            value = as_list(value, quote(name))
        elif isinstance(value, dict) and all(map(is_missing, value.values())):  # Arrow's struct of nulls
            value = None
        if value is not None and not is_empty(value):
            by_column[name] = value if isinstance(value, list) and not lists_members(value, kind) else [value]
    if len(by_column) > 1:
        several, one = kind.columns
        raise InputError(
            f"it has both {one!r} and {several!r}."
            + Hint(f"To read {several!r}", Option("prepare.ignore", [one]))
            + Hint(f"To read {one!r}", Option("prepare.ignore", [several]))
        )
    return next(iter(by_column.values()), [])


def _marks_in(content: Document | Conversation, kind: MediaKind) -> list[int | None]:
    """Return, for each mark, the number of the part that made it; None for a tag such as <image>."""
    texts = (
        [("user", content.text)]
        if isinstance(content, Document)
        else [(message["role"], message["content"]) for message in content.messages]
    )
    marks: list[int | None] = []
    for number, (role, text) in enumerate(texts, 1):
        for match in _patterns(kind).place.finditer(text):
            if match[0] == kind.mark:
                raise _stray_mark(kind)
            if role in GIVERS:
                marks.append(int(match[1]) if match[1] else None)
            elif match[1]:
                raise _not_a_giver(number, role, kind)
    return marks


def _answer_with_tag(content: Document | Conversation, kind: MediaKind) -> tuple[int, str] | None:
    """Return the number and role of a message in which a tag is only text, unless an item is left for it."""
    for number, message in enumerate(content.messages if isinstance(content, Conversation) else (), 1):
        if message["role"] not in GIVERS and f"<{kind.record_name}>" in message["content"]:
            return number, message["role"]
    return None


def _not_a_giver(number: int, role: str, kind: MediaKind) -> InputError:
    return InputError(
        f"message {number} ({role}) has a {kind.noun} or an <{kind.record_name}>, which only the user and "
        "tools can give. Move it, or remove it."
    )


def _is_wanted(source: Any) -> bool:
    """Whether a mark takes its item from the record's column."""
    return source is None or isinstance(source, int | Beside)


def _in_order(sources: list[Any], given: list[Any], kind: MediaKind) -> list[Any]:
    """A part may bring its own item, or name one of the `given` by its index. The rest go in turn."""
    wanted = list(filter(_is_wanted, sources))
    if len(wanted) != len(given):
        raise InputError(_counts(len(sources) - len(wanted) + len(given), len(sources), kind))
    # Some datasets count from 1. Others give every part the index 0, or count anew in each message.
    named = [each.position if isinstance(each, Beside) else each for each in wanted]
    indexes: list[Any] = sorted({each for each in named if each is not None})
    rest = iter([given[indexes.index(each)] for each in named] if len(indexes) == len(given) else given)
    return [
        {"source": next(rest), **source.options}
        if isinstance(source, Beside)
        else next(rest)
        if _is_wanted(source)
        else source
        for source in sources
    ]


def _from_files(values: list[Any], files: list[str], columns: dict[str, Any], kind: MediaKind) -> list[Any]:
    """In a tar sample, `0.jpg` or `KEY.0.jpg` names the sample's own file `0.jpg`."""
    if kind.member_kind and (members := _files_of(columns, kind.member_kind)):
        values = [
            _from_files(value, members, columns, kind.member_kind) if isinstance(value, list) else value
            for value in values
        ]
    if not files:
        return values
    names = [_file_named(_without_options(value, kind), files) for value in values]
    spellings = {
        (name, str(_without_options(value, kind))) for name, value in zip(names, values, strict=True) if name
    }
    if len(spellings) > len(used := {name for name, _ in spellings}):
        raise InputError(f"two of its {kind.plural}' names end as one of its files does. Name them {files}.")
    data = {name: columns.pop(name) for name in used}
    return [
        value if not name else value | {"bytes": data[name]} if isinstance(value, dict) else data[name]
        for name, value in zip(names, values, strict=True)
    ]


def _without_options(value: Any, kind: MediaKind) -> Any:
    is_object = isinstance(value, dict)
    return {key: each for key, each in value.items() if key not in kind.option_keys} if is_object else value


def _file_named(value: Any, files: list[str]) -> str | None:
    if isinstance(value, dict) and len(value) == 1:
        return _file_named(next(iter(value.values())), files)
    if not isinstance(value, str):
        return None
    text = "." + snake_name(value).replace("/", ".")
    return max((name for name in files if text.endswith(f".{name}")), key=len, default=None)


def _without_breaks(match: re.Match[str]) -> str:
    return "".join(match[0].split())


def _plain_marks(content: Document | Conversation, kind: MediaKind) -> None:
    plain = functools.partial(_patterns(kind).place.sub, kind.mark)

    if isinstance(content, Document):
        rewrite(content, plain)
        return
    for index, message in enumerate(content.messages):
        if message["role"] in GIVERS:
            bare = _patterns(kind).set_apart.sub(_without_breaks, text := message["content"])
            if bare != text or index in content.with_breaks:  # another kind may have had the breaks
                content.with_breaks[index] = plain(content.with_breaks.get(index, text))
            message["content"] = bare
    rewrite(content, plain)
    for index, pieces in content.pieces.items():  # these are searched for in the rendered text
        content.pieces[index] = [(text, flag) for whole, flag in pieces for text in whole.split(kind.mark)]


def _put_first(content: Document | Conversation, count: int, kind: MediaKind) -> None:
    marks = kind.mark * count
    if isinstance(content, Document):
        content.text, content.pieces = (
            marks + content.text,
            content.pieces and [(marks, False), *content.pieces],
        )
        return
    question = next((message for message in content.messages if message["role"] == "user"), None)
    if question is None:
        raise InputError(f"it has {kind.plural}, and no message of the user to put them in. Add one.")
    question["content"] = marks + question["content"]
    content.plain = content.plain and [(marks, False), *content.plain]
