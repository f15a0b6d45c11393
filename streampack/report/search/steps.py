"""The steps and ranks that get some tokens of some samples. It replays the plan, and reads no tokens."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from streampack.base.console import progress_bar
from streampack.catalog.catalog import Catalog
from streampack.plan.packs import WHOLE_GROUP, Packs
from streampack.report.course import CourseBatch, walk_course
from streampack.report.target import Target

_MOST_PIECES_AHEAD = 20_000_000


@dataclasses.dataclass(frozen=True)
class Delivery:
    step: int  # as the trainer numbers them
    rank: int
    is_past: bool  # whether the step began before the checkpoint


def holds_any(pieces: np.ndarray, spans: np.ndarray) -> bool:
    """Whether any of a sample's pieces has a token of these rows of (first, end)."""
    starts, ends = pieces["start"][:, None], (pieces["start"] + pieces["length"])[:, None]
    return bool(((starts < spans[:, 1]) & (spans[:, 0] < ends)).any())


def _numbers_today(then: Catalog, today: Catalog) -> np.ndarray:
    """Return today's number for each shard of an earlier config, or -1. Its source may have been renamed."""
    by_label = {(today.labels[at], shard.summary.digest): at for at, shard in enumerate(today.shards)}
    by_url = {(shard.url, shard.summary.digest): at for at, shard in enumerate(today.shards)}
    return np.array(
        [
            by_label.get((label, shard.summary.digest), by_url.get((shard.url, shard.summary.digest), -1))
            for label, shard in zip(then.labels, then.shards, strict=True)
        ]
    )


def _delivered(
    batch: CourseBatch, numbers: np.ndarray, spans: Mapping[int, np.ndarray], wanted: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yield the address and the rank of each piece that has wanted tokens."""
    packs = Packs.join(batch.by_rank)
    addresses = numbers[packs.pieces["shard"]] << 32 | packs.pieces["sample"]
    for at in np.flatnonzero(wanted.take(np.searchsorted(wanted, addresses), mode="clip") == addresses):
        pack, pieces = int(np.searchsorted(packs.offsets, at, "right")) - 1, packs.pieces[at : at + 1]
        if pieces["start"][0] == WHOLE_GROUP:
            widths = None if packs.widths is None else packs.widths[pack : pack + 1].astype(np.int64)
            pieces = batch.target.table.sequences_of(pieces, widths).pieces
        if holds_any(pieces, spans[address := int(addresses[at])]):
            yield address, pack // len(batch.by_rank[0])


def trace_steps(
    target: Target, spans: Mapping[int, np.ndarray], last: int | None, notes: list[str]
) -> tuple[dict[int, list[Delivery]], range]:
    """Return each sample's deliveries, by its `shard << 32 | sample`, and the steps that were looked at.

    Without `last`, those are all before the checkpoint, and the rest of the epoch.
    """
    deliveries: dict[int, dict[Delivery, None]] = {address: {} for address in spans}
    wanted, then, numbers = np.array(sorted(spans)), None, np.empty(0)
    steps, epoch, ahead, gone = range(0), None, 0, dict[str, None]()
    with progress_bar("steps") as progress:
        for step in walk_course(target, 0, last):
            if last is None and not step.is_past:
                epoch = step.batches[0].start.epoch if epoch is None else epoch
                if step.batches[0].start.epoch > epoch or ahead > _MOST_PIECES_AHEAD:
                    break
                ahead += sum(len(packs.pieces) for batch in step.batches for packs in batch.by_rank)
            for batch in step.batches:
                if batch.target.catalog is not then:
                    then = batch.target.catalog
                    numbers = _numbers_today(then, target.catalog)
                    gone |= dict.fromkeys(then.sources[at].name for at in then.source_of[numbers < 0])
                for address, rank in _delivered(batch, numbers, spans, wanted):
                    deliveries[address][Delivery(step.number, rank, step.is_past)] = None
            steps = range(steps.start if steps else step.number, step.number + 1)
            progress(len(steps), last and last + 1)
    if gone:
        notes.append(
            f"Earlier steps read shards of {', '.join(gone)} that this config lacks. Those were not searched."
        )
    return {address: list(each) for address, each in deliveries.items()}, steps
