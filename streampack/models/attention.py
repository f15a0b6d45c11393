"""A transformers attention implementation that runs sdpa on each packed sample by itself.

Plain sdpa takes a packed row with a mask of width x width, and does the work for all of it. Here the mask
that transformers asks for is never built. Its rule is asked where the row falls into blocks that cannot see
each other, and each block gets a call of its own. Whatever has no such blocks goes to plain sdpa.
In a tree, each run gets a call, with the keys of its whole path.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from streampack.batch.data import BatchData
from streampack.errors import require

NAME = "streampack_sdpa"  # transformers takes a name with "sdpa" in it only for models that support sdpa
_Rule = Callable[..., torch.Tensor]  # (row, head, query, key) to whether the query sees the key


def varlen_attention() -> str:
    """The name to pass as `attn_implementation`, or to `model.set_attn_implementation`."""
    transformers = require("transformers", "hf")
    transformers.AttentionInterface.register(NAME, _attend)
    transformers.AttentionMaskInterface.register(NAME, _make_mask)
    return NAME


class _Blocks:
    """Stands in for a mask: for each row, its blocks' sizes and masks. None is a plain causal mask."""

    def __init__(self, sizes: list[list[int]], masks: list[list[Any]], dense: Callable[[], Any]) -> None:
        self.sizes, self.masks, self.dense = sizes, masks, functools.cache(dense)


