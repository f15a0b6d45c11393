"""What a batch knows on the host besides its sequence table. Its micro-batches share it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampack.batch.form import InputForm
from streampack.feed.compact import CompactBatches
from streampack.feed.decode import field_name
from streampack.microbatch.spec import MicroBatchSpec
from streampack.sample.record import KEY
from streampack.sample.tokens import IGNORE


class BatchContext:
    """It holds nothing of the compact batches' memory.

    It is no dataclass, so that libraries which walk a batch to move or cast its tensors do not enter it.
    """

    def __init__(self, batches: CompactBatches, spec: MicroBatchSpec, form: InputForm) -> None:
        shape, (key_spans, key_bytes) = batches.shape, batches.files[KEY]
        self._key_spans: np.ndarray = key_spans.copy()
        self._key_bytes: np.ndarray = key_bytes.copy()
        self.values: Sequence[Mapping[str, Any]] | None = batches.values
        self.multiple, self.spec, self.form = shape.multiple, spec, form
        self.stored_names = {field_name(file) for file in shape.fields}
        self.pads = {field_name(file): shape.fields[file].pad for file in batches.per_token}
        self.pads |= {"input_ids": shape.pad_token_id, "labels": IGNORE}

    def key(self, sample: int) -> str:
        start, size = self._key_spans[sample].item()
        return self._key_bytes[start : start + size].tobytes().decode(errors="surrogateescape")
