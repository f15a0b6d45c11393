"""The mix of a step: its sources against their weights, its largest sample, and its shards."""

import dataclasses
import statistics

import numpy as np

from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import sample_id
from streampack.plan.cursor import Cursor
from streampack.plan.steps import RankLayout, plan_steps
from streampack.plan.stream import MixedStream
from streampack.report.dataset import spread
from streampack.report.epoch import Epoch
from streampack.report.surveys import Surveyor

_STEPS, _PIECES = 32, 500_000  # the most that a summary takes, if it has two steps


@dataclasses.dataclass(frozen=True)
class SourceInStep:
    name: str
    tokens: int
    share: float
    weight: float  # the share that is its due there


@dataclasses.dataclass(frozen=True)
class StepMix:
    sources: list[SourceInStep]
    largest_sample: str | None  # its id
    largest_share: float  # all its pieces together
    shards: int


@dataclasses.dataclass(frozen=True)
class SourceInSteps:
    name: str
    weight: float  # this and `share` are means
    share: float
    lowest: float
    highest: float
    furthest: float  # the largest difference between a step's share and its weight


@dataclasses.dataclass(frozen=True)
class MixSummary:
    epoch: int
    steps: int  # that were looked at
    are_first: bool  # and not from all over the epoch
    sources: list[SourceInSteps]
    median_largest_share: float
    largest_share: float
    fewest_shards: int
    most_shards: int


def describe_mix(catalog: Catalog, surveyor: Surveyor, cursor: Cursor, pieces: np.ndarray) -> StepMix:
    """Of the step that begins at the cursor."""
    lengths, total = pieces["length"], max(int(pieces["length"].sum(dtype=np.int64)), 1)
    tokens = np.bincount(catalog.source_of[pieces["shard"]], lengths, len(catalog.sources)).tolist()
    due = surveyor.due(cursor, total)
    weights = (due / (due.sum() or 1)).tolist()
    sources = [
        SourceInStep(source.name, round(own), own / total, weight)
        for source, own, weight in zip(catalog.sources, tokens, weights, strict=True)
    ]
    if not len(pieces):
        return StepMix(sources, None, 0.0, 0)
    samples, places = np.unique(
        pieces["shard"].astype(np.int64) << 32 | pieces["sample"], return_inverse=True
    )
    sizes = np.bincount(places, lengths)
    shard, sample = divmod(int(samples[sizes.argmax()]), 1 << 32)
    largest = sample_id(catalog.labels[shard], sample)
    return StepMix(sources, largest, float(sizes.max()) / total, len(np.unique(pieces["shard"])))


def summarise_mix(
    stream: MixedStream, surveyor: Surveyor, deal: RankLayout, start: Cursor, epoch: Epoch
) -> MixSummary | None:
    """Of steps from `start` on. An epoch's last step, which is short, counts only if there is no other."""
    size = deal.global_batch_size
    count = min(max(_PIECES * epoch.packs // max(size * epoch.samples, 1), 2), _STEPS)
    packs = stream.count_packs(start.epoch, start.position + count * size if epoch.estimated else None)
    mixes = []
    for number in spread(max((packs - start.position) // size, 1), count):
        cursor = Cursor(start.epoch, start.position + number * size)
        if len(pieces := plan_steps(stream, deal, cursor, 1).packs.pieces):
            mixes.append(describe_mix(stream.plan.catalog, surveyor, cursor, pieces))
    if not mixes:
        return None
    sources = [
        SourceInSteps(
            name=steps[0].name,
            weight=statistics.fmean(own.weight for own in steps),
            share=statistics.fmean(own.share for own in steps),
            lowest=min(own.share for own in steps),
            highest=max(own.share for own in steps),
            furthest=max(abs(own.share - own.weight) for own in steps),
        )
        for steps in zip(*(mix.sources for mix in mixes), strict=True)
    ]
    largest, shards = [mix.largest_share for mix in mixes], [mix.shards for mix in mixes]
    extremes = statistics.median(largest), max(largest), min(shards), max(shards)
    return MixSummary(start.epoch, len(mixes), epoch.estimated, sources, *extremes)
