"""One source's `where`, checked against the columns of its shards and applied to them."""

import warnings
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from streampack.catalog.conditions import (
    FLAG,
    NUMBER,
    TEXT,
    Among,
    Between,
    Columns,
    kind_of,
    kind_of_value,
    missing_in,
    show_name,
    show_value,
)
from streampack.catalog.where import BUILT_IN, LENGTH, LOSS_TOKENS, parse_where
from streampack.errors import ConfigError, did_you_mean
from streampack.formats.columns import Column
from streampack.formats.shard import Shard

_HOW_TO_ADD = "Add a column with `streampack index --column`, or name it in index_columns when writing"
_EXAMPLES = {TEXT: " == 'en'", NUMBER: " > 0", FLAG: " == true"}
_MOST_SHOWN = 20


class Filter:
    """The condition of one source. `shards` are those of the source that are read."""

    def __init__(self, text: str, source: str, shards: Sequence[Shard]) -> None:
        self._owner = f"The where of source {source!r}"
        having = {shard.column_names: shard for shard in reversed(shards)}
        stored = sorted({name for names in having for name in names})
        self.condition = parse_where(text, self._owner, stored)
        self._tests = list(self.condition.tests())
        used = {name for test in self._tests for name in test.names}
        self.stored_names = sorted(name for name in used if name in stored or name not in BUILT_IN)
        self._built_in = used.difference(self.stored_names)
        for name in self.stored_names:
            if shards and name not in stored:
                self._refuse_unknown(name, list(dict.fromkeys([LENGTH, LOSS_TOKENS, *stored])))
            if lacking := [shard for names, shard in having.items() if name not in names]:
                raise ConfigError(
                    f"{self._owner} needs the column {name!r}, which only some of its shards have: "
                    f"{lacking[0].name} does not. {_HOW_TO_ADD}, or make such shards a source of their own."
                )

    def _refuse_unknown(self, name: str, known: list[str]) -> NoReturn:
        is_compared = any(isinstance(test, Between) and name in test.names for test in self._tests)
        quotes = f" If it is meant as text, put it in quotes: {show_value(name)}." if is_compared else ""
        raise ConfigError(
            f"{self._owner} has the unknown column {name!r}.{did_you_mean(name, known)}{quotes} The columns "
            f"are {', '.join(map(show_name, known))}. {_HOW_TO_ADD}."
        )

    def _columns(self, shard: Shard, lengths: np.ndarray, losses: np.ndarray) -> Columns:
        counts = {name: losses if name == LOSS_TOKENS else lengths for name in self._built_in}
        columns = {name: Column(values.astype(np.int64)) for name, values in counts.items()}
        columns |= shard.columns(self.stored_names)
        for test in self._tests:
            kind = kind_of(columns[test.name])
            if isinstance(test, Between):
                other = kind_of(columns[test.other])
            else:
                other = kind_of_value(test.literals[0]) if test.literals else kind
            if kind != other:
                raise ConfigError(
                    f"{self._owner} compares {kind} with {other} in `{test.text[:100]}`: {test.name} is "
                    f"{kind} in shard {shard.name}. Write a test such as "
                    f"`{show_name(test.name)}{_EXAMPLES[kind]}`."
                )
        return columns

    def check_kinds(self, shard: Shard) -> None:
        """Refuses a test that does not fit its column's kind, ahead of `narrow`, which checks each shard."""
        self._columns(shard, np.empty(0), np.empty(0))

    def texts(self) -> set[tuple[str, str]]:
        """Returns each text that a column is asked to equal, with the column's name."""
        listed = (test for test in self._tests if isinstance(test, Among))
        return {(test.name, value) for test in listed for value in test.values if isinstance(value, str)}

    def warn_of_absent(self, name: str, text: str, labels: Sequence[str]) -> None:
        shown = ", ".join(show_value(label[:40]) for label in labels[:_MOST_SHOWN])
        warnings.warn(
            f"{self._owner} has {show_value(text)}, which no sample has as its {name}."
            f"{did_you_mean(text, labels)} Some that occur: {shown or 'none'}.",
            stacklevel=2,
        )

    def narrow(self, mask: np.ndarray, shard: Shard, lengths: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """Returns the mask without the samples that fail. Values may be missing in those it left out."""
        columns = self._columns(shard, lengths, losses)
        surely, possibly = self.condition.truth(columns)
        if (is_open := mask & (surely != possibly)).any():
            sample = int(is_open.argmax())
            test = self.condition.open_test(columns, sample)
            name = show_name(next(name for name in test.names if missing_in(columns[name])[sample]))
            shown = test.text if len(test.text) < 100 else "..."
            raise ConfigError(
                f"{self._owner} cannot decide on sample {shard.keys(np.array([sample]))[0]!r} of shard "
                f"{shard.name}: its {name} is missing or NaN. Write `{name} is not null and {shown}` to "
                f"leave such samples out, or `({name} is null or {shown})` to read them."
            )
        return mask & surely
