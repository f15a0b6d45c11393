"""Where the pictures of a shard's samples lie among their tokens, gathered for its index."""

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.errors import Option, ShardError
from streampack.formats.tar.scan import Chunk
from streampack.media.pictures.stored import PICTURES_FILE, checked_table, picture_files


class PictureBlocks:
    """Takes a shard's chunks in order. `names` are the shard's file endings so far, by their numbers.

    A `pictures.npy` with no picture file beside it is an ordinary field, unless the shard holds pictures.
    """

    def __init__(self, shard: str, names: list[str]) -> None:
        self._shard, self._names = shard, names
        self._blocks: dict[int, np.ndarray] = {}  # by the sample's number
        self._stray: str | None = None  # the key of a sample with the table alone, or the files alone

    def __len__(self) -> int:
        return sum(map(len, self._blocks.values()))

    def add(
        self,
        chunk: Chunk,
        numbers: np.ndarray,
        samples: np.ndarray,
        lengths: np.ndarray,
        is_reshaped: np.ndarray,
    ) -> None:
        """`numbers` are those of the members' endings. The other arrays have an entry for each record."""
        if PICTURES_FILE not in self._names and not picture_files(self._names):
            return
        related = {PICTURES_FILE, *picture_files(self._names)}
        members = np.flatnonzero(np.array([name in related for name in self._names], bool)[numbers])
        for record in np.unique(np.searchsorted(chunk.bounds, members, "right") - 1).tolist():
            member_of = {self._names[numbers[at]]: at for at in range(*chunk.bounds[record : record + 2])}
            if not (files := picture_files(member_of)) or PICTURES_FILE not in member_of:
                self._stray = self._stray or chunk.key(record)
                continue
            start, size = (chunk.members[name][member_of[PICTURES_FILE]] for name in ("data", "size"))
            try:
                check(not is_reshaped[record], "a group, or a padded or packed row, cannot hold pictures")
                stored = read_array(chunk.raw[start : start + size].tobytes())
                self._blocks[int(samples[record])] = checked_table(stored, files, lengths[record])[:, :2]
            except FormatError as error:
                raise self._fault(chunk.key(record), error) from None

    def _fault(self, key: str, problem: object) -> ShardError:
        return ShardError(
            f"Shard {self._shard}, sample {key!r}: {problem}. Write it again with "
            + Option("prepare.processor")
            + "."
        )

    def columns(self, samples: int) -> dict[str, np.ndarray]:
        if not self._blocks:
            return {}
        if self._stray is not None:
            raise self._fault(self._stray, f"it has only one of {PICTURES_FILE} and picture files")
        counts = np.zeros(samples, np.int64)
        counts[list(self._blocks)] = list(map(len, self._blocks.values()))
        return {
            "pictures": np.concatenate(list(self._blocks.values())),
            "picture_offsets": offsets_of(counts),
        }
