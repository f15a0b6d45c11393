"""Some segments of an epoch, to be packed under changed settings and scaled up to the whole."""

import dataclasses
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from streampack.config.schema import WRAPPED, Config
from streampack.packing.picture_cap import PictureCap
from streampack.plan.opened import packer_arguments, sized_for
from streampack.plan.packs import slots_of
from streampack.plan.progress import PassOrder
from streampack.plan.segment_packing import pack_segment


class Specimen(NamedTuple):
    """A segment's pieces as they enter the packing buffer."""

    pieces: np.ndarray
    seed: int
    width: int
    leg: PassOrder | None = None
    scale: float = 1.0  # how many such it stands for
    pictures: PictureCap | None = None

    @property
    def tokens(self) -> int:
        return int(self.pieces["length"].sum(dtype=np.int64))

    def buffer_size(self, config: Config) -> int:
        packer = packer_arguments(config) | {"capacity": self.width}
        return sized_for(packer, self.pieces["slots"], self.leg.lanes if self.leg else 1)["buffer_size"]

    def count_packs(self, config: Config, widen: int = 1) -> int:
        slots = self.pieces["slots"].astype(np.int64)
        if config.packing.algorithm == WRAPPED:
            total = slots.sum() if config.packing.document_masking else self.tokens
            return int(-(-total // (widen * self.width - config.packing.overlap)))
        packer = packer_arguments(config) | {"capacity": widen * self.width}
        pictures = self.pictures if config.packing.max_images_per_bin else None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # these settings are only tried
            assert self.leg
            return len(pack_segment(slots, packer, self.leg, self.seed, "a trial", pictures))

    def fewest_packs(self, config: Config) -> int:
        """No packer needs fewer."""
        cap = config.packing.max_sequences_per_bin or len(self.pieces) or 1
        return max(
            -(-int(self.pieces["slots"].sum(dtype=np.int64)) // self.width), -(-len(self.pieces) // cap)
        )

    def padded_to(self, multiple: int) -> "Specimen":
        pieces = self.pieces.copy()
        pieces["slots"] = slots_of(pieces["length"], multiple)
        return self._replace(pieces=pieces)


class Outcome(NamedTuple):
    packs: int
    slots: int
    fill: float


@dataclasses.dataclass(frozen=True)
class Trial:
    config: Config
    specimens: list[Specimen]
    tokens: int  # that they stand for

    def packs_by_width(self, config: Config, widen: int = 1) -> dict[int, float]:
        packs, multiple = defaultdict[int, float](float), config.packing.make_sequence_length_divisible_by
        for specimen in self.specimens:
            if multiple != self.config.packing.make_sequence_length_divisible_by:
                specimen = specimen.padded_to(multiple)
            packs[widen * specimen.width] += specimen.count_packs(config, widen) * specimen.scale
        return packs

    def pack(self, widen: int = 1, **changes: Any) -> Outcome:
        """The whole, with `widen` times the widths and these keys of `packing` changed."""
        if changes.get("algorithm", self.config.packing.algorithm) != self.config.packing.algorithm:
            changes |= {"balanced_knapsack_delta": None, "options": {}}
        by_width = self.packs_by_width(self.config.with_packing(**changes), widen)
        slots = sum(width * round(packs) for width, packs in by_width.items())
        fill = min(self.tokens / slots, 1.0) if slots else 0.0  # a few packs may have been rounded down
        return Outcome(sum(map(round, by_width.values())), slots, fill)

    def fitted_to(self, packs: dict[int, float]) -> "Trial":
        """Scaled so that the config's own settings give these packs of each width."""
        own = self.packs_by_width(self.config)
        specimens = [
            each._replace(scale=each.scale * packs.get(each.width, 0) / own[each.width])
            for each in self.specimens
        ]
        return dataclasses.replace(self, specimens=specimens)

    def fewest_packs(self) -> float:
        return sum(each.fewest_packs(self.config) * each.scale for each in self.specimens)

    def largest_buffer(self) -> int:
        return max((each.buffer_size(self.config) for each in self.specimens), default=1)
