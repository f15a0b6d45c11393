"""What every format's reader yields, and the lines that the text formats share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TextIO

import numpy as np

from streampack.errors import InputError
from streampack.records.checks import MAX_RECORD_CHARACTERS, TOO_LARGE


class Spelling(NamedTuple):
    """What a file knows of its values' types, and Python's do not tell."""

    is_text: bool = False  # numbers come as text, as in the cells of a table
    floats: Mapping[str, type] = {}  # the columns that are narrower than a Python float, by their paths


PLAIN, CELLS = Spelling(), Spelling(is_text=True)


class Record(NamedTuple):
    place: str  # such as "line 12"
    value: Any  # for a record with a fault, what could be read of it
    fault: str | None = None
    from_arrow: bool = False
    rows: int = 1  # more where the value is `TokenColumns`
    spelling: Spelling = PLAIN


class TokenColumns(NamedTuple):
    """Several rows of token ids, column by column."""

    flat: dict[str, np.ndarray]  # the columns that have a role, with the rows end to end
    sizes: np.ndarray
    others: dict[str, Any]  # Arrow's arrays
    before: int  # the rows before these in their file
    records: Callable[[], Iterator[Record]]  # the same rows one by one
    spelling: Spelling


class Expectation(Protocol):
    """What a file is read for. It settles what the file alone leaves open."""

    def is_header(self, cells: Iterable[str]) -> bool: ...

    def no_header(self, columns: str) -> str:
        """What to say of a table in which no line is a header."""

    def is_message(self, value: Any) -> bool: ...


class FileFaultError(InputError):
    """A fault after which the rest of the file cannot be trusted. Its message starts with the place."""


def numbered_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    number = 0
    while line := stream.readline(MAX_RECORD_CHARACTERS + 2):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS + 1:
            raise FileFaultError(f"line {number}: {TOO_LARGE}")
        yield number, line.removeprefix("\ufeff")  # joined files have byte-order marks further down


def encoding_fault(text: str) -> str | None:
    """Bytes that could not be decoded arrive as lone surrogates."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return (
                f"the byte {ord(text[error.start]) & 0xFF:#04x} does not fit the encoding. Save the file as "
                "UTF-8, or name its encoding, as in --encoding cp1252."
            )
    return None
