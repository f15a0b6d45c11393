"""How a trainer knows its saved run at every step without asking: an update travels with each batch.

An update holds only the sources that its step has touched. The step also puts every other source further
behind its share, but by its weight times the step's tokens. The trainer adds that when a state is wanted.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from pydantic import BaseModel, TypeAdapter

from streampack.base.checks import check
from streampack.plan.cursor_text import as_text
from streampack.plan.progress import Cursor, Progress, SourceProgress
from streampack.plan.saved import SavedRun, SavedSource, save
from streampack.plan.stream import PackStream

_MAX_STEPS, _MAX_LANE_STEPS = 256, 8192  # in one answer


class Update(BaseModel):
    run: SavedRun  # with only the sources that the step has touched
    # Theirs, among all sources. Names may come from paths, and then differ from worker to worker.
    numbers: list[int]

    @classmethod
    def whole(cls, run: SavedRun) -> "Update":
        """The update that leads to a run from any earlier one of its stream."""
        return cls(run=run, numbers=list(range(len(run.sources))))


_UPDATES = TypeAdapter(list[Update])


def max_steps(stream: PackStream) -> int:
    """The most steps that an answer may hold. Each one's update takes a look at every source's lanes."""
    lanes = len(stream.planner.names) * stream.planner.config.data.lanes + 4 * stream.origin.batch_size
    return min(max(_MAX_LANE_STEPS // lanes, 1), _MAX_STEPS)


def _after_waiting(source: SourceProgress, tokens: int) -> SourceProgress:
    """A source's progress once the others have given so many tokens."""
    return source._replace(deficit=source.deficit + source.weight * tokens)


def _advanced(stream: PackStream, progress: Progress, cursor: Cursor) -> Progress:
    """What `progress_at(cursor)` returns, in less time where it lies just after `progress`."""
    if progress.cursor.epoch < cursor.epoch:
        return stream.progress_at(cursor)
    while progress.cursor < cursor:
        progress = stream.planner.advance(progress, cursor.position - progress.cursor.position).after
    return progress


def _updates(stream: PackStream, before: Progress, cursors: Iterable[Cursor]) -> Iterator[Update]:
    for cursor in cursors:
        after = _advanced(stream, before, cursor)
        tokens, is_new_phase = after.tokens - before.tokens, after.phase != before.phase
        touched = [
            number
            for number, (old, new) in enumerate(zip(before.sources, after.sources, strict=True))
            if is_new_phase or new != _after_waiting(old, tokens)
        ]
        yield Update(run=save(stream.planner, after, stream.lineage, {}, touched), numbers=touched)
        before = after


def encode_updates(stream: PackStream, start: Progress, cursors: Iterable[Cursor]) -> bytes:
    """The updates from `start` to each of the cursors in turn. A pool's paths never change, and stay out."""
    updates = list(_updates(stream, start, cursors))
    unchanging = {"__all__": {"run": {"sources": {"__all__": {"paths"}}}}}
    return _UPDATES.dump_json(updates, exclude=unchanging, exclude_defaults=True)


def decode_updates(data: bytes, cursors: Sequence[Cursor], source_count: int) -> list[Update]:
    """The updates that lead to these cursors. Any others raise a FormatError or a ValidationError."""
    updates = _UPDATES.validate_json(data)
    check([update.run.cursor for update in updates] == list(cursors), "its progress is of other steps")
    for update in updates:
        are_known = all(0 <= number < source_count for number in update.numbers)
        check(are_known and len(update.numbers) == len(update.run.sources), "it has other sources")
    return updates


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """Calling it returns the saved run that `updates` lead to."""

    base: SavedRun  # any earlier run of the same stream
    # The sources that were touched between the base and the updates, each with the run's tokens at the time.
    touched: dict[int, tuple[SavedSource, int]]
    updates: Sequence[Update] = ()

    def _all_touched(self) -> dict[int, tuple[SavedSource, int]]:
        return self.touched | {
            number: (source, update.run.tokens[0])
            for update in self.updates
            for number, source in zip(update.numbers, update.run.sources.values(), strict=True)
        }

    def followed_by(self, updates: Sequence[Update]) -> dict[Cursor, "Bookmark"]:
        """A bookmark after each of some further updates. None of them keeps this one's updates alive."""
        touched = self._all_touched()
        return {
            Cursor(*update.run.cursor): Bookmark(self.base, touched, updates[:count])
            for count, update in enumerate(updates, 1)
        }

    def __call__(self) -> SavedRun:
        if not self.updates:
            return self.base
        last, touched, sources = self.updates[-1].run, self._all_touched(), {}
        for number, (name, in_base) in enumerate(self.base.sources.items()):
            source, run_tokens = touched.get(number, (in_base, self.base.tokens[0]))
            text = source.cursor
            if waited := last.tokens[0] - run_tokens:
                progress, unread = source.decoded(name)
                text = as_text(_after_waiting(progress, waited), unread)
            sources[name] = source.model_copy(update={"cursor": text, "paths": in_base.paths})
        return last.model_copy(update={"sources": sources, "retired": self.base.retired})
