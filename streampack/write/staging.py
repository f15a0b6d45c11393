"""Making a dataset appear or grow whole or not at all, without harm to one that is already there."""

import contextlib
import os
import re
import uuid
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from xxhash import xxh3_64_hexdigest

from streampack.errors import ConfigError, InputError, Option, ShardError, StorageError
from streampack.formats.manifest import (
    MANIFEST_NAME,
    Manifest,
    TokenizerInfo,
    decode_manifest,
    merge_descriptions,
    merge_kinds,
)
from streampack.formats.names import (
    ARRAY_JOBS_FOLDER,
    JOB_FILE,
    OUR_SHARD,
    STAGING_FOLDER,
    is_shard_name,
    shard_of,
)
from streampack.formats.splits import META_FOLDER
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.lock import LOCK_NAME, WriterLock
from streampack.storage.urls import absolute, is_local, join, redact
from streampack.write.part import Part, receipt_name

Mode = Literal["new", "overwrite", "append"]


def mode_of(*, overwrite: bool, append: bool) -> Mode:
    if overwrite and append:
        raise ConfigError(
            Option("append", True)
            + " keeps a dataset and "
            + Option("overwrite", True)
            + " replaces it. Choose one."
        )
    return "overwrite" if overwrite else "append" if append else "new"


class Destination:
    """The folder as it is now. It is refused if a writer in this mode would harm what it holds."""

    def __init__(self, folder: str, storage: Storage, mode: Mode) -> None:
        self._folder, self._storage, self._shown = folder, storage, redact(folder)
        if is_local(folder) and os.path.isfile(folder):
            raise InputError(f"{self._shown} is a file. Name a folder to write shards into.")
        entries = storage.entries(folder)
        names = entries.files + entries.dangling
        self.old: Manifest | None = None
        self.old_bytes: bytes | None = None
        self.old_files: set[str] = set()  # shards with their indexes and sidecars
        if MANIFEST_NAME in names:
            self._read_old(names, mode)
        self.base = self.old if mode == "append" else None  # what the new shards are added to
        if self.base and (self.base.field_map or META_FOLDER in entries.folders):
            raise InputError(
                f"{self._shown} is read through {'a field map' if self.base.field_map else 'its splits'}, "
                "which new shards would not fit. Write them to another folder, and name both in data.sources."
            )
        if self.base or self.old_bytes is None:
            self._refuse_unlisted(names)

    def _read_old(self, names: list[str], mode: Mode) -> None:
        if mode == "new":
            raise InputError(
                f"{self._shown} already holds a dataset. Choose another folder, add to it with "
                + Option("append", True)
                + ", or replace it with "
                + Option("overwrite", True)
                + "."
            )
        url = join(self._folder, MANIFEST_NAME)
        self.old_bytes = self._storage.read(url)
        try:
            self.old = decode_manifest(self.old_bytes, redact(url))
        except ShardError:
            if mode == "append":
                raise
            self.old_files = {name for name in names if OUR_SHARD.fullmatch(shard_of(name))}
            return
        if self.old is None:
            raise InputError(f"{self._shown} holds another program's {MANIFEST_NAME}. Choose another folder.")
        listed = {shard.name for shard in self.old.shards}
        self.old_files = {name for name in names if shard_of(name) in listed}
        self.old_files.update(name for shard in self.old.shards for name in shard.files)

    def _refuse_unlisted(self, names: list[str]) -> None:
        """Shards that no manifest lists, unless an unfinished job wrote them or their names do no harm."""
        unlisted = [name for name in names if is_shard_name(name) and name not in self.old_files]
        ours = [name for name in unlisted if OUR_SHARD.fullmatch(name)]
        if ours and self._storage.exists(join(self._folder, JOB_FILE)):
            unlisted, ours = sorted(set(unlisted) - set(ours)), []
        if self.base and ours:
            raise InputError(
                f"{self._shown} holds {ours[0]!r}, which its manifest does not list. Add it with `streampack "
                "index`, or move it away."
            )
        if unlisted and not self.base:
            raise InputError(
                f"{self._shown} already holds shards, such as {unlisted[0]!r}. Choose another folder; to "
                "append to them, run `streampack index` on it first."
            )

    @property
    def state(self) -> str:
        """Changes when a dataset appears, grows or is replaced, and not when it gets columns."""
        if self.old is None:
            return xxh3_64_hexdigest(self.old_bytes or b"")
        return xxh3_64_hexdigest(repr([(shard.name, shard.digest) for shard in self.old.shards]).encode())

    def stems(self, count: int, task: int | None = None) -> list[str]:
        """Return names for new shards, without endings.

        They sort after those of the dataset that they join.
        """
        prefix, first = "shard", 0
        if self.base:
            matches = [match for shard in self.base.shards if (match := OUR_SHARD.fullmatch(shard.name))]
            prefix = matches[-1][1] if matches else prefix
            first = max([len(self.base.shards), *(int(match[2]) + 1 for match in matches)])
        elif any(re.match(r"shard-\d", name) for name in self.old_files):
            prefix = "shard-new"
        if task is None:
            return [f"{prefix}-{first + number:06d}" for number in range(count)]
        return [f"{prefix}-{first:06d}-p{task:06d}-{number:06d}" for number in range(count)]

    def leftovers(self, wanted: Collection[str] = ()) -> list[str]:
        """Return the files that unfinished jobs have named, other than those wanted."""
        ours = {name for name in self._storage.list(self._folder) if OUR_SHARD.fullmatch(shard_of(name))}
        return sorted(ours - self.old_files - set(wanted))


