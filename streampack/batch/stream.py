"""Packing any iterable of samples, with no shards and no plan."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError
from streampack.base.npy import read_array
from streampack.base.randomness import derive_key
from streampack.base.tables import make_table
from streampack.batch.collate import DeferredBatch
from streampack.batch.packed import PackedBatch
from streampack.config.explain import KEYS
from streampack.config.load import ConfigLike, build_config
from streampack.config.prepare import as_names
from streampack.config.schema import Config
from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.feed.compact import STEP, BatchShape, CompactBatches
from streampack.feed.decode import field_name
from streampack.feed.schedule import micro_batch_spec
from streampack.microbatch.allocate import count_micro_batches
from streampack.packing.buffer import pack_incrementally
from streampack.packing.pack import round_up
from streampack.plan.packs import PIECE, slots_of
from streampack.plan.pieces import OverlongCounts, cut_overlong, refuse_overlong
from streampack.plan.plan import packer_arguments
from streampack.plan.stream import Cursor
from streampack.sample.fields import Field
from streampack.sample.reader import RecordReader
from streampack.sample.record import KEY, ROUTINE_NOTES, Sample, sample_keys
from streampack.sample.tokens import loss_edges, token_names
from streampack.sources.target import join_files

_TOKEN_FILES = token_names({})
_SETTINGS = {key.rpartition(".")[2]: key for key in KEYS if key.startswith(("packing.", "mb_spec"))}
_SETTINGS |= {"batch_size": "loader.batch_size", "seed": "data.seed"}


class _Keyed(NamedTuple):
    key: str
    sample: Sample


def _decoded(record: Any) -> Any:
    """The record with webdataset's .npy files, decoded or not, under the names of their fields."""
    if not isinstance(record, Mapping):
        return record
    named = {}
    for name, value in record.items():
        is_stored = name.endswith(".npy") and isinstance(value, bytes)
        named[name.removesuffix(".npy")] = read_array(value) if is_stored else value
    return named


def _own_copy(sample: Sample) -> Sample:
    """The source may fill the same arrays again while the sample waits in the buffer."""
    mask = np.ones(len(sample.ids), np.uint8) if sample.mask is None else sample.mask.astype(np.uint8)
    fields = {name: value for name, value in sample.fields.items() if name not in _TOKEN_FILES}
    fields |= {name: sample.fields[name].copy() for name in sample.per_token}
    return Sample(sample.ids.astype(np.int32), mask, fields, sample.per_token)


