"""Paths and URLs as text: joining them, and showing them without credentials."""

import os
import re

_USER = re.compile(r"(://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def absolute(url: str | os.PathLike[str]) -> str:
    """An absolute path for what is local; any other URL without its trailing slash."""
    url = os.fspath(url)
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    base, query = without_query(url)
    return base.rstrip("/") + query


def without_query(url: str) -> tuple[str, str]:
    """The URL, and its `?query`, which holds a signature or token for every file under it."""
    base, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return base, mark + query


def join(folder: str, name: str) -> str:
    base, query = without_query(folder)
    return f"{base.rstrip('/')}/{name}{query}"


def split(url: str) -> tuple[str, str]:
    """The folder and the file name."""
    base, query = without_query(url)
    folder, _, name = base.rpartition("/")
    return (folder or "/") + query, name


def redact(text: str) -> str:
    """The text with user names, passwords and queries taken out of every URL in it."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text))
