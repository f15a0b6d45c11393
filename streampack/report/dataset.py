"""Totals, lengths and over-long samples of what is selected. Of a large dataset, some indexes are read."""

import dataclasses
from collections import Counter, defaultdict

import numpy as np

from streampack.formats.samples.tree import shared_slots
from streampack.formats.shard import InputTotals
from streampack.plan.overlong import OverlongCounts
from streampack.plan.pieces import PieceTable
from streampack.report.subject import Subject

# A group of shards is read whole up to both of these limits; beyond them, _PICKS of its shards are.
_EXACT_SAMPLES, _EXACT_SHARDS, _PICKS = 5_000_000, 512, 64
_FEWEST_PICKS = 16  # of each source, where a selection is estimated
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
    left_out_samples: int
    left_out_tokens: int


@dataclasses.dataclass(frozen=True)
class GroupTotals:
    """Estimated if the lengths are."""

    groups: int  # samples of several sequences
    sequences: int  # in those
    shared_tokens: int  # that `packing.share_prefix` does not lay out again


@dataclasses.dataclass(frozen=True)
class PictureTotals:
    """Estimated if the lengths are."""

    pictures: int
    samples: int  # that have any
    tokens: int  # in their blocks
    most: int  # in one sample
    lost: int  # to `packing.overlong`
    family: str


@dataclasses.dataclass(frozen=True)
class Dataset:
    estimated: bool  # the totals are, where a selection is judged by some of its shards
    shards: int
    bytes: int
    samples: int
    tokens: int
    loss_tokens: int
    left_out_samples: int
    left_out_tokens: int
    tokenizer: str | None
    sources: list[SourceTotals]
    inputs: list[InputTotals]
    lengths: Lengths
    overlong: OverlongCounts
    groups: GroupTotals | None
    pictures: PictureTotals | None


def _is_large(counts: np.ndarray) -> bool:
    return len(counts) > _PICKS and (counts.sum() > _EXACT_SAMPLES or len(counts) > _EXACT_SHARDS)


def _pick(shards: list[int], counts: np.ndarray, picks: int) -> dict[int, float]:
    """Shards to read, and how many times each one counts.

    Picks lie at even steps through the samples, so a shard's chance is in proportion to its size.
    """
    if len(shards) <= picks:
        return dict.fromkeys(shards, 1.0)
    total = int(counts.sum())
    places = np.searchsorted(np.cumsum(counts), spread(total, picks), "right")
    return {shards[at]: hits * total / picks / counts[at] for at, hits in Counter(places.tolist()).items()}


