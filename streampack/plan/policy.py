"""What a plan refuses at start-up, rather than lose or cut what the user has not allowed it to."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from streampack.config.schema import WRAPPED
from streampack.errors import ConfigError
from streampack.media.kinds import kinds_under, span_caps
from streampack.plan.overlong import OverlongCounts, name_sample, refuse_overlong
from streampack.plan.pieces import PieceTable

_MOST_COUNTED = 1 << 22  # samples whose lengths are read only to word a refusal


def check_policy(
    table: PieceTable,
    shards: Sequence[int] | None = None,
    overlong_in: Callable[[Sequence[int]], OverlongCounts] | None = None,
) -> None:
    """Refuse samples that do not fit and may not be cut, in these shards or else in all.

    `overlong_in` takes the place of the table's, to give counts that were stored.
    """
    catalog, numbers = table.catalog, range(len(table.catalog.shards)) if shards is None else shards
    _check_cuts_at_any_token(table)
    is_refused = table.config.packing.overlong == "error"
    if is_refused:
        _check_span_counts(table, numbers)
        _refuse_by_summaries(table, numbers)
    elif not catalog.has_groups:  # only a span may still be too wide
        table.overlong_in([number for number in numbers if catalog.shards[number].summary.kinds])
        return
    count = (table.overlong if shards is None else (overlong_in or table.overlong_in)(shards)).samples
    if count and is_refused:
        total = sum(catalog.shards[number].summary.samples for number in numbers)
        raise refuse_overlong(
            table.config, f"{count} of {total} samples are", _describe_longest(table, numbers)
        )


def _refuse_by_summaries(table: PieceTable, shards: Sequence[int]) -> None:
    """Refuse large data without counting its samples, if the shard with the longest one selects it."""
    summaries = {shard: table.catalog.shards[shard].summary for shard in shards if table.is_cut(shard)}
    if sum(summary.samples for summary in summaries.values()) > _MOST_COUNTED:
        longest = max(summaries, key=lambda shard: summaries[shard].max_length)
        if table.overlong_in([longest]).samples:
            raise refuse_overlong(table.config, "Some samples are", _describe_longest(table, [longest]))


def _describe_longest(table: PieceTable, shards: Sequence[int]) -> str:
    cut = [shard for shard in shards if table.is_cut(shard)]
    longest = zip((loaded.longest_overlong for loaded in table.each(cut)), cut, strict=True)
    (tokens, sample), number = max(longest, key=lambda pair: pair[0][0])
    shard = table.catalog.shards[number]
    text = f"The longest is {name_sample(shard, sample)}, with {tokens} tokens."
    if shard.summary.sequences:
        text += " A group's sequences count together, less what packing.share_prefix saves."
    return text


def _check_cuts_at_any_token(table: PieceTable) -> None:
    packing = table.config.packing
    if packing.algorithm != WRAPPED and not packing.overlap:
        return
    for source in table.catalog.sources:
        summaries = [table.catalog.shards[number].summary for number in source.shards]
        has_groups = any(summary.sequences for summary in summaries)
        media = next((kind.plural for summary in summaries for kind in summary.kinds), None)
        if packing.algorithm == WRAPPED and (has_groups or media):
            raise ConfigError(
                f"Source {source.name} holds {'groups' if has_groups else media}, which wrapped would "
                "cut apart. Choose another packing.algorithm."
            )
        if media:
            raise ConfigError(
                f"Source {source.name} holds {media}, and packing.overlap could repeat one's last token "
                "without it. Leave that key out."
            )


def _check_span_counts(table: PieceTable, shards: Sequence[int]) -> None:
    table.catalog.warm(suspects := [shard for shard in shards if table.is_crowded(shard)])
    for shard, (cap, most) in itertools.product(suspects, span_caps(table.config.packing).items()):
        counts = (spans := table.spans_of(shard)).counts(kinds_under(cap))
        if len(over := np.flatnonzero((counts > most) & table.wanted(shard))):
            raise ConfigError(
                f"{spans.named(over[0])} has {counts[over[0]]} {cap.noun}s, but "
                f"packing.{cap.key} is {most}. Raise that, or set packing.overlong to 'truncate' "
                "(keep each such sample's start), 'split' (keep all of it, in several pieces) or 'drop'."
            )
