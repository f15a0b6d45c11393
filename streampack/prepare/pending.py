"""A job's parts: runs of records, cut by their content alone."""

import io
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from streampack.config.prepare import PrepareConfig
from streampack.prepare.build import BATCH_EXAMPLES, BATCH_SIZE
from streampack.prepare.keys import make_key
from streampack.prepare.records.content import TOKEN_SHAPE, Conversation, Document, Example, Tokens
from streampack.prepare.records.token_fields import narrowest
from streampack.sample.record import Sample
from streampack.sample.tokens import TokenRows

_CONTENTS = (Document, Conversation, Tokens)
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


class Block(NamedTuple):
    """Consecutive records of one input that are plain token ids. They travel and are written together."""

    input_number: int
    input_name: str
    before: int  # the input's records before these
    rows: TokenRows
    unused: dict[str, str]

    def sizes(self) -> np.ndarray:
        """As `Entry.freeze` would give them."""
        return np.diff(self.rows.bounds) * (4 if self.rows.mask is None else 8)

    def cut(self, first: int, end: int) -> "Block":
        return self._replace(before=self.before + first, rows=self.rows.cut(first, end))

    def keys(self) -> list[str]:
        return [make_key(self.input_number, self.before + at) for at in range(1, len(self.rows.bounds))]

    def entries(self) -> Iterator[Entry]:
        for at, key in enumerate(self.keys()):
            ids, mask, _ = self.rows.cut(at, at + 1)
            example = Example(TOKEN_SHAPE, Tokens([Sample(narrowest(ids), mask)]), unused=self.unused)
            record = {"input_ids": ids} | ({} if mask is None else {"loss_mask": mask})
            yield Entry(key, f"{self.input_name}, row {self.before + at + 1}", example, None, record)


@dataclass
class PendingPart:
    number: int
    batches: list[list[bytes] | Block] = field(default_factory=list)  # lists hold frozen entries
    records: int = 0

    def digest(self) -> str:
        digest = xxh3_128()
        for batch in self.batches:
            if isinstance(batch, Block):
                place = (
                    batch.input_number,
                    batch.input_name,
                    batch.before,
                    batch.unused,
                    batch.rows.mask is None,
                )
                digest.update(repr(place).encode())
                for array in filter(lambda each: each is not None, batch.rows):
                    digest.update(np.asarray(array).data)
            else:
                digest.update(b"".join(batch))
        return digest.hexdigest()

    def describe(self) -> str:
        first = next(entries_of(self.batches[0]))
        return f"part {self.number} ({self.records:,} records from {first.where})"


class _Cutter:
    """A part ends at the same record whether records come one by one or in blocks."""

    def __init__(self, config: PrepareConfig) -> None:
        self._config, self.pending = config, PendingPart(0)
        self._part_size = self._batch_size = 0

    def _next_part(self) -> PendingPart:
        full, self.pending, self._part_size = self.pending, PendingPart(self.pending.number + 1), 0
        return full

    def add(self, size: int, data: bytes) -> PendingPart | None:
        """The part that this entry did not fit into, if there is one."""
        is_over = self._part_size + size + _SAMPLE_OVERHEAD > self._config.max_shard_bytes
        is_full = self.pending.records and (is_over or self.pending.records >= self._config.max_shard_samples)
        full = self._next_part() if is_full else None
        batch = self.pending.batches[-1] if self.pending.batches else None
        if not isinstance(batch, list) or len(batch) >= BATCH_EXAMPLES or self._batch_size >= BATCH_SIZE:
            self.pending.batches.append(batch := [])
            self._batch_size = 0
        batch.append(data)
        self.pending.records += 1
        self._part_size += size + _SAMPLE_OVERHEAD
        self._batch_size += size
        return full

    def add_block(self, block: Block) -> Iterator[PendingPart]:
        while count := len(totals := self._part_size + np.cumsum(block.sizes() + _SAMPLE_OVERHEAD)):
            fitting = int(np.searchsorted(totals, self._config.max_shard_bytes, "right"))
            room = self._config.max_shard_samples - self.pending.records
            taken = max(min(fitting, room), 0 if self.pending.records else 1)
            if taken:
                self.pending.batches.append(block.cut(0, taken))
                self.pending.records += taken
                self._part_size = int(totals[taken - 1])
            if taken < count:
                yield self._next_part()
            block = block.cut(taken, count)


def cut_parts(entries: Iterable[tuple[int, bytes] | Block], config: PrepareConfig) -> Iterator[PendingPart]:
    """Parts of about one shard each."""
    cutter = _Cutter(config)
    for entry in entries:
        if isinstance(entry, Block):
            yield from cutter.add_block(entry)
        elif full := cutter.add(*entry):
            yield full
    if cutter.pending.records:
        yield cutter.pending


def entries_of(batch: list[bytes] | Block) -> Iterator[Entry]:
    return batch.entries() if isinstance(batch, Block) else map(_thaw, batch)


def _thaw(data: bytes) -> Entry:
    key, where, packed, fault, record = pickle.loads(data)
    if packed is None:
        return Entry(key, where, None, fault, record)
    shape, kind, values, extras, notes, unused = packed
    return Entry(
        key, where, Example(shape, _CONTENTS[kind](*values), extras, set(notes), unused), fault, record
    )
