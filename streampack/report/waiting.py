"""How much of a step the ranks would wait for the slowest, and what would lower that."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.micro.whole_packs import seats_of_passes
from streampack.config.schema import AUTO, WRAPPED
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.plan.costs import CostModel
from streampack.plan.dealing import deal, lost_share
from streampack.plan.overlong import cut_evenly
from streampack.plan.packs import Packs
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream

_STEPS, _MOST_PACKS, _FACTOR = 16, 1 << 14, 4
_MIN_GAIN, _SMALL_LOSS = 0.01, 0.03


@dataclasses.dataclass(frozen=True)
class Remedy:
    change: str
    lost: float


@dataclasses.dataclass(frozen=True)
class Waiting:
    steps: int  # that were looked at
    passes: int  # after each of which the ranks meet
    cost: str  # of a sample of n tokens
    lost: float  # the share of the time
    remedies: list[Remedy]


def forecast_waiting(stream: PackStream, layout: RankLayout, start: Cursor) -> Waiting | None:
    """Returns the forecast for the first whole steps from `start`, as far as they have one width."""
    if layout.world_size == 1:
        return None
    schedule, size = (
        Schedule(stream, layout, micro_batch_spec(stream.planner.config)),
        layout.global_batch_size,
    )
    planned = schedule.plan(start, min(_STEPS, max(_MOST_PACKS // size, _FACTOR)))
    is_usual = (planned.assigned >= 0).all((1, 2)) & (planned.widths == planned.widths[:1])
    if not (steps := int(np.cumprod(is_usual).sum())):
        return None
    packs, width, work = planned.packs.cut(0, steps * size), int(planned.widths[0]), schedule.work
    costs, passes = work.of(packs, stream.planner.pieces), work.passes(layout.batch_size, width)
    lost = lost_share(costs[planned.assigned[:steps]], passes)
    remedies = [] if lost < _SMALL_LOSS else _remedies(schedule, packs, costs, width)
    worthwhile = [remedy for remedy in remedies if remedy.lost <= lost - _MIN_GAIN]
    worthwhile.sort(key=lambda remedy: remedy.lost)
    return Waiting(steps, len(passes) - 1, str(work.costs), lost, worthwhile)


def _remedies(schedule: Schedule, packs: Packs, costs: np.ndarray, width: int) -> Iterator[Remedy]:
    """Each is tried alone, on the same packs."""
    layout, spec, planner = schedule.rank_layout, schedule.spec, schedule.stream.planner

    def lost_with(
        costs: np.ndarray = costs,
        ranks: int = layout.world_size,
        batch_size: int = layout.batch_size,
        spec: MicroBatchSpec = spec,
    ) -> float:
        size, passes = ranks * batch_size, seats_of_passes(spec, batch_size, width)
        steps = costs[: len(costs) // size * size].reshape(-1, size)
        seats = deal(steps, np.full(steps.shape, -1), ranks, passes)
        return lost_share(np.take_along_axis(steps[:, None], seats, 2), passes)

    if layout.balance != AUTO:
        yield Remedy("loader.balance: auto", lost_with())
        return
    larger = _FACTOR * layout.batch_size
    if len(costs) >= larger * layout.world_size:
        yield Remedy(f"loader.batch_size: {larger}", lost_with(batch_size=larger))
    if layout.world_size % _FACTOR == 0 and layout.world_size > _FACTOR:
        lost = lost_with(ranks=layout.world_size // _FACTOR, batch_size=larger)
        yield Remedy(f"context parallelism over {_FACTOR} ranks, with the same steps", lost)
    if spec.max_tokens_per_mb:
        wider = dataclasses.replace(spec, max_tokens_per_mb=2 * spec.max_tokens_per_mb)
        yield Remedy(f"mb_spec.max_tokens_per_mb: {wider.max_tokens_per_mb}", lost_with(spec=wider))
    catalog, packing = planner.catalog, planner.config.packing
    longest = int(packs.pieces["length"].max()) // _FACTOR
    if longest and not (catalog.has_groups or catalog.kinds or packing.algorithm == WRAPPED):
        lost = lost_with(_costs_if_split(packs, longest, schedule.work.costs))
        yield Remedy(f"packing.max_sample_length: {longest}, with overlong: split", lost)


def _costs_if_split(packs: Packs, longest: int, model: CostModel) -> np.ndarray:
    """As if each sample's pieces stayed in its pack."""
    counts = -(-packs.pieces["length"] // longest)
    pieces = cut_evenly(packs.pieces, longest, 0, keeps_all=True)
    return model.of_runs(offsets_of(counts)[packs.offsets], pieces["length"])
