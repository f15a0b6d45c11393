"""Walking folders, and globs and brace patterns. Nothing that may hold data is skipped in silence."""

import fnmatch
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from braceexpand import braceexpand

from streampack.errors import ConfigError, StorageError, StreampackError
from streampack.storage.files import Entries, Storage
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

DamageHandler = Callable[[StreampackError], None]
_IPV6 = re.compile(r"://([^/]*@)?\[[0-9a-fA-F:.]+\]")
_MAGIC = re.compile(r"[*?\[]")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "lost+found")


def is_visible(url: str) -> bool:
    return not is_hidden(split(url)[1])


def refuse(error: StreampackError) -> None:
    """The `DamageHandler` that stops at the first damage."""
    raise error


def is_glob(url: str) -> bool:
    if is_http(url) or (is_local(url) and os.path.exists(url)):
        return False
    return bool(_MAGIC.search(_IPV6.sub("", without_query(url)[0])))


def real_url(url: str) -> str:
    return os.path.realpath(url) if is_local(url) else url


class Glob:
    """`*`, `?` and `[...]` match within a name, and `**` any number of folders. None matches hidden names."""

    def __init__(self, url: str) -> None:
        self.root, self._parts = url, list[str]()
        while is_glob(self.root):
            self.root, part = split(self.root)
            self._parts.insert(0, part)
        self.is_recursive = "**" in self._parts

    def _reached(self, url: str) -> set[int]:
        """Return how many parts of the pattern the URL can have used up."""
        parts = self._parts

        def with_skips(counts: set[int]) -> set[int]:
            for at, part in enumerate(parts):
                if at in counts and part == "**":
                    counts.add(at + 1)
            return counts

        counts = with_skips({0})
        for name in filter(None, inner_name(url, self.root).split("/")):
            fitting = (at for at in counts if at < len(parts) and _fits(name, parts[at]))
            counts = with_skips({at if parts[at] == "**" else at + 1 for at in fitting})
        return counts

    def matches(self, url: str) -> bool:
        return len(self._parts) in self._reached(url)

    def is_on_the_way(self, url: str) -> bool:
        """Whether a folder may hold matches, or a link that leads nowhere may have been one."""
        may_match_below = any(count < len(self._parts) for count in self._reached(url))
        return may_match_below or (self.matches(url) and is_local(url) and not os.path.exists(url))


def _fits(name: str, part: str) -> bool:
    if name == part:
        return True
    return (part.startswith(".") or not is_hidden(name)) and fnmatch.fnmatchcase(name, part)


def walk(
    root: str,
    storage: Storage,
    wanted: Callable[[str], bool],
    on_damage: DamageHandler = refuse,
    root_entries: Entries | None = None,
) -> Iterator[tuple[str, Entries]]:
    """Yield the root and the `wanted` folders below it, each after its parent.

    A link that leads back up is not followed. One that leads nowhere is damage if it is wanted, and so
    is a folder that cannot be listed. With `root_entries`, the root is not listed again.
    """
    queue: deque[tuple[str, tuple[str, ...]]] = deque([(root, (real_url(root),))])
    while queue:
        folder, above = queue.popleft()
        try:
            entries = root_entries if root_entries and folder == root else storage.entries(folder)
        except StorageError as error:
            on_damage(error)
            continue
        yield folder, entries
        for url in filter(wanted, (join(folder, name) for name in entries.dangling)):
            on_damage(dangling_link(url))
        for url in filter(wanted, (join(folder, name) for name in entries.folders)):
            if (real := real_url(url)) not in above:
                queue.append((url, (*above, real)))


def dangling_link(path: str) -> StorageError:
    return StorageError(
        f"{path} is a link to {os.readlink(path)}, which cannot be reached. Mount or restore that, or "
        "remove the link."
    )


def without_duplicates(urls: Sequence[str]) -> list[str]:
    """Return one URL for each file that they lead to."""
    return [urls[at] for at in first_of_each(urls, list(map(real_url, urls)))]


def first_of_each(urls: Sequence[str], identities: Sequence[str]) -> list[int]:
    """Return the position of one URL for each identity: the first of those with the fewest links."""
    if len(set(identities)) == len(urls):
        return list(range(len(urls)))

    def links(url: str) -> int:
        return sum(os.path.islink(url[: slash.start()]) for slash in re.finditer("/|$", url))

    places: dict[str, list[int]] = {}
    for at, identity in enumerate(identities):
        places.setdefault(identity, []).append(at)
    return sorted(min(same, key=lambda at: links(urls[at])) for same in places.values())


_MAX_BRACE_NAMES = 2_000_000


def expand_braces(pattern: str) -> list[str]:
    """Return the names that a pattern such as shard-{000..123}.tar stands for."""
    if "{" not in pattern or (is_local(pattern) and os.path.exists(absolute(pattern))):
        return [pattern]
    spans = [
        abs(int(last) - int(first)) for first, last in re.findall(r"\{(\d{1,99})\.\.(\d{1,99})", pattern)
    ]
    try:
        names = (
            []
            if max(spans, default=0) > _MAX_BRACE_NAMES
            else list(itertools.islice(braceexpand(pattern), _MAX_BRACE_NAMES + 1))
        )
    except ValueError:
        raise ConfigError(
            f"The braces in {redact(pattern)} do not match. Write it like {{000..123}}."
        ) from None
    if not 0 < len(names) <= _MAX_BRACE_NAMES:
        raise ConfigError(f"{redact(pattern)} names over {_MAX_BRACE_NAMES:,} files, which is the limit.")
    return names
