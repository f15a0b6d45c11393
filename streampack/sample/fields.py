"""The further fields of a sample: their kinds and types."""

from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator

from streampack.errors import ShardError

_NUMERIC = {"bool", "float16", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}


class Field(BaseModel):
    """A further field, named by its file: one row per token, one value per sample, or opaque bytes."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    kind: Literal["token", "sample", "bytes"]
    dtype: str | None = None
    shape: tuple[PositiveInt, ...] = ()
    pad: int | float = 0

    @field_validator("dtype")
    @classmethod
    def _is_numeric(cls, dtype: str | None) -> str | None:
        if dtype is not None and dtype not in _NUMERIC:
            raise ValueError(f"unknown dtype {dtype!r}")
        return dtype

    def describe(self) -> str:
        if self.kind == "token":
            return f"per token ({self.dtype}, trailing shape {list(self.shape)}, pad {self.pad})"
        return "per sample" if self.kind == "sample" else "opaque bytes"


def merge_fields(schemas: Iterable[tuple[str, Mapping[str, Field]]]) -> dict[str, Field]:
    """The fields of all the named shards or datasets, which must agree on those that they share."""
    merged: dict[str, tuple[str, Field]] = {}
    for owner, fields in schemas:
        for name, field in fields.items():
            first_owner, first = merged.setdefault(name, (owner, field))
            if first.describe() != field.describe():
                raise ShardError(
                    f"Field {name!r} is {first.describe()} in {first_owner} but {field.describe()} in "
                    f"{owner}. Write it the same way everywhere."
                )
    return {name: merged[name][1] for name in sorted(merged)}
