"""The input forms for models that plain packed rows do not serve, and the arguments of each."""

import dataclasses
from typing import Any, ClassVar

import torch

from streampack.batch.data import BatchData
from streampack.batch.form import InputForm
from streampack.batch.inputs import model_positions, packed_separators, separators
from streampack.models.masks import additive_mask, block_mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanesForm(InputForm):
    """For models with multimodal rotary positions: one plane for the mask, then time, height and width."""

    name: ClassVar[str] = "packed rows with four planes of positions"


@separators.register
def _with_planes(form: PlanesForm, batch: BatchData) -> dict[str, Any]:
    arguments = packed_separators(form, batch)
    return arguments | {"position_ids": arguments["position_ids"].expand(4, -1, -1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskForm(InputForm):
    """For models that take positions, but do not build their attention mask from them."""

    name: ClassVar[str] = "packed rows with an explicit mask"

    dtype: torch.dtype = torch.float32


@separators.register
def _with_mask(form: MaskForm, batch: BatchData) -> dict[str, Any]:
    return packed_separators(form, batch) | {"attention_mask": additive_mask(batch, form.dtype)}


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoWayForm(TreeForm):
    """For models in which a span's placeholders all see each other. Their own masks are wrong in packs.

    Its `attention` stays unset, since only the additive mask can express that.
    """

    takes_trees: ClassVar[bool] = False

    media: str  # the plural of their kind

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"packed rows with masks for {self.media}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoWayTreeForm(TwoWayForm):
    takes_trees: ClassVar[bool] = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"packed rows of trees with masks for {self.media}"


@separators.register
def _with_layer_masks(form: TreeForm, batch: BatchData) -> dict[str, Any]:
    masks = {kind: _layer_mask(form, batch, window) for kind, window in form.windows}
    return {
        "position_ids": model_positions(form, batch, batch.input_ids.shape[1]),
        "attention_mask": masks if len(masks) > 1 else masks.popitem()[1],
    }


def _layer_mask(form: TreeForm, batch: BatchData, window: int | None) -> Any:
    """The mask in the form that the model's attention takes."""
    if form.attention is not None:
        # This loads torch's compiler, which takes a second.
        from streampack.models.attention import takes_tree_mask, tree_mask

        if takes_tree_mask(form.attention):
            return tree_mask(batch, window)
        if form.attention == "flex_attention":
            return block_mask(batch, window=window)
    return additive_mask(batch, form.dtype, window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddedForm(InputForm):
    """One sample in each row, padded on the right. The model numbers the positions by itself."""

    name: ClassVar[str] = "padded rows"
    is_padded: ClassVar[bool] = True


@separators.register
def _with_padding_mask(form: PaddedForm, batch: BatchData) -> dict[str, Any]:
    # A dummy sequence shows its first slot: attention over nothing gives NaN.
    lengths = batch.cu_seqlens.diff().clamp(min=1)
    columns = torch.arange(batch.input_ids.shape[1], device=batch.device)
    return {"attention_mask": (columns < lengths[:, None]).long()}
