"""What a phase asks of each source, and when it and its epochs end."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

from streampack.catalog.catalog import Source
from streampack.config.schema import Config
from streampack.errors import ConfigError, did_you_mean
from streampack.plan.progress import PASS, Progress, SourceProgress
from streampack.plan.source import SourcePacker

WHOLE = 1 << 30  # the sum of the weights, about
UNLIMITED = 1 << 62
_CHECKS = "Check the weights, the data, where, data.exclude and packing.overlong."


def normalised(weights: Sequence[int | Fraction]) -> list[int]:
    total = sum(weights)
    return [max(weight * WHOLE // total, 1) if weight else 0 for weight in weights]


def _millionths(passes: float) -> int:
    return round(Fraction(str(passes)) * PASS)


def amounts_of(
    config: Config, sources: Sequence[Source], phase: int
) -> list[tuple[float | None, float | None]]:
    """Each source's weight or passes, as the config gives them for a phase."""
    if config.is_validation:
        return [(None, 1.0)] * len(sources)
    if (weights := config.phases[phase].weights) is None:
        amounts = [(source.config.weight, source.config.passes) for source in sources]
        return [(weight, (passes or 1.0) if weight is None else None) for weight, passes in amounts]
    names = [source.name for source in sources]
    for name in weights.keys() - set(names):
        raise ConfigError(
            f"data.phases.{phase}.weights names {name!r}, which is no source.{did_you_mean(name, names)} "
            f"The sources are {', '.join(names[:20])}."
        )
    return [(weights.get(name, 0.0), None) for name in names]


@dataclasses.dataclass(frozen=True)
class Demand:
    """A source gives by `weight`, or so many `passes` in an epoch; in the whole run at most `most`."""

    weight: Fraction = Fraction(0)
    passes: int = 0  # in millionths, as `most` is
    most: int = UNLIMITED

    def limit(self, source: SourceProgress) -> int:
        """The passes at which it stops for this epoch."""
        return min(source.epoch_began + self.passes, self.most) if self.passes else self.most


