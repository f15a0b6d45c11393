"""Plain text, JSON lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from streampack.errors import InputError, Option
from streampack.records.checks import (
    MAX_RECORD_CHARACTERS,
    TOO_LARGE,
    decode_json,
    json_fault,
    parse_json,
)
from streampack.records.record import (
    FileFaultError,
    Record,
)


def numbered_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield each line of a text that comes in blocks, with its ending and its number from 1."""
    number, unfinished, size = 0, list[str](), 0
    for block in blocks:
        *lines, rest = block.split("\n")
        if size + len(lines[0] if lines else rest) > MAX_RECORD_CHARACTERS:
            raise FileFaultError(f"line {number + 1}: {TOO_LARGE}")
        if lines:
            lines[0], unfinished, size = "".join([*unfinished, lines[0]]), [], 0
        for line in lines:
            number += 1
            yield number, line.removeprefix("\ufeff") + "\n"  # joined files have a byte-order mark each
        unfinished.append(rest)
        size += len(rest)
    if size:
        yield number + 1, "".join(unfinished).removeprefix("\ufeff")


def read_text(blocks: Iterator[str], unit: str) -> Iterator[Record]:
    lines: list[str] = []
    start = size = 0

    def record() -> Record:
        text = "".join(lines).rstrip("\n")
        lines.clear()
        return Record(f"line {start}", {"text": text})

    for number, line in numbered_lines(blocks):
        blank = not line.strip().strip("\x1a")
        if not lines:
            start, size = number, 0
        if not blank or (lines and unit == "file"):
            lines.append(line)
            size += len(line)
        if size > MAX_RECORD_CHARACTERS + 1:
            raise FileFaultError(
                f"line {start}: this {unit} is larger than the limit of {MAX_RECORD_CHARACTERS >> 20} MiB. "
                "Choose a smaller " + Option("prepare.text_unit") + "."
            )
        if lines and (unit == "line" or (unit == "paragraph" and blank)):
            yield record()
    if lines:
        yield record()


_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# An array, or an object that goes on past its first line.
_SPREAD_OVER_LINES = re.compile(r"[\s\ufeff]*(\[|\{[ \t\r]*\n|\{[^\n]*[\[{,][ \t\r]*\n[ \t]+\S)")


def has_json_lines(head: str) -> bool:
    return not _SPREAD_OVER_LINES.match(head)


def read_json(blocks: Iterator[str], head: str, is_message: Callable[[Any], bool]) -> Iterator[Record]:
    """An array is a list of records, unless its first item is a message: then it is one conversation."""
    return _read_lines(blocks) if has_json_lines(head) else _read_values(blocks, is_message)


def _read_lines(blocks: Iterator[str]) -> Iterator[Record]:
    for number, line in numbered_lines(blocks):
        if line := line.strip().strip("\x1a"):
            value, fault = line, None
            try:
                value = parse_json(line.removesuffix(","), "it")
            except InputError as error:
                fault = str(error)
            yield Record(f"line {number}", value, fault)


def _read_values(blocks: Iterator[str], is_message: Callable[[Any], bool]) -> Iterator[Record]:
    window = _Window(blocks)
    in_array, count = False, 0
    while character := window.peek():
        is_record = character == "[" and not in_array and is_message(window.first_item())
        if not is_record and (character == "," or character == ("]" if in_array else "[")):
            in_array = in_array if character == "," else not in_array
            window.advance(window.position + 1)
            continue
        count += 1
        place = f"line {window.line} (record {count})"
        try:
            value = window.take_value()
        except json.JSONDecodeError as error:
            window.advance(error.pos)
            raise FileFaultError(f"line {window.line}: it is not valid JSON: {json_fault(error)}") from None
        except InputError as error:
            raise FileFaultError(f"{place}: {error}") from None
        yield Record(place, value)
    if in_array:
        raise FileFaultError(
            f"line {window.line}: the file ends before its array does. Copy or save it again."
        )


class _Window:
    """The part of a text stream that is being parsed."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._text = ""
        self.position = 0
        self.line = 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def _grow(self) -> bool:
        held = len(self._text) - self.position
        if held > MAX_RECORD_CHARACTERS:
            raise InputError(TOO_LARGE)
        # Doubling what is held keeps the time to parse a large record linear in its size.
        more, wanted = [], min(held, MAX_RECORD_CHARACTERS - held)
        while wanted >= 0 and (block := next(self._blocks, "")):
            more.append(block)
            wanted -= len(block)
        if more:
            self._text, self.position = "".join([self._text[self.position :], *more]), 0
        return bool(more)

    def peek(self) -> str:
        """Return the next character that is no space; empty at the end."""
        while True:
            self.advance(_SPACE.match(self._text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self._text) or not self._grow():
                return self._text[self.position : self.position + 1]

    def first_item(self) -> Any:
        """Return the first item of the array that starts here; None if it has none that can be read."""
        while (start := _SPACE.match(self._text, self.position + 1).end()) == len(self._text):  # type: ignore[union-attr]
            if not self._grow():
                return None
        try:
            return self._decode(start - self.position)[0]
        except (json.JSONDecodeError, InputError):
            return None  # it is met again, and reported with its place

    def take_value(self) -> Any:
        value, end = self._decode(0)
        if end - self.position > MAX_RECORD_CHARACTERS:
            raise InputError(TOO_LARGE)
        self.advance(end)
        return value

    def _decode(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                return decode_json(self._text, self.position + offset)
            except json.JSONDecodeError as error:
                # A cut inside `false` or `\ud83d\ude00` is reported a few characters before the end.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_go_on and self._grow()):
                    raise
