"""A batch's sequences in other rows: micro-batches, packed or padded. They are gathered on their device."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of, span_indices
from streampack.batch.groups import filler
from streampack.batch.sequences import SequenceTable
from streampack.packing.bins import Bins

if TYPE_CHECKING:
    from streampack.batch.packed import PackedBatch


def _in_bins(rows: np.ndarray, units: np.ndarray | None, bins: Bins) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the bins' units, bin after bin, and the offsets that cut them into those."""
    if units is None:
        return rows.take(bins.indices), bins.offsets
    counts = np.diff(units)[bins.indices]
    return rows.take(span_indices(units[bins.indices], counts)), offsets_of(counts)[bins.offsets]


def padded_groups(
    batch: "PackedBatch", rows: np.ndarray, units: np.ndarray | None, bins: Bins
) -> list["PackedBatch"]:
    rows, offsets = _in_bins(rows, units, bins)
    return [padded_rows(batch, rows[first:end]) for first, end in itertools.pairwise(offsets.tolist())]


def packed_groups(
    batch: "PackedBatch", rows: np.ndarray, units: np.ndarray | None, bins: Bins
) -> list["PackedBatch"]:
    """For each bin, one row that holds its units end to end. Without `units`, each of the rows is one."""
    rows, offsets = _in_bins(rows, units, bins)
    order: Any = slice(None)
    if batch.is_tree:
        order = np.lexsort((rows["start"], np.cumsum(np.diff(rows["unit"], prepend=0) != 0)))
    gathered = batch._gather(span_indices(rows["start"][order], rows["slots"][order]))
    rows["start"][order] = offsets_of(rows["slots"][order])[:-1]
    return cut_row(batch, gathered, rows, offsets)


def cut_row(
    batch: "PackedBatch", tensors: dict[str, torch.Tensor], rows: np.ndarray, offsets: np.ndarray
) -> list["PackedBatch"]:
    """Views of flat tensors in which the `rows` lie without gaps: one batch for each run of the `offsets`."""
    runs = SequenceTable(rows).in_slot_order() if batch.is_tree else rows
    real, padded = offsets_of(runs["length"] - runs["shared"]), offsets_of(runs["slots"])
    cuts = [(first, end) for first, end in itertools.pairwise(offsets.tolist()) if end > first]
    micros = []
    if cuts:
        # One upload holds the boundaries of all micro-batches.
        bounds = [sums[first : end + 1] - sums[first] for first, end in cuts for sums in (real, padded)]
        uploaded = batch._upload(np.concatenate(bounds).astype(np.int32)).split(
            [len(part) for part in bounds]
        )
        sizes = [int(padded[end] - padded[first]) for first, end in cuts]
        parts = {name: values.unsqueeze(0).split(sizes, 1) for name, values in tensors.items()}
    for number, (first, end) in enumerate(cuts):
        own = rows[first:end]
        own["start"] -= padded[first]
        views = {name: part[number] for name, part in parts.items()}
        micros.append(_part(batch, views, uploaded[2 * number : 2 * number + 2], own))
    return micros + [dummy(batch) for _ in range(len(offsets) - 1 - len(cuts))]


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
    return _part(batch, tensors, bounds, filler(np.zeros(1), size))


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
        num_tokens=int(rows["length"].sum() - rows["shared"].sum()),
        fields=tensors,
        sequences=SequenceTable(rows),
        micro_batch_count=1,
    )
