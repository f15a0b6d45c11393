"""The one resolver: it lists a file, folder, URL, glob or brace pattern, and says what data it holds.

The loader and every command go through it. A path holds, by the first rule that fits:

1. Tar shards, if it leads to any.
2. Raw data, if it has files of records and its reader can tokenise them.
3. Token files, if it is their prefix or leads to any.
4. Raw data, if it has files of records.

A folder with a manifest or with Energon's splits is a dataset, and decides which of the shards below it
count, whether it is named itself or reached through a parent or a glob. Only a shard that is named in
full is taken as it is.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping

from streampack.errors import ConfigError, ShardError, StorageError, StreampackError
from streampack.formats.energon import read_energon_split
from streampack.formats.listing import Kind, Listing, ShardLocation
from streampack.formats.manifest import MANIFEST_NAME, is_ours
from streampack.formats.names import (
    ARROW,
    INDEX_SUFFIX,
    MEGATRON_INDEX,
    OUR_SHARD,
    STAGING_FOLDER,
    data_behind,
    is_shard_name,
    record_format,
    shard_of_sidecar,
    stem,
)
from streampack.formats.splits import META_FOLDER
from streampack.formats.tar.folder import Folder
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import DeniedError, Entries, Storage
from streampack.storage.listing import (
    DamageHandler,
    Glob,
    dangling_link,
    expand_braces,
    first_of_each,
    is_glob,
    is_hidden,
    is_visible,
    real_url,
    refuse,
    walk,
    without_duplicates,
)
from streampack.storage.urls import (
    absolute,
    host_of,
    inner_name,
    is_http,
    is_local,
    join,
    redact,
    split,
    stays_inside,
    without_caches,
    without_query,
)

_SAVED_STATE = "state.json"  # of `save_to_disk`
_MANY_NAMES = 1000  # in braces. If some of so many are all absent, the rest are not looked for.
_DIGITS = re.compile(r"\d+")
_Matcher = Callable[[str], bool]


class Resolver:
    """It remembers the manifests that it has read, so paths into one dataset share one request.

    `prefers_records` is for readers that can tokenise. With an `on_damage` that returns, it goes on past
    damage. The folder `leave_out` is never looked at.
    """

    def __init__(
        self,
        storage: Storage,
        field_map: Mapping[str, str] | None = None,
        split: str | None = None,
        *,
        prefers_records: bool = False,
        on_damage: DamageHandler = refuse,
        leave_out: str | None = None,
    ) -> None:
        self.storage, self.split, self.prefers_records = storage, split, prefers_records
        self.on_damage = on_damage
        self._field_map, self._leave_out = field_map or {}, leave_out and real_url(absolute(leave_out))
        self._folders: dict[str, Folder] = {}

    def resolve(self, pattern: str) -> list[Listing]:
        """Return a listing for each name in the pattern's braces. A remote dataset is never listed."""
        if pattern.startswith("pipe:"):
            raise ConfigError(
                "A pipe: source cannot be indexed. Read it with webdataset and pack_stream instead."
            )
        listings: list[Listing] = []
        for name in expand_braces(without_caches(pattern)):
            follows_prefix = bool(listings) and listings[-1].is_file and listings[-1].kind is Kind.TOKENS
            listings.append(_Search(self, name).run(listings[-1].url if follows_prefix else None))
            if len(listings) == _MANY_NAMES and all(map(self._is_absent, listings[::111])):
                raise ConfigError(
                    f"{redact(pattern)} names over {_MANY_NAMES:,} paths, but {redact(listings[0].url)} and "
                    "those after it do not exist. Check the path and the numbers in its braces."
                )
        return listings

    def _is_absent(self, listing: Listing) -> bool:
        if not (listing.is_file and (listing.shards or listing.files)):
            return listing.kind is Kind.UNKNOWN
        return self.storage.if_present(listing.url, lambda: self.storage.size(listing.url)) is None

    def look_inside_datasets(self, listing: Listing) -> None:
        """Add to a listing what its datasets hold beyond their manifests, at any depth and on any storage."""
        for dataset, listed in listing.datasets.items():
            if (top := self.storage.entries_if_allowed(dataset)) is not None:
                for folder, entries in walk(dataset, self.storage, self.is_wanted, self.on_damage, top):
                    if folder != dataset or not is_local(dataset):  # `resolve` lists a local one
                        listing.unlisted += _unlisted_shards(folder, entries, listed)
                        listing.files += _other_files(folder, entries)

    def folder(self, url: str) -> Folder:
        if url not in self._folders:
            self._folders[url] = Folder(url, self.storage, self._field_map)
        return self._folders[url]

    def is_left_out(self, url: str) -> bool:
        return self._leave_out is not None and real_url(url) == self._leave_out

    def is_wanted(self, url: str) -> bool:
        return is_visible(url) and not self.is_left_out(url)


