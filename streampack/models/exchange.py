"""Attention over rows that context-parallel ranks divide, by exchanging heads for tokens (Ulysses).

A rank comes with all heads of its own tokens. It attends with some heads of all tokens, and so can keep
samples apart as a single rank does.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from streampack.models.varlen import Reach, Runs, attend


class SplitRuns:
    """The runs of whole rows of this width, and the process group whose ranks divide those rows."""

    def __init__(self, runs: Runs, width: int, group: Any) -> None:
        self.runs, self.width, self.group = runs, width, group

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scale: float | None, dropout: float
    ) -> Tensor:
        """Tensors are [rows, this rank's width, heads, head size], as is the result."""
        ranks, (rows, width, heads, _) = self.group.size(), query.shape
        whole = [self._gather_tokens(each) for each in _with_divisible_heads(query, key, value, ranks)]
        attended = attend(whole[0], whole[1], whole[2], self.runs, reach, scale, dropout)
        padded = F.pad(attended.unflatten(0, (rows, -1)), (0, 0, 0, 0, 0, ranks * width - self.width))
        by_rank = _AllToAll.apply(padded.unflatten(1, (ranks, width)).transpose(0, 1), self.group)
        return by_rank.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :heads].contiguous()

    def _gather_tokens(self, tensor: Tensor) -> Tensor:
        """Return [slots of the whole rows, this rank's heads, head size]."""
        by_rank = tensor.unflatten(2, (self.group.size(), -1)).permute(2, 0, 1, 3, 4)
        rows = _AllToAll.apply(by_rank, self.group).transpose(0, 1).flatten(1, 2)
        return rows[:, : self.width].flatten(0, 1)


def _with_divisible_heads(query: Tensor, key: Tensor, value: Tensor, ranks: int) -> list[Tensor]:
    """Repeat grouped keys as little as will do, and add empty heads if the queries' do not divide."""
    heads, key_heads = query.shape[2], key.shape[2]
    spare = -heads % ranks
    if (repeats := heads // key_heads if spare else ranks // math.gcd(key_heads, ranks)) > 1:
        key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    return [F.pad(each, (0, 0, 0, spare)) if spare else each for each in (query, key, value)]


class _AllToAll(torch.autograd.Function):
    """Entry i goes to rank i, and is replaced by what comes from there. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _exchange(sent, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _exchange(gradient, ctx.group), None


def _exchange(sent: Tensor, group: Any) -> Tensor:
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous(), group=group)
    return received
