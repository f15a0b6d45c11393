"""Widening compact batches into tensors, once, in the process that consumes them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import span_indices
from streampack.base.tables import make_table
from streampack.batch.compact import CompactBatches, field_name
from streampack.batch.context import BatchContext
from streampack.batch.form import InputForm
from streampack.batch.groups import boundaries, fill_runs, place_sequences
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.batch.rows import fill_rows
from streampack.batch.sequences import SEQUENCE, SKIPPED, SequenceTable
from streampack.batch.unshared import Unshared
from streampack.errors import InputError


def _read_only(array: np.ndarray) -> np.ndarray:
    """Arrays from the wire are read-only; making all so means that one compiled kernel serves."""
    view = array.view()
    view.flags.writeable = False
    return view


def _torch_type(values: np.ndarray) -> Any:
    """Torch has few operations on wide unsigned integers."""
    return np.int64 if values.dtype.kind == "u" and values.itemsize > 1 else values.dtype


def _check_ids(batches: CompactBatches, limit: int) -> None:
    if not len(batches.tokens) or int(batches.tokens.max()) < limit:
        return
    at = int(np.argmax(batches.tokens >= limit))
    sample = int(np.searchsorted(batches.token_offsets, at, "right")) - 1
    raise InputError(
        f"Sample {batches.key(sample)!r} has the token id {batches.tokens[at]:,}, but the model has "
        f"embeddings for {limit:,} ids. Check the source's dtype, and that its tokenizer is the model's; or "
        "call model.resize_token_embeddings."
    )


class Collator:
    """Widens a task's batches one by one. They share no memory with the task, which may be used again."""

    def __init__(
        self, batches: CompactBatches, spec: MicroBatchSpec, form: InputForm, *, pin_memory: bool = False
    ) -> None:
        shape, parts = batches.shape, None
        if form.id_limit is not None:
            _check_ids(batches, form.id_limit)
        if shape.is_joined:
            parts, batches = np.unique(batches.pack_offsets), batches.joined()
        self._batches, self._pin_memory = batches, pin_memory
        self._context = BatchContext.of(batches, spec, form, pin_memory)
        self._context.parts = parts
        self._pack_offsets = _read_only(batches.pack_offsets)
        samples = map(_read_only, (batches.skipped, batches.tokens, batches.mask))
        self._arguments: tuple[Any, ...] = (
            batches.token_offsets,
            *samples,
            shape.multiple,
            shape.pad_token_id,
        )
        by_pack = np.maximum(np.diff(batches.pack_offsets), 1)
        self._sequence_counts = by_pack.reshape(-1, shape.batch_size).sum(1).tolist()
        self._global_loss_tokens = batches.steps["global_loss_tokens"].tolist()
        self._micro_batch_counts = batches.steps["micro_batches"].tolist()
        self._totals = [None] * len(batches) if batches.totals is None else batches.totals.tolist()

    def _allocate(self, width: int) -> tuple[np.ndarray, Iterable[torch.Tensor]]:
        size = 3, self._batches.shape.batch_size, width
        if self._pin_memory:
            # Views of torch's own tensor, so that its allocator knows when a copy from them has ended.
            whole = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
            return whole.numpy(), whole
        out = np.empty(size, np.int64)
        return out, (torch.from_numpy(out[0]), torch.from_numpy(out[1]), torch.from_numpy(out[2]))

    def collate(self, step: int) -> tuple[PackedBatch, int]:
        """One batch, and its own number of loss tokens."""
        packs, unshared = self._batches.shape.batch_size, None
        offsets = self._pack_offsets[step * packs : (step + 1) * packs + 1]
        if self._batches.branches is None:
            out, (ids, labels, positions) = self._allocate(self._batches.shape.width)
            count = self._sequence_counts[step]
            rows = np.empty(count, SEQUENCE)
            real_ends, padded_ends = np.empty(count + 1, np.int32), np.empty(count + 1, np.int32)
            total, longest, losses = fill_rows(out, rows, real_ends, padded_ends, offsets, *self._arguments)
            sequences = SequenceTable(rows)
        else:
            sequences, width = self._place_groups(offsets)
            out, (ids, labels, positions) = self._allocate(width)
            real_ends, padded_ends = boundaries(sequences.in_slot_order(), packs * width)
            total, longest = int(real_ends[-1]), int(np.diff(padded_ends).max())
            losses, unshared = self._fill_groups(out, sequences, offsets)
        has_fields = self._batches.per_token and unshared is None
        batch = PackedBatch(
            input_ids=ids,
            labels=labels,
            position_ids=positions,
            cu_seqlens=self._tensor(real_ends),
            cu_seqlens_padded=self._tensor(padded_ends),
            max_seqlen=longest,
            num_tokens=total,
            global_loss_tokens=self._global_loss_tokens[step],
            fields=self._further_fields(sequences.real(), ids.shape) if has_fields else {},
            sequences=sequences,
            micro_batch_count=self._micro_batch_counts[step],
            _context=self._context,
            _totals=self._totals[step],
            _step=step,
            _unshared=unshared,
        )
        return batch, losses

    def _place_groups(self, offsets: np.ndarray) -> tuple[SequenceTable, int]:
        """Trees that the model cannot take are unfolded, so their rows may be wider than the plan's."""
        batches, own, as_trees = self._batches, slice(offsets[0], offsets[-1]), self._context.form.takes_trees
        assert batches.branches is not None
        branches, skipped = batches.branches[own], batches.skipped[own]
        groups = np.cumsum(np.diff(branches["group"], prepend=branches["group"][:1]) != 0)
        rows = make_table(
            SEQUENCE,
            len(branches),
            length=batches.lengths[own],
            sample=np.where(skipped, SKIPPED, np.arange(own.start, own.stop)),
            group=groups,
            unit=groups,
            shared=branches["shared"] if as_trees else 0,
        )
        places = branches["place"] if as_trees else None
        rows, width = place_sequences(
            rows, places, offsets - offsets[0], batches.shape.multiple, batches.shape.width
        )
        for name in ("length", "shared"):
            rows[name][rows["sample"] == SKIPPED] = 0
        return SequenceTable(rows), width

    def _fill_groups(
        self, out: np.ndarray, sequences: SequenceTable, offsets: np.ndarray
    ) -> tuple[int, Unshared | None]:
        batches, (token_offsets, _, tokens, mask, _, pad) = self._batches, self._arguments
        filled = fill_runs(out.reshape(3, -1), sequences.in_slot_order(), token_offsets, tokens, mask, pad)
        if filled.misfit >= 0:
            raise InputError(
                f"The sequences of group {batches.key(filled.misfit)!r} no longer begin alike. With "
                "packing.share_prefix, a transform must change their common tokens in the same way."
            )
        if not self._context.form.takes_trees:
            return filled.losses, None
        first, end = token_offsets[offsets[[0, -1]]]
        fields = {
            field_name(file): self._tensor(values[first:end].astype(_torch_type(values)))
            for file, values in batches.per_token.items()
        }
        trains = self._tensor(mask[first:end] != 0)
        return filled.losses, Unshared(token_offsets - first, trains, fields, filled.repeats)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).pin_memory() if self._pin_memory else torch.from_numpy(array)

    def _further_fields(self, real: SequenceTable, shape: torch.Size) -> dict[str, torch.Tensor]:
        targets = span_indices(real.start, real.length)
        sources = span_indices(self._batches.token_offsets[real.rows["sample"]], real.length)
        fields = {}
        for file, values in self._batches.per_token.items():
            name, trailing = field_name(file), values.shape[1:]
            rows = np.full((*shape, *trailing), self._context.pads[name], _torch_type(values))
            rows.reshape(-1, *trailing)[targets] = values[sources]
            fields[name] = self._tensor(rows)
        return fields


def _widen(batches: CompactBatches, spec: MicroBatchSpec, form: InputForm) -> PackedBatch:
    return Collator(batches, spec, form).collate(0)[0]


class DeferredBatch(PackedBatch):
    """A batch that stays compact until it is first used, and so crosses from a worker in that form."""

    def __init__(self, batches: CompactBatches, spec: MicroBatchSpec, form: InputForm) -> None:
        self._deferred = batches, spec, form

    def __getattr__(self, name: str) -> Any:
        if name not in PackedBatch.__dataclass_fields__ or "_deferred" not in vars(self):
            raise AttributeError(f"'PackedBatch' object has no attribute {name!r}")
        self._widen_now()
        return getattr(self, name)

    def _widen_now(self) -> None:
        own = vars(self)
        if "_deferred" in own:
            for name, value in vars(_widen(*own.pop("_deferred"))).items():
                own.setdefault(name, value)  # an attribute that the user has set already stays

    def __reduce_ex__(self, protocol: Any) -> Any:
        if vars(self).keys() == {"_deferred"}:
            return _widen, self._deferred
        self._widen_now()
        return object.__new__, (PackedBatch,), vars(self)
