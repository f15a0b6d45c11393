"""A context-parallel rank's part of a batch, in the layouts that other attention code expects."""

from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from streampack.base.arrays import offsets_of, span_indices
from streampack.batch.data import BatchData
from streampack.batch.targets import list_trained_tokens, token_weights
from streampack.batch.tensors.spans import upload
from streampack.errors import ConfigError
from streampack.formats.samples.tokens import IGNORE

Layout = Literal["contiguous", "zigzag_row", "zigzag_sample"]


class ContextPart(NamedTuple):
    """The tensors are [rows, width / cp_size, ...]. The boundaries are those of the whole rows end to end."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    targets: torch.Tensor  # the next token, or -100 where there is no loss
    weights: torch.Tensor  # of the targets: float32, and divided by the step's total
    fields: dict[str, torch.Tensor]  # not shifted
    cu_seqlens: torch.Tensor  # int32; padding belongs to the sequence before it
    max_seqlen: int


class WholeRows(NamedTuple):
    """The rows that the ranks divide. They may be a slot narrower than the batch's, or padded."""

    starts: np.ndarray  # of each sequence, in the flattened batch
    kept: np.ndarray  # its slots there
    sizes: np.ndarray  # those with the padding that the layout needs
    cu_seqlens: torch.Tensor
    max_seqlen: int


def context_part(
    batch: BatchData, cp_rank: int | None = None, cp_size: int | None = None, *, layout: Layout = "contiguous"
) -> ContextPart:
    """Return a rank's part of every row. The rank and the size are by default those of the loader's mesh.

    `contiguous` gives rank r the r-th of cp_size parts. The zigzags cut each row, or each sample, into
    2 * cp_size chunks, and give it the r-th from either end, so that causal attention costs all ranks the
    same: of [1, 2, 3, 4], rank 0 of 2 gets [1, 4]. Wrapped rows of L + 1 tokens that overlap give L inputs.
    """
    if cp_rank is None and cp_size is None:
        cp_rank, cp_size = batch.input_form.context_rank, batch.input_form.context_size
    if cp_rank is None or cp_size is None or not 0 <= cp_rank < cp_size:
        raise ConfigError(f"cp_rank is {cp_rank} and cp_size is {cp_size}: a rank lies in 0..cp_size-1.")
    whole, (rows, width) = whole_rows(batch, cp_size, layout), batch.input_ids.shape
    columns = span_indices(np.zeros_like(whole.sizes), whole.sizes)
    is_kept = columns < whole.kept.repeat(whole.sizes)
    slots = np.where(is_kept, whole.starts.repeat(whole.sizes) + columns, rows * width)
    sizes = whole.sizes if layout == "zigzag_sample" else np.full(rows, len(slots) // rows)
    numbers = [cp_rank] if layout == "contiguous" or cp_size == 1 else [cp_rank, 2 * cp_size - 1 - cp_rank]
    chunks = sizes // (len(numbers) * cp_size)
    firsts = offsets_of(sizes)[:-1, None] + chunks[:, None] * numbers
    index = upload(slots[span_indices(firsts.ravel(), chunks.repeat(len(numbers)))], batch.device)

    def take(values: torch.Tensor, pad: float) -> torch.Tensor:
        flat = torch.cat([values.flatten(0, 1), values.new_full((1, *values.shape[2:]), pad)])
        return flat.index_select(0, index).unflatten(0, (rows, -1))

    tokens, pads = list_trained_tokens(batch, whole=True), batch.context.pads
    weights = token_weights(batch, tokens)
    return ContextPart(
        take(batch.input_ids, pads["input_ids"]),
        take(batch.position_ids, 0),
        take(batch.labels.roll(-1, 1), IGNORE),
        take(weights.new_zeros(rows * width).index_copy(0, tokens.slots, weights).view(rows, width), 0),
        {name: take(values, pads.get(name, 0)) for name, values in batch.fields.items()},
        whole.cu_seqlens,
        whole.max_seqlen,
    )


def whole_rows(batch: BatchData, cp_size: int, layout: Layout) -> WholeRows:
    """Return the sequences of the rows that so many ranks divide. It is the same on all of them."""
    _check(batch, cp_size, layout)
    (rows, width), is_joined = batch.input_ids.shape, batch.context.parts is not None
    starts = batch.sequences.start
    given = np.diff(starts, append=rows * width)
    ends_row = (starts + given) % width == 0
    kept = given
    if batch.context.has_extra_slot and width > 1:  # a pack's last token predicts nothing
        ends_pack = (starts + given) % batch.context.width == 0 if batch.mb_spec.static else ends_row
        kept = given - (given > 1 if is_joined and rows == 1 else ends_pack)
    multiple = cp_size if layout == "contiguous" or cp_size == 1 else 2 * cp_size
    if layout == "zigzag_sample":
        sizes = kept + -kept % multiple
    else:
        sizes = kept + ends_row * (-(kept.sum() // rows) % multiple)
    if np.array_equal(sizes, given):
        return WholeRows(starts, kept, sizes, batch.cu_seqlens_padded, batch.max_seqlen)
    # Their number and the longest length follow from the batch's own, so fixed shapes stay fixed.
    bounds = np.pad(offsets_of(sizes), (0, len(batch.cu_seqlens_padded) - len(sizes) - 1), "edge")
    padding = (
        -(batch.max_seqlen - 1) % multiple - 1 if is_joined and batch.context.has_extra_slot else multiple - 1
    )
    longest = min(max(batch.max_seqlen + padding, int(sizes.max())), int(sizes.sum()) // rows)
    return WholeRows(starts, kept, sizes, upload(bounds.astype(np.int32), batch.device), longest)


def _check(batch: BatchData, cp_size: int, layout: Layout) -> None:
    if layout not in get_args(Layout):
        raise ConfigError(f"layout is {layout!r}. Choose from {', '.join(get_args(Layout))}.")
    if cp_size < 1:
        raise ConfigError(f"cp_size is {cp_size}, but it counts ranks. Pass 1 or more.")
    batch.refuse_trees("A row with one target for each slot")
    if batch.media:
        held = " and ".join(media.processor.kind.plural for media in batch.media)
        raise ConfigError(
            f"The data holds {held}, which context_part and Megatron's row would leave out. Use "
            "model_inputs()."
        )
    # Judged by the settings, not by this batch's lengths, so that all ranks fail, and at the first step.
    context, chunks = batch.context, 2 * cp_size
    if layout != "zigzag_sample" or cp_size == 1 or not batch.multiple % chunks:
        return
    if not (context.has_extra_slot and context.parts is not None):
        raise ConfigError(
            f"packing.make_sequence_length_divisible_by is {batch.multiple}, but {cp_size} context-parallel "
            f"ranks cut each sample into {chunks} equal chunks. Set it to a multiple of {chunks}, or cut "
            "whole rows, with layout='zigzag_row'."
        )
