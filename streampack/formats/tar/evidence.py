"""Which further fields of a shard are per-token, judged from all of its samples."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from streampack.formats.samples.fields import Field, common_type
from streampack.formats.samples.record import Sample
from streampack.formats.tar import npy


@dataclasses.dataclass
class _Seen:
    types: set[np.dtype] = dataclasses.field(default_factory=set)
    shapes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    always_fits: bool = True

    def as_field(self) -> Field | None:
        if not self.always_fits or len(self.shapes) != 1:
            return None
        dtype, *others = sorted(self.types, key=lambda each: each.str)
        for other in others:
            if (common := common_type(dtype, other)) is None:
                return None
            dtype = common
        return Field(kind="token", dtype=dtype.name, shape=min(self.shapes))


class FieldEvidence:
    """An array is per-token if every sample that has it has one row for each token, all of one shape."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = defaultdict(_Seen)  # by file name

    def add_files(self, file: str, arrays: np.ndarray, lengths: np.ndarray) -> None:
        """The .npy headers of some samples' files, as rows of `measure.ARRAY`, and those samples' lengths."""
        seen = self._seen[file]
        seen.always_fits &= bool(((arrays["code"] > 0) & (arrays["rows"] == lengths)).all())
        if seen.always_fits:
            seen.types.update(map(npy.dtype_of, np.unique(arrays["code"]).tolist()))
            seen.shapes.update(map(npy.trailing_shape, np.unique(arrays["trailing"]).tolist()))

    def add_sample(self, sample: Sample, names: Iterable[str]) -> None:
        """These fields of a sample that was read in Python."""
        for name in names:
            seen = self._seen[f"{name}.npy"]
            seen.always_fits &= name in sample.per_token
            if seen.always_fits:
                seen.types.add(sample.fields[name].dtype)
                seen.shapes.add(sample.fields[name].shape[1:])

    def describe(self, files: Iterable[str], declared: Mapping[str, Field]) -> dict[str, Field]:
        """The fields of these files, and of per-token JSON keys. A writer's `declared` word counts first."""
        fields = {file: Field(kind="sample" if file.endswith(("npy", "json")) else "bytes") for file in files}
        fields |= {file: field for file, seen in self._seen.items() if (field := seen.as_field())}
        for file, field in declared.items():
            if (found := fields.get(file)) and field.kind != "token":
                fields[file] = field
            elif found and found.kind == "token" and found.shape == field.shape:
                fields[file] = found.model_copy(update={"pad": field.pad})
        return fields

    def has_mixed_types(self, fields: Mapping[str, Field]) -> bool:
        return any(
            field.kind == "token" and len(self._seen[file].types) > 1 for file, field in fields.items()
        )
