"""Giving columns to shards that exist. It writes new sidecars, and then a manifest that names them."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence

import numpy as np

from streampack.base.parallel import run_parts
from streampack.base.text import EncodingError, decode_text
from streampack.errors import ConfigError, InputError, ShardError
from streampack.formats.column_builder import Scalar, make_column, scalar_kind, scalars_of
from streampack.formats.columns import Column, encode_sidecar
from streampack.formats.manifest import KIND_WORDS, ColumnKind, Manifest, ShardEntry, merge_kinds
from streampack.formats.tar.folder import Folder, IndexedShard, open_index, open_sidecar
from streampack.formats.tar.scan import iter_samples
from streampack.formats.tar.sidecars import beside_or_in_cache, opened_in_turn, store_manifest
from streampack.records.record import CELLS, PLAIN
from streampack.records.shapes.scalars import ColumnPicker
from streampack.records.shapes.values import snake_name
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import join, redact
from streampack.write.inputs.read_binary import tar_columns
from streampack.write.keyed import KeyedValues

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
    """From the file `table`, or else from the samples' stored fields. Other samples keep what they had."""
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
                for done, (shard, own) in enumerate(zip(shards, changes, strict=True), 1):
                    drafts.add(shard, own)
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
    own = [rows[record] for record in records.tolist()]
    return {
        name: {sample: row[at] for sample, row in enumerate(own) if row[at] is not None}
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
