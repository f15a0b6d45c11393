"""What every format's reader yields."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from streampack.errors import InputError


class ValueTypes(NamedTuple):
    """What a file knows of its values' types, and Python's do not tell."""

    is_text: bool = False  # numbers come as text, as in the cells of a table
    floats: Mapping[str, type] = {}  # the columns that are narrower than a Python float, by their paths


PLAIN, CELLS = ValueTypes(), ValueTypes(is_text=True)


class Record(NamedTuple):
    place: str  # such as "line 12"
    value: Any  # for a record with a fault, what could be read of it
    fault: str | None = None
    from_arrow: bool = False
    rows: int = 1  # more where the value is `TokenColumns`
    value_types: ValueTypes = PLAIN


class TokenColumns(NamedTuple):
    """Several rows of token ids, column by column."""

    flat: dict[str, np.ndarray]  # the columns that have a role, with the rows end to end
    sizes: np.ndarray
    others: dict[str, Any]  # Arrow's arrays
    before: int  # the rows before these in their file
    records: Callable[[], Iterator[Record]]  # the same rows one by one
    value_types: ValueTypes


def singly(records: Iterable[Record]) -> Generator[Record, None, None]:
    """Yield the records, with one for each row of any that hold `TokenColumns`."""
    for record in records:
        yield from record.value.records() if isinstance(record.value, TokenColumns) else (record,)


class ExpectedRecords(Protocol):
    """What a file is read for. It settles what the file alone leaves open."""

    def is_header(self, cells: Iterable[str]) -> bool: ...

    def no_header(self, columns: str) -> str:
        """Return what to say of a table in which no line is a header."""

    def is_message(self, value: Any) -> bool: ...


class FileFaultError(InputError):
    """A fault after which the rest of the file cannot be trusted. Its message starts with the place."""
