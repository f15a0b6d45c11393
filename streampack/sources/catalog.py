"""The shards of all sources, opened: their counts, their fields, and a fingerprint of their contents."""

import dataclasses
import json
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any

from xxhash import xxh3_128_hexdigest

from streampack.config.schema import DataConfig
from streampack.errors import ConfigError, ShardError
from streampack.sample.fields import Field, merge_fields
from streampack.shards import locate
from streampack.shards.folder import Folder, Shard, open_index
from streampack.shards.manifest import Manifest, TokenizerInfo
from streampack.shards.names import is_shard_name
from streampack.sources.energon import read_energon_split
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, join, redact, split

_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    shards: range  # their numbers in the catalog
    weight: Fraction | None


@dataclasses.dataclass(frozen=True)
class Totals:
    size: int
    samples: int
    tokens: int
    loss_tokens: int
    max_length: int
    max_token_id: int


class Catalog:
    """Sources without weights count as one source: their shards interleave, each sample once."""

    def __init__(self, data: DataConfig, storage: Storage) -> None:
        self.storage = storage
        self.shards: list[Shard] = []
        self.sources: list[Source] = []
        self._data = data
        self._field_map = {str(role): name for role, name in data.fields.items()}
        self._folders: dict[str, Folder] = {}
        self._schemas: dict[str, dict[str, Field]] = {}
        self._manifests: dict[str, Manifest] = {}
        weighted = any(source.weight is not None for source in data.sources)
        for group in [[source] for source in data.sources] if weighted else [list(data.sources)]:
            shards = [shard for source in group for shard in self._open(source.path)]
            name = ", ".join(redact(source.path) for source in group)
            _refuse_repeats(shards, name)
            weight = Fraction(str(group[0].weight)) if weighted else None
            self.sources.append(Source(name, range(len(self.shards), len(self.shards) + len(shards)), weight))
            self.shards += shards
        self.fields = merge_fields(self._schemas.items())
        self.tokenizer = self._shared_tokenizer()
        self.pad_token_id = (self.tokenizer.pad_token_id if self.tokenizer else None) or 0
        self.is_remote = not all(is_local(shard.url) for shard in self.shards)
        # By name, which is enough to choose how far to read ahead.
        self.is_compressed = not all(shard.url.endswith(".tar") for shard in self.shards)
        self.field_maps = [self._field_map, *(manifest.field_map for manifest in self._manifests.values())]
        entries = [shard.entry for shard in self.shards]
        sums = {
            name: sum(getattr(entry, name) for entry in entries)
            for name in ("size", "samples", "tokens", "loss_tokens")
        }
        peaks = {
            name: max(getattr(entry, name) for entry in entries) for name in ("max_length", "max_token_id")
        }
        self.totals = Totals(**sums, **peaks)
        self._folders = {}

    def _folder(self, url: str) -> Folder:
        if url not in self._folders:
            self._folders[url] = Folder(url, self.storage, self._field_map)
        return self._folders[url]

    def _open(self, pattern: str) -> list[Shard]:
        places: list[tuple[Folder, str, set[str]]] = []
        for url in locate.expand(pattern, self.storage):
            if locate.is_shard(url):
                parent, name = split(url)
                places.append((self._folder(parent), name, set()))
            else:
                places += self._places_in(self._folder(url))
        shards = [folder.listed(name) for folder, name, _ in places]
        for folder in dict.fromkeys(folder for folder, _, _ in places):
            if folder.manifest:
                self._manifests[folder.url] = folder.manifest
        for folder in dict.fromkeys(place[0] for place, shard in zip(places, shards, strict=True) if shard):
            self._schemas[redact(folder.url)] = self._manifests[folder.url].fields
        if unlisted := [at for at, shard in enumerate(shards) if shard is None]:
            # Ranks that start together begin at different shards, and so share the indexing.
            first = os.getpid() % len(unlisted)
            unlisted = unlisted[first:] + unlisted[:first]
            pool = ThreadPoolExecutor(_THREADS)
            try:
                found = dict(
                    zip(
                        unlisted,
                        pool.map(lambda at: places[at][0].unlisted(places[at][1]), unlisted),
                        strict=True,
                    )
                )
            finally:
                pool.shutdown(cancel_futures=True)
            for at, (shard, fields) in sorted(found.items()):
                shards[at], self._schemas[shard.name] = shard, fields
        return [self._without(shard, place[2]) for shard, place in zip(shards, places, strict=True) if shard]

    def _places_in(self, folder: Folder) -> list[tuple[Folder, str, set[str]]]:
        energon = read_energon_split(folder.url, self._data.split, self.storage)
        if energon:
            names = energon.shards
        elif folder.manifest:
            names = [entry.name for entry in folder.manifest.shards]
            if is_local(folder.url) and (
                extra := set(filter(is_shard_name, self.storage.list(folder.url))) - set(names)
            ):
                warnings.warn(
                    f"{folder.url} holds {len(extra)} shards that its manifest does not list, such as "
                    f"{min(extra)!r}. They are not read; `streampack index` adds them.",
                    stacklevel=2,
                )
        else:
            names = locate.list_shards(folder.url, self.storage, with_lost=True)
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
            places.append((folder, name, keys) if folder.manifest else (self._folder(parent), base, keys))
        return places

    def _without(self, shard: Shard, keys: set[str]) -> Shard:
        if not keys:
            return shard
        with open_index(shard, self.storage) as file:
            offsets, data = file.keys()
        wanted = {key.removeprefix("./").encode(errors="surrogateescape") for key in keys}
        samples = [
            at for at in range(len(offsets) - 1) if data[offsets[at] : offsets[at + 1]].tobytes() in wanted
        ]
        return dataclasses.replace(shard, excluded=tuple(samples))

    def _shared_tokenizer(self) -> TokenizerInfo | None:
        known = [(url, manifest.tokenizer) for url, manifest in self._manifests.items() if manifest.tokenizer]
        for url, tokenizer in known:
            first_url, first = known[0]
            if tokenizer.fingerprint != first.fingerprint:
                raise ConfigError(
                    f"The sources have different tokenizers: {redact(first_url)} has {first.name} "
                    f"({first.fingerprint[:12]}) and {redact(url)} has {tokenizer.name} "
                    f"({tokenizer.fingerprint[:12]}). Write them with the same one."
                )
        return known[0][1] if known else None

    def require_tokens(self) -> None:
        for shard in self.shards:
            if shard.entry.untokenized > len(shard.excluded):
                with open_index(shard, self.storage) as file:
                    names = ", ".join(file.header.names[:8])
                raise ShardError(
                    f"Shard {shard.name} has {shard.entry.untokenized} samples without token ids; its files "
                    f"end in {names}. Name the one with ids in data.fields, as in {{input_ids: tokens.npy}}, "
                    "or tokenise the shards with `streampack write`."
                )

    def warn_of_unused_masks(self) -> None:
        """Where every token trains beside a field that looks like a mask, the mask has gone unnoticed."""
        masks = [name for name, field in self.fields.items() if field.kind == "token" and "mask" in name]
        if masks and self.totals.loss_tokens == self.totals.tokens - self.totals.samples:
            warnings.warn(
                f"Every token has a loss, because {masks[0]!r} is not a name that is taken for a loss mask. "
                f"If it is one, set data.fields: {{loss_mask: {masks[0]}}}.",
                stacklevel=2,
            )

    def info_of(self, shard: int) -> dict[str, Any]:
        """What the writer of this shard noted in its manifest."""
        manifest = self._manifests.get(split(self.shards[shard].url)[0])
        return manifest.info if manifest else {}

    def fingerprint(self) -> str:
        """Of contents and their order, never of places: data may move or be compressed."""
        sources = [
            [
                [shard.entry.digest, shard.entry.tokens, shard.entry.loss_tokens, shard.excluded]
                for shard in self.shards[source.shards.start : source.shards.stop]
            ]
            for source in self.sources
        ]
        return xxh3_128_hexdigest(json.dumps(sources, separators=(",", ":")).encode())

    def warm_indexes(self, shards: Sequence[int]) -> None:
        """Fetch remote indexes into the cache together, instead of one by one when they are needed."""

        def fetch(shard: Shard) -> None:
            with open_index(shard, self.storage):
                pass

        remote = [self.shards[shard] for shard in shards if not is_local(self.shards[shard].index_url)]
        if len(remote) > 1:
            with ThreadPoolExecutor(2 * _THREADS) as pool:
                list(pool.map(fetch, remote))


def _refuse_repeats(shards: list[Shard], name: str) -> None:
    seen = set()
    for shard in shards:
        if shard.url in seen:
            raise ConfigError(f"{name} names shard {shard.name} twice. To repeat data, give sources weights.")
        seen.add(shard.url)
