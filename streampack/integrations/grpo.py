"""TRL's `GRPOTrainer`, with packed rollouts whose prompts are computed once."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from streampack.errors import ConfigError, require

require("trl", "grpo")

import trl  # noqa: E402
from trl import GRPOTrainer  # noqa: E402

from streampack.batch.rollout_media import content_key, rollout_processors  # noqa: E402
from streampack.integrations._regrouping import KNOWN_INPUTS, Batch, Regrouping  # noqa: E402
from streampack.integrations._rollout_passes import (  # noqa: E402
    RolloutScores,
    largest_on_ranks,
    score_rollouts,
    tie_entropies,
)
from streampack.models.attention import packed_attention  # noqa: E402
from streampack.models.runner import find_config  # noqa: E402

__all__ = ["PackedGRPOTrainer"]

_SEAM = "_get_per_token_logps_and_entropies"
# These losses are sums over answers, so it does not matter which of a step's batches holds an answer.
_SUMS_OVER_ANSWERS = ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")


class PackedGRPOTrainer(GRPOTrainer):
    """It takes `GRPOTrainer`'s arguments, and replaces only how log-probs and entropies are computed.

    Sampling, rewards, losses and metrics are TRL's own. So are the passes that packed rows cannot express,
    such as those with vLLM's candidate sets.
    """

    model: Any
    args: Any

    # This lends it TRL's signature.
    @functools.wraps(GRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _check_seam()
        self._batches_left = 0  # in this optimizer step
        self._regrouping: Regrouping | None = None
        self._known_scores: RolloutScores | None = None
        super().__init__(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._batches_left, self._regrouping = len(batches), None
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        with packed_attention(model):  # gradient checkpointing attends again in the backward pass
            loss = super().training_step(model, inputs, num_items_in_batch)
        self._batches_left -= 1
        return loss

    def _compute_loss(self, model: Any, inputs: Batch) -> Any:
        """TRL spreads a prompt's answers over a step's batches. The passes get them together again.

        Its metrics are means of its batches' means, so they come from its own batches, once all are scored.
        """
        if self.model.training and self._regrouping is None:
            self._regrouping = self._regroup_from(inputs)
        if (regrouping := self._regrouping) is None or not self.model.training:
            return super()._compute_loss(model, inputs)
        with self._without_metrics():
            loss = super()._compute_loss(model, regrouping.next_batch())
        if regrouping.is_scored:
            self._regrouping = None
            for batch, logprobs, entropies in regrouping.given_batches():
                self._known_scores = RolloutScores(logprobs, entropies, None)
                super()._compute_loss(model, batch)
        return loss

    def _regroup_from(self, inputs: Batch) -> Regrouping | None:
        """Regroup this batch with those that follow it in both the optimizer step and TRL's buffer."""
        if self._batches_left < 2 or not self._has_loss_by_answer():
            return None
        buffer: list[Batch] = self._buffered_inputs or []
        batches = buffer[self._step % self.args.steps_per_generation :]
        if len(batches) < 2 or batches[0] is not inputs:
            return None
        if not self._packs(inputs.keys() <= KNOWN_INPUTS and self._takes(inputs.get("images"))):
            return None
        return Regrouping(batches[: self._batches_left])

    def _has_loss_by_answer(self) -> bool:
        """Whether no term of the loss depends on which answers share a batch, as a subclass's own might."""
        kind = type(self)
        return (
            self.loss_type in _SUMS_OVER_ANSWERS
            and self.top_entropy_quantile >= 1
            and not (self._entropy_bonus_enabled or self.aux_loss_enabled)
            and kind.compute_loss is GRPOTrainer.compute_loss
            and all(
                getattr(kind, name) is getattr(PackedGRPOTrainer, name) for name in ("_compute_loss", _SEAM)
            )
        )

    @contextlib.contextmanager
    def _without_metrics(self) -> Iterator[None]:
        kept, self._metrics["train"] = self._metrics["train"], collections.defaultdict(list)
        try:
            yield
        finally:
            self._metrics["train"] = kept

    def _packs(self, has_plain_inputs: bool) -> bool:
        """Whether packed rows can express these settings, and the inputs of all ranks."""
        if self.args.cast_lm_head_to_fp32 or self.get_cp_size() * self.get_sp_size() > 1:
            return False
        return not largest_on_ranks(self.accelerator, not has_plain_inputs)[0]

    def _takes(self, images: Any) -> bool:
        """Whether `pack_batch` knows the model's family, if there are pictures."""
        return not any(images or ()) or bool(rollout_processors(find_config(self.model)))

    def _processed(self, images: list[Any], keys: list[int], input_ids: torch.Tensor) -> list[dict[str, Any]]:
        """Return what TRL makes of each row's pictures. Those of a prompt are processed once."""
        distinct = dict(zip(keys, images, strict=True))
        inputs = {key: self._get_image_inputs([row], input_ids[:1]) for key, row in distinct.items()}
        return [inputs[key] for key in keys]

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: torch.Tensor | None = None,
    ) -> Any:
        scores, self._known_scores = self._known_scores, None
        rollouts = input_ids, attention_mask, logits_to_keep
        if scores is None and self._packs(self._takes(images) and sampling_mask is None):
            keys = list(map(content_key, images)) if any(images or ()) else []
            scores = score_rollouts(
                model,
                self.accelerator,
                *rollouts,
                rows_at_once=batch_size,
                temperature=self.temperature,
                with_entropies=compute_entropy,
                with_router=compute_aux_loss,
                media=self._processed(images, keys, input_ids) if keys else None,
            )
            if scores and scores.entropies is not None and self.top_entropy_quantile < 1:
                tied = tie_entropies(scores.entropies, input_ids, attention_mask, keys)
                scores = scores._replace(entropies=tied)
        scores = scores or super()._get_per_token_logps_and_entropies(
            model, *rollouts, batch_size, compute_entropy, compute_aux_loss, images, sampling_mask
        )
        if self._regrouping is not None and self.model.training:
            self._regrouping.add_scores(*scores[:2])
        return scores


def _check_seam() -> None:
    """Refuse a version of TRL whose method takes other arguments than the one that replaces it."""
    theirs, ours = (getattr(kind, _SEAM, None) for kind in (GRPOTrainer, PackedGRPOTrainer))
    if theirs is None or _argument_names(theirs) != _argument_names(ours):
        raise ConfigError(
            f"PackedGRPOTrainer replaces GRPOTrainer.{_SEAM}, which is different in TRL {trl.__version__}. "
            "Run: pip install 'trl>=1.21,<1.22'"
        )


def _argument_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)
