"""A job's parts: runs of records, which are cut by their content alone."""

import io
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from streampack.config.prepare import PrepareConfig
from streampack.formats.columns import Scalar
from streampack.formats.keys import make_key
from streampack.formats.samples.record import Sample
from streampack.formats.samples.tokens import TokenRows
from streampack.records.shapes.content import (
    TOKEN_SHAPE,
    Answers,
    Conversation,
    Document,
    Example,
    Tokens,
    ids_digest,
)
from streampack.records.shapes.recognise import narrowest
from streampack.write.build import BATCH_EXAMPLES, BATCH_SIZE

_CONTENTS = (Document, Conversation, Tokens, Answers)
_SAMPLE_OVERHEAD = 2048  # about what tar headers and padding add to a sample


class Entry(NamedTuple):
    """One record of the job. It has an example or a fault, and keeps `record` if it may be rejected."""

    key: str
    where: str
    example: Example | None
    fault: str | None
    record: Any

    def freeze(self) -> tuple[int, bytes]:
        """Return its size, and bytes that are the same in every run.

        Only this job's own processes read them.
        """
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
                example.media,
            )
            size = example.size()
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, 5)
        pickler.fast = True  # the memo would make the bytes depend on which strings happen to be shared
        pickler.dump((self.key, self.where, packed, self.fault, self.record))
        if self.record is not None:  # it may hold far more than the example does, such as an unused image
            size += max(buffer.tell() - 8 * (size + _SAMPLE_OVERHEAD), 0)
        if example:  # what goes into the sidecar is not counted, so that it moves no shard's end
            pickler.dump((example.digest, example.scalars))
        return size, buffer.getvalue()


class TokenRun(NamedTuple):
    """Consecutive records of one input that are plain token ids. They travel and are written together."""

    input_number: int
    input_name: str
    before: int  # the input's records before these
    rows: TokenRows
    unused: dict[str, str]
    scalars: list[tuple[Scalar, ...]]  # for each row, if there are `index_columns`

    def sizes(self) -> np.ndarray:
        """Return the records' sizes, as `Entry.freeze` would give them."""
        return np.diff(self.rows.bounds) * (4 if self.rows.mask is None else 8)

    def cut(self, first: int, end: int) -> "TokenRun":
        return self._replace(
            before=self.before + first, rows=self.rows.cut(first, end), scalars=self.scalars[first:end]
        )

    def keys(self) -> list[str]:
        return [make_key(self.input_number, self.before + at) for at in range(1, len(self.rows.bounds))]

    def entries(self) -> Iterator[Entry]:
        for at, key in enumerate(self.keys()):
            ids, mask, _ = self.rows.cut(at, at + 1)
            example = Example(TOKEN_SHAPE, Tokens([Sample(narrowest(ids), mask)]), unused=self.unused)
            example.digest, example.scalars = ids_digest(ids), self.scalars[at] if self.scalars else ()
            record = {"input_ids": ids} | ({} if mask is None else {"loss_mask": mask})
            yield Entry(key, f"{self.input_name}, row {self.before + at + 1}", example, None, record)


Batch = list[bytes] | TokenRun  # the list holds frozen entries


@dataclass
class PendingPart:
    """Its batches are read as they are asked for, so that reading and tokenising overlap in one process."""

    number: int
    coming: Iterator[Batch] | None
    batches: list[Batch] = field(default_factory=list)

    def __iter__(self) -> Iterator[Batch]:
        yield from self.batches[:]
        for batch in self.coming or ():
            self.batches.append(batch)
            yield batch

    def whole(self) -> "PendingPart":
        """Read all its batches, as is needed before the next part is asked for or this one is pickled."""
        self.batches += self.coming or ()
        self.coming = None
        return self

    @property
    def records(self) -> int:
        return sum(
            len(each.rows.bounds) - 1 if isinstance(each, TokenRun) else len(each)
            for each in self.whole().batches
        )

    def digest(self) -> str:
        digest = xxh3_128()
        for batch in self.whole().batches:
            if isinstance(batch, TokenRun):
                place = batch.input_number, batch.input_name, batch.before, batch.unused, batch.scalars
                digest.update(repr(place).encode())
                for array in batch.rows:
                    digest.update(b"-" if array is None else array.data)
            else:
                digest.update(b"".join(batch))
        return digest.hexdigest()

    def describe(self) -> str:
        first = next(entries_of(self.whole().batches[0]))
        return f"part {self.number} ({self.records:,} records from {first.where})"


def cut_parts(
    entries: Iterable[tuple[int, bytes] | TokenRun], config: PrepareConfig
) -> Iterator[PendingPart]:
    """Yield parts of about one shard each."""
    batches = _batches(entries, config)
    for number, first in enumerate(batches):
        assert first is not None
        yield PendingPart(number, iter(lambda: next(batches, None), None), [first])


def _batches(
    entries: Iterable[tuple[int, bytes] | TokenRun], config: PrepareConfig
) -> Iterator[Batch | None]:
    """Yield batches, with None between parts.

    A part ends at the same record whether records come singly or in runs.
    """
    batch: list[bytes] = []
    records = part_size = batch_size = 0
    for entry in entries:
        if isinstance(entry, TokenRun):
            yield from [batch] if batch else ()
            batch, batch_size = [], 0
            while count := len(totals := part_size + np.cumsum(entry.sizes() + _SAMPLE_OVERHEAD)):
                fitting = int(np.searchsorted(totals, config.max_shard_bytes, "right"))
                if taken := max(min(fitting, config.max_shard_samples - records), 0 if records else 1):
                    yield entry.cut(0, taken)
                    records, part_size = records + taken, int(totals[taken - 1])
                if taken < count:
                    yield None
                    records = part_size = 0
                entry = entry.cut(taken, count)
            continue
        size, data = entry
        is_full = records and (
            part_size + size + _SAMPLE_OVERHEAD > config.max_shard_bytes
            or records >= config.max_shard_samples
        )
        if batch and (is_full or len(batch) >= BATCH_EXAMPLES or batch_size >= BATCH_SIZE):
            yield batch
            batch, batch_size = [], 0
        if is_full:
            yield None
            records = part_size = 0
        batch.append(data)
        records, part_size, batch_size = records + 1, part_size + size + _SAMPLE_OVERHEAD, batch_size + size
    yield from [batch] if batch else ()


def entries_of(batch: Batch) -> Iterator[Entry]:
    return batch.entries() if isinstance(batch, TokenRun) else map(_thaw, batch)


def _thaw(data: bytes) -> Entry:
    file = io.BytesIO(data)
    key, where, packed, fault, record = pickle.load(file)
    if packed is None:
        return Entry(key, where, None, fault, record)
    shape, kind, values, extras, notes, unused, media = packed
    digest, scalars = pickle.load(file)
    example = Example(shape, _CONTENTS[kind](*values), extras, set(notes), unused, digest, scalars, media)
    return Entry(key, where, example, fault, record)
