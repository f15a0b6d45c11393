"""Choosing samples, and showing their text with and without loss. No other part of a report reads shards."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base.arrays import join_tables, offsets_of
from streampack.base.npy import read_array
from streampack.batch.compact import STEP, BatchShape, CompactBatches, Dropped
from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import sample_id, split_sample_id
from streampack.errors import ConfigError, MissingExtraError, did_you_mean, printable
from streampack.formats.samples.record import record_key
from streampack.loader.feed.fetch import ShardFetcher
from streampack.loader.feed.schedule import Task
from streampack.media.kind import MediaKind
from streampack.plan.cutting import stored_sequences
from streampack.plan.packs import PIECE, Packs
from streampack.plan.pieces import PieceTable
from streampack.plan.progress import Cursor
from streampack.records.tokenizers.tokenizer import Tokenizer, load_tokenizer
from streampack.report.step import TracedSample, piece_keys, trace_pieces
from streampack.report.target import Target, require_totals, with_real_shards

_MAX_CHARACTER_TOKENS = 4
_UNSELECTED = "To see one that where, data.holdout or data.exclude leaves out, inspect without that setting."


@dataclasses.dataclass(frozen=True)
class Stretch:
    text: str
    trained: bool


@dataclasses.dataclass(frozen=True)
class SpanStretch(Stretch):
    """A whole span of media. Its text only describes it."""

    media_kind: MediaKind
    named_size: dict[str, int]
    tokens: int
    payload: bytes = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class ShownSample(TracedSample):
    decoded: bool  # if not, the text is token ids
    stretches: list[Stretch]

    def __str__(self) -> str:
        """Returns the text, with its trained stretches in double brackets."""
        return printable(
            "".join(f"[[{part.text}]]" if part.trained else part.text for part in self.stretches)
        )


def _selected_pieces(table: PieceTable, number: int) -> np.ndarray:
    """Returns one whole piece for each of a shard's selected sequences that has tokens."""
    if table.selection.is_left_out(number):
        return join_tables(PIECE, [])
    shard = table.catalog.shards[number]
    pieces, is_selected = stored_sequences(shard, number), table.selection.mask(number, *shard.lengths())
    return pieces[(pieces["length"] > 0) & is_selected[pieces["sample"]]]


def _pick_first(table: PieceTable, count: int, seed: int) -> np.ndarray:
    """Returns the first samples as they are stored, from each source in turn."""

    def one_by_one(shards: range) -> Iterator[np.ndarray]:
        for pieces in (_selected_pieces(with_real_shards(table, [number]), number) for number in shards):
            yield from (pieces[at : at + 1] for at in range(len(pieces)))

    rounds = itertools.zip_longest(*(one_by_one(source.shards) for source in table.catalog.sources))
    pieces = (piece for each_round in rounds for piece in each_round if piece is not None)
    return join_tables(PIECE, list(itertools.islice(pieces, count)))


def _pick_random(table: PieceTable, count: int, seed: int) -> np.ndarray:
    summaries = [shard.summary for shard in table.catalog.shards]
    to_count = [
        at for at, summary in enumerate(summaries) if summary.sequences or table.selection.is_narrowed(at)
    ]
    table.selection.warm(to_count)
    sizes = [summary.samples - summary.untokenized for summary in summaries]
    for number in to_count:
        sizes[number] = len(_selected_pieces(table, number))
    starts = offsets_of(np.array(sizes))
    drawn = np.array(random.Random(seed).sample(range(starts[-1]), min(count, starts[-1])), np.int64)
    shards = np.searchsorted(starts, drawn, "right") - 1
    stored = {number: _selected_pieces(table, number) for number in set(shards.tolist())}
    places = zip(shards.tolist(), (drawn - starts[shards]).tolist(), strict=True)
    return join_tables(PIECE, [stored[number][at : at + 1] for number, at in places])


def _pick_longest(table: PieceTable, count: int, seed: int) -> np.ndarray:
    """Reads only the indexes of shards that could hold one of the longest samples."""
    best = join_tables(PIECE, [])
    for number, shard in sorted(
        enumerate(table.catalog.shards), key=lambda pair: -pair[1].summary.max_length
    ):
        if len(best) == count and shard.summary.max_length <= best["length"][-1]:
            break
        both = join_tables(PIECE, [best, _selected_pieces(table, number)])
        best = both[np.argsort(-both["length"], kind="stable")[:count]]
    return best


