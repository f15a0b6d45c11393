"""What every plan begins with: the data, opened and checked, and the packer."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from streampack.config.schema import AUTO, DEFAULT_BUFFER, WRAPPED, Config
from streampack.errors import ConfigError
from streampack.packing.bins import Bins
from streampack.packing.buffer import pack_buffered
from streampack.packing.pack import BinCountError, reach_bin_count
from streampack.packing.picture_cap import PictureCap
from streampack.packing.registry import get_packer

_MIN_AUTO_BUFFER, _MAX_AUTO_BUFFER = 32, 1 << 17


@dataclasses.dataclass(frozen=True)
class SourceShare:
    """What one epoch takes from a source."""

    name: str
    tokens: int
    passes: float


def packer_arguments(config: Config) -> dict[str, Any]:
    """The config's packing keys as `pack_buffered` and `pack_incrementally` take them, but for `auto`."""
    packing = config.packing
    try:
        get_packer(packing.algorithm)
    except ConfigError as error:
        raise ConfigError(f"{config.key('packing.algorithm')} is {packing.algorithm!r}: {error}") from None
    return {
        "capacity": packing.max_input_seq_length,
        "algorithm": packing.algorithm,
        "buffer_size": packing.packing_buffer_size or 1,
        "max_sequences_per_bin": packing.max_sequences_per_bin,
        **packing.packer_options(),
    }


def sized_for(packer: dict[str, Any], slots: np.ndarray, lanes: int = 1) -> dict[str, Any]:
    """With an `auto` buffer made large enough for two packs of the short ones among these pieces.

    A state lists what waits in each lane's buffer, so more lanes have smaller ones.
    """
    if packer["buffer_size"] != AUTO:
        return packer
    width = packer["capacity"]
    short = int(np.partition(slots, len(slots) // 4)[len(slots) // 4]) if len(slots) else width
    wanted = 2 * min(width // short, packer["max_sequences_per_bin"] or width)
    return packer | {
        "buffer_size": min(max(DEFAULT_BUFFER // lanes, _MIN_AUTO_BUFFER, wanted), _MAX_AUTO_BUFFER)
    }


def check_packer(config: Config) -> None:
    """Wrong options fail here, at start-up."""
    if config.packing.algorithm != WRAPPED:
        nothing = np.empty(0, np.int64)
        pack_buffered(nothing, **sized_for(packer_arguments(config), nothing))


def pack_slots(
    slots: np.ndarray, packer: dict[str, Any], seed: int, owner: str, pictures: PictureCap | None = None
) -> Bins:
    """Pack a segment. If it has too few samples for the count of packs that is asked for, only warn."""
    try:
        bins = pack_buffered(slots, seed=seed, **packer)
    except BinCountError as error:
        _warn_of_the_count(owner, error)
        packer = packer | {"min_bin_count": 1, "bin_count_multiple": 1}
        bins = pack_buffered(slots, seed=seed, **packer)
    return keep_picture_cap(bins, slots, packer, owner, pictures)


def keep_picture_cap(
    bins: Bins, slots: np.ndarray, packer: dict[str, Any], owner: str, pictures: PictureCap | None
) -> Bins:
    """The packer's own bins, unless one has too many pictures."""
    if pictures is None or pictures.is_kept_by(bins):
        return bins
    width, size = packer["capacity"], packer["buffer_size"]
    cap = min(packer["max_sequences_per_bin"] or size, size)
    if packer["algorithm"] == "concatenative":
        bins = pictures.in_order(slots, width, cap)
    else:
        bins = pictures.refilled(bins, slots, width, cap, size)
    try:
        return reach_bin_count(bins, packer.get("min_bin_count", 0), packer.get("bin_count_multiple", 1))
    except BinCountError as error:
        _warn_of_the_count(owner, error)
        return bins


def _warn_of_the_count(owner: str, error: BinCountError) -> None:
    warnings.warn(f"A segment of {owner} keeps its own number of packs: {error}", stacklevel=3)