class _Search:
    """The making of one listing."""

    def __init__(self, resolver: Resolver, name: str) -> None:
        self._resolver, self._storage = resolver, resolver.storage
        self._url = url = absolute(name)
        self._listing = Listing(name, url, Glob(url) if is_glob(url) else None)
        # Each folder that was listed, with the test that the files in it must pass.
        self._walked: list[tuple[str, Entries, _Matcher]] = []
        self._is_opaque = False  # nothing shows whether the URL is a folder or a file

    def run(self, last_prefix: str | None) -> Listing:
        """`last_prefix` is the name before this one in the braces, if that stood for token files."""
        listing = self._listing
        if listing.glob:
            self._keep_shards(self._match(listing.glob))
            listing.kind = self._kind_of_contents()
        elif self._is_one_file():
            listing.kind = self._take_file()
        elif last_prefix and not is_local(self._url) and self._take_prefix(MEGATRON_INDEX, last_prefix):
            listing.kind = Kind.TOKENS  # which saves five requests for each further name in the braces
        else:
            listing.targets.append(self._url)
            self._keep_shards(self._in_folder(self._url))
            listing.kind = self._kind_of_contents()
        return listing

    def _is_one_file(self) -> bool:
        url, name = self._url, split(self._url)[1]
        if is_local(url) and os.path.exists(url):
            return not os.path.isdir(url)
        if is_shard_name(name):
            return True
        if self._resolver.prefers_records and record_format(url) and not is_local(url):
            return is_http(url) or self._storage.entries_if_allowed(url) == Entries([], [], [])
        return data_behind(name) is not None

    def _take_file(self) -> Kind:
        listing, url = self._listing, self._url
        listing.is_file, (parent, name) = True, split(url)
        data = data_behind(name)
        if is_shard_name(name) or (not record_format(url) and _starts_like_tar(url, self._storage)):
            listing.shards, listing.targets = [ShardLocation(self._resolver.folder(parent), name)], [url]
            return Kind.SHARDS
        listing.files = [url]
        if data is None or (self._resolver.prefers_records and data.endswith(ARROW)):
            return Kind.RECORDS
        listing.token_files = {data: join(parent, data)}
        return Kind.TOKENS

    def _take_prefix(self, ending: str, last_prefix: str = "") -> bool:
        """Take the path for the prefix of token files, if a file with this further ending exists.

        Storage is not asked about one that differs from the last prefix only in its numbers.
        """
        url, (parent, name) = self._url, split(self._url)
        is_host = not is_local(url) and "::" not in url and redact(url) == host_of(url)
        if self._listing.glob or not name or is_host:
            return False
        file, is_alike = join(parent, name + ending), _DIGITS.sub("0", url) == _DIGITS.sub("0", last_prefix)
        if not is_alike and self._storage.if_present(file, lambda: self._storage.size(file)) is None:
            return False
        self._listing.is_file, self._listing.token_files = True, {f"{name}.bin": join(parent, f"{name}.bin")}
        return True

    def _kind_of_contents(self) -> Kind:
        """Classify a folder or a glob that has been listed, by the rules at the top of this module."""
        listing, prefers_records = self._listing, self._resolver.prefers_records
        if listing.shards or listing.is_damaged:  # a damaged dataset is no reason to read other files
            return Kind.SHARDS
        if prefers_records and listing.has_records():
            return Kind.RECORDS
        # An index goes before a folder of the same name, which Megatron makes for its cache.
        if self._take_prefix(MEGATRON_INDEX) or self._take_token_files() or self._take_prefix(".bin"):
            return Kind.TOKENS
        if self._is_opaque and (prefers_records or record_format(self._url)):
            listing.is_file, listing.files = True, [self._url]
        elif self._is_opaque and not self._walked and (saved := _saved_files(self._url, self._storage)):
            listing.token_files = {name: join(self._url, name) for name in saved}
            return Kind.TOKENS
        return Kind.RECORDS if listing.record_files() else Kind.UNKNOWN

    def _take_token_files(self) -> bool:
        listing = self._listing
        root = listing.glob.root if listing.glob else self._url
        urls = {url for level in self._walked for url in _token_files_in(*level, self._storage)}
        if self._resolver.prefers_records:
            urls = {url for url in urls if not split(url)[1].endswith(ARROW)}
        ordered = sorted(urls, key=lambda url: inner_name(url, root))
        listing.token_files = {inner_name(url, root): url for url in without_duplicates(ordered)}
        return bool(urls)

    def _keep_shards(self, shards: list[ShardLocation]) -> None:
        urls = [shard.url for shard in shards]
        kept = first_of_each(urls, [shard.identity for shard in shards])
        self._listing.shards = [shards[at] for at in kept]
        self._listing.duplicates = sorted({*urls} - {urls[at] for at in kept})

    def _report(self, error: StreampackError) -> None:
        self._listing.is_damaged = True
        self._resolver.on_damage(error)

    def _locate(
        self, url: str, dataset: Folder | None = None, excluded: set[str] | None = None
    ) -> ShardLocation:
        folder = dataset or self._resolver.folder(split(url)[0])
        return ShardLocation(folder, inner_name(url, folder.url), frozenset(excluded or ()))

    def _listed_shards(self, url: str, entries: Entries | None) -> list[ShardLocation] | None:
        """Return the shards that a dataset lists, or None for another folder. Without `entries`, it asks."""
        has_shards = not entries or any(map(_shard_behind, entries.files))
        is_marked = (
            not entries
            or MANIFEST_NAME in entries.files
            or {STAGING_FOLDER, META_FOLDER} & {*entries.folders}
        )
        if not (has_shards or is_marked or url == self._url):  # any of those may have a manifest in the cache
            return None
        folder, wanted = self._resolver.folder(url), self._resolver.split
        has_splits = META_FOLDER in entries.folders if entries else not is_http(url) or wanted is not None
        manifest = energon = None
        try:
            # Other programs' files of that name need not even be JSON.
            manifest = folder.manifest if has_shards or is_ours(folder.manifest_beside) else None
        except ShardError as error:
            self._report(error)
        try:
            energon = read_energon_split(url, wanted, self._storage) if has_splits else None
        except ShardError as error:
            self._report(error)
        if energon:
            self._listing.energon_splits[url] = energon
            return [
                self._locate(join(url, name), folder if manifest else None, energon.excluded_keys.get(name))
                for name in energon.shards
            ]
        return [ShardLocation(folder, entry.name) for entry in manifest.shards] if manifest else None

    def _in_folder(self, url: str) -> list[ShardLocation]:
        """Return the shards of a folder that is named or matched."""
        listing = self._listing
        if is_local(url) and os.path.islink(url) and not os.path.exists(url):
            self._report(dangling_link(url))
        if self._resolver.is_left_out(url):
            return []
        entries = None  # a remote dataset is not listed: that is slow, and often not allowed
        if is_local(url) and (entries := self._entries(url)) is None:
            return []
        if (shards := self._listed_shards(url, entries)) is not None:
            if url not in listing.energon_splits:
                listing.datasets[url] = {shard.url for shard in shards}
                if entries:
                    listing.unlisted += _unlisted_shards(url, entries, listing.datasets[url])
                    listing.files += _other_files(url, entries)
            return shards
        if not is_local(url):
            entries = None if is_http(url) else self._entries(url)
            self._is_opaque = url == self._url and not any(entries or ())
        if entries is None:
            return []
        levels = walk(url, self._storage, self._resolver.is_wanted, self._report, entries)
        return sorted(self._collect(url, levels, None), key=lambda shard: without_query(shard.url)[0])

    def _entries(self, url: str) -> Entries | None:
        try:
            return self._storage.entries(url)
        except StorageError as error:
            if isinstance(error, DeniedError) and url == self._url and not is_local(url):
                self._listing.denial = error  # it may still be a file or a prefix
            else:
                self._report(error)
            return None

    def _match(self, glob: Glob) -> list[ShardLocation]:
        """Return the shards that a glob matches, and those of the folders that it matches."""
        folders = []

        def is_wanted(url: str) -> bool:
            if self._resolver.is_left_out(url):
                return False
            if glob.matches(url) and not glob.is_recursive:
                folders.append(url)
            return glob.is_on_the_way(url)

        shards = self._collect(glob.root, walk(glob.root, self._storage, is_wanted, self._report), glob)
        files = [join(folder, name) for folder, entries, _ in self._walked for name in entries.files]
        tars = [url for url in files if is_shard_name(split(url)[1]) and glob.matches(url)]
        self._listing.targets = without_duplicates(sorted(tars + folders))
        groups = {shard.url: [shard] for shard in shards}
        for url in folders:
            if not is_local(url) or os.path.exists(url):
                groups[url] = self._in_folder(url)
        return [shard for url in sorted(groups) for shard in groups[url]]

    def _collect(
        self, root: str, levels: Iterator[tuple[str, Entries]], glob: Glob | None
    ) -> list[ShardLocation]:
        """Return the shards in the walked folders, and note the other files. Without a glob, all count."""
        listing, matches = self._listing, glob.matches if glob else lambda _: True
        shards: list[ShardLocation] = []
        datasets: dict[str, str] = {}  # for each folder, the dataset that decides about its shards
        listed: set[str] = set()
        for url, entries in levels:
            self._walked.append((url, entries, glob.matches if glob else is_visible))
            declared = None if url == root and not glob else self._listed_shards(url, entries)
            dataset = datasets.get(split(url)[0]) if url != root else None
            if dataset is None and declared is not None:
                chosen = [shard for shard in declared if matches(shard.url)]
                shards += chosen
                listed.update(shard.url for shard in chosen)
                # A glob that matches none of them, as val-*.tar beside Energon's train, means other shards.
                if chosen or not glob or (self._resolver.split and url in listing.energon_splits):
                    dataset = url
            if dataset is None:
                names = dict.fromkeys(filter(None, map(_shard_behind, entries.files)))
                shards += map(self._locate, filter(matches, (join(url, name) for name in names)))
            else:
                datasets[url] = dataset
            if dataset not in listing.energon_splits:
                listing.unlisted += filter(matches, _unlisted_shards(url, entries, listed)) if dataset else ()
                listing.files += filter(matches, _other_files(url, entries))
        return shards


