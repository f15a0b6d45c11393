"""Building jagged tensors and TensorDicts from parts that are known to be consistent.

The public constructors cost more than gathering a micro-batch does. Each private one is tried once
on a small case, and the public one takes its place if it is missing or behaves differently.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor


class Rows:
    """The borders of the rows of a jagged tensor. Tensors built from one `Rows` share a ragged size."""

    def __init__(self, offsets: Tensor, longest: int, shortest: int | None = None) -> None:
        self.offsets, self.longest, self.shortest = offsets, longest, shortest
        # Without these, torch pads to the sum of all rows and attention waits for the device.
        self.extremes = {"max_seqlen": torch.empty(longest, 0, device="cpu")}
        if shortest is not None:
            self.extremes["min_seqlen"] = torch.empty(shortest, 0, device="cpu")


def jagged(values: Tensor, rows: Rows, ragged_dim: int) -> Tensor:
    """A jagged tensor over `values`; `ragged_dim` counts the batch dimension."""
    quick = not values.requires_grad and _quick_jagged_works()
    return (_quick_jagged if quick else _public_jagged)(values, rows, ragged_dim)


def tensor_dict(fields: dict[str, Any], size: torch.Size, device: Any, names: Any) -> TensorDict:
    if _quick_tensor_dict_works():
        return _quick_tensor_dict(fields, size, device, names)
    return TensorDict(fields, batch_size=size, device=device, names=names)


def ragged_dim_of(tensor: Tensor) -> int:
    """As the tensor records it. Sizes cannot tell: all rows may be equally long."""
    if hasattr(tensor, "_ragged_idx"):
        return tensor._ragged_idx
    return next(dim for dim, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt))


def values_of(tensor: Tensor) -> Tensor:
    values = getattr(tensor, "__dict__", {}).get("_values")
    return values if values is not None and not tensor.requires_grad else tensor.values()


def _public_jagged(values: Tensor, rows: Rows, ragged_dim: int) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, rows.offsets, jagged_dim=ragged_dim, min_seqlen=rows.shortest, max_seqlen=rows.longest
    )


@cache
def _jagged_class() -> Callable[..., Any]:
    from torch.nested._internal.nested_tensor import NestedTensor

    return NestedTensor


def _quick_jagged(values: Tensor, rows: Rows, ragged_dim: int) -> Tensor:
    tensor = _jagged_class()(values, rows.offsets, _ragged_idx=ragged_dim)
    tensor._metadata_cache = rows.extremes
    return tensor


def _quick_tensor_dict(fields: Any, size: torch.Size, device: Any, names: Any) -> TensorDict:
    return TensorDict._new_unsafe(fields, batch_size=size, device=device, names=names, nested=False)


@cache
def _quick_jagged_works() -> bool:
    try:
        values, rows = torch.zeros(2, 5, device="cpu"), Rows(torch.tensor([0, 2, 5], device="cpu"), 3, 2)
        tensor: Any = _quick_jagged(values, rows, 2)
        return (
            tensor.layout == torch.jagged
            and tensor.offsets() is rows.offsets
            and [tensor.shape[0], tensor.shape[1], tensor.values().shape] == [2, 2, values.shape]
            and isinstance(tensor.shape[2], torch.SymInt)
            and (tensor._maybe_min_seqlen, tensor._maybe_max_seqlen) == (2, 3)
        )
    except Exception:
        return False


@cache
def _quick_tensor_dict_works() -> bool:
    try:
        field = torch.zeros(2, device="cpu")
        built = _quick_tensor_dict({"field": field}, torch.Size([2]), None, ["row"])
        return built["field"] is field and built.batch_size == (2,) and built.names == ["row"]
    except Exception:
        return False
