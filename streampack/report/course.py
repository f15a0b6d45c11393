"""Walking a run's course: each step as its trainer numbered it, planned again under the settings it had."""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streampack import __version__
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.catalog.opening import open_sources
from streampack.config.load import ConfigLike, load_config
from streampack.errors import ConfigError, StateError, StreampackError
from streampack.loader.feed.course_log import CONFIG_FILE, ENTRIES_FILE, LOG_FOLDER, RUN_FILE, default_folder
from streampack.loader.feed.schedule import Schedule
from streampack.plan.assigning import Work
from streampack.plan.costs import CostModel
from streampack.plan.course import Course, Division, Entry, name_of_earlier, parse_earlier
from streampack.plan.packs import Packs
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.step_sizes import StepCounter
from streampack.plan.steps import RankLayout, plan_steps
from streampack.plan.stream import PackStream
from streampack.report.target import Target

_MAX_EPOCHS = 1000  # that are passed in search of a step after the checkpoint
_PACKS_AT_ONCE = 1 << 14


class CourseBatch(NamedTuple):
    """One batch of every rank."""

    target: Target  # as the run was then: the packs' shard numbers are those of its catalog
    start: Cursor
    by_rank: list[Packs]  # an empty pack is filler


class CourseStep(NamedTuple):
    number: int  # as the trainer called it
    batches: list[CourseBatch]  # several where gradients were accumulated
    is_past: bool  # whether it began before the checkpoint


class _Log:
    """The files that a state's course points to."""

    def __init__(self, target: Target) -> None:
        beside = os.path.dirname(os.path.abspath(target.checkpoint.file)) if target.checkpoint else ""
        self._folders = [os.path.join(beside, LOG_FOLDER), default_folder(target.config)]

    def read(self, name: str) -> bytes | None:
        for folder in self._folders:
            try:
                with open(os.path.join(folder, name), "rb") as file:
                    return file.read()
            except OSError:
                continue
        return None

    def lacking(self, name: str) -> str:
        return (
            f"{name}, which is missing or damaged in {' and in '.join(self._folders)}. Give the folder "
            "of the run's log as storage.course_dir=DIR"
        )


