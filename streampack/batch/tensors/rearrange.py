"""Micro-batches of even workload from a TensorDict, and the way back."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from streampack.base.arrays import offsets_of
from streampack.batch.micro.allocate import first_fit, join_adjacent, split_adjacent
from streampack.batch.micro.balance import repair, widen
from streampack.batch.tensors.constructors import Rows, jagged, ragged_dim_of
from streampack.batch.tensors.partition import partition_tensor_dict, row_count
from streampack.batch.tensors.spans import OLD_LOG_PROBS, RolloutIndices, move_spans
from streampack.errors import InputError, PackingError
from streampack.packing.bins import Bins, as_lengths, whole_number
from streampack.packing.karmarkar_karp import difference
from streampack.packing.pack import round_up

# A transformer layer of hidden size h costs about 6 * h * L + L ** 2 for L tokens; verl takes h = 4096.
_COST_PER_TOKEN = 24576


def rearrange_micro_batches(
    batch: TensorDictBase,
    max_token_len: int,
    dp_group: Any = None,
    num_batches_divided_by: int | None = None,
    same_micro_num_in_dp: bool = True,
    min_num_micro_batch: int | None = None,
    use_dynamic_bsz_balance: bool = True,
    force_group_size: int = 1,
) -> tuple[list[TensorDict], list[list[int]]]:
    """Cut `batch` into micro-batches of even workload and at most `max_token_len` real tokens each.

    Returns them with the rows of each. Lengths are those of a jagged `input_ids`, or else the sums of
    `attention_mask`. With `dp_group`, every rank must call this; all get the same count, or all raise.

    Args:
        num_batches_divided_by: The count is a multiple of this.
        same_micro_num_in_dp: False ignores `dp_group`.
        min_num_micro_batch: The least count.
        use_dynamic_bsz_balance: Put the heaviest in the middle, which shortens a pipeline's bubbles.
        force_group_size: This many adjacent rows stay together.
    """
    group = dp_group if same_micro_num_in_dp else None
    try:
        capacity = whole_number("max_token_len", max_token_len)
        divisor = 1 if num_batches_divided_by is None else num_batches_divided_by
        divisor = whole_number("num_batches_divided_by", divisor)
        least = whole_number("min_num_micro_batch", min_num_micro_batch or 1)
        run = whole_number("force_group_size", force_group_size)
        lengths = as_lengths(_row_lengths(batch))
        items = join_adjacent(lengths, run, "force_group_size", capacity, "max_token_len")
        workloads = as_lengths((lengths * (lengths + _COST_PER_TOKEN)).reshape(-1, run).sum(axis=1))
    except Exception:
        _agree(0, 0, 1, group, failed=True)
        raise

    count = _agree(max(least, -(-int(items.sum()) // capacity)), len(items), divisor, group)
    bins = repair(difference(workloads, count), count, items, workloads, capacity)
    # The token total only bounds the count from below. First fit gives one that is sure to keep the cap.
    filled = bins or first_fit(items, capacity)
    final_count = _agree(max(count, len(filled)), len(items), divisor, group)
    if final_count > count:
        bins = repair(difference(workloads, final_count), final_count, items, workloads, capacity)
    bins = bins or widen(filled, final_count, items, workloads, capacity)

    if use_dynamic_bsz_balance:
        falling = np.lexsort((bins.indices[bins.offsets[:-1]], bins.loads(workloads)))[::-1].tolist()
        lists = bins.tolist()
        bins = Bins.from_lists(lists[number] for number in falling[::2][::-1] + falling[1::2])
    bins = split_adjacent(bins, run)
    return partition_tensor_dict(batch, bins), bins.tolist()


def restore_order(outputs: Any, indices: Sequence[Sequence[int]], like: str | None = None) -> Any:
    """Put rows back in the order of the batch that they were cut from.

    `outputs` is a list with one entry for each micro-batch (tensors, dense or jagged; TensorDicts; or
    lists), or one tensor or TensorDict that joins them. `indices` are the rows of each micro-batch.

    With the indices of `pack_batch`, jagged outputs with a value for each token come back in the layout of
    the rollouts' field `like`: by default `old_log_probs` if they have it, and otherwise `input_ids`.
    """
    parts = [outputs] if isinstance(outputs, Tensor | TensorDictBase) else list(outputs)
    lists = [rows.tolist() if hasattr(rows, "tolist") else rows for rows in indices]
    order = np.fromiter(chain.from_iterable(lists), np.int64)
    inverse = np.argsort(order)
    if not len(order) or (order[inverse] != np.arange(len(order))).any():
        raise PackingError(
            f"indices must name each of {len(order)} rows exactly once. Pass the lists that cut the batch."
        )
    try:
        sizes = [part.shape[0] if isinstance(part, Tensor) else len(part) for part in parts]
    except (TypeError, IndexError) as error:
        raise InputError("Each output must have one row for each sample of its micro-batch.") from error
    expected = [len(order)] if len(parts) == 1 else [len(rows) for rows in lists]
    if sizes != expected:
        raise PackingError(
            f"The outputs have {sizes} rows, but the indices call for {expected}. "
            "Pass one output for each micro-batch, in the order of the indices."
        )
    if all(isinstance(part, list | tuple) for part in parts):
        rows = list(chain.from_iterable(parts))
        return [rows[place] for place in inverse]
    if (
        isinstance(indices, RolloutIndices)
        and (as_given := _as_given(parts, order, indices, like)) is not None
    ):
        return as_given
    if like is not None:
        raise InputError(
            "like= needs the indices of pack_batch, and jagged outputs with a value for each token."
        )
    joined = TensorDict({"outputs": _concatenate(parts)}, batch_size=[len(order)])
    return partition_tensor_dict(joined, [inverse])[0].get("outputs")


def _as_given(
    parts: list[Any], order: np.ndarray, indices: RolloutIndices, like: str | None
) -> Tensor | None:
    """The outputs in the rollouts' layout, or None if they do not have a value for each token."""
    if not all(getattr(part, "layout", None) == torch.jagged and ragged_dim_of(part) == 1 for part in parts):
        return None
    joined, lengths = _concatenate(parts), indices.lengths
    if not np.array_equal(_jagged_lengths(joined).cpu().numpy(), lengths[order]):
        return None
    values, starts = joined.values(), joined.offsets().cpu().numpy().astype(np.int64)[np.argsort(order)]
    name = like or (OLD_LOG_PROBS if OLD_LOG_PROBS in indices.layouts else "input_ids")
    if name not in indices.layouts:
        if like is not None:
            raise InputError(
                f"like is {like!r}, but the rollouts' per-token tensors are {list(indices.layouts)}."
            )
        bounds = offsets_of(lengths)
        rows = Rows(torch.from_numpy(bounds).to(values.device), int(lengths.max()), int(lengths.min()))
        return jagged(move_spans(values, starts, lengths, bounds[:-1], int(bounds[-1])), rows, 1)
    given, spans = indices.layouts[name]
    total = len(given.values()) if given.is_nested else given.shape[0] * given.shape[1]
    moved = move_spans(values, starts + spans.firsts, spans.counts, spans.starts, total)
    if not given.is_nested:
        return moved.unflatten(0, given.shape[:2])
    return torch.nested.nested_tensor_from_jagged(moved.to(given.device), given.offsets(), given.lengths())


