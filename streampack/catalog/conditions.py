"""A condition on a shard's samples, and its three-valued result: true, false, or open for want of a value.

There is no node for `not`: every node knows its opposite. Conditions that differ only in spelling, or in the
order of their parts, have the same `text`.
"""

import dataclasses
import decimal
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from streampack.formats.columns import Column

Value = bool | Decimal | str
Columns = Mapping[str, Column]

TEXT, NUMBER, FLAG = "text", "a number", "true or false"
KEYWORDS = frozenset({"and", "or", "not", "in", "is", "true", "false", "null", "none"})
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
ESCAPES = {"\\": "\\", "'": "'", "n": "\n", "r": "\r", "t": "\t"}
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_ESCAPED = str.maketrans({letter: f"\\{code}" for code, letter in ESCAPES.items()})
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


class Truth(NamedTuple):
    """Two flags for each sample. Where they differ, a missing value leaves the result open."""

    surely: np.ndarray
    possibly: np.ndarray


def kind_of_value(value: Value) -> str:
    return FLAG if isinstance(value, bool) else TEXT if isinstance(value, str) else NUMBER


def kind_of(column: Column) -> str:
    return {"text": TEXT, "number": NUMBER, "bool": FLAG}[column.kind]


def missing_in(column: Column) -> np.ndarray:
    """Returns whether each value is missing. NaN counts as missing."""
    values = column.values
    missing = np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
    return missing if column.missing is None else missing | column.missing


def show_name(name: str) -> str:
    is_plain = name.isidentifier() and name.lower() not in KEYWORDS
    return name if is_plain else f"`{name.replace('`', '``')}`"


def show_value(value: Value) -> str:
    if isinstance(value, Decimal):
        return format(value.normalize(_EXACT), "f") if value else "0"
    return str(value).lower() if isinstance(value, bool) else f"'{value.translate(_ESCAPED)}'"


