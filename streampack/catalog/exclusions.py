"""The shards and samples that the entries of `data.exclude` name."""

import contextlib
import dataclasses
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from itertools import compress

import numpy as np

from streampack.base.text import EncodingError, decode_text
from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import sample_id, split_sample_id
from streampack.errors import ConfigError, ShardError, StreampackError, did_you_mean, warn
from streampack.formats.names import data_behind, is_shard_name
from streampack.formats.samples.record import record_key, sample_keys
from streampack.formats.shard import Shard
from streampack.formats.tokens.source import VirtualShard
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.listing import real_url
from streampack.storage.urls import absolute, is_local, redact

_FIX = "Save it as UTF-8 text with one entry a line"
# Sorted keys shrink to about a hundredth at best. Up to the first limit, a list may shrink by any ratio.
_UNPACKED_BYTES, _MAX_RATIO = 64 << 20, 1000
_JSON_LIST = re.compile(r'\s*(\[\s*(["\]\[{]|[0-9]+\s*[,\]])|\{\s*")')


def read_entry_list(url: str, storage: Storage) -> Iterator[tuple[str, str, int]]:
    """Yields each entry, with "line" or "item" and its number. Blank lines and `# comments` are none."""
    name = f"{redact(url)}, which data.exclude names,"
    text = _read_text(url, storage, name)
    if _JSON_LIST.match(text):
        yield from _json_entries(text, name)
        return
    for number, line in enumerate(text.split("\n"), 1):
        entry = line.strip().lstrip("\ufeff")  # files that were joined have a mark each
        if entry[:1] in "\"'" and len(entry) > 2 and entry[0] == entry[-1]:
            entry = entry[1:-1]
        if entry[:2].rstrip() not in ("", "#"):
            yield entry, "line", number


def names_shards_of(source: str, entries: Sequence[str], storage: Storage) -> bool:
    """Whether an entry names a shard that a raw source has only if its files are written together."""
    label = re.compile(re.escape(source) + r"/(shuffled/)?shard-\d+\.tar")
    for entry in entries:
        listed = [entry]
        if not _looks_like_shard(entry):
            with contextlib.suppress(StreampackError):  # it is no list, or is reported later
                listed += [each for each, _, _ in read_entry_list(entry, storage)]
        if any(map(label.match, listed)):
            return True
    return False


def _read_bytes(stream: UnpackedStream, name: str) -> bytes:
    blocks, size = [], 0
    while block := stream.read(1 << 20):
        blocks.append(block)
        size += len(block)
        if size > max(_UNPACKED_BYTES, _MAX_RATIO * stream.stored_size):
            raise ConfigError(
                f"{name} unpacks to over {_UNPACKED_BYTES >> 20} MiB and over {_MAX_RATIO:,} times its size, "
                "which is the limit. If it is a list of entries, store it uncompressed."
            )
    return b"".join(blocks)


def _read_text(url: str, storage: Storage, name: str) -> str:
    with storage.open(url) as stored:
        try:
            text = decode_text(_read_bytes(UnpackedStream(stored, name), name))
        except ShardError as error:
            raise ConfigError(str(error)) from None
        except EncodingError as error:
            raise ConfigError(f"{name} is not text ({error}). {_FIX}.") from None
    if "\0" in text:
        raise ConfigError(f"{name} is not text: it holds zero bytes. {_FIX}.")
    return text


def _json_entries(text: str, name: str) -> Iterator[tuple[str, str, int]]:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{name} is not a JSON list ({error}). Mend it, or give one entry a line."
        ) from None
    if not isinstance(items, list):
        raise ConfigError(f"{name} holds a JSON object. Give a list, or one entry a line.")
    for number, item in enumerate(items, 1):
        if type(item) not in (str, int):
            shown = redact(json.dumps(item))[:60]
            raise ConfigError(f"{name} has {shown} as item {number}. Each must be a shard, a key or an id.")
        yield str(item), "item", number


Scope = range | tuple[int, ...]  # numbers of shards
_WARMED_TOGETHER = 64
_SLOTS_PER_KEY = 16


class AmbiguousKeyError(Exception):
    """Two shards have a wanted key, for different records."""

    def __init__(self, search: "KeySearch", key: str, shards: tuple[int, int]) -> None:
        self.search, self.key, self.shards = search, key, shards


