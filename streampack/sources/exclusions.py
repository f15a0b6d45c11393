"""The shards and samples that the entries of `data.exclude` name."""

import dataclasses
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from streampack.errors import ConfigError, did_you_mean
from streampack.shards.names import is_shard_name
from streampack.sources.catalog import Catalog
from streampack.sources.entry_list import read_entry_list
from streampack.sources.key_search import KeySearch, Match, Scope, search_keys
from streampack.sources.naming import split_sample_id
from streampack.storage.listing import real_url
from streampack.storage.urls import absolute, is_local, redact

# Where an entry stands: a file, "line" or "item", and its number. The config itself has no file.
Place = tuple[str, str, int]
_IN_CONFIG: Place = ("", "", 0)


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """By the shards' numbers in the catalog."""

    shards: frozenset[int]
    samples: dict[int, np.ndarray]  # rising; of other shards, and without their own `excluded`


def find_exclusions(entries: Sequence[str], catalog: Catalog) -> Exclusions:
    if not entries:
        return Exclusions(frozenset(), {})
    finder = _Finder(catalog)
    for entry in entries:
        if finder.is_list(entry):
            name = redact(entry)
            for listed, unit, number in read_entry_list(entry, catalog.storage):
                finder.add(listed, (name, unit, number))
        else:
            finder.add(entry, _IN_CONFIG)
    return finder.finish()


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _shown(entry: str, place: Place) -> str:
    file, unit, number = place
    where = f"{file}, {unit} {number}, which data.exclude names," if file else "data.exclude"
    return f"{where} has {redact(entry)[:200]!r}"


