"""Building an epoch's segment table ahead of time, on several processes."""

import functools
from collections.abc import Callable

from streampack.base.parallel import run_parts
from streampack.plan.plan import Plan

_SEGMENTS_PER_PART = 32


def _count(plan: Plan, epoch: int, segments: range) -> list[int]:
    return [len(plan.segment(epoch, number)) for number in segments]


def build_table(
    plan: Plan, epoch: int, processes: int = 1, advance: Callable[[int, int], None] = lambda *_: None
) -> None:
    """Stores the table after each part, so an interrupted run goes on where it was."""
    total = plan.segment_count(epoch)
    left = range(plan.known_segments(epoch), total)
    parts = [left[at : at + _SEGMENTS_PER_PART] for at in range(0, len(left), _SEGMENTS_PER_PART)]
    for counts in run_parts(
        functools.partial(_count, plan, epoch), parts, processes=min(processes, len(parts))
    ):
        plan.save_table(epoch, counts)
        advance(plan.known_segments(epoch), total)
