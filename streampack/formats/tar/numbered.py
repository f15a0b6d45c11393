"""Shards of one input that was written alone, read under the keys that it has among all inputs.

The stored keys all begin with `1-`, so the shards stay as they are when other inputs come before theirs.
"""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from streampack.formats.keys import make_key
from streampack.formats.manifest import Manifest
from streampack.formats.names import INDEX_SUFFIX
from streampack.formats.samples.record import record_key
from streampack.formats.shard import Wanted
from streampack.formats.tar.folder import IndexedShard
from streampack.formats.tar.sample_reader import TarReader
from streampack.formats.tar.source import TarShard
from streampack.formats.target import Target
from streampack.storage.files import Storage


@dataclasses.dataclass(frozen=True, slots=True)
class NumberedShard(TarShard):
    number: int = 1  # of its input
    first_byte: int = 0  # if it holds the lines from some byte on, its records count from that number

    def keys(self, samples: np.ndarray) -> list[str]:
        return [f"{self.number}{key[1:]}" for key in TarShard.keys(self, samples)]

    def origin(self, key: str) -> str | None:
        record = record_key(key).partition("-")[2]
        origin = (
            TarShard.origin(self, make_key(1, int(record) - self.first_byte)) if record.isdecimal() else None
        )
        return f"{origin} after byte {self.first_byte}" if origin and self.first_byte else origin

    def new_reader(self, *, salvage: bool) -> TarReader:
        return NumberingReader(self.storage, salvage=salvage)


def shards_in(folder: str, manifest: Manifest, number: int, storage: Storage) -> list[NumberedShard]:
    """Return the shards of a local folder that holds one input."""
    shards = []
    for entry in manifest.shards:
        url, _, *sidecar = (os.path.join(folder, name) for name in entry.files)
        file = IndexedShard(url, url + INDEX_SUFFIX, entry, sidecar_url=next(iter(sidecar), None))
        identity = f"{url}#{number}"  # two inputs may be alike in name and content
        shards.append(
            NumberedShard(file, identity, storage, manifest.info, kinds=manifest.columns, number=number)
        )
    return shards


class NumberingReader(TarReader):
    def read_all(self, all_wanted: Sequence[Wanted], target: Target) -> None:
        super().read_all(all_wanted, target)
        if others := [wanted for wanted in all_wanted if wanted.shard.number != 1]:
            target.replace_first_of_keys(
                [wanted.rows for wanted in others], [b"%d" % wanted.shard.number for wanted in others]
            )
