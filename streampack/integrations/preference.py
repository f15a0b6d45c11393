"""Preference training on packed pairs: DPO, IPO and SimPO."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from streampack.batch.data import sample_values
from streampack.batch.form import InputForm
from streampack.batch.inputs import field_inputs
from streampack.batch.packed import PackedBatch
from streampack.batch.sequences import unit_offsets
from streampack.batch.tensors.spans import upload
from streampack.errors import ConfigError, InputError, Option, did_you_mean
from streampack.integrations._reference import StoredReference, model_digest
from streampack.integrations._source_losses import SourceLosses
from streampack.integrations.trainer import PackedTrainer, forward_passes
from streampack.loader.loader import PackedLoader
from streampack.models.loss import sums_by_source
from streampack.models.runner import find_config
from streampack.models.scores import Scores, score_sequences

__all__ = ["PackedDPOTrainer"]

_LOSSES = ("sigmoid", "ipo", "simpo")
# Settings of TRL's DPOConfig that change the loss, and the values with which they do not.
_NOT_FOLLOWED = {
    "label_smoothing": (0,),
    "ld_alpha": (None,),
    "f_divergence_type": ("reverse_kl",),
    "use_weighting": (False,),
    "sync_ref_model": (False,),
    "loss_weights": (None, [1.0]),
}
# Each metric is the first of these sums divided by the second.
_METRICS = {
    "rewards/chosen": "pairs",
    "rewards/rejected": "pairs",
    "rewards/accuracies": "pairs",
    "rewards/margins": "pairs",
    "logps/chosen": "pairs",
    "logps/rejected": "pairs",
    "entropy": "tokens",
    "logits/chosen": "chosen",
    "logits/rejected": "rejected",
    "mean_token_accuracy": "chosen",
}


class PackedDPOTrainer(PackedTrainer):
    """A `PackedTrainer` for shards of pairs. A step's loss is the mean over its pairs on all ranks.

    `args` may be TRL's `DPOConfig`, whose settings stand in for the keywords that are left out.

    Args:
        ref_model: Unset, a model with an adapter is its own reference with that off, and any other is copied.
        beta: Unset, 0.1.
        loss_type: `sigmoid` (DPO, the default), `ipo`, or `simpo`, which needs no reference.
        simpo_gamma: The margin that SimPO asks for. Unset, 0.5.
        precompute_ref_log_probs: Run the reference once now, store its results beside the shards, and keep
            no reference model.
        disable_dropout: Unset, true.
    """

    model: Any
    _needs_own_loss = False

    def __init__(
        self,
        model: Any = None,
        *positional: Any,
        ref_model: Any = None,
        beta: float | None = None,
        loss_type: str | None = None,
        simpo_gamma: float | None = None,
        precompute_ref_log_probs: bool | None = None,
        disable_dropout: bool | None = None,
        **keywords: Any,
    ) -> None:
        if positional and (positional[0] is None or isinstance(positional[0], torch.nn.Module)):
            ref_model, positional = positional[0], positional[1:]  # TRL's order
        if model is None or model is ref_model:
            raise ConfigError("Pass the model to train, and as ref_model a copy of it or nothing.")
        keywords.setdefault("fields", ())
        super().__init__(model, *positional, labels=False, **keywords)
        self.beta = self._setting("beta", beta, 0.1)
        self.simpo_gamma = self._setting("simpo_gamma", simpo_gamma, 0.5)
        self.loss_type = _one_loss(self._setting("loss_type", loss_type, "sigmoid"))
        self._check_settings()
        if self._setting("disable_dropout", disable_dropout, True):
            for module in self.model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0
        self._sums: dict[str, dict[str, Any]] = {"train": defaultdict(float), "eval": defaultdict(float)}
        self._mode, self._tokens_seen = "train", 0
        self._stored: StoredReference | None = None
        self._reference_forms: dict[InputForm, InputForm] = {}  # by the policy's
        self.ref_model = ref_model
        if self.loss_type == "simpo":
            if ref_model is not None:
                raise ConfigError("SimPO has no reference. Leave ref_model out.")
            return
        precomputes = self._setting("precompute_ref_log_probs", precompute_ref_log_probs, False)
        if ref_model is None and not precomputes and not hasattr(self.model, "disable_adapter"):
            self.ref_model = copy.deepcopy(self.model)
        if self.ref_model is not None:
            self.ref_model = self.ref_model.to(self.args.device).eval()
        if precomputes:
            self._precompute()

    def _setting(self, name: str, given: Any, default: Any) -> Any:
        return getattr(self.args, name, default) if given is None else given

    def _check_settings(self) -> None:
        for name, neutral in _NOT_FOLLOWED.items():
            if (value := getattr(self.args, name, neutral[0])) not in neutral:
                raise ConfigError(
                    f"{name} is {value!r}, which PackedDPOTrainer does not follow. Leave it out."
                )
        if not self.beta > 0:
            raise ConfigError(f"beta is {self.beta}, and must be above 0.")
        if self.compute_loss_func is not None or self.args.label_smoothing_factor:
            raise ConfigError(
                "The loss is chosen by loss_type. Leave out compute_loss_func and label_smoothing_factor."
            )

    def _precompute(self) -> None:
        reference = self.model.to(self.args.device) if self.ref_model is None else self.ref_model

        def score(loader: PackedLoader) -> Iterator[tuple[PackedBatch, torch.Tensor]]:
            if self._probes:
                loader.set_model(reference)
            for batch in loader:
                for micro in forward_passes(batch.to(self.args.device)):
                    yield micro, self._run_reference(reference, micro, micro.input_form)

        precision, is_given = self.accelerator.mixed_precision, self.ref_model is not None
        self._stored = StoredReference(
            model_digest(reference, precision, self._fields, with_adapter=is_given)
        )
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for loader in (self.train_dataset, *evaluated):
            if isinstance(loader, PackedLoader):
                self._stored.add(loader, score)
        self.ref_model = None

    def _fit(self, loader: PackedLoader) -> None:
        if loader in self._fitted:
            return
        if not loader.feed.shape.has_groups:
            raise ConfigError(
                "The loader's shards hold no pairs. Give it records with 'chosen' and 'rejected', and "
                "write them with " + Option("prepare.side", "both") + "."
            )
        if self.ref_model is None or not self._probes:
            super()._fit(loader)
            return
        loader.set_model(self.ref_model)
        reference = loader.input_form
        super()._fit(loader)
        if _layout(reference) != _layout(loader.input_form):
            loader.set_model(self.ref_model, padded=True)  # the only rows that both can take
            reference = loader.input_form
            loader.set_model(self.model_wrapped, padded=True)
        self._reference_forms[loader.input_form] = reference

    def _count_items(self, batch: PackedBatch) -> int:
        return batch.global_groups

    @contextlib.contextmanager
    def _passing(self, micro: PackedBatch) -> Iterator[dict[str, Any]]:
        self._micro = micro
        try:
            yield {"input_ids": micro.input_ids}  # `compute_loss` builds the rest, for each model
        finally:
            self._micro = None

    def _watching(
        self, model: Any, micro: PackedBatch, losses: SourceLosses
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # `compute_loss` adds the pairs' own losses

    def _run_reference(self, model: Any, micro: PackedBatch, form: InputForm) -> torch.Tensor:
        unwrapped = self.accelerator.unwrap_model(model)
        has_adapter = self.ref_model is None and hasattr(unwrapped, "disable_adapter")
        was_training = unwrapped.training
        with torch.no_grad(), unwrapped.disable_adapter() if has_adapter else contextlib.nullcontext():
            try:
                unwrapped.eval()
                with self.accelerator.autocast():
                    return score_sequences(model, micro, form, field_inputs(micro, self._fields))[0].logprobs
            finally:
                unwrapped.train(was_training)

    def _reference_logprobs(self, micro: PackedBatch) -> torch.Tensor:
        if self._stored:
            return self._stored.of(micro)
        if self.ref_model is None:
            return self._run_reference(self.model_wrapped, micro, micro.input_form)
        return self._run_reference(
            self.ref_model, micro, self._reference_forms.get(micro.input_form, micro.input_form)
        )

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The micro-batch's share of the step's mean over pairs."""
        if (micro := self._micro) is None:
            raise ConfigError("PackedDPOTrainer takes its pairs from a PackedLoader, also for evaluation.")
        order = _chosen_and_rejected(micro)
        reference = None if self.loss_type == "simpo" else self._reference_logprobs(micro)[order]
        scores, output = score_sequences(
            model, micro, micro.input_form, field_inputs(micro, self._fields), with_metrics=True
        )
        scores = Scores(*(each[order] for each in scores))
        gains = scores.logprobs if reference is None else scores.logprobs - reference
        per_token = gains / scores.tokens.clamp(min=1)
        rewards = self.beta * (per_token if reference is None else gains)
        if self.loss_type == "ipo":
            losses = (per_token[0] - per_token[1] - 1 / (2 * self.beta)).square()
        else:
            losses = -F.logsigmoid(rewards[0] - rewards[1] - (self.simpo_gamma if reference is None else 0))
        loss = losses.sum()
        if by_source := self._train_losses if self._mode == "train" else self._eval_losses:
            counted = torch.stack([losses, torch.ones_like(losses)], 1).float()
            by_source.add(sums_by_source(counted, micro.source_ids[order[0]], micro))
        if isinstance(router := getattr(output, "aux_loss", None), torch.Tensor):
            weight = getattr(find_config(model).get_text_config(), "router_aux_loss_coef", 0)
            loss = loss + router * weight * len(losses)
        self._add_sums(scores, rewards.detach(), micro)
        loss = loss / num_items_in_batch * (self.args.world_size // self.get_tp_size())
        return (loss, output) if return_outputs else loss

    def _add_sums(self, scores: Scores, rewards: torch.Tensor, micro: PackedBatch) -> None:
        logprobs, tokens = scores.logprobs.detach(), scores.tokens
        terms = {
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/accuracies": rewards[0] > rewards[1],
            "rewards/margins": rewards[0] - rewards[1],
            "logps/chosen": logprobs[0],
            "logps/rejected": logprobs[1],
            "entropy": scores.entropy,
            "logits/chosen": scores.mean_logit[0],
            "logits/rejected": scores.mean_logit[1],
            "mean_token_accuracy": scores.correct[0],
            "pairs": torch.ones_like(tokens[0]),
            "tokens": tokens,
            "chosen": tokens[0],
            "rejected": tokens[1],
            "num_tokens": micro.cu_seqlens.new_full((1,), int(micro.sequences.length.sum())),
        }
        for name, values in terms.items():
            self._sums[self._mode][name] += values.sum().float()

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._mode = "eval"
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._mode = "train"
        prefix = kwargs.get("metric_key_prefix", "eval")
        output.metrics.update(
            {f"{prefix}_{name}": value for name, value in self._take_metrics("eval").items()}
        )
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | self._take_metrics("train") if "loss" in logs else logs, *args, **kwargs)

    def _take_metrics(self, mode: str) -> dict[str, float]:
        """Means over all ranks since they were last taken."""
        on_this_rank, self._sums[mode] = self._sums[mode], defaultdict(float)
        if not on_this_rank:
            return {}
        totals = self.accelerator.reduce(torch.stack(list(on_this_rank.values())), "sum") / self.get_tp_size()
        sums = dict(zip(on_this_rank, totals.tolist(), strict=True))
        if mode == "train":
            earlier = (
                entry["num_tokens"] for entry in reversed(self.state.log_history) if "num_tokens" in entry
            )
            self._tokens_seen = next(earlier, 0) + round(sums["num_tokens"])  # a resume brings the history
        return {name: sums[name] / max(sums[over], 1) for name, over in _METRICS.items()} | {
            "num_tokens": self._tokens_seen
        }