_PICKS = {"first": _pick_first, "random": _pick_random, "longest": _pick_longest}


def pick_pieces(table: PieceTable, how: str, count: int, seed: int) -> np.ndarray:
    if how not in _PICKS:
        raise ConfigError(f"pick is {how!r}.{did_you_mean(how, _PICKS)} Choose from {', '.join(_PICKS)}.")
    if how != "first":
        require_totals(table.catalog, f"--pick {how}")
    return _PICKS[how](table, count, seed)


def _pieces_with_id(table: PieceTable, name: str) -> np.ndarray | None:
    """Returns the pieces of the sample with this id, or None if the name is no sample id."""
    label, sample = split_sample_id(name) or ("", 0)
    if label not in table.catalog.labels:
        return None
    number = table.catalog.labels.index(label)
    table = with_real_shards(table, [number])
    if sample >= (count := table.catalog.shards[number].summary.samples):
        raise ConfigError(f"There is no sample {name!r}: that shard has {count:,}, numbered from 0.")
    pieces = _selected_pieces(table, number)
    if not len(pieces := pieces[pieces["sample"] == sample]):
        raise ConfigError(
            f"The sample {name!r} is not read: it has no tokens, or is not selected. {_UNSELECTED}"
        )
    return pieces


def pieces_with_keys(table: PieceTable, keys: Sequence[str]) -> np.ndarray:
    """A record's key finds all its samples, a key that several shards have finds them all, and an id one."""
    catalog, by_id = table.catalog, {key: _pieces_with_id(table, key) for key in keys}
    by_key: dict[str, list[np.ndarray]] = {key: [] for key, pieces in by_id.items() if pieces is None}
    if by_key:
        require_totals(catalog, f"Looking for the key {next(iter(by_key))!r}")
    for number, shard in enumerate(catalog.shards if by_key else ()):
        pieces = _selected_pieces(table, number)
        for at, key in enumerate(piece_keys(shard, pieces) if len(pieces) else ()):
            if (wanted := key if key in by_key or "#" not in key else record_key(key)) in by_key:
                by_key[wanted].append(pieces[at : at + 1])
    if missing := [key for key, pieces in by_key.items() if not pieces]:
        is_narrowed = any(map(table.selection.is_narrowed, range(len(catalog.shards))))
        raise ConfigError(
            f"No {'selected ' * is_narrowed}sample has the key {missing[0]!r}. --step lists keys, and ids "
            f"such as {sample_id(catalog.labels[0], 0)}.{f' {_UNSELECTED}' * is_narrowed}"
        )
    runs = (by_key[key] if pieces is None else [pieces] for key, pieces in by_id.items())
    return join_tables(PIECE, [pieces for run in runs for pieces in run])


def _checked_tokenizer(catalog: Catalog, name: str) -> Tokenizer:
    tokenizer, written = load_tokenizer(name), catalog.tokenizer
    # A processor may change its tokenizer's rules as it loads it. Decoding needs only the same vocabulary.
    if (
        written
        and written.fingerprint != tokenizer.info.fingerprint
        and not (written.vocabulary and written.vocabulary == tokenizer.info.vocabulary)
    ):
        raise ConfigError(
            f"The tokenizer {name!r} has another vocabulary than the one that wrote the shards. "
            f"Name {written.name!r} as it was then."
        )
    if catalog.known_max_token_id >= tokenizer.info.vocab_size:
        raise ConfigError(
            f"The tokenizer {name!r} has {tokenizer.info.vocab_size:,} tokens, but the shards hold id "
            f"{catalog.known_max_token_id:,}. Name the one that wrote them."
        )
    return tokenizer


def find_tokenizer(catalog: Catalog, name: str | None) -> tuple[Tokenizer | None, list[str]]:
    """Returns the named tokenizer, or else the manifest's, or else None with a note that says why."""
    if name is not None:
        return _checked_tokenizer(catalog, name), []
    try:
        if catalog.tokenizer:
            return _checked_tokenizer(catalog, catalog.tokenizer.name), []
        reason = "The shards name no tokenizer."
    except (ConfigError, MissingExtraError) as error:
        reason = str(error)
    return None, [f"Samples are shown as token ids; --tokenizer NAME decodes them. {reason}"]


