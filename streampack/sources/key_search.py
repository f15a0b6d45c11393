"""Finding many keys among the samples of many shards, with one shard's keys in memory at a time."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streampack.sample.record import record_key, sample_keys
from streampack.sources.catalog import Catalog
from streampack.sources.shard import Shard

Scope = range | tuple[int, ...]  # numbers of shards
_WARMED_TOGETHER = 64


class Match(NamedTuple):
    shard: int
    key: str  # the sample's own


@dataclasses.dataclass
class KeySearch:
    wanted: dict[str, str] = dataclasses.field(default_factory=dict)  # for each key, what messages call it
    found: dict[str, list[Match]] = dataclasses.field(default_factory=dict)


def search_keys(
    searches: Mapping[Scope, KeySearch],
    catalog: Catalog,
    left_out: Container[int],
    on_ambiguous: Callable[[str, str, Sequence[Match]], None],
) -> Iterator[tuple[int, list[int]]]:
    """Shards and their samples that have a wanted key. It fills in each search's `found`."""
    by_shard = defaultdict(list)
    for scope, search in searches.items():
        for number in scope:
            if number not in left_out:
                by_shard[number].append(search)
    numbers = sorted(by_shard)
    for at, number in enumerate(numbers):
        if at % _WARMED_TOGETHER == 0:
            catalog.warm(numbers[at : at + _WARMED_TOGETHER])
        shard = catalog.shards[number]
        keys = shard.keys(np.arange(shard.summary.samples))
        samples = []
        for names, owners in _names(shard, keys):
            for search in by_shard[number]:
                wanted = search.wanted
                for place in [place for place, name in enumerate(names) if name in wanted]:
                    name, match = names[place], Match(number, keys[owners[place]])
                    samples.append(owners[place])
                    if (earlier := search.found.get(name)) is None:
                        search.found[name] = [match]
                    elif _is_other_record(name, match, earlier, catalog):
                        on_ambiguous(wanted[name], name, [earlier[0], match])
                    else:
                        earlier.append(match)
        if samples:
            yield number, samples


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


def _is_other_record(name: str, match: Match, earlier: Sequence[Match], catalog: Catalog) -> bool:
    """A record's samples may lie in several shards, but each has a number of its own after the key."""
    url = catalog.shards[match.shard].url
    return any(
        catalog.shards[other.shard].url != url and (other.key == match.key or name in (other.key, match.key))
        for other in earlier
    )
