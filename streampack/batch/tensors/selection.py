"""Which rows go to which partition, in each form that a field needs, worked out at most once."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streampack.errors import PackingError
from streampack.packing.bins import Bins

Partition = Sequence[int] | np.ndarray | Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Send an array to a device without waiting for it."""
    return _move(torch.from_numpy(array), device)


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class ChosenRows:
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
        return _move(piece, device)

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
