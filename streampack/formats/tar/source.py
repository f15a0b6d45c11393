"""WebDataset tar files as a source: ours, other programs', and folders that Energon prepared."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampack.base.waiting import in_threads
from streampack.config.schema import DataConfig, SourceConfig
from streampack.errors import Option, ShardError, warn
from streampack.formats.columns import Column, absent_column
from streampack.formats.keys import describe_source
from streampack.formats.listing import Kind, Listing, ShardLocation
from streampack.formats.manifest import MANIFEST_NAME, ColumnKind, Manifest, ShardSummary
from streampack.formats.samples.fields import Field
from streampack.formats.samples.record import record_key
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import InputTotals, OpenedPath
from streampack.formats.tar.folder import IndexedShard, open_index, open_sidecar
from streampack.formats.tar.index import IndexFile, IndexHeader
from streampack.formats.tar.index_columns import from_index
from streampack.formats.tar.sample_reader import TarReader
from streampack.media.kind import MediaKind
from streampack.media.kinds import plurals
from streampack.storage.files import Storage
from streampack.storage.urls import is_local

_INDEXING_THREADS = 8


@dataclasses.dataclass(frozen=True, slots=True)
class TarShard:
    """The shard protocol over a tar file and its index."""

    file: IndexedShard
    url: str  # with links followed
    storage: Storage
    info: Mapping[str, Any]  # what its writer noted in the manifest
    excluded: tuple[int, ...] = ()
    kinds: Mapping[str, ColumnKind] = dataclasses.field(default_factory=dict)  # of its dataset's columns

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def summary(self) -> ShardSummary:
        return self.file.entry

    @property
    def is_remote(self) -> bool:
        return not is_local(self.url)

    @property
    def is_solid(self) -> bool:
        """By name, which is enough to choose an order and how far to read ahead."""
        return not self.file.url.endswith(".tar") and self.summary.frames is None

    def check_tokens(self) -> None:
        if self.summary.untokenized > len(self.excluded):
            with open_index(self.file, self.storage) as index:
                names = ", ".join(index.header.names[:8])
            raise ShardError(
                f"Shard {self.name} has {self.summary.untokenized} samples without token ids; its files "
                f"end in {names}. Name the one with ids, as in "
                + Option("data.fields", {"input_ids": "tokens.npy"}, is_example=True)
                + ", or tokenise the shards: with a prepare section in the config, or with "
                "`streampack write`."
            )

    def warm(self, *, columns: bool = False) -> None:
        if self.summary.sequences or self.summary.kinds or (columns and not self.file.sidecar_url):
            with open_index(self.file, self.storage):
                pass
        else:
            self.lengths()
        if columns and self.file.sidecar_url:
            with open_sidecar(self.file, self.storage):
                pass

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        return from_index(self.file, self.storage, IndexFile.lengths)

    def lengths_between(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        lengths, losses = self.lengths()
        return lengths[first:end].copy(), losses[first:end].copy()

    @property
    def has_masks(self) -> bool:
        """Only its index would tell."""
        return True

    def loss_edges(self) -> tuple[np.ndarray, np.ndarray]:
        return from_index(self.file, self.storage, IndexFile.mask_edges)

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        with open_index(self.file, self.storage) as index:
            return index.sequences()

    def spans(self, kind: MediaKind) -> tuple[np.ndarray, np.ndarray]:
        with open_index(self.file, self.storage) as index:
            return index.spans(kind)

    @property
    def _stored_columns(self) -> Mapping[str, str]:
        return self.file.entry.sidecar.columns if self.file.entry.sidecar else {}

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self.kinds)

    def column_digest(self, name: str) -> str:
        return self._stored_columns.get(name, "")

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        if unknown := [name for name in names if name not in self.kinds]:
            raise ShardError(
                f"Shard {self.name} has no column {unknown[0]!r}; it has {', '.join(self.kinds) or 'none'}. "
                "Add it with `streampack index --column`."
            )
        read = {}
        if stored := [name for name in names if name in self._stored_columns]:
            with open_sidecar(self.file, self.storage) as sidecar:
                read = {name: sidecar.column(name) for name in stored}
        samples = self.summary.samples
        return {name: read.get(name) or absent_column(self.kinds[name], samples) for name in names}

    @property
    def content_key(self) -> str:
        return f"{self.file.entry.digest} {self.file.entry.index_digest}"

    def content_digests(self) -> np.ndarray:
        """Shards that came without digests have the checksums of their samples' bytes in their place."""
        if self.file.sidecar_url:
            with open_sidecar(self.file, self.storage) as sidecar:
                if (digests := sidecar.content()) is not None:
                    return digests
        with open_index(self.file, self.storage) as index:
            return index.per_sample("checksums", np.uint64)

    def keys(self, samples: np.ndarray) -> list[str]:
        with open_index(self.file, self.storage) as index:
            offsets, data = index.keys()
        raw = data.tobytes()
        spans = zip(offsets[samples].tolist(), offsets[samples + 1].tolist(), strict=True)
        return [raw[start:end].decode(errors="surrogateescape") for start, end in spans]

    def origin(self, key: str) -> str | None:
        return describe_source(key, self.info)

    def new_reader(self, *, salvage: bool) -> TarReader:
        return TarReader(self.storage, salvage=salvage)

    def without(self, keys: frozenset[str]) -> "TarShard":
        """Return the shard with the samples of these keys left out."""
        if not keys:
            return self
        unwanted = {key.removeprefix("./") for key in keys}
        shard_keys = self.keys(np.arange(self.summary.samples))
        excluded = [at for at, key in enumerate(shard_keys) if key in unwanted or record_key(key) in unwanted]
        return dataclasses.replace(self, excluded=tuple(excluded))


