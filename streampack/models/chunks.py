"""Log-probs and their gradients, a few rows of logits at a time, so that no whole float32 copy is made."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from streampack.errors import ConfigError

_BLOCK = 1 << 24  # this many logits are widened to float32 at a time
_CPU_BLOCK = 1 << 21  # which stay in the processor's cache
_CHUNK_BYTES = 1 << 28  # of the logits that one matrix product makes; fewer rows would slow it down
_LEAST_LOGPROB = -1e4  # a ruled-out token has -inf, and 0 x -inf is NaN


class Scaling(NamedTuple):
    """What a model does to its output layer's results: `cap * tanh(factor * x / cap)`, or `factor * x`."""

    factor: float = 1.0
    cap: float | None = None

    def cooled(self, temperature: float) -> "Scaling":
        return Scaling(self.factor / temperature, self.cap and self.cap / temperature)

    def apply(self, raw: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return (raw.to(wide_type(raw)) * (self.factor / self.cap)).tanh_().mul_(self.cap)
        return raw if self.factor == 1 else raw.to(wide_type(raw)) * self.factor


class TokenScores(NamedTuple):
    """A value for each target, in float32 or wider. Only the first two can have a gradient."""

    logprobs: torch.Tensor
    entropy: torch.Tensor | None = None
    mean_logit: torch.Tensor | None = None
    is_likeliest: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Request:
    """What to compute for each row of logits.

    Attributes:
        count: How many fields of `TokenScores`, from the first on.
        weights: If given, the log-probs are used only in a multiple of their sum with these weights.
    """

    targets: torch.Tensor
    count: int = 1
    temperature: float = 1.0
    weights: torch.Tensor | None = None


class Upstream(NamedTuple):
    """The gradients of the log-probs and of the entropies; None for one that the loss does not use."""

    logprobs: torch.Tensor | None = None
    entropy: torch.Tensor | None = None

    def rows(self, rows: slice) -> "Upstream":
        return Upstream(*(None if each is None else each[rows, None] for each in self))


def wide_type(values: torch.Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def refuse_second_order() -> None:
    """Call this in a backward pass, whose result autograd would otherwise take for a constant."""
    if torch.is_grad_enabled():
        raise ConfigError(
            "Log-probs that are computed in chunks have no second derivative. For create_graph=True, compute "
            "the loss from the model's own logits and batch.loss_targets()."
        )


def _spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, max(step, 1)))


