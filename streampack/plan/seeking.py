"""Moving a run far ahead without packing what lies between.

Sources that go by due tokens are merged, and none depends on another. So each can be moved on alone, by its
table of chunks, to a little before some due token. The blender then gives the packs that were left behind,
since they are due first, and arrives at exactly the progress that it would have come to pack by pack.
"""

import bisect
import contextlib
import logging

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.errors import StateError, StorageError
from streampack.plan.blending import PastAnEndError, dues_of
from streampack.plan.chunk_tables import (
    Chunked,
    ChunkTable,
    count_tables,
    store_table,
    stored_table,
    table_url,
)
from streampack.plan.chunks import tokens_in_open_chunks
from streampack.plan.phases import UNLIMITED, tokens_until
from streampack.plan.planner import Planner
from streampack.plan.progress import PASS, LaneProgress, PassOrder, Progress, SourceProgress, Unread
from streampack.storage.urls import redact

logger = logging.getLogger("streampack")
_WORTH_SEEKING = 3  # times the open chunks, which are packed at both ends
_MOST_WALKED = 1 << 36  # tokens of sources without a table, in one seek
_WORTH_A_HINT = 1 << 36  # tokens
_PACKS_AT_ONCE = 1 << 18


class _Rest:
    """What each lane of a source's order has left, chunk by chunk. A round takes a pack from every lane."""

    def __init__(self, planner: Planner, chunked: Chunked, source: SourceProgress, table: ChunkTable) -> None:
        self._planner, self._chunked, self._source = planner, chunked, source
        self._phase = planner.phases[chunked.phase]
        self._order = order = self._phase.packers[chunked.source].chunks(chunked.pass_order)
        chunks = order.all_chunks()
        packs, tokens = table.packs[chunks].astype(np.int64), table.tokens[chunks]
        firsts, self._ends = [], np.array([order.places(lane).stop for lane in range(len(source.lanes))])
        for lane, (anchor, taken) in enumerate(source.lanes):
            first = order.place_of(anchor.first)
            if taken or anchor != Unread(order.start(first)):
                left = self._tokens_of(lane, anchor)[taken:]
                packs[first], tokens[first] = len(left), left.sum()
            firsts.append(first)
        self._firsts, self._packs, self._tokens = np.array(firsts), offsets_of(packs), offsets_of(tokens)
        self._lane_packs = self._packs[self._ends] - self._packs[self._firsts]
        self.packs, self.rounds = int(self._lane_packs.sum()), int(self._lane_packs.max())
        self.tokens = int((self._tokens[self._ends] - self._tokens[self._firsts]).sum())

    def _tokens_of(self, lane: int, anchor: Unread) -> np.ndarray:
        _, number, pass_order = self._chunked
        segment = self._planner.segment(self._phase, number, pass_order, lane, anchor, True)
        assert segment
        return segment.tokens

    def _after(self, rounds: int) -> tuple[np.ndarray, np.ndarray]:
        """For each lane, the place of the chunk that gives its last pack, and how many that one gives."""
        goals = self._packs[self._firsts] + np.minimum(self._lane_packs, rounds)
        places = np.maximum(self._packs.searchsorted(goals) - 1, self._firsts)
        return places, goals - self._packs[places]

    def most_tokens(self, rounds: int) -> int:
        """No more than this is given in so many rounds."""
        places, packs = self._after(rounds)
        whole = self._tokens[np.minimum(places + 1, self._ends)] - self._tokens[places]
        begun = np.minimum(whole, packs * self._phase.width)
        return int((self._tokens[places] - self._tokens[self._firsts] + begun).sum())

    def after(self, rounds: int) -> tuple[tuple[LaneProgress, ...], int, int]:
        """The lanes after some rounds, as the blender has them by the next pack; and the packs and tokens."""
        lanes, tokens = [], 0
        for lane, (place, packs) in enumerate(
            zip(*(each.tolist() for each in self._after(rounds)), strict=True)
        ):
            first, end = int(self._firsts[lane]), int(self._ends[lane])
            if self._lane_packs[lane] < rounds:
                lanes.append(LaneProgress(Unread(self._order.start(end))))
                tokens += int(self._tokens[end] - self._tokens[first])
                continue
            anchor, taken = (
                self._source.lanes[lane] if place == first else (Unread(self._order.start(place)), 0)
            )
            left = self._tokens_of(lane, anchor)[taken:]
            if (len(left), left.sum()) != (
                np.diff(self._packs[place : place + 2]),
                np.diff(self._tokens[place : place + 2]),
            ):
                url = redact(table_url(self._planner, self._chunked))
                raise StateError(
                    f"{url} counts other packs than the packer makes. Has it changed? Delete that file."
                )
            lanes.append(LaneProgress(anchor, taken + packs))
            tokens += int(self._tokens[place] - self._tokens[first] + left[:packs].sum())
        return tuple(lanes), int(np.minimum(self._lane_packs, rounds).sum()), tokens


