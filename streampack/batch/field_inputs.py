"""Further fields as a model's keyword arguments."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.formats.samples.folded import GROUP_FILE

if TYPE_CHECKING:
    from streampack.batch.packed import PackedBatch

_NUMBERS = (bool, int, float, np.bool_, np.number)


def field_inputs(batch: "PackedBatch", names: Iterable[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name in names:
        if name.endswith("grid_thw") and not batch.input_form.is_padded:
            raise ConfigError(
                f"A model that takes {name!r} gives pictures positions of their own, which packed rows would "
                "overrule. Feed it padded rows: loader.set_model(model, padded=True)."
            )
        if name in batch.fields:
            inputs[name] = batch.fields[name]
        elif name in batch._context.columns:
            inputs[name] = batch._column(name)
        elif (value := _per_sample(batch, name)) is not None:
            inputs[name] = value
    return inputs


def _per_sample(batch: "PackedBatch", name: str) -> Any:
    """Arrays end to end, from the samples that have one; or a number or another value for each sample."""
    fetched = batch._context.values or ()
    example = next((record[name] for record in fetched if record.get(name) is not None), None)
    if example is None:
        stored = batch._context.stored_names
        # Without a sample that has some, nothing shows which keys a transform adds or the JSON files hold.
        is_empty, has_json = not batch.sequences.is_real.any(), stored & {"json", GROUP_FILE}
        if name in stored or is_empty or (has_json and not any(fetched)):
            return None
        known = batch.field_names
        raise ConfigError(
            f"There is no field {name!r}.{did_you_mean(name, known)} The samples have "
            f"{', '.join(map(repr, known)) or 'no further fields'}."
        )
    column: list[Any] = [record.get(name) for record in batch._records()]
    if isinstance(example, np.ndarray | torch.Tensor) and example.ndim:
        arrays = [torch.as_tensor(value, device="cpu") for value in column if value is not None]
        if len({array.shape[1:] for array in arrays}) > 1:
            raise InputError(
                f"Field {name!r} has the shapes {sorted({tuple(array.shape) for array in arrays})} in the "
                f"samples {batch.keys}. They are joined along the first dimension, so the others must agree."
            )
        return torch.cat(arrays).to(batch.device) if arrays else None
    if not isinstance(example, (*_NUMBERS, np.ndarray, torch.Tensor)):
        return column
    for key, value in zip(batch.keys, column, strict=True):
        if not isinstance(value, (*_NUMBERS, np.ndarray, torch.Tensor)) or np.ndim(value):
            raise InputError(
                f"Field {name!r} is a number in other samples, but {'absent' if value is None else 'none'} "
                f"in sample {key!r}. Give every sample one, for example in a transform."
            )
    numbers = [value.item() if hasattr(value, "item") else value for value in column]
    return torch.tensor(numbers, device=batch.device)
