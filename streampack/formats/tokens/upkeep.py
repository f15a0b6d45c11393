"""What `streampack verify` and `streampack index` do with a token file."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from streampack.errors import ConfigError, Option, ShardError, StorageError
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.checksums import CHUNK_BYTES, DATA, Checksums, chunk_checksums, write_checksums
from streampack.formats.tokens.documents import FileDescription
from streampack.formats.tokens.token_file import TokenFile, files_of
from streampack.storage.files import Storage

ONLY_FOR_TOKEN_FILES = (
    Option("dtype")
    + ", "
    + Option("eos_token_id")
    + " and "
    + Option("vocab_size")
    + " describe token files, and the path names none."
)
_MOST_PROBLEMS = 100  # of one kind, in one file


class FileReport(NamedTuple):
    samples: int
    tokens: int
    has_checksums: bool
    problems: list[str]


def _damaged_chunks(files: Mapping[str, ByteFile], checksums: Checksums) -> Iterator[str]:
    for role, file in files.items():
        wrong = np.flatnonzero(np.fromiter(chunk_checksums(file), np.uint64) != checksums.of(role))
        for chunk in wrong[:_MOST_PROBLEMS].tolist():
            yield chunk_problem(file, chunk)
        if len(wrong) > _MOST_PROBLEMS:
            yield f"{file.name}: {len(wrong) - _MOST_PROBLEMS:,} further chunks fail their checksums."


def chunk_problem(file: ByteFile, chunk: int) -> str:
    last = min((chunk + 1) * CHUNK_BYTES, file.size) - 1
    return f"{file.name}: bytes {chunk * CHUNK_BYTES:,} to {last:,} fail their checksum."


def _check_ids(file: TokenFile) -> FileReport:
    samples = tokens = wrong = 0
    problems: list[str] = []
    for first, lengths, ids, _ in file.read_all():
        samples, tokens = samples + int(np.count_nonzero(lengths)), tokens + len(ids)
        if len(ids) and (ids.min() < 0 or ids.max() > file.top_id):
            places = np.flatnonzero((ids < 0) | (ids > file.top_id))
            documents, firsts = np.unique(
                np.searchsorted(lengths.cumsum(), places, "right"), return_index=True
            )
            for at in range(min(len(documents), _MOST_PROBLEMS - len(problems))):
                problems.append(file.wrong_id(first + int(documents[at]), int(ids[places[firsts[at]]])))
            wrong += len(documents)
    if wrong > len(problems):
        problems.append(f"{file.data.name}: {wrong - len(problems):,} further documents have such ids.")
    return FileReport(samples - wrong, tokens, file.checksums is not None, problems)


def verify_file(storage: Storage, said: FileDescription, url: str) -> FileReport:
    problems: list[str] = []
    checksums = None
    try:
        files = files_of(url, storage)
        if checksums := Checksums.find(files[DATA]):
            checksums.check_sizes(files)
            problems += _damaged_chunks(files, checksums)
        found = _check_ids(TokenFile.open(url, storage, said))
    except (ShardError, StorageError, ConfigError) as error:
        return FileReport(0, 0, checksums is not None, [*problems, str(error)])
    return found._replace(samples=0 if problems else found.samples, problems=problems + found.problems)


def index_file(storage: Storage, said: FileDescription, to_cache: bool, url: str) -> tuple[FileReport, str]:
    """Store the checksums of a sound file as it is now. Returns its counts, and where they are."""
    files = files_of(url, storage)
    if earlier := Checksums.find(files[DATA]):
        said = earlier.complete(said)
    if (found := _check_ids(TokenFile(files, said))).problems:
        raise ShardError(found.problems[0])
    return found, write_checksums(files, said, to_cache)
