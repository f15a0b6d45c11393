"""One sample as tar bytes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.formats.samples.fields import Field
from streampack.formats.samples.folded import GROUP_FILE, fold
from streampack.formats.samples.record import RESERVED, RESPONSE_MASK, SEQ_LENGTHS, Sample
from streampack.formats.samples.tokens import check_ids, to_numpy, token_names
from streampack.formats.tar.headers import MAX_SAMPLE_BYTES
from streampack.formats.tar.members import TokenMembers, array_member, member

_SAFE_KEY = re.compile(r"(?!__[^/]*__/)(?:(?!\.\.?/)[^/\0]+/)*[^./\0]+")
_SAFE_FIELD = re.compile(r"[a-z0-9][a-z0-9_.\-]*")
# As files of their own, these would be taken for a mask and for the borders of a packed row.
_ONLY_IN_JSON = (RESPONSE_MASK, SEQ_LENGTHS)
_TOKEN_FILES = token_names({})


def _json_value(value: Any) -> Any:
    value = to_numpy(value)
    check(isinstance(value, np.ndarray | int | float), f"a {type(value).__name__} cannot be stored as JSON")
    return value.tolist() if isinstance(value, np.ndarray) else value


def _json_bytes(value: Any, owner: str) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, default=_json_value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{owner} cannot be stored: {error}") from None


def _folded(stem: bytes, group: Sample, fields: dict[str, Field]) -> tuple[Sample, list[bytes]]:
    """Return what is stored as any sample's files are, and the members that only a group has."""
    described, arrays = fold(group)
    data, fields[GROUP_FILE] = _json_bytes(described, "its sequences' fields"), Field(kind="sample")
    ids, mask = arrays.pop("input_ids"), arrays.pop("loss_mask")
    members = [array_member(stem + b".loss_mask.npy", mask), member(stem + b"." + GROUP_FILE.encode(), data)]
    return Sample(ids, None, group.fields | arrays, group.per_token), members


def _is_safe(key: str) -> bool:
    return bool(key and "." not in key and "/" not in key and "\0" not in key) or bool(
        _SAFE_KEY.fullmatch(key)
    )


def has_usual_positions(sample: Sample) -> bool:
    """Whether it has `position_ids` that are the ones which batches make, and so need no storing."""
    return "position_ids" in sample.per_token and np.array_equal(
        sample.fields["position_ids"], np.arange(len(sample.ids))
    )


class SampleEncoder:
    def __init__(self, vocab_size: int | None, pads: Mapping[str, float]) -> None:
        self._vocab_size, self._pads = vocab_size, pads
        self._members = TokenMembers(vocab_size)
        self.encode_rows = self._members.encode_rows

    def encode_plain(self, key: str, ids: Any, mask: Any) -> memoryview | None:
        """Return a sample without further fields, valid until the next call; None if anything is unusual."""
        data = self._members.encode(key.encode(), ids, mask) if _is_safe(key) else None
        return data if data is not None and len(data) <= MAX_SAMPLE_BYTES else None

    def encode(self, key: str, sample: Sample, fields: dict[str, Field]) -> bytes:
        """Return the sample's members. `fields` gains the description of each further file."""
        check(_is_safe(key), "readers would cut its key: use no dot in its last part, and no empty part")
        stem, group_members = key.encode(), list[bytes]()
        if sample.members:
            sample, group_members = _folded(stem, sample, fields)
        tokens: bytes | memoryview | None = self._members.encode(stem, sample.ids, sample.mask)
        if tokens is None:
            check(len(sample.ids), "input_ids is empty")
            check_ids(sample.ids, self._vocab_size)
            tokens = self._members.encode_checked(stem, sample.ids, sample.mask)
        data = b"".join([tokens, *group_members, *self._further_members(stem, sample, fields)])
        check(len(data) <= MAX_SAMPLE_BYTES, "it is over the limit of 1 GiB a sample; split it")
        return data

    def _further_members(self, stem: bytes, sample: Sample, fields: dict[str, Field]) -> list[bytes]:
        members: dict[str, bytes] = {}
        record: dict[str, Any] = {}
        for name, value in sample.fields.items():
            check(isinstance(name, str), f"its field name {name!r} is not text")
            if name == "position_ids" and has_usual_positions(sample):
                continue
            check(name not in RESERVED, f"batches make their own {name!r}; give this field another name")
            if (described := self._describe(name, value, name in sample.per_token)) is None:
                record |= value if name == "json" and isinstance(value, dict) else {name: value}
                continue
            file, field = described
            problem = f"field {name!r} becomes a file name: use lower-case letters, digits, '_', '-' and '.'"
            check(_SAFE_FIELD.fullmatch(file), problem)
            check(file not in members, "two of its fields would be stored under one name")
            write = array_member if isinstance(value, np.ndarray) else member
            members[file], fields[file] = write(b"%b.%b" % (stem, file.encode()), value), field
        if record:
            data = _json_bytes(record, f"its fields {sorted(map(str, record))}")
            members["json"], fields["json"] = member(stem + b".json", data), Field(kind="sample")
        return list(members.values())

    def _describe(self, name: str, value: Any, is_per_token: bool) -> tuple[str, Field] | None:
        """Return the file that a field becomes; None if it goes into the sample's JSON."""
        if isinstance(value, bytes | bytearray):
            file = name.lower()
            check(
                file not in ("json", GROUP_FILE) and file not in _TOKEN_FILES, f"{name!r} cannot hold bytes"
            )
            return file, Field(kind="sample" if file.endswith(("npy", "json")) else "bytes")
        file = name if name.endswith(".npy") else name + ".npy"
        if is_per_token:
            pad = self._pads.get(name, 0)
            return file, Field(kind="token", dtype=value.dtype.name, shape=value.shape[1:], pad=pad)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and name not in _ONLY_IN_JSON:
            return file, Field(kind="sample")
        return None
