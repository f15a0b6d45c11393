"""A batch as the training loop sees it: its data, with the documented methods."""

import functools
import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.batch.data import (
    BOUNDARIES,
    PER_TOKEN,
    BatchData,
    by_token,
    gather_slots,
    map_tensors,
    real_numbers,
    sample_column,
    sample_values,
    step_counts,
    trained_tokens,
)
from streampack.batch.inputs import model_inputs
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.regroup import arrange_for_model, cut_into_micro_batches
from streampack.batch.targets import LossTargets, loss_targets
from streampack.batch.tensors.spans import upload
from streampack.batch.weights import describe_weighting, refuse_weights
from streampack.config.prepare import as_names
from streampack.errors import InputError
from streampack.formats.samples.tokens import IGNORE
from streampack.media.kinds import PICTURE_KIND

if TYPE_CHECKING:
    from tensordict import TensorDict

    from streampack.batch.tensors.constructors import Rows

_NO_ATTENTION_MASK = (
    "A PackedBatch has no attention_mask, and needs none: with a mask of real tokens, the samples in a row "
    "would see each other. Write streampack.model_loss(model, micro) or model(**micro.model_inputs()). For a "
    "model of your own, streampack.integrations.attention has masks that keep them apart."
)


class PackedBatch(BatchData):
    """Packs of whole samples, one pack a row.

    Attributes:
        input_ids, labels, position_ids: int64, [packs, width]. Labels are unshifted, and -100 on masked
            tokens, on padding and on each sample's first token. Positions restart at each sample.
        cu_seqlens: int32 running sum of real lengths. A masked dummy sequence has length 0.
        cu_seqlens_padded: int32 boundaries in the flattened batch. A row's tail is part of its last sequence.
        max_seqlen: The longest sequence of `cu_seqlens_padded`.
        num_tokens: Real tokens in this batch.
        global_loss_tokens: Tokens with a loss in this step, summed over all ranks and micro-batches.
        fields: Further per-token fields by name, [packs, width, ...].
        sequences: Where each sequence lies in the batch.
        micro_batch_count: How many batches `micro_batches()` returns. It is the same on all ranks.

    In a batch of trees, the boundaries are those of the sequences' own runs of slots, and `num_tokens`
    counts a shared slot once.
    """

    def __repr__(self) -> str:
        shape, samples = list(self.input_ids.shape), len(self.sequences.real())
        return (
            f"PackedBatch({shape}, {samples} samples, {self.num_tokens} tokens, on {self.input_ids.device})"
        )

    if not TYPE_CHECKING:  # so that type checkers still refuse a subscript
        # Add no `__len__`, `__iter__` or `__contains__`: libraries would take a batch for a collection.
        def __getattr__(self, name: str) -> Any:
            if name == "attention_mask":
                raise AttributeError(_NO_ATTENTION_MASK)
            return object.__getattribute__(self, name)  # Python's own error, or that of a property

        def __getitem__(self, name: object) -> None:
            if name == "attention_mask":
                raise TypeError(_NO_ATTENTION_MASK)
            ways = {field: f"batch.{field}" for field in (*PER_TOKEN, *BOUNDARIES)}
            ways |= {field: f"batch.fields[{field!r}]" for field in self.fields}
            instead = ways.get(str(name), "batch.input_ids and so on")
            raise TypeError(
                f"A PackedBatch is neither a dict nor a list. Write {instead}, or batch.model_inputs() for a "
                "dict of a model's arguments."
            )

    @property
    def sample_ids(self) -> list[str]:
        """For each of `keys`, a name that no other sample has, such as `web/shard-000017.tar#42`."""
        return self.context.names(real_numbers(self), self.context.known_provenance().sample_ids)

    @property
    def source_ids(self) -> torch.Tensor:
        """For each row of `samples()`, its source's place in the loader's `source_names`."""
        return upload(self.context.origins(real_numbers(self))["source"].astype(np.int64), self.device)

    @property
    def global_source_loss_tokens(self) -> torch.Tensor:
        """Each source's part of `global_loss_tokens`."""
        return upload(step_counts(self).source_loss_tokens.copy(), self.device)

    @property
    def group_ids(self) -> torch.Tensor:
        """For each row of `samples()`, its group's number. Micro-batches keep the numbers of their batch."""
        return upload(self.sequences.real().group.copy(), self.device)

    @property
    def global_groups(self) -> int:
        """The groups of this step, on all ranks and in all micro-batches. A plain sample is one."""
        return self.step_totals[0]

    @property
    def global_sequences(self) -> int:
        """The sequences of this step, on all ranks and in all micro-batches."""
        return self.step_totals[1]

    @property
    def is_weighted(self) -> bool:
        """Whether `loss_mean` or a `loss_weight` makes its loss differ from the plain mean over `labels`."""
        return describe_weighting(self) is not None

    def refuse_weights(self, taker: str) -> None:
        """Raise a ConfigError if it `is_weighted`, on behalf of something that cannot apply weights."""
        refuse_weights(self, taker)

    @property
    def num_pictures(self) -> int:
        """The pictures of its real sequences."""
        pictures = (media for media in self.media if media.processor.kind is PICTURE_KIND)
        return sum(media.count_in(self.sequences.real()) for media in pictures)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedBatch":
        device = torch.device(device)
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedBatch":
        return map_tensors(self, torch.Tensor.pin_memory)

    def for_model(self) -> "PackedBatch":
        """This batch in the rows that the model gets, so that its tensors line up with the logits.

        That is the batch itself, unless it is a whole batch and the model needs padded rows or a single row,
        or unless it has no media and the model needs a blank span.
        """
        return arrange_for_model(self)

    def model_inputs(self, fields: Iterable[str] = (), labels: bool = True) -> dict[str, Any]:
        """Keyword arguments with which a transformers model keeps samples apart, in the `input_form`.

        In data with media, they include the pixels or other arrays, and all else that those need.
        Add no `attention_mask` and no cache: either would let attention cross samples.

        Args:
            fields: Further fields to pass as well, by name.
            labels: Whether to pass them, so that the model computes its own loss. Labels cannot carry
                weights, so a batch that `is_weighted` refuses that.
        """
        return model_inputs(arrange_for_model(self), as_names(fields), labels)

    def loss_targets(self) -> LossTargets:
        """For each trained token: the flat slot of `model_inputs()` that predicts it, its id and its weight.

        `(weights * token_losses).sum()` is this batch's share of the step's loss.
        """
        return loss_targets(arrange_for_model(self))

    def micro_batches(self, spec: MicroBatchSpec | None = None) -> list["PackedBatch"]:
        """The samples, on their device, in batches of one row. Only `mb_spec.static` keeps tail padding.

        A group stays in one. For a model that needs padded rows, each has a row for each sequence instead.
        By the loader's `mb_spec`, all ranks get the same count; where samples run out, the last hold one
        masked dummy sequence. With a `spec` of your own, the count fits this batch alone.
        """
        return cut_into_micro_batches(self, spec)

    def by_sample(self, values: torch.Tensor) -> torch.Tensor:
        """`values`, which are [rows, width, ...] as `for_model()` is, with one jagged row for each sample.

        The result has the ragged size of the entries of `samples()`, and so combines with them.
        """
        arranged = self.for_model()
        if values.shape[:2] != arranged.input_ids.shape:
            raise InputError(
                f"The values have shape {list(values.shape)}, but the model gets this batch as "
                f"{list(arranged.input_ids.shape)}. Pass one value for each slot."
            )
        return self.as_jagged(by_token(arranged, values))

    def samples(self) -> "TensorDict":
        """One jagged row for each real sequence, whole and unpadded, in pack order, with its other fields."""
        _import_tensordict()
        from tensordict import TensorDict

        entries = {name: self.as_jagged(values) for name, values in _per_token_entries(self).items()}
        return TensorDict(entries | _per_sample_entries(self), batch_size=[len(self.sequences.real())])

    def as_jagged(self, values: torch.Tensor) -> torch.Tensor:
        """Values for the real sequences' tokens end to end, with the ragged size of `samples()`."""
        _import_tensordict()
        from streampack.batch.tensors.constructors import jagged

        return jagged(values, self._sample_rows, 1)

    @functools.cached_property
    def _sample_rows(self) -> "Rows":
        from streampack.batch.tensors.constructors import Rows

        lengths = self.sequences.real().length
        shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        return Rows(upload(offsets_of(lengths), self.device), longest, shortest)


