"""What a batch's loss needs: for each trained token, the slot that predicts it, its id and its weight."""

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from streampack.batch.data import BatchData, sample_values, trained_tokens
from streampack.batch.means import EXPONENTS
from streampack.batch.parts import slots_in_part
from streampack.batch.tensors.spans import upload
from streampack.batch.weights import refuse_weights, stored_weights
from streampack.errors import ConfigError
from streampack.formats.samples.weights import LOSS_WEIGHT

# The batches whose weights were asked for, within `requiring_weights`.
_READERS: ContextVar[list[BatchData] | None] = ContextVar("readers", default=None)


class LossTargets(NamedTuple):
    """Flat tensors with an entry for each trained token. The loss is `(weights * token_losses).sum()`.

    In a tree, a slot comes once for each sequence that trains on the token after it.
    """

    slots: torch.Tensor  # in the flattened rows of the model's inputs: the one whose logits predict the token
    targets: torch.Tensor  # the token's id
    weights: torch.Tensor  # float32, and divided by the step's total


class TrainedTokens(NamedTuple):
    """The entries of `LossTargets` without their weights, sequence after sequence."""

    slots: torch.Tensor
    targets: torch.Tensor
    sequences: torch.Tensor  # the token's row in `samples()`
    places: torch.Tensor  # its place among the real sequences' tokens end to end
    # 1. On an accelerator the number of entries is the planned one, so a label that the user has masked there
    # leaves an entry with 0. So may a token of another context-parallel rank.
    counts: torch.Tensor


def list_trained_tokens(batch: BatchData, *, whole: bool = False) -> TrainedTokens:
    """Return the trained tokens of a batch that `for_model` has arranged, without waiting for its device.

    Under context parallelism they are those that this rank's part predicts, unless the `whole` is asked for.
    """
    real, trains = batch.sequences.real(), trained_tokens(batch)
    slots, planned = real.token_slots(), int(real.loss_tokens.sum())
    table = np.stack([slots, np.roll(slots, 1), np.repeat(np.arange(len(real)), real.length)])
    if batch.device.type != "cpu":
        torch._assert_async(trains.sum() <= planned, "Labels were added to a batch after it was planned.")
    if batch.input_form.context_size > 1 and not whole:
        table[1] = slots_in_part(batch, table[1])
        is_own = table[1] >= 0
        trains, planned = trains & upload(is_own, batch.device), min(planned, int(is_own.sum()))
        table[1] = table[1].clip(min=0)
    if batch.device.type == "cpu":
        places = trains.nonzero()[:, 0]
    else:
        places = trains.logical_not().argsort(stable=True)[:planned]
    own, before, sequences = upload(table, batch.device)[:, places]
    ids = batch.input_ids if batch.tree else batch.labels
    return TrainedTokens(before, ids.flatten()[own].clamp(min=0), sequences, places, trains[places].float())


def sample_scales(batch: BatchData) -> np.ndarray:
    """Return, for each real sequence, the weight that the step's mean alone gives each of its tokens."""
    counts = np.maximum(batch.sequences.real().loss_tokens, 1)
    return counts ** -EXPONENTS[batch.context.loss_mean] / max(batch.loss_divisor, 1)


def token_weights(batch: BatchData, tokens: TrainedTokens) -> torch.Tensor:
    """Return each trained token's weight in the step's loss."""
    if (readers := _READERS.get()) is not None:
        readers.append(batch)
    weights = tokens.counts * upload(sample_scales(batch).astype(np.float32), batch.device)[tokens.sequences]
    for factor in stored_weights(batch):
        weights = weights * factor[tokens.places]
    return weights


def sequence_weights(batch: BatchData) -> torch.Tensor:
    """Return each real sequence's weight in a loss that has one term for each sequence of the step."""
    if (readers := _READERS.get()) is not None:
        readers.append(batch)
    if batch.context.loss_mean == "sqrt":
        raise ConfigError("loader.loss_mean is 'sqrt', but this loss has one term a sequence. Leave it out.")
    lengths = batch.sequences.real().length
    on_host = (record.get(LOSS_WEIGHT) for record in sample_values(batch))
    if LOSS_WEIGHT in list(batch.fields) or any(np.size(value) > 1 for value in on_host):  # type: ignore[arg-type]
        raise ConfigError(
            f"The samples have a {LOSS_WEIGHT} for each token or message, but this loss has one term a "
            "sequence. Give each record one weight."
        )
    weights = torch.full((len(lengths),), 1 / max(batch.step_totals[1], 1), device=batch.device)
    for factor in stored_weights(batch):
        weights = weights * factor[upload(lengths.cumsum() - 1, batch.device)]
    return weights


def loss_targets(batch: BatchData) -> LossTargets:
    tokens = list_trained_tokens(batch)
    return LossTargets(tokens.slots, tokens.targets, token_weights(batch, tokens))


@contextlib.contextmanager
def requiring_weights(batch: BatchData, taker: str, passed: Collection[str] = ()) -> Iterator[None]:
    """Run a loss that is not ours, and refuse it afterwards if the batch has weights that it never read."""
    readers: list[BatchData] = []
    before = _READERS.set(readers)
    try:
        yield
    finally:
        _READERS.reset(before)
    if not readers:
        refuse_weights(batch, taker, passed)
