"""What every format's reader yields, and the lines that the text formats share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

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
