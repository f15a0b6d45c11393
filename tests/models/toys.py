"""Small models of one's own, each with one way to keep samples apart or to mix them."""

import torch
import torch.nn.functional as F
from torch import nn


class Convolution(nn.Module):
    """Each token sees the one before it. It takes `input_ids` alone, and returns bare logits."""

    def __init__(self, dropout=0.0, strength=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.head = nn.Embedding(256, 16), nn.Linear(16, 16), nn.Linear(16, 256)
        self.dropout, self.strength = dropout, strength
        self.register_buffer("passes", torch.zeros(()))

    def logits(self, input_ids, sees_previous=None):
        self.passes += 1
        hidden = self.embed(input_ids)
        previous = F.pad(hidden, (0, 0, 1, -1))
        if sees_previous is not None:
            previous = previous * sees_previous[..., None]
        return self.head(F.dropout(hidden + self.strength * self.mix(previous), self.dropout, training=True))

    def forward(self, input_ids):
        return self.logits(input_ids)


class WithSeqIdx(Convolution):
    """As the hybrids do with their kernels installed."""

    def forward(self, input_ids, seq_idx=None, **_):
        return self.logits(input_ids, None if seq_idx is None else seq_idx == seq_idx.roll(1, 1))


class OneRowOnly(WithSeqIdx):
    """As the gated delta rule's kernel."""

    def forward(self, input_ids, cu_seq_lens_q=None, **more):
        if cu_seq_lens_q is not None and len(input_ids) > 1:
            raise ValueError("boundaries need a batch of one row")
        return super().forward(input_ids, **more)


class NeedsPositions(Convolution):
    def forward(self, input_ids, position_ids):
        return self.logits(input_ids, position_ids > 0)


class Blind(Convolution):
    """Its convolution starts at zero, and so shows no leak until it has trained."""

    def logits(self, input_ids, sees_previous=None):
        hidden = self.embed(input_ids)
        return self.head(hidden + self.strength * F.pad(hidden, (0, 0, 1, -1)))


class HeedsWidth(Convolution):
    def forward(self, input_ids):
        return self.logits(input_ids) * input_ids.shape[1]
