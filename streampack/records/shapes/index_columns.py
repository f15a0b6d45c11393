"""The values of a record that are stored beside the index, to select by: the option `index_columns`."""

import datetime
import decimal
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampack.errors import ConfigError, InputError
from streampack.formats.columns import Scalar, scalar_kind
from streampack.formats.manifest import KIND_WORDS, ColumnKind
from streampack.records.checks import as_text, kind_of, quote
from streampack.records.record import PLAIN, ValueTypes
from streampack.records.shapes.columns import keys_of
from streampack.records.shapes.values import snake_name

_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")  # 007 is a code, and no number
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+|[0-9](?=e))(e[-+]?[0-9]+)?|[-+]?inf(inity)?")
_WITH_COMMA = re.compile(r"[-+]?[0-9][0-9.]*(,[0-9]+)+(\.[0-9]+)?(e[-+]?[0-9]+)?")
_NO_VALUE = ("na", "n/a", "#n/a", "null", "nan")
_SPREADSHEET_ERROR = re.compile(r"#[a-z/0]+[!?]")


class ColumnPicker:
    """Takes some columns from the records of one dataset. A column's first value decides its kind."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._kinds: dict[str, ColumnKind] = {}
        self._blanks: dict[str, str] = {}  # by column, a cell such as NA that was taken as missing

    def expect(self, kinds: Mapping[str, ColumnKind]) -> None:
        """Adopt the column kinds of the dataset that the records join."""
        self._kinds |= kinds

    def pick(self, record: Mapping[str, Any], value_types: ValueTypes = PLAIN) -> tuple[Scalar, ...]:
        """Return a value or None for each name, or an InputError.

        It learns nothing until they are accepted.
        """
        return tuple([self._value(name, _look_up(record, name), value_types) for name in self.names])

    def accept(self, values: Sequence[Scalar]) -> None:
        for name, value in zip(self.names, values, strict=True):
            if name not in self._kinds and value is not None:
                self._kinds[name] = scalar_kind(value)

    def _value(self, name: str, value: Any, value_types: ValueTypes) -> Scalar:
        known = self._kinds.get(name)
        if value_types.is_text and isinstance(value, str) and known != "text":
            value = self._from_cell(name, value, known)
        elif value_types.floats and isinstance(value, float):
            value = value_types.floats.get(snake_name(name), float)(value)
        scalar = _scalar(name, value)
        if scalar is not None and known not in (None, scalar_kind(scalar)):
            fix = (
                " Cells cannot say which they are, but JSONL and Parquet can." if value_types.is_text else ""
            )
            raise InputError(
                f"its {quote(name)} is {quote(value)}, but earlier records have {KIND_WORDS[known]} there. "
                f"Give the column one type throughout.{fix}"
            )
        return scalar

    def _from_cell(self, name: str, cell: str, known: ColumnKind | None) -> Any:
        if cell.strip().lower() in _NO_VALUE:
            self._blanks[name] = cell
            return None
        value = _parse_cell(name, cell)
        if isinstance(value, str) and known is None and name in self._blanks:
            raise ConfigError(
                f"its {quote(name)} is text, so an earlier {quote(self._blanks[name])} there may be text "
                "too. Leave the cells without a value empty, or save the file as JSONL or Parquet."
            )
        return value


def _look_up(record: Mapping[str, Any], name: str) -> Any:
    """As in the option `columns`, a dot reaches into an object or a list."""
    if name in record:
        return record[name]
    value: Any = keys_of(record)
    if snake_name(name) in value:
        return value[snake_name(name)]
    for step in name.split("."):
        value = keys_of(value).get(snake_name(step))
    return value


def _parse_cell(name: str, cell: str) -> Any:
    word = cell.strip().lower()
    if not word:
        return None
    if _WHOLE.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word):
        return float(word)
    if _WITH_COMMA.fullmatch(word):
        raise InputError(
            f"its {quote(name)} is {quote(cell)}, where the comma may mark decimals or thousands. Save "
            "numbers with a point and without separators, as in 1234.5."
        )
    if _SPREADSHEET_ERROR.fullmatch(word):
        raise InputError(
            f"its {quote(name)} is {quote(cell)}, a spreadsheet's error. Mend the cell, or empty it."
        )
    return {"true": True, "false": False}.get(word, cell)


def _scalar(name: str, value: Any) -> Scalar:
    if hasattr(value, "detach") and value.ndim == 0:
        value = (value.float() if "bfloat16" in str(value.dtype) else value).detach().cpu().numpy()
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        # Half floats keep their digits: 0.7 would otherwise become 0.7002.
        value = np.float32(str(value)) if value.dtype in (np.float16, np.float32) else value.item()
    if isinstance(value, float | np.float32 | decimal.Decimal):
        return None if value != value else value if isinstance(value, np.float32) else float(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise InputError(f"its {quote(name)} is {quote(value)}, which is over 64 bits. Save it as text.")
        return int(value)
    if isinstance(value, str | datetime.date | datetime.time | uuid.UUID):
        return as_text(str(value), quote(name))
    inner = next(iter(keys_of(value)), None)
    fix = f"Name a value inside it, as in {name}.{inner}." if inner else "Name another column."
    raise InputError(
        f"its {quote(name)} is {kind_of(value)}, but a column to select by holds a number, a text, or true "
        f"or false. {fix}"
    )
