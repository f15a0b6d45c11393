"""The whole of `streampack write`: read the inputs in order, cut them into parts, run those, and publish."""

import contextlib
import dataclasses
import functools
import hashlib
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, count, islice
from typing import TypeVar

from streampack import __version__
from streampack.base.parallel import run_parts
from streampack.base.randomness import derive_key
from streampack.base.waiting import ThreadPool
from streampack.errors import ConfigError, InputError, Option
from streampack.formats.keys import input_of, make_key
from streampack.formats.manifest import Manifest, merge_kinds
from streampack.formats.tokens.documents import FileDescription
from streampack.records.record import Record, TokenColumns
from streampack.records.shapes.recognise import ShapeReader
from streampack.storage.urls import absolute, is_local, join, redact
from streampack.write import appending, questions, rejects
from streampack.write.build import Preparation
from streampack.write.destination import Destination, Mode, mode_of
from streampack.write.disk_sort import sort_on_disk
from streampack.write.inputs.files import Input, find_inputs
from streampack.write.inputs.formats import InputReader
from streampack.write.job_array import WHOLE, ArrayTask, Receipt, merge_mark, settings_of
from streampack.write.media import MediaFiles
from streampack.write.part import Part, receipt_name
from streampack.write.pending import Entry, PendingPart, TokenRun, cut_parts
from streampack.write.publish import JobOutput, publish, tally_of
from streampack.write.runner import PartRunner, bad_record
from streampack.write.staging import ArrayTaskStaging, Staging
from streampack.write.summary import JobResult

T = TypeVar("T")

_SMALL_INPUT = 16 << 20
_FETCH_THREADS = 16

Progress = Callable[[int, int | None], None]  # records done, and an estimate of all


