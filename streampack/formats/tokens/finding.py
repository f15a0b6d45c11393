"""From a prefix, file, folder, glob or brace pattern to the token files that it means."""

import json
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from streampack.errors import ShardError
from streampack.formats.locate import NoShardsError
from streampack.formats.manifest import MANIFEST_NAME, is_ours
from streampack.formats.tar.names import SCRATCH, is_shard_name
from streampack.formats.tokens.names import ARROW, MEGATRON_INDEX, data_behind, stem
from streampack.storage.files import Entries, Storage
from streampack.storage.listing import (
    Glob,
    is_glob,
    is_hidden,
    is_visible,
    walk,
    without_doubles,
)
from streampack.storage.patterns import expand_braces
from streampack.storage.urls import absolute, host_of, inner_name, is_local, join, redact, split, stays_inside

T = TypeVar("T")

_STATE, _SPLITS = "state.json", "dataset_dict.json"  # of `save_to_disk`


class FoundFiles(NamedTuple):
    """What one folder, file or glob holds."""

    urls: dict[str, str]  # of the files with the tokens, by their paths below the folder
    is_folder: bool = False
    has_split_folders: bool = False


class _HoldsShardsError(Exception):
    """Where there are tar shards, other files are no source."""


def find_token_files(pattern: str, storage: Storage) -> list[FoundFiles]:
    """One for each name in the braces. Empty unless all of them give token files, and none tar shards."""
    found = []
    for url in map(absolute, expand_braces(pattern)):
        try:
            found.append(_matched(Glob(url), storage) if is_glob(url) else _named(url, storage))
        except _HoldsShardsError:
            return []
        if not found[0].urls:
            return []
        if not found[-1].urls:
            raise ShardError(f"{redact(url)} is no token file and holds none. Check the pattern.")
    return found


def all_token_files(pattern: str, storage: Storage) -> list[str]:
    """Those of every split."""
    return [url for found in find_token_files(pattern, storage) for url in found.urls.values()]


def tokens_or_shards(pattern: str, as_tokens: Callable[[], T | None], as_shards: Callable[[], T]) -> T:
    """A path means tar shards if it gives any, which costs those no further request. Else, token files."""
    is_named = data_behind(split(pattern)[1]) is not None
    if is_named and (found := as_tokens()):
        return found
    try:
        return as_shards()
    except NoShardsError:  # a damaged dataset is no reason to read other files
        if not is_named and (found := as_tokens()):
            return found
        raise


def _is_tar(path: str, storage: Storage) -> bool:
    with storage.open(path) as file:
        return file.read(262)[257:] == b"ustar"


def _named(url: str, storage: Storage) -> FoundFiles:
    folder, name = split(url)
    if is_shard_name(name) or (is_local(url) and os.path.isfile(url) and _is_tar(url, storage)):
        raise _HoldsShardsError
    if (data := data_behind(name)) and not (is_local(url) and os.path.isdir(url)):
        return FoundFiles({data: join(folder, data)})
    by_prefix = FoundFiles({f"{name}.bin": join(folder, f"{name}.bin")})
    may_be_prefix = bool(name) and (is_local(url) or "::" in url or redact(url) != host_of(url))
    if may_be_prefix and _is_there(join(folder, name + MEGATRON_INDEX), storage):
        return by_prefix  # Megatron makes a folder of that name, for its cache
    entries = storage.entries_if_allowed(url)
    if entries and (urls := _below(url, storage)):
        return FoundFiles(_each_once(urls, url), True, _SPLITS in entries.files)
    if may_be_prefix and _is_there(join(folder, f"{name}.bin"), storage):
        return by_prefix
    listed = [] if entries else _saved_files(url, storage) or []
    return FoundFiles({each: join(url, each) for each in listed}, True)


def _is_there(url: str, storage: Storage) -> bool:
    return storage.if_present(url, lambda: storage.size(url)) is not None


def _below(root: str, storage: Storage) -> list[str]:
    levels = walk(root, storage, is_visible)
    return [url for folder, entries in levels for url in _in_folder(folder, entries, storage, None)]


def _matched(glob: Glob, storage: Storage) -> FoundFiles:
    urls = []
    for folder, entries in walk(glob.root, storage, glob.is_on_the_way):
        urls += _in_folder(folder, entries, storage, glob.matches)
        for name in () if glob.is_recursive else entries.folders:
            urls += _below(join(folder, name), storage) if glob.matches(join(folder, name)) else []
    return FoundFiles(_each_once(urls, glob.root))


def _in_folder(
    folder: str, entries: Entries, storage: Storage, matches: Callable[[str], bool] | None
) -> list[str]:
    def is_meant(name: str) -> bool:
        return matches(join(folder, name)) if matches else not is_hidden(name)

    if any(is_shard_name(name) and is_meant(name) for name in entries.files):
        raise _HoldsShardsError
    has_manifest = MANIFEST_NAME in entries.files and not matches
    if (has_manifest and is_ours(storage.read(join(folder, MANIFEST_NAME)))) or SCRATCH in entries.folders:
        raise _HoldsShardsError
    names = entries.files
    if any(name.endswith(ARROW) for name in names) or _STATE in names:
        saved = _saved_files(folder, storage) if _STATE in names else None
        names = [name for name in names if not name.startswith("cache-")] if saved is None else saved
    # A glob may also match Megatron's prefixes.
    meant = [name for name in names if is_meant(name) or (name.endswith(".bin") and is_meant(stem(name)))]
    return [join(folder, data) for name in meant if (data := data_behind(name))]


def _saved_files(folder: str, storage: Storage) -> list[str] | None:
    """The files that `save_to_disk` lists. None if the folder is not its work."""
    url = join(folder, _STATE)
    if b'"_data_files"' not in (data := storage.read_if_present(url) or b""):
        return None
    try:
        names = [each["filename"] for each in json.loads(data)["_data_files"]]
        if all(stays_inside(name) and name.endswith(ARROW) for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ShardError(f"{redact(url)} does not list Arrow files of its folder. Save the dataset again.")


def _each_once(urls: list[str], root: str) -> dict[str, str]:
    urls = sorted(set(urls), key=lambda url: inner_name(url, root))
    return {inner_name(url, root): url for url in without_doubles(urls)}
