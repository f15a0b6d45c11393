"""The columns of a batch that this rank's model gets, where context-parallel ranks divide each row.

The batch itself stays whole. Of a row [1, 2, 3, 4, 5], two ranks get [1, 2, 3] and [4, 5, padding].
"""

import numpy as np
import torch

from streampack.batch.data import BatchData
from streampack.errors import ConfigError
from streampack.formats.samples.tokens import IGNORE


def input_shape(batch: BatchData) -> tuple[int, int]:
    """Return the rows and the width of the model's inputs on this rank."""
    rows, width = batch.input_ids.shape
    return rows, -(-width // batch.input_form.context_size)


def own_part(batch: BatchData, values: torch.Tensor, pad: float = 0) -> torch.Tensor:
    """Return this rank's columns of values that are [rows, width, ...]."""
    if batch.input_form.context_size == 1:
        return values
    rows, width = input_shape(batch)
    first = batch.input_form.context_rank * width
    own, part = values[:, first : first + width], values.new_full((rows, width, *values.shape[2:]), pad)
    part[:, : own.shape[1]] = own
    return part


def slots_in_part(batch: BatchData, slots: np.ndarray) -> np.ndarray:
    """Return where slots of the flattened batch lie in this rank's flattened part, or -1 for another's."""
    width, (rows, columns) = input_shape(batch)[1], np.divmod(slots, batch.input_ids.shape[1])
    ranks, columns = np.divmod(columns, width)
    return np.where(ranks == batch.input_form.context_rank, rows * width + columns, -1)


def next_token_labels(batch: BatchData) -> torch.Tensor:
    """Return the target of each slot of this rank. A sample's first label is masked, so none crosses one."""
    return own_part(batch, batch.labels.roll(-1, 1), IGNORE)


def refuse_parts(batch: BatchData, taker: str) -> None:
    if (size := batch.input_form.context_size) > 1:
        raise ConfigError(
            f"{taker} needs whole samples, but {size} context-parallel ranks divide each row. Give this "
            "loader a mesh without cp, or use a loss that is a sum over tokens: streampack.backward, "
            "streampack.model_loss or batch.loss_targets()."
        )
