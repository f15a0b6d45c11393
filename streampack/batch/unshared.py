"""What the sequences of a tree do not share. They may differ in loss and fields even on a common token."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import span_indices
from streampack.batch.sequences import SequenceTable
from streampack.batch.tensors.selection import upload
from streampack.errors import InputError


class Unshared:
    """The loss mask and the per-token fields of whole sequences. Number i has offsets[i]..offsets[i + 1]."""

    def __init__(
        self, offsets: np.ndarray, mask: torch.Tensor, fields: dict[str, torch.Tensor], repeats: np.ndarray
    ) -> None:
        self.offsets, self.mask, self.fields, self.repeats = offsets, mask, fields, repeats

    def map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "Unshared":
        fields = {name: move(values) for name, values in self.fields.items()}
        return Unshared(self.offsets, move(self.mask), fields, self.repeats)

    def index(self, real: SequenceTable) -> torch.Tensor:
        return upload(span_indices(self.offsets[real.rows["sample"]], real.length), self.mask.device)


class SlotFields:
    """A tree's `fields`. One exists by slot only if all sequences through each slot agree on its value.

    It is no Mapping, so that libraries which walk a batch do not ask for every field.
    """

    def __init__(self, unshared: Unshared, sequences: SequenceTable, shape: torch.Size, pads: Any) -> None:
        self._unshared, self._sequences, self._shape, self._pads = unshared, sequences, shape, pads

    def __iter__(self) -> Iterator[str]:
        return iter(self._unshared.fields)

    def __len__(self) -> int:
        return len(self._unshared.fields)

    def keys(self) -> list[str]:
        return list(self)

    def values(self) -> list[torch.Tensor]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, self[name]) for name in self]

    def __getitem__(self, name: str) -> torch.Tensor:
        values = self._unshared.fields[name][self._unshared.index(self._sequences.real())]
        slots = upload(self._sequences.token_slots(), values.device)
        by_slot = values.new_full((self._shape.numel(), *values.shape[1:]), self._pads.get(name, 0))
        by_slot[slots] = values
        if not ((by_slot[slots] == values) | (values != values)).all():
            raise InputError(
                f"Sequences that share a slot have different values of {name!r} there, so it has no value "
                f"for each slot. Use batch.samples()[{name!r}], which lines up with token_logprobs."
            )
        return by_slot.unflatten(0, self._shape)