class WebDatasetFormat:
    """A shard that no manifest lists is indexed as it is opened, unless it has an index."""

    source_keys: tuple[str, ...] = ()

    def __init__(self, data: DataConfig, storage: Storage) -> None:
        self._storage = storage
        self._field_map = {str(role): name for role, name in data.fields.items()}

    def accepts(self, listing: Listing) -> bool:
        return listing.kind is Kind.SHARDS

    def open(self, source: SourceConfig, listings: Sequence[Listing]) -> OpenedPath:
        locations = [shard for listing in listings for shard in listing.shards]
        for listing in listings:
            for note in listing.notes():
                warn(f"{note}.", stacklevel=2)
        opened = OpenedPath([], token_names=token_names(self._field_map))
        for folder, count in Counter(location.folder for location in locations).items():
            if folder.manifest:
                if count == len(folder.manifest.shards):
                    opened.inputs += _input_totals(folder.manifest)
                opened.token_names |= token_names(folder.manifest.field_map)
                if folder.manifest.tokenizer:
                    opened.tokenizers[folder.name] = folder.manifest.tokenizer
        for location, (file, header) in zip(locations, _open_shards(locations), strict=True):
            manifest = location.folder.manifest
            if media := file.entry.kinds:
                if not (manifest and manifest.processor):
                    raise ShardError(
                        f"Shard {file.name} holds {plurals(media)}, but no {MANIFEST_NAME} beside it names "
                        "their processor. Restore the one that was written with it, or write the data again."
                    )
                opened.processors[location.folder.name] = manifest.processor
            if header:
                opened.fields[file.name] = _with_pads(header.fields, manifest.fields if manifest else {})
                for note in header.notes:
                    warn(f"In {location.folder.name}, {note}.", stacklevel=2)
            elif manifest:
                opened.fields[location.folder.name] = manifest.fields
            info, kinds = (manifest.info, manifest.columns) if manifest else ({}, {})
            shard = TarShard(file, location.identity, self._storage, info, kinds=kinds)
            opened.shards.append(shard.without(location.excluded_keys))
        return opened


def _with_pads(fields: dict[str, Field], declared: Mapping[str, Field]) -> dict[str, Field]:
    """An index that an earlier release made for `data.fields` lacks the manifest's pad values."""
    pads = {name: field.pad for name, field in declared.items() if field.kind == "token"}
    return {
        name: field.model_copy(update={"pad": pads[name]})
        if name in pads and field.kind == "token"
        else field
        for name, field in fields.items()
    }


def _input_totals(manifest: Manifest) -> list[InputTotals]:
    """Return each input's counts; none if the writer kept none, or shards have come or gone since."""
    try:
        counted, names = manifest.info["by_input"], manifest.info["inputs"]
        totals = [
            InputTotals(str(name or f"input {at}"), *map(int, counted.get(str(at), (0, 0, 0))))
            for at, name in enumerate(names, 1)
        ]
    except (KeyError, TypeError, ValueError, AttributeError):
        return []
    return totals if sum(each.tokens for each in totals) == manifest.tokens else []


def _open_shards(locations: list[ShardLocation]) -> list[tuple[IndexedShard, IndexHeader | None]]:
    opened: dict[int, Any] = {
        at: (location.folder.listed(location.name), None)
        for at, location in enumerate(locations)
        if location.folder.is_settled(location.name)
    }
    if rest := [at for at in range(len(locations)) if at not in opened]:
        # Ranks that start together begin at different shards, and so share the indexing.
        first = os.getpid() % len(rest)
        rest = rest[first:] + rest[:first]
        indexed = in_threads(
            lambda at: locations[at].folder.open(locations[at].name), rest, _INDEXING_THREADS
        )
        opened.update(zip(rest, indexed, strict=True))
    return [opened[at] for at in range(len(locations))]
