"""Tiny versions of the causal architectures that the installed transformers has, with random weights."""

import copy
import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, LAYERS = 256, 4
MOST_PARAMETERS = 30_000_000
# Vision-language models, which are also trained on plain text.
WITH_PICTURES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "llava", "idefics3")
ARCHITECTURES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_PICTURES})

# The value for each of the names under which configs keep it. Windows are shorter than the samples.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size out_hidden_size input_embedding_size output_embedding_size",
    96: "intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size o_lora_rank",
    16: "head_dim kv_channels dim_head d_head v_head_dim kv_lora_rank linear_key_head_dim mamba_d_state "
    "linear_value_head_dim linear_head_dim state_size ssm_state_size index_head_dim laurel_rank "
    "hidden_size_per_layer_input global_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size sliding_window window_size "
    "attention_chunk_size attention_window_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads num_kv_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys("num_hidden_layers n_layer n_layers num_layers decoder_layers".split(), LAYERS)  # noqa: SIM905
_EVEN_IF_UNSET = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
# What an architecture needs besides, to be consistent or to have each of its kinds of layer.
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "glm4v": _ROTARY,
    "qwen2_vl": _ROTARY,
    "qwen2_5_vl": _ROTARY,
    "qwen3_vl": _ROTARY,
    "dots1": {"n_shared_experts": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 8},
    "zamba": {
        "attention_hidden_size": 128,
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
    },
    "zaya": {"num_experts_per_tok": 1},
    "xlm": {"causal": True},
}


def tiny_config(architecture, **changes):
    return _shrunk(CONFIG_MAPPING[architecture](), _SPECIAL.get(architecture, {}) | changes)


def _shrunk(config, changes):
    """Made anew from its arguments, so that what it derives from them is small too."""
    kind = type(config)
    text_part = config.get_text_config(decoder=True)
    has_text_part = any(value is text_part for value in vars(config).values())
    settings = {}
    for name in inspect.signature(kind.__init__).parameters:
        value = vars(config).get(name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value, changes if value is text_part else {})
        elif name in _SMALL and (isinstance(value, int) or (value is None and name in _EVEN_IF_UNSET)):
            settings[name] = _SMALL[name]
        elif name.endswith("_token_id") and isinstance(value, int | list):
            settings[name] = 0 if name == "pad_token_id" else VOCABULARY - 1
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return kind(**settings | copy.deepcopy({} if has_text_part else changes))


def tiny_model(architecture, attention=None, **changes):
    config = tiny_config(architecture, **changes)
    auto = AutoModelForImageTextToText if architecture in WITH_PICTURES else AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=attention, dtype=torch.float32)
