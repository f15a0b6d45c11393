"""What is being inspected: a config or a bare dataset, opened even where a loader would refuse it."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from streampack.batch.micro.spec import MicroBatchSpec
from streampack.catalog.catalog import Catalog
from streampack.catalog.opening import open_sources
from streampack.config.load import ConfigLike, load_config
from streampack.config.schema import MAX_WIDTH, Config
from streampack.errors import ConfigError, ShardError, StateError
from streampack.formats.manifest import MANIFEST_NAME
from streampack.formats.tar.names import is_shard_name
from streampack.formats.tokens.names import data_behind
from streampack.loader.feed.feed import DataFacts
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.loader.feed.state import shards_named_by
from streampack.plan.cursor import Cursor
from streampack.plan.opened import check_packer
from streampack.plan.overlong import refuse_overlong
from streampack.plan.phases import asked_of
from streampack.plan.pieces import PieceTable
from streampack.plan.planner import Planner
from streampack.plan.steps import RankLayout
from streampack.plan.stream import MixedStream
from streampack.report.notes import noting
from streampack.report.resuming import Checkpoint, go_on_from, load_state
from streampack.storage.urls import absolute, is_local, redact, split

_WIDTH_KEY = "packing.max_input_seq_length"
_RAW_ENDINGS = (".jsonl", ".parquet", ".csv", ".tsv", ".txt")


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    config: Config  # with a policy in place of an `overlong: error` that would refuse the data
    table: PieceTable  # at the narrowest width
    deal: RankLayout
    width: int | None  # the narrowest
    policy: str  # the user's own `packing.overlong`
    stream: MixedStream | None  # None without a width, and for data that cannot be packed
    refusal: str | None  # of over-long samples
    problems: list[str]  # why else a loader would not start
    warnings: list[str]  # that a loader would give
    checkpoint: Checkpoint | None = None

    @property
    def catalog(self) -> Catalog:
        return self.table.catalog

    @property
    def longest_fitting(self) -> int | None:
        """None if a sample's length does not tell whether it fits, as for a group that shares its prefix."""
        return None if self.config.packing.share_prefix and self.catalog.has_groups else self.width

    @property
    def start(self) -> Cursor:
        """Where steps count from."""
        return Cursor(self.checkpoint.epoch, self.checkpoint.position) if self.checkpoint else Cursor(0, 0)

    def require_stream(self, option: str) -> MixedStream:
        if self.stream is None:
            reason = " ".join(self.problems) or "Name the training run's config, or give --width."
            raise ConfigError(f"{option} needs the settings and the data that training used. {reason}")
        return self.stream

    @functools.cached_property
    def _common_folder(self) -> str:
        names = [shard.name for shard in self.catalog.shards]
        folder = names[0].rpartition("/")[0]
        while folder and not all(name.startswith(folder + "/") for name in names):
            folder = folder.rpartition("/")[0]
        return folder + "/" if folder and not folder.endswith(":/") else ""

    def shard_name(self, shard: int) -> str:
        """Without the folder that all shards lie in."""
        return self.catalog.shards[shard].name.removeprefix(self._common_folder)


def _is_config(target: str) -> bool:
    if is_local(target) and os.path.exists(path := absolute(target)):
        name = os.path.basename(path)
        return os.path.isfile(path) and not is_shard_name(name) and not data_behind(name)
    return redact(target).lower().endswith((".yaml", ".yml", ".json"))


