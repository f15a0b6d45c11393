"""A raw source that is tokenised as it is read.

In the catalog, each unit is a shard that stands in for the one that it will become, and that says the same
whatever the cache holds. `plan/waves.py` opens the real shards, a few at a time.

The first records of a few files are checked at the start, and the source's size is estimated from them. That
estimate decides only how long an epoch with weights is, how evenly sources without weights are mixed, and the
fraction in `stats.consumed`. `stats.overlong` counts what has been planned so far. In a file of lines, the
number in a sample's key counts on from its unit's first byte.
"""

import dataclasses
import json
import os
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.catalog.lazy_units import NoTotalsError
from streampack.catalog.unit_cache import Unit, UnitCache
from streampack.catalog.units import NOT_LAZY, SMALL_BYTES, RawFile
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, Option, warn
from streampack.formats.columns import Column, absent_column
from streampack.formats.manifest import Manifest, ShardSummary, merge_kinds
from streampack.formats.names import record_format
from streampack.formats.samples.fields import merge_fields
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import OpenedPath, Wanted
from streampack.formats.tar.numbered import NumberedShard, NumberingReader, shards_in
from streampack.formats.target import Target
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, redact
from streampack.write.publish import check_columns
from streampack.write.rejects import REJECTS_NAME, first_reject
from streampack.write.runner import bad_record
from streampack.write.summary import Tally

_SAMPLED_FILES = 4
_KEPT_UNITS = 1024
_UNKNOWN = 2**31 - 1


