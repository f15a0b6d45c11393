"""A small in-memory cache with a bound on the total weight of its values."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Keeps at least the newest value. A pickled copy is empty.

    With `grace`, it also keeps whatever was used in the last so many rounds, however heavy: a working
    set that is visited in turn would otherwise be evicted whole, each time round.
    """

    def __init__(self, limit: int, on_evict: Callable[[V], object] | None = None, grace: int = 0) -> None:
        self._limit, self._on_evict, self._grace = limit, on_evict, grace
        self._entries: OrderedDict[K, tuple[V, int, int]] = OrderedDict()  # value, weight, round of last use
        self._weight = self._round = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lru, (self._limit, self._on_evict, self._grace)

    def next_round(self) -> None:
        self._round += 1

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries[key] = entry[0], entry[1], self._round
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        self.discard(key)
        self._entries[key] = value, weight, self._round
        self._weight += weight
        while self._weight > self._limit and len(self._entries) > 1:
            oldest, (_, _, used) = next(iter(self._entries.items()))
            if self._round - used < self._grace:
                break
            self.discard(oldest)
        return value

    def discard(self, key: K) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._weight -= entry[1]
            if self._on_evict:
                self._on_evict(entry[0])

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)
