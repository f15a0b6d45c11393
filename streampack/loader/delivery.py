"""From a feed's compact batches to the batches that a loop receives, each with what it changes."""

import contextlib
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import run_sums
from streampack.batch.collate import Collator
from streampack.batch.compact import CompactBatches, Dropped
from streampack.batch.form import InputForm
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.errors import warn
from streampack.plan.progress import Cursor


class Delivered(NamedTuple):
    """What changes when the user receives a batch."""

    cursor: Cursor
    samples: int = 0
    skipped: int = 0
    filler: int = 0
    loss_tokens: int = 0
    dropped: Dropped | None = None
    damage: str = ""
    lost_targets: int = 0


Deliveries = Generator[tuple[PackedBatch | None, Delivered], None, None]


def pass_on_warnings(batches: CompactBatches) -> None:
    for problem in batches.damage:
        warn(f"Skipped: {problem}", stacklevel=2)
    for note in batches.notes:
        warn(note, stacklevel=2)


def collate_all(
    tasks: Generator[CompactBatches, None, None],
    spec: MicroBatchSpec,
    form: InputForm,
    pin_memory: bool,
    world_size: int,
) -> Deliveries:
    with contextlib.closing(tasks):
        for batches in tasks:
            pass_on_warnings(batches)
            collator = Collator(batches, spec, form, pin_memory=pin_memory, world_size=world_size)
            size = batches.shape.batch_size
            bounds = batches.pack_offsets[::size]
            skipped = run_sums(batches.skipped, bounds)
            filler = (np.diff(batches.pack_offsets) == 0).reshape(-1, size).sum(1)
            cursors = map(Cursor, batches.steps["epoch"].tolist(), batches.steps["position"].tolist())
            counts = zip(
                cursors, (np.diff(bounds) - skipped).tolist(), skipped.tolist(), filler.tolist(), strict=True
            )
            damage = batches.damage[0] if batches.damage else ""
            lost = run_sums(batches.lost_targets(), bounds).tolist()
            if not len(batches):
                yield None, Delivered(batches.end, dropped=batches.dropped)
            for step, (after, samples, skips, fillers) in enumerate(counts):
                batch, loss_tokens = collator.collate(step)
                dropped = batches.dropped if step == len(batches) - 1 else None
                yield (
                    batch,
                    Delivered(after, samples, skips, fillers, loss_tokens, dropped, damage, lost[step]),
                )
            del batches, collator  # so that their memory is free for the task after the next


def close_if_idle(items: Deliveries) -> None:
    if not items.gi_running:  # type: ignore[attr-defined]
        items.close()
