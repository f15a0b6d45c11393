"""Columns of token ids in a file, handed to the reader of token records."""

from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError
from streampack.errors import InputError
from streampack.formats.samples.group import SCORES, SEQUENCES, is_group
from streampack.formats.samples.reader import RecordReader
from streampack.formats.samples.record import RESPONSE_MASK, SEQ_LENGTHS, Sample, is_packed
from streampack.formats.samples.tokens import ROLE_NAMES, TokenRows, check_ids, read_token_row
from streampack.formats.tar.encode import has_usual_positions
from streampack.records.checks import MAX_RECORD_CHARACTERS, TOO_LARGE, parse_json, quote


def read_token_columns(columns: dict[str, Any], reader: RecordReader, notes: set[str]) -> list[Sample]:
    """Samples that have per-token fields only. The columns that went into them are taken out of `columns`."""
    record = {name: columns[name] for name in sorted(columns) if name != "id"}
    of_group = (SEQUENCES, *SCORES) if is_group(record) else ()
    for name in (*ROLE_NAMES, RESPONSE_MASK, SEQ_LENGTHS, *of_group, *reader.per_token):
        if isinstance(record.get(name), str):  # as in a cell of a table
            record[name] = parse_json(record[name], quote(name))
    try:
        samples = reader.read(record, notes)
    except ValueError as error:
        raise InputError(str(error) + ". Mend the record, or remove it.") from None
    if 4 * sum(len(sample.ids) for sample in samples) > MAX_RECORD_CHARACTERS:
        raise InputError(TOO_LARGE)
    if not any(sample.mask is None or sample.mask.any() for sample in samples):
        raise InputError("its mask or labels leave no token to train on. Mend them, or remove the record.")
    reader.accept(samples)
    first = samples[0]
    used = [*ROLE_NAMES, *of_group, *first.per_token]
    if is_packed(record) and SEQ_LENGTHS not in first.fields:
        used.append(SEQ_LENGTHS)
    for name in used:
        columns.pop(name, None)
    return list(map(_without_values, samples))


def _without_values(sample: Sample) -> Sample:
    names = tuple(
        name for name in sample.per_token if name != "position_ids" or not has_usual_positions(sample)
    )
    mask = None if sample.mask is None else sample.mask.astype(np.uint8)
    return Sample(
        narrowest(sample.ids), mask, {name: sample.fields[name] for name in names}, names, sample.members
    )


def narrowest(ids: np.ndarray) -> np.ndarray:
    """Checked ids in two bytes where they fit. A known vocabulary's size overrules this."""
    return ids.astype(np.uint16 if ids.max() < 1 << 16 else np.int32)


def read_plain_rows(flat: dict[str, np.ndarray], sizes: np.ndarray) -> TokenRows | None:
    """Many rows, read as one long row. None unless all are right and need no note."""
    if not sizes.all() or 4 * sizes.max() > MAX_RECORD_CHARACTERS:
        return None
    try:
        row = read_token_row(flat)
        check_ids(row.ids)
    except FormatError:
        return None
    bounds, mask = offsets_of(sizes), row.trained()
    if row.real is not None and not row.real.all():
        return None
    if mask is not None and not np.logical_or.reduceat(mask, bounds[:-1]).all():
        return None
    return TokenRows(narrowest(row.ids), None if mask is None else mask.view(np.uint8), bounds)