@functools.cache
def _import_tensordict() -> None:
    """That is slow, so it waits until it is needed. It fails unless the default device is a real one."""
    with torch.device("cpu"):
        importlib.import_module("tensordict")


def _per_token_entries(batch: BatchData) -> dict[str, torch.Tensor]:
    """Each per-token tensor, for the real sequences' tokens end to end."""
    real = batch.sequences.real()
    entries = gather_slots(batch, real.token_slots())
    if batch.tree:
        index = batch.tree.index(real)
        entries["labels"] = entries["input_ids"].where(trained_tokens(batch), IGNORE)
        entries |= {name: values.index_select(0, index) for name, values in batch.tree.fields.items()}
    return entries


def _per_sample_entries(batch: BatchData) -> dict[str, Any]:
    """Each per-sample field, as a tensor if it holds only numbers."""
    from tensordict import NonTensorData, NonTensorStack

    entries: dict[str, Any] = {name: sample_column(batch, name) for name in batch.context.columns}
    records = [] if batch.context.values is None else sample_values(batch)
    for name in dict.fromkeys(name for record in records for name in record):
        column = [record.get(name) for record in records]
        if all(map(_fits_a_tensor, column)):
            entries[name] = upload(np.array(column), batch.device)
        else:  # each value whole: tensordict would take a bare list for one more dimension
            entries[name] = NonTensorStack(*(NonTensorData(value, batch_size=[]) for value in column))
    return entries


def _fits_a_tensor(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)
