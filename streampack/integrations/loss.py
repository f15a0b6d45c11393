"""The loss of every sample in a packed batch, from one pass over its logits."""

from streampack.models.loss import PackedLoss, packed_loss

__all__ = ["PackedLoss", "packed_loss"]