def tokens_until(limit: int, source: SourceProgress, tokens: int) -> int:
    """What a source of so many tokens has left to give before a count of passes."""
    if limit == UNLIMITED:
        return UNLIMITED
    return -(-(limit - source.passes * PASS) * tokens // PASS) - source.pass_tokens


@dataclasses.dataclass(frozen=True)
class SourceShare:
    """What one epoch takes from a source."""

    name: str
    tokens: int
    passes: float


def _start_of_epoch(source: SourceProgress, demand: Demand, packer: SourcePacker) -> int:
    """Where a source's passes in this epoch count from, if it has gone by weight until now.

    Whole passes count the one that is open as their first. A fraction counts from where the source is, since
    it would give nothing for many epochs if that lay further into the pass than the fraction.
    """
    into_pass = (
        source.pass_tokens * PASS // max(packer.totals_per_pass.tokens, 1) if demand.passes % PASS else 0
    )
    return source.passes * PASS + min(into_pass, PASS - 1)


def _check_has_samples(packer: SourcePacker, weight: float | None) -> None:
    if weight and not packer.totals_per_pass.tokens:
        raise ConfigError(
            f"Source {packer.name} has a weight, but no samples to train on. Check its data and its "
            "where, data.exclude and packing.overlong; or give it a weight of 0."
        )


class Phase:
    def __init__(self, config: Config, number: int, packers: Sequence[SourcePacker]) -> None:
        self.packers, self.width = packers, config.widths[number]
        self.tokens, self.is_last = config.phases[number].tokens, number == len(config.phases) - 1
        self._epoch_tokens = None if config.is_validation else config.data.epoch_tokens
        lengths = [phase.tokens for phase in config.phases]
        self._run_tokens = None if None in lengths else sum(filter(None, lengths))
        self.as_configured, self.set_weights = self, tuple[float, ...]()
        self.demands = self._demands(config, number)
        pairs = list(zip(self.demands, packers, strict=True))
        self._shared = sum(packer.totals_per_pass.tokens for demand, packer in pairs if demand.weight)
        if self._shared and (length := self._epoch_tokens or self._run_tokens):
            taken = sum(
                demand.passes * packer.totals_per_pass.tokens // PASS
                for demand, packer in pairs
                if demand.passes
            )
            if taken >= length:
                raise ConfigError(
                    f"The sources with passes take {taken:,} tokens of an epoch's {length:,}, which leaves "
                    "none for those with weights. Lower the passes, or raise data.epoch_tokens."
                )
            self._shared = length - taken

    def _demands(self, config: Config, number: int) -> list[Demand]:
        asked, demands = amounts_of(config, [packer.source for packer in self.packers], number), []
        for (weight, passes), packer in zip(asked, self.packers, strict=True):
            source = packer.source.config
            _check_has_samples(packer, weight)
            most = (
                UNLIMITED if config.is_validation or not source.max_passes else _millionths(source.max_passes)
            )
            amount = _millionths(passes) if passes and packer.totals_per_pass.tokens else 0
            demands.append(Demand(Fraction(str(weight or 0)), amount, most))
        used = [demand for demand in demands if demand.weight or demand.passes]
        if not used:
            cure = "Raise data.holdout." if config.is_validation and config.data.holdout else _CHECKS
            raise ConfigError(f"The sources have no samples to read. {cure}")
        has_length = self._epoch_tokens or self._run_tokens
        if has_length and not any(demand.weight for demand in used):  # passes then only give the shares
            pairs = zip(demands, self.packers, strict=True)
            return [
                Demand(
                    Fraction(amount.passes and amount.passes * each.totals_per_pass.tokens), 0, amount.most
                )
                for amount, each in pairs
            ]
        if not has_length and len(used) == 1 and used[0].weight:  # an epoch is then exactly a pass
            return [Demand(Fraction(0), PASS if demand.weight else 0, demand.most) for demand in demands]
        return demands

    def with_weights(self, weights: tuple[float, ...]) -> "Phase":
        """The phase with these in place of its sources' weights and passes. Its epochs are as long."""
        for packer, weight in zip(self.packers, weights, strict=True):
            _check_has_samples(packer, weight)
        phase = copy.copy(self)
        phase.set_weights, phase._shared = weights, math.ceil(sum(self.quotas()))
        phase.demands = [
            Demand(Fraction(str(weight)), 0, demand.most)
            for weight, demand in zip(weights, self.demands, strict=True)
        ]
        return phase

    def without_end(self) -> "Phase":
        phase = copy.copy(self)
        phase.tokens = None
        return phase

    def quotas(self) -> list[Fraction]:
        """The tokens that a whole epoch in this phase would take from each source."""
        total = sum(demand.weight for demand in self.demands) or 1
        return [
            Fraction(demand.passes * packer.totals_per_pass.tokens, PASS)
            if demand.passes
            else self._shared * demand.weight / total
            for demand, packer in zip(self.demands, self.packers, strict=True)
        ]

    def weigh(self, sources: Sequence[SourceProgress], weighted_tokens: int) -> list[SourceProgress]:
        """With weights under which all sources end the epoch together."""
        total, wanted, begun = sum(demand.weight for demand in self.demands), list[int | Fraction](), []
        for source, demand, packer in zip(sources, self.demands, self.packers, strict=True):
            began = source.epoch_began if source.epoch_began >= 0 else _start_of_epoch(source, demand, packer)
            begun.append(source := source._replace(epoch_began=began if demand.passes else -1))
            if demand.passes:  # only its pass's end says that nothing is left
                wanted.append(
                    max(tokens_until(demand.limit(source), source, packer.totals_per_pass.tokens), self.width)
                )
            else:
                wanted.append(
                    demand.weight and max(self._shared - weighted_tokens, 1) * demand.weight / total
                )
        return [
            source._replace(weight=weight) for source, weight in zip(begun, normalised(wanted), strict=True)
        ]

    def caught_up(self, sources: Sequence[SourceProgress]) -> tuple[SourceProgress, ...]:
        """After a change: what a source has given beyond its new `passes` is not taken off later epochs."""
        return tuple(
            source._replace(
                epoch_began=max(source.epoch_began, _start_of_epoch(source, demand, packer) - demand.passes)
            )
            if demand.passes and source.epoch_began >= 0
            else source
            for source, demand, packer in zip(sources, self.demands, self.packers, strict=True)
        )

    def tokens_allowed(self, number: int, source: SourceProgress) -> int:
        """The tokens that a source may give before its limit is looked at again."""
        limit = self.demands[number].limit(source)
        if source.passes < limit // PASS:
            return UNLIMITED
        return tokens_until(limit, source, self.packers[number].totals_per_pass.tokens)

    def is_exhausted(self, sources: Sequence[SourceProgress]) -> bool:
        """Whether every source that it uses has had its `max_passes`."""
        return all(
            source.passes >= demand.most // PASS
            and tokens_until(demand.most, source, packer.totals_per_pass.tokens) <= 0
            for source, demand, packer in zip(sources, self.demands, self.packers, strict=True)
            if demand.weight or demand.passes
        )

    def can_be_exhausted(self) -> bool:
        return all(demand.most < UNLIMITED for demand in self.demands if demand.weight or demand.passes)

    def tokens_left(self, at: Progress) -> int:
        """The tokens until this phase ends. The last one never does."""
        return UNLIMITED if self.tokens is None or self.is_last else self.tokens - at.phase_tokens

    def epoch_tokens_left(self, at: Progress) -> int:
        if self._epoch_tokens:
            return self._epoch_tokens - at.epoch_tokens
        if not (self._run_tokens and self.is_last and self.tokens):
            return UNLIMITED
        # The phases together are an epoch, and each later epoch is as long.
        past_the_end = at.phase_tokens - at.epoch_tokens - self.tokens
        end = self.tokens + max(past_the_end // self._run_tokens + 1, 0) * self._run_tokens
        return end - at.phase_tokens

    def weighted_tokens_left(self, at: Progress) -> int:
        """What the sources with weights may still give, where that decides the epoch's end."""
        return UNLIMITED if self._epoch_tokens or self._run_tokens else self._shared - at.weighted_tokens

    def next_epoch(self, source: SourceProgress, number: int) -> SourceProgress:
        demand = self.demands[number]
        if not demand.passes:
            return source
        return source._replace(epoch_began=max(demand.limit(source), source.passes * PASS))
