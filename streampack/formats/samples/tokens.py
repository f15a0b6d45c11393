"""The columns that make a sample's token ids and its loss mask, and what each of them means."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from streampack.base.checks import FormatError, check

IGNORE = -100
MAX_TOKEN_ID = 2**31 - 1
# For each role, the names that are tried when the field map gives none.
ROLES = {
    "input_ids": ("input_ids",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
}
ROLE_NAMES = tuple(name for names in ROLES.values() for name in names)


class TokenRow(NamedTuple):
    """A record's tokens as they were given, padding included."""

    ids: np.ndarray
    mask: np.ndarray | None  # true where every mask and the labels give a loss; None if there are none
    real: np.ndarray | None  # false on padding; None if there is no attention mask

    def trained(self) -> np.ndarray | None:
        """Return the mask, less the padding."""
        if self.mask is None or self.real is None:
            return self.real if self.mask is None else self.mask
        return self.mask & self.real


class TokenRows(NamedTuple):
    """Checked samples of nothing but ids and a mask, end to end."""

    ids: np.ndarray
    mask: np.ndarray | None  # uint8
    bounds: np.ndarray  # sample i lies in bounds[i]..bounds[i + 1]

    def cut(self, first: int, end: int) -> "TokenRows":
        span = slice(self.bounds[first], self.bounds[end])
        mask = None if self.mask is None else self.mask[span]
        return TokenRows(self.ids[span], mask, self.bounds[first : end + 1] - span.start)


def names_for(role: str, field_map: Mapping[str, str]) -> tuple[str, ...]:
    return (field_map[role],) if role in field_map else ROLES[role]


def files_named(name: str) -> list[str]:
    """Return the endings of the tar members that may hold a column."""
    return [name.lower() + ending for ending in ("", ".npy", ".json")]


def files_for(role: str, field_map: Mapping[str, str]) -> list[str]:
    return [file for name in names_for(role, field_map) for file in files_named(name)]


def token_names(field_map: Mapping[str, str]) -> set[str]:
    """File names and JSON keys that make the tokens and labels, and so are no further fields."""
    keys = {name for role in ROLES for name in names_for(role, field_map)}
    return keys | {name for role in ROLES for name in files_for(role, field_map) if name != "json"}


def to_numpy(value: Any) -> Any:
    """Return torch tensors and numpy scalars as numpy arrays and Python scalars; anything else as it is."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def as_vector(value: Any, name: str, kinds: Collection[str]) -> np.ndarray:
    try:
        array = np.asarray(to_numpy(value))
    except (ValueError, TypeError, OverflowError):
        raise FormatError(f"{name} is not a flat list of numbers") from None
    if array.ndim == 2 and len(array) == 1:  # as tokenizers return a batch of one
        array = array[0]
    if array.ndim != 1:
        raise FormatError(f"{name} has shape {array.shape}; it must have one dimension")
    if not array.size:
        return array.astype(np.int32)
    if array.dtype.kind not in kinds:
        raise FormatError(f"{name} holds {array.dtype} values, not integers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_mask(value: Any, name: str) -> np.ndarray:
    values = as_vector(value, name, "biuf")
    mask = values != 0
    is_whole = values.dtype.kind != "f" and len(values)  # then the extremes tell, and faster
    check(
        values.min() >= 0 and values.max() <= 1 if is_whole else (values == mask).all(),
        f"{name} holds values other than 0 and 1",
    )
    return mask


def check_ids(ids: np.ndarray, vocab_size: int | None = None) -> None:
    top = vocab_size - 1 if vocab_size else MAX_TOKEN_ID
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) <= top:
        at = int(np.argmax((ids < 0) | (ids > top)))
        raise FormatError(f"token {at} has id {ids[at]}, outside 0..{top}")


def read_token_row(columns: Mapping[str, Any]) -> TokenRow:
    """Return the tokens of the columns that have a role. Masks and labels must all allow a token's loss."""
    check(columns.get("input_ids") is not None, "it has no input_ids")
    ids = as_vector(columns["input_ids"], "input_ids", "iu")
    mask = real = None
    for name in ROLE_NAMES[1:]:
        if (value := columns.get(name)) is None:
            continue
        values = as_vector(value, name, "iu") if name == "labels" else as_mask(value, name)
        check(len(values) == len(ids), f"{name} has {len(values)} values for {len(ids)} tokens")
        if name == "attention_mask":
            real = values
            continue
        if name == "labels":
            labels, values = values, values != IGNORE
            problem = f"labels differ from input_ids; give them unshifted, with {IGNORE} where no loss falls"
            check(not ((labels != ids) & values).any(), problem)
        mask = values if mask is None else mask & values
    return TokenRow(ids, mask, real)


def loss_edges(mask: np.ndarray) -> np.ndarray:
    """Return the tokens where loss turns on, off, on, and so on: [0, 1, 1] gives [1, 3]."""
    return np.flatnonzero(np.diff(mask.astype(bool), prepend=False, append=False)).astype(np.int32)
