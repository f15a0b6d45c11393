"""Other programs' token files as records, for converting them."""

import functools
from collections.abc import Iterator

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.formats.tokens.token_file import TokenFile
from streampack.records.record import PLAIN, Record, TokenColumns
from streampack.write.inputs.arrow_rows import BATCH_ROWS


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
