"""The settings that decide the plan. Two loaders with equal settings and data make equal packs."""

import json
from typing import Any

from xxhash import xxh3_64_hexdigest

from streampack.config.schema import Config

# Any change to the order of samples, to packs or to these settings needs a new version, and must keep
# the old one working for the states that name it.
PLAN_VERSION = 1
_DATA_KEYS = ("max_samples_per_sequence", "shuffle", "seed", "open_shards", "lanes", "epoch_tokens")
_PACKING_KEYS = (
    "max_input_seq_length",
    "packing_buffer_size",
    "algorithm",
    "max_sequences_per_bin",
    "make_sequence_length_divisible_by",
    "overlong",
)


def _short(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= 200 else f"{text[:160]}... ({xxh3_64_hexdigest(text.encode())})"


def plan_settings(config: Config) -> dict[str, Any]:
    """Scalars by dotted key. The keys are always the same, as torch.distributed.checkpoint needs."""
    settings = {f"data.{key}": getattr(config.data, key) for key in _DATA_KEYS}
    settings |= {f"packing.{key}": getattr(config.packing, key) for key in _PACKING_KEYS}
    settings["data.sources.weight"] = _short(
        [source.weight for source in config.data.sources if source.weight]
    )
    settings["packing.options"] = _short(config.packing.packer_options())
    return settings
