"""A batch's media: spans by their sequences, with the tensors that a model takes for them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import make_table, offsets_of, row_type
from streampack.batch.sequences import BLANK, SequenceTable
from streampack.batch.tensors.spans import upload
from streampack.formats.samples.tree import subtree_ends
from streampack.media.kind import MediaProcessor, PlacedSpans
from streampack.media.processed import ProcessedSpans

# The number of a span's sequence, its first placeholder's position in that, and the other columns of PLACE.
SPAN = row_type(np.int64, "sample", "position", "placeholders", "cost", "item", "digest")


class BatchMedia:
    """The spans of one kind: a row of SPAN and a grid for each, and tensors that `offsets` cut into items.

    Every sequence lists all its spans. The model gets only those that lie in the sequence's own slots.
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
            **{name: places[name] for name in ("placeholders", "cost", "item", "digest")},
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
        """How many spans the model encodes for these sequences."""
        return len(self._in_slot_order(sequences, is_own=True))

    def costs_of(self, rows: np.ndarray) -> np.ndarray:
        """For each of some rows of a sequence table, the cost of the spans in its own slots."""
        sequences, costs = SequenceTable(rows), np.zeros(len(rows), np.int64)
        own = self._in_slot_order(sequences, is_own=True)
        np.add.at(costs, self._holders(sequences)[own], self.table["cost"][own])
        return costs

    def digests_of(self, sample: int) -> np.ndarray:
        """What tells a sequence's spans from others that have the same tokens."""
        return self.table["digest"][self.table["sample"] == sample]

    def of_sequences(self, sequences: SequenceTable) -> "BatchMedia":
        """Those that the sequences hold, in the order of the slots."""
        chosen = self._in_slot_order(sequences, is_own=False)
        if np.array_equal(chosen, np.arange(len(self.table))):
            return self
        table, numbers = self.table[chosen], dict[int, int]()
        table["item"] = [numbers.setdefault(item, len(numbers)) for item in table["item"].tolist()]
        items = np.array(list(numbers), np.int64)
        tensors = self._tensors_of(items)
        offsets = {name: offsets_of(np.diff(self._offsets[name])[items]) for name in tensors}
        return BatchMedia(self.processor, table, self._grids[chosen], tensors, offsets)

    def _tensors_of(self, items: np.ndarray) -> dict[str, torch.Tensor]:
        runs = [run for run in np.split(items, np.flatnonzero(np.diff(items) != 1) + 1) if len(run)]
        tensors = {}
        for name, cuts in self._offsets.items() if runs else ():
            parts = [self.tensors[name][cuts[run[0]] : cuts[run[-1] + 1]] for run in runs]
            tensors[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return tensors

    def _in_slot_order(self, sequences: SequenceTable, *, is_own: bool) -> np.ndarray:
        """The numbers of the sequences' spans. With `is_own`, those in shared slots are left out."""
        holders = self._holders(sequences)
        chosen = np.flatnonzero(holders >= 0)
        if is_own:
            chosen = chosen[self.table["position"][chosen] >= sequences.shared[holders[chosen]]]
        return chosen[np.argsort(sequences.start[holders[chosen]], kind="stable")]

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
        own = self._in_slot_order(sequences, is_own=True)
        table, holders = self.table[own], sequences.rows[self._holders(sequences)[own]]
        firsts = holders["start"] + table["position"] - holders["shared"]
        ends = holders["start"] + holders["slots"]
        if sequences.shared.any():
            runs = sequences.in_slot_order()
            ends = subtree_ends(runs["start"].copy(), runs["shared"].copy(), ids.numel())[firsts]
        spans = PlacedSpans(
            tensors=self._tensors_of(table["item"]),
            firsts=firsts,
            placeholders=table["placeholders"],
            grids=self._grids[own],
            sequence_ends=ends,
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
