"""A batch's media: spans by their sequences, with the tensors that a model takes for them."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import make_table, offsets_of, row_type
from streampack.batch.sequences import BLANK, SequenceTable
from streampack.batch.tensors.spans import upload
from streampack.media.kind import MediaProcessor, PlacedSpans
from streampack.media.processed import ProcessedSpans

# The number of a span's sequence, its first placeholder's position in that, their count and its cost.
SPAN = row_type(np.int64, "sample", "position", "placeholders", "cost")


class BatchMedia:
    """The spans of one kind: a row of SPAN and a grid for each, and joined tensors that `offsets` cut apart.

    This is no dataclass, so that libraries which walk a batch to cast its tensors do not enter it.
    """

    def __init__(
        self,
        processor: MediaProcessor,
        table: np.ndarray,
        grids: np.ndarray,
        tensors: dict[str, torch.Tensor],
        offsets: dict[str, np.ndarray],
    ) -> None:
        self.processor, self.table, self.tensors = processor, table, tensors
        self._grids, self._offsets = grids, offsets

    @classmethod
    def of(
        cls,
        processor: MediaProcessor,
        spans: ProcessedSpans,
        token_offsets: np.ndarray,
        pin_memory: bool = False,
    ) -> "BatchMedia":
        """Sequence i has the tokens token_offsets[i]..token_offsets[i + 1]. No shared buffer is held."""
        places = spans.places
        samples = np.searchsorted(token_offsets, places["token"], "right") - 1
        table = make_table(
            SPAN,
            len(places),
            sample=samples,
            position=places["token"] - token_offsets[samples],
            placeholders=places["placeholders"],
            cost=places["cost"],
        )
        tensors = {name: _as_tensor(array, pin_memory) for name, array in spans.arrays.items()}
        offsets = {name: cuts.copy() for name, cuts in spans.offsets.items()}
        return cls(processor, table, spans.grids.copy(), tensors, offsets)

    def blank(self, position: int, device: torch.device) -> "BatchMedia":
        """The processor's shorter example, at this position of the BLANK sequence."""
        example = ProcessedSpans.join([position], self.processor.examples[:1])
        blank = BatchMedia.of(self.processor, example, np.zeros(1, np.int64))
        blank.table["sample"] = BLANK
        return blank.map(lambda tensor: tensor.to(device))

    def map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "BatchMedia":
        tensors = {name: move(tensor) for name, tensor in self.tensors.items()}
        return BatchMedia(self.processor, self.table, self._grids, tensors, self._offsets)

    def count_in(self, sequences: SequenceTable) -> int:
        """How many of the spans lie in these sequences."""
        return int(np.isin(self.table["sample"], sequences.rows["sample"]).sum())

    def costs_of(self, rows: np.ndarray) -> np.ndarray:
        """For each of some rows of a sequence table, the cost of its spans."""
        costs: Counter[int] = Counter()
        for sample, cost in self.table[["sample", "cost"]].tolist():
            costs[sample] += cost
        return np.array([costs[sample] for sample in rows["sample"].tolist()], np.int64)

    def of_sequences(self, sequences: SequenceTable) -> "BatchMedia":
        """Those that the sequences hold, in the order of the slots."""
        holders = self._holders(sequences)
        chosen = np.flatnonzero(holders >= 0)
        chosen = chosen[np.argsort(sequences.start[holders[chosen]], kind="stable")]
        if np.array_equal(chosen, np.arange(len(self.table))):
            return self
        runs = [run for run in np.split(chosen, np.flatnonzero(np.diff(chosen) != 1) + 1) if len(run)]
        tensors, offsets = {}, {}
        for name, cuts in self._offsets.items() if runs else ():
            parts = [self.tensors[name][cuts[run[0]] : cuts[run[-1] + 1]] for run in runs]
            tensors[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
            offsets[name] = offsets_of(np.diff(cuts)[chosen])
        return BatchMedia(self.processor, self.table[chosen], self._grids[chosen], tensors, offsets)

    def _holders(self, sequences: SequenceTable) -> np.ndarray:
        """For each span, its sequence's row in the table, or -1."""
        rows = {sample: row for row, sample in enumerate(sequences.rows["sample"].tolist())}
        return np.array([rows.get(sample, -1) for sample in self.table["sample"].tolist()], np.int64)

    def add_inputs(
        self,
        inputs: dict[str, Any],
        sequences: SequenceTable,
        ids: torch.Tensor,
        positions: torch.Tensor,
        model_settings: Mapping[str, Any],
    ) -> None:
        """Add the model's arguments for the spans in some rows, which have these `positions` as text."""
        held = self.of_sequences(sequences)
        holders = sequences.rows[held._holders(sequences)]
        spans = PlacedSpans(
            tensors=held.tensors,
            firsts=holders["start"] + held.table["position"],
            placeholders=held.table["placeholders"],
            grids=held._grids,
            sequence_ends=holders["start"] + holders["slots"],
            input_ids=ids,
            positions=positions,
            upload=lambda array: upload(array, ids.device),
            model_settings=model_settings,
        )
        self.processor.add_inputs(inputs, spans)


def _as_tensor(array: np.ndarray | torch.Tensor, pin_memory: bool) -> torch.Tensor:
    """A read-only array views a shared buffer, which will be used again, and so is copied."""
    if isinstance(array, torch.Tensor):
        return array
    if not pin_memory:
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
    tensor.numpy()[:] = array
    return tensor
