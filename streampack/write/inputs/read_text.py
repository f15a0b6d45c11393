"""Plain text, with a sample for each line, each paragraph or the whole file."""

from collections.abc import Iterator

from streampack.errors import Option
from streampack.records.checks import MAX_RECORD_CHARACTERS
from streampack.records.record import FileFaultError, Record, numbered_lines


def read_text(blocks: Iterator[str], unit: str) -> Iterator[Record]:
    lines: list[str] = []
    start = size = 0

    def record() -> Record:
        text = "".join(lines).rstrip("\n")
        lines.clear()
        return Record(f"line {start}", {"text": text})

    for number, line in numbered_lines(blocks):
        blank = not line.strip().strip("\x1a")
        if not lines:
            start, size = number, 0
        if not blank or (lines and unit == "file"):
            lines.append(line)
            size += len(line)
        if size > MAX_RECORD_CHARACTERS + 1:
            raise FileFaultError(
                f"line {start}: this {unit} is larger than the limit of {MAX_RECORD_CHARACTERS >> 20} MiB. "
                "Choose a smaller " + Option("prepare.text_unit") + "."
            )
        if lines and (unit == "line" or (unit == "paragraph" and blank)):
            yield record()
    if lines:
        yield record()
