"""Converting a state of plan 1, the planner that earlier releases used by default.

Such a state is only an epoch and a count of packs. So that epoch is planned again by the old rules, from the
samples' lengths, to find the samples that had not been delivered. The old rules were these:

- Each source is an endless order, pass after pass. An epoch takes a span of each, which holds its quota of
  tokens.
- The spans are cut into segments of about 65,536 samples, which are blended and then packed.
- The packs are divided into lanes that take turns, and are shuffled within windows.

What is unread becomes stretches of the old order, which the planner reads before the next pass.
"""

import bisect
import functools
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field
from xxhash import xxh3_128_hexdigest

from streampack.base.arrays import span_indices
from streampack.base.lru import Lru
from streampack.base.randomness import derive_key, permutation
from streampack.catalog.catalog import Catalog
from streampack.config.schema import AUTO, Config
from streampack.errors import StateError
from streampack.plan.order import Interleaving, ReadOrder
from streampack.plan.packs import Packs
from streampack.plan.planner import Planner
from streampack.plan.progress import (
    Cursor,
    LaneProgress,
    PassOrder,
    Progress,
    SourceProgress,
    Stretch,
    Unread,
)
from streampack.plan.saved import Count, DataChangedError, SavedModel, SavedRun, save
from streampack.plan.segment import Segment, owners_of
from streampack.plan.segment_packing import pack_slots, packer_arguments
from streampack.plan.settings import changed_since, digest, shortened

_SEGMENT_SAMPLES, _WINDOW_SLOTS, _WINDOW_PACKS = 65_536, 1 << 21, (16, 16_384)
_WEIGHTS = "data.sources.weight"
_ADVICE = (
    "A state of the earlier planner resumes only with the data and settings that it was saved with. Resume "
    "it so, and save a new state: that one can follow changes, with allow_changes=True."
)


class PlanOneRun(SavedModel):
    """What a state of plan 1 holds, but for the settings that must be equal to today's."""

    cursor: tuple[Count, Count]
    fingerprint: str
    weights: str
    open_shards: Annotated[int, Field(ge=1, le=4096)]
    buffer_size: Annotated[int, Field(ge=1, lt=2**31)]

    @classmethod
    def of(cls, cursor: Cursor, fingerprint: Any, settings: Mapping[str, Any]) -> "PlanOneRun":
        open_shards, buffer = (
            settings.get("data.open_shards"),
            settings.get("packing.packing_buffer_size") or 1,
        )
        values = {"fingerprint": fingerprint, "open_shards": open_shards, "buffer_size": buffer}
        return cls.model_validate(values | {"cursor": cursor, "weights": settings.get(_WEIGHTS)})


def _refuse(changes: list[str]) -> None:
    if changes:
        raise StateError(f"The run has changed since the state was saved: {'; '.join(changes)}. {_ADVICE}")


