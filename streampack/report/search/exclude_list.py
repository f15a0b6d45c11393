"""Writing sample ids as a file that `data.exclude` reads."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from streampack.catalog.exclusions import read_entry_list
from streampack.catalog.naming import split_sample_id
from streampack.config.schema import Config
from streampack.errors import ConfigError, printable
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, is_local, redact

# A line with such a name would be read as something else.
_NO_PLAIN_LINE = re.compile(r"^[\s\ufeff#\[{]|[\n\r]")


def entries_to_keep(path: str, config: Config, storage: Storage) -> list[str]:
    """Return the file's entries if the config uses them. Refuse to replace anything but a list of ids."""
    if is_local(url := absolute(path)) and (os.path.isdir(url) or not os.path.isdir(os.path.dirname(url))):
        raise ConfigError(f"{path} cannot hold the list. Name a file in a folder that exists.")
    if not storage.exists(url):
        return []
    entries = (entry for entry, _, _ in read_entry_list(url, storage))
    if url in map(absolute, config.data.exclude):
        return list(entries)
    with contextlib.suppress(ConfigError):
        if all(map(split_sample_id, entries)):
            return []
    raise ConfigError(f"The list would replace {redact(path)}, which is no list of sample ids. Name another.")


def write_list(
    path: str, kept: Sequence[str], ids: Iterable[str], labels: Iterable[str], storage: Storage
) -> None:
    """It has one entry a line. If a shard's label would not survive that, it is a JSON list."""
    known = set(kept)
    entries = chain(kept, (each for each in ids if each not in known))
    is_json = any(_NO_PLAIN_LINE.search(name) or printable(name) != name for name in chain(kept, labels))
    if is_json:
        items = ((",\n" if at else "") + json.dumps(each) for at, each in enumerate(entries))
        lines: Iterator[str] = chain(["[\n"], items, ["\n]\n"])
    else:
        lines = (f"{each}\n" for each in entries)
    with storage.create(absolute(path)) as append:
        while text := "".join(islice(lines, 1 << 16)):
            append(text.encode())
