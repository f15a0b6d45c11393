"""Packing a stream through a buffer that holds a bounded number of samples."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from streampack.base.randomness import draw
from streampack.errors import ConfigError, PackingError
from streampack.packing import rounds
from streampack.packing.bins import Bins
from streampack.packing.checks import as_lengths, whole_number
from streampack.packing.pack import Settings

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
