"""A run's course: where it departed from going straight on, so that any of its steps can be planned again.

It has an entry for each resume under other settings or ranks, each skip and each `set_weights`. A state holds
the latest entries, and names the file of the course's log that holds those before them.
"""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from streampack import __version__
from streampack.config.schema import AUTO, MicroBatchConfig
from streampack.plan.costs import CostModel
from streampack.plan.progress import Cursor
from streampack.plan.saved import Count, SavedModel, SavedRun, SetWeight
from streampack.plan.settings import digest
from streampack.plan.steps import RankLayout

MAX_STATE_BYTES = 2048  # of entries, unless one alone has more
NAME_LENGTH = 16  # of a digest that names a stream, its settings, or a file of the log
_Name = Annotated[str, Field(pattern=f"^[0-9a-f]{{1,{NAME_LENGTH}}}$")]
_Whole = Annotated[int, Field(ge=0, lt=2**31)]
_Positive = Annotated[int, Field(ge=1, lt=2**31)]


class Division(SavedModel):
    """What cuts the stream into steps, and divides each among the ranks."""

    world_size: Annotated[int, Field(ge=1, le=1 << 20)]
    batch_size: _Positive
    tail: Literal["pad", "drop"] = "pad"
    endless: bool = False
    balance: Literal["auto", "none", "kk"] = "auto"

    # What else `balance: auto` goes by. It is left out where it decides nothing.
    mb_spec: MicroBatchConfig = MicroBatchConfig()
    rows: Literal["packed", "unshared", "padded"] = "packed"
    costs: tuple[_Whole, _Whole, _Whole] = CostModel()

    @classmethod
    def of(cls, layout: RankLayout, **dealing: Any) -> "Division":
        is_dealt = layout.world_size > 1 and layout.balance == AUTO
        fields = {key: value for key, value in vars(layout).items() if key != "rank"}
        return cls(**fields, **dealing if is_dealt else {})

    @property
    def layout(self) -> RankLayout:
        return RankLayout(0, self.world_size, self.batch_size, self.tail, self.endless, self.balance)


class Entry(SavedModel):
    """How the run went on from a cursor, until the next entry."""

    version: Annotated[str, Field(max_length=40)]  # of Streampack
    settings: _Name
    lineage: _Name
    division: Division
    cursor: tuple[Count, Count]
    batches: Count = 0  # that were delivered before it
    step: Count = 0  # the trainer's number for its first batch
    into_step: Count = 0  # the batches of that step that came before it
    accumulate: _Positive = 1
    weights: tuple[SetWeight, ...] | None = None  # what `set_weights` was given here

    @property
    def run_name(self) -> str:
        """What the log calls the run that stood here."""
        return f"{self.lineage}-{self.cursor[0]}-{self.cursor[1]}"


class _SavedEntries(SavedModel):
    entries: tuple[dict[str, Any], ...] = ()  # each with only what differs from the one before
    earlier: _Name | None = None


class _SavedCourse(_SavedEntries):
    batches: Count = 0
    step: Count = 0
    into_step: Count = 0
    accumulate: _Positive = 1
    is_late: bool = False
    is_straight: bool = True  # whether the next batch needs no entry, if nothing changes


def names_of(run: SavedRun) -> tuple[str, str]:
    """Return what entries call a run's settings and its lineage."""
    return run.settings[:NAME_LENGTH], run.lineage[:NAME_LENGTH]