@torch.compiler.disable
def _make_mask(batch_size: int, q_length: int, kv_length: int, **options: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    dense = functools.partial(sdpa_mask, batch_size, q_length, kv_length, **options)
    rule, device = options.get("mask_function"), options.get("device", "cpu")
    is_packed = (
        rule is not None and q_length == kv_length > 1 and not options.get("allow_is_causal_skip", True)
    )
    # A model's own overlay (`use_vmap`) may let a token see past one that it does not see.
    if not is_packed or options.get("use_vmap") or options.get("attention_mask") is not None:
        return dense()
    assert rule is not None
    starts, is_unusual = _survey(rule, batch_size, q_length, device).cpu().numpy()
    if not starts[:, 1:].any():
        return dense()
    sizes, masks = [], []
    for row in range(batch_size):
        spans = list(itertools.pairwise([*starts[row].nonzero()[0].tolist(), q_length]))
        sizes.append([end - start for start, end in spans])
        masks.append(
            [
                _block_mask(rule, row, start, end, device) if is_unusual[row, start:end].any() else None
                for start, end in spans
            ]
        )
    return _Blocks(sizes, masks, dense)


def _survey(rule: _Rule, rows: int, width: int, device: Any) -> torch.Tensor:
    """For each slot, whether it starts a block, and whether it is more or less than causal in its block."""
    row, slot = torch.arange(rows, device=device)[:, None], torch.arange(width, device=device)[None]
    head = row.new_zeros(1, 1)
    starts = ((slot == 0) | ~rule(row, head, slot, (slot - 1).clamp(min=0))).expand(rows, width)
    firsts = slot.where(starts, 0).cummax(1).values
    sees_next = (slot < width - 1) & rule(row, head, slot, (slot + 1).clamp(max=width - 1))
    return torch.stack([starts, (sees_next | ~rule(row, head, slot, firsts)).expand(rows, width)])


def _block_mask(rule: _Rule, row: int, start: int, end: int, device: Any) -> torch.Tensor:
    slots = torch.arange(start, end, device=device)
    seen = rule(slots.new_full((1, 1), row), slots.new_zeros(1, 1), slots[:, None], slots[None])
    return seen.expand(1, 1, end - start, end - start)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Tensors are [rows, heads, width, head size], and the result is [rows, width, heads, head size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if _is_tree_mask(attention_mask):
        return _attend_to_trees(module, query, key, value, attention_mask, options), None
    if isinstance(attention_mask, _Blocks):
        if options.get("position_bias") is None and key.shape[2] == query.shape[2]:
            return _attend_by_block(module, query, key, value, attention_mask, options), None
        attention_mask = attention_mask.dense()
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


@torch.compiler.disable  # the sizes differ in every pass
def _attend_by_block(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: _Blocks, options: Any
) -> torch.Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    rows, _, width, _ = query.shape
    sizes, masks = list(itertools.chain(*blocks.sizes)), itertools.chain(*blocks.masks)
    # Split along the tokens in the layout that the projections made, so that gradients are joined in it.
    flat = (tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0) for tensor in (query, key, value))
    options, attended = options | {"is_causal": True}, []
    for *parts, mask in zip(*(tensor.split(sizes, 1) for tensor in flat), masks, strict=True):
        block_query, block_key, block_value = (part.transpose(1, 2) for part in parts)
        mask = None if mask is None else mask.to(query.device)
        attended.append(
            sdpa_attention_forward(module, block_query, block_key, block_value, mask, **options)[0]
        )
    return torch.cat(attended, 1)[0].unflatten(0, (rows, width))


def tree_mask(batch: BatchData, window: int | None) -> torch.Tensor:
    """Stands in for a mask: [rows, 1, 2, width], the positions and the window.

    Transformers hands any 4-D tensor on to the attention. Any other attention fails on this one.
    """
    positions = batch.position_ids
    return torch.stack([positions, torch.full_like(positions, window or 0)], 1)[:, None]


def _is_tree_mask(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dtype == torch.int64 and mask.shape[1:3] == (1, 2)


class _Runs:
    """Each run's queries, keys and mask.

    The slots are cut into segments wherever a run starts or a later one branches off. A run's path lists the
    segments of its keys, and `spare` is the number of dummy queries that let it use a plain causal mask.
    """

    def __init__(self, mask: torch.Tensor, dtype: torch.dtype) -> None:
        positions, windows = mask[:, 0].transpose(0, 1).flatten(1).cpu().numpy()
        starts = np.flatnonzero(np.diff(positions, prepend=0) != 1).tolist()
        ends, paths, cuts = [*starts[1:], len(positions)], [], {len(positions)}
        path: list[tuple[int, int]] = []
        for start, end, shared in zip(starts, ends, positions[starts].tolist(), strict=True):
            path = [*_first_slots(path, shared), (start, end)]
            paths.append(path)
            cuts.update(itertools.chain(*path))
        number_of = {slot: number for number, slot in enumerate(sorted(cuts))}
        self.segments = np.diff(sorted(cuts)).tolist()
        self.sizes = [end - start for start, end in zip(starts, ends, strict=True)]
        self.paths = [[at for a, b in path for at in range(number_of[a], number_of[b])] for path in paths]
        shapes = list(zip(self.sizes, positions[starts].tolist(), strict=True))
        masks = {shape: _run_mask(*shape, int(windows[0]), dtype, mask.device) for shape in set(shapes)}
        self.masks = [masks[shape] for shape in shapes]
        self.spare = [shared if masks[size, shared] is None else 0 for size, shared in shapes]


def _first_slots(path: list[tuple[int, int]], count: int) -> list[tuple[int, int]]:
    kept = []
    for start, end in path:
        if count > 0:
            kept.append((start, min(end, start + count)))
        count -= end - start
    return kept


def _run_mask(size: int, shared: int, window: int, dtype: torch.dtype, device: torch.device) -> Any:
    """None for a causal one, which is cheaper even with spare queries if the run is most of its path."""
    if shared < size and not 0 < window < shared + size:
        return None
    lowest = torch.full((size, shared + size), torch.finfo(dtype).min, dtype=dtype, device=device)
    mask = lowest.triu(shared + 1) + lowest.tril(shared - window) if window else lowest.triu_(shared + 1)
    return mask[None, None]


@torch.compiler.disable  # the sizes differ in every pass
def _attend_to_trees(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
) -> torch.Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if options.get("position_bias") is not None:
        raise ValueError("a position bias goes by slots, and so does not follow a tree")
    known = vars(mask).setdefault("_runs", {})  # all layers get the same tensor
    runs = known.get(query.dtype) or known.setdefault(query.dtype, _Runs(mask, query.dtype))
    queries, keys, values = (
        tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0).split(sizes, 1)
        for tensor, sizes in ((query, runs.sizes), (key, runs.segments), (value, runs.segments))
    )
    options, attended = options | {"is_causal": True}, []
    for queries_of_run, path, run_mask, spare in zip(
        queries, runs.paths, runs.masks, runs.spare, strict=True
    ):
        queries_of_run = F.pad(queries_of_run, (0, 0, 0, 0, spare, 0)) if spare else queries_of_run
        joined = (
            parts[path[0]] if len(path) == 1 else torch.cat([parts[at] for at in path], 1)
            for parts in (keys, values)
        )
        run_query, run_key, run_value = (part.transpose(1, 2) for part in (queries_of_run, *joined))
        result = sdpa_attention_forward(module, run_query, run_key, run_value, run_mask, **options)[0]
        attended.append(result[:, spare:] if spare else result)
    return torch.cat(attended, 1)[0].unflatten(0, (len(query), -1))
