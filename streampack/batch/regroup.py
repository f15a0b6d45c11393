"""A batch's sequences in other rows: those that a model needs, or micro-batches.

All are gathered on the batch's device, and nothing here waits for that.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of, run_sums, span_indices
from streampack.batch.data import Batch, BatchData, gather_slots, slot_tensors, with_slot_tensors
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.micro.whole_packs import allocate_packs, count_passes
from streampack.batch.sequences import BLANK, FILLER, SequenceTable, boundaries, filler, unit_offsets
from streampack.batch.static import static_micro_batches
from streampack.batch.tensors.spans import upload
from streampack.config.schema import AUTO
from streampack.packing.bins import Bins
from streampack.packing.pack import round_up


def arrange_for_model(batch: Batch) -> Batch:
    """The batch in the rows that its input form asks for. That is often the batch itself."""
    form, (rows, width) = batch.input_form, batch.input_ids.shape
    is_too_wide = width > (form.max_positions or width)  # the model would number a row's empty end too
    if form.is_padded and (len(batch.sequences) > rows or is_too_wide):
        return _with_blank_media(padded_rows(batch, _occupied(batch)))
    return _with_blank_media(_joined_rows(batch) if form.one_row and rows > 1 else batch)


def cut_into_micro_batches(batch: Batch, spec: MicroBatchSpec | None) -> list[Batch]:
    """The planned number of micro-batches; or with a `spec`, as many as this batch alone needs under it."""
    if (spec or batch.mb_spec).static:
        return static_micro_batches(batch, spec)
    rows, count = _occupied(batch), batch.micro_batch_count
    offsets = unit_offsets(rows["unit"]) if batch.context.has_groups else None
    slots = rows["slots"].copy()
    units = Units.single(slots) if offsets is None else Units.of_runs(slots, offsets)
    is_padded = batch.input_form.is_padded
    cutter = cutter_for(spec or batch.mb_spec, is_padded, batch.input_ids.numel())
    is_auto = cutter.spec.packing_algorithm == AUTO and not is_padded
    if batch.media or is_auto:
        units = units._replace(extra_cost=_extra_costs(batch, rows, offsets, with_attention=is_auto))
    packs, bins = batch.pack_offsets if is_auto else None, None
    if spec is not None:
        regrouped = functools.partial(cutter.count, units, np.array([0, len(units.slots)]))
        if packs is None:
            (count,) = regrouped().tolist()
        else:
            width = max(batch.context.width, int(run_sums(slots, packs).max()))  # unfolded trees are wider
            (count,) = count_passes(spec, len(packs) - 1, width, slots.sum(keepdims=True), regrouped).tolist()
    if packs is not None:
        bins = allocate_packs(
            units, packs if offsets is None else offsets.searchsorted(packs), cutter.spec, count
        )
    regroup = _padded_bins if is_padded else _packed_bins
    return list(map(_with_blank_media, regroup(batch, rows, offsets, bins or cutter.allocate(units, count))))


def _extra_costs(
    batch: BatchData, rows: np.ndarray, units: np.ndarray | None, *, with_attention: bool
) -> np.ndarray:
    """What each unit of the rows costs beyond its slots."""
    units = np.arange(len(rows) + 1) if units is None else units
    costs = np.zeros(len(units) - 1, np.int64)
    for media in batch.media:
        costs += run_sums(media.costs_of(rows), units)
    if with_attention:
        whole = batch.input_form.costs.of_runs(units, rows["slots"] + rows["shared"], rows["shared"])
        costs += whole - run_sums(rows["slots"], units)
    return costs


def _occupied(batch: BatchData) -> np.ndarray:
    """The rows of the sequence table that are regrouped: all but dummy sequences."""
    samples = batch.sequences.rows["sample"]
    return batch.sequences.rows.compress((samples != FILLER) & (samples != BLANK))


def _in_bins(rows: np.ndarray, units: np.ndarray | None, bins: Bins) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the bins' units, bin after bin, and the offsets that cut them into those."""
    if units is None:
        return rows.take(bins.indices), bins.offsets
    counts = np.diff(units)[bins.indices]
    return rows.take(span_indices(units[bins.indices], counts)), offsets_of(counts)[bins.offsets]


