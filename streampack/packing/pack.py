"""Packing lengths that are all known."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from streampack.errors import ConfigError, PackingError, did_you_mean
from streampack.packing.bins import Bins
from streampack.packing.built_in import BuiltIn
from streampack.packing.checks import as_lengths, optional_limit, whole_number
from streampack.packing.registry import bind_plug_in, get_packer


def pack_lengths(
    lengths: Iterable[int],
    capacity: int,
    algorithm: str = "tight",
    max_sequences_per_bin: int | None = None,
    **options: Any,
) -> Bins:
    """Put each index of `lengths` in exactly one bin of at most `capacity` tokens. No bin is empty.

    Every algorithm takes the options `seed`, `min_bin_count` and `bin_count_multiple`;
    `balanced_greedy_knapsack` also takes `balanced_knapsack_delta`, and a plug-in whatever it declares.
    """
    settings = Settings(capacity, algorithm, max_sequences_per_bin, options)
    return settings.reach_bin_count(settings.pack(as_lengths(lengths, settings.capacity), settings.seed))


class BinCountError(PackingError):
    """There are fewer samples than the bins that are asked for."""


class Settings:
    """A packer with its checked arguments."""

    def __init__(self, capacity: int, algorithm: str, cap: int | None, options: dict[str, Any]) -> None:
        packer = get_packer(algorithm)
        options = dict(options)
        known = ["seed", "min_bin_count", "bin_count_multiple"]

        def take(name: str, least: int) -> int:
            value = options.pop(name, None)
            return least if value is None else whole_number(name, value, least)

        self.built_in = packer if isinstance(packer, BuiltIn) else None
        self.capacity = whole_number("capacity", capacity)
        self.cap = optional_limit("max_sequences_per_bin", cap)
        seed = options.pop("seed", 0)
        if not isinstance(seed, Integral):
            raise ConfigError(f"seed must be an integer, but is {seed!r}.")
        self.seed = int(seed) % (1 << 63)
        self.min_bin_count = take("min_bin_count", 0)
        self.bin_count_multiple = take("bin_count_multiple", 1)
        self.spare_bins = 0
        if self.built_in and self.built_in.option == "balanced_knapsack_delta":
            known.append("balanced_knapsack_delta")
            self.spare_bins = take("balanced_knapsack_delta", 0)
        if not isinstance(packer, BuiltIn):
            self._plug_in = bind_plug_in(algorithm, packer, self.capacity, self.cap, options)
        elif options:
            name = next(iter(options))
            raise ConfigError(
                f"Packer {algorithm!r} has no option {name!r}."
                f"{did_you_mean(name, [*known, 'max_sequences_per_bin'])} It takes {', '.join(known)}."
            )

    def pack(self, lengths: np.ndarray, seed: int) -> Bins:
        if self.built_in is None:
            return self._plug_in(lengths, seed)
        return Bins(*self.built_in.pack_all(lengths, self.capacity, self.cap, self.option(seed)))

    def option(self, seed: int) -> int:
        """The last argument of a built-in kernel."""
        return seed if self.built_in and self.built_in.option == "seed" else self.spare_bins

    def reach_bin_count(self, bins: Bins) -> Bins:
        return reach_bin_count(bins, self.min_bin_count, self.bin_count_multiple)


def reach_bin_count(bins: Bins, least: int, multiple: int) -> Bins:
    """Honour `min_bin_count` and `bin_count_multiple`. No samples give no bins."""
    samples, target = len(bins.indices), round_up(max(len(bins), least), multiple)
    if samples and target > samples:
        raise BinCountError(
            f"min_bin_count={least} and bin_count_multiple={multiple} ask for {target} bins, but there are "
            f"only {samples} samples. Lower them, or pack more."
        )
    return split_bins(bins, target) if samples else bins


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def split_bins(bins: Bins, count: int) -> Bins:
    """Reach `count` bins by giving last samples a bin each, draining the bins with most samples first."""
    missing = count - len(bins)
    if missing == 0:
        return bins
    sizes = np.diff(bins.offsets)
    moved: list[int] = []
    for donor in np.argsort(sizes, kind="stable")[::-1]:
        given = min(sizes[donor] - 1, missing - len(moved))
        if given == 0:
            break
        last = bins.offsets[donor + 1] - 1
        moved.extend(range(last, last - given, -1))
        sizes[donor] -= given
    indices = np.concatenate([np.delete(bins.indices, moved), bins.indices[moved]])
    return Bins(indices, np.cumsum(np.concatenate([[0], sizes, np.ones(missing, np.int64)])))
