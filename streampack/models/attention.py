"""Variable-length attention for transformers' sdpa models, so that a packed row costs what its samples cost.

Plain sdpa takes a packed row with a mask of width x width, and does the work for all of it. Here that mask is
never built. Within `packed_attention`, the batch's own table says where the samples lie. A model that is set
to `varlen_attention` needs no batch: the rule of its mask is asked where the row falls into blocks that
cannot see each other. Whatever has no such blocks goes to plain sdpa.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from streampack.batch.data import BatchData
from streampack.batch.origins import sequences_of
from streampack.errors import InputError, require
from streampack.models.attention_proof import RUNS, Proof, prove, reach_of, replaced
from streampack.models.exchange import SplitRuns
from streampack.models.routers import masking_backbone
from streampack.models.runner import ModelRunner, find_config, is_probing, text_setting, unwrap
from streampack.models.sharding import on_any_rank, shard_groups
from streampack.models.varlen import Reach, Runs, attend, without_cudnn

_log = logging.getLogger("streampack")
NAME = "streampack_sdpa"  # transformers takes a name with "sdpa" in it only for models that support sdpa
_Rule = Callable[..., torch.Tensor]  # (row, head, query, key) to whether the query sees the key
# The settings on which a proof depends.
_SETTINGS = ("_attn_implementation", "sliding_window", "attention_chunk_size", "layer_types", "is_causal")
_PLAIN_INPUTS = {"input_ids", "labels", "shift_labels", "position_ids", "seq_idx"}


@dataclasses.dataclass
class _Verdict:
    settings: str
    proof: Proof | None
    is_agreed: bool = False  # among the data-parallel ranks


_VERDICTS: weakref.WeakKeyDictionary[nn.Module, _Verdict] = weakref.WeakKeyDictionary()
_ENTERED: list[Proof | None] = []  # for each `packed_attention` that is open, its model's


def varlen_attention() -> str:
    """The name to pass as `attn_implementation`, or to `model.set_attn_implementation`.

    It reads the samples' borders from the device in each pass, and under `torch.compile` it breaks the graph
    in each layer. `backward` and the trainers do not need it.
    """
    transformers = require("transformers", "hf")
    transformers.AttentionInterface.register(NAME, attend_in_layer)
    transformers.AttentionMaskInterface.register(NAME, _make_mask)
    return NAME


@contextlib.contextmanager
def packed_attention(model: nn.Module, groups: Sequence[Any] = ()) -> Iterator[bool]:
    """Within it, a stock sdpa model runs variable-length attention when it is called on a batch's inputs.

    Enclose the backward pass too, since gradient checkpointing attends again. The first use proves that the
    model computes the same in this way. A model for which that fails keeps its own attention, as do all other
    calls, such as those of `generate`. It yields whether the proof has held, and may be nested.

    Args:
        model: What is called, with its wrappers. The ranks that share its weights must enter together.
        groups: Further process groups whose ranks enter together, and get one verdict.
    """
    proof = _find_proof(model, groups)
    with contextlib.ExitStack() as stack:
        if proof is not None:
            from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

            stack.enter_context(replaced(ALL_ATTENTION_FUNCTIONS, "sdpa", attend_in_layer))
            hook = functools.partial(_hand_over_runs, proof)
            stack.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(masking_backbone(model))  # after that hook: a model may be its own backbone
        _ENTERED.append(proof)
        stack.callback(_ENTERED.pop)
        yield proof is not None


def takes_tree_mask(attention: str | None) -> bool:
    """Whether a model with this attention takes `tree_mask` at present, and so needs no dense mask."""
    is_packed = bool(_ENTERED) and _ENTERED[-1] is not None and not is_probing()
    return attention == NAME or (attention == "sdpa" and is_packed)


def _find_proof(model: nn.Module, groups: Sequence[Any]) -> Proof | None:
    inner = unwrap(model)
    config = find_config(inner)
    if text_setting(config, "_attn_implementation") not in ("sdpa", NAME):
        return None
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if ALL_ATTENTION_FUNCTIONS["sdpa"] not in (sdpa_attention_forward, attend_in_layer):
        return None  # such as that of sequence parallelism
    settings, verdict = repr([text_setting(config, name) for name in _SETTINGS]), _VERDICTS.get(inner)
    if verdict is None or verdict.settings != settings:
        runner = ModelRunner(inner)
        verdict = _VERDICTS[inner] = _Verdict(settings, prove(runner, attend_in_layer, shard_groups(inner)))
        _log.info("%s %s.", runner.name, "gets variable-length attention" if verdict.proof else "keeps sdpa")
    if groups and not verdict.is_agreed:
        if on_any_rank(verdict.proof is None, groups, ModelRunner(inner).device):
            verdict.proof = None
        verdict.is_agreed = True
    return verdict.proof


@torch.compiler.disable
def _hand_over_runs(proof: Proof, _: nn.Module, arguments: Any, inputs: dict[str, Any]) -> Any:
    """If these are a batch's own inputs, add its runs and put stand-ins in the place of its masks."""
    if (sequences := sequences_of(inputs)) is None or is_probing() or not any(_ENTERED):
        return None  # a copy of the model may have taken this hook along
    positions = inputs["position_ids"]
    if RUNS in inputs or inputs.get("use_cache") or inputs.get("past_key_values") is not None:
        return None
    # A model may build its mask from further marks on the tokens. Beside planes, these only give positions.
    plain = _PLAIN_INPUTS | ({"mm_token_type_ids"} if positions.ndim == 3 else set())
    marks = (each for name, each in inputs.items() if name not in plain and isinstance(each, torch.Tensor))
    if any(each.shape == positions.shape[-2:] and not each.is_floating_point() for each in marks):
        return None
    table = sequences.in_slot_order()
    runs = Runs.of(table["start"], table["shared"], positions.shape[-2:].numel())
    torch._dynamo.maybe_mark_dynamic(runs.table, 1)
    return arguments, inputs | proof.inputs(runs, positions.device)


