"""The input forms for models that plain packed rows do not serve."""

import dataclasses
from typing import Any, ClassVar

import torch

from streampack.batch.form import InputForm
from streampack.batch.packed import PackedBatch
from streampack.models.masks import additive_mask, block_mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanesForm(InputForm):
    """For models with multimodal rotary positions: one plane for the mask, then time, height and width."""

    name: ClassVar[str] = "packed rows with four planes of positions"

    def _separators(self, batch: PackedBatch) -> dict[str, Any]:
        arguments = super()._separators(batch)
        return arguments | {"position_ids": arguments["position_ids"].expand(4, -1, -1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskForm(InputForm):
    """For models that take positions, but do not build their attention mask from them."""

    name: ClassVar[str] = "packed rows with an explicit mask"

    dtype: torch.dtype = torch.float32

    def _separators(self, batch: PackedBatch) -> dict[str, Any]:
        return super()._separators(batch) | {"attention_mask": additive_mask(batch, self.dtype)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeForm(InputForm):
    """Groups as trees. A model's own masks go by slots, so it gets ours, which go by positions.

    Attributes:
        attention: The model's attention implementation.
        windows: For each kind of layer, its window or None. With one kind, its name does not matter.
    """

    name: ClassVar[str] = "packed rows of trees"
    takes_trees: ClassVar[bool] = True

    dtype: torch.dtype = torch.float32
    attention: str | None = None
    windows: tuple[tuple[str, int | None], ...] = (("", None),)

    def _separators(self, batch: PackedBatch) -> dict[str, Any]:
        masks = {kind: self._mask(batch, window) for kind, window in self.windows}
        return {
            "position_ids": self._positions(batch, batch.input_ids.shape[1]),
            "attention_mask": masks if len(masks) > 1 else masks.popitem()[1],
        }

    def _mask(self, batch: PackedBatch, window: int | None) -> Any:
        # These load torch's compiler, which takes a second.
        from streampack.models.attention import NAME as VARLEN
        from streampack.models.tree_attention import tree_mask

        if self.attention == VARLEN:
            return tree_mask(batch, window)
        if self.attention == "flex_attention":
            return block_mask(batch, window=window)
        return additive_mask(batch, self.dtype, window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoWayForm(TreeForm):
    """For models in which a picture's tokens all see each other. Their own masks are wrong in packs."""

    name: ClassVar[str] = "packed rows with masks for pictures"
    takes_trees: ClassVar[bool] = False

    def _mask(self, batch: PackedBatch, window: int | None) -> Any:
        return additive_mask(batch, self.dtype, window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddedForm(InputForm):
    """One sample in each row, padded on the right. The model numbers the positions by itself."""

    name: ClassVar[str] = "padded rows"
    is_padded: ClassVar[bool] = True

    def _separators(self, batch: PackedBatch) -> dict[str, Any]:
        # A dummy sequence shows its first slot: attention over nothing gives NaN.
        lengths = batch.cu_seqlens.diff().clamp(min=1)
        columns = torch.arange(batch.input_ids.shape[1], device=batch.device)
        return {"attention_mask": (columns < lengths[:, None]).long()}
