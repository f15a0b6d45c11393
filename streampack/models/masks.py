"""A batch's sequences and trees, in the form that each attention back end takes.

Padding counts as the end of the sequence before it. Attention is causal, so no real token sees it, and
no query is left without a key. A `window` lets a query see only so many positions, its own included.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F

from streampack.base.arrays import offsets_of
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.selection import upload
from streampack.errors import ConfigError
from streampack.formats.samples.tree import list_paths, subtree_ends

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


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


def _refuse_two_ways(batch: PackedBatch, taker: str) -> None:
    if batch._pictures and batch._pictures.family.attends_both_ways:
        raise ConfigError(
            f"{taker} is causal, but in this family a picture's tokens all see each other. Use "
            "model_inputs() or additive_mask."
        )


def _flash_arguments(batch: PackedBatch, key_bounds: torch.Tensor, most_keys: int) -> dict[str, Any]:
    _refuse_two_ways(batch, "Flash attention")
    return {
        "cu_seqlens_q": batch.cu_seqlens_padded,
        "cu_seqlens_k": key_bounds,
        "max_seqlen_q": batch.max_seqlen,
        "max_seqlen_k": most_keys,
        "causal": True,
    }


def _ends(batch: PackedBatch) -> torch.Tensor:
    """For each slot, the first column after it that does not see it."""
    (rows, width), runs = batch.input_ids.shape, batch.sequences.in_slot_order()
    ends = subtree_ends(runs["start"].copy(), runs["shared"].copy(), rows * width).reshape(rows, width)
    return upload(ends - np.arange(rows)[:, None] * width, batch.device)


def additive_mask(
    batch: PackedBatch, dtype: torch.dtype = torch.float32, window: int | None = None
) -> torch.Tensor:
    """[packs, 1, width, width]: 0 where a query may see a key, and the dtype's minimum elsewhere."""
    if not dtype.is_floating_point:
        raise ConfigError(
            f"dtype is {dtype}, but the mask is added to attention scores. Pass the model's floating dtype."
        )
    positions = batch.position_ids
    columns = torch.arange(positions.shape[1], device=batch.device)
    hidden = (columns > columns[:, None]) | (columns[:, None] >= _ends(batch)[:, None, None])
    if batch._pictures and batch._pictures.family.attends_both_ways:
        is_picture = batch._pictures.placeholders(batch)
        runs = (~is_picture | (positions == 0)).cumsum(1)
        hidden &= runs.where(is_picture, -1)[:, None, :, None] != runs.where(is_picture, -2)[:, None, None]
    if window is not None:
        hidden |= positions[:, None, :, None] >= (positions + window)[:, None, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def block_mask(batch: PackedBatch, block_size: int = 128, window: int | None = None) -> "BlockMask":
    """A FlexAttention mask for all heads, built from blocks alone: nothing is width x width."""
    from torch.nn.attention.flex_attention import BlockMask  # which loads the compiler

    _refuse_two_ways(batch, "The block mask")
    if block_size < 1:
        raise ConfigError(f"block_size is {block_size}; it must be 1 or more.")
    (rows, width), device = batch.position_ids.shape, batch.device
    # Kernels evaluate whole blocks, so columns past the width are sequences of one token.
    positions = F.pad(batch.position_ids, (0, -width % block_size))
    beyond = torch.arange(width, positions.shape[1], device=device).expand(rows, -1)
    ends = torch.cat([_ends(batch), beyond + 1], 1)

    def sees(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = (key <= query) & (query < ends[row, key])
        return seen if window is None else seen & (positions[row, query] - positions[row, key] < window)

    def extremes(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        least, most = values.unflatten(1, (-1, block_size)).aminmax(dim=2)
        return least[:, None, None], most[:, None, None]

    keys = torch.arange(0, positions.shape[1], block_size, device=device)
    queries, (soonest, latest) = keys[:, None], extremes(ends)
    touched = (keys <= queries) & (queries < latest)
    full = (keys < queries) & (queries + block_size <= soonest)
    if window is not None:
        lowest, highest = extremes(positions)
        touched, full = touched & (lowest.mT - highest < window), full & (highest.mT - lowest < window)
    return BlockMask.from_kv_blocks(
        *_list_blocks(touched & ~full),
        *_list_blocks(full),
        BLOCK_SIZE=block_size,
        mask_mod=sees,
        seq_lengths=(width, width),
    )


def _list_blocks(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each query block, how many key blocks are chosen, and all key blocks with those first."""
    flags = chosen.int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()
