"""Giving columns to shards that exist. It writes new sidecars, and then a manifest that names them.

A table's columns get lower-case names, with `_` for a space or a hyphen, unless the user spells them.
"""

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from streampack.base.parallel import run_parts
from streampack.base.text import EncodingError, decode_text
from streampack.config.prepare import prepare_config
from streampack.errors import ConfigError, InputError, ShardError, did_you_mean
from streampack.formats.columns import Column, Scalar, encode_sidecar, make_column, scalar_kind, scalars_of
from streampack.formats.manifest import KIND_WORDS, ColumnKind, Manifest, ShardEntry, merge_kinds
from streampack.formats.names import is_shard_name
from streampack.formats.samples.record import KEY, record_key
from streampack.formats.splits import ALL
from streampack.formats.tar.folder import Folder, IndexedShard, open_index, open_sidecar
from streampack.formats.tar.reindex import beside_or_in_cache, opened_in_turn, store_manifest
from streampack.formats.tar.scan import iter_samples
from streampack.records.checks import as_text, is_missing, kind_of, listed, quote, with_plain_names
from streampack.records.record import CELLS, PLAIN, Record, singly
from streampack.records.shapes.index_columns import ColumnPicker
from streampack.records.shapes.values import snake_name
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import join, redact
from streampack.write.inputs.files import find_inputs
from streampack.write.inputs.formats import InputReader
from streampack.write.inputs.read_binary import tar_columns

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
        for source in find_inputs([path], storage, storage.cache_dir, remarks, ALL):
            name = source.name
            for record in singly(reader.read(source)):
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
            picker.accept(picked := picker.pick(cells, record.value_types))
            self.values[name] += picked

    def _address(self, key: str, shard: Any) -> Address:
        shard = None if is_missing(shard) else self._shard_named(as_text(shard, quote(_SHARD)).strip())
        if (match := _SAMPLE_ID.fullmatch(key := key.strip())) and is_shard_name(match[1].rpartition("/")[2]):
            if shard not in (None, key_shard := self._shard_named(match[1])):
                raise InputError(f"its key is in {key_shard}, but its shard is {shard}. Mend one of them.")
            return key_shard, int(match[2])
        return shard, key

    def _shard_named(self, label: str) -> str:
        """Return a name in the dataset, after any path or source's name."""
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
        """Return, for each sample of each shard, its row or -1. A record's key names all its samples."""
        taken: dict[int, str] = {}  # by row, the shard in which it was met
        rows_by_shard = [self._rows_in(shard, taken) for shard in shards]
        if unknown := [(address, row) for address, row in self._rows.items() if row not in taken]:
            (shard, key), row = unknown[0]
            what = f"sample {key}" if isinstance(key, int) else f"sample with the key {quote(key)}"
            raise InputError(
                f"{self._where(row)}: {shard or 'the dataset'} has no {what}. Of {len(self._rows):,} rows, "
                f"{len(unknown):,} name no sample. Mend or remove them."
            )
        return rows_by_shard

    def _rows_in(self, shard: IndexedShard, taken: dict[int, str]) -> np.ndarray:
        with open_index(shard, self._storage) as index:
            offsets, data = index.keys()
        text, ends, name = data.tobytes(), offsets.tolist(), shard.entry.name
        rows = np.full(shard.entry.samples, -1, np.int64)
        for sample in range(len(rows)):
            key = text[ends[sample] : ends[sample + 1]].decode(errors="surrogateescape")
            of_sample: list[Address] = [(None, key), (name, key), (name, sample)]
            record = record_key(key) if "#" in key else key
            of_record: list[Address] = [(None, record), (name, record)] if record != key else []
            matches = sorted(
                (self._rows[each], each in of_sample) for each in of_sample + of_record if each in self._rows
            )
            if len(matches) > 1:
                first, second = (self._where(row) for row, _ in matches[:2])
                raise InputError(f"{second}: {first} names the same sample. Keep one row for each.")
            for row, names_sample in matches:
                # A record's later samples go on with its row.
                if row in taken and (names_sample or key.endswith("#1")):
                    raise InputError(
                        f"{self._where(row)}: the key {quote(key)} is in {taken[row]} and again in {name}. "
                        f"Add a column {_SHARD!r}, or give the sample's id as its key, as in {name}#{sample}."
                    )
                rows[sample], taken[row] = row, name
        return rows


