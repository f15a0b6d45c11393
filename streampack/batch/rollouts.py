"""Rollouts as RL frameworks hold them: token records, or jagged or padded tensors with a row for each.

A field that is shorter than its row is aligned to the row's end, as in a record of token ids. That is
where a response lies, with its padding.
"""

import contextlib
import dataclasses
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError, check
from streampack.base.jit import kernel
from streampack.batch.rollout_media import GivenMedia, has_planes, take_media
from streampack.batch.tensors.spans import OLD_LOG_PROBS, RowSpans, move_spans
from streampack.formats.samples.masks import (
    FIELD_MASKS,
    RESPONSE_MASK,
    ROLLOUT_MASKS,
    TOOL_MASKS,
    is_unknown_mask_name,
    misaligned,
    refuse_unknown_mask,
)
from streampack.formats.samples.media_fields import media_fields, refuse_unread_media
from streampack.formats.samples.packed_rows import (
    BORDER_NAMES,
    POSITIONS,
    SEQ_LENGTHS,
    position_restarts,
    shows_several,
)
from streampack.formats.samples.record import number_rows
from streampack.formats.samples.tokens import ROLES, as_mask, check_ids, read_token_row
from streampack.media.kinds import refuse_payloads

_MASKS = (*ROLES["loss_mask"], "labels")
_RESPONSES = "responses"
_USED_UP = ("input_ids", "attention_mask", "position_ids", "prompts", _RESPONSES, *_MASKS)
_UNPACK = "give each sample a row of its own"


class _Ragged(NamedTuple):
    """Row i has values[starts[i] : starts[i] + sizes[i]]."""

    values: Tensor
    starts: np.ndarray
    sizes: np.ndarray
    given: Any  # the tensor that held all rows, or the list of them


@dataclasses.dataclass
class Rollouts:
    """Ids and mask are on the host, without padding: sequence i has offsets[i]..offsets[i + 1]."""

    device: torch.device
    offsets: np.ndarray
    ids: np.ndarray
    mask: np.ndarray  # uint8
    per_token: dict[str, tuple[Tensor, RowSpans]]
    layouts: dict[str, tuple[Any, RowSpans]]  # of the fields that were one tensor
    columns: dict[str, Tensor]  # with one entry for each sequence
    others: dict[str, list[Any]]
    media: list[str]  # the fields that hold media which the user hands to the model
    delivered: GivenMedia | None = None  # those that the batches deliver


