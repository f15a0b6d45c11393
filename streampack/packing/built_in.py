"""The built-in packers. This table is the only place that lists them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from streampack.packing import by_load, first_fit, rounds, streaming, tight
from streampack.packing.ordering import Arrays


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

    pack_all: Callable[[np.ndarray, int, int, int], Arrays]
    pack_buffered: Callable[[np.ndarray, int, int, int, int], Arrays]
    pack_items: Callable[[Iterator[tuple[Any, int]], int, int, int], Iterator[list[Any]]] | None = None
    option: Literal["seed", "balanced_knapsack_delta"] | None = None


BUILT_IN = {
    "tight": BuiltIn(tight.pack_all, streaming.tight_lengths, streaming.tight_items),
    "best_fit_decreasing": BuiltIn(by_load.best_fit_decreasing, rounds.best_fit),
    "first_fit_decreasing": BuiltIn(first_fit.first_fit_decreasing, rounds.decreasing),
    "first_fit_shuffle": BuiltIn(first_fit.first_fit_shuffle, rounds.shuffled, option="seed"),
    "modified_first_fit_decreasing": BuiltIn(first_fit.modified_first_fit_decreasing, rounds.modified),
    "greedy_knapsack": BuiltIn(first_fit.greedy_knapsack, rounds.greedy),
    "balanced_greedy_knapsack": BuiltIn(
        by_load.balanced_greedy_knapsack, rounds.balanced, option="balanced_knapsack_delta"
    ),
    "concatenative": BuiltIn(first_fit.concatenative, streaming.lengths_in_order, streaming.items_in_order),
}
