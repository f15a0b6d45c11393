"""What `chunks.py` computes for a row of logits, as one Triton kernel. Only a GPU's process imports this.

torch's own operations pass over each logit about six times, mostly in float32. This reads it twice and
writes its gradient once.
"""

import torch
import triton
import triton.language as tl

_LANES, _WARPS = 4096, 16


@triton.jit
def _scaled(raw: tl.tensor, factor: tl.tensor, cap: tl.tensor, has_cap: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * factor
    if has_cap:
        # Near 0 the usual form of tanh would cancel, so there it is a series.
        x = logits / cap
        square = x * x
        near = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        logits = cap * tl.where(square < 0.04, near, 1 - 2 / (tl.exp(2 * x) + 1))
    return logits


@triton.jit(do_not_specialize=["field_stride"])
def _score_rows(
    raw: tl.tensor,
    gradient: tl.tensor,
    targets: tl.tensor,
    scores: tl.tensor,
    of_logprobs: tl.tensor,
    of_entropy: tl.tensor,
    words: tl.constexpr,
    raw_stride: tl.tensor,
    gradient_stride: tl.tensor,
    field_stride: tl.tensor,
    factor: tl.tensor,
    cap: tl.tensor,
    has_cap: tl.constexpr,
    count: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, lanes)
    raw += row * raw_stride
    target = tl.load(targets + row)
    is_known = (target >= 0) & (target < words)
    chosen = _scaled(tl.load(raw + target, is_known, float("nan")), factor, cap, has_cap)
    # Each lane keeps its largest logit, and its sums of e^x and x e^x for x counted from that.
    tops, sums = tl.full([lanes], -1e30, tl.float32), tl.zeros([lanes], tl.float32)
    moments, totals = tl.zeros([lanes], tl.float32), tl.zeros([lanes], tl.float32)
    for start in range(0, words, lanes):
        is_inside = start + lane < words
        logits = _scaled(tl.load(raw + start + lane, is_inside, 0.0), factor, cap, has_cap)
        totals += logits
        logits = tl.where(is_inside, logits, float("-inf"))
        higher = tl.maximum(tops, logits)
        kept, added = tl.exp(tops - higher), tl.exp(logits - higher)
        moments = (moments + sums * (tops - higher)) * kept + added * tl.maximum(logits - higher, -1e4)
        tops, sums = higher, sums * kept + added
    top = tl.max(tops)
    shares = tl.exp(tops - top)
    total = tl.sum(sums * shares)
    log_total = tl.log(total)
    entropy = log_total - tl.sum((moments + sums * (tops - top)) * shares) / total
    if count > 0:
        tl.store(scores + row, chosen - top - log_total)
    if count > 1:
        tl.store(scores + field_stride + row, entropy)
    if count > 2:
        tl.store(scores + 2 * field_stride + row, tl.sum(totals) / words)
        tl.store(scores + 3 * field_stride + row, (chosen >= top).to(tl.float32))
    if gradient is not None:
        gradient += row * gradient_stride
        of_target = tl.load(of_logprobs + row).to(tl.float32) * factor
        for start in range(0, words, lanes):
            is_inside = start + lane < words
            logits = _scaled(tl.load(raw + start + lane, is_inside, 0.0), factor, cap, has_cap)
            logprobs = logits - top - log_total
            result = tl.where(start + lane == target, of_target, 0.0) - of_target * tl.exp(logprobs)
            if of_entropy is not None:
                surprise = tl.exp(logprobs) * (tl.maximum(logprobs, -1e4) + entropy)
                result -= surprise * tl.load(of_entropy + row).to(tl.float32) * factor
            if has_cap:
                result *= 1 - (logits / cap) * (logits / cap)
            tl.store(gradient + start + lane, result, is_inside)


def score_rows(
    raw: torch.Tensor,
    targets: torch.Tensor,
    scaling: tuple[float, float | None],
    scores: torch.Tensor | None,
    upstream: tuple[torch.Tensor | None, torch.Tensor | None] | None,
    gradient: torch.Tensor | None,
) -> None:
    """Fill `scores`, and given `upstream` also `gradient`, which may be `raw`. Rows are contiguous."""
    of_logprobs, of_entropy = (
        None if each is None else each.contiguous() for each in upstream or (None, None)
    )
    if upstream and of_logprobs is None:
        of_logprobs = raw.new_zeros(len(raw), dtype=torch.float32)
    (factor, cap), words = scaling, raw.shape[1]
    tensors = raw, gradient, targets.contiguous(), scores, of_logprobs, of_entropy
    strides = (0 if each is None else each.stride(0) for each in (raw, gradient, scores))
    count = 0 if scores is None else len(scores)
    with torch.cuda.device_of(raw):
        _score_rows[(len(raw),)](
            *tensors,
            words,
            *strides,
            float(factor),
            float(cap or 1),
            bool(cap),
            count,
            _LANES,
            num_warps=_WARPS,
        )
