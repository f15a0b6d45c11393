"""The shards of Mosaic's MDS and the chunks of litData as records.

Both hold a count, the offsets of their samples, and the samples: the sizes of the values, and the values.

Sizes and counts are checked against the index, and so is an MDS shard's hash if it has one. Ids that MDS
holds as bare bytes have 64 or 32 bits, whichever the shard's values prove, unless a dtype is given.
"""

import functools
import hashlib
import io
import itertools
import json
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, Hint, InputError, Option, ShardError, require
from streampack.formats.loader_index import MDS, LoaderShard
from streampack.formats.tokens.documents import FileDescription
from streampack.records.checks import plain_name, quote
from streampack.records.record import FileFaultError, Record
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import redact
from streampack.write.inputs.loader_values import DAMAGE, Cursor, Decoder, litdata_decoder, mds_decoder
from streampack.write.inputs.read_binary import read_arrow

_MAX_BYTES = 1 << 32  # their offsets have 32 bits
_ARROW_CODECS = {"br": "brotli", "snappy": "snappy"}
_ARROW_FOOTER, _FRAMED = b"LDARW01\0", b"LDFZ01\0\0"
_FRAMED_HEADER, _FRAME = struct.Struct("<8sHHIII"), struct.Struct("<IIQII")
_TOP_LIKELY_ID = 1 << 21


def read_loader_shard(
    shard: LoaderShard, storage: Storage, config: PrepareConfig, description: FileDescription
) -> Iterator[Record]:
    """A value that cannot be decoded is its record's fault. Any other damage is an error."""
    name = redact(shard.url)
    if description != FileDescription(description.dtype):
        raise ConfigError(
            f"{name} is a shard of {shard.layout}, which knows its samples. Of the options for token files, "
            "it takes only " + Option("dtype") + "."
        )
    try:
        data = _content(shard, storage)
        if shard.layout == MDS:
            yield from _mds_records(shard, data, config, description.dtype)
        else:
            yield from _litdata_records(shard, data, config)
    except FileFaultError as error:
        raise InputError(f"{name}, " + str(error)) from None
    except ShardError as error:
        raise InputError(str(error)) from None


def _damaged(place: str, problem: object) -> FileFaultError:
    return FileFaultError(f"{place}: the file is damaged or cut short ({problem}). Copy or write it again.")


