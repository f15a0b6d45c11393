"""How a sample holds pictures: their files as they came, and a table of their places among the tokens."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from streampack.base.arrays import row_type
from streampack.base.checks import check

# A row of (start, end, height, width) for each picture. start..end is its block of tokens, with wrappers.
PICTURES = "pictures"
PICTURES_FILE = f"{PICTURES}.npy"
PICTURE_BLOCK = row_type(np.int32, "start", "end")
MAX_PICTURES = 512  # in one sample; each adds a field name to its shard
_FILE = re.compile(r"picture\.(0|[1-9][0-9]{0,8})\.[a-z0-9]+")


def picture_file(number: int, extension: str) -> str:
    return f"picture.{number}.{extension}"


def picture_number(name: Any) -> int | None:
    """Return the place of a picture among those of its sample; None if the name is no picture's file."""
    match = _FILE.fullmatch(name) if isinstance(name, str) else None
    return int(match[1]) if match else None


def picture_files(names: Iterable[Any]) -> list[str]:
    """Return those of a sample's files or fields that are its pictures, in the order of the tokens."""
    numbered = sorted((number, name) for name in names if (number := picture_number(name)) is not None)
    return [name for _, name in numbered]


def checked_table(value: Any, files: list[str], length: int) -> np.ndarray:
    """Return the table as int32, if it fits a sample of `length` tokens that has these picture files."""
    check(len(files) <= MAX_PICTURES, f"it has {len(files):,} pictures, and the limit is {MAX_PICTURES}")
    numbers = list(map(picture_number, files))
    check(numbers == list(range(len(files))), "its picture files are not numbered 0, 1, 2 and so on")
    try:
        table = np.asarray(value)
    except (ValueError, OverflowError):
        table = np.empty(0)
    check(
        table.dtype.kind in "iu" and table.shape == (len(files), 4),
        f"{PICTURES!r} must have a row of whole numbers (start, end, height, width) for each of its "
        f"{len(files)} picture files",
    )
    check(((table >= 0) & (table < 1 << 31)).all() and table[:, 2:].all(), f"{PICTURES!r} is out of range")
    table = table.astype(np.int32)
    starts, ends = table[:, 0], table[:, 1]
    check(
        (starts < ends).all() and (ends[:-1] <= starts[1:]).all() and (ends <= length).all(),
        f"the blocks in {PICTURES!r} are empty, overlap, or lie beyond its {length} tokens",
    )
    return table
