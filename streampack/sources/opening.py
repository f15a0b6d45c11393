"""From a config to its catalog. Loaders, data workers and commands all open their sources here."""

from fractions import Fraction

from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.sources.catalog import Catalog, Source
from streampack.sources.shard import OpenedPath, Shard, SourceFormat
from streampack.sources.webdataset import WebDatasetFormat
from streampack.storage.files import open_storage
from streampack.storage.urls import redact

# They are asked in this order. WebDataset takes every path, so it comes last.
FORMATS: list[type[SourceFormat]] = [WebDatasetFormat]


def open_sources(config: Config) -> Catalog:
    """Paths without weights make one source together: their shards interleave, each sample once."""
    storage, entries = open_storage(config.storage), config.data.sources
    formats = [kind(config.data, storage) for kind in FORMATS]
    is_blend = any(entry.weight is not None for entry in entries)
    sources: list[Source] = []
    paths: list[OpenedPath] = []
    for group in [[entry] for entry in entries] if is_blend else [list(entries)]:
        opened = [_open_path(entry.path, formats) for entry in group]
        shards = [shard for path in opened for shard in path.shards]
        name = ", ".join(redact(entry.path) for entry in group)
        _refuse_repeats(shards, name)
        first = sources[-1].shards.stop if sources else 0
        weight = Fraction(str(group[0].weight)) if is_blend else None
        sources.append(Source(name, range(first, first + len(shards)), weight))
        paths += opened
    return Catalog(sources, paths, storage)


def _open_path(path: str, formats: list[SourceFormat]) -> OpenedPath:
    return next(opened for each in formats if (opened := each.open(path)) is not None)


def _refuse_repeats(shards: list[Shard], name: str) -> None:
    seen = set()
    for shard in shards:
        if shard.url in seen:
            raise ConfigError(f"{name} names shard {shard.name} twice. To repeat data, give sources weights.")
        seen.add(shard.url)
