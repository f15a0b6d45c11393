"""Going on from a saved run under today's data and settings."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from streampack.base.checks import FormatError, check
from streampack.config.schema import WRAPPED
from streampack.errors import StateError
from streampack.plan.cursor import Cursor
from streampack.plan.cursor_text import as_text, from_text
from streampack.plan.identity import SELECTING
from streampack.plan.planner import Planner
from streampack.plan.progress import PASS, Progress, SourceProgress, Unread
from streampack.plan.saved import SavedRun, SavedSource, save
from streampack.plan.settings import changed_since, digest


class Resumed(NamedTuple):
    standing: Progress
    lineage: str
    retired: dict[str, SavedSource]
    changes: list[str]  # in the sources and phases; the width and other settings are compared with the state


def _selecting(settings: Mapping[str, float | str]) -> dict[str, float | str]:
    return {key: value for key, value in settings.items() if key in SELECTING}


def _phase_now(plan: Planner, saved: SavedRun, changes: list[str]) -> tuple[int, int]:
    """The phase and its tokens so far. If the past was edited, the run's tokens decide."""
    phases, tokens, used = plan.config.phases, saved.tokens[0], saved.tokens[3]
    if saved.phase < len(phases) and plan.identity.past(saved.phase) == saved.past:
        length = phases[saved.phase].tokens
        if length in (None, saved.phase_length) or length > used - saved.width:
            return saved.phase, used
    changes.append(f"data.phases differs within the {tokens:,} tokens that have been consumed")
    for number, phase in enumerate(phases[:-1]):
        assert phase.tokens
        if tokens < phase.tokens:
            return number, tokens
        tokens -= phase.tokens
    return len(phases) - 1, tokens


def _has_shards_of(plan: Planner, number: int, saved: SavedSource) -> bool:
    count, ours = saved.shards[0], plan.identity.shards[number]
    return saved.shards == ours or (
        count < ours[0] and plan.identity.first_shards(number, count) == saved.shards[1]
    )


def _matches(plan: Planner, saved: SavedRun, changes: list[str]) -> list[str | None]:
    """Each source's name in the saved run. One that has only been renamed is known by its samples."""
    gone, found = [name for name in saved.sources if name not in plan.names], list[str | None]()
    for number, name in enumerate(plan.names):
        alike = (
            old
            for old in gone
            if _has_shards_of(plan, number, saved.sources[old])
            and _selecting(saved.sources[old].settings)
            == plan.identity.selected(number, saved.sources[old].shards[0])
        )
        if name in saved.sources or name in saved.retired:
            found.append(name)
            changes += [f"source {name} is back"] * (name not in saved.sources)
        elif old := next(alike, None):
            gone.remove(old)
            found.append(old)
            changes.append(f"source {old} is now called {name}")
        else:
            found.append(None)
            changes.append(f"source {name} is new")
    changes += [f"source {name} is gone" for name in gone]
    kept = [name for name in found if name in saved.sources]
    if kept != [name for name in saved.sources if name in kept]:
        changes.append("the sources are listed in another order")
    return found


def _decoded(
    name: str, saved: SavedSource, plan: Planner | None = None, number: int = 0
) -> tuple[SourceProgress, list[Unread]]:
    """With a plan, every position is checked against its shards."""
    try:
        source, unread = from_text(saved.cursor, saved.tokens)
        if plan and (leg := source.leg):
            check(leg.end <= saved.shards[0], "it names shards that there were not")
            for lane, (standing, now) in enumerate(zip(source.lanes, unread, strict=True)):
                own = plan.phases[0].packers[number].lane(leg, lane)
                for each in (standing.anchor, now):
                    edges = each.table["position"][[0, -1]].tolist() if each.spans else []
                    check(
                        own.start <= each.mark <= own.stop and all(at in own for at in edges),
                        "it lies outside its shards",
                    )
    except FormatError as error:
        raise StateError(
            f"The state's cursor of source {name} is damaged: {error}. Use another checkpoint."
        ) from None
    return source, unread


def _retired(name: str, saved: SavedSource) -> SavedSource:
    source, unread = _decoded(name, saved)
    source = source.packed_anew(unread)._replace(weight=0, deficit=0, epoch_began=-1)
    return saved.model_copy(update={"settings": {}, "cursor": as_text(source, unread)})


