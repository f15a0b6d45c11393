"""CSV and TSV: finding the header and the separator, and whether quotes enclose cells."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

from streampack.errors import ConfigError, Hint, InputError, Option
from streampack.records.checks import (
    MAX_RECORD_CHARACTERS,
    TOO_LARGE,
    check_distinct,
    listed,
)
from streampack.records.record import (
    CELLS,
    ExpectedRecords,
    FileFaultError,
    Record,
)
from streampack.write.inputs.read_text import numbered_lines

_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 20
_OFTEN_UNQUOTED = "\t|"  # many programs write these with no quoting, since text seldom holds them
_AS_TEXT = Hint("If quotes are text, and each line is a row", Option("prepare.quoting", "none"))
_AS_CSV = Hint("If quotes enclose cells", Option("prepare.quoting", "csv"))


def read_table(
    blocks: Iterator[str],
    head: str,
    separator: str,
    wanted: ExpectedRecords,
    remarks: list[str],
    quoting: str | None = None,
) -> Iterator[Record]:
    """The header is the first line whose cells are what is wanted. `separator` is tried first."""
    if not head.strip():
        return
    header_line, dialect, header = _find_header(head, separator, wanted)
    lines = numbered_lines(blocks)
    *titles, header_text = [line for _, line in islice(lines, header_line)]
    if count := sum(bool(line.strip(f"{_SEPARATORS} \n")) for line in titles):
        remarks.append(f"lines above the header were taken for a title ({count})")
    may_be_unquoted = quoting is None and dialect["delimiter"] in _OFTEN_UNQUOTED and '"' not in header_text
    quotes = _QuoteCheck(dialect["delimiter"], len(header)) if may_be_unquoted else None
    dialect |= {"quoting": csv.QUOTE_NONE} if quoting == "none" else {}
    for number, cells in _rows(lines, dialect, header_line, quotes):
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
        yield Record(f"line {number}", cells if fault else row, fault, value_types=CELLS)


def _named_width(header: list[str]) -> int:
    return max(index for index, name in enumerate(header) if name.strip()) + 1


class _QuoteCheck:
    """Stops at a table that is being read as CSV, once it shows that its quotes may be text."""

    def __init__(self, separator: str, width: int) -> None:
        self._separator, self._width = separator, width
        self._enclosed = 0  # the first line with a cell in quotes
        self._bare = 0  # the first line with a quote in no such cell

    def is_row(self, line: str) -> bool:
        return line.count(self._separator) == self._width - 1

    def check(self, number: int, lines: list[str], cells: list[str]) -> None:
        """`lines` are those of one row, which starts at the line `number`."""
        if len(lines) > 1 and self.is_row(lines[0]) and self.is_row(lines[-1]):
            raise ConfigError(
                f"line {number}: a quote here joins {len(lines)} lines into one row, but they could be rows "
                "of their own." + _AS_TEXT + _AS_CSV
            )
        is_split_alike = len(lines) == 1 and len(as_typed := lines[0].split(self._separator)) == len(cells)
        starts = [cell.lstrip(" ")[0] for cell in as_typed if '"' in cell] if is_split_alike else ['"']
        if '"' in starts:
            self._enclosed = self._enclosed or number
        if set(starts) - {'"'}:
            self._bare = self._bare or number
        if self._enclosed and self._bare:
            raise ConfigError(
                f"line {self._enclosed}: a cell would lose the quotes around it, but line {self._bare} has "
                "quotes that are text." + _AS_TEXT + _AS_CSV
            )


def _rows(
    lines: Iterator[tuple[int, str]], dialect: dict[str, Any], skipped: int, quotes: _QuoteCheck | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    start, size, held = skipped + 1, 0, list[str]()

    def unpaired(problem: str) -> FileFaultError:
        may_be_text = quotes and held and quotes.is_row(held[0])
        return FileFaultError(f"line {start}: {problem}" + (_AS_TEXT if may_be_text else ""))

    def counted() -> Iterator[str]:
        nonlocal size
        for _, line in lines:
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise unpaired(f"{TOO_LARGE} Or a quote on this line is never closed.")
            held.append(line)
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            if quotes and '"' in held[0]:
                quotes.check(start, held, cells)
            held.clear()
            yield start, cells
            start, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise unpaired(
            f"its quotes do not pair up ({error}). A cell that holds a quote must be put in "
            "quotes itself, with the inner ones doubled."
        ) from None


def _find_header(head: str, separator: str, wanted: ExpectedRecords) -> tuple[int, dict[str, Any], list[str]]:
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
