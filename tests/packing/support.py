"""Inputs and checks that the packing and micro-batch tests share."""

import json

import numpy as np


def vectors(shared, source, algorithm):
    cases = json.loads((shared / "reference" / "vectors.json").read_text())
    chosen = [case for case in cases if (case["source"], case["algorithm"]) == (source, algorithm)]
    assert len(chosen) >= 12
    return chosen


def random_cases(count, seed=0):
    """(lengths, capacity, cap), with many ties, zeros and exact fits."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        capacity = int(random.choice([1, 7, 12, 30, 64, 100, 5000, 300_000]))
        longest = max(1, capacity // int(random.choice([1, 1, 1, 2, 5])))
        lengths = random.integers(random.integers(2), longest + 1, random.integers(90))
        yield lengths.tolist(), capacity, [None, None, None, 1, 2, 5][random.integers(6)]


def assert_packs(bins, lengths, capacity, cap=None):
    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    for members in bins:
        assert 1 <= len(members) <= (cap or len(lengths))
        assert sum(lengths[index] for index in members) <= capacity
