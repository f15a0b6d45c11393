"""A batch's sample boundaries, in the form that each attention back end takes.

Padding counts as the end of the sequence before it. The two masks lie in `models/`, whose forms use them.
"""

from typing import Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.batch.layouts import ContextPart, context_part
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.spans import upload
from streampack.formats.samples.tree import list_paths
from streampack.models.masks import additive_mask, block_mask, refuse_two_way_media

__all__ = [
    "ContextPart",
    "additive_mask",
    "block_mask",
    "context_part",
    "gathered_key_arguments",
    "varlen_arguments",
]


def varlen_arguments(batch: PackedBatch) -> dict[str, Any]:
    """Keyword arguments for `flash_attn_varlen_func`, whose q, k and v hold all rows end to end."""
    batch.refuse_trees("Without the keys that gathered_key_arguments gives, flash attention")
    return _flash_arguments(batch, batch.cu_seqlens_padded, batch.max_seqlen)


def gathered_key_arguments(batch: PackedBatch) -> tuple[torch.Tensor, dict[str, Any]]:
    """An index for the keys and values, and the other arguments of `flash_attn_varlen_func(q, k[i], v[i])`.

    Each run of a tree is one sequence of queries, whose keys are its whole path. Flash attention aligns the
    causal mask and any window to the last key, which is right for those.
    """
    runs = batch.sequences.in_slot_order()
    lengths = runs["shared"] + np.diff(runs["start"], append=batch.input_ids.numel())
    bounds = offsets_of(lengths)
    index = list_paths(runs["start"].copy(), runs["shared"].copy(), lengths, bounds)
    key_bounds = upload(bounds.astype(np.int32), batch.device)
    return upload(index, batch.device), _flash_arguments(batch, key_bounds, int(lengths.max()))


def _flash_arguments(batch: PackedBatch, key_bounds: torch.Tensor, most_keys: int) -> dict[str, Any]:
    refuse_two_way_media(batch, "Flash attention")
    return {
        "cu_seqlens_q": batch.cu_seqlens_padded,
        "cu_seqlens_k": key_bounds,
        "max_seqlen_q": batch.max_seqlen,
        "max_seqlen_k": most_keys,
        "causal": True,
    }