class StreamBatches(Iterator[PackedBatch]):
    """The batches of `pack_stream`. `overlong` counts what has become of over-long samples so far."""

    def __init__(self, records: Iterable[Mapping[str, Any]], config: Config, reader: RecordReader) -> None:
        self.overlong = OverlongCounts()
        self._config, self._reader, self._spec = config, reader, micro_batch_spec(config)
        multiple = self._multiple = config.packing.make_sequence_length_divisible_by
        self._packs = pack_incrementally(
            self._pieces(self._samples(records)),
            lambda keyed: round_up(len(keyed.sample.ids), multiple),
            seed=derive_key(config.data.seed, "packer"),
            **packer_arguments(config),
        )

    def _samples(self, records: Iterable[Mapping[str, Any]]) -> Iterator[_Keyed]:
        told = set(ROUTINE_NOTES)
        for number, record in enumerate(records):
            key, notes = str(record.get(KEY, number) if isinstance(record, Mapping) else number), set[str]()
            try:
                samples = self._reader.read(_decoded(record), notes)
            except FormatError as error:
                raise InputError(f"Sample {key!r} cannot be packed: {error}.") from None
            self._reader.accept(samples)
            for note in sorted(notes - told):
                warnings.warn(f"In sample {key!r}, {note}.", stacklevel=2)
            told |= notes
            yield from map(_Keyed, sample_keys(key, len(samples)), [_own_copy(sample) for sample in samples])
        for remark in self._reader.remarks():
            warnings.warn(f"In pack_stream, {remark}.", stacklevel=2)

    def _pieces(self, samples: Iterator[_Keyed]) -> Iterator[_Keyed]:
        width, policy = self._config.packing.max_input_seq_length, self._config.packing.overlong
        for key, sample in samples:
            if len(sample.ids) <= width:
                yield _Keyed(key, sample)
                continue
            if policy == "error":
                raise refuse_overlong(self._config, f"Sample {key!r}, of {len(sample.ids)} tokens, is")
            edges, whole = loss_edges(np.asarray(sample.mask)), make_table(PIECE, 1, length=len(sample.ids))
            pieces, counts = cut_overlong(whole, (np.array([0, len(edges)]), edges), width, policy)
            self.overlong += counts
            for start, length in pieces[["start", "length"]].tolist():
                yield _Keyed(key, sample.cut(slice(start, start + length)))
        if self.overlong.lost_tokens:
            warnings.warn(f"pack_stream met over-long samples: {self.overlong}", stacklevel=2)

    def __next__(self) -> PackedBatch:
        packs = list(itertools.islice(self._packs, self._config.loader.batch_size or 1))
        if not packs:
            raise StopIteration
        keys, samples = zip(*itertools.chain(*packs), strict=True)
        packing, fields = self._config.packing, dict(self._reader.fields)
        lengths = np.array([len(sample.ids) for sample in samples], np.int32)
        losses = sum(int(np.count_nonzero(sample.mask[1:])) for sample in samples)
        slots = slots_of(lengths, self._multiple)
        count = count_micro_batches(slots, np.array([0, len(samples)]), self._spec)[0]
        shape = BatchShape(
            width=packing.max_input_seq_length,
            multiple=self._multiple,
            batch_size=len(packs),
            pad_token_id=packing.pad_token_id or 0,
            fields=fields,
        )
        batches = CompactBatches(
            shape=shape,
            steps=make_table(STEP, 1, global_loss_tokens=losses, micro_batches=count),
            pack_offsets=offsets_of(np.array([len(pack) for pack in packs])),
            lengths=lengths,
            skipped=np.zeros(len(samples), np.bool_),
            tokens=np.concatenate([sample.ids for sample in samples]),
            mask=np.concatenate([sample.mask for sample in samples]),
            per_token={name: _joined(samples, name, field) for name, field in fields.items()},
            files={KEY: join_files([key.encode(errors="surrogateescape") for key in keys])},
            end=Cursor(0, 0),
            values=[
                {field_name(name): value for name, value in sample.fields.items() if name not in fields}
                for sample in samples
            ],
        )
        return DeferredBatch(batches, self._spec)


def _joined(samples: Iterable[Sample], name: str, field: Field) -> np.ndarray:
    """A per-token field of all the samples. The reader has seen that its type holds every value."""
    arrays = [
        sample.fields[name]
        if name in sample.per_token
        else np.full((len(sample.ids), *field.shape), field.pad)
        for sample in samples
    ]
    return np.concatenate(arrays, dtype=field.dtype, casting="unsafe")


def pack_stream(
    samples: Iterable[Mapping[str, Any]],
    config: ConfigLike | int | None = None,
    *,
    per_sample: Iterable[str] = (),
    per_token: Iterable[str] = (),
    **settings: Any,
) -> StreamBatches:
    """Pack dicts with `input_ids`, as they come, into `PackedBatch`es. It has no length and no state.

    The last batch may have fewer packs, and `global_loss_tokens` counts this process alone.

    Args:
        samples: Named as `ShardWriter` takes them or as webdataset yields them, decoded or not.
        config: The pack width, or a config, of which `data.sources` is not needed.
        per_sample: Fields that are not per-token, even if the first sample's is as long as its tokens.
        per_token: Fields that are per-token, even where a record lacks them or they cover only the response.
        settings: Keys of `packing` and `mb_spec`, `batch_size` and `seed`, without their section.
    """
    if isinstance(config, int):
        config, settings = None, {"max_input_seq_length": config} | settings
    for name in settings:
        if name not in _SETTINGS:
            raise ConfigError(f"pack_stream has no setting {name!r}.{did_you_mean(name, _SETTINGS)}")
    changes = {_SETTINGS[name]: value for name, value in settings.items()}
    reader = RecordReader(as_names(per_token), as_names(per_sample))
    return StreamBatches(samples, build_config({} if config is None else config, changes=changes), reader)
