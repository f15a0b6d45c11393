"""A batch's share of the step's loss, from a model or from its logits, and each source's part."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from streampack.batch.packed import PackedBatch
from streampack.batch.parts import next_token_labels, own_part, refuse_parts
from streampack.batch.ranking import ranked_answers_error, refuse_ranked_answers
from streampack.batch.targets import TrainedTokens, list_trained_tokens, sample_scales, token_weights
from streampack.batch.tensors.spans import upload
from streampack.errors import InputError
from streampack.formats.samples.tokens import IGNORE
from streampack.models.chunks import Request
from streampack.models.fitting import batch_for, check_arguments
from streampack.models.head import label_inputs
from streampack.models.logprobs import by_sequence, score_slots
from streampack.models.passes import ScoringPass
from streampack.models.pooling import sequence_head
from streampack.models.runner import logits_of, loss_of
from streampack.models.sequence_loss import sequence_losses, share_of_sequences
from streampack.models.sharding import whole


def sums_by_source(values: torch.Tensor, source_ids: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    sums = values.new_zeros(len(batch.global_source_loss_tokens), *values.shape[1:])
    return sums.index_add_(0, source_ids, values.detach())


@torch.no_grad()
def losses_and_tokens(logprobs: torch.Tensor, tokens: TrainedTokens, batch: PackedBatch) -> torch.Tensor:
    """[sources, 2]: the sum of the cross-entropy, and its number of tokens."""
    by_token = torch.stack([-logprobs.float(), tokens.counts], 1)
    return sums_by_source(by_sequence(by_token, tokens, batch), batch.source_ids, batch)


def loss_by_source(logits: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """For each of the loader's `source_names`, the batch's share of that source's mean loss in the step.

    The shares of all micro-batches on all ranks add up to that mean; it is 0 for a source that is absent.
    """
    batch = batch.for_model()
    tokens = list_trained_tokens(batch)
    logprobs = score_slots(logits.detach(), batch, tokens.slots, Request(tokens.targets)).logprobs
    sums = losses_and_tokens(logprobs, tokens, batch)[:, 0]
    return sums / batch.global_source_loss_tokens.clamp(min=1)


class PackedLoss(NamedTuple):
    """`loss` is this batch's share of the step's weighted loss. The others follow `batch.keys`."""

    loss: torch.Tensor
    sample_losses: torch.Tensor  # each sample's plain mean over its own loss tokens; 0 where it has none
    sample_tokens: torch.Tensor


def packed_loss(logits: torch.Tensor, batch: PackedBatch) -> PackedLoss:
    """Cross-entropy of unshifted logits, [packs, width, vocabulary], in float32 or wider.

    A step without a loss token gives 0, and gradients of 0. Of pairs and ranked answers, only the samples'
    own losses can be trained on.
    """
    refuse_parts(batch, "packed_loss")
    arranged = batch.for_model()
    tokens = list_trained_tokens(arranged)
    losses = -score_slots(logits, arranged, tokens.slots, Request(tokens.targets)).logprobs
    sums, counts = (by_sequence(values, tokens, arranged) for values in (losses, tokens.counts))
    total = (token_weights(arranged, tokens) * losses).sum()
    result = PackedLoss(total, sums / counts.clamp(min=1), counts.long())
    if result.loss.requires_grad and (error := ranked_answers_error(batch)):

        def refuse(_: torch.Tensor) -> None:
            raise error

        result.loss.register_hook(refuse)
    return result


def model_loss(
    model: Any, batch: PackedBatch, fields: Iterable[str] = (), *, probe: bool = True
) -> torch.Tensor:
    """Run the model, and return the batch's share of the step's loss, without making the full logits.

    The shares of all micro-batches on all ranks add up to that loss. A term that the model adds to its loss,
    such as a router's, is shared out as the mean is, so its weight does not depend on how a step is cut.
    Pairs and ranked answers are refused. A `...ForSequenceClassification` model learns each sequence's label
    instead, or which answer of a pair is the better, and its loss is the mean over sequences or pairs.

    Args:
        fields: Further fields to pass to the model, by name.
        probe: Whether to probe a model that the batch's loader has not seen. That is done once.
    """
    check_arguments(model, batch)
    if sequence_head(model):
        return share_of_sequences(sequence_losses(model, batch, fields, probe=probe), batch)
    refuse_ranked_answers(batch)
    batch = batch_for(model, batch, probe)
    tokens, inputs = list_trained_tokens(batch), batch.model_inputs(fields, labels=False)
    scoring = ScoringPass(model, batch, tokens)
    request = Request(tokens.targets, weights=-token_weights(batch, tokens))
    terms: torch.Tensor | None
    if scoring.needs_real_labels:
        loss, terms = _beside_own_loss(scoring, inputs, request)
    else:
        result = scoring.run(inputs, request, with_terms=True)
        loss, terms = result.weighted_sum, result.terms
    if terms is None:
        return loss
    scales = upload(sample_scales(batch).astype(np.float32), batch.device)
    return loss + share_of_step(terms.to(loss.device), (tokens.counts * scales[tokens.sequences]).sum(), 1)


def _beside_own_loss(
    scoring: ScoringPass, inputs: dict[str, Any], request: Request
) -> tuple[torch.Tensor, torch.Tensor]:
    """From full logits, the weighted loss; and what the model's own loss has beyond the cross-entropy."""
    batch, targets = scoring.batch, next_token_labels(scoring.batch).flatten()
    labels = own_part(batch, batch.labels, IGNORE)
    has_label = labels[:, 1:] != IGNORE  # the model has none for the last slot of a row's part
    count = has_label.sum().clamp(min=1)
    output = scoring.call(inputs | label_inputs(scoring.model, batch.input_form, labels, count))
    if (own := loss_of(output)) is None:
        raise InputError("The model returned no loss for its labels. Pass it to the loader as model=.")
    slots = torch.arange(len(targets), device=targets.device)
    by_slot = score_slots(logits_of(output), batch, slots, Request(targets.clamp(min=0))).logprobs
    logprobs = by_slot[scoring.tokens.slots]
    scoring.report(logprobs)
    assert request.weights is not None
    counted = by_slot.view(labels.shape)[:, :-1].where(has_label, 0)
    terms = whole(own).to(by_slot.device) + counted.sum() / count
    return (request.weights * logprobs).sum(), terms


def share_of_step(mean: torch.Tensor, tokens: torch.Tensor, step_tokens: torch.Tensor | int) -> torch.Tensor:
    """A mean over some tokens, as their part of the mean over the step. The mean of none may be NaN."""
    tokens = tokens.to(mean.device)
    wide = mean.to(torch.promote_types(mean.dtype, torch.float32))
    return wide.where(tokens > 0, 0) * tokens / step_tokens
