"""Parquet, Arrow and WebDataset shards."""

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

from streampack.base.npy import read_array
from streampack.base.text import decode_text
from streampack.errors import InputError, require
from streampack.formats.tar.scan import iter_samples
from streampack.records.checks import MAX_RECORD_CHARACTERS, TOO_LARGE, parse_json, quote
from streampack.records.record import FileFaultError, Record
from streampack.write.inputs.arrow_rows import BATCH_ROWS, arrow_records

ARROW_FILE_MAGIC = b"ARROW1"
_TEXT_FILES = ("txt", "text")


def read_arrow(stream: BinaryIO, head: bytes, path: str | None, *, parquet: bool) -> Iterator[Record]:
    """These files end in their table of contents, so a stream with no `path` goes to disk first."""
    pyarrow = require("pyarrow", "parquet")
    count = 0
    with contextlib.ExitStack() as stack:
        try:
            if parquet:
                source = path or _spooled(stream, stack)
                file = require("pyarrow.parquet", "parquet").ParquetFile(
                    source, buffer_size=1 << 20, pre_buffer=False
                )
                batches = stack.enter_context(file).iter_batches(BATCH_ROWS, use_threads=False)
            elif head.startswith(ARROW_FILE_MAGIC):
                file = pyarrow.ipc.open_file(
                    stack.enter_context(pyarrow.OSFile(path)) if path else _spooled(stream, stack)
                )
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for record in arrow_records(batches):
                count += record.rows
                yield record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise FileFaultError(
                f"row {count + 1}: the file is damaged, cut short or not {'Parquet' if parquet else 'Arrow'} "
                f"({error}). Copy or save it again."
            ) from None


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
