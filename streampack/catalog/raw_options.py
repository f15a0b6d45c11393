"""Whether a source is raw data, and the options under which it is prepared."""

import os
from collections.abc import Mapping, Sequence

from streampack.catalog.recipe import RELEASED_OPTIONS
from streampack.config.prepare import PROCESSOR_OPTIONS, PrepareConfig
from streampack.config.schema import Config, SourceConfig
from streampack.errors import ConfigError
from streampack.formats.listing import Kind, Listing, ShardLocation
from streampack.formats.samples.tokens import files_for
from streampack.records.shapes.recognise import ShapeReader
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, redact
from streampack.write.inputs.files import Input
from streampack.write.inputs.formats import InputReader, holds_other_records

_UNSHUFFLED_BYTES = 256 << 20  # of a source's files


def prepare_options(source: SourceConfig, config: Config) -> PrepareConfig | None:
    """Return the config's `prepare` section with the source's keys over it, or None if neither has one."""
    if source.prepare is None:
        return config.prepare
    overrides = {name: getattr(source.prepare, name) for name in source.prepare.model_fields_set}
    if overrides.get("processor") is not None:  # each takes the place of the other
        overrides.setdefault("tokenizer", None)
    elif overrides.get("tokenizer") is not None:
        overrides = {name: PrepareConfig.model_fields[name].default for name in PROCESSOR_OPTIONS} | overrides
    return (config.prepare or PrepareConfig()).model_copy(update=overrides)


def needs_preparing(
    source: SourceConfig,
    listings: Sequence[Listing],
    options: PrepareConfig,
    field_map: Mapping[str, str],
    storage: Storage,
) -> bool:
    """Whether files that are named like shards or token files are raw data all the same."""
    first = listings[0]
    if first.kind is Kind.SHARDS:
        return source.prepare is not None or not _has_token_ids(first.shards[0], field_map, storage)
    if first.kind is Kind.TOKENS:
        url = next(iter(first.token_files.values()))
        is_pipe = is_local(url) and os.path.exists(url) and not os.path.isfile(url)
        if options.format is not None or is_pipe or holds_other_records(Input(url), storage):
            return True
    if source.prepare is not None:
        raise ConfigError(
            f"{redact(source.path)} is read in place, so the source's own prepare section has no effect. "
            "Remove it, or convert the files with `streampack write`."
        )
    return False


def _has_token_ids(shard: ShardLocation, field_map: Mapping[str, str], storage: Storage) -> bool:
    """Go by the shard's manifest, or else by its first sample."""
    if (manifest := shard.folder.manifest) is not None and manifest.tokens > 0:
        return True
    wanted = {file.removesuffix(".npy") for file in files_for("input_ids", field_map)}
    reader = InputReader(storage, PrepareConfig(), ShapeReader(PrepareConfig()), [])
    record = next(reader.read(Input(shard.url)), None)
    return record is None or not wanted.isdisjoint(name.lower().removesuffix(".npy") for name in record.value)


def is_shuffled(options: PrepareConfig, size: int, shuffles: bool) -> bool:
    """Whether files of this size are shuffled as they are prepared. `shuffles` is `data.shuffle`."""
    if options.shuffle is not None:
        return options.shuffle
    return shuffles and size > _UNSHUFFLED_BYTES  # the planner shuffles smaller sources in full


def ways_to_prepare(options: PrepareConfig, size: int, shuffles: bool) -> list[PrepareConfig]:
    """Return the options for a new run, and then others that a run with this config may have begun with."""
    usual = is_shuffled(options, size, shuffles)
    orders = [usual, not usual] if options.shuffle is None else [usual]
    unset = {
        key for key in RELEASED_OPTIONS if getattr(options, key) == PrepareConfig.model_fields[key].default
    }
    # A run that lost tools cannot even open its source until the user has allowed that.
    released = {key: RELEASED_OPTIONS[key] for key in unset | {"allow_dropping"}}
    return [
        options.model_copy(update=update) for update in (*({"shuffle": each} for each in orders), released)
    ]


def needs_section(path: str) -> ConfigError:
    return ConfigError(
        f"{redact(path)} is raw data and no shards. To tokenise it at first use, add to the config:\n"
        "  prepare:\n    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # your model's\n"
        "For records that are token ids already, `prepare: {}` will do."
    )
