"""Blending the sources' packs by their shares of the tokens.

Each pack comes from the source that is furthest behind its share. Where sources are read in chunks, it comes
from the one that is *due* first instead: at the run's token at which its share catches up with what it has
given. That depends on nothing but the source's own packs, so `plan/seeking.py` can move each source on alone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import make_table, offsets_of, row_type
from streampack.base.jit import kernel, lean_kernel
from streampack.base.randomness import draw
from streampack.plan.chunks import homes_of
from streampack.plan.packs import HOMES, Packs, no_chunks
from streampack.plan.phases import UNLIMITED, WHOLE, Phase, normalised
from streampack.plan.progress import Cursor, LaneProgress, PassOrder, Progress, SourceProgress, Unread
from streampack.plan.segment import Segment, packs_of

# `tokens_allowed` is what it may still give, and `lanes` is 0 until its pass begins. `turn` is -1 where the
# position chooses the lane. Where sources go by `due`, `deficit` holds the remainder of that quotient.
_SOURCE = row_type(
    np.int64, "weight", "deficit", "due", "tokens_allowed", "given", "is_weighted", "lanes", "turn"
)
# A lane's packs that are ready are next..stop of the queue. `stop` is -1 once the lane is drained.
_LANE = row_type(np.int64, "next", "stop")
_DONE, _HAS_GIVEN_ALL, _ORDER_ENDED = -1, -2, -3
# The segment of a source's order and lane that is packed from an anchor. It may be None if it is not at hand.
FindSegment = Callable[[int, PassOrder, int, Unread, bool], Segment | None]
BeginOrder = Callable[[int, SourceProgress], SourceProgress]
_GOLDEN = 40503  # out of 65536


def _leads(sources: Sequence[SourceProgress], width: int) -> list[int]:
    """The deficit at which each source is due. They differ, or equal weights would come in a burst."""
    pack = width * sum(source.weight for source in sources)
    return [pack * ((number + 1) * _GOLDEN & 0xFFFF) >> 16 for number in range(len(sources))]


def dues_of(sources: Sequence[SourceProgress], width: int) -> list[tuple[int, int]]:
    """In how many of the run's tokens each source is due, and the remainder of that quotient."""
    return [
        divmod(lead - source.deficit, source.weight) if source.weight else (UNLIMITED, 0)
        for source, lead in zip(sources, _leads(sources, width), strict=True)
    ]


class PastAnEndError(Exception):
    """A source has given all that it may, while others were ahead of it. It was due in so many tokens."""


