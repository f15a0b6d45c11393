"""What sources, shards and samples are called in states and in `data.exclude`. No name holds a place."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from streampack.config.schema import SourceConfig
from streampack.formats.names import is_shard_name
from streampack.storage.urls import absolute, redact

_PATTERN = re.compile(r"[*?\[{]")
_MEGATRON_ENDING = re.compile(r"(?<=.)\.(bin|idx)$")  # a pair has one name, however it is spelt


def root_of(path: str) -> str:
    """The folder or raw file that a path names, or the folder in which its pattern begins."""
    parts = redact(absolute(path)).rstrip("/").split("/")
    plain = next((at for at, part in enumerate(parts) if _PATTERN.search(part)), len(parts))
    return "/".join(parts[:plain])


def _last_parts(root: str, count: int) -> str:
    return "/".join(root.split("/")[-count:]).lstrip("/") or "data"


def folder_name(path: str) -> str:
    """The name of the folder that a path names, or in which its pattern begins."""
    return _last_parts(root_of(path), 1)


def source_names(entries: Sequence[SourceConfig]) -> list[str]:
    """A source without a name takes as few of its path's last parts as set it apart."""
    shortest = [_MEGATRON_ENDING.sub("", _last_parts(root_of(entry.path), 1)) for entry in entries]
    names = [entry.name or name for entry, name in zip(entries, shortest, strict=True)]
    paths = [redact(absolute(entry.path)).rstrip("/") for entry in entries]
    for count in range(1, max((path.count("/") for path in paths), default=0) + 2):
        # What each name stands for. No part of a path sets apart the entries that all have that path.
        meanings = defaultdict[str, set[str | None]](set)
        for name, entry, path in zip(names, entries, paths, strict=True):
            meanings[name].add(None if entry.name else path)
        for at, entry in enumerate(entries):
            if len(meanings[names[at]]) > 1 and not entry.name:
                names[at] = _last_parts(paths[at], count)
    uses = Counter(names)
    return [
        name if uses[name] == 1 or entry.name else f"{name} ({at + 1})"
        for at, (name, entry) in enumerate(zip(names, entries, strict=True))
    ]


def may_be_one_path(name: str, other: str) -> bool:
    """Whether one path could have had both automatic names, as web/train has `train` and `web/train`."""
    shorter, longer = sorted((name, other), key=len)
    return f"/{longer}".endswith(f"/{shorter}")


def shard_labels(source: str, path: str, shards: Sequence[str]) -> list[str]:
    """Such as `web/shard-000017.tar`: the source's name, and each shard's own below the source's path."""
    root = root_of(path)
    folder, _, name = root.rpartition("/")
    is_beside = all(shard.rpartition("/")[0] == folder for shard in shards)  # a token file, or its prefix
    root = folder if is_shard_name(name) or is_beside else root
    return [f"{source}/{shard.removeprefix(root + '/').lstrip('/')}" for shard in shards]


def sample_id(shard: str, sample: int) -> str:
    """Such as `web/shard-000017.tar#123`: a shard's label, and a sample's number in it, from 0."""
    return f"{shard}#{sample}"


def split_sample_id(text: str) -> tuple[str, int] | None:
    """What `sample_id` was given, if the text has that form."""
    shard, mark, number = text.rpartition("#")
    return (shard, int(number)) if mark and number.isdecimal() and len(number) < 20 else None
