"""The planner as a function: from where a run stands to its next packs, and to where it stands then."""

import dataclasses
import functools
from fractions import Fraction

from streampack.base.lru import Lru
from streampack.base.parallel import Parallelism
from streampack.catalog.catalog import Catalog
from streampack.config.schema import AUTO, Config, HoldoutRule
from streampack.plan.blending import Blended, Blender
from streampack.plan.chunks import MIN_BATCH_SIZE
from streampack.plan.counts import SourceCounts
from streampack.plan.cutting import PassTotals
from streampack.plan.identity import Identity
from streampack.plan.overlong import OverlongCounts
from streampack.plan.phases import WHOLE, Phase, SourceShare, amounts_of, normalised
from streampack.plan.pieces import PieceTable
from streampack.plan.policy import check_policy
from streampack.plan.progress import PassOrder, Progress, SourceProgress, Unread
from streampack.plan.segment import Segment
from streampack.plan.source import SourcePacker, is_small
from streampack.plan.waves import LazyPacker
from streampack.storage.urls import join

# Beyond the segments that are open. The larger size keeps an epoch of few samples from `len` to its use.
_SEGMENT_BYTES, _EPOCH_BYTES, _FEW_SAMPLES = 8 << 20, 64 << 20, 2_000_000


class Planner:
    """The packs of a catalog under a config. `pieces` is the table for the run's widest packs."""

    def __init__(self, config: Config, catalog: Catalog, parallelism: Parallelism | None = None) -> None:
        """`parallelism` shares the reading of indexes, where a source's tokens must be counted."""
        self.config, self.catalog = config, catalog
        self.pieces = PieceTable(self.catalog, config).at(max(config.widths))
        self.catalog.require_tokens(self.pieces.selection.is_left_out)
        self.catalog.warn_of_mixed_templates()
        sources = self.catalog.sources
        self.names = [source.name for source in sources]
        self.identity = Identity(config, self.catalog, self.pieces.selection)
        self.fingerprint = self.identity.data
        self._regrouped: Lru[tuple[range, ...], Planner] = Lru(4)
        self._by_rule: dict[HoldoutRule, Planner] = {}
        names = self.identity.shuffle_names()
        digests = [self.identity.of_pieces(number) for number in range(len(sources))]
        counts = {
            width: SourceCounts(
                self.pieces.at(width), self.table_folder(), digests, parallelism or Parallelism()
            )
            for width in set(config.widths)
        }
        packers = {
            width: [self._packer(number, name, width, counts[width]) for number, name in enumerate(names)]
            for width in counts
        }
        for width in sorted(packers):  # before anything counts the tokens that a refusal would lose
            check_policy(self.pieces.at(width), self._shards_read_at(width), counts[width].overlong_in)
        self.phases = [Phase(config, number, packers[width]) for number, width in enumerate(config.widths)]
        has_few = self.catalog.totals.samples <= _FEW_SAMPLES
        # Thousands of chunks end at about the same time, and must not stay beside the next ones.
        self._segments: Lru[tuple, Segment] = (
            Lru(_EPOCH_BYTES, grace=2)
            if has_few
            else Lru(_SEGMENT_BYTES, grace=1 if self.large_sources else 2)
        )
        self._unread: Lru[tuple, Unread] = Lru(2 * len(sources) * config.data.lanes, grace=2)
        self.start = Progress((SourceProgress(),) * len(sources))

    def _packer(self, number: int, shuffle_name: str, width: int, counts: SourceCounts) -> SourcePacker:
        if self.catalog.sources[number].lazy:
            return LazyPacker(self.pieces.at(width), number, shuffle_name)
        count_totals = functools.partial(counts.totals, number)
        return SourcePacker(self.pieces.at(width), number, shuffle_name, count_totals)

    def with_sources_of(self, catalog: Catalog) -> "Planner":
        """The planner for the same paths, pooled as this catalog pools them."""
        key = tuple(source.shards for source in catalog.sources)
        if key == tuple(source.shards for source in self.catalog.sources):
            return self
        return self._regrouped.get(key) or self._regrouped.put(key, Planner(self.config, catalog))

    def holding_out_by(self, rule: HoldoutRule) -> "Planner":
        """The planner for the same sources, with a holdout by this rule."""
        if rule not in self._by_rule:
            data = self.config.data.model_copy(update={"holdout_by": rule})
            self._by_rule[rule] = Planner(self.config.model_copy(update={"data": data}), self.catalog)
        return self._by_rule[rule]

    @functools.cached_property
    def large_sources(self) -> frozenset[int]:
        """Those that a large batch reads in chunks. Any setting that asks for an order gets that instead."""
        data, packers = self.config.data, self.phases[0].packers
        is_chosen = data.max_samples_per_sequence or data.lanes > 1 or data.open_shards != AUTO
        totals = PassTotals(self.catalog.totals.samples, self.catalog.totals.tokens)
        if is_chosen or not data.shuffle or self.config.is_validation or is_small(totals):
            return frozenset()
        stored = [packer.stored() for packer in packers]
        small = sum(map(is_small, stored))  # every node fetches these whole, so they must be small together
        return frozenset(
            number
            for number, packer in enumerate(packers)
            if not is_small(stored[number], max(small, 1)) and packer.suits_chunks
        )

    def chunk_batch_size(self, batch_size: int) -> int:
        """What a progress holds of a global batch size: nothing, where it has no effect on the packs."""
        batch_size = max(self.config.global_batch_sizes(batch_size))
        return batch_size if batch_size >= MIN_BATCH_SIZE and self.large_sources else 0

    @functools.cached_property
    def _greatest_weights(self) -> list[int]:
        """Of each source, in any phase."""
        return list(map(max, zip(*(normalised(phase.quotas()) for phase in self.phases), strict=True)))

    def _seats(self, at: Progress, number: int, source: SourceProgress) -> int:
        """The most packs that a source gives in a step."""
        return -(-max(source.weight, self._greatest_weights[number], 1) * at.batch_size // WHOLE)

    def with_enough_lanes(self, at: Progress) -> Progress:
        """A step would otherwise take many packs of one chunk, once a weight or the batch has grown."""
        if not at.batch_size:
            return at
        pairs = enumerate(zip(self.phases[at.phase].packers, at.sources, strict=True))
        sources = tuple(
            packer.with_enough_lanes(source, self._seats(at, number, source), at.batch_size)
            for number, (packer, source) in pairs
        )
        return dataclasses.replace(at, sources=sources)

    def begin_order(self, at: Progress, number: int, source: SourceProgress) -> SourceProgress:
        """A source's progress at the start of its next order: of its next pass, or of appended shards."""
        packer = self.phases[at.phase].packers[number]
        first = source.pass_order.end if source.pass_order else 0
        if at.batch_size and not at.takes_turns and number in self.large_sources:
            seats = self._seats(at, number, source)
            pass_order, lanes = packer.begin_chunks(source.passes, first, seats, at.batch_size)
        else:
            pass_order, lanes = packer.begin_order(source.passes, first, at.takes_turns)
        return source._replace(pass_order=pass_order, lanes=lanes, turn=0)

    def _shards_read_at(self, width: int) -> list[int]:
        phases = [number for number, value in enumerate(self.config.widths) if value == width]
        asked = zip(*(amounts_of(self.config, self.catalog.sources, phase) for phase in phases), strict=True)
        used = [
            source for source, value in zip(self.catalog.sources, asked, strict=True) if any(map(any, value))
        ]
        return [shard for source in used for shard in source.shards]

    def table_folder(self) -> str:
        """Where counts are kept for other processes."""
        return self.config.storage.plan_dir or join(self.catalog.storage.cache_dir, "plans")

    def overlong(self) -> OverlongCounts:
        """What `packing.overlong` does in one pass, at the run's narrowest width. Of lazy sources, so far."""
        width = min(self.config.widths)
        packers = self.phases[self.config.widths.index(width)].packers
        return sum(
            (each.overlong for each in packers if isinstance(each, LazyPacker)),
            self.pieces.at(width).overlong,
        )

    def overlong_if_cheap(self) -> OverlongCounts | None:
        """The same counts, or None if they are not known yet and would take many or large indexes."""
        table = self.pieces.at(min(self.config.widths))
        return self.overlong() if table.is_overlong_cheap else None

    def shares(self) -> tuple[SourceShare, ...]:
        """Before any `max_passes`. They are of all phases if those are one epoch, and else of the first."""
        quotas = self.phases[0].quotas()
        if self.phases[-1].tokens and not self.config.data.epoch_tokens:
            by_phase = [(phase.tokens or 0, phase.quotas()) for phase in self.phases]
            scaled = [
                [tokens * quota / total for quota in amounts]
                for tokens, amounts in by_phase
                for total in [sum(amounts)]
            ]
            quotas = [sum(amounts, Fraction(0)) for amounts in zip(*scaled, strict=True)]
        return tuple(
            SourceShare(
                packer.name,
                int(quota),
                float(
                    quota / packer.totals_per_pass.tokens if quota and packer.totals_per_pass.tokens else 0
                ),
            )
            for packer, quota in zip(self.phases[0].packers, quotas, strict=True)
        )

    def segment(
        self, phase: Phase, number: int, pass_order: PassOrder, lane: int, anchor: Unread, is_needed: bool
    ) -> Segment | None:
        key = phase.width, number, pass_order, lane, anchor
        if (segment := self._segments.get(key)) is None and is_needed:
            segment = phase.packers[number].pack(pass_order, lane, anchor)
            self._segments.put(key, segment, segment.nbytes)
        return segment

    def unread(self, at: Progress, number: int) -> list[Unread]:
        """What each lane of a source has not yet given."""
        source, phase, unread = at.sources[number], self.phases[at.phase], []
        for lane, (anchor, packs) in enumerate(source.lanes):
            key = phase.width, number, source.pass_order, lane, anchor, packs
            if packs and (known := self._unread.get(key)) is None:
                assert source.pass_order
                segment = self.segment(phase, number, source.pass_order, lane, anchor, True)
                assert segment
                known = self._unread.put(key, segment.unread_after(packs))
            unread.append(known if packs and known else anchor)
        return unread

    def weighed(self, at: Progress) -> Progress:
        sources = tuple(self.phases[at.phase].weigh(at.sources, at.weighted_tokens))
        return self.with_enough_lanes(dataclasses.replace(at, sources=sources))

    def _next_phase(self, at: Progress) -> Progress:
        """What is unread is packed anew if the width changes."""
        old, new, sources = self.phases[at.phase], self.phases[at.phase + 1], at.sources
        if old.width != new.width:
            sources = tuple(
                source.repacked(self.unread(at, number))
                .narrowed(old.width, new.width)
                .resized(
                    old.packers[number].totals_per_pass.tokens, new.packers[number].totals_per_pass.tokens
                )
                for number, source in enumerate(sources)
            )
        if self.config.has_phase_sizes:
            step_start = at.cursor.position + at.rest_of_step
            at = dataclasses.replace(at, phase_starts=(*at.phase_starts, at.cursor), step_start=step_start)
        over = -old.tokens_left(at)  # by the last pack; more only if the run had gone past its end
        over = over if 0 < over < old.width else 0
        return self.weighed(dataclasses.replace(at, sources=sources, phase=at.phase + 1, phase_tokens=over))

    def _next_epoch(self, at: Progress) -> Progress:
        sources = tuple(map(self.phases[at.phase].next_epoch, at.sources, range(len(at.sources))))
        at = at.in_epoch(at.cursor.epoch + 1)
        return dataclasses.replace(at, sources=sources, epoch_tokens=0, weighted_tokens=0)

    def turn(self, at: Progress) -> Progress:
        """The start of the next phase, or else of the next epoch, where no further pack can be taken."""
        phase = self.phases[at.phase]
        has_ended = phase.tokens_left(at) <= 0 or (not phase.is_last and phase.is_exhausted(at.sources))
        return self._next_phase(at) if has_ended and phase.epoch_tokens_left(at) > 0 else self._next_epoch(at)

    @property
    def has_end(self) -> bool:
        """Whether the last phase has a length, or all of its sources have `max_passes`."""
        return bool(self.phases[-1].tokens) or self.phases[-1].can_be_exhausted()

    def is_over(self, at: Progress) -> bool:
        """Whether no source will ever give again."""
        return all(phase.is_exhausted(at.sources) for phase in self.phases[at.phase :])

    def _begin_warm(self, at: Progress, number: int, source: SourceProgress) -> SourceProgress:
        """The lengths of remote chunks are fetched together, and not one by one as they are packed."""
        source = self.begin_order(at, number, source)
        if self.catalog.is_remote:
            self.pieces.warm_runs(self.phases[at.phase].packers[number].chunks_ahead(source))
        return source

    def blender(self, at: Progress, count: int) -> Blender:
        self._segments.next_round()
        self._unread.next_round()
        phase = self.phases[at.phase]
        is_spent = phase.tokens_left(at) <= 0 and self.phases[at.phase + 1].width != phase.width
        if is_spent and (rest := at.rest_of_step):  # narrow packs would leave wide rows half empty
            phase, count = phase.without_end(), min(count, rest)
        find, begin = functools.partial(self.segment, phase), functools.partial(self._begin_warm, at)
        if self.catalog.is_remote and self.large_sources:
            used = [
                (number, at.sources[number]) for number in self.large_sources if at.sources[number].weight
            ]
            self.pieces.warm_runs(
                runs
                for number, source in used
                for runs in phase.packers[number].chunks_ahead(
                    source if source.pass_order else self.begin_order(at, number, source)
                )
            )
        return Blender(at, phase, self.config.data.lanes, find, begin, count)

    def advance(self, at: Progress, count: int) -> Blended:
        """Up to `count` packs. If there is none, the epoch has ended, and the next one follows."""
        if not at.cursor.position:
            at = self.weighed(at)
        while True:
            blended = self.blender(at, count).take()
            if len(blended):
                return blended
            at = self.turn(blended.after)
            if at.cursor.epoch > blended.start.epoch:
                return dataclasses.replace(blended, after=at)

    def past_an_empty_rest(self, at: Progress) -> Progress:
        """The start of the next epoch if a change has left no pack in this one, and else `at` itself."""
        if at.cursor.position and not len(ahead := self.advance(at, 1)):
            return ahead.after
        return at
