"""Seeded mutations of the files that our own parsers read. STREAMPACK_FUZZ sets the number of rounds.

Kernels check no bounds, so these run in a process where numba does check them.
"""

import contextlib
import io
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import zstandard

from streampack.base.checks import FormatError
from streampack.base.container import Container
from streampack.base.npy import read_array
from streampack.batch.collate import Collator
from streampack.batch.compact import WIRE_FORMAT, decode_batches
from streampack.batch.form import InputForm
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.config.load import load_config
from streampack.errors import StreampackError
from streampack.formats.tar import npy as npy_format
from streampack.formats.tar.index import INDEX_FORMAT
from streampack.formats.tar.indexer import index_shard
from streampack.formats.tar.scan import iter_samples
from streampack.loader.feed.fetch import ShardFetcher
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.models.forms import TreeForm
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout
from streampack.storage.files import Storage
from tests.formats.samples.doors import npy_members
from tests.formats.tar.tars import npy, write_tar
from tests.groups import write_groups
from tests.plan.support import open_stream
from tests.support import make_config

ROUNDS = int(os.environ.get("STREAMPACK_FUZZ", 600))
EXTREMES = [0, 1, -1, 2, 511, 512, 4096, 2**15, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]


def mutate(data, rng, within=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.randrange(within or len(data)) % len(data)
        data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), *b"0179, ()\0\x80\xff/.xL"])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def mutate_header(data, rng):
    """Changes one block, and mends its checksum so that the parser goes on."""
    at = 512 * rng.randrange(len(data.rstrip(b"\0")) // 512)
    block = bytearray(mutate(data[at : at + 512], rng, 160).ljust(512, b"\0"))
    if block[257:262] == b"ustar":
        block[148:156] = b"%06o\0 " % (sum(block[:148]) + sum(block[156:]) + 256)
    return data[:at] + block + data[at + 512 :]


def mutate_columns(kind, data, rng):
    """Changes a value, a length or a header field, with all checksums right."""
    found = Container.from_buffer(kind, data)
    columns = {name: found.get(name, ndim=None).copy() for name in found.names}
    name = rng.choice(sorted(columns))
    if kind is INDEX_FORMAT:  # room for values that no sound index has
        columns[name] = columns[name].astype(np.uint64)
    if rng.random() < 0.2:
        meta = rng.choice(
            [found.meta, *(value for value in found.meta.values() if value and isinstance(value, dict))]
        )
        meta[rng.choice(sorted(meta))] = rng.choice([*EXTREMES, None, "zstd-frames", [], {}, True])
    elif rng.random() < 0.15:
        columns[name] = rng.choice([columns[name][:-1], columns[name][..., :-1], np.tile(columns[name], 2)])
    elif flat := columns[name].reshape(-1).size:
        at = rng.randrange(flat)
        near = int(columns[name].flat[at]) + rng.choice([-512, -4, -1, 1, 4, 512])
        columns[name].flat[at] = np.array(rng.choice([near, near, *EXTREMES]) % 2**64, np.uint64).astype(
            columns[name].dtype
        )
    return b"".join(kind.encode(found.meta, columns))


def example_tar(folder, tar_format=tarfile.PAX_FORMAT):
    members = []
    for key, length in (("a", 3), ("d/" + "k" * 120, 40), ("z", 9)):
        members += [(f"{key}.input_ids.npy", npy(range(length), "i8")), (f"{key}.json", b"{}")]
        members += [(f"{key}.loss_mask.npy", npy(np.arange(length) % 3 > 0, "u1"))]
        members += [(f"{key}.value.npy", npy(np.ones((length, 2)), "f4"))]
    return write_tar(folder / "a.tar", members, tar_format)


def fetch_all(folder, width=16):
    config = load_config(make_config(folder, width, packing={"overlong": "split"}))
    stream = open_stream(config)
    task = Schedule(stream, RankLayout(0, 1, 2), micro_batch_spec(config)).task(Cursor(0, 0), 8)
    return ShardFetcher(stream.planner.catalog).fetch(task)


def fuzz_tar(folder, rng):
    accepted = 0
    for number in range(ROUNDS):
        path = example_tar(folder, [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT][number % 2])
        path.write_bytes(data := rng.choice([mutate, mutate_header, mutate_header])(path.read_bytes(), rng))
        with contextlib.suppress(StreampackError):
            (folder / "a.tar.index").write_bytes(index_shard(str(path), Storage(), {}))
            accepted += 1
            assert all(
                member in data
                for _, files in iter_samples(io.BytesIO(data), "a")
                for member in files.values()
            )
            fetch_all(folder)
    assert 0 < accepted < ROUNDS


def fuzz_npy(rng):
    accepted = 0
    for _ in range(10 * ROUNDS):
        original = npy(
            np.ones(rng.choice([(0,), (5,), (12, 3), (2, 1, 4)])), rng.choice(["?", "u2", "i8", "f4"])
        )
        data = mutate(original, rng, 90)
        code, skip, rows, trailing = npy_format.parse_header(np.frombuffer(data, np.uint8), 0, len(data))
        if code:
            shape = rows, *npy_format.trailing_shape(trailing)
            assert np.prod(shape) * npy_format.dtype_of(code).itemsize == len(data) - skip
            accepted += 1
        with contextlib.suppress(FormatError):
            array = read_array(data)
            assert not code or (array.shape, array.dtype) == (shape, npy_format.dtype_of(code))
    assert 0 < accepted < 10 * ROUNDS


def packed_tar(folder):
    """Its index has version 2: padded and packed rows, and a field of two types."""
    records = [
        {
            "input_ids": [0, 1, 2, 3],
            "attention_mask": [0, 1, 1, 1],
            "value": [0, 1, 2, 3],
            "seq_lengths": [1, 2],
        },
        {"input_ids": [4, 5], "value": [0.5, 1.5], "response_mask": [1]},
    ]
    return write_tar(folder / "a.tar", npy_members(records))


def mixed_tar(folder):
    values = [np.ones((3, 2), dtype) for dtype in ("i1", "f4", "i8")]
    return write_tar(
        folder / "a.tar", npy_members({"input_ids": [1, 2, 3], "value": each} for each in values)
    )


def plain_tar(folder):
    """It is read by `gather_tokens`, and its long samples by chunks."""
    members = []
    for key, length in (("a", 3), ("b", 4100), ("c", 9), ("d", 4200)):
        members += [(f"{key}.input_ids.npy", npy(range(length), "u2"))]
        members += [(f"{key}.labels.npy", npy(range(length), "i4"))] if key != "c" else []
    return write_tar(folder / "a.tar", members)


def fuzz_chunks(folder, rng):
    """From files, a large frame and small ones, with the index's checksums of chunks and with none."""
    tar, refused = plain_tar(folder).read_bytes(), 0
    small = b"".join(zstandard.compress(tar[at : at + 5000]) for at in range(0, len(tar), 5000))
    forms = [(tar, "none"), (zstandard.compress(tar), "zstd-frames"), (small, "zstd")]
    for number in range(ROUNDS):
        if number % -(-ROUNDS // 3) == 0:
            (folder / "a.tar").write_bytes((form := forms.pop())[0])
            found = Container.from_buffer(INDEX_FORMAT, index_shard(str(folder / "a.tar"), Storage(), {}))
            assert found.meta["compression"] == form[1]
            columns = {name: found.get(name, ndim=None) for name in found.names}
            indexes = [b"".join(INDEX_FORMAT.encode(found.meta, columns))]
            del columns["chunk_checksums"]
            indexes.append(b"".join(INDEX_FORMAT.encode(found.meta, columns)))
        (folder / "a.tar.index").write_bytes(mutate_columns(INDEX_FORMAT, indexes[number % 2], rng))
        try:
            fetch_all(folder, 1500)
        except StreampackError:
            refused += 1
    assert 0 < refused < ROUNDS


def fuzz_groups(folder, rng):
    """The index's and the wire's tables of sequences, through to the rows of trees."""

    def fetch():
        config = load_config(
            make_config(folder / "a.tar", 24, packing={"overlong": "truncate", "share_prefix": True})
        )
        stream = open_stream(config)
        task = Schedule(stream, RankLayout(0, 1, 2), micro_batch_spec(config)).task(Cursor(0, 0), 1)
        return b"".join(ShardFetcher(stream.planner.catalog).fetch(task).encode())

    def lay_out(wire):
        batches = decode_batches(wire)
        for step in range(len(batches)):
            batch = Collator(batches, MicroBatchSpec(), TreeForm()).collate(step)[0]
            batch.sequences.token_slots(), batch.model_inputs(labels=False)

    write_groups(folder / "own", 4)
    (folder / "own/shard-000000.tar").rename(folder / "a.tar")
    index, refused = index_shard(str(folder / "a.tar"), Storage(), {}), 0
    wire = fetch()
    for _ in range(ROUNDS):
        (folder / "a.tar.index").write_bytes(mutate_columns(INDEX_FORMAT, index, rng))
        for make in (fetch, lambda: mutate_columns(WIRE_FORMAT, wire, rng)):
            try:
                lay_out(make())
            except (StreampackError, FormatError):
                refused += 1
    assert 0 < refused < 2 * ROUNDS


def fuzz_index(folder, rng, make_tar):
    index = index_shard(str(make_tar(folder)), Storage(), {})
    refused = 0
    for number in range(2 * ROUNDS):
        blind = number % 4 == 0
        data = mutate(index, rng) if blind else mutate_columns(INDEX_FORMAT, index, rng)
        (folder / "a.tar.index").write_bytes(data)
        try:
            fetch_all(folder)
        except StreampackError:
            refused += 1
        else:
            assert not blind or data == index
    assert ROUNDS < refused < 2 * ROUNDS
    (folder / "a.tar.index").write_bytes(index)


def fuzz_wire(folder, rng):
    wire, refused = b"".join(fetch_all(folder).encode()), 0
    for _ in range(ROUNDS):
        try:
            batches = decode_batches(mutate_columns(WIRE_FORMAT, wire, rng))
        except FormatError:
            refused += 1
            continue
        collator = Collator(batches, MicroBatchSpec(), InputForm())
        for step in range(len(batches)):
            collator.collate(step)
    assert 0 < refused < ROUNDS


@pytest.mark.slow
@pytest.mark.long
def test_parsers_refuse_damage_or_stay_within_bounds(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    root = Path(__file__).parents[3]
    result = subprocess.run(
        [sys.executable, "-m", __name__, tmp_path], env=environment, cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    scratch, generator = Path(sys.argv[1]) / "data", random.Random(0)
    fuzz_npy(generator)
    fuzz_tar(scratch, generator)
    for make_tar in (packed_tar, mixed_tar, example_tar):
        fuzz_index(scratch, generator, make_tar)
    fuzz_wire(scratch, generator)
    fuzz_chunks(scratch.parent / "chunks", generator)
    fuzz_groups(scratch.parent / "groups", generator)
