"""Joining the rows of several tensors or TensorDicts."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.utils import is_non_tensor
from torch import Tensor

from streampack.batch.tensors.constructors import ragged_dim_of
from streampack.errors import InputError


def concatenate(parts: Sequence[Any], name: str = "outputs") -> Any:
    """Join along the first dimension. Unlike `torch.cat`, it takes jagged fields of any layout."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(is_non_tensor(part) for part in parts):
        return _join_non_tensors(parts)
    if all(isinstance(part, TensorDict) for part in parts):
        keys = list(first.keys())
        for number, part in enumerate(parts):
            if odd := set(keys).symmetric_difference(part.keys()):
                raise InputError(f"Micro-batches 0 and {number} of {name} differ in the keys {sorted(odd)}.")
        fields = {key: concatenate([part.get(key) for part in parts], f"{name}.{key}") for key in keys}
        names = first.names if any(first.names) else None
        return TensorDict(fields, batch_size=_joined_size(parts), device=first.device, names=names)
    try:
        if all(isinstance(part, Tensor) and part.layout == torch.jagged for part in parts):
            return _join_jagged(parts)
        return torch.cat(list(parts))
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The micro-batches of {name} cannot be joined ({error}). They must be of one kind and differ "
            "only in their number of rows: pad them to one width, or make them jagged."
        ) from error


def _joined_size(parts: Sequence[Any]) -> list[int]:
    return [sum(part.batch_size[0] for part in parts), *parts[0].batch_size[1:]]


def _join_non_tensors(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if not any(isinstance(part, NonTensorStack) for part in parts) and all(
        _same(part.data, first.data) for part in parts
    ):
        return type(first)(first.data, batch_size=_joined_size(parts), device=first.device)
    return NonTensorStack(*[entry for part in parts if len(part) for entry in part.unbind(0)])


def _same(one: Any, other: Any) -> bool:
    try:
        return one is other or (one == other) is True
    except (ValueError, RuntimeError):  # containers of arrays have no single truth value
        return False


def _join_jagged(parts: Sequence[Any]) -> Tensor:
    """The result keeps whatever holes the parts have."""
    ragged_dim = ragged_dim_of(parts[0])
    values, starts, lengths, end = [], [], [], 0
    for part in parts:
        offsets = part.offsets()
        values.append(part.values())
        starts.append(offsets[:-1] + end)
        lengths.append(offsets.diff() if part.lengths() is None else part.lengths())
        end += values[-1].shape[ragged_dim - 1]
    offsets = torch.cat([*starts, starts[0].new_full([1], end)])
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(values, ragged_dim - 1), offsets, torch.cat(lengths), jagged_dim=ragged_dim
    )
