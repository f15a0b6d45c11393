"""What a plan refuses at start-up, rather than lose or cut what the user has not allowed it to."""

from collections.abc import Sequence

import numpy as np

from streampack.config.schema import WRAPPED
from streampack.errors import ConfigError
from streampack.plan.overlong import name_sample, refuse_overlong
from streampack.plan.pieces import PieceTable
from streampack.plan.spans import ShardPictures


def check_policy(table: PieceTable, shards: Sequence[int] | None = None) -> None:
    """Refuse samples that do not fit and may not be cut, in these shards or else in all."""
    catalog, numbers = table.catalog, range(len(table.catalog.shards)) if shards is None else shards
    _check_cuts_at_any_token(table)
    is_refused = table.config.packing.overlong == "error"
    if is_refused:
        _check_picture_counts(table, numbers)
    elif not catalog.has_groups:  # only a picture may still be too wide
        table.overlong_in([number for number in numbers if catalog.shards[number].summary.pictures])
        return
    count = (table.overlong if shards is None else table.overlong_in(shards)).samples
    if count and is_refused:
        total = sum(catalog.shards[number].summary.samples for number in numbers)
        raise refuse_overlong(
            table.config, f"{count} of {total} samples are", _describe_longest(table, numbers)
        )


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
        has_pictures = any(summary.pictures for summary in summaries)
        if packing.algorithm == WRAPPED and (has_groups or has_pictures):
            raise ConfigError(
                f"Source {source.name} holds {'groups' if has_groups else 'pictures'}, which wrapped would "
                "cut apart. Choose another packing.algorithm."
            )
        if has_pictures:
            raise ConfigError(
                f"Source {source.name} holds pictures, and packing.overlap could repeat one's last token "
                "without it. Leave that key out."
            )


def _check_picture_counts(table: PieceTable, shards: Sequence[int]) -> None:
    most = table.config.packing.max_images_per_bin or 0
    table.catalog.warm(suspects := [shard for shard in shards if table.is_crowded(shard)])
    for shard in suspects:
        blocks = ShardPictures(table.catalog.shards[shard])
        if len(over := np.flatnonzero((blocks.counts > most) & table.wanted(shard))):
            raise ConfigError(
                f"{blocks.named(over[0])} has {blocks.counts[over[0]]} pictures, but "
                f"packing.max_images_per_bin is {most}. Raise that, or set packing.overlong to 'truncate' "
                "(keep each such sample's start), 'split' (keep all of it, in several pieces) or 'drop'."
            )
