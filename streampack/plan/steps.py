"""Cutting the stream into steps, and assigning each step's packs to ranks."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import join_tables, make_table, row_type
from streampack.config.schema import AUTO, Config
from streampack.errors import ConfigError, StateError
from streampack.plan.assigning import Work, assign_by_squares, assign_evenly, assign_to_homes
from streampack.plan.packs import Packs
from streampack.plan.progress import Cursor
from streampack.plan.stream import PackStream

MAX_BATCH_SLOTS = 2**31 - 1  # boundaries are int32
_MAX_EMPTY_EPOCHS = 10_000
MAX_SKIPPED_EMPTY_EPOCHS = 100  # in a row, after which the data is taken to have ended
PLACE = row_type(np.int64, "epoch", "position")


@dataclass(frozen=True)
class RankLayout:
    """How steps are divided among ranks, and which rank this is.

    It does not change the stream, so it may change on resume.
    """

    rank: int
    world_size: int
    batch_size: int
    tail: str = "pad"
    endless: bool = False
    balance: str = "none"

    @classmethod
    def of(cls, config: Config, rank: int, world_size: int) -> "RankLayout":
        loader = config.loader
        if not 0 <= rank < world_size:
            raise ConfigError(
                f"rank is {rank} and world_size is {world_size}: a rank lies in 0..world_size-1."
            )
        if loader.global_batch_size and loader.global_batch_size % world_size:
            raise ConfigError(
                f"loader.global_batch_size ({loader.global_batch_size}) must be a multiple of the world size "
                f"({world_size}), so that ranks take equal batches."
            )
        batch_size = (
            loader.global_batch_size // world_size if loader.global_batch_size else loader.batch_size or 1
        )
        if batch_size * max(config.widths) > MAX_BATCH_SLOTS:
            raise ConfigError(
                f"A batch of {batch_size} packs has 2**31 slots or more. Lower loader.batch_size."
            )
        return cls(rank, world_size, batch_size, loader.tail, loader.endless, loader.balance)

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    def count_steps(self, packs: int) -> int:
        return packs // self.global_batch_size if self.tail == "drop" else -(-packs // self.global_batch_size)


@dataclass(frozen=True)
class Steps:
    """Consecutive steps of all ranks."""

    packs: Packs
    assigned: np.ndarray  # [steps, ranks, batch size] numbers of packs; -1 is filler
    epochs: np.ndarray  # of each pack, and then that of filler
    cursors: np.ndarray  # rows of PLACE: where the stream stands after each step
    end: Cursor  # the start of the next epoch if these are the last steps
    dropped: Packs  # the tail, if it is left out here
    widths: np.ndarray  # of each step: that of its widest pack


class _Taken(NamedTuple):
    """The packs of some steps."""

    packs: Packs
    places: np.ndarray  # rows of PLACE: where each pack or filler lies in the stream, and what follows
    end: Cursor
    dropped: Packs


def _places(epoch: int, start: int, stop: int) -> np.ndarray:
    return make_table(PLACE, stop - start, epoch=epoch, position=np.arange(start, stop))


def _within_epoch(stream: PackStream, layout: RankLayout, cursor: Cursor, count: int) -> _Taken:
    (epoch, start), size = cursor, layout.global_batch_size
    one_more_step = size if layout.tail == "drop" else 1  # the fewest packs that make a further step
    left = stream.count_packs(epoch, start + count * size + one_more_step) - start
    stop = start + min(layout.count_steps(left), count) * size
    packs, places = stream.take(epoch, start, stop), _places(epoch, start, stop + 1)
    if layout.count_steps(left) > count:
        return _Taken(packs, places, Cursor(epoch, stop), Packs.join([]))
    end = Cursor(epoch + 1, 0)
    places[-1] = end
    return _Taken(packs, places, end, stream.take(epoch, stop, start + left))


def _across_epochs(stream: PackStream, layout: RankLayout, cursor: Cursor, count: int) -> _Taken:
    (epoch, start), wanted = cursor, count * layout.global_batch_size
    runs, places, empty = [], [], 0
    while wanted:
        runs.append(run := stream.take(epoch, start, start + wanted))
        places.append(_places(epoch, start, start + len(run)))
        start, wanted = start + len(run), wanted - len(run)
        if stream.count_packs(epoch, start + 1) == start:
            epoch, start = epoch + 1, 0
        if wanted and not start and stream.is_over(epoch):  # filler completes the run's last step
            places.append(_places(epoch, 0, wanted % layout.global_batch_size))
            break
        empty = 0 if len(run) else empty + 1
        if empty > _MAX_EMPTY_EPOCHS:
            raise ConfigError("The epochs hold no samples. Check packing.overlong and data.epoch_tokens.")
    places.append(_places(epoch, start, start + 1))
    return _Taken(Packs.join(runs), join_tables(PLACE, places), Cursor(epoch, start), Packs.join([]))


def _assign(
    stream: PackStream, layout: RankLayout, work: Work, taken: _Taken, widths: np.ndarray
) -> np.ndarray:
    """For each step, the places of its packs, rank after rank."""
    table, ranks, size = stream.planner.pieces, layout.world_size, layout.global_batch_size
    shape, places = (len(widths), ranks, layout.batch_size), np.tile(np.arange(size), (len(widths), 1))
    if layout.balance == "kk" and ranks > 1:
        return assign_by_squares(taken.packs, table, shape)
    if table.config.data.lanes > 1:
        places = np.argsort(stream.lanes_of(taken.places["position"][:-1]).reshape(-1, size), 1, "stable")
    if ranks == 1:
        return places
    if layout.balance == AUTO:
        return assign_evenly(taken.packs, table, work, places, widths, ranks)
    return assign_to_homes(taken.packs, places, shape)


def plan_steps(
    stream: PackStream, layout: RankLayout, cursor: Cursor, count: int, work: Work | None = None
) -> Steps:
    """Up to `count` steps from the cursor. Only an endless loader goes past the epoch's end."""
    size = layout.global_batch_size
    if cursor.position:
        total = stream.count_packs(cursor.epoch, cursor.position + 1)
        if total <= cursor.position:
            raise StateError(
                f"Position {cursor.position} lies past the {total} packs of epoch {cursor.epoch}."
            )
    take = _across_epochs if layout.endless else _within_epoch
    packs, places, end, dropped = taken = take(stream, layout, cursor, count)
    firsts = np.arange(0, len(places) - 1, size)
    widths = np.full(len(firsts), stream.planner.pieces.width)
    if packs.widths is not None and len(firsts):
        widths = np.maximum.reduceat(packs.widths, firsts)
    assigned = firsts[:, None] + _assign(stream, layout, work or Work(), taken, widths)
    assigned[assigned >= len(packs)] = -1
    by_rank = assigned.reshape(-1, layout.world_size, layout.batch_size)
    epochs = np.append(places["epoch"][: len(packs)], cursor.epoch)
    return Steps(packs, by_rank, epochs, places[size::size], end, dropped, widths)


