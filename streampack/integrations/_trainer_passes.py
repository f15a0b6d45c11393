"""A `Trainer`'s steps in training and evaluation, with one forward pass for each micro-batch."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from streampack.batch.data import as_one_step
from streampack.batch.packed import PackedBatch
from streampack.batch.parts import next_token_labels
from streampack.batch.targets import requiring_weights
from streampack.errors import ConfigError, warn
from streampack.integrations._source_losses import SourceLosses
from streampack.integrations._trainer_loss import StepLoss
from streampack.models.attention import packed_attention
from streampack.models.backward import forward_passes
from streampack.models.sequence_labels import READ_FIELDS

BATCH = "packed_batch"  # the key of the whole batch among the inputs of a step
NOTHING_TO_EVALUATE = "eval_dataset gave no loss token. Check its loss masks and loader.tail."
_OWN_INPUTS = {"attention_mask", "labels", "position_ids"}  # no stored field takes their place


class MicroBatchPasses(StepLoss):
    """Gives `compute_loss` the inputs of one micro-batch at a time, and counts the step's tokens."""

    _labels: bool
    _probes: bool
    _eval_batches: int
    # The fields that need no warning of being unused. None once the user has chosen the fields, or reads the
    # micro-batch.
    _told_fields: set[str] | None

    @property
    def micro_batch(self) -> PackedBatch | None:
        """The micro-batch whose inputs `compute_loss` has been given; None for an ordinary eval_dataset."""
        self._told_fields = None
        return self._micro

    def _count_items(self, batch: PackedBatch) -> int:
        """Return the number of items on all ranks that the loss is a mean over."""
        return batch.global_sequences if self._scores_sequences else batch.global_loss_tokens

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        window, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = as_one_step([inputs[BATCH] for inputs in window])
        window = [inputs | {BATCH: batch} for inputs, batch in zip(window, batches, strict=True)]
        return window, torch.tensor(max(self._count_items(batches[0]) if batches else 0, 1), device=device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        passes = forward_passes(inputs[BATCH].to(self.args.device))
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
        self._check_unused_fields(inputs[BATCH])
        return sum(losses[1:], losses[0])

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if BATCH not in inputs:
            return super().prediction_step(model, inputs, *args, **kwargs)
        batch = inputs[BATCH].to(self.args.device)
        self._eval_batches += 1
        if not self._count_items(batch):
            raise ConfigError(NOTHING_TO_EVALUATE)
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

    def _attending(self, model: Any, micro: PackedBatch) -> contextlib.AbstractContextManager[Any]:
        is_packed = self._probes and not (micro.input_form.is_padded or micro.input_form.takes_parts)
        return packed_attention(model) if is_packed else contextlib.nullcontext()

    def _requiring_weights(self, micro: PackedBatch) -> contextlib.AbstractContextManager[None]:
        taker = "compute_loss_func" if self.compute_loss_func else f"{type(self).__name__}.compute_loss"
        return requiring_weights(micro, taker, self._fields)

    @contextlib.contextmanager
    def _passing(self, micro: PackedBatch) -> Iterator[dict[str, Any]]:
        """Yield the inputs of one forward pass. While it lasts, `micro` is the `micro_batch`."""
        if (self._labels and self._replaces_loss()) or self.compute_loss_func is not None:
            micro.check_labels()
        self._micro = micro
        fields = [name for name in self._fields if not (self._scores_sequences and name in READ_FIELDS)]
        try:
            # A loss function is handed the labels, and the model is not.
            yield _model_inputs(micro, fields, self._labels or self.compute_loss_func is not None)
        finally:
            self._micro = None

    def _watching(
        self, model: Any, micro: PackedBatch, losses: SourceLosses
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._scores_sequences else losses.watching(model, micro)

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

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """`Trainer` counts real tokens by summing the mask, which in packed rows has another meaning."""
        batch = inputs[BATCH]
        if batch.input_form.context_rank:  # the first rank of those that divide the rows counts them
            inputs = inputs | {"input_ids": batch.input_ids[:0]}
        tokens = batch.cu_seqlens[-1] * (batch.input_form.context_rank == 0)
        super()._track_num_input_tokens(inputs | {"attention_mask": tokens})

    def floating_point_ops(self, inputs: Any) -> int:
        parts = inputs[BATCH].input_form.context_size if BATCH in inputs else 1
        return super().floating_point_ops(inputs) // parts


def _model_inputs(batch: PackedBatch, fields: Iterable[str] = (), labels: bool = True) -> dict[str, Any]:
    """Return the inputs, without the warning about the model's own loss, which `compute_loss` weighs.

    A row's part has only shifted labels, so that no loss shifts them by itself and misses the last.
    """
    batch = batch.for_model()
    inputs = batch.model_inputs(fields, labels=False)
    if labels and batch.input_form.context_size > 1:
        return inputs | {"shift_labels": next_token_labels(batch)}
    return inputs | ({"labels": batch.labels} if labels else {})
