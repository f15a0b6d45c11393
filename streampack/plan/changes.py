"""Going on from a saved run under today's data and settings.

Each source goes on with its unread samples, and nothing makes up for its earlier share. Appended shards join
the current pass, after those that it began with, even at `max_passes`. If the packing changes, a document
that was partly delivered is split to its end, whatever `overlong` now says, while a chat's turns that have
not begun follow it. If phases that have begun were edited, the tokens consumed decide the current one.

Afterwards, `count_steps` of an earlier epoch and a `rewind` to before the change behave as if the run had
always had the new settings. `count_run_steps` counts the packs that earlier epochs really had, at today's
batch size, unless phases differ in batch size.
"""

import dataclasses
from typing import NamedTuple

from streampack.config.schema import DEFAULT_HOLDOUT_RULE, WRAPPED
from streampack.errors import StateError
from streampack.plan.cursor_text import as_text
from streampack.plan.identity import SELECTING
from streampack.plan.matching import begins_with, describe_matches, match_sources, selecting
from streampack.plan.planner import Planner
from streampack.plan.pools import regroup
from streampack.plan.progress import PASS, Cursor, Progress, SourceProgress, Unread
from streampack.plan.saved import DataChangedError, SavedRun, SavedSource, damaged_cursor, save, unique_name
from streampack.plan.settings import changed_since, digest
from streampack.plan.steering import kept_weights, steer, with_weights
from streampack.plan.waves import digest_of_open
from streampack.plan.widening import passed_over


class Resumed(NamedTuple):
    planner: Planner  # with the sources that the run has, which may pool paths otherwise than a new run
    progress: Progress
    lineage: str
    retired: dict[str, SavedSource]
    changes: list[str]  # in the sources and phases; the width and other settings are compared with the state


def _phase_now(planner: Planner, saved: SavedRun, changes: list[str]) -> tuple[int, int]:
    """The phase and its tokens so far. If the past was edited, the run's tokens decide."""
    phases, tokens, used = planner.config.phases, saved.tokens[0], saved.tokens[3]
    if saved.phase < len(phases) and planner.identity.past(saved.phase) == saved.past:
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


def _checked(
    planner: Planner, phase: int, number: int, saved: SavedSource
) -> tuple[SourceProgress, list[Unread]]:
    """A saved source's progress, with every position checked against its shards."""
    name, packer = planner.names[number], planner.phases[phase].packers[number]
    source, unread = saved.decoded(name)
    if pass_order := source.pass_order:
        if pass_order.end > saved.shards[0]:
            raise damaged_cursor(name, "it names shards that there were not")
        for lane, (in_lane, now) in enumerate(zip(source.lanes, unread, strict=True)):
            if not all(packer.can_hold(pass_order, lane, each) for each in (in_lane.anchor, now)):
                raise damaged_cursor(name, "it lies outside its shards")
    if saved.open_shards and saved.open_shards != digest_of_open(packer, source):
        raise StateError(
            f"The files that source {name} was reading give other samples than when the state was saved, so "
            "its unread ones are unknown. Restore them, and its options under prepare. To read it from its "
            "start, give it another name."
        )
    return source, unread


def _retired(name: str, saved: SavedSource) -> SavedSource:
    source, unread = saved.decoded(name)
    source = source.repacked(unread)._replace(weight=0, deficit=0, epoch_began=-1)
    return saved.model_copy(update={"settings": selecting(saved.settings), "cursor": as_text(source, unread)})


def _carried(
    planner: Planner, saved: SavedRun, phase: int, number: int, old: str, changes: list[str]
) -> tuple[SourceProgress, list[Unread]]:
    """A source's progress, and what it says is unread."""
    identity, name = planner.identity, planner.names[number]
    before = saved.sources.get(old) or saved.retired[old]
    if not begins_with(planner, number, before):
        raise DataChangedError(
            f"Source {name} no longer begins with the {before.shards[0]:,} shards that it had when the "
            "state was saved, so its unread samples are unknown. New shards must come after the old, and "
            "data.exclude leaves one out. To read other data from its start, give it another name."
            + " If it began on all splits of a path, set data.split: all."
            * (planner.config.data.split == "train")
        )
    settings = identity.of_sources(phase)[number]
    if added := identity.shards[number][0] - before.shards[0]:
        changes.append(f"source {name} has {added:,} more shards")
        amounts = {key: value for key, value in settings.items() if key not in SELECTING}
        settings = amounts | identity.selected(number, before.shards[0])
    if old in saved.sources:
        changes += changed_since(before.settings, settings, f"source {name}'s ")
    source, unread = _checked(planner, phase, number, before)
    packs_alike = (planner.phases[phase].width, identity.packing) == (saved.width, saved.packing)
    if (
        packs_alike
        and not added
        and old in saved.sources
        and selecting(before.settings) == selecting(settings)
    ):
        return source, unread
    current, known = planner.phases[phase], before.shards[0]
    old_shards = planner.catalog.sources[number].shards[:known]
    size = (
        planner.pieces.at(current.width).totals_of(old_shards)
        if added
        else current.packers[number].totals_per_pass
    ).tokens
    if added and planner.catalog.sources[number].lazy:  # its size is only an estimate
        size = before.size
    changes += passed_over(planner, current, number, before, source, size)
    source = source.repacked(unread).narrowed(saved.width, current.width).resized(before.size, size)
    if added and not source.pass_order and source.passes * PASS >= current.demands[number].most:
        # No further pass may begin, so the last one goes on.
        pass_order, lanes = current.packers[number].begin_order(source.passes - 1, known)
        source = SourceProgress(
            source.passes - 1, pass_order, lanes, source.tokens, size, deficit=source.deficit
        )
    return source, [lane.anchor for lane in source.lanes]


