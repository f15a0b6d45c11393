"""From a config to its catalog. Loaders, data workers and commands all open their sources here."""

from collections.abc import Sequence

from streampack.catalog.catalog import Catalog, Source
from streampack.catalog.naming import shard_labels, source_names
from streampack.catalog.paths import open_paths
from streampack.catalog.prepared import Lease
from streampack.catalog.raw import Parallelism
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.formats.shard import Shard
from streampack.storage.files import open_storage
from streampack.storage.urls import redact


def open_sources(
    config: Config, parallelism: Parallelism | None = None, kept: Sequence[Lease] = ()
) -> Catalog:
    """Open every entry of `data.sources`, and pool neighbouring bare paths into one source.

    Raw files are prepared first. `kept` holds other shards to read in their place, one for each raw path.
    """
    configs = config.data.sources
    storage = open_storage(config.storage, [entry.path for entry in configs])
    paths = open_paths(config, storage, parallelism, kept)
    phases_name_sources = any(phase.weights is not None for phase in config.data.phases)
    entries: list[Source] = []
    for name, entry, path in zip(source_names(configs), configs, paths, strict=True):
        _refuse_repeats(path.shards, redact(entry.path))
        lease = path.prepared and path.prepared[1]
        path.prepared = lease and (name, lease)
        labels = shard_labels(
            name, lease.folder if lease else entry.path, [each.name for each in path.shards]
        )
        first = entries[-1].shards.stop if entries else 0
        may_pool = entry.is_bare and not phases_name_sources
        entries.append(Source(name, range(first, first + len(path.shards)), entry, tuple(labels), may_pool))
    # Bare paths ask for each sample once an epoch.
    bare = [path for path, entry in zip(paths, configs, strict=True) if entry.is_bare]
    _refuse_repeats([shard for path in bare for shard in path.shards], "data.sources")
    return Catalog(entries, paths, storage).pooled()


def _refuse_repeats(shards: list[Shard], name: str) -> None:
    seen: dict[str, str] = {}
    for shard in shards:
        if (first := seen.get(shard.url)) is not None:
            alias = "" if first == shard.name else f", once through a link as {shard.name}"
            raise ConfigError(
                f"{name} names shard {first} twice{alias}. To repeat data, give sources weights."
            )
        seen[shard.url] = shard.name
