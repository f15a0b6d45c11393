"""Batches in compact form, with where their samples came from. This is what crosses processes."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from pydantic import Field as Bounded

from streampack.base.arrays import (
    as_matrix,
    as_table,
    copy_table,
    is_offsets,
    make_table,
    offsets_of,
    row_type,
    run_sums,
)
from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.batch.means import StepCounts
from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import sample_id
from streampack.config.schema import MAX_WIDTH, LossMean
from streampack.formats.samples.fields import Field
from streampack.formats.samples.folded import GROUP_FILE
from streampack.formats.samples.record import KEY, RESERVED
from streampack.formats.target import FILE_SPAN, join_files
from streampack.media.processed import ProcessedMedia
from streampack.media.processor import ProcessorInfo
from streampack.plan.packs import BRANCH, Packs, slots_of
from streampack.plan.progress import Cursor
from streampack.plan.steps import MAX_BATCH_SLOTS

# A sample's source, its shard's place among the `shards` of a `Provenance`, its number in that shard, and the
# first of its stored tokens that is delivered.
ORIGIN = row_type(np.int32, "source", "shard", "sample", "start")


def _distinct(numbers: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that occur, and each one's place among them. A table is faster unless it is long."""
    if bound > 16 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    occurs = np.zeros(bound, np.bool_)
    occurs[numbers] = True
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[numbers]


@dataclasses.dataclass(frozen=True)
class Provenance:
    origins: np.ndarray  # a row of ORIGIN for each sample
    shards: list[str]  # the labels of those that are used
    source_loss_tokens: np.ndarray  # int64 [steps, sources], on all ranks
    shard_weights: np.ndarray | None = None  # the `loss_weight` of each shard's path, unless all paths have 1

    @classmethod
    def of(
        cls, catalog: Catalog, pieces: np.ndarray, packs: Packs, step_size: int, weights: tuple[float, ...]
    ) -> "Provenance":
        """The provenance of one rank's `pieces`. `packs` are those of all ranks, step after step."""
        shards, sources = pieces["shard"].astype(np.intp), len(catalog.sources)
        used, places = _distinct(shards, len(catalog.shards))
        origins = make_table(
            ORIGIN,
            len(pieces),
            source=catalog.source_of[shards],
            shard=places,
            sample=pieces["sample"],
            start=pieces["start"],
        )
        counts = np.diff(packs.offsets[:-1:step_size], append=len(packs.pieces))
        if sources == 1:
            losses = run_sums(packs.pieces["loss"], offsets_of(counts))
        else:
            cells = np.repeat(np.arange(len(counts)) * sources, counts)
            cells += catalog.source_of[packs.pieces["shard"]]
            losses = np.bincount(cells, packs.pieces["loss"], len(counts) * sources).astype(np.int64)
        labels = [catalog.labels[shard] for shard in used.tolist()]
        shard_weights = np.array(weights, np.float64)[catalog.entry_of[used]] if weights else None
        return cls(origins, labels, losses.reshape(-1, sources), shard_weights)

    def part(self, samples: slice | np.ndarray, steps: slice) -> "Provenance":
        """The provenance of some samples and steps. It holds nothing of this one's memory."""
        weights = None if self.shard_weights is None else self.shard_weights.copy()
        return Provenance(
            copy_table(self.origins[samples]), self.shards, self.source_loss_tokens[steps].copy(), weights
        )

    def sample_ids(self, samples: np.ndarray) -> list[str]:
        places = self.origins[samples][["shard", "sample"]].tolist()
        return [sample_id(self.shards[shard], sample) for shard, sample in places]

    def columns(self) -> dict[str, np.ndarray]:
        columns = {"origins": as_matrix(self.origins), "source_loss_tokens": self.source_loss_tokens}
        return columns if self.shard_weights is None else columns | {"shard_weights": self.shard_weights}

    @classmethod
    def decode(
        cls, columns: Container, shards: list[str], samples: int, steps: int, *, is_weighted: bool
    ) -> "Provenance":
        origins = as_table(columns.get("origins", np.int32, 2), ORIGIN, "origins")
        losses = columns.get("source_loss_tokens", np.int64, 2)
        is_known = (origins["source"] < losses.shape[1]) & (origins["shard"] < len(shards))
        fits = (len(origins), len(losses)) == (samples, steps) and (as_matrix(origins) >= 0).all()
        check(fits and is_known.all(), "its origins do not fit")
        weights = columns.get("shard_weights", np.float64) if is_weighted else None
        check(weights is None or len(weights) == len(shards), "its weights do not fit")
        return cls(origins, shards, losses, weights)


