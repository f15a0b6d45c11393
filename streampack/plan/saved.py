"""A run's progress as it is saved and sent, with enough of the settings to say later what has changed.

A state's `run` is a `SavedRun` without the fields that have their defaults. The comments on the fields say
what they hold, except for these:

- `cursor` is the epoch and the position. `phase` and `width` are the phase's number and its width.
- `past`, `phase_length`, `packing` and `settings` serve only to notice changes.
- `lineage` is common to all states of one stream, and names its cached counts of steps.
- Where phases set batch sizes, `step_sizes` has those, `phase_starts` says where each phase began, and
  `step_start` where a step of the current one does.
- A source's `settings` are its weight, passes and selection. Its `cursor` says what it has not yet delivered,
  as `plan/cursor_text.py` describes. `is_named`, `paths` and `is_long_list` exist from version 3 of the
  state.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from streampack.base.checks import FormatError
from streampack.catalog.catalog import Catalog
from streampack.catalog.selection import holdout_rule_in
from streampack.config.schema import HoldoutRule
from streampack.errors import StateError
from streampack.plan.cursor_text import as_text, counts_as_text, counts_from_text, from_text
from streampack.plan.identity import Identity
from streampack.plan.planner import Planner
from streampack.plan.progress import Progress, SourceProgress, Unread
from streampack.plan.waves import digest_of_open

Count = Annotated[int, Field(ge=0, lt=2**60)]
SetWeight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Shards = tuple[Annotated[int, Field(ge=1, lt=2**31)], str]  # their number and digest
# A longer list of paths is saved as one, so that it does not swell the state. It can then only grow.
MOST_SAVED_PATHS = 64
_WHOLE_IN_SETTINGS, _MAX_SAVED_WHERE = 30, 500  # characters of a `where`


class DataChangedError(StateError):
    """A source does not have the shards that a state has read from."""


class SavedModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class SavedPath(SavedModel):
    """A path of a pool, with what the others need to go on without it."""

    name: str
    shards: _Shards
    tokens: Count  # that it holds
    samples: str  # of each shard, as `counts_as_text` gives them

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        counts_from_text(self.samples, self.shards[0])
        return self


class SavedSource(SavedModel):
    tokens: Count  # consumed, in the whole run
    passes: float  # likewise. It is for people: the cursor decides.
    size: Count  # the tokens of a pass
    shards: _Shards
    settings: dict[str, float | str]
    cursor: str
    is_named: bool | None = None  # by the user, and not by its path. States of version 2 do not say.
    paths: tuple[SavedPath, ...] = ()  # of a pool
    is_long_list: bool = False  # a pool whose paths are not saved
    where: str | None = None  # in full, if it is too long for `settings` and yet short enough to save
    open_shards: str | None = None  # of a lazy source, a digest of those in which its cursor lies

    def decoded(self, name: str) -> tuple[SourceProgress, list[Unread]]:
        """Its progress, and what each of its lanes has not yet given."""
        try:
            return from_text(self.cursor, self.tokens)
        except FormatError as error:
            raise damaged_cursor(name, str(error)) from None


def damaged_cursor(name: str, problem: str) -> StateError:
    return StateError(f"The state's cursor of source {name} is damaged: {problem}. Use another checkpoint.")


class SavedRun(SavedModel):
    cursor: tuple[Count, Count]
    tokens: tuple[Count, Count, Count, Count]  # of the run, the epoch, its weighted sources, the phase
    phase: Count
    width: Count
    past: str  # a digest of the phases that have ended
    phase_length: Count | None
    packing: str  # a digest of all else that decides how samples are packed
    settings: str  # a digest of all data and settings
    lineage: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
    sources: dict[str, SavedSource]  # in the config's order
    retired: dict[str, SavedSource] = {}  # those that have left the config, and may come back
    epoch_lengths: tuple[tuple[Count, Count], ...] = ()  # as in `Progress`
    takes_turns: bool = False  # likewise
    batch_size: Annotated[int, Field(ge=0, lt=2**31)] = 0  # likewise
    step_sizes: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = ()  # likewise
    phase_starts: tuple[tuple[Count, Count], ...] = ()  # likewise
    step_start: Count = 0  # likewise
    weights: tuple[SetWeight, ...] = ()  # of the sources, from `set_weights`
    new_weights: tuple[SetWeight, ...] | None = None  # asks a resume to set these; no state holds them

    @property
    def known(self) -> dict[str, SavedSource]:
        """A new dict of all the sources that the run has ever had."""
        return self.sources | self.retired

    @property
    def holdout_rule(self) -> HoldoutRule | None:
        """The rule by which the run holds samples out, if it does."""
        texts = (source.settings.get("holdout") for source in self.sources.values())
        return next((holdout_rule_in(str(text)) for text in texts if text), None)


def unique_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def paths_of(catalog: Catalog, entries: range, shard_count: int) -> tuple[SavedPath, ...]:
    """Some entries as the paths of a pool that ends after so many shards."""
    paths, end = [], catalog.entries[entries.start].shards.start + shard_count
    for entry in catalog.entries[entries.start : entries.stop]:
        shards = range(entry.shards.start, min(entry.shards.stop, end))
        summaries = [catalog.shards[shard].summary for shard in shards]
        paths.append(
            SavedPath.model_construct(
                name=entry.name,
                shards=(len(shards), catalog.digest_of(shards)),
                tokens=sum(summary.tokens for summary in summaries),
                samples=counts_as_text([summary.samples for summary in summaries]),
            )
        )
    return tuple(paths)


def passes_of(planner: Planner, at: Progress, number: int) -> float:
    source = at.sources[number]
    tokens = source.pass_tokens and planner.phases[at.phase].packers[number].totals_per_pass.tokens
    return round(source.passes + min(source.pass_tokens / max(tokens, 1), 1.0), 4)


# A data worker saves the run after every step.
_POOLS: weakref.WeakKeyDictionary[Identity, dict[int, tuple[SavedPath, ...]]] = weakref.WeakKeyDictionary()


def _saved_source(planner: Planner, at: Progress, number: int) -> SavedSource:
    source, progress = planner.catalog.sources[number], at.sources[number]
    entries, where = planner.catalog.entries_of(source), source.config.where
    is_long_list = len(entries) > MOST_SAVED_PATHS
    pools = _POOLS.setdefault(planner.identity, {})
    if number not in pools and len(entries) > 1 and not is_long_list:
        pools[number] = paths_of(planner.catalog, entries, len(source.shards))
    return SavedSource.model_construct(
        tokens=progress.tokens,
        passes=passes_of(planner, at, number),
        size=planner.phases[at.phase].packers[number].totals_per_pass.tokens,
        shards=planner.identity.shards[number],
        settings=planner.identity.of_sources(at.phase)[number],
        cursor=as_text(progress, planner.unread(at, number)),
        is_named=bool(source.config.name),
        paths=pools.get(number, ()),
        is_long_list=is_long_list,
        where=where if where and _WHOLE_IN_SETTINGS < len(where) <= _MAX_SAVED_WHERE else None,
        open_shards=digest_of_open(planner.phases[at.phase].packers[number], progress),
    )


def save(
    planner: Planner,
    at: Progress,
    lineage: str,
    retired: Mapping[str, SavedSource],
    only: Iterable[int] | None = None,
) -> SavedRun:
    """With `only`, the result holds just the sources with those numbers."""
    identity, phase = planner.identity, planner.phases[at.phase]
    numbers = range(len(planner.names)) if only is None else only
    sources = {planner.names[number]: _saved_source(planner, at, number) for number in numbers}
    return SavedRun(
        cursor=at.cursor,
        tokens=(at.tokens, at.epoch_tokens, at.weighted_tokens, at.phase_tokens),
        phase=at.phase,
        width=phase.width,
        past=identity.past(at.phase),
        phase_length=phase.tokens,
        packing=identity.packing,
        settings=identity.settings,
        lineage=lineage,
        sources=sources,
        retired=dict(retired),
        epoch_lengths=at.epoch_lengths,
        takes_turns=at.takes_turns,
        step_sizes=at.step_sizes,
        phase_starts=at.phase_starts,
        step_start=at.step_start,
        weights=phase.set_weights,
        batch_size=at.batch_size,
    )
