"""One training step: its samples, traced back to their records, and its mix of sources and shards."""

import dataclasses
import statistics

import numpy as np

from streampack.catalog.naming import sample_id
from streampack.errors import ConfigError, warn
from streampack.formats.samples.record import sample_keys
from streampack.formats.shard import Shard
from streampack.plan.forecast import forecast
from streampack.plan.packs import WHOLE_GROUP, Packs
from streampack.plan.progress import Cursor
from streampack.plan.step_sizes import StepCounter
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream
from streampack.report.course import CourseStep, walk_course
from streampack.report.epoch import Epoch
from streampack.report.sampling import spread_evenly
from streampack.report.target import Target, with_real_shards
from streampack.storage.urls import redact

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
    shards, traced = np.unique(pieces["shard"]).tolist(), {}
    catalog = with_real_shards(target.table, shards).catalog
    catalog.warm(shards, keys=True)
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
    counter = StepCounter.of(stream, layout)
    size = counter.first_run(start, 1).layout.global_batch_size
    count = min(max(_MAX_SUMMARY_PIECES * epoch.packs // max(size * epoch.samples, 1), 2), _MAX_SUMMARY_STEPS)
    runs = [counter.first_run(start, count)] if epoch.estimated else list(counter.runs_in_epoch(start))
    steps = [(run.cursor_of(at), run.layout.global_batch_size) for run in runs for at in range(run.steps)]
    if len(steps) > 1:
        (epoch_number, position), size = steps[-1]
        steps = steps[: len(steps) - (stream.count_packs(epoch_number, position + size) < position + size)]
    mixes = []
    for cursor, size in (steps[number] for number in spread_evenly(len(steps), count)) if steps else ():
        mixes.append(_describe_mix(stream, cursor, stream.take(*cursor, cursor.position + size).pieces))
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


def _find_step(target: Target, number: int, epoch: int | None) -> CourseStep:
    """Returns a step of the run as its trainer numbered it, or else a batch of an epoch."""
    stream, layout = target.require_stream("--step"), target.layout
    if epoch is not None:
        start = max(Cursor(epoch, 0), target.start)
        counter = StepCounter.of(stream, layout)
        steps = sum(run.steps for run in counter.runs_in_epoch(start, number + 1))
        if steps <= number and not layout.endless:
            raise ConfigError(
                f"--step is {number}, but epoch {epoch} has {steps:,} steps{' left' * bool(start.position)}, "
                "which count from 0. Leave --epoch out to count steps on through the epochs."
            )
        found = next(walk_course(target.counting_from(start), number, number), None)
    else:
        found = next(walk_course(target, number, number), None)
    if found:
        return found
    if epoch is None and target.course and number < target.course.step:
        raise ConfigError(
            f"--step is {number}, but the state's course has no such step. A Trainer counts from 1, and a "
            "run that was resumed from a state of an earlier release knows only its steps since."
        )
    runs = StepCounter.of(stream, layout).runs(target.start, 1 << 40)
    raise ConfigError(
        f"--step is {number}, but every source has had its max_passes after "
        f"{sum(run.steps for run in runs):,} steps{' from the state' * bool(target.checkpoint)}. Check "
        "--world-size and loader.batch_size."
    )


def describe_step(target: Target, number: int, epoch: int | None) -> tuple[Step, Packs, Target]:
    """Returns a step, its packs, and the target as the run then was.

    A rank's packs are numbered on through the batches that it accumulated.
    """
    batches = _find_step(target, number, epoch).batches
    then, start = batches[0].target, batches[0].start
    if epoch is None and target.course and target.course.is_late:
        warn(
            "A state of an earlier release does not know its step. So unless a trainer has numbered them, "
            "steps count from 0 at that state.",
            stacklevel=2,
        )
    records, runs, before = list[PlacedSample](), list[Packs](), 0
    for batch in batches:
        packs, size = Packs.join(batch.by_rank), len(batch.by_rank[0])
        pack_of_piece = np.repeat(np.arange(len(packs)), np.diff(packs.offsets)).tolist()
        records += [
            PlacedSample(**vars(record), rank=pack // size, pack=before + pack % size)
            for record, pack in zip(trace_pieces(batch.target, packs.pieces), pack_of_piece, strict=True)
        ]
        before += size
        runs += [packs] * (batch.target.catalog is then.catalog)  # a change may lie within a step
    packs = Packs.join(runs)
    mix = _describe_mix(then.require_stream("--step"), start, packs.pieces)
    return Step(number, start.epoch, start.position, records, mix), packs, then
