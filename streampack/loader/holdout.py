"""Making a process's loaders divide their data as a resumed run does.

A run keeps the holdout rule that it began with. Its validation loader has no state to learn that from, and
under today's rule it would read samples that the run trains on.
"""

import logging
import weakref
from typing import NamedTuple

from streampack.config.schema import DEFAULT_HOLDOUT_RULE, Config, HoldoutRule
from streampack.errors import ConfigError
from streampack.loader.feed.feed import Feed
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun

logger = logging.getLogger("streampack")


class _Kept(NamedTuple):
    rule: HoldoutRule
    data: frozenset[object]


_KEPT: weakref.WeakKeyDictionary[object, _Kept] = weakref.WeakKeyDictionary()  # by the resumed loader


def _data_of(feed: Feed, run: SavedRun) -> frozenset[object]:
    """Two loaders have one of these in common if they have a source in common, or all their shards."""
    sources = run.sources.values()
    paths = [path.shards for source in sources for path in source.paths]
    return frozenset([(feed.facts.samples, feed.facts.tokens), *paths, *(each.shards for each in sources)])


def keep_holdout(loader: object, config: Config, feed: Feed, run: SavedRun, *, logs: bool) -> None:
    """Note a restored run's rule, if other loaders with this config would choose another."""
    _KEPT.pop(loader, None)
    if (
        config.data.holdout_by is not None
        or (rule := run.holdout_rule) is None
        or rule == DEFAULT_HOLDOUT_RULE
    ):
        return
    _KEPT[loader] = _Kept(rule, _data_of(feed, run))
    if logs:
        logger.warning(
            "The run keeps the holdout that it began with, and so do this process's other loaders of its "
            "data. Give a job that evaluates it apart data.holdout_by: %s.",
            rule,
        )


def with_kept_holdout(config: Config, feed: Feed, cursor: Cursor) -> Config | None:
    """Returns the config under which a loader follows a resumed run on its data, or None if it does."""
    if not _KEPT or config.data.holdout_by is not None:
        return None
    run = feed.bookmark(cursor)()
    data = _data_of(feed, run)
    rule = next((kept.rule for kept in list(_KEPT.values()) if kept.data & data), run.holdout_rule)
    if run.holdout_rule in (None, rule):
        return None
    if config.service.urls:
        raise ConfigError(
            f"A resumed run holds out by the rule {rule!r}, and this loader's data workers divide the same "
            f"data by {run.holdout_rule!r}, so validation samples would be trained on. Start them with "
            f"data.holdout_by={rule}."
        )
    return config.model_copy(update={"data": config.data.model_copy(update={"holdout_by": rule})})