def _jagged_lengths(rows: Any) -> Tensor:
    return rows.offsets().diff() if rows.lengths() is None else rows.lengths()


def _row_lengths(batch: TensorDictBase) -> Tensor:
    row_count(batch)
    ids, mask = batch.get("input_ids", None), batch.get("attention_mask", None)
    for field in (ids, mask):
        if isinstance(field, Tensor) and field.layout == torch.jagged:
            return _jagged_lengths(field)
    if not isinstance(mask, Tensor) or mask.is_nested or mask.ndim != 2:
        raise InputError(
            "Lengths come from a jagged input_ids or from an attention_mask of shape [rows, width], "
            f"and the batch has neither. Its keys are {list(batch.keys())}."
        )
    return mask.sum(dim=1, dtype=torch.int64)


def _agree(count: int, items: int, divisor: int, group: Any, failed: bool = False) -> int:
    """The highest count of any rank, rounded up. All ranks see the same numbers, so all pass or raise."""
    where = "the batch"
    if group is not None:
        culprit = dist.get_rank(group) if failed else -1
        backend = str(dist.get_backend(group))
        device = "cpu" if "gloo" in backend or "cpu" in backend else torch.accelerator.current_accelerator()
        shared = torch.tensor([count, -items, divisor, -divisor, culprit], device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        count, fewest, divisor, smallest, culprit = shared.tolist()
        items, where = -fewest, "the smallest batch among the ranks"
        if culprit >= 0 and not failed:
            raise PackingError(f"Rank {culprit} of dp_group cannot cut its batch. Its own error says why.")
        if divisor != -smallest and not failed:
            raise PackingError(
                f"num_batches_divided_by must be equal on all ranks: {-smallest} and {divisor}."
            )
    count = round_up(count, divisor)
    if count > items and not failed:
        raise PackingError(
            f"{count} micro-batches are needed, but {where} has only {items} samples or forced groups. "
            "Pass more samples, raise max_token_len, or lower min_num_micro_batch or num_batches_divided_by."
        )
    return count


def _concatenate(parts: Sequence[Any], name: str = "outputs") -> Any:
    """Join along the first dimension. Unlike `torch.cat`, it takes jagged fields of any layout."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(is_non_tensor(part) for part in parts):
        return _join_non_tensors(parts)
    if all(isinstance(part, TensorDict) for part in parts):
        keys = list(first.keys())
        for number, part in enumerate(parts):
            if odd := set(keys).symmetric_difference(part.keys()):
                raise InputError(f"Micro-batches 0 and {number} of {name} differ in the keys {sorted(odd)}.")
        fields = {key: _concatenate([part.get(key) for part in parts], f"{name}.{key}") for key in keys}
        names = first.names if any(first.names) else None
        return TensorDict(fields, batch_size=_joined_size(parts), device=first.device, names=names)
    try:
        if all(isinstance(part, Tensor) and part.layout == torch.jagged for part in parts):
            return _join_jagged(parts)
        return torch.cat(list(parts))
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The micro-batches of {name} cannot be joined ({error}). They must be of one kind and differ "
            "only in their number of rows: pad them to one width, or make them jagged."
        ) from error


def _joined_size(parts: Sequence[Any]) -> list[int]:
    return [sum(part.batch_size[0] for part in parts), *parts[0].batch_size[1:]]


def _join_non_tensors(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if not any(isinstance(part, NonTensorStack) for part in parts) and all(
        _same(part.data, first.data) for part in parts
    ):
        return type(first)(first.data, batch_size=_joined_size(parts), device=first.device)
    return NonTensorStack(*[entry for part in parts if len(part) for entry in part.unbind(0)])


def _same(one: Any, other: Any) -> bool:
    try:
        return one is other or (one == other) is True
    except (ValueError, RuntimeError):  # containers of arrays have no single truth value
        return False


def _join_jagged(parts: Sequence[Any]) -> Tensor:
    """The result keeps whatever holes the parts have."""
    ragged_dim = ragged_dim_of(parts[0])
    values, starts, lengths, end = [], [], [], 0
    for part in parts:
        offsets = part.offsets()
        values.append(part.values())
        starts.append(offsets[:-1] + end)
        lengths.append(offsets.diff() if part.lengths() is None else part.lengths())
        end += values[-1].shape[ragged_dim - 1]
    offsets = torch.cat([*starts, starts[0].new_full([1], end)])
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(values, ragged_dim - 1), offsets, torch.cat(lengths), jagged_dim=ragged_dim
    )
