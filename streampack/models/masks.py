"""A batch's sequences and trees, as masks for sdpa, eager attention and FlexAttention.

Padding counts as the end of the sequence before it. Attention is causal, so no real token sees it, and
no query is left without a key. A `window` lets a query see only so many positions, its own included.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from streampack.batch.data import BatchData
from streampack.batch.tensors.spans import upload
from streampack.errors import ConfigError
from streampack.formats.samples.tree import subtree_ends

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def refuse_two_way_media(batch: BatchData, taker: str) -> None:
    """Raise an error if the batch's media need more than causal attention, which is all that `taker` has."""
    for media in batch.media:
        if media.processor.attends_both_ways:
            raise ConfigError(
                f"{taker} is causal, but in this family a {media.processor.kind.noun}'s tokens all see each "
                "other. Use model_inputs() or additive_mask."
            )


def _ends(batch: BatchData) -> torch.Tensor:
    """For each slot, the first column after it that does not see it."""
    (rows, width), runs = batch.input_ids.shape, batch.sequences.in_slot_order()
    ends = subtree_ends(runs["start"].copy(), runs["shared"].copy(), rows * width).reshape(rows, width)
    return upload(ends - np.arange(rows)[:, None] * width, batch.device)


def additive_mask(
    batch: BatchData, dtype: torch.dtype = torch.float32, window: int | None = None
) -> torch.Tensor:
    """[packs, 1, width, width]: 0 where a query may see a key, and the dtype's minimum elsewhere.

    A transformers model takes it as `attention_mask`, beside `position_ids`. It is never boolean, because
    eager attention would add a boolean mask to the scores.
    """
    if not dtype.is_floating_point:
        raise ConfigError(
            f"dtype is {dtype}, but the mask is added to attention scores. Pass the model's floating dtype."
        )
    positions = batch.position_ids
    columns = torch.arange(positions.shape[1], device=batch.device)
    hidden = (columns > columns[:, None]) | (columns[:, None] >= _ends(batch)[:, None, None])
    for media in batch.media:
        if media.processor.attends_both_ways:
            in_span = batch.input_ids == media.processor.placeholder_id
            runs = (~in_span | (positions == 0)).cumsum(1)
            hidden &= runs.where(in_span, -1)[:, None, :, None] != runs.where(in_span, -2)[:, None, None]
    if window is not None:
        hidden |= positions[:, None, :, None] >= (positions + window)[:, None, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def block_mask(batch: BatchData, block_size: int = 128, window: int | None = None) -> "BlockMask":
    """A FlexAttention mask for all heads, built from blocks alone: nothing is width x width."""
    from torch.nn.attention.flex_attention import BlockMask  # which loads the compiler

    refuse_two_way_media(batch, "The block mask")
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
