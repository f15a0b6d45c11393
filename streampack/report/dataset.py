"""Totals, lengths and over-long samples of what is selected. Of a large dataset, some indexes are read."""

import dataclasses
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from streampack.formats.samples.tree import shared_slots
from streampack.formats.shard import InputTotals
from streampack.media.kind import MediaKind
from streampack.media.kinds import KINDS
from streampack.plan.overlong import OverlongCounts
from streampack.plan.pieces import PieceTable
from streampack.report.sampling import spread_evenly
from streampack.report.search.copies import count_copies
from streampack.report.target import Target

# A stratum of shards is read whole up to both of these limits. Beyond them, some of its shards stand for it.
MAX_EXACT_SAMPLES, MAX_EXACT_SHARDS = 5_000_000, 512
SAMPLED_SHARDS = 64
MIN_SAMPLED_SHARDS = 16  # of each source, where a selection is estimated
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
    """These figures are estimated if the lengths are."""

    groups: int  # samples of several sequences
    sequences: int  # in those
    shared_tokens: int  # that `packing.share_prefix` does not lay out again


@dataclasses.dataclass(frozen=True)
class MediaTotals:
    """These figures are estimated if the lengths are."""

    count: int
    samples: int  # that have any
    tokens: int  # in their spans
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
    duplicates: int | None  # samples that repeat another; None where only a long scan would tell
    tokenizer: str | None
    sources: list[SourceTotals]
    inputs: list[InputTotals]
    lengths: Lengths
    overlong: OverlongCounts
    groups: GroupTotals | None
    media: dict[str, MediaTotals | None]  # by the plural of each kind


class _Stratum(NamedTuple):
    """Shards that are alike."""

    shards: list[int]
    sampled: dict[int, float]  # those that are read, and how many times each one counts


class _ShardCounts(NamedTuple):
    """What one index says of its selected samples."""

    totals: np.ndarray  # samples, tokens and loss tokens
    lengths: np.ndarray  # each different one, sorted
    samples_by_length: np.ndarray
    without_loss: int
    overlong: tuple[int, ...]  # as in `OverlongCounts`
    groups: tuple[int, ...]  # as in `GroupTotals`


def _is_large(sample_counts: np.ndarray) -> bool:
    shards = len(sample_counts)
    return shards > SAMPLED_SHARDS and (sample_counts.sum() > MAX_EXACT_SAMPLES or shards > MAX_EXACT_SHARDS)


def _sample_shards(shards: list[int], sample_counts: np.ndarray, picks: int) -> _Stratum:
    """Picks lie at even steps through the samples, so a shard's chance is in proportion to its size."""
    if len(shards) <= picks:
        return _Stratum(shards, dict.fromkeys(shards, 1.0))
    total = int(sample_counts.sum())
    hits = Counter(np.searchsorted(np.cumsum(sample_counts), spread_evenly(total, picks), "right").tolist())
    return _Stratum(shards, {shards[at]: n * total / picks / sample_counts[at] for at, n in hits.items()})


