"""Walking folders, and globs and brace patterns. Nothing that may hold data is skipped in silence."""

import fnmatch
import functools
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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


def real_urls(urls: Sequence[str]) -> list[str]:
    """Return the `real_url` of each file. The links to a folder are followed only once."""
    real_folder = functools.cache(os.path.realpath)

    def follow(url: str) -> str:
        folder, name = split(url)
        return real_url(url) if not is_local(url) or os.path.islink(url) else join(real_folder(folder), name)

    return list(map(follow, urls))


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
    return [urls[at] for at in first_of_each(urls, real_urls(urls))]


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
_MAX_BRACE_CHARACTERS = 1 << 29  # of all names together
_MAX_BRACE_DEPTH = 20
_BRACE_TOKEN = re.compile(
    r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?\}|[^{},\\]+|\\?.", re.DOTALL
)


def expand_braces(pattern: str) -> Iterator[str]:
    """Return the names that a pattern such as shard-{000..123}.tar stands for, which are made as they go."""
    if "{" not in pattern or (is_local(pattern) and os.path.exists(absolute(pattern))):
        return iter([pattern])
    shown = redact(pattern)[:300]
    try:
        size = _expansion_size(pattern)
        if size.names > _MAX_BRACE_NAMES:
            raise ConfigError(f"{shown} names over {_MAX_BRACE_NAMES:,} files, which is the limit.")
        if size.characters > _MAX_BRACE_CHARACTERS:
            raise ConfigError(
                f"The names in {shown} take over {_MAX_BRACE_CHARACTERS >> 20} MiB, which is the limit."
            )
        return braceexpand(pattern)
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError(f"The braces in {shown} do not match. Write it like {{000..123}}.") from None


class _Size(NamedTuple):
    """Of some names: how many they are, and their characters together."""

    names: int
    characters: int

    def followed_by(self, other: "_Size") -> "_Size":
        characters = self.characters * other.names + other.characters * self.names
        return _Size(min(self.names * other.names, 1 << 62), min(characters, 1 << 62))

    def beside(self, other: "_Size") -> "_Size":
        return _Size(self.names + other.names, self.characters + other.characters)


def _expansion_size(pattern: str) -> _Size:
    """Work out the size without expanding anything, since `braceexpand` expands inner braces at once."""
    nothing, empty_name = _Size(0, 0), _Size(1, 0)
    # Within the innermost open brace: the choices before its last comma, and the one that is being read.
    choices, current = nothing, empty_name
    outer: list[tuple[_Size, _Size]] = []
    for token in _BRACE_TOKEN.finditer(pattern):
        text, (first, last, step) = token[0], token.groups()
        if first:
            low, high = (ord(end) if end.isalpha() else int(end) for end in (first, last))
            names = abs(high - low) // (int(step or 1) or 1) + 1
            current = current.followed_by(_Size(names, names * max(len(first), len(last))))
        elif text == "{":
            outer.append((choices, current))
            choices, current = nothing, empty_name
            if len(outer) > _MAX_BRACE_DEPTH:
                raise ConfigError(
                    f"{redact(pattern)[:300]} has braces over {_MAX_BRACE_DEPTH} deep, which is the limit."
                )
        elif text == "," and outer:
            choices, current = choices.beside(current), empty_name
        elif text == "}":
            if not outer:
                raise ValueError("a brace is closed that was never opened")
            inner, (choices, before) = choices.beside(current), outer.pop()
            current = before.followed_by(inner)
        else:
            current = current.followed_by(_Size(1, len(text)))
    if outer:
        raise ValueError("a brace is never closed")
    return current
