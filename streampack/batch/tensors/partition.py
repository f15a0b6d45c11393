"""Cutting a TensorDict into groups of rows, with index work that all its fields share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from streampack.base.jit import kernel
from streampack.batch.tensors.constructors import Rows, jagged, ragged_dim_of, tensor_dict, values_of
from streampack.batch.tensors.spans import send, upload
from streampack.errors import InputError, PackingError
from streampack.packing.bins import Bins

Partition = Sequence[int] | np.ndarray | Tensor


class _ChosenRows:
    """Partitions of `row_count` rows. Index tensors stay on their device until `host_index` is read."""

    def __init__(self, partitions: Iterable[Partition], row_count: int) -> None:
        self._row_count = row_count
        self._on_device: dict[torch.device, tuple[Tensor, Sequence[Tensor]]] = {}
        self._pieces: list[np.ndarray | Tensor]
        if isinstance(partitions, Bins):
            self._pieces = [partitions.indices] if len(partitions) else []
            self.sizes: list[int] = np.diff(partitions.offsets).tolist()
        else:
            self._pieces = [_as_index(part, number) for number, part in enumerate(partitions)]
            self.sizes = [len(piece) for piece in self._pieces]
        self.borders = [0, *accumulate(self.sizes)]
        self._all_on_host = not any(isinstance(piece, Tensor) for piece in self._pieces)

    @cached_property
    def is_whole_batch(self) -> bool:
        """Whether there is one partition that is known to hold every row in order."""
        count = self._row_count
        return (
            self.sizes == [count] and self._all_on_host and bool((self.host_index == np.arange(count)).all())
        )

    @cached_property
    def host_index(self) -> np.ndarray:
        """The rows of all partitions, end to end."""
        pieces = [piece.cpu().numpy() if isinstance(piece, Tensor) else piece for piece in self._pieces]
        return self._checked(np.concatenate(pieces))

    @cached_property
    def lists(self) -> list[list[int]]:
        index = self.host_index.tolist()
        return [index[start:end] for start, end in pairwise(self.borders)]

    def on(self, device: torch.device) -> tuple[Tensor, Sequence[Tensor]]:
        """The rows of all partitions on a device: end to end, and for each partition."""
        if device not in self._on_device:
            index = upload(self.host_index, device) if self._all_on_host else self._join_on(device)
            self._on_device[device] = index, index.split(self.sizes)
        return self._on_device[device]

    def _moved(self, piece: Any, device: torch.device) -> Tensor:
        """Rows on the host are checked there, since on a GPU a wrong one would be a device-side assert."""
        if not isinstance(piece, Tensor):
            return upload(self._checked(piece), device)
        if piece.is_cpu and device.type != "cpu":
            self._checked(piece.numpy())
        return send(piece, device)

    def _join_on(self, device: torch.device) -> Tensor:
        index = torch.cat([self._moved(piece, device) for piece in self._pieces])
        index = torch.where(index < 0, index + self._row_count, index)
        if device.type == "cpu":
            try:
                torch.empty(self._row_count, dtype=torch.bool, device=device).index_select(0, index)
            except (IndexError, RuntimeError):
                self._checked(self.host_index)
                raise
        return index

    def _checked(self, index: np.ndarray) -> np.ndarray:
        count = self._row_count
        if (strays := index[(index < -count) | (index >= count)]).size:
            raise PackingError(f"A partition names row {strays[0]}, but the batch has only {count} rows.")
        return np.where(index < 0, index + count, index)


@dataclass
class _Spans:
    """Where the chosen rows lie in a field's values, and where they will lie in each partition."""

    index: Tensor
    part_indexes: Sequence[Tensor]
    rows: list[Rows]