class _Blocks:
    """Stands in for a mask: for each row, its blocks' sizes and masks. None is a plain causal mask."""

    def __init__(self, sizes: list[list[int]], masks: list[list[Any]], dense: Callable[[], Any]) -> None:
        self.sizes, self.masks, self.dense = sizes, masks, functools.cache(dense)
        bounds = np.cumsum([0, *itertools.chain(*sizes)])
        is_causal = all(mask is None for mask in itertools.chain(*masks))
        self.runs = Runs.of(bounds[:-1], np.zeros_like(bounds[1:]), bounds[-1]) if is_causal else None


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


def attend_in_layer(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Tensors are [rows, heads, width, head size], and the result is [rows, width, heads, head size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if (reach := reach_of(attention_mask)) is not None:
        return _attend_to_runs(query, key, value, options[RUNS], reach, options), None
    if isinstance(options.get(RUNS), SplitRuns):
        raise InputError(
            "The attention_mask of a row's part was changed on its way to the attention, so the parts would "
            "not see each other. Pass all of model_inputs() as it is, and turn other context parallelism off."
        )
    if _is_tree_mask(attention_mask):
        return _attend_to_trees(query, key, value, attention_mask, options), None
    if isinstance(attention_mask, _Blocks):
        return _attend_to_blocks(module, query, key, value, attention_mask, options), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _attend_to_runs(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    runs: Runs | SplitRuns,
    reach: Reach,
    options: Any,
) -> torch.Tensor:
    if options.get("position_bias") is not None or options.get("softcap") is not None:
        raise ValueError("variable-length attention takes no position bias and no soft cap")
    if key.shape[2] != query.shape[2]:
        raise ValueError("variable-length attention takes one key for each query")
    settings = reach, options.get("scaling"), options.get("dropout", 0.0)
    if isinstance(runs, SplitRuns):
        return runs.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), *settings)
    queries, keys, values = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    attended = attend(queries, keys, values, runs, *settings)
    return attended.unflatten(0, (query.shape[0], -1)).contiguous()


@torch.compiler.disable  # the sizes differ in every pass
def _attend_to_blocks(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: _Blocks, options: Any
) -> torch.Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if options.get("position_bias") is not None or key.shape[2] != query.shape[2]:
        return sdpa_attention_forward(module, query, key, value, blocks.dense(), **options)[0]
    if blocks.runs is not None:
        return _attend_to_runs(query, key, value, blocks.runs, Reach(), options)
    rows, _, width, _ = query.shape
    sizes, masks = list(itertools.chain(*blocks.sizes)), itertools.chain(*blocks.masks)
    # Split along the tokens in the layout that the projections made, so that gradients are joined in it.
    flat = (tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0) for tensor in (query, key, value))
    options, attended = options | {"is_causal": True}, []
    for *parts, mask in zip(*(tensor.split(sizes, 1) for tensor in flat), masks, strict=True):
        block_query, block_key, block_value = (part.transpose(1, 2) for part in parts)
        mask = None if mask is None else mask.to(query.device)
        with without_cudnn(query):
            result = sdpa_attention_forward(module, block_query, block_key, block_value, mask, **options)
        attended.append(result[0])
    return torch.cat(attended, 1)[0].unflatten(0, (rows, width))


def tree_mask(batch: BatchData, window: int | None) -> torch.Tensor:
    """Stands in for a mask: [rows, 1, 2, width], the positions and the window.

    Transformers hands any 4-D tensor on to the attention. Any other attention fails on this one.
    """
    positions = batch.position_ids
    return torch.stack([positions, torch.full_like(positions, window or 0)], 1)[:, None]


def _is_tree_mask(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dtype == torch.int64 and mask.shape[1:3] == (1, 2)


@torch.compiler.disable  # the sizes differ in every pass
def _attend_to_trees(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: Any
) -> torch.Tensor:
    known = vars(mask)  # all layers get the same tensor
    if "_runs" not in known:
        positions, windows = mask[:, 0].transpose(0, 1).flatten(1).cpu().numpy()
        starts = np.flatnonzero(np.diff(positions, prepend=0) != 1)
        known["_runs"] = Runs.of(starts, positions[starts], len(positions)), Reach(int(windows[0]))
    runs, reach = known["_runs"]
    return _attend_to_runs(query, key, value, runs, reach, options)
