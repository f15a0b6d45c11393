"""The sidecars of a folder that is indexed again, and the step by which its manifest is replaced."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from streampack.base.container import Container
from streampack.base.locks import locked
from streampack.errors import ShardError, StorageError
from streampack.formats.columns import SIDECAR_FORMAT, SidecarFile
from streampack.formats.manifest import (
    MANIFEST_NAME,
    ColumnKind,
    Manifest,
    NewerDataError,
    ShardEntry,
    Sidecar,
    merge_kinds,
)
from streampack.formats.tar.folder import Folder, sidecar_errors, whole_file
from streampack.formats.tar.names import JOB_FILE, SCRATCH, shard_of_sidecar, sidecar_name
from streampack.storage.files import Storage
from streampack.storage.lock import BusyFolderError, WriterLock
from streampack.storage.urls import is_local, join, redact

_PATIENCE = 3600.0


class KeptSidecars(NamedTuple):
    entries: list[ShardEntry]  # with their sidecars
    kinds: dict[str, ColumnKind]
    sources: dict[str, str]  # where each of those sidecars is, by its name
    superseded: list[str]  # the URLs of those that the new manifest has no use for


def _present(folder: Folder, names: Sequence[str]) -> dict[str, list[str]]:
    """Return the URLs of the sidecars beside these shards or in their place, by their shard's name."""
    urls = defaultdict(list)
    for inner in {"", *(name.rpartition("/")[0] for name in names)}:
        entries = folder.storage.entries_if_allowed(join(folder.url, inner) if inner else folder.url)
        for file in entries.files if entries else ():
            if shard := shard_of_sidecar(name := f"{inner}/{file}".lstrip("/")):
                urls[shard].append(join(folder.url, name))
    return urls


def _read(url: str, entry: ShardEntry, folder: Folder) -> tuple[SidecarFile, dict[str, ColumnKind]]:
    with sidecar_errors(url):
        data = folder.storage.before_blaming(url, lambda: whole_file(url, folder.storage))
        file = SidecarFile(Container.from_buffer(SIDECAR_FORMAT, data), entry)
        return file, {name: column.kind for name, column in file.columns().items()}


def keep_sidecars(
    folder: Folder, old: Manifest | None, entries: Sequence[ShardEntry], notes: list[str]
) -> KeptSidecars:
    """A shard keeps the sidecar that the old manifest names, or else takes the newest that lies beside it."""
    listed = {entry.name: entry.sidecar for entry in old.shards} if old else {}
    present = _present(folder, [entry.name for entry in entries])
    kept, kinds, sources, superseded = [], {}, {}, []
    for entry in entries:
        named, beside = listed.get(entry.name), present.pop(entry.name, [])
        urls = [join(folder.home, sidecar_name(entry.name, named.digest))] if named else beside
        sound = []
        for url in urls:
            try:
                sound.append((*_read(url, entry, folder), url))
            except NewerDataError:
                raise
            except ShardError:
                continue
        if not named and entry.name in listed:  # any but a writer's is from a run that was stopped
            sound = [each for each in sound if each[0].content() is not None]
        if not sound:
            kept.append(entry)
            if named:
                notes.append(
                    f"The sidecar of {entry.name} is missing, damaged or of other samples. They now have no "
                    "values in any column, and may fall on the other side of a hold-out."
                )
            continue
        file, kinds[entry.name], url = max(sound, key=lambda each: each[0].revision)
        sidecar = Sidecar(digest=file.digest, columns=file.column_digests)
        kept.append(entry.model_copy(update={"sidecar": sidecar}))
        sources[name := sidecar_name(entry.name, sidecar.digest)] = url
        superseded += [each for each in beside if each != join(folder.url, name)]
    superseded += [url for name, urls in present.items() if name in listed for url in urls]
    return KeptSidecars(kept, merge_kinds(kinds), sources, superseded)


def has_unfinished_job(folder: Folder) -> bool:
    return folder.storage.read_if_present(join(folder.url, JOB_FILE)) is not None


@contextlib.contextmanager
def opened_in_turn(url: str, storage: Storage, field_map: Mapping[str, str]) -> Iterator[Folder]:
    """Yield the folder as it is once this machine's other processes have done with it."""
    name = xxh3_128_hexdigest(redact(url).encode(errors="surrogatepass"))
    with locked(join(storage.cache_dir, f"indexes/{name}.lock"), _PATIENCE):
        yield Folder(url, storage, field_map)


@contextlib.contextmanager
def _turn(folder: Folder) -> Iterator[None]:
    """Keep writers out, where there are locks."""
    lock = WriterLock(join(folder.url, SCRATCH), folder.url, folder.storage) if is_local(folder.url) else None
    try:
        yield
    finally:
        if lock:
            lock.remove()


def store_manifest(folder: Folder, place: str, manifest: Manifest) -> None:
    """Replace the manifest that the folder was opened with, and no later one."""
    data = manifest.encode()
    with _turn(folder) if place == folder.url else contextlib.nullcontext():
        if Folder(folder.url, folder.storage, {}).own_manifest not in (folder.own_manifest, data):
            raise ShardError(
                f"Another job has changed {folder.name} meanwhile, and that stands. Run this again."
            )
        folder.storage.write(join(place, MANIFEST_NAME), data)


def beside_or_in_cache(
    folder: Folder, store: Callable[[str], None], notes: list[str], *, to_cache: bool
) -> str:
    """Store a manifest and its files beside the shards if that is possible, and return where they are."""
    if not to_cache and (folder.writable or not is_local(folder.url)):
        try:
            store(folder.url)
        except BusyFolderError:
            raise
        except StorageError as error:
            notes.append(f"The indexes went to the cache instead. {error}")
        else:
            folder.storage.remove_folder(folder.cache_url)
            return folder.url
    store(folder.cache_url)
    return folder.cache_url