def _shortened(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    before = {name: field.default for name, field in Entry.model_fields.items()}
    short = []
    for entry in map(vars, entries):
        short.append({key: value for key, value in entry.items() if value != before[key]})
        if "division" in short[-1]:
            short[-1]["division"] = entry["division"].model_dump(exclude_defaults=True)
        before = entry
    return short


def _restored(short: Sequence[dict[str, Any]]) -> tuple[Entry, ...]:
    fields, entries = dict[str, Any](), []
    for each in short:
        fields |= each
        entries.append(Entry.model_validate(fields))
    return tuple(entries)


def _as_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def parse_earlier(text: bytes) -> tuple[tuple[Entry, ...], str | None]:
    """Return the entries in a file of the log, and the name of the one before. It may raise a ValueError."""
    saved = TypeAdapter(_SavedEntries).validate_json(text)
    return _restored(saved.entries), saved.earlier


def name_of_earlier(text: str) -> str:
    return digest(text, NAME_LENGTH)


# Takes the name and the text of entries that leave the state.
Archive = Callable[[str, str], None]


class Course(NamedTuple):
    """The course up to the last batch that was delivered. Each method returns a further one."""

    entries: tuple[Entry, ...] = ()
    earlier: str | None = None  # names the entries before those
    batches: int = 0
    step: int = 0  # these three are as in `Entry`, for the next batch
    into_step: int = 0
    accumulate: int = 1
    is_late: bool = False  # it begins at a state of a release that kept no course
    end: Cursor | None = None  # where the next batch must begin to need no entry
    # For the log, by name: the runs after this process's first change and after its latest.
    origins: tuple[tuple[str, SavedRun], ...] = ()
    unrecorded: SavedRun | None = None  # the run of such a state, until the course has its first entry

    def _with_entry(
        self, names: tuple[str, str], division: Division, cursor: Cursor, archive: Archive, **more: Any
    ) -> "Course":
        if (run := self.unrecorded) is not None:
            course = self._replace(unrecorded=None)._with_origin(run, division, Cursor(*run.cursor), archive)
            return course._with_entry(names, division, cursor, archive, **more)
        counts = {key: getattr(self, key) for key in ("batches", "step", "into_step", "accumulate")}
        entry = Entry(
            version=__version__,
            settings=names[0],
            lineage=names[1],
            division=division,
            cursor=cursor,
            **counts | more,
        )
        entries, earlier = (*self.entries, entry), self.earlier
        if self.entries and len(_as_text(_shortened(entries))) > MAX_STATE_BYTES:
            text = _as_text({"entries": _shortened(self.entries), "earlier": earlier})
            entries, earlier = (entry,), name_of_earlier(text)
            archive(earlier, text)
        return self._replace(entries=entries, earlier=earlier, end=cursor)

    def _with_origin(
        self, run: SavedRun, division: Division, cursor: Cursor, archive: Archive, **more: Any
    ) -> "Course":
        course = self._with_entry(names_of(run), division, cursor, archive, **more)
        return course._replace(origins=(*course.origins[:1], (course.entries[-1].run_name, run)))

    def going_on(
        self, cursor: Cursor, division: Division, run: Callable[[], SavedRun], archive: Archive
    ) -> "Course":
        """With an entry for a batch that begins at the cursor, if it does not follow from the last one."""
        last = self.entries[-1] if self.entries else None
        if last and (self.end, last.division) == (cursor, division):
            return self
        return self._with_entry(names_of(run()), division, cursor, archive)

    def after(self, cursor: Cursor, *, is_batch: bool, ends_step: bool) -> "Course":
        """Once the stream stands at the cursor. An epoch's end also ends a step that is still short."""
        step, into_step = self.step, self.into_step + is_batch
        if into_step >= self.accumulate or (ends_step and into_step):
            step, into_step = step + 1, 0
        return self._replace(batches=self.batches + is_batch, step=step, into_step=into_step, end=cursor)

    def numbered(self, step: int, accumulate: int) -> "Course":
        """Once the trainer has said that the next batch begins the step with this number."""
        if (step, 0, accumulate) == (self.step, self.into_step, self.accumulate):
            return self
        return self._replace(step=step, into_step=0, accumulate=accumulate, end=None)

    def restarted(self, *, keeps_stream: bool) -> "Course":
        """Once the run is back at its start. It keeps what set the weights there, if those still hold."""
        entries = tuple(each for each in self.entries if (each.batches, each.cursor) == (0, (0, 0)))
        if keeps_stream and len({each.lineage for each in entries}) > 1:
            return Course(entries, origins=self.origins)
        return Course()

    def changed(
        self,
        before: SavedRun,
        after: SavedRun,
        division: Division,
        archive: Archive,
        weights: tuple[float, ...] | None = None,
    ) -> "Course":
        """Once a saved run has been carried over to other settings or weights."""
        course, cursor = self, Cursor(*before.cursor)
        if not self.entries or self.entries[-1].lineage != names_of(before)[1]:
            course = self._with_entry(names_of(before), division, cursor, archive)
        return course._with_origin(after, division, cursor, archive, weights=weights)

    def resumed(self, before: SavedRun, after: SavedRun, division: Division, archive: Archive) -> "Course":
        """Once a state's run has been carried over. Only a course that has seen its start can replay it."""
        if self.is_late and not self.entries:
            return self._replace(unrecorded=after)
        is_upgraded = bool(self.entries) and self.entries[-1].version != __version__
        if before.lineage == after.lineage and not is_upgraded:
            return self
        return self.changed(before, after, division, archive)

    def saved(self, cursor: Cursor) -> dict[str, Any] | None:
        """Return what a state at the cursor holds of it, or None if it needs nothing."""
        is_unused = not self.entries and (self.step, self.accumulate) == (0, 1)
        if is_unused and (self.is_late or cursor == (0, 0)):
            return None
        fields = {key: getattr(self, key) for key in _SavedCourse.model_fields.keys() & self._fields}
        fields |= {"entries": _shortened(self.entries), "is_straight": self.end == cursor}
        return _SavedCourse(**fields).model_dump(mode="json", exclude_defaults=True)

    @classmethod
    def restored(cls, saved: Any, cursor: Cursor) -> "Course":
        """Return the course that a state at the cursor holds. It may raise a ValidationError."""
        if saved is None:
            return cls(is_late=cursor != (0, 0))
        course = _SavedCourse.model_validate(saved)
        fields = {key: value for key, value in course if key in cls._fields}
        fields["entries"] = _restored(course.entries)
        return cls(**fields, end=cursor if course.is_straight else None)
