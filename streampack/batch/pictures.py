"""A batch's pictures, and the inputs that a model needs for them."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.base.checks import check
from streampack.base.tables import make_table, row_type
from streampack.batch.sequences import SequenceTable
from streampack.batch.tensors.selection import upload
from streampack.formats.samples.pictures import picture_files
from streampack.media.pictures.processed import PIXELS, ProcessedPictures
from streampack.media.pictures.processing import PictureProcessor

if TYPE_CHECKING:
    from streampack.batch.packed import PackedBatch

# Beside FILLER and SKIPPED: the masked dummy sequence that holds a blank picture.
BLANK = -3
# The number of a picture's sequence, its first placeholder's position in that, their count and their grid.
OWNED = row_type(np.int64, "sample", "position", "placeholders", "rows", "columns")


class BatchPictures:
    """Pictures by their sequences: a row of OWNED for each, and the joined tensors that `offsets` cut apart.

    This is no dataclass, so that libraries which walk a batch to cast its tensors do not enter it.
    """

    def __init__(
        self,
        processor: PictureProcessor,
        table: np.ndarray,
        tensors: dict[str, torch.Tensor],
        offsets: dict[str, np.ndarray],
    ) -> None:
        self.processor, self.family = processor, processor.family
        self.table, self.tensors, self._offsets = table, tensors, offsets

    @classmethod
    def of(
        cls,
        processor: PictureProcessor,
        pictures: ProcessedPictures,
        token_offsets: np.ndarray,
        pin_memory: bool = False,
    ) -> "BatchPictures":
        """It holds nothing of a shared buffer."""
        places = pictures.places
        samples = np.searchsorted(token_offsets, places["token"], "right") - 1
        positions = places["token"] - token_offsets[samples]
        kept = {name: places[name] for name in ("placeholders", "rows", "columns")}
        table = make_table(OWNED, len(places), sample=samples, position=positions, **kept)
        tensors = {name: _own_tensor(array, pin_memory) for name, array in pictures.arrays.items()}
        return cls(processor, table, tensors, {name: own.copy() for name, own in pictures.offsets.items()})

    def blank(self, device: torch.device) -> "BatchPictures":
        example = ProcessedPictures.join([0], self.processor.examples[:1])
        blank = BatchPictures.of(self.processor, example, np.zeros(1, np.int64))
        blank.table["sample"] = BLANK
        return blank.map(lambda tensor: tensor.to(device))

    def map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "BatchPictures":
        tensors = {name: move(tensor) for name, tensor in self.tensors.items()}
        return BatchPictures(self.processor, self.table, tensors, self._offsets)

    def are_in(self, sequences: SequenceTable) -> bool:
        return bool(np.isin(self.table["sample"], sequences.rows["sample"]).any())

    def slots_of(self, rows: np.ndarray) -> np.ndarray:
        """For each of some rows of a sequence table, its placeholders."""
        slots: Counter[int] = Counter()
        for sample, count in self.table[["sample", "placeholders"]].tolist():
            slots[sample] += count
        return np.array([slots[sample] for sample in rows["sample"].tolist()], np.int64)

    def of_sequences(self, sequences: SequenceTable) -> "BatchPictures":
        """Those that the sequences hold, in the order of the slots."""
        starts = self._starts(sequences)
        chosen = np.flatnonzero(starts >= 0)
        chosen = chosen[np.argsort(starts[chosen], kind="stable")]
        if np.array_equal(chosen, np.arange(len(self.table))):
            return self
        runs = [run for run in np.split(chosen, np.flatnonzero(np.diff(chosen) != 1) + 1) if len(run)]
        tensors, offsets = {}, {}
        for name, own in self._offsets.items() if runs else ():
            parts = [self.tensors[name][own[run[0]] : own[run[-1] + 1]] for run in runs]
            tensors[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
            offsets[name] = offsets_of(np.diff(own)[chosen])
        return BatchPictures(self.processor, self.table[chosen], tensors, offsets)

    def _starts(self, sequences: SequenceTable) -> np.ndarray:
        """For each picture, the first slot of its sequence, or -1."""
        starts = dict(zip(sequences.rows["sample"].tolist(), sequences.start.tolist(), strict=True))
        return np.array([starts.get(sample, -1) for sample in self.table["sample"].tolist()], np.int64)

    def inputs(self, batch: "PackedBatch", positions: torch.Tensor) -> dict[str, Any]:
        """The model's arguments for the pictures. `positions` are those that the batch has as text."""
        family, own = self.family, self.of_sequences(batch.sequences)
        inputs = dict(own.tensors)
        if inputs and (scaling := self.processor.scaling):
            divisor, mean, deviation = (upload(step, batch.device) for step in scaling)
            inputs[PIXELS] = inputs[PIXELS].float().div_(divisor).sub_(mean).div_(deviation)
        if family.has_batch_axis:
            inputs = {name: tensor[None] for name, tensor in inputs.items()}
        if family.token_types:
            inputs[family.token_types] = self.placeholders(batch).long()
        if family.has_grid_positions:
            inputs["position_ids"] = positions + upload(own._shifts(batch), batch.device)
        return inputs

    def placeholders(self, batch: "PackedBatch") -> torch.Tensor:
        return batch.input_ids == self.family.info.placeholder_id

    def _shifts(self, batch: "PackedBatch") -> np.ndarray:
        """What makes plain positions four planes: those themselves, then time, height and width.

        A grid of 2 x 2 at position 1 takes as many positions as its longer side, so that [0, 1, 2, 3, 4, 5]
        becomes [0, 1, 1, 1, 1, 3] in time, [0, 1, 1, 2, 2, 3] in height and [0, 1, 2, 1, 2, 3] in width.
        """
        sequences, shifts = batch.sequences, np.zeros((4, batch.input_ids.numel()), np.int64)
        ends = dict(zip(sequences.start.tolist(), (sequences.start + sequences.slots).tolist(), strict=True))
        for start, (_, position, count, rows, columns) in zip(
            self._starts(sequences).tolist(), self.table.tolist(), strict=True
        ):
            first, cells = start + position, np.arange(count)
            shifts[1:, first : first + count] += np.stack([0 * cells, *divmod(cells, columns)]) - cells
            shifts[1:, first + count : ends[start]] += max(rows, columns) - count
        return shifts.reshape(4, *batch.input_ids.shape)


def refuse_pictures(names: Iterable[Any]) -> None:
    """For samples that are packed from memory, where no processor is known."""
    check(not picture_files(names), "only PackedLoader and PackedDataset deliver pictures")


def in_tensors(pictures: ProcessedPictures) -> ProcessedPictures:
    """So that a user's DataLoader hands the pixels over in shared memory, as it does with any tensor."""
    arrays = {name: torch.from_numpy(array) for name, array in pictures.arrays.items()}
    return dataclasses.replace(pictures, arrays=arrays)


def _own_tensor(array: np.ndarray | torch.Tensor, pin_memory: bool) -> torch.Tensor:
    """A read-only array views a shared buffer, which will be used again, and so is copied."""
    if isinstance(array, torch.Tensor):
        return array
    if not pin_memory:
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
    tensor.numpy()[:] = array
    return tensor
