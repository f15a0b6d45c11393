"""From planned steps to one rank's tasks: the addresses to fetch, and what only the whole step knows."""

import copy
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Literal

import numpy as np

from streampack.base.arrays import join_tables, make_table, offsets_of, span_indices
from streampack.batch.compact import STEP, TOTALS, BatchShape, Dropped, Provenance
from streampack.batch.means import divisor_units
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.micro.whole_packs import (
    count_pack_passes,
    count_passes,
    refuse_varying_rows,
    seats_of_passes,
)
from streampack.config.schema import AUTO, VALIDATION, Config
from streampack.errors import ConfigError
from streampack.formats.shard import FETCH
from streampack.loader.feed.fetch_policy import node_share, plan_fetches
from streampack.plan.assigning import Work
from streampack.plan.costs import CostModel
from streampack.plan.groups import Sequences
from streampack.plan.packs import PIECE, Packs, slots_of
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.step_sizes import StepCounter, phase_layouts
from streampack.plan.steps import RankLayout, Steps, plan_steps
from streampack.plan.stream import PackStream

# A task spans a shuffle window, so most of its samples are neighbours and are read together.
_TASK_BYTES = 16 << 20
_TASK_SLOTS = 1 << 21
_TASK_GLOBAL_PACKS = 1 << 14
_SHARDS_PER_TASK, _MAX_TASK_SCALE = 48, 4
_REMOTE_TASKS_AHEAD = 4
_SOLID_TASKS_AHEAD = 2
# How a model gets its samples: as they are planned; with no trees, although those are planned; or one a row.
Layout = Literal["packed", "unshared", "padded"]


@dataclasses.dataclass(frozen=True)
class Task:
    """Consecutive batches of one rank, as addresses. The fields are those of `CompactBatches`."""

    shape: BatchShape
    steps: np.ndarray
    packs: Packs
    epochs: np.ndarray
    end: Cursor
    dropped: Dropped
    totals: np.ndarray | None = None
    branches: np.ndarray | None = None  # in data with groups, where each piece is one sequence
    provenance: Provenance | None = None
    fetches: np.ndarray | None = None  # on slow storage, a row of FETCH for each piece
    ahead: np.ndarray | None = None  # the same for the pieces of later tasks


def micro_batch_spec(config: Config) -> MicroBatchSpec:
    if config.mb_spec.granularity != 1:
        raise ConfigError(
            f"{config.key('mb_spec.granularity')} is {config.mb_spec.granularity}, but packing reorders "
            "samples, so neighbours are no group. Set it to 1, or use allocate_micro_batches yourself."
        )
    return MicroBatchSpec(**dict(config.mb_spec))


