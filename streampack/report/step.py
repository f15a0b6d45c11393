"""One training step: its samples, traced back to their records, and its mix of sources and shards."""

import dataclasses
import statistics

import numpy as np

from streampack.catalog.naming import sample_id
from streampack.errors import ConfigError
from streampack.formats.samples.record import sample_keys
from streampack.formats.shard import Shard
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.plan.forecast import forecast
from streampack.plan.packs import WHOLE_GROUP, Packs
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout, plan_steps
from streampack.plan.stream import PackStream
from streampack.report.epoch import Epoch
from streampack.report.sampling import spread_evenly
from streampack.report.target import Target
from streampack.storage.urls import redact

_MAX_EPOCHS = 1000
_MAX_SUMMARY_STEPS, _MAX_SUMMARY_PIECES = 32, 500_000  # but a summary takes two steps, whatever they hold


@dataclasses.dataclass(frozen=True)
class TracedSample:
    key: str
    id: str  # as in `batch.sample_ids`
    source_name: str
    source: str | None  # such as "train.jsonl, record 17"
    shard: str
    start: int  # above 0 in the later pieces of a split sample, and the later sequences of a group
    tokens: int
    loss_tokens: int


@dataclasses.dataclass(frozen=True)
class PlacedSample(TracedSample):
    rank: int
    pack: int


@dataclasses.dataclass(frozen=True)
class SourceInStep:
    name: str
    tokens: int
    share: float
    weight: float  # the share that it should have in this step


@dataclasses.dataclass(frozen=True)
class StepMix:
    sources: list[SourceInStep]
    largest_sample: str | None  # its id
    largest_share: float  # all its pieces together
    shards: int


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    epoch: int
    first_pack: int  # its position in that epoch
    records: list[PlacedSample]
    mix: StepMix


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


def piece_keys(shard: Shard, pieces: np.ndarray) -> list[str]:
    """Returns the keys of a shard's pieces as batches have them: each turn of a chat has its own."""
    keys = shard.keys(pieces["sample"])
    if shard.summary.sequences:
        offsets, all_sequences = shard.sequences()
        for at, (sample, start) in enumerate(pieces[["sample", "start"]].tolist()):
            sequences = all_sequences[offsets[sample] : offsets[sample + 1]]
            if sequences["is_turn"][0] and start != WHOLE_GROUP:
                turn = np.searchsorted(np.cumsum(sequences["length"]), start, "right")
                keys[at] = sample_keys(keys[at], len(sequences))[turn]
    return keys


def trace_pieces(target: Target, pieces: np.ndarray) -> list[TracedSample]:
    """Returns where each piece came from, in their order. It reads only indexes."""
    catalog, traced = target.catalog, {}
    shards = np.unique(pieces["shard"]).tolist()
    catalog.warm(shards)
    for number in shards:
        shard, rows = catalog.shards[number], np.flatnonzero(pieces["shard"] == number)
        for row, key in zip(rows.tolist(), piece_keys(shard, pieces[rows]), strict=True):
            sample, start, tokens, loss_tokens = pieces[["sample", "start", "length", "loss"]][row].item()
            origin = shard.origin(key)
            traced[row] = TracedSample(
                key=key,
                id=sample_id(catalog.labels[number], sample),
                source_name=catalog.sources[catalog.source_of[number]].name,
                source=origin and redact(origin),
                shard=target.shard_name(number),
                start=max(start, 0),  # a whole group has no start
                tokens=tokens,
                loss_tokens=loss_tokens,
            )
    return [traced[row] for row in range(len(pieces))]


def _expected_shares(stream: PackStream, cursor: Cursor, tokens: int) -> list[float]:
    """Returns the share that each source should have of so many tokens from the cursor on."""
    expected, left = np.zeros(len(stream.planner.names)), float(tokens)
    for interval in forecast(stream.planner, stream.progress_at(cursor)):
        taken = interval.tokens
        expected += taken * min(left / taken.sum(), 1)
        if (left := left - taken.sum()) <= 0:
            break
    return (expected / (expected.sum() or 1)).tolist()