class _Replay:
    """Gives the stream of each entry: from the run that was logged there, or by way of the one before."""

    def __init__(self, target: Target, course: Course, configs: Sequence[ConfigLike]) -> None:
        self._target, self._log, self._is_late = target, _Log(target), course.is_late
        self._given = [Planner(config, open_sources(config)) for config in map(load_config, configs)]
        self._logged: dict[str, Planner] = {}
        self._last: tuple[int, PackStream] | None = None
        parts, self.missing = [course.entries], course.earlier
        while self.missing and (text := self._log.read(ENTRIES_FILE.format(self.missing))):
            if name_of_earlier(text.decode(errors="replace")) != self.missing:
                break
            entries, self.missing = parse_earlier(text)
            parts.append(entries)
        self.entries = [entry for part in reversed(parts) for entry in part]

    def lacks_entries(self) -> StateError:
        return StateError(
            f"The state holds its course from step {self.entries[0].step:,} on. What came before is in "
            f"{self._log.lacking(ENTRIES_FILE.format(self.missing))}, or name an earlier checkpoint."
        )

    def _logged_planner(self, text: bytes) -> Planner:
        """Sources that today's config has too are opened where they lie today, without appended shards."""
        logged, today = json.loads(text), self._target.config
        paths = {source.name: source.path for source in today.data.sources if source.name}
        for source in logged["config"]["data"]["sources"]:
            source["path"] = paths.get(source.get("name"), source["path"])
        config = load_config(logged["config"]).model_copy(update={"storage": today.storage})
        return Planner(config, open_sources(config).without_appended(logged["shards"]))

    def _planners(self, entry: Entry, problems: list[str]) -> Iterator[Planner]:
        today, name = self._target.require_stream("--step").planner, CONFIG_FILE.format(entry.settings)
        if today.identity.settings.startswith(entry.settings):
            yield today
        yield from self._given
        if (text := self._log.read(name)) is None:
            problems.append(f"That is logged in {self._log.lacking(name)}.")
            return
        try:
            self._logged[name] = self._logged.get(name) or self._logged_planner(text)
        except (StreampackError, ValueError, LookupError, TypeError, AttributeError) as error:
            problems.append(f"The logged one, {name}, cannot be opened: {error}")
            return
        yield self._logged[name]
        problems.append(f"The logged one, {name}, gives other samples today: its data or exclusions differ.")

    def _stream(self, entry: Entry, run: SavedRun | None) -> PackStream | None:
        """Return the entry's stream from a run, or from the start. None if that leads to another."""
        problems, size = list[str](), entry.division.layout.global_batch_size
        for planner in self._planners(entry, problems):
            try:
                stream = PackStream(planner, run, size)
            except StreampackError:
                continue
            if stream.planner.identity.settings.startswith(entry.settings):
                return stream if stream.lineage.startswith(entry.lineage) else None
        if run is None:
            return None
        raise self._lacks_config(entry, problems)

    def _lacks_config(self, entry: Entry, problems: list[str]) -> StateError:
        return StateError(
            f"Inspecting lacks the config that the run had from step {entry.step:,} on. {' '.join(problems)} "
            "Or give that config, with its data and exclusions as they were, as --earlier CONFIG."
        )

    def _base(self, index: int) -> PackStream | None:
        """Return an entry's stream, if that takes no entry before it."""
        entry = self.entries[index]
        if entry.version != __version__:
            raise StateError(
                f"From step {entry.step:,} on, the run was planned by Streampack {entry.version}, and this "
                f"is {__version__}, which may pack otherwise. Inspect those steps with that release."
            )
        if text := self._log.read(RUN_FILE.format(entry.run_name)):
            try:
                run = SavedRun.model_validate_json(text)
            except ValueError:  # the way from the entry before leads there too
                return None
            return self._stream(entry, run)
        is_new = not index or entry.lineage != self.entries[index - 1].lineage
        is_resumed = not index and (self._is_late or self.missing)
        return self._stream(entry, None) if is_new and not is_resumed and entry.weights is None else None

    def _lacks_base(self, entry: Entry) -> StateError:
        problems = list[str]()
        planners = self._planners(entry, problems)
        if not any(planner.identity.settings.startswith(entry.settings) for planner in planners):
            return self._lacks_config(entry, problems)
        return StateError(
            f"Inspecting lacks where the sources stood at step {entry.step:,}. That is logged in "
            f"{self._log.lacking(RUN_FILE.format(entry.run_name))}."
        )

    def stream_of(self, index: int) -> PackStream:
        known = index
        while True:
            is_last = self._last is not None and self._last[0] == known
            if stream := self._last[1] if self._last and is_last else self._base(known):
                break
            if not known:
                raise self.lacks_entries() if self.missing else self._lacks_base(self.entries[0])
            known -= 1
        for before, entry in itertools.pairwise(self.entries[known : index + 1]):
            if entry.lineage != before.lineage:
                run = stream.saved_at(Cursor(*entry.cursor)).model_copy(update={"new_weights": entry.weights})
                if (following := self._stream(entry, run)) is None:
                    raise self._lacks_base(entry)
                stream = following
        self._last = index, stream
        return stream


def _as_then(target: Target, stream: PackStream, layout: RankLayout) -> Target:
    config = stream.planner.config
    table = stream.planner.pieces.at(min(config.widths))
    return dataclasses.replace(target, config=config, table=table, layout=layout, stream=stream)


def _work(target: Target, division: Division) -> Work:
    schedule = Schedule(
        target.require_stream("--step"), target.layout, MicroBatchSpec(**dict(division.mb_spec))
    )
    schedule.count_as(division.rows, CostModel(*division.costs))
    return schedule.work


def _next_division(target: Target, course: Course) -> Division:
    """The model, which decides the rows and the costs, is taken to stay the same."""
    last, config = course.entries[-1].division if course.entries else None, target.config
    costs = CostModel.chosen(config.loader.cost, CostModel(*last.costs) if last else None)
    return Division.of(
        target.layout, mb_spec=config.mb_spec, rows=last.rows if last else "packed", costs=costs
    )