def _content(shard: LoaderShard, storage: Storage) -> bytes:
    """Return a shard's bytes, unpacked, once they agree with all that its index says of them."""
    data = storage.read(shard.url, confirm_end=True)
    if not 0 <= shard.size <= _MAX_BYTES:
        raise _damaged("byte 0", f"its index gives it {shard.size:,} bytes")
    # Early releases of litData left a chunk's header out of its size.
    sizes = [shard.size] if shard.layout == MDS else [shard.size, shard.size + 4 * (shard.samples + 2)]
    if codec := _ARROW_CODECS.get(shard.compression or ""):
        pyarrow = require("pyarrow", "parquet")
        try:
            data = pyarrow.decompress(data, shard.size, codec, asbytes=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise _damaged("byte 0", error) from None
    elif shard.compression:
        data = _unpacked(data, sizes[-1] + 1, shard)
    if len(data) not in sizes:
        raise _damaged(f"byte {min(len(data), shard.size)}", f"its index gives it {shard.size:,} bytes")
    for algorithm, digest in shard.hashes[-1:]:  # xxhash, if it is there, sorts last and is the fastest
        hasher = getattr(xxhash if algorithm.startswith("xxh") else hashlib, algorithm, None)
        if hasher and hasher(data).hexdigest() != digest:
            raise _damaged(f"bytes 0 to {len(data)}", f"its {algorithm} is not the one in its index")
    return data


def _unpacked(data: bytes, most: int, shard: LoaderShard) -> bytes:
    stream = io.BufferedReader(UnpackedStream(io.BytesIO(data), f"The input {redact(shard.url)}"))
    blocks, left = [], most
    while left > 0 and (block := stream.read(min(left, 1 << 20))):
        blocks.append(block)
        left -= len(block)
    return b"".join(blocks)


def _samples(data: bytes, count: int) -> list[bytes]:
    cursor = Cursor(data)
    try:
        if cursor.number() != count:
            raise ValueError(f"its index lists {count:,} samples, and it has another number")
        offsets = cursor.numbers("<u4", count + 1)
    except ValueError as error:
        raise _damaged("byte 0", error) from None
    for number, (start, end) in enumerate(itertools.pairwise(offsets)):
        if not cursor.tell() <= start <= end <= len(data) or (number == count - 1 and end != len(data)):
            raise _damaged(f"sample {number}", f"it is said to lie in bytes {start} to {end}")
    return [data[start:end] for start, end in itertools.pairwise(offsets)]


def _values(sample: bytes, number: int, sizes: Sequence[int | None]) -> list[bytes]:
    """Cut a sample into its values. It begins with the size of each that has no fixed one."""
    try:
        count = sizes.count(None)
        given = iter(struct.unpack_from(f"<{count}I", sample))
        return Cursor(sample[4 * count :]).parts([size or next(given) for size in sizes])
    except DAMAGE as error:
        raise _damaged(f"sample {number}", error) from None


def _decoders(
    shard: LoaderShard, names: Sequence[str], find: Callable[[str], Decoder | None], config: PrepareConfig
) -> list[Decoder]:
    """A column that the user ignores needs no decoder."""
    decoders, ignored = list[Decoder](), set(map(plain_name, config.ignore))
    for name, encoding in zip(names, shard.encodings, strict=True):
        if (decoder := find(encoding)) is None and plain_name(name) not in ignored:
            is_pickled = encoding in ("pkl", "pickle")
            what = (
                "pickled, and unpickling can run any code"
                if is_pickled
                else f"of the kind {quote(encoding)}, which is not read"
            )
            raise ConfigError(
                f"The column {quote(name)} of {redact(shard.url)} is {what}. Write it as JSON, text or an "
                "array." + Hint("If the samples are right without it", Option("prepare.ignore", [name]))
            )
        decoders.append(decoder or (lambda _: None))
    return decoders


def _record(
    number: int,
    names: Sequence[str],
    decoders: Sequence[Decoder],
    values: Sequence[bytes],
    build: Callable[[list[Any]], dict[str, Any]],
) -> Record:
    decoded = []
    for name, decode, value in zip(names, decoders, values, strict=True):
        try:
            decoded.append(decode(value))
        except DAMAGE as error:
            fault = f"its {quote(name)} cannot be decoded ({str(error).rstrip('.')}). Write the sample again."
            return Record(f"sample {number}", dict(zip(names, values, strict=True)), fault)
    return Record(f"sample {number}", build(decoded))


def _mds_records(
    shard: LoaderShard, data: bytes, config: PrepareConfig, dtype: str | None
) -> Iterator[Record]:
    names = list(shard.column_names)
    decoders = _decoders(shard, names, mds_decoder, config)
    rows = [
        _values(each, number, shard.column_sizes) for number, each in enumerate(_samples(data, shard.samples))
    ]
    mapped = config.columns.get("input_ids")
    if names == ["tokens"] and shard.encodings[0].startswith(("bytes", "ndarray")) and not config.columns:
        names = ["input_ids"]  # as LLM Foundry writes them
    wanted = (mapped or "input_ids", "labels", "attention_mask")
    in_bytes = [at for at, name in enumerate(names) if name in wanted and shard.encodings[at] == "bytes"]
    if ids := [at for at in in_bytes if names[at] == wanted[0]]:
        width = dtype or _type_of_ids([row[ids[0]] for row in rows], shard.column_names[ids[0]], shard)
        for at in in_bytes:
            decoders[at] = functools.partial(np.frombuffer, dtype=width)
    for number, row in enumerate(rows):
        yield _record(number, names, decoders, row, lambda values: dict(zip(names, values, strict=True)))


def _type_of_ids(values: list[bytes], column: str, shard: LoaderShard) -> str:
    """Return the type of ids that were saved as bare bytes, if the shard proves it.

    Narrow ids that are read as wide ones are huge, since the next id lands in their high bytes.
    """
    for dtype in ("int64", "int32"):
        if all(len(value) % np.dtype(dtype).itemsize == 0 for value in values):
            ids = np.frombuffer(b"".join(values), dtype)
            if ids.min(initial=0) >= 0 and ids.max(initial=0) < _TOP_LIKELY_ID:
                return dtype
    raise ConfigError(
        f"The column {quote(column)} of {redact(shard.url)} holds bytes that are no ids of 64 or 32 bits."
        + Hint("To convert ids of 16 bits with `streampack write`", Option("dtype", "uint16"))
    )


def _litdata_records(shard: LoaderShard, data: bytes, config: PrepareConfig) -> Iterator[Record]:
    if data.endswith(_ARROW_FOOTER):
        yield from _arrow_rows(data, shard.samples)
        return
    try:
        spec = json.loads(shard.item_spec)[1] if shard.item_spec else {"type": None}
        # With each leaf's number as its value, an item shows which column the leaf belongs to.
        numbered = _tree(spec, leaves := itertools.count())
        if next(leaves) != len(shard.encodings):
            raise ValueError("its data_spec and its data_format differ in length")
        columns = numbered if isinstance(numbered, dict) else {"item": numbered}
        names = [name for name, value in columns.items() for _ in _leaves(value)]
    except DAMAGE as error:
        raise InputError(
            f"{redact(shard.index_url)} describes items that are not understood ({error}). "
            "Write them as dicts."
        ) from None
    decoders, sizes = _decoders(shard, names, litdata_decoder, config), [None] * len(names)
    items = _framed_items(shard, data) if data.startswith(_FRAMED) else _samples(data, shard.samples)
    for number, item in enumerate(items):
        item = _unpacked(item, _MAX_BYTES, shard) if shard.has_packed_items else item
        values = [item] if shard.holds_tokens and len(names) == 1 else _values(item, number, sizes)
        yield _record(number, names, decoders, values, lambda leaves: _as_columns(_tree(spec, iter(leaves))))


def _tree(spec: dict[str, Any], leaves: Iterator[Any]) -> Any:
    """Return an item that is made of the next leaves, as torch's pytrees describe it."""
    if spec["type"] is None:
        return next(leaves)
    children = [_tree(child, leaves) for child in spec["children_spec"]]
    if spec["type"] in ("builtins.dict", "collections.OrderedDict"):
        return dict(zip(map(str, json.loads(spec["context"])), children, strict=True))
    if spec["type"] not in ("builtins.list", "builtins.tuple"):
        raise ValueError(f"they hold a {spec['type']}")
    return children


def _leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | list):
        return [tree]
    return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(child)]