def _read_settings(target: ConfigLike, overrides: list[str]) -> tuple[Config, bool]:
    """The config, and whether the user has given it a width."""
    if not isinstance(target, str):
        return load_config(target, overrides), True
    if split(target)[1] == MANIFEST_NAME:
        raise ConfigError(f"{redact(target)} is a dataset's manifest. Name the folder that holds it.")
    is_raw = redact(target).lower().endswith(_RAW_ENDINGS) and not os.path.isdir(target)
    if is_raw and not any(override.lstrip("+ ").startswith("prepare") for override in overrides):
        raise ConfigError(
            f"{redact(target)} is no config or shard. Run `streampack write` on it first, or add "
            "prepare.tokenizer=NAME."
        )
    if is_raw or not _is_config(target):
        keys = [override.partition("=")[0].strip().lstrip("+") for override in overrides]
        if _WIDTH_KEY not in keys and any(key.startswith("packing") for key in keys):
            raise ConfigError("Settings under packing need a pack width. Add one, as in --width 4096.")
        base = {"data": {"sources": target}, "packing": {"max_input_seq_length": MAX_WIDTH}}
        return load_config(base, overrides), _WIDTH_KEY in keys
    if not is_local(target):
        raise ConfigError(f"{redact(target)} is a URL, and a config is a local file. Download it first.")
    config = load_config(target.removeprefix("file://"), overrides)
    if not config.data.sources:
        raise ConfigError(
            f"{target} names only data workers, and inspecting needs the indexes. Add data.sources=DIR."
        )
    return config, True


def _overlong_refusal(config: Config, catalog: Catalog) -> str | None:
    """A loader counts all over-long samples before it refuses them. Here the first one is enough."""
    may_have_one = catalog.has_groups or catalog.totals.max_length > min(config.widths)
    if config.packing.overlong != "error" or not may_have_one:
        return None
    widest, names = PieceTable(catalog, config), [source.name for source in catalog.sources]
    for phase, width in enumerate(config.widths):
        table, asked = widest.at(width), asked_of(config, names, phase)
        read = (
            at for number, source in enumerate(catalog.sources) if any(asked[number]) for at in source.shards
        )
        if any(table.overlong_in([shard]).samples for shard in read):
            return str(refuse_overlong(table.config, "Some samples are"))
    return None


def _open(name: str, config: Config, catalog: Catalog, deal: RankLayout, has_width: bool) -> Subject:
    policy, stream, problems, warnings = config.packing.overlong, None, list[str](), list[str]()
    with noting(warnings):
        if refusal := _overlong_refusal(config, catalog) if has_width else None:
            config = config.with_packing(overlong="truncate" if catalog.has_groups else "split")
        try:
            if has_width:
                stream = MixedStream(Planner(config, catalog))
                Schedule(stream, deal, micro_batch_spec(config))
        except (ConfigError, ShardError) as error:
            problems.append(str(error))
        table = (stream.plan.pieces if stream else PieceTable(catalog, config)).at(min(config.widths))
    try:
        if not has_width:
            catalog.require_tokens(table.selection.is_left_out)
    except ShardError as error:
        problems.append(str(error))
    width = table.width if has_width else None
    return Subject(name, config, table, deal, width, policy, stream, refusal, problems, warnings)


def _resumed(subject: Subject, config: Config, file: str, state: Any) -> Subject:
    stream = subject.require_stream("--state")
    if kept := shards_named_by(state, DataFacts.of(stream.plan), subject.catalog.prepared):
        subject = _open(subject.name, config, open_sources(config, kept=kept), subject.deal, True)
        stream = subject.require_stream("--state")
    shape = Schedule(stream, subject.deal, MicroBatchSpec()).shape
    with noting(subject.warnings):
        stream, checkpoint = go_on_from(stream, shape, file, state)
    return dataclasses.replace(subject, stream=stream, checkpoint=checkpoint)


def open_subject(
    target: ConfigLike,
    overrides: Sequence[str] = (),
    width: int | None = None,
    world_size: int = 1,
    state: Path | None = None,
) -> Subject:
    """Wrong settings and missing data raise. What else would stop a loader is kept in `problems`."""
    if not target:
        raise ConfigError("Name a config file or a folder of shards.")
    config, has_width = _read_settings(target, [*overrides, *([f"{_WIDTH_KEY}={width}"] if width else [])])
    check_packer(config)
    deal, saved = RankLayout.of(config, 0, world_size), state and load_state(state)
    name = redact(target) if isinstance(target, str) else "config"
    subject = _open(name, config, open_sources(config), deal, has_width)
    if not saved:
        return subject
    try:
        return _resumed(subject, config, *saved)
    except StateError as error:
        raise StateError(f"{saved[0]}: {error}") from None
