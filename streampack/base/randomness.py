"""Randomness as a pure integer function, the same on every machine and in every release.

Saved states depend on these values: never change them.
"""

import hashlib

import numpy as np

from streampack.base.jit import kernel, lean_kernel


def derive_key(seed: int, purpose: str, *numbers: int) -> int:
    """A 63-bit key for one use of a seed, such as the order of shards in one epoch."""
    text = ":".join([str(int(seed)), purpose, *(str(int(number)) for number in numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


@lean_kernel
def draw(key: int, index: int) -> int:
    """The 63-bit value at `index` of the SplitMix64 stream that starts at `key`."""
    value = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((value ^ (value >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@kernel
def permutation(count: int, key: int) -> np.ndarray:
    """A uniform shuffle of 0..count-1, by the inside-out Fisher-Yates method."""
    order = np.empty(count, np.int64)
    for index in range(count):
        other = draw(key, index) % (index + 1)
        order[index] = order[other]
        order[other] = index
    return order
