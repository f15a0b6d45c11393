"""CSV and TSV, with whichever separator and title rows a spreadsheet gave them."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

from streampack.errors import InputError, Option
from streampack.records.checks import MAX_RECORD_CHARACTERS, TOO_LARGE, check_distinct, listed
from streampack.records.record import (
    CELLS,
    Expectation,
    FileFaultError,
    Record,
    numbered_lines,
)

_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 20


def read_table(
    blocks: Iterator[str], head: str, separator: str, wanted: Expectation, remarks: list[str]
) -> Iterator[Record]:
    """The header is the first line whose cells are what is wanted. `separator` is tried first."""
    if not head.strip():
        return
    header_line, dialect, header = _find_header(head, separator, wanted)
    lines = numbered_lines(blocks)
    titles = [line for _, line in islice(lines, header_line)][:-1]
    if count := sum(bool(line.strip(f"{_SEPARATORS} \n")) for line in titles):
        remarks.append(f"lines above the header were taken for a title ({count})")
    for number, cells in _rows(lines, dialect, header_line):
        if not any(cell.strip() for cell in cells):
            continue
        if cells == header:
            remarks.append(f"line {number} repeats the header, and is no record")
            continue
        fault = None
        if len(cells) < _named_width(header) or any(cells[_named_width(header) :]):
            fault = (
                f"the row has {len(cells)} cells, but the header has {_named_width(header)}. "
                f"Put quotes around text that holds {dialect['delimiter']!r} or a line break."
            )
        row = {name: cell or None for name, cell in zip(header, cells, strict=False) if name.strip()}
        yield Record(f"line {number}", cells if fault else row, fault, spelling=CELLS)


def _named_width(header: list[str]) -> int:
    return max(index for index, name in enumerate(header) if name.strip()) + 1


def _rows(
    lines: Iterator[tuple[int, str]], dialect: dict[str, Any], skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    start, size = skipped + 1, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for _, line in lines:
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise FileFaultError(f"line {start}: {TOO_LARGE} Or a quote on this line is never closed.")
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            yield start, cells
            start, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise FileFaultError(
            f"line {start}: its quotes do not pair up ({error}). A cell that holds a quote must be put in "
            "quotes itself, with the inner ones doubled."
        ) from None


def _find_header(head: str, separator: str, wanted: Expectation) -> tuple[int, dict[str, Any], list[str]]:
    lines = list(islice(io.StringIO(head.removeprefix("\ufeff"), newline=None), _MAX_TITLE_LINES + 1))
    widest: list[str] = []
    for number, line in enumerate(lines, 1):
        for delimiter in sorted(_SEPARATORS, key=lambda other: (-line.count(other), other != separator)):
            dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            cells = next(csv.reader([line], **dialect), [])  # type: ignore[arg-type]
            if wanted.is_header(cells):
                above = next(csv.reader(lines[max(number - 2, 0) : number - 1], **dialect), [])  # type: ignore[arg-type]
                _check_header(number, cells, above)
                return number, dialect, cells
            widest = cells if len(widest) < 2 and len(cells) > len(widest) else widest
    raise FileFaultError("line 1: " + wanted.no_header(listed(widest)))


def _check_header(number: int, cells: list[str], above: list[str]) -> None:
    names = [name for name in cells if name.strip()]
    try:
        check_distinct(names)
    except InputError as error:
        raise FileFaultError(f"line {number}: {error}") from None
    if sum(bool(cell.strip()) for cell in above) >= max(len(names), 2):
        raise FileFaultError(
            f"line {number}: this could be the header, but the line above fills its columns too. "
            "If that is a title, remove it; if the header is higher up, name its columns with "
            + Option("prepare.columns")
            + "."
        )
