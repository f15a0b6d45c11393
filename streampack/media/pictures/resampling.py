"""Pillow's resizing, to the last bit, in loops that a CPU runs on many pixels at once.

Both filter the rows and then the columns, with weights of 22 bits. Here a picture is a plane for each colour,
and to filter its rows, a strip of them is turned so that neighbouring rows lie side by side.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from streampack.base.jit import kernel, lean_kernel
from streampack.errors import require

if TYPE_CHECKING:
    from PIL.Image import Image

_BITS, _STRIP, _BLOCK = 22, 128, 128


def _bicubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# By Pillow's number, how far each filter reaches, and its weight at a distance below that.
FILTERS = {1: (3, lambda x: np.sinc(x) * np.sinc(x / 3)), 2: (1, lambda x: 1 - x), 3: (2, _bicubic)}


def equals_pillow(size: tuple[int, ...], new_size: tuple[int, int], resample: Any) -> bool:
    """Some versions of Pillow filter the columns first if a picture is slender, or loses mostly height."""
    (height, width), (new_height, new_width) = size, new_size
    is_by_rows = height <= 100 * width and height - new_height <= max(2 * (width - new_width), 0)
    return is_by_rows and resample in FILTERS


@functools.lru_cache(256)
def _taps(size: int, extent: float, new_size: int, resample: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the old ones that it mixes and their weights, padded to a multiple of four."""
    (reach, weigh), scale = FILTERS[resample], extent / new_size
    stretch, centres = max(scale, 1.0), (np.arange(new_size)[:, None] + 0.5) * scale
    firsts, ends = (
        (centres + side * reach * stretch + 0.5).astype(np.int64).clip(0, size) for side in (-1, 1)
    )
    sources = firsts + np.arange(math.ceil((ends - firsts).max() / 4) * 4)
    distances = np.abs((sources - centres + 0.5) * (1 / stretch))
    weights = np.where((sources < ends) & (distances < reach), weigh(distances), 0)
    weights = weights / weights.cumsum(1)[:, -1:] * (1 << _BITS)
    return sources.clip(max=size - 1), (weights + np.copysign(0.5, weights)).astype(np.int32)


@lean_kernel
def _mix(
    lines: np.ndarray, sources: np.ndarray, weights: np.ndarray, sums: np.ndarray, out: np.ndarray
) -> None:
    """Each line of `out` becomes a weighted sum of some `lines`."""
    for new in range(len(out)):
        for at in range(len(sums)):
            sums[at] = 1 << (_BITS - 1)
        for tap in range(0, sources.shape[1], 4):
            rows, own = sources[new, tap:], weights[new, tap:]
            a, b, c, d = lines[rows[0]], lines[rows[1]], lines[rows[2]], lines[rows[3]]
            of_a, of_b, of_c, of_d = own[0], own[1], own[2], own[3]
            for at in range(len(sums)):
                sums[at] += np.int32(a[at] * of_a + b[at] * of_b + c[at] * of_c + d[at] * of_d)
        line = out[new]
        for at in range(len(sums)):
            line[at] = min(max(np.int32(sums[at] >> _BITS), np.int32(0)), np.int32(255))


@lean_kernel
def _turn(rows: np.ndarray, words: np.ndarray, turned: np.ndarray) -> None:
    """Put four rows' bytes of each column into one word of `turned`. The last row stands for any missing."""
    last = len(rows) - 1
    for start in range(0, rows.shape[1], _BLOCK):
        end = min(start + _BLOCK, rows.shape[1])
        for word in range(last // 4 + 1):
            a, b = rows[4 * word, start:end], rows[min(4 * word + 1, last), start:end]
            c, d = rows[min(4 * word + 2, last), start:end], rows[min(4 * word + 3, last), start:end]
            for at in range(len(a)):
                words[at] = a[at] | b[at] << 8 | c[at] << 16 | d[at] << 24
            block = turned[start:end]
            for at in range(len(a)):
                block[at, word] = words[at]


@lean_kernel
def _turn_back(turned: np.ndarray, words: np.ndarray, rows: np.ndarray) -> None:
    for start in range(0, rows.shape[1], _BLOCK):
        block = turned[start : start + _BLOCK]
        for row in range(len(rows)):
            if row % 4 == 0:
                for at in range(len(block)):
                    words[at] = block[at, row // 4]
            line, shift = rows[row, start : start + _BLOCK], np.uint32(row % 4 * 8 & 31)
            for at in range(len(line)):
                line[at] = np.uint32(words[at] >> shift)


@kernel
def _filter_rows(rows: np.ndarray, sources: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    old, new = np.zeros((rows.shape[1], _STRIP), np.uint8), np.empty((out.shape[1], _STRIP), np.uint8)
    words, sums = np.empty(_BLOCK, np.uint32), np.empty(_STRIP, np.int32)
    for first in range(0, len(rows), _STRIP):
        _turn(rows[first : first + _STRIP], words, old.view(np.uint32))
        _mix(old, sources, weights, sums, new)
        _turn_back(new.view(np.uint32), words, out[first : first + _STRIP])


def resized(
    planes: np.ndarray, size: tuple[int, int], resample: int, extent: tuple[float, float] | None = None
) -> np.ndarray:
    """Planes of bytes at a new height and width, which show the old ones as far as `extent`."""
    planes = np.ascontiguousarray(planes)
    (count, height, width), (new_height, new_width) = planes.shape, size
    down, across = extent or (height, width)
    if not new_width == across == width:
        rows, planes = planes.reshape(-1, width), np.empty((count, height, new_width), np.uint8)
        _filter_rows(rows, *_taps(width, across, new_width, resample), planes.reshape(-1, new_width))
    if not new_height == down == height:
        old, planes = planes, np.empty((count, *size), np.uint8)
        for plane, out in zip(old, planes, strict=True):
            _mix(plane, *_taps(height, down, new_height, resample), np.empty(new_width, np.int32), out)
    return planes


@lean_kernel
def _split_colours(pixels: np.ndarray, red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> None:
    for at in range(len(pixels)):
        red[at], green[at], blue[at] = pixels[at], pixels[at] >> 8, pixels[at] >> 16


def planes_of(image: "Image") -> np.ndarray:
    """An RGB picture's planes. It is read in strips, which stay in the CPU's cache."""
    width, height = image.size
    planes, step = np.empty((3, height * width), np.uint8), (1 << 15) // width + 1
    for top in range(0, height, step):
        strip = image.crop((0, top, width, min(top + step, height))).tobytes("raw", "RGBX")
        _split_colours(np.frombuffer(strip, "<u4"), *planes[:, top * width :])
    return planes.reshape(3, height, width)


def image_of(planes: np.ndarray) -> "Image":
    pil = require("PIL.Image", "images")
    return pil.merge("RGB", list(map(pil.fromarray, planes)))
