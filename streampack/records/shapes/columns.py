"""A record's columns as the user has asked for them: mapped, ignored or adapted."""

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, Option, did_you_mean
from streampack.formats.samples.group import SCORES, SEQUENCES
from streampack.formats.samples.masks import FIELD_MASKS
from streampack.formats.samples.packed_rows import SEQ_LENGTHS
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.media.kinds import KINDS
from streampack.records.checks import is_missing, kind_of, listed, parse_json, quote
from streampack.records.shapes.adapters import ANSWER_COLUMNS, CUSTOM_SHAPES, LEADING_COLUMNS, CustomShape
from streampack.records.shapes.answers import COMPLETIONS
from streampack.records.shapes.choices import CHOICES, COUNTED_ANSWERS, letter_of
from streampack.records.shapes.values import filled, snake_name

_FIELDS = (
    *LEADING_COLUMNS,
    *ANSWER_COLUMNS,
    *("input", "context", "system", "history", "tools", "label", "chat_template_kwargs", "id"),
    *("reasoning", "inline_reasoning", "rejected_response", "rejected_messages"),
    *(name for kind in KINDS for name in (*kind.columns, *kind.option_columns)),
    *(CHOICES, *COUNTED_ANSWERS, COMPLETIONS, SEQUENCES, *SCORES),
    *("loss_mask", "labels", "attention_mask", *FIELD_MASKS, SEQ_LENGTHS, LOSS_WEIGHT),
)


class Columns(NamedTuple):
    given: dict[str, Any]  # null ones too
    around: dict[str, Any]  # what lay beside a mapped inner key, or was replaced by a mapped column
    custom_shape: str | None


class ColumnReader:
    def __init__(self, config: PrepareConfig, kept: list[str]) -> None:
        self._mapping, self._kept = config.columns, kept
        self.ignored = set(map(snake_name, config.ignore))
        self._ignored_spellings = set(config.ignore)
        self.custom_shapes = load_custom_shapes(config)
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

    def without_ignored(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """Of two names that differ only in their spelling, both stay, for `read` to choose between."""
        if not self.ignored:
            return record
        names = [name for name in record if snake_name(name) in self.ignored]
        plain = list(map(snake_name, names))
        gone = {name for name in names if plain.count(snake_name(name)) == 1}
        return {name: record[name] for name in record if name not in gone}

    def read(self, record: Mapping[str, Any]) -> Columns:
        given, ignored = {snake_name(name): value for name, value in record.items()}, self.ignored
        twins: dict[str, Any] = {}
        if len(given) < len(record):
            given, twins, ignored = self._told_apart(record)
        around: dict[str, Any] = {}
        if self._mapping:
            given = self._renamed(given | twins, around)
        if ignored:
            given = {name: given[name] for name in given if name not in ignored or name in self._mapping}
        for shape in self.custom_shapes:
            if all(not is_missing(given.get(snake_name(name))) for name in shape.columns):
                return Columns(_adapted(shape, given), around, shape.name)
        return Columns(given, around, None)

    def _told_apart(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
        """Choose among names such as `question` and `Question` by the options' exact spellings.

        Returns the other columns, the mapped twins under their own spellings, and the names still to ignore.
        """
        spellings: dict[str, list[Any]] = {}
        for name in record:
            spellings.setdefault(snake_name(name), []).append(name)
        mapped = {*self._mapping.values(), *(column.partition(".")[0] for column in self._mapping.values())}
        twins: dict[str, Any] = {}
        given, ignored = {}, set(self.ignored)
        for plain, names in spellings.items():
            if len(names) > 1:
                if chosen := mapped.intersection(names):
                    twins |= {f"={name}": record[name] for name in chosen}
                    continue
                if not self._ignored_spellings.isdisjoint(names):
                    names = [name for name in names if name not in self._ignored_spellings]
                    ignored.discard(plain)
                # Arrow fills in a null for the spelling that a record does not use.
                names = [name for name in names if not is_missing(record[name])] or names[:1]
                if len(names) > 1:
                    raise InputError(
                        f"the names {listed(names)} mean the same. Remove or rename one, or pass "
                        + Option("prepare.ignore", [str(names[-1])])
                        + "."
                    )
            if names:
                given[plain] = record[names[0]]
        return given, twins, ignored

    def _renamed(self, given: dict[str, Any], around: dict[str, Any]) -> dict[str, Any]:
        renamed, taken = {}, set()
        for name, column in self._mapping.items():
            steps = list(map(snake_name, [column] if snake_name(column) in given else column.split(".")))
            if f"={column}" in given:
                steps = [f"={column}"]
            elif (twin := f"={column.partition('.')[0]}") in given:
                steps[0] = twin
            value: Any = given
            for depth, step in enumerate(steps):
                inner, path = keys_of(value) if depth else given, ".".join(steps[:depth])
                if step not in inner:
                    raise InputError(
                        Option("prepare.columns") + f" names the column {quote(column)}, but "
                        f"{quote(path) if depth else 'this record'} has "
                        f"{listed(inner)}.{did_you_mean(step, inner)}"
                    )
                if depth and (
                    isinstance(value, Mapping) or (isinstance(value, str) and value.lstrip()[0] == "{")
                ):
                    around |= {f"{path}.{key}": item for key, item in filled(inner).items()}
                taken.add(".".join(steps[: depth + 1]))
                value = inner[step]
            renamed[name] = value
        for name in COUNTED_ANSWERS.keys() & renamed.keys():
            answers = [each for each in ANSWER_COLUMNS if each in renamed] or ["answer"]
            renamed |= dict.fromkeys(answers, letter_of(renamed.pop(name), name, self._mapping[name]))
        around |= {name: given[name] for name in renamed if not is_missing(given.get(name))}
        for key in taken:
            around.pop(key, None)
        return {name: given[name] for name in given if name not in taken or name in self._kept} | renamed


def load_custom_shapes(config: PrepareConfig) -> list[CustomShape]:
    for module in config.shapes:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(
                Option("prepare.shapes")
                + f" names {module!r}, which cannot be imported ({error}). Put its folder on "
                "PYTHONPATH."
            ) from None
    return list(CUSTOM_SHAPES.values())


def _adapted(shape: CustomShape, given: dict[str, Any]) -> dict[str, Any]:
    rest = dict(given)
    values = {name: rest.pop(snake_name(name), None) for name in (*shape.columns, *shape.optional)}
    try:
        adapted = shape.adapt({name: value for name, value in values.items() if not is_missing(value)})
    except ValueError as error:
        raise InputError(f"the shape {shape.name!r} refuses it: {str(error).rstrip('.')}.") from None
    if not isinstance(adapted, Mapping):
        raise ConfigError(
            f"the shape {shape.name!r} returned {kind_of(adapted)}. Return a record, such as a dict with "
            "'messages'."
        )
    return rest | {snake_name(name): value for name, value in adapted.items()}


def keys_of(value: Any) -> dict[str, Any]:
    """Return an object's values by name, or a list's by their numbers from 0, and its `last`.

    Either may be saved as JSON text.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(InputError):
            value = parse_json(value, "")
    if isinstance(value, list | tuple):
        return {str(at): value[at] for at in range(len(value))} | ({"last": value[-1]} if value else {})
    return {snake_name(name): item for name, item in value.items()} if isinstance(value, Mapping) else {}