class Seeker:
    """It remembers which tables are missing, so that a long walk does not keep asking for them."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._missing, self._has_hinted = planner, set[Chunked](), False

    def _table(
        self, at: Progress, number: int, pass_order: PassOrder | None, tokens: int
    ) -> ChunkTable | None:
        """It is counted here if that packs at most twice as much as walking through `tokens` would."""
        if not (pass_order and pass_order.chunk):
            return None
        planner, chunked = self._planner, Chunked(at.phase, number, pass_order._replace(key=0, lanes=1))
        if chunked not in self._missing and (table := stored_table(planner, chunked)) is not None:
            return table
        self._missing.add(chunked)
        if 2 * tokens < planner.phases[at.phase].packers[number].totals_per_pass.tokens:
            return None
        tables: list[ChunkTable] = []
        count_tables(planner, [chunked], lambda _, table: tables.append(table))
        with contextlib.suppress(StorageError):  # it only saves time
            store_table(planner, chunked, tables[0])
            self._missing.discard(chunked)
        return tables[0]

    def _moved(
        self, at: Progress, number: int, tokens: int, table: ChunkTable | None
    ) -> tuple[SourceProgress, int]:
        """A source's progress after fewer than so many tokens, and the packs that it gives until then."""
        planner, source, packs = self._planner, at.sources[number], 0
        phase, goal = planner.phases[at.phase], source.tokens + tokens
        while table is not None and (allowed := phase.tokens_allowed(number, source)) > 0:
            if source.pass_order is None:
                size, last = int(table.tokens.sum()), phase.demands[number].limit(source) // PASS
                if (passes := min((goal - source.tokens - 1) // size, last - source.passes)) > 0:
                    source = source._replace(
                        passes=source.passes + passes, tokens=source.tokens + passes * size
                    )
                    packs += passes * int(table.packs.sum(dtype=np.int64))
                    continue
                source = planner.begin_order(at, number, source)
            assert source.pass_order
            rest = _Rest(planner, Chunked(at.phase, number, source.pass_order), source, table)
            if rest.tokens >= (most := min(goal - source.tokens, allowed)):
                if rounds := bisect.bisect_left(range(rest.rounds + 1), most, key=rest.most_tokens) - 1:
                    lanes, more, given = rest.after(rounds)
                    return source.after_giving(given)._replace(lanes=lanes), packs + more
                break
            source, packs = source.after_giving(rest.tokens), packs + rest.packs
            is_last = source.pass_order.end == phase.packers[number].shards  # type: ignore[union-attr]
            source = source.after_its_pass() if is_last else planner.begin_order(at, number, source)
            table = self._table(at, number, self._order_of(at, number, source), 0)
        return source, packs

    def _order_of(self, at: Progress, number: int, source: SourceProgress) -> PassOrder | None:
        """The open order, or else the next. None for a source that has no chunks."""
        if number not in self._planner.large_sources:
            return None
        return source.pass_order or self._planner.begin_order(at, number, source).pass_order

    def _farthest(self, at: Progress, tokens: int) -> int:
        """A due token before which the run gives at most `tokens`, and no phase, epoch or source ends."""
        phase, total = self._planner.phases[at.phase], sum(source.weight for source in at.sources)
        dues = [due for due, _ in dues_of(at.sources, phase.width)]
        rows = [
            row for row in zip(at.sources, dues, phase.demands, phase.packers, strict=True) if row[0].weight
        ]
        spare = sum(max(-due, 0) * source.weight // total + 2 * phase.width for source, due, _, _ in rows)
        ends = [min(tokens, phase.tokens_left(at), phase.epoch_tokens_left(at)) - spare]
        if weighted := sum(source.weight for source, _, demand, _ in rows if not demand.passes):
            ends.append((phase.weighted_tokens_left(at) - spare) * total // weighted)
        for source, due, demand, packer in rows:
            if (limit := demand.limit(source)) != UNLIMITED:
                left = tokens_until(limit, source, packer.totals_per_pass.tokens)
                ends.append(due + max(left, 0) * total // source.weight)
        return min(ends) if rows else 0

    def _to(self, at: Progress, until: int, tables: list[ChunkTable | None]) -> Progress:
        """The progress once every pack that is due before `until` tokens has been given."""
        phase, total = self._planner.phases[at.phase], sum(source.weight for source in at.sources)
        moved, packs = list(at.sources), 0
        for number, (due, rest) in enumerate(dues_of(at.sources, phase.width)):
            weight = moved[number].weight
            if weight and (tokens := -((rest - (until - due) * weight) // total)) > 0:
                moved[number], more = self._moved(at, number, tokens, tables[number])
                packs += more
        given = [new.tokens - old.tokens for old, new in zip(at.sources, moved, strict=True)]
        tokens = sum(given)
        weighted = sum(own for own, demand in zip(given, phase.demands, strict=True) if not demand.passes)
        sources = tuple(
            source._replace(deficit=source.deficit + source.weight * tokens - total * own)
            for source, own in zip(moved, given, strict=True)
        )
        after = at.after(sources, packs, tokens, weighted)
        while True:
            try:
                blended = self._planner.blender(after, _PACKS_AT_ONCE).take(
                    until - (after.tokens - at.tokens)
                )
            except PastAnEndError as error:  # a change has made its pass shorter than it was thought to be
                return self._to(at, error.args[0] + after.tokens - at.tokens, tables)
            after = blended.after
            if len(blended) < _PACKS_AT_ONCE:
                return after

    def seek(
        self, at: Progress, tokens: int = UNLIMITED, packs: int = UNLIMITED, *, may_count: bool
    ) -> Progress:
        """A progress of the same phase and epoch, at most so many tokens and packs further on.

        It is `at` itself where walking is about as fast. Tables that are not stored need `may_count`.
        """
        planner, width = self._planner, self._planner.phases[at.phase].width
        if not (at.batch_size and at.cursor.position) or at.takes_turns:
            return at
        tokens = min(tokens, packs * at.epoch_tokens // at.cursor.position * 99 // 100)
        least = _WORTH_SEEKING * tokens_in_open_chunks(len(planner.large_sources), at.batch_size, width)
        if tokens < least or (until := self._farthest(at, tokens)) < least:
            return at
        self._hint(at, until)
        total = sum(source.weight for source in at.sources)
        tables = [
            self._table(
                at, number, self._order_of(at, number, source), may_count * until * source.weight // total
            )
            if source.weight
            else None
            for number, source in enumerate(at.sources)
        ]
        walked = sum(source.weight for source, table in zip(at.sources, tables, strict=True) if table is None)
        until = 0 if 2 * walked > total else min(until, _MOST_WALKED * total // max(walked, 1))
        while until >= least:
            after = self._to(at, until, tables)
            if (taken := after.cursor.position - at.cursor.position) <= packs:
                return after
            until = until * packs // taken * 99 // 100
        return at

    def _hint(self, at: Progress, tokens: int) -> None:
        if self._has_hinted or tokens < _WORTH_A_HINT:
            return
        self._has_hinted, large = True, self._planner.large_sources
        heaviest = max(large, key=lambda number: at.sources[number].weight)
        pass_order = self._order_of(at, heaviest, at.sources[heaviest])
        if pass_order and pass_order.chunk and self._table(at, heaviest, pass_order, 0) is None:
            logger.warning(
                "Counting these steps packs about %s billion tokens. `streampack plan` does that once for "
                "all nodes, on many processes, if storage.plan_dir is a shared folder.",
                f"{tokens / 1e9:,.0f}",
            )
