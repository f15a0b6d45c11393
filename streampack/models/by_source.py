"""The loss of each source, for logs. No gradient flows through it."""

import torch

from streampack.batch.packed import PackedBatch
from streampack.models.logprobs import own_logits, sum_by_sequence, target_logprobs
from streampack.models.loss import next_token_labels


def sums_by_source(values: torch.Tensor, source_ids: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    sums = values.new_zeros(len(batch.global_source_loss_tokens), *values.shape[1:])
    return sums.index_add_(0, source_ids, values.detach())


@torch.no_grad()
def slot_logprobs(logits: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """For each slot of a batch that `for_model` has arranged, the log-probability of its target."""
    return target_logprobs(own_logits(logits, batch), next_token_labels(batch).clamp(min=0))


@torch.no_grad()
def losses_and_tokens(logprobs: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """[sources, 2]: the sum of the cross-entropy, and its number of tokens."""
    by_slot = torch.stack([-logprobs.float(), torch.ones_like(logprobs, dtype=torch.float32)], 2)
    return sums_by_source(sum_by_sequence(by_slot, batch), batch.source_ids, batch)


def loss_by_source(logits: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """For each of the loader's `source_names`, the batch's share of that source's mean loss in the step.

    The shares of all micro-batches on all ranks add up to that mean; it is 0 for a source that is absent.
    """
    batch = batch.for_model()
    sums = losses_and_tokens(slot_logprobs(logits, batch), batch)[:, 0]
    return sums / batch.global_source_loss_tokens.clamp(min=1)
