"""What a loader has delivered, what it left out, and how long training waited for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from streampack.plan.opened import SourceShare
from streampack.plan.overlong import OverlongCounts
from streampack.plan.saved import SavedRun


@dataclasses.dataclass(frozen=True)
class Consumed:
    """What all ranks have taken from a source since the run began, skipped steps included."""

    tokens: int
    passes: float


def consumed_in(bookmark: Callable[[], SavedRun]) -> dict[str, Consumed]:
    return {name: Consumed(source.tokens, source.passes) for name, source in bookmark().sources.items()}


class _OfTheData:
    """What is worked out only when it is asked for. In slots, it is no part of `vars` or `asdict`."""

    __slots__ = ("_consumed", "_overlong", "_sources")
    _consumed: Callable[[], dict[str, Consumed]]
    _overlong: Callable[[], OverlongCounts]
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

    def __post_init__(self) -> None:
        self._consumed, self._overlong, self._sources = dict, OverlongCounts, tuple

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A pickle holds the values, and not the loader that would work them out."""
        overlong = functools.partial(OverlongCounts, *dataclasses.astuple(self.overlong))
        sources, consumed = functools.partial(tuple, self.sources), self.consumed.copy
        return vars(self), {"_consumed": consumed, "_overlong": overlong, "_sources": sources}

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
        """Flat numbers for a metrics logger."""
        numbers = (
            vars(self) | {"fill": self.fill} | {f"overlong_{k}": v for k, v in vars(self.overlong).items()}
        )
        return numbers | {
            f"{k}/{name}": v for name, consumed in self.consumed.items() for k, v in vars(consumed).items()
        }