class KeySearch:
    """Keys that are wanted in some shards. `search_keys` fills in `matches`."""

    def __init__(self, scope: Scope, wanted: Collection[str]) -> None:
        self.scope, self._wanted = scope, wanted
        self.matches: dict[str, tuple[int, str]] = {}  # for each key, its first sample's shard and own key
        # Looking into a large set costs several times as much as this filter, which few other keys pass.
        self._prefilter = np.zeros(1 << (_SLOTS_PER_KEY * len(wanted)).bit_length(), bool)
        self._prefilter[_hashes(wanted) & (len(self._prefilter) - 1)] = True

    def places_in(self, names: list[str], hashes: np.ndarray) -> list[int]:
        places = np.flatnonzero(self._prefilter[hashes & (len(self._prefilter) - 1)]).tolist()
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
            catalog.warm(numbers[at : at + _WARMED_TOGETHER], keys=True)
        yield number, list(_search_shard(by_shard[number], catalog, number))


def _search_shard(searches: list[KeySearch], catalog: Catalog, number: int) -> Iterator[int]:
    shard = catalog.shards[number]
    keys = shard.keys(np.arange(shard.summary.samples))
    for names, owners in _names(shard, keys):
        hashes = _hashes(names)
        for search in searches:
            for place in search.places_in(names, hashes):
                name, sample = names[place], owners[place]
                other, first = search.matches.setdefault(name, (number, keys[sample]))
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


# Where an entry stands: a file, "line" or "item", and its number. The config itself has no file.
Place = tuple[str, str, int]
_IN_CONFIG: Place = ("", "", 0)
_MOST_COMPARED = 2000


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """The shards and the samples that are left out, by the shards' numbers in the catalog."""

    shards: frozenset[int]
    samples: dict[int, np.ndarray]  # rising; of other shards, and without their own `excluded`


def find_exclusions(entries: Sequence[str], catalog: Catalog) -> Exclusions:
    if not entries:
        return Exclusions(frozenset(), {})
    finder = _ExclusionFinder(catalog)
    for entry in entries:
        if finder.is_list(entry):
            name, number = redact(entry), 0
            for listed, unit, number in read_entry_list(entry, catalog.storage):
                finder.add(listed, (name, unit, number))
            if not number:
                warn(f"{name}, which data.exclude names, has no entries.", stacklevel=2)
        else:
            finder.add(entry, _IN_CONFIG)
    return finder.finish()


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _without_run(name: str) -> str:
    """Returns the name of a virtual shard's file."""
    return name.rpartition("@")[0]


def _refuse_several(labels: dict[str, str], entry: str, place: Place) -> None:
    """`labels` are those of the files that an entry may mean, by their URLs."""
    if len(labels) > 1:
        raise ConfigError(
            f"{_shown(entry, place)}, which is ambiguous: {len(labels):,} shards have that name. Write "
            f"the one that you mean, such as {' or '.join(list(labels.values())[:3])}."
        )


def _looks_like_shard(entry: str) -> bool:
    """Whether the entry has the form of a shard's name, a sample id or a token file's name."""
    name = _last_part(redact((split_sample_id(entry) or (entry,))[0]))
    return is_shard_name(name) or bool(data_behind(name))


def _shown(entry: str, place: Place) -> str:
    file, unit, number = place
    where = f"{file}, {unit} {number}, which data.exclude names," if file else "data.exclude"
    return f"{where} has {redact(entry)[:200]!r}"


@dataclasses.dataclass(frozen=True)
class _EntryGroup:
    """Entries that start alike, and so can be read as keys in the same ways."""

    entries: dict[str, Place]
    readings: list[tuple[Scope, int]]
    turn: int = 0  # the reading to try

    @property
    def scope(self) -> Scope:
        return self.readings[self.turn][0]

    def wanted_keys(self) -> list[str]:
        cut = self.readings[self.turn][1]
        return [entry[cut:] for entry in self.entries]

    def without(self, matched: Container[str]) -> "_EntryGroup":
        pairs = zip(self.wanted_keys(), self.entries.items(), strict=True)
        return dataclasses.replace(self, entries=dict(pair for key, pair in pairs if key not in matched))


