"""A whole step's forward and backward passes in one call, on any number of ranks."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.config.prepare import as_names
from streampack.config.schema import AUTO
from streampack.errors import ConfigError
from streampack.models.attention import packed_attention
from streampack.models.fitting import fit_batch
from streampack.models.loss import model_loss
from streampack.models.pooling import sequence_head
from streampack.models.replicas import (
    Replicas,
    copy_from_first_rank,
    find_engine,
    find_replicas,
    local_part,
    loses_offloaded_gradients,
)

_STARTED: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models whose ranks have equal weights


def backward(
    model: Any,
    batch: PackedBatch | Sequence[PackedBatch],
    fields: Iterable[str] = (),
    *,
    scaler: Any = None,
    process_group: Any = None,
    probe: bool = True,
) -> torch.Tensor:
    """Run all micro-batches, and add the gradient of the step's loss to that of each weight.

    All ranks call it together. It returns the step's loss over all of them, detached. Where no wrapper
    reduces a weight's gradient, this does, and first gives every rank the first rank's value of that weight.

    Args:
        model: A bare model, or what DDP, FSDP, `accelerator.prepare` or `deepspeed.initialize` returned.
            Under Accelerate, a DeepSpeed engine also steps here, as in `accelerator.backward`.
        batch: A whole batch, or all the micro-batches that `pack_batch` made.
        fields, probe: As for `model_loss`. Without the probe, the model also keeps its own attention.
        scaler: The `GradScaler` that will step the optimizer, such as `accelerator.scaler`.
        process_group: The data-parallel ranks of a bare model, unless they are all ranks of the job or
            the loader has a mesh.
    """
    passes, fields = _passes_of(model, batch), as_names(fields)
    first, engine = passes[0], find_engine(model)
    is_prepared = any(vars(module).get("_is_accelerate_prepared") for module in model.modules())
    if engine is not None:
        _check_engine(engine, scaler)
    elif is_prepared:
        _check_accelerator(model, scaler)
    replicas = find_replicas(model, first.context.world_size, process_group, first.input_form.mesh)
    _begin_step(model, replicas)
    # A model's first use runs passes that no wrapper should count.
    form = fit_batch(model, first).input_form if probe else None
    is_packed = form is not None and not (form.is_padded or form.takes_parts)  # parts bring their attention
    share = _share_of_step(model, first, replicas)
    # An engine that is not "managed" accumulates until its `step`, and takes no boundary.
    counts_passes = engine is not None and getattr(engine, "managed_gradient_accumulation", lambda: True)()
    total: Any = 0
    with packed_attention(model, replicas.groups) if is_packed else contextlib.nullcontext():
        for number, micro in enumerate(passes, 1):
            is_last = number == len(passes)
            if counts_passes:
                engine.set_gradient_accumulation_boundary(is_last)
            with contextlib.nullcontext() if is_last else replicas.no_sync():
                loss = model_loss(model, micro, fields, probe=probe) * share
                _run_backward(loss * replicas.divisor, engine, scaler)
            total = total + loss.detach()
    replicas.reduce_unwrapped(total.device)
    if engine is not None and is_prepared:
        engine.step()  # Accelerate's optimizer does not
    return replicas.sum(total)


def forward_passes(batch: PackedBatch) -> list[PackedBatch]:
    """Return the batches that the model is run on, which are equally many on all ranks.

    Without an `mb_spec` the rows are not joined, since their dense mask would be far larger. A model that
    takes only one row then gets as many passes as there are rows.
    """
    if batch.mb_spec.max_tokens_per_mb is not None or batch.micro_batch_count > 1:
        return batch.micro_batches()
    if batch.input_form.one_row and (rows := len(batch.input_ids)) > 1:
        spec = batch.mb_spec
        algorithm = AUTO if spec.packing_algorithm == AUTO else "kk"
        return batch.micro_batches(
            MicroBatchSpec(n_mbs=rows, packing_algorithm=algorithm, static=spec.static)
        )
    return [batch.for_model()]


def _passes_of(model: Any, batch: Any) -> list[PackedBatch]:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model is a {type(model).__name__}. Call streampack.backward(model, batch).")
    if isinstance(batch, PackedBatch):
        return forward_passes(batch)
    passes = list(batch) if isinstance(batch, list | tuple) else []
    if not passes or not all(isinstance(each, PackedBatch) for each in passes):
        raise ConfigError(
            f"batch is a {type(batch).__name__}. Pass a loader's batch, or the list of micro-batches that "
            "pack_batch returns first."
        )
    if len({(id(each.context), each.step_in_task) for each in passes}) > 1:
        raise ConfigError(
            "The batches in the list belong to different steps, and each step's loss is a mean of its own. "
            "For a larger step, raise loader.batch_size."
        )
    return passes


def _check_engine(engine: Any, scaler: Any) -> None:
    if (count := engine.gradient_accumulation_steps()) != 1:
        raise ConfigError(
            f"DeepSpeed's gradient_accumulation_steps is {count}, but one batch is one step. Set it to 1, "
            f"and make loader.batch_size {count} times as large; mb_spec bounds the memory."
        )
    if scaler is not None:
        raise ConfigError("DeepSpeed scales the loss by itself. Leave scaler out.")
    deepspeed = sys.modules["deepspeed"]
    if loses_offloaded_gradients(deepspeed, engine.zero_optimization_stage()) and engine.zero_cpu_offload():
        raise ConfigError(
            f"With offload_optimizer, DeepSpeed {deepspeed.__version__} loses the gradients of all "
            "micro-batches but the last. Install 0.19 or later."
        )


def _check_accelerator(model: nn.Module, scaler: Any) -> None:
    from accelerate.state import AcceleratorState, GradientState

    if (count := GradientState().num_steps) != 1:
        raise ConfigError(
            f"Accelerate's gradient_accumulation_steps is {count}, but one batch is one step. Set it to 1, "
            f"and make loader.batch_size {count} times as large; mb_spec bounds the memory."
        )
    has_autocast = any("_original_forward" in vars(module) for module in model.modules())
    if scaler is None and has_autocast and AcceleratorState().mixed_precision == "fp16":
        raise ConfigError("Accelerate's fp16 needs a scaled loss. Pass scaler=accelerator.scaler.")


def _begin_step(model: nn.Module, replicas: Replicas) -> None:
    if replicas.unwrapped and model not in _STARTED:
        copy_from_first_rank(replicas.unwrapped, replicas.groups)
        _STARTED.add(model)
    if replicas.divisor != replicas.size:  # gradients from before are on every rank, and are summed again
        for weight in replicas.unwrapped:
            if weight.grad is not None:
                local_part(weight.grad).mul_(replicas.divisor / replicas.size)
    torch.clear_autocast_cache()  # its copies of the weights may be from before the optimizer's last step


def _share_of_step(model: nn.Module, batch: PackedBatch, replicas: Replicas) -> torch.Tensor | float:
    """1, unless each rank made its batch alone, as in `pack_stream`, and so counted only its own tokens."""
    if batch.context.world_size * batch.input_form.context_size == replicas.size:
        return 1.0
    divisor = batch.global_sequences if sequence_head(model) else batch.loss_divisor
    return divisor / replicas.sum(torch.tensor(divisor, device=batch.device)).clamp(min=1)


def _run_backward(loss: torch.Tensor, engine: Any, scaler: Any) -> None:
    """The caller's autocast is for the forward pass alone."""
    with torch.autocast(loss.device.type, enabled=False):
        if engine is not None:
            engine.backward(loss)
        else:
            (loss if scaler is None else scaler.scale(loss)).backward()
    torch.clear_autocast_cache()  # or it would keep whole copies of weights that FSDP has sharded again
