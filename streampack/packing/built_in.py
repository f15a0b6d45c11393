"""The built-in packers. This table is the only place that lists them."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from streampack.packing.ordering import Arrays

_Option = Literal["seed", "balanced_knapsack_delta"] | None


@dataclass(frozen=True)
class BuiltIn:
    """One algorithm, for each way in which lengths arrive.

    Attributes:
        pack_all: Takes (lengths, capacity, cap, option), and sees all lengths at once.
        pack_buffered: Takes the buffer's size too, and sees no more lengths than that at a time.
        pack_items: Takes (pairs of item and length, capacity, cap, size), and yields the same bins as
            `pack_buffered`. Without one, the buffer is packed again and again with `pack_all`.
        option: The setting that the kernels receive as `option`.
    """

    pack_all: Callable[[np.ndarray, int, int, int], "Arrays"]
    pack_buffered: Callable[[np.ndarray, int, int, int, int], "Arrays"]
    pack_items: Callable[[Iterator[tuple[Any, int]], int, int, int], Iterator[list[Any]]] | None
    option: _Option


class _Names(NamedTuple):
    """A `BuiltIn` by the names of its functions, so that listing or registering packers loads no numba."""

    pack_all: str
    pack_buffered: str
    pack_items: str | None = None
    option: _Option = None


BUILT_IN = {
    "tight": _Names("tight:pack_all", "tight:pack_buffered", "tight:pack_items"),
    "best_fit_decreasing": _Names("by_load:best_fit_decreasing", "rounds:best_fit"),
    "first_fit_decreasing": _Names("first_fit:first_fit_decreasing", "rounds:decreasing"),
    "first_fit_shuffle": _Names("first_fit:first_fit_shuffle", "rounds:shuffled", option="seed"),
    "modified_first_fit_decreasing": _Names("first_fit:modified_first_fit_decreasing", "rounds:modified"),
    "greedy_knapsack": _Names("first_fit:greedy_knapsack", "rounds:greedy"),
    "balanced_greedy_knapsack": _Names(
        "by_load:balanced_greedy_knapsack", "rounds:balanced", option="balanced_knapsack_delta"
    ),
    "concatenative": _Names(
        "first_fit:concatenative", "first_fit:concatenative_buffered", "first_fit:concatenative_items"
    ),
}


@functools.cache
def load_built_in(name: str) -> BuiltIn:
    def load(function: str | None) -> Any:
        return function and pkgutil.resolve_name(f"streampack.packing.{function}")

    entry = BUILT_IN[name]
    return BuiltIn(load(entry.pack_all), load(entry.pack_buffered), load(entry.pack_items), entry.option)
