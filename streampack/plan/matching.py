"""Which of a saved run's sources each of today's continues.

A name that the user gave decides by itself. One that was taken from a path changes when the data moves or
another path is listed, so such a source is known by its shards.
"""

from collections.abc import Callable, Collection, Mapping

from streampack.catalog.naming import may_be_one_path
from streampack.plan.identity import SELECTING
from streampack.plan.planner import Planner
from streampack.plan.saved import DataChangedError, SavedRun, SavedSource


def selecting(settings: Mapping[str, float | str]) -> dict[str, float | str]:
    """Those of a source's settings that decide which of its samples are read."""
    return {key: value for key, value in settings.items() if key in SELECTING}


def begins_with(planner: Planner, number: int, saved: SavedSource) -> bool:
    """Whether a source's first shards are those of a saved one."""
    (count, digest), shards = saved.shards, planner.catalog.sources[number].shards
    if count >= len(shards):
        return saved.shards == planner.identity.shards[number]
    return planner.catalog.digest_of(shards[:count]) == digest


def match_sources(planner: Planner, run: SavedRun) -> list[str | None]:
    """For each source, its name in the saved run, or None if it is new."""
    sources, unclaimed = planner.catalog.sources, run.known
    matches: list[str | None] = [None] * len(sources)

    def has_shards(number: int, name: str) -> bool:
        return begins_with(planner, number, unclaimed[name])

    def has_samples(number: int, name: str) -> bool:
        saved = unclaimed[name]
        return has_shards(number, name) and selecting(saved.settings) == planner.identity.selected(
            number, saved.shards[0]
        )

    def is_named(number: int, name: str) -> bool:
        return bool(sources[number].config.name) and unclaimed[name].is_named is not False

    def is_rewritten(number: int, name: str) -> bool:
        ours = sources[number]
        return ours.name == name or (not ours.config.name and may_be_one_path(ours.name, name))

    def claim(is_match: Callable[[int, str], bool], *, by_name: bool = False) -> None:
        for number, source in enumerate(sources):
            names: Collection[str] = unclaimed.keys() & {source.name} if by_name else unclaimed
            if matches[number] is None and (name := next((n for n in names if is_match(number, n)), None)):
                matches[number] = name
                del unclaimed[name]

    claim(lambda number, name: is_named(number, name) or has_samples(number, name), by_name=True)
    claim(has_samples)
    claim(has_shards, by_name=True)
    claim(lambda number, name: not is_named(number, name) and has_shards(number, name))
    claim(is_rewritten)  # its shards differ, which is refused
    _refuse_hidden_repeats(planner, run, matches, unclaimed)
    return matches


def _refuse_hidden_repeats(
    planner: Planner, run: SavedRun, matches: list[str | None], gone: Mapping[str, SavedSource]
) -> None:
    """Refuse shards that seem new, but are or may be those of a source that seems gone."""
    known, catalog = run.known, planner.catalog
    for source, match in zip(catalog.sources, matches, strict=True):
        if match is None and source.config.name:  # a new name is how the user asks for a fresh start
            continue
        new = source.shards[known[match].shards[0] if match else 0 :]
        for name, saved in gone.items() if new else ():
            count, digest = saved.shards
            if any(catalog.digest_of(new[at : at + count]) == digest for at in range(len(new) - count + 1)):
                raise DataChangedError(
                    f"Source {source.name} holds the shards that the state knows as source {name}, which "
                    "would start again. List their path apart, as it was."
                )
            if saved.is_long_list and name in run.sources:
                raise DataChangedError(
                    f"data.sources no longer lists the {count:,} shards of source {name} in their order, so "
                    "its unread samples are unknown. New paths must come after the old, and data.exclude "
                    "leaves a shard out. To read other data from its start, give it a name."
                )


def describe_matches(planner: Planner, run: SavedRun, matches: list[str | None]) -> list[str]:
    """The sources that have come, gone or been renamed, in words. A path's own name is no change."""
    changes, known = [], run.known
    for source, name in zip(planner.catalog.sources, matches, strict=True):
        if name is None:
            changes.append(f"source {source.name} is new")
        elif name not in run.sources:
            changes.append(f"source {source.name} is back")
        elif name != source.name and (source.config.name or known[name].is_named):
            changes.append(f"source {name} is now called {source.name}")
    claimed = set(matches)
    changes += [f"source {name} is gone" for name in run.sources if name not in claimed]
    if [name for name in matches if name in run.sources] != [name for name in run.sources if name in claimed]:
        changes.append("the sources are listed in another order")
    return changes
