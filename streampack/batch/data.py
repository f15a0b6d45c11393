"""What a batch holds, and the few ways to read and move it that all functions on batches build on."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from streampack.batch.context import BatchContext, SlotFields, TreeValues
from streampack.batch.form import InputForm
from streampack.batch.means import DIVISOR_UNIT, StepCounts
from streampack.batch.media import BatchMedia
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.sequences import SequenceTable
from streampack.batch.tensors.spans import upload
from streampack.errors import ConfigError, InputError
from streampack.formats.samples.tokens import IGNORE

PER_TOKEN = ("input_ids", "labels", "position_ids")
BOUNDARIES = ("cu_seqlens", "cu_seqlens_padded")


class _Keys(list[str]):
    """`model(**batch)` and `dict(batch)` call a batch's `keys`, which are those of its samples."""

    def __call__(self) -> NoReturn:
        raise TypeError(
            "A PackedBatch is no dict of a model's arguments. Write streampack.model_loss(model, micro) or "
            "model(**micro.model_inputs()), for each micro in batch.micro_batches()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BatchData:
    """The data of a `PackedBatch`, which describes the fields that users read.

    A function that returns another batch makes it with `dataclasses.replace`, so that it keeps its class.
    """

    input_ids: torch.Tensor
    labels: torch.Tensor
    position_ids: torch.Tensor
    cu_seqlens: torch.Tensor
    cu_seqlens_padded: torch.Tensor
    max_seqlen: int
    num_tokens: int
    global_loss_tokens: int
    fields: dict[str, torch.Tensor]
    sequences: SequenceTable
    micro_batch_count: int
    context: BatchContext
    step_in_task: int  # among the batches that share the context
    step_totals: tuple[int, int, int]  # the step's row of TOTALS
    tree: TreeValues | None  # only a batch of trees has it
    media: tuple[BatchMedia, ...]  # for each kind in the data, at least the spans of these sequences
    # Pack i holds the sequences pack_offsets[i]..pack_offsets[i + 1], filler aside. A micro-batch has none.
    pack_offsets: np.ndarray | None = None
    joint_source_loss_tokens: np.ndarray | None = None  # if it is one of several batches of a trainer's step

    def __post_init__(self) -> None:
        if self.tree:
            by_slot = SlotFields(self.tree, self.sequences, self.input_ids.shape, self.context.pads)
            self.fields = by_slot  # type: ignore[assignment]

    @property
    def device(self) -> torch.device:
        return self.input_ids.device

    @property
    def multiple(self) -> int:
        """Each sequence is padded to a multiple of this: `packing.make_sequence_length_divisible_by`."""
        return self.context.multiple

    @property
    def loss_divisor(self) -> float:
        """What the step's loss is divided by: by default `global_loss_tokens`. Weights are no part of it."""
        if self.context.loss_mean == "token":
            return float(self.global_loss_tokens)
        return self.step_totals[2] / DIVISOR_UNIT

    @property
    def mb_spec(self) -> MicroBatchSpec:
        """The loader's `mb_spec`."""
        return self.context.spec

    @property
    def input_form(self) -> InputForm:
        """How `model_inputs` and `micro_batches` feed the model."""
        return self.context.form

    @property
    def field_names(self) -> list[str]:
        """The further fields that `model_inputs` can pass: per-token ones, then those of these samples."""
        return [
            *self.fields,
            *self.context.columns,
            *dict.fromkeys(name for record in sample_values(self) for name in record),
        ]

    @property
    def keys(self) -> list[str]:
        """The key of each real sequence, in pack order. Those of a group have the same one."""
        keys = self.context.keys
        return _Keys(
            self.context.names(real_numbers(self), lambda samples: [str(keys[at]) for at in samples.tolist()])
        )

    @property
    def media_fields(self) -> list[str]:
        """The further fields in which its samples have media for the model, such as `pixel_values`."""
        return self.context.media_fields

    @property
    def is_tree(self) -> bool:
        """Whether its groups are laid out as trees."""
        return self.tree is not None

    def refuse_trees(self, taker: str) -> None:
        if self.tree:
            raise ConfigError(
                f"{taker} cannot express a tree, so answers would not see their prompt. Use model_inputs(), "
                "or turn share_prefix off."
            )

    @property
    def labels_suffice(self) -> bool:
        """False where several sequences have a loss on one shared token, which `labels` counts once."""
        return not (self.tree and self.tree.repeats[real_numbers(self)].any())

    def check_labels(self) -> None:
        if not self.labels_suffice:
            raise InputError(
                "Several sequences of a tree have a loss on one shared token, which labels would count "
                "once. Use streampack.model_loss, or model_inputs(labels=False) with token_logprobs; or "
                "turn share_prefix off."
            )


Batch = TypeVar("Batch", bound=BatchData)


def step_counts(batch: BatchData) -> StepCounts:
    by_source = batch.joint_source_loss_tokens
    if by_source is None:
        by_source = batch.context.known_provenance().source_loss_tokens[batch.step_in_task]
    return StepCounts(batch.global_loss_tokens, *batch.step_totals, by_source)


def with_step_counts(batch: Batch, counts: StepCounts) -> Batch:
    """Return the batch as a part of a larger step, which has these counts."""
    return dataclasses.replace(
        batch,
        global_loss_tokens=counts.loss_tokens,
        step_totals=(counts.groups, counts.sequences, counts.divisor_units),
        joint_source_loss_tokens=counts.source_loss_tokens,
    )


def as_one_step(batches: list[Batch]) -> list[Batch]:
    """Return the batches that a trainer accumulates, each with the counts of all together."""
    if len(batches) < 2:
        return batches
    counts = StepCounts.sum(list(map(step_counts, batches)))
    return [with_step_counts(batch, counts) for batch in batches]


def real_numbers(batch: BatchData) -> np.ndarray:
    """The number that each real sequence has in the batch's context."""
    return batch.sequences.real().rows["sample"]


def sample_values(batch: BatchData) -> list[Mapping[str, Any]]:
    """The per-sample fields of each real sequence."""
    values = batch.context.values
    return [{} if values is None else values[number] for number in real_numbers(batch).tolist()]


def sample_column(batch: BatchData, name: str) -> torch.Tensor:
    """One of the context's columns, with a row for each real sequence, on the batch's device."""
    values = batch.context.columns[name]
    return values[upload(real_numbers(batch).copy(), values.device)].to(batch.device)


def slot_tensors(batch: BatchData) -> dict[str, torch.Tensor]:
    """By name, the tensors that have a value for each slot. A tree's further fields are not among them."""
    return {name: getattr(batch, name) for name in PER_TOKEN} | ({} if batch.tree else batch.fields)


def with_slot_tensors(batch: Batch, tensors: dict[str, torch.Tensor], **changes: Any) -> Batch:
    """A copy of the batch that has these in place of its `slot_tensors`."""
    fields = dict(tensors)
    changes |= {name: fields.pop(name) for name in PER_TOKEN}
    return dataclasses.replace(batch, fields=fields, **changes)


def gather_slots(batch: BatchData, slots: np.ndarray) -> dict[str, torch.Tensor]:
    """The `slot_tensors` at these slots of the flattened batch."""
    index = upload(slots, batch.device)
    return {name: tensor.flatten(0, 1).index_select(0, index) for name, tensor in slot_tensors(batch).items()}


def by_token(batch: BatchData, values: torch.Tensor) -> torch.Tensor:
    """Values that are [rows, width, ...], for the real sequences' tokens end to end."""
    return values.flatten(0, 1).index_select(0, upload(batch.sequences.token_slots(), batch.device))


def trained_tokens(batch: BatchData) -> torch.Tensor:
    """For the real sequences' tokens end to end, whether each has a loss."""
    if not batch.tree:
        return by_token(batch, batch.labels) != IGNORE
    has_loss = batch.tree.mask[batch.tree.index(batch.sequences.real())]
    return has_loss & (by_token(batch, batch.position_ids) > 0)


def all_tensors(batch: BatchData) -> Iterator[torch.Tensor]:
    """Every tensor that moves with the batch."""
    yield from (*slot_tensors(batch).values(), batch.cu_seqlens, batch.cu_seqlens_padded)
    if batch.tree:
        yield from (batch.tree.mask, *batch.tree.fields.values())
    for media in batch.media:
        yield from media.tensors.values()


def map_tensors(batch: Batch, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    """A copy with `move` applied to every tensor. Media of other batches' sequences are left behind."""
    return with_slot_tensors(
        batch,
        {name: move(tensor) for name, tensor in slot_tensors(batch).items()},
        cu_seqlens=move(batch.cu_seqlens),
        cu_seqlens_padded=move(batch.cu_seqlens_padded),
        tree=batch.tree and batch.tree.map(move),
        media=tuple(media.of_sequences(batch.sequences).map(move) for media in batch.media),
    )
