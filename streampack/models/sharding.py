"""What the probe must know of a model whose weights are spread over ranks."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def shard_groups(model: nn.Module) -> list[Any]:
    """Return the process groups whose ranks run each of the model's passes together. DDP has none."""
    for module in model.modules():
        if hasattr(module, "_fsdp_wrapped_module"):  # the first FSDP
            return [module.process_group]
        for weight in module.parameters(recurse=False):
            if hasattr(weight, "device_mesh"):  # FSDP2 and tensor parallelism
                return list(weight.device_mesh.get_all_groups())
            if hasattr(weight, "ds_process_group"):  # ZeRO-3
                return [weight.ds_process_group]
    return []


def on_any_rank(flag: bool, groups: Iterable[Any], device: torch.device) -> bool:
    """Return whether any rank of the groups has the flag set. All call it. `device` is the model's."""
    for group in groups:
        backend = dist.get_backend(group)
        is_offloaded = backend == "nccl" and device.type == "cpu"
        place = "cpu" if "gloo" in backend else "cuda" if is_offloaded else device
        count = torch.tensor([int(flag)], device=place)
        dist.all_reduce(count, group=group)
        flag = bool(count.item())
    return flag


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor. Under tensor parallelism, ids and logits may be distributed ones."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def reset_fsdp(model: nn.Module) -> None:
    """FSDP takes a pass that raised for unfinished, and keeps its root's weights gathered after any."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            with contextlib.suppress(AttributeError, RuntimeError):  # only a root has one, in later torch
                module.reset_iter_state()  # type: ignore[operator]
            module.reshard()  # type: ignore[operator]


def reset_zero(model: nn.Module) -> None:
    """After a pass that raised, ZeRO-3 would expect later ones to end at the same module."""
    for module in model.modules():
        optimizer: Any = vars(module).get("optimizer")  # of DeepSpeed's engine
        offload = getattr(optimizer, "parameter_offload", optimizer)  # which it is itself, for inference
        if hasattr(offload, "get_param_coordinator"):
            coordinator = offload.get_param_coordinator()
            if not coordinator.is_invalid_trace():
                coordinator._invalidate_trace()  # no public call does that
            offload.empty_partition_cache()
