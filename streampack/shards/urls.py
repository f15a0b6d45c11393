"""Paths and URLs as text: joining them, and showing them without credentials."""

import os
import re

SCRATCH = ".staging"
JOB_FILE = f"{SCRATCH}/job"  # marks a folder that a writer has begun and not finished
_SHARD_ENDINGS = (".tar", ".tar.zst", ".tar.zstd", ".tzst", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_USER = re.compile(r"(://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_shard_name(name: str) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))
    return name.lower().endswith(_SHARD_ENDINGS) and not hidden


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
