"""A user's file of values by sample, and the samples of a dataset that its rows name."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streampack.config.prepare import prepare_config
from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.formats.column_builder import Scalar
from streampack.formats.samples.record import KEY, record_key
from streampack.formats.tar.folder import IndexedShard, open_index
from streampack.formats.tar.names import is_shard_name
from streampack.records.checks import as_text, is_missing, kind_of, listed, quote, with_plain_names
from streampack.records.record import Record, TokenColumns
from streampack.records.shapes.scalars import ColumnPicker
from streampack.records.shapes.values import snake_name
from streampack.storage.files import Storage
from streampack.write.inputs.formats import InputReader
from streampack.write.inputs.listing import find_inputs

_KEYS, _SHARD = (KEY, "key"), "shard"
_KEY_HELP = f"Name each row's sample in a column {KEY!r} or 'key'."
_SAMPLE_ID = re.compile(r"(.+)#([0-9]{1,9})")

Address = tuple[str | None, str | int]  # a shard's name if it is given, and a key or a sample's number


class _KeyedTable:
    """What the readers of files ask of their caller."""

    def is_header(self, cells: Iterable[str]) -> bool:
        names = list(filter(None, map(snake_name, cells)))
        return len(names) > 1 and not set(names).isdisjoint(_KEYS)

    def no_header(self, columns: str) -> str:
        return f"no header has a key and a further column; the columns seem to be {columns}. {_KEY_HELP}"

    def is_message(self, value: Any) -> bool:
        return False


class KeyedValues:
    """The whole file, in memory. Without `names`, every column but the key and the shard is taken."""

    def __init__(
        self,
        path: str,
        names: Sequence[str],
        shards: Sequence[str],
        storage: Storage,
        remarks: list[str],
        encoding: str,
    ) -> None:
        self._storage, self._shards, self._names = storage, set(shards), names
        self._rows: dict[Address, int] = {}
        self._places: list[tuple[str, str]] = []
        self._pickers = {name: ColumnPicker([name]) for name in names}
        self._prefix: str | None = None  # what the rows put before the names of shards
        self._seen: set[str] = set()
        self.values: dict[str, list[Scalar]] = {name: [] for name in names}
        reader = InputReader(storage, prepare_config(encoding=encoding), _KeyedTable(), remarks)
        for source in find_inputs([path], storage, storage.cache_dir, remarks):
            name = source.name
            for record in _singly(reader.read(source)):
                self._places.append((name, record.place))
                try:
                    self._add(record)
                except (InputError, ConfigError) as error:
                    raise InputError(f"{self._where(-1)}: " + str(error)) from None
        if not self._rows or not self.values:
            raise InputError(f"{path} holds no row with a key and a value.")
        for name, values in self.values.items():
            if all(value is None for value in values):
                fix = did_you_mean(name, self._seen - {name}) or " Name those to take with --column."
                raise InputError(
                    f"No row of {path} has a value in {name!r}; it has {listed(sorted(self._seen))}.{fix}"
                )

    def _where(self, row: int) -> str:
        return ", ".join(self._places[row])

    def _add(self, record: Record) -> None:
        if record.fault:
            raise InputError(record.fault)
        if not isinstance(record.value, Mapping):
            raise InputError(
                f"a row must be an object with named fields, but this is {kind_of(record.value)}."
            )
        cells, row = with_plain_names(record.value), len(self._rows)
        key = next((name for name in _KEYS if name in cells), None)
        if key is None or is_missing(cells[key]):
            raise InputError(f"it has no key. {_KEY_HELP}")
        address = self._address(as_text(cells.pop(key), quote(key)), cells.pop(_SHARD, None))
        if (first := self._rows.setdefault(address, row)) != row:
            raise InputError(f"{self._where(first)} names the same sample. Keep one row for each.")
        if not self._seen.issuperset(cells):
            self._seen.update(cells)
            for name in () if self._names else cells:
                if name not in self.values and not name.startswith("__"):  # as in pandas' own index
                    self._pickers[name], self.values[name] = ColumnPicker([name]), [None] * row
        for name, picker in self._pickers.items():
            picker.accept(picked := picker.pick(cells, record.spelling))
            self.values[name] += picked

    def _address(self, key: str, shard: Any) -> Address:
        shard = None if is_missing(shard) else self._shard_named(as_text(shard, quote(_SHARD)).strip())
        if (match := _SAMPLE_ID.fullmatch(key := key.strip())) and is_shard_name(match[1].rpartition("/")[2]):
            if shard not in (None, own := self._shard_named(match[1])):
                raise InputError(f"its key is in {own}, but its shard is {shard}. Mend one of them.")
            return own, int(match[2])
        return shard, key

    def _shard_named(self, label: str) -> str:
        """A name in the dataset, after any path or source's name."""
        starts = [0, *(at + 1 for at, letter in enumerate(label) if letter == "/")]
        start = next((at for at in starts if label[at:] in self._shards), None)
        if start is None:
            raise InputError(f"the dataset has no shard {quote(label)}. Its first is {min(self._shards)!r}.")
        if start and self._prefix not in (None, label[:start]):
            raise InputError(
                f"it names a shard in {quote(label[:start])}, and earlier rows one in {quote(self._prefix)}. "
                "Keep only the rows of this dataset."
            )
        self._prefix = label[:start] or self._prefix
        return label[start:]

    def rows_of(self, shards: Sequence[IndexedShard]) -> list[np.ndarray]:
        """For each sample of each shard, its row or -1. A record's key names all its samples."""
        taken: dict[int, str] = {}  # by row, the shard in which it was met
        found = [self._rows_in(shard, taken) for shard in shards]
        if unknown := [(address, row) for address, row in self._rows.items() if row not in taken]:
            (shard, key), row = unknown[0]
            what = f"sample {key}" if isinstance(key, int) else f"sample with the key {quote(key)}"
            raise InputError(
                f"{self._where(row)}: {shard or 'the dataset'} has no {what}. Of {len(self._rows):,} rows, "
                f"{len(unknown):,} name no sample. Mend or remove them."
            )
        return found

    def _rows_in(self, shard: IndexedShard, taken: dict[int, str]) -> np.ndarray:
        with open_index(shard, self._storage) as index:
            offsets, data = index.keys()
        text, ends, name = data.tobytes(), offsets.tolist(), shard.entry.name
        rows = np.full(shard.entry.samples, -1, np.int64)
        for sample in range(len(rows)):
            key = text[ends[sample] : ends[sample + 1]].decode(errors="surrogateescape")
            own: list[Address] = [(None, key), (name, key), (name, sample)]
            record = record_key(key) if "#" in key else key
            of_record: list[Address] = [(None, record), (name, record)] if record != key else []
            found = sorted((self._rows[each], each in own) for each in own + of_record if each in self._rows)
            if len(found) > 1:
                first, second = (self._where(row) for row, _ in found[:2])
                raise InputError(f"{second}: {first} names the same sample. Keep one row for each.")
            for row, is_own in found:
                if row in taken and (is_own or key.endswith("#1")):  # later ones go on with their record
                    raise InputError(
                        f"{self._where(row)}: the key {quote(key)} is in {taken[row]} and again in {name}. "
                        f"Add a column {_SHARD!r}, or give the sample's id as its key, as in {name}#{sample}."
                    )
                rows[sample], taken[row] = row, name
        return rows


def _singly(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        yield from record.value.records() if isinstance(record.value, TokenColumns) else (record,)
