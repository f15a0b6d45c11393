"""What a batch knows on the host besides its sequence table. Its micro-batches share it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from streampack.base.tables import copy_table
from streampack.batch.compact import CompactBatches, field_name
from streampack.batch.form import InputForm
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.pictures import BatchPictures
from streampack.batch.provenance import Provenance
from streampack.errors import ConfigError
from streampack.formats.samples.record import KEY
from streampack.formats.samples.tokens import IGNORE
from streampack.media.pictures.processing import processor_for


class _StoredKeys:
    """Each is decoded only if it is asked for."""

    def __init__(self, spans: np.ndarray, data: np.ndarray) -> None:
        self._spans, self._data = copy_table(spans), data.copy()

    def __getitem__(self, sample: int) -> str:
        start, size = self._spans[sample].item()
        return self._data[start : start + size].tobytes().decode(errors="surrogateescape")


class BatchContext:
    """What all batches of one task share.

    `keys`, `values` and the tensors in `columns` have an entry for each sequence, by its number. This is no
    dataclass, so that libraries which walk a batch to move or cast its tensors do not enter it.
    """

    def __init__(
        self,
        keys: Sequence[Any] | _StoredKeys,
        values: Sequence[Mapping[str, Any]] | None,
        spec: MicroBatchSpec,
        form: InputForm,
        pad_token_id: int,
    ) -> None:
        self.keys, self.values, self.spec, self.form = keys, values, spec, form
        self.pads: dict[str, float] = {"input_ids": pad_token_id, "labels": IGNORE}
        self.multiple, self.has_groups = 1, True
        self.provenance: Provenance | None = None
        # Where a sequence joins several samples: offsets that cut the keys and origins into those of each.
        self.parts: np.ndarray | None = None
        self.stored_names: set[str] = set()
        self.columns: dict[str, torch.Tensor] = {}
        self.pictures: BatchPictures | None = None

    def names(self, sequences: np.ndarray, name: Callable[[np.ndarray], list[str]]) -> list[str]:
        """For each sequence, its sample's name; or those of all its samples, with spaces between."""
        if self.parts is None:
            return name(sequences)
        return [" ".join(name(np.arange(*self.parts[at : at + 2]))) for at in sequences.tolist()]

    def origins(self, sequences: np.ndarray) -> np.ndarray:
        """Of each sequence's first sample."""
        return self.known_provenance().origins[sequences if self.parts is None else self.parts[sequences]]

    def known_provenance(self) -> Provenance:
        if self.provenance is None:
            raise ConfigError(
                "This batch does not know its sources: pack_stream or pack_batch made it, or data workers "
                "that need an upgrade."
            )
        return self.provenance

    @classmethod
    def of(
        cls, batches: CompactBatches, spec: MicroBatchSpec, form: InputForm, pin_memory: bool = False
    ) -> "BatchContext":
        """It holds nothing of the compact batches' memory."""
        shape = batches.shape
        context = cls(_StoredKeys(*batches.files[KEY]), batches.values, spec, form, shape.pad_token_id)
        context.multiple, context.has_groups = shape.multiple, batches.branches is not None
        context.provenance = batches.provenance and batches.provenance.part(slice(None), slice(None))
        context.stored_names = {field_name(file) for file in shape.fields}
        context.pads |= {field_name(file): shape.fields[file].pad for file in batches.per_token}
        if shape.processor and batches.pictures:
            processor = processor_for(shape.processor)
            context.pictures = BatchPictures.of(
                processor, batches.pictures, batches.token_offsets, pin_memory
            )
        return context
