"""Batches and micro-batches whose shapes and scalars are the same throughout a run."""

import numpy as np
import torch

from streampack.batch.data import Batch, slot_tensors, with_slot_tensors
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.micro.whole_packs import count_pack_passes
from streampack.batch.sequences import SequenceTable, boundaries, filler
from streampack.batch.tensors.spans import upload
from streampack.errors import ConfigError


def padded_boundaries(bounds: tuple[np.ndarray, np.ndarray], sequences: int) -> np.ndarray:
    """Both `cu_seqlens`, for so many sequences: [0, 5, 8] becomes [0, 5, 8, 8, 8] for four."""
    return np.pad(np.stack(bounds), ((0, 0), (0, sequences + 1 - len(bounds[0]))), "edge")


def static_micro_batches(batch: Batch, spec: MicroBatchSpec | None) -> list[Batch]:
    """Batches of one row each, which holds equally many of the packs as they are, empty ends included."""
    if batch.pack_offsets is None and spec is None:  # a micro-batch already
        return [batch]
    if batch.pack_offsets is None or not batch.mb_spec.static:
        raise ConfigError("Only a loader can give fixed shapes. Set mb_spec.static in its config.")
    context, width = batch.context, batch.context.width
    packs = batch.input_ids.numel() // width
    count = (spec and count_pack_passes(spec, packs, width)) or batch.micro_batch_count
    each = -(-packs // count)
    batch = _with_filler_packs(batch, each * count - packs)
    parts = {
        name: tensor.flatten(0, 1).unflatten(0, (count, 1, each * width))
        for name, tensor in slot_tensors(batch).items()
    }
    rows = batch.sequences.rows.copy()
    passes, rows["start"] = np.divmod(rows["start"], each * width)
    tables = np.split(rows, np.searchsorted(passes, np.arange(1, count)))
    bounds = [
        padded_boundaries(boundaries(table, each * width), each * context.most_sequences) for table in tables
    ]
    return [
        with_slot_tensors(
            batch,
            # Copies, since a compiled model may tell views apart by where they begin.
            {name: part[number].clone() for name, part in parts.items()},
            cu_seqlens=real.clone(),
            cu_seqlens_padded=padded.clone(),
            num_tokens=int(table["length"].sum()),
            sequences=SequenceTable(table),
            micro_batch_count=1,
            pack_offsets=None,
        )
        for number, (table, (real, padded)) in enumerate(
            zip(tables, upload(np.stack(bounds), batch.device), strict=True)
        )
    ]


def _with_filler_packs(batch: Batch, packs: int) -> Batch:
    """The batch as one row, followed by so many empty packs. Its boundaries are left as they were."""
    if not packs:
        return batch
    width, pads, tensors = batch.context.width, batch.context.pads, {}
    for name, tensor in slot_tensors(batch).items():
        added = tensor.new_full((packs * width, *tensor.shape[2:]), pads.get(name, 0))
        if name == "position_ids":
            added = torch.arange(width, device=batch.device).repeat(packs)
        tensors[name] = torch.cat([tensor.flatten(0, 1), added]).unsqueeze(0)
    dummies = filler(batch.input_ids.numel() + np.arange(packs) * width, batch.multiple)
    sequences = SequenceTable(np.concatenate([batch.sequences.rows, dummies]))
    return with_slot_tensors(batch, tensors, sequences=sequences)
