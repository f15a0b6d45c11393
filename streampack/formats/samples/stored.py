"""A token record among the files of a tar sample, whoever wrote them."""

import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.formats.samples.folded import GROUP_FILE, Folding, unfold
from streampack.formats.samples.record import RESPONSE_MASK, SEQ_LENGTHS, Sample, is_packed
from streampack.formats.samples.tokens import (
    ROLES,
    check_ids,
    files_named,
    names_for,
    read_token_row,
    token_names,
)
from streampack.formats.samples.weights import is_sample_weight

_ALWAYS_READ = (RESPONSE_MASK, SEQ_LENGTHS)


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON: {error}") from None


class StoredRecord(NamedTuple):
    columns: dict[str, Any]  # those with a role, under their usual names
    fields: dict[str, Any]
    json_keys: dict[str, Any]  # the `json` file, if anything was looked for in it
    folding: Folding | None = None  # of a group, whose sequences lie end to end in the arrays

    def has_newer_meaning(self) -> bool:
        """Whether `make_samples` may find more in it than `first_meaning` does."""
        masks = self.columns.keys() & ROLES["loss_mask"]
        if (
            self.folding
            or len(masks) > 1
            or is_packed(self.fields)
            or not np.all(self.columns.get("attention_mask", 1))
        ):
            return True
        if (response := self.fields.get(RESPONSE_MASK)) is None:
            return False
        is_the_mask = not masks and "labels" not in self.columns
        return is_the_mask or np.array(response, object).size < np.size(self.columns["input_ids"])

    def first_meaning(self) -> Sample:
        """Return what it means under an index of version 1: one sample, whose padding has no loss."""
        later_masks = [name for name in self.columns if name in ROLES["loss_mask"]][1:]
        row = read_token_row({name: value for name, value in self.columns.items() if name not in later_masks})
        check_ids(row.ids)
        return Sample(row.ids, row.trained())


def find_record(
    files: Mapping[str, bytes],
    field_map: Mapping[str, str],
    wanted: Collection[str] = (),
    *,
    all_fields: bool = False,
) -> StoredRecord | None:
    """Return the record with the `wanted` further fields, or with all arrays; None if it has no ids.

    A column is a .npy or .json file of its own, or a key of the `json` file. Unless it is asked for by name,
    a key counts only if the ids are one too.
    """
    sample = _Files(files)
    if GROUP_FILE in files:
        check(not field_map, "it is a group, whose files cannot be renamed")
        folding, arrays = unfold(parse_json(files[GROUP_FILE]), files)
        return StoredRecord(
            {name: arrays.pop(name) for name in ("input_ids", "loss_mask")}, arrays, {}, folding
        )
    columns: dict[str, Any] = {}
    for role in ROLES:
        names = names_for(role, field_map)
        values = {name: sample.separate_file(name) for name in names}
        if all(value is None for value in values.values()):
            if role == "input_ids" or role in field_map:
                sample.open_json(names[0])
            values = {name: sample.keys.get(name) for name in names}
        columns |= {
            role if role in field_map else name: value for name, value in values.items() if value is not None
        }
        if "input_ids" not in columns:
            return None
        missing = role in field_map and role not in columns
        check(not missing, f"it has no {field_map.get(role)!r}, which the field map names as {role}")
    taken = token_names(field_map)
    fields = sample.arrays(taken) if all_fields else {}
    for name in (*_ALWAYS_READ, *wanted):
        if name in taken or f"{name}.npy" in taken:
            continue
        if (value := sample.separate_file(name)) is None and name in wanted:
            sample.open_json(name)
        value = sample.keys.get(name) if value is None else value
        if value is not None and not is_sample_weight(name, value):
            fields[name] = value
    return StoredRecord(columns, fields, sample.keys)


class _Files:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self.keys: dict[str, Any] = {}  # of the `json` file, once it is opened

    def _decode(self, file: str) -> Any:
        try:
            return (parse_json if file.endswith("json") else read_array)(self._files[file])
        except FormatError as error:
            raise FormatError(f"its {file} cannot be used: {error}") from None

    def separate_file(self, name: str) -> Any:
        return next((self._decode(file) for file in files_named(name) if file in self._files), None)

    def open_json(self, key: str) -> None:
        """The file is parsed only if it may hold the key, either escaped or as UTF-8."""
        data = self._files.get("json", b"")
        if not self.keys and (json.dumps(key).encode() in data or f'"{key}"'.encode() in data):
            parsed = self._decode("json")
            self.keys = parsed if isinstance(parsed, dict) else {}

    def arrays(self, taken: Collection[str]) -> dict[str, Any]:
        """Return all that may be a per-token field. What numpy cannot read is none, and stays a file."""
        values = {key: value for key, value in self.keys.items() if key not in taken and value is not None}
        for file in self._files:
            if file.endswith(".npy") and file not in taken:
                with contextlib.suppress(FormatError):
                    values[file.removesuffix(".npy")] = self._decode(file)
        return values