def _shard_behind(name: str) -> str | None:
    """An index with no shard beside it stands for a shard that has gone missing."""
    return shard if is_shard_name(shard := name.removesuffix(INDEX_SUFFIX)) else None


def _unlisted_shards(folder: str, entries: Entries, listed: set[str]) -> list[str]:
    """Return a folder's shards that are not listed, without those that a writer has yet to list."""
    is_busy = STAGING_FOLDER in entries.folders
    names = [
        name for name in entries.files if is_shard_name(name) and not (is_busy and OUR_SHARD.fullmatch(name))
    ]
    return [url for name in names if (url := join(folder, name)) not in listed]


def _other_files(folder: str, entries: Entries) -> list[str]:
    names = (name for name in entries.files if not is_hidden(name) and not is_shard_name(name))
    return [join(folder, name) for name in names if not shard_of_sidecar(name)]


def _starts_like_tar(url: str, storage: Storage) -> bool:
    """Whether a local file is a tar by its content. A pipe is not looked into, since that would drain it."""
    if not is_local(url) or not os.path.isfile(url):
        return False
    with storage.open(url) as file:
        try:
            return UnpackedStream(file, url).read(262)[257:] == b"ustar"
        except ShardError:  # its own reader says what is wrong with it
            return False


def _token_files_in(folder: str, entries: Entries, matches: _Matcher, storage: Storage) -> list[str]:
    names = entries.files
    # datatrove's merger leaves the metadata of all its files together under a name that has no data.
    described = {data_behind(name) for name in names if not name.endswith(".metadata")}
    names = [name for name in names if not name.endswith(".metadata") or data_behind(name) in described]
    if any(name.endswith(ARROW) for name in names) or _SAVED_STATE in names:
        saved = _saved_files(folder, storage) if _SAVED_STATE in names else None
        names = [name for name in names if not name.startswith("cache-")] if saved is None else saved
    # A glob may also match Megatron's prefixes.
    names = [
        name
        for name in names
        if matches(join(folder, name)) or (name.endswith(".bin") and matches(join(folder, stem(name))))
    ]
    return [join(folder, data) for name in names if (data := data_behind(name))]


def _saved_files(folder: str, storage: Storage) -> list[str] | None:
    """Return the files that `save_to_disk` lists, or None if the folder is not its work."""
    url = join(folder, _SAVED_STATE)
    if b'"_data_files"' not in (data := storage.read_if_present(url) or b""):
        return None
    try:
        names = [file["filename"] for file in json.loads(data)["_data_files"]]
        if all(stays_inside(name) and name.endswith(ARROW) for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ShardError(f"{redact(url)} does not list Arrow files of its folder. Save the dataset again.")
