"""One sample, checked and turned into tar bytes."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.sample import tokens
from streampack.sample.fields import Field
from streampack.sample.record import (
    _TOKEN_KEYS,
    _USUAL_KEYS,
    RESERVED,
    ids_and_mask,
    per_token_array,
    to_numpy,
)
from streampack.shards.tar.headers import MAX_SAMPLE_BYTES
from streampack.shards.write.members import TokenMembers, array_member, member

_SAFE_KEY = re.compile(r"(?!__[^/]*__/)(?:(?!\.\.?/)[^/\0]+/)*[^./\0]+")
_SAFE_FIELD = re.compile(r"[a-z0-9][a-z0-9_.\-]*")


def _json_value(value: Any) -> Any:
    value = to_numpy(value)
    check(isinstance(value, np.ndarray | int | float), f"a {type(value).__name__} cannot be stored as JSON")
    return value.tolist() if isinstance(value, np.ndarray) else value


class SampleEncoder:
    """The first sample with a field fixes its kind, and later ones must keep to it."""

    def __init__(
        self, vocab_size: int | None, per_sample: Collection[str], pads: Mapping[str, float]
    ) -> None:
        self._vocab_size, self._per_sample, self._pads = vocab_size, set(per_sample), pads
        self._members = TokenMembers(vocab_size)
        self._token_fields: set[str] | None = None
        self.fields: dict[str, Field] = {}

    def encode(self, key: str, sample: Mapping[str, Any]) -> bytes | memoryview:
        """The sample's members, valid until the next call."""
        if (not key or "." in key or "/" in key or "\0" in key) and not _SAFE_KEY.fullmatch(key):
            raise FormatError("readers would cut its key: use no dot in its last part, and no empty part")
        stem = key.encode()
        fields: dict[str, Field] = {}
        data: bytes | memoryview | None = None
        if sample.keys() <= _USUAL_KEYS and not self._token_fields:
            data = self._members.encode(stem, sample.get("input_ids"), sample.get("loss_mask"))
        if data is None:
            ids, mask = ids_and_mask(sample, self._vocab_size)
            further = self._further_members(stem, sample, len(ids), fields)
            data = b"".join([self._members.encode_checked(stem, ids, mask), *further])
        if len(data) > MAX_SAMPLE_BYTES:
            raise FormatError("it is over the limit of 1 GiB a sample; split it")
        if self._token_fields is None:
            self._token_fields = {name for name, field in fields.items() if field.kind == "token"}
        if fields:
            self.fields |= fields
        return data

    def _further_members(
        self, stem: bytes, sample: Mapping[str, Any], length: int, fields: dict[str, Field]
    ) -> list[bytes]:
        parts: list[bytes] = []
        record: dict[str, Any] = {}
        for name, value in sample.items():
            check(isinstance(name, str), f"its field name {name!r} is not text")
            if name in _TOKEN_KEYS or name in ("__url__", "__local_path__"):
                continue
            check(name not in RESERVED, f"batches make their own {name!r}; give this field another name")
            value = to_numpy(value)
            file = name if name.endswith(".npy") else name + ".npy"
            rows = None if name in self._per_sample else per_token_array(value, length)
            if self._token_fields is not None and file not in self._token_fields:
                rows = None  # as long as the tokens by chance
            if isinstance(value, bytes | bytearray):
                file = name.lower()
                check(file != "json" and file not in tokens.token_names({}), f"{name!r} cannot hold bytes")
                fields[file] = Field(kind="sample" if file.endswith(("npy", "json")) else "bytes")
                parts.append(member(b"%b.%b" % (stem, file.encode()), value))
            elif rows is not None:
                fields[file], rows = self._per_token(name, self.fields.get(file), rows)
                parts.append(array_member(b"%b.%b" % (stem, file.encode()), rows))
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                fields[file] = Field(kind="sample")
                parts.append(array_member(b"%b.%b" % (stem, file.encode()), value))
            else:
                record |= value if name == "json" and isinstance(value, dict) else {name: value}
                continue
            problem = f"field {name!r} becomes a file name: use lower-case letters, digits, '_', '-' and '.'"
            check(_SAFE_FIELD.fullmatch(file), problem)
        check(len(parts) == len(fields), "two of its fields would be stored under one name")
        for file in sorted(self._token_fields or ()):
            name = file.removesuffix(".npy")
            check(
                file in fields and fields[file].kind == "token",
                f"earlier samples have one {name!r} for each token, and this one has not {length} of them; "
                f"if it is no per-token field, pass per_sample=[{name!r}]",
            )
        if record:
            try:
                data = json.dumps(record, ensure_ascii=False, default=_json_value).encode()
            except (TypeError, ValueError, RecursionError) as error:
                raise FormatError(
                    f"its fields {sorted(map(str, record))} cannot be stored: {error}"
                ) from None
            fields["json"] = Field(kind="sample")
            parts.append(member(stem + b".json", data))
        return parts

    def _per_token(self, name: str, known: Field | None, rows: np.ndarray) -> tuple[Field, np.ndarray]:
        if known is None:
            pad = self._pads.get(name, 0)
            kept = rows.dtype.kind == "f" or np.array(pad).astype(rows.dtype) == pad
            check(kept, f"the pad value {pad} of {name!r} does not fit its type, {rows.dtype}")
            known = Field(kind="token", dtype=rows.dtype.name, shape=rows.shape[1:], pad=pad)
        cast = rows.astype(known.dtype, copy=False)
        check(
            rows.shape[1:] == known.shape and (cast.dtype.kind == "f" or (cast == rows).all()),
            f"{name!r} is {rows.dtype} of shape {rows.shape} here but {known.describe()} in earlier samples; "
            "give it one type throughout",
        )
        return known, cast