def cut_stretches(ids: np.ndarray, trained: np.ndarray, tokenizer: Tokenizer | None) -> list[Stretch]:
    """Cuts where the loss begins or ends. A character that straddles a cut goes with its last token."""
    cuts = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(ids)]
    spans = [(start, end) for start, end in itertools.pairwise(cuts) if end > start]
    if tokenizer is None:
        return [Stretch(" ".join(map(str, ids[a:b].tolist())), bool(trained[a])) for a, b in spans]
    stretches, context, start = [], 0, 0
    for first, end in spans:
        if end < len(ids):
            ends = range(end, max(end - _MAX_CHARACTER_TOKENS, start - 1), -1)
            end = next((at for at in ends if not tokenizer.decode(ids[start:at]).endswith("\ufffd")), end)
        if end > start:
            # Decoded after the stretch before it, because some tokenizers drop a leading space.
            before, both = tokenizer.decode(ids[context:start]), tokenizer.decode(ids[context:end])
            text = both[len(before) :] if both.startswith(before) else tokenizer.decode(ids[start:end])
            stretches.append(Stretch(text, bool(trained[first])))
            context, start = start, end
    return stretches


def _spans_in(
    fetched: CompactBatches, piece: int, start: int, trained: np.ndarray, kind: MediaKind
) -> Iterator[tuple[int, SpanStretch]]:
    """Yields the spans, with their places, in a fetched piece that begins at `start` in its sample."""
    if kind.table_file not in fetched.files or (stored := fetched.file(kind.table_file, piece)) is None:
        return
    files = {name: data for name in kind.payload_files(fetched.files) if (data := fetched.file(name, piece))}
    rows = kind.checked_table(read_array(stored), list(files), 1 << 31).tolist()
    for number, ((first, end, *size), payload) in enumerate(zip(rows, files.values(), strict=True), 1):
        if start <= first and end <= start + len(trained):
            text = f"<{kind.noun} {number}: {kind.describe(tuple(size))}, {end - first:,} tokens>"
            has_loss = bool(trained[first - start : end - start].any())
            named_size = dict(zip(kind.size_names, size, strict=True))
            yield first - start, SpanStretch(text, has_loss, kind, named_size, end - first, payload)


def _is_of_group(target: Target, piece: np.void) -> bool:
    """Whether it is a sequence of a group, whose table of spans holds for each of them."""
    shard, sample = target.catalog.shards[piece["shard"]], piece["sample"]
    return bool(shard.summary.sequences) and np.diff(shard.sequences()[0])[sample] > 1


def _stretches_with_spans(
    ids: np.ndarray, trained: np.ndarray, spans: dict[int, SpanStretch], tokenizer: Tokenizer | None
) -> list[Stretch]:
    stretches, done = list[Stretch](), 0
    for first in sorted(spans):
        stretches += [*cut_stretches(ids[done:first], trained[done:first], tokenizer), spans[first]]
        done = first + spans[first].tokens
    return stretches + cut_stretches(ids[done:], trained[done:], tokenizer)


def read_samples(target: Target, pieces: np.ndarray, tokenizer: Tokenizer | None) -> list[ShownSample]:
    """Reads through the loader's own fetcher, so these are the tokens that training gets."""
    catalog = target.catalog
    names = [
        name for kind in catalog.kinds for name in (kind.table_file, *kind.payload_files(catalog.fields))
    ]
    fields = {name: catalog.fields[name] for name in names}
    shape = BatchShape(
        width=1, multiple=1, batch_size=1, pad_token_id=0, fields=fields, processor=catalog.processor
    )
    packs = Packs(np.array([0, len(pieces)]), pieces)
    fetcher = ShardFetcher(catalog)
    try:
        fetched = fetcher.fetch(
            Task(shape, np.empty(0, STEP), packs, np.zeros(len(packs), np.int64), Cursor(0, 0), Dropped())
        )
    finally:
        fetcher.close()
    samples = []
    for at, record in enumerate(trace_pieces(target, pieces)):
        span = slice(*fetched.token_offsets[at : at + 2])
        trained = fetched.mask[span] != 0
        trained[:1] = False  # nothing predicts a sample's first token
        start = 0 if catalog.kinds and _is_of_group(target, pieces[at]) else record.start
        spans = dict(pair for kind in catalog.kinds for pair in _spans_in(fetched, at, start, trained, kind))
        stretches = _stretches_with_spans(fetched.tokens[span], trained, spans, tokenizer)
        samples.append(ShownSample(**vars(record), decoded=tokenizer is not None, stretches=stretches))
    return samples
