"""Building a shard's index from its bytes. The writer uses this too, so both give the same index."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.checks import FormatError
from streampack.base.tables import make_table
from streampack.errors import ShardError
from streampack.sample import tokens
from streampack.sample.fields import Field
from streampack.shards.index import (
    BLOCK_SAMPLES,
    EXTENT,
    EXTENT_BYTES,
    FILE,
    MAX_FRAME_BYTES,
    IndexHeader,
    encode_index,
)
from streampack.shards.manifest import MAX_SHARD_SAMPLES, ShardSummary
from streampack.shards.tar import headers, measure, npy
from streampack.shards.tar.checksum import checksum_spans
from streampack.shards.tar.scan import Chunk, scan_chunks
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import redact

MAX_FIELDS = 4096
_ROLES = {
    "input_ids": measure.IDS,
    "loss_mask": measure.MASK,
    "labels": measure.LABELS,
    "attention_mask": measure.ATTENTION,
}


class Indexer:
    """Takes a shard's chunks in order. `declared` fields override what their arrays suggest."""

    def __init__(self, name: str, field_map: Mapping[str, str]) -> None:
        self._name, self._field_map = name, dict(field_map)
        self._role_of = {
            file: code if file.endswith("npy") else measure.UNUSUAL
            for role, code in _ROLES.items()
            for file in tokens.files_for(role, field_map)
        }
        self._numbers: dict[int, int] = {}
        self._names: list[str] = []
        self._roles = np.empty(0, np.int64)
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._samples = self._untokenized = 0
        self._plain = True

    def _number_fields(self, chunk: Chunk) -> np.ndarray:
        hashes, firsts, inverse = np.unique(chunk.members["field_hash"], True, True)
        for at in np.argsort(firsts):
            if hashes[at] not in self._numbers:
                self._numbers[int(hashes[at])] = len(self._names)
                self._names.append(chunk.field(firsts[at]))
                self._roles = np.append(self._roles, self._role_of.get(self._names[-1], measure.OTHER))
                if len(self._names) > MAX_FIELDS:
                    raise ShardError(
                        f"Shard {self._name} has over {MAX_FIELDS} field names, such as {self._names[-1]!r}. "
                        "A key ends at the first dot of a file name: take the dots out of the keys."
                    )
        return np.array([self._numbers[value] for value in hashes.tolist()], np.int64)[inverse]

    def _read_unusual(
        self, chunk: Chunk, facts: np.ndarray, edges: np.ndarray, unusual: np.ndarray
    ) -> np.ndarray:
        spans = np.split(edges, np.cumsum(facts["edges"])[:-1])
        for sample in np.flatnonzero(unusual).tolist():
            try:
                found = tokens.read_tokens(chunk.files(sample), self._field_map)
            except FormatError as error:
                raise ShardError(
                    f"Shard {self._name}, sample {chunk.key(sample)!r}: {error}. Mend the sample, or name "
                    "the right files in data.fields."
                ) from None
            if found is None:
                self._untokenized += 1
                continue
            ids, mask = found
            self._plain = False
            spans[sample] = np.flatnonzero(np.diff(mask, prepend=False, append=False)).astype(np.int32)
            facts[sample] = len(ids), mask[1:].sum(), ids.max(initial=0), len(spans[sample])
        return np.concatenate(spans)

    def add(self, chunk: Chunk) -> None:
        members, bounds = chunk.members, chunk.bounds
        self._samples += len(chunk)
        if self._samples > MAX_SHARD_SAMPLES:
            raise ShardError(
                f"Shard {self._name} has over {MAX_SHARD_SAMPLES:,} samples. Split it into several."
            )
        fields = self._number_fields(chunk)
        roles = self._roles[fields]
        arrays = measure.describe_arrays(chunk.raw, members)
        facts, edges, unusual = measure.measure_samples(chunk.raw, members, arrays, roles, bounds)
        counts = np.diff(bounds)
        owners = np.repeat(np.arange(len(chunk)), counts)
        for role in self._field_map.keys() - {"input_ids"}:  # a mask that the user named must be there
            unusual |= np.bincount(owners[roles == _ROLES[role]], minlength=len(chunk)) == 0
        if unusual.any():
            edges = self._read_unusual(chunk, facts, edges, unusual)
        first, last = members.take(bounds[:-1]), members.take(bounds[1:] - 1)
        starts = np.ascontiguousarray(first["header"])
        sizes = last["data"] + -(-last["size"] // headers.BLOCK) * headers.BLOCK - starts
        if sizes.max(initial=0) > headers.MAX_SAMPLE_BYTES:
            raise ShardError(f"Shard {self._name}: sample {chunk.key(int(sizes.argmax()))!r} is over 1 GiB.")
        key_sizes = first["key_size"]
        key_bytes = span_indices(first["name"], key_sizes)
        table = make_table(
            FILE,
            len(members),
            field=fields,
            offset=members["data"] - starts[owners],
            size=members["size"],
            skip=arrays["skip"],
            type=arrays["code"],
        )
        per_token = (arrays["code"] > 0) & (arrays["rows"] == facts["length"][owners])
        parts = {
            "facts": facts,
            "edges": edges,
            "starts": starts + chunk.offset,
            "sizes": sizes.astype(np.int32),
            "checksums": checksum_spans(chunk.raw, starts, sizes),
            "members": table,
            "member_counts": counts,
            "trailing": np.where(per_token, arrays["trailing"], -1),
            "keys": chunk.names[key_bytes],
            "key_sizes": key_sizes.copy(),
            "key_hashes": first["key_hash"].copy(),
        }
        for name, part in parts.items():
            self._parts[name].append(part)

    def _refuse_split_samples(self, columns: Mapping[str, np.ndarray], hashes: np.ndarray) -> None:
        """A key may return as a new sample, but not with only the files that it lacked before."""
        order = np.argsort(hashes, kind="stable")
        fields, bounds = columns["members"]["field"], columns["member_offsets"]
        for at in np.flatnonzero(np.diff(hashes[order]) == 0):
            one, other = (set(fields[bounds[sample] : bounds[sample + 1]]) for sample in order[at : at + 2])
            if not one & other:
                start, end = columns["key_offsets"][order[at] : order[at] + 2]
                key = columns["keys"][start:end].tobytes().decode(errors="replace")
                raise ShardError(
                    f"Shard {self._name}: the files of sample {key!r} are not next to each other. "
                    "Pack it again in name order (tar --sort=name)."
                )

    def _describe_fields(self, members: np.ndarray, trailing: np.ndarray) -> dict[str, Field]:
        fields = {}
        for number, name in enumerate(self._names):
            if name in self._role_of:
                continue
            rows = members["field"] == number
            codes, shapes = members["type"][rows], trailing[rows]
            if (
                name.endswith(".npy")
                and shapes[0] >= 0
                and (codes == codes[0]).all()
                and (shapes == shapes[0]).all()
            ):
                dtype = npy.dtype_of(int(codes[0])).name
                fields[name] = Field(kind="token", dtype=dtype, shape=npy.trailing_shape(int(shapes[0])))
            else:
                fields[name] = Field(kind="sample" if name.endswith(("npy", "json")) else "bytes")
        return fields

    def finish(
        self,
        *,
        size: int,
        digest: str,
        end: int,
        compression: str,
        frames: Sequence[tuple[int, int]] = (),
        declared: Mapping[str, Field] | None = None,
    ) -> bytes:
        """The index file. `frames` are the raw and stored offsets at which each zstd frame ends."""
        joined = {name: np.concatenate(parts) for name, parts in self._parts.items()}
        lengths, losses, tops, edge_counts = (
            joined["facts"][name] for name in ("length", "loss", "top_id", "edges")
        )
        columns = {"lengths": lengths, "loss_tokens": losses}
        columns |= {
            name: joined[name] for name in ("starts", "sizes", "checksums", "members", "keys", "edges")
        }
        columns["member_offsets"] = offsets_of(joined["member_counts"])
        columns["key_offsets"] = offsets_of(joined["key_sizes"])
        columns["edge_offsets"] = offsets_of(edge_counts)
        self._refuse_split_samples(columns, joined["key_hashes"])
        starts, ends = joined["starts"], joined["starts"] + joined["sizes"]
        columns["extents"] = _plain_extents(starts, end)
        if compression == "zstd" and (extents := _frame_extents(starts, ends, frames)) is not None:
            compression, columns["extents"] = "zstd-frames", extents
        ids, masks = (
            np.flatnonzero(np.isin(self._roles, roles)).tolist()
            for roles in ([measure.IDS], [measure.MASK, measure.LABELS])
        )
        plain = self._plain and len(ids) == 1 and len(masks) <= 1
        fields = self._describe_fields(joined["members"], joined["trailing"])
        for name, field in (declared or {}).items():
            if name in fields and (
                field.kind != "token" or fields[name] == field.model_copy(update={"pad": 0})
            ):
                fields[name] = field
        summary = ShardSummary(
            size=size,
            digest=digest,
            samples=len(lengths),
            tokens=int(lengths.sum(dtype=np.int64)),
            loss_tokens=int(losses.sum(dtype=np.int64)),
            max_length=int(lengths.max(initial=0)),
            max_token_id=int(tops.max(initial=0)),
            untokenized=self._untokenized,
        )
        header = IndexHeader.model_construct(
            summary=summary,
            compression=compression,
            end=end,
            names=self._names,
            fields=fields,
            field_map=self._field_map,
            ids_field=ids[0] if plain else None,
            mask_field=masks[0] if plain and masks else None,
            mask_is_labels=bool(plain and masks and self._roles[masks[0]] == measure.LABELS),
        )
        return encode_index(header, columns)


def _plain_extents(starts: np.ndarray, end: int) -> np.ndarray:
    numbers = np.arange(len(starts))
    firsts = numbers[(numbers % BLOCK_SAMPLES == 0) | (np.diff(starts // EXTENT_BYTES, prepend=-1) > 0)]
    offsets = np.append(starts[firsts], end)
    return make_table(
        EXTENT, len(offsets), first_sample=np.append(firsts, len(starts)), raw=offsets, stored=offsets
    )


def _frame_extents(
    starts: np.ndarray, ends: np.ndarray, frames: Sequence[tuple[int, int]]
) -> np.ndarray | None:
    """The frames as extents, if they hold whole samples and few enough to decompress in memory."""
    raw, stored = np.array([(0, 0), *frames], np.int64).T
    firsts = np.searchsorted(starts, raw)
    if (np.searchsorted(ends, raw, "right") != firsts).any():
        return None
    largest_frame = max(np.diff(raw).max(initial=0), np.diff(stored).max(initial=0))
    largest_sample = int((ends - starts).max(initial=0))
    if largest_frame > min(largest_sample + 2 * EXTENT_BYTES, MAX_FRAME_BYTES):
        return None
    return make_table(EXTENT, len(firsts), first_sample=firsts, raw=raw, stored=stored)


def index_shard(
    url: str, storage: Storage, field_map: Mapping[str, str], declared: Mapping[str, Field] | None = None
) -> bytes:
    """Read a whole shard, compressed or not, and return its index file."""
    name = redact(url)
    indexer = Indexer(name, field_map)
    with storage.open(url) as stored:
        stream = UnpackedStream(stored, f"Shard {name}")
        for chunk in scan_chunks(stream, f"Shard {name}"):
            indexer.add(chunk)
    return indexer.finish(
        size=stream.stored_size,
        digest=stream.digest.hexdigest(),
        end=chunk.offset,
        compression=stream.compression,
        frames=stream.frames,
        declared=declared,
    )
