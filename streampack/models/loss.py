"""The loss of every sample in a packed batch, from one pass over its logits."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from streampack.batch.packed import PackedBatch
from streampack.errors import InputError
from streampack.microbatch.tensors.selection import upload
from streampack.sample.tokens import IGNORE


class PackedLoss(NamedTuple):
    """`loss` is this batch's share of the step's mean over tokens. The others follow `batch.keys`."""

    loss: torch.Tensor
    sample_losses: torch.Tensor  # each sample's mean over its own loss tokens; 0 where it has none
    sample_tokens: torch.Tensor


def next_token_labels(batch: PackedBatch) -> torch.Tensor:
    """Each position's target. A sample's first label is masked, so none comes from the next sample."""
    return batch.labels.roll(-1, 1)


def packed_loss(logits: torch.Tensor, batch: PackedBatch) -> PackedLoss:
    """Cross-entropy of unshifted logits, [packs, width, vocabulary], in float32 or wider.

    A step without a loss token gives 0, and gradients of 0.
    """
    if logits.shape[:-1] != batch.labels.shape:
        raise InputError(
            f"The logits have shape {list(logits.shape)}, but the batch is {list(batch.labels.shape)}. Pass "
            "the logits of every position, unshifted, with the batch or micro-batch that the model was given."
        )
    targets = next_token_labels(batch).flatten()
    scores = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(scores, targets, ignore_index=IGNORE, reduction="none")
    sizes = batch.cu_seqlens_padded.diff()
    owners = torch.repeat_interleave(sizes, output_size=len(targets))
    real = upload(np.flatnonzero(batch.sequences.is_real), batch.device)
    sums, tokens = (
        values.new_zeros(len(sizes)).index_add(0, owners, values)[real]
        for values in (losses, (targets != IGNORE).long())
    )
    return PackedLoss(losses.sum() / max(batch.global_loss_tokens, 1), sums / tokens.clamp(min=1), tokens)
