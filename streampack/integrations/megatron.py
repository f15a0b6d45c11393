"""Megatron-LM's data loader, and a batch as one row for megatron-core. Importing this needs no Megatron."""

from typing import Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.batch.layouts import Layout, context_part, whole_rows
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.spans import upload
from streampack.batch.weights import describe_weighting
from streampack.errors import ConfigError
from streampack.formats.samples.tokens import IGNORE
from streampack.integrations._megatron_iterator import PackedIterator

__all__ = ["PackedIterator", "megatron_inputs", "packed_seq_params"]


def packed_seq_params(
    batch: PackedBatch, cp_size: int = 1, *, pad_between_seqs: bool = False, layout: Layout = "zigzag_sample"
) -> dict[str, Any]:
    """Keyword arguments for Megatron's `PackedSeqParams`. On every rank, they describe the whole row.

    By default padding is part of its sample. With `pad_between_seqs`, `cu_seqlens_q` and `cu_seqlens_kv`
    sum real lengths, for kernels that skip padding.
    """
    whole = whole_rows(batch, cp_size, layout)
    padded, slots = whole.cu_seqlens, int(whole.sizes.sum())
    bounds, tokens = padded, slots
    if pad_between_seqs:
        ends = offsets_of(np.minimum(batch.sequences.length, whole.kept))
        ends = np.pad(ends, (0, len(padded) - len(ends)), "edge")
        bounds, tokens = upload(ends.astype(np.int32), batch.device), int(ends[-1])
    params = {
        "qkv_format": "thd",
        "cu_seqlens_q": bounds,
        "cu_seqlens_kv": bounds,
        "cu_seqlens_q_padded": padded,
        "cu_seqlens_kv_padded": padded,
        "max_seqlen_q": whole.max_seqlen,
        "max_seqlen_kv": whole.max_seqlen,
        "total_tokens": slots,
    }
    return params | {"pad_between_seqs": tokens < slots} if pad_between_seqs else params


def megatron_inputs(
    batch: PackedBatch,
    cp_rank: int = 0,
    cp_size: int = 1,
    *,
    weights: bool = False,
    layout: Layout = "zigzag_sample",
) -> dict[str, torch.Tensor]:
    """This rank's `input_ids`, `position_ids`, `labels`, `loss_mask` and further fields, each one row.

    Labels are shifted before the split, and are 0 where `loss_mask` is. The split is that of
    `context_part`, so wrapped rows of L + 1 tokens that overlap give L inputs.

    With `weights`, there are also `loss_weights`, which are divided by the step's total already: the sum of
    their products with the tokens' losses is this rank's share of the step's loss.
    """
    part = context_part(batch, cp_rank, cp_size, layout=layout)
    tensors = part.fields | {
        "input_ids": part.input_ids,
        "position_ids": part.position_ids,
        "labels": part.targets.clamp(min=0),
        "loss_mask": (part.targets != IGNORE).float(),
    }
    if weights:
        tensors["loss_weights"] = part.weights
    else:
        _refuse_weights(batch)
    return {name: tensor.flatten(0, 1).unsqueeze(0) for name, tensor in tensors.items()}


def _refuse_weights(batch: PackedBatch) -> None:
    """Megatron divides by the sum of `loss_mask`, so weights in that would be divided away."""
    if weighting := describe_weighting(batch):
        raise ConfigError(
            f"{weighting}, which loss_mask cannot carry. Pass weights=True, and make the loss "
            "(losses * inputs['loss_weights']).sum()."
        )
