"""Tokenising a lazy source's units into the cache, each once for all processes that share it."""

import contextlib
import dataclasses
import functools
import glob
import os
import shutil
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from streampack.base.console import progress_bar
from streampack.base.locks import acquire_lock
from streampack.base.parallel import run_parts
from streampack.base.waiting import ThreadPool, check_in
from streampack.catalog.prepared import is_whole, whole_manifest
from streampack.catalog.units import RawFile
from streampack.config.prepare import MAX_SHARD_SAMPLES, PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.formats.manifest import Manifest
from streampack.records.tokenizers.tokenizer import Tokenizer, tokenizer_of
from streampack.storage.files import Storage
from streampack.write.build import Preparation
from streampack.write.inputs.spans import Span
from streampack.write.job import write_dataset

_THREADS = 3  # the tokenizer has its own, which these keep busy
_FEW_UNITS = 64  # they would be done before a pool has started
_HEAD_START = 0.5  # seconds
_PATIENCE = 60.0  # with a process that is alive, but may be frozen


class Unit(NamedTuple):
    file: RawFile
    span: Span


class UnitCache:
    """It is picklable. Each process has its own threads, and loads the tokenizer only if it has work."""

    def __init__(
        self, folder: str, options: PrepareConfig, storage: Storage, tokenizer: Tokenizer | None = None
    ) -> None:
        one_shard = {"max_shard_bytes": 1 << 50, "max_shard_samples": MAX_SHARD_SAMPLES}
        self._folder, self._options, self._storage = folder, options.model_copy(update=one_shard), storage
        self._tokenizer = tokenizer
        self._begin_in_this_process()

    def _begin_in_this_process(self) -> None:
        self._process, self._loading = os.getpid(), threading.Lock()
        self._threads: ThreadPool | None = None
        self._may_go_on = threading.Event()
        self._started: dict[str, Future[None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return UnitCache, (self._folder, self._options, self._storage)

    def folder_of(self, unit: Unit) -> str:
        return os.path.join(self._folder, unit.file.key, f"{unit.span.start}-{unit.span.stop}")

    def start(self, units: Sequence[Unit], later: Sequence[Unit] = ()) -> None:
        """Work on these in the background, in this order, and give up any others that still wait.

        The `later` ones let a first batch have the cores: they wait a moment, or until the next call.
        """
        if self._process != os.getpid():
            self._begin_in_this_process()
        self._may_go_on.set()
        self._may_go_on, held_back = threading.Event(), set(map(self.folder_of, later))
        missing = {
            folder: unit for unit in (*units, *later) if not os.path.isdir(folder := self.folder_of(unit))
        }
        for folder in self._started.keys() - missing.keys():
            self._started.pop(folder).cancel()
        for folder, unit in missing.items():
            if folder not in self._started:
                self._threads = self._threads or ThreadPool(_THREADS, "streampack-prepare")
                wait_for = self._may_go_on if folder in held_back else None
                self._started[folder] = self._threads.submit(self._make_unless_taken, unit, wait_for)

    def stop(self) -> None:
        if self._threads and self._process == os.getpid():
            self._threads.abandon()
        self._threads, self._started = None, {}

    def manifest_of(self, unit: Unit) -> Manifest:
        """Wait for whoever is writing the unit, or else write it. What fails in the background fails here."""
        if self._process != os.getpid():
            self._begin_in_this_process()
        if started := self._started.get(folder := self.folder_of(unit)):
            with contextlib.suppress(Exception):
                started.result()
        if (manifest := whole_manifest(folder)) is None:
            with self._turn(folder, _PATIENCE) as is_alone:
                manifest = whole_manifest(folder) or self._write_or_explain(unit, is_alone)
        return manifest

    def fill(self, units: Sequence[Unit], processes: int, ray_address: str | None) -> None:
        """Write all of these that are missing, now."""
        missing = [unit for unit in units if not is_whole(self.folder_of(unit))]
        processes = processes if len(missing) > _FEW_UNITS else 1
        written = run_parts(self.manifest_of, missing, processes=processes, ray_address=ray_address)
        with progress_bar("units") as progress:
            for count, _ in enumerate(written, 1):
                progress(count, len(missing))

    def _make_unless_taken(self, unit: Unit, wait_for: threading.Event | None) -> None:
        if wait_for:
            wait_for.wait(_HEAD_START)
            wait_for.set()
        check_in()
        with self._turn(folder := self.folder_of(unit), 0) as is_alone:
            if is_alone is not False and not os.path.isdir(folder):
                self._write(unit, is_alone)

    @staticmethod
    @contextlib.contextmanager
    def _turn(folder: str, patience: float) -> Iterator[bool | None]:
        """Yield whether the unit's lock is held, which dies with its holder; None if there are no locks."""
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(acquire_lock(folder + ".write", patience).release)
                is_alone: bool | None = True
            except OSError as error:
                is_alone = False if isinstance(error, TimeoutError) else None
            yield is_alone

    def _write_or_explain(self, unit: Unit, is_alone: bool | None) -> Manifest:
        """A span knows its lines only from its own start, so an error is met again with all lines counted."""
        try:
            return self._write(unit, is_alone)
        except (InputError, ConfigError):
            if not unit.span.start:
                raise
        return self._write(unit._replace(span=unit.span._replace(counts_lines=True)), is_alone)

    def _write(self, unit: Unit, is_alone: bool | None) -> Manifest:
        """Its folder appears whole, so two writers that meet only waste their time."""
        (file, span), folder = unit, self.folder_of(unit)
        for left in glob.glob(glob.escape(folder) + ".*.draft") if is_alone else ():
            shutil.rmtree(left, ignore_errors=True)
        if os.path.isdir(folder) and not whole_manifest(folder):
            shutil.rmtree(folder, ignore_errors=True)
        source = dataclasses.replace(file.input, span=span if span.stop - span.start < span.size else None)
        draft, check = (
            f"{folder}.{uuid.uuid4().hex[:12]}.draft",
            functools.partial(file.check_unchanged, self._storage),
        )
        try:
            if not source.stamp:  # a change would otherwise look like damage
                check()
            result = write_dataset(
                [source], draft, self._preparation(), progress=_go_on, before_publishing=check, is_whole=False
            )
            self._storage.attempt("write", folder, functools.partial(_publish, draft, folder))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return result.manifest

    def _preparation(self) -> Preparation:
        with self._loading:
            self._tokenizer = self._tokenizer or tokenizer_of(self._options)
        return Preparation(self._options, self._storage, self._tokenizer)


def _go_on(*_: object) -> None:
    """It ends the work of a thread that was abandoned."""
    check_in()


def _publish(draft: str, folder: str) -> None:
    try:
        os.rename(draft, folder)
    except OSError:
        if not whole_manifest(folder):
            raise
