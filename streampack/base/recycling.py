"""Memory that is used again. Fresh pages cost as much as decompressing into them."""

import threading
import weakref
from typing import Any

import numpy as np

_SPARE = 4  # that are kept although none of them fits


class Recycler:
    """A pool of buffers, which keeps about as much memory as was ever in use at once."""

    def __init__(self) -> None:
        self._memory: dict[int, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}  # by the reference's id
        self._free: list[weakref.ref[np.ndarray]] = []  # whose arrays are gone
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def take(self, count: int, dtype: Any = np.uint8) -> np.ndarray:
        """As `np.empty`. The memory is free again when the array and all its views are gone."""
        size = int(count) * np.dtype(dtype).itemsize
        with self._lock:
            memory = self._reuse(size)
            array = np.frombuffer(memory.data[:size], dtype)  # so that its views refer to it
            reference = weakref.ref(array, self._free.append)
            self._memory[id(reference)] = reference, memory
        return array

    def _reuse(self, size: int) -> np.ndarray:
        for at in reversed(range(len(self._free))):
            if size <= len(self._memory[id(self._free[at])][1]) <= 2 * size:
                return self._memory.pop(id(self._free.pop(at)))[1]
        if len(self._free) > _SPARE:
            del self._memory[id(self._free.pop(0))]
        return np.empty(size + size // 4, np.uint8)
