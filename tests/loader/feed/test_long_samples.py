"""A piece of a long sample is read and checked by the chunks that hold it."""

import os

import numpy as np
import pytest
from xxhash import xxh64_intdigest

from streampack import PackedLoader
from streampack.base.container import Container
from streampack.errors import ShardError
from streampack.formats.tar.index import INDEX_FORMAT
from streampack.formats.tar.indexer import index_shard
from streampack.formats.tar.reindex import reindex
from streampack.storage.files import Storage
from tests.formats.tar.tars import flip, npy, offset_of, token_members, write_tar
from tests.servers import FileServer
from tests.support import COMPRESSIONS, make_config, make_samples, write_dataset

WIDTH = 2000
SAMPLES = make_samples([20_000, 30, 4096, 9001, 7])
EVERY_PIECE = {
    (sample["__key__"], start) for sample in SAMPLES for start in range(0, len(sample["input_ids"]), WIDTH)
}


@pytest.fixture(autouse=True)
def _one_pack_for_each_task(monkeypatch):
    monkeypatch.setattr("streampack.loader.feed.schedule._TASK_SLOTS", 1)


@pytest.fixture
def shard(tmp_path):
    path = write_tar(tmp_path / "data/a.tar", token_members(SAMPLES))
    index_of(path).write_bytes(index_shard(str(path), Storage(), {}))
    return path


def index_of(shard):
    return shard.with_name(shard.name + ".index")


def columns_of(shard):
    index = Container.from_buffer(INDEX_FORMAT, index_of(shard).read_bytes())
    return index.meta, {name: index.get(name, ndim=None) for name in index.names}


def drop_chunk_checksums(shard):
    meta, columns = columns_of(shard)
    del columns["chunk_checksums"]
    index_of(shard).write_bytes(b"".join(INDEX_FORMAT.encode(meta, columns)))


def split_loader(source, **loader):
    return PackedLoader(
        make_config(source, WIDTH, packing={"overlong": "split"}, loader={"batch_size": 1} | loader)
    )


def pieces_of(batches):
    """The key and first token's place of each piece, whose tokens and labels must be its sample's."""
    known = {}
    for sample in SAMPLES:
        labels = np.where(sample["loss_mask"], sample["input_ids"], -100)
        for start in range(0, len(labels), WIDTH):
            ids = tuple(sample["input_ids"][start : start + WIDTH].tolist())
            known[sample["__key__"], ids] = start, labels[start + 1 : start + WIDTH].tolist()
    found = []
    for batch in batches:
        lengths = batch.cu_seqlens.diff()
        firsts = batch.cu_seqlens_padded[:-1][lengths > 0].tolist()
        for key, first, length in zip(batch.keys, firsts, lengths[lengths > 0].tolist(), strict=True):
            start, labels = known[key, tuple(batch.input_ids[0, first : first + length].tolist())]
            assert batch.labels[0, first + 1 : first + length].tolist() == labels
            found.append((key, start))
    assert len(found) == len(set(found))
    return set(found)


def test_the_index_has_a_checksum_for_each_chunk_of_each_long_sample_and_of_no_other(shard, tmp_path):
    _, columns = columns_of(shard)
    data, expected = shard.read_bytes(), []
    for start, size in zip(
        columns["starts"][[0, 3]].tolist(), columns["sizes"][[0, 3]].tolist(), strict=True
    ):
        expected += [
            xxh64_intdigest(data[start : start + size][at : at + 4096]) for at in range(0, size, 4096)
        ]
    assert columns["chunk_checksums"].tolist() == expected
    short = write_dataset(tmp_path / "short", [SAMPLES[1:3]]) / "shard-000000.tar"
    assert "chunk_checksums" not in columns_of(short)[1]


@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_pieces_are_right_from_local_and_remote_shards(tmp_path, compress):
    folder = write_dataset(tmp_path / "data", [SAMPLES[:2], SAMPLES[2:]], compress=compress)
    assert pieces_of(split_loader(folder)) == EVERY_PIECE
    with FileServer(folder) as server:
        assert pieces_of(split_loader(server.url)) == EVERY_PIECE


@pytest.mark.parametrize("further", [[], [("json", b"{}")]])
@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_pieces_are_right_with_labels_and_with_further_files(tmp_path, dtype, further):
    members = []
    for sample in SAMPLES:
        labels = np.where(sample["loss_mask"], sample["input_ids"], -100)
        files = [
            ("labels.npy", npy(labels, dtype)),
            *further,
            ("input_ids.npy", npy(sample["input_ids"], dtype)),
        ]
        members += [(f"{sample['__key__']}.{name}", data) for name, data in files]
    assert pieces_of(split_loader(write_tar(tmp_path / "a.tar", members))) == EVERY_PIECE


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="only Linux counts the bytes read")
@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_piece_costs_no_read_of_the_whole_sample(shard, has_checksums):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    if not has_checksums:
        drop_chunk_checksums(shard)
    loader = split_loader(shard)
    assert pieces_of(loader) == EVERY_PIECE
    before = bytes_read()
    assert pieces_of(loader) == EVERY_PIECE
    assert 0.8 < (bytes_read() - before) / shard.stat().st_size < 2.5


@pytest.mark.parametrize(
    ("member", "offset", "harmed"),
    [("input_ids", 4 * 7000, 6000), ("input_ids", 4 * 19_999, 18_000), ("loss_mask", 7000, 6000)],
)
def test_damage_costs_the_pieces_that_share_its_chunk(shard, member, offset, harmed):
    flip(shard, offset_of(shard, f"s0.{member}.npy")[1] + 128 + offset)
    with pytest.raises(ShardError, match=r"a\.tar: sample 's0' fails its checksum"):
        list(split_loader(shard))
    with pytest.warns(UserWarning, match="Skipped"):
        lost = EVERY_PIECE - pieces_of(split_loader(shard, on_error="skip"))
    assert {key for key, _ in lost} == {"s0"} and len(lost) <= 4
    assert ("s0", harmed) in lost


def test_checksums_are_learnt_only_from_a_sound_sample_and_then_catch_damage(shard):
    drop_chunk_checksums(shard)
    taught = split_loader(shard, on_error="skip")
    assert pieces_of(taught) == EVERY_PIECE
    flip(shard, offset_of(shard, "s0.input_ids.npy")[1] + 128 + 4 * 7000)
    with pytest.warns(UserWarning, match="Skipped"):
        assert EVERY_PIECE - pieces_of(taught) == {("s0", 4000), ("s0", 6000)}
        lost = EVERY_PIECE - pieces_of(split_loader(shard, on_error="skip"))
    assert lost == {piece for piece in EVERY_PIECE if piece[0] == "s0"}


def test_a_cut_within_a_long_sample_is_noticed(shard):
    batches = iter(split_loader(shard))
    next(batches)
    os.truncate(shard, 10_240)
    with pytest.raises(ShardError, match="has 10240 bytes"):
        list(batches)


def test_indexing_adds_the_checksums_and_keeps_saved_states(shard):
    whole = index_of(shard).read_bytes()
    drop_chunk_checksums(shard)
    state = split_loader(shard).state_dict()
    (result,) = reindex(str(shard.parent), Storage(), field_map={})
    assert index_of(shard).read_bytes() == whole and not result.notes
    assert split_loader(shard).state_dict() == state
