"""Hugging Face's `Trainer`, fed by a `PackedLoader`: its forward passes, its loss and its evaluation."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from streampack.batch.data import as_one_step, with_step_counts
from streampack.batch.inputs import label_arguments
from streampack.batch.packed import PackedBatch
from streampack.batch.parts import next_token_labels
from streampack.batch.ranking import refuse_ranked_answers
from streampack.batch.targets import requiring_weights
from streampack.batch.weights import describe_weighting
from streampack.config.prepare import as_names
from streampack.errors import ConfigError, MissingExtraError, require, warn
from streampack.formats.samples.masks import FIELD_MASKS
from streampack.formats.samples.tokens import IGNORE
from streampack.formats.samples.weights import WEIGHT_NAMES
from streampack.integrations._held_out import check_held_out
from streampack.integrations._model_checks import check_trainer_tokenizer, probe_for_trainer
from streampack.integrations._source_losses import SourceLosses
from streampack.integrations._weighted_loss import added_share, first_output, slot_losses, weighted_share
from streampack.loader.loader import PackedLoader, epoch_counts
from streampack.models.attention import packed_attention
from streampack.models.backward import forward_passes
from streampack.models.loss import model_loss, share_of_step, sums_by_source
from streampack.models.pooling import sequence_head
from streampack.models.sequence_labels import READ_FIELDS
from streampack.models.sequence_loss import sequence_losses, share_of_sequences

require("accelerate", "trainer")
require("transformers", "trainer")

from transformers import Trainer  # noqa: E402

from streampack.integrations import _arguments  # noqa: E402
from streampack.integrations._context_parallel import LoaderPlaces  # noqa: E402
from streampack.integrations._neftune import noise_hook  # noqa: E402
from streampack.integrations._resuming import LoaderEpochs, WholeCheckpoints  # noqa: E402
from streampack.integrations._saving import SavedPrompting  # noqa: E402

__all__ = ["PackedTrainer"]

_BATCH = "packed_batch"
_NOTHING_TO_EVALUATE = "eval_dataset gave no loss token. Check its loss masks and loader.tail."
_OWN_INPUTS = {"attention_mask", "labels", "position_ids"}  # no stored field takes their place
# An override that `Trainer` never called would give wrong steps without an error.
_HOOKS = (
    "_init_training_state",
    "_inner_training_loop",
    "_issue_warnings_after_load",
    "_load_best_model",
    "_load_from_checkpoint",
    "_prepare_context_parallel_inputs",
    "_run_epoch",
    "_save",
    "_save_checkpoint",
    "_track_num_input_tokens",
    "get_resumed_dataloader",
    "loss_is_scaled_for_ga",
    "set_initial_training_values",
)


class _Inputs:
    """A loader's batches as dicts. It has no length and no `set_epoch` for `Trainer` to use.

    An evaluation `is_one_step`: its batches have the counts of all of them.
    """

    def __init__(
        self, loader: PackedLoader, before: Callable[[PackedLoader], None], *, is_one_step: bool = False
    ) -> None:
        self.loader, self._before, self._is_one_step = loader, before, is_one_step

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._before(self.loader)  # only now is the model wrapped and on its device
        counts = epoch_counts(self.loader) if self._is_one_step else None
        for batch in self.loader:
            batch = batch if counts is None else with_step_counts(batch, counts)
            yield {"input_ids": batch.input_ids, _BATCH: batch}  # `Trainer` counts the ids


def _smooth(smoother: Any, shifts: bool, *given: Any, **options: Any) -> Any:
    return smoother(*given, **options | {"shift_labels": shifts})


def _model_inputs(batch: PackedBatch, fields: Iterable[str] = (), labels: bool = True) -> dict[str, Any]:
    """The inputs, without the warning about the model's own loss: `compute_loss` weighs that rightly.

    A row's part has only shifted labels, so that no loss shifts them by itself and misses the last.
    """
    batch = batch.for_model()
    inputs = batch.model_inputs(fields, labels=False)
    if labels and batch.input_form.context_size > 1:
        return inputs | {"shift_labels": next_token_labels(batch)}
    return inputs | ({"labels": batch.labels} if labels else {})


class PackedTrainer(LoaderEpochs, LoaderPlaces, WholeCheckpoints, SavedPrompting):
    """A `Trainer` whose `train_dataset`, and optionally `eval_dataset`, is a `PackedLoader`.

    A step takes `gradient_accumulation_steps` batches, each cut by `mb_spec`, and its loss is the mean
    over all of them on all ranks. The loader follows the arguments that concern batches and
    workers. One that contradicts its config is refused. A `...ForSequenceClassification` model learns labels
    or pairs, as in `model_loss`.

    Args:
        fields: Further fields that join the `inputs` of `compute_loss`, and so reach the model.
        labels: Whether `labels` are among those inputs. Leave them out if you compute the loss yourself.
        probe: Whether to probe the model. Without that, each loader keeps the form that it has.
        check_tokenizer: Whether to compare `processing_class`, or the model's own, with that of the shards.
        allow_changes: Whether a checkpoint may be resumed under other data or settings, as in the loader.
        source_losses: Whether to log each source's loss, as `loss/NAME`. Unset, true.
    """

    label_smoother: Any
    neftune_hook_handle: Any
    _needs_own_loss = True  # of the model, unless a loss function or a subclass takes its place

    def __init__(
        self,
        *args: Any,
        fields: Iterable[str] | None = None,
        labels: bool = True,
        probe: bool = True,
        check_tokenizer: bool = True,
        allow_changes: bool | None = None,
        source_losses: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if missing := [name for name in _HOOKS if not hasattr(Trainer, name)]:
            raise MissingExtraError(
                f"This transformers has no Trainer.{missing[0]}. Install a release that Streampack's "
                "'trainer' extra allows: pip install '.[trainer]' in its checkout."
            )
        _arguments.check_collator(args[2] if len(args) > 2 else kwargs.get("data_collator"))
        super().__init__(*args, allow_changes=allow_changes, **kwargs)
        self._logs_sources = source_losses is None or source_losses
        self._train_losses = self._eval_losses = SourceLosses([])
        self._fields, self._labels = as_names(fields or ()), labels
        self._probes, self._checks_tokenizer = probe, check_tokenizer
        self._fitted: weakref.WeakSet[PackedLoader] = weakref.WeakSet()
        self._micro: PackedBatch | None = None
        # The fields that need no warning of being unused. None once the user has chosen the fields, or reads
        # the micro-batch.
        self._told_fields: set[str] | None = {"id", *FIELD_MASKS, *WEIGHT_NAMES} if fields is None else None

    @property
    def micro_batch(self) -> PackedBatch | None:
        """The micro-batch whose inputs `compute_loss` has been given; None for an ordinary eval_dataset."""
        self._told_fields = None
        return self._micro

    @property
    def _scores_sequences(self) -> bool:
        return sequence_head(self.model) is not None

    def _new_losses(self, loader: PackedLoader) -> SourceLosses:
        return SourceLosses(loader.source_names if self._logs_sources else [])

    def _watching(
        self, model: Any, micro: PackedBatch, losses: SourceLosses
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._scores_sequences else losses.watching(model, micro)

    def _means(self, losses: SourceLosses, key: str) -> dict[str, float]:
        return losses.take(key, self.args.device, functools.partial(self.accelerator.reduce, reduction="sum"))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs = logs | self._means(self._train_losses, "loss")
        super().log(logs, *args, **kwargs)

    def _replaces_loss(self) -> bool:
        return bool(self.compute_loss_func) or type(self).compute_loss is not PackedTrainer.compute_loss

    def _fit(self, loader: PackedLoader) -> None:
        """Fit a loader to the model, before its first batch."""
        if loader in self._fitted:
            return
        if self._probes:
            probe_for_trainer(loader, self.model_wrapped)
        if self._scores_sequences:
            self._check_sequence_loss()
        elif (
            self._needs_own_loss
            and not self._replaces_loss()
            and (loader.input_form.loss == "other" or not self._labels)
        ):
            cause = "has no loss over next tokens" if self._labels else "gets no labels"
            raise ConfigError(
                f"{type(self.model).__name__} {cause}. Pass a compute_loss_func that divides by "
                "num_items_in_batch, or override compute_loss."
            )
        self._fitted.add(loader)

    def _check_sequence_loss(self) -> None:
        if self.compute_loss_func is not None or self.args.label_smoothing_factor:
            raise ConfigError(
                f"{type(self.model).__name__} has one result for each sequence, so it takes neither a "
                "compute_loss_func nor a label_smoothing_factor. Override compute_loss, and call "
                "streampack.sequence_logits(model, self.micro_batch) there."
            )
        self._labels = False  # those of next tokens
        if self._told_fields is not None:
            self._told_fields.update(READ_FIELDS)

    def _check(self, loader: Any, name: str) -> None:
        """Refuse the settings under which this loader's batches would be trained on wrongly."""
        if not isinstance(loader, PackedLoader):
            raise ConfigError(f"{name} is a {type(loader).__name__}. Pass a streampack.PackedLoader.")
        if self.args.n_gpu > 1:
            raise ConfigError(
                f"This process sees {self.args.n_gpu} GPUs, and DataParallel would cut packed rows apart. "
                "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one."
            )
        self._place(loader, name)
        if loader.input_form.context_size > 1 and self.compute_loss_func is not None:
            raise ConfigError(
                "compute_loss_func would shift the labels of a row's part, and so miss the token after it. "
                "Override compute_loss, and use self.micro_batch.loss_targets() there."
            )
        if (
            loader.world_size * loader.input_form.context_size > 1
            and not self.args.average_tokens_across_devices
        ):
            raise ConfigError(
                "average_tokens_across_devices is off, but the loss is divided by the loss tokens of all "
                "ranks. Set it to True."
            )
        if self.loss_is_scaled_for_ga is False:
            raise ConfigError(
                "loss_is_scaled_for_ga is False: the loss is not divided by num_items_in_batch, so "
                "micro-batches would get wrong weights. Make compute_loss divide by it."
            )
        self._adopt_settings()
        if self._checks_tokenizer and loader not in self._fitted:
            check_trainer_tokenizer(loader, self._tokenizer_to_check(loader), self.model)

    def _check_held_out(self, evaluated: Any) -> None:
        if isinstance(evaluated, PackedLoader) and isinstance(self.train_dataset, PackedLoader):
            check_held_out(self.train_dataset.given_config, evaluated.given_config)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._fitted.clear()  # `model_init` may have made another model
        self._has_adopted = False
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled or self.get_tp_size() > 1
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            # An earlier evaluation has marked the model, and Accelerate would then not wrap it in DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        self._check(self.train_dataset, "train_dataset")
        _arguments.check_arguments(self.args, self.train_dataset)
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for each in evaluated:
            self._check_held_out(each)
        if self.is_deepspeed_enabled:
            _arguments.check_deepspeed(self.accelerator.state.deepspeed_plugin, self.train_dataset.config)
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()
            embeddings = self.accelerator.unwrap_model(self.model).get_input_embeddings()
            self.neftune_hook_handle = embeddings.register_forward_hook(noise_hook(lambda: self._micro))
        return super()._inner_training_loop(*args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        # Only now is the loader restored, and a resumed run keeps the sources that it had.
        self._train_losses = self._new_losses(self.train_dataset)
        return super()._init_training_state(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        return _Inputs(self.train_dataset, self._fit)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """`Trainer` counts real tokens by summing the mask, which in packed rows has another meaning."""
        batch = inputs[_BATCH]
        if batch.input_form.context_rank:  # the first rank of those that divide the rows counts them
            inputs = inputs | {"input_ids": batch.input_ids[:0]}
        tokens = batch.cu_seqlens[-1] * (batch.input_form.context_rank == 0)
        super()._track_num_input_tokens(inputs | {"attention_mask": tokens})

    def floating_point_ops(self, inputs: Any) -> int:
        parts = inputs[_BATCH].input_form.context_size if _BATCH in inputs else 1
        return super().floating_point_ops(inputs) // parts

    def _count_items(self, batch: PackedBatch) -> int:
        """What the loss is a mean over, on all ranks."""
        return batch.global_sequences if self._scores_sequences else batch.global_loss_tokens

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        window, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = as_one_step([inputs[_BATCH] for inputs in window])
        window = [inputs | {_BATCH: batch} for inputs, batch in zip(window, batches, strict=True)]
        return window, torch.tensor(max(self._count_items(batches[0]) if batches else 0, 1), device=device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        passes = forward_passes(inputs[_BATCH].to(self.args.device))
        self.current_gradient_accumulation_steps = 1  # `compute_loss` weighs each pass
        gradients, losses = self.accelerator.gradient_state, []
        steps_now = gradients.sync_gradients
        # Under FSDP, `no_sync` would keep whole gradients on each device.
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        always_sync = is_sharded or gradients.plugin_kwargs.get("sync_each_batch")
        for number, micro in enumerate(passes, 1):
            is_last = number == len(passes)
            gradients._set_sync_gradients(steps_now and is_last)  # or DeepSpeed would step after each pass
            with (
                self._attending(model, micro),
                contextlib.nullcontext() if is_last or always_sync else self.accelerator.no_sync(model),
                self._requiring_weights(micro),
                self._passing(micro) as micro_inputs,
                self._watching(model, micro, self._train_losses),
            ):
                losses.append(super().training_step(model, micro_inputs, num_items_in_batch))
        self._check_unused_fields(inputs[_BATCH])
        return sum(losses[1:], losses[0])

    def _attending(self, model: Any, micro: PackedBatch) -> contextlib.AbstractContextManager[Any]:
        is_packed = self._probes and not (micro.input_form.is_padded or micro.input_form.takes_parts)
        return packed_attention(model) if is_packed else contextlib.nullcontext()

    def _requiring_weights(self, micro: PackedBatch) -> contextlib.AbstractContextManager[None]:
        taker = "compute_loss_func" if self.compute_loss_func else f"{type(self).__name__}.compute_loss"
        return requiring_weights(micro, taker, self._fields)

    @contextlib.contextmanager
    def _passing(self, micro: PackedBatch) -> Iterator[dict[str, Any]]:
        """The inputs of one forward pass. While it lasts, `micro` is the `micro_batch`."""
        if (self._labels and self._replaces_loss()) or self.compute_loss_func is not None:
            micro.check_labels()
        self._micro = micro
        fields = [name for name in self._fields if not (self._scores_sequences and name in READ_FIELDS)]
        try:
            # A loss function is handed the labels, and the model is not.
            yield _model_inputs(micro, fields, self._labels or self.compute_loss_func is not None)
        finally:
            self._micro = None

    def _check_unused_fields(self, batch: PackedBatch) -> None:
        if self._told_fields is None:
            return
        if unused := [name for name in batch.field_names if name not in self._told_fields]:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT's
            if taken := sorted({*unused} & inspect.signature(base.forward).parameters.keys() - _OWN_INPUTS):
                raise ConfigError(
                    f"The samples have the fields {taken}, which {type(base).__name__} takes as inputs. Pass "
                    f"fields={taken} to give them to it, or fields=[] to train without them."
                )
            self._told_fields.update(unused)
            warn(
                f"The samples have the fields {unused}, which nothing uses. Name in fields= those that the "
                "model or compute_loss needs; fields=[] says that there are none.",
                stacklevel=2,
            )

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The micro-batch's share of the step's loss, times the ranks over which gradients are averaged."""
        if (micro := self._micro) is not None and self._scores_sequences:
            loss = self._sequence_share(model, micro) * (self.args.world_size // self.get_tp_size())
            return (loss, None) if return_outputs else loss
        if micro is not None:
            refuse_ranked_answers(micro)  # a loss function too is given only labels, and no ranks
        if micro is None or num_items_in_batch is None or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        ranks = self.args.world_size // self.get_tp_size()
        scale = ranks * max(micro.global_loss_tokens, 1) / num_items_in_batch
        # A subclass may have changed the inputs, and weights that are passed as a field are the model's job.
        is_plain = not (self._replaces_loss() or any(name in self._fields for name in WEIGHT_NAMES))
        is_plain |= not {"labels", "shift_labels"} & inputs.keys() and not micro.labels_suffice
        if is_plain and self.label_smoother is None and not return_outputs:
            return model_loss(model, micro, self._fields, probe=False) * scale
        share, outputs = self._inherited_share(model, inputs, micro.for_model(), return_outputs)
        return (share * scale, outputs) if return_outputs else share * scale

    def _sequence_share(self, model: Any, micro: PackedBatch) -> torch.Tensor:
        losses = sequence_losses(model, micro, self._fields, probe=False)
        if by_source := self._train_losses if model.training else self._eval_losses:
            counted = torch.stack([losses, torch.ones_like(losses)], 1).float()
            by_source.add(sums_by_source(counted, micro.source_ids, micro))
        return share_of_sequences(losses, micro)

    def _inherited_share(
        self, model: Any, inputs: Any, micro: PackedBatch, return_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        """The share by the base class's loss, with its label smoothing and its metrics, and its outputs.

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
                seen = stack.enter_context(first_output(model)) if needs_weights else []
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
        share = weighted_share(losses, trained)
        if micro.input_form.has_added_loss or getattr(seen[0], "aux_loss", None) is not None:
            share = share + added_share(mean, losses, micro, tokens)
        return share, outputs

    def _with_shifted_labels(self, inputs: Any, micro: PackedBatch) -> Any:
        """The inputs of a row's part for the base class, which computes no loss without `labels`."""
        if self._needs_own_loss and self.label_smoother is None:
            label_arguments(micro)  # refuses a model that would shift them again
        targets = inputs.get("shift_labels", next_token_labels(micro))
        return inputs | {"labels": targets, "shift_labels": targets}

    def _slot_losses(self, output: Any, targets: torch.Tensor, is_part: bool) -> torch.Tensor:
        """What the base class's loss is the mean of."""
        smoothing = self.label_smoother.epsilon if self.label_smoother else 0
        return slot_losses(output, targets, smoothing, is_part)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(loader, str) and isinstance(self.eval_dataset, dict):
            loader = self.eval_dataset[loader]
        if not isinstance(loader, PackedLoader):
            self._refuse_other_data("eval_dataset")
            return super().get_eval_dataloader(eval_dataset)
        self._check(loader, "eval_dataset")
        self._check_held_out(loader)
        if loader.config.loader.endless or loader is self.train_dataset:
            raise ConfigError("eval_dataset needs a loader of its own, without loader.endless.")
        if self.compute_metrics is not None:
            raise ConfigError("A packed eval_dataset gives a loss only. Leave out compute_metrics.")
        loader.set_options(**_arguments.evaluation_options(self.args))
        loader.rewind()
        return _Inputs(loader, self._fit, is_one_step=True)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, PackedLoader):
            raise ConfigError("A PackedLoader gives a loss only. Call evaluate, or give predict a dataset.")
        self._refuse_other_data("test_dataset")
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._eval_batches = 0
        if isinstance(dataloader, _Inputs):
            self._eval_losses = self._new_losses(dataloader.loader)
        output: Any = super().evaluation_loop(dataloader, *args, **kwargs)
        if isinstance(dataloader, _Inputs):
            if not self._eval_batches:
                raise ConfigError(_NOTHING_TO_EVALUATE)
            # Trainer averaged the batches' shares.
            name = kwargs.get("metric_key_prefix", "eval") + "_loss"
            output.metrics[name] *= self._eval_batches
            output.metrics.update(self._means(self._eval_losses, name))
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _BATCH not in inputs:
            return super().prediction_step(model, inputs, *args, **kwargs)
        batch = inputs[_BATCH].to(self.args.device)
        self._eval_batches += 1
        if not self._count_items(batch):
            raise ConfigError(_NOTHING_TO_EVALUATE)
        items = torch.tensor(self._count_items(batch), device=self.args.device)
        losses: list[Any] = []
        for micro in forward_passes(batch):
            with (
                self._attending(model, micro),
                torch.no_grad(),
                self.compute_loss_context_manager(),
                self._requiring_weights(micro),
                self._passing(micro) as micro_inputs,
                self._watching(model, micro, self._eval_losses),
            ):
                losses.append(self.compute_loss(model, micro_inputs, num_items_in_batch=items))
        return sum(losses), None, None
