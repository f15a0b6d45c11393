"""Log-probs and entropies in the layout of TRL's padded rollouts, from passes over packed rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.batch.tensors.rearrange import restore_order
from streampack.formats.samples.tokens import IGNORE
from streampack.loader.pack_batch import pack_batch
from streampack.models.attention import packed_attention
from streampack.models.rotary import rotary_limit
from streampack.models.routers import router_loss, taking_router_logits
from streampack.models.runner import find_config, text_setting
from streampack.models.scores import model_logprobs


class RolloutScores(NamedTuple):
    """The first two are [rows, answer width], with 0 for padding."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None
    router_loss: torch.Tensor | None


def largest_on_ranks(accelerator: Any, *numbers: int) -> list[int]:
    """Return the maximum of each number. Ranks that share a model's weights must all run the same passes."""
    return accelerator.gather(torch.tensor([numbers], device=accelerator.device)).amax(0).tolist()


def score_rollouts(
    model: nn.Module,
    accelerator: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    answer_width: int,
    *,
    rows_at_once: int | None,
    temperature: float,
    with_entropies: bool,
    with_router: bool,
    media: list[dict[str, Any]] | None = None,
) -> RolloutScores | None:
    """Score the last `answer_width` columns, or return None on all ranks if padded rows serve better.

    No pass is larger than `rows_at_once` padded rows. Without that, there is one pass, as DDP expects.
    `media` has the processor's results for each row.
    """
    rows, width = largest_on_ranks(accelerator, rows_at_once or len(input_ids), input_ids.shape[1])
    config = find_config(model)
    if (rotary := rotary_limit(config)) and width > rotary.positions:
        return None  # the model rescales positions by the width of the pass
    labels = input_ids.masked_fill(attention_mask == 0, IGNORE)
    labels[:, :-answer_width] = IGNORE
    rollouts: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    if media:
        rollouts["multi_modal_inputs"] = media
    group = dist.group.WORLD if accelerator.num_processes > 1 else None
    attention = str(text_setting(config, "_attn_implementation"))
    with packed_attention(model) as is_varlen:
        is_dense = not (is_varlen or "flash" in attention or "flex" in attention)
        (is_dense,) = map(bool, largest_on_ranks(accelerator, is_dense))
        spec = MicroBatchSpec(_token_cap(rows, width, is_dense) if rows_at_once else None)
        with taking_router_logits(model):  # the probe must see the model as the passes will
            micros, indices = pack_batch(rollouts, spec, share_prefix=True, model=model, process_group=group)
        # Padded rows would shift learned positions, so such a model's passes are all of one kind.
        if is_dense and not rows_at_once and micros[0].input_form.max_positions is None:
            shape = micros[0].input_ids.shape
            if largest_on_ranks(accelerator, shape.numel() * shape[1])[0] > rows * width**2:
                return None
        with accelerator.autocast():
            passes = [_run(model, micro, temperature, with_entropies, with_router) for micro in micros]
    logprobs, entropies, router_losses = zip(*passes, strict=True)
    return RolloutScores(
        restore_order(logprobs, indices)[:, -answer_width:],
        restore_order(entropies, indices)[:, -answer_width:] if with_entropies else None,
        torch.stack(router_losses).mean() if with_router else None,
    )


def tie_entropies(
    entropies: torch.Tensor, ids: torch.Tensor, attention_mask: torch.Tensor, media_keys: Sequence[int] = ()
) -> torch.Tensor:
    """Give tokens that follow the same tokens one entropy to the last bit, as padded rows do.

    Each branch of a tree computes its first entropy anew, and a threshold must not part them by rounding.
    Rows with different `media_keys` have no past in common.
    """
    marked, width = ids.masked_fill(attention_mask == 0, -1), entropies.shape[1]
    is_equal = marked[:, None] == marked[None]  # [row, other row, column]
    has_same_past = is_equal.cummin(2).values[..., -width - 1 : -1]
    if media_keys:
        keys = torch.tensor(media_keys, device=ids.device)
        has_same_past = has_same_past & (keys[:, None] == keys)[..., None]
    is_real = attention_mask[:, -width:] != 0
    first_such_row = (has_same_past & is_real[None]).byte().argmax(1)
    return entropies.gather(0, first_such_row).where(is_real, 0)


def _token_cap(rows: int, width: int, is_dense: bool) -> int:
    """Return a power of two, since the model is probed anew for each cap."""
    tokens = math.isqrt(rows * width**2) if is_dense else rows * width
    return 1 << max(tokens.bit_length() - 1, (width - 1).bit_length())


def _run(
    model: nn.Module, micro: PackedBatch, temperature: float, with_entropies: bool, with_router: bool
) -> tuple[Any, Any, Any]:
    with taking_router_logits(model, are_needed=with_router) as router_logits:
        scores = model_logprobs(model, micro, temperature=temperature, entropies=with_entropies)
    logprobs, entropies = scores if with_entropies else (scores, None)
    return logprobs, entropies, router_loss(model, router_logits, micro.for_model()) if with_router else None
