"""Running a classification or reward model for each sequence's logits, and for its loss."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from streampack.batch.packed import PackedBatch
from streampack.batch.parts import refuse_parts
from streampack.batch.targets import sequence_weights
from streampack.batch.tensors.spans import upload
from streampack.config.prepare import as_names
from streampack.errors import ConfigError
from streampack.models.chunks import wide_type
from streampack.models.fitting import batch_for, check_arguments
from streampack.models.pooling import SequenceHead, pooled_logits, sequence_head
from streampack.models.sequence_labels import CLASSES, READ_FIELDS, SEVERAL, read_targets
from streampack.models.sharding import whole


def sequence_logits(
    model: Any, batch: PackedBatch, fields: Iterable[str] = (), *, probe: bool = True
) -> torch.Tensor:
    """Run a `...ForSequenceClassification` model, and return the logits that it gives each sequence alone.

    The result is [sequences, labels], with gradients, in float32 or wider. Its rows follow `batch.keys`.

    Args:
        fields, probe: As for `model_loss`.
    """
    check_arguments(model, batch)
    head = _head_of(model)
    refuse_parts(batch, "A head for sequences")
    arranged = batch_for(model, batch, probe)
    logits = whole(pooled_logits(head, arranged, arranged.model_inputs(fields, labels=False)))
    return logits.to(batch.device, wide_type(logits))


def _head_of(model: Any) -> SequenceHead:
    if (head := sequence_head(model)) is None:
        raise ConfigError(
            f"{type(model).__name__} has no head for whole sequences. Load the model with "
            "AutoModelForSequenceClassification; for a head of your own, see batch.by_sample."
        )
    return head


def sequence_losses(
    model: Any, batch: PackedBatch, fields: Iterable[str] = (), *, probe: bool = True
) -> torch.Tensor:
    """Return each sequence's loss. Both of a pair have the pair's, so their mean is the mean over pairs."""
    head, fields = _head_of(model), as_names(fields)
    read = torch.compiler.disable(read_targets) if torch.compiler.is_compiling() else read_targets
    labelled, labels, pairs, margins = (upload(each, batch.device) for each in read(head, batch, fields))
    logits = sequence_logits(model, batch, [name for name in fields if name not in READ_FIELDS], probe=probe)
    chosen, rejected = logits[:, 0][pairs]
    of_pairs = -F.logsigmoid(chosen - rejected - margins)
    # Without any sequence, this still gives every weight a gradient, for which other ranks wait.
    losses = logits.new_zeros(len(logits)).index_add(0, pairs.flatten(), of_pairs.repeat(2))
    if not len(labelled):
        return losses
    return losses.index_add(0, labelled, _label_losses(logits[labelled], labels, head.config.problem_type))


def _label_losses(logits: torch.Tensor, labels: torch.Tensor, problem_type: str) -> torch.Tensor:
    if problem_type == CLASSES:
        return F.cross_entropy(logits, labels, reduction="none")
    loss = F.binary_cross_entropy_with_logits if problem_type == SEVERAL else F.mse_loss
    return loss(logits, labels.to(logits.dtype), reduction="none").mean(1)


def share_of_sequences(losses: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """Return the batch's share of the weighted mean over the step's sequences."""
    return (losses * sequence_weights(batch)).sum()
