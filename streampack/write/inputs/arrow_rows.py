"""Arrow's batches as records. Columns of token ids stay arrays, and never become Python numbers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from streampack.errors import ConfigError
from streampack.formats.samples.tokens import ROLE_NAMES
from streampack.records.checks import plain_name
from streampack.records.record import Record, TokenColumns, ValueTypes

BATCH_ROWS = 256
_NARROW_FLOATS = {"halffloat": np.float16, "float": np.float32}


def arrow_records(batches: Iterable[Any]) -> Iterator[Record]:
    count = 0
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS)
            columns = _token_columns(rows, count)
            if columns is None:
                yield from row_records(rows, count)
            else:
                yield Record(f"row {count + 1}", columns, from_arrow=True, rows=len(rows))
            count += len(rows)


def _narrow_floats(fields: Iterable[Any], path: str = "") -> dict[str, type]:
    types: dict[str, type] = {}
    for field in fields:
        name = path + plain_name(field.name)
        if hasattr(field.type, "get_field_index"):  # a struct
            types |= _narrow_floats(field.type, f"{name}.")
        elif narrow := _NARROW_FLOATS.get(str(field.type)):
            types[name] = narrow
    return types


def row_records(rows: Any, before: int) -> Iterator[Record]:
    value_types = ValueTypes(floats=_narrow_floats(rows.schema))
    for number, row in enumerate(rows.to_pylist(maps_as_pydicts="strict"), before + 1):
        yield Record(f"row {number}", row, from_arrow=True, value_types=value_types)


def _token_columns(rows: Any, before: int) -> TokenColumns | None:
    """Return None unless every column with a role is equally long lists of integers, without nulls."""
    names = list(map(plain_name, rows.schema.names))
    if "input_ids" not in names or len(set(names)) < len(names):
        return None
    flat, others, sizes = {}, {}, None
    for name, column in zip(names, rows.columns, strict=True):
        if name not in ROLE_NAMES:
            others[name] = column
            continue
        if (
            column.null_count
            or not hasattr(column, "value_lengths")
            or (values := column.flatten()).null_count
        ):
            return None
        column_sizes, flat[name] = column.value_lengths().to_numpy(), values.to_numpy(zero_copy_only=False)
        if flat[name].dtype.kind not in "biu" or (
            sizes is not None and not np.array_equal(sizes, column_sizes)
        ):
            return None
        sizes = column_sizes
    assert sizes is not None
    value_types = ValueTypes(floats=_narrow_floats(rows.schema))
    return TokenColumns(flat, sizes, others, before, lambda: row_records(rows, before), value_types)


def dataset_batches(dataset: Any) -> Iterator[Any]:
    """Yield a Hugging Face Dataset's rows in its own order, after any `select`, `shuffle` or `filter`."""
    if dataset.format["type"] == "custom":
        raise ConfigError(
            "The Dataset has a transform that runs as it is read. Apply it with dataset.map instead."
        )
    for table in dataset.with_format("arrow").iter(4 * BATCH_ROWS):
        yield from table.combine_chunks().to_batches()
