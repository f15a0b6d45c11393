"""A model's costs, from its config alone, so that ranks which hold different parts of it find the same."""

from typing import Any

from streampack.models.runner import find_config, layer_settings, text_setting, unwrap
from streampack.plan.costs import CostModel

_FULL = ("full_attention", "attention", "global", "hybrid")
_WINDOWED = ("sliding_attention", "local", "chunked_attention")


def model_costs(model: Any) -> CostModel | None:
    """The costs of its mean layer, in multiplications. None if it has no transformers config that tells."""
    config = find_config(unwrap(model))

    def size(*names: str) -> int:
        """The first of these settings that is set, or its mean over the layers; or else 0."""
        for values in (layer_settings(config, name) for name in names):
            values = list(values[0]) if values and isinstance(values[0], list | tuple) else values
            if values and all(isinstance(each, int) and each > 0 for each in values):
                return sum(values) // len(values)
        return 0

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    if not (hidden and heads):
        return CostModel(0) if size("state_size") else None
    head = size("qk_head_dim", "head_dim") or max(hidden // heads, 1)
    projections = 2 * hidden * head * (heads + (size("num_key_value_heads") or heads))
    experts = size("num_experts_per_tok") + size("n_shared_experts") or 1
    inner = experts * size("moe_intermediate_size", "intermediate_size")
    feed_forward = 3 * hidden * inner or 8 * hidden * hidden
    # In chunks of c tokens, a query sees as many keys on average as in a window of c / 2.
    window = size("sliding_window", "window_size") or size("attention_chunk_size") // 2
    names = ("layer_types", "layers_block_type", "attention_layers")
    kinds = next(filter(None, (text_setting(config, name) for name in names)), None)
    kinds = kinds or ["sliding_attention" if window else "full_attention"]
    full, windowed = (sum(kind in these for kind in kinds) for these in (_FULL, _WINDOWED))
    if not window:
        full, windowed = full + windowed, 0
    pair = heads * head  # half of all pairs are causal, and each takes two products
    return CostModel.of(len(kinds) * (projections + feed_forward), full * pair, windowed * pair, window)
