"""A job's parts: runs of records, cut by their content alone, that are tokenised and written on their own."""

import contextlib
import io
import json
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_128

from streampack.config.prepare import PrepareConfig
from streampack.errors import InputError
from streampack.prepare.build import BATCH_EXAMPLES, BATCH_SIZE, Outcome, PartBuilder, Preparation
from streampack.prepare.records.content import Conversation, Document, Example, Tokens
from streampack.shards.write.part import Part
from streampack.storage.urls import join

_CONTENTS = (Document, Conversation, Tokens)
_BATCHES_AHEAD = 2
_SAMPLE_OVERHEAD = 2048  # about what tar headers and padding add to a sample


class Entry(NamedTuple):
    """One record of the job. It has an example or a fault, and keeps `record` if it may be rejected."""

    key: str
    where: str
    example: Example | None
    fault: str | None
    record: Any

    def freeze(self) -> tuple[int, bytes]:
        """Its size, and bytes that are the same in every run. Only this job's own processes read them."""
        size, packed = 0, None
        if example := self.example:  # as plain tuples, which pickle several times faster than objects
            content = example.content
            values = tuple(vars(content).values())
            notes = sorted(example.notes)
            packed = (
                example.shape,
                _CONTENTS.index(type(content)),
                values,
                example.extras,
                notes,
                example.unused,
            )
            size = example.size()
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, 5)
        pickler.fast = True  # the memo would make the bytes depend on which strings happen to be shared
        pickler.dump((self.key, self.where, packed, self.fault, self.record))
        data = buffer.getvalue()
        if self.record is not None:  # it may hold far more than the example does, such as an unused image
            size += max(len(data) - 8 * (size + _SAMPLE_OVERHEAD), 0)
        return size, data


@dataclass
class PendingPart:
    number: int
    batches: list[list[bytes]] = field(default_factory=list)  # of frozen entries
    records: int = 0

    def digest(self) -> str:
        digest = xxh3_128()
        for batch in self.batches:
            digest.update(b"".join(batch))
        return digest.hexdigest()

    def describe(self) -> str:
        first = _thaw(self.batches[0][0])
        return f"part {self.number} ({self.records:,} records from {first.where})"


def cut_parts(entries: Iterable[tuple[int, bytes]], config: PrepareConfig) -> Iterator[PendingPart]:
    """Parts of about one shard each."""
    pending = PendingPart(0)
    part_size = batch_size = 0
    for size, data in entries:
        part_size += size + _SAMPLE_OVERHEAD
        if pending.records and (
            part_size > config.max_shard_bytes or pending.records >= config.max_shard_samples
        ):
            yield pending
            pending, part_size = PendingPart(pending.number + 1), size + _SAMPLE_OVERHEAD
        if not pending.batches or len(pending.batches[-1]) >= BATCH_EXAMPLES or batch_size >= BATCH_SIZE:
            pending.batches.append([])
            batch_size = 0
        pending.batches[-1].append(data)
        pending.records += 1
        batch_size += size
    if pending.records:
        yield pending


def rejects_url(staging_url: str, number: int) -> str:
    return join(staging_url, f"part-{number:06d}.rejects")


def bad_record(where: str, fault: object) -> InputError:
    return InputError(f"{where}: {fault} To set bad records aside and go on, use --on-error skip.")


@dataclass(frozen=True)
class PartRunner:
    """Writes a part's shards, its rejects and its receipt. It goes to each worker once."""

    staging_url: str
    preparation: Preparation
    on_batch: Callable[[int], None] | None = None  # told the number of records done, when run in process

    def __call__(self, pending: PendingPart) -> Part:
        builder = PartBuilder(self.preparation, self.staging_url, pending.number)
        rejects: list[str] = []
        with contextlib.ExitStack() as stack:
            stack.callback(builder.abort)
            for batch in stack.enter_context(contextlib.closing(self._converted(pending))):
                for entry, outcome in batch:
                    if (fault := _write(builder, entry, outcome)) is not None:
                        if self.preparation.config.on_error != "skip":
                            raise bad_record(entry.where, fault)
                        rejects.append(_reject_line(entry, fault))
                if self.on_batch:
                    self.on_batch(len(batch))
            if rejects:
                self.preparation.storage.write(
                    rejects_url(self.staging_url, pending.number), "".join(rejects).encode()
                )
            return builder.close(pending.records, digest=pending.digest())

    def _converted(self, pending: PendingPart) -> Generator[list[tuple[Entry, Outcome]], None, None]:
        """The batches in order. The tokenizer frees the GIL, so later ones are worked on in the meantime."""
        with ThreadPoolExecutor(_BATCHES_AHEAD) as threads:
            ahead: deque[Future[list[tuple[Entry, Outcome]]]] = deque()
            for batch in pending.batches:
                ahead.append(threads.submit(self._convert, batch))
                if len(ahead) > _BATCHES_AHEAD:
                    yield ahead.popleft().result()
            for future in ahead:
                yield future.result()

    def _convert(self, batch: list[bytes]) -> list[tuple[Entry, Outcome]]:
        entries = list(map(_thaw, batch))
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


def _thaw(data: bytes) -> Entry:
    key, where, packed, fault, record = pickle.loads(data)
    if packed is None:
        return Entry(key, where, None, fault, record)
    shape, kind, values, extras, notes, unused = packed
    return Entry(
        key, where, Example(shape, _CONTENTS[kind](*values), extras, set(notes), unused), fault, record
    )


def _reject_line(entry: Entry, fault: str) -> str:
    line = {"where": entry.where, "key": entry.key, "error": fault, "record": entry.record}
    return json.dumps(line, default=_as_json, skipkeys=True) + "\n"


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if hasattr(value, "tolist") else str(value)
