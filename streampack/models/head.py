"""A forward pass in which the model's output layer scores chosen slots in chunks, and makes no full logits.

The chunks run inside the layer's own call, where FSDP and ZeRO-3 have gathered its weight. The layer returns
a stand-in of two rows, which goes through the rest of the model and its wrappers as the logits would. The
scores are attached to what comes out, so every hook that waits for the logits' gradient runs in time.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from streampack.batch.form import InputForm
from streampack.errors import InputError
from streampack.models.chunks import (
    Projection,
    Request,
    Scaling,
    TokenScores,
    Upstream,
    as_outputs,
    refuse_second_order,
    wide_type,
)
from streampack.models.runner import stock_model

CERTAIN = 2.0**14  # a logit that leaves the other tokens no probability, and that reaches any soft cap
TINY = 2.0**-20  # a logit that no soft cap bends
_GATHERERS = ("torch.distributed.fsdp", "deepspeed")  # their hooks bring weights, and change no values
_LIBRARIES = ("accelerate", "deepspeed", "peft", "streampack", "torch", "transformers")
_CHANGED = (
    "The model treats its logits differently than when it was probed. Call loader.set_model(model) again."
)


@dataclasses.dataclass(frozen=True)
class HeadFacts:
    """What the probe has found out about a model's logits and its loss.

    Attributes:
        scaling: How the logits follow from the output layer. None if chunks did not give the model's own.
        selects: The model computes only the logits that `logits_to_keep` lists.
        has_terms: The model's own loss is more than the cross-entropy.
        gives_terms: For the stand-in and its labels, the model's own loss is those further terms alone.
    """

    scaling: Scaling | None = None
    selects: bool = False
    has_terms: bool = True
    gives_terms: bool = False


def takes_argument(model: nn.Module, name: str) -> bool:
    stock = stock_model(model) if isinstance(model, nn.Module) else None
    return stock is not None and name in inspect.signature(stock.forward).parameters


def path_to_owner(model: nn.Module) -> list[nn.Module]:
    """The modules from the model down to the first that names an output layer. Without one, the model."""
    for name, module in model.named_modules():
        if hasattr(type(module), "get_output_embeddings"):
            parts = name.split(".") if name else []
            return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    return [model]


def plain_heads(model: nn.Module) -> list[nn.Linear]:
    """The output layer, or PEFT's copies of it; or none, if anything but `nn.Linear` decides its results."""
    path = path_to_owner(model)
    head = _output_layer(path[-1])
    if head is None or any(map(_hides_head, [*path, head])):
        return []
    copies = head._modules.get("modules_to_save")
    heads = [head] if copies is None else [head.original_module, *copies.values()]
    return heads if all(map(_is_plain, heads)) else []


def _hides_head(module: nn.Module) -> bool:
    """A compiled graph may not allow a break, and `DataParallel` runs copies of the layer."""
    is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return is_compiled or has_compiled_forward or isinstance(module, nn.DataParallel)


def _forward_name(head: nn.Module) -> str:
    """Under a `device_map`, Accelerate brings the inputs and the weight, and then calls `_old_forward`."""
    return "_old_forward" if "_hf_hook" in vars(head) else "forward"


def _homes_of_hooks(module: nn.Module) -> list[str]:
    """The Python modules that define the hooks which see this module's output."""
    hooks = module._forward_hooks.values()
    return [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks]


def is_watched(model: nn.Module) -> bool:
    """Whether a hook of the user's sees the logits, which must then be real and whole."""
    path = path_to_owner(model)
    modules = path if (head := _output_layer(path[-1])) is None else [*path, head]
    return any(home.split(".")[0] not in _LIBRARIES for each in modules for home in _homes_of_hooks(each))


def _output_layer(owner: nn.Module) -> Any:
    return getattr(owner, "get_output_embeddings", lambda: None)()


def _is_plain(head: nn.Module) -> bool:
    weight = getattr(head, "weight", None)  # the first FSDP may take it away between passes
    return (
        getattr(getattr(head, _forward_name(head), None), "__func__", None) is nn.Linear.forward
        and all(home.startswith(_GATHERERS) for home in _homes_of_hooks(head))
        and (weight is None or type(weight).__name__ in ("Parameter", "Tensor", "DTensor"))
    )


def stand_in(words: int, like: torch.Tensor) -> torch.Tensor:
    """[1, 2, words]. The first row is certain of token 0, and the second shows how logits are scaled."""
    logits = like.new_full((1, 2, words), -CERTAIN, dtype=wide_type(like))
    logits[0, 0, :1].fill_(CERTAIN)
    logits[0, 1] = torch.linspace(-64, 64, words, dtype=logits.dtype, device=logits.device)
    logits[0, 1, :1].fill_(TINY)
    return logits


def stand_in_labels(device: torch.device) -> torch.Tensor:
    """Labels under which the stand-in has a cross-entropy of 0."""
    return torch.zeros(1, 2, dtype=torch.long, device=device)


def label_inputs(
    model: nn.Module, form: InputForm, labels: torch.Tensor, count: torch.Tensor
) -> dict[str, Any]:
    """The arguments for which a model returns its logits, and its mean loss over `count` labels."""
    inputs: dict[str, Any] = {"labels": labels}
    if form.loss == "divided":
        inputs["num_items_in_batch"] = count
    if takes_argument(model, "skip_logits"):  # with Liger's kernels, labels would replace the logits
        inputs["skip_logits"] = False
    return inputs