def _batches(
    target: Target, cursor: Cursor, numbering: Entry | Course, count: int | None, first: int
) -> Iterator[tuple[int, CourseBatch]]:
    """Yield `count` batches from the cursor, or all, with their steps. It leaves out steps before `first`."""
    stream, accumulate = target.require_stream("--step"), numbering.accumulate
    done, epoch = numbering.step * accumulate + numbering.into_step, cursor.epoch  # as if no step were short
    most = max(_PACKS_AT_ONCE // target.layout.global_batch_size, 1)
    ahead, at_once = max(first * accumulate - done, 0) + min(most, 64), 1
    counter = StepCounter.of(stream, target.layout)
    work = _work(
        target, numbering.division if isinstance(numbering, Entry) else _next_division(target, numbering)
    )
    for run in counter.runs(cursor, min(ahead, count or ahead, 1 << 40)):
        if run.start.epoch > epoch and not run.layout.endless:
            done += -done % accumulate
        epoch, steps = run.start.epoch, run.steps if count is None else min(run.steps, count)
        at = min(max(first * accumulate - done, 0), steps)
        is_whole_epoch = (
            not run.start.position and steps < ahead and counter.is_uniform and not run.layout.endless
        )
        is_far = epoch > cursor.epoch + _MAX_EPOCHS or (
            is_whole_epoch and first > (done + steps * _MAX_EPOCHS)
        )
        if count is None and at == steps and is_far and not stream.is_over(epoch + 1):
            raise ConfigError(
                f"--step is {first}, which lies over {_MAX_EPOCHS:,} epochs on. Check --world-size and "
                "loader.batch_size, or name the epoch with --epoch and the step within it."
            )
        while at < steps:
            planned = plan_steps(stream, run.layout, run.cursor_of(at), min(at_once, steps - at), work)
            for assigned in planned.assigned:
                by_rank = [planned.packs.take(packs) for packs in assigned]
                yield (done + at) // accumulate, CourseBatch(target, run.cursor_of(at), by_rank)
                at += 1
            at_once = min(2 * at_once, most)
        done += steps
        if count is not None and not (count := count - steps):
            return


def _ranges_by_entry(
    target: Target, first: int, last: float
) -> Iterator[tuple[Target, Cursor, Entry | Course, int | None]]:
    """Yield the arguments of `_batches` for each entry that has some of these steps, and for the future."""
    course = target.course or Course()
    if course.entries and (course.step, course.into_step) > (first, 0):
        replay = _Replay(target, course, target.earlier)
        entries = replay.entries
        starts = [at for at, entry in enumerate(entries) if (entry.step, entry.into_step) <= (first, 0)]
        if not starts and replay.missing:
            raise replay.lacks_entries()
        for index in range(max(starts, default=0), len(entries)):
            entry, following = entries[index], entries[index + 1] if index + 1 < len(entries) else course
            if entry.step <= last and (count := following.batches - entry.batches):
                then = _as_then(target, replay.stream_of(index), entry.division.layout)
                yield then, Cursor(*entry.cursor), entry, count
    if course.step <= last:
        yield target, target.start, course, None


def _all_batches(target: Target, first: int, last: int | None) -> Iterator[tuple[int, CourseBatch, bool]]:
    stop = math.inf if last is None else last
    for then, cursor, numbering, count in _ranges_by_entry(target, first, stop):
        for number, batch in _batches(then, cursor, numbering, count, first):
            if number > stop:
                break
            yield number, batch, count is not None


def walk_course(target: Target, first: int = 0, last: int | None = None) -> Iterator[CourseStep]:
    """Yield the run's steps numbered `first` to `last`, with their packs by rank. It reads no tokens.

    Those before the target's checkpoint are as they were trained. The later ones are as today's config gives
    them, until the data ends, which it may never do. A `StateError` says what an earlier step lacks.
    """
    for number, group in itertools.groupby(_all_batches(target, first, last), lambda each: each[0]):
        batches = list(group)
        yield CourseStep(number, [batch for _, batch, _ in batches], batches[0][2])
