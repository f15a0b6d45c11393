"""Whether the sources that a trainer names are those that its data worker serves.

The trainer may not be able to see them, and must not have to tokenise or index them to find out. So each side
makes a cheap sketch of each source: digests of its path, of its `prepare` options and of its local files.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel
from xxhash import xxh3_128

from streampack.catalog.raw_options import prepare_options
from streampack.config.schema import Config, SourceConfig
from streampack.errors import StreampackError
from streampack.formats.listing import Kind, Listing
from streampack.formats.resolve import Resolver
from streampack.plan.settings import digest
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, is_local, redact

T = TypeVar("T")

# So much is read of all sources together. Of more, evenly spread files and blocks stand for the rest.
_MOST_FILES, _MOST_BYTES, _BLOCK_BYTES = 1024, 128 << 20, 64 << 10
# These name files, which may lie elsewhere on each machine, and so are compared by their last parts.
_PATH_OPTIONS = ("tokenizer", "processor", "chat_template")
_UNCOMPARED_OPTIONS = ("picture_root", "shapes")


class FileChoice(BaseModel):
    """What decides which of a path's files are read. A trainer may leave it to the worker."""

    split: str | None
    prefers_records: bool


class SourceSketch(BaseModel):
    paths: list[str]  # the digests of the path as it is written, and of its absolute form
    options: dict[str, str]  # the digest of each option of `prepare`, if there is that section
    choice: FileChoice
    files: str | None  # None unless they are on this machine


def sketch_sources(config: Config) -> list[SourceSketch]:
    """Return a worker's sketches."""
    sketches = []
    for source in config.data.sources:
        options = prepare_options(source, config)
        split = (options and options.split) or config.data.stored_split
        choice = FileChoice(split=split, prefers_records=options is not None)
        sketches.append(
            SourceSketch(
                paths=_path_digests(source.path),
                options=_option_digests(dict(options or ())),
                choice=choice,
                files=_files_digest(source, config, choice),
            )
        )
    return sketches


def difference(config: Config, served: Sequence[SourceSketch]) -> str | None:
    """Return why a trainer's sources cannot be taken for a worker's, or None if they can."""
    for source, sketch in zip(config.data.sources, served, strict=False):  # the worker compares their number
        name, options = redact(source.path), prepare_options(source, config)
        files = sketch.files and _files_digest(source, config, sketch.choice)
        if files and files != sketch.files:
            return f"The files of {name} are not those that the data worker opened at its start."
        if not files and set(_path_digests(source.path)).isdisjoint(sketch.paths):
            return f"The data worker reads another path than {name}, and their files cannot be compared here."
        named = {key: getattr(options, key) for key in options.model_fields_set} if options else {}
        for key, value in _option_digests(named).items():
            if sketch.options.get(key, value) != value:
                return f"The data worker prepares {name} with another value of prepare.{key}."
    return None


def _path_digests(path: str) -> list[str]:
    written = os.path.normpath(path) if is_local(path) else absolute(path)
    return [digest(redact(each), 32) for each in (written, absolute(path))]


def _option_digests(options: dict[str, Any]) -> dict[str, str]:
    digests = {}
    for key, value in options.items():
        if key in _PATH_OPTIONS and value is not None:
            if isinstance(value, str | os.PathLike):  # an object has no name to compare
                digests[key] = digest(os.path.basename(redact(os.fspath(value)).rstrip("/")))
        elif key not in _UNCOMPARED_OPTIONS:
            digests[key] = digest(repr(sorted(value.items()) if isinstance(value, dict) else value))
    return digests


def _files_digest(source: SourceConfig, config: Config, choice: FileChoice) -> str | None:
    if source.dataset is not None or not is_local(source.path):
        return None
    sources, storage = len(config.data.sources), Storage(cache_dir=config.storage.cache_dir)
    resolver = Resolver(
        storage, split=choice.split, prefers_records=choice.prefers_records, leave_out=storage.cache_dir
    )
    try:
        paths = [path for listing in resolver.resolve(source.path) for path in _files_in(listing)]
        chosen = list(_spread(paths, _MOST_FILES // sources))
        if not paths or not all(map(os.path.isfile, chosen)):
            return None
        most_bytes = _MOST_BYTES // sources // len(chosen)
        return digest([len(paths), [_file_digest(path, most_bytes) for path in chosen]], 32)
    except (StreampackError, OSError):
        return None


def _files_in(listing: Listing) -> list[str]:
    if listing.kind is Kind.SHARDS:
        return [shard.url for shard in listing.shards]
    if listing.kind is Kind.TOKENS:
        return list(listing.token_files.values())
    return sorted(listing.record_files())


def _file_digest(path: str, most_bytes: int) -> str:
    size = os.path.getsize(path)
    hasher = xxh3_128(b"%d " % size)
    with open(path, "rb", buffering=0) as file:
        for start in _spread(range(0, size, _BLOCK_BYTES), most_bytes // _BLOCK_BYTES):
            hasher.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return hasher.hexdigest()


def _spread(items: Sequence[T], most: int) -> Iterator[T]:
    """Yield all the items, or `most` of them at even distances, from the first to the last."""
    count = min(len(items), max(most, 2))
    return (items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count))
