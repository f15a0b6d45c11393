"""What is inspected: a config or bare shards, and perhaps a state. It opens even what a loader refuses."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from streampack.base.parallel import Parallelism
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.catalog.catalog import Catalog
from streampack.catalog.opening import open_sources
from streampack.config.load import ConfigLike, load_config
from streampack.config.schema import MAX_WIDTH, Config
from streampack.errors import ConfigError, ShardError, StateError, StreampackWarning
from streampack.formats.manifest import MANIFEST_NAME
from streampack.formats.names import data_behind, is_shard_name
from streampack.loader.feed.feed import DataFacts
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.loader.feed.state import STATE_FILE, last_division, restore
from streampack.plan.changes import carried_over
from streampack.plan.course import Course
from streampack.plan.old_states import PlanOneRun, convert
from streampack.plan.overlong import refuse_overlong
from streampack.plan.phases import amounts_of
from streampack.plan.pieces import PieceTable
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.segment_packing import check_packer
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream
from streampack.storage.urls import absolute, is_local, redact, split

_WIDTH_KEY = "packing.max_input_seq_length"
_RAW_ENDINGS = (".jsonl", ".parquet", ".csv", ".tsv", ".txt")
_MAX_STATE_BYTES = 64 << 20
_STATE_FIX = (
    f"Name a file with `json.dumps(loader.state_dict())`, or a checkpoint folder with a {STATE_FILE}."
)


@contextlib.contextmanager
def warnings_as_notes(notes: list[str]) -> Iterator[None]:
    """Adds each different `UserWarning` to the notes, instead of printing it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        if warning.category not in (UserWarning, StreampackWarning):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        elif str(warning.message) not in notes:
            notes.append(str(warning.message))


@dataclasses.dataclass(frozen=True)
class ConsumedSource:
    name: str
    tokens: int
    passes: float
    retired: bool  # it has left the config


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A loader's saved state, from which a report counts."""

    file: str
    epoch: int
    position: int  # the packs of that epoch that have been consumed
    changes: list[str]
    sources: list[ConsumedSource]
    next_step: int  # as its trainer numbers them


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    config: Config  # with a policy in place of an `overlong: error` that would refuse the data
    table: PieceTable  # at the narrowest width
    layout: RankLayout
    width: int | None  # the narrowest
    overlong_policy: str  # the user's own `packing.overlong`
    stream: PackStream | None  # None without a width, and for data that cannot be packed
    overlong_refusal: str | None  # what a loader would say of over-long samples
    problems: list[str]  # why else a loader would not start
    warnings: list[str]  # that a loader would give
    checkpoint: Checkpoint | None = None
    course: Course | None = None  # up to the checkpoint
    earlier: Sequence[ConfigLike] = ()  # configs that the run had before

    @property
    def catalog(self) -> Catalog:
        return self.table.catalog

    @property
    def max_fitting_length(self) -> int | None:
        """The longest sample that fits. None if its length does not tell, as where groups share a prefix."""
        return None if self.config.packing.share_prefix and self.catalog.has_groups else self.width

    @property
    def start(self) -> Cursor:
        """The place that steps count from."""
        return Cursor(self.checkpoint.epoch, self.checkpoint.position) if self.checkpoint else Cursor(0, 0)

    def counting_from(self, cursor: Cursor) -> "Target":
        """Returns the target whose step 0 is the batch at the cursor."""
        course = Course(self.course.entries[-1:] if self.course else ())  # it says how packs are dealt
        return dataclasses.replace(self, checkpoint=Checkpoint("", *cursor, [], [], 0), course=course)

    def require_stream(self, option: str) -> PackStream:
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
        """Returns a shard's name without the folder that all shards lie in."""
        return self.catalog.shards[shard].name.removeprefix(self._common_folder)


def with_real_shards(table: PieceTable, numbers: Iterable[int]) -> PieceTable:
    """Returns a table in which these shards have samples: those that stand for lazy units are tokenised."""
    if not table.catalog.lazy:
        return table
    catalog = copy.copy(table.catalog)
    catalog.shards = list(catalog.shards)
    wanted = {number for number in numbers if not table.selection.is_left_out(number)}
    for entry in catalog.entries:
        if not entry.lazy:
            continue
        for number in sorted(wanted.intersection(entry.shards)):
            for shard in entry.lazy.shards_of(number - entry.shards.start):
                table.selection.excluded_from(number, shard.summary.samples)  # which refuses a wrong id
                catalog.shards[number] = shard
    return PieceTable(catalog, table.config)