def spread(total: int, count: int) -> list[int]:
    """One number from each of `count` equal stretches of 0..total, or all numbers if they are fewer.

    Their places within the stretches vary, so data with a period does not show the same side to all.
    """
    if total <= count:
        return list(range(total))
    cuts = [total * at // count for at in range(count + 1)]
    return [cuts[at] + (cuts[at + 1] - cuts[at]) * ((at + 1) * 618 % 1000) // 1000 for at in range(count)]


def _picks(table: PieceTable, counts: np.ndarray) -> list[tuple[list[int], dict[int, float]]]:
    """Groups of shards, each with those that are read for it.

    Shards with over-long samples are groups of their own, so that rare ones are still counted. So are each
    source's narrowed shards, since its totals depend on them.
    """
    groups, found = defaultdict[tuple[bool, int | None], list[int]](list), []
    for number, shard in enumerate(table.catalog.shards):
        if table.selection.is_left_out(number):
            continue
        if shard.excluded:  # few have these
            found.append(([number], {number: 1.0}))
        elif shard.summary.samples:
            source = int(table.catalog.source_of[number]) if table.selection.is_narrowed(number) else None
            groups[table.is_cut(number), source].append(number)
    narrowed = counts[[at for (_, source), own in groups.items() if source is not None for at in own]]
    for (_, source), shards in groups.items():
        own = counts[shards]
        if not _is_large(own if source is None else narrowed):
            picks = len(shards)
        else:
            picks = _PICKS if source is None else max(_FEWEST_PICKS, _PICKS * own.sum() // narrowed.sum())
        found.append((shards, _pick(shards, own, int(picks))))
    return found


def _selected_totals(
    table: PieceTable,
    stored: np.ndarray,
    read: dict[int, np.ndarray],
    groups: list[tuple[list[int], dict[int, float]]],
) -> tuple[np.ndarray, bool]:
    """Each shard's samples, tokens and loss tokens, and whether any had to be judged by its group's."""
    totals, estimated = np.zeros(stored.shape), False
    for shards, picks in groups:
        totals[shards] = stored[shards]
        if len(picks) < len(shards) and table.selection.is_narrowed(shards[0]):
            kept, whole = (sum(of[at] * weight for at, weight in picks.items()) for of in (read, stored))
            totals[shards] *= kept / np.maximum(whole, 1)
            estimated = True
        else:
            totals[list(picks)] = [read[at] for at in picks]
    return totals, estimated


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
    catalog, table = subject.catalog, subject.table
    summaries = [shard.summary for shard in catalog.shards]
    stored = np.array(
        [(summary.samples, summary.tokens, summary.loss_tokens) for summary in summaries], np.int64
    )
    peaks = [0 if table.selection.is_left_out(at) else own.max_length for at, own in enumerate(summaries)]
    groups, read = _picks(table, stored[:, 0]), {}
    picks = {number: weight for _, own in groups for number, weight in own.items()}
    table.selection.warm(list(picks))
    values = [np.empty(0, np.int32)]
    weights: list[np.ndarray] = [np.empty(0)]
    without_loss, overlong = 0.0, np.zeros(len(dataclasses.fields(OverlongCounts)))
    grouped, pictured, most_pictures, lost_pictures = np.zeros(3), np.zeros(3), 0, 0.0
    for number, weight in picks.items():
        shard = catalog.shards[number]
        is_read = table.selection.mask(number, *(columns := shard.lengths()))
        lengths, losses = (column[is_read] for column in columns)
        read[number] = np.array([len(lengths), lengths.sum(dtype=np.int64), losses.sum(dtype=np.int64)])
        peaks[number] = int(lengths.max(initial=0))
        distinct, counts = np.unique(lengths, return_counts=True)
        values.append(distinct)
        weights.append(counts * weight)
        without_loss += np.count_nonzero(losses == 0) * weight
        if shard.summary.sequences:
            offsets, members = shard.sequences()
            shared = shared_slots(members["common"])[np.repeat(is_read, np.diff(offsets))]
            sizes = np.diff(offsets)[is_read]
            grouped += np.array([(sizes > 1).sum(), sizes[sizes > 1].sum(), shared.sum()]) * weight
        if shard.summary.pictures:
            offsets, blocks = shard.pictures()
            own, kept = np.diff(offsets)[is_read], blocks[np.repeat(is_read, np.diff(offsets))]
            pictured += np.array([len(kept), (own > 0).sum(), (kept["end"] - kept["start"]).sum()]) * weight
            most_pictures = max(most_pictures, int(own.max(initial=0)))
            lost_pictures += table.count_lost_pictures(number) * weight
        if table.is_cut(number):
            overlong += np.array(dataclasses.astuple(table.overlong_in([number]))) * weight
    distinct, places = np.unique(np.concatenate(values), return_inverse=True)
    weighted = np.bincount(places, np.concatenate(weights))
    running = np.cumsum(weighted)
    median, p90, p99 = (
        int(distinct[np.searchsorted(100 * running, percent * running[-1])]) if len(running) else 0
        for percent in (50, 90, 99)
    )
    totals, estimated = _selected_totals(table, stored, read, groups)
    selected = np.array([totals[source.shards].sum(0) for source in catalog.sources]).round().astype(np.int64)
    left_out = np.array([stored[source.shards].sum(0) for source in catalog.sources]) - selected
    figures = np.hstack([selected, left_out[:, :2]])
    samples, tokens, loss_tokens, left_out_samples, left_out_tokens = figures.sum(0).tolist()
    pictures, with_pictures, in_blocks = map(round, pictured.tolist())
    of_pictures = pictures, with_pictures, in_blocks, most_pictures, round(lost_pictures)
    return Dataset(
        estimated=estimated,
        shards=len(summaries),
        bytes=catalog.totals.size,
        samples=samples,
        tokens=tokens,
        loss_tokens=loss_tokens,
        left_out_samples=left_out_samples,
        left_out_tokens=left_out_tokens,
        tokenizer=catalog.tokenizer.name if catalog.tokenizer else None,
        sources=[
            SourceTotals(source.name, len(source.shards), *own)
            for source, own in zip(catalog.sources, figures.tolist(), strict=True)
        ],
        inputs=catalog.inputs,
        lengths=Lengths(
            estimated=len(picks) < sum(len(shards) for shards, _ in groups),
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
        pictures=PictureTotals(*of_pictures, catalog.processor.family) if catalog.processor else None,
    )
