"""Parquet, Arrow, WebDataset shards and token files as records."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.npy import read_array
from streampack.base.text import decode_text
from streampack.errors import ConfigError, InputError, require
from streampack.formats.samples.tokens import ROLE_NAMES
from streampack.formats.tar.scan import iter_samples
from streampack.formats.tokens.token_file import TokenFile
from streampack.records.checks import MAX_RECORD_CHARACTERS, TOO_LARGE, parse_json, plain_name, quote
from streampack.records.record import PLAIN, FileFaultError, Record, TokenColumns, ValueTypes
from streampack.records.shapes.values import snake_name
from streampack.write.inputs.arrow_sizes import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    CheckedMessages,
    ExpansionError,
    check_message,
    decoded_bytes,
    rows_at_once,
)
from streampack.write.inputs.arrow_values import ALL_COLUMNS, ColumnUse, is_decodable, values_of


def read_token_file(file: TokenFile) -> Iterator[Record]:
    """Empty documents are no records."""
    count = 0
    for first, lengths, ids, mask in file.read_all():
        numbers, sizes = first + np.flatnonzero(lengths), lengths[lengths > 0]
        bounds = offsets_of(sizes)
        for low in range(0, len(sizes), BATCH_ROWS):
            high = min(low + BATCH_ROWS, len(sizes))
            span = slice(bounds[low], bounds[high])
            flat = {"input_ids": ids[span]} | ({} if mask is None else {"loss_mask": mask[span]})
            singly = functools.partial(_records, flat, sizes[low:high], numbers[low:high])
            columns = TokenColumns(flat, sizes[low:high], {}, count, singly, PLAIN)
            yield Record(f"document {numbers[low]}", columns, rows=high - low)
            count += high - low


def _records(flat: dict[str, np.ndarray], sizes: np.ndarray, numbers: np.ndarray) -> Iterator[Record]:
    for number, end, size in zip(numbers.tolist(), sizes.cumsum().tolist(), sizes.tolist(), strict=True):
        yield Record(f"document {number}", {name: values[end - size : end] for name, values in flat.items()})


BATCH_ROWS = 256
_NARROW_FLOATS = {"halffloat": np.float16, "float": np.float32}


def arrow_records(batches: Iterable[Any], use: ColumnUse = ALL_COLUMNS, count: int = 0) -> Iterator[Record]:
    """`count` is the number of rows before the first batch."""
    for batch in batches:
        if names := use.to_read(batch.schema.names):
            batch = batch.select(names)
        for rows in _slices(batch, BATCH_ROWS, count):
            columns = _token_columns(rows, count, use)
            if columns is None:
                yield from row_records(rows, count, use)
            else:
                yield Record(f"row {count + 1}", columns, from_arrow=True, rows=len(rows))
            count += len(rows)


def _slices(batch: Any, most: int, before: int) -> Iterator[Any]:
    """Yield runs of at most `most` rows, and shorter ones where the rows are large."""
    for start in range(0, len(batch), most):
        rows = batch.slice(start, most)
        size = sum(map(decoded_bytes, rows.columns))
        if size > BATCH_BYTES and len(rows) > 1:
            yield from _slices(rows, len(rows) // 2, before + start)
        elif size > MAX_ROW_BYTES:
            raise FileFaultError(
                f"row {before + start + 1}: it takes {size:,} bytes once it is decoded, and the limit is "
                f"{MAX_ROW_BYTES >> 30} GiB. Split it or remove it."
            )
        else:
            yield rows


def _narrow_floats(fields: Iterable[Any], path: str = "") -> dict[str, type]:
    types: dict[str, type] = {}
    for field in fields:
        name = path + plain_name(field.name)
        if hasattr(field.type, "get_field_index"):  # a struct
            types |= _narrow_floats(field.type, f"{name}.")
        elif narrow := _NARROW_FLOATS.get(str(field.type)):
            types[name] = narrow
    return types


def row_records(rows: Any, before: int, use: ColumnUse) -> Iterator[Record]:
    value_types = ValueTypes(floats=_narrow_floats(rows.schema))
    names = rows.schema.names
    if twice := [name for name in names if names.count(name) > 1]:
        raise FileFaultError(f"row {before + 1}: two columns are called {quote(twice[0])}. Rename one.")
    columns = [
        values_of(column, decodes_text=snake_name(name) not in use.verbatim)
        for name, column in zip(names, rows.columns, strict=True)
    ]
    for number, values in enumerate(zip(*columns, strict=True), before + 1):
        row = dict(zip(names, values, strict=True))
        yield Record(f"row {number}", row, from_arrow=True, value_types=value_types)


def _token_columns(rows: Any, before: int, use: ColumnUse) -> TokenColumns | None:
    """Return None unless every column with a role is equally long lists of integers, without nulls."""
    names = list(map(plain_name, rows.schema.names))
    if "input_ids" not in names or len(set(names)) < len(names):
        return None
    flat, others, sizes = {}, {}, None
    for name, column in zip(names, rows.columns, strict=True):
        if name not in ROLE_NAMES:
            if not is_decodable(column):
                return None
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
    return TokenColumns(flat, sizes, others, before, lambda: row_records(rows, before, use), value_types)


def dataset_batches(dataset: Any) -> Iterator[Any]:
    """Yield a Hugging Face Dataset's rows in its own order, after any `select`, `shuffle` or `filter`."""
    if dataset.format["type"] == "custom":
        raise ConfigError(
            "The Dataset has a transform that runs as it is read. Apply it with dataset.map instead."
        )
    for table in dataset.with_format("arrow").iter(4 * BATCH_ROWS):
        yield from table.combine_chunks().to_batches()


