"""A source's progress as short text. It comes from files and the network, so reading it checks everything.

The text is base64 of deflated unsigned LEB128 numbers: the counts, the order, each lane's anchor and packs,
and what is unread after those. Numbers of one kind lie together and are differences, so they deflate well.

The numbers give the current pass, its shards and order, and how far the source is behind its share. For each
lane they say which samples are unread, as a position in the order with exceptions on either side. They say
that twice. The anchor is from the moment when the open segment was packed, and with the number of packs taken
since, it serves to resume exactly. The other copy is from the present, and serves to resume with changes.
"""

import base64
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base.arrays import join_tables, make_table
from streampack.base.checks import FormatError, check
from streampack.plan.order import Interleaving
from streampack.plan.progress import (
    LARGEST_WINDOW,
    MAX_CHUNK_SAMPLES,
    MAX_LANES,
    SPAN,
    LaneProgress,
    Mixing,
    PassOrder,
    SourceProgress,
    Stretch,
    Unread,
)

_MAX_BYTES, _MAX_POSITION = 16 << 20, 1 << 42
_MAX_OPEN_SHARDS = 4096
_SHUFFLES, _IS_EXTENDED, _MIXING = 1, 2, 4  # flags of an order; the last is a factor


def _folded(number: int) -> int:
    """A signed number as an unsigned one, with the sign in the lowest bit."""
    return 2 * abs(number) + (number < 0)


def _unfolded(number: int) -> int:
    return -(number >> 1) if number & 1 else number >> 1


