"""Widening compact batches into tensors, once, in the process that consumes them."""

from typing import Any

import numpy as np
import torch

from streampack.base.arrays import span_indices
from streampack.batch.packed import PackedBatch
from streampack.batch.rows import LENGTH, SAMPLE, START, Layout, Source, fill_rows
from streampack.feed.compact import GLOBAL_LOSS_TOKENS, KEY, MICRO_BATCHES, CompactBatches
from streampack.feed.decode import field_name
from streampack.microbatch.spec import MicroBatchSpec
from streampack.sample.tokens import IGNORE


def _read_only(array: np.ndarray) -> np.ndarray:
    """Arrays from the wire are read-only; making all so means that one compiled kernel serves."""
    view = array.view()
    view.flags.writeable = False
    return view


class Collator:
    """What it returns holds nothing of the compact batches' memory, which may then be used again."""

    def __init__(self, batches: CompactBatches, spec: MicroBatchSpec, *, pin_memory: bool = False) -> None:
        self._batches, self._pin_memory = batches, pin_memory
        shape = batches.shape
        pads = {field_name(file): shape.fields[file].pad for file in batches.per_token}
        pads |= {"input_ids": shape.pad_token_id, "labels": IGNORE}
        spans, data = batches.files[KEY]
        self._source = Source(spans.copy(), data.copy(), batches.values, shape.multiple, pads, spec)
        self._pack_offsets = _read_only(batches.pack_offsets)
        samples = map(_read_only, (batches.skipped, batches.tokens, batches.mask))
        self._arguments: tuple[Any, ...] = (
            batches.token_offsets,
            *samples,
            shape.multiple,
            shape.pad_token_id,
        )
        self._size = 3, shape.batch_size, shape.width
        self._steps = batches.steps.tolist()

    def collate(self, step: int) -> tuple[PackedBatch, int]:
        """One batch, and its own number of loss tokens."""
        packs = self._size[1]
        if self._pin_memory:
            # Views of torch's own tensor, so that its allocator knows when a copy from them has ended.
            whole = torch.empty(self._size, dtype=torch.int64, pin_memory=True)
            out, (ids, labels, positions) = whole.numpy(), whole
        else:
            out = np.empty(self._size, np.int64)
            ids, labels, positions = map(torch.from_numpy, out)
        offsets = self._pack_offsets[step * packs : (step + 1) * packs + 1]
        spans, bounds, longest, losses = fill_rows(out, offsets, *self._arguments)
        facts = self._steps[step]
        batch = PackedBatch(
            ids,
            labels,
            positions,
            self._tensor(bounds[0]),
            self._tensor(bounds[1]),
            longest,
            int(bounds[0, -1]),
            facts[GLOBAL_LOSS_TOKENS],
            self._further_fields(spans) if self._batches.per_token else {},
            Layout(spans, self._source, facts[MICRO_BATCHES]),
        )
        return batch, losses

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).pin_memory() if self._pin_memory else torch.from_numpy(array)

    def _further_fields(self, spans: np.ndarray) -> dict[str, torch.Tensor]:
        spans = spans[:, spans[SAMPLE] >= 0]
        targets = span_indices(spans[START], spans[LENGTH])
        sources = span_indices(self._batches.token_offsets[spans[SAMPLE]], spans[LENGTH])
        fields = {}
        for file, values in self._batches.per_token.items():
            name, trailing = field_name(file), values.shape[1:]
            # Torch has few operations on wide unsigned integers.
            dtype = np.int64 if values.dtype.kind == "u" and values.itemsize > 1 else values.dtype
            rows = np.full((*self._size[1:], *trailing), self._source.pads[name], dtype)
            rows.reshape(-1, *trailing)[targets] = values[sources]
            fields[name] = self._tensor(rows)
        return fields


def _widen(batches: CompactBatches, spec: MicroBatchSpec) -> PackedBatch:
    return Collator(batches, spec).collate(0)[0]


class DeferredBatch(PackedBatch):
    """A batch that stays compact until it is first used, and so crosses from a worker in that form."""

    def __init__(self, batches: CompactBatches, spec: MicroBatchSpec) -> None:
        self._deferred = batches, spec

    def __getattr__(self, name: str) -> Any:
        if name not in PackedBatch.__dataclass_fields__ or "_deferred" not in vars(self):
            raise AttributeError(f"'PackedBatch' object has no attribute {name!r}")
        vars(self).update(vars(_widen(*vars(self).pop("_deferred"))) | vars(self))
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if vars(self).keys() == {"_deferred"}:
            return _widen, self._deferred
        _ = self.layout
        return object.__new__, (PackedBatch,), vars(self)