def _one_loss(given: Any) -> str:
    names = [given] if isinstance(given, str) else list(given)
    if len(names) != 1 or names[0] not in _LOSSES:
        hint = did_you_mean(str(names[0]), _LOSSES) if len(names) == 1 else ""
        raise ConfigError(f"loss_type is {given!r}.{hint} Choose one of {', '.join(_LOSSES)}.")
    return names[0]


def _layout(form: InputForm) -> tuple[bool, bool, bool]:
    return form.is_padded, form.takes_trees, form.one_row


def _chosen_and_rejected(micro: PackedBatch) -> torch.Tensor:
    """[2, pairs]: rows of `samples()`. The first of a pair is chosen, unless its score is worse."""
    offsets = unit_offsets(micro.sequences.real().group)
    if (odd := np.diff(offsets) != 2).any():
        at = int(odd.argmax())
        raise InputError(
            f"Sample {micro.keys[offsets[at]]!r} has {offsets[at + 1] - offsets[at]} sequences, and "
            "preference training takes pairs. Write only pairs, with " + Option("prepare.side", "both") + "."
        )
    records = sample_values(micro)
    scores = np.array(
        [-each["rank"] if "rank" in each else each.get("reward", each.get("score", 0)) for each in records]
    )
    is_second = (scores[1::2] > scores[::2]).astype(np.int64)
    return upload(np.stack([offsets[:-1] + is_second, offsets[:-1] + 1 - is_second]), micro.device)