def _numbers(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.ndim else None
    return number_rows(value)


def _from_lists(rows: list[list[Any]]) -> _Ragged | None:
    """Plain numbers, which `struct` reads several times faster than numpy does."""
    sizes = np.array(list(map(len, rows)))
    starts = offsets_of(sizes)
    for code in "qf":  # floats only if some number is no integer
        values = np.empty(starts[-1], code)
        with contextlib.suppress(struct.error, OverflowError, TypeError):
            for row, start in zip(rows, (starts * values.itemsize).tolist(), strict=False):
                if row and not isinstance(row[0], int | float):
                    return None
                struct.Struct(f"{len(row)}{code}").pack_into(values.data, start, *row)
            return _Ragged(torch.from_numpy(values), starts[:-1], sizes, rows)
    return None


def _as_tensor(array: Any) -> Any:
    return torch.as_tensor(array, device="cpu") if isinstance(array, np.ndarray) else array


def _from_rows(rows: list[Any]) -> _Ragged | None:
    """The rows end to end, or None unless every one is an array or a list of numbers."""
    kinds = set(map(type, rows))
    if kinds == {list} and (column := _from_lists(rows)):
        return column
    arrays = rows if kinds == {np.ndarray} or kinds == {Tensor} else list(map(_numbers, rows))
    try:
        sizes = np.array([array.shape[0] for array in arrays])
        if any(isinstance(array, Tensor) for array in arrays):
            values = torch.cat(arrays if arrays is rows else list(map(_as_tensor, arrays)))
        else:
            joined = np.concatenate(arrays)
            is_wide_unsigned = joined.dtype.kind == "u" and joined.itemsize > 1
            values = torch.from_numpy(joined.astype(np.int64) if is_wide_unsigned else joined)
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
        return None
    return _Ragged(values, offsets_of(sizes)[:-1], sizes, rows)


def _from_tensor(tensor: Any) -> _Ragged | None:
    if tensor.layout == torch.jagged:
        if not isinstance(tensor.shape[1], torch.SymInt):
            return None
        edges, lengths = tensor.offsets().cpu().numpy().astype(np.int64), tensor.lengths()
        sizes = np.diff(edges) if lengths is None else lengths.cpu().numpy().astype(np.int64)
        values = tensor.values()
        is_inside = min(edges.min(), sizes.min()) >= 0 and (edges[:-1] + sizes).max() <= len(values)
        check(is_inside, "the offsets of a jagged tensor do not fit its values")
        return _Ragged(values, edges[:-1], sizes, tensor)
    if tensor.is_nested:
        return _from_rows(list(tensor.unbind()))
    if tensor.ndim < 2:
        return None
    rows, width = tensor.shape[:2]
    return _Ragged(tensor.flatten(0, 1), np.arange(rows) * width, np.full(rows, width), tensor)


def _by_name(rollouts: Any) -> dict[str, Any]:
    """Each field as a tensor or as a list, with an entry for each rollout."""
    if isinstance(rollouts, Sequence):
        check(all(isinstance(each, Mapping) for each in rollouts), "each must be a dict with input_ids")
        names = dict.fromkeys(name for record in rollouts for name in record)
        return {name: [record.get(name) for record in rollouts] for name in names}
    check(
        hasattr(rollouts, "items"),
        f"they are a {type(rollouts).__name__}, not a list of records or a TensorDict",
    )
    flat = rollouts.flatten_keys(".") if hasattr(rollouts, "flatten_keys") else rollouts
    return {name: _tensor_or_list(value) for name, value in flat.items()}


def _tensor_or_list(column: Any) -> Any:
    if isinstance(column, Tensor | list):
        return column
    return column.tolist() if hasattr(column, "tolist") else list(column)


@kernel
def _nonzero_spans(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, count: bool) -> np.ndarray:
    """For each row, its first value that is not 0, the end of the last, and with `count` their number."""
    spans = np.zeros((3, len(starts)), np.int64)
    for row in range(len(starts)):
        row_values = values[starts[row] : starts[row] + sizes[row]]
        first, end, total = 0, len(row_values), 0
        while first < end and not row_values[first]:
            first += 1
        while first < end and not row_values[end - 1]:
            end -= 1
        inner = row_values[first : end if count else first]
        for index in range(len(inner)):
            total += inner[index] != 0
        spans[0, row], spans[1, row], spans[2, row] = first, end, total
    return spans


def _host(values: Tensor) -> np.ndarray:
    values = values.detach().cpu()
    return (
        (values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).contiguous().numpy()
    )


def _check_rows(is_right: np.ndarray, problem: str) -> None:
    if not is_right.all():
        raise FormatError(f"in rollout {is_right.argmin()}, {problem}")


class _Reader:
    def __init__(self, given: dict[str, Any]) -> None:
        check(len(given.get("input_ids", ())), "there are none, or they have no input_ids")
        self.given, self.count = given, len(given["input_ids"])
        for name, value in given.items():
            check(len(value) == self.count, f"{name!r} has {len(value)} rows, and input_ids has {self.count}")
        self.ragged = {
            name: (_from_tensor if isinstance(value, Tensor) else _from_rows)(value)
            for name, value in given.items()
        }
        self.ids = self.flat("input_ids")
        self.firsts, self.ends = np.zeros(self.count, np.int64), self.ids.sizes
        if "attention_mask" in given:
            real = self.flat("attention_mask")
            _check_rows(real.sizes == self.ids.sizes, "attention_mask is not as long as input_ids")
            values = _host(real.values)
            check(values.max(initial=0) <= 1, "attention_mask numbers the samples of packed rows; " + _UNPACK)
            self.firsts, self.ends, counts = _nonzero_spans(values, real.starts, real.sizes, True)
            _check_rows(self.ends - self.firsts == counts, "attention_mask has a 0 between real tokens")
        _check_rows(self.ends > self.firsts, "input_ids is empty, or holds nothing but padding")
        self.offsets = offsets_of(self.ends - self.firsts)

    def flat(self, name: str) -> _Ragged:
        column = self.ragged[name]
        if column is None or column.values.ndim != 1:
            raise FormatError(f"{name} must be one row of numbers in every rollout")
        return column

    def spans(self, name: str, column: _Ragged) -> RowSpans:
        _check_rows(column.sizes <= self.ids.sizes, f"{name!r} has more values than there are tokens")
        begins = self.ids.sizes - column.sizes
        firsts = np.clip(begins, self.firsts, self.ends)
        return RowSpans(
            column.starts + np.maximum(firsts - begins, 0), self.ends - firsts, firsts - self.firsts
        )

    def compact(self, name: str, values: Tensor | None = None) -> np.ndarray:
        column = self.flat(name)
        starts, counts, firsts = self.spans(name, column)
        values = column.values if values is None else values
        return _host(move_spans(values, starts, counts, self.offsets[:-1] + firsts, int(self.offsets[-1])))

    def _check_alignment(self, name: str, trained: np.ndarray | None) -> None:
        """Refuse a mask that ends with the response, in a row that goes on with padding."""
        column = self.flat(name)
        suspect = (column.sizes < self.ids.sizes) & (self.ends < self.ids.sizes) & (column.sizes > 0)
        if not suspect.any():
            return
        if name in TOOL_MASKS and trained is not None:
            fits = self.ids.sizes - column.sizes <= self.first_losses(trained)
        else:
            lasts = torch.from_numpy(np.where(suspect, column.starts + column.sizes - 1, 0))
            fits = _host(column.values[lasts]) == 0
        _check_rows(~suspect | fits, misaligned(name))

    def first_losses(self, mask: np.ndarray) -> np.ndarray:
        """The slot of each padded row's first token with a loss."""
        return self.firsts + _nonzero_spans(mask, self.offsets[:-1], np.diff(self.offsets), False)[0]

    def tokens(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids, and as uint8 what all masks allow; None if there is no mask."""
        names = [name for name in _MASKS if name in self.given]
        if not names and RESPONSE_MASK in self.given:
            names = [RESPONSE_MASK]
        columns = {"input_ids": self.compact("input_ids")}
        for name in names:
            if name == "labels":
                _check_rows(self.flat(name).sizes == self.ids.sizes, "labels are not as long as input_ids")
            self._check_alignment(name, None)
            columns["loss_mask" if name == RESPONSE_MASK else name] = self.compact(name)
        if not names and _RESPONSES in self.given:
            columns["loss_mask"] = self.compact(
                _RESPONSES, torch.ones_like(self.flat(_RESPONSES).values, dtype=torch.bool)
            )
        row = read_token_row(columns)
        check_ids(row.ids)
        mask = row.mask
        for name in ROLLOUT_MASKS:
            if name in self.given:
                self._check_alignment(name, None if mask is None else mask.view(np.uint8))
                allowed = as_mask(self.compact(name), name)
                mask = allowed if mask is None else mask & allowed
        return row.ids, None if mask is None else mask.view(np.uint8)

    def check_positions(self) -> None:
        column = self.ragged[POSITIONS]
        problem = f"{POSITIONS} do not count the tokens from 0, as batches do"
        if column is None or column.values.ndim != 1 or (column.sizes != self.ids.sizes).any():
            raise FormatError(f"{problem}; give this field another name")
        first, last = (
            _host(column.values[torch.from_numpy(column.starts + at)]) for at in (self.firsts, self.ends - 1)
        )
        counts_up = (first == 0) & (last == self.ends - self.firsts - 1)
        if not counts_up.all() and len(position_restarts(self.compact(POSITIONS), self.offsets)):
            _check_rows(counts_up, f"{problem}; if it is a packed row, {_UNPACK}")
        _check_rows(counts_up, f"{problem}; give this field another name")

    def rows(self, name: str) -> list[Any]:
        given = self.given[name]
        return list(given.cpu().unbind()) if isinstance(given, Tensor) else given

    def refuse_unread(self, accepted: Collection[str], *, has_mask: bool) -> None:
        """Refuse packed rows, and a mask under an unknown name where there is no other."""
        for name in self.given:
            if name in accepted:
                continue
            if name in (SEQ_LENGTHS, *BORDER_NAMES):
                is_single = [not shows_several(name, row) for row in self.rows(name)]
                _check_rows(np.array(is_single), f"{name!r} shows that it is a packed row; {_UNPACK}")
            elif not has_mask and is_unknown_mask_name(name):
                for row in self.rows(name):
                    refuse_unknown_mask({name: row}, ())


def _fits(name: str, column: _Ragged, fitting: list[np.ndarray]) -> bool:
    """Whether it has one of these sizes in every rollout. To have it in nearly all is a mistake."""
    best = max((column.sizes == sizes for sizes in fitting), key=np.count_nonzero)
    if column.sizes.max() <= 1 or name == "prompts":
        return False
    if best.mean() > 0.5 and column.sizes.min() < column.sizes.max():
        _check_rows(
            best,
            f"{name!r} has no value for each token, as it has in most; mend it, or name it in per_sample",
        )
    return bool(best.all())


def read_rollouts(
    rollouts: Any, per_token: Collection[str], per_sample: Collection[str], takes_media: Callable[[], bool]
) -> Rollouts:
    """A field is per-token if, in every rollout, it is as long as the row or as the response."""
    by_name, named = _by_name(rollouts), {*per_token, *per_sample}
    refuse_payloads(by_name)
    held, delivered = media_fields(by_name), None
    if named.isdisjoint(held) and (held or has_planes(by_name)) and takes_media():
        delivered = take_media(by_name) if held else None
        if has_planes(by_name):
            del by_name[POSITIONS]
    refuse_unread_media(by_name, named)
    reader = _Reader(by_name)
    ids, mask = reader.tokens()
    reader.refuse_unread(named, has_mask=mask is not None)
    mask = np.ones(len(ids), np.uint8) if mask is None else mask
    if POSITIONS in reader.given:
        reader.check_positions()
    for name in per_token:
        check(name in reader.given, f"per_token names {name!r}, which they do not have")
    first_losses = reader.first_losses(mask)
    fitting = [reader.ids.sizes, reader.ids.sizes - first_losses]
    of_response = (*FIELD_MASKS, "completion_mask", _RESPONSES)
    fitting += [column.sizes for name in of_response if (column := reader.ragged.get(name))]
    result = Rollouts(
        reader.ids.values.device, reader.offsets, ids, mask, {}, {}, {}, {}, media_fields(by_name), delivered
    )
    for name, given in reader.given.items():
        column = reader.ragged[name]
        is_named = name in per_token or name in (OLD_LOG_PROBS, *FIELD_MASKS)
        if name in per_sample or not (is_named or (column and _fits(name, column, fitting))):
            if name in _USED_UP:
                continue
            if isinstance(given, Tensor) and not given.is_nested:
                result.columns[name] = given
            else:
                rows = given.unbind() if isinstance(given, Tensor) else given
                result.others[name] = [
                    each.item() if getattr(each, "ndim", 1) == 0 else each for each in rows
                ]
            continue
        if column is None:
            raise FormatError(f"{name!r} must be per-token, but it is not a list of numbers in every rollout")
        spans = reader.spans(name, column)
        if isinstance(column.given, Tensor):
            result.layouts[name] = given, spans
        if name not in _USED_UP:
            is_unpadded = reader.ends == reader.ids.sizes
            covers = reader.ids.sizes - column.sizes <= first_losses
            _check_rows(is_unpadded | covers, misaligned(name))
            result.per_token[name] = column.values.to(result.device), spans
    return result
