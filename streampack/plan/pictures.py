"""Where a shard's pictures lie among its tokens, and the cuts that leave each one whole."""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, offsets_of
from streampack.errors import ConfigError, StateError
from streampack.formats.shard import Shard
from streampack.plan.overlong import name_sample
from streampack.plan.packs import PIECE

_BEYOND = 1 << 62


class PictureLoad(NamedTuple):
    """For each of some pieces, its pictures and the tokens of their blocks."""

    counts: np.ndarray
    tokens: np.ndarray


def _places(samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Numbers that order all tokens of a shard."""
    return (samples.astype(np.int64) << 32) + tokens


class ShardPictures:
    """The block of tokens of each picture in a shard."""

    def __init__(self, shard: Shard) -> None:
        offsets, rows = shard.pictures()
        self._shard, self.counts = shard, np.diff(offsets)  # of each sample
        samples = np.repeat(np.arange(len(self.counts)), self.counts)
        self._starts = np.append(_places(samples, rows["start"]), _BEYOND)
        self._ends = _places(samples, rows["end"])
        self._tokens = offsets_of(rows["end"] - rows["start"])
        self.nbytes = self.counts.nbytes + 3 * self._starts.nbytes

    def load_of(self, pieces: np.ndarray) -> PictureLoad:
        starts = _places(pieces["sample"], pieces["start"])
        first, end = np.searchsorted(self._starts, [starts, starts + pieces["length"]])
        return PictureLoad(end - first, self._tokens[end] - self._tokens[first])

    def named(self, sample: int) -> str:
        return f"Sample {name_sample(self._shard, sample)}"

    def cut(self, whole: np.ndarray, width: int, most: int | None, *, keeps_all: bool) -> np.ndarray:
        """Each one's first piece, or all its pieces. Their losses are not filled in.

        A piece is as long as the width and `most` pictures allow, and ends before a block that it would cut.
        """
        self._check_widths(whole["sample"], width)
        rows = np.flatnonzero(whole["length"] > 0)
        left, cuts, owners = whole.take(rows), [], [rows[:0]]
        while len(left):
            starts = _places(left["sample"], left["start"])
            stops = starts + np.minimum(left["length"], width)
            if most is not None:
                one_too_many = np.minimum(np.searchsorted(self._starts, starts) + most, len(self._ends))
                stops = np.minimum(stops, self._starts[one_too_many])
            stops = np.minimum(stops, self._starts[np.searchsorted(self._ends, stops, "right")])
            if len(stuck := left["sample"][stops <= starts]):
                raise StateError(f"{self.named(stuck[0])} is to go on within a picture. Use another state.")
            cuts.append(pieces := left.copy())
            owners.append(rows)
            pieces["length"] = stops - starts
            left["start"] += pieces["length"]
            left["length"] -= pieces["length"]
            goes_on = (left["length"] > 0) & keeps_all
            left, rows = left.compress(goes_on), rows[goes_on]
        return join_tables(PIECE, cuts).take(np.argsort(np.concatenate(owners), kind="stable"))

    def _check_widths(self, samples: np.ndarray, width: int) -> None:
        sizes = np.diff(self._tokens)
        wide = np.flatnonzero(sizes > width)
        if len(wide := wide[np.isin(self._ends[wide] >> 32, samples)]):
            raise ConfigError(
                f"{self.named(self._ends[wide[0]] >> 32)} has a picture of {sizes[wide[0]]:,} tokens, but "
                f"the width is {width:,}, and a picture is never cut. Raise the width, write the shards "
                "with smaller pictures, or set packing.overlong to 'drop'."
            )
