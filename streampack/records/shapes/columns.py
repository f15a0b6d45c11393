"""A record's columns as the user has asked for them: mapped, ignored, or through their own shape."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, Option, did_you_mean
from streampack.formats.samples.group import SCORES, SEQUENCES
from streampack.formats.samples.record import RESPONSE_MASK, SEQ_LENGTHS
from streampack.records.checks import check_distinct, is_missing, kind_of, listed, quote
from streampack.records.shapes.adapters import OWN_SHAPES, OwnShape
from streampack.records.shapes.answers import COMPLETIONS
from streampack.records.shapes.detect import ANSWER_COLUMNS, LEADING_COLUMNS
from streampack.records.shapes.pictures import PICTURE_COLUMNS
from streampack.records.shapes.values import filled, snake_name

_FIELDS = (
    *LEADING_COLUMNS,
    *ANSWER_COLUMNS,
    *("input", "context", "system", "history", "tools", "label", "chat_template_kwargs", "id"),
    *PICTURE_COLUMNS,
    *(COMPLETIONS, SEQUENCES, *SCORES),
    *("loss_mask", "labels", "attention_mask", RESPONSE_MASK, SEQ_LENGTHS),
)


class Columns(NamedTuple):
    given: dict[str, Any]  # null ones too
    around: dict[str, Any]  # what lay beside a mapped inner key, or was replaced by a mapped column
    own_shape: str | None


class ColumnReader:
    def __init__(self, config: PrepareConfig, kept: list[str]) -> None:
        self._mapping, self._kept = config.columns, kept
        self.ignored = set(map(snake_name, config.ignore))
        self.own_shapes = load_own_shapes(config)
        for name, column in self._mapping.items():
            if name not in _FIELDS:
                swapped = " Did you mean " + Option("prepare.columns", {column: name}) + "?"
                hint = swapped if column in _FIELDS else did_you_mean(name, _FIELDS)
                raise ConfigError(
                    Option("prepare.columns")
                    + f" gives each field its column, and {name!r} is not a field."
                    + hint
                    + f" Fields: {', '.join(_FIELDS)}."
                )

    def has_mapped(self, names: set[str]) -> bool:
        """Whether a record with these columns has all that are mapped."""
        sources = map(snake_name, self._mapping.values())
        return all(source in names or source.partition(".")[0] in names for source in sources)

    def read(self, record: Mapping[str, Any]) -> Columns:
        given = {snake_name(name): value for name, value in record.items()}
        if len(given) < len(record):
            check_distinct(record, snake_name)
        around: dict[str, Any] = {}
        if self._mapping:
            given = self._renamed(given, around)
        if self.ignored:
            given = {name: given[name] for name in given if name not in self.ignored or name in self._mapping}
        for own in self.own_shapes:
            if all(not is_missing(given.get(snake_name(name))) for name in own.columns):
                return Columns(_adapted(own, given), around, own.name)
        return Columns(given, around, None)

    def _renamed(self, given: dict[str, Any], around: dict[str, Any]) -> dict[str, Any]:
        renamed, taken = {}, set()
        for name, column in self._mapping.items():
            steps = list(map(snake_name, [column] if snake_name(column) in given else column.split(".")))
            value: Any = given
            for depth, step in enumerate(steps):
                inner, path = keys_of(value), ".".join(steps[:depth])
                if step not in inner:
                    raise InputError(
                        Option("prepare.columns") + f" names the column {quote(column)}, but "
                        f"{quote(path) if depth else 'this record'} has "
                        f"{listed(inner)}.{did_you_mean(step, inner)}"
                    )
                if depth and isinstance(value, Mapping):
                    around |= {f"{path}.{key}": item for key, item in filled(value).items()}
                taken.add(".".join(steps[: depth + 1]))
                value = inner[step]
            renamed[name] = value
        around |= {name: given[name] for name in renamed if not is_missing(given.get(name))}
        for key in taken:
            around.pop(key, None)
        return {name: given[name] for name in given if name not in taken or name in self._kept} | renamed


def load_own_shapes(config: PrepareConfig) -> list[OwnShape]:
    for module in config.shapes:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(
                Option("prepare.shapes")
                + f" names {module!r}, which cannot be imported ({error}). Put its folder on "
                "PYTHONPATH."
            ) from None
    return list(OWN_SHAPES.values())


def _adapted(own: OwnShape, given: dict[str, Any]) -> dict[str, Any]:
    rest = dict(given)
    values = {name: rest.pop(snake_name(name), None) for name in (*own.columns, *own.optional)}
    try:
        adapted = own.adapt({name: value for name, value in values.items() if not is_missing(value)})
    except ValueError as error:
        raise InputError(f"the shape {own.name!r} refuses it: {str(error).rstrip('.')}.") from None
    if not isinstance(adapted, Mapping):
        raise ConfigError(
            f"the shape {own.name!r} returned {kind_of(adapted)}. Return a record, such as a dict with "
            "'messages'."
        )
    return rest | {snake_name(name): value for name, value in adapted.items()}


def keys_of(value: Any) -> dict[str, Any]:
    """An object's values by name, or a list's by their numbers from 0, and its `last`."""
    if isinstance(value, list | tuple):
        return {str(at): value[at] for at in range(len(value))} | ({"last": value[-1]} if value else {})
    return {snake_name(name): item for name, item in value.items()} if isinstance(value, Mapping) else {}
