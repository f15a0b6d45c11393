"""A batch as the training loop sees it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.tables import make_table
from streampack.batch.context import BatchContext
from streampack.microbatch.allocate import allocate_exactly, count_micro_batches
from streampack.microbatch.spec import MicroBatchSpec
from streampack.microbatch.tensors.selection import upload
from streampack.sample.sequences import FILLER, SEQUENCE, SequenceTable

if TYPE_CHECKING:
    from tensordict import TensorDict

_PER_TOKEN = ("input_ids", "labels", "position_ids")
_BOUNDARIES = ("cu_seqlens", "cu_seqlens_padded")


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

    def __repr__(self) -> str:
        shape, samples = list(self.input_ids.shape), len(self.sequences.real())
        return (
            f"PackedBatch({shape}, {samples} samples, {self.num_tokens} tokens, on {self.input_ids.device})"
        )

    @property
    def keys(self) -> list[str]:
        """The key of each real sample, in pack order."""
        return [self._context.key(sample) for sample in self.sequences.real().rows["sample"].tolist()]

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

    def _per_token(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in _PER_TOKEN} | self.fields

    def _tensors(self) -> Iterator[torch.Tensor]:
        yield from (*self._per_token().values(), self.cu_seqlens, self.cu_seqlens_padded)

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "PackedBatch":
        tensors = {name: move(getattr(self, name)) for name in (*_PER_TOKEN, *_BOUNDARIES)}
        fields = {name: move(tensor) for name, tensor in self.fields.items()}
        return self._changed(**tensors, fields=fields)

    def _changed(self, **changes: Any) -> "PackedBatch":
        return PackedBatch(**{name: getattr(self, name) for name in self.__dataclass_fields__} | changes)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedBatch":
        device = torch.device(device)
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedBatch":
        return self._map(torch.Tensor.pin_memory)

    def model_inputs(self) -> dict[str, Any]:
        """Keyword arguments with which a transformers model keeps samples apart.

        There is no `attention_mask`, and the cache is off: either would let attention cross samples.
        A model that ignores `position_ids`, such as Bloom or Mamba, cannot keep them apart.
        """
        bounds = {"cu_seq_lens_q": self.cu_seqlens_padded, "cu_seq_lens_k": self.cu_seqlens_padded}
        longest = {"max_length_q": self.max_seqlen, "max_length_k": self.max_seqlen}
        return {name: getattr(self, name) for name in _PER_TOKEN} | {"use_cache": False} | bounds | longest

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return upload(array, self.device)

    def _gather(self, starts: np.ndarray, counts: np.ndarray) -> dict[str, torch.Tensor]:
        index = self._upload(span_indices(starts, counts))
        return {
            name: tensor.flatten(0, 1).index_select(0, index) for name, tensor in self._per_token().items()
        }

    def samples(self) -> "TensorDict":
        """One jagged row for each real sample, unpadded and in pack order, with its per-sample fields."""
        from tensordict import NonTensorData, NonTensorStack, TensorDict

        from streampack.microbatch.tensors.constructors import Rows, jagged

        real = self.sequences.real()
        starts, lengths, numbers = real.start, real.length, real.rows["sample"]
        shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        rows = Rows(self._upload(offsets_of(lengths)), longest, shortest)
        entries: dict[str, Any] = {
            name: jagged(values, rows, 1) for name, values in self._gather(starts, lengths).items()
        }
        if (values := self._context.values) is not None:
            records = [values[number] for number in numbers.tolist()]
            for name in dict.fromkeys(name for record in records for name in record):
                column = [record.get(name) for record in records]
                if all(isinstance(value, int | float) and -(2**63) <= value < 2**63 for value in column):
                    entries[name] = self._upload(np.array(column))
                else:  # each value whole: tensordict would take a bare list for one more dimension
                    entries[name] = NonTensorStack(*(NonTensorData(value, batch_size=[]) for value in column))
        return TensorDict(entries, batch_size=[len(lengths)])

    def micro_batches(self, spec: MicroBatchSpec | None = None) -> list["PackedBatch"]:
        """The samples regrouped, on their device, into batches of one row without tail padding.

        By the loader's `mb_spec`, all ranks get the same count; where samples run out, the last hold one
        masked dummy sequence. With a `spec` of your own, the count fits this batch alone.
        """
        count = self.micro_batch_count
        rows = self.sequences.rows.compress(self.sequences.rows["sample"] != FILLER)
        slots = rows["slots"].copy()
        if spec is not None:
            count = int(count_micro_batches(slots, np.array([0, len(rows)]), spec)[0])
        groups = allocate_exactly(slots, spec or self.mb_spec, count)
        rows = rows.take(groups.indices)
        gathered = self._gather(rows["start"], rows["slots"])
        real, padded = offsets_of(rows["length"]), offsets_of(rows["slots"])
        cuts = [(first, end) for first, end in itertools.pairwise(groups.offsets.tolist()) if end > first]
        # One upload holds the boundaries of all micro-batches, and last those of a dummy sequence.
        bounds = [sums[first : end + 1] - sums[first] for first, end in cuts for sums in (real, padded)]
        bounds += [np.array([0, 0]), np.array([0, self.multiple])]
        uploaded = self._upload(np.concatenate(bounds).astype(np.int32)).split([len(part) for part in bounds])
        sizes = [int(padded[end] - padded[first]) for first, end in cuts]
        parts = {name: values.unsqueeze(0).split(sizes, 1) for name, values in gathered.items() if cuts}
        micros = []
        for number, (first, end) in enumerate(cuts):
            own = rows[first:end]
            own["start"] = bounds[2 * number + 1][:-1]
            tensors = {name: part[number] for name, part in parts.items()}
            micros.append(self._row(tensors, uploaded[2 * number : 2 * number + 2], own))
        return micros + [self._dummy(uploaded[-2:]) for _ in range(count - len(cuts))]

    def _row(
        self, tensors: dict[str, torch.Tensor], bounds: tuple[torch.Tensor, ...], rows: np.ndarray
    ) -> "PackedBatch":
        return PackedBatch(
            input_ids=tensors.pop("input_ids"),
            labels=tensors.pop("labels"),
            position_ids=tensors.pop("position_ids"),
            cu_seqlens=bounds[0],
            cu_seqlens_padded=bounds[1],
            max_seqlen=int(rows["slots"].max()),
            num_tokens=int(rows["length"].sum()),
            global_loss_tokens=self.global_loss_tokens,
            fields=tensors,
            sequences=SequenceTable(rows),
            micro_batch_count=1,
            _context=self._context,
        )

    def _dummy(self, bounds: tuple[torch.Tensor, ...]) -> "PackedBatch":
        size, pads = self.multiple, self._context.pads
        tensors = {
            name: t.new_full((1, size, *t.shape[2:]), pads.get(name, 0))
            for name, t in self._per_token().items()
        }
        tensors["position_ids"] = torch.arange(size, device=self.device).unsqueeze(0)
        return self._row(tensors, bounds, make_table(SEQUENCE, 1, slots=size, sample=FILLER))
