"""A batch as the training loop sees it."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of, run_sums
from streampack.batch.blank import with_a_picture
from streampack.batch.context import BatchContext
from streampack.batch.field_inputs import field_inputs
from streampack.batch.form import InputForm
from streampack.batch.groups import unit_offsets
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.pictures import BLANK, BatchPictures
from streampack.batch.regroup import joined_rows, packed_groups, padded_groups, padded_rows
from streampack.batch.sequences import FILLER, SequenceTable
from streampack.batch.tensors.selection import upload
from streampack.batch.unshared import SlotFields, Unshared
from streampack.config.prepare import as_names
from streampack.errors import ConfigError, InputError
from streampack.formats.samples.tokens import IGNORE

if TYPE_CHECKING:
    from tensordict import TensorDict

    from streampack.batch.tensors.constructors import Rows

_PER_TOKEN = ("input_ids", "labels", "position_ids")
_BOUNDARIES = ("cu_seqlens", "cu_seqlens_padded")


@functools.cache
def _import_tensordict() -> None:
    """That is slow, so it waits until it is needed. It fails unless the default device is a real one."""
    with torch.device("cpu"):
        importlib.import_module("tensordict")


def _fits_a_tensor(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PackedBatch:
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
    _context: BatchContext
    _totals: tuple[int, int] | None
    _unshared: Unshared | None  # only a batch of trees has it
    _step: int = 0  # among those that share the context
    # In data with pictures: at least those of these sequences. A plain default would be a class attribute,
    # which a DeferredBatch would find instead of widening itself.
    _pictures: BatchPictures | None = dataclasses.field(default_factory=lambda: None)

    def __post_init__(self) -> None:
        self._pictures = self._pictures or self._context.pictures
        if self._unshared:
            by_slot = SlotFields(self._unshared, self.sequences, self.input_ids.shape, self._context.pads)
            self.fields = by_slot  # type: ignore[assignment]

    def __repr__(self) -> str:
        shape, samples = list(self.input_ids.shape), len(self.sequences.real())
        return (
            f"PackedBatch({shape}, {samples} samples, {self.num_tokens} tokens, on {self.input_ids.device})"
        )

    if not TYPE_CHECKING:  # so that type checkers still refuse a subscript
        # Add no `__len__`, `__iter__` or `__contains__`: libraries would take a batch for a collection.
        def __getitem__(self, name: object) -> None:
            ways = {own: f"batch.{own}" for own in (*_PER_TOKEN, *_BOUNDARIES)}
            ways |= {own: f"batch.fields[{own!r}]" for own in self.fields}
            instead = ways.get(str(name), "batch.input_ids and so on")
            raise TypeError(
                f"A PackedBatch is neither a dict nor a list. Write {instead}, or batch.model_inputs() for a "
                "dict of a model's arguments."
            )

    @property
    def keys(self) -> list[str]:
        """The key of each real sequence, in pack order. Those of a group have the same one."""
        keys = self._context.keys
        return self._context.names(self._numbers(), lambda own: [str(keys[at]) for at in own.tolist()])

    @property
    def sample_ids(self) -> list[str]:
        """For each of `keys`, a name that no other sample has, such as `web/shard-000017.tar#42`."""
        return self._context.names(self._numbers(), self._context.known_provenance().sample_ids)

    @property
    def source_ids(self) -> torch.Tensor:
        """For each row of `samples()`, its source's place in the loader's `source_names`."""
        return self._upload(self._context.origins(self._numbers())["source"].astype(np.int64))

    @property
    def global_source_loss_tokens(self) -> torch.Tensor:
        """Each source's part of `global_loss_tokens`."""
        return self._upload(self._context.known_provenance().source_loss_tokens[self._step].copy())

    def _numbers(self) -> np.ndarray:
        """Of the real sequences, in the context."""
        return self.sequences.real().rows["sample"]

    @property
    def group_ids(self) -> torch.Tensor:
        """For each row of `samples()`, its group's number. Micro-batches keep the numbers of their batch."""
        return self._upload(self.sequences.real().group.copy())

    @property
    def global_groups(self) -> int:
        """The groups of this step, on all ranks and in all micro-batches. A plain sample is one."""
        return self._total(0)

    @property
    def global_sequences(self) -> int:
        """The sequences of this step, on all ranks and in all micro-batches."""
        return self._total(1)

    def _total(self, which: int) -> int:
        if self._totals is None:
            raise ConfigError("The data workers do not count a step's groups and sequences. Upgrade them.")
        return self._totals[which]

    @property
    def is_tree(self) -> bool:
        """Whether its groups are laid out as trees."""
        return self._unshared is not None

    def refuse_trees(self, taker: str) -> None:
        if self._unshared:
            raise ConfigError(
                f"{taker} cannot express a tree, so answers would not see their prompt. Use model_inputs(), "
                "or turn share_prefix off."
            )

    @property
    def num_pictures(self) -> int:
        """The pictures of its real sequences."""
        if not self._pictures:
            return 0
        return int(np.isin(self._pictures.table["sample"], self._numbers()).sum())

    @property
    def labels_suffice(self) -> bool:
        """False where several sequences have a loss on one shared token, which `labels` counts once."""
        return not (self._unshared and self._unshared.repeats[self.sequences.real().rows["sample"]].any())

    def check_labels(self) -> None:
        if not self.labels_suffice:
            raise InputError(
                "Several sequences of a tree have a loss on one shared token, which labels would count "
                "once. Use streampack.model_loss, or model_inputs(labels=False) with token_logprobs; or "
                "turn share_prefix off."
            )

    @property
    def device(self) -> torch.device:
        return self.input_ids.device

    @property
    def multiple(self) -> int:
        """Each sequence is padded to a multiple of this: `packing.make_sequence_length_divisible_by`."""
        return self._context.multiple

    @property
    def mb_spec(self) -> MicroBatchSpec:
        """The loader's `mb_spec`."""
        return self._context.spec

    @property
    def input_form(self) -> InputForm:
        """How `model_inputs` and `micro_batches` feed the model."""
        return self._context.form

    @property
    def field_names(self) -> list[str]:
        """The further fields that `model_inputs` can pass: per-token ones, then those of these samples."""
        return [
            *self.fields,
            *self._context.columns,
            *dict.fromkeys(name for record in self._records() for name in record),
        ]

    def _per_token(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in _PER_TOKEN} | ({} if self._unshared else self.fields)

    def _tensors(self) -> Iterator[torch.Tensor]:
        yield from (*self._per_token().values(), self.cu_seqlens, self.cu_seqlens_padded)
        if self._unshared:
            yield from (self._unshared.mask, *self._unshared.fields.values())
        if self._pictures:
            yield from self._pictures.tensors.values()

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "PackedBatch":
        tensors = {name: move(getattr(self, name)) for name in (*_PER_TOKEN, *_BOUNDARIES)}
        if self._unshared:
            return self._changed(**tensors, _unshared=self._unshared.map(move))
        fields = {name: move(tensor) for name, tensor in self.fields.items()}
        pictures = self._pictures and self._pictures.of_sequences(self.sequences).map(move)
        return self._changed(**tensors, fields=fields, _pictures=pictures)

    def _changed(self, **changes: Any) -> "PackedBatch":
        return PackedBatch(**{name: getattr(self, name) for name in self.__dataclass_fields__} | changes)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedBatch":
        device = torch.device(device)
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedBatch":
        return self._map(torch.Tensor.pin_memory)

    def for_model(self) -> "PackedBatch":
        """This batch in the rows that the model gets, so that its tensors line up with the logits.

        That is the batch itself, unless it is a whole batch and the model needs padded rows or a single row,
        or unless it has no picture and the model needs a blank one.
        """
        form, (rows, width) = self.input_form, self.input_ids.shape
        is_too_wide = width > (form.max_positions or width)  # the model would number a row's empty end too
        if form.is_padded and (len(self.sequences) > rows or is_too_wide):
            return with_a_picture(padded_rows(self, self._occupied()))
        return with_a_picture(joined_rows(self) if form.one_row and rows > 1 else self)

    def model_inputs(self, fields: Iterable[str] = (), labels: bool = True) -> dict[str, Any]:
        """Keyword arguments with which a transformers model keeps samples apart, in the `input_form`.

        In data with pictures, they include the pixels and all else that the family needs for those.
        Add no `attention_mask` and no cache: either would let attention cross samples.

        Args:
            fields: Further fields to pass as well, by name.
            labels: Whether to pass them, so that the model computes its own loss.
        """
        batch, form = self.for_model(), self.input_form
        inputs = form.arguments(batch)
        if labels and (problem := form.loss_warning()):
            warnings.warn(
                f"This model {problem}, so the losses of micro-batches do not add up to the step's. "
                "Call streampack.model_loss(model, micro) instead, or pass labels=False.",
                stacklevel=2,
            )
        if labels and "labels" not in form.left_out:
            batch.check_labels()
            inputs["labels"] = batch.labels
        return inputs | field_inputs(batch, as_names(fields))

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return upload(array, self.device)

    def _gather(self, slots: np.ndarray) -> dict[str, torch.Tensor]:
        index = self._upload(slots)
        return {
            name: tensor.flatten(0, 1).index_select(0, index) for name, tensor in self._per_token().items()
        }

    def _occupied(self) -> np.ndarray:
        """The rows of the sequence table that micro-batches share out: all but filler."""
        samples = self.sequences.rows["sample"]
        return self.sequences.rows.compress((samples != FILLER) & (samples != BLANK))

    def _records(self) -> list[Mapping[str, Any]]:
        """The per-sample fields of each real sample."""
        values, numbers = self._context.values, self.sequences.real().rows["sample"].tolist()
        return [{} if values is None else values[number] for number in numbers]

    def _column(self, name: str) -> torch.Tensor:
        values = self._context.columns[name]
        return values[upload(self.sequences.real().rows["sample"].copy(), values.device)].to(self.device)

    @functools.cached_property
    def _sample_rows(self) -> "Rows":
        from streampack.batch.tensors.constructors import Rows

        lengths = self.sequences.real().length
        shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        return Rows(self._upload(offsets_of(lengths)), longest, shortest)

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
        return self._jagged(arranged._by_token(values))

    def _by_token(self, values: torch.Tensor) -> torch.Tensor:
        """Values by slot, as the real sequences' tokens end to end."""
        return values.flatten(0, 1).index_select(0, self._upload(self.sequences.token_slots()))

    def _trains(self) -> torch.Tensor:
        """Whether each of the real sequences' tokens has a loss."""
        if not self._unshared:
            return self._by_token(self.labels) != IGNORE
        return self._unshared.mask[self._unshared.index(self.sequences.real())] & (
            self._by_token(self.position_ids) > 0
        )

    def _jagged(self, values: torch.Tensor) -> torch.Tensor:
        _import_tensordict()
        from streampack.batch.tensors.constructors import jagged

        return jagged(values, self._sample_rows, 1)

    def samples(self) -> "TensorDict":
        """One jagged row for each real sequence, whole and unpadded, in pack order, with its other fields."""
        _import_tensordict()
        from tensordict import NonTensorData, NonTensorStack, TensorDict

        real = self.sequences.real()
        gathered = self._gather(real.token_slots())
        if self._unshared:
            index = self._unshared.index(real)
            gathered["labels"] = gathered["input_ids"].where(self._trains(), IGNORE)
            gathered |= {
                name: values.index_select(0, index) for name, values in self._unshared.fields.items()
            }
        entries: dict[str, Any] = {name: self._jagged(values) for name, values in gathered.items()}
        entries |= {name: self._column(name) for name in self._context.columns}
        if self._context.values is not None:
            records = self._records()
            for name in dict.fromkeys(name for record in records for name in record):
                column = [record.get(name) for record in records]
                if all(map(_fits_a_tensor, column)):
                    entries[name] = self._upload(np.array(column))
                else:  # each value whole: tensordict would take a bare list for one more dimension
                    entries[name] = NonTensorStack(*(NonTensorData(value, batch_size=[]) for value in column))
        return TensorDict(entries, batch_size=[len(real)])

    def micro_batches(self, spec: MicroBatchSpec | None = None) -> list["PackedBatch"]:
        """The samples regrouped, on their device, into batches of one row without tail padding.

        A group stays in one. For a model that needs padded rows, each has a row for each sequence instead.
        By the loader's `mb_spec`, all ranks get the same count; where samples run out, the last hold one
        masked dummy sequence. With a `spec` of your own, the count fits this batch alone.
        """
        rows, count = self._occupied(), self.micro_batch_count
        offsets = unit_offsets(rows["unit"]) if self._context.has_groups else None
        slots = rows["slots"].copy()
        units = Units.single(slots) if offsets is None else Units.of_runs(slots, offsets)
        if self._pictures:
            own = self._pictures.slots_of(rows)
            units = units._replace(picture_slots=own if offsets is None else run_sums(own, offsets))
        cutter = cutter_for(spec or self.mb_spec, self.input_form.is_padded, self.input_ids.numel())
        if spec is not None:
            count = int(cutter.count(units, np.array([0, len(units.slots)]))[0])
        regroup = padded_groups if self.input_form.is_padded else packed_groups
        return list(map(with_a_picture, regroup(self, rows, offsets, cutter.allocate(units, count))))
