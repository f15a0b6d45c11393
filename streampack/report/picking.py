"""Choosing the samples to show. Each is returned as a whole piece."""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.tables import join_tables
from streampack.catalog.naming import sample_id, split_sample_id
from streampack.errors import ConfigError, did_you_mean
from streampack.formats.samples.record import record_key
from streampack.plan.packs import PIECE
from streampack.plan.pieces import PieceTable, stored_sequences
from streampack.report.step import piece_keys

_UNSELECTED = "To see one that where, data.holdout or data.exclude leaves out, inspect without that setting."


def _stored(table: PieceTable, number: int) -> np.ndarray:
    """A shard's selected sequences that have tokens."""
    if table.selection.is_left_out(number):
        return join_tables(PIECE, [])
    shard = table.catalog.shards[number]
    pieces, is_read = stored_sequences(shard, number), table.selection.mask(number, *shard.lengths())
    return pieces[(pieces["length"] > 0) & is_read[pieces["sample"]]]


def _first(table: PieceTable, count: int, seed: int) -> np.ndarray:
    """As they are stored, from each source in turn."""

    def one_by_one(shards: range) -> Iterator[np.ndarray]:
        for pieces in (_stored(table, number) for number in shards):
            yield from (pieces[at : at + 1] for at in range(len(pieces)))

    rounds = itertools.zip_longest(*(one_by_one(source.shards) for source in table.catalog.sources))
    pieces = (piece for each_round in rounds for piece in each_round if piece is not None)
    return join_tables(PIECE, list(itertools.islice(pieces, count)))


def _random(table: PieceTable, count: int, seed: int) -> np.ndarray:
    summaries = [shard.summary for shard in table.catalog.shards]
    uneven = [at for at, own in enumerate(summaries) if own.sequences or table.selection.is_narrowed(at)]
    table.selection.warm(uneven)
    sizes = [own.samples - own.untokenized for own in summaries]
    for number in uneven:
        sizes[number] = len(_stored(table, number))
    starts = offsets_of(np.array(sizes))
    drawn = np.array(random.Random(seed).sample(range(starts[-1]), min(count, starts[-1])), np.int64)
    owners = np.searchsorted(starts, drawn, "right") - 1
    stored = {number: _stored(table, number) for number in set(owners.tolist())}
    places = zip(owners.tolist(), (drawn - starts[owners]).tolist(), strict=True)
    return join_tables(PIECE, [stored[number][at : at + 1] for number, at in places])


def _longest(table: PieceTable, count: int, seed: int) -> np.ndarray:
    """Only the indexes of shards that could hold one of them are read."""
    best = join_tables(PIECE, [])
    for number, shard in sorted(
        enumerate(table.catalog.shards), key=lambda pair: -pair[1].summary.max_length
    ):
        if len(best) == count and shard.summary.max_length <= best["length"][-1]:
            break
        both = join_tables(PIECE, [best, _stored(table, number)])
        best = both[np.argsort(-both["length"], kind="stable")[:count]]
    return best


PICKS = {"first": _first, "random": _random, "longest": _longest}


def pick_pieces(table: PieceTable, how: str, count: int, seed: int) -> np.ndarray:
    if how not in PICKS:
        raise ConfigError(f"pick is {how!r}.{did_you_mean(how, PICKS)} Choose from {', '.join(PICKS)}.")
    return PICKS[how](table, count, seed)


def _with_id(table: PieceTable, name: str) -> np.ndarray | None:
    """None unless the name is a sample id."""
    label, sample = split_sample_id(name) or ("", 0)
    if label not in table.catalog.labels:
        return None
    number = table.catalog.labels.index(label)
    if sample >= (count := table.catalog.shards[number].summary.samples):
        raise ConfigError(f"There is no sample {name!r}: that shard has {count:,}, numbered from 0.")
    pieces = _stored(table, number)
    if not len(pieces := pieces[pieces["sample"] == sample]):
        raise ConfigError(
            f"The sample {name!r} is not read: it has no tokens, or is not selected. {_UNSELECTED}"
        )
    return pieces


def pieces_with_keys(table: PieceTable, keys: Sequence[str]) -> np.ndarray:
    """A record's key finds all its samples, a key that several shards have finds them all, and an id one."""
    catalog, by_id = table.catalog, {key: _with_id(table, key) for key in keys}
    found: dict[str, list[np.ndarray]] = {key: [] for key, pieces in by_id.items() if pieces is None}
    for number, shard in enumerate(catalog.shards if found else ()):
        pieces = _stored(table, number)
        for at, key in enumerate(piece_keys(shard, pieces) if len(pieces) else ()):
            if (wanted := key if key in found or "#" not in key else record_key(key)) in found:
                found[wanted].append(pieces[at : at + 1])
    if missing := [key for key, pieces in found.items() if not pieces]:
        is_narrowed = any(map(table.selection.is_narrowed, range(len(catalog.shards))))
        raise ConfigError(
            f"No {'selected ' * is_narrowed}sample has the key {missing[0]!r}. --step lists keys, and ids "
            f"such as {sample_id(catalog.labels[0], 0)}.{f' {_UNSELECTED}' * is_narrowed}"
        )
    runs = (found[key] if pieces is None else [pieces] for key, pieces in by_id.items())
    return join_tables(PIECE, [pieces for run in runs for pieces in run])
