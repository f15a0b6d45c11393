"""Which paths are pooled when a run resumes.

A run keeps the sources that it has, whatever a new run of today's config would pool. Where the paths of a
pool no longer form one source, the pool's progress is divided among them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import may_be_one_path
from streampack.plan.cursor_text import as_text, counts_from_text
from streampack.plan.progress import SourceProgress
from streampack.plan.saved import SavedPath, SavedRun, SavedSource, paths_of, unique_name


def _places(catalog: Catalog, saved: Iterable[SavedSource]) -> Iterator[tuple[tuple[int, str], range]]:
    """From left to right, the count and digest of each saved source, and the entries that it covers now.

    Where several begin with one entry, the longest is taken.
    """
    digests = defaultdict[int, set[str]](set)
    for source in saved:
        digests[source.shards[0]].add(source.shards[1])
    counts, entry = sorted(digests, reverse=True), 0
    while entry < len(catalog.entries):
        shards, covered = catalog.entries[entry].shards, range(entry, entry + 1)
        # An entry that is no part of a pool most likely has the shards that it had.
        is_likely = len(shards) in digests and not catalog.entries[entry].may_pool
        for count in [len(shards)] * is_likely + counts:
            stop = shards.start + count
            if stop > len(catalog.shards):
                continue
            if (digest := catalog.digest_of(range(shards.start, stop))) in digests[count]:
                covered = range(entry, int(catalog.entry_of[stop - 1]) + 1)
                yield (count, digest), covered
                break
        entry = covered.stop


def _is_one_source(catalog: Catalog, entries: range) -> bool:
    return len(entries) == 1 or all(catalog.entries[entry].may_pool for entry in entries)


def _divided(name: str, pool: SavedSource, paths: Sequence[SavedPath]) -> Iterator[tuple[str, SavedSource]]:
    """A source for each path. It goes on through the pool's order, and passes over the others' samples."""
    progress, unread = pool.decoded(name)
    progress = progress.repacked(unread)
    counts = [count for path in paths for count in counts_from_text(path.samples, path.shards[0])]
    total, first = max(sum(path.tokens for path in paths), 1), 0
    for path in paths:
        end, pass_order = first + path.shards[0], progress.pass_order
        if pass_order is None or pass_order.end <= first:  # the pass has not reached these shards
            path_progress = SourceProgress(progress.passes, epoch_began=progress.epoch_began)
        elif end <= pass_order.first:  # it has gone on to shards that were appended
            path_progress = SourceProgress(progress.passes + 1, epoch_began=progress.epoch_began)
        else:
            start, stop = max(first, pass_order.first), min(end, pass_order.end)
            before, after = (
                (*pass_order.before, *counts[pass_order.first : start]),
                (*counts[stop : pass_order.end], *pass_order.after),
            )
            path_progress = progress._replace(
                pass_order=pass_order._replace(
                    first=start - first, end=stop - first, before=before, after=after
                ),
                pass_tokens=progress.pass_tokens * path.tokens // total,
                deficit=0,
            )
        part = SavedSource(
            tokens=pool.tokens * path.tokens // total,
            passes=pool.passes,
            size=pool.size * path.tokens // total,
            shards=path.shards,
            settings=pool.settings,
            cursor=as_text(path_progress, unread if path_progress.pass_order else []),
            is_named=False,
        )
        yield path.name, part
        first = end


def _with_broken_pools_divided(
    catalog: Catalog, run: SavedRun, places: Mapping[tuple[int, str], range]
) -> tuple[SavedRun, list[str]]:
    changes, taken = [], {*run.sources, *run.retired}

    def divide(sources: Mapping[str, SavedSource]) -> dict[str, SavedSource]:
        divided = {}
        for name, source in sources.items():
            entries = places.get(source.shards)
            paths = source.paths
            if entries is not None:
                is_whole = _is_one_source(catalog, entries)
                paths = () if is_whole else paths_of(catalog, entries, source.shards[0])
            if not paths:
                divided[name] = source
                continue
            changes.append(f"the paths of source {name} are no longer read together")
            taken.discard(name)
            for path_name, part in _divided(name, source, paths):
                taken.add(path_name := unique_name(path_name, taken))
                divided[path_name] = part
        return divided

    return run.model_copy(update={"sources": divide(run.sources), "retired": divide(run.retired)}), changes


def regroup(catalog: Catalog, run: SavedRun) -> tuple[Catalog, SavedRun, list[str]]:
    """The catalog with the run's own sources, the run with broken pools divided, and what has changed."""
    ours = [(len(source.shards), catalog.digest_of(source.shards)) for source in catalog.sources]
    if ours == [source.shards for source in run.known.values()]:
        return catalog, run, []
    run, changes = _with_broken_pools_divided(catalog, run, dict(_places(catalog, run.known.values())))
    places = list(_places(catalog, run.known.values()))
    fixed = [entries for _, entries in places if _is_one_source(catalog, entries)]
    taken, present = {entry for entries in fixed for entry in entries}, dict(places)
    # A path whose shards have changed stays apart too, so that it is refused and not taken for new data.
    absent = [name for name, source in run.known.items() if source.shards not in present]
    fixed += [
        range(number, number + 1)
        for number, entry in enumerate(catalog.entries)
        if number not in taken and any(may_be_one_path(entry.name, name) for name in absent)
    ]
    return catalog.pooled(fixed), run, changes
