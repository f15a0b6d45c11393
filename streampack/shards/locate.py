"""From a folder, URL, glob or brace pattern to the shard files that it means."""

import os
import re

from streampack.errors import ConfigError, ShardError
from streampack.shards.index import INDEX_SUFFIX
from streampack.shards.names import is_shard_name
from streampack.storage.files import Storage
from streampack.storage.patterns import expand_braces
from streampack.storage.urls import absolute, is_http, is_local, redact


def expand(pattern: str, storage: Storage) -> list[str]:
    """The shard files and folders that a pattern names."""
    if pattern.startswith("pipe:"):
        raise ConfigError(
            "A pipe: source cannot be indexed. Read it with webdataset and pack_stream instead."
        )
    found = []
    for url in map(absolute, expand_braces(pattern)):
        if is_http(url) or not re.search(r"[*?\[]", url) or (is_local(url) and os.path.exists(url)):
            found.append(url)
        else:
            found += _glob(url, storage)
    return found


def _glob(url: str, storage: Storage) -> list[str]:
    fs, path = storage.filesystem(url)
    entries = storage.attempt("list", url, lambda: fs.glob(path, detail=True))
    # An index with no shard beside it stands for a shard that has gone missing.
    names = {
        name.removesuffix(INDEX_SUFFIX)
        for name in storage.attempt("list", url, lambda: fs.glob(path + INDEX_SUFFIX))
    }
    for name, entry in entries.items():
        base = name.rpartition("/")[2]
        if is_shard_name(base) or (
            entry["type"] == "directory" and "**" not in url and not base.startswith(".")
        ):
            names.add(name)
    if not names:
        raise ShardError(f"No shard matches {redact(url)}. Check the pattern and the working directory.")
    return sorted(names if is_local(url) else map(fs.unstrip_protocol, names))


def is_shard(url: str) -> bool:
    """Whether the URL is one shard and not a folder of them."""
    if is_local(url) and os.path.exists(url):
        return os.path.isfile(url)
    return is_shard_name(url.partition("?")[0].rpartition("/")[2])


def list_shards(folder: str, storage: Storage, *, with_lost: bool) -> list[str]:
    """Shard names at any depth. `with_lost` adds those of which only the index is left."""
    if is_http(folder):
        raise ShardError(
            f"{redact(folder)} has no manifest.json, and HTTP cannot list a folder. Name the shards with a "
            "brace pattern, such as shard-{000000..000099}.tar."
        )
    names = storage.list(folder, recursive=True)
    if with_lost:
        names = [name.removesuffix(INDEX_SUFFIX) for name in names]
    return sorted({name for name in names if is_shard_name(name)})