def _block_rows(logits: torch.Tensor) -> int:
    return max((_CPU_BLOCK if logits.is_cpu else _BLOCK) // logits.shape[-1], 1)


def _score_block(
    raw: torch.Tensor,
    targets: torch.Tensor,
    scaling: Scaling,
    scores: torch.Tensor | None,
    upstream: Upstream | None,
) -> torch.Tensor:
    """Fill `scores`, which is [fields, rows]. Given `upstream`, return the gradient of `raw`."""
    logits, targets = scaling.apply(raw), targets[:, None]
    logprobs = logits.log_softmax(1, dtype=wide_type(raw))
    count, of_entropy = 0 if scores is None else len(scores), upstream and upstream.entropy
    if scores is not None:
        scores[0] = logprobs.gather(1, targets)[:, 0]
    if count > 1 or of_entropy is not None:
        entropy = -logprobs.exp().mul_(logprobs.clamp_(min=_LEAST_LOGPROB)).sum(1)
    if scores is not None and count > 1:
        scores[1] = entropy
    if scores is not None and count > 2:
        scores[2] = logits.mean(1, dtype=scores.dtype)
        scores[3] = logits.gather(1, targets)[:, 0] >= logits.amax(1)
    if upstream is None:
        return logprobs
    of_target = logprobs.new_zeros(targets.shape) if upstream.logprobs is None else upstream.logprobs
    of_target = of_target.to(logprobs.dtype) * scaling.factor
    slope = -of_target
    if of_entropy is not None:
        slope = (logprobs + entropy[:, None]).mul_(-scaling.factor * of_entropy).sub_(of_target)
    gradient = logprobs.exp_().mul_(slope).scatter_add_(1, targets, of_target)
    return gradient.mul_(logits.div_(scaling.cap).square_().neg_().add_(1)) if scaling.cap else gradient


def score_logits(logits: torch.Tensor, request: Request, rows: torch.Tensor | None = None) -> TokenScores:
    """Score these rows of [..., vocabulary] logits, counted through all their leading dimensions; or all."""
    rows = None if rows is None else rows.to(logits.device)
    scores = _ScoreLogits.apply(logits.flatten(0, -2), rows, request)
    return TokenScores(*(each.to(request.targets.device) for each in scores))


class _ScoreLogits(torch.autograd.Function):
    """Keeps only the logits. Autograd would keep a float32 softmax too."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, rows: torch.Tensor | None, request: Request) -> Any:
        targets, ctx.scaling = request.targets.to(logits.device), Scaling().cooled(request.temperature)
        scores = logits.new_empty(request.count, len(targets), dtype=wide_type(logits))
        for block in _spans(0, len(targets), _block_rows(logits)):
            raw = logits[block if rows is None else rows[block]]
            _score_block(raw, targets[block], ctx.scaling, scores[:, block], None)
        ctx.save_for_backward(logits, rows, targets)
        return as_outputs(ctx, scores)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        refuse_second_order()
        (logits, rows, targets), upstream = ctx.saved_tensors, Upstream(*gradients[:2])
        result = torch.empty_like(logits) if rows is None else torch.zeros_like(logits)
        for block in _spans(0, len(targets), _block_rows(logits)):
            raw = logits[block if rows is None else rows[block]]
            gradient = _score_block(raw, targets[block], ctx.scaling, None, upstream.rows(block))
            if rows is None:
                result[block] = gradient
            else:  # in a tree, a row may come several times
                result.index_add_(0, rows[block], gradient.to(result.dtype))
        return result, None, None


def as_outputs(ctx: Any, scores: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the fields as the outputs of an autograd function, which is told of those that go unused."""
    outputs = tuple(field.clone() for field in scores)
    ctx.mark_non_differentiable(*outputs[2:])
    ctx.set_materialize_grads(False)
    return outputs


@dataclasses.dataclass(frozen=True)
class Projection:
    """An output layer and its [targets, features] inputs. The products are computed in `dtype`."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    dtype: torch.dtype
    scaling: Scaling

    def run(
        self, targets: torch.Tensor, count: int, upstream: Upstream | None, needs: Sequence[bool]
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """Return `count` fields of scores; and the gradients of those of its three tensors that need one.

        Each chunk of logits is computed once, in one buffer, and is overwritten by its own gradient.
        """
        hidden, weight = self.hidden.to(self.dtype), self.weight.to(self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        step = max(_CHUNK_BYTES // (len(weight) * weight.element_size()), 1)
        buffer = hidden.new_empty(min(step, len(hidden)), len(weight))
        scores = hidden.new_empty(count, len(hidden), dtype=wide_type(hidden))
        of_hidden, of_weight, of_bias = gradients = [
            torch.zeros_like(tensor) if upstream and is_needed and tensor is not None else None
            for tensor, is_needed in zip((self.hidden, self.weight, self.bias), needs, strict=True)
        ]
        for chunk in _spans(0, len(hidden), step):
            logits = buffer[: chunk.stop - chunk.start]
            if bias is None:
                torch.mm(hidden[chunk], weight.T, out=logits)
            else:
                torch.addmm(bias, hidden[chunk], weight.T, out=logits)
            for block in _spans(chunk.start, chunk.stop, _block_rows(logits)):
                raw = logits[block.start - chunk.start : block.stop - chunk.start]
                wanted = scores[:, block] if count else None
                result = _score_block(
                    raw, targets[block], self.scaling, wanted, upstream and upstream.rows(block)
                )
                if upstream:
                    raw.copy_(result)
            if of_hidden is not None:
                of_hidden[chunk] = logits @ weight
            if of_weight is not None:
                _add_product(of_weight, logits.T, hidden[chunk])
            if of_bias is not None:
                of_bias += logits.sum(0)
        return scores, gradients


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Under autocast `total` is wider than the factors, and their whole product would be as large as it."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    for rows in _spans(0, len(total), max(_BLOCK // total.shape[1], 1)):
        total[rows].add_(left[rows] @ right)
