"""The input form: how a batch is given to a model. `models/` finds out which form a model needs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from streampack.batch.mesh import MeshPlace
from streampack.formats.manifest import TokenizerInfo
from streampack.plan.costs import CostModel

# What a model's own loss is: the sum over next tokens divided by `num_items_in_batch`; their mean, whatever
# it is told; or neither, because it has none or does not shift its labels.
LossKind = Literal["divided", "mean", "other"]
_BOUNDARIES = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputForm:
    """Packed rows, with positions that restart and the boundaries that kernels take. Subclasses add to it.

    Attributes:
        reason: Why the model gets this form.
        one_row: The model takes boundaries for one row only, so a whole batch's rows are joined.
        left_out: Arguments that the model does not take.
        max_positions: How many positions the model has learned, or takes before it rescales a whole pass.
        extra_logits: Logits that come before those of the first token, as under prompt tuning.
        has_added_loss: The model adds a term to its loss on each pass, such as a router's.
        takes_shifted_labels: The model's own loss follows `shift_labels`, as a part of a row needs.
        needs_blank_media: A pass without media gets a blank span, so that all ranks run the encoder.
        media_settings: What the inputs for media need of the model's config, by dotted names.
        id_limit: The model's embeddings, where the data does not say that its ids fit them.
        costs: What the model's work on a sample costs. It decides no verdict of a probe.
        refusal: Why no model may be fed until one has been probed.
        unchecked_tokenizers: By folder, those that wrote the data, if no model's was compared with them.
        mesh: This rank's place in the loader's mesh, if that was given one.
    """

    name: ClassVar[str] = "packed rows"
    is_padded: ClassVar[bool] = False
    takes_trees: ClassVar[bool] = False
    takes_parts: ClassVar[bool] = False  # of rows that context-parallel ranks divide

    reason: str = "no model was probed"
    one_row: bool = False
    left_out: frozenset[str] = frozenset()
    max_positions: int | None = None
    extra_logits: int = 0
    loss: LossKind = "divided"
    has_added_loss: bool = False
    takes_shifted_labels: bool = False
    needs_blank_media: bool = False
    media_settings: tuple[tuple[str, Any], ...] = ()
    id_limit: int | None = None
    costs: CostModel = dataclasses.field(default=CostModel(), compare=False, repr=False)
    refusal: str | None = None
    unchecked_tokenizers: Mapping[str, TokenizerInfo] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )
    mesh: MeshPlace | None = dataclasses.field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name}, because {self.reason}"

    @property
    def context_size(self) -> int:
        """How many context-parallel ranks divide each row."""
        return 1 if self.mesh is None else self.mesh.size("context")

    @property
    def context_rank(self) -> int:
        return 0 if self.mesh is None else self.mesh.rank("context")

    def without_boundaries(self) -> Self:
        """Flash attention then goes by the positions, which it does only in a single row."""
        return dataclasses.replace(self, one_row=True, left_out=self.left_out | _BOUNDARIES)

    def loss_warning(self) -> str | None:
        """Why this model's losses, given `num_items_in_batch`, do not add up to the step's mean."""
        if self.loss == "other":
            return "has no loss over next tokens"
        if self.loss == "mean":
            return "does not divide its loss by num_items_in_batch"
        return "adds a term, such as a router's, to the loss of every pass" if self.has_added_loss else None