def _stratify(table: PieceTable, sample_counts: np.ndarray) -> list[_Stratum]:
    """Groups the shards that are not left out, and chooses those to read.

    Shards with over-long samples are strata of their own, so that rare ones are still counted. So are each
    source's narrowed shards, since its totals depend on them.
    """
    groups, strata = defaultdict[tuple[bool, int | None], list[int]](list), []
    for number, shard in enumerate(table.catalog.shards):
        if table.selection.is_left_out(number):
            continue
        if shard.excluded:  # few have these
            strata.append(_Stratum([number], {number: 1.0}))
        elif shard.summary.samples:
            source = int(table.catalog.source_of[number]) if table.selection.is_narrowed(number) else None
            groups[table.is_cut(number), source].append(number)
    narrowed = [at for (_, source), shards in groups.items() if source is not None for at in shards]
    narrowed_counts = sample_counts[narrowed]
    for (_, source), shards in groups.items():
        counts = sample_counts[shards]
        if not _is_large(counts if source is None else narrowed_counts):
            picks = len(shards)
        elif source is None:
            picks = SAMPLED_SHARDS
        else:
            picks = max(MIN_SAMPLED_SHARDS, int(SAMPLED_SHARDS * counts.sum() // narrowed_counts.sum()))
        strata.append(_sample_shards(shards, counts, picks))
    return strata


def _count_shard(table: PieceTable, number: int) -> _ShardCounts:
    shard = table.catalog.shards[number]
    is_selected = table.selection.mask(number, *(columns := shard.lengths()))
    lengths, losses = (column[is_selected] for column in columns)
    groups = (0, 0, 0)
    if shard.summary.sequences:
        offsets, sequences = shard.sequences()
        shared = shared_slots(sequences["common"])[np.repeat(is_selected, np.diff(offsets))]
        sizes = np.diff(offsets)[is_selected]
        groups = (sizes > 1).sum(), sizes[sizes > 1].sum(), shared.sum()
    distinct_lengths, samples_by_length = np.unique(lengths, return_counts=True)
    return _ShardCounts(
        totals=np.array([len(lengths), lengths.sum(dtype=np.int64), losses.sum(dtype=np.int64)]),
        lengths=distinct_lengths,
        samples_by_length=samples_by_length,
        without_loss=int(np.count_nonzero(losses == 0)),
        overlong=dataclasses.astuple(table.overlong_in([number] if table.is_cut(number) else [])),
        groups=groups,
    )


def _media_totals(table: PieceTable, weights: dict[int, float], kind: MediaKind) -> MediaTotals | None:
    """Counts the selected samples of the weighted shards. None if the data does not hold this kind."""
    catalog, sums, most = table.catalog, np.zeros(4), 0
    if not (catalog.processor and kind in catalog.kinds):
        return None
    for number, weight in weights.items():
        if (shard := catalog.shards[number]).summary.span_count(kind):
            is_selected, (offsets, spans) = table.selection.mask(number, *shard.lengths()), shard.spans(kind)
            counts, spans = np.diff(offsets)[is_selected], spans[np.repeat(is_selected, np.diff(offsets))]
            tokens, lost = (spans["end"] - spans["start"]).sum(), table.count_lost_spans(number, kind)
            sums += weight * np.array([len(spans), np.count_nonzero(counts), tokens, lost])
            most = max(most, int(counts.max(initial=0)))
    count, samples, tokens, lost = map(round, sums.tolist())
    return MediaTotals(count, samples, tokens, most, lost, kind.family_name(catalog.processor))


def _selected_totals(
    table: PieceTable, stored: np.ndarray, counted: dict[int, _ShardCounts], strata: list[_Stratum]
) -> tuple[np.ndarray, bool]:
    """Returns each shard's selected samples, tokens and loss tokens, and whether any are estimated."""
    totals, estimated = np.zeros(stored.shape), False
    for shards, sampled in strata:
        totals[shards] = stored[shards]
        if len(sampled) < len(shards) and table.selection.is_narrowed(shards[0]):
            selected = sum(counted[shard].totals * weight for shard, weight in sampled.items())
            whole = sum(stored[shard] * weight for shard, weight in sampled.items())
            totals[shards] *= selected / np.maximum(whole, 1)
            estimated = True
        else:
            totals[list(sampled)] = [counted[shard].totals for shard in sampled]
    return totals, estimated


def _histogram(lengths: np.ndarray, counts: np.ndarray, width: int | None) -> list[Bar]:
    """Returns bars of equal ratio that end on powers of two. None of them straddles the width."""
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


def _describe_lengths(
    target: Target, counted: dict[int, _ShardCounts], weights: dict[int, float], strata: list[_Stratum]
) -> Lengths:
    all_lengths = [np.empty(0, np.int32), *(counts.lengths for counts in counted.values())]
    all_samples = [np.empty(0), *(counts.samples_by_length * weights[at] for at, counts in counted.items())]
    lengths, places = np.unique(np.concatenate(all_lengths), return_inverse=True)
    samples = np.bincount(places, np.concatenate(all_samples))
    running = np.cumsum(samples)
    median, p90, p99 = (
        int(lengths[np.searchsorted(100 * running, percent * running[-1])]) if len(running) else 0
        for percent in (50, 90, 99)
    )
    unread = [shard for stratum in strata for shard in stratum.shards if shard not in counted]
    longest_unread = max((target.catalog.shards[shard].summary.max_length for shard in unread), default=0)
    return Lengths(
        estimated=bool(unread),
        indexes_read=len(counted),
        median=median,
        p90=p90,
        p99=p99,
        longest=int(lengths.max(initial=longest_unread)),
        without_loss=round(sum(counts.without_loss * weights[at] for at, counts in counted.items())),
        histogram=_histogram(lengths, samples, target.width),
    )


def describe_dataset(target: Target) -> Dataset:
    catalog, table = target.catalog, target.table
    summaries = [shard.summary for shard in catalog.shards]
    stored = np.array(
        [(summary.samples, summary.tokens, summary.loss_tokens) for summary in summaries], np.int64
    )
    strata = _stratify(table, stored[:, 0])
    weights = {shard: weight for stratum in strata for shard, weight in stratum.sampled.items()}
    table.selection.warm(list(weights))
    counted = {shard: _count_shard(table, shard) for shard in weights}

    overlong, groups = np.zeros(len(dataclasses.fields(OverlongCounts))), np.zeros(3)
    for shard, counts in counted.items():
        overlong += np.multiply(counts.overlong, weights[shard])
        groups += np.multiply(counts.groups, weights[shard])

    totals, estimated = _selected_totals(table, stored, counted, strata)
    selected = np.array([totals[source.shards].sum(0) for source in catalog.sources]).round().astype(np.int64)
    left_out = np.array([stored[source.shards].sum(0) for source in catalog.sources]) - selected
    by_source = np.hstack([selected, left_out[:, :2]])
    samples, tokens, loss_tokens, left_out_samples, left_out_tokens = by_source.sum(0).tolist()
    return Dataset(
        estimated=estimated,
        shards=len(summaries),
        bytes=catalog.totals.size,
        samples=samples,
        tokens=tokens,
        loss_tokens=loss_tokens,
        left_out_samples=left_out_samples,
        left_out_tokens=left_out_tokens,
        duplicates=count_copies(target) if len(weights) == sum(len(each.shards) for each in strata) else None,
        tokenizer=catalog.tokenizer.name if catalog.tokenizer else None,
        sources=[
            SourceTotals(source.name, len(source.shards), *figures)
            for source, figures in zip(catalog.sources, by_source.tolist(), strict=True)
        ],
        inputs=catalog.inputs,
        lengths=_describe_lengths(target, counted, weights, strata),
        overlong=OverlongCounts(*map(round, overlong.tolist())),
        groups=GroupTotals(*map(round, groups.tolist())) if catalog.has_groups else None,
        media={kind.plural: _media_totals(table, weights, kind) for kind in KINDS},
    )