ARRAY = "array"  # the job that all tasks of an array and their merge are


def task_url(folder: str, task: int) -> str:
    return join(folder, f"{ARRAY_JOBS_FOLDER}/{task:06d}")


class Scratch:
    """A folder in which a job writes its parts, and from which their shards move to their final names."""

    def __init__(self, folder: Any, storage: Storage, mode: Mode) -> None:
        self.folder, self._storage, self.mode = absolute(folder), storage, mode
        self.url = join(self.folder, STAGING_FOLDER)
        self.destination = Destination(self.folder, storage, mode)
        self._lock: WriterLock | None = None

    def release(self) -> None:
        """Let another writer in, and leave finished parts for it."""
        if self._lock:
            self._lock.release()

    def _claim(self, marker: str, job: str, scratch: str) -> None:
        """What another job left in the scratch folder is deleted."""
        if self._storage.read_if_present(marker) != job.encode():
            for name in self._storage.list(scratch, recursive=True):
                if name not in (LOCK_NAME, "job"):
                    self._storage.remove(join(scratch, name))
            self._storage.write(marker, job.encode())

    def finished(self, number: int) -> Part | None:
        """Return the part, if an earlier run of the same job wrote all of it."""
        with contextlib.suppress(MissingFileError, ValueError):
            part = Part.model_validate_json(self._storage.read(join(self.url, receipt_name(number))))
            if all(
                self._storage.size(join(self.url, shard.name)) == shard.size
                and all(self._storage.exists(join(self.url, name)) for name in shard.files[1:])
                for shard in part.shards
            ):
                return part
        return None

    def _named(self, parts: Sequence[Part], task: int | None = None) -> list[Part]:
        stems = iter(self.destination.stems(sum(len(part.shards) for part in parts), task))
        named = []
        for part in parts:
            shards = [shard.model_copy(update={"name": next(stems) + part.suffix}) for shard in part.shards]
            if clash := self.destination.old_files.intersection(shard.name for shard in shards):
                raise InputError(
                    f"{redact(self.folder)} already holds {min(clash)!r}. Choose another folder."
                )
            named.append(part.model_copy(update={"shards": tuple(shards)}))
        return named

    def _move(self, source: str, target: str) -> None:
        if self.destination.old_files and is_local(self.folder):  # the old manifest goes next
            with open(join(self.url, source), "rb") as file:
                os.fsync(file.fileno())
        self._storage.move(join(self.url, source), join(self.folder, target))

    def _move_part(self, staged: Part, named: Part) -> None:
        for source, target in zip(staged.shards, named.shards, strict=True):
            for names in reversed(list(zip(source.files, target.files, strict=True))):
                self._move(*names)


