"""A mixture of experts' router logits, and their load-balancing loss.

Such a model computes that loss around its backbone, and there takes any `attention_mask` for one of padding.
So our masks are handed to the backbone alone, or the router logits are taken from it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from streampack.batch.data import by_token
from streampack.batch.packed import PackedBatch
from streampack.models.runner import find_config, stock_model, text_setting

BACKBONE_MASK = "backbone_attention_mask"  # the keyword for a mask that only the backbone is to see


def routed_backbone(model: nn.Module) -> nn.Module | None:
    """Return the part that gives the router logits, or None if the model is no mixture of experts."""
    if text_setting(find_config(model), "output_router_logits") is None:
        return None
    return None if (stock := stock_model(model)) is None else stock.base_model


def masked_backbone(model: nn.Module) -> nn.Module | None:
    """Return the part that alone may see our masks, or None if the whole model may."""
    if getattr(find_config(model), "model_type", None) == "qwen2_audio":  # its loss picks tokens by the mask
        owner = next((each for each in model.modules() if hasattr(each, "language_model")), None)
        return None if owner is None else owner.get_submodule("language_model")
    return routed_backbone(model)


@contextlib.contextmanager
def masking_backbone(model: nn.Module) -> Iterator[None]:
    """Within it, the argument `BACKBONE_MASK` becomes the mask of the model's `masked_backbone`."""
    with contextlib.ExitStack() as stack:
        if (backbone := masked_backbone(model)) is not None:
            stack.enter_context(backbone.register_forward_pre_hook(_rename_mask, with_kwargs=True))
        yield


def keep_masking_backbone(model: nn.Module) -> None:
    """As `masking_backbone`, for as long as the model lives."""
    backbone = masked_backbone(model)
    if backbone is not None and _rename_mask not in backbone._forward_pre_hooks.values():
        backbone.register_forward_pre_hook(_rename_mask, with_kwargs=True)


def _rename_mask(_: nn.Module, arguments: Any, inputs: dict[str, Any]) -> Any:
    if BACKBONE_MASK not in inputs:
        return None
    others = {name: value for name, value in inputs.items() if name != BACKBONE_MASK}
    return arguments, others | {"attention_mask": inputs[BACKBONE_MASK]}


@contextlib.contextmanager
def taking_router_logits(model: nn.Module, *, are_needed: bool = False) -> Iterator[list[torch.Tensor]]:
    """Within it, the model computes no router's loss, whatever its config says, and so can take trees.

    If they are needed, the list that it yields holds the router logits of the latest pass.
    """
    taken: list[torch.Tensor] = []

    def ask(_: nn.Module, arguments: Any, inputs: dict[str, Any]) -> Any:
        return arguments, inputs | {"output_router_logits": are_needed}

    def take(_: nn.Module, __: Any, output: Any) -> Any:
        taken[:] = getattr(output, "router_logits", None) or ()
        return dataclasses.replace(output, router_logits=None) if taken else None

    with contextlib.ExitStack() as stack:
        if (backbone := routed_backbone(model)) is not None:
            stack.enter_context(backbone.register_forward_pre_hook(ask, with_kwargs=True))
            stack.enter_context(backbone.register_forward_hook(take))
        yield taken


def router_loss(model: nn.Module, logits: list[torch.Tensor], batch: PackedBatch) -> torch.Tensor:
    """Return TRL's load-balancing loss, which is Mixtral's for any model, over the real sequences' tokens.

    Padding does not count, and a shared token counts once for each of its sequences.
    """
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not logits:
        return torch.zeros((), device=batch.device)
    shape = batch.input_ids.shape
    real = tuple(by_token(batch, each.to(batch.device).reshape(*shape, -1)) for each in logits)
    top_k = text_setting(find_config(model), "num_experts_per_tok")
    return load_balancing_loss_func(real, real[0].shape[1], top_k)  # type: ignore[arg-type,return-value]