Changes = dict[str, dict[int, Scalar]]  # of one shard: by column, the new values of some samples


@dataclasses.dataclass
class AddedColumns:
    manifest: Manifest
    place: str
    given: dict[str, int]  # by column, the samples that it was given for
    notes: list[str]


def add_columns(
    url: str,
    storage: Storage,
    names: Sequence[str],
    table: str | None = None,
    *,
    encoding: str = "utf-8",
    to_cache: bool = False,
    processes: int = 1,
    ray_address: str | None = None,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> AddedColumns:
    """Add columns from the file `table`, or else from the samples' stored fields.

    Other samples keep what they had.
    """
    notes: list[str] = []
    with opened_in_turn(url, storage, {}) as folder:
        assert folder.manifest is not None
        shards = [shard for entry in folder.manifest.shards if (shard := folder.listed(entry.name))]
        changes: Generator[Changes, None, None]
        if table is None:
            job = functools.partial(_stored_values, names, storage)
            changes = run_parts(
                job,
                shards,
                processes=min(processes, len(shards)),
                ray_address=ray_address,
                describe=lambda shard: shard.name,
            )
        else:
            keyed = KeyedValues(
                table, names, [shard.entry.name for shard in shards], storage, notes, encoding
            )
            names, changes = (
                list(keyed.values),
                (_keyed_values(keyed, rows) for rows in keyed.rows_of(shards)),
            )
        # They wait in the cache, so that nothing is stored beside the shards until all is known to be right.
        drafts = _Drafts(folder, names)
        try:
            with contextlib.closing(changes):
                for done, (shard, shard_changes) in enumerate(zip(shards, changes, strict=True), 1):
                    drafts.add(shard, shard_changes)
                    advance(done, len(shards))
            manifest = drafts.manifest()
            store = functools.partial(drafts.store, manifest)
            place = beside_or_in_cache(folder, store, notes, to_cache=to_cache)
        finally:
            storage.remove_folder(drafts.url)
    return AddedColumns(manifest, redact(place), {name: drafts.given[name] for name in names}, notes)


def _keyed_values(keyed: KeyedValues, rows: np.ndarray) -> Changes:
    pairs = [(sample, row) for sample, row in enumerate(rows.tolist()) if row >= 0]
    return {name: {sample: values[row] for sample, row in pairs} for name, values in keyed.values.items()}


def _stored_values(names: Sequence[str], storage: Storage, shard: IndexedShard) -> Changes:
    with open_index(shard, storage) as index:
        starts = index.per_sample("starts", np.int64)
    with storage.open(shard.url) as file:
        stream = UnpackedStream(file, f"Shard {shard.name}")
        rows = _pick_all(names, iter_samples(stream, f"Shard {shard.name}"), shard.name)
    firsts, records = np.unique(starts, return_inverse=True)  # the samples of one record share its bytes
    if len(rows) != len(firsts) or storage.size(shard.url) != shard.entry.size:
        raise ShardError(f"Shard {shard.name} has changed since it was indexed. Run `streampack verify`.")
    sample_rows = [rows[record] for record in records.tolist()]
    return {
        name: {sample: row[at] for sample, row in enumerate(sample_rows) if row[at] is not None}
        for at, name in enumerate(names)
    }


def _pick_all(
    names: Sequence[str], samples: Iterable[tuple[str, dict[str, bytes]]], shard: str
) -> list[list[Scalar]]:
    """A field is a key of the sample's JSON, or a file such as `score.npy`, `lang.txt` or `cls`."""
    pickers = [ColumnPicker([name]) for name in names]
    wanted = set(map(snake_name, names))
    stems, rows = {"json", *(name.partition(".")[0] for name in wanted)}, []
    for key, files in samples:
        try:
            record = tar_columns(
                {file: files[file] for file in files if snake_name(file).partition(".")[0] in stems}
            )
            cells = {
                name
                for name, value in record.items()
                if isinstance(value, bytes) and snake_name(name) in wanted
            }
            record |= {name: _cell_text(name, record[name]) for name in cells}
            row: list[Scalar] = []
            for picker in pickers:
                picker.accept(picked := picker.pick(record, CELLS if picker.names[0] in cells else PLAIN))
                row += picked
        except (InputError, ConfigError) as error:
            raise InputError(f"Shard {shard}, sample {key!r}: " + str(error)) from None
        rows.append(row)
    return rows


def _cell_text(field: str, data: bytes) -> str:
    try:
        return decode_text(data, keep_newlines=True).strip()
    except EncodingError as error:
        raise InputError(f"its {field} cannot be read ({error}). Save text as UTF-8.") from None


class _Drafts:
    """The new sidecars of a folder's shards."""

    def __init__(self, folder: Folder, names: Sequence[str]) -> None:
        assert folder.manifest is not None
        self._folder, self._storage, self._old, self._names = folder, folder.storage, folder.manifest, names
        self.url = folder.cache_url + ".sidecars"
        self.given: Counter[str] = Counter()
        self._entries: list[ShardEntry] = []
        self._kinds: dict[str, dict[str, ColumnKind]] = {}

    def add(self, shard: IndexedShard, changes: Changes) -> None:
        entry, content, columns, revision = shard.entry, None, dict[str, Column](), 0
        if entry.sidecar:
            with open_sidecar(shard, self._storage) as old:
                content, columns, revision = old.content(), old.columns(), old.revision + 1
        for name, values in changes.items():
            self.given[name] += len(values)
            if values and (column := _changed(name, columns.pop(name, None), values, shard)):
                columns[name] = column
        data, sidecar = encode_sidecar(entry, content, columns, revision)
        if sidecar.columns != (entry.sidecar.columns if entry.sidecar else {}):
            entry = entry.model_copy(update={"sidecar": sidecar})
            self._storage.write(join(self.url, entry.files[-1]), data)
        self._entries.append(entry)
        self._kinds[entry.name] = {name: column.kind for name, column in columns.items()}

    def manifest(self) -> Manifest:
        for name in self._names:
            if not self.given[name]:
                raise ConfigError(
                    f"No sample in {self._folder.name} stores a field {name!r}. Check the name, or give the "
                    "values in a file, with --columns-from."
                )
        return self._old.model_copy(
            update={"shards": tuple(self._entries), "columns": merge_kinds(self._kinds)}
        )

    def store(self, manifest: Manifest, place: str) -> None:
        """Old sidecars stay, for the jobs that are reading them."""
        home = self._folder.home
        for old, new in zip(self._old.shards, manifest.shards, strict=True):
            for name in new.files[1:]:
                if (source := home if name in old.files else self.url) != place:
                    self._storage.write(join(place, name), self._storage.read(join(source, name)))
        store_manifest(self._folder, place, manifest)


def _changed(name: str, old: Column | None, new: dict[int, Scalar], shard: IndexedShard) -> Column | None:
    values: list[Scalar] = scalars_of(old) if old else [None] * shard.entry.samples
    for sample, value in new.items():
        values[sample] = value
    if len(kinds := {scalar_kind(value) for value in values if value is not None}) > 1:
        raise InputError(
            f"The column {name!r} of shard {shard.name} would hold both "
            f"{' and '.join(sorted(KIND_WORDS[kind] for kind in kinds))}. Give every sample a new value, or "
            "choose another name."
        )
    return make_column(name, values)
