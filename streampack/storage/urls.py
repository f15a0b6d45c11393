"""Paths and URLs as text: joining them, and showing them without credentials."""

import os
import re
from urllib.parse import unquote

from streampack.errors import without_users

_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
# fsspec's caches know a file by its name alone, and would go on serving a replaced one.
CACHE_PROTOCOLS = ("simplecache", "filecache", "blockcache", "cached")
_CACHES = re.compile(rf"(?:^|(?<=::))(?:{'|'.join(CACHE_PROTOCOLS)})(?:://)?::")
_CHAIN = re.compile(r"::(?!.*\])")  # not within an IPv6 address


def without_caches(url: str) -> str:
    """The node's cache takes the place of `simplecache::` and its like."""
    return _CACHES.sub("", url) if "::" in url else url


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def absolute(url: str | os.PathLike[str]) -> str:
    """An absolute path for what is local; any other URL without its trailing slash."""
    url = without_caches(os.fspath(url))
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    base, query = without_query(url)
    return (base if base.endswith("://") else base.rstrip("/")) + query


def without_query(url: str) -> tuple[str, str]:
    """The URL's path, and the end that all files under it share.

    That is a `?query` with a signature or token, or the rest of a chain, as in `zip://inner::s3://a/b.zip`.
    """
    if is_http(url):
        base, mark, query = url.partition("?")
        return base, mark + query
    chain = None if is_local(url) else _CHAIN.search(url)
    return (url[: chain.start()], url[chain.start() :]) if chain else (url, "")


def join(folder: str, name: str) -> str:
    base, query = without_query(folder)
    return f"{base if base.endswith('://') else base.rstrip('/') + '/'}{name}{query}"


def split(url: str) -> tuple[str, str]:
    """The folder and the file name."""
    base, query = without_query(url)
    folder, _, name = base.rpartition("/")
    return (f"{folder}/" if not folder or folder.endswith(":/") else folder) + query, name


def inner_name(url: str, folder: str) -> str:
    """What `join` takes to make the URL of a file below the folder."""
    return without_query(url)[0][len(without_query(folder)[0]) :].lstrip("/")


def stays_inside(name: str) -> bool:
    """Whether a name that a file or a server gave leads to a file below its folder, on any storage."""
    plain = unquote(name).replace("\\", "/")
    parts = plain.split("/")
    return bool(parts[0]) and ".." not in parts and not any(mark in plain for mark in ("://", "::", "\0"))


def host_of(url: str) -> str:
    """The scheme with the server or bucket."""
    return "/".join(redact(_CHAIN.split(url)[-1]).split("/", 3)[:3])


def redact(text: str) -> str:
    """The text with user names, passwords and queries taken out of every URL in it."""
    return _QUERY.sub(r"\1", without_users(text)) if "@" in text or "?" in text else text
