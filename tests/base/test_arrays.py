import itertools

import numpy as np
import pytest

from streampack.base.arrays import count_below, run_sums, sorted_with_places


@pytest.mark.parametrize("top", [5, 2**62])
def test_sorting_keeps_ties_in_order(top):
    values = np.random.RandomState(0).choice([0, 3, top], 300)
    places, ordered = sorted_with_places(values)
    assert places.tolist() == sorted(range(300), key=values.__getitem__)
    assert ordered.tolist() == sorted(values)


@pytest.mark.parametrize("offsets", [[0], [9, 9], [0, 0, 70, 70, 200, 200], [5, 90, 150], [*range(201)]])
@pytest.mark.parametrize("dtype", [np.int32, np.bool_])
def test_runs_may_be_long_short_or_empty(offsets, dtype):
    values = (np.arange(200) % 3 * 2**29).astype(dtype)
    expected = [sum(values[start:end].tolist()) for start, end in itertools.pairwise(offsets)]
    assert run_sums(values, np.array(offsets)).tolist() == expected


def test_values_below_a_limit_are_counted_as_numpy_counts_them():
    values = np.array([0, 0, 3, 4, 4, 4, 9])
    for end in range(len(values) + 1):
        for limit in range(-1, 11):
            assert count_below(values, end, limit) == np.searchsorted(values[:end], limit)