def _as_columns(item: Any) -> dict[str, Any]:
    """An item that is no dict has no names. Those of a tuple's parts are their numbers."""
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, np.ndarray) or (isinstance(item, list) and all(type(each) is int for each in item)):
        return {"input_ids": item}
    if isinstance(item, list) and all(isinstance(each, dict) for each in item):
        return {"messages": item}
    return {str(at): each for at, each in enumerate(item)} if isinstance(item, list) else {"item": item}


def _arrow_rows(data: bytes, count: int) -> Iterator[Record]:
    """Later releases put items of plain values into an Arrow file, which its size and a mark follow."""
    end = len(data) - len(_ARROW_FOOTER) - 4
    table, rows = data[max(end - int.from_bytes(data[end : end + 4], "little"), 0) : end], 0
    for record in read_arrow(io.BytesIO(table), table[:8], None, parquet=False):
        rows += record.rows
        yield record
    if rows != count:
        raise _damaged(f"row {rows}", f"its index lists {count:,} rows")


def _framed_items(shard: LoaderShard, data: bytes) -> Iterator[bytes]:
    """Yield the items of a chunk in which runs of them are compressed, each as one frame."""
    cursor, number = Cursor(data), 0
    try:
        _, version, _, count, _, frames = _FRAMED_HEADER.unpack(cursor.take(_FRAMED_HEADER.size))
        if (version, count) != (1, shard.samples):
            raise ValueError(f"it has {count:,} items in frames of version {version}")
        sizes = np.diff(cursor.numbers("<u4", count + 1)).tolist()
        for first, items, start, stored, size in _FRAME.iter_unpack(cursor.take(frames * _FRAME.size)):
            if first != number:
                raise ValueError("its frames are out of order")
            frame = Cursor(_unpacked(data[start : start + stored], size + 1, shard))
            yield from (parts := frame.parts(sizes[first : first + items]))
            number += len(parts)
        if number != count:
            raise ValueError("a frame is missing")
    except DAMAGE as error:
        raise _damaged(f"sample {number}", error) from None
