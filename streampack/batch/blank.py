"""A blank picture for a pass that has none. A rank that skips the vision tower hangs DDP and FSDP."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.batch.groups import filler
from streampack.batch.pictures import BLANK
from streampack.batch.sequences import SequenceTable
from streampack.packing.pack import round_up

if TYPE_CHECKING:
    from streampack.batch.packed import PackedBatch


def with_a_picture(batch: "PackedBatch") -> "PackedBatch":
    """If the batch needs it, with one more masked sequence: as a padded row, or after the first row's end.

    No real token sees it, so the loss stays as it is and the tower's gradients are 0.
    """
    pictures = batch._pictures
    if not (pictures and batch.input_form.needs_a_picture) or pictures.are_in(batch.sequences):
        return batch
    count, (rows, width) = pictures.processor.examples[0].placeholders, batch.input_ids.shape
    size, is_padded = round_up(count, batch.multiple), batch.input_form.is_padded
    new_rows, new_width = (rows + 1, max(width, size)) if is_padded else (rows, width + size)
    starts = np.array([rows * new_width]) if is_padded else np.arange(rows) * new_width + width
    tensors = {}
    for name, tensor in batch._per_token().items():
        shape = new_rows, new_width, *tensor.shape[2:]
        tensors[name] = tensor.new_full(shape, batch._context.pads.get(name, 0))
        tensors[name][:rows, :width] = tensor
    tensors["input_ids"].view(-1)[starts[0] : starts[0] + count] = pictures.family.info.placeholder_id
    tensors["position_ids"][:, 0 if is_padded else width :] = torch.arange(
        new_width if is_padded else size, device=batch.device
    )
    old, added = batch.sequences.rows.copy(), filler(starts, size)
    old["start"] += old["start"] // width * (new_width - width)
    added["sample"][0] = BLANK
    table = np.concatenate([old, added])
    table = table[np.argsort(table["start"])]
    bounds = np.stack([offsets_of(table["length"]), np.append(table["start"], new_rows * new_width)])
    real, padded = batch._upload(bounds.astype(np.int32)).unbind()
    own = {name: tensors.pop(name) for name in ("input_ids", "labels", "position_ids")}
    return batch._changed(
        **own,
        fields=tensors,
        cu_seqlens=real,
        cu_seqlens_padded=padded,
        max_seqlen=int(np.diff(bounds[1]).max()),
        sequences=SequenceTable(table),
        _pictures=pictures.blank(batch.device),
    )