def _numbers_of(unread: Sequence[Unread], bases: Sequence[int]) -> list[int]:
    """Marks from their bases; gaps between spans; the partly read samples, in their largest common unit."""
    tables = [each.table for each in unread]
    numbers = [_folded(each.mark - base) for each, base in zip(unread, bases, strict=True)]
    numbers += map(len, tables)
    if not any(each.spans for each in unread):
        return numbers
    gaps: list[int] = []
    for each, table in zip(unread, tables, strict=True):
        if positions := table["position"].tolist():
            numbers.append(_folded(positions[0] - each.mark))
            gaps += [after - before for before, after in itertools.pairwise(positions)]
    spans = join_tables(SPAN, tables)
    rows = np.flatnonzero(spans["start"] | spans["stop"])
    tokens = spans["start"][rows].tolist() + spans["stop"][rows].tolist()
    unit = math.gcd(*tokens) or 1
    partial = [len(rows), unit, *np.diff(rows, prepend=0).tolist(), *(token // unit for token in tokens)]
    return numbers + gaps + partial


def _take(numbers: Iterator[int], count: int, limit: int = 1 << 60) -> list[int]:
    taken = list(itertools.islice(numbers, min(count, _MAX_BYTES)))
    check(len(taken) == count and all(number < limit for number in taken), "its numbers do not fit")
    return taken


def _spans_from(numbers: Iterator[int], marks: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    used = [(mark, count) for mark, count in zip(marks, counts, strict=True) if count]
    positions: list[int] = []
    for (mark, count), first in zip(used, _take(numbers, len(used), _MAX_POSITION), strict=True):
        positions += itertools.accumulate(
            _take(numbers, count - 1, _MAX_POSITION), initial=mark + _unfolded(first)
        )
    spans = make_table(SPAN, len(positions), position=positions)
    if positions:
        partial, unit = _take(numbers, 2, 1 << 31)
        rows = np.cumsum(np.array(_take(numbers, partial, len(spans)), np.int64))
        check((rows < len(spans)).all(), "its spans do not fit")
        for name in ("start", "stop"):
            spans[name][rows] = (
                np.array(_take(numbers, partial, (1 << 31) // max(unit, 1) + 1), np.int64) * unit
            )
    return spans


def _unread_from(numbers: Iterator[int], marks: Sequence[int]) -> list[Unread]:
    counts = _take(numbers, len(marks))
    tables = np.split(_spans_from(numbers, marks, counts), np.cumsum(counts))
    return [Unread(mark, table.tobytes()) for mark, table in zip(marks, tables, strict=False)]


def _steps(numbers: Iterator[int], count: int) -> list[int]:
    return list(map(_unfolded, _take(numbers, count, _MAX_POSITION)))


def _bytes_of(numbers: Sequence[int]) -> bytes:
    data = bytearray()
    for number in numbers:
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)


def _numbers_in(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number, shift = number | (byte & 127) << shift, shift + 7
        check(shift <= 70, "a number is too large")
        if byte < 128:
            yield number
            number = shift = 0


def _text_of(numbers: Sequence[int]) -> str:
    return base64.b64encode(zlib.compress(_bytes_of(numbers), 9, -15)).decode()


def _numbers_in_text(text: str) -> Iterator[int]:
    try:
        data = zlib.decompressobj(-15).decompress(base64.b64decode(text, validate=True), _MAX_BYTES)
    except (ValueError, zlib.error):
        raise FormatError("it cannot be unpacked") from None
    return _numbers_in(data)


def counts_as_text(counts: Sequence[int]) -> str:
    """Counts that are nearly alike, such as those of a dataset's shards, take about a byte each."""
    return _text_of([_folded(after - before) for before, after in itertools.pairwise([0, *counts])])


def counts_from_text(text: str, size: int) -> list[int]:
    counts = list(itertools.accumulate(_steps(_numbers_in_text(text), size)))
    check(all(0 <= count < 1 << 31 for count in counts), "its counts do not fit")
    return counts


def _numbers_of_order(pass_order: PassOrder) -> list[int]:
    open_shards, run, shuffles = pass_order.interleaving
    numbers = [
        pass_order.first,
        pass_order.end,
        open_shards,
        run,
        _SHUFFLES * shuffles | _IS_EXTENDED | _MIXING * pass_order.mixing,
        pass_order.key,
    ]
    numbers += [
        pass_order.lanes,
        pass_order.window,
        len(pass_order.before),
        len(pass_order.after),
        len(pass_order.stretches),
    ]
    numbers += [*pass_order.before, *pass_order.after, *itertools.chain(*pass_order.stretches)]
    return [*numbers, pass_order.chunk, pass_order.chunk_key] if pass_order.chunk else numbers


def _order_from(numbers: Iterator[int], lane_count: int) -> PassOrder:
    """States of version 2 end an order after its key."""
    first, end, open_shards, run, flags = _take(numbers, 5, 1 << 31)
    check(
        first < end and 0 < open_shards <= _MAX_OPEN_SHARDS and run > 0 and flags < _MIXING * len(Mixing),
        "its order is malformed",
    )
    mixing = Mixing(flags // _MIXING)
    check(mixing != Mixing.EVEN or (run == 1 and flags & _IS_EXTENDED > 0), "its order is malformed")
    interleaving = Interleaving(open_shards, run, bool(flags & _SHUFFLES))
    pass_order = PassOrder(first, end, _take(numbers, 1, 1 << 63)[0], interleaving, lane_count)
    if not flags & _IS_EXTENDED:
        return pass_order
    lanes, window, before, after, stretches = _take(numbers, 5, 1 << 31)
    is_sound = lanes > 0 and window <= LARGEST_WINDOW and (stretches or lanes) == lane_count
    check(
        is_sound and (mixing != Mixing.EVEN or before + end - first + after <= open_shards),
        "its order is malformed",
    )
    pass_order = pass_order._replace(
        mixing=mixing,
        lanes=lanes,
        window=window,
        before=tuple(_take(numbers, before, 1 << 31)),
        after=tuple(_take(numbers, after, 1 << 31)),
        stretches=tuple(Stretch(*_take(numbers, 4, 1 << 63)) for _ in range(stretches)),
    )
    if mixing != Mixing.CHUNKS:
        return pass_order
    chunk, chunk_key = _take(numbers, 2, 1 << 63)
    check(0 < chunk <= MAX_CHUNK_SAMPLES and not stretches, "its order is malformed")
    return pass_order._replace(chunk=chunk, chunk_key=chunk_key)


def as_text(source: SourceProgress, unread: Sequence[Unread]) -> str:
    numbers = [
        source.passes,
        source.pass_tokens,
        source.weight,
        source.epoch_began + 1,
        _folded(source.deficit),
        len(unread),
    ]
    if pass_order := source.pass_order:
        anchors, packs = zip(*source.lanes, strict=True)
        marks = [anchor.mark for anchor in anchors]
        begun = [lane for lane, count in enumerate(packs) if count]
        numbers += [*_numbers_of_order(pass_order), *[source.turn] * bool(pass_order.chunk), *packs]
        numbers += _numbers_of(anchors, [0, *marks[:-1]])
        numbers += _numbers_of([unread[lane] for lane in begun], [marks[lane] for lane in begun])
    return _text_of(numbers)


def from_text(text: str, tokens: int) -> tuple[SourceProgress, list[Unread]]:
    numbers = _numbers_in_text(text)
    passes, pass_tokens = _take(numbers, 2)
    (weight,), (began, deficit) = _take(numbers, 1, 1 << 31), _take(numbers, 2, 1 << 62)
    (lane_count,) = _take(numbers, 1, MAX_LANES + 1)
    pass_order, lanes, unread = None, tuple[LaneProgress, ...](), list[Unread]()
    turn = 0
    if lane_count:
        pass_order = _order_from(numbers, lane_count)
        turn = _take(numbers, 1, lane_count)[0] if pass_order.chunk else 0
        packs = _take(numbers, lane_count, _MAX_POSITION)
        unread = _unread_from(numbers, list(itertools.accumulate(_steps(numbers, lane_count))))
        lanes = tuple(map(LaneProgress, unread, packs))
        begun = [lane for lane, count in enumerate(packs) if count]
        marks = [
            unread[lane].mark + step for lane, step in zip(begun, _steps(numbers, len(begun)), strict=True)
        ]
        for lane, now in zip(begun, _unread_from(numbers, marks), strict=True):
            unread[lane] = now
    check(next(numbers, None) is None, "it is too long")
    source = SourceProgress(
        passes, pass_order, lanes, tokens, pass_tokens, weight, _unfolded(deficit), began - 1, turn
    )
    return source, unread
