"""What a loader has delivered, what it left out, and how long training waited for it."""

import dataclasses
from collections.abc import Callable

from streampack.plan.blend import SourceShare
from streampack.plan.pieces import OverlongCounts


@dataclasses.dataclass
class LoaderStats:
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
    _overlong: Callable[[], OverlongCounts] = dataclasses.field(
        default=OverlongCounts, repr=False, compare=False
    )
    _sources: Callable[[], tuple[SourceShare, ...]] = dataclasses.field(
        default=tuple, repr=False, compare=False
    )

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

    def as_dict(self) -> dict[str, float]:
        """Flat numbers for a metrics logger."""
        counts = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return counts | {"fill": self.fill} | {f"overlong_{k}": v for k, v in vars(self.overlong).items()}