def _describe_mix(stream: PackStream, cursor: Cursor, pieces: np.ndarray) -> StepMix:
    """Returns the mix of the step that begins at the cursor and holds these pieces."""
    catalog, lengths = stream.planner.catalog, pieces["length"]
    total = max(int(lengths.sum(dtype=np.int64)), 1)
    by_source = np.bincount(catalog.source_of[pieces["shard"]], lengths, len(catalog.sources)).tolist()
    weights = _expected_shares(stream, cursor, total)
    sources = [
        SourceInStep(source.name, round(tokens), tokens / total, weight)
        for source, tokens, weight in zip(catalog.sources, by_source, weights, strict=True)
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


def summarise_mix(stream: PackStream, layout: RankLayout, start: Cursor, epoch: Epoch) -> MixSummary | None:
    """Sums up some steps from `start` on. An epoch's short last step counts only if there is no other."""
    size = layout.global_batch_size
    count = min(max(_MAX_SUMMARY_PIECES * epoch.packs // max(size * epoch.samples, 1), 2), _MAX_SUMMARY_STEPS)
    packs = stream.count_packs(start.epoch, start.position + count * size if epoch.estimated else None)
    mixes = []
    for number in spread_evenly(max((packs - start.position) // size, 1), count):
        cursor = Cursor(start.epoch, start.position + number * size)
        if len(pieces := plan_steps(stream, layout, cursor, 1).packs.pieces):
            mixes.append(_describe_mix(stream, cursor, pieces))
    if not mixes:
        return None
    sources = [
        SourceInSteps(
            name=steps[0].name,
            weight=statistics.fmean(step.weight for step in steps),
            share=statistics.fmean(step.share for step in steps),
            lowest=min(step.share for step in steps),
            highest=max(step.share for step in steps),
            furthest=max(abs(step.share - step.weight) for step in steps),
        )
        for steps in zip(*(mix.sources for mix in mixes), strict=True)
    ]
    return MixSummary(
        epoch=start.epoch,
        steps=len(mixes),
        are_first=epoch.estimated,
        sources=sources,
        median_largest_share=statistics.median(mix.largest_share for mix in mixes),
        largest_share=max(mix.largest_share for mix in mixes),
        fewest_shards=min(mix.shards for mix in mixes),
        most_shards=max(mix.shards for mix in mixes),
    )


def _find_step(
    stream: PackStream, layout: RankLayout, start: Cursor, number: int, within_epoch: bool
) -> Cursor:
    """Returns where a step begins, if steps count from `start`."""
    size, first = layout.global_batch_size, start.position
    wanted = number * size  # positions, a tail's filler included
    for epoch in range(start.epoch, start.epoch + _MAX_EPOCHS):
        left = max(stream.count_packs(epoch, first + wanted + size) - first, 0)
        taken = left if layout.endless else layout.count_steps(left) * size
        if wanted < taken:
            return Cursor(epoch, first + wanted)
        if within_epoch and not layout.endless:
            raise ConfigError(
                f"--step is {number}, but epoch {epoch} has {taken // size:,} steps{' left' * bool(first)}, "
                "which count from 0. Leave --epoch out to count steps on through the epochs."
            )
        first, wanted = 0, wanted - taken
        if stream.is_over(epoch + 1):
            raise ConfigError(
                f"--step is {number}, but every source has had its max_passes after "
                f"{number - wanted // size:,} steps, which count from 0. Check --world-size and "
                "loader.batch_size."
            )
        if Cursor(epoch, 0) >= start and wanted > taken * _MAX_EPOCHS > 0:
            break
    raise ConfigError(
        f"--step is {number}, which lies over {_MAX_EPOCHS:,} epochs on. Check --world-size and "
        "loader.batch_size, or name the epoch with --epoch and the step within it."
    )


def describe_step(target: Target, number: int, epoch: int | None) -> tuple[Step, Packs]:
    """Returns a step and its packs. With no epoch named, steps count on through the epochs."""
    stream, layout = target.require_stream("--step"), target.layout
    cursor = _find_step(stream, layout, max(Cursor(epoch or 0, 0), target.start), number, epoch is not None)
    planned = Schedule(stream, layout, micro_batch_spec(target.config)).plan(cursor, 1)
    packs = planned.packs.take(planned.assigned.ravel())
    pack_of_piece = np.repeat(np.arange(len(packs)), np.diff(packs.offsets)).tolist()
    records = [
        PlacedSample(**vars(record), rank=pack // layout.batch_size, pack=pack % layout.batch_size)
        for record, pack in zip(trace_pieces(target, packs.pieces), pack_of_piece, strict=True)
    ]
    mix = _describe_mix(stream, cursor, packs.pieces)
    return Step(number, cursor.epoch, cursor.position, records, mix), packs
