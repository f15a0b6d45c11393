"""Each sequence's log-probability of its loss tokens, from logits that are computed only where they count."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from streampack.batch.form import InputForm
from streampack.batch.inputs import form_inputs
from streampack.batch.packed import PackedBatch
from streampack.formats.samples.tokens import IGNORE
from streampack.models.logprobs import own_logits, rows_at_once, sum_by_sequence, target_logprobs
from streampack.models.loss import next_token_labels
from streampack.models.runner import find_config, logits_of


class Scores(NamedTuple):
    """Sums over each real sequence's loss tokens. The last three are for metrics, and have no gradient."""

    logprobs: torch.Tensor
    tokens: torch.Tensor
    entropy: torch.Tensor
    mean_logit: torch.Tensor
    correct: torch.Tensor


def _keeps_chosen_logits(model: Any) -> bool:
    """Whether the model takes `logits_to_keep`. Wrappers, such as PEFT's and DDP, pass it on."""
    config = find_config(model)
    owners = (module for module in model.modules() if vars(module).get("config") is config)
    return config is not None and any(
        "logits_to_keep" in inspect.signature(each.forward).parameters for each in owners
    )


def score_sequences(
    model: Any, batch: PackedBatch, form: InputForm, fields: dict[str, Any], *, with_metrics: bool = False
) -> tuple[Scores, Any]:
    """The scores, and the model's output, for a batch that `for_model` has arranged."""
    targets = next_token_labels(batch)
    needed = (targets != IGNORE).any(0)
    needed[0] = True  # so that a dummy batch has a gradient too
    columns, inputs = needed.nonzero()[:, 0], form_inputs(form, batch) | fields
    if not form.extra_logits and _keeps_chosen_logits(model):
        logits = logits_of(output := model(**inputs, logits_to_keep=columns))
    else:
        logits = own_logits(logits_of(output := model(**inputs)), batch)[:, columns]
    targets = targets[:, columns].clamp(min=0)
    logprobs = target_logprobs(logits, targets)
    metrics = _token_metrics(logits, targets, logprobs) if with_metrics else [torch.zeros_like(logprobs)] * 3
    values = torch.stack([logprobs, torch.ones_like(logprobs), *metrics], 2)
    by_slot = values.new_zeros(*batch.input_ids.shape, 5).index_copy(1, columns, values)
    summed, *others = sum_by_sequence(by_slot, batch).unbind(1)
    return Scores(summed, *(each.detach() for each in others)), output


@torch.no_grad()
def _token_metrics(
    logits: torch.Tensor, targets: torch.Tensor, logprobs: torch.Tensor
) -> Iterable[torch.Tensor]:
    flat, chosen = logits.flatten(0, 1), logits.gather(2, targets[..., None])[..., 0].to(logprobs.dtype)
    totals, size, parts = (chosen - logprobs).flatten(), rows_at_once(flat), []
    for chunk, total in zip(flat.split(size), totals.split(size), strict=True):
        wide = chunk.to(total.dtype)
        expected = (wide - total[:, None]).exp_().mul_(wide).nansum(1)  # a ruled-out token gives 0 x -inf
        parts.append(torch.stack([total - expected, wide.mean(1), wide.amax(1)]))
    entropy, mean, highest = torch.cat(parts, 1).unflatten(1, targets.shape)
    return entropy, mean, (chosen >= highest).to(chosen.dtype)
