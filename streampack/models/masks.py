"""A batch's sample boundaries, in the form that each attention back end takes.

Padding counts as the end of the sample before it. Attention is causal, so no real token sees it, and
no query is left without a key.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask

from streampack.batch.packed import PackedBatch
from streampack.errors import ConfigError


def varlen_arguments(batch: PackedBatch) -> dict[str, Any]:
    """Keyword arguments for `flash_attn_varlen_func`, whose q, k and v hold all rows end to end."""
    return {
        "cu_seqlens_q": batch.cu_seqlens_padded,
        "cu_seqlens_k": batch.cu_seqlens_padded,
        "max_seqlen_q": batch.max_seqlen,
        "max_seqlen_k": batch.max_seqlen,
        "causal": True,
    }


def additive_mask(batch: PackedBatch, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """[packs, 1, width, width]: 0 where a query may see a key, and the dtype's minimum elsewhere."""
    if not dtype.is_floating_point:
        raise ConfigError(
            f"dtype is {dtype}, but the mask is added to attention scores. Pass the model's floating dtype."
        )
    columns = torch.arange(batch.position_ids.shape[1], device=batch.position_ids.device)
    starts = columns - batch.position_ids
    hidden = (columns > columns[:, None]) | (columns < starts[:, None, :, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def block_mask(batch: PackedBatch, block_size: int = 128) -> BlockMask:
    """A FlexAttention mask for all heads, built from blocks alone: nothing is width x width."""
    if block_size < 1:
        raise ConfigError(f"block_size is {block_size}; it must be 1 or more.")
    width, device = batch.position_ids.shape[1], batch.position_ids.device
    # Kernels evaluate whole blocks, so columns past the width are sequences of one token.
    positions = F.pad(batch.position_ids, (0, -width % block_size))
    starts = torch.arange(positions.shape[1], device=device) - positions

    def sees(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (key >= starts[row, query])

    # Of a block's queries, the first sees farthest back and the last least far.
    by_block = starts.unflatten(1, (-1, block_size)).unsqueeze(1)
    keys = torch.arange(0, starts.shape[1], block_size, device=device)
    queries = keys[:, None]
    touched = (keys <= queries) & (keys + block_size > by_block[..., :1])
    full = (keys < queries) & (keys >= by_block[..., -1:])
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
