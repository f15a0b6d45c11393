"""From the samples' values and digests, one by one, to the columns of a sidecar."""

from collections.abc import Sequence

import numpy as np

from streampack.errors import InputError
from streampack.formats.columns import Column
from streampack.formats.manifest import ColumnKind

Scalar = bool | int | float | np.float32 | str | None


def scalar_kind(value: Scalar) -> ColumnKind:
    return "text" if isinstance(value, str) else "bool" if isinstance(value, bool) else "number"


def make_column(name: str, values: Sequence[Scalar]) -> Column | None:
    """Return the column of these values, which are of one kind, or None if all are missing."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    labels = None
    if isinstance(present[0], str):
        labels = tuple(sorted(map(str, set(present))))
        codes: dict[Scalar, int] = {label: code for code, label in enumerate(labels)}
        known = np.array([codes[value] for value in present], np.int64)
    else:
        known = _numbers(name, present)
    if len(present) == len(values):
        return Column(known, labels)
    missing = np.array([value is None for value in values])
    column = Column(np.zeros(len(values), known.dtype), labels, missing)
    column.values[~missing] = known
    return column


def scalars_of(column: Column) -> list[Scalar]:
    """Return what `make_column` makes it from."""
    values: list[Scalar]
    if column.labels is not None:
        values = [column.labels[code] for code in column.values.tolist()]
    else:
        values = list(column.values) if column.values.dtype == np.float32 else column.values.tolist()
    for sample in () if column.missing is None else np.flatnonzero(column.missing).tolist():
        values[sample] = None
    return values


def _numbers(name: str, values: Sequence[Scalar]) -> np.ndarray:
    types = set(map(type, values))
    if types in ({bool}, {int}, {np.float32}):
        return np.array(values, np.int64 if types == {int} else types.pop())
    if len(types) > 1:
        if lost := [value for value in values if isinstance(value, int) and float(value) != value]:
            raise InputError(
                f"The column {name!r} has both fractions and {lost[0]}, which no float holds exactly. Give "
                "it one type throughout."
            )
        # A float32 is widened by its digits, since its 0.7 lies below a float64's.
        values = [float(str(value)) if isinstance(value, np.float32) else value for value in values]
    wide = np.array(values, np.float64)
    return wide.astype(np.float32) if _were_float32(wide) else wide


def _were_float32(values: np.ndarray) -> bool:
    """Whether they came through JSON or Python from float32, which spells its 0.7 as 0.699999988079071."""
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(values.astype(np.float32), values)
    return is_exact and bool((values[np.isfinite(values)] * 1024 % 1).any())  # 0.5 and 3.0 tell nothing


class SidecarDraft:
    """What is known of the samples whose shards have no sidecar yet."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.digests: list[int] = []
        self.rows: list[tuple[Scalar, ...]] = []  # empty where there are no names

    def take(self, samples: int) -> tuple[np.ndarray, dict[str, Column]]:
        """Return the digests and the columns of the first samples, which it then forgets."""
        digests, rows = np.array(self.digests[:samples], np.uint64), self.rows[:samples]
        del self.digests[:samples], self.rows[:samples]
        columns = {name: make_column(name, [row[at] for row in rows]) for at, name in enumerate(self._names)}
        return digests, {name: column for name, column in columns.items() if column}
