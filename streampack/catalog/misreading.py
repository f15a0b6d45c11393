"""Finding a shard that would be trained without a mask or a border that it holds.

Data that is read in place is not read with `action_mask`, `tool_mask` or `env_mask`, and is not cut where its
positions restart. If that would train other tokens or join samples, a new run stops at its first batch. So it
does on a shard whose index was made without today's rules, if they would change it. A run that is resumed
from a state goes on as it began, with a warning, and so does the validation loader of a holdout.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

from streampack.base.waiting import in_threads
from streampack.formats.samples.masks import RESPONSE_MASK
from streampack.formats.samples.misreading import may_be_misread
from streampack.formats.samples.packed_rows import SEQ_LENGTHS
from streampack.formats.shard import OpenedPath
from streampack.formats.tar.index import IndexHeader, read_header
from streampack.formats.tar.index_columns import from_index
from streampack.formats.tar.indexer import index_shard
from streampack.formats.tar.misreading import field_of
from streampack.formats.tar.source import TarShard
from streampack.formats.tokens.source import VirtualShard
from streampack.storage.urls import split

_THREADS = 8
_COUNTS = {"samples", "tokens", "loss_tokens"}


def first_misreading(paths: Sequence[OpenedPath], is_left_out: Callable[[int], bool]) -> str:
    """Return the error's text for the first such shard of a catalog's paths, or an empty one."""
    return next(filter(None, _misreadings(paths, is_left_out)), "")


def _misreadings(paths: Sequence[OpenedPath], is_left_out: Callable[[int], bool]) -> Iterator[str]:
    first = 0
    for path in paths:
        shards = [shard for at, shard in enumerate(path.shards, first) if not is_left_out(at)]
        first += len(path.shards)
        for shard in shards:
            if isinstance(shard, VirtualShard) and shard.file.misreading:
                yield shard.file.misreading
        tars = [shard for shard in shards if isinstance(shard, TarShard)]
        yield from map(_unexcluded_without_ids, tars)
        files = set[str]().union(*path.fields.values())
        for _, in_folder in itertools.groupby(tars, lambda shard: split(shard.file.url)[0]):
            yield from _of_folder(list(in_folder), files, path)


def _unexcluded_without_ids(shard: TarShard) -> str:
    """`check_tokens` passes a shard with enough exclusions, but they may name other samples."""
    if not (count := shard.summary.untokenized):
        return ""
    lengths, _ = shard.lengths()
    if (count := count - int((lengths[list(shard.excluded)] == 0).sum())) <= 0:
        return ""
    return (
        f"Shard {shard.name} has {count} samples without token ids that are not excluded, and would be read "
        "as empty. Exclude them too, or tokenise the shards with `streampack write`."
    )


def _of_folder(shards: list[TarShard], files: set[str], path: OpenedPath) -> Iterator[str]:
    """Where a manifest's fields show that nothing is unread, the shards' indexes are not fetched."""
    is_written = "inputs" in shards[0].info  # by Streampack, so its fields are all that it has
    is_suspect = _names(files, may_be_misread) or _names(files, _is_unread_in_version_1)
    if is_written and not is_suspect and "json" not in files:
        return
    yield _of_tar(shards[0], is_first=True)
    is_suspect = is_suspect or (not is_written and _header(shards[0]).is_version_1)
    rest = [shard for shard in shards[1:] if is_suspect or shard.name in path.fields]
    for at in range(0, len(rest), _THREADS):
        some = rest[at : at + _THREADS]
        yield from in_threads(_of_tar, some, _THREADS) if some[0].is_remote else map(_of_tar, some)


def _names(files: Iterable[str], matches: Callable[[str], bool]) -> bool:
    return any(matches(field_of(file)) for file in files)


def _is_unread_in_version_1(name: str) -> bool:
    return name in (RESPONSE_MASK, SEQ_LENGTHS)


def _header(shard: TarShard) -> IndexHeader:
    return from_index(shard.file, shard.storage, lambda index: index.header)


def _needs_indexing_again(header: IndexHeader, is_first: bool) -> bool:
    """Whether an index that does not say may hide something. A folder's first shard stands for its JSON."""
    if header.misreading is not None:
        return False
    if header.is_version_1 and (header.ids_field is None or _names(header.fields, _is_unread_in_version_1)):
        return True
    has_mask = header.mask_field is not None
    is_suspect = _names(header.fields, lambda name: may_be_misread(name, has_mask=has_mask))
    return is_suspect or (is_first and "json" in header.names)


def _of_tar(shard: TarShard, is_first: bool = False) -> str:
    header = old = _header(shard)
    if _needs_indexing_again(old, is_first):
        header = _indexed_again(shard, old)
        is_same_shard = header.summary.digest == old.summary.digest  # damage is for the reader to judge
        if is_same_shard and header.summary.model_dump(include=_COUNTS) != old.summary.model_dump(
            include=_COUNTS
        ):
            return (
                f"Shard {shard.name} was indexed by an earlier release, which left padding in the sequence "
                f"and took no notice of {RESPONSE_MASK} or {SEQ_LENGTHS}. Before a new run, run `streampack "
                f"index {split(shard.name)[0] or '.'}`. States that were saved until then will not fit it."
            )
    return f"Shard {shard.name} cannot be read as it is: {header.misreading}." if header.misreading else ""


def _indexed_again(shard: TarShard, old: IndexHeader) -> IndexHeader:
    """Return the header that today's index would have. The node's cache keeps that index."""

    def write(file: BinaryIO) -> None:
        file.write(index_shard(shard.file.url, shard.storage, old.field_map, old.fields))

    with os.fdopen(shard.storage.cache.open(f"{shard.file.entry.index_digest}-again", write), "rb") as file:
        file.seek(0)
        return read_header(file.read())[0]