class Staging(Scratch):
    """Parts are written to a scratch folder, and `publish` gives them their names and a manifest.

    While the scratch folder is there and the manifest is not, readers refuse the folder. Shards that replace
    or join a dataset take other names than its own, so the old one is whole until the manifest changes.

    Where no lock keeps a second writer out, the later one takes the job file. The earlier one then finds that
    the file is not its own, and stops before it names a shard.
    """

    def __init__(
        self,
        folder: Any,
        storage: Storage,
        *,
        overwrite: bool = False,
        append: bool = False,
        job: str | None = None,
    ) -> None:
        super().__init__(folder, storage, mode_of(overwrite=overwrite, append=append))
        self._job, self._root = job or uuid.uuid4().hex, self.url
        if job != ARRAY and storage.list(tasks := join(self.folder, ARRAY_JOBS_FOLDER), recursive=True):
            raise InputError(
                f"{redact(self.folder)} holds the parts of a job array. Finish it with `streampack merge`, "
                f"or give it up by deleting {redact(tasks)}."
            )
        if append or is_local(self.folder):
            self._lock = WriterLock(self._root, self.folder, storage)
            try:
                self.destination = Destination(self.folder, storage, self.mode)  # it may have waited
            except BaseException:
                self._lock.remove()
                raise
        if job != ARRAY:
            self._claim(join(self.folder, JOB_FILE), self._job, self._root)
            if append:  # a writer that has lost the job file may still be writing its own
                self.url = join(self._root, self._job[:16])

    def _is_owner(self) -> bool:
        return self._storage.read_if_present(join(self.folder, JOB_FILE)) == self._job.encode()

    def _check_owner(self) -> None:
        if not self._is_owner():
            raise self._overtaken()

    def _overtaken(self) -> StorageError:
        return StorageError(
            f"Another writer has been at work in {redact(self.folder)} since this one began, so nothing was "
            "added. Run it again when that one has ended."
        )

    def check_unchanged(self) -> None:
        """Also learns of the columns that the dataset has gained meanwhile."""
        self._check_owner()
        if (now := Destination(self.folder, self._storage, self.mode)).state != self.destination.state:
            raise self._overtaken()
        self.destination = now

    def describe(
        self, parts: Sequence[Part], tokenizer: TokenizerInfo | None, info: dict[str, Any]
    ) -> Manifest:
        """Return the manifest that the dataset would have with these parts."""
        base = self.destination.base or Manifest(shards=())
        owners: dict[str, Manifest | Part] = {redact(self.folder): base}
        owners |= {f"the new shard {part.shards[0].name}": part for part in parts if part.shards}
        fields, requires = merge_descriptions(owners)
        changes = {
            "tokenizer": tokenizer,
            "processor": base.processor or next((part.processor for part in parts if part.processor), None),
            "fields": fields,
            "requires": requires,
            "columns": merge_kinds({owner: each.columns for owner, each in owners.items()}),
            "shards": (*base.shards, *(shard for part in parts for shard in part.shards)),
            "info": info,
        }
        return base.model_copy(update=changes)

    def publish(
        self, parts: Iterable[Part], *, tokenizer: TokenizerInfo | None, info: dict[str, Any]
    ) -> Manifest:
        """The parts of an array have their final names already."""
        self.check_unchanged()
        staged, destination = list(parts), self.destination
        named = staged if self._job == ARRAY else self._named(staged)
        if destination.old_files and not destination.base and not any(part.shards for part in named):
            self.abandon()
            raise InputError(f"No sample was written, so the dataset in {redact(self.folder)} was kept.")
        manifest = self.describe(named, tokenizer, info)
        data = manifest.encode()
        if is_local(self.folder):  # a full disk is then met before any shard has its name
            self._storage.write(join(self.url, MANIFEST_NAME), data)
        self._remove(destination.leftovers([name for shard in manifest.shards for name in shard.files]))
        for source, target in zip(staged, named, strict=True) if named is not staged else ():
            self._check_owner()
            self._move_part(source, target)
        if is_local(self.folder):
            self._check_owner()
            self._move(MANIFEST_NAME, MANIFEST_NAME)
        else:
            self.check_unchanged()
            if self.destination.old_bytes != destination.old_bytes:
                raise self._overtaken()
            self._storage.write(join(self.folder, MANIFEST_NAME), data)
        if not destination.base:
            listed = {shard.name for shard in manifest.shards}
            self._remove(name for name in sorted(destination.old_files) if shard_of(name) not in listed)
        self._end()
        return manifest

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._storage.remove(join(self.folder, name))

    def _end(self) -> None:
        self._storage.remove_folder(join(self.folder, ARRAY_JOBS_FOLDER))  # none may outlive the job file
        self._storage.remove_folder(self._root)
        self.release()

    def tidy(self) -> None:
        """End a job that was stopped after it had written its manifest."""
        self._remove(self.destination.leftovers())
        self._end()

    def abandon(self) -> None:
        """Delete what this writer made. A dataset that was there stays, and so do the parts of an array."""
        if self._job != ARRAY and self._is_owner():
            if not self._storage.exists(join(self.folder, MANIFEST_NAME)):
                self._remove(self.destination.leftovers())
                self._end()
            elif not self.destination.leftovers():  # or the job file tells the next writer whose they are
                self._end()
        if self.url != self._root:
            self._storage.remove_folder(self.url)
        self.release()


class ArrayTaskStaging(Scratch):
    """For one job of an array. It shares no file with the others, except for the job file."""

    def __init__(self, folder: Any, storage: Storage, mode: Mode, job: str, task: int) -> None:
        super().__init__(folder, storage, mode)
        marker = join(self.folder, JOB_FILE)
        if (owner := storage.read_if_present(marker)) != ARRAY.encode():
            if owner is not None:  # of a single writer, which may be alive
                WriterLock(self.url, self.folder, storage).release()
            storage.write(marker, ARRAY.encode())
        self._task, self.url = task, task_url(self.folder, task)
        self._lock = WriterLock(self.url, self.url, storage)
        self._claim(join(self.url, "job"), job, self.url)

    def place(self, parts: Sequence[Part]) -> list[Part]:
        """Give the shards their final names, so that a merge need not move them."""
        if Destination(self.folder, self._storage, self.mode).state != self.destination.state:
            raise StorageError(f"The dataset in {redact(self.folder)} has changed since this part began.")
        named = self._named(parts, self._task)
        for source, target in zip(parts, named, strict=True):
            self._move_part(source, target)
        return named

    def abandon(self) -> None:
        self._storage.remove_folder(self.url)
        self.release()