class Schedule:
    """One rank's tasks. It is cheap to make: all that is cached lies in the stream, which may be shared."""

    def __init__(self, stream: PackStream, rank_layout: RankLayout, spec: MicroBatchSpec) -> None:
        self.stream, self.rank_layout, self.spec = stream, rank_layout, spec
        self._layout: Layout = "packed"
        self.node_share = node_share(rank_layout.world_size)
        self._costs = CostModel.chosen(stream.planner.config.loader.cost)
        config, catalog = stream.planner.config, stream.planner.catalog
        packing, sizes = config.packing, {each.batch_size for each in phase_layouts(config, rank_layout)}
        self.shape = BatchShape(
            width=max(config.widths),
            multiple=packing.make_sequence_length_divisible_by,
            batch_size=max(sizes),
            pad_token_id=catalog.pad_token_id if packing.pad_token_id is None else packing.pad_token_id,
            max_samples=packing.max_sequences_per_bin,
            vocab_size=catalog.vocab_size,
            fields=catalog.fields,
            token_names=tuple(catalog.token_names),
            is_joined=not packing.document_masking,
            has_extra_slot=packing.has_extra_slot,
            processor=catalog.processor,
            has_loss=catalog.totals.loss_tokens > 0,
            loss_mean=config.loader.loss_mean,
            loss_weights=config.data.loss_weights,
        )
        if spec.static and catalog.kinds:
            raise ConfigError(
                f"mb_spec.static is true, but the shapes of {catalog.kinds[0].plural} follow the samples. "
                "Turn it off."
            )
        for size in sorted(sizes):
            count_pack_passes(spec, size, self.shape.width)  # which may refuse the spec
        self.count_as("packed")
        self.steps_per_task, self._scale = self._steps_of_width(self.shape.width), _task_scale(stream.planner)

    def _steps_of_width(self, width: int, scale: int = 1) -> int:
        if self.shape.processor:  # one batch's pixels are large enough, and slow enough to share out
            return 1
        totals, size = self.stream.planner.catalog.totals, self.shape.batch_size
        slots = scale * min(_TASK_SLOTS, _TASK_BYTES * totals.tokens // max(totals.size, 1))
        return max(
            1, min(slots // (size * width), _TASK_GLOBAL_PACKS // (size * self.rank_layout.world_size))
        )

    def count_as(self, layout: Layout, costs: CostModel | None = None) -> None:
        """Choose the layout that micro-batches are counted in, and the costs by which packs are dealt."""
        refuse_varying_rows(self.spec, layout)
        planner, cap = self.stream.planner, self.spec.max_tokens_per_mb
        may_exceed = cap is not None and (planner.catalog.has_groups or cap < planner.pieces.longest_bound)
        if cap and may_exceed and cap < (longest := getattr(planner.pieces.largest, layout)):
            way = (
                ""
                if layout == "packed" or not planner.catalog.has_groups
                else f" in this model's {layout} rows"
            )
            raise ConfigError(
                f"{planner.config.key('mb_spec.max_tokens_per_mb')} is {cap}, but a sample takes up to "
                f"{longest} tokens{way}, and a micro-batch holds whole samples. Raise it to {longest} or "
                "more."
            )
        self._layout, self._costs = layout, costs or self._costs

    @property
    def work(self) -> Work:
        if self._layout != "packed":
            return Work(self._costs, as_trees=False)
        return Work(self._costs, passes=functools.partial(seats_of_passes, self.spec))

    def plan(self, cursor: Cursor, count: int) -> Steps:
        return plan_steps(self.stream, self.rank_layout, cursor, count, self.work)

    def _check_meaning(self) -> None:
        """A holdout's validation loader has no state, so the training loader of its shards decides."""
        planner, data = self.stream.planner, self.stream.planner.config.data
        goes_on = self.stream.origin.cursor != (0, 0) or bool(data.holdout and data.split == VALIDATION)
        planner.catalog.check_meaning(planner.pieces.selection.is_left_out, goes_on=goes_on)

    def task(self, cursor: Cursor, count: int) -> Task:
        """Up to `count` batches from the cursor. They have one width and one size."""
        self._check_meaning()
        if not self.stream.planner.config.has_phase_sizes:
            return self._task(cursor, count)
        run, sized = StepCounter.of(self.stream, self.rank_layout).first_run(cursor, count), copy.copy(self)
        sized.rank_layout = run.layout
        sized.shape = self.shape.model_copy(update={"batch_size": run.layout.batch_size})
        return sized._task(cursor, run.steps or 1)

    def _task(self, cursor: Cursor, count: int) -> Task:
        planned = self.plan(cursor, count)
        if len(other := np.flatnonzero(planned.widths != planned.widths[:1])):
            planned = self.plan(cursor, int(other[0]))
        shape = self.shape
        if len(planned.widths) and planned.widths[0] != shape.width:
            shape = shape.model_copy(update={"width": int(planned.widths[0])})
        packs, assigned = planned.packs, planned.assigned
        rank_packs = packs.take(assigned[:, self.rank_layout.rank].ravel())
        catalog = self.stream.planner.catalog

        def step_sums(by_pack: np.ndarray) -> np.ndarray:
            return np.append(by_pack, 0)[assigned].sum((1, 2))  # the last is for filler, which is -1

        steps = make_table(
            STEP,
            len(assigned),
            global_loss_tokens=step_sums(packs.sums(packs.pieces["loss"])),
            micro_batches=self._count_micro_batches(planned, rank_packs, shape.width),
            epoch=planned.cursors["epoch"],
            position=planned.cursors["position"],
        )
        groups = step_sums(np.diff(self._as_fed(packs).offsets))
        totals, branches = make_table(TOTALS, len(assigned), groups=groups, sequences=groups), None
        if catalog.has_groups:
            totals["sequences"] = step_sums(packs.sums(self._sequences(packs).counts))
            counts, pieces, branches = self._sequences(rank_packs)
            rank_packs = rank_packs.with_pieces(counts, pieces)
        if shape.loss_mean != "token":
            totals["divisor_units"] = step_sums(self._divisor_units(packs))
        left_out = planned.dropped.pieces["length"]
        dropped = Dropped(len(planned.dropped), len(left_out), int(left_out.sum(dtype=np.int64)))
        epochs = planned.epochs[assigned[:, self.rank_layout.rank].ravel()]
        provenance = Provenance.of(
            catalog, rank_packs.pieces, packs, self.rank_layout.global_batch_size, shape.loss_weights
        )
        fetches = plan_fetches(
            self.stream.planner, rank_packs, self.rank_layout, cursor.epoch, self.node_share
        )
        return Task(
            shape, steps, rank_packs, epochs, planned.end, dropped, totals, branches, provenance, fetches
        )

    def _divisor_units(self, packs: Packs) -> np.ndarray:
        """What each pack's sequences add to the divisor of their step's loss."""
        if self.shape.is_joined:
            return divisor_units(packs.sums(packs.pieces["loss"]), self.shape.loss_mean)
        if self.stream.planner.catalog.has_groups:
            packs = packs.with_pieces(*self._sequences(packs)[:2])
        return packs.sums(divisor_units(packs.pieces["loss"], self.shape.loss_mean))

    def _as_fed(self, packs: Packs) -> Packs:
        """Where a row is one sequence, each pack as one piece that has only its slots."""
        if not self.shape.is_joined:
            return packs
        is_used = np.diff(packs.offsets) > 0
        slots = slots_of(packs.sums(packs.pieces["length"])[is_used], self.shape.multiple)
        return Packs(offsets_of(is_used), make_table(PIECE, len(slots), slots=slots))

    def _sequences(self, packs: Packs) -> Sequences:
        widths = None if packs.widths is None else np.repeat(packs.widths, np.diff(packs.offsets))
        return self.stream.planner.pieces.sequences_of(packs.pieces, widths)

    def _count_micro_batches(self, planned: Steps, rank_packs: Packs, width: int) -> np.ndarray:
        """For each step, the most that any rank needs."""
        regrouped = functools.partial(self._count_regrouped, planned, rank_packs, width)
        if self._layout != "packed":
            return regrouped()
        slots = np.append(planned.packs.sums(planned.packs.pieces["slots"]), 0)[planned.assigned]
        fullest = slots.sum(2).max(1, initial=0)
        return count_passes(self.spec, self.rank_layout.batch_size, width, fullest, regrouped)

    def _count_regrouped(self, planned: Steps, rank_packs: Packs, width: int) -> np.ndarray:
        cutter = cutter_for(self.spec, self._layout == "padded", self.rank_layout.batch_size * width)
        # Without a cap, all ranks need the same count, so this rank's own batches tell it.
        ranks = 1 if cutter.spec.max_tokens_per_mb is None else self.rank_layout.world_size
        batches = self._as_fed(rank_packs if ranks == 1 else planned.packs.take(planned.assigned.ravel()))
        units = Units.single(batches.pieces["slots"].astype(np.int64))
        if self._layout != "packed" and self.stream.planner.catalog.has_groups:
            counts, pieces, _ = self._sequences(batches)
            units = Units.of_runs(pieces["slots"].astype(np.int64), offsets_of(counts))
        return cutter.count(units, batches.offsets[:: self.rank_layout.batch_size]).reshape(-1, ranks).max(1)

    def steps_from(self, cursor: Cursor) -> int:
        """How many steps make a task here. Every epoch that they touch is planned, so they touch few."""
        steps, size = (
            self._steps_of_width(self.stream.width_at(cursor), self._scale),
            self.shape.batch_size * self.rank_layout.world_size,
        )
        if self.stream.planner.catalog.lazy:  # the first tasks are small, since all of one is tokenised first
            steps = min(steps, max(self.stream.packs_planned_together(cursor) // size, 1))
        if not self.rank_layout.endless:
            return steps
        return min(steps, max(4 * self.stream.count_packs(cursor.epoch, steps * size) // size, 1))

    def _plain_tasks(self, cursor: Cursor, scale: int, later_scale: int) -> Iterator[Task]:
        epoch = cursor.epoch
        while self.rank_layout.endless or cursor.epoch == epoch:
            task = self.task(cursor, self.steps_from(cursor) * scale)
            yield task
            if self.rank_layout.endless and not len(task.steps):  # every source has had its max_passes
                return
            cursor, scale = task.end, later_scale

    def tasks(
        self, cursor: Cursor, worker: int = 0, workers: int = 1, *, grows: bool = False
    ) -> Iterator[Task]:
        """The tasks from the cursor to its epoch's end, or without end.

        Where several `workers` take the batches in turn, the tasks hold only those of this `worker`. With
        `grows`, tasks after the first are larger, which suits a process that holds only two or three.
        """
        doubles = grows and self._scale == 1 and not self.shape.processor
        tasks = self._plain_tasks(cursor, workers, workers * (1 + doubles))
        if workers > 1:
            tasks = _in_turn(tasks, worker, workers)
        catalog = self.stream.planner.catalog
        if catalog.is_remote:
            return _with_read_ahead(tasks, _REMOTE_TASKS_AHEAD // (1 + doubles))
        return _with_read_ahead(tasks, _SOLID_TASKS_AHEAD) if catalog.has_solid_shards else tasks


def _task_scale(planner: Planner) -> int:
    """Each shard of a task has a cost of its own, so tasks over many are larger, where none is read ahead."""
    catalog, open_shards = planner.catalog, planner.config.data.open_shards
    if catalog.is_remote or catalog.has_solid_shards:
        return 1
    shards = sum(
        len(source.shards) if open_shards == AUTO else min(len(source.shards), open_shards)
        for source in catalog.sources
    )
    return min(max(shards // _SHARDS_PER_TASK, 1), _MAX_TASK_SCALE)


def _in_turn(tasks: Iterator[Task], worker: int, workers: int) -> Iterator[Task]:
    for task in tasks:
        yield _every(task, worker, workers)
        worker = (worker - len(task.steps)) % workers


def _every(task: Task, first: int, stride: int) -> Task:
    packs = np.arange(len(task.packs)).reshape(-1, task.shape.batch_size)[first::stride].ravel()
    rows = span_indices(task.packs.offsets[packs], np.diff(task.packs.offsets)[packs])
    return dataclasses.replace(
        task,
        steps=task.steps[first::stride].copy(),
        packs=task.packs.take(packs),
        epochs=task.epochs[packs],
        totals=None if task.totals is None else task.totals[first::stride].copy(),
        branches=None if task.branches is None else task.branches.take(rows),
        fetches=None if task.fetches is None else task.fetches.take(rows),
        provenance=task.provenance and task.provenance.part(rows, slice(first, None, stride)),
    )


def _with_read_ahead(tasks: Iterator[Task], distance: int) -> Iterator[Task]:
    """Each task names the samples of the one `distance` later, and the first all up to there."""
    queue = deque(itertools.islice(tasks, distance + 1))
    unnamed = list(queue)
    while queue:
        ahead = join_tables(FETCH, [task.fetches for task in unnamed if task.fetches is not None])
        yield dataclasses.replace(queue.popleft(), ahead=ahead)
        unnamed = list(itertools.islice(tasks, 1))
        queue += unnamed