def _padded_bins(batch: Batch, rows: np.ndarray, units: np.ndarray | None, bins: Bins) -> list[Batch]:
    rows, offsets = _in_bins(rows, units, bins)
    return [padded_rows(batch, rows[first:end]) for first, end in itertools.pairwise(offsets.tolist())]


def _packed_bins(batch: Batch, rows: np.ndarray, units: np.ndarray | None, bins: Bins) -> list[Batch]:
    """For each bin, one row that holds its units end to end. Without `units`, each of the rows is one."""
    rows, offsets = _in_bins(rows, units, bins)
    order: Any = slice(None)
    if batch.is_tree:
        order = np.lexsort((rows["start"], np.cumsum(np.diff(rows["unit"], prepend=0) != 0)))
    gathered = gather_slots(batch, span_indices(rows["start"][order], rows["slots"][order]))
    rows["start"][order] = offsets_of(rows["slots"][order])[:-1]
    return cut_row(batch, gathered, rows, offsets)


def cut_row(
    batch: Batch, tensors: dict[str, torch.Tensor], rows: np.ndarray, offsets: np.ndarray
) -> list[Batch]:
    """Views of flat tensors in which the `rows` lie without gaps: one batch for each run of the `offsets`."""
    runs = SequenceTable(rows).in_slot_order() if batch.is_tree else rows
    real, padded = offsets_of(runs["length"] - runs["shared"]), offsets_of(runs["slots"])
    cuts = [(first, end) for first, end in itertools.pairwise(offsets.tolist()) if end > first]
    micros = []
    if cuts:
        # One upload holds the boundaries of all micro-batches.
        bounds = [sums[first : end + 1] - sums[first] for first, end in cuts for sums in (real, padded)]
        joined = upload(np.concatenate(bounds).astype(np.int32), batch.device)
        uploaded = joined.split([len(part) for part in bounds])
        sizes = [int(padded[end] - padded[first]) for first, end in cuts]
        parts = {name: values.unsqueeze(0).split(sizes, 1) for name, values in tensors.items()}
    for number, (first, end) in enumerate(cuts):
        micro_rows = rows[first:end]
        micro_rows["start"] -= padded[first]
        views = {name: part[number] for name, part in parts.items()}
        micros.append(_part(batch, views, uploaded[2 * number : 2 * number + 2], micro_rows))
    return micros + [_dummy(batch) for _ in range(len(offsets) - 1 - len(cuts))]


def padded_rows(batch: Batch, rows: np.ndarray) -> Batch:
    """Each of the sequences in a row of its own, padded on the right to the longest."""
    if not len(rows):
        return _dummy(batch)
    count, width = len(rows), int(rows["slots"].max())
    columns = np.arange(width)
    is_padding = columns >= rows["slots"][:, None]
    index = upload(np.where(is_padding, 0, rows["start"][:, None] + columns).ravel(), batch.device)
    padding, tensors = upload(is_padding, batch.device), {}
    for name, tensor in slot_tensors(batch).items():
        gathered = tensor.flatten(0, 1).index_select(0, index).unflatten(0, (count, width))
        where = padding.view(count, width, *[1] * (tensor.ndim - 2))
        tensors[name] = gathered.masked_fill_(where, batch.context.pads.get(name, 0))
    tensors["position_ids"] = torch.arange(width, device=batch.device).repeat(count, 1)
    bounds = np.stack([offsets_of(rows["length"]), np.arange(count + 1) * width])
    rows = rows.copy()
    rows["start"] = bounds[1, :-1]
    return _part(batch, tensors, upload(bounds.astype(np.int32), batch.device).unbind(), rows)


