"""Micro-batches of whole packs. The plan has evened those out across the ranks, and they cannot overflow."""

from collections.abc import Callable

import numpy as np

from streampack.batch.micro.allocate import allowed_counts, checked_cap
from streampack.batch.micro.balance import widen
from streampack.batch.micro.cutters import Units
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.config.schema import AUTO
from streampack.errors import ConfigError
from streampack.packing.bins import Bins


def count_pack_passes(spec: MicroBatchSpec, packs: int, width: int) -> int | None:
    """How many micro-batches so many full packs make; None if the spec has their samples regrouped."""
    cap = checked_cap(spec)
    if spec.static and cap < width:
        raise ConfigError(
            f"mb_spec.static needs packs that fit mb_spec.max_tokens_per_mb ({cap}), but they are {width} "
            f"wide. Raise that to {width}, or lower packing.max_input_seq_length to {cap}."
        )
    if cap < width or not (spec.static or spec.packing_algorithm == AUTO):
        return None
    fewest = int(allowed_counts(np.array(-(-packs // (cap // width))), spec))
    # Static passes all have one size, so a count that does not divide the packs needs filler.
    dividing = (count for count in range(fewest, packs + 1, spec.n_mbs_divisor) if packs % count == 0)
    return next(dividing, fewest) if spec.static else fewest


def refuse_varying_rows(spec: MicroBatchSpec, layout: str) -> None:
    if spec.static and layout != "packed":
        raise ConfigError(
            f"mb_spec.static is true, but this model needs {layout} rows, whose shapes follow the samples. "
            "Turn it off."
        )


def pass_offsets(packs: int, count: int) -> np.ndarray:
    """Which packs each pass has: 8 packs in 3 passes give [0, 2, 5, 8]."""
    return np.arange(count + 1) * packs // count


def seats_of_passes(spec: MicroBatchSpec, packs: int, width: int) -> np.ndarray:
    """The offsets by which packs are dealt. Where samples are regrouped, only a rank's total counts."""
    return pass_offsets(packs, min(count_pack_passes(spec, packs, width) or 1, packs))


def count_passes(
    spec: MicroBatchSpec, packs: int, width: int, slots: np.ndarray, regrouped: Callable[[], np.ndarray]
) -> np.ndarray:
    """The micro-batches of each step, whose fullest rank has so many `slots` in its packs.

    `regrouped` gives the counts if samples are regrouped. That pays only where packs are far from full.
    """
    if (count := count_pack_passes(spec, packs, width)) is None:
        return regrouped()
    keeps_packs = spec.static | (4 * allowed_counts(-(-slots // checked_cap(spec)), spec) >= 3 * count)
    if keeps_packs.all():
        return np.full(len(slots), count)
    return np.where(keeps_packs, count, np.minimum(regrouped(), count))


def allocate_packs(units: Units, pack_offsets: np.ndarray, spec: MicroBatchSpec, count: int) -> Bins | None:
    """`count` bins of neighbouring packs, if those keep the cap. Pack i has the units from pack_offsets[i].

    Where that would leave a bin empty, packs are taken apart to fill it.
    """
    ends = np.unique(pack_offsets[pass_offsets(len(pack_offsets) - 1, count)])
    bins, cap = Bins(np.arange(len(units.slots)), ends), checked_cap(spec)
    if len(units.slots) < count or bins.loads(units.slots).max() > cap:
        return None
    return bins if len(bins) == count else widen(bins, count, units.slots, units.weights, cap)