class Condition:
    @property
    def text(self) -> str:
        raise NotImplementedError

    def opposite(self) -> "Condition":
        raise NotImplementedError

    def tests(self) -> Iterator["Test"]:
        raise NotImplementedError

    def truth(self, columns: Columns) -> Truth:
        raise NotImplementedError

    def open_test(self, columns: Columns, sample: int) -> "Test":
        """A test that keeps this sample's result open."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Test(Condition):
    """What is asked of one column."""

    name: str

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def literals(self) -> Sequence[Value]:
        """All are of one kind."""
        return ()

    def tests(self) -> Iterator["Test"]:
        yield self

    def open_test(self, columns: Columns, sample: int) -> "Test":
        return self

    def truth(self, columns: Columns) -> Truth:
        missing = functools.reduce(operator.or_, (missing_in(columns[name]) for name in self.names))
        holds = self._holds(columns)
        return Truth(holds & ~missing, holds | missing) if missing.any() else Truth(holds, holds)

    def _holds(self, columns: Columns) -> np.ndarray:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class IsNull(Test):
    is_wanted: bool

    @property
    def text(self) -> str:
        return f"{show_name(self.name)} is {'' if self.is_wanted else 'not '}null"

    def opposite(self) -> Condition:
        return IsNull(self.name, not self.is_wanted)

    def truth(self, columns: Columns) -> Truth:
        holds = missing_in(columns[self.name]) == self.is_wanted
        return Truth(holds, holds)


@dataclasses.dataclass(frozen=True)
class Bound(Test):
    """A comparison with a literal by <, <=, > or >=."""

    sign: str
    value: Value

    @property
    def literals(self) -> Sequence[Value]:
        return (self.value,)

    @property
    def text(self) -> str:
        return f"{show_name(self.name)} {self.sign} {show_value(self.value)}"

    def opposite(self) -> Condition:
        return Bound(self.name, _OPPOSITE[self.sign], self.value)

    def _holds(self, columns: Columns) -> np.ndarray:
        column, compare, value = columns[self.name], OPERATORS[self.sign], self.value
        if column.labels is not None:
            return _by_label(column, [compare(label, value) for label in column.labels])
        if not isinstance(value, Decimal):
            return compare(column.values, value)
        if column.values.dtype.kind == "f":
            return compare(column.values, _as_stored(value, column.values.dtype))
        return compare(column.values, math.ceil(value) if self.sign in ("<", ">=") else math.floor(value))


@dataclasses.dataclass(frozen=True)
class Among(Test):
    """A test for `in`. It also stands for == and != with a literal, and for a column of flags alone."""

    values: frozenset[Value]
    is_wanted: bool
    _numbers: dict[np.dtype, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)

    @functools.cached_property
    def literals(self) -> Sequence[Value]:
        return sorted(self.values)

    @property
    def text(self) -> str:
        name, shown = show_name(self.name), [show_value(value) for value in self.literals]
        if len(shown) != 1:
            return f"{name} {'in' if self.is_wanted else 'not in'} [{', '.join(shown)}]"
        if isinstance(self.literals[0], bool):
            return name if self.literals[0] == self.is_wanted else f"not {name}"
        return f"{name} {'==' if self.is_wanted else '!='} {shown[0]}"

    def opposite(self) -> Condition:
        return Among(self.name, self.values, not self.is_wanted)

    def _holds(self, columns: Columns) -> np.ndarray:
        column = columns[self.name]
        if column.labels is not None:
            return _by_label(column, [(label in self.values) == self.is_wanted for label in column.labels])
        if (dtype := column.values.dtype) not in self._numbers:
            self._numbers[dtype] = _storable(self.literals, dtype)
        numbers = self._numbers[dtype]
        # Without `kind`, numpy builds a table of integers, which costs more than a few comparisons.
        return np.isin(column.values, numbers, invert=not self.is_wanted, kind="sort")


@dataclasses.dataclass(frozen=True)
class Between(Test):
    """A comparison of two columns."""

    sign: str
    other: str

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.other

    @property
    def text(self) -> str:
        return f"{show_name(self.name)} {self.sign} {show_name(self.other)}"

    def opposite(self) -> Condition:
        return Between(self.name, _OPPOSITE[self.sign], self.other)

    def _holds(self, columns: Columns) -> np.ndarray:
        left, right, compare = columns[self.name], columns[self.other], OPERATORS[self.sign]
        if left.labels is not None and right.labels is not None:
            ranks = {label: rank for rank, label in enumerate(sorted({*left.labels, *right.labels}))}
            return compare(
                _by_label(left, [ranks[label] for label in left.labels]),
                _by_label(right, [ranks[label] for label in right.labels]),
            )
        holds = compare(left.values, right.values)
        if left.values.dtype.kind != right.values.dtype.kind:  # numpy rounds the integers; Python does not
            ties = (left.values == right.values) & (np.abs(left.values.astype(np.float64)) >= 2**53)
            holds[ties] = list(map(compare, left.values[ties].tolist(), right.values[ties].tolist()))
        return holds


@dataclasses.dataclass(frozen=True)
class Joined(Condition):
    """Several conditions under `and` or `or`. Make one with `join`, which orders them."""

    word: str  # "and" or "or"
    parts: tuple[Condition, ...]

    @functools.cached_property
    def text(self) -> str:
        shown = (f"({part.text})" if isinstance(part, Joined) else part.text for part in self.parts)
        return f" {self.word} ".join(shown)

    def opposite(self) -> Condition:
        return join("or" if self.word == "and" else "and", [part.opposite() for part in self.parts])

    def tests(self) -> Iterator[Test]:
        for part in self.parts:
            yield from part.tests()

    def truth(self, columns: Columns) -> Truth:
        merge = operator.and_ if self.word == "and" else operator.or_
        surely, possibly = self.parts[0].truth(columns)
        for part in self.parts[1:]:
            other = part.truth(columns)
            surely, possibly = merge(surely, other.surely), merge(possibly, other.possibly)
        return Truth(surely, possibly)

    def open_test(self, columns: Columns, sample: int) -> Test:
        truths = ((part, part.truth(columns)) for part in self.parts)
        part = next(part for part, truth in truths if truth.surely[sample] != truth.possibly[sample])
        return part.open_test(columns, sample)


def join(word: str, parts: Iterable[Condition]) -> Condition:
    by_text = {
        inner.text: inner
        for part in parts
        for inner in (part.parts if isinstance(part, Joined) and part.word == word else (part,))
    }
    ordered = tuple(by_text[text] for text in sorted(by_text))
    return Joined(word, ordered) if len(ordered) > 1 else ordered[0]


def _by_label(column: Column, results: list[Any]) -> np.ndarray:
    return np.array(results).take(column.values)


def _as_stored(value: Decimal, dtype: np.dtype) -> np.floating:
    """The number as a column of floats would hold it, so that a stored 0.7 equals 0.7."""
    wide, limits = np.float64(value), np.finfo(dtype)
    return dtype.type(wide) if limits.smallest_subnormal <= abs(wide) <= limits.max else wide


def _storable(values: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Those of the values that a column of this type could hold."""
    if dtype.kind == "f":
        return np.array([_as_stored(value, dtype) for value in values], np.float64)
    whole = [int(value) for value in values if value == int(value) and -(2**63) <= value < 2**63]
    return np.array(whole, np.int64)