class LazySource:
    """The `LazyUnits` of some files. What the first records of a few files show holds for all.

    `opaque_shapes` are the registered shapes whose code does not tell what they return.
    """

    def __init__(
        self,
        name: str,
        files: Sequence[RawFile],
        options: PrepareConfig,
        cache: UnitCache,
        storage: Storage,
        recipe: str,
        opaque_shapes: Collection[str],
    ) -> None:
        self.name, self.cache, self.storage = name, cache, storage
        self.recipe = recipe
        self._skips, self._opaque_shapes = options.on_error == "skip", opaque_shapes
        spans = [file.spans(options) for file in files]
        self.units = [Unit(file, span) for file, own in zip(files, spans, strict=True) for span in own]
        self.file_of = np.repeat(np.arange(len(files)), list(map(len, spans)))
        self.sizes = np.array([span.stop - span.start for _, span in self.units], np.int64)
        self.is_small_head = np.array([not span.start and span.stop <= SMALL_BYTES for _, span in self.units])
        self.is_sequential = np.array([file.is_compressed for file in files])[self.file_of]
        self.rejected: dict[int, int] = {}
        self._opened: dict[int, list[NumberedShard]] = {}
        self._take_sample(options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    def _take_sample(self, options: PrepareConfig) -> None:
        heads = np.flatnonzero(np.diff(self.file_of, prepend=-1))
        heads = heads[self.is_small_head[heads]] if self.is_small_head.any() else heads[:1]
        count = min(len(heads), _SAMPLED_FILES)
        self.sample = heads[np.arange(count) * (len(heads) - 1) // max(count - 1, 1)].tolist()
        self.start(self.sample)
        manifests = {number: self._manifest(number) for number in self.sample}
        # A file of a few long records may have none in its first unit.
        later = (number for number in range(len(self.units)) if number not in manifests)
        while not any(each.samples for each in manifests.values()):
            if (
                rejected := next((at for at, each in manifests.items() if each.info["rejected"]), None)
            ) is not None:
                raise InputError(
                    "All sampled records were rejected; the first at " + self._first_reject(rejected)
                )
            if (number := next(later, None)) is None:
                raise InputError(f"There is no record in {self.name}.")
            manifests[number] = self._manifest(number)
        self.sample, tally = list(manifests), Tally()
        named = [(self.units[number].file.input.name, each) for number, each in manifests.items()]
        self.fields = merge_fields((name, each.fields) for name, each in named)
        self.columns = merge_kinds({name: each.columns for name, each in named if each.columns})
        for each in manifests.values():
            tally.add(each.info)
        check_columns(options.index_columns, self.columns, tally.as_info())
        infos = [each.tokenizer for each in manifests.values() if each.tokenizer]
        self.tokenizer = max(infos, key=lambda info: bool(info.chat_templates), default=None)
        self.vocab_size = options.vocab_size or (self.tokenizer and self.tokenizer.vocab_size)
        self.has_loss = options.train_on != "none"

    def start(self, numbers: Sequence[int], later: Sequence[int] = ()) -> None:
        self.cache.start(self._unopened(numbers), self._unopened(later))

    def _unopened(self, numbers: Sequence[int]) -> list[Unit]:
        return [self.units[number] for number in numbers if not self.is_open(number)]

    def stop(self) -> None:
        self.cache.stop()

    def fill(self, processes: int, ray_address: str | None) -> None:
        self.cache.fill(self.units, processes, ray_address)

    def is_open(self, number: int) -> bool:
        return number in self._opened

    def _first_reject(self, number: int) -> str:
        url = os.path.join(self.cache.folder_of(self.units[number]), REJECTS_NAME)
        return first_reject([url], self.storage) or ""

    def _manifest(self, number: int) -> Manifest:
        unit = self.units[number]
        manifest, name = self.cache.manifest_of(unit), unit.file.input.name
        if manifest.info["rejected"] and not self._skips:  # it was written by a run that skips
            raise bad_record(*self._first_reject(number).split(": ", 1))
        if any(shard.sequences for shard in manifest.shards):
            raise ConfigError(f"{name} holds groups, such as pairs or the turns of chats. " + NOT_LAZY)
        if len(manifest.shards) > 1:
            raise ConfigError(f"{name} has too many records, in a format that cannot be cut. " + NOT_LAZY)
        if shape := next((each for each in self._opaque_shapes if each in manifest.info["shapes"]), None):
            raise ConfigError(
                f"The shape {shape!r}, which reads {name}, uses more than its own code, such as a file, an "
                "object or a library. So only running it over all records tells what they give. " + NOT_LAZY
            )
        return manifest

    def shards_of(self, number: int) -> list[NumberedShard]:
        if (shards := self._opened.get(number)) is None:
            manifest, unit = self._manifest(number), self.units[number]
            self._check_like_the_sample(manifest, unit.file.input.name)
            first_byte = (
                0
                if record_format(unit.file.input.url) == "parquet"
                else unit.span.text(is_compressed=unit.file.is_compressed).start
            )
            shards = [
                dataclasses.replace(shard, kinds=self.columns, first_byte=first_byte)
                for shard in shards_in(
                    self.cache.folder_of(unit), manifest, int(self.file_of[number]) + 1, self.storage
                )
            ]
            self._opened = {} if len(self._opened) >= _KEPT_UNITS else self._opened
            self._opened[number] = shards
            if manifest.info["rejected"]:
                self.rejected[number] = manifest.info["rejected"]
        return shards

    def warn_of_rejects(self, number: int) -> None:
        folder = self.cache.folder_of(self.units[number])
        warn(
            f"Records of {self.name} are set aside, in files such as {os.path.join(folder, REJECTS_NAME)}, "
            "and `stats.rejected_records` counts them. The first is at " + self._first_reject(number),
            stacklevel=2,
        )

    def _check_like_the_sample(self, manifest: Manifest, name: str) -> None:
        sampled = "the records that were sampled at the start"
        merge_kinds({sampled: self.columns, name: manifest.columns})
        fields = merge_fields([(sampled, self.fields), (name, manifest.fields)])
        added = [file for file, field in fields.items() if self.fields.get(file) != field]
        if added := added + [column for column in manifest.columns if column not in self.columns]:
            raise ConfigError(
                f"{name} has {added[0]!r}, which {sampled} lack or hold in a narrower type. Leave it out, as "
                "with " + Option("prepare.ignore", ["id"], is_example=True) + f", or else: {NOT_LAZY}"
            )

    def as_path(self, shards: list[Any]) -> OpenedPath:
        tokenizers = {self.name: self.tokenizer} if self.tokenizer else {}
        return OpenedPath(
            shards, {self.name: self.fields}, tokenizers, token_names=token_names({}), has_unknown_ids=True
        )

    def stand_ins(self) -> list["StandIn"]:
        """Their summaries hold a guess of their tokens, which only sizes the work. They have no samples."""
        shards: list[StandIn] = []
        for number, (file, span) in enumerate(self.units):
            if not span.start:
                count = int(np.searchsorted(self.file_of, self.file_of[number], "right")) - number
                identity = json.dumps([file.digest, self.tokenizer and self.tokenizer.fingerprint])
                tokens = file.size // count // 4 + 1
                summary = ShardSummary.model_construct(
                    size=4 * tokens,
                    digest=xxh3_128_hexdigest(identity.encode()),
                    samples=0,
                    tokens=tokens,
                    loss_tokens=tokens * self.has_loss,
                    max_length=0,
                    max_token_id=self.vocab_size - 1 if self.vocab_size else _UNKNOWN,
                    untokenized=0,
                )
                name = redact(absolute(file.input.url))
            shards.append(StandIn(self, number, f"{name}@{span.start}", summary))
        return shards


@dataclasses.dataclass(slots=True, eq=False)
class StandIn:
    """The shard protocol over a unit. It gives samples to a reader, and refuses to describe them."""

    source: LazySource
    number: int
    name: str
    summary: ShardSummary

    excluded = ()
    is_remote = is_solid = False

    @property
    def url(self) -> str:
        return self.name

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self.source.columns)

    def column_digest(self, name: str) -> str:
        return ""

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        return {name: absent_column(self.source.columns[name], 0) for name in names}

    def check_tokens(self) -> None:
        """The writer gives every sample some."""

    def warm(self, *, columns: bool = False) -> None:
        """It is never remote."""

    def keys(self, samples: np.ndarray) -> list[str]:
        raise NoTotalsError.of("Looking for a key, unlike a sample id,", [self.source.name])

    def _refuse(self, *_: object) -> NoReturn:
        raise NoTotalsError.of("This", [self.source.name])

    lengths = loss_edges = sequences = spans = content_digests = origin = _refuse
    content_key = property(_refuse)

    def new_reader(self, *, salvage: bool) -> "_UnitReader":
        return _UnitReader(self.source.storage, salvage=salvage)


class _UnitReader(NumberingReader):
    def start_task(self, coming: Sequence[Wanted]) -> None:
        super().start_task(_of_real_shards(coming))

    def read_all(self, all_wanted: Sequence[Wanted], target: Target) -> None:
        super().read_all(_of_real_shards(all_wanted), target)


def _of_real_shards(all_wanted: Sequence[Wanted]) -> list[Wanted]:
    return [each._replace(shard=each.shard.source.shards_of(each.shard.number)[0]) for each in all_wanted]