def require_totals(catalog: Catalog, subject: str) -> None:
    if catalog.lazy:
        raise ConfigError(
            f"{subject} needs all of the data tokenised, but {catalog.lazy[0].name} has prepare.lazy: true. "
            "Use --step, --show, or --key with a sample id. Or add prepare.lazy=false, which tokenises all "
            "of it now, and gives the same samples in another order."
        )


def _is_config(path: str) -> bool:
    if is_local(path) and os.path.exists(file := absolute(path)):
        name = os.path.basename(file)
        return os.path.isfile(file) and not is_shard_name(name) and not data_behind(name)
    return redact(path).lower().endswith((".yaml", ".yml", ".json"))


def _config_for_path(path: str, overrides: list[str]) -> tuple[Config, bool]:
    """Returns the config, and whether the user has given it a width."""
    if split(path)[1] == MANIFEST_NAME:
        raise ConfigError(f"{redact(path)} is a dataset's manifest. Name the folder that holds it.")
    is_raw = redact(path).lower().endswith(_RAW_ENDINGS) and not os.path.isdir(path)
    if is_raw and not any(override.lstrip("+ ").startswith("prepare") for override in overrides):
        raise ConfigError(
            f"{redact(path)} is no config or shard. Run `streampack write` on it first, or add "
            "prepare.tokenizer=NAME."
        )
    if is_raw or not _is_config(path):
        keys = [override.partition("=")[0].strip().lstrip("+") for override in overrides]
        if _WIDTH_KEY not in keys and any(key.startswith("packing") for key in keys):
            raise ConfigError("Settings under packing need a pack width. Add one, as in --width 4096.")
        base = {"data": {"sources": path}, "packing": {"max_input_seq_length": MAX_WIDTH}}
        return load_config(base, overrides), _WIDTH_KEY in keys
    if not is_local(path):
        raise ConfigError(f"{redact(path)} is a URL, and a config is a local file. Download it first.")
    config = load_config(path.removeprefix("file://"), overrides)
    if not config.data.sources:
        raise ConfigError(
            f"{path} names only data workers, and inspecting needs the indexes. Add data.sources=DIR."
        )
    return config, True


def _overlong_refusal(config: Config, catalog: Catalog) -> str | None:
    """Returns a loader's refusal of over-long samples. A loader counts them all, but here one is enough."""
    may_have_one = catalog.has_groups or catalog.totals.max_length > min(config.widths)
    if config.packing.overlong != "error" or not may_have_one:
        return None
    widest = PieceTable(catalog, config)
    for phase, width in enumerate(config.widths):
        table, amounts = widest.at(width), amounts_of(config, catalog.sources, phase)
        used = (source for source, amount in zip(catalog.sources, amounts, strict=True) if any(amount))
        if any(table.overlong_in([shard]).samples for source in used for shard in source.shards):
            return str(refuse_overlong(table.config, "Some samples are"))
    return None


def _start_up(name: str, config: Config, catalog: Catalog, layout: RankLayout, has_width: bool) -> Target:
    """Goes as far as a loader would at start-up, and keeps what would stop it or make it warn."""
    policy, stream, problems, notes = config.packing.overlong, None, list[str](), list[str]()
    with warnings_as_notes(notes):
        if refusal := _overlong_refusal(config, catalog) if has_width else None:
            config = config.with_packing(overlong="truncate" if catalog.has_groups else "split")
        try:
            if has_width:
                stream = PackStream(Planner(config, catalog), batch_size=layout.global_batch_size)
                Schedule(stream, layout, micro_batch_spec(config))
        except (ConfigError, ShardError) as error:
            problems.append(str(error))
        table = (stream.planner.pieces if stream else PieceTable(catalog, config)).at(min(config.widths))
    if not has_width:
        try:
            catalog.require_tokens(table.selection.is_left_out)
        except ShardError as error:
            problems.append(str(error))
    width = table.width if has_width else None
    return Target(name, config, table, layout, width, policy, stream, refusal, problems, notes)


