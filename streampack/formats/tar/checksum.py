"""XXH64 with seed 0, as a kernel, so that compiled loops can checksum samples without calling Python."""

from typing import Any

import numpy as np

from streampack.base.jit import kernel, lean_kernel

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_ZERO = np.uint64(0)
_P1_PLUS_P2 = np.uint64((int(_P1) + int(_P2)) % 2**64)
_MINUS_P1 = np.uint64(2**64 - int(_P1))


@kernel
def _rotate(value: Any, bits: int) -> Any:
    return (value << np.uint64(bits)) | (value >> np.uint64(64 - bits))


@kernel
def _round(state: Any, word: Any) -> Any:
    return _rotate(state + word * _P2, np.int64(31)) * _P1  # type: ignore[arg-type]


@lean_kernel
def checksum(data: np.ndarray) -> Any:
    """Of bytes whose number is a multiple of 32, as that of tar blocks is."""
    words = data.view(np.uint64)
    a, b, c, d = _P1_PLUS_P2, _P2, _ZERO, _MINUS_P1
    for stripe in range(len(words) >> 2):
        a = _round(a, words[np.uint64(4 * stripe)])
        b = _round(b, words[np.uint64(4 * stripe + 1)])
        c = _round(c, words[np.uint64(4 * stripe + 2)])
        d = _round(d, words[np.uint64(4 * stripe + 3)])
    state = _ZERO
    for lane, bits in ((a, 1), (b, 7), (c, 12), (d, 18)):
        state += _rotate(lane, bits)
    for lane in (a, b, c, d):
        state = (state ^ _round(_ZERO, lane)) * _P1 + _P4
    state += np.uint64(len(data))
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))


@kernel
def checksum_spans(raw: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    checksums = np.empty(len(starts), np.uint64)
    for span in range(len(starts)):
        checksums[span] = checksum(raw[starts[span] : starts[span] + sizes[span]])
    return checksums
