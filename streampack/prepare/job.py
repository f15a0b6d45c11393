"""The whole of `streampack write`: read the inputs in order, cut them into parts, run those, and publish."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from streampack import __version__
from streampack.base.parallel import run_parts
from streampack.base.randomness import derive_key
from streampack.errors import ConfigError, InputError
from streampack.prepare.build import Preparation, tally_of
from streampack.prepare.files.formats import InputReader
from streampack.prepare.files.inputs import Input, find_inputs
from streampack.prepare.files.record import Record, TokenColumns
from streampack.prepare.keys import make_key
from streampack.prepare.pending import Entry, PendingPart, TokenRun, cut_parts
from streampack.prepare.records.shapes import ShapeReader
from streampack.prepare.runner import PartRunner, bad_record, rejects_url
from streampack.prepare.shuffle import sort_on_disk
from streampack.prepare.summary import REJECTS_NAME, JobResult
from streampack.shards.write.part import Part, receipt_name
from streampack.shards.write.staging import Staging
from streampack.storage.files import Storage
from streampack.storage.urls import is_local, join, redact

_SMALL_INPUT = 16 << 20

Progress = Callable[[int, int | None], None]  # records done, and an estimate of all


def write_dataset(
    inputs: Sequence[str] | Sequence[Input],
    out: str,
    preparation: Preparation,
    *,
    overwrite: bool = False,
    processes: int = 1,
    ray_address: str | None = None,
    progress: Progress | None = None,
    before_publishing: Callable[[], None] = lambda: None,
) -> JobResult:
    """After a failure the finished parts stay, and a later run reuses those whose records are unchanged.

    The bytes that are written do not depend on `processes` or `ray_address`. Inputs that have been found
    already are listed in the manifest by their short names, so that it does not depend on their place either.
    """
    job = _Job(inputs, out, preparation, overwrite, progress)
    try:
        return job.run(processes, ray_address, before_publishing)
    except BaseException:
        if not job.has_finished_parts():
            job.staging.abandon()
        raise
    finally:
        job.staging.release()


class _Job:
    def __init__(
        self,
        inputs: Sequence[str] | Sequence[Input],
        out: str,
        preparation: Preparation,
        overwrite: bool,
        progress: Progress | None,
    ) -> None:
        self._preparation, self._progress = preparation, progress
        self._config, self._storage = preparation.config, preparation.storage
        self._shapes = ShapeReader(self._config)
        self._remarks: list[str] = []
        found = [each for each in inputs if isinstance(each, Input)]
        self._inputs = found or find_inputs(
            map(str, inputs), self._storage, out, self._remarks, self._config.split
        )
        self._names = [source.short_name if found else source.name for source in self._inputs]
        self._reader = InputReader(self._storage, self._config, self._shapes, self._remarks)
        sizes = [source.size for source in self._inputs]
        self._input_bytes = None if None in sizes else sum(filter(None, sizes))
        # A part's records are checked by their digest, so this covers only what is done to them afterwards.
        job = hashlib.sha256(f"{__version__} {preparation.rules()}".encode()).hexdigest()
        self.staging = Staging(out, self._storage, overwrite=overwrite, job=job)
        self._parts: dict[int, Part] = {}
        self._read = self._done = self._reused = 0

    def has_finished_parts(self) -> bool:
        return any(name.endswith(".receipt") for name in self._storage.list(self.staging.url))

    def run(
        self, processes: int, ray_address: str | None, before_publishing: Callable[[], None]
    ) -> JobResult:
        url = join(self.staging.folder, REJECTS_NAME)
        if (
            self._config.on_error == "skip"
            and self._storage.exists(url)
            and not _holds_rejects(self._storage, url)
        ):
            raise InputError(
                f"Rejects go to {redact(url)}, which is another file. Move it, or choose another folder."
            )
        self._write_parts(processes, ray_address)
        parts = [self._parts[number] for number in range(len(self._parts))]
        tally = tally_of(parts)
        if tally.written + tally.rejected != self._read:
            raise AssertionError(f"{self._read} records were read, but {tally.as_info()} came back")
        first_reject = self._first_reject(parts)
        if not tally.written:
            self.staging.abandon()
            cause = f"All {tally.rejected:,} records were rejected; the first at {first_reject}"
            raise InputError(cause if first_reject else f"There is no record in {self._inputs[0].name}.")
        before_publishing()
        self._gather_rejects(parts)
        manifest = self._preparation.publish(self.staging, parts, inputs=self._names)
        return JobResult(manifest, self._remarks + self._shapes.tokens.remarks(), self._reused, first_reject)

    def _write_parts(self, processes: int, ray_address: str | None) -> None:
        waiting = self._unfinished(cut_parts(self._frozen_entries(), self._config))
        is_small = self._input_bytes is not None and self._input_bytes < _SMALL_INPUT
        if (
            is_small
            and self._config.max_shard_bytes > _SMALL_INPUT
            and self._config.max_shard_samples > 10_000
        ):
            processes = 1  # it would be done before a pool has started
        if processes > 1 or ray_address is not None:
            waiting = map(PendingPart.whole, waiting)
        firsts = list(islice(waiting, 2 if processes > 1 else 0))
        processes = processes if len(firsts) > 1 else 1  # a lone part is not worth a pool
        in_process = processes == 1 and ray_address is None
        runner = PartRunner(
            self.staging.url, self._preparation, on_batch=self._advance if in_process else None
        )
        results = run_parts(
            runner,
            chain(_drain(firsts), waiting),
            processes=processes,
            ray_address=ray_address,
            describe=PendingPart.describe,
        )
        with contextlib.closing(results):
            for part in results:
                self._parts[part.number] = part
                self._advance(0 if in_process else part.info["records"])

    def _advance(self, records: int) -> None:
        self._done += records
        if self._progress:
            share = self._input_bytes and self._reader.bytes_read / self._input_bytes
            self._progress(self._done, max(self._read, round(self._read / share)) if share else None)

    def _unfinished(self, waiting: Iterator[PendingPart]) -> Iterator[PendingPart]:
        for pending in waiting:
            part = self.staging.finished(pending.number)
            if part is not None and part.info.get("digest") == pending.digest():
                self._parts[pending.number] = part
                self._reused += 1
                self._advance(pending.records)
            else:  # an old receipt must not outlive the shards that it describes
                self._storage.remove(join(self.staging.url, receipt_name(pending.number)))
                yield pending

    def _frozen_entries(self) -> Iterator[tuple[int, bytes] | TokenRun]:
        if not self._config.shuffle:
            return (each if isinstance(each, TokenRun) else each.freeze() for each in self._entries())
        singly = chain.from_iterable(
            each.entries() if isinstance(each, TokenRun) else [each] for each in self._entries()
        )
        keyed = (
            (derive_key(self._config.seed, "write", number), *entry.freeze())
            for number, entry in enumerate(singly)
        )
        folder = self.staging.url if is_local(self.staging.url) else None
        return ((size, data) for _, size, data in sort_on_disk(keyed, folder))

    def _entries(self) -> Iterator[Entry | TokenRun]:
        for input_number, source in enumerate(self._inputs, 1):
            name, before = source.name, self._read
            for found in self._reader.read(source):
                records: Iterable[Record] = (found,)
                if isinstance(columns := found.value, TokenColumns):
                    if plain := self._shapes.read_columns(columns):
                        self._read += found.rows
                        yield TokenRun(input_number, name, columns.before, *plain)
                        continue
                    records = columns.records()
                for record in records:
                    self._read += 1
                    yield self._entry(
                        make_key(input_number, self._read - before), f"{name}, {record.place}", record
                    )
            if self._read == before:
                self._remarks.append(f"{name} holds no record")

    def _entry(self, key: str, where: str, record: Record) -> Entry:
        skip = self._config.on_error == "skip"
        example, fault = None, record.fault
        try:
            if fault is None:
                example = self._shapes.read(record.value, from_arrow=record.from_arrow)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        except InputError as error:
            fault = str(error)
        if fault is not None and not skip:
            raise bad_record(where, fault)
        return Entry(key, where, example, fault, record.value if skip else None)

    def _rejects(self, parts: list[Part]) -> Iterator[bytes]:
        for part in parts:
            if part.info["rejected"]:
                yield self._storage.read(rejects_url(self.staging.url, part.number))

    def _first_reject(self, parts: list[Part]) -> str | None:
        for lines in self._rejects(parts):
            return "{where}: {error}".format(**json.loads(lines.partition(b"\n")[0]))
        return None

    def _gather_rejects(self, parts: list[Part]) -> None:
        url = join(self.staging.folder, REJECTS_NAME)
        if any(part.info["rejected"] for part in parts):
            with self._storage.create(url) as append:
                for lines in self._rejects(parts):
                    append(lines)
        elif _holds_rejects(self._storage, url):  # of the dataset that this one replaces
            self._storage.remove(url)


def _holds_rejects(storage: Storage, url: str) -> bool:
    if not storage.exists(url):
        return False
    with storage.open(url) as file:
        return file.read(9) == b'{"where":'


def _drain(waiting: list[PendingPart]) -> Iterator[PendingPart]:
    """Yield the parts without holding on to them."""
    while waiting:
        yield waiting.pop(0)
