"""Reading a record of token ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.jit import kernel
from streampack.sample import tokens

# Names that batches use for their own fields.
RESERVED = ("position_ids", "cu_seqlens", "cu_seqlens_padded")
_TOKEN_KEYS = {"__key__", "input_ids", *(name for names in tokens.ROLES.values() for name in names)}
_USUAL_KEYS = {"__key__", "input_ids", "loss_mask"}


@kernel
def _all_below(values: np.ndarray, limit: int) -> bool:
    top = np.uint64(0)
    for index in range(len(values)):
        top = max(top, np.uint64(np.int64(values[index])))
    return bool(top < np.uint64(limit))


def _is_plain(value: Any, kinds: str) -> bool:
    return (
        type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in kinds and value.dtype.isnative
    )


def to_numpy(value: Any) -> Any:
    """Torch tensors and numpy scalars as numpy arrays and Python scalars; anything else as it is."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def per_token_array(value: Any, length: int) -> np.ndarray | None:
    """The value as an array if it is numbers with one row for each token. Python floats become float32."""
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != length:
        return None
    try:
        array = np.asarray(value)
    except (ValueError, OverflowError):
        return None
    if array.dtype.kind not in "biuf" or array.ndim > 4 or not array.size:
        return None
    return array.astype(np.float32) if array is not value and array.dtype.kind == "f" else array


def ids_and_mask(sample: Mapping[str, Any], vocab_size: int | None) -> tuple[np.ndarray, np.ndarray | None]:
    """A sample's checked token ids and its mask of 0 and 1, if it has one."""
    ids, mask = sample.get("input_ids"), sample.get("loss_mask")
    check(ids is not None, "it has no input_ids")
    if not _is_plain(ids, "iu"):
        ids = tokens.as_vector(to_numpy(ids), "input_ids", "iu")
        ids = ids.astype(ids.dtype.newbyteorder("="))
    assert isinstance(ids, np.ndarray)
    check(len(ids), "input_ids is empty")
    limit = vocab_size or tokens.MAX_TOKEN_ID + 1
    if not _all_below(ids, limit):
        at = int(np.argmax((ids < 0) | (ids >= limit)))
        raise FormatError(f"token {at} has id {ids[at]}, outside 0..{limit - 1}")
    usual = mask is None or (_is_plain(mask, "biu") and len(mask) == len(ids) and _all_below(mask, 2))
    if not usual or not sample.keys() <= _USUAL_KEYS:
        mask = None
        for role, names in tokens.ROLES.items():
            for name in names if role != "input_ids" else ():
                if (found := tokens.loss_mask_of(ids, {role: to_numpy(sample.get(name))})) is not None:
                    mask = found if mask is None else mask & found
    return ids, mask
