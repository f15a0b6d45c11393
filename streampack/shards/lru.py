"""A small in-memory cache with a bound on the total weight of its values."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Keeps at least the newest value. A pickled copy is empty."""

    def __init__(self, limit: int, on_evict: Callable[[V], object] | None = None) -> None:
        self._limit, self._on_evict = limit, on_evict
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._weight = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lru, (self._limit, self._on_evict)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        self.discard(key)
        self._entries[key] = value, weight
        self._weight += weight
        while self._weight > self._limit and len(self._entries) > 1:
            self.discard(next(iter(self._entries)))
        return value

    def discard(self, key: K) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._weight -= entry[1]
            if self._on_evict:
                self._on_evict(entry[0])

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)
