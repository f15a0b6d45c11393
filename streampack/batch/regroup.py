"""A batch's sequences in other rows: micro-batches, packed or padded. They are gathered on their device."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.base.tables import make_table
from streampack.packing.bins import Bins
from streampack.sample.sequences import FILLER, SEQUENCE, SequenceTable

if TYPE_CHECKING:
    from streampack.batch.packed import PackedBatch


def packed_groups(batch: "PackedBatch", rows: np.ndarray, groups: Bins) -> list["PackedBatch"]:
    """For each group of the sequences in `rows`, one row that holds them end to end."""
    rows = rows.take(groups.indices)
    gathered = batch._gather(rows["start"], rows["slots"])
    real, padded = offsets_of(rows["length"]), offsets_of(rows["slots"])
    cuts = [(first, end) for first, end in itertools.pairwise(groups.offsets.tolist()) if end > first]
    if not cuts:
        return [dummy(batch) for _ in range(len(groups))]
    # One upload holds the boundaries of all micro-batches.
    bounds = [sums[first : end + 1] - sums[first] for first, end in cuts for sums in (real, padded)]
    uploaded = batch._upload(np.concatenate(bounds).astype(np.int32)).split([len(part) for part in bounds])
    sizes = [int(padded[end] - padded[first]) for first, end in cuts]
    parts = {name: values.unsqueeze(0).split(sizes, 1) for name, values in gathered.items()}
    micros = []
    for number, (first, end) in enumerate(cuts):
        own = rows[first:end]
        own["start"] = bounds[2 * number + 1][:-1]
        tensors = {name: part[number] for name, part in parts.items()}
        micros.append(_part(batch, tensors, uploaded[2 * number : 2 * number + 2], own))
    return micros + [dummy(batch) for _ in range(len(groups) - len(cuts))]


def padded_rows(batch: "PackedBatch", rows: np.ndarray) -> "PackedBatch":
    """Each of the sequences in a row of its own, padded on the right to the longest."""
    if not len(rows):
        return dummy(batch)
    count, width = len(rows), int(rows["slots"].max())
    columns = np.arange(width)
    is_padding = columns >= rows["slots"][:, None]
    index = batch._upload(np.where(is_padding, 0, rows["start"][:, None] + columns).ravel())
    padding, tensors = batch._upload(is_padding), {}
    for name, tensor in batch._per_token().items():
        gathered = tensor.flatten(0, 1).index_select(0, index).unflatten(0, (count, width))
        where = padding.view(count, width, *[1] * (tensor.ndim - 2))
        tensors[name] = gathered.masked_fill_(where, batch._context.pads.get(name, 0))
    tensors["position_ids"] = torch.arange(width, device=batch.device).repeat(count, 1)
    bounds = np.stack([offsets_of(rows["length"]), np.arange(count + 1) * width])
    rows = rows.copy()
    rows["start"] = bounds[1, :-1]
    return _part(batch, tensors, batch._upload(bounds.astype(np.int32)).unbind(), rows)


def joined_rows(batch: "PackedBatch") -> "PackedBatch":
    """All rows as one, with their empty ends. Starts and boundaries count in the flattened batch already."""
    tensors = {name: tensor.flatten(0, 1).unsqueeze(0) for name, tensor in batch._per_token().items()}
    own = {name: tensors.pop(name) for name in ("input_ids", "labels", "position_ids")}
    return batch._changed(**own, fields=tensors)


def dummy(batch: "PackedBatch") -> "PackedBatch":
    """One masked sequence, for a rank that has run out of samples."""
    size, pads = batch.multiple, batch._context.pads
    tensors = {
        name: tensor.new_full((1, size, *tensor.shape[2:]), pads.get(name, 0))
        for name, tensor in batch._per_token().items()
    }
    tensors["position_ids"] = torch.arange(size, device=batch.device).unsqueeze(0)
    bounds = batch._upload(np.array([[0, 0], [0, size]], np.int32)).unbind()
    return _part(batch, tensors, bounds, make_table(SEQUENCE, 1, slots=size, sample=FILLER))


def _part(
    batch: "PackedBatch", tensors: dict[str, torch.Tensor], bounds: tuple[torch.Tensor, ...], rows: np.ndarray
) -> "PackedBatch":
    return batch._changed(
        input_ids=tensors.pop("input_ids"),
        labels=tensors.pop("labels"),
        position_ids=tensors.pop("position_ids"),
        cu_seqlens=bounds[0],
        cu_seqlens_padded=bounds[1],
        max_seqlen=int(rows["slots"].max()),
        num_tokens=int(rows["length"].sum()),
        fields=tensors,
        sequences=SequenceTable(rows),
        micro_batch_count=1,
    )