WIRE_FORMAT = Format(b"SPBATCH\0")
# `epoch` and `position` say where the stream stands after the step.
STEP = row_type(np.int64, "global_loss_tokens", "micro_batches", "epoch", "position")
# Of a step, on all ranks. The mean over tokens divides by `global_loss_tokens`, and leaves the last at 0.
TOTALS = row_type(np.int64, "groups", "sequences", "divisor_units")
BATCH_NAMES = {"input_ids", "labels", "loss_mask", KEY, *RESERVED}  # a batch's own, which no field may have
GROUP_JSON = "json"  # in data with groups, the file with the fields of a whole group


def sum_counts(steps: np.ndarray, totals: np.ndarray | None, provenance: Provenance | None) -> StepCounts:
    """Return the counts of some planned steps together, from their rows of STEP and TOTALS."""
    assert totals is not None and provenance is not None
    sums = [sum(column.tolist()) for column in (steps["global_loss_tokens"], *as_matrix(totals).T)]
    return StepCounts._make((*sums, provenance.source_loss_tokens.sum(0)))


def field_name(file: str) -> str:
    """What batches call the field that is stored in files with this ending."""
    name = file.removesuffix(".npy")
    return f"stored_{name}" if name in BATCH_NAMES else name


class BatchShape(BaseModel):
    """What all batches of a loader have in common."""

    model_config = ConfigDict(frozen=True)

    width: int = Bounded(ge=1, le=MAX_WIDTH)
    multiple: int = Bounded(ge=1, le=MAX_WIDTH)
    batch_size: int = Bounded(ge=1)
    pad_token_id: int = Bounded(ge=0, lt=2**31)
    max_samples: int | None = Bounded(default=None, ge=1)  # in a pack; a group is one
    vocab_size: int | None = None
    fields: dict[str, Field] = {}
    token_names: tuple[str, ...] = ()  # the JSON keys that may hold ids and masks, and so are no fields
    is_joined: bool = False  # whether a pack's samples are one sequence
    has_extra_slot: bool = False  # whether a row of L + 1 slots stands for L inputs and their L targets
    processor: ProcessorInfo | None = None  # in data with media
    has_loss: bool = True  # whether any sample of the data has a trained token
    loss_mean: LossMean = "token"
    loss_weights: tuple[float, ...] = ()  # of each path in `data.sources`, unless all are 1

    @property
    def most_sequences(self) -> int:
        """No pack holds more."""
        cap = 1 if self.is_joined else None if self.has_groups else self.max_samples
        return min(cap or self.width, self.width // self.multiple)

    @property
    def has_groups(self) -> bool:
        return GROUP_FILE in self.fields


class Dropped(NamedTuple):
    """The tail of an epoch that `loader.tail: drop` left out."""

    packs: NonNegativeInt = 0
    samples: NonNegativeInt = 0
    tokens: NonNegativeInt = 0


class _Meta(BaseModel):
    shape: BatchShape
    end: tuple[NonNegativeInt, NonNegativeInt]
    dropped: Dropped
    damage: list[str]
    notes: list[str]
    shards: list[str]


@dataclasses.dataclass(kw_only=True)
class CompactBatches:
    """Consecutive batches of one rank: any number, none included. Samples lie in pack order."""

    shape: BatchShape
    steps: np.ndarray  # one row of STEP for each batch
    pack_offsets: np.ndarray  # pack i holds samples pack_offsets[i]..pack_offsets[i + 1]; filler holds none
    lengths: np.ndarray  # int32
    skipped: np.ndarray  # bool: damaged samples, which keep their room and nothing else
    tokens: np.ndarray  # uint16 or int32
    mask: np.ndarray  # uint8
    per_token: dict[str, np.ndarray]
    # Keys and per-sample files: a row of FILE_SPAN for each sample, and the bytes.
    files: dict[str, tuple[np.ndarray, np.ndarray]]
    end: Cursor  # where the stream stands after these batches and `dropped`
    branches: np.ndarray | None = None  # in data with groups, where each sample is a sequence: rows of BRANCH
    # Batches of planned steps have these three, and only such batches can be encoded.
    epochs: np.ndarray | None = None  # of each pack
    totals: np.ndarray | None = None  # one row of TOTALS for each batch
    provenance: Provenance | None = None
    dropped: Dropped = dataclasses.field(default_factory=Dropped)
    damage: list[str] = dataclasses.field(default_factory=list)  # what was wrong with skipped samples
    notes: list[str] = dataclasses.field(default_factory=list)  # what else the readers warn of
    values: list[dict[str, Any]] | None = None  # the decoded `files`; never on the wire
    media: ProcessedMedia | None = None  # what has become of the payloads; never on the wire

    def __len__(self) -> int:
        return len(self.steps)

    @functools.cached_property
    def token_offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    @property
    def has_group_json(self) -> bool:
        return self.branches is not None and GROUP_JSON in self.files

    def file(self, name: str, sample: int) -> bytes | None:
        spans, data = self.files[name]
        start, size = spans[sample].item()
        return None if size < 0 else data[start : start + size].tobytes()

    def key(self, sample: int) -> str:
        return (self.file(KEY, sample) or b"").decode(errors="surrogateescape")

    def only(self, step: int) -> "CompactBatches":
        """One of the batches, holding nothing of the others."""
        size = self.shape.batch_size
        pack_offsets = self.pack_offsets[step * size : (step + 1) * size + 1]
        samples = slice(pack_offsets[0], pack_offsets[-1])
        tokens = slice(self.token_offsets[samples.start], self.token_offsets[samples.stop])
        numbers = range(samples.start, samples.stop)
        names = [KEY, GROUP_JSON] if self.has_group_json else [KEY]  # all others are among the `values`
        return CompactBatches(
            shape=self.shape,
            steps=self.steps[step : step + 1],
            pack_offsets=pack_offsets - pack_offsets[0],
            lengths=self.lengths[samples],
            skipped=self.skipped[samples],
            tokens=self.tokens[tokens],
            mask=self.mask[tokens],
            per_token={name: values[tokens] for name, values in self.per_token.items()},
            files={name: join_files([self.file(name, at) for at in numbers]) for name in names},
            totals=None if self.totals is None else self.totals[step : step + 1],
            branches=None if self.branches is None else self.branches[samples],
            provenance=self.provenance and self.provenance.part(samples, slice(step, step + 1)),
            end=Cursor(int(self.steps["epoch"][step]), int(self.steps["position"][step])),
            values=None if self.values is None else self.values[samples],
            media=self.media and self.media.within(tokens),
        )

    def joined(self) -> "CompactBatches":
        """With each pack's samples as one, whose values are lists of theirs. Keys and origins stay apart."""
        is_used = np.diff(self.pack_offsets) > 0
        edges = np.append(self.pack_offsets[:-1][is_used], len(self.lengths))
        values = None
        if self.values is not None:
            rows = [self.values[first:end] for first, end in itertools.pairwise(edges.tolist())]
            names = [dict.fromkeys(itertools.chain(*row)) for row in rows]
            values = [
                {name: [each.get(name) for each in row] for name in row_names}
                for row, row_names in zip(rows, names, strict=True)
            ]
        return dataclasses.replace(
            self,
            pack_offsets=offsets_of(is_used),
            lengths=run_sums(self.lengths, edges).astype(np.int32),
            skipped=run_sums(self.skipped, edges) > 0,
            values=values,
        )

    def lost_targets(self) -> np.ndarray:
        """For each sample, whether its first token has a loss and follows a cut: nothing predicts it."""
        lost = np.zeros(len(self.lengths), np.bool_)
        if self.shape.is_joined:
            firsts = self.pack_offsets[:-1][np.diff(self.pack_offsets) > 0]
        elif self.provenance and self.branches is None:
            firsts = np.flatnonzero(self.provenance.origins["start"])
        else:
            return lost
        firsts = firsts[self.lengths[firsts] > 0]
        lost[firsts] = self.mask[self.token_offsets[firsts]]
        return lost

    def encode(self) -> list[Any]:
        """The wire form, as buffers to be joined."""
        assert self.totals is not None and self.provenance is not None
        meta = {
            "shape": self.shape.model_dump(),
            "end": self.end,
            "dropped": self.dropped,
            "damage": self.damage,
            "notes": self.notes,
            "shards": self.provenance.shards,
        }
        columns = {"steps": as_matrix(self.steps), "totals": as_matrix(self.totals)}
        for name in ("pack_offsets", "epochs", "lengths", "skipped", "tokens", "mask"):
            columns[name] = getattr(self, name)
        columns |= self.provenance.columns()
        if self.branches is not None:
            columns["branches"] = as_matrix(self.branches)
        columns |= {f"token:{name}": values for name, values in self.per_token.items()}
        for name, (spans, data) in self.files.items():
            columns |= {f"spans:{name}": as_matrix(spans), f"bytes:{name}": data}
        return WIRE_FORMAT.encode(meta, columns)


def decode_batches(data: Any) -> CompactBatches:
    """Batches that view the wire form's bytes, checked so that kernels may trust them, or a FormatError."""
    columns = Container.from_buffer(WIRE_FORMAT, data)
    try:
        meta = _Meta.model_validate(columns.meta)
    except ValidationError as error:
        raise FormatError("its header is malformed: {loc}: {msg}".format(**error.errors()[0])) from None
    shape = meta.shape
    steps = as_table(columns.get("steps", np.int64, 2), STEP, "steps")
    pack_offsets = columns.get("pack_offsets", np.int64)
    lengths, skipped = columns.get("lengths", np.int32), columns.get("skipped", np.bool_)
    tokens, mask = columns.get("tokens"), columns.get("mask", np.uint8)
    check(
        shape.batch_size * shape.width <= MAX_BATCH_SLOTS and shape.width % shape.multiple == 0,
        "its shape is wrong",
    )
    check(
        (as_matrix(steps) >= 0).all() and steps["micro_batches"].all(),
        "its steps are malformed",
    )
    check(is_offsets(pack_offsets, len(steps) * shape.batch_size, len(lengths)), "its packs are malformed")
    check(len(skipped) == len(lengths) and (lengths >= 0).all(), "its samples are malformed")
    branches, slots = None, lengths if shape.is_joined else slots_of(lengths, shape.multiple)
    check(not (shape.is_joined and shape.has_groups), "its groups are joined")
    if shape.has_groups:
        branches = as_table(columns.get("branches", np.int32, 2), BRANCH, "branches")
        check(len(branches) == len(lengths), "its groups do not fit")
        check(
            ((branches["shared"] >= 0) & (branches["shared"] < slots_of(lengths, 1))).all(),
            "its trees do not fit",
        )
        slots = lengths - branches["shared"]
    loads = run_sums(slots, pack_offsets)
    check((loads <= shape.width).all(), "a pack is wider than its row")
    total = lengths.sum(dtype=np.int64)
    check(
        tokens.dtype in (np.uint16, np.int32) and len(tokens) == len(mask) == total, "its tokens do not fit"
    )
    epochs = columns.get("epochs", np.int64)
    check(len(epochs) == len(pack_offsets) - 1, "its epochs do not fit")
    totals = as_table(columns.get("totals", np.int64, 2), TOTALS, "totals")
    check(len(totals) == len(steps), "its totals do not fit")
    provenance = Provenance.decode(
        columns, meta.shards, len(lengths), len(steps), is_weighted=bool(shape.loss_weights)
    )
    per_token, files = {}, {}
    for name, field in {KEY: Field(kind="bytes"), **shape.fields}.items():
        if field.kind == "token":
            per_token[name] = columns.get(f"token:{name}", field.dtype, None)
            check(per_token[name].shape == (total, *field.shape), f"field {name!r} does not fit")
        else:
            spans = as_table(columns.get(f"spans:{name}", np.int64, 2), FILE_SPAN, name)
            blob, numbers = columns.get(f"bytes:{name}", np.uint8), as_matrix(spans)
            inside = len(spans) == len(lengths) and ((numbers >= -1) & (numbers <= len(blob))).all()
            check(
                inside and (spans["start"] + spans["size"] <= len(blob)).all(), f"field {name!r} does not fit"
            )
            files[name] = spans, blob
    return CompactBatches(
        shape=shape,
        steps=steps,
        pack_offsets=pack_offsets,
        lengths=lengths,
        skipped=skipped,
        tokens=tokens,
        mask=mask,
        per_token=per_token,
        files=files,
        epochs=epochs,
        totals=totals,
        branches=branches,
        provenance=provenance,
        end=Cursor(*meta.end),
        dropped=meta.dropped,
        damage=meta.damage,
        notes=meta.notes,
    )