class HeadPass:
    """One forward pass: run the model inside `replacing`, and hand its logits to `scores`.

    `slots` count through rows of the given shape, which includes the places of a tuned prompt.
    """

    def __init__(
        self, request: Request, slots: torch.Tensor, shape: tuple[int, int], scaling: Scaling
    ) -> None:
        self.request, self.slots, self.shape, self.scaling = request, slots, shape, scaling
        self.values: torch.Tensor | None = None  # [fields, targets]
        self.words = 0
        # From the attached scores back to the layer: their gradients, or that of their weighted sum.
        self.upstream: Upstream | torch.Tensor | None = None

    @contextlib.contextmanager
    def replacing(self, heads: list[nn.Linear]) -> Iterator[None]:
        forward = _outside_graphs() if "torch._dynamo" in sys.modules else _forward
        with contextlib.ExitStack() as stack:
            for head in heads:
                attributes, name = vars(head), _forward_name(head)
                if name in attributes:
                    stack.callback(attributes.__setitem__, name, attributes[name])
                else:
                    stack.callback(attributes.pop, name)
                attributes[name] = functools.partial(forward, self, head)
            yield

    def is_scaled_as_expected(self, logits: torch.Tensor) -> torch.Tensor:
        """Whether the model has done to the stand-in what the chunks have done to their logits."""
        if self.values is None or logits.shape != (1, 2, self.words):
            return torch.tensor(False)
        expected = self.scaling.apply(stand_in(self.words, logits)).to(logits.dtype)
        return torch.isclose(logits.detach(), expected, rtol=1e-5, atol=1e-9).all()

    def scores(self, logits: torch.Tensor) -> tuple[TokenScores, torch.Tensor | None]:
        """Return the scores. If the request has weights, only the log-probs' weighted sum has a gradient."""
        torch._assert_async(self.is_scaled_as_expected(logits), _CHANGED)
        assert self.values is not None
        device = self.request.targets.device
        if self.request.weights is None:
            return TokenScores(*(each.to(device) for each in _AttachScores.apply(logits, self))), None
        return TokenScores(*self.values.to(device)), _AttachSum.apply(logits, self)


def _forward(head_pass: HeadPass, head: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    if head_pass.values is not None or hidden.shape[:-1] != head_pass.shape:
        raise InputError(
            f"The output layer must be called once, for {list(head_pass.shape)} slots, but it got the shape "
            f"{list(hidden.shape)}. {_CHANGED}"
        )
    chosen = hidden.flatten(0, 1).index_select(0, head_pass.slots.to(hidden.device))
    return _Project.apply(chosen, head.weight, head.bias, head_pass, torch.is_grad_enabled())


@functools.cache
def _outside_graphs() -> Callable[..., torch.Tensor]:
    return torch.compiler.disable(_forward)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_known = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_known else contextlib.nullcontext()


class _Project(torch.autograd.Function):
    """The output layer. For a weighted sum it finds the gradients at once, and so computes no logit twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        head_pass: HeadPass,
        has_graph: bool,
    ) -> torch.Tensor:
        request, device = head_pass.request, hidden.device
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        is_cast = is_cast and weight.dtype != torch.float64
        ctx.dtype = torch.get_autocast_dtype(device.type) if is_cast else weight.dtype
        ctx.head_pass, ctx.scaling = head_pass, head_pass.scaling.cooled(request.temperature)
        targets, needs = request.targets.to(device), ctx.needs_input_grad[:3]
        upstream = None
        # In float16 the gradients would underflow, since the loss's scale comes only with the backward pass.
        if request.weights is not None and has_graph and any(needs) and ctx.dtype != torch.float16:
            upstream = Upstream(request.weights.to(device))
        with _without_autocast(device):
            projection = Projection(hidden, weight, bias, ctx.dtype, ctx.scaling)
            head_pass.values, gradients = projection.run(targets, request.count, upstream, needs)
        ctx.gradients, head_pass.words = upstream and gradients, len(weight)
        ctx.save_for_backward(hidden, weight, bias, targets)
        return stand_in(len(weight), hidden)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        refuse_second_order()
        head_pass, (hidden, weight, bias, targets) = ctx.head_pass, ctx.saved_tensors
        upstream, head_pass.upstream = head_pass.upstream, None
        if isinstance(upstream, torch.Tensor):
            factor = upstream.to(hidden.device)
            gradients, ctx.gradients = ctx.gradients, None  # a second backward pass computes them anew
            if gradients:
                return *(None if each is None else each.mul_(factor) for each in gradients), None, None
            upstream = Upstream(head_pass.request.weights.to(hidden.device) * factor)
        with _without_autocast(hidden.device):
            projection = Projection(hidden, weight, bias, ctx.dtype, ctx.scaling)
            _scores, gradients = projection.run(targets, 0, upstream or Upstream(), ctx.needs_input_grad[:3])
        return *gradients, None, None


class _AttachScores(torch.autograd.Function):
    """Makes the scores depend on the stand-in. Their gradients go past it, by way of the `HeadPass`."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, head_pass: HeadPass) -> Any:
        assert head_pass.values is not None
        ctx.head_pass, ctx.zeros = head_pass, torch.zeros_like(logits)
        return as_outputs(ctx, head_pass.values)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.head_pass.upstream = Upstream(*gradients[:2])
        return ctx.zeros, None


class _AttachSum(torch.autograd.Function):
    """As `_AttachScores`, for the log-probs' weighted sum."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, head_pass: HeadPass) -> torch.Tensor:
        values, weights = head_pass.values, head_pass.request.weights
        assert values is not None and weights is not None
        ctx.head_pass, ctx.zeros = head_pass, torch.zeros_like(logits)
        return (values[0].to(weights.device) * weights).sum()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.head_pass.upstream = gradient
        return ctx.zeros, None
