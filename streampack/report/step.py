"""The samples of one training step, traced back to their source records."""

import dataclasses

import numpy as np

from streampack.catalog.naming import sample_id
from streampack.errors import ConfigError
from streampack.formats.samples.record import sample_keys
from streampack.formats.shard import Shard
from streampack.plan.cursor import Cursor
from streampack.plan.packs import WHOLE_GROUP, Packs
from streampack.plan.steps import RankLayout, plan_steps
from streampack.plan.stream import MixedStream
from streampack.report.mix import StepMix, describe_mix
from streampack.report.subject import Subject
from streampack.report.surveys import Surveyor
from streampack.storage.urls import redact

_MAX_EPOCHS = 1000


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
class Step:
    number: int
    epoch: int
    first_pack: int  # its position in that epoch
    records: list[PlacedSample]
    mix: StepMix


def piece_keys(shard: Shard, pieces: np.ndarray) -> list[str]:
    """As batches have them: each turn of a chat has its own."""
    keys = shard.keys(pieces["sample"])
    if shard.summary.sequences:
        offsets, members = shard.sequences()
        for at, (sample, start) in enumerate(pieces[["sample", "start"]].tolist()):
            own = members[offsets[sample] : offsets[sample + 1]]
            if own["is_turn"][0] and start != WHOLE_GROUP:
                keys[at] = sample_keys(keys[at], len(own))[
                    np.searchsorted(np.cumsum(own["length"]), start, "right")
                ]
    return keys


def trace(subject: Subject, pieces: np.ndarray) -> list[TracedSample]:
    catalog, records = subject.catalog, {}
    shards = np.unique(pieces["shard"]).tolist()
    catalog.warm(shards)
    for number in shards:
        shard, rows = catalog.shards[number], np.flatnonzero(pieces["shard"] == number)
        source = catalog.sources[catalog.source_of[number]].name
        for row, key in zip(rows.tolist(), piece_keys(shard, pieces[rows]), strict=True):
            sample, start, *counts = pieces[["sample", "start", "length", "loss"]][row].item()
            names = key, sample_id(catalog.labels[number], sample), source
            origin, start = shard.origin(key), max(start, 0)  # a whole group has no start
            records[row] = TracedSample(
                *names, origin and redact(origin), subject.shard_name(number), start, *counts
            )
    return [records[row] for row in range(len(pieces))]


def _seek(stream: MixedStream, deal: RankLayout, start: Cursor, number: int, is_in_epoch: bool) -> Cursor:
    size, first = deal.global_batch_size, start.position
    wanted = number * size  # positions, a tail's filler included
    for epoch in range(start.epoch, start.epoch + _MAX_EPOCHS):
        left = max(stream.count_packs(epoch, first + wanted + size) - first, 0)
        taken = left if deal.endless else deal.count_steps(left) * size
        if wanted < taken:
            return Cursor(epoch, first + wanted)
        if is_in_epoch and not deal.endless:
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


def describe_step(subject: Subject, number: int, epoch: int | None) -> tuple[Step, Packs]:
    """The step and its packs. With no epoch named, steps count on through the epochs."""
    stream, deal = subject.require_stream("--step"), subject.deal
    cursor = _seek(stream, deal, max(Cursor(epoch or 0, 0), subject.start), number, epoch is not None)
    planned = plan_steps(stream, deal, cursor, 1)
    packs = planned.packs.take(planned.dealt.ravel())
    owners = np.repeat(np.arange(len(packs)), np.diff(packs.offsets)).tolist()
    records = [
        PlacedSample(**vars(record), rank=owner // deal.batch_size, pack=owner % deal.batch_size)
        for record, owner in zip(trace(subject, packs.pieces), owners, strict=True)
    ]
    mix = describe_mix(subject.catalog, Surveyor(stream, subject.start), cursor, packs.pieces)
    return Step(number, cursor.epoch, cursor.position, records, mix), packs
