"""From a folder, URL, glob or brace pattern to the files that it means, for the loader and every command.

A folder with a manifest or with Energon's splits is a dataset, and decides which of the shards below it
count, whether it is named itself or reached through a parent or a glob. Only a shard that is named in
full is taken as it is.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from glob import escape, iglob
from typing import NamedTuple

from streampack.errors import ConfigError, ShardError, StorageError, StreampackError
from streampack.formats.manifest import MANIFEST_NAME, is_ours
from streampack.formats.tar.energon import ALL, META_FOLDER, EnergonSplit, no_splits, read_energon_split
from streampack.formats.tar.folder import Folder
from streampack.formats.tar.names import INDEX_SUFFIX, OUR_SHARD, SCRATCH, is_shard_name, shard_of_sidecar
from streampack.formats.tokens.names import MEGATRON_INDEX
from streampack.storage.files import Entries, Storage
from streampack.storage.listing import (
    Complain,
    Glob,
    dangling_link,
    first_of_each,
    is_glob,
    is_hidden,
    is_visible,
    real_url,
    refuse,
    walk,
    without_doubles,
)
from streampack.storage.patterns import expand_braces
from streampack.storage.urls import (
    absolute,
    inner_name,
    is_http,
    is_local,
    join,
    redact,
    split,
    without_query,
)


class NoShardsError(ShardError):
    """A path leads to no shard and no dataset, so it may mean something else."""


class Place(NamedTuple):
    """A shard, which need not exist, and the folder whose manifest or indexes describe it."""

    folder: Folder
    name: str
    excluded_keys: frozenset[str] = frozenset()

    @property
    def url(self) -> str:
        return join(self.folder.url, self.name)

    @property
    def identity(self) -> str:
        """The same for all ways to one shard. A manifest may list two links to one blob, and means both."""
        if self.folder.own_manifest is not None:
            return join(self.folder.real_url, self.name)
        return real_url(self.url) if os.path.islink(self.url) else join(self.folder.real_url, self.name)


@dataclasses.dataclass
class Located:
    """What one folder, file or glob holds."""

    url: str
    places: list[Place] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)  # files that are no shards
    unlisted: list[str] = dataclasses.field(default_factory=list)  # shards that their manifest leaves out
    doubles: list[str] = dataclasses.field(default_factory=list)  # further ways to shards among the places
    splits: dict[str, EnergonSplit] = dataclasses.field(default_factory=dict)  # by the folder that has them

    def notes(self) -> list[str]:
        notes = []
        if self.unlisted:
            folder, name = split(self.unlisted[0])
            notes.append(
                f"{redact(self.url)} holds {len(self.unlisted)} shards that its manifest does not list, such "
                f"as {name!r} in {redact(folder)}. They are not read; `streampack index` adds them"
            )
        return notes + ([doubles_note(self.doubles)] if self.doubles else [])


def doubles_note(doubles: list[str]) -> str:
    return f"Links lead to {len(doubles)} files a second time, as {doubles[0]} does. Each is read once"


def _expand(pattern: str) -> list[str]:
    if pattern.startswith("pipe:"):
        raise ConfigError(
            "A pipe: source cannot be indexed. Read it with webdataset and pack_stream instead."
        )
    return [absolute(url) for url in expand_braces(pattern)]


def is_shard(url: str) -> bool:
    """Whether the URL is one shard and not a folder of them."""
    if is_local(url) and os.path.exists(url):
        return os.path.isfile(url)
    return is_shard_name(split(url)[1])


class Locator:
    """With a `complain` that returns, it goes on past damage. What is in `leave_out` is never looked at.

    With `is_thorough`, a dataset that is named itself is searched at any depth, remote ones too, for
    files that it does not list.
    """

    def __init__(
        self,
        storage: Storage,
        field_map: Mapping[str, str] | None = None,
        split: str | None = None,
        *,
        complain: Complain = refuse,
        leave_out: str | None = None,
        is_thorough: bool = False,
    ) -> None:
        self._storage, self._field_map, self._split = storage, field_map or {}, split
        self._has_complained = False
        self._on_damage, self._leave_out = complain, leave_out and real_url(leave_out)
        self._is_thorough = is_thorough
        self._folders: dict[str, Folder] = {}

    def shards(self, pattern: str) -> Iterator[Located]:
        """For a source of shards. A name or a glob that gives none is an error."""
        for url in _expand(pattern):
            if not is_glob(url) and is_shard(url):
                parent, name = split(url)
                yield Located(url, [Place(self._folder(parent), name)])
                continue
            found = self.below(url)
            if not found.places and not self._has_complained:
                raise _no_shards(url)
            if self._split not in (None, ALL) and not found.splits and not is_glob(url):
                raise no_splits(url, self._split)
            yield found

    def below(self, url: str) -> Located:
        """For a folder or a glob, given as an absolute URL."""
        found = Located(url)
        if is_glob(url):
            self._match(Glob(url), found)
        else:
            found.places = self._in_folder(url, found)
        urls = [place.url for place in found.places]
        kept = first_of_each(urls, [place.identity for place in found.places])
        found.places = [found.places[at] for at in kept]
        found.doubles = sorted({*urls} - {urls[at] for at in kept})
        return found

    def _complain(self, error: StreampackError) -> None:
        self._has_complained = True
        self._on_damage(error)

    def _folder(self, url: str) -> Folder:
        if url not in self._folders:
            self._folders[url] = Folder(url, self._storage, self._field_map)
        return self._folders[url]

    def _is_left_out(self, url: str) -> bool:
        return self._leave_out is not None and real_url(url) == self._leave_out

    def _is_wanted(self, url: str) -> bool:
        return is_visible(url) and not self._is_left_out(url)

    def _dataset(self, url: str, entries: Entries | None, found: Located) -> list[Place] | None:
        """The shards that the folder lists, or None if it is no dataset. Without `entries`, it is asked."""
        has_shards = not entries or any(map(_shard_behind, entries.files))
        is_marked = (
            not entries or MANIFEST_NAME in entries.files or {SCRATCH, META_FOLDER} & {*entries.folders}
        )
        if not (has_shards or is_marked or url == found.url):  # any of those may have a manifest in the cache
            return None
        folder = self._folder(url)
        try:
            # Other programs' files of that name need not even be JSON.
            manifest = folder.manifest if has_shards or is_ours(folder.own_manifest) else None
        except ShardError as error:
            self._complain(error)
            manifest = None
        has_meta = META_FOLDER in entries.folders if entries else not is_http(url) or self._split is not None
        if has_meta and (energon := read_energon_split(url, self._split, self._storage)):
            found.splits[url] = energon
            return [
                self._place(join(url, name), folder if manifest else None, energon.excluded_keys.get(name))
                for name in energon.shards
            ]
        return [Place(folder, entry.name) for entry in manifest.shards] if manifest else None

    def _place(self, url: str, owner: Folder | None = None, excluded: set[str] | None = None) -> Place:
        folder = owner or self._folder(split(url)[0])
        return Place(folder, inner_name(url, folder.url), frozenset(excluded or ()))

    def _in_folder(self, url: str, found: Located) -> list[Place]:
        if is_local(url) and os.path.islink(url) and not os.path.exists(url):
            self._complain(dangling_link(url))
        if self._is_left_out(url):
            return []
        # A remote dataset is not listed: that is slow, and often not allowed.
        try:
            entries = self._storage.entries(url) if is_local(url) else None
        except StorageError as error:
            self._complain(error)
            return []
        if (listed := self._dataset(url, entries, found)) is not None:
            levels = [(url, entries)] if entries else []
            if self._is_thorough and self._storage.entries_if_allowed(url) is not None:
                levels = list(walk(url, self._storage, self._is_wanted, self._complain))
            known = {place.url for place in listed}
            for folder, inside in () if url in found.splits else levels:
                found.unlisted += _unlisted(folder, inside, known)
                found.others += _other_files(folder, inside)
            return listed
        if is_http(url):
            raise _cannot_list(url, self._storage)
        places = self._gather(url, self._is_wanted, lambda _: True, found, is_root_asked=True)
        return sorted(places, key=lambda place: without_query(place.url)[0])

    def _match(self, glob: Glob, found: Located) -> None:
        matched_folders = []

        def wanted(url: str) -> bool:
            if self._is_left_out(url):
                return False
            if glob.matches(url) and not glob.is_recursive:
                matched_folders.append(url)
            return glob.is_on_the_way(url)

        places = self._gather(glob.root, wanted, glob.matches, found, is_root_asked=False)
        groups = {place.url: [place] for place in places}
        for url in matched_folders:
            if not is_local(url) or os.path.exists(url):
                groups[url] = self._in_folder(url, found)
        found.places = [place for url in sorted(groups) for place in groups[url]]

    def _gather(
        self,
        root: str,
        wanted: Callable[[str], bool],
        matches: Callable[[str], bool],
        found: Located,
        *,
        is_root_asked: bool,
    ) -> list[Place]:
        """The matching shards in the root and in the wanted folders below it."""
        places: list[Place] = []
        owners: dict[str, str] = {}  # for each folder, the dataset that decides about its shards
        listed: set[str] = set()
        for url, entries in walk(root, self._storage, wanted, self._complain):
            own = None if url == root and is_root_asked else self._dataset(url, entries, found)
            owner = owners.get(split(url)[0]) if url != root else None
            # A glob that matches none of them, as val-*.tar beside Energon's train, means other shards.
            if owner is None and (chosen := [place for place in own or () if matches(place.url)]):
                owner = url
                places += chosen
                listed.update(place.url for place in chosen)
            elif (
                owner is None and own is not None and (is_root_asked or (self._split and url in found.splits))
            ):
                owner = url
            if owner is None:
                names = dict.fromkeys(filter(None, map(_shard_behind, entries.files)))
                places += map(self._place, filter(matches, (join(url, name) for name in names)))
            else:
                owners[url] = owner
            if owner not in found.splits:
                found.unlisted += filter(matches, _unlisted(url, entries, listed)) if owner else ()
                found.others += filter(matches, _other_files(url, entries))
        return places


def _shard_behind(name: str) -> str | None:
    """An index with no shard beside it stands for a shard that has gone missing."""
    return shard if is_shard_name(shard := name.removesuffix(INDEX_SUFFIX)) else None


def _unlisted(folder: str, entries: Entries, listed: set[str]) -> list[str]:
    """Without those that a writer has named, and has yet to list."""
    is_busy = SCRATCH in entries.folders
    names = [
        name for name in entries.files if is_shard_name(name) and not (is_busy and OUR_SHARD.fullmatch(name))
    ]
    return [url for name in names if (url := join(folder, name)) not in listed]


def _other_files(folder: str, entries: Entries) -> list[str]:
    names = (name for name in entries.files if not is_hidden(name) and not is_shard_name(name))
    return [join(folder, name) for name in names if not shard_of_sidecar(name)]


def _no_shards(url: str) -> ShardError:
    if is_glob(url):
        return NoShardsError(f"No shard matches {redact(url)}. Check the pattern and the working directory.")
    problem = "does not exist" if is_local(url) and not os.path.isdir(url) else "holds no shards to read"
    if is_local(url) and (indexes := sorted(iglob(f"{escape(url)}*{MEGATRON_INDEX}"))):
        prefix = os.path.basename(indexes[0]).removesuffix(MEGATRON_INDEX)
        return NoShardsError(f"{url} {problem}. Did you mean the token files {prefix!r} beside it?")
    return NoShardsError(f"{redact(url)} {problem}. Check data.sources, or run `streampack write` first.")


def _cannot_list(url: str, storage: Storage) -> ShardError:
    cause = ""
    try:
        problem = "is another program's" if storage.exists(join(url, MANIFEST_NAME)) else "is absent"
    except StreampackError as error:
        problem, cause = "is absent or denied", f" {error}"
    return NoShardsError(
        f"The {MANIFEST_NAME} of {redact(url)} {problem}, and HTTP cannot list a folder. Check the URL, or "
        "name the shards with a brace pattern, such as shard-{000000..000099}.tar." + cause
    )


def present_shards(folder: str, storage: Storage) -> list[str]:
    """The names of the shards at any depth, whatever a manifest says. A new manifest is made of these."""
    if is_http(folder):
        raise _cannot_list(folder, storage)
    levels = walk(folder, storage, is_visible)
    urls = sorted(join(url, name) for url, entries in levels for name in filter(is_shard_name, entries.files))
    return [inner_name(url, folder) for url in without_doubles(urls)]


def folders_and_shards(pattern: str, storage: Storage) -> list[str]:
    """What a pattern names or matches, whatever manifests say, and without looking into those folders."""
    found = []
    for url in _expand(pattern):
        if not is_glob(url):
            found.append(url)
            continue
        glob, matched = Glob(url), list[str]()
        for folder, entries in walk(glob.root, storage, glob.is_on_the_way):
            names = [*filter(is_shard_name, entries.files), *([] if glob.is_recursive else entries.folders)]
            matched += filter(glob.matches, (join(folder, name) for name in names))
        if not matched:
            raise _no_shards(url)
        found += without_doubles(sorted(matched))
    return found