def skip_steps(
    count_packs: Callable[[int, int], int], layout: RankLayout, cursor: Cursor, steps: int
) -> Cursor:
    """Where the stream stands after so many more steps. `count_packs` takes an epoch and a limit."""
    (epoch, position), size, empty = cursor, layout.global_batch_size, 0
    wanted = steps * size  # positions, a tail's filler included
    while wanted:
        left = count_packs(epoch, position + wanted + size) - position
        if (taken := left if layout.endless else layout.count_steps(left) * size) > wanted:
            return Cursor(epoch, position + wanted)
        epoch, position, wanted, empty = epoch + 1, 0, wanted - taken, 0 if taken else empty + 1
        if empty > MAX_SKIPPED_EMPTY_EPOCHS:
            raise ConfigError(f"Cannot skip {steps:,} steps: the data ends before that.")
    return Cursor(epoch, position)


def count_steps_between(
    count_packs: Callable[[int, int | None], int],
    layout: RankLayout,
    start: Cursor,
    end: Cursor,
    ended: Mapping[int, int] = {},
) -> int:
    """Those that take the packs from one cursor up to another. `count_packs` takes an epoch and a limit.

    `ended` adds further whole epochs: for a number of packs, how many epochs had so many.
    """
    lengths = Counter(ended)
    if start < end:
        packs = [count_packs(epoch, None) for epoch in range(start.epoch, end.epoch)] + [end.position]
        if layout.tail == "drop" and not layout.endless:  # packs past the end may make the last step whole
            packs[-1] = count_packs(end.epoch, end.position + layout.global_batch_size - 1)
        packs[0] -= start.position
        lengths.update(packs)
    if layout.endless:
        return -(-sum(packs * epochs for packs, epochs in lengths.items()) // layout.global_batch_size)
    return sum(layout.count_steps(packs) * epochs for packs, epochs in lengths.items())
