"""A source's standing as short text. It comes from files and the network, so reading it checks everything.

The text is base64 of deflated unsigned LEB128 numbers: the counts, the leg, and for each lane its anchor,
its packs, and what is unread after those.
"""

import base64
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.tables import make_table
from streampack.plan.mix.standing import SPAN, LaneStanding, Leg, SourceStanding, Unread
from streampack.plan.order import Seating

_MAX_BYTES = 1 << 20
_MAX_LANES = _MAX_SEATS = 4096


def _numbers_of(unread: Unread) -> list[int]:
    """Gaps between positions; then the partly read samples, with their tokens in the largest unit."""
    if not unread.spans:
        return [unread.mark, 0]
    spans = unread.table
    rows = np.flatnonzero(spans["start"] | spans["stop"])
    starts, stops = spans["start"][rows].tolist(), spans["stop"][rows].tolist()
    unit = math.gcd(*starts, *stops) or 1
    return [
        *(unread.mark, len(spans), len(rows), unit),
        *np.diff(spans["position"], prepend=0).tolist(),
        *np.diff(rows, prepend=0).tolist(),
        *(token // unit for token in starts + stops),
    ]


def _take(numbers: Iterator[int], count: int, limit: int = 1 << 60) -> list[int]:
    taken = list(itertools.islice(numbers, min(count, _MAX_BYTES)))
    check(len(taken) == count and all(number < limit for number in taken), "its numbers do not fit")
    return taken


def _unread_from(numbers: Iterator[int]) -> Unread:
    mark, count = _take(numbers, 2)
    if not count:
        return Unread(mark)
    partial, unit = _take(numbers, 2, 1 << 31)
    spans = make_table(SPAN, len(gaps := _take(numbers, count, 1 << 42)), position=np.cumsum(gaps))
    rows = np.cumsum(np.array(_take(numbers, partial, count), np.int64))
    check((rows < count).all(), "its spans do not fit")
    for name in ("start", "stop"):
        spans[name][rows] = np.array(_take(numbers, partial, (1 << 31) // max(unit, 1) + 1), np.int64) * unit
    return Unread(mark, spans.tobytes())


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


def as_text(source: SourceStanding, unread: Sequence[Unread]) -> str:
    deficit = 2 * abs(source.deficit) + (source.deficit < 0)
    numbers = [source.passes, source.pass_tokens, source.weight, source.epoch_began + 1, deficit, len(unread)]
    if leg := source.leg:
        numbers += [leg.first, leg.end, *map(int, leg.seating), leg.key]
    for (anchor, packs), now in zip(source.lanes, unread, strict=True):
        numbers += [*_numbers_of(anchor), packs, *(_numbers_of(now) if packs else ())]
    return base64.b64encode(zlib.compress(_bytes_of(numbers), 9, -15)).decode()


def from_text(text: str, tokens: int) -> tuple[SourceStanding, list[Unread]]:
    try:
        numbers = _numbers_in(
            zlib.decompressobj(-15).decompress(base64.b64decode(text, validate=True), _MAX_BYTES)
        )
    except (ValueError, zlib.error):
        raise FormatError("it cannot be unpacked") from None
    passes, pass_tokens = _take(numbers, 2)
    (weight,), (began, deficit) = _take(numbers, 1, 1 << 31), _take(numbers, 2, 1 << 62)
    (lane_count,), leg, lanes, unread = _take(numbers, 1, _MAX_LANES + 1), None, [], []
    if lane_count:
        first, end, seats, run, shuffle = _take(numbers, 5, 1 << 31)
        check(first < end and 0 < seats <= _MAX_SEATS and run > 0, "its order is malformed")
        leg = Leg(first, end, _take(numbers, 1, 1 << 63)[0], Seating(seats, run, bool(shuffle)), lane_count)
    for _ in range(lane_count):
        lanes.append(lane := LaneStanding(_unread_from(numbers), *_take(numbers, 1, 1 << 40)))
        unread.append(_unread_from(numbers) if lane.packs else lane.anchor)
    check(next(numbers, None) is None, "it is too long")
    deficit = -(deficit >> 1) if deficit & 1 else deficit >> 1
    return SourceStanding(passes, leg, tuple(lanes), tokens, pass_tokens, weight, deficit, began - 1), unread
