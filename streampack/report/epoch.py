"""How an epoch packs, and how it would under other settings. Of a large one, some segments are packed."""

import dataclasses
from typing import Any

import numpy as np

from streampack.base.tables import join_tables
from streampack.packing.buffer import pack_buffered
from streampack.packing.built_in import BUILT_IN
from streampack.plan.opened import SourceShare, packer_arguments
from streampack.plan.packs import PIECE, slots_of
from streampack.plan.plan import Plan
from streampack.plan.steps import Deal
from streampack.report.dataset import Dataset, spread

_SEGMENTS = 12
_BUFFERS = (64, 256, 1024, 4096)
_WORTH_A_CHANGE = 0.005  # of fill
_FULL_ENOUGH = 0.98


@dataclasses.dataclass(frozen=True)
class Limit:
    """The fill with one limit lifted."""

    name: str
    changes: dict[str, Any]  # by config key
    fill: float


@dataclasses.dataclass(frozen=True)
class Alternative:
    algorithm: str
    buffer_size: int | None
    fill: float
    steps: int
    steps_saved: int


@dataclasses.dataclass(frozen=True)
class Epoch:
    number: int
    estimated: bool
    segments: int
    segments_packed: int
    samples: int  # each piece of a split sample counts
    tokens: int
    loss_tokens: int
    alignment_slots: int  # padding up to the multiple
    packs: int
    fill: float
    steps: int
    filler_packs: int
    dropped_packs: int
    sources: list[SourceShare]
    limited_by: str | None
    limits: list[Limit]
    alternatives: list[Alternative]


class _Trial:
    """Segments in read order, to be packed under changed settings and scaled up to the epoch."""

    def __init__(self, plan: Plan, epoch: int, epoch_tokens: int) -> None:
        self._plan, self._config, self._epoch = plan, plan.config, epoch
        self.segments = plan.segment_count(epoch)
        self.pieces = {number: plan.read_order(epoch, number) for number in spread(self.segments, _SEGMENTS)}
        self.estimated = len(self.pieces) < self.segments
        tokens = sum(int(pieces["length"].sum(dtype=np.int64)) for pieces in self.pieces.values())
        # Fill varies far less between segments than their tokens do, and the epoch's tokens are known.
        self.scale = epoch_tokens / tokens if self.estimated and tokens else self.segments / len(self.pieces)
        self.tokens = round(tokens * self.scale)

    def pack(self, **changes: Any) -> tuple[int, float]:
        """The epoch's packs and their fill, with these keys of `packing` changed."""
        packing = self._config.packing
        if changes.get("algorithm", packing.algorithm) != packing.algorithm:
            changes |= {"balanced_knapsack_delta": None, "options": {}}
        packing = packing.model_copy(update=changes)
        arguments, packs = packer_arguments(self._config.model_copy(update={"packing": packing})), 0
        for number, pieces in self.pieces.items():
            slots = pieces["slots"].astype(np.int64)
            if "make_sequence_length_divisible_by" in changes:
                slots = slots_of(pieces["length"], packing.make_sequence_length_divisible_by)
            packs += len(pack_buffered(slots, seed=self._plan.packer_seed(self._epoch, number), **arguments))
        packs = round(packs * self.scale)
        return packs, self.tokens / (packs * packing.max_input_seq_length) if packs else 0.0


