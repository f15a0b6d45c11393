"""From a config to its catalog. Loaders, data workers and commands all open their sources here."""

from collections.abc import Sequence
from fractions import Fraction

from streampack.catalog.catalog import Catalog, Source
from streampack.catalog.naming import shard_labels, source_names
from streampack.catalog.prepared import Lease
from streampack.catalog.raw import Workforce, is_raw, needs_section, prepare_source
from streampack.config.schema import Config, DataConfig, SourceConfig
from streampack.errors import ConfigError, ShardError
from streampack.formats.locate import NoShardsError
from streampack.formats.shard import OpenedPath, Shard, SourceFormat
from streampack.formats.tar.source import WebDatasetFormat
from streampack.formats.tokens.arrow import NoTokenColumnError
from streampack.formats.tokens.documents import UndescribedFileError
from streampack.formats.tokens.finding import all_token_files, tokens_or_shards
from streampack.formats.tokens.source import VirtualShard, open_token_files
from streampack.storage.files import Storage, open_storage
from streampack.storage.urls import is_local, redact

# They are asked in this order. WebDataset takes every path, so it comes last.
FORMATS: list[type[SourceFormat]] = [WebDatasetFormat]


def open_sources(config: Config, workforce: Workforce | None = None, kept: Sequence[Lease] = ()) -> Catalog:
    """Under plan 1, paths without weights make one source together, whose shards interleave.

    Raw files are prepared first. `kept` holds other shards to read in their place, one for each raw path.
    """
    entries = config.data.sources
    storage = open_storage(config.storage, [entry.path for entry in entries])
    data = config.data.model_copy(update={"split": config.data.stored_split})
    formats = [kind(data, storage) for kind in FORMATS]
    leases = [prepare_source(entry, config, storage, workforce or Workforce()) for entry in entries]
    if kept:
        others = iter(kept)
        leases = [lease and next(others) for lease in leases]
    paths = [
        _open_prepared(lease, entry.path, storage) if lease else _open_path(entry, data, formats, storage)
        for entry, lease in zip(entries, leases, strict=True)
    ]
    for entry, path in zip(entries, paths, strict=True):
        _refuse_unused_keys(entry, path)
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


def _open_prepared(lease: Lease, path: str, storage: Storage) -> OpenedPath:
    """`data.fields` and `data.split` speak of the user's files, and messages name those too."""
    opened = WebDatasetFormat(DataConfig(), storage).open(lease.folder)
    opened.tokenizers = {redact(path): info for info in opened.tokenizers.values()}
    opened.processors = {redact(path): info for info in opened.processors.values()}
    opened.prepared = redact(path), lease
    return opened


def _open_path(
    entry: SourceConfig, data: DataConfig, formats: list[SourceFormat], storage: Storage
) -> OpenedPath:
    path = entry.path
    try:
        return tokens_or_shards(
            path,
            lambda: open_token_files(entry, data, storage),
            lambda: next(opened for each in formats if (opened := each.open(path)) is not None),
        )
    except UndescribedFileError:
        if is_raw(path, storage):
            raise needs_section(path) from None
        raise
    except ShardError as error:
        if isinstance(error, NoTokenColumnError) and not data.fields:
            raise needs_section(path) from None
        may_be_raw = is_local(path) or isinstance(error, NoShardsError)  # damage costs no further request
        if may_be_raw and is_raw(path, storage) and not all_token_files(path, storage):
            raise needs_section(path) from None
        raise


def _refuse_unused_keys(entry: SourceConfig, path: OpenedPath) -> None:
    keys = [key for key in ("dtype", "eos_token_id", "vocab_size") if getattr(entry, key) is not None]
    if keys and not any(isinstance(shard, VirtualShard) for shard in path.shards):
        raise ConfigError(
            f"The source {redact(entry.path)} has {keys[0]}, which is only for token files that are read in "
            "place. Remove the key."
        )


def _refuse_repeats(shards: list[Shard], name: str) -> None:
    seen: dict[str, str] = {}
    for shard in shards:
        if (first := seen.get(shard.url)) is not None:
            alias = "" if first == shard.name else f", once through a link as {shard.name}"
            raise ConfigError(
                f"{name} names shard {first} twice{alias}. To repeat data, give sources weights."
            )
        seen[shard.url] = shard.name
