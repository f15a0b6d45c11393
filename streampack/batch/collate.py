"""Widening compact batches, or samples in memory, into tensors: once, in the process that consumes them."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streampack.base.arrays import make_table, offsets_of, span_indices
from streampack.batch.compact import STEP, TOTALS, BatchShape, CompactBatches, field_name
from streampack.batch.context import BatchContext, TreeValues
from streampack.batch.form import InputForm
from streampack.batch.means import divisor_units
from streampack.batch.media import BatchMedia
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.micro.whole_packs import count_passes, refuse_varying_rows
from streampack.batch.packed import PackedBatch
from streampack.batch.rows import fill_rows, fill_runs, place_sequences
from streampack.batch.sequences import SEQUENCE, SKIPPED, SequenceTable, boundaries, count_trained
from streampack.batch.static import padded_boundaries
from streampack.errors import InputError
from streampack.formats.samples.fields import Field
from streampack.formats.samples.record import KEY, Sample
from streampack.formats.samples.weights import LOSS_WEIGHT, WEIGHT_NAMES, absent_value
from streampack.formats.target import join_files
from streampack.media.kinds import processors_for
from streampack.plan.packs import slots_of
from streampack.plan.progress import Cursor


def _read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view, as arrays from the wire are, so that one compiled kernel serves all."""
    view = array.view()
    view.flags.writeable = False
    return view


def _torch_type(values: np.ndarray) -> Any:
    """The dtype in which a field is delivered. Torch has few operations on wide unsigned integers."""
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


def _media_of(batches: CompactBatches, pin_memory: bool) -> tuple[BatchMedia, ...]:
    if batches.media is None:
        return ()
    by_kind = zip(processors_for(batches.shape.processor), batches.media.by_kind, strict=True)
    return tuple(BatchMedia.of(*pair, batches.token_offsets, pin_memory) for pair in by_kind)


class Collator:
    """Widens a task's batches one by one. They share no memory with the task, which may be used again."""

    def __init__(
        self,
        batches: CompactBatches,
        spec: MicroBatchSpec,
        form: InputForm,
        *,
        pin_memory: bool = False,
        world_size: int = 1,
    ) -> None:
        shape, parts, lengths = batches.shape, None, batches.lengths
        if form.id_limit is not None:
            _check_ids(batches, form.id_limit)
        if shape.is_joined:
            offsets = batches.pack_offsets
            parts, batches = offsets[np.diff(offsets, prepend=-1) > 0], batches.joined()
        self._batches, self._pin_memory = batches, pin_memory
        self._context = BatchContext.of(batches, spec, form)
        self._context.parts, self._context.world_size = parts, world_size
        if shape.is_joined:
            self._context.part_lengths = lengths.copy()
        self._media = _media_of(batches, pin_memory)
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
        assert batches.totals is not None
        self._totals = batches.totals.tolist()

    def _allocate(self, width: int) -> tuple[np.ndarray, Iterable[torch.Tensor]]:
        size = 3, self._batches.shape.batch_size, width
        if self._pin_memory:
            # Views of torch's own tensor, so that its allocator knows when a copy from them has ended.
            whole = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
            return whole.numpy(), whole
        out = np.empty(size, np.int64)
        return out, (torch.from_numpy(out[0]), torch.from_numpy(out[1]), torch.from_numpy(out[2]))

    def collate(self, step: int) -> tuple[PackedBatch, int]:
        """The batch at this place in the task, and its number of loss tokens on this rank."""
        packs, tree = self._batches.shape.batch_size, None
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
            losses, tree = self._fill_groups(out, sequences, offsets)
        if self._context.spec.static:
            most, longest = packs * self._context.most_sequences, self._context.width
            real_ends, padded_ends = padded_boundaries((real_ends, padded_ends), most)
        has_fields = self._batches.per_token and tree is None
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
            context=self._context,
            step_in_task=step,
            step_totals=self._totals[step],
            tree=tree,
            media=self._media,
            pack_offsets=offsets - offsets[0],
        )
        return batch, losses

    def _place_groups(self, offsets: np.ndarray) -> tuple[SequenceTable, int]:
        """Trees that the model cannot take are unfolded, so their rows may be wider than the plan's."""
        batches, samples, as_trees = (
            self._batches,
            slice(offsets[0], offsets[-1]),
            self._context.form.takes_trees,
        )
        assert batches.branches is not None
        branches, skipped = batches.branches[samples], batches.skipped[samples]
        groups = np.cumsum(np.diff(branches["group"], prepend=branches["group"][:1]) != 0)
        bounds = batches.token_offsets[samples.start : samples.stop + 1]
        rows = make_table(
            SEQUENCE,
            len(branches),
            length=batches.lengths[samples],
            sample=np.where(skipped, SKIPPED, np.arange(samples.start, samples.stop)),
            group=groups,
            unit=groups,
            shared=branches["shared"] if as_trees else 0,
            loss_tokens=count_trained(batches.mask[bounds[0] : bounds[-1]], bounds - bounds[0]),
        )
        places = branches["place"] if as_trees else None
        rows, width = place_sequences(
            rows, places, offsets - offsets[0], batches.shape.multiple, batches.shape.width
        )
        for name in ("length", "shared", "loss_tokens"):
            rows[name][rows["sample"] == SKIPPED] = 0
        return SequenceTable(rows), width

    def _fill_groups(
        self, out: np.ndarray, sequences: SequenceTable, offsets: np.ndarray
    ) -> tuple[int, TreeValues | None]:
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
        return filled.losses, TreeValues(token_offsets - first, trains, fields, filled.repeats)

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


