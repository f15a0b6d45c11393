"""Which samples are held out. A sample must stay on its side in every release: never change these values."""

import math
from fractions import Fraction

import numpy as np


def holdout_bound(share: float) -> int:
    """Returns the share of 2**64, by the decimal digits that the user wrote."""
    return math.ceil(Fraction(str(share)) * 2**64)


def is_held_out(digests: np.ndarray, bound: int) -> np.ndarray:
    """Returns a flag for each digest. SplitMix64 mixes them, so that even rising ones are divided fairly."""
    mixed = digests + np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed < np.uint64(bound)
