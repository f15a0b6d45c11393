"""The index of a file that has none to read in place. One pass makes it, and the node's cache keeps it.

a row for each document | loss edges (i32) | the scan's findings as JSON | the JSON's size (u64)
"""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.arrays import is_offsets
from streampack.base.console import say
from streampack.errors import ShardError
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.documents import Documents, check_lengths
from streampack.storage.cache import DiskCache
from streampack.storage.files import Storage

# It yields documents in order, and notes what else it finds in the dict. It must be picklable.
Scan = Callable[[dict[str, Any]], Iterator[Documents]]
_ROW_BYTES = 24  # a document's place, its length, and the end of its edges
_LONG_PASS_BYTES = 1 << 30
_PATIENCE = 6 * 3600.0  # with another process that is making the entry
_RULES = 1  # rises when the same files would give another entry


def index_cache(storage: Storage) -> DiskCache:
    """Nothing is evicted from it, since an entry may take a pass over terabytes."""
    return DiskCache(os.path.join(storage.cache_dir, "token-indexes"), 1 << 62, _PATIENCE)


def entry_name(files: Sequence[ByteFile], *settings: Any) -> str:
    return xxh3_128_hexdigest(json.dumps([_RULES, [file.key for file in files], *settings]).encode())


@dataclasses.dataclass
class ScannedIndex:
    data: ByteFile
    entry: str
    scan: Scan

    def __post_init__(self) -> None:
        with self._opened() as file:
            end = file.seek(-8, os.SEEK_END)
            file.seek(end - (size := int.from_bytes(file.read(8), "little")))
            self.findings: dict[str, Any] = json.loads(file.read(size))
            self.count: int = self.findings["documents"]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with open(index_cache(self.data.storage).open(self.entry, self._write), "rb") as file:
            try:
                yield file
            except (ValueError, KeyError, OSError):
                raise self.discard() from None

    def discard(self) -> ShardError:
        """For an entry that turns out to be wrong. Returns the error to raise."""
        (cache := index_cache(self.data.storage)).discard(self.entry)
        return self.data.fault(f"has changed, or its index in {cache.folder} was damaged", "Start again.")

    def _write(self, out: BinaryIO) -> None:
        if self.data.size >= _LONG_PASS_BYTES:
            say(f"Finding the documents of {self.data.name}. The cache will keep them.", stderr=True)
        findings: dict[str, Any] = {}
        count = edge_count = 0
        with tempfile.TemporaryFile(dir=os.path.dirname(out.name)) as edges:
            for found in self.scan(findings):
                check_lengths(found.lengths, count, self.data)
                ends = np.zeros(len(found.lengths), np.int64)
                if found.edges is not None:
                    ends, findings["has_mask"] = edge_count + found.edges[0][1:], True
                    edge_count += edges.write(found.edges[1].astype("<i4").tobytes()) // 4
                out.write(np.column_stack([found.starts(), found.lengths, ends]).astype("<i8").tobytes())
                count += len(ends)
            edges.seek(0)
            shutil.copyfileobj(edges, out)
        text = json.dumps(findings | {"documents": count}).encode()
        out.write(text + len(text).to_bytes(8, "little"))

    def read(self, first: int, end: int, *, thorough: bool = False) -> Documents:
        with self._opened() as file:
            before = min(first, 1)
            file.seek((first - before) * _ROW_BYTES)
            size = (end - first + before) * _ROW_BYTES
            rows = np.frombuffer(file.read(size), "<i8").reshape(end - first + before, 3)
            starts, lengths, edges = rows[before:, 0].copy(), rows[before:, 1].copy(), None
            if self.findings.get("has_mask"):
                ends = rows[:, 2] if before else np.append(0, rows[:, 2])
                file.seek(self.count * _ROW_BYTES + 4 * int(ends[0]))
                size = min(4 * int(ends[-1] - ends[0]), os.fstat(file.fileno()).st_size)
                edges = ends - ends[0], np.frombuffer(file.read(size), "<i4").copy()
                if not is_offsets(edges[0], len(lengths), len(edges[1])) or (edges[0] % 2).any():
                    raise ValueError
            if min(starts.min(), lengths.min()) < 0:
                raise ValueError
        return Documents(int(starts[0]), lengths, starts, edges)
