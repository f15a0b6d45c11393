"""Each token's log-probability, from logits that are never copied whole."""

import numpy as np
import torch

from streampack.batch.data import trained_tokens
from streampack.batch.form import InputForm
from streampack.batch.packed import PackedBatch
from streampack.batch.parts import input_shape, refuse_parts
from streampack.batch.targets import TrainedTokens
from streampack.batch.tensors.spans import upload
from streampack.errors import InputError
from streampack.models.chunks import Request, TokenScores, score_logits
from streampack.models.sharding import whole


def token_logprobs(logits: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """A jagged tensor that lines up with `batch.samples()["input_ids"]`, in float32 or wider.

    Entry t of a row is the log-probability of token t given the tokens before it, and entry 0 is 0. Masked
    tokens have theirs too. Gradients flow to the logits.
    """
    refuse_parts(batch, "token_logprobs")
    arranged = batch.for_model()
    tokens = list_all_tokens(arranged)
    logprobs = score_slots(logits, arranged, tokens.slots, Request(tokens.targets)).logprobs
    return by_place(logprobs, tokens, batch)


def score_slots(
    logits: torch.Tensor,
    batch: PackedBatch,
    slots: torch.Tensor,
    request: Request,
    form: InputForm | None = None,
) -> TokenScores:
    """Score the logits at these slots of a batch that `for_model` has arranged."""
    (rows, width), extra = input_shape(batch), (form or batch.input_form).extra_logits
    if logits.shape[:-1] not in ((rows, width), (rows, width + extra)):
        raise InputError(
            f"The logits have shape {list(logits.shape)}, but the batch is {[rows, width]}. Pass "
            "the logits of every position, unshifted, with the batch or micro-batch that the model was given."
        )
    return score_logits(whole(logits), request, after_prompts(slots, width, logits.shape[1] - width))


def after_prompts(slots: torch.Tensor, width: int, extra: int) -> torch.Tensor:
    """Return where the slots lie if each row starts with `extra` places of a tuned prompt."""
    return slots + (slots // width + 1) * extra if extra else slots


def list_all_tokens(batch: PackedBatch) -> TrainedTokens:
    """Return every token but each sequence's first. Those without a loss have a count of 0."""
    real = batch.sequences.real()
    slots, owners = real.token_slots(), np.repeat(np.arange(len(real)), real.length)
    later = np.flatnonzero(owners[1:] == owners[:-1]) + 1
    table = np.stack([slots[later], slots[later - 1], owners[later], later])
    own, before, sequences, places = upload(table, batch.device)
    counts = trained_tokens(batch)[places].float()
    return TrainedTokens(before, batch.input_ids.flatten()[own], sequences, places, counts)


def by_place(values: torch.Tensor, tokens: TrainedTokens, batch: PackedBatch) -> torch.Tensor:
    """Return the tokens' values in the jagged layout of `samples()`, with 0 for all other tokens."""
    flat = values.new_zeros(int(batch.sequences.real().length.sum()))
    return batch.as_jagged(flat.index_copy(0, tokens.places, values).to(batch.device))


def by_sequence(values: torch.Tensor, tokens: TrainedTokens, batch: PackedBatch) -> torch.Tensor:
    """For each real sequence, return the sum of the [tokens, ...] values of its loss tokens."""
    counted = values.where(tokens.counts.view(-1, *[1] * (values.ndim - 1)) > 0, 0)
    sums = values.new_zeros(len(batch.sequences.real()), *values.shape[1:])
    return sums.index_add(0, tokens.sequences, counted)
