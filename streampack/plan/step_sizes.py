"""Counting steps where phases set batch sizes. A step has the size of its first pack's phase.

If any phase sets one, a phase that another width follows goes on until its last step is full. Otherwise the
one step that spans a change of width has the wider rows.
"""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.plan.progress import Cursor
from streampack.plan.steps import (
    MAX_BATCH_SLOTS,
    MAX_SKIPPED_EMPTY_EPOCHS,
    RankLayout,
    count_steps_between,
    skip_steps,
)
from streampack.plan.stream import PackStream


def phase_layouts(config: Config, layout: RankLayout) -> list[RankLayout]:
    """Return each phase's layout. `layout` is that of the phases that set no batch size."""
    layouts = []
    for number, phase in enumerate(config.phases):
        size = phase.global_batch_size or layout.global_batch_size
        key = f"data.phases.{number}.global_batch_size ({size})"
        if size % layout.world_size:
            raise ConfigError(
                f"{key} must be a multiple of the world size ({layout.world_size}), so that ranks take "
                "equal batches."
            )
        if size // layout.world_size * max(config.widths) > MAX_BATCH_SLOTS:
            raise ConfigError(f"{key} gives a rank's batch 2**31 slots or more. Lower it.")
        layouts.append(dataclasses.replace(layout, batch_size=size // layout.world_size))
    return layouts


class StepRun(NamedTuple):
    """Consecutive steps of one size that begin in one epoch."""

    start: Cursor
    steps: int
    layout: RankLayout

    def cursor_of(self, step: int) -> Cursor:
        return Cursor(self.start.epoch, self.start.position + step * self.layout.global_batch_size)


class StepCounter:
    """Counts and skips a stream's steps.

    `count_packs` takes an epoch and a limit. `phase_starts` gives where the phases after the first began,
    as far as they did before a cursor.
    """

    def __init__(
        self,
        config: Config,
        layout: RankLayout,
        count_packs: Callable[[int, int | None], int],
        phase_starts: Callable[[Cursor], Sequence[tuple[int, int]]],
    ) -> None:
        self.layouts = phase_layouts(config, layout)
        self._count_packs, self._phase_starts = count_packs, phase_starts
        self.is_uniform = len({each.batch_size for each in self.layouts}) == 1

    @classmethod
    def of(cls, stream: PackStream, layout: RankLayout) -> "StepCounter":
        def phase_starts(cursor: Cursor) -> Sequence[tuple[int, int]]:
            return stream.progress_at(max(cursor, stream.origin.cursor)).phase_starts

        return cls(stream.planner.config, layout, stream.count_packs, phase_starts)

    def _run_at(self, cursor: Cursor, most: int | None) -> tuple[StepRun, int]:
        """Return up to `most` steps, and the packs of their epoch as far as those had to be counted."""
        (epoch, position), largest = cursor, max(each.global_batch_size for each in self.layouts)
        limit = None if most is None else position + (most + 1) * largest
        packs, starts = self._count_packs(epoch, limit), list[tuple[int, int]]()
        if not self.is_uniform:
            starts += self._phase_starts(Cursor(epoch, packs) if packs == limit else Cursor(epoch + 1, 0))
        phase = bisect.bisect_right(starts, cursor)
        layout, stop = self.layouts[phase], min([*starts[phase:], (epoch, packs)])[1]
        steps = max(-((position - stop) // layout.global_batch_size), 0)
        if not layout.endless:
            steps = min(steps, layout.count_steps(max(packs - position, 0)))
        steps = steps if most is None else min(steps, most)
        if steps and stop < packs and position + steps * layout.global_batch_size >= stop:
            # They are whole, and the next size judges the tail.
            layout = dataclasses.replace(layout, tail="pad")
        return StepRun(cursor, steps, layout), packs

    def first_run(self, cursor: Cursor, most: int) -> StepRun:
        """Return up to `most` steps from the cursor. There are none where the epoch has none left."""
        return self._run_at(cursor, most)[0]

    def runs(self, cursor: Cursor, at_once: int | None = None) -> Iterator[StepRun]:
        """Yield the steps from the cursor to the data's end. It plans `at_once` ahead, or else an epoch."""
        empty = 0
        while empty <= MAX_SKIPPED_EMPTY_EPOCHS:
            run, packs = self._run_at(cursor, at_once)
            if run.steps:
                yield run
                cursor, empty = run.cursor_of(run.steps), 0
            else:
                cursor = Cursor(cursor.epoch + 1, max(cursor.position - packs, 0) * run.layout.endless)
                empty += not cursor.position or not packs

    def in_epoch(self, cursor: Cursor) -> int:
        """Return the steps from the cursor to the end of its epoch."""
        if self.is_uniform:
            return self.layouts[0].count_steps(self._count_packs(cursor.epoch, None) - cursor.position)
        return sum(run.steps for run in self.runs_in_epoch(cursor))

    def runs_in_epoch(self, cursor: Cursor, most: int | None = None) -> Iterator[StepRun]:
        """Yield the steps from the cursor to the end of its epoch, or only the first `most`."""
        while (run := self._run_at(cursor, most)[0]).steps:
            yield run
            cursor, most = run.cursor_of(run.steps), most and most - run.steps

    def between(self, start: Cursor, end: Cursor) -> int:
        """Return the steps that take the packs from one cursor up to another."""
        if self.is_uniform:
            return count_steps_between(self._count_packs, self.layouts[0], start, end)
        steps = 0
        for run in self.runs(start) if start < end else ():
            if run.start >= end:
                break
            if run.cursor_of(run.steps) >= end:
                return steps - (run.start.position - end.position) // run.layout.global_batch_size
            steps += run.steps
        return steps

    def in_run(self, end: Cursor, epoch: int, ended: Mapping[int, int]) -> int:
        """Return the steps from the run's start. Before `epoch`, `ended` epochs had each number of packs."""
        if not self.is_uniform:
            return self.between(Cursor(0, 0), end)
        lengths = Counter(ended)
        lengths.update(self._count_packs(earlier, None) for earlier in range(epoch - lengths.total()))
        return count_steps_between(self._count_packs, self.layouts[0], Cursor(epoch, 0), end, lengths)

    def skip(self, cursor: Cursor, steps: int) -> Cursor:
        """Return where the stream stands after so many more steps."""
        if self.is_uniform:
            return skip_steps(self._count_packs, self.layouts[0], cursor, steps)
        left = steps
        for run in self.runs(cursor, steps):
            if left <= run.steps:
                return skip_steps(self._count_packs, run.layout, run.cursor_of(left - 1), 1)
            left -= run.steps
        raise ConfigError(f"Cannot skip {steps:,} steps: the data ends before that.")
