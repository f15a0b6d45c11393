"""Totals, lengths and over-long samples. Of a large dataset, only some indexes are read."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np

from streampack.plan.overlong import OverlongCounts
from streampack.plan.pieces import PieceTable
from streampack.report.subject import Subject
from streampack.sample.tree import shared_slots
from streampack.sources.catalog import Catalog
from streampack.sources.shard import InputTotals

# A group of shards is read whole up to both of these limits; beyond them, _PICKS of its shards are.
_EXACT_SAMPLES, _EXACT_SHARDS, _PICKS = 5_000_000, 512, 64
_MAX_BARS = 16


@dataclasses.dataclass(frozen=True)
class Bar:
    shortest: int
    longest: int
    samples: int


@dataclasses.dataclass(frozen=True)
class Lengths:
    estimated: bool  # all here but `longest`, and `Dataset.overlong` too
    indexes_read: int
    median: int
    p90: int
    p99: int
    longest: int
    without_loss: int  # samples with no loss token
    histogram: list[Bar]


@dataclasses.dataclass(frozen=True)
class SourceTotals:
    name: str
    shards: int
    samples: int
    tokens: int
    loss_tokens: int


@dataclasses.dataclass(frozen=True)
class GroupTotals:
    """Estimated if the lengths are."""

    groups: int  # samples of several sequences
    sequences: int  # in those
    shared_tokens: int  # that `packing.share_prefix` does not lay out again


@dataclasses.dataclass(frozen=True)
class Dataset:
    shards: int
    bytes: int
    samples: int
    tokens: int
    loss_tokens: int
    tokenizer: str | None
    sources: list[SourceTotals]
    inputs: list[InputTotals]
    lengths: Lengths
    overlong: OverlongCounts
    groups: GroupTotals | None


def _pick(catalog: Catalog, shards: list[int]) -> list[tuple[int, float]]:
    """Shards to read, and how many times each one counts.

    Picks lie at even steps through the samples, so a shard's chance is in proportion to its size.
    """
    counts = np.array([catalog.shards[shard].summary.samples for shard in shards], np.int64)
    total = int(counts.sum())
    if len(shards) <= _PICKS or (total <= _EXACT_SAMPLES and len(shards) <= _EXACT_SHARDS):
        return [(shard, 1.0) for shard in shards]
    places = np.searchsorted(np.cumsum(counts), spread(total, _PICKS), "right")
    return [(shards[at], hits * total / _PICKS / counts[at]) for at, hits in Counter(places.tolist()).items()]


def spread(total: int, count: int) -> list[int]:
    """One number from each of `count` equal stretches of 0..total, or all numbers if they are fewer.

    Their places within the stretches vary, so data with a period does not show the same side to all.
    """
    if total <= count:
        return list(range(total))
    cuts = [total * at // count for at in range(count + 1)]
    return [cuts[at] + (cuts[at + 1] - cuts[at]) * ((at + 1) * 618 % 1000) // 1000 for at in range(count)]


def _picks(catalog: Catalog, table: PieceTable) -> Iterator[tuple[int, float]]:
    """Shards with over-long samples are a group of their own, so that rare ones are still counted."""
    groups: dict[bool, list[int]] = {False: [], True: []}
    for number, shard in enumerate(catalog.shards):
        if shard.excluded:  # the totals depend on these
            yield number, 1.0
        elif shard.summary.samples:
            groups[table.is_altered(number)].append(number)
    for group in groups.values():
        yield from _pick(catalog, group)


def _histogram(lengths: np.ndarray, counts: np.ndarray, width: int | None) -> list[Bar]:
    """Bars of equal ratio that end on powers of two. None of them straddles the width."""
    if not len(lengths):
        return []
    low, high = int(lengths[0]), int(lengths[-1])
    for per_octave in (4, 2, 1):
        ends = {round(2 ** (step / per_octave)) for step in range(32 * per_octave)} | {0, width or 0}
        ends = {end for end in ends if low <= end < high} | {high}
        if len(ends) <= _MAX_BARS:
            break
    tops = sorted(ends)
    totals = np.bincount(np.searchsorted(tops, lengths), counts, len(tops))
    bottoms = [low, *(top + 1 for top in tops[:-1])]
    return list(map(Bar, bottoms, tops, map(round, totals.tolist())))


def describe_dataset(subject: Subject) -> Dataset:
    catalog, table = subject.catalog, PieceTable(subject.catalog, subject.config)
    summaries = [shard.summary for shard in catalog.shards]
    totals = np.array(
        [(summary.samples, summary.tokens, summary.loss_tokens) for summary in summaries], np.int64
    )
    peaks = [summary.max_length for summary in summaries]
    picks = list(_picks(catalog, table))
    catalog.warm([number for number, _ in picks])
    values = [np.empty(0, np.int32)]
    weights: list[np.ndarray] = [np.empty(0)]
    without_loss, overlong = 0.0, np.zeros(len(dataclasses.fields(OverlongCounts)))
    grouped = np.zeros(3)
    for number, weight in picks:
        shard = catalog.shards[number]
        lengths, losses = (np.delete(column, list(shard.excluded)) for column in shard.lengths())
        totals[number] = len(lengths), lengths.sum(dtype=np.int64), losses.sum(dtype=np.int64)
        peaks[number] = int(lengths.max(initial=0))
        distinct, counts = np.unique(lengths, return_counts=True)
        values.append(distinct)
        weights.append(counts * weight)
        without_loss += np.count_nonzero(losses == 0) * weight
        if shard.summary.sequences:
            offsets, members = shard.sequences()
            sizes = np.diff(offsets)
            grouped += (
                np.array([(sizes > 1).sum(), sizes[sizes > 1].sum(), shared_slots(members["common"]).sum()])
                * weight
            )
        if table.is_altered(number):
            overlong += np.array(dataclasses.astuple(next(table.each([number])).overlong)) * weight
    distinct, places = np.unique(np.concatenate(values), return_inverse=True)
    weighted = np.bincount(places, np.concatenate(weights))
    running = np.cumsum(weighted)
    median, p90, p99 = (
        int(distinct[np.searchsorted(100 * running, percent * running[-1])]) if len(running) else 0
        for percent in (50, 90, 99)
    )
    samples, tokens, loss_tokens = totals.sum(0).tolist()
    return Dataset(
        shards=len(summaries),
        bytes=catalog.totals.size,
        samples=samples,
        tokens=tokens,
        loss_tokens=loss_tokens,
        tokenizer=catalog.tokenizer.name if catalog.tokenizer else None,
        sources=[
            SourceTotals(source.name, len(source.shards), *totals[source.shards].sum(0).tolist())
            for source in catalog.sources
        ],
        inputs=catalog.inputs,
        lengths=Lengths(
            estimated=len(picks) < sum(summary.samples > 0 for summary in summaries),
            indexes_read=len(picks),
            median=median,
            p90=p90,
            p99=p99,
            longest=max(peaks),
            without_loss=round(without_loss),
            histogram=_histogram(distinct, weighted, subject.width),
        ),
        overlong=OverlongCounts(*map(round, overlong.tolist())),
        groups=GroupTotals(*map(round, grouped.tolist())) if catalog.has_groups else None,
    )
