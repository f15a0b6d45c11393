"""A trainer's own loss, which is a plain mean over labels, taken again with a batch's weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from streampack.batch.packed import PackedBatch
from streampack.batch.targets import loss_targets
from streampack.models.loss import share_of_step
from streampack.models.runner import logits_of


@contextlib.contextmanager
def first_output(model: torch.nn.Module) -> Iterator[list[Any]]:
    """Yield a list that gains the model's first output. A trainer may run it again for its metrics."""
    outputs: list[Any] = []

    def take(_: Any, __: Any, output: Any) -> None:
        outputs.extend(() if outputs else [output])

    with model.register_forward_hook(take):
        yield outputs


def slot_losses(output: Any, targets: torch.Tensor, smoothing: float, is_part: bool) -> torch.Tensor:
    """Return each slot's cross-entropy for its target, or 0 where there is none.

    TRL's head leaves out a row's last slot, unless it has the shifted labels of a row's part.
    """
    width, fused = targets.shape[1], getattr(output, "log_probs", None)
    if isinstance(fused, torch.Tensor):  # TRL's head makes no logits
        return -F.pad(fused.float(), (0, 0 if is_part else 1))[:, -width:]
    logits = logits_of(output)[:, -width:].flatten(0, 1).float()  # without a tuned prompt's
    flat = targets.flatten().to(logits.device)
    return F.cross_entropy(logits, flat, reduction="none", label_smoothing=smoothing).view(targets.shape)


def weighted_share(losses: torch.Tensor, micro: PackedBatch) -> torch.Tensor:
    """Return the micro-batch's share of the step's loss, from its `slot_losses`."""
    slots, _, weights = loss_targets(micro)
    return (losses.flatten().to(slots.device)[slots] * weights).sum()


def added_share(
    mean: torch.Tensor, losses: torch.Tensor, micro: PackedBatch, tokens: torch.Tensor
) -> torch.Tensor:
    """Return the share of what the trainer's `mean` has beyond the `slot_losses`, such as a router's term."""
    tokens = tokens.to(losses.device)
    return share_of_step(mean - losses.sum() / tokens.clamp(min=1), tokens, max(micro.global_loss_tokens, 1))
