"""The summaries of a source's token files, which one pass over their indexes makes for all later starts.

They lie in one file, in the node's cache and in `storage.plan_dir`. Each is named by its files' stamps, so
that of a replaced file is never found.

A summary takes about 50 MB for a billion documents. A file with a loss mask, or with no index from Megatron
or datatrove, also gets one of 24 bytes a document. Neither counts towards `storage.cache_size`.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import random
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.arrays import is_offsets, join_tables, offsets_of
from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.base.locks import locked
from streampack.base.waiting import in_threads
from streampack.errors import StorageError
from streampack.formats.tokens.documents import FileDescription
from streampack.formats.tokens.runs import BLOCK, DocumentRun
from streampack.formats.tokens.token_file import FileSummary, FoundFile, TokenFile
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, join, redact

Summaries = dict[str, FileSummary]  # by `FoundFile.key`

_FORMAT = Format(b"SPSUMRY\0")
_FOLDER = "token-summaries"
_BATCH_FILES, _BATCH_BYTES = 256, 64 << 20
_WORTH_SHARING = 4 << 20  # bytes to read
_PATIENCE = 3600.0  # with another process that is summarising the same files
_THREADS = 8


def _encode(summaries: Mapping[str, FileSummary]) -> bytes:
    """The layouts are a column, since a header has too little room for those of many files."""
    files = summaries.values()
    layouts = json.dumps([[key, each.fingerprint.hex(), each.megatron] for key, each in summaries.items()])
    runs = [run for each in files for run in each.runs]
    columns = {
        "files": np.frombuffer(layouts.encode(), np.uint8),
        "run_offsets": offsets_of(np.array([len(each.runs) for each in files], np.int64)),
        "runs": np.array(runs, np.uint64).reshape(-1, len(DocumentRun._fields)),
        "block_offsets": offsets_of(np.array([len(each.blocks) for each in files], np.int64)),
        "blocks": join_tables(BLOCK, [each.blocks for each in files]).view(np.uint32),
    }
    return b"".join(_FORMAT.encode({}, columns))


def _decode(data: bytes) -> Summaries:
    stored = Container.from_buffer(_FORMAT, data)
    files = json.loads(stored.get("files", np.uint8).tobytes())
    runs = list(map(DocumentRun._make, stored.get("runs", np.uint64, 2).tolist()))
    blocks, spans = stored.get("blocks", np.uint32).view(BLOCK), []
    for name, total in (("run_offsets", len(runs)), ("block_offsets", len(blocks))):
        check(is_offsets(offsets := stored.get(name, np.int64), len(files), total), f"its {name} are wrong")
        spans.append(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
    return {
        key: FileSummary(bytes.fromhex(fingerprint), runs[of_runs], blocks[of_blocks], megatron)
        for (key, fingerprint, megatron), of_runs, of_blocks in zip(files, *spans, strict=True)
    }


def _load(url: str, storage: Storage) -> Summaries:
    with contextlib.suppress(StorageError, FormatError):  # a damaged file is made again
        return _decode(storage.read(url))
    return {}


def _store(urls: Sequence[str], summaries: Summaries, storage: Storage) -> None:
    data = _encode(summaries)
    for url in urls:
        with contextlib.suppress(StorageError):  # it only saves time
            storage.write(url, data)


def summary_urls(path: str, split: str | None, description: FileDescription, storage: Storage) -> list[str]:
    """Return where a source's summary is kept, the shared place first."""
    name = xxh3_128_hexdigest(json.dumps([redact(absolute(path)), split, vars(description)]).encode())
    return [join(join(folder, _FOLDER), name) for folder in (storage.plan_dir, storage.cache_dir) if folder]


def summarise(files: Sequence[FoundFile]) -> Summaries:
    """Read the indexes of these files, or all of a file that has none."""

    def of_file(found: FoundFile) -> FileSummary:
        return TokenFile(found.files, found.description, found.checksums).summarise()

    made = in_threads(of_file, files, _THREADS) if files[0].data.is_remote else map(of_file, files)
    return {found.key: summary for found, summary in zip(files, made, strict=True)}


@dataclasses.dataclass
class SourceSummary:
    """What is known of the files of one source. `urls` are where it is kept, the shared place first."""

    files: Sequence[FoundFile]
    storage: Storage
    urls: list[str]
    known: Summaries
    is_shared: bool = False  # whether the first of the URLs has all of it

    @classmethod
    def load(cls, urls: list[str], files: Sequence[FoundFile], storage: Storage) -> "SourceSummary":
        summary = cls(files, storage, urls, {})
        for at, url in enumerate(summary.urls):
            summary.known |= _load(url, storage)
            if not summary.missing():
                summary.is_shared = not at
                break
        return summary

    def missing(self) -> list[FoundFile]:
        return [found for found in self.files if found.key not in self.known]

    def batches(self) -> Iterator[list[FoundFile]]:
        """Yield the files that have no summary, in parts that each take one process a moment."""
        batch, size = list[FoundFile](), 0
        for found in self.missing():
            batch.append(found)
            size += found.bytes_to_summarise
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_FILES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def store(self) -> None:
        _store(self.urls, {found.key: self.known[found.key] for found in self.files}, self.storage)

    def complete(self) -> None:
        """Make and keep what is missing. The processes of a node that do so together share the work."""
        if not (missing := self.missing()):
            return
        if (
            not missing[0].data.is_remote
            and sum(each.bytes_to_summarise for each in missing) < _WORTH_SHARING
        ):
            self.known |= summarise(missing)
        else:
            batches = list(self.batches())
            random.Random().shuffle(batches)
            for batch in [batch for batch in batches if not self._take(batch, 0)]:
                self._take(batch, _PATIENCE)
        self.store()

    def _take(self, batch: list[FoundFile], patience: float) -> bool:
        """Add a batch's summaries. Without patience, return False if another process is making them."""
        cache, name = self.storage.cache, xxh3_128_hexdigest("".join(found.key for found in batch).encode())
        url = os.path.join(cache.folder, f"{name}-summaries")
        with locked(f"{url}.lock", patience) as is_held:
            if not (is_held or patience):
                return False
            if not (made := _load(url, self.storage)):
                _store([url], made := summarise(batch), self.storage)
            cache.discard(f"{name}-summaries.lock")
        self.known |= made
        return True