def _widen(
    batches: CompactBatches, spec: MicroBatchSpec, form: InputForm, world_size: int = 1
) -> PackedBatch:
    return Collator(batches, spec, form, world_size=world_size).collate(0)[0]


class DeferredBatch(PackedBatch):
    """A batch that stays compact until it is first used, and so crosses from a worker in that form."""

    def __init__(
        self, batches: CompactBatches, spec: MicroBatchSpec, form: InputForm, world_size: int = 1
    ) -> None:
        self._deferred = batches, spec, form, world_size

    def __getattr__(self, name: str) -> Any:
        if name not in PackedBatch.__dataclass_fields__:
            return super().__getattr__(name)  # type: ignore[misc]
        self._widen_now()
        return getattr(self, name)

    def _widen_now(self) -> None:
        """From here on it is a plain `PackedBatch`."""
        attributes = vars(self)
        for name, value in vars(_widen(*self._deferred)).items():
            attributes.setdefault(name, value)  # an attribute that the user has set already stays
        del self._deferred
        self.__class__ = PackedBatch  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if vars(self).keys() == {"_deferred"}:
            return _widen, self._deferred
        self._widen_now()
        return self.__reduce_ex__(protocol)


class KeyedSample(NamedTuple):
    key: str
    sample: Sample  # with int32 ids and a uint8 mask


def assemble(
    packs: Sequence[Sequence[KeyedSample]],
    shape: BatchShape,
    spec: MicroBatchSpec,
    form: InputForm,
    branches: np.ndarray | None = None,
) -> PackedBatch:
    """A batch with a row for each pack, made without a plan. Every pack must fit the shape's width."""
    keys, samples = zip(*itertools.chain(*packs), strict=True)
    lengths = np.array([len(sample.ids) for sample in samples], np.int32)
    losses = np.array([np.count_nonzero(sample.mask[1:]) for sample in samples])
    units = divisor_units(losses, shape.loss_mean).sum()
    cutter = cutter_for(spec, form.is_padded, shape.batch_size * shape.width)
    slots = slots_of(lengths, shape.multiple)
    regrouped = functools.partial(cutter.count, Units.single(slots), np.array([0, len(samples)]))
    if form.is_padded:
        refuse_varying_rows(spec, "padded")
        (count,) = regrouped()
    else:
        (count,) = count_passes(spec, len(packs), shape.width, slots.sum(keepdims=True), regrouped)
    batches = CompactBatches(
        shape=shape,
        steps=make_table(STEP, 1, global_loss_tokens=losses.sum(), micro_batches=count),
        pack_offsets=offsets_of(np.array([len(pack) for pack in packs])),
        lengths=lengths,
        skipped=np.zeros(len(samples), np.bool_),
        tokens=np.concatenate([sample.ids for sample in samples]),
        mask=np.concatenate([sample.mask for sample in samples]),
        per_token={name: _joined(samples, name, field) for name, field in shape.fields.items()},
        files={KEY: join_files([key.encode(errors="surrogateescape") for key in keys])},
        totals=make_table(TOTALS, 1, groups=len(samples), sequences=len(samples), divisor_units=units),
        branches=branches,
        end=Cursor(0, 0),
        values=[_own_values(sample, shape) for sample in samples],
    )
    return DeferredBatch(batches, spec, form)


def _own_values(sample: Sample, shape: BatchShape) -> dict[str, Any]:
    """A sample's per-sample fields. Its one weight gives way to the name of other samples' per-token ones."""
    values = {field_name(name): value for name, value in sample.fields.items() if name not in shape.fields}
    if LOSS_WEIGHT in shape.fields and LOSS_WEIGHT in sample.fields.keys() - sample.per_token:
        values[WEIGHT_NAMES[1]] = sample.fields[LOSS_WEIGHT]
    return values


def _joined(samples: Iterable[Sample], name: str, field: Field) -> np.ndarray:
    """A per-token field of all the samples. The reader has seen that its type holds every value."""
    arrays = [
        sample.fields[name]
        if name in sample.per_token
        else np.full((len(sample.ids), *field.shape), absent_value(name, field.pad))
        for sample in samples
    ]
    return np.concatenate(arrays, dtype=field.dtype, casting="unsafe")
