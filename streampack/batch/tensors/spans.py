"""Moving values: to a device, and span by span between jagged, padded and flat rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streampack.base.arrays import copy_bytes, span_indices

OLD_LOG_PROBS = "old_log_probs"


class RowSpans(NamedTuple):
    """Where a field has values for each sequence's tokens. They may cover only a part of it."""

    starts: np.ndarray  # in the field's flat values
    counts: np.ndarray
    firsts: np.ndarray  # in the sequence


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Send an array to a device without waiting for it."""
    return send(torch.from_numpy(array), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a tensor to a device, through pinned memory if that saves the wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def move_spans(
    values: Tensor, starts: np.ndarray, counts: np.ndarray, places: np.ndarray, total: int
) -> Tensor:
    """`total` rows, with each span of `values` at its place and zeros elsewhere."""
    is_full = counts.sum() == total
    if is_full and len(values) == total and np.array_equal(starts, places):
        return values
    out = (values.new_empty if is_full else values.new_zeros)((total, *values.shape[1:]))
    if not values.is_cpu or values.requires_grad:
        source, target = (upload(span_indices(firsts, counts), values.device) for firsts in (starts, places))
        return out.index_copy_(0, target, values.index_select(0, source))
    size = values.element_size() * math.prod(values.shape[1:])
    source_bytes, out_bytes = (each.contiguous().view(-1).view(torch.uint8).numpy() for each in (values, out))
    copy_bytes(source_bytes, starts * size, counts * size, out_bytes, places * size)
    return out


class RolloutIndices(list[list[int]]):
    """The rows of each micro-batch. It also knows how the rollouts held their per-token fields."""

    def __init__(
        self, rows: Sequence[list[int]], lengths: np.ndarray, layouts: dict[str, tuple[Any, RowSpans]]
    ) -> None:
        super().__init__(rows)
        self.lengths, self.layouts = lengths, layouts