@lean_kernel
def lane_of(position: int, lanes: int) -> int:
    """Each round of positions has every lane. It begins at random, so that no source keeps to one lane."""
    return (position + draw(np.int64(0), position // lanes) % lanes) % lanes  # type: ignore[arg-type]


@kernel
def lanes_of(positions: np.ndarray, lanes: int) -> np.ndarray:
    numbers = np.empty(len(positions), np.int64)
    for at in range(len(positions)):
        numbers[at] = lane_of(positions[at], lanes)
    return numbers


@lean_kernel
def _is_before(dues: np.ndarray, one: int, other: int) -> bool:
    return bool(dues[one] < dues[other] or (dues[one] == dues[other] and one < other))


@lean_kernel
def _sift_down(heap: np.ndarray, dues: np.ndarray) -> None:
    """Restores a heap of sources, whose top has become due later."""
    at, child = 0, 1
    while child < len(heap):
        if child + 1 < len(heap) and _is_before(dues, heap[child + 1], heap[child]):
            child += 1
        if _is_before(dues, heap[at], heap[child]):
            return
        heap[at], heap[child] = heap[child], heap[at]
        at, child = child, 2 * child + 1


@lean_kernel
def _blend(
    sources: np.ndarray,
    lanes: np.ndarray,
    queue: np.ndarray,
    budgets: np.ndarray,
    heap: np.ndarray,
    width: int,
    lane_count: int,
    position: int,
    out: np.ndarray,
) -> tuple[int, int, int]:
    """Fills `out` with places in the queue, which holds each pack's tokens.

    Returns their number, the source that needs attention, and its lane or else what has happened.
    `budgets` are the tokens that all sources, and the weighted ones, may still give; the sum of the weights;
    and the due token at which to stop. The `heap` is empty unless sources go by their due tokens.
    """
    total = budgets[2]
    for filled in range(len(out)):
        if budgets[0] <= 0 or total == 0 or (len(heap) and sources[heap[0]]["due"] >= budgets[3]):
            return filled, -1, _DONE
        best, most = heap[0] if len(heap) else -1, 0
        for number in range(0 if len(heap) else len(sources)):
            behind = sources[number]["deficit"] + sources[number]["weight"] * width
            if sources[number]["weight"] and (best < 0 or behind > most):
                best, most = number, behind
        chosen = sources[best]
        if chosen["tokens_allowed"] <= 0 or (chosen["is_weighted"] and budgets[1] <= 0):
            return filled, best, _HAS_GIVEN_ALL
        lane = -1
        preferred = chosen["turn"] if chosen["turn"] >= 0 else lane_of(position + filled, lane_count)
        for step in range(chosen["lanes"]):  # a drained lane borrows from the next
            if lanes[best, (preferred + step) % chosen["lanes"]]["stop"] >= 0:
                lane = (preferred + step) % chosen["lanes"]
                break
        if lane < 0:
            return filled, best, _ORDER_ENDED
        ready = lanes[best, lane]
        if ready["next"] == ready["stop"]:
            return filled, best, lane
        out[filled], tokens = ready["next"], queue[ready["next"]]
        ready["next"] += 1
        if chosen["turn"] >= 0:
            chosen["turn"] = (lane + 1) % chosen["lanes"]
        if len(heap):
            later, chosen["deficit"] = divmod(chosen["deficit"] + total * tokens, chosen["weight"])
            chosen["due"] += later
            _sift_down(heap, sources["due"])
        else:
            for source in sources:
                source["deficit"] += source["weight"] * tokens
            chosen["deficit"] -= total * tokens
        chosen["tokens_allowed"] -= tokens
        chosen["given"] += tokens
        budgets[0] -= tokens
        budgets[1] -= tokens * chosen["is_weighted"]
    return len(out), -1, _DONE


class _Queued(NamedTuple):
    """A lane's packs that were ready."""

    place: int  # in the queue
    segment: Segment
    first: int  # the pack of the segment that lies there
    source: int
    lane: int
    lanes: int


@dataclasses.dataclass
class Blended:
    """Consecutive packs of one epoch and one phase."""

    before: Progress
    after: Progress
    width: int
    _places: np.ndarray  # of each pack in the queue
    _queued: list[_Queued]
    _packs: Packs | None = None

    def __len__(self) -> int:
        return len(self._places)

    def __bool__(self) -> bool:
        return True

    @property
    def start(self) -> Cursor:
        return self.before.cursor

    def _chunks(self) -> np.ndarray | None:
        """A row of `CHUNK` for each of the queued lanes."""
        if not (rows := [at for at, each in enumerate(self._queued) if each.segment.chunk]):
            return None
        chunks, size = no_chunks(len(self._queued)), max(self.before.step_size, 1)
        weights = np.array([source.weight for source in self.before.sources], np.int64)
        edges = offsets_of(weights) * HOMES // weights.sum()
        sources, lanes, lane_counts = np.array([self._queued[at][3:] for at in rows]).T
        homes = homes_of(lanes, lane_counts, np.diff(edges)[sources], edges[sources], size)
        chunks["home"][rows] = np.minimum(homes, HOMES - 1)
        extents = np.array([self._queued[at].segment.chunk for at in rows]).T
        chunks["shard"][rows], chunks["sample"][rows], chunks["samples"][rows] = extents
        return chunks

    @property
    def packs(self) -> Packs:
        if self._packs is None:
            # The segments need not live as long as their packs, but an interrupt must leave one of the two.
            self._packs, self._queued = self._gather(), []
        return self._packs

    def _gather(self) -> Packs:
        order = np.argsort(self._places)
        starts = np.searchsorted(self._places[order], [each.place for each in self._queued])
        counts, chunks = np.diff(starts, append=len(self)), self._chunks()
        runs = [
            (each.segment, each.first, each.first + count)
            for each, count in zip(self._queued, counts.tolist(), strict=True)
            if count
        ]
        order = np.argsort(order)  # from the queue's order back to the stream's
        packs = packs_of(runs).take(order)
        chunks = None if chunks is None else chunks.take(np.arange(len(counts)).repeat(counts)[order])
        return Packs(packs.offsets, packs.pieces, np.full(len(self), self.width), chunks)


def _turn_of(source: SourceProgress) -> int:
    return source.turn if source.pass_order and source.pass_order.chunk else -1


class Blender:
    """It serves one call of `take`, and changes the progress only as far as the taken packs demand."""

    def __init__(
        self, at: Progress, phase: Phase, lanes: int, find: FindSegment, begin: BeginOrder, count: int
    ) -> None:
        self._at, self._phase, self._lane_count, self._find, self._count = at, phase, lanes, find, count
        self._sources, self._begin = list(at.sources), begin
        self._lane_progress = [list(source.lanes) for source in at.sources]  # as they were when last queued
        self._table = make_table(
            _SOURCE,
            len(at.sources),
            tokens_allowed=[phase.tokens_allowed(number, source) for number, source in enumerate(at.sources)],
            is_weighted=[not demand.passes for demand in phase.demands],
            lanes=[len(source.lanes) for source in at.sources],
            turn=list(map(_turn_of, at.sources)),
        )
        self._goes_by_due = bool(at.batch_size) and not at.takes_turns
        self._allowed = (
            min(phase.tokens_left(at), phase.epoch_tokens_left(at)),
            phase.weighted_tokens_left(at),
        )
        self._budgets = np.array([*self._allowed, 0, UNLIMITED], np.int64)
        self._weigh(at.sources)
        self._lanes = np.zeros((len(at.sources), max(lanes, *map(len, self._lane_progress))), _LANE)
        self._firsts: dict[tuple[int, int], int] = {}  # each ready lane's first place in the queue
        self._queue, self._queue_end = np.empty(4 * count + 64, np.int64), 0
        self._queued: list[_Queued] = []
        for number, source in enumerate(at.sources):
            for lane in range(len(source.lanes)) if source.weight else ():
                self._ready(number, lane, is_needed=False)

    @property
    def _tokens(self) -> int:
        """Those that all sources have given in this call."""
        return self._allowed[0] - int(self._budgets[0])

    def _weigh(self, sources: Sequence[SourceProgress]) -> None:
        """Go on with the weights and deficits of these."""
        table, self._weighed = self._table, (sources, self._tokens)
        table["weight"] = [source.weight for source in sources]
        self._budgets[2] = table["weight"].sum()
        if self._goes_by_due:
            table["due"], table["deficit"] = zip(*dues_of(sources, self._phase.width), strict=True)
            self._heap = np.argsort(table["due"], kind="stable")[: np.count_nonzero(table["weight"])]
        else:
            table["deficit"], self._heap = [source.deficit for source in sources], np.empty(0, np.int64)

    def _deficits(self) -> list[int]:
        if not self._goes_by_due:
            return self._table["deficit"].tolist()
        sources, since = self._weighed
        rows = zip(self._table["due"].tolist(), self._table["deficit"].tolist(), strict=True)
        waited = self._tokens - since
        return [
            lead - (due - waited) * source.weight - rest if source.weight else source.deficit
            for source, lead, (due, rest) in zip(
                sources, _leads(sources, self._phase.width), rows, strict=True
            )
        ]

    def _progress_of(self, number: int, lane: int) -> LaneProgress:
        anchor, packs = progress = self._lane_progress[number][lane]
        if (first := self._firsts.get((number, lane))) is None:
            return progress
        return LaneProgress(anchor, packs + int(self._lanes[number, lane]["next"]) - first)

    def _ready(self, number: int, lane: int, *, is_needed: bool) -> None:
        """Queue a lane's next packs. Only where they are needed does it pack, or leave a finished segment."""
        pass_order, (anchor, packs) = self._sources[number].pass_order, self._progress_of(number, lane)
        assert pass_order is not None
        end, segment = self._phase.packers[number].lane(pass_order, lane).stop, None
        while anchor != (end, b"") and (segment := self._find(number, pass_order, lane, anchor, is_needed)):
            if packs < len(segment.tokens) or not is_needed:
                break
            anchor, packs, segment = segment.next_anchor(), 0, None
        self._lane_progress[number][lane] = LaneProgress(anchor, packs)
        self._firsts.pop((number, lane), None)
        if segment is None:
            self._lanes[number, lane] = (-1, -1) if anchor == (end, b"") else (0, 0)
            return
        share = 2 * self._count * self._sources[number].weight // (pass_order.lanes * WHOLE)  # twice its own
        tokens = segment.tokens[packs : packs + (self._count if is_needed else share + 2)]
        first, self._queue_end = self._queue_end, self._queue_end + len(tokens)
        if self._queue_end > len(self._queue):
            self._queue = np.resize(self._queue, 2 * self._queue_end)
        self._queue[first : self._queue_end] = tokens
        self._lanes[number, lane], self._firsts[number, lane] = (first, self._queue_end), first
        self._queued.append(_Queued(first, segment, packs, number, lane, pass_order.lanes))

    def _settle(self, number: int, deficit: int = 0) -> SourceProgress:
        """Bring a source's progress up to date."""
        (weight, _, _, _, given, _, _, turn), source = self._table[number].item(), self._sources[number]
        self._table["given"][number] = 0
        lanes = tuple(self._progress_of(number, lane) for lane in range(len(self._lane_progress[number])))
        tokens = source.tokens + given, source.pass_tokens + given
        return SourceProgress(
            source.passes,
            source.pass_order,
            lanes,
            *tokens,
            weight,
            deficit,
            source.epoch_began,
            max(turn, 0),
        )

    def _next_order(self, number: int) -> None:
        """A pass ends once no shard is left. The next one begins only when a pack is wanted of it."""
        source = self._settle(number)
        for lane in range(len(source.lanes)):
            self._firsts.pop((number, lane), None)
        if source.pass_order is not None and source.pass_order.end == self._phase.packers[number].shards:
            source = source.after_its_pass()
        else:
            source = self._begin(number, source)
        self._sources[number], self._lane_progress[number] = source, list(source.lanes)
        if (missing := len(source.lanes) - self._lanes.shape[1]) > 0:
            self._lanes = np.hstack([self._lanes, np.zeros((len(self._lanes), missing), _LANE)])
        self._lanes[number] = 0
        self._table["lanes"][number], self._table["turn"][number] = len(source.lanes), _turn_of(source)
        self._table["tokens_allowed"][number] = self._phase.tokens_allowed(number, source)

    def _share_out(self, number: int) -> None:
        """A source has given all that it may, and the others share its part."""
        weights = self._table["weight"].copy()
        weights[number] = 0
        weights[(self._table["is_weighted"] > 0) & (self._budgets[1] <= 0)] = 0
        pairs = zip(normalised(weights.tolist()), self._deficits(), strict=True)
        self._weigh([SourceProgress(weight=weight, deficit=deficit) for weight, deficit in pairs])

    def take(self, until: int | None = None) -> Blended:
        """With `until`, it takes only packs that are due before so many tokens, and no source may end."""
        at, phase, table, budgets = self._at, self._phase, self._table, self._budgets
        budgets[3], out, filled = UNLIMITED if until is None else until, np.empty(self._count, np.int64), 0
        while True:
            arguments = self._heap, phase.width, self._lane_count, at.cursor.position + filled, out[filled:]
            count, number, event = _blend(table, self._lanes, self._queue, budgets, *arguments)
            filled += count
            if event == _DONE:
                break
            if event == _HAS_GIVEN_ALL and until is not None:
                raise PastAnEndError(int(table["due"][number]))
            if event == _HAS_GIVEN_ALL:
                self._share_out(number)
            elif event == _ORDER_ENDED:
                self._next_order(number)
            else:
                self._ready(number, event, is_needed=True)
        sources = tuple(map(self._settle, range(len(table)), self._deficits()))
        after = at.after(sources, filled, self._tokens, self._allowed[1] - int(budgets[1]))
        return Blended(at, after, phase.width, out[:filled], self._queued)
