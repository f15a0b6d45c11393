"""Packing any iterable of samples, with no shards and no plan."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from streampack.base.arrays import make_table
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.base.randomness import derive_key
from streampack.batch.collate import KeyedSample, assemble
from streampack.batch.compact import BatchShape
from streampack.batch.form import InputForm
from streampack.batch.packed import PackedBatch
from streampack.config.explain import KEYS
from streampack.config.load import ConfigLike, build_config
from streampack.config.prepare import as_names
from streampack.config.schema import WRAPPED, Config
from streampack.errors import ConfigError, InputError, did_you_mean, spell, warn
from streampack.formats.samples.group import is_group
from streampack.formats.samples.media_fields import refuse_unread_media
from streampack.formats.samples.reader import RecordReader
from streampack.formats.samples.record import KEY, ROUTINE_NOTES, Sample, sample_keys
from streampack.formats.samples.tokens import loss_edges, token_names
from streampack.loader.feed.schedule import micro_batch_spec
from streampack.media.kinds import refuse_payloads
from streampack.models.probe import ProbeResult, RowSizes, probe
from streampack.packing.pack import pack_incrementally, round_up
from streampack.plan.overlong import OverlongCounts, cut_overlong, refuse_overlong
from streampack.plan.packs import PIECE
from streampack.plan.segment_packing import packer_arguments, sized_for

_TOKEN_FILES = token_names({})
_SETTINGS = {key.rpartition(".")[2]: key for key in KEYS if key.startswith(("packing.", "mb_spec"))}
_SETTINGS |= {"batch_size": "loader.batch_size", "loss_mean": "loader.loss_mean", "seed": "data.seed"}

_SHORT_SAMPLE = 32  # an `auto` buffer cannot look at lengths that are still to come


def _decoded(record: Any) -> Any:
    """The record with webdataset's .npy files, decoded or not, under the names of their fields."""
    if not isinstance(record, Mapping):
        return record
    named = {}
    for name, value in record.items():
        is_stored = name.endswith(".npy") and isinstance(value, bytes)
        named[name.removesuffix(".npy")] = read_array(value) if is_stored else value
    return named


def _copied(sample: Sample) -> Sample:
    """A copy, since the source may fill the same arrays again while the sample waits in the buffer."""
    mask = np.ones(len(sample.ids), np.uint8) if sample.mask is None else sample.mask.astype(np.uint8)
    fields = {name: value for name, value in sample.fields.items() if name not in _TOKEN_FILES}
    fields |= {name: sample.fields[name].copy() for name in sample.per_token}
    return Sample(sample.ids.astype(np.int32), mask, fields, sample.per_token)


