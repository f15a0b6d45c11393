"""Which pictures a record has, and where in its text each one belongs."""

import contextlib
import re
from typing import Any

import numpy as np

from streampack.errors import ConfigError, InputError, Option
from streampack.media.pictures.opening import EXTENSIONS, PictureError, read_header
from streampack.media.pictures.stored import MAX_PICTURES
from streampack.records.checks import is_missing, quote
from streampack.records.shapes.content import MARK, Answers, Conversation, Document, GivenPicture, Pieces
from streampack.records.shapes.open_record import OpenRecord
from streampack.records.shapes.payloads import SOURCE_KEYS, as_picture
from streampack.records.shapes.unused_keys import is_empty
from streampack.records.shapes.values import as_list, snake_name

PICTURE_COLUMNS = ("images", "image")
_ENDING = "|".join([*EXTENSIONS.values(), "jpeg", "tif"])
_FILE = re.compile(rf"(.+\.)?({_ENDING})")
_ADDRESS = re.compile(rf"data:image/|[^\n?]{{1,1000}}\.({_ENDING})(\?|\Z)", re.IGNORECASE)
_SAVED_LIST = re.compile(r"\s*\[\s*[\]\"'{]")  # as in a table's cell
_NONCHARACTER = "its text holds the noncharacter U+FFFF. Remove it."
_PART = rf"{MARK}([0-9]{{1,9}}){MARK}"  # see `Parts`
_ANY_MARK = re.compile(rf"{_PART}|<image>|{MARK}")
# LLaVA's data sets the pictures at either end of a message apart with line breaks, as templates do too.
_SET_APART = re.compile(r"\A(?:<image>(?:\r?\n)?)+|(?:(?:\r?\n)?<image>)+(?:\r?\n)?\Z")


def take_pictures(
    content: Document | Conversation | Answers, reading: OpenRecord
) -> tuple[GivenPicture, ...]:
    """Return the pictures in the order of the text, which is left with a MARK for each.

    Their columns leave the reading.

    A record that lists messages must say which of them holds a picture. In any other, they may come first.
    """
    parts, columns = reading.reader.values.pictures, reading.columns
    files = _picture_files(columns)
    given = _column_values(columns)
    if not (given or files or parts):
        _refuse_unread(reading)
    if isinstance(content, Answers):
        if given or files or any(_marks_in(each) for each in content.contents):
            raise InputError(
                "it has pictures, which a pair or group cannot hold. Write one answer, with "
                + Option("prepare.side", "chosen")
                + "."
            )
        return ()
    marks = _marks_in(content)
    if any(mark is not None and mark >= len(parts) for mark in marks):
        raise InputError(_NONCHARACTER)
    sources = [None if mark is None else parts[mark] for mark in marks]
    if not given and all(source is None or isinstance(source, int) for source in sources):
        given = files
    values = _in_order(sources, given) if marks else given
    if len(values) > MAX_PICTURES:
        raise InputError(f"it has {len(values):,} pictures, and the limit is {MAX_PICTURES}. Split it.")
    if marks:
        _plain_marks(content)
    elif values:
        if reading.reader.has_read and not reading.config.pictures_first:
            raise InputError(
                f"{_counts(len(values), 0)} To put unmarked ones before the first question, pass "
                + Option("prepare.pictures_first", True)
                + "."
            )
        _put_first(content, len(values))
    values = _from_files(values, files, columns)
    return tuple(as_picture(value, number, reading.notes) for number, value in enumerate(values, 1))


def _counts(pictures: int, marks: int) -> str:
    fix = (
        "Give each one an <image> in the text, or a part of type 'image'."
        if pictures > marks
        else "Add those that are missing to 'images', or remove their <image> or their part of type 'image'."
    )
    return f"it has {pictures} picture{'s' * (pictures != 1)}, but marks the place of {marks}. {fix}"


def _refuse_unread(reading: OpenRecord) -> None:
    """A caption would be trained without its picture, if that lay in a column such as `file_name`."""
    for name, value in reading.columns.items():
        is_used = name in reading.kept or name in map(snake_name, reading.config.index_columns)
        if not is_used and _looks_like_picture(value):
            raise ConfigError(
                f"{quote(name)} looks like a picture ({quote(value)}), but nothing reads it. To read it, "
                "pass "
                + Option("prepare.columns", {"images": name})
                + ". If the samples are right without it, pass "
                + Option("prepare.ignore", [name])
                + "."
            )


def _looks_like_picture(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_looks_like_picture, value[:1]))
    if isinstance(value, dict):
        return any(_looks_like_picture(value.get(key)) for key in SOURCE_KEYS)
    if isinstance(value, bytes):
        with contextlib.suppress(PictureError):
            return bool(read_header(value))
    return bool(_ADDRESS.match(value)) if isinstance(value, str) else hasattr(value, "getexif")