def _load_state(path: Path) -> tuple[str, Any]:
    """Returns the file that a path means, and its JSON."""
    file = path / STATE_FILE if path.is_dir() else path
    try:
        with file.open("rb") as opened:
            return str(file), json.loads(opened.read(_MAX_STATE_BYTES))
    except OSError as error:
        raise StateError(f"Cannot read the state {file}: {error.strerror}. {_STATE_FIX}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise StateError(f"{file} is not JSON: {place}. {_STATE_FIX}") from None
    except (ValueError, RecursionError):
        raise StateError(f"{file} is not JSON. {_STATE_FIX}") from None


class _TargetAsFeed:
    """As much of a loader's feed as restoring a state takes."""

    def __init__(self, target: Target) -> None:
        stream = target.require_stream("--state")
        self.target, self.planner, self.facts = target, stream.planner, DataFacts.of(stream.planner)
        self.shape = Schedule(stream, target.layout, MicroBatchSpec()).shape
        self.prepared = target.catalog.prepared

    def carry_over(self, run: SavedRun | PlanOneRun) -> tuple[SavedRun, list[str]]:
        return carried_over(self.planner, convert(self.planner, run))


def _resume(target: Target, config: Config, file: str, state: Any) -> Target:
    """Returns the target as a loader has it after `load_state_dict(state, allow_changes=True)`."""

    def reopen(recipes: list[str]) -> _TargetAsFeed:
        catalog = open_sources(config, recipes=recipes)
        return _TargetAsFeed(_start_up(target.name, config, catalog, target.layout, has_width=True))

    notes = list[str]()
    with warnings_as_notes(notes):
        feed, (cursor, run, changes, course, _) = restore(
            state, target.config, _TargetAsFeed(target), reopen, allow_changes=True
        )
        stream = PackStream(feed.planner, run, target.layout.global_batch_size)
        consumed = stream.saved_at(cursor)
    sources = [
        ConsumedSource(name, source.tokens, source.passes, name in consumed.retired)
        for name, source in (consumed.sources | consumed.retired).items()
    ]
    return dataclasses.replace(
        feed.target,
        table=stream.planner.pieces.at(target.table.width),  # a state may group the paths into other sources
        stream=stream,
        warnings=list(dict.fromkeys(feed.target.warnings + notes)),
        checkpoint=Checkpoint(file, *cursor, changes, sources, course.step),
        course=course,
    )


def _layout(config: Config, world_size: int | None, state: Any) -> RankLayout:
    """What neither the config nor the caller says is as the state's run last had it."""
    if (last := last_division(state)) is None:
        return RankLayout.of(config, 0, world_size or 1)
    layout, given = RankLayout.of(config, 0, world_size or last.world_size), config.loader.model_fields_set
    unset = {"tail", "endless", "balance"} - given
    if not (config.loader.batch_size or config.loader.global_batch_size):
        unset.add("batch_size")
    return dataclasses.replace(layout, **{key: getattr(last, key) for key in unset})


def open_target(
    config_or_path: ConfigLike,
    overrides: Sequence[str] = (),
    width: int | None = None,
    world_size: int | None = None,
    state: Path | None = None,
    earlier: Sequence[ConfigLike] = (),
    parallelism: Parallelism | None = None,
) -> Target:
    """Wrong settings and missing data raise. What else would stop a loader is kept in `problems`."""
    if not config_or_path:
        raise ConfigError("Name a config file or a folder of shards.")
    width_override = [f"{_WIDTH_KEY}={width}"] if width else []
    if isinstance(config_or_path, str):
        name = redact(config_or_path)
        config, has_width = _config_for_path(config_or_path, [*overrides, *width_override])
    else:
        name, config, has_width = "config", load_config(config_or_path, [*overrides, *width_override]), True
    check_packer(config)
    if earlier and not state:
        raise ConfigError("--earlier names a config from before a checkpoint. Name that as --state.")
    saved = state and _load_state(state)
    layout = _layout(config, world_size, saved and saved[1])
    target = _start_up(name, config, open_sources(config, parallelism), layout, has_width)
    if not saved:
        return target
    try:
        return dataclasses.replace(_resume(target, config, *saved), earlier=earlier)
    except StateError as error:
        raise StateError(f"{saved[0]}: {error}") from None