def _joined_rows(batch: Batch) -> Batch:
    """All rows as one, with their empty ends. Starts and boundaries count in the flattened batch already."""
    tensors = {name: tensor.flatten(0, 1).unsqueeze(0) for name, tensor in slot_tensors(batch).items()}
    return with_slot_tensors(batch, tensors)


def _dummy(batch: Batch) -> Batch:
    """One masked sequence, for a rank that has run out of samples."""
    size, pads = batch.multiple, batch.context.pads
    tensors = {
        name: tensor.new_full((1, size, *tensor.shape[2:]), pads.get(name, 0))
        for name, tensor in slot_tensors(batch).items()
    }
    tensors["position_ids"] = torch.arange(size, device=batch.device).unsqueeze(0)
    bounds = upload(np.array([[0, 0], [0, size]], np.int32), batch.device).unbind()
    return _part(batch, tensors, bounds, filler(np.zeros(1), size))


def _part(
    batch: Batch, tensors: dict[str, torch.Tensor], bounds: tuple[torch.Tensor, ...], rows: np.ndarray
) -> Batch:
    return with_slot_tensors(
        batch,
        tensors,
        cu_seqlens=bounds[0],
        cu_seqlens_padded=bounds[1],
        max_seqlen=int(rows["slots"].max()),
        num_tokens=int(rows["length"].sum() - rows["shared"].sum()),
        sequences=SequenceTable(rows),
        micro_batch_count=1,
        pack_offsets=None,
    )


def _with_blank_media(batch: Batch) -> Batch:
    """If the form asks for it, with a blank span of each kind of media that the batch lacks.

    A rank that skips an encoder hangs DDP and FSDP. The spans lie in one more masked sequence: a padded row,
    or after the first row's end. No real token sees it, so the loss stays and the encoder's gradients are 0.
    """
    if not batch.input_form.needs_blank_media:
        return batch
    media, blank_ids = list(batch.media), list[torch.Tensor]()
    for number, spans in enumerate(batch.media):
        if not spans.count_in(batch.sequences):
            media[number], processor = spans.blank(sum(map(len, blank_ids)), batch.device), spans.processor
            count = processor.examples[0].placeholders
            blank_ids.append(batch.input_ids.new_full((count,), processor.placeholder_id))
    if not blank_ids:
        return batch
    return dataclasses.replace(_with_blank_sequence(batch, torch.cat(blank_ids)), media=tuple(media))


def _with_blank_sequence(batch: Batch, ids: torch.Tensor) -> Batch:
    """The batch with a masked sequence of these ids, whose number is BLANK."""
    rows, width = batch.input_ids.shape
    size, is_padded = round_up(len(ids), batch.multiple), batch.input_form.is_padded
    new_rows, new_width = (rows + 1, max(width, size)) if is_padded else (rows, width + size)
    starts = np.array([rows * new_width]) if is_padded else np.arange(rows) * new_width + width
    tensors = {}
    for name, tensor in slot_tensors(batch).items():
        shape = new_rows, new_width, *tensor.shape[2:]
        tensors[name] = tensor.new_full(shape, batch.context.pads.get(name, 0))
        tensors[name][:rows, :width] = tensor
    tensors["input_ids"].view(-1)[starts[0] : starts[0] + len(ids)] = ids
    tensors["position_ids"][:, 0 if is_padded else width :] = torch.arange(
        new_width if is_padded else size, device=batch.device
    )
    old, added = batch.sequences.rows.copy(), filler(starts, size)
    old["start"] += old["start"] // width * (new_width - width)
    added["sample"][0] = BLANK
    table = np.concatenate([old, added])
    table = table[np.argsort(table["start"] // new_width, kind="stable")]  # a tree's keep their order
    bounds = np.stack(boundaries(SequenceTable(table).in_slot_order(), new_rows * new_width))
    real, padded = upload(bounds.astype(np.int32), batch.device).unbind()
    return with_slot_tensors(
        batch,
        tensors,
        cu_seqlens=real,
        cu_seqlens_padded=padded,
        max_seqlen=int(np.diff(bounds[1]).max()),
        sequences=SequenceTable(table),
    )