class StreamBatches(Iterator[PackedBatch]):
    """The batches of `pack_stream`. `overlong` counts what has become of over-long samples so far."""

    def __init__(
        self,
        records: Iterable[Mapping[str, Any]],
        config: Config,
        reader: RecordReader,
        probed: ProbeResult | None,
    ) -> None:
        self.overlong = OverlongCounts()
        self.input_form = probed.form if probed else InputForm()
        self._probed = probed
        self._config, self._reader, self._spec = config, reader, micro_batch_spec(config)
        multiple = self._multiple = config.packing.make_sequence_length_divisible_by
        self._packs = pack_incrementally(
            map(self._fitting_the_model, self._pieces(self._samples(records))),
            lambda keyed: round_up(len(keyed.sample.ids), multiple),
            seed=derive_key(config.data.seed, "packer"),
            **sized_for(packer_arguments(config), np.array([_SHORT_SAMPLE])),
        )

    def _samples(self, records: Iterable[Mapping[str, Any]]) -> Iterator[KeyedSample]:
        told = set(ROUTINE_NOTES)
        for number, record in enumerate(records):
            key, notes = str(record.get(KEY, number) if isinstance(record, Mapping) else number), set[str]()
            try:
                check(not is_group(record), "it is a group; write it to shards, or use pack_batch")
                refuse_payloads(record if isinstance(record, Mapping) else ())
                samples = self._reader.read(_decoded(record), notes)
                refuse_unread_media(samples[0].fields, self._reader.named)
            except FormatError as error:
                raise InputError(
                    spell(f"Sample {key!r} cannot be packed: " + str(error) + ".", "python")
                ) from None
            self._reader.accept(samples)
            for note in sorted(notes - told):
                warn(spell(f"In sample {key!r}, " + note + ".", "python"), stacklevel=2)
            told |= notes
            yield from map(
                KeyedSample, sample_keys(key, len(samples)), [_copied(sample) for sample in samples]
            )
        for remark in self._reader.remarks():
            warn(spell("In pack_stream, " + remark + ".", "python"), stacklevel=2)

    def _pieces(self, samples: Iterator[KeyedSample]) -> Iterator[KeyedSample]:
        width, policy = self._config.packing.longest_sample, self._config.packing.overlong
        for key, sample in samples:
            if len(sample.ids) <= width:
                yield KeyedSample(key, sample)
                continue
            if policy == "error":
                raise refuse_overlong(self._config, f"Sample {key!r}, of {len(sample.ids)} tokens, is")
            edges, whole = loss_edges(np.asarray(sample.mask)), make_table(PIECE, 1, length=len(sample.ids))
            pieces, counts = cut_overlong(
                whole, (np.array([0, len(edges)]), edges), width, policy, self._config.packing.overlap
            )
            self.overlong += counts
            for start, length in pieces[["start", "length"]].tolist():
                yield KeyedSample(key, sample.cut(slice(start, start + length)))
        if self.overlong.lost_tokens:
            warn(f"pack_stream met over-long samples: {self.overlong}", stacklevel=2)

    def _fitting_the_model(self, piece: KeyedSample) -> KeyedSample:
        if self._probed:
            owner, ids = f"Sample {piece.key!r}", piece.sample.ids
            self._probed.check_token_id(int(ids.max(initial=0)), owner)
            self._probed.check_length(round_up(len(ids), self._multiple), owner)
        return piece

    def __next__(self) -> PackedBatch:
        packs = list(itertools.islice(self._packs, self._config.loader.batch_size or 1))
        if not packs:
            raise StopIteration
        if self._spec.static:
            packs += [[]] * ((self._config.loader.batch_size or 1) - len(packs))
        packing = self._config.packing
        shape = BatchShape(
            max_samples=packing.max_sequences_per_bin,
            width=packing.max_input_seq_length,
            multiple=self._multiple,
            batch_size=len(packs),
            pad_token_id=packing.pad_token_id or 0,
            fields=dict(self._reader.fields),
            loss_mean=self._config.loader.loss_mean,
        )
        return assemble(packs, shape, self._spec, self.input_form)


def pack_stream(
    samples: Iterable[Mapping[str, Any]],
    config: ConfigLike | int | None = None,
    *,
    per_sample: Iterable[str] = (),
    per_token: Iterable[str] = (),
    model: Any = None,
    **settings: Any,
) -> StreamBatches:
    """Pack dicts with `input_ids`, as they come, into `PackedBatch`es. It has no length and no state.

    The last batch may have fewer packs, and `global_loss_tokens` counts this process alone.

    Args:
        samples: Named as `ShardWriter` takes them or as webdataset yields them, decoded or not.
        config: The pack width, or a config, of which `data.sources` is not needed.
        per_sample: Fields that are not per-token, even if the first sample's is as long as its tokens.
        per_token: Fields that are per-token, even where a record lacks them or they cover only the response.
        model: It is probed once, in this process alone, and fed in a form that keeps its samples apart.
        settings: Keys of `packing` and `mb_spec`, `batch_size`, `loss_mean` and `seed`, without a section.
    """
    if isinstance(config, int):
        config, settings = None, {"max_input_seq_length": config} | settings
    for name in settings:
        if name not in _SETTINGS:
            raise ConfigError(f"pack_stream has no setting {name!r}.{did_you_mean(name, _SETTINGS)}")
    changes = {_SETTINGS[name]: value for name, value in settings.items()}
    reader = RecordReader(as_names(per_token), as_names(per_sample))
    whole, probed = build_config({} if config is None else config, changes=changes), None
    if whole.packing.algorithm == WRAPPED:
        raise ConfigError("pack_stream packs whole samples. For wrapped, use PackedLoader or pack_dataset.")
    if whole.packing.share_prefix:
        raise ConfigError("pack_stream takes no groups, so it has no prefixes to share. Use pack_batch.")
    if whole.data.loss_weights:
        raise ConfigError(
            "pack_stream reads no data.sources, so it cannot apply their loss_weight. Put it on the samples."
        )
    if whole.loader.global_batch_size:
        warn(
            "pack_stream knows no ranks, so loader.global_batch_size has no effect, and each batch has one "
            "pack. Set loader.batch_size in its place.",
            stacklevel=2,
        )
    if model is not None:
        probed = probe(model, RowSizes.of(whole, whole.loader.batch_size or 1))
        probed.check_pad(whole.packing.pad_token_id or 0)
    return StreamBatches(samples, whole, reader, probed)
