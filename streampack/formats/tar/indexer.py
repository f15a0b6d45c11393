"""Building a shard's index from its bytes. The writer uses this too, so both give the same index."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from streampack.base.arrays import make_table, offsets_of, span_indices
from streampack.config.prepare import MAX_SHARD_SAMPLES
from streampack.errors import ShardError
from streampack.formats.manifest import ShardSummary
from streampack.formats.samples.fields import Field
from streampack.formats.samples.record import sample_keys
from streampack.formats.tar import headers, measure
from streampack.formats.tar.analysis import SampleAnalyzer
from streampack.formats.tar.index import (
    BLOCK_SAMPLES,
    CHUNK_BYTES,
    EXTENT,
    EXTENT_BYTES,
    FILE,
    MAX_FRAME_BYTES,
    SMALL_FRAME_BYTES,
    IndexHeader,
    count_chunks,
    encode_index,
)
from streampack.formats.tar.kernels import checksum_spans
from streampack.formats.tar.misreading import find_misreading
from streampack.formats.tar.scan import Chunk, scan_chunks
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import redact

MAX_FIELDS = 4096


class Indexer:
    """Takes a shard's chunks in order. The arrays that `per_token` names are aligned to the tokens' end."""

    def __init__(self, name: str, field_map: Mapping[str, str], per_token: Collection[str] = ()) -> None:
        self._name, self._field_map = name, dict(field_map)
        self._numbers: dict[int, int] = {}
        self._names: list[str] = []
        self._analyzer = SampleAnalyzer(name, self._names, self._field_map, per_token)
        self._runs: dict[str, list[np.ndarray]] = defaultdict(list)  # of each column, one for each chunk
        self._samples = 0
        self.content_bytes = 0  # without the headers of tar and numpy, and without padding

    def _number_fields(self, chunk: Chunk) -> np.ndarray:
        hashes, firsts, inverse = np.unique(chunk.members["field_hash"], True, True)
        for at in np.argsort(firsts):
            if hashes[at] not in self._numbers:
                self._numbers[int(hashes[at])] = len(self._names)
                self._names.append(chunk.field(firsts[at]))
                if len(self._names) > MAX_FIELDS:
                    raise ShardError(
                        f"Shard {self._name} has over {MAX_FIELDS} field names, such as {self._names[-1]!r}. "
                        "A key ends at the first dot of a file name: take the dots out of the keys."
                    )
        return np.array([self._numbers[value] for value in hashes.tolist()], np.int64)[inverse]

    def add(self, chunk: Chunk) -> None:
        members, bounds = chunk.members, chunk.bounds
        fields, arrays = self._number_fields(chunk), measure.describe_arrays(chunk.raw, members)
        measured = self._analyzer.add(chunk, fields, arrays)
        self._samples += len(measured.measures)
        if self._samples > MAX_SHARD_SAMPLES:
            raise ShardError(
                f"Shard {self._name} has over {MAX_SHARD_SAMPLES:,} samples. Split it into several."
            )
        first, last, member_counts = members.take(bounds[:-1]), members.take(bounds[1:] - 1), np.diff(bounds)
        starts = np.ascontiguousarray(first["header"])
        sizes = last["data"] + -(-last["size"] // headers.BLOCK) * headers.BLOCK - starts
        if sizes.max(initial=0) > headers.MAX_SAMPLE_BYTES:
            raise ShardError(f"Shard {self._name}: sample {chunk.key(int(sizes.argmax()))!r} is over 1 GiB.")
        files = make_table(
            FILE,
            len(members),
            field=fields,
            offset=members["data"] - np.repeat(starts, member_counts),
            size=members["size"],
            skip=arrays["skip"],
            type=arrays["code"],
        )
        self.content_bytes += int(files["size"].sum() - files["skip"].sum())
        lengths = measured.measures["length"][offsets_of(measured.counts)[:-1]]
        runs = {
            "sample_counts": measured.counts,
            "measures": measured.measures,
            "edges": measured.edges,
            "starts": starts + chunk.offset,
            "sizes": sizes.astype(np.int32),
            "checksums": checksum_spans(chunk.raw, starts, sizes),
            "chunk_checksums": _checksum_chunks(chunk.raw, starts, sizes, count_chunks(lengths, sizes)),
            "members": files,
            "member_counts": member_counts,
            "keys": chunk.names[span_indices(first["name"], first["key_size"])],
            "key_sizes": first["key_size"].copy(),
            "key_hashes": first["key_hash"].copy(),
        }
        for name, run in runs.items():
            self._runs[name].append(run)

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

    def finish(
        self,
        *,
        size: int,
        digest: str,
        end: int,
        compression: str,
        frames: Sequence[tuple[int, int]] = (),
        declared: Mapping[str, Field] | None = None,
        misreading: str = "",
    ) -> bytes:
        """Return the index file.

        `frames` are the raw and stored offsets at which each zstd frame ends. `declared` fields override
        what their arrays suggest.
        """
        joined = {name: np.concatenate(runs) for name, runs in self._runs.items()}
        lengths, losses = joined["measures"]["length"], joined["measures"]["loss"]
        columns = {"lengths": lengths, "loss_tokens": losses}
        columns |= {
            name: joined[name] for name in ("starts", "sizes", "checksums", "members", "keys", "edges")
        }
        columns["member_offsets"] = offsets_of(joined["member_counts"])
        columns["key_offsets"] = offsets_of(joined["key_sizes"])
        columns["edge_offsets"] = offsets_of(joined["measures"]["edges"])
        self._refuse_split_samples(columns, joined["key_hashes"])
        starts, ends = joined["starts"], joined["starts"] + joined["sizes"]
        columns["extents"] = _plain_extents(starts, end)
        frame_sizes = np.diff(np.array([(0, 0), *frames], np.int64), axis=0)
        if compression == "zstd" and ((frame_sizes > 0) & (frame_sizes <= SMALL_FRAME_BYTES)).all():
            columns["frames"] = frame_sizes
        elif compression == "zstd" and (extents := _frame_extents(starts, ends, frames)) is not None:
            compression, columns["extents"] = "zstd-frames", extents
        if len(lengths) > len(starts):
            columns |= _repeat_for_samples(columns, joined["sample_counts"])
        columns |= self._analyzer.sequence_columns(lengths)
        span_totals: dict[str, int] = {}
        for spans in self._analyzer.spans:
            columns |= spans.columns(len(lengths))
            span_totals |= spans.totals()
        summary = ShardSummary(
            size=size,
            digest=digest,
            samples=len(lengths),
            tokens=int(lengths.sum(dtype=np.int64)),
            loss_tokens=int(losses.sum(dtype=np.int64)),
            max_length=int(lengths.max(initial=0)),
            max_token_id=int(joined["measures"]["top_id"].max(initial=0)),
            untokenized=self._analyzer.untokenized,
            sequences=len(columns["sequences"]) if "sequences" in columns else None,
            frames=len(frames) if "frames" in columns else None,
            **span_totals,
        )
        header = IndexHeader.model_construct(
            summary=summary,
            compression=compression,
            end=end,
            names=self._names,
            field_map=self._field_map,
            misreading=misreading,
            **self._analyzer.layout(declared or {})._asdict(),
        )
        if header.has_token_arrays and len(joined["chunk_checksums"]):
            columns["chunk_checksums"] = joined["chunk_checksums"]
        return encode_index(header, columns)


def _checksum_chunks(
    raw: np.ndarray, starts: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    skipped = span_indices(np.zeros_like(counts), counts) * CHUNK_BYTES
    rest = np.repeat(sizes, counts) - skipped
    return checksum_spans(raw, np.repeat(starts, counts) + skipped, np.minimum(rest, CHUNK_BYTES))


def _repeat_for_samples(columns: Mapping[str, np.ndarray], counts: np.ndarray) -> dict[str, np.ndarray]:
    """Columns with a row for each record become ones with a row for each of its `counts` samples."""
    records = np.repeat(np.arange(len(counts)), counts)
    member_counts = np.diff(columns["member_offsets"])[records]
    key_offsets, keys = columns["key_offsets"], []
    for record, count in enumerate(counts.tolist()):
        key = columns["keys"][key_offsets[record] : key_offsets[record + 1]].tobytes()
        keys += [each.encode("latin-1") for each in sample_keys(key.decode("latin-1"), count)]
    extents = columns["extents"].copy()
    extents["first_sample"] = offsets_of(counts)[extents["first_sample"]]
    return {
        **{name: columns[name][records] for name in ("starts", "sizes", "checksums")},
        "members": columns["members"].take(span_indices(columns["member_offsets"][records], member_counts)),
        "member_offsets": offsets_of(member_counts),
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "key_offsets": offsets_of(np.array([len(key) for key in keys])),
        "extents": extents,
        "places": span_indices(np.zeros_like(counts), counts),
    }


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
    """Return the frames as extents, if they hold whole samples and few enough to decompress in memory."""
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
    url: str,
    storage: Storage,
    field_map: Mapping[str, str],
    declared: Mapping[str, Field] | None = None,
    per_token: Collection[str] = (),
) -> bytes:
    """Read a whole shard, compressed or not, and return its index file."""
    name = redact(url)
    indexer, misreading = Indexer(name, field_map, per_token), ""
    with storage.open(url) as stored:
        stream = UnpackedStream(stored, f"Shard {name}")
        for chunk in scan_chunks(stream, f"Shard {name}"):
            indexer.add(chunk)
            misreading = misreading or find_misreading(chunk, field_map, per_token)
    return indexer.finish(
        size=stream.stored_size,
        digest=stream.digest.hexdigest(),
        end=chunk.offset,
        compression=stream.compression,
        frames=stream.frames,
        declared=declared,
        misreading=misreading,
    )