class _ExclusionFinder:
    """Shards and sample ids are settled as they come. Keys wait, since no left-out shard may be searched."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._sources = {entry.name: entry.shards for entry in catalog.entries}
        self._by_label: dict[str, list[int]] = defaultdict(list)
        self._by_url: dict[str, list[int]] = defaultdict(list)
        self._by_file_name: dict[str, list[int]] = defaultdict(list)
        for number, (label, shard) in enumerate(zip(catalog.labels, catalog.shards, strict=True)):
            self._by_label[label].append(number)
            self._by_url[redact(shard.url)].append(number)
            for name in {_last_part(label), _last_part(shard.name)}:
                self._by_file_name[name].append(number)
        self._token_files: dict[str, list[int]] = defaultdict(list)  # their virtual shards, by each name
        for number, (label, shard) in enumerate(zip(catalog.labels, catalog.shards, strict=True)):
            if isinstance(shard, VirtualShard):
                file = _without_run(label)
                for name in {file, _last_part(file), _without_run(shard.url)}:
                    self._token_files[name].append(number)
        self._whole: set[int] = set()
        self._samples: dict[int, list[int]] = defaultdict(list)
        self._keys: dict[str, dict[str, Place]] = defaultdict(dict)  # by their start, up to the last slash
        self._named: dict[str, tuple[int, ...]] = {}

    def _shards(self, name: str) -> tuple[int, ...]:
        """What a label, a file name or a path names. One file may be a shard of several sources."""
        name = redact(name) if "://" in name else name
        if _last_part(name) not in self._by_file_name:
            return ()
        if name not in self._named:
            numbers = self._by_label.get(name) or self._by_file_name.get(name)
            self._named[name] = tuple(numbers or self._by_url.get(real_url(absolute(name)), ()))
        return self._named[name]

    def _token_file(self, entry: str, place: Place) -> list[int]:
        """The virtual shards of a file. Another file of its set, or Megatron's prefix, names it too."""
        if not self._token_files:
            return []
        entry = redact(entry) if "://" in entry else entry
        last = _last_part(entry)
        name = entry.removesuffix(last) + (data_behind(last) or f"{last}.bin")
        if _last_part(name) not in self._token_files:
            return []
        numbers = self._token_files.get(name) or self._token_files.get(redact(real_url(absolute(name))), [])
        shards, labels = self._catalog.shards, self._catalog.labels
        _refuse_several(
            {_without_run(shards[at].url): _without_run(labels[at]) for at in numbers}, entry, place
        )
        return numbers

    def _is_lazy(self, number: int) -> bool:
        """Then its samples are counted only when it is read."""
        return self._catalog.entries[self._catalog.entry_of[number]].lazy is not None

    def _one_shard(self, numbers: Scope, entry: str, place: Place) -> Scope:
        if len(numbers) > 1:
            shards, labels = self._catalog.shards, self._catalog.labels
            _refuse_several({shards[at].url: labels[at] for at in numbers}, entry, place)
        return numbers

    def is_list(self, entry: str) -> bool:
        """Any other URL than that of a shard, or of something in a shard, can only be a file."""
        if self._token_file(entry, _IN_CONFIG):
            return False
        if self._shards(entry) or self._shards((split_sample_id(entry) or (entry,))[0]):
            return False
        if _looks_like_shard(entry):
            return False
        if is_local(entry):
            return os.path.exists(path := absolute(entry)) and not os.path.isdir(path)
        return not any(self._shards(entry[:at]) for at, letter in enumerate(entry) if letter == "/")

    def add(self, entry: str, place: Place) -> None:
        if whole := self._token_file(entry, place):
            self._whole.update(whole)
            return
        parts = split_sample_id(entry) if "#" in entry else None
        if not (numbers := self._shards(parts[0] if parts else entry)):
            self._keys[entry[: entry.rfind("/") + 1]][entry] = place
            return
        for number in self._one_shard(numbers, entry, place):
            if parts is None:
                self._whole.add(number)
            elif parts[1] < (count := self._catalog.shards[number].summary.samples) or self._is_lazy(number):
                self._samples[number].append(parts[1])
            else:
                raise ConfigError(
                    f"{_shown(entry, place)}, but that shard has {count:,} samples, numbered from 0. Take "
                    "the id from a batch of these shards."
                )

    def _readings(self, start: str) -> list[tuple[Scope, int]]:
        """Where to look for the keys of entries that start so, and where in the entries those begin.

        A key may hold slashes itself. So the longest start that names a shard or a source is tried first,
        and the whole entry last.
        """
        readings: list[tuple[Scope, int]] = []
        for at in reversed([at for at, letter in enumerate(start) if letter == "/"]):
            if shards := self._shards(start[:at]):
                readings.append((self._one_shard(shards, *next(iter(self._keys[start].items()))), at + 1))
            elif start[:at] in self._sources:
                readings.append((self._sources[start[:at]], at + 1))
        return [*readings, (range(len(self._catalog.shards)), 0)]

    def _search(self, groups: list[_EntryGroup]) -> list[_EntryGroup]:
        """Exclude what each group's first reading finds. Returns the entries that found nothing."""
        by_scope: dict[Scope, list[_EntryGroup]] = defaultdict(list)
        for group in groups:
            if not (isinstance(group.scope, tuple) and self._whole.issuperset(group.scope)):
                by_scope[group.scope].append(group)
        searches = [
            KeySearch(scope, {key for group in members for key in group.wanted_keys()})
            for scope, members in by_scope.items()
        ]
        try:
            for number, samples in search_keys(searches, self._catalog, self._whole):
                self._samples[number] += samples
        except AmbiguousKeyError as error:
            raise self._ambiguous(error, by_scope[error.search.scope]) from None
        rest = (group.without(search.matches) for search in searches for group in by_scope[search.scope])
        return [group for group in rest if group.entries]

    def _ambiguous(self, error: AmbiguousKeyError, groups: list[_EntryGroup]) -> ConfigError:
        named = (
            pair for group in groups for pair in zip(group.wanted_keys(), group.entries.items(), strict=True)
        )
        entry, place = next(item for key, item in named if key == error.key)
        forms = " or ".join(f"{self._catalog.labels[number]}/{error.key}" for number in error.shards)
        return ConfigError(
            f"{_shown(entry, place)}, which is ambiguous: several shards have that key. Write those that you "
            f"mean, such as {forms}, or give sample ids."
        )

    def _unmatched(self) -> Iterator[tuple[str, Place, Scope]]:
        groups = [_EntryGroup(entries, self._readings(start)) for start, entries in self._keys.items()]
        while groups:
            missed, groups = self._search(groups), []
            for group in missed:
                if group.turn + 1 < len(group.readings):
                    groups.append(dataclasses.replace(group, turn=group.turn + 1))
                else:
                    yield from ((*pair, group.readings[0][0]) for pair in group.entries.items())

    def _report(self, unmatched: list[tuple[str, Place, Scope]]) -> None:
        """A list may well have keys of a shard that was excluded later, and there is no way to look."""
        room = {
            scope: sum(self._catalog.shards[at].summary.samples for at in self._whole if at in scope)
            for scope in {scope for _, _, scope in unmatched}
        }
        sure = (
            (entry, place, scope)
            for entry, place, scope in unmatched
            if place == _IN_CONFIG or not room[scope] or _looks_like_shard(entry)
        )
        entry, place, scope = (wrong := next(sure, None)) or unmatched[0]
        shown = _shown(entry, place) + f" (one of {len(unmatched):,} such entries)" * (len(unmatched) > 1)
        if wrong is None and len(unmatched) <= sum(room.values()):
            warn(
                f"{shown}, which no shard that is read has. Such keys are taken to lie in excluded shards, "
                "which are not searched.",
                stacklevel=2,
            )
            return
        labels, is_shard = self._catalog.labels, _looks_like_shard(entry)
        near = did_you_mean(redact(entry), labels[:_MOST_COMPARED]) if is_shard else ""
        unread = " Excluded shards are not searched for keys." if room[scope] and not is_shard else ""
        raise ConfigError(
            f"{shown}, which matches no {'file, ' * (place == _IN_CONFIG)}shard or sample.{near}{unread} An "
            f"entry is a shard such as {labels[0]}, a sample id such as {sample_id(labels[0], 0)}, or a key "
            "of `batch.keys`. Correct or remove it."
        )

    def finish(self) -> Exclusions:
        if unmatched := list(self._unmatched()):
            self._report(unmatched)
        samples = {
            number: np.setdiff1d(named, self._catalog.shards[number].excluded)
            for number, named in self._samples.items()
            if number not in self._whole
        }
        return Exclusions(frozenset(self._whole), {at: rows for at, rows in samples.items() if len(rows)})
