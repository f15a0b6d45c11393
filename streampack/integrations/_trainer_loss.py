"""A `Trainer`'s loss for one micro-batch, as that micro-batch's share of the whole step's loss."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Trainer

from streampack.batch.inputs import label_arguments
from streampack.batch.packed import PackedBatch
from streampack.batch.parts import next_token_labels
from streampack.batch.ranking import refuse_ranked_answers
from streampack.batch.targets import loss_targets
from streampack.batch.weights import describe_weighting
from streampack.errors import ConfigError
from streampack.formats.samples.tokens import IGNORE
from streampack.formats.samples.weights import WEIGHT_NAMES
from streampack.integrations._source_losses import SourceLosses
from streampack.models.loss import model_loss, share_of_step
from streampack.models.pooling import sequence_head
from streampack.models.runner import logits_of
from streampack.models.sequence_loss import sequence_losses, share_of_sequences


class StepLoss(Trainer):
    """Uses `model_loss` where it can. Otherwise it takes the base class's mean, and weighs that anew."""

    label_smoother: Any
    _needs_own_loss = True  # of the model, unless a loss function or a subclass takes its place
    _micro: PackedBatch | None = None  # while its forward pass lasts
    _fields: tuple[str, ...]
    _train_losses: SourceLosses
    _eval_losses: SourceLosses

    @property
    def _averaged_ranks(self) -> int:
        return int(self.args.world_size // self.get_tp_size())

    @property
    def _scores_sequences(self) -> bool:
        return sequence_head(self.model) is not None

    def _replaces_loss(self) -> bool:
        return bool(self.compute_loss_func) or type(self).compute_loss is not StepLoss.compute_loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the micro-batch's share of the step's loss, times the ranks that average gradients."""
        if (micro := self._micro) is not None and self._scores_sequences:
            loss = self._sequence_share(model, micro) * self._averaged_ranks
            return (loss, None) if return_outputs else loss
        if micro is not None:
            refuse_ranked_answers(micro)  # a loss function too is given only labels, and no ranks
        if micro is None or num_items_in_batch is None or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        scale = self._averaged_ranks * max(micro.global_loss_tokens, 1) / num_items_in_batch
        # A subclass may have changed the inputs, and weights that are passed as a field are the model's job.
        is_plain = not (self._replaces_loss() or any(name in self._fields for name in WEIGHT_NAMES))
        is_plain |= not {"labels", "shift_labels"} & inputs.keys() and not micro.labels_suffice
        if is_plain and self.label_smoother is None and not return_outputs:
            return model_loss(model, micro, self._fields, probe=False) * scale
        share, outputs = self._inherited_share(model, inputs, micro.for_model(), return_outputs)
        return (share * scale, outputs) if return_outputs else share * scale

    def _sequence_share(self, model: Any, micro: PackedBatch) -> torch.Tensor:
        losses = sequence_losses(model, micro, self._fields, probe=False)
        (self._train_losses if model.training else self._eval_losses).add_items(losses, micro)
        return share_of_sequences(losses, micro)

    def _inherited_share(
        self, model: Any, inputs: Any, micro: PackedBatch, return_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        """Return the share by the base class's loss, with its smoothing and its metrics, and its outputs.

        That loss is the micro-batch's own mean. A term that the model adds to it, such as a router's, so has
        one weight in any cut.
        """
        if is_split := micro.input_form.context_size > 1:
            inputs = self._with_shifted_labels(inputs, micro)
            targets, trained = inputs["labels"], micro
        else:
            labels = inputs.get("labels", micro.labels)
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
            trained = micro if micro.is_tree else dataclasses.replace(micro, labels=labels)
        tokens = (targets != IGNORE).sum()
        across_devices, smoother = self.args.average_tokens_across_devices, self.label_smoother
        # `Trainer` shifts the labels only for the classes that it knows as causal language models.
        self.label_smoother = smoother and functools.partial(_smooth, smoother, not is_split)
        self.args.average_tokens_across_devices = False  # or `Trainer` would multiply by the ranks too
        needs_weights = not micro.labels_suffice or describe_weighting(micro, self._fields)
        try:
            with contextlib.ExitStack() as stack:
                seen = stack.enter_context(_first_output(model)) if needs_weights else []
                result: Any = super().compute_loss(model, inputs, return_outputs, tokens.clamp(min=1))
        finally:
            self.args.average_tokens_across_devices, self.label_smoother = across_devices, smoother
        mean, outputs = result if return_outputs else (result, None)
        if not needs_weights:
            return share_of_step(mean, tokens, max(micro.global_loss_tokens, 1)), outputs
        if passed := [name for name in WEIGHT_NAMES if name in self._fields]:
            raise ConfigError(
                f"fields hands {passed[0]!r} to your own loss, and the trainer's, which this batch needs, "
                "would apply it again. Take it out of fields."
            )
        losses = self._slot_losses(seen[0], targets, is_split)
        share = _weighted_share(losses, trained)
        if micro.input_form.has_added_loss or getattr(seen[0], "aux_loss", None) is not None:
            share = share + _added_share(mean, losses, micro, tokens)
        return share, outputs

    def _with_shifted_labels(self, inputs: Any, micro: PackedBatch) -> Any:
        """Return the inputs of a row's part for the base class, which computes no loss without `labels`."""
        if self._needs_own_loss and self.label_smoother is None:
            label_arguments(micro)  # refuses a model that would shift them again
        targets = inputs.get("shift_labels", next_token_labels(micro))
        return inputs | {"labels": targets, "shift_labels": targets}

    def _slot_losses(self, output: Any, targets: torch.Tensor, is_part: bool) -> torch.Tensor:
        """Return what the base class's loss is the mean of: each slot's loss, or 0 where it has no target.

        TRL's head leaves out a row's last slot, unless it has the shifted labels of a row's part.
        """
        width, fused = targets.shape[1], getattr(output, "log_probs", None)
        if isinstance(fused, torch.Tensor):  # TRL's head makes no logits
            return -F.pad(fused.float(), (0, 0 if is_part else 1))[:, -width:]
        logits = logits_of(output)[:, -width:].flatten(0, 1).float()  # without a tuned prompt's
        flat = targets.flatten().to(logits.device)
        smoothing = self.label_smoother.epsilon if self.label_smoother else 0
        return F.cross_entropy(logits, flat, reduction="none", label_smoothing=smoothing).view(targets.shape)


def _smooth(smoother: Any, shifts: bool, *given: Any, **options: Any) -> Any:
    return smoother(*given, **options | {"shift_labels": shifts})


@contextlib.contextmanager
def _first_output(model: torch.nn.Module) -> Iterator[list[Any]]:
    """Yield a list that gains the model's first output. A trainer may run it again for its metrics."""
    outputs: list[Any] = []

    def take(_: Any, __: Any, output: Any) -> None:
        outputs.extend(() if outputs else [output])

    with model.register_forward_hook(take):
        yield outputs


def _weighted_share(losses: torch.Tensor, micro: PackedBatch) -> torch.Tensor:
    """Return the micro-batch's share of the step's loss, from each slot's."""
    slots, _, weights = loss_targets(micro)
    return (losses.flatten().to(slots.device)[slots] * weights).sum()


def _added_share(
    mean: torch.Tensor, losses: torch.Tensor, micro: PackedBatch, tokens: torch.Tensor
) -> torch.Tensor:
    """Return the share of what the trainer's `mean` has beyond these `losses`, such as a router's term."""
    tokens = tokens.to(losses.device)
    return share_of_step(mean - losses.sum() / tokens.clamp(min=1), tokens, max(micro.global_loss_tokens, 1))
