"""What a loader says of itself: what it reads, has delivered and has left out; and the limit on skipping."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from streampack.batch.form import InputForm
from streampack.config.schema import Config
from streampack.errors import ShardError
from streampack.loader.feed.feed import Feed
from streampack.plan.overlong import OverlongCounts
from streampack.plan.phases import SourceShare
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.steps import RankLayout
from streampack.storage.urls import redact


def describe(config: Config, feed: Feed, rank_layout: RankLayout, form: InputForm) -> str:
    """Return the text of a `repr`. It plans nothing, and shows no credential."""
    paths = [redact(source.path) for source in config.data.sources] or list(map(redact, config.service.urls))
    names = ", ".join(map(repr, paths[:3])) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
    size = f"{feed.facts.samples:,} samples, {feed.facts.tokens:,} tokens"
    return (
        f"{names}: {'tokenised as it is read' if feed.demands().lazy else size}; batches of "
        f"{feed.shape.batch_size} x {feed.shape.width:,} as {form.name}; "
        f"rank {rank_layout.rank} of {rank_layout.world_size}"
    )


class SkipLimit:
    """Follows one rank's steps. Steps of filler alone count neither way."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._steps = 0  # in a row, with skipped samples and no sound one
        self._since = Cursor(0, 0)

    def reset(self) -> None:
        self._steps = 0

    def count(self, before: Cursor, after: Cursor, sound: int, skipped: int, problem: str) -> None:
        if sound or self._limit is None:
            self._steps = 0
            return
        if not self._steps:
            self._since = before
        self._steps += bool(skipped)
        first_whole_epoch = self._since.epoch + bool(self._since.position)
        if self._steps >= self._limit or (self._steps and after.epoch > first_whole_epoch):
            span = f"{self._steps:,} steps in a row" if self._steps >= self._limit else "a whole epoch"
            raise ShardError(
                f"For {span}, every sample of this rank was skipped, so it would train on padding. "
                f"{problem} If the data was replaced, restore it. To go on regardless, set "
                "loader.max_skipped_steps to null."
            )


@dataclasses.dataclass(frozen=True)
class Consumed:
    """What all ranks have taken from a source since the run began, skipped steps included."""

    tokens: int
    passes: float


def consumed_in(bookmark: Callable[[], SavedRun]) -> dict[str, Consumed]:
    return {name: Consumed(source.tokens, source.passes) for name, source in bookmark().sources.items()}


class _OfTheData:
    """What is worked out only when it is asked for. In slots, it is no part of `vars` or `asdict`."""

    __slots__ = ("_consumed", "_overlong", "_overlong_if_cheap", "_sources")
    _consumed: Callable[[], dict[str, Consumed]]
    _overlong: Callable[[], OverlongCounts]
    _overlong_if_cheap: Callable[[], OverlongCounts | None]
    _sources: Callable[[], tuple[SourceShare, ...]]


@dataclasses.dataclass
class LoaderStats(_OfTheData):
    """This rank's counts since the loader was made. They are not part of its state.

    The `dropped_` counts are tails that `loader.tail: drop` left out, over all ranks.
    """

    batches: int = 0
    samples: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    slots: int = 0
    filler_packs: int = 0
    skipped_samples: int = 0
    dropped_packs: int = 0
    dropped_samples: int = 0
    dropped_tokens: int = 0
    worker_restarts: int = 0
    wait_seconds: float = 0.0
    skipped_steps: int = 0
    lost_targets: int = 0
    rejected_records: int = 0

    def __post_init__(self) -> None:
        self._consumed, self._sources = dict, tuple
        self._overlong = self._overlong_if_cheap = OverlongCounts

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A pickle holds the values, and not the loader that would work them out."""
        overlong = functools.partial(OverlongCounts, *dataclasses.astuple(self.overlong))
        sources, consumed = functools.partial(tuple, self.sources), self.consumed.copy
        slots = {
            "_consumed": consumed,
            "_overlong": overlong,
            "_overlong_if_cheap": overlong,
            "_sources": sources,
        }
        return vars(self), slots

    @property
    def fill(self) -> float:
        """The share of slots that held real tokens."""
        return self.tokens / self.slots if self.slots else 0.0

    @property
    def overlong(self) -> OverlongCounts:
        """What `packing.overlong` does in one pass over all the data. The first use may read indexes."""
        return self._overlong()

    @property
    def sources(self) -> tuple[SourceShare, ...]:
        """The tokens that an epoch takes from each source, and how many passes over it they are."""
        return self._sources()

    @property
    def consumed(self) -> dict[str, Consumed]:
        """By source. These counts are the whole run's, and are part of the state."""
        return self._consumed()

    def as_dict(self) -> dict[str, float]:
        """Flat numbers for a logger. For large data, `overlong` is among them once it was asked for."""
        overlong = vars(counts) if (counts := self._overlong_if_cheap()) else {}
        numbers = vars(self) | {"fill": self.fill} | {f"overlong_{k}": v for k, v in overlong.items()}
        return numbers | {
            f"{k}/{name}": v for name, consumed in self.consumed.items() for k, v in vars(consumed).items()
        }