class _JaggedGatherer:
    """Partitions jagged fields. Fields whose rows lie alike share spans, even if their offsets are copies."""

    def __init__(self, selection: _ChosenRows) -> None:
        self._selection = selection
        self._by_identity: dict[tuple[int, int], _Spans] = {}
        self._by_content: dict[tuple[Any, ...], _Spans] = {}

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
        parts = _gather(values, ragged_dim - 1, spans.index, spans.part_indexes)
        return [jagged(part, rows, ragged_dim) for part, rows in zip(parts, spans.rows, strict=True)]

    def _spans(self, name: str, offsets: Tensor, lengths: Tensor | None, extent: int) -> _Spans:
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
        spans = self._by_content[content] = _Spans(index, index.split(np.diff(ends[borders]).tolist()), rows)
        return spans

    def _spans_on_device(self, offsets: Tensor, lengths: Tensor | None) -> _Spans:
        """For one partition, offsets and indices stay where they are. Only the result's sizes are read."""
        chosen, _ = self._selection.on(offsets.device)
        sizes = (offsets.diff() if lengths is None else lengths).index_select(0, chosen).long()
        ends = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        index = torch.repeat_interleave(offsets.index_select(0, chosen) - ends[:-1], sizes)
        index += torch.arange(index.shape[0], device=index.device)
        longest = torch.bincount(sizes, minlength=1).shape[0] - 1
        return _Spans(index, [index], [Rows(ends.to(offsets.dtype), longest)])


def partition_tensor_dict(batch: TensorDictBase, partitions: Iterable[Partition]) -> list[TensorDict]:
    """For each partition, a TensorDict of those rows of `batch`, with the same keys in the same order.

    A partition is a list, an array or a tensor of row numbers, on any device; it may be empty, and
    partitions may overlap. Fields may be dense, jagged, non-tensor or nested. Gradients flow back.
    """
    selection = _ChosenRows(partitions, row_count(batch))
    return _partition("", batch, selection, _JaggedGatherer(selection)) if selection.sizes else []


def row_count(batch: TensorDictBase) -> int:
    if not isinstance(batch, TensorDictBase):
        raise InputError(
            f"batch must be a TensorDict, but is a {type(batch).__name__}. "
            "Wrap it: TensorDict(fields, batch_size=[rows])."
        )
    if not batch.batch_size:
        raise InputError("The TensorDict has no batch dimension. Give it batch_size=[rows].")
    return batch.batch_size[0]


def _partition(name: str, field: Any, selection: _ChosenRows, gatherer: _JaggedGatherer) -> Any:
    if isinstance(field, Tensor):
        if not field.is_nested:
            return _gather(field, 0, *selection.on(field.device))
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


def _as_index(part: Partition, number: int) -> np.ndarray | Tensor:
    if isinstance(part, Tensor):
        index: np.ndarray | Tensor = part
        whole = not (part.is_floating_point() or part.is_complex() or part.dtype == torch.bool)
    else:
        index = np.asarray(part)
        whole = index.dtype.kind in "iu"
    if index.ndim != 1 or not (whole or len(index) == 0):
        raise PackingError(
            f"Partition {number} must be a flat list or tensor of row numbers, but has shape "
            f"{tuple(index.shape)} and type {index.dtype}. Pass partitions such as [[0, 2], [1]]."
        )
    return index.long() if isinstance(index, Tensor) else index.astype(np.int64, copy=False)


def _gather(values: Tensor, dim: int, index: Tensor, part_indexes: Sequence[Tensor]) -> Sequence[Tensor]:
    """`values` at each part's index along `dim`; `index` is all of those, end to end.

    An accelerator gets one gather and views of it. On the CPU a call costs little, and a part with
    storage of its own does not drag the others along when it is pickled.
    """
    if dim or (values.is_cpu and not values.requires_grad) or len(part_indexes) == 1:
        return [values.index_select(dim, part) for part in part_indexes]
    whole = values.index_select(0, index)
    borders = np.cumsum([0, *(part.shape[0] for part in part_indexes)]).tolist()
    return [whole[start:end] for start, end in pairwise(borders)]


@kernel
def _list_positions(starts: np.ndarray, sizes: np.ndarray, positions: np.ndarray) -> None:
    """Starts [7, 2] and sizes [2, 3] give [7, 8, 2, 3, 4]."""
    end = 0
    for row in range(len(sizes)):
        start, stretch = starts[row], positions[end : end + sizes[row]]
        for step in range(len(stretch)):
            stretch[step] = start + step
        end += sizes[row]
