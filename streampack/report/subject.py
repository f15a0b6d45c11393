"""What is being inspected: a config or a bare dataset, opened even where a loader would refuse it."""

import dataclasses
import functools
import os
from collections.abc import Sequence

from streampack.config.load import ConfigLike, load_config
from streampack.config.schema import MAX_WIDTH, Config
from streampack.errors import ConfigError, ShardError
from streampack.feed.schedule import Schedule, micro_batch_spec
from streampack.plan.opened import check_packer
from streampack.plan.plan import Plan
from streampack.plan.steps import Deal
from streampack.plan.stream import PackStream
from streampack.shards.manifest import MANIFEST_NAME
from streampack.shards.names import is_shard_name
from streampack.sources.catalog import Catalog
from streampack.sources.opening import open_sources
from streampack.storage.urls import absolute, is_local, redact, split

_WIDTH_KEY = "packing.max_input_seq_length"
_RAW_ENDINGS = (".jsonl", ".parquet", ".arrow", ".csv", ".tsv", ".txt")


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    config: Config  # with `overlong: split` in place of `error`, so that it can be planned
    catalog: Catalog
    deal: Deal
    width: int | None
    policy: str  # the user's own `packing.overlong`
    plan: Plan | None  # None without a width, and for data that cannot be packed
    problems: list[str]  # why a loader would not start, over-long samples aside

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
        return os.path.isfile(path) and not is_shard_name(os.path.basename(path))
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


def open_subject(
    target: ConfigLike, overrides: Sequence[str] = (), width: int | None = None, world_size: int = 1
) -> Subject:
    """Wrong settings and missing data raise. What else would stop a loader is kept in `problems`."""
    if not target:
        raise ConfigError("Name a config file or a folder of shards.")
    config, has_width = _read_settings(target, [*overrides, *([f"{_WIDTH_KEY}={width}"] if width else [])])
    check_packer(config)
    deal, policy = Deal.of(config, 0, world_size), config.packing.overlong
    catalog = open_sources(config)
    if policy == "error":
        packing = config.packing.model_copy(
            update={"overlong": "truncate" if catalog.has_groups else "split"}
        )
        config = config.model_copy(update={"packing": packing})
    plan, problems = None, []
    try:
        catalog.require_tokens()
    except ShardError as error:
        problems.append(str(error))
    if has_width and not problems:
        try:
            plan = Plan(config, catalog)
            Schedule(PackStream(plan), deal, micro_batch_spec(config))
        except ConfigError as error:
            problems.append(str(error))
    width = config.packing.max_input_seq_length if has_width else None
    return Subject(
        redact(target) if isinstance(target, str) else "config",
        config,
        catalog,
        deal,
        width,
        policy,
        plan,
        problems,
    )
