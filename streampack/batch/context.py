"""What a batch shares with its micro-batches: all that is known by a sequence's number, not by its slots."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import copy_table, span_indices
from streampack.batch.compact import GROUP_JSON, CompactBatches, Provenance, field_name
from streampack.batch.form import InputForm
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.sequences import SequenceTable
from streampack.batch.tensors.spans import upload
from streampack.config.schema import LossMean
from streampack.errors import ConfigError, InputError
from streampack.formats.samples.media_fields import media_arguments, media_fields
from streampack.formats.samples.record import KEY
from streampack.formats.samples.tokens import IGNORE
from streampack.formats.samples.weights import WEIGHT_NAMES


class _StoredKeys:
    """The keys of a task. Each is decoded only if it is asked for."""

    def __init__(self, spans: np.ndarray, data: np.ndarray) -> None:
        self._spans, self._data = copy_table(spans), data.copy()

    def __getitem__(self, sample: int) -> str:
        start, size = self._spans[sample].item()
        return self._data[start : start + max(size, 0)].tobytes().decode(errors="surrogateescape")


class BatchContext:
    """What all batches of one task share.

    `keys`, `values` and the tensors in `columns` have an entry for each sequence, by its number. This is no
    dataclass, so that libraries which walk a batch to move or cast its tensors do not enter it.
    """

    def __init__(
        self,
        keys: Sequence[Any] | _StoredKeys,
        values: Sequence[Mapping[str, Any]] | None,
        spec: MicroBatchSpec,
        form: InputForm,
        pad_token_id: int,
    ) -> None:
        self.keys, self.values, self.spec, self.form = keys, values, spec, form
        self.pads: dict[str, float] = {"input_ids": pad_token_id, "labels": IGNORE}
        self.multiple, self.has_groups = 1, True
        self.width, self.most_sequences = 0, 0  # of a pack, in a batch that is made of packs
        self.world_size = 1  # the ranks that share a step, and that its totals cover
        self.provenance: Provenance | None = None
        # Where a sequence joins several samples: offsets that cut the keys and origins into those of each.
        self.parts: np.ndarray | None = None
        self.part_lengths = np.empty(0, np.int32)  # the tokens of each of those samples
        self.has_loss, self.has_extra_slot = True, False
        self.loss_mean: LossMean = "token"
        self.stored_names: set[str] = set()
        # For each sequence, the JSON of the fields that its whole group has. It is empty if there are none.
        self.group_json: _StoredKeys | None = None
        self.columns: dict[str, torch.Tensor] = {}

    @functools.cached_property
    def media_fields(self) -> list[str]:
        """Those under whose names a model takes media."""
        names = media_arguments(sorted(set().union(*self.values or (), self.columns), key=str))
        records = [self.columns, *(self.values or ())]
        return [name for name in names if any(media_fields({name: each.get(name)}) for each in records)]

    @functools.cached_property
    def weight_fields(self) -> list[str]:
        """The per-sample fields that give some sequence another weight than 1."""

        def weighs(value: Any) -> bool:
            return not (value is None or (isinstance(value, int | float) and value == 1))

        records = self.values or ()
        return [name for name in WEIGHT_NAMES if any(weighs(record.get(name)) for record in records)]

    def names(self, sequences: np.ndarray, name: Callable[[np.ndarray], list[str]]) -> list[str]:
        """For each sequence, its sample's name; or those of all its samples, with spaces between."""
        if self.parts is None:
            return name(sequences)
        return [" ".join(name(np.arange(*self.parts[at : at + 2]))) for at in sequences.tolist()]

    def origins(self, sequences: np.ndarray) -> np.ndarray:
        """The row of ORIGIN of each sequence's first sample."""
        return self.known_provenance().origins[sequences if self.parts is None else self.parts[sequences]]

    def known_provenance(self) -> Provenance:
        if self.provenance is None:
            raise ConfigError("This batch does not know its sources: pack_stream or pack_batch made it.")
        return self.provenance

    @classmethod
    def of(cls, batches: CompactBatches, spec: MicroBatchSpec, form: InputForm) -> "BatchContext":
        """The context of a task's batches. It holds nothing of their memory."""
        shape = batches.shape
        context = cls(_StoredKeys(*batches.files[KEY]), batches.values, spec, form, shape.pad_token_id)
        context.multiple, context.has_groups = shape.multiple, batches.branches is not None
        context.width, context.most_sequences = shape.width, shape.most_sequences
        context.provenance = batches.provenance and batches.provenance.part(slice(None), slice(None))
        context.has_loss, context.loss_mean = shape.has_loss, shape.loss_mean
        context.has_extra_slot = shape.has_extra_slot
        context.stored_names = {field_name(file) for file in shape.fields}
        context.pads |= {field_name(file): shape.fields[file].pad for file in batches.per_token}
        if batches.has_group_json:
            context.group_json = _StoredKeys(*batches.files[GROUP_JSON])
        return context


class TreeValues:
    """The loss mask and the per-token fields of a tree's sequences, which may differ on a common token.

    Sequence i has offsets[i]..offsets[i + 1]. `repeats` says whether it has a loss on a token on which an
    earlier one has too.
    """

    def __init__(
        self, offsets: np.ndarray, mask: torch.Tensor, fields: dict[str, torch.Tensor], repeats: np.ndarray
    ) -> None:
        self.offsets, self.mask, self.fields, self.repeats = offsets, mask, fields, repeats

    def map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "TreeValues":
        fields = {name: move(values) for name, values in self.fields.items()}
        return TreeValues(self.offsets, move(self.mask), fields, self.repeats)

    def index(self, real: SequenceTable) -> torch.Tensor:
        """Where the tokens of these sequences lie in the mask and the fields."""
        return upload(span_indices(self.offsets[real.rows["sample"]], real.length), self.mask.device)


class SlotFields:
    """A tree's `fields`. One exists by slot only if all sequences through each slot agree on its value.

    It is no Mapping, so that libraries which walk a batch do not ask for every field.
    """

    def __init__(self, tree: TreeValues, sequences: SequenceTable, shape: torch.Size, pads: Any) -> None:
        self._tree, self._sequences, self._shape, self._pads = tree, sequences, shape, pads

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree.fields)

    def __len__(self) -> int:
        return len(self._tree.fields)

    def keys(self) -> list[str]:
        return list(self)

    def values(self) -> list[torch.Tensor]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, self[name]) for name in self]

    def __getitem__(self, name: str) -> torch.Tensor:
        values = self._tree.fields[name][self._tree.index(self._sequences.real())]
        slots = upload(self._sequences.token_slots(), values.device)
        by_slot = values.new_full((self._shape.numel(), *values.shape[1:]), self._pads.get(name, 0))
        by_slot[slots] = values
        if not ((by_slot[slots] == values) | (values != values)).all():
            raise InputError(
                f"Sequences that share a slot have different values of {name!r} there, so it has no value "
                f"for each slot. Use batch.samples()[{name!r}], which lines up with token_logprobs."
            )
        return by_slot.unflatten(0, self._shape)
