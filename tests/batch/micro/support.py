"""A TensorDict with every kind of field, and a way to compare it as plain lists."""

from itertools import accumulate

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict


def jagged(lengths, before=(), after=(), dtype=torch.int64, device="cpu"):
    """Rows of shape (*before, length, *after), all values distinct."""
    shape = torch.Size([*before, sum(lengths), *after])
    values = torch.arange(shape.numel(), device=device).view(shape).to(dtype)
    offsets = torch.tensor([0, *accumulate(lengths)], device=device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=len(before) + 1)


def with_holes(lengths, device="cpu"):
    width = max(lengths) + 2
    offsets = torch.arange(len(lengths) + 1, dtype=torch.int32, device=device) * width + 1
    values = torch.arange(len(lengths) * width + 1, device=device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, offsets.new_tensor(lengths))


def every_kind(lengths, device="cpu"):
    rows = len(lengths)
    fields = {
        "scores": torch.arange(rows * 2.0, device=device).view(rows, 2),
        "input_ids": jagged(lengths, device=device),
        "uid": NonTensorStack(*[NonTensorData({"row": row}) for row in range(rows)]),
        "hidden": jagged(lengths, after=[2], dtype=torch.bfloat16, device=device),
        "position_ids": jagged(lengths, before=[3], device=device),
        "middle": jagged(lengths, before=[2], after=[3], device=device),
        "responses": jagged([length // 2 for length in lengths[::-1]], device=device),
        "holes": with_holes(lengths, device),
        "temperature": NonTensorData(0.7, batch_size=[rows]),
        "inner": TensorDict(
            z=jagged(lengths, device=device), a=torch.arange(rows, device=device), batch_size=[rows]
        ),
    }
    return TensorDict(fields, batch_size=[rows])


def as_rows(field):
    """One plain value for each row. Key order counts."""
    if isinstance(field, TensorDict):
        columns = {key: as_rows(child) for key, child in field.items()}
        assert all(len(column) == len(field) for column in columns.values())
        return [[(key, column[row]) for key, column in columns.items()] for row in range(len(field))]
    if isinstance(field, torch.Tensor):
        return [(row.dtype, row.shape, row.tolist()) for row in field.unbind()] if field.shape[0] else []
    return field.tolist()