def check_settings(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Refuse other settings than the state's. `auto` takes the saved value, and weights are checked later."""
    _refuse(
        changed_since(saved, {k: saved.get(k) if v == AUTO or k == _WEIGHTS else v for k, v in ours.items()})
    )


def _check_sources(config: Config, run: PlanOneRun) -> None:
    """It runs beside the planner, since a trainer that has data workers need not know the sources."""
    sources = config.data.sources
    weights = shortened([source.weight for source in sources if source.weight is not None])
    changes = changed_since({_WEIGHTS: run.weights}, {_WEIGHTS: weights})
    changes += [f"data.{key} is set" for key in ("phases", "holdout", "exclude") if getattr(config.data, key)]
    for key in ("passes", "max_passes", "where"):
        changes += [f"a source has {key}"] * any(getattr(source, key) for source in sources)
    _refuse(changes)


def old_fingerprint(catalog: Catalog) -> str:
    """The digest by which plan 1 knew its sources' shards."""
    shards = [
        [shard.summary.digest, shard.summary.tokens, shard.summary.loss_tokens, shard.excluded]
        for shard in catalog.shards
    ]
    sources = [shards[source.shards.start : source.shards.stop] for source in catalog.sources]
    return xxh3_128_hexdigest(json.dumps(sources, separators=(",", ":")).encode())


def _check_data(planner: Planner, run: PlanOneRun) -> None:
    if old_fingerprint(planner.catalog) != run.fingerprint:
        shards, totals = planner.catalog.shards, planner.catalog.totals
        raise DataChangedError(
            f"The state was saved with other data than these {len(shards):,} shards of {totals.samples:,} "
            f"samples, or with other sources made of them. {_ADVICE}"
        )


class _Span(NamedTuple):
    """Positions start..stop of one pass over a source."""

    source: int
    pass_number: int
    start: int
    stop: int


class _EndlessOrder:
    """A source's passes, end to end."""

    def __init__(self, planner: Planner, number: int, interleaving: Interleaving) -> None:
        self._table, self._number, self._seed = planner.pieces, number, planner.config.data.seed
        self._shards, self._interleaving = planner.catalog.sources[number].shards, interleaving
        self._counts = np.array([planner.catalog.shards[at].summary.samples for at in self._shards], np.int64)
        self.samples, self.tokens = (
            int(self._counts.sum()),
            planner.phases[0].packers[number].totals_per_pass.tokens,
        )

    def keys(self, pass_number: int) -> tuple[int, int]:
        shards, samples = (
            derive_key(self._seed, use, self._number, pass_number) for use in ("shards", "samples")
        )
        return shards, samples

    def order(self, pass_number: int) -> ReadOrder:
        return ReadOrder(self._shards.start, self._counts, self._interleaving, *self.keys(pass_number))

    @functools.cached_property
    def _shard_tokens(self) -> np.ndarray:
        return np.array([self._table.totals_of([shard]).tokens for shard in self._shards])

    def tokens_before(self, position: int) -> int:
        passes, position = divmod(position, self.samples)
        if not position:
            return passes * self.tokens
        finished, runs = self.order(passes).before(position)
        tokens = passes * self.tokens + int(self._shard_tokens[finished].sum())
        if len(runs.shards):
            begun = self._table.gather(runs, np.arange(len(runs.samples))).samples
            tokens += int(begun.pieces["length"].sum(dtype=np.int64))
        return tokens

    def position_of(self, token: int) -> int:
        """The first position that has at least this many tokens before it."""
        first = token // self.tokens * self.samples
        return first + bisect.bisect_left(range(first, first + self.samples), token, key=self.tokens_before)

    def spans(self, start: int, stop: int) -> Iterator[_Span]:
        for number in range(start // self.samples, -(-stop // self.samples)) if start < stop else ():
            first = number * self.samples
            yield _Span(self._number, number, max(start - first, 0), min(stop - first, self.samples))


class _PackedSpan(NamedTuple):
    span: _Span
    samples: Packs  # the pieces of each
    lengths: np.ndarray  # of each, uncut
    pack_numbers: np.ndarray  # of each piece, within its segment

    def unread(self, is_read: np.ndarray) -> Unread:
        """What is left of the span once the pieces with these flags have been delivered."""
        _, _, start, stop = self.span
        if is_read.all() or not is_read.any():
            return Unread(stop if is_read.all() else start)
        order, owners = np.argsort(~is_read, kind="stable"), owners_of(np.diff(self.samples.offsets))
        read_and_unread = Packs(np.array([0, is_read.sum(), len(order)]), self.samples.pieces.take(order))
        segment = Segment(Unread(start), range(start, stop), read_and_unread, owners[order], self.lengths)
        return segment.unread_after(1)


class _Replay:
    """One epoch of plan 1. It keeps the count of each segment that it has packed."""

    def __init__(self, planner: Planner, run: PlanOneRun) -> None:
        data, sources = planner.config.data, planner.catalog.sources
        self._run, (self._epoch, self._position) = run, run.cursor
        self.interleaving = Interleaving(run.open_shards, data.max_samples_per_sequence or 1, data.shuffle)
        self.orders = [_EndlessOrder(planner, number, self.interleaving) for number in range(len(sources))]
        self._table, self._data = planner.pieces, data
        self._packer = packer_arguments(planner.config) | {"buffer_size": run.buffer_size}
        epochs = self._epoch, self._epoch + 1
        self.bounds = [[epoch * self.orders[0].samples for epoch in epochs]]  # of the epoch, in each order
        if len(sources) > 1 or data.epoch_tokens:
            weights = [Fraction(str(source.config.weight or 1)) for source in sources]
            total = data.epoch_tokens or sum(order.tokens for order in self.orders)
            quotas = [max(1, int(total * weight // sum(weights))) for weight in weights]
            pairs = zip(self.orders, quotas, strict=True)
            self.bounds = [[order.position_of(epoch * quota) for epoch in epochs] for order, quota in pairs]
        samples = sum(stop - start for start, stop in self.bounds)
        self.segments = max(1, (samples + _SEGMENT_SAMPLES // 2) // _SEGMENT_SAMPLES)
        self.packs_before = [0]  # each segment, as far as they have been counted
        self.segment_tokens: list[np.ndarray] = []  # of each source

    def spans(self, segment: int) -> Iterator[_Span]:
        for order, (start, stop) in zip(self.orders, self.bounds, strict=True):
            first, end = (
                start + ((stop - start) * at + self.segments // 2) // self.segments
                for at in (segment, segment + 1)
            )
            yield from order.spans(first, end)

    def pack(self, segment: int) -> list[_PackedSpan]:
        spans = list(self.spans(segment))
        parts = [self._table.gather(*self.orders[source].order(n).between(a, b)) for source, n, a, b in spans]
        sizes = np.bincount([span.source for span in spans], [span.stop - span.start for span in spans])
        # Sample i of a source's n is due at (i + 1/2) / n of the way through, in fixed point.
        due = [((2 * np.arange(size) + 1) << 36) // max(size, 1) for size in [0, *map(int, sizes)]]
        samples, order = (
            Packs.join([part.samples for part in parts]),
            np.argsort(np.hstack(due), kind="stable"),
        )
        rows = span_indices(samples.offsets[order], np.diff(samples.offsets)[order])
        pieces = samples.pieces.take(rows)
        seed = derive_key(self._data.seed, "packer", self._epoch if self._data.shuffle else 0, segment)
        slots, cap = pieces["slots"].astype(np.int64), self._table.span_cap(pieces)
        bins = pack_slots(slots, self._packer, seed, f"epoch {self._epoch}", cap)
        numbers = np.empty(len(rows), np.int64)
        numbers[rows[bins.indices]] = np.repeat(np.arange(len(bins)), np.diff(bins.offsets))
        by_span = np.split(numbers, np.cumsum([len(part.samples.pieces) for part in parts]))
        return [
            _PackedSpan(span, *part, each) for span, part, each in zip(spans, parts, by_span, strict=False)
        ]

    def delivered_packs(self, pause: Callable[[], None]) -> np.ndarray:
        """A flag for each pack of the counted segments. With one lane, later segments need no counting."""
        lanes, counts = self._data.lanes, self.packs_before
        window = max(_WINDOW_SLOTS // self._table.width, self._run.buffer_size, _WINDOW_PACKS[0])
        window = min(window, _WINDOW_PACKS[1])
        while self._position and len(counts) <= self.segments:
            if lanes == 1 and counts[-1] > self._position + window:
                break
            packed, tokens = self.pack(len(counts) - 1), np.zeros(len(self.orders), np.int64)
            for each in packed:
                tokens[each.span.source] += each.samples.pieces["length"].sum(dtype=np.int64)
            self.segment_tokens.append(tokens)
            counts.append(
                counts[-1] + max((each.pack_numbers.max(initial=-1) for each in packed), default=-1) + 1
            )
            pause()
        if self._position and self._position >= counts[-1]:
            raise StateError(
                f"Position {self._position} lies past the {counts[-1]} packs of epoch {self._epoch}."
            )
        is_read, first = np.zeros(counts[-1], bool), 0
        for lane in range(lanes):
            size, taken = (len(range(lane, count, lanes)) for count in (counts[-1], self._position))
            number, rest = divmod(taken, window)
            start, last = first + number * window, min(window, size - number * window)
            key = derive_key(self._data.seed, "packs", self._epoch, lane, number)
            is_read[first:start] = True
            is_read[start + (permutation(last, key) if self._data.shuffle else np.arange(last))[:rest]] = True
            first += size
        return is_read


def _unread_of_whole_passes(passes: list[tuple[_PackedSpan, np.ndarray]]) -> Iterator[tuple[_Span, Unread]]:
    """A small source may have thousands of passes in one segment, each of which is partly read.

    Only how often each piece is owed matters. So the first pass is made to owe every piece that is owed at
    all, the second those that are owed twice, and so on. Nearly all passes are then whole, or finished.
    """
    ranks = [
        np.lexsort([each.samples.pieces[key] for key in ("start", "sample", "shard")]) for each, _ in passes
    ]
    owed = sum(~is_read[rank] for (_, is_read), rank in zip(passes, ranks, strict=True))
    for number, ((each, is_read), rank) in enumerate(zip(passes, ranks, strict=True)):
        is_read[rank] = owed <= number
        yield each.span, each.unread(is_read)


def _unread_spans(
    replay: _Replay, pause: Callable[[], None]
) -> tuple[list[tuple[_Span, Unread]], np.ndarray]:
    """What is left of each span of the epoch, and the tokens that each source has given in it."""
    is_read, counts = replay.delivered_packs(pause), replay.packs_before
    left, tokens = list[tuple[_Span, Unread]](), np.zeros(len(replay.orders), np.int64)
    for segment in range(replay.segments):
        flags = is_read[counts[segment] : counts[segment + 1]] if segment + 1 < len(counts) else is_read[:0]
        if not flags.any():
            left += [(span, Unread(span.start)) for span in replay.spans(segment)]
        elif flags.all():
            tokens += replay.segment_tokens[segment]
        else:
            whole_passes: list[list[tuple[_PackedSpan, np.ndarray]]] = [[] for _ in replay.orders]
            for each in replay.pack(segment):
                (source, _, start, stop), pieces_read = each.span, flags[each.pack_numbers]
                tokens[source] += each.samples.pieces["length"][pieces_read].sum(dtype=np.int64)
                if stop - start == replay.orders[source].samples:
                    whole_passes[source].append((each, pieces_read))
                else:
                    left.append((each.span, each.unread(pieces_read)))
            for passes in filter(None, whole_passes):
                left += _unread_of_whole_passes(passes)
    return left, tokens


def _source_progress(
    planner: Planner, replay: _Replay, number: int, left: list[tuple[_Span, Unread]], epoch_tokens: int
) -> SourceProgress:
    order, (start, stop) = replay.orders[number], replay.bounds[number]
    passes = -(-stop // order.samples)
    left = left + [(span, Unread(span.start)) for span in order.spans(stop, passes * order.samples)]
    joined: list[tuple[_Span, Unread]] = []
    for span, unread in sorted(left):
        last = joined[-1][0] if joined else None
        if (
            last
            and (last.pass_number, last.stop) == (span.pass_number, span.start)
            and unread == (span.start, b"")
        ):
            joined[-1] = last._replace(stop=span.stop), joined[-1][1]
        elif unread != Unread(span.stop):
            joined.append((span, unread))
    # A pass of which nothing was read is read later, in the new order.
    begun = [(span, unread) for span, unread in joined if (span.stop, unread) != (order.samples, Unread(0))]
    passes -= len(joined) - len(begun)
    tokens = order.tokens_before(start) + epoch_tokens
    if not begun:
        return SourceProgress(passes, tokens=tokens)
    stretches = tuple(Stretch(*order.keys(span.pass_number), span.start, span.stop) for span, _ in begun)
    shards, lanes = len(planner.catalog.sources[number].shards), planner.config.data.lanes
    pass_order = PassOrder(0, shards, order.keys(passes)[0], replay.interleaving, lanes, stretches=stretches)
    pass_tokens = min(max(tokens - (passes - 1) * order.tokens, 0), order.tokens)
    return SourceProgress(
        passes - 1, pass_order, tuple(LaneProgress(unread) for _, unread in begun), tokens, pass_tokens
    )


# A data worker pauses a long replay by raising, and goes on with it at the next request.
_REPLAYS: weakref.WeakKeyDictionary[Planner, Lru[PlanOneRun, _Replay]] = weakref.WeakKeyDictionary()


def convert(
    planner: Planner, run: SavedRun | PlanOneRun, pause: Callable[[], None] = lambda: None
) -> SavedRun:
    """Return a saved run of today with the same unread samples. One that is so already stays as it is.

    `check_settings` must have passed. It takes up to as long as counting the epoch's steps. `pause` is called
    after each segment; it may raise, and the work so far is kept for the next call.
    """
    if isinstance(run, SavedRun):
        return run
    planner.catalog.check_state_without_metadatasets()
    _check_sources(planner.config, run)
    _check_data(planner, run)
    replays = _REPLAYS.setdefault(planner, Lru(2))
    replay = replays.get(run) or replays.put(run, _Replay(planner, run))
    left, epoch_tokens = _unread_spans(replay, pause)
    replays.discard(run)
    sources = tuple(
        _source_progress(planner, replay, number, [each for each in left if each[0].source == number], tokens)
        for number, tokens in enumerate(epoch_tokens.tolist())
    )
    total, in_epoch = sum(source.tokens for source in sources), int(epoch_tokens.sum())
    is_weighted = any(demand.weight for demand in planner.phases[0].demands)
    at = Progress(sources, Cursor(*run.cursor), total, in_epoch, in_epoch if is_weighted else 0, 0, total)
    lineage = digest([run.model_dump(), planner.identity.settings], 24)
    return save(planner, planner.past_an_empty_rest(planner.weighed(at)), lineage, {})
