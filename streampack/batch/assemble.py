"""A batch from samples that are in memory, with no shards and no plan."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.tables import make_table
from streampack.batch.collate import DeferredBatch
from streampack.batch.compact import STEP, TOTALS, BatchShape, CompactBatches, field_name
from streampack.batch.form import InputForm
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.formats.samples.fields import Field
from streampack.formats.samples.record import KEY, Sample
from streampack.formats.target import join_files
from streampack.plan.cursor import Cursor
from streampack.plan.packs import slots_of


class Keyed(NamedTuple):
    key: str
    sample: Sample  # with int32 ids and a uint8 mask


def assemble(
    packs: Sequence[Sequence[Keyed]],
    shape: BatchShape,
    spec: MicroBatchSpec,
    form: InputForm,
    branches: np.ndarray | None = None,
) -> PackedBatch:
    """One row for each pack. Every pack must fit the shape's width."""
    keys, samples = zip(*itertools.chain(*packs), strict=True)
    lengths = np.array([len(sample.ids) for sample in samples], np.int32)
    losses = sum(int(np.count_nonzero(sample.mask[1:])) for sample in samples)
    cutter = cutter_for(spec, form.is_padded, shape.batch_size * shape.width)
    count = cutter.count(Units.single(slots_of(lengths, shape.multiple)), np.array([0, len(samples)]))[0]
    batches = CompactBatches(
        shape=shape,
        steps=make_table(STEP, 1, global_loss_tokens=losses, micro_batches=count),
        pack_offsets=offsets_of(np.array([len(pack) for pack in packs])),
        lengths=lengths,
        skipped=np.zeros(len(samples), np.bool_),
        tokens=np.concatenate([sample.ids for sample in samples]),
        mask=np.concatenate([sample.mask for sample in samples]),
        per_token={name: _joined(samples, name, field) for name, field in shape.fields.items()},
        files={KEY: join_files([key.encode(errors="surrogateescape") for key in keys])},
        totals=make_table(TOTALS, 1, groups=len(samples), sequences=len(samples)),
        branches=branches,
        end=Cursor(0, 0),
        values=[
            {field_name(name): value for name, value in sample.fields.items() if name not in shape.fields}
            for sample in samples
        ],
    )
    return DeferredBatch(batches, spec, form)


def _joined(samples: Iterable[Sample], name: str, field: Field) -> np.ndarray:
    """A per-token field of all the samples. The reader has seen that its type holds every value."""
    arrays = [
        sample.fields[name]
        if name in sample.per_token
        else np.full((len(sample.ids), *field.shape), field.pad)
        for sample in samples
    ]
    return np.concatenate(arrays, dtype=field.dtype, casting="unsafe")
