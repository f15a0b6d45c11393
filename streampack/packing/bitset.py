"""A set of small integers that finds the nearest member above or below a value in a few steps.

It has two levels: `words` holds a bit for each integer, and `summary` a bit for each word in use.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types
from numba.extending import intrinsic

from streampack.base.jit import lean_kernel

_ONE: Any = np.int64(1)  # so that shifts have 64 bits in Python too


def _bit_count(instruction: str) -> Callable[[int], int]:
    """One of LLVM's instructions that count zeros, for use in kernels."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], context.get_constant(types.boolean, False))

    def declare(typing_context: Any, word: Any) -> Any:
        return types.int64(types.int64), generate

    return cast(Callable[[int], int], intrinsic(declare))


_lowest_bit, _zeros_above = _bit_count("cttz"), _bit_count("ctlz")


def empty_set(largest: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((largest >> 6) + 1, np.int64), np.zeros((largest >> 12) + 1, np.int64)


@lean_kernel
def add(words: np.ndarray, summary: np.ndarray, value: int) -> None:
    words[value >> 6] |= _ONE << (value & 63)
    summary[value >> 12] |= _ONE << ((value >> 6) & 63)


@lean_kernel
def discard(words: np.ndarray, summary: np.ndarray, value: int) -> None:
    words[value >> 6] &= ~(_ONE << (value & 63))
    summary[value >> 12] &= ~(_ONE * (words[value >> 6] == 0) << ((value >> 6) & 63))


@lean_kernel
def at_most(words: np.ndarray, summary: np.ndarray, value: int) -> int:
    """The largest member up to `value`, or -1."""
    if value < 0:
        return -1
    value = min(value, 64 * len(words) - 1)
    word = words[value >> 6] << (63 - (value & 63))
    if word:
        return value - _zeros_above(word)
    block = value >> 12
    word = summary[block] & ~(-_ONE << ((value >> 6) & 63))
    while word == 0:
        if block == 0:
            return -1
        block -= 1
        word = summary[block]
    place = 64 * block + 63 - _zeros_above(word)
    return 64 * place + 63 - _zeros_above(words[place])


@lean_kernel
def at_least(words: np.ndarray, summary: np.ndarray, value: int) -> int:
    """The smallest member from the non-negative `value` on, or -1."""
    if value >= 64 * len(words):
        return -1
    word = words[value >> 6] >> (value & 63)
    if word:
        return value + _lowest_bit(word)
    block = value >> 12
    word = summary[block] & (-2 * _ONE << ((value >> 6) & 63))
    while word == 0:
        block += 1
        if block == len(summary):
            return -1
        word = summary[block]
    place = 64 * block + _lowest_bit(word)
    return 64 * place + _lowest_bit(words[place])
