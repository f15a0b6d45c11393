"""Packing any iterable of samples, with no shards and no plan."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.base.randomness import derive_key
from streampack.base.tables import make_table
from streampack.batch.collate import DeferredBatch
from streampack.batch.packed import PackedBatch
from streampack.config.explain import KEYS
from streampack.config.load import ConfigLike, build_config
from streampack.config.schema import Config
from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.feed.compact import KEY, STEP, BatchShape, CompactBatches, join_files
from streampack.feed.decode import field_name
from streampack.feed.schedule import micro_batch_spec
from streampack.microbatch.allocate import count_micro_batches
from streampack.packing.buffer import pack_incrementally
from streampack.plan.packs import PIECE, slots_of
from streampack.plan.pieces import OverlongCounts, cut_overlong, refuse_overlong
from streampack.plan.plan import packer_arguments
from streampack.plan.stream import Cursor
from streampack.sample.fields import Field
from streampack.sample.record import ids_and_mask, per_token_array, to_numpy
from streampack.sample.tokens import token_names

_NOT_FIELDS = token_names({}) | {KEY, "__url__", "__local_path__"}
_SETTINGS = {key.rpartition(".")[2]: key for key in KEYS if key.startswith(("packing.", "mb_spec"))}
_SETTINGS |= {"batch_size": "loader.batch_size", "seed": "data.seed"}


@dataclasses.dataclass(slots=True)
class _Sample:
    key: str
    ids: np.ndarray
    mask: np.ndarray
    per_token: dict[str, np.ndarray]
    values: dict[str, Any]

    def cut(self, start: int, length: int) -> "_Sample":
        span = slice(start, start + length)
        per_token = {name: rows[span] for name, rows in self.per_token.items()}
        return _Sample(self.key, self.ids[span], self.mask[span], per_token, self.values)


class StreamBatches(Iterator[PackedBatch]):
    """The batches of `pack_stream`. `overlong` counts what has become of over-long samples so far."""

    def __init__(
        self, samples: Iterable[Mapping[str, Any]], config: Config, per_sample: Iterable[str]
    ) -> None:
        self.overlong = OverlongCounts()
        self._config, self._per_sample = config, set(per_sample)
        self._spec = micro_batch_spec(config)
        self._fields: dict[str, Field] | None = None
        multiple = self._multiple = config.packing.make_sequence_length_divisible_by
        self._packs = pack_incrementally(
            self._pieces(samples),
            lambda sample: -(-len(sample.ids) // multiple) * multiple,
            seed=derive_key(config.data.seed, "packer"),
            **packer_arguments(config),
        )

    def _read(self, key: str, record: Mapping[str, Any]) -> _Sample:
        check(isinstance(record, Mapping), f"it is a {type(record).__name__}, not a dict with input_ids")
        named = {}
        for name, value in record.items():
            stored = name.endswith(".npy") and isinstance(value, bytes)
            named[name.removesuffix(".npy")] = read_array(value) if stored else to_numpy(value)
        ids, mask = ids_and_mask(named, None)
        per_token, values = {}, {}
        for name, value in named.items():
            if name not in _NOT_FIELDS:
                expected = name not in self._per_sample and (self._fields is None or name in self._fields)
                if expected and (rows := per_token_array(value, len(ids))) is not None:
                    per_token[name] = rows.copy()
                else:
                    values[field_name(name)] = value
        if self._fields is None:
            self._fields = {
                name: Field(kind="token", dtype=r.dtype.name, shape=r.shape[1:])
                for name, r in per_token.items()
            }
        for name, field in self._fields.items():
            rows = per_token.get(name)
            check(
                rows is not None
                and rows.shape[1:] == field.shape
                and np.can_cast(rows.dtype, np.dtype(field.dtype), "same_kind"),
                f"its {name!r} is not {field.describe()}, as the first sample's was. If it is no per-token "
                f"field, pass per_sample=[{name!r}]",
            )
        # Copies, since the source may fill the same arrays again while these wait in the buffer.
        mask = np.ones(len(ids), np.uint8) if mask is None else mask.astype(np.uint8)
        return _Sample(key, ids.astype(np.int32), mask, per_token, values)

    def _pieces(self, records: Iterable[Mapping[str, Any]]) -> Iterator[_Sample]:
        width, policy = self._config.packing.max_input_seq_length, self._config.packing.overlong
        for number, record in enumerate(records):
            key = str(record.get(KEY, number) if isinstance(record, Mapping) else number)
            try:
                sample = self._read(key, record)
            except FormatError as error:
                raise InputError(f"Sample {key!r} cannot be packed: {error}.") from None
            if len(sample.ids) <= width:
                yield sample
                continue
            if policy == "error":
                raise refuse_overlong(self._config, f"Sample {key!r}, of {len(sample.ids)} tokens, is")
            edges = np.flatnonzero(np.diff(sample.mask, prepend=0, append=0)).astype(np.int32)
            whole = make_table(PIECE, 1, length=len(sample.ids))
            pieces, counts = cut_overlong(whole, (np.array([0, len(edges)]), edges), width, policy)
            self.overlong += counts
            yield from (sample.cut(start, length) for start, length in pieces[["start", "length"]].tolist())
        if self.overlong.lost_tokens:
            warnings.warn(f"pack_stream met over-long samples: {self.overlong}", stacklevel=2)

    def __next__(self) -> PackedBatch:
        packs = list(itertools.islice(self._packs, self._config.loader.batch_size or 1))
        if not packs:
            raise StopIteration
        samples, packing, fields = list(itertools.chain(*packs)), self._config.packing, self._fields or {}
        lengths = np.array([len(sample.ids) for sample in samples], np.int32)
        losses = sum(int(np.count_nonzero(sample.mask[1:])) for sample in samples)
        count = count_micro_batches(
            slots_of(lengths, self._multiple), np.array([0, len(samples)]), self._spec
        )[0]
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
            per_token={
                name: np.concatenate([s.per_token[name] for s in samples], dtype=f.dtype)
                for name, f in fields.items()
            },
            files={KEY: join_files([sample.key.encode(errors="surrogateescape") for sample in samples])},
            end=Cursor(0, 0),
            values=[sample.values for sample in samples],
        )
        return DeferredBatch(batches, self._spec)


def pack_stream(
    samples: Iterable[Mapping[str, Any]],
    config: ConfigLike | int | None = None,
    *,
    per_sample: Iterable[str] = (),
    **settings: Any,
) -> StreamBatches:
    """Pack dicts with `input_ids`, as they come, into `PackedBatch`es. It has no length and no state.

    The last batch may have fewer packs, and `global_loss_tokens` counts this process alone.

    Args:
        samples: Named as `ShardWriter` takes them or as webdataset yields them, decoded or not.
        config: The pack width, or a config, of which `data.sources` is not needed.
        per_sample: Fields that are not per-token, even if the first sample's is as long as its tokens.
        settings: Keys of `packing` and `mb_spec`, `batch_size` and `seed`, without their section.
    """
    if isinstance(config, int):
        config, settings = None, {"max_input_seq_length": config} | settings
    for name in settings:
        if name not in _SETTINGS:
            raise ConfigError(f"pack_stream has no setting {name!r}.{did_you_mean(name, _SETTINGS)}")
    changes = {_SETTINGS[name]: value for name, value in settings.items()}
    return StreamBatches(samples, build_config({} if config is None else config, changes=changes), per_sample)
