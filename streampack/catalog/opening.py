"""From a config to its catalog. Loaders, data workers and commands all open their sources here."""

from collections.abc import Sequence
from fractions import Fraction

from streampack.catalog.catalog import Catalog, Source
from streampack.catalog.naming import shard_labels, source_names
from streampack.catalog.paths import open_paths
from streampack.catalog.prepared import Lease
from streampack.catalog.raw import Workforce
from streampack.config.schema import Config, SourceConfig
from streampack.errors import ConfigError
from streampack.formats.shard import Shard
from streampack.storage.files import open_storage
from streampack.storage.urls import redact


def open_sources(config: Config, workforce: Workforce | None = None, kept: Sequence[Lease] = ()) -> Catalog:
    """Under plan 1, paths without weights make one source together, whose shards interleave.

    Raw files are prepared first. `kept` holds other shards to read in their place, one for each raw path.
    """
    entries = config.data.sources
    storage = open_storage(config.storage, [entry.path for entry in entries])
    paths = open_paths(config, storage, workforce, kept)
    leases = [path.prepared and path.prepared[1] for path in paths]
    names = source_names(entries)
    labels = [
        shard_labels(name, lease.folder if lease else entry.path, [shard.name for shard in path.shards])
        for name, entry, lease, path in zip(names, entries, leases, paths, strict=True)
    ]
    is_pooled = config.plan_version == 1 and all(entry.weight is None for entry in entries)
    sources: list[Source] = []
    for group in [list(range(len(entries)))] if is_pooled else [[at] for at in range(len(entries))]:
        shards = [shard for at in group for shard in paths[at].shards]
        shown = ", ".join(redact(entries[at].path) for at in group)
        _refuse_repeats(shards, shown)
        first, weight = sources[-1].shards.stop if sources else 0, entries[group[0]].weight
        sources.append(
            Source(
                shown if config.plan_version == 1 else names[group[0]],
                range(first, first + len(shards)),
                None if weight is None else Fraction(str(weight)),
                tuple(label for at in group for label in labels[at]),
            )
        )
    if config.plan_version > 1:
        for name, path in zip(names, paths, strict=True):
            path.prepared = path.prepared and (name, path.prepared[1])
        # Paths alone ask for each sample once an epoch.
        plain = [
            path for path, entry in zip(paths, entries, strict=True) if entry == SourceConfig(path=entry.path)
        ]
        _refuse_repeats([shard for path in plain for shard in path.shards], "data.sources")
    return Catalog(sources, paths, storage)


def _refuse_repeats(shards: list[Shard], name: str) -> None:
    seen: dict[str, str] = {}
    for shard in shards:
        if (first := seen.get(shard.url)) is not None:
            alias = "" if first == shard.name else f", once through a link as {shard.name}"
            raise ConfigError(
                f"{name} names shard {first} twice{alias}. To repeat data, give sources weights."
            )
        seen[shard.url] = shard.name
