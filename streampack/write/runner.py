"""Tokenising and writing one part of a job, in whichever process gets it."""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

from streampack.base.garbage import fewer_collections
from streampack.errors import InputError, Option, options_in, spell
from streampack.write.build import Outcome, PartBuilder, Preparation
from streampack.write.part import Part
from streampack.write.pending import Batch, Entry, PendingPart, TokenRun, entries_of
from streampack.write.rejects import rejects_url

_BATCHES_AHEAD = 3


def bad_record(where: str, fault: object) -> InputError:
    return InputError(
        f"{where}: "
        + str(fault)
        + " To set bad records aside and go on, use "
        + Option("prepare.on_error", "skip")
        + "."
    )


@dataclass(frozen=True)
class PartRunner:
    """Writes a part's shards, its rejects and its receipt. It goes to each worker once."""

    staging_url: str
    preparation: Preparation
    on_batch: Callable[[int], None] | None = None  # told the number of records done, when run in process

    def __call__(self, pending: PendingPart) -> Part:
        builder = PartBuilder(self.preparation, self.staging_url, pending.number)
        rejects: list[str] = []
        with fewer_collections(), contextlib.ExitStack() as stack:
            stack.callback(builder.abort)
            for size, batch in stack.enter_context(contextlib.closing(self._converted(pending, builder))):
                for entry, outcome in batch:
                    if (fault := _write(builder, entry, outcome)) is not None:
                        if self.preparation.config.on_error != "skip":
                            raise bad_record(entry.where, fault)
                        rejects.append(_reject_line(entry, fault))
                if self.on_batch:
                    self.on_batch(size)
            if rejects:
                self.preparation.storage.write(
                    rejects_url(self.staging_url, pending.number), "".join(rejects).encode()
                )
            return builder.close(pending.records, digest=pending.digest())

    def _converted(
        self, pending: PendingPart, builder: PartBuilder
    ) -> Generator[tuple[int, list[tuple[Entry, Outcome]]], None, None]:
        """Yield each batch's size, and what is left to write of it.

        The tokenizer frees the GIL, so later batches are worked on in the meantime.
        """
        with ThreadPoolExecutor(_BATCHES_AHEAD) as threads:
            ahead: deque[TokenRun | Future[list[tuple[Entry, Outcome]]]] = deque()
            waiting = (
                each if isinstance(each, TokenRun) else threads.submit(self._convert, each)
                for each in pending
            )
            ahead += islice(waiting, _BATCHES_AHEAD)
            while ahead:
                ahead += islice(waiting, 1)
                batch = ahead.popleft()
                if isinstance(batch, TokenRun):
                    is_written = builder.write_rows(
                        keys := batch.keys(), batch.rows, batch.unused, batch.scalars
                    )
                    yield len(keys), [] if is_written else self._convert(batch)
                else:
                    yield len(batch.result()), batch.result()

    def _convert(self, batch: Batch) -> list[tuple[Entry, Outcome]]:
        entries = list(entries_of(batch))
        samples = iter(self.preparation.convert([entry.example for entry in entries if entry.example]))
        return [(entry, next(samples) if entry.example else InputError(entry.fault)) for entry in entries]


def _write(builder: PartBuilder, entry: Entry, outcome: Outcome) -> str | None:
    """Write the record's samples, or return its fault."""
    if isinstance(outcome, InputError) or entry.example is None:
        return str(outcome)
    try:
        builder.write(entry.key, entry.example, outcome)
    except InputError as error:
        return str(error)
    return None


def _reject_line(entry: Entry, fault: str) -> str:
    error = spell(fault, "command")
    line = {"where": entry.where, "key": entry.key, "error": error, "record": entry.record}
    if options_in(error):
        line["error_parts"] = error.to_json()
    return json.dumps(line, default=_as_json, skipkeys=True) + "\n"


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
