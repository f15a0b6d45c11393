"""The versions that a source's remote files had when it was summarised, so that a start need not ask again.

The record lies beside the summary. A file that is taken from it is checked before it is first read, and one
that has changed deletes the record, so the next start asks for every file.
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.checks import FormatError
from streampack.base.container import Container, Format
from streampack.errors import StorageError
from streampack.formats.names import companion_urls
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.checksums import DATA, Checksums, RecordedSettings, url_beside
from streampack.formats.tokens.token_file import FileSet
from streampack.storage.files import Storage
from streampack.storage.stamps import Stamp, Version, unsigned_query
from streampack.storage.urls import redact

_FORMAT = Format(b"SPVERSN\0")


def _name(url: str) -> str:
    """A record holds no URL, since that may have credentials."""
    return xxh3_128_hexdigest(ascii([redact(url), unsigned_query(url)]).encode())


def _marks(file: ByteFile) -> list[Any]:
    return [file.size, file.stamp, file.written]


@dataclasses.dataclass
class VersionRecord:
    url: str
    storage: Storage
    entries: dict[str, Any]

    @classmethod
    def load(cls, url: str, storage: Storage) -> "VersionRecord":
        with contextlib.suppress(StorageError, FormatError):  # a damaged one is made again
            stored = Container.from_buffer(_FORMAT, storage.read(url))
            return cls(url, storage, json.loads(stored.get("files", np.uint8).tobytes()))
        return cls(url, storage, {})

    def recall(self, url: str, *, is_trusted: bool) -> FileSet | None:
        """Return a file as it was recorded. Unless it is trusted, it is checked now, and may be None."""
        if (entry := self.entries.get(_name(url))) is None:
            return None

        def file_at(place: str, marks: list[Any]) -> ByteFile:
            size, stamp, (*written, version) = marks
            record_url = self.url if is_trusted else None
            written = Stamp._make([*written, Version(*version)])
            return ByteFile(place, size, stamp, self.storage, written, record_url=record_url)

        urls, (by_role, of_checksums) = {DATA: url, **companion_urls(url)}, entry
        files, checksums = {role: file_at(urls[role], marks) for role, marks in by_role.items()}, None
        if of_checksums:
            marks, settings, digest = of_checksums
            checksums = Checksums(file_at(url_beside(url), marks), RecordedSettings(**settings), digest)
        found = FileSet(files, checksums)
        return found if is_trusted or found.first_changed() is None else None

    def store(self, found: Mapping[str, FileSet]) -> None:
        """Record these files, by their URLs, unless the record has just those."""
        entries = {
            _name(url): [
                {role: _marks(file) for role, file in files.items()},
                checksums and [_marks(checksums.file), checksums.recorded.model_dump(), checksums.digest],
            ]
            for url, (files, checksums) in found.items()
        }
        if (text := json.dumps(entries)) != json.dumps(self.entries):
            buffers = _FORMAT.encode({}, {"files": np.frombuffer(text.encode(), np.uint8)})
            with contextlib.suppress(StorageError):  # it only saves time
                self.storage.write(self.url, b"".join(buffers))
