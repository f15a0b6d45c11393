"""NEFTune's noise on the embeddings, scaled by each sample's own length and not by the width of its row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers.integrations.neftune import neftune_post_forward_hook

from streampack.batch.packed import PackedBatch
from streampack.batch.parts import input_shape, own_part
from streampack.batch.tensors.spans import upload


def _scales_by_slot(batch: PackedBatch) -> torch.Tensor:
    """1 / sqrt(length) of the sequence that owns each slot, and 0 in filler. A prefix has one owner."""
    runs = batch.sequences.in_slot_order()
    slots = np.diff(runs["start"], append=batch.input_ids.numel())
    scales = (runs["sample"] >= 0) / np.sqrt(runs["length"].clip(min=1))
    by_slot = upload(scales.astype(np.float32).repeat(slots), batch.device)
    return own_part(batch, by_slot.view(batch.input_ids.shape))


def noise_hook(running: Callable[[], PackedBatch | None]) -> Callable[..., torch.Tensor]:
    """Return a hook to replace that of transformers. `running` gives the micro-batch of the forward pass."""

    def add_noise(module: Any, inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
        batch = running() if module.training else None
        if batch is None or embeddings.shape[:-1].numel() != math.prod(input_shape(batch)):
            return neftune_post_forward_hook(module, inputs, embeddings)
        scales = _scales_by_slot(batch).to(embeddings.device).view(*embeddings.shape[:-1], 1)
        bounds = module.neftune_noise_alpha / embeddings.shape[-1] ** 0.5 * scales
        return embeddings + torch.empty_like(embeddings).uniform_(-1, 1) * bounds.to(embeddings.dtype)

    return add_noise
