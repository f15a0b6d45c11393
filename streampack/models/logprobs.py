"""Each token's log-probability, from logits that are never copied whole."""

from typing import Any

import torch
import torch.nn.functional as F

from streampack.batch.data import by_token, trained_tokens
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.spans import upload
from streampack.errors import InputError

_CHUNK = 1 << 22  # this many logits are widened to float32 at a time
_CPU_CHUNK = 1 << 18  # which stay in a core's cache


def own_logits(logits: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """The logits of the slots of a batch that `for_model` has arranged, without those of a tuned prompt."""
    (rows, width), extra = batch.input_ids.shape, batch.input_form.extra_logits
    if logits.shape[:-1] not in ((rows, width), (rows, width + extra)):
        raise InputError(
            f"The logits have shape {list(logits.shape)}, but the batch is {[rows, width]}. Pass "
            "the logits of every position, unshifted, with the batch or micro-batch that the model was given."
        )
    return logits if logits.shape[1] == width else logits[:, extra:]


def token_logprobs(logits: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """A jagged tensor that lines up with `batch.samples()["input_ids"]`, in float32 or wider.

    Entry t of a row is the log-probability of token t given the tokens before it, and entry 0 is 0. Masked
    tokens have theirs too. Gradients flow to the logits.
    """
    arranged = batch.for_model()
    own_logits(logits, arranged)
    width, has_next = arranged.input_ids.shape[1], _has_next(arranged)
    # Padding may be an id that only the input embedding has.
    targets = arranged.input_ids.roll(-1, 1).where(has_next, 0)
    # Slicing a tuned prompt's logits off would copy the rest, so they get targets too.
    targets = F.pad(targets, (logits.shape[1] - width, 0))
    following = target_logprobs(logits, targets)[:, -width:]
    return batch.as_jagged(by_token(arranged, following.where(has_next, 0)).roll(1))


def _has_next(batch: PackedBatch) -> torch.Tensor:
    """The slots after which their sequence has another real token."""
    bounds, slots = batch.cu_seqlens_padded, batch.input_ids.numel()
    ends = (bounds[:-1] + batch.cu_seqlens.diff()).repeat_interleave(bounds.diff(), output_size=slots)
    return (torch.arange(1, slots + 1, device=batch.device) < ends).view(batch.input_ids.shape)


def sum_by_sequence(values: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """For each real sequence, the sum of the `values` of the slots that predict its loss tokens."""
    lengths, trains = upload(batch.sequences.real().length.copy(), batch.device), trained_tokens(batch)
    chosen = by_token(batch, values).roll(1, 0).where(trains.view(-1, *[1] * (values.ndim - 2)), 0)
    owners = torch.repeat_interleave(lengths, output_size=len(chosen))
    return chosen.new_zeros(len(lengths), *chosen.shape[1:]).index_add(0, owners, chosen)


def target_logprobs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The log-probabilities that [..., vocabulary] logits give to [...] targets."""
    return _TargetLogprobs.apply(logits.flatten(0, -2), targets.flatten()).view(targets.shape)


class _TargetLogprobs(torch.autograd.Function):
    """Keeps the logits and one number for each of their rows. Autograd would keep a float32 softmax too."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(logits.dtype, torch.float32)
        totals = torch.cat([chunk.to(wide).logsumexp(1) for chunk in logits.split(rows_at_once(logits))])
        ctx.save_for_backward(logits, targets, totals)
        return logits.gather(1, targets[:, None])[:, 0].to(wide) - totals

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, targets, totals = ctx.saved_tensors
        result, size = torch.empty_like(logits), rows_at_once(logits)
        columns = (tensor[:, None] for tensor in (targets, totals, gradient))
        for out, chunk, target, total, scale in zip(
            *(tensor.split(size) for tensor in (result, logits, *columns)), strict=True
        ):
            out.copy_((chunk - total).exp_().mul_(-scale).scatter_add_(1, target, scale))
        return result, None


def rows_at_once(logits: torch.Tensor) -> int:
    return max((_CPU_CHUNK if logits.is_cpu else _CHUNK) // logits.shape[1], 1)
