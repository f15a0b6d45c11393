"""Reading every byte of a dataset from its storage, past any cache, to list all that is damaged.

Token files have no checksums of their own, so one that passes can be given some.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from streampack.base.parallel import run_parts
from streampack.errors import ConfigError, Option, ShardError, StorageError, StreampackError
from streampack.formats.listing import Kind, ShardLocation, all_token_files
from streampack.formats.resolve import Resolver
from streampack.formats.shared_media import shared_file_problems, shared_files_named
from streampack.formats.splits import ALL
from streampack.formats.tar.folder import IndexedShard, open_index, open_sidecar
from streampack.formats.tar.frames import UnpackedFrames
from streampack.formats.tar.index import ShardIndex
from streampack.formats.tar.indexer import index_shard
from streampack.formats.tar.kernels import checksum_spans
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.checksums import (
    DATA,
    Checksums,
    chunk_checksums,
    chunk_problem,
    write_checksums,
)
from streampack.formats.tokens.documents import FileDescription
from streampack.formats.tokens.token_file import TokenFile, files_of
from streampack.storage.compression import UnpackedStream, decompress_into
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.listing import DamageHandler
from streampack.storage.urls import redact, split

ONLY_FOR_TOKEN_FILES = (
    Option("dtype")
    + ", "
    + Option("eos_token_id")
    + " and "
    + Option("vocab_size")
    + " describe token files, and the path names none."
)
_MAX_PROBLEMS = 100  # of one kind, in one file


class FileReport(NamedTuple):
    samples: int
    tokens: int
    has_checksums: bool
    problems: list[str]


def _damaged_chunks(files: Mapping[str, ByteFile], checksums: Checksums) -> Iterator[str]:
    for role, file in files.items():
        wrong = np.flatnonzero(np.fromiter(chunk_checksums(file), np.uint64) != checksums.of(role))
        for chunk in wrong[:_MAX_PROBLEMS].tolist():
            yield chunk_problem(file, chunk)
        if len(wrong) > _MAX_PROBLEMS:
            yield f"{file.name}: {len(wrong) - _MAX_PROBLEMS:,} further chunks fail their checksums."


def _check_ids(file: TokenFile) -> FileReport:
    if file.misreading:
        return FileReport(0, 0, file.checksums is not None, [file.misreading])
    samples = tokens = wrong = 0
    problems: list[str] = []
    for first, lengths, ids, _ in file.read_all():
        samples, tokens = samples + int(np.count_nonzero(lengths)), tokens + len(ids)
        if len(ids) and (ids.min() < 0 or ids.max() > file.top_id):
            places = np.flatnonzero((ids < 0) | (ids > file.top_id))
            documents, firsts = np.unique(
                np.searchsorted(lengths.cumsum(), places, "right"), return_index=True
            )
            for at in range(min(len(documents), _MAX_PROBLEMS - len(problems))):
                problems.append(file.wrong_id(first + int(documents[at]), int(ids[places[firsts[at]]])))
            wrong += len(documents)
    if wrong > len(problems):
        problems.append(f"{file.data.name}: {wrong - len(problems):,} further documents have such ids.")
    return FileReport(samples - wrong, tokens, file.checksums is not None, problems)


def verify_file(storage: Storage, description: FileDescription, url: str) -> FileReport:
    problems: list[str] = []
    checksums = None
    try:
        files = files_of(url, storage)
        if checksums := Checksums.find(files[DATA]):
            checksums.check_sizes(files)
            problems += _damaged_chunks(files, checksums)
        report = _check_ids(TokenFile.open(url, storage, description))
    except (ShardError, StorageError, ConfigError) as error:
        return FileReport(0, 0, checksums is not None, [*problems, str(error)])
    return report._replace(samples=0 if problems else report.samples, problems=problems + report.problems)


def index_file(
    storage: Storage, description: FileDescription, to_cache: bool, url: str
) -> tuple[FileReport, str]:
    """Store the checksums of a sound file as it is now, and return its counts, and where they are."""
    files = files_of(url, storage)
    if earlier := Checksums.find(files[DATA]):
        description = earlier.complete(description)
    if (report := _check_ids(TokenFile(files, description))).problems:
        raise ShardError(report.problems[0])
    return report, write_checksums(files, description, to_cache)


_BLOCK = 1 << 22


@dataclasses.dataclass
class Findings:
    shards: int = 0
    samples: int = 0  # that passed their checksums
    unindexed: int = 0  # shards of which only the structure could be checked
    token_files: int = 0
    unchecked: int = 0  # token files without checksums
    problems: list[str] = dataclasses.field(default_factory=list)


def _read(stream: Any, size: int) -> bytes:
    """Return exactly `size` bytes, with zeros for those that the stream lacks."""
    parts = []
    while size and (part := stream.read(min(size, _BLOCK))):
        parts.append(part)
        size -= len(part)
    return b"".join([*parts, bytes(size)])


def _extents(stored: Any, index: ShardIndex, name: str, digest: Any) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield each extent's samples, its offset and its bytes. All bytes of the tar go into the digest."""
    framed = index.header.compression == "zstd-frames"
    stream = stored
    if index.frames is not None:
        stream = UnpackedFrames(stored, index.frames)
    elif not framed and index.header.compression != "none":
        stream = UnpackedStream(stored, f"Shard {name}")
    rows = index.extents.tolist()
    digest.update(_read(stream, int(index.extents["raw"][0])))
    for (first, raw_start, start), (end, raw_end, stop) in itertools.pairwise(rows):
        data = _read(stream, stop - start)
        if framed:
            decompress_into(data, frame := np.empty(raw_end - raw_start, np.uint8))
            data = frame.tobytes()
        digest.update(data)
        yield first, end, raw_start, data
    for data in iter(lambda: stream.read(_BLOCK), b""):
        digest.update(data)


