"""Running the user's transform on each sample, and checking that the plan still holds for its result."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.seeding import borrowed_generators, seed_generators
from streampack.base.waiting import beat
from streampack.batch.compact import BATCH_NAMES, CompactBatches, field_name
from streampack.errors import InputError, StreampackError
from streampack.formats.samples.fields import holds, widened
from streampack.formats.samples.record import KEY, number_rows
from streampack.formats.samples.tokens import check_ids, read_token_row, to_numpy

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


@borrowed_generators()
def transformed(batches: CompactBatches, transform: Transform, seed: int) -> CompactBatches:
    """The batches after the transform has had each sample. Their `values` must be decoded already."""
    assert batches.values is not None and batches.epochs is not None
    epochs = np.repeat(batches.epochs, np.diff(batches.pack_offsets)).tolist()
    files = {field_name(file): file for file in batches.per_token}
    arrays = {"input_ids": batches.tokens.astype(np.int32), "loss_mask": batches.mask.copy()}
    arrays |= {name: batches.per_token[file].copy() for name, file in files.items()}
    pack_starts = set(batches.pack_offsets.tolist())
    for sample in np.flatnonzero(~batches.skipped & (batches.lengths > 0)).tolist():
        span, key = slice(*batches.token_offsets[sample : sample + 2]), batches.key(sample)
        before = {name: values[span] for name, values in arrays.items()}
        given = {
            KEY: key,
            **{name: values.copy() for name, values in before.items()},
            **batches.values[sample],
        }
        seed_generators(seed, epochs[sample], key, before["input_ids"])
        after = _call(transform, given)
        beat()
        first_target = 0 if batches.shape.is_joined and sample not in pack_starts else 1
        arrays["input_ids"][span], arrays["loss_mask"][span] = _checked_tokens(
            after, before, key, first_target
        )
        for name in files:
            arrays[name] = _with_rows(arrays[name], span, after[name], name, key)
        batches.values[sample] = {
            name: value for name, value in after.items() if name not in BATCH_NAMES and name not in arrays
        }
    per_token = {file: arrays[name] for name, file in files.items()}
    fields = batches.shape.fields | {
        file: batches.shape.fields[file].model_copy(update={"dtype": values.dtype.name})
        for file, values in per_token.items()
    }
    return dataclasses.replace(
        batches,
        shape=batches.shape.model_copy(update={"fields": fields}),
        tokens=arrays["input_ids"],
        mask=arrays["loss_mask"],
        per_token=per_token,
    )


def _call(transform: Transform, sample: dict[str, Any]) -> Any:
    key = sample[KEY]
    try:
        return transform(sample)
    except StreampackError:
        raise
    except Exception as error:
        raise InputError(
            f"The transform failed on sample {key!r}: {type(error).__name__}: {error}"
        ) from error


def _checked_tokens(
    after: Any, before: Mapping[str, np.ndarray], key: str, first_target: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask that the transform returned. No token before `first_target` is predicted."""
    try:
        check(isinstance(after, Mapping), f"it returned {type(after).__name__}, not the sample's dict")
        for name, values in before.items():
            shape = np.shape(to_numpy(after[name])) if name in after else "nothing"
            check(shape == values.shape, f"it made {name} {shape} from {values.shape}")
        row = read_token_row(after)
        check_ids(row.ids)
        mask = row.trained()
        assert mask is not None
        losses = [int(each[first_target:].sum()) for each in (before["loss_mask"], mask)]
        check(losses[0] == losses[1], "it changed the number of loss tokens from {} to {}".format(*losses))
    except FormatError as error:
        raise InputError(
            f"The transform must keep a sample's length and its number of loss tokens, since steps are "
            f"planned from those, but on sample {key!r} {error}. For such transforms use pack_stream."
        ) from None
    return row.ids, mask


def _with_rows(values: np.ndarray, span: slice, returned: Any, name: str, key: str) -> np.ndarray:
    """The field with one sample's new rows, in a wider type if those need it."""
    try:
        if (rows := number_rows(to_numpy(returned))) is None:
            raise FormatError(f"{name!r} no longer holds numbers")
        dtype = values.dtype
        if rows.dtype.kind == "f" and dtype.kind != "f":  # even whole ones, so that all batches agree
            dtype = np.dtype(np.float32)
        if dtype != values.dtype or not holds(dtype, rows):
            values = values.astype(widened(name, dtype, rows, values))
    except FormatError as error:
        raise InputError(f"The transform's result for sample {key!r} cannot be used: {error}.") from None
    values[span] = rows
    return values
