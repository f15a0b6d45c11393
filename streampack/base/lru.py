"""A small in-memory cache with a bound on the total weight of its values."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Keeps at least the newest value. A pickled copy is empty.

    With `grace`, it also keeps whatever was used in the last so many rounds, however heavy: a working
    set that is visited in turn would otherwise be evicted whole, each time round. A `ceiling` bounds
    that too. There the most recently used values make room, since their turn comes last.
    """

    def __init__(
        self,
        limit: int,
        on_evict: Callable[[V], object] | None = None,
        grace: int = 0,
        ceiling: float = math.inf,
    ) -> None:
        self.limit, self._on_evict, self._grace, self._ceiling = limit, on_evict, grace, ceiling
        self._entries: OrderedDict[K, tuple[V, int, int]] = OrderedDict()  # value, weight, round of last use
        self._weight = self._round = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lru, (self.limit, self._on_evict, self._grace, self._ceiling)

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
        if not self.make_room(weight):
            while self._entries and self._weight + weight > self._ceiling:
                self.discard(next(reversed(self._entries)))
        self._entries[key] = value, weight, self._round
        self._weight += weight
        return value

    def make_room(self, weight: int) -> bool:
        """Evict what is over the limit and past its grace. Returns whether the weight fits the ceiling."""
        while self._entries and self._weight + weight > self.limit:
            oldest, (_, _, used) = next(iter(self._entries.items()))
            if self._round - used < self._grace:
                break
            self.discard(oldest)
        return self._weight + weight <= self._ceiling

    def discard(self, key: K) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._weight -= entry[1]
            if self._on_evict:
                self._on_evict(entry[0])

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)
