"""Making a dataset appear or grow whole or not at all, without harm to one that is already there.

A writer works in `.staging/`, gives the shards their real names at the end, and writes the manifest last.
When it replaces a dataset, it uses whichever of the prefixes `shard-` and `shard-new-` the old one does not
have, so the old one stays whole until then. On object storage it also continues the numbering, as an append
does anywhere. A job of an array writes `shard-FIRST-pJOB-NUMBER.tar`, and leaves a receipt in
`.staging/parts/`.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from streampack.errors import InputError, StorageError
from streampack.formats.manifest import (
    MANIFEST_NAME,
    Manifest,
    TokenizerInfo,
    merge_descriptions,
    merge_kinds,
)
from streampack.formats.names import (
    ARRAY_JOBS_FOLDER,
    JOB_FILE,
    STAGING_FOLDER,
    shard_of,
)
from streampack.formats.shared_media import shared_files_in
from streampack.media.processor import ProcessorInfo
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.lock import LOCK_NAME, TURN_PREFIX, RemoteTurn, WriterLock, turn_is_taken, turn_name
from streampack.storage.urls import absolute, is_local, join, redact
from streampack.write.destination import Destination, Mode, mode_of
from streampack.write.part import Part, receipt_name
from streampack.write.rejects import rejects_of

ARRAY = "array"  # the job that all tasks of an array and their merge are

DONE_NAME = "done.json"  # the receipt of a job of an array
_JOB_NAME = JOB_FILE.rpartition("/")[2]


def task_url(folder: str, task: int) -> str:
    return join(folder, f"{ARRAY_JOBS_FOLDER}/{task:06d}")


class Scratch:
    """A folder in which a job writes its parts, and from which their shards move to their final names.

    Locally, a lock keeps a second writer out. Object storage has none, so there each run writes in a folder
    of its own, and the later run takes the job file. The earlier one finds that and stops, unless it has its
    `RemoteTurn` already: then it finishes, and the later one is refused.
    """

    def __init__(self, folder: Any, storage: Storage, mode: Mode, task: int | None = None) -> None:
        self.folder, self._storage, self.mode = absolute(folder), storage, mode
        self.home = join(self.folder, STAGING_FOLDER) if task is None else task_url(self.folder, task)
        self.url = self.home  # where this run writes its parts
        self.destination = Destination(self.folder, storage, mode)
        self._lock: WriterLock | None = None
        self._turn: RemoteTurn | None = None
        self._mark = ARRAY.encode()  # what the job file holds while it is this run's
        self._earlier_runs: list[str] = []
        self._take = storage.move  # how their files come to this run

    def release(self) -> None:
        """Let another writer in, and leave finished parts for it."""
        if self._lock:
            self._lock.release()

    def _claim(self, job: str) -> None:
        """Take the job file, and delete what other jobs have left in the scratch folder."""
        marker = join(self.home, _JOB_NAME)
        if is_local(self.home):
            self._mark = job.encode()
            if not self._is_owner():
                self._clear(lambda name: name in (LOCK_NAME, _JOB_NAME))
                self._storage.write(marker, self._mark)
            return
        prefix = f"{job[:16]}-"
        run = prefix + uuid.uuid4().hex[:16]
        self._mark, self.url = run.encode(), join(self.home, run)
        self._storage.write(marker, self._mark)
        entries = self._storage.entries(self.home)
        self._earlier_runs = [join(self.home, name) for name in entries.folders if name.startswith(prefix)]
        if turn_name(self.destination.old_bytes) in entries.files:  # its holder may still need its parts
            self._take = self._storage.copy
        else:
            self._clear(lambda name: name == _JOB_NAME or name.startswith((prefix, TURN_PREFIX)))

    def _clear(self, is_kept: Callable[[str], bool]) -> None:
        """Delete the scratch folder's files, but stop if a later run takes the job file."""
        for name in self._storage.list(self.home, recursive=True):
            if not is_kept(name):
                if not is_local(self.home) and not self._is_owner():
                    return
                self._storage.remove(join(self.home, name))

    def _is_owner(self) -> bool:
        return self._storage.read_if_present(join(self.home, _JOB_NAME)) == self._mark

    def _check_owner(self) -> None:
        if not (self._turn.is_held() if self._turn else self._is_owner()):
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

    @contextlib.contextmanager
    def _turn_to_write(self, result: bytes) -> Iterator[None]:
        """While the block runs, no other writer names or deletes a shard, or replaces the manifest."""
        if is_local(self.folder):
            yield
            return
        old = self.destination.old_bytes
        turn = RemoteTurn(self.home, self.folder, self._storage, old, result)
        try:
            self.check_unchanged()
            if self.destination.old_bytes != old:
                raise self._overtaken()
            self._turn = turn
            yield
        finally:
            self._turn = None
            turn.release()

    def finished(self, number: int) -> Part | None:
        """Return the part, if an earlier run of the same job wrote all of it."""
        for run in (self.url, *self._earlier_runs):
            with contextlib.suppress(MissingFileError, ValueError):
                part = Part.model_validate_json(self._storage.read(join(run, receipt_name(number))))
                if all(
                    self._storage.size(join(run, shard.name)) == shard.size
                    and all(self._storage.exists(join(run, name)) for name in shard.files[1:])
                    for shard in part.shards
                ) and all(self._storage.exists(join(run, name)) for name in part.shared):
                    self._bring(part, run)
                    return part
        return None

    def _bring(self, part: Part, run: str) -> None:
        """Bring a part from the folder of an earlier run to this run's."""
        if run != self.url:
            self._take_rejects([part], run, self.url)
            for name in part.shared:  # other parts may need it there too
                self._storage.copy(join(run, name), join(self.url, name))
            for name in (*(name for shard in part.shards for name in shard.files), receipt_name(part.number)):
                self._take(join(run, name), join(self.url, name))

    def _take_rejects(self, parts: Sequence[Part], source: str, target: str) -> None:
        for urls in zip(rejects_of(source, parts), rejects_of(target, parts), strict=True):
            self._take(*urls)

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
        for name in staged.shared:
            if self._storage.exists(join(self.url, name)):  # or else it went with an earlier part
                if is_local(self.folder):
                    os.makedirs(os.path.dirname(join(self.folder, name)), exist_ok=True)
                self._move(name, name)
        for source, target in zip(staged.shards, named.shards, strict=True):
            self._check_owner()
            for names in reversed(list(zip(source.files, target.files, strict=True))):
                self._move(*names)


