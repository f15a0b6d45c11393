import numpy as np
import pytest

from streampack.errors import PackingError
from streampack.packing.karmarkar_karp import balanced_partitions
from tests.packing import models
from tests.packing.support import vectors


def test_partitions_equal_those_of_verl(shared):
    for case in vectors(shared, "verl", "get_seqlen_balanced_partitions"):
        count, equal_size = case["args"]["k_partitions"], case["args"]["equal_size"]
        if isinstance(case["expected"], dict):
            with pytest.raises(PackingError):
                balanced_partitions(case["lengths"], count, equal_size=equal_size)
        else:
            assert balanced_partitions(case["lengths"], count, equal_size=equal_size) == case["expected"]


@pytest.mark.parametrize("equal_size", [False, True])
def test_partitions_equal_those_of_a_slow_model(equal_size):
    random = np.random.default_rng(0)
    for _ in range(300):
        count = int(random.integers(1, 10))
        size = count * random.integers(1, 5) + (0 if equal_size else random.integers(4))
        values = random.integers(0, random.choice([1, 4, 50, 10**12]), size).tolist()
        parts = balanced_partitions(values, count, equal_size=equal_size)
        assert parts == models.karmarkar_karp(values, count, equal_size)
        assert all(parts)


def test_a_thousand_equal_parts_are_even_and_leave_the_values_alone():
    values = np.random.default_rng(0).integers(10**6, size=8192)
    before = values.copy()
    parts = balanced_partitions(values, 1024, equal_size=True)
    assert set(map(len, parts)) == {8}
    assert np.ptp(parts.loads(values)) < 0.01 * parts.loads(values).mean()
    assert np.array_equal(values, before)
