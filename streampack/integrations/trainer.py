"""Hugging Face's `Trainer`, fed by a `PackedLoader`: checking its loaders, and fitting them to the model."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from streampack.batch.data import with_step_counts
from streampack.config.prepare import as_names
from streampack.errors import ConfigError, MissingExtraError, require
from streampack.formats.samples.masks import FIELD_MASKS
from streampack.formats.samples.weights import WEIGHT_NAMES
from streampack.integrations._held_out import check_held_out
from streampack.integrations._model_checks import check_trainer_tokenizer, probe_for_trainer
from streampack.integrations._source_losses import SourceLosses
from streampack.loader.loader import PackedLoader, epoch_counts
from streampack.models.sequence_labels import READ_FIELDS

require("accelerate", "trainer")
require("transformers", "trainer")

from transformers import Trainer  # noqa: E402

from streampack.integrations import _arguments  # noqa: E402
from streampack.integrations._context_parallel import LoaderPlaces  # noqa: E402
from streampack.integrations._neftune import noise_hook  # noqa: E402
from streampack.integrations._resuming import LoaderEpochs, WholeCheckpoints  # noqa: E402
from streampack.integrations._saving import SavedPrompting  # noqa: E402
from streampack.integrations._trainer_passes import BATCH, NOTHING_TO_EVALUATE, MicroBatchPasses  # noqa: E402

__all__ = ["PackedTrainer"]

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
            yield {"input_ids": batch.input_ids, BATCH: batch}  # `Trainer` counts the ids


class PackedTrainer(MicroBatchPasses, LoaderEpochs, LoaderPlaces, WholeCheckpoints, SavedPrompting):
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

    neftune_hook_handle: Any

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
        self._told_fields = {"id", *FIELD_MASKS, *WEIGHT_NAMES} if fields is None else None

    def _new_losses(self, loader: PackedLoader) -> SourceLosses:
        return SourceLosses(loader.source_names if self._logs_sources else [])

    def _means(self, losses: SourceLosses, key: str) -> dict[str, float]:
        return losses.take(key, self.args.device, functools.partial(self.accelerator.reduce, reduction="sum"))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs = logs | self._means(self._train_losses, "loss")
        super().log(logs, *args, **kwargs)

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

    def _eval_datasets(self) -> list[Any]:
        given = self.eval_dataset
        return list(given.values()) if isinstance(given, dict) else [given]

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
        for each in self._eval_datasets():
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
                raise ConfigError(NOTHING_TO_EVALUATE)
            # Trainer averaged the batches' shares.
            name = kwargs.get("metric_key_prefix", "eval") + "_loss"
            output.metrics[name] *= self._eval_batches
            output.metrics.update(self._means(self._eval_losses, name))
        return output