class _Finder:
    """Shards and sample ids are settled as they come. Keys wait, since no left-out shard may be searched."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._sources = {source.name: source.shards for source in catalog.sources}
        self._by_label: dict[str, list[int]] = defaultdict(list)
        self._by_url: dict[str, list[int]] = defaultdict(list)
        self._by_file_name: dict[str, list[int]] = defaultdict(list)
        for number, (label, shard) in enumerate(zip(catalog.labels, catalog.shards, strict=True)):
            self._by_label[label].append(number)
            self._by_url[redact(shard.url)].append(number)
            for name in {_last_part(label), _last_part(shard.name)}:
                self._by_file_name[name].append(number)
        self._whole: set[int] = set()
        self._samples: dict[int, list[int]] = defaultdict(list)
        self._keys: dict[str, Place] = {}
        self._named: dict[str, tuple[int, ...]] = {}
        self._readings: dict[str, list[tuple[Scope, int]]] = {}

    def _shards(self, name: str) -> tuple[int, ...]:
        """What a label, a file name or a path names. One file may be a shard of several sources."""
        name = redact(name) if "://" in name else name
        if _last_part(name) not in self._by_file_name:
            return ()
        if name not in self._named:
            found = self._by_label.get(name) or self._by_file_name.get(name)
            self._named[name] = tuple(found or self._by_url.get(real_url(absolute(name)), ()))
        return self._named[name]

    def _one_shard(self, numbers: Scope, entry: str, place: Place) -> Scope:
        shards = self._catalog.shards
        if (
            len(numbers) > 1
            and len(labels := {shards[at].url: self._catalog.labels[at] for at in numbers}) > 1
        ):
            raise ConfigError(
                f"{_shown(entry, place)}, which is ambiguous: {len(labels):,} shards have that name. Write "
                f"the one that you mean, such as {' or '.join(list(labels.values())[:3])}."
            )
        return numbers

    def is_list(self, entry: str) -> bool:
        """Any other URL than that of a shard, or of something in a shard, can only be a file."""
        if self._shards(entry) or self._shards((split_sample_id(entry) or (entry,))[0]):
            return False
        if is_shard_name(_last_part(redact(entry))):
            return False
        if is_local(entry):
            return os.path.exists(path := absolute(entry)) and not os.path.isdir(path)
        return not any(self._shards(entry[:at]) for at, letter in enumerate(entry) if letter == "/")

    def add(self, entry: str, place: Place) -> None:
        parts = split_sample_id(entry) if "#" in entry else None
        if not (numbers := self._shards(parts[0] if parts else entry)):
            self._keys.setdefault(entry, place)
            return
        for number in self._one_shard(numbers, entry, place):
            if parts is None:
                self._whole.add(number)
            elif parts[1] < (count := self._catalog.shards[number].summary.samples):
                self._samples[number].append(parts[1])
            else:
                raise ConfigError(
                    f"{_shown(entry, place)}, but that shard has {count:,} samples, numbered from 0. Take "
                    "the id from a batch of these shards."
                )

    def _readings_of(self, entry: str, place: Place) -> list[tuple[Scope, int]]:
        """Where to look for a key, and where it begins in the entry. A key may hold slashes itself.

        The longest start that names a shard or a source comes first, and the whole entry as a key last.
        """
        start = entry[: entry.rfind("/") + 1]
        if start not in self._readings:
            readings: list[tuple[Scope, int]] = []
            for at in reversed([at for at, letter in enumerate(start) if letter == "/"]):
                if shards := self._shards(start[:at]):
                    readings.append((self._one_shard(shards, entry, place), at + 1))
                elif start[:at] in self._sources:
                    readings.append((self._sources[start[:at]], at + 1))
            self._readings[start] = [*readings, (range(len(self._catalog.shards)), 0)]
        return self._readings[start]

    def _search(self, entries: Iterable[str], turn: int) -> list[str]:
        """Exclude what each entry's reading of this number finds. Returns the entries that find nothing."""
        searches: dict[Scope, KeySearch] = defaultdict(KeySearch)
        asked = []
        for entry in entries:
            scope, start = self._readings_of(entry, self._keys[entry])[turn]
            if not (isinstance(scope, tuple) and self._whole.issuperset(scope)):
                (search := searches[scope]).wanted[key := entry[start:]] = entry
                asked.append((entry, search, key))
        for number, samples in search_keys(searches, self._catalog, self._whole, self._refuse_ambiguous):
            self._samples[number] += samples
        return [entry for entry, search, key in asked if key not in search.found]

    def _refuse_ambiguous(self, entry: str, key: str, matches: Sequence[Match]) -> None:
        forms = dict.fromkeys(f"{self._catalog.labels[match.shard]}/{key}" for match in matches)
        raise ConfigError(
            f"{_shown(entry, self._keys[entry])}, which is ambiguous: several shards have that key. Write "
            f"those that you mean, such as {' or '.join(forms)}, or give sample ids."
        )

    def _unmatched(self) -> Iterator[str]:
        entries, turn = list(self._keys), 0
        while entries:
            missed, entries, turn = self._search(entries, turn), [], turn + 1
            for entry in missed:
                if turn < len(self._readings_of(entry, self._keys[entry])):
                    entries.append(entry)
                else:
                    yield entry

    def _report(self, unmatched: set[str]) -> None:
        """A list may well have keys of a shard that was excluded later, and there is no way to look."""
        entries = [entry for entry in self._keys if entry in unmatched]
        scopes = {entry: self._readings_of(entry, self._keys[entry])[0][0] for entry in entries}
        room = {
            scope: sum(self._catalog.shards[at].summary.samples for at in self._whole if at in scope)
            for scope in set(scopes.values())
        }
        sure = [
            entry
            for entry in entries
            if self._keys[entry] == _IN_CONFIG or not room[scopes[entry]] or is_shard_name(entry)
        ]
        if not sure and len(entries) <= max(room.values()):
            warnings.warn(
                f"{_shown(entries[0], self._keys[entries[0]])}{_and_others(entries)}, which no shard that is "
                "read has. Such keys are taken to lie in excluded shards, which are not searched.",
                stacklevel=2,
            )
            return
        entry = (sure or entries)[0]
        is_own, labels = self._keys[entry] == _IN_CONFIG, self._catalog.labels
        near = did_you_mean(entry, labels[:20_000]) if is_shard_name(entry) else ""
        unread = " Excluded shards are not searched for keys." if room[scopes[entry]] else ""
        raise ConfigError(
            f"{_shown(entry, self._keys[entry])}{_and_others(entries)}, which matches no "
            f"{'file, ' if is_own else ''}shard or sample.{near}{unread} An entry is a shard such as "
            f"{labels[0]}, a sample id such as {labels[0]}#0, or a key of `batch.keys`. Correct or remove it."
        )

    def finish(self) -> Exclusions:
        if unmatched := set(self._unmatched()):
            self._report(unmatched)
        samples = {
            number: np.setdiff1d(named, self._catalog.shards[number].excluded)
            for number, named in self._samples.items()
            if number not in self._whole
        }
        return Exclusions(frozenset(self._whole), {at: own for at, own in samples.items() if len(own)})


def _and_others(entries: Sequence[str]) -> str:
    return f" (the first of {len(entries):,} such entries)" if len(entries) > 1 else ""