def _limits(plan: Plan, trial: _Trial, fill: float) -> list[Limit]:
    """Best first."""
    config, packing = plan.config, plan.config.packing

    def lift(name: str, **changes: Any) -> Limit:
        keys = {config.key(f"packing.{key}"): value for key, value in changes.items()}
        return Limit(name, keys, trial.pack(**changes)[1])

    buffer = max(_BUFFERS[-1], 4 * (packing.packing_buffer_size or 1))
    limits = [lift("buffer", packing_buffer_size=buffer)]
    if packing.max_sequences_per_bin:
        limits.append(lift("cap", max_sequences_per_bin=None))
    if packing.make_sequence_length_divisible_by > 1:
        limits.append(lift("multiple", make_sequence_length_divisible_by=1))
    if packing.algorithm != "tight":
        limits.append(lift("algorithm", algorithm="tight"))
    twice, fourfold = (lift("width", max_input_seq_length=n * packing.max_input_seq_length) for n in (2, 4))
    only_fourfold_gains = twice.fill < fill + _WORTH_A_CHANGE <= fourfold.fill
    limits.append(fourfold if only_fourfold_gains else twice)
    # A cap and a buffer of the same size hide each other.
    if packing.max_sequences_per_bin and all(limit.fill < fill + _WORTH_A_CHANGE for limit in limits):
        both = lift("cap and buffer", max_sequences_per_bin=None, packing_buffer_size=buffer)
        if both.fill >= fill + _WORTH_A_CHANGE:
            limits.append(both)
    return sorted(limits, key=lambda limit: -limit.fill)


def _verdict(limits: list[Limit], fill: float, packs: int) -> str | None:
    """A wider pack dilutes other limits too, so the width is named only where none gains half as much."""
    gains = {limit.name: limit.fill - fill for limit in limits if limit.fill >= fill + _WORTH_A_CHANGE}
    for name, gain in gains.items():
        if name != "width" and 2 * gain >= gains.get("width", 0):
            return name
    empty_packs = packs * (1 - fill)  # up to one is the end of the data
    return "width" if gains or (fill < _FULL_ENOUGH and empty_packs > 1) else None


def _alternatives(plan: Plan, trial: _Trial, deal: Deal, steps: int) -> list[Alternative]:
    own = plan.config.packing.algorithm, plan.config.packing.packing_buffer_size
    buffers = sorted({own[1], *_BUFFERS}, key=lambda size: size or 0)
    pairs = [(algorithm, size) for algorithm in BUILT_IN for size in buffers]
    alternatives = []
    for algorithm, size in pairs if own in pairs else [own, *pairs]:  # a plug-in may be slow: it runs once
        packs, fill = trial.pack(algorithm=algorithm, packing_buffer_size=size)
        needed = deal.count_steps(packs)
        alternatives.append(Alternative(algorithm, size, fill, needed, steps - needed))
    return alternatives


def _shares(plan: Plan, dataset: Dataset) -> list[SourceShare]:
    if len(dataset.sources) > 1 or plan.config.data.epoch_tokens or dataset.groups:
        return list(plan.blend.shares())
    # The blend would read every index that has an over-long sample.
    return [SourceShare(dataset.sources[0].name, max(dataset.tokens - dataset.overlong.lost_tokens, 0), 1.0)]


def describe_epoch(plan: Plan, deal: Deal, dataset: Dataset, number: int) -> Epoch:
    shares = _shares(plan, dataset)
    trial = _Trial(plan, number, sum(source.tokens for source in shares))
    pieces = join_tables(PIECE, list(trial.pieces.values()))
    packs, fill = trial.pack()
    steps = deal.count_steps(packs)
    spare = 0 if deal.endless else steps * deal.global_batch_size - packs
    limits = _limits(plan, trial, fill) if packs else []
    return Epoch(
        number=number,
        estimated=trial.estimated,
        segments=trial.segments,
        segments_packed=len(trial.pieces),
        samples=round(len(pieces) * trial.scale),
        tokens=trial.tokens,
        loss_tokens=round(int(pieces["loss"].sum(dtype=np.int64)) * trial.scale),
        alignment_slots=round(int((pieces["slots"] - pieces["length"]).sum(dtype=np.int64)) * trial.scale),
        packs=packs,
        fill=fill,
        steps=steps,
        filler_packs=max(spare, 0),
        dropped_packs=max(-spare, 0),
        sources=shares,
        limited_by=_verdict(limits, fill, packs),
        limits=limits,
        alternatives=_alternatives(plan, trial, deal, steps) if packs else [],
    )