class Staging(Scratch):
    """Parts are written to a scratch folder, and `publish` gives them their names and a manifest.

    While the scratch folder is there and the manifest is not, readers refuse the folder. Shards that replace
    or join a dataset take other names than its own, so the old one is whole until the manifest changes.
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
        self._job = job or uuid.uuid4().hex
        if job != ARRAY and storage.list(tasks := join(self.folder, ARRAY_JOBS_FOLDER), recursive=True):
            raise InputError(
                f"{redact(self.folder)} holds the parts of a job array. Finish it with `streampack merge`, "
                f"or give it up by deleting {redact(tasks)}."
            )
        if append or is_local(self.folder):
            self._lock = WriterLock(self.home, self.folder, storage)
            try:
                self.destination = Destination(self.folder, storage, self.mode)  # it may have waited
            except BaseException:
                self._lock.remove()
                raise
        if job != ARRAY:
            self._claim(self._job)
            if append and is_local(self.folder):  # without file locks, an earlier writer may still be at work
                self.url = join(self.home, self._job[:16])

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
            "processor": ProcessorInfo.joined([base.processor, *(part.processor for part in parts)]),
            "fields": fields,
            "requires": requires,
            "columns": merge_kinds({owner: each.columns for owner, each in owners.items()}),
            "shards": (*base.shards, *(shard for part in parts for shard in part.shards)),
            "info": info,
        }
        return base.model_copy(update=changes)

    def publish(
        self,
        parts: Iterable[Part],
        *,
        tokenizer: TokenizerInfo | None,
        info: dict[str, Any],
        write_beside: Callable[[], None] = lambda: None,
    ) -> Manifest:
        """The parts of an array have their final names already. `write_beside` stores any further files."""
        self.check_unchanged()
        staged, destination = list(parts), self.destination
        named = staged if self._job == ARRAY else self._named(staged)
        if destination.old_files and not destination.base and not any(part.shards for part in named):
            self.abandon()
            raise InputError(f"No sample was written, so the dataset in {redact(self.folder)} was kept.")
        manifest = self.describe(named, tokenizer, info)
        data = manifest.encode()
        with self._turn_to_write(data):
            write_beside()
            if is_local(self.folder):  # a full disk is then met before any shard has its name
                self._storage.write(join(self.url, MANIFEST_NAME), data)
            for name in destination.leftovers([name for shard in manifest.shards for name in shard.files]):
                self._check_owner()
                self._storage.remove(join(self.folder, name))
            for source, target in zip(staged, named, strict=True) if named is not staged else ():
                self._move_part(source, target)
            self._check_owner()
            if is_local(self.folder):
                self._move(MANIFEST_NAME, MANIFEST_NAME)
            else:
                self._storage.write(join(self.folder, MANIFEST_NAME), data)
        listed = {shard.name for shard in manifest.shards}
        replaced = [] if destination.base else destination.old_files
        unwanted = [name for name in sorted(replaced) if shard_of(name) not in listed]
        if replaced:
            shared = {name for part in named for name in part.shared}
            unwanted += [name for name in shared_files_in(self.folder, self._storage) if name not in shared]
        self._end(unwanted)
        return manifest

    def _end(self, unwanted: Iterable[str] = ()) -> None:
        """Delete these files and the scratch folder. A later run that has the job file does it instead."""
        for name in unwanted:
            if not self._is_owner():
                break
            self._storage.remove(join(self.folder, name))
        if is_local(self.folder):
            self._storage.remove_folder(join(self.folder, ARRAY_JOBS_FOLDER))  # none may outlive the job file
            self._storage.remove_folder(self.home)
        else:
            self._clear(lambda name: name == _JOB_NAME)
            if self._is_owner():
                self._storage.remove(join(self.folder, JOB_FILE))
        self._leave()

    def _leave(self) -> None:
        if self.url != self.home:
            self._storage.remove_folder(self.url)
        self.release()

    def tidy(self) -> None:
        """End a job that was stopped after it had written its manifest."""
        self._end(self.destination.leftovers())

    def abandon(self) -> None:
        """Delete what this writer made. A dataset that was there stays, and so do the parts of an array."""
        if self._job != ARRAY and self._is_owner() and not self._has_turns():
            if not self._storage.exists(join(self.folder, MANIFEST_NAME)):
                self._end(self.destination.leftovers())
            elif not self.destination.leftovers():  # or the job file tells the next writer whose they are
                self._end()
        self._leave()

    def _has_turns(self) -> bool:
        """Whether an earlier writer may be publishing, so that the shards without a manifest are its own."""
        return any(name.startswith(TURN_PREFIX) for name in self._storage.entries(self.home).files)


class ArrayTaskStaging(Scratch):
    """For one job of an array. It shares no file with the others, except for the job file."""

    def __init__(self, folder: Any, storage: Storage, mode: Mode, job: str, task: int) -> None:
        super().__init__(folder, storage, mode, task)
        marker = join(self.folder, JOB_FILE)
        if (owner := storage.read_if_present(marker)) != ARRAY.encode():
            if owner is not None:  # of a single writer, which may be alive
                WriterLock(join(self.folder, STAGING_FOLDER), self.folder, storage).release()
            storage.write(marker, ARRAY.encode())
        self._task = task
        self._refuse_merge()
        self._lock = WriterLock(self.home, self.home, storage)
        self._claim(job)
        if is_local(self.home):  # elsewhere the claim removes it, unless an earlier run has its turn
            storage.remove(join(self.home, DONE_NAME))

    def _refuse_merge(self) -> None:
        """A merge that has its turn counts on the shards that this job would replace."""
        turn = join(self.folder, f"{STAGING_FOLDER}/{turn_name(self.destination.old_bytes)}")
        if self._storage.exists(turn):
            raise turn_is_taken(self.folder, turn)

    def place(self, parts: Sequence[Part], receipt_of: Callable[[list[Part]], bytes]) -> list[Part]:
        """Give the shards their final names, so that a merge need not move them, and leave the receipt."""
        self._check_owner()
        named = self._named(parts, self._task)
        with self._turn_to_write(receipt := receipt_of(named)):
            self._storage.remove(join(self.home, DONE_NAME))  # first, so that a merge sees this or is seen
            self._refuse_merge()
            if Destination(self.folder, self._storage, self.mode).state != self.destination.state:
                raise StorageError(f"The dataset in {redact(self.folder)} has changed since this part began.")
            for source, target in zip(parts, named, strict=True):
                self._move_part(source, target)
            if self.url != self.home:
                self._take_rejects(parts, self.url, self.home)
            self._check_owner()
            self._storage.write(join(self.home, DONE_NAME), receipt)
        return named

    def abandon(self) -> None:
        self._storage.remove_folder(self.url)
        if self.url != self.home and self._is_owner():
            self._storage.remove(join(self.home, _JOB_NAME))
        self.release()
