"""Preference training on packed pairs: DPO and its relatives."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from streampack.batch.form import InputForm
from streampack.batch.inputs import field_inputs
from streampack.batch.packed import PackedBatch
from streampack.errors import ConfigError, Option
from streampack.integrations.trainer import PackedTrainer  # first, since it names the extra

# isort: split
from streampack.batch.pairs import chosen_and_rejected
from streampack.integrations._preference_losses import PreferenceLoss
from streampack.integrations._reference import StoredReference, model_digest
from streampack.integrations._reference_adapter import AdapterReference, active_adapters, with_new_adapter
from streampack.integrations._reference_model import (
    borrowed_as_reference,
    copy_of,
    prepare_reference,
    release,
)
from streampack.integrations._source_losses import SourceLosses
from streampack.loader.loader import PackedLoader
from streampack.models.attention import packed_attention
from streampack.models.backward import forward_passes
from streampack.models.routers import router_loss, taking_router_logits
from streampack.models.runner import find_config
from streampack.models.scores import Scores, score_sequences

__all__ = ["PackedDPOTrainer"]

# Settings of TRL's DPOConfig that are not followed: the values that ask for nothing, and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "ld_alpha": ((None,), "Leave it out."),
    "f_divergence_type": (("reverse_kl",), "Leave it out."),
    "use_weighting": ((False,), "Leave it out."),
    "sync_ref_model": ((False,), "Leave it out."),
    "model_init_kwargs": ((None, {}), "Pass those to from_pretrained; the reference is a copy of the model."),
    "activation_offloading": ((False,), "To save memory, lower mb_spec.max_tokens_per_mb."),
    "precompute_ref_batch_size": ((None,), "Leave it out: the reference gets the loader's micro-batches."),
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
    "sft_loss": "chosen",
    "aux_loss": "pairs",
}


class PackedDPOTrainer(PackedTrainer):
    """A `PackedTrainer` for shards of pairs. A step's loss is the mean over its pairs on all ranks.

    `args` may be TRL's `DPOConfig`, whose settings stand in for the keywords that are left out.

    Args:
        ref_model: Unset, the model as it is now. One with an adapter is not copied for that.
        peft_config: A new adapter to put on the model and train.
        beta: Unset, 0.1.
        loss_type: `sigmoid` (DPO, the default), `hinge`, `ipo`, `robust`, `exo_pair`, `sft`, or `simpo`,
            which needs no reference. The losses in a list are added up, with their `loss_weights`.
        label_smoothing: The share of pairs that are labelled wrongly, for `robust` and `exo_pair`.
        simpo_gamma: The margin that SimPO asks for. Unset, 0.5.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss. Unset, the model's.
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
        peft_config: Any = None,
        beta: float | None = None,
        loss_type: str | Sequence[str] | None = None,
        loss_weights: Sequence[float] | None = None,
        label_smoothing: float | None = None,
        simpo_gamma: float | None = None,
        router_aux_loss_coef: float | None = None,
        precompute_ref_log_probs: bool | None = None,
        disable_dropout: bool | None = None,
        **keywords: Any,
    ) -> None:
        if positional and isinstance(positional[0], torch.nn.Module | None):  # TRL's order
            ref_model = ref_model if positional[0] is None else positional[0]
            positional = positional[1:]
        if not isinstance(model, torch.nn.Module) or model is ref_model:
            raise ConfigError("Pass the loaded model to train, and as ref_model a copy of it or nothing.")
        if peft_config is not None:
            model = with_new_adapter(
                model, peft_config, positional[0] if positional else keywords.get("args")
            )
        keywords.setdefault("fields", ())
        super().__init__(model, *positional, labels=False, **keywords)
        self._check_settings()
        self._loss = PreferenceLoss.of(
            self._setting("loss_type", loss_type, "sigmoid"),
            self._setting("loss_weights", loss_weights, None),
            beta=self._setting("beta", beta, 0.1),
            label_smoothing=self._setting("label_smoothing", label_smoothing, 0.0),
            simpo_gamma=self._setting("simpo_gamma", simpo_gamma, 0.5),
        )
        self._router_weight = _router_weight(
            self.model, self._setting("router_aux_loss_coef", router_aux_loss_coef, None)
        )
        if self._setting("disable_dropout", disable_dropout, True):
            for module in self.model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0
        self._sums: dict[str, dict[str, Any]] = {"train": defaultdict(float), "eval": defaultdict(float)}
        self._mode, self._tokens_seen = "train", 0
        self._chosen_tokens = torch.ones(())  # of the step, on all ranks
        self._stored: StoredReference | None = None
        self._adapter: AdapterReference | None = None
        self._reference_forms: dict[InputForm, InputForm] = {}  # by the policy's
        self.ref_model: Any = None
        precomputes = self._setting("precompute_ref_log_probs", precompute_ref_log_probs, False)
        if not self._loss.needs_reference:
            if ref_model is not None or precomputes:
                raise ConfigError("SimPO has no reference. Leave out ref_model and precompute_ref_log_probs.")
            return
        if ref_model is None:
            self._adapter = AdapterReference.of(self.model, is_new=peft_config is not None)
        if precomputes:
            self._precompute(ref_model)
        elif self._adapter is None:
            reference = copy_of(self.model) if ref_model is None else ref_model
            self.ref_model = prepare_reference(reference, self, is_given=ref_model is not None)
            self.ref_model.eval()

    def _setting(self, name: str, given: Any, default: Any) -> Any:
        return getattr(self.args, name, default) if given is None else given

    def _check_settings(self) -> None:
        for name, (neutral, instead) in _REFUSED.items():
            if (value := getattr(self.args, name, neutral[0])) not in neutral:
                raise ConfigError(f"{name} is {value!r}, which PackedDPOTrainer does not follow. {instead}")
        if self.compute_loss_func is not None or self.args.label_smoothing_factor:
            raise ConfigError(
                "The loss is chosen by loss_type. Leave out compute_loss_func and label_smoothing_factor."
            )

    def _precompute(self, ref_model: Any) -> None:
        model = self.model if ref_model is None else ref_model
        adapters = self._adapter.names if self._adapter else active_adapters(model)
        stored = StoredReference(
            model_digest(model, self.accelerator.mixed_precision, self._fields, adapters)
        )
        with contextlib.ExitStack() as stack:
            if ref_model is None:
                reference = stack.enter_context(borrowed_as_reference(model, self))
            else:
                reference = prepare_reference(model, self, is_given=True)
                stack.callback(release, reference, self)

            def score(loader: PackedLoader) -> Iterator[tuple[PackedBatch, torch.Tensor]]:
                if self._probes:
                    with taking_router_logits(reference):
                        loader.set_model(reference, check_tokenizer=False)
                for batch in loader:
                    for micro in forward_passes(batch.to(self.args.device)):
                        yield micro, self._run_reference(reference, micro, micro.input_form)

            for loader in (self.train_dataset, *self._eval_datasets()):
                if isinstance(loader, PackedLoader):
                    stored.add(loader, score)
        self._stored = stored

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = kwargs["resume_from_checkpoint"]
        if checkpoint is not None and self._adapter and self._adapter.resume(checkpoint) and self._stored:
            self._precompute(None)
        return super()._inner_training_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self._adapter and self.args.should_save:
            self._adapter.save(str(output_dir or self.args.output_dir))

    def _fit(self, loader: PackedLoader) -> None:
        if loader in self._fitted:
            return
        if not loader.feed.shape.has_groups:
            raise ConfigError(
                "The loader's shards hold no pairs. Give it records with 'chosen' and 'rejected', and "
                "write them with " + Option("prepare.side", "both") + "."
            )
        with taking_router_logits(self.model):  # the probe must see the models as the passes will
            if self.ref_model is None or not self._probes:
                super()._fit(loader)
                return
            with taking_router_logits(self.ref_model):
                self._fit_both(loader)

    def _fit_both(self, loader: PackedLoader) -> None:
        loader.set_model(self.ref_model, check_tokenizer=False)
        reference = loader.input_form
        super()._fit(loader)
        if _layout(reference) != _layout(loader.input_form):  # only padded rows suit both
            loader.set_model(self.ref_model, padded=True, check_tokenizer=False)
            reference = loader.input_form
            loader.set_model(self.model_wrapped, padded=True, check_tokenizer=False)
        self._reference_forms[loader.input_form] = reference

    def _count_items(self, batch: PackedBatch) -> int:
        return batch.global_groups

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        window, pairs = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._loss.sft_weight:  # only the answers' scores say which tokens are the chosen ones
            batches = (each for inputs in window for each in _batches_in(inputs))
            own = torch.tensor(sum(map(_count_chosen_tokens, batches)), device=device)
            self._chosen_tokens = self._sum_over_ranks(own).clamp(min=1)
        return window, pairs

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self._look_up_reference(inputs)
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._look_up_reference(inputs)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _look_up_reference(self, inputs: Any) -> None:
        if self._stored:
            for batch in _batches_in(inputs):
                self._stored.look_up(batch)

    def _sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        return self.accelerator.reduce(values, "sum") / self.get_tp_size()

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
        was_training = unwrapped.training
        with (
            torch.no_grad(),
            self._adapter.turned_on(unwrapped) if self._adapter else contextlib.nullcontext(),
        ):
            try:
                unwrapped.eval()
                is_packed = self._probes and not form.is_padded
                attention = packed_attention(model) if is_packed else contextlib.nullcontext()
                with attention, taking_router_logits(model), self.accelerator.autocast():
                    return score_sequences(model, micro, form, field_inputs(micro, self._fields))[0].logprobs
            finally:
                unwrapped.train(was_training)

    def _reference_logprobs(self, micro: PackedBatch) -> torch.Tensor:
        if self._stored:
            return self._stored.of(micro)
        if self._adapter:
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
        order = chosen_and_rejected(micro)
        reference = self._reference_logprobs(micro)[order] if self._loss.needs_reference else 0
        fields, has_router = field_inputs(micro, self._fields), bool(self._router_weight)
        with taking_router_logits(model, are_needed=has_router) as router_logits:
            scores, output = score_sequences(model, micro, micro.input_form, fields, with_metrics=True)
        scores = Scores(*(each[order] for each in scores))
        gains = scores.logprobs - reference
        losses = self._loss.of_pairs(gains, scores.tokens)
        by_source = self._train_losses if self._mode == "train" else self._eval_losses
        by_source.add_items(losses, micro, order[0])
        loss, sums = losses.sum(), self._sums[self._mode]
        self._add_sums(scores, self._loss.rewards(gains.detach(), scores.tokens), micro)
        if has_router:
            router = router_loss(model, router_logits, micro) * len(losses) if len(losses) else loss * 0
            loss = loss + self._router_weight * router
            sums["aux_loss"] += router.detach().float()
        loss = loss / num_items_in_batch
        if self._loss.sft_weight:
            cross_entropy = -scores.logprobs[0].sum()
            sums["sft_loss"] += cross_entropy.detach().float()
            if self._mode == "train":  # an evaluation adds it at its end, when it has counted the tokens
                loss = loss + self._loss.sft_weight * cross_entropy / self._chosen_tokens
        loss = loss * self._averaged_ranks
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
        metrics = self._take_metrics("eval")
        output.metrics.update({f"{prefix}_{name}": value for name, value in metrics.items()})
        if "sft_loss" in metrics:
            output.metrics[f"{prefix}_loss"] += self._loss.sft_weight * metrics["sft_loss"]
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | self._take_metrics("train") if "loss" in logs else logs, *args, **kwargs)

    def _take_metrics(self, mode: str) -> dict[str, float]:
        """Means over all ranks since they were last taken."""
        on_this_rank, self._sums[mode] = self._sums[mode], defaultdict(float)
        if not on_this_rank:
            return {}
        totals = self._sum_over_ranks(torch.stack(list(on_this_rank.values())))
        sums = dict(zip(on_this_rank, totals.tolist(), strict=True))
        if mode == "train":
            earlier = (
                entry["num_tokens"] for entry in reversed(self.state.log_history) if "num_tokens" in entry
            )
            self._tokens_seen = next(earlier, 0) + round(sums["num_tokens"])  # a resume brings the history
        means = {name: sums[name] / max(sums[over], 1) for name, over in _METRICS.items() if name in sums}
        return means | {"num_tokens": self._tokens_seen}


def _router_weight(model: Any, given: float | None) -> float:
    config = find_config(model)
    config = config and config.get_text_config()
    if hasattr(config, "output_router_logits"):
        return (getattr(config, "router_aux_loss_coef", 0.0) or 0.0) if given is None else given
    if given:
        raise ConfigError(
            f"router_aux_loss_coef is {given}, but {type(model).__name__} is no mixture of experts that "
            "returns its router logits. Leave it out."
        )
    return 0.0


def _layout(form: InputForm) -> tuple[bool, bool, bool]:
    return form.is_padded, form.takes_trees, form.one_row


def _batches_in(inputs: dict[str, Any]) -> list[PackedBatch]:
    return [each for each in inputs.values() if isinstance(each, PackedBatch)]


def _count_chosen_tokens(batch: PackedBatch) -> int:
    return int(batch.sequences.real().loss_tokens[chosen_and_rejected(batch)[0].tolist()].sum())
