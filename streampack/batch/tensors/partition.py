"""Cutting a TensorDict into groups of rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from streampack.batch.tensors.constructors import tensor_dict
from streampack.batch.tensors.jagged import JaggedGatherer, gather
from streampack.batch.tensors.selection import ChosenRows, Partition
from streampack.errors import InputError


def partition_tensor_dict(batch: TensorDictBase, partitions: Iterable[Partition]) -> list[TensorDict]:
    """For each partition, a TensorDict of those rows of `batch`, with the same keys in the same order.

    A partition is a list, an array or a tensor of row numbers, on any device; it may be empty, and
    partitions may overlap. Fields may be dense, jagged, non-tensor or nested. Gradients flow back.
    """
    selection = ChosenRows(partitions, row_count(batch))
    return _partition("", batch, selection, JaggedGatherer(selection)) if selection.sizes else []


def row_count(batch: TensorDictBase) -> int:
    if not isinstance(batch, TensorDictBase):
        raise InputError(
            f"batch must be a TensorDict, but is a {type(batch).__name__}. "
            "Wrap it: TensorDict(fields, batch_size=[rows])."
        )
    if not batch.batch_size:
        raise InputError("The TensorDict has no batch dimension. Give it batch_size=[rows].")
    return batch.batch_size[0]


def _partition(name: str, field: Any, selection: ChosenRows, gatherer: JaggedGatherer) -> Any:
    if isinstance(field, Tensor):
        if not field.is_nested:
            return gather(field, 0, *selection.on(field.device))
        if field.layout != torch.jagged:
            raise InputError(f"Field {name!r} is a strided nested tensor. Build it with layout=torch.jagged.")
        return gatherer.partition(name, field)

    sizes = [torch.Size([size, *field.batch_size[1:]]) for size in selection.sizes]
    if isinstance(field, TensorDict):
        columns = {
            key: _partition(f"{name}.{key}" if name else key, child, selection, gatherer)
            for key, child in field.items()
        }
        names = field.names if any(field.names) else None
        return [
            tensor_dict({key: parts[number] for key, parts in columns.items()}, size, field.device, names)
            for number, size in enumerate(sizes)
        ]
    if isinstance(field, NonTensorStack):
        return _partition_stack(field, selection.lists, sizes)
    if is_non_tensor(field):
        return [type(field)(field.data, batch_size=size, device=field.device) for size in sizes]
    if is_tensorclass(field) and isinstance(field._tensordict, TensorDict):
        parts = _partition(name, field._tensordict, selection, gatherer)
        return [type(field).from_tensordict(part, dict(field._non_tensordict)) for part in parts]
    return [field[rows] if rows else field[:0] for rows in selection.lists]


def _partition_stack(
    stack: NonTensorStack, lists: Sequence[list[int]], sizes: Sequence[torch.Size]
) -> list[Any]:
    entries = stack.tensordicts if stack.stack_dim == 0 else stack.unbind(0)
    return [
        NonTensorStack(*[entries[row] for row in rows]) if rows else NonTensorStack(batch_size=size[1:])
        for rows, size in zip(lists, sizes, strict=True)
    ]
