"""Running a model for the log-probs of its tokens and of its sequences, without its full logits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from streampack.batch.form import InputForm
from streampack.batch.inputs import form_inputs
from streampack.batch.packed import PackedBatch
from streampack.batch.parts import refuse_parts
from streampack.batch.targets import list_trained_tokens
from streampack.errors import ConfigError
from streampack.models.chunks import Request
from streampack.models.fitting import batch_for, check_arguments
from streampack.models.logprobs import by_place, by_sequence, list_all_tokens
from streampack.models.passes import ScoringPass


def model_logprobs(
    model: Any,
    batch: PackedBatch,
    fields: Iterable[str] = (),
    *,
    temperature: float = 1.0,
    entropies: bool = False,
    all_tokens: bool = False,
    probe: bool = True,
) -> Any:
    """Run the model, and return each trained token's log-probability, without making the full logits.

    The result is a jagged tensor with gradients, in float32 or wider, that lines up with
    `batch.samples()["input_ids"]`. Tokens without a loss have 0.

    Args:
        fields, probe: As for `model_loss`.
        temperature: The logits are divided by it.
        entropies: Return a pair: the log-probs, and in the same layout the entropy of each prediction.
        all_tokens: Score the tokens without a loss too, as `token_logprobs` does.
    """
    check_arguments(model, batch)
    refuse_parts(batch, "model_logprobs")
    if not temperature > 0:
        raise ConfigError(f"temperature is {temperature}, but it divides the logits. Pass one above 0.")
    arranged = batch_for(model, batch, probe)
    tokens = list_all_tokens(arranged) if all_tokens else list_trained_tokens(arranged)
    request = Request(tokens.targets, 2 if entropies else 1, temperature)
    inputs = arranged.model_inputs(fields, labels=False)
    scores = ScoringPass(model, arranged, tokens).run(inputs, request).scores
    results = tuple(
        by_place(values if all_tokens else values.where(tokens.counts > 0, 0), tokens, batch)
        for values in scores
        if values is not None
    )
    return results if entropies else results[0]


class Scores(NamedTuple):
    """Sums over each real sequence's loss tokens. The last three are for metrics, and have no gradient."""

    logprobs: torch.Tensor
    tokens: torch.Tensor
    entropy: torch.Tensor
    mean_logit: torch.Tensor
    correct: torch.Tensor


def score_sequences(
    model: Any,
    batch: PackedBatch,
    form: InputForm,
    fields: dict[str, Any],
    *,
    with_metrics: bool = False,
) -> tuple[Scores, Any]:
    """The scores, and the model's output without real logits, for a batch that `for_model` has arranged."""
    refuse_parts(batch, "A sequence's log-probability")
    tokens = list_trained_tokens(batch)
    request = Request(tokens.targets, 4 if with_metrics else 1)
    result = ScoringPass(model, batch, tokens, form).run(form_inputs(form, batch) | fields, request)
    logprobs, *metrics = result.scores
    others = [torch.zeros_like(logprobs) if each is None else each.detach() for each in metrics]
    sums = by_sequence(torch.stack([torch.ones_like(logprobs), *others], 1), tokens, batch)
    return Scores(by_sequence(logprobs, tokens, batch), *sums.unbind(1)), result.output
