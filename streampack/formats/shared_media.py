"""Payloads whose bulk lies in files beside the shards, so that samples can share a long recording.

Such a payload is stored as `NOUN.N.shared`: a line of JSON that lists ranges of those files, and then its own
bytes. The whole payload is those bytes, followed by the ranges. A file is named by a digest of its content.
"""

import json
import re
from collections.abc import Sequence

from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from xxhash import xxh3_64_hexdigest, xxh3_128

from streampack.base.waiting import beat, in_threads
from streampack.errors import ShardError
from streampack.formats.tar.headers import MAX_SAMPLE_BYTES
from streampack.media.kind import SharedFile, SharedRange
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.urls import is_local, join, redact

EXTENSION = "shared"
FOLDER = "shared-media"
_NAME = re.compile(rf"{FOLDER}/[0-9a-f]{{32}}\.media")
_Range = tuple[str, NonNegativeInt, NonNegativeInt, str]  # a file's name, a start, an end and a checksum
_RANGES = TypeAdapter(list[_Range])
_THREADS = 8


class SharingPayload(bytes):
    """A payload as it is stored, with the contents of the files that it names, by their names."""

    files: dict[str, bytes]

    @classmethod
    def of(cls, own: bytes, ranges: Sequence[SharedRange]) -> "SharingPayload":
        listed = [
            (_name_of(file), start, end, xxh3_64_hexdigest(memoryview(file.data)[start:end]))
            for file, start, end in ranges
        ]
        payload = cls(json.dumps(listed, separators=(",", ":")).encode() + b"\n" + own)
        payload.files = {_name_of(each.file): each.file.data for each in ranges}
        return payload


def _name_of(file: SharedFile) -> str:
    return f"{FOLDER}/{file.digest}.media"


def shared_files_in(folder: str, storage: Storage) -> list[str]:
    return list(filter(_NAME.fullmatch, (f"{FOLDER}/{name}" for name in storage.list(join(folder, FOLDER)))))


def shared_files_named(samples: bytes) -> list[str]:
    """Return the files that the payloads in some bytes of a tar name."""
    return [name.decode() for name in re.findall(rf'\["({_NAME.pattern})",'.encode(), samples)]


def shared_file_problems(folder: str, name: str, storage: Storage) -> list[str]:
    url, digest = join(folder, name), xxh3_128()
    try:
        with storage.open(url) as file:
            while block := storage.attempt("read", url, lambda: file.read(1 << 22)):
                digest.update(block)
    except MissingFileError:
        return [_missing(url)]
    return [] if digest.hexdigest() in name else [_damaged(url)]


def _missing(url: str) -> str:
    return f"{redact(url)} is missing. Copy the folder {FOLDER} with the shards."


def _damaged(url: str) -> str:
    return f"{redact(url)} fails its checksum. Restore it, or write the data again."


def whole_payload(stored: bytes, folder: str, storage: Storage) -> bytes:
    """Return the payload with its ranges of the files in a dataset's folder, or raise a ShardError."""
    line, _, own = stored.partition(b"\n")
    try:
        ranges = _RANGES.validate_json(line)
    except ValidationError:
        ranges = []
    is_sound = ranges and all(_NAME.fullmatch(name) and start < end for name, start, end, _ in ranges)
    if not is_sound or sum(end - start for _, start, end, _ in ranges) > MAX_SAMPLE_BYTES:
        raise ShardError("its list of shared files is damaged. Write the data again.")

    def read(listed: _Range) -> bytes:
        url = join(folder, listed[0])
        return storage.before_blaming(url, lambda: _read_range(storage, url, *listed[1:]))

    return b"".join([own, *(map(read, ranges) if is_local(folder) else in_threads(read, ranges, _THREADS))])


def _read_range(storage: Storage, url: str, start: int, end: int, checksum: str) -> bytes:
    try:
        if is_local(url):
            with storage.open(url) as file:
                file.seek(start)
                data = storage.attempt("read", url, lambda: file.read(end - start))
        else:
            data, _ = storage.read_range(url, start, end)
    except MissingFileError:
        raise ShardError(_missing(url)) from None
    beat()
    if xxh3_64_hexdigest(data) != checksum:
        raise ShardError(_damaged(url))
    return data