ARROW_FILE_MAGIC = b"ARROW1"
_TEXT_FILES = ("txt", "text")


def read_arrow(
    stream: BinaryIO,
    head: bytes,
    path: str | BinaryIO | None,
    *,
    parquet: bool,
    use: ColumnUse = ALL_COLUMNS,
    choose_rows: Callable[[int], range] = range,
) -> Iterator[Record]:
    """These files end in their table of contents, so a stream with no `path` goes to disk first.

    Parquet also takes a file in which it can seek, and reads the rows that are chosen from their number.
    """
    pyarrow = require("pyarrow", "parquet")
    count = 0
    with contextlib.ExitStack() as stack:
        try:
            if parquet:
                source = path or _spooled(stream, stack)
                file = require("pyarrow.parquet", "parquet").ParquetFile(
                    source, buffer_size=1 << 20, pre_buffer=False
                )
                rows = choose_rows(stack.enter_context(file).metadata.num_rows)
                batches, count = _parquet_batches(file, use, rows), rows.start
            elif head.startswith(ARROW_FILE_MAGIC):
                source = stack.enter_context(pyarrow.OSFile(path)) if path else _spooled(stream, stack)
                _check_arrow_file(source)
                file = pyarrow.ipc.open_file(source)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(
                    CheckedMessages(pyarrow.ipc.MessageReader.open_stream(stream))
                )
            for record in arrow_records(batches, use, count):
                count += record.rows
                yield record
        except ExpansionError as error:
            raise FileFaultError(f"row {count + 1}: {error}") from None
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise FileFaultError(
                f"row {count + 1}: the file is damaged, cut short or not {'Parquet' if parquet else 'Arrow'} "
                f"({error}). Copy or save it again."
            ) from None


def _parquet_batches(file: Any, use: ColumnUse, wanted: range) -> Iterator[Any]:
    names, first = use.to_read(file.schema_arrow.names), 0
    is_whole = len(wanted) == file.metadata.num_rows  # then a wrong count in the footer loses no row
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        at, first = first, first + group.num_rows
        if not is_whole and max(at, wanted.start) >= min(first, wanted.stop):
            continue
        for batch in file.iter_batches(rows_at_once(group, BATCH_ROWS), [number], names, use_threads=False):
            yield batch if is_whole else batch[max(wanted.start - at, 0) : wanted.stop - at]
            at += len(batch)
            if not is_whole and at >= wanted.stop:
                return
    if not is_whole and first != file.metadata.num_rows:
        raise OSError("its row groups do not add up to its rows")


def _check_arrow_file(source: Any) -> None:
    """An Arrow file holds a stream after its first 8 bytes, unless its writer has laid it out otherwise."""
    pyarrow = require("pyarrow", "parquet")
    source.seek(8)
    with contextlib.suppress(pyarrow.ArrowException, OSError):  # reading the file will tell any damage
        for message in pyarrow.ipc.MessageReader.open_stream(source):
            check_message(message)


def _spooled(stream: BinaryIO, stack: contextlib.ExitStack) -> Any:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, file)
    file.seek(0)
    return file


def read_tar(stream: BinaryIO, name: str, excluded: Collection[str] = ()) -> Iterator[Record]:
    """A sample's `json` gives its columns, its `txt` the column `text`, and any other file one of its own."""
    for key, files in iter_samples(stream, f"The input {name}"):
        if key in excluded:
            continue
        place = f"sample {quote(key)}"
        try:
            yield Record(place, tar_columns(files))
        except InputError as error:
            yield Record(place, files, str(error))


def tar_columns(files: dict[str, bytes]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for field, data in sorted(files.items(), key=lambda item: item[0] != "json"):
        stem, _, extension = field.rpartition(".")
        try:
            if extension == "npy" and stem:
                columns[stem] = read_array(data)
            elif extension not in ("json", *_TEXT_FILES):
                columns[field] = data
            elif len(data) > MAX_RECORD_CHARACTERS:
                raise InputError(TOO_LARGE)
            elif extension in _TEXT_FILES:
                columns[stem or "text"] = decode_text(data, keep_newlines=True).replace("\r\n", "\n")
            else:
                value = parse_json(decode_text(data, keep_newlines=True), f"its {field}")
                columns |= value if not stem and isinstance(value, dict) else {stem or "messages": value}
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"its {field} cannot be read ({error}). Save text as UTF-8, and arrays with np.save."
            ) from None
    return columns
