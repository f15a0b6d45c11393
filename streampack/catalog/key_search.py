"""Finding many keys among the samples of many shards, with one shard's keys in memory at a time."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from itertools import compress

import numpy as np

from streampack.catalog.catalog import Catalog
from streampack.formats.samples.record import record_key, sample_keys
from streampack.formats.shard import Shard

Scope = range | tuple[int, ...]  # numbers of shards
_WARMED_TOGETHER = 64
_SLOTS_PER_KEY = 16


class AmbiguousKeyError(Exception):
    """Two shards have a wanted key, for different records."""

    def __init__(self, search: "KeySearch", key: str, shards: tuple[int, int]) -> None:
        self.search, self.key, self.shards = search, key, shards


class KeySearch:
    """Keys that are wanted in some shards. `search_keys` fills in `found`."""

    def __init__(self, scope: Scope, wanted: Collection[str]) -> None:
        self.scope, self._wanted = scope, wanted
        self.found: dict[str, tuple[int, str]] = {}  # for each key, its first sample's shard and own key
        # Looking into a large set costs several times as much as this sieve, which few other keys pass.
        self._sieve = np.zeros(1 << (_SLOTS_PER_KEY * len(wanted)).bit_length(), bool)
        self._sieve[_hashes(wanted) & (len(self._sieve) - 1)] = True

    def places_in(self, names: list[str], hashes: np.ndarray) -> list[int]:
        places = np.flatnonzero(self._sieve[hashes & (len(self._sieve) - 1)]).tolist()
        return list(compress(places, map(self._wanted.__contains__, map(names.__getitem__, places))))


def search_keys(
    searches: Sequence[KeySearch], catalog: Catalog, left_out: Container[int]
) -> Iterator[tuple[int, list[int]]]:
    """Each shard that is searched, with its samples that have a wanted key."""
    by_shard = defaultdict(list)
    for search in searches:
        for number in search.scope:
            if number not in left_out:
                by_shard[number].append(search)
    numbers = sorted(by_shard)
    for at, number in enumerate(numbers):
        if at % _WARMED_TOGETHER == 0:
            catalog.warm(numbers[at : at + _WARMED_TOGETHER])
        yield number, list(_search_shard(by_shard[number], catalog, number))


def _search_shard(searches: list[KeySearch], catalog: Catalog, number: int) -> Iterator[int]:
    shard = catalog.shards[number]
    keys = shard.keys(np.arange(shard.summary.samples))
    for names, owners in _names(shard, keys):
        hashes = _hashes(names)
        for search in searches:
            for place in search.places_in(names, hashes):
                name, sample = names[place], owners[place]
                other, first = search.found.setdefault(name, (number, keys[sample]))
                is_elsewhere = other != number and catalog.shards[other].url != shard.url
                if is_elsewhere and not _continues(name, first, keys[sample]):
                    raise AmbiguousKeyError(search, name, (other, number))
                yield sample


def _hashes(names: Collection[str]) -> np.ndarray:
    """They differ from one process to the next, so they only ever rule keys out."""
    return np.fromiter(map(hash, names), np.int64, len(names))


def _names(shard: Shard, keys: list[str]) -> Iterator[tuple[list[str], Sequence[int]]]:
    """All that samples answer to, and the sample of each: own keys, records' keys, and turns' keys."""
    yield keys, range(len(keys))
    if "#" in "".join(keys):
        owners = [at for at, key in enumerate(keys) if "#" in key]
        yield [record_key(keys[at]) for at in owners], owners
    if shard.summary.sequences:
        offsets, members = shard.sequences()
        counts = np.diff(offsets)
        chats = np.flatnonzero(members["is_turn"][offsets[:-1]])
        turns = zip(chats.tolist(), counts[chats].tolist(), strict=True)
        names = [name for at, count in turns for name in sample_keys(keys[at], count)]
        yield names, np.repeat(chats, counts[chats]).tolist()


def _continues(record: str, first: str, later: str) -> bool:
    """A record's samples may run on into the next shard, but their numbers do not begin again there."""
    return first != record and later not in (record, first, sample_keys(record, 2)[0])