def write_dataset(
    inputs: Sequence[str] | Sequence[Input],
    out: str,
    preparation: Preparation,
    *,
    overwrite: bool = False,
    append: bool = False,
    task: ArrayTask | None = None,
    processes: int = 1,
    ray_address: str | None = None,
    progress: Progress | None = None,
    before_publishing: Callable[[], None] = lambda: None,
    is_whole: bool = True,
) -> JobResult:
    """After a failure the finished parts stay, and a later run reuses those whose records are unchanged.

    The bytes that are written do not depend on `processes` or `ray_address`. Inputs that have been found
    already are listed in the manifest by their short names, so that it does not depend on their place either.
    Unless it `is_whole`, it is read with others, and may have no sample or no value in a column.
    """
    job = _Job(inputs, out, preparation, mode_of(overwrite=overwrite, append=append), task, progress)
    try:
        return job.run(processes, ray_address, before_publishing, is_whole)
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
        mode: Mode,
        task: ArrayTask | None,
        progress: Progress | None,
    ) -> None:
        self._preparation, self._progress = preparation, progress
        self._config, self._storage = preparation.config, preparation.storage
        self._shapes = ShapeReader(self._config)
        self._remarks: list[str] = []
        listed = [each for each in inputs if isinstance(each, Input)]
        self._inputs = listed or find_inputs(
            map(str, inputs), self._storage, out, self._remarks, self._config.split
        )
        self._names = [source.short_name if listed else source.name for source in self._inputs]
        self._reader = InputReader(
            self._storage, self._config, self._shapes, self._remarks, preparation.token_file_options
        )
        has_token_files = self._config.format is None and any(each.may_be_token_file for each in self._inputs)
        if preparation.token_file_options != FileDescription() and not has_token_files:
            raise ConfigError(
                Option("dtype")
                + " and "
                + Option("eos_token_id")
                + " describe token files, and no input is one."
            )
        self._task = task
        files = (task or WHOLE).files(len(self._inputs))
        self._files, self._turns = (files, WHOLE) if files else (range(len(self._inputs)), task or WHOLE)
        sizes = [self._inputs[at].size for at in self._files]
        self._input_bytes = None if None in sizes else sum(filter(None, sizes))
        self.staging = self._stage(absolute(out), mode)
        self._earlier: list[str | None] = []
        self._parts: dict[int, Part] = {}
        self._read_by_input: Counter[str] = Counter()
        self._stopped_at: list[questions.Placed] = []
        self._seen = self._read = self._done = self._reused = 0

    def _stage(self, folder: str, mode: Mode) -> Staging | ArrayTaskStaging:
        # A part's records are checked by their digest, so this covers only what is done to them afterwards.
        job = f"{__version__} {self._preparation.rules()}"
        pipe = next((each for each in self._inputs if each.is_pipe), None)
        if mode == "append":  # it also tells this writer from another one
            job += uuid.uuid4().hex if pipe else repr(self._names)
            self._check_base(Destination(folder, self._storage, mode).base, folder)
        job = hashlib.sha256(job.encode()).hexdigest()
        if self._task is None:
            return Staging(
                folder, self._storage, overwrite=mode == "overwrite", append=mode == "append", job=job
            )
        if pipe:
            raise ConfigError(
                f"--part needs inputs that all jobs can read, and {pipe.name} is none. Save it as a file."
            )
        return ArrayTaskStaging(folder, self._storage, mode, job, self._task.number)

    def _check_base(self, base: Manifest | None, folder: str) -> None:
        if base is None:
            return
        appending.check_options(base, self._preparation, redact(folder))
        self._shapes.picker.expect(base.columns)
        if self._task:
            mark = merge_mark(settings_of(self._inputs, self._preparation), self._task.total)
            if base.info.get("merged") == mark:
                raise InputError(
                    f"These inputs were merged into {redact(folder)} already, so nothing was written. If the "
                    "files now hold other records, give them other names."
                )

    def has_finished_parts(self) -> bool:
        return any(name.endswith(".receipt") for name in self._storage.list(self.staging.url))

    def run(
        self, processes: int, ray_address: str | None, before_publishing: Callable[[], None], is_whole: bool
    ) -> JobResult:
        staging, config = self.staging, self._config
        self._check_base(staging.destination.base, staging.folder)  # it may have waited for another writer
        self._earlier = appending.earlier_inputs(staging.destination.base, staging.folder, self._storage)
        if config.on_error == "skip":
            rejects.check_room(staging.folder, self._storage)
        with self._asking_at_once():
            self._write_parts(processes, ray_address)
        parts = [self._parts[number] for number in range(len(self._parts))]
        tally = tally_of(parts)
        if tally.written + tally.rejected != self._read:
            raise AssertionError(f"{self._read} records were read, but {tally.as_info()} came back")
        files = rejects.rejects_of(staging.url, parts)
        first_reject = rejects.first_reject(files, self._storage)
        if tally.written or not is_whole:
            with self._asking_at_once():
                questions.refuse_lost_inputs(rejects.with_options(files, self._storage), self._read_by_input)
        if isinstance(staging, ArrayTaskStaging):
            result = self._finish_task(staging, parts)
        elif tally.written or not is_whole:
            before_publishing()
            tokenizer, columns = self._preparation.tokenizer_info, config.index_columns
            written = JobOutput(
                parts,
                tokenizer,
                columns,
                config.per_token,
                self._earlier,
                self._names,
                files,
                is_whole=is_whole,
            )
            result = publish(written, staging, self._storage)
        else:
            staging.abandon()
            if first_reject:
                with self._asking_at_once():
                    raise InputError(
                        f"All {tally.rejected:,} records were rejected; the first at " + first_reject
                    )
            raise InputError(f"There is no record in {self._inputs[0].name}.")
        remarks = result.remarks + self._remarks + self._shapes.tokens.remarks()
        return dataclasses.replace(
            result, remarks=remarks, reused_parts=self._reused, first_reject=first_reject
        )

    def _asking_at_once(self) -> contextlib.AbstractContextManager[None]:
        starts = questions.first_records([self._inputs[at] for at in self._files], self._preparation)
        return questions.all_at_once(
            self._preparation, lambda config, shapes: chain(self._stopped_at, starts(config, shapes))
        )

    def _finish_task(self, staging: ArrayTaskStaging, parts: list[Part]) -> JobResult:
        """End one job of an array. It may have written nothing."""
        assert self._task is not None
        receipt = Receipt(
            total=self._task.total,
            mode=staging.mode,
            state=staging.destination.state,
            settings=settings_of(self._inputs, self._preparation),
            tokenizer=self._preparation.tokenizer_info,
            index_columns=self._config.index_columns,
            per_token=self._config.per_token,
            inputs=() if self._task.number else tuple(self._names),
            seen=None if self._turns == WHOLE else self._seen,
            parts=(),
        )
        placed = staging.place(
            parts, lambda named: receipt.model_copy(update={"parts": tuple(named)}).model_dump_json().encode()
        )
        manifest = Manifest(
            shards=tuple(shard for part in placed for shard in part.shards),
            columns=merge_kinds({f"part {part.number}": part.columns for part in parts}),
            info=tally_of(parts).as_info(),
        )
        return JobResult(manifest, [], task=self._task)

    def _write_parts(self, processes: int, ray_address: str | None) -> None:
        waiting = self._unfinished(cut_parts(self._frozen_entries(), self._config))
        is_small = self._input_bytes is not None and self._input_bytes < _SMALL_INPUT
        is_small &= self._preparation.processor is None  # a small file may name much media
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
        turns = count()
        for at in self._files:
            entries = self._entries_of(at, turns)
            if self._preparation.processor:
                files = MediaFiles(self._config, self._storage, self._inputs[at])
                entries = _ahead(functools.partial(self._with_media, files), entries)
            yield from entries

    def _with_media(self, files: MediaFiles, entry: Entry | TokenRun) -> Entry | TokenRun:
        if isinstance(entry, Entry) and entry.example and entry.example.media:
            try:
                entry.example.media = files.read(entry.example.media)
            except InputError as error:
                if self._config.on_error != "skip":
                    raise bad_record(entry.where, error) from None
                return entry._replace(example=None, fault=str(error))
        return entry

    def _entries_of(self, at: int, turns: Iterator[int]) -> Iterator[Entry | TokenRun]:
        source, number, seen = self._inputs[at], len(self._earlier) + at + 1, 0
        name, read_before = source.name, self._read
        self._shapes.start_file()
        for item in self._reader.read(source):
            before, seen = seen, seen + item.rows
            if next(turns) % self._turns.total != self._turns.number:
                continue
            records: Iterable[Record] = (item,)
            if isinstance(columns := item.value, TokenColumns):
                if plain := self._shapes.read_columns(columns):
                    self._read += item.rows
                    yield TokenRun(number, name, columns.before, *plain)
                    continue
                records = columns.records()
            for place, record in enumerate(records, self._reader.passed_over + before + 1):
                self._read += 1
                yield self._entry(make_key(number, place), f"{name}, {record.place}", record)
        self._seen += seen
        self._read_by_input[input_of(make_key(number, 1))] = self._read - read_before
        if not seen:
            self._remarks.append(f"{name} holds no record")

    def _entry(self, key: str, where: str, record: Record) -> Entry:
        skip = self._config.on_error == "skip"
        example, fault = None, record.fault
        try:
            if fault is None:
                example = self._shapes.read(
                    record.value, from_arrow=record.from_arrow, value_types=record.value_types
                )
        except ConfigError as error:
            self._stopped_at = [(where, record)]
            raise ConfigError(f"{where}: " + str(error)) from None
        except InputError as error:
            fault = str(error)
        if fault is not None and not skip:
            self._stopped_at = [(where, record)]
            raise bad_record(where, fault)
        return Entry(key, where, example, fault, record.value if skip else None)


def _ahead(function: Callable[[T], T], items: Iterator[T]) -> Iterator[T]:
    """Yield what `map` would, with several calls under way, since each may wait for storage."""
    threads, waiting = ThreadPool(_FETCH_THREADS), deque[Future[T]]()
    try:
        for item in items:
            waiting.append(threads.submit(function, item))
            if len(waiting) > _FETCH_THREADS:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)
    finally:
        threads.abandon()


def _drain(waiting: list[PendingPart]) -> Iterator[PendingPart]:
    """Yield the parts without holding on to them."""
    while waiting:
        yield waiting.pop(0)
