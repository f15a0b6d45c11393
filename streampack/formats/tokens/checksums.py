"""The checksums that token files lack. `streampack index` stores them, with the file's description.

They are a container (`base/container.py`) beside the file, as `NAME.checksums`, or in the cache. Its `meta`
is a `RecordedSettings`. The roles of the files are `data`, `index`, `mask` and `metadata`, and each role has
a column with the XXH3-64 of each CHUNK_BYTES of its file.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format, NewerFormatError
from streampack.config.schema import RepeatedEos
from streampack.errors import StorageError
from streampack.formats.names import CHECKSUMS
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.documents import ID_TYPES, FileDescription
from streampack.storage.files import Storage
from streampack.storage.listing import real_url
from streampack.storage.urls import join, redact, split

CHUNK_BYTES = 64 << 10
DATA = "data"  # the role of the file with the tokens
STALE_CHECKSUMS = "Restore it, or accept it as it is with `streampack index`."
_FORMAT = Format(b"SPCHECK\0")


class RecordedSettings(BaseModel):
    sizes: dict[str, int]  # by role
    dtype: str | None = Field(default=None, pattern=f"^({'|'.join(ID_TYPES)})$")
    eos_token_id: Annotated[int, Field(ge=0, lt=2**31)] | Literal["none"] | None = None
    repeated_eos: RepeatedEos | None = None
    vocab_size: int | None = Field(default=None, ge=1, lt=2**31)
    fields: dict[str, str] = {}


def _cache_folder(storage: Storage) -> str:
    return join(storage.cache_dir, "token-checksums")


def has_cached_checksums(storage: Storage) -> bool:
    """Whether this node may have checksums that other nodes lack."""
    return os.access(_cache_folder(storage), os.F_OK)


def _url_in_cache(data: ByteFile) -> str:
    key = xxh3_128_hexdigest(redact(real_url(data.url)).encode(errors="surrogateescape"))
    return join(_cache_folder(data.storage), key)


def url_beside(data_url: str) -> str:
    folder, name = split(data_url)
    return join(folder, name + CHECKSUMS)


def chunk_checksums(file: ByteFile) -> Iterator[int]:
    for block in (memoryview(each) for each in file.blocks()):
        yield from (
            xxh3_64_intdigest(block[at : at + CHUNK_BYTES]) for at in range(0, len(block), CHUNK_BYTES)
        )


def chunk_problem(file: ByteFile, chunk: int) -> str:
    last = min((chunk + 1) * CHUNK_BYTES, file.size) - 1
    return f"{file.name}: bytes {chunk * CHUNK_BYTES:,} to {last:,} fail their checksum."


@dataclasses.dataclass(frozen=True)
class Checksums:
    file: ByteFile
    recorded: RecordedSettings
    digest: str  # of the file as it was opened

    @classmethod
    def find(cls, data: ByteFile) -> "Checksums | None":
        """Return a file's checksums, if any.

        The cache's go first: they replace those beside read-only data.
        """
        in_cache = [_url_in_cache(data)] if has_cached_checksums(data.storage) else []
        for url in (*in_cache, url_beside(data.url)):
            if file := ByteFile.if_present(url, data.storage):
                try:
                    container = Container(_FORMAT, file.read, file.size)
                    return cls(file, RecordedSettings.model_validate(container.meta), container.digest)
                except NewerFormatError as error:
                    raise file.fault(f"cannot be read: {error}", "Upgrade Streampack.") from None
                except (FormatError, ValidationError):
                    raise file.fault("is damaged", "Delete it, and run `streampack index`.") from None
        return None

    def complete(self, description: FileDescription) -> FileDescription:
        """Return the description with what was recorded, where nothing else is given now."""
        known = self.recorded.model_dump(exclude={"sizes"})
        return dataclasses.replace(
            description, **{key: known[key] for key in known if getattr(description, key) in (None, {})}
        )

    def check_sizes(self, files: Mapping[str, ByteFile]) -> None:
        for role in sorted({*files, *self.recorded.sizes}):
            if role not in files:
                raise files[DATA].fault(f"has lost the {role} file that it was indexed with", STALE_CHECKSUMS)
            size = self.recorded.sizes.get(role, 0)
            if size != files[role].size or role not in self.recorded.sizes:
                raise files[role].fault(
                    f"has {files[role].size:,} bytes, but had {size:,} when it was indexed", STALE_CHECKSUMS
                )

    def of(self, role: str) -> np.ndarray:
        try:
            container = Container(_FORMAT, functools.partial(self.file.read, is_checked=True), self.file.size)
            if container.digest != self.digest:  # those of new data would let that data pass
                raise self.file.changed()
            checksums = container.get(role, np.uint64)
            check(
                len(checksums) == -(-self.recorded.sizes[role] // CHUNK_BYTES), "it has too few or too many"
            )
        except FormatError as error:
            raise self.file.fault(f"is damaged ({error})", "Run `streampack index` again.") from None
        return checksums


def write_checksums(files: Mapping[str, ByteFile], description: FileDescription, to_cache: bool) -> str:
    """Store the checksums, and return where. They go to the cache if they cannot lie beside the data."""
    sizes = {role: file.size for role, file in files.items()}
    meta = {"sizes": sizes, **dataclasses.asdict(description)}
    columns = {role: np.fromiter(chunk_checksums(file), np.uint64) for role, file in files.items()}
    content, storage = b"".join(_FORMAT.encode(meta, columns)), files[DATA].storage
    beside, cached = url_beside(files[DATA].url), _url_in_cache(files[DATA])
    if not to_cache:
        try:
            storage.write(beside, content)
        except StorageError:
            pass
        else:
            storage.remove(cached)
            return beside
    storage.write(cached, content)
    return cached