def _with_the_runs_holdout(planner: Planner, saved: SavedRun) -> Planner:
    """Under any other rule, the run would already have trained on most of its validation set."""
    data, rule = planner.config.data, saved.holdout_rule
    if not data.holdout or rule in (None, data.holdout_by or DEFAULT_HOLDOUT_RULE):
        return planner
    assert rule
    if data.holdout_by is None:
        return planner.holding_out_by(rule)
    raise StateError(
        f"The run began with data.holdout_by: {rule}, and has trained on samples that {data.holdout_by} "
        "would hold out. Set it back, or leave it out."
    )


def _check_added_shards(planner: Planner, saved: SavedRun, old_names: list[str | None]) -> None:
    known, is_left_out = saved.known, planner.pieces.selection.is_left_out
    added = {
        shard
        for source, old in zip(planner.catalog.sources, old_names, strict=True)
        for shard in source.shards[known[old].shards[0] if old else 0 :]
        if not is_left_out(shard)
    }
    if added:
        planner.catalog.check_added(added)


def resume(planner: Planner, saved: SavedRun) -> Resumed:
    """Every source keeps what it has read. What it has not is packed anew only where that must be."""
    resumed = _resume(with_weights(planner), saved)
    if (weights := saved.new_weights) is None:
        return resumed
    planner, progress = steer(resumed.planner, resumed.progress.at_a_step(), weights)
    lineage = digest([resumed.lineage, saved.cursor, weights], 24)
    return resumed._replace(planner=planner, progress=progress, lineage=lineage)


def _phase_starts(planner: Planner, saved: SavedRun, phase: int) -> tuple[Cursor, ...]:
    """A phase whose start the state does not know counts as having begun with the run."""
    if not planner.config.has_phase_sizes:
        return ()
    starts = sorted(Cursor(*each) for each in saved.phase_starts if each <= saved.cursor)[:phase]
    return (*starts, *[Cursor(*saved.cursor) if starts else Cursor(0, 0)] * (phase - len(starts)))


def _resume(planner: Planner, saved: SavedRun) -> Resumed:
    planner = _with_the_runs_holdout(planner, saved)
    if is_released := any(source.is_named is None for source in saved.sources.values()):
        planner.catalog.check_state_without_metadatasets()
    takes_turns = saved.takes_turns or is_released
    catalog, saved, changes = regroup(planner.catalog, saved)
    planner = planner.with_sources_of(catalog)
    identity, old_names = planner.identity, match_sources(planner, saved)
    phase, phase_tokens = _phase_now(planner, saved, changes)
    changes += describe_matches(planner, saved, old_names)
    planner = with_weights(planner, phase, kept_weights(planner, saved, phase, old_names, changes))
    carried = [
        (SourceProgress(), []) if old is None else _carried(planner, saved, phase, number, old, changes)
        for number, old in enumerate(old_names)
    ]
    _check_added_shards(planner, saved, old_names)
    sources = [source for source, _ in carried]
    retired: dict[str, SavedSource] = {}
    for name in [name for name in saved.known if name not in old_names]:
        retired[unique_name(name, {*planner.names, *retired})] = _retired(name, saved.known[name])
    progress = Progress(
        tuple(sources),
        Cursor(*saved.cursor),
        *saved.tokens[:3],
        phase,
        phase_tokens,
        saved.epoch_lengths,
        takes_turns,
        planner.chunk_batch_size(saved.batch_size),
        step_sizes=saved.step_sizes if len(saved.step_sizes) == len(planner.phases) else (),
        phase_starts=_phase_starts(planner, saved, phase),
        step_start=saved.step_start,
    )
    # Skip the check where `wrapped` overlaps: it is built in, and old states encode its overlaps differently.
    is_checked = not (planner.config.packing.algorithm == WRAPPED and planner.config.packing.overlap)
    for number, (_, unread) in enumerate(carried):
        if is_checked and planner.unread(progress, number) != unread:
            changes.append(f"the packer makes other packs of source {planner.names[number]} than it did")
            sources[number] = sources[number].repacked(unread)
    progress = dataclasses.replace(progress, sources=tuple(sources))
    is_changed = bool(changes) or saved.width != planner.phases[phase].width
    if saved.settings == identity.settings and not is_changed:
        return Resumed(planner, progress, saved.lineage, retired, changes)
    goes_by_passes = [
        source.epoch_began >= 0 or demand.passes
        for source, demand in zip(sources, planner.phases[phase].demands, strict=True)
    ]
    if is_changed:
        progress = dataclasses.replace(progress, sources=planner.phases[phase].caught_up(progress.sources))
    if is_changed or any(goes_by_passes):  # otherwise only the future differs
        progress = planner.weighed(progress)
    lineage = digest([saved.model_dump(), identity.settings], 24)
    return Resumed(planner, planner.past_an_empty_rest(progress.at_a_step()), lineage, retired, changes)


def carried_over(planner: Planner, saved: SavedRun) -> tuple[SavedRun, list[str]]:
    """The run as it would be saved now, and what has changed."""
    resumed = resume(planner, saved)
    return save(resumed.planner, resumed.progress, resumed.lineage, resumed.retired), resumed.changes
