"""`streampack cache`: what the cache keeps, and removing it."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from streampack.base.console import say
from streampack.errors import ConfigError


def cache(
    folder: Annotated[
        str | None,
        Option("--dir", metavar="DIR", help="The cache. Unset, $STREAMPACK_CACHE or ~/.cache/streampack."),
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="KEY", help="Remove these prepared shards. A key's start will do.")
    ] = None,
    older_than: Annotated[
        float | None,
        Option(metavar="DAYS", min=0, help="Remove prepared shards that no job has opened for so long."),
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove all prepared shards that no job uses.")] = False,
) -> None:
    """List what the cache keeps, or remove prepared shards. Those that a job uses always stay."""
    from streampack.catalog.prepared import folder_size, list_prepared, remove_prepared
    from streampack.storage.files import Storage

    root = Storage(cache_dir=folder).cache_dir
    datasets, chosen = list_prepared(root), set()
    for start in remove or ():
        matches = [dataset.key for dataset in datasets if start and dataset.key.startswith(start)]
        if len(matches) != 1:
            raise ConfigError(
                f"{len(matches)} keys in {root} start with {start!r}. `streampack cache` lists them."
            )
        chosen.update(matches)
    for dataset in datasets:
        is_old = older_than is not None and time.time() - dataset.last_used > older_than * 86_400
        if clear or is_old or dataset.key in chosen:
            state = "removed" if remove_prepared(root, dataset.key) else "kept, as a job uses it"
        else:
            state = (
                "in use"
                if dataset.is_in_use
                else time.strftime("used %Y-%m-%d", time.localtime(dataset.last_used))
            )
        say(f"{dataset.key}  {_size(dataset.size)}  {dataset.description}: {state}")
    if not datasets:
        say(f"{root} holds no prepared shards.")
    for other in sorted(Path(root).glob("*")):
        if other.is_dir() and other.name != "prepared":
            say(f"{other.name + '/':<24}  {_size(folder_size(other))}")


def _size(size: int) -> str:
    return f"{size / 2**20:>10,.1f} MiB"
