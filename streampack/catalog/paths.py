"""From each entry of `data.sources` to its shards."""

from collections.abc import Sequence

from streampack.catalog.prepared import Lease
from streampack.catalog.raw import Workforce, is_raw, needs_section, prepare_source
from streampack.config.schema import Config, DataConfig, SourceConfig
from streampack.errors import ConfigError, ShardError
from streampack.formats.locate import NoShardsError
from streampack.formats.shard import OpenedPath, SourceFormat
from streampack.formats.tar.source import WebDatasetFormat
from streampack.formats.tokens.arrow import NoTokenColumnError
from streampack.formats.tokens.documents import UndescribedFileError
from streampack.formats.tokens.finding import all_token_files, tokens_or_shards
from streampack.formats.tokens.source import VirtualShard, open_token_files
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, redact

# They are asked in this order. WebDataset takes every path, so it comes last.
FORMATS: list[type[SourceFormat]] = [WebDatasetFormat]


def open_paths(
    config: Config, storage: Storage, workforce: Workforce | None, kept: Sequence[Lease]
) -> list[OpenedPath]:
    """Raw files are prepared first. `kept` holds other shards to read instead, one for each raw path."""
    entries = config.data.sources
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
    return paths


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
