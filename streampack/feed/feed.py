"""What a loader needs from wherever its batches are made: on this machine, or by data workers."""

import dataclasses
from collections.abc import Generator
from typing import Protocol

from streampack.feed.compact import BatchShape, CompactBatches
from streampack.plan.blend import SourceShare
from streampack.plan.pieces import OverlongCounts
from streampack.plan.plan import Plan
from streampack.plan.stream import Cursor


@dataclasses.dataclass(frozen=True)
class DataFacts:
    """The fingerprint identifies the data; the counts help a person see how two datasets differ."""

    fingerprint: str
    shards: int
    samples: int
    tokens: int

    @classmethod
    def of(cls, plan: Plan) -> "DataFacts":
        totals = plan.catalog.totals
        return cls(plan.fingerprint, len(plan.catalog.shards), totals.samples, totals.tokens)


class Feed(Protocol):
    facts: DataFacts
    shape: BatchShape

    @property
    def restarts(self) -> int:
        """How often a failed worker was replaced."""

    def count_packs(self, epoch: int) -> int: ...

    def overlong(self) -> OverlongCounts: ...

    def sources(self) -> tuple[SourceShare, ...]: ...

    def batches(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        """Decoded batches to the epoch's end, or without end. Each is valid until the next is asked for."""

    def close(self) -> None:
        """Let go of processes, files and connections. The feed stays usable."""
