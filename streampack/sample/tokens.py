"""Finding a sample's token ids and loss mask among its files, whoever wrote them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array

IGNORE = -100
MAX_TOKEN_ID = 2**31 - 1
# For each role, the names that are tried when the field map gives none.
ROLES = {
    "input_ids": ("input_ids",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
}


def names_for(role: str, field_map: Mapping[str, str]) -> tuple[str, ...]:
    return (field_map[role],) if role in field_map else ROLES[role]


def files_for(role: str, field_map: Mapping[str, str]) -> list[str]:
    """The member names under which a role may have a file of its own."""
    return [name.lower() + ending for name in names_for(role, field_map) for ending in ("", ".npy", ".json")]


def token_names(field_map: Mapping[str, str]) -> set[str]:
    """File names and JSON keys that make the tokens and labels, and so are no further fields."""
    keys = {name for role in ROLES for name in names_for(role, field_map)}
    return keys | {name for role in ROLES for name in files_for(role, field_map) if name != "json"}


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON: {error}") from None


def as_vector(value: Any, name: str, kinds: Collection[str]) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, OverflowError):
        raise FormatError(f"{name} is not a flat list of numbers") from None
    if array.ndim == 2 and len(array) == 1:  # as tokenizers return a batch of one
        array = array[0]
    check(array.ndim == 1, f"{name} has shape {array.shape}; it must have one dimension")
    check(array.dtype.kind in kinds or not array.size, f"{name} holds {array.dtype} values, not integers")
    return array


def loss_mask_of(ids: np.ndarray, found: Mapping[str, Any]) -> np.ndarray | None:
    """Which tokens train, by whichever of loss_mask, labels and attention_mask are given."""
    combined = None
    for role in ("loss_mask", "labels", "attention_mask"):
        if found.get(role) is None:
            continue
        values = as_vector(found[role], role, "iu" if role == "labels" else "biuf")
        check(len(values) == len(ids), f"{role} has {len(values)} values for {len(ids)} tokens")
        if role == "labels":
            mask = values != IGNORE
            problem = f"labels differ from input_ids; give them unshifted, with {IGNORE} where no loss falls"
            check((values[mask] == ids[mask]).all(), problem)
        else:
            mask = values != 0
            check((values[mask] == 1).all(), f"{role} holds values other than 0 and 1")
        combined = mask if combined is None else combined & mask
    return combined


def read_tokens(
    files: Mapping[str, bytes], field_map: Mapping[str, str]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Ids and mask from .npy or JSON files, or from keys of the `json` file; None if there are no ids."""
    found: dict[str, Any] = {}
    record = None
    for role in ROLES:
        name = next((name for name in files_for(role, field_map) if name in files), None)
        try:
            if name is not None:
                found[role] = (parse_json if name.endswith("json") else read_array)(files[name])
            elif role == "input_ids" or record is not None or role in field_map:
                name, keys = "json", names_for(role, field_map)
                if record is None and json.dumps(keys[0]).encode() in files.get(name, b""):
                    record = parse_json(files[name])
                if isinstance(record, dict):
                    found[role] = next((record[key] for key in keys if key in record), None)
        except FormatError as error:
            raise FormatError(f"its {name} cannot be used: {error}") from None
        if found.get("input_ids") is None:
            return None
        missing = role in field_map and found.get(role) is None
        check(not missing, f"it has no {field_map.get(role)!r}, which the field map names as {role}")
    ids = as_vector(found["input_ids"], "input_ids", "iu")
    check(not ids.size or 0 <= ids.min() <= ids.max() <= MAX_TOKEN_ID, "a token id is outside 0..2**31-1")
    mask = loss_mask_of(ids, found)
    return ids.astype(np.int32), np.ones(len(ids), bool) if mask is None else mask
