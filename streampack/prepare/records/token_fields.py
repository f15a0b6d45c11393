"""Records that are already token ids: their mask, their padding and their other per-token fields."""

from typing import Any

import numpy as np

from streampack.errors import InputError
from streampack.prepare.checks import MAX_RECORD_CHARACTERS, TOO_LARGE, parse_json, quote
from streampack.sample.record import ids_and_mask, per_token_array
from streampack.sample.tokens import ROLES

_TOKEN_COLUMNS = [name for names in ROLES.values() for name in names]


def read_token_fields(columns: dict[str, Any], notes: set[str]) -> dict[str, np.ndarray]:
    """Take `input_ids`, the masks and every other numeric list of that length out of the columns."""
    given = {name: columns.pop(name) for name in _TOKEN_COLUMNS if name in columns}
    given = {
        name: parse_json(value, quote(name)) if isinstance(value, str) else value
        for name, value in given.items()
    }
    try:
        ids, mask = ids_and_mask(given, None)
    except ValueError as error:
        raise InputError(f"{error}. Mend the record, or remove it.") from None
    if 4 * len(ids) > MAX_RECORD_CHARACTERS:
        raise InputError(TOO_LARGE)
    fields = {"input_ids": ids.astype(np.int32)}
    if mask is not None:
        if not mask.any():
            raise InputError(
                "its mask or labels leave no token to train on. Mend them, or remove the record."
            )
        fields["loss_mask"] = mask.astype(np.uint8)
    for name in sorted(columns.keys() - {"id"}):
        if (values := per_token_array(columns[name], len(ids))) is not None:
            del columns[name]
            if name != "position_ids" or not np.array_equal(
                values, np.arange(len(ids))
            ):  # batches make these
                fields[name] = values
    real = np.ravel(given.get("attention_mask", 1)) != 0
    if not real.all():
        notes.add("padding, where attention_mask is 0, was removed")
        fields = {name: values[real] for name, values in fields.items()}
    return fields