def _picture_files(columns: dict[str, Any]) -> list[str]:
    """Return the picture files of a tar sample, with 2.jpg before 10.jpg."""
    names = [name for name, value in columns.items() if isinstance(value, bytes) and _FILE.fullmatch(name)]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def _column_values(columns: dict[str, Any]) -> list[Any]:
    by_column = {}
    for name in PICTURE_COLUMNS:
        value = columns.pop(name, None)
        is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
        if is_list or (isinstance(value, str) and _SAVED_LIST.match(value)):
            value = as_list(value, quote(name))
        elif isinstance(value, dict) and all(map(is_missing, value.values())):  # Arrow's struct of nulls
            value = None
        if value is not None and not is_empty(value):
            by_column[name] = value if isinstance(value, list) else [value]
    if len(by_column) > 1:
        raise InputError(
            "it has both 'image' and 'images'. Pass " + Option("prepare.ignore") + " for one of them."
        )
    return next(iter(by_column.values()), [])


def _marks_in(content: Document | Conversation) -> list[int | None]:
    """Return, for each mark, the number of the part that made it; None for <image>."""
    texts = (
        [("user", content.text)]
        if isinstance(content, Document)
        else [(message["role"], message["content"]) for message in content.messages]
    )
    marks: list[int | None] = []
    for number, (role, text) in enumerate(texts, 1):
        for match in _ANY_MARK.finditer(text):
            if match[0] == MARK:
                raise InputError(_NONCHARACTER)
            if role not in ("user", "tool"):
                raise InputError(
                    f"message {number} ({role}) has a picture or an <image>, which only the user and tools "
                    "can give. Move it, or remove it."
                )
            marks.append(int(match[1]) if match[1] else None)
    return marks


def _in_order(sources: list[Any], given: list[Any]) -> list[Any]:
    """A part may bring its own picture, or name one of the `given` by its index. The rest go in turn."""
    wanted = [source for source in sources if source is None or isinstance(source, int)]
    if len(wanted) != len(given):
        raise InputError(_counts(len(sources) - len(wanted) + len(given), len(sources)))
    # Some datasets count from 1. Others give every part the index 0, or count anew in each message.
    indexes: list[Any] = sorted({each for each in wanted if each is not None})
    rest = iter([given[indexes.index(each)] for each in wanted] if len(indexes) == len(given) else given)
    return [next(rest) if source is None or isinstance(source, int) else source for source in sources]


def _from_files(values: list[Any], files: list[str], columns: dict[str, Any]) -> list[Any]:
    """In a tar sample, `0.jpg` or `KEY.0.jpg` names the sample's own file `0.jpg`."""
    if not files:
        return values
    names = [_file_named(value, files) for value in values]
    spellings = {(name, str(value)) for name, value in zip(names, values, strict=True) if name}
    if len(spellings) > len(used := {name for name, _ in spellings}):
        raise InputError(f"two of its pictures' names end as one of its files does. Name them {files}.")
    data = {name: columns.pop(name) for name in used}
    return [data[name] if name else value for name, value in zip(names, values, strict=True)]


def _file_named(value: Any, files: list[str]) -> str | None:
    if isinstance(value, dict) and len(value) == 1:
        return _file_named(next(iter(value.values())), files)
    if not isinstance(value, str):
        return None
    text = "." + snake_name(value).replace("/", ".")
    return max((name for name in files if text.endswith(f".{name}")), key=len, default=None)


def _without_breaks(match: re.Match[str]) -> str:
    return "".join(match[0].split())


def _plain_marks(content: Document | Conversation) -> None:
    def changed(pieces: Pieces | None) -> Pieces | None:
        return pieces and [(_ANY_MARK.sub(MARK, text), trained) for text, trained in pieces]

    if isinstance(content, Document):
        content.text, content.pieces = _ANY_MARK.sub(MARK, content.text), changed(content.pieces)
        return
    content.plain = changed(content.plain)
    content.parts = {at: [_ANY_MARK.sub(MARK, each) for each in parts] for at, parts in content.parts.items()}
    for index, message in enumerate(content.messages):
        if (bare := _SET_APART.sub(_without_breaks, text := message["content"])) != text:
            content.with_breaks[index] = _ANY_MARK.sub(MARK, text)
        message["content"] = _ANY_MARK.sub(MARK, bare)
    for index, pieces in content.pieces.items():  # these are searched for in the rendered text
        content.pieces[index] = [
            (text, trained) for whole, trained in changed(pieces) or () for text in whole.split(MARK)
        ]


def _put_first(content: Document | Conversation, count: int) -> None:
    marks = MARK * count
    if isinstance(content, Document):
        content.text, content.pieces = (
            marks + content.text,
            content.pieces and [(marks, False), *content.pieces],
        )
        return
    question = next((message for message in content.messages if message["role"] == "user"), None)
    if question is None:
        raise InputError("it has pictures, and no message of the user to put them in. Add one.")
    question["content"] = marks + question["content"]
    content.plain = content.plain and [(marks, False), *content.plain]
