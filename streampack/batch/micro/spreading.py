"""Cutting a group that is too large for one micro-batch, where that loses the least sharing."""

import itertools
from collections.abc import Callable

import numpy as np

Cost = Callable[[int, int], int]  # the slots of the sorted sequences first..end, if they lie together


def spread(first: int, end: int, shared: np.ndarray, cost: Cost, limit: int) -> list[int]:
    """The ends of the fewest and most even runs of the sequences first..end that each keep the limit."""
    subtrees, pending = [], [(first, end)]
    while pending:
        start, stop = pending.pop()
        if stop - start == 1 or cost(start, stop) <= limit:
            subtrees.append(stop)
        else:
            inner = shared[start + 1 : stop]
            forks = (start + 1 + np.flatnonzero(inner == inner.min())).tolist()
            pending += itertools.pairwise([start, *forks, stop])
    subtrees.sort()

    def join(most: int) -> list[int]:
        ends, start = [], first
        for before, stop in itertools.pairwise(subtrees):
            if cost(start, stop) > most:
                ends.append(start := before)
        return [*ends, end]

    fewest, low, high = len(join(limit)), 0, limit
    while len(subtrees) > fewest > 1 and high - low > limit // 64:
        middle = (low + high) // 2
        low, high = (low, middle) if len(join(middle)) <= fewest else (middle + 1, high)
    return join(high)
