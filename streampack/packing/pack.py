"""Packing lengths that are all known, or a stream through a buffer of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from streampack.base.randomness import draw
from streampack.errors import ConfigError, PackingError, did_you_mean
from streampack.packing import rounds
from streampack.packing.bins import Bins, as_lengths, optional_limit, whole_number
from streampack.packing.registry import BuiltIn, bind_plug_in, get_packer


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
    To reach a count of bins, single samples move into bins of their own; too few samples are an error.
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


T = TypeVar("T")


def pack_buffered(
    lengths: np.ndarray,
    capacity: int,
    algorithm: str,
    *,
    buffer_size: int,
    max_sequences_per_bin: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Bins:
    """Pack `lengths` in order, with at most `buffer_size` samples read but not yet emitted.

    Bins come in the order of emission, and are the same on every machine. No sample waits without
    bound. `min_bin_count` and `bin_count_multiple` apply to the whole result.
    """
    settings = Settings(capacity, algorithm, max_sequences_per_bin, {**options, "seed": seed})
    capacity, cap = settings.capacity, settings.cap
    lengths = as_lengths(lengths, capacity)
    size = min(whole_number("buffer_size", buffer_size), len(lengths) + 1)
    if built_in := settings.built_in:
        bins = Bins(*built_in.pack_buffered(lengths, capacity, cap, settings.option(settings.seed), size))
    else:
        bins = Bins.from_lists(_in_rounds(enumerate(lengths.tolist()), settings, size))
    return settings.reach_bin_count(bins)


def pack_incrementally(
    items: Iterable[T],
    length_of: Callable[[T], int],
    capacity: int,
    algorithm: str,
    *,
    buffer_size: int,
    max_sequences_per_bin: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Iterator[list[T]]:
    """The bins of `pack_buffered`, from any iterable, holding at most `buffer_size` items.

    Wrong settings fail at the call, before an item is read.
    """
    settings = Settings(capacity, algorithm, max_sequences_per_bin, {**options, "seed": seed})
    size = whole_number("buffer_size", buffer_size)
    if settings.min_bin_count > 1 or settings.bin_count_multiple > 1:
        raise ConfigError(
            "min_bin_count and bin_count_multiple need all bins at once, which a stream never has. "
            "Leave them out, or use pack_lengths."
        )
    stream = _measure(items, length_of, settings.capacity)
    if settings.built_in and settings.built_in.pack_items:
        return settings.built_in.pack_items(stream, settings.capacity, settings.cap, size)
    return _in_rounds(stream, settings, size)


def _measure(items: Iterable[T], length_of: Callable[[T], int], capacity: int) -> Iterator[tuple[T, int]]:
    for position, item in enumerate(items):
        length = length_of(item)
        if not isinstance(length, int | Integral) or length < 0:
            raise PackingError(f"Sample {position} has length {length!r}, which is no count of tokens.")
        if length > capacity:
            raise PackingError(
                f"Sample {position} has length {length}, but capacity is {capacity}. "
                "Raise capacity, or truncate, split or drop long samples first."
            )
        yield item, int(length)


def _in_rounds(stream: Iterator[tuple[T, int]], settings: Settings, size: int) -> Iterator[list[T]]:
    held: dict[int, tuple[T, int]] = {}
    read = 0
    while True:
        for entry in islice(stream, size - len(held)):
            held[read] = entry
            read += 1
        if not held:
            return
        positions = np.array(list(held), np.int64)
        lengths = as_lengths([length for _, length in held.values()])
        bins = settings.pack(lengths, draw(settings.seed, read))
        leaving = rounds.bins_to_emit(
            lengths, positions, bins.indices, bins.offsets, settings.capacity, size, read
        )
        for members, leaves in zip(Bins(positions[bins.indices], bins.offsets), leaving, strict=True):
            if leaves:
                yield [held.pop(position)[0] for position in members]
