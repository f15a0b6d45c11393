"""Deciding from lengths alone which samples share a micro-batch."""

from collections.abc import Iterable

import numpy as np

from streampack.base.jit import kernel
from streampack.batch.micro.balance import lightest_first, repair, to_bins, to_owners, widen
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.errors import ConfigError, PackingError
from streampack.packing.bins import UNLIMITED, Bins, as_lengths, whole_number
from streampack.packing.first_fit import greedy_knapsack
from streampack.packing.karmarkar_karp import difference


def allocate_micro_batches(lengths: Iterable[int], spec: MicroBatchSpec) -> Bins:
    """Group the indices of `lengths` into micro-batches that keep every limit of `spec`.

    No group is empty, indices rise in each, and groups are ordered by their first index.
    """
    capacity = checked_cap(spec)
    refuse_static(spec, "allocate_micro_batches")
    items = join_adjacent(lengths, spec.granularity, "granularity", capacity, "max_tokens_per_mb")
    filled = first_fit(items, capacity)
    count = _allowed_count(len(filled), spec)
    bins = None
    if spec.packing_algorithm == "kk":
        # Differencing sometimes fits into fewer groups than first fit does.
        fewest = _allowed_count(-(-int(items.sum()) // capacity), spec)
        for fewer in sorted({fewest, count - spec.n_mbs_divisor}):
            if bins is None and fewest <= fewer < count and fewer <= len(items):
                bins = repair(difference(items, fewer), fewer, items, items, capacity)
    if bins is None:
        if count > len(items):
            unit = "samples" if spec.granularity == 1 else f"runs of {spec.granularity} samples"
            raise PackingError(
                f"{spec} calls for {count} micro-batches, but there are only {len(items)} {unit}. "
                "Pass more samples, lower n_mbs or n_mbs_divisor, or raise max_tokens_per_mb."
            )
        bins = _spread(items, items, filled, count, spec)
    return split_adjacent(_by_first_index(bins), spec.granularity)


def count_micro_batches(lengths: np.ndarray, offsets: np.ndarray, spec: MicroBatchSpec) -> np.ndarray:
    """For each batch `lengths[offsets[i]:offsets[i + 1]]`, a count that `allocate_exactly` can reach."""
    capacity = checked_cap(spec, single_samples=True)
    lengths, offsets = as_lengths(lengths, capacity, "max_tokens_per_mb"), as_lengths(offsets)
    if len(offsets) == 0 or offsets[-1] > len(lengths) or (offsets[1:] < offsets[:-1]).any():
        raise PackingError(
            f"offsets must rise and stay within the {len(lengths)} lengths, but are {offsets}."
        )
    counts = np.ones(len(offsets) - 1, np.int64)
    if spec.max_tokens_per_mb is not None:
        _count_first_fit(lengths, offsets, capacity, UNLIMITED, counts)
    return allowed_counts(counts, spec)


def allocate_exactly(
    lengths: Iterable[int], spec: MicroBatchSpec, count: int, costs: np.ndarray | None = None
) -> Bins:
    """Exactly `count` groups under the cap, for any count from that of `count_micro_batches` up.

    Groups are empty, and last, only when there are fewer samples than groups. `costs` are evened out
    instead of the lengths.
    """
    capacity, count = checked_cap(spec, single_samples=True), whole_number("count", count)
    lengths = as_lengths(lengths, capacity, "max_tokens_per_mb")
    if len(lengths) <= count:
        return Bins(np.arange(len(lengths)), np.minimum(np.arange(count + 1), len(lengths)))
    filled = first_fit(lengths, capacity)
    if len(filled) > count:
        raise PackingError(
            f"These {len(lengths)} samples need {len(filled)} micro-batches of at most {capacity} tokens, "
            f"but {count} were asked for. Take the count from count_micro_batches."
        )
    weights = lengths if costs is None else as_lengths(costs)
    return _by_first_index(_spread(lengths, weights, filled, count, spec))


def first_fit(lengths: np.ndarray, capacity: int) -> Bins:
    """First-fit decreasing; of equal lengths, the earlier sample goes first."""
    return Bins(*greedy_knapsack(lengths, capacity, UNLIMITED, 0))


def join_adjacent(
    lengths: Iterable[int], size: int, size_name: str, capacity: int, capacity_name: str
) -> np.ndarray:
    """The checked token count of each run of `size` samples."""
    lengths = as_lengths(lengths, capacity, capacity_name)
    if size == 1:
        return lengths
    if len(lengths) % size:
        raise PackingError(f"{size_name} is {size}, so it must divide the number of samples, {len(lengths)}.")
    items = lengths.reshape(-1, size).sum(axis=1)
    if items.max(initial=0) > capacity:
        first = int(items.argmax()) * size
        raise PackingError(
            f"{size_name}={size} keeps samples {first} to {first + size - 1} together, and they have "
            f"{items.max()} tokens, but {capacity_name} is {capacity}. Raise {capacity_name}."
        )
    return items


def split_adjacent(bins: Bins, size: int) -> Bins:
    """Bins of samples from bins of runs of `size` samples."""
    return Bins((bins.indices[:, None] * size + np.arange(size)).ravel(), bins.offsets * size)


def checked_cap(spec: MicroBatchSpec, single_samples: bool = False) -> int:
    if not isinstance(spec, MicroBatchSpec):
        raise ConfigError(f"spec must be a MicroBatchSpec, but is {spec!r}.")
    if single_samples and spec.granularity != 1:
        raise ConfigError(f"A planned count needs granularity 1, not {spec.granularity}.")
    return spec.max_tokens_per_mb or UNLIMITED


def refuse_static(spec: MicroBatchSpec, taker: str) -> None:
    if spec.static:
        raise ConfigError(f"{taker} cannot give fixed shapes; only a loader can. Pass a spec without static.")


def allowed_counts(least: np.ndarray, spec: MicroBatchSpec) -> np.ndarray:
    """The numbers of micro-batches raised to `n_mbs`, and then to a multiple of `n_mbs_divisor`."""
    return -(-np.maximum(least, spec.n_mbs or 1) // spec.n_mbs_divisor) * spec.n_mbs_divisor


def _allowed_count(least: int, spec: MicroBatchSpec) -> int:
    return int(allowed_counts(np.array(least), spec))


def _spread(lengths: np.ndarray, weights: np.ndarray, filled: Bins, count: int, spec: MicroBatchSpec) -> Bins:
    capacity = checked_cap(spec)
    if count == 1 or (spec.packing_algorithm == "ffd" and count == len(filled)):
        return to_bins(to_owners(filled), count)
    owners = difference(weights, count) if spec.packing_algorithm == "kk" else lightest_first(weights, count)
    return repair(owners, count, lengths, weights, capacity) or widen(
        filled, count, lengths, weights, capacity
    )


def _by_first_index(bins: Bins) -> Bins:
    places = np.argsort(np.argsort(bins.indices[bins.offsets[:-1]]))
    return to_bins(places[to_owners(bins)], len(bins))


@kernel
def _count_first_fit(
    lengths: np.ndarray, offsets: np.ndarray, capacity: int, cap: int, counts: np.ndarray
) -> None:
    for batch in range(len(counts)):
        _, ends = greedy_knapsack(lengths[offsets[batch] : offsets[batch + 1]], capacity, cap, batch)
        counts[batch] = len(ends) - 1
