"""Gathering the rows of jagged fields, with row spans that all fields and partitions share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streampack.base.jit import kernel
from streampack.batch.tensors.constructors import Rows, jagged, ragged_dim_of, values_of
from streampack.batch.tensors.selection import ChosenRows, upload
from streampack.errors import InputError


def gather(values: Tensor, dim: int, index: Tensor, part_indexes: Sequence[Tensor]) -> Sequence[Tensor]:
    """`values` at each part's index along `dim`; `index` is all of those, end to end.

    An accelerator gets one gather and views of it. On the CPU a call costs little, and a part with
    storage of its own does not drag the others along when it is pickled.
    """
    if dim or (values.is_cpu and not values.requires_grad) or len(part_indexes) == 1:
        return [values.index_select(dim, part) for part in part_indexes]
    whole = values.index_select(0, index)
    borders = np.cumsum([0, *(part.shape[0] for part in part_indexes)]).tolist()
    return [whole[start:end] for start, end in pairwise(borders)]


@dataclass
class Spans:
    """Where the chosen rows lie in a field's values, and where they will lie in each partition."""

    index: Tensor
    part_indexes: Sequence[Tensor]
    rows: list[Rows]


class JaggedGatherer:
    """Partitions jagged fields. Fields whose rows lie alike share spans, even if their offsets are copies."""

    def __init__(self, selection: ChosenRows) -> None:
        self._selection = selection
        self._by_identity: dict[tuple[int, int], Spans] = {}
        self._by_content: dict[tuple[Any, ...], Spans] = {}

    def partition(self, name: str, field: Any) -> list[Tensor]:
        if self._selection.is_whole_batch and field.lengths() is None:
            return [field]
        values, ragged_dim = values_of(field), ragged_dim_of(field)
        offsets, lengths = field.offsets(), field.lengths()
        identity = id(offsets), id(lengths)
        if identity not in self._by_identity:
            if len(self._selection.sizes) == 1:
                self._by_identity[identity] = self._spans_on_device(offsets, lengths)
            else:
                self._by_identity[identity] = self._spans(
                    name, offsets, lengths, values.shape[ragged_dim - 1]
                )
        spans = self._by_identity[identity]
        parts = gather(values, ragged_dim - 1, spans.index, spans.part_indexes)
        return [jagged(part, rows, ragged_dim) for part, rows in zip(parts, spans.rows, strict=True)]

    def _spans(self, name: str, offsets: Tensor, lengths: Tensor | None, extent: int) -> Spans:
        edges = offsets.cpu().numpy().astype(np.int64)
        starts = edges[:-1]
        sizes = edges[1:] - starts if lengths is None else lengths.cpu().numpy().astype(np.int64)
        content = offsets.device, offsets.dtype, extent, starts.tobytes(), sizes.tobytes()
        if content in self._by_content:
            return self._by_content[content]
        if len(sizes) and (min(starts.min(), sizes.min()) < 0 or (starts + sizes).max() > extent):
            raise InputError(
                f"The offsets of jagged field {name!r} do not fit the {extent} values along its ragged "
                "dimension. Build it again with nested_tensor_from_jagged and the right jagged_dim."
            )
        chosen, borders = self._selection.host_index, self._selection.borders
        starts, sizes = starts[chosen], sizes[chosen]
        ends = np.concatenate([[0], np.cumsum(sizes)])
        positions = np.empty(ends[-1], np.int32 if extent < 1 << 31 else np.int64)
        _list_positions(starts, sizes, positions)
        index = upload(positions, offsets.device)

        rebased = np.concatenate([ends[first : last + 1] - ends[first] for first, last in pairwise(borders)])
        new_offsets = upload(rebased, offsets.device).to(offsets.dtype)
        listed = sizes.tolist()
        rows = [
            Rows(part, max(listed[first:last], default=0), min(listed[first:last], default=0))
            for part, (first, last) in zip(
                new_offsets.split([size + 1 for size in self._selection.sizes]),
                pairwise(borders),
                strict=True,
            )
        ]
        spans = self._by_content[content] = Spans(index, index.split(np.diff(ends[borders]).tolist()), rows)
        return spans

    def _spans_on_device(self, offsets: Tensor, lengths: Tensor | None) -> Spans:
        """For one partition, offsets and indices stay where they are. Only the result's sizes are read."""
        chosen, _ = self._selection.on(offsets.device)
        sizes = (offsets.diff() if lengths is None else lengths).index_select(0, chosen).long()
        ends = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        index = torch.repeat_interleave(offsets.index_select(0, chosen) - ends[:-1], sizes)
        index += torch.arange(index.shape[0], device=index.device)
        longest = torch.bincount(sizes, minlength=1).shape[0] - 1
        return Spans(index, [index], [Rows(ends.to(offsets.dtype), longest)])


@kernel
def _list_positions(starts: np.ndarray, sizes: np.ndarray, positions: np.ndarray) -> None:
    """Starts [7, 2] and sizes [2, 3] give [7, 8, 2, 3, 4]."""
    end = 0
    for row in range(len(sizes)):
        start, stretch = starts[row], positions[end : end + sizes[row]]
        for step in range(len(stretch)):
            stretch[step] = start + step
        end += sizes[row]
