"""The further fields of a sample: their kinds and types.

A per-token field keeps the type of its first array, and Python's floats become float32. If later values do
not fit that type, the field gets a wider one: `[0, 0]` and then `[0, 0.7]` give float32. This holds whether
they come from another record, shard or source, or from a transform. Integers that the wider type would round
are an error, except within one writer or stream, where the field becomes float64.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator

from streampack.base.checks import FormatError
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


def common_type(one: np.dtype, other: np.dtype) -> np.dtype | None:
    """Return the type that a field takes when it comes in both; None for uint64 and a signed integer.

    Integers and floats give float32 where numpy would give float64: a list of whole numbers among lists of
    floats is how JSON spells them, and no reason to double the field.
    """
    floats = [dtype for dtype in (one, other) if dtype.kind == "f"]
    if len(floats) == 1:
        return np.promote_types(floats[0], np.float32)
    promoted = np.promote_types(one, other)
    return None if promoted.kind == "f" and not floats else promoted


def holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether the values survive a cast. Floats may be rounded to float32, as Python's always are."""
    if values.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == "f" and dtype == np.float32:
            return bool((np.isfinite(cast) == np.isfinite(values)).all())
        # Both ways, since numpy compares an int64 with a float as two floats.
        back = cast.astype(values.dtype)
    return np.array_equal(cast, values, equal_nan=True) and np.array_equal(back, values, equal_nan=True)


def widened(name: str, dtype: np.dtype, *arrays: np.ndarray) -> np.dtype:
    """`dtype` if it holds all the values, and otherwise a wider type that does."""
    misfits = [values for values in arrays if not holds(dtype, values)]
    if not misfits:
        return dtype
    wider: np.dtype | None = dtype
    for values in misfits:
        wider = None if wider is None else common_type(wider, values.dtype)
    for choice in () if wider is None else (wider, np.dtype(np.float64)):
        if all(holds(choice, values) for values in arrays):
            return choice
    raise FormatError(
        f"no type holds all values of {name!r}, which is {dtype} elsewhere; give it one type throughout"
    )


def pad_array(pad: float) -> np.ndarray:
    """Return a pad value in the form that `widened` takes."""
    return np.array([pad], np.float32 if isinstance(pad, float) else None)


def _merged(one: Field, other: Field) -> Field | None:
    if one.kind == other.kind == "token" and one.dtype != other.dtype:
        dtype = common_type(np.dtype(one.dtype), np.dtype(other.dtype))
        if dtype is None:
            return None
        one, other = (field.model_copy(update={"dtype": dtype.name}) for field in (one, other))
    return one if one.describe() == other.describe() else None


def merge_fields(schemas: Iterable[tuple[str, Mapping[str, Field]]]) -> dict[str, Field]:
    """Return the fields of all the named shards or datasets. Types are widened, and all else must agree."""
    merged: dict[str, tuple[str, Field]] = {}
    for owner, fields in schemas:
        for name, field in fields.items():
            first_owner, known = merged.setdefault(name, (owner, field))
            if (both := _merged(known, field)) is None:
                raise ShardError(
                    f"Field {name!r} is {known.describe()} in {first_owner} but {field.describe()} in "
                    f"{owner}. Write it the same way everywhere."
                )
            merged[name] = first_owner, both
    return {name: merged[name][1] for name in sorted(merged)}
