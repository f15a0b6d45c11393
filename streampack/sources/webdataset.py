"""WebDataset tar files as a source: ours, other programs', and folders that Energon prepared."""

import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from streampack.config.schema import DataConfig
from streampack.errors import ShardError
from streampack.prepare.keys import describe_source
from streampack.sample.record import record_key
from streampack.sample.tokens import token_names
from streampack.shards import locate
from streampack.shards.energon import read_energon_split
from streampack.shards.folder import Folder, IndexedShard, open_index
from streampack.shards.index import IndexHeader
from streampack.shards.manifest import Manifest, ShardSummary
from streampack.shards.names import is_shard_name
from streampack.sources.shard import InputTotals, OpenedPath
from streampack.sources.tar_reader import TarReader
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, join, redact, split

_INDEXING_THREADS = 8


@dataclasses.dataclass(frozen=True, slots=True)
class TarShard:
    """The shard protocol over a tar file and its index."""

    file: IndexedShard
    storage: Storage
    info: Mapping[str, Any]  # what its writer noted in the manifest
    excluded: tuple[int, ...] = ()

    @property
    def url(self) -> str:
        return self.file.url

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
    def is_compressed(self) -> bool:
        """By name, which is enough to choose how far to read ahead."""
        return not self.url.endswith(".tar")

    def check_tokens(self) -> None:
        if self.summary.untokenized > len(self.excluded):
            with open_index(self.file, self.storage) as index:
                names = ", ".join(index.header.names[:8])
            raise ShardError(
                f"Shard {self.name} has {self.summary.untokenized} samples without token ids; its files "
                f"end in {names}. Name the one with ids in data.fields, as in {{input_ids: tokens.npy}}, "
                "or tokenise the shards: with a prepare section in the config, or with `streampack write`."
            )

    def warm(self) -> None:
        with open_index(self.file, self.storage):
            pass

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        with open_index(self.file, self.storage) as index:
            return index.lengths()

    def loss_edges(self) -> tuple[np.ndarray, np.ndarray]:
        with open_index(self.file, self.storage) as index:
            return index.mask_edges()

    def keys(self, samples: np.ndarray) -> list[str]:
        with open_index(self.file, self.storage) as index:
            offsets, data = index.keys()
        keys = (data[offsets[sample] : offsets[sample + 1]] for sample in samples.tolist())
        return [key.tobytes().decode(errors="surrogateescape") for key in keys]

    def origin(self, key: str) -> str | None:
        return describe_source(key, self.info)

    def new_reader(self, *, salvage: bool) -> TarReader:
        return TarReader(self.storage, salvage=salvage)

    def without(self, keys: set[str]) -> "TarShard":
        """The shard with the samples of these keys left out."""
        if not keys:
            return self
        unwanted = {key.removeprefix("./") for key in keys}
        own = self.keys(np.arange(self.summary.samples))
        excluded = [at for at, key in enumerate(own) if key in unwanted or record_key(key) in unwanted]
        return dataclasses.replace(self, excluded=tuple(excluded))


class _Place(NamedTuple):
    folder: Folder
    name: str
    excluded_keys: set[str]


class WebDatasetFormat:
    """A shard that no manifest lists is indexed as it is opened, unless it has an index."""

    def __init__(self, data: DataConfig, storage: Storage) -> None:
        self._storage, self._split = storage, data.split
        self._field_map = {str(role): name for role, name in data.fields.items()}
        self._folders: dict[str, Folder] = {}

    def open(self, path: str) -> OpenedPath:
        places = self._places(path)
        opened = OpenedPath([], token_names=token_names(self._field_map))
        for folder, count in Counter(place.folder for place in places).items():
            if folder.manifest:
                if count == len(folder.manifest.shards):
                    opened.inputs += _input_totals(folder.manifest)
                opened.token_names |= token_names(folder.manifest.field_map)
                if folder.manifest.tokenizer:
                    opened.tokenizers[folder.name] = folder.manifest.tokenizer
        listed = [place.folder.listed(place.name) for place in places]
        unlisted = _open_unlisted({at: places[at] for at, file in enumerate(listed) if file is None})
        for at, (place, file) in enumerate(zip(places, listed, strict=True)):
            manifest = place.folder.manifest
            if file is None:
                file, header = unlisted[at]
                opened.fields[file.name] = header.fields
                for note in header.notes:
                    warnings.warn(f"In {place.folder.name}, {note}.", stacklevel=2)
            elif manifest:
                opened.fields[place.folder.name] = manifest.fields
            shard = TarShard(file, self._storage, manifest.info if manifest else {})
            opened.shards.append(shard.without(place.excluded_keys))
        return opened

    def _folder(self, url: str) -> Folder:
        if url not in self._folders:
            self._folders[url] = Folder(url, self._storage, self._field_map)
        return self._folders[url]

    def _places(self, path: str) -> list[_Place]:
        places = []
        for url in locate.expand(path, self._storage):
            if locate.is_shard(url):
                parent, name = split(url)
                places.append(_Place(self._folder(parent), name, set()))
            else:
                places += self._places_in(self._folder(url))
        return places

    def _places_in(self, folder: Folder) -> list[_Place]:
        energon = read_energon_split(folder.url, self._split, self._storage)
        if energon:
            names = energon.shards
        elif folder.manifest:
            names = [entry.name for entry in folder.manifest.shards]
            if is_local(folder.url) and (
                extra := set(filter(is_shard_name, self._storage.list(folder.url))) - set(names)
            ):
                warnings.warn(
                    f"{folder.url} holds {len(extra)} shards that its manifest does not list, such as "
                    f"{min(extra)!r}. They are not read; `streampack index` adds them.",
                    stacklevel=2,
                )
        else:
            names = locate.list_shards(folder.url, self._storage, with_lost=True)
        if not names:
            absent = is_local(folder.url) and not os.path.isdir(folder.url)
            problem = "does not exist" if absent else "holds no shards to read"
            raise ShardError(
                f"{redact(folder.url)} {problem}. Check data.sources, or run `streampack write` first."
            )
        places = []
        for name in names:
            keys = energon.excluded_keys.get(name, set()) if energon else set()
            parent, base = split(join(folder.url, name))
            places.append(
                _Place(folder, name, keys) if folder.manifest else _Place(self._folder(parent), base, keys)
            )
        return places


def _input_totals(manifest: Manifest) -> list[InputTotals]:
    """None where the writer did not count them, or shards have been added or removed since."""
    try:
        counted, names = manifest.info["by_input"], manifest.info["inputs"]
        totals = [
            InputTotals(str(name), *map(int, counted.get(str(at), (0, 0, 0))))
            for at, name in enumerate(names, 1)
        ]
    except (KeyError, TypeError, ValueError, AttributeError):
        return []
    return totals if sum(each.tokens for each in totals) == manifest.tokens else []


def _open_unlisted(places: dict[int, _Place]) -> dict[int, tuple[IndexedShard, IndexHeader]]:
    if not places:
        return {}
    # Ranks that start together begin at different shards, and so share the indexing.
    numbers = list(places)
    first = os.getpid() % len(numbers)
    numbers = numbers[first:] + numbers[:first]
    pool = ThreadPoolExecutor(_INDEXING_THREADS)
    try:
        found = pool.map(lambda at: places[at].folder.unlisted(places[at].name), numbers)
        return dict(zip(numbers, found, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
