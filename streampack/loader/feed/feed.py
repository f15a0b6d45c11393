"""What a loader needs from wherever its batches are made: on this machine, or by data workers."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from streampack.base.jit import start_runtime
from streampack.base.parallel import Parallelism
from streampack.batch.compact import BatchShape, CompactBatches
from streampack.batch.means import StepCounts
from streampack.catalog.opening import open_sources
from streampack.catalog.prepared import Lease
from streampack.config.schema import Config
from streampack.formats.manifest import TokenizerInfo
from streampack.loader.feed.fetch_policy import densely_read_shards
from streampack.loader.feed.schedule import Layout
from streampack.plan.costs import CostModel
from streampack.plan.old_states import PlanOneRun
from streampack.plan.overlong import OverlongCounts
from streampack.plan.phases import SourceShare
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.segment_packing import check_packer
from streampack.plan.step_sizes import StepCounter
from streampack.plan.steps import RankLayout


def open_planner(
    config: Config,
    recipes: Sequence[str] = (),
    processes: int = 1,
    ray_address: str | None = None,
    *,
    node_share: float = 0.0,
) -> Planner:
    """Open a config's sources and plan them. The processes, or Ray, count what takes a pass over indexes.

    `node_share` is the share of all packs whose samples this node will read.
    """
    check_packer(config)  # before raw files are tokenised, which may take hours
    start_runtime()
    catalog = open_sources(config, recipes=recipes)
    catalog.storage.read_densely = densely_read_shards(catalog, config, node_share)
    return Planner(config, catalog, Parallelism(processes, ray_address))


@dataclasses.dataclass(frozen=True)
class DataFacts:
    """The fingerprint identifies the data; the counts help a person see how two datasets differ."""

    fingerprint: str
    shards: int
    samples: int
    tokens: int

    @classmethod
    def of(cls, planner: Planner) -> "DataFacts":
        totals = planner.catalog.totals
        return cls(planner.fingerprint, len(planner.catalog.shards), totals.samples, totals.tokens)


@dataclasses.dataclass(frozen=True)
class Demands:
    """What the data asks of a model."""

    max_token_id: int
    longest: int  # no sequence takes more slots
    tokenizers: dict[str, TokenizerInfo]  # by the folder that names it; only their templates differ
    with_unknown_ids: tuple[str, ...] = ()  # the sources that `max_token_id` does not cover
    lazy: tuple[str, ...] = ()  # the sources that have no totals

    @classmethod
    def of(cls, planner: Planner, exact: bool) -> "Demands":
        longest = planner.pieces.largest.sequence if exact else planner.pieces.longest_bound
        catalog = planner.catalog
        lazy = tuple(each.name for each in catalog.lazy)
        return cls(catalog.known_max_token_id, longest, catalog.tokenizers, catalog.with_unknown_ids, lazy)


class Feed(Protocol):
    facts: DataFacts
    shape: BatchShape
    prepared: list[tuple[str, Lease]]  # each raw source that is read here, with its shards

    @property
    def source_names(self) -> list[str]:
        """Those of the run that is followed."""

    @property
    def restarts(self) -> int:
        """How often a failed worker was replaced."""

    @property
    def rejected_records(self) -> int:
        """Those that lazy sources have set aside, in what has been planned here."""

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        """The epoch's packs, or `limit` if there are more."""

    def bookmark(self, cursor: Cursor) -> Callable[[], SavedRun]:
        """What gives the saved run at the cursor, at any later time. Making it costs nothing."""

    def seek(self, cursor: Cursor) -> None:
        """Learn now what `bookmark` needs at a cursor that no batch has led to."""

    def carry_over(self, run: SavedRun | PlanOneRun) -> tuple[SavedRun, list[str]]:
        """A saved run under today's data and settings, and what has changed."""

    def follow(self, run: SavedRun | None) -> None:
        """From now on the stream is the one that goes on from a run that was carried over, or a new one."""

    def run_end(self) -> Cursor | None:
        """Where the last phase ends, or every source has had its `max_passes`."""

    def overlong(self) -> OverlongCounts: ...

    def overlong_if_cheap(self) -> OverlongCounts | None:
        """The same counts, or None where they would take many indexes or a request."""

    def sources(self) -> tuple[SourceShare, ...]: ...

    def demands(self, exact: bool = False) -> Demands:
        """What the data asks of a model. With `exact`, many indexes may be read."""

    def count_as(self, layout: Layout, costs: CostModel | None = None) -> None:
        """Choose the layout in which later micro-batches are counted, and the costs that deal the packs."""

    def batches(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        """Decoded batches to the epoch's end, or without end. Each is valid until the next is asked for."""

    def epoch_counts(self, cursor: Cursor) -> StepCounts:
        """The counts of all steps from the cursor to its epoch's end. It is not for an endless layout."""

    def peek(self, cursor: Cursor) -> CompactBatches:
        """The one batch at the cursor, if there is any. It does not disturb `batches`."""

    def keep_workers(self) -> None:
        """Say that the open `batches` are about to be closed, and that others will follow at once."""

    def close(self) -> None:
        """Let go of processes, files and connections. The feed stays usable."""


def step_counter(config: Config, feed: Feed, layout: RankLayout, origin: Cursor) -> StepCounter:
    """What counts the steps of a feed, whose stream goes on from `origin`."""
    return StepCounter(
        config, layout, feed.count_packs, lambda cursor: feed.bookmark(max(cursor, origin))().phase_starts
    )