def _check_shard(storage: Storage, shard: IndexedShard | str) -> Findings:
    findings = Findings(shards=1)
    url = shard if isinstance(shard, str) else shard.url
    try:
        size = storage.size(url)
        if isinstance(shard, str):
            findings.unindexed = 1
            index_shard(url, storage, {})
            return findings
        if size != shard.entry.size:
            findings.problems.append(
                f"Shard {shard.name} has {size} bytes, but had {shard.entry.size} when it was indexed."
            )
        with open_index(shard, storage, cached=False) as file:
            index = ShardIndex(file)
        digest, shared = xxh3_128(), set[str]()
        with storage.open(url) as stored:
            for first, end, offset, data in _extents(stored, index, shard.name, digest):
                spans = index.starts[first:end] - offset, index.sizes[first:end].astype(np.int64)
                damaged = checksum_spans(np.frombuffer(data, np.uint8), *spans) != index.checksums[first:end]
                findings.samples += int((~damaged).sum())
                shared.update(shared_files_named(data) if shard.entry.kinds else ())
                keys = [index.key(sample) for sample in (first + np.flatnonzero(damaged)).tolist()]
                findings.problems += [
                    f"Shard {shard.name}: sample {key!r} fails its checksum." for key in keys
                ]
        if not findings.problems and digest.hexdigest() != shard.entry.digest:
            findings.problems.append(
                f"Shard {shard.name} has changed outside its samples since it was indexed."
            )
        for name in sorted(shared):
            findings.problems += shared_file_problems(split(url)[0], name, storage)
    except MissingFileError:
        findings.problems.append(f"Shard {redact(url)} is missing.")
    except (ShardError, StorageError) as error:
        findings.problems.append(str(error))
    return findings


def _check_sidecar(storage: Storage, shard: IndexedShard) -> list[str]:
    try:
        with open_sidecar(shard, storage, cached=False) as sidecar:
            sidecar.content()
            sidecar.columns()
    except (ShardError, StorageError) as error:
        return [str(error)]
    return []


def _check_patiently(storage: Storage, shard: IndexedShard | str) -> Findings:
    rounds = []

    def check() -> None:
        rounds.append(_check_shard(storage, shard))
        if isinstance(shard, IndexedShard) and shard.sidecar_url:
            rounds[-1].problems += _check_sidecar(storage, shard)
        if rounds[-1].problems:
            raise ShardError

    with contextlib.suppress(ShardError):
        storage.before_blaming(shard if isinstance(shard, str) else shard.url, check)
    return rounds[-1]


def _indexed(location: ShardLocation, note: DamageHandler) -> Iterator[IndexedShard | str]:
    """Yield a shard with its entry, its URL if it has no index, or nothing if its index is damaged."""
    listed = None
    try:
        listed = location.folder.listed(location.name)
    except ShardError as error:
        note(error)
    try:
        yield listed or (location.folder.indexed(location.name) or [location.url])[0]
    except ShardError as error:
        note(error)


def _check_token_file(storage: Storage, description: FileDescription, url: str) -> Findings:
    report = verify_file(storage, description, url)
    return Findings(
        samples=report.samples,
        token_files=1,
        unchecked=int(not report.has_checksums),
        problems=report.problems,
    )


def verify(
    source: str, storage: Storage, *, processes: int = 1, description: FileDescription | None = None
) -> Iterator[Findings]:
    """Yield what is wrong with the dataset as a whole, and then with each file of any split."""
    whole, description = Findings(), description or FileDescription()

    def note(error: StreampackError) -> None:
        if str(error) not in whole.problems:
            whole.problems.append(str(error))

    resolver = Resolver(storage, split=ALL, on_damage=note)
    listings = resolver.resolve(source)
    check: Callable[[Any], Findings]
    parts: list[Any] = all_token_files(listings)
    if parts:
        check = functools.partial(_check_token_file, storage, description)
    else:
        check = functools.partial(_check_patiently, storage)
        for listing in listings:
            if listing.kind is not Kind.SHARDS:
                raise listing.no_shards_error(storage)
            resolver.look_inside_datasets(listing)
            for url in listing.unlisted:
                whole.problems.append(f"Shard {redact(url)} is not in the manifest, so it is never read.")
            parts += [shard for location in listing.shards for shard in _indexed(location, note)]
        if description != FileDescription():
            raise ConfigError(ONLY_FOR_TOKEN_FILES)
    yield whole
    yield from run_parts(
        check,
        parts,
        processes=min(processes, len(parts)),
        describe=lambda part: redact(part if isinstance(part, str) else part.url),
    )