def _carried(
    plan: Planner, saved: SavedRun, phase: int, number: int, old: str, changes: list[str]
) -> tuple[SourceProgress, list[Unread]]:
    """A source's standing, and what it says is unread."""
    identity, name = plan.identity, plan.names[number]
    before = saved.sources.get(old) or saved.retired[old]
    if not _has_shards_of(plan, number, before):
        raise StateError(
            f"Source {name} no longer begins with the {before.shards[0]:,} shards that it had when the "
            "state was saved, so its unread samples are unknown. New shards must come after the old, and "
            "data.exclude leaves one out. To read other data from its start, give it another name."
        )
    settings = identity.of_sources(phase)[number]
    if added := identity.shards[number][0] - before.shards[0]:
        changes.append(f"source {name} has {added:,} more shards")
        amounts = {key: value for key, value in settings.items() if key not in SELECTING}
        settings = amounts | identity.selected(number, before.shards[0])
    if old in saved.sources:
        changes += changed_since(before.settings, settings, f"source {name}'s ")
    source, unread = _decoded(name, before, plan, number)
    packs_alike = (plan.phases[phase].width, identity.packing) == (saved.width, saved.packing)
    if packs_alike and not added and _selecting(before.settings) == _selecting(settings):
        return source, unread
    own, known = plan.phases[phase], before.shards[0]
    old_shards = plan.catalog.sources[number].shards[:known]
    size = (
        plan.pieces.at(own.width).totals_of(old_shards) if added else own.packers[number].totals_per_pass
    ).tokens
    source = source.packed_anew(unread).resized(before.size, size)
    if added and not source.leg and source.passes * PASS >= own.demands[number].most:
        # No further pass may begin, so the last one goes on.
        leg, lanes = own.packers[number].begin_order(source.passes - 1, known)
        source = SourceProgress(source.passes - 1, leg, lanes, source.tokens, size, deficit=source.deficit)
    return source, [lane.anchor for lane in source.lanes]


def resume(plan: Planner, saved: SavedRun) -> Resumed:
    """Every source keeps what it has read. What it has not is packed anew only where that must be."""
    identity, changes = plan.identity, list[str]()
    phase, phase_tokens = _phase_now(plan, saved, changes)
    known, old_names = saved.retired | saved.sources, _matches(plan, saved, changes)
    carried = [
        (SourceProgress(), []) if old is None else _carried(plan, saved, phase, number, old, changes)
        for number, old in enumerate(old_names)
    ]
    sources = [source for source, _ in carried]
    retired = {name: _retired(name, each) for name, each in known.items() if name not in old_names}
    standing = Progress(tuple(sources), Cursor(*saved.cursor), *saved.tokens[:3], phase, phase_tokens)
    # Older states list overlapping rows differently, and no user can have edited `wrapped`.
    is_checked = not (plan.config.packing.algorithm == WRAPPED and plan.config.packing.overlap)
    for number, (_, unread) in enumerate(carried):
        if is_checked and plan.unread(standing, number) != unread:
            changes.append(f"the packer makes other packs of source {plan.names[number]} than it did")
            sources[number] = sources[number].packed_anew(unread)
    standing = dataclasses.replace(standing, sources=tuple(sources))
    is_changed = bool(changes) or saved.width != plan.phases[phase].width
    if saved.settings == identity.settings and not is_changed:
        return Resumed(standing, saved.lineage, retired, changes)
    goes_by_passes = [
        own.epoch_began >= 0 or demand.passes
        for own, demand in zip(sources, plan.phases[phase].demands, strict=True)
    ]
    if is_changed or any(goes_by_passes):  # otherwise only the future differs
        standing = plan.weighed(standing)
    if standing.cursor.position and not len(ahead := plan.advance(standing, 1)):
        standing = ahead.after  # the changes have left nothing of this epoch
    return Resumed(standing, digest([saved.model_dump(), identity.settings], 24), retired, changes)


def carried_over(plan: Planner, saved: SavedRun) -> tuple[SavedRun, list[str]]:
    """The run as it would be saved now, and what has changed."""
    found = resume(plan, saved)
    return save(plan, found.standing, found.lineage, found.retired), found.changes
