"""The proof that variable-length attention may take the place of a model's own sdpa.

The model is handed a stand-in for each of its masks, so it builds none. That is right if its own masks are
transformers' causal, sliding or chunked ones, and if nothing but sdpa reads them. The masks' rules are
compared as functions, so no pass has to be as long as a window: the proof takes three passes of 12 tokens.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from streampack.models.routers import BACKBONE_MASK, masked_backbone, masking_backbone
from streampack.models.runner import ModelFailure, ModelRunner
from streampack.models.sharding import on_any_rank
from streampack.models.traces import changes, ordinary_ids, stands_out, trace
from streampack.models.varlen import Reach, Runs

RUNS = "packed_runs"  # the keyword under which a pass's runs reach each layer's attention
_LENGTHS = (5, 7)
_ROUNDING_STEPS = 16


def stand_in(reach: Reach, device: torch.device) -> torch.Tensor:
    """An empty 4-D tensor, which transformers hands on as it is, and on which any other attention fails.

    Its type and shape hold all that it says, since wrappers and checkpointing hand on copies.
    """
    return torch.empty(0, 0, *reach, dtype=torch.int8, device=device)


def reach_of(mask: Any) -> Reach | None:
    """Return what a stand-in says, or None for any other mask."""
    if isinstance(mask, torch.Tensor) and mask.dtype == torch.int8 and mask.shape[:2] == (0, 0):
        return Reach(int(mask.shape[2]), int(mask.shape[3]))
    return None


@dataclasses.dataclass(frozen=True)
class Proof:
    """The reach of each kind of layer. With one kind, its name does not matter."""

    reaches: dict[str, Reach]
    keyword: str  # under which the model gets the stand-ins

    def inputs(self, runs: Runs, device: torch.device) -> dict[str, Any]:
        masks = {kind: stand_in(reach, device) for kind, reach in self.reaches.items()}
        given = masks if len(masks) > 1 else masks.popitem()[1]
        return {"attention_mask": None} | {self.keyword: given, RUNS: runs}


@contextlib.contextmanager
def replaced(interface: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Override an entry in one of transformers' tables of functions."""
    before = interface._local_mapping.get(name)
    interface[name] = function
    try:
        yield
    finally:
        if before is None:
            del interface[name]
        else:
            interface[name] = before


def prove(runner: ModelRunner, attend: Callable[..., Any], groups: Any) -> Proof | None:
    """Return None unless it holds on all ranks of `groups`, which run each of the model's passes together."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name, device, width = runner.setting("_attn_implementation"), runner.device, sum(_LENGTHS)
    words = ordinary_ids(runner, min(runner.setting("vocab_size") or 32, 32)).numpy()
    plain = {"input_ids": torch.from_numpy(np.resize(words, (1, width))).to(device), "use_cache": False}
    positions = torch.cat([torch.arange(length, device=device) for length in _LENGTHS])[None]
    reaches: list[Reach | None] = []  # of each call of the attention

    def watched(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        reaches.append(reach_of(attention_mask))
        options = {RUNS: Runs.of([0], [0], width)} | options if is_surveying else options
        return attend(module, query, key, value, attention_mask, **options)

    def holds(check: Callable[..., bool], *arguments: Any) -> bool:
        try:
            has_held = check(*arguments)
        except ModelFailure:
            has_held = False
        return not on_any_rank(not has_held, groups, device)

    def survey() -> bool:
        with replaced(ALL_MASK_ATTENTION_FUNCTIONS, name, _stand_in_for_rule):
            runner.run(plain)
        return bool(reaches) and None not in reaches

    def gives_the_same(inputs: dict[str, Any]) -> bool:
        own = trace(runner, inputs, np.arange(width))
        reaches.clear()
        runs = Runs.of([0, _LENGTHS[0]], [0, 0], width)
        ours = trace(runner, inputs | proof.inputs(runs, device), np.arange(width))
        # The median passes over a token that rounding sends to another expert.
        moved = {layer: float(np.median(each[_LENGTHS[0] :])) for layer, each in changes(own, ours).items()}
        return reaches == expected and not stands_out(moved, {}, ours, _ROUNDING_STEPS)

    with (
        runner.untouched(plain),
        replaced(ALL_ATTENTION_FUNCTIONS, name, watched),
        masking_backbone(runner.model),
    ):
        is_surveying = True
        if not holds(survey):
            return None
        is_surveying, expected = False, [reach for reach in reaches if reach is not None]
        kinds = runner.setting("layer_types") if len(set(expected)) > 1 else None
        keyword = "attention_mask" if masked_backbone(runner.model) is None else BACKBONE_MASK
        proof = Proof(dict(zip(kinds or [""], expected, strict=False)), keyword)
        # A model with multimodal rotary positions builds its own mask only from four planes.
        for given in (positions, positions.expand(4, -1, -1)):
            if holds(gives_the_same, plain | {"position_ids": given}):
                return proof
    return None


def _stand_in_for_rule(**options: Any) -> Any:
    """In place of the mask that transformers would build. A rule that is not known gets that mask."""
    from transformers import masking_utils

    size, known = options.get("local_size"), {Reach(): masking_utils.causal_mask_function}
    if isinstance(size, int) and size > 0:
        known[Reach(window=size)] = masking_utils.sliding_window_causal_mask_function(size)
        no_padding = torch.zeros(1, dtype=torch.int64, device="cpu")
        known[Reach(chunk=size)] = masking_utils.chunked_causal_mask_function(size, no_padding)
    for reach, rule in known.items():
        if _is_same(options.get("mask_function"), rule):
            return stand_in(reach, options.get("device", "cpu"))
    return masking_utils.sdpa_mask(**options)


def _is_same(one: Any, other: Any) -> bool:
    """Whether two rules are the same code around the same values."""
    if type(one) is not type(other):
        return False
    if callable(one):
        values = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other))
        return one.__code__ is other.__code__ and _is_same(*values)
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one.tolist() == other.tolist() if isinstance(one, torch.Tensor) else one == other)
