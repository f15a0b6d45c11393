"""The FlashAttention kernel that comes with torch, called on sequences that lie end to end.

All that relies on its private operators is in this file. They are the same from torch 2.8 to 2.14, while the
public `varlen_attn` around them takes no grouped keys in 2.11, no dropout, and has no backward pass to call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Where the sequences lie. The causal mask and the window are aligned to a sequence's last key."""

    query_bounds: Tensor  # int32
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    keys_back: int  # how many keys before its own a query sees; -1 for all


def forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    """Return the result, which has a gradient, and the float32 log-sum-exp of each head's queries.

    Tensors are [slots, heads, head size], in half precision. Their one head size is a multiple of 8.
    """
    arguments = query, key, value, *sequences[:4], dropout, True, False
    return torch.ops.aten._flash_attention_forward(*arguments, **_options(sequences, scale))[:2]


def backward(
    upstream: Tensor, given: list[Tensor], attended: Tensor, sums: Tensor, sequences: Sequences, scale: float
) -> list[Tensor]:
    """Return the gradients of the three tensors for which `forward` gave these results without dropout."""
    no_randomness = (torch.empty(size, dtype=torch.uint64, device=upstream.device) for size in (2, ()))
    arguments = upstream, *given, attended, sums, *sequences[:4], 0.0, True, *no_randomness
    return list(torch.ops.aten._flash_attention_backward(*arguments, **_options(sequences, scale)))


def _options(sequences: Sequences, scale: float) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": sequences.keys_back, "window_size_right": 0}
