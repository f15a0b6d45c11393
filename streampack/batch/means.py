"""The counts of a whole step, and the three means that its loss can be.

A sequence with n trained tokens gives each the weight n^-a, and so adds n^(1 - a) to the step's divisor.

Wrapped rows without document masking are one sequence each, whose tokens keep their own documents' weights.
"""

from typing import NamedTuple

import numpy as np

from streampack.config.schema import LossMean

EXPONENTS: dict[LossMean, float] = {"token": 0.0, "sample": 1.0, "sqrt": 0.5}
# Divisors are summed as whole numbers of this part of 1, so the order and the division among ranks cannot
# change a sum.
DIVISOR_UNIT = 1 << 24


def divisor_units(loss_tokens: np.ndarray, mean: LossMean) -> np.ndarray:
    """Return what each sequence adds to the divisor, in DIVISOR_UNITs. One without a loss adds nothing."""
    counts = loss_tokens.astype(np.int64)
    if mean == "sqrt":
        return np.rint(np.sqrt(counts) * DIVISOR_UNIT).astype(np.int64)
    return (counts if mean == "token" else np.minimum(counts, 1)) * DIVISOR_UNIT


class StepCounts(NamedTuple):
    """The counts of a step on all ranks, or of several that are trained on as one."""

    loss_tokens: int
    groups: int
    sequences: int
    divisor_units: int
    source_loss_tokens: np.ndarray

    @classmethod
    def sum(cls, steps: "list[StepCounts]") -> "StepCounts":
        return cls(*(sum(column[1:], column[0]) for column in zip(*steps, strict=True)))
