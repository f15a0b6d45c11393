"""A node that reads few of a remote shard's samples fetches little of its index, and trusts no more of it."""

import io
import shutil
import tarfile

import numpy as np
import pytest

from streampack import PackedLoader
from streampack.base.container import Container
from streampack.cli.main import main
from streampack.errors import ShardError
from streampack.formats.tar.index import INDEX_FORMAT
from streampack.storage.files import Storage
from tests.formats.tar.tars import flip_token
from tests.formats.tokens.writers import overwrite
from tests.servers import FileServer, s3_bucket
from tests.support import make_config, run_epoch, write_dataset

pytest.importorskip("aiohttp")
SHARD, COUNT = "shard-000000.tar", 1100


def make_documents(kind="plain", seed=0):
    lengths = np.random.default_rng(0).integers(2, 200, COUNT)
    lengths[::100] = 9000
    rng, documents = np.random.default_rng(seed), []
    for at, length in enumerate(lengths):
        top = 70_000 if kind != "plain" and at % 3 else 60_000
        document = {"__key__": f"s{at}", "input_ids": rng.integers(1, top, length)}
        if kind == "masks" and at % 2:
            document["loss_mask"] = np.arange(length) >= length // 2
        documents.append(document)
    return documents


def write_foreign(folder, with_labels):
    """Long names take headers of their own, and ids of 8 bytes are not what the writer stores."""
    folder.mkdir()
    with tarfile.open(folder / SHARD, "w", format=tarfile.PAX_FORMAT) as tar:
        for document in make_documents("wide"):
            ids = document["input_ids"]
            arrays = {"labels": np.where(np.arange(len(ids)) % 3 == 2, -100, ids)} if with_labels else {}
            for name, array in (arrays | {"input_ids": ids}).items():
                np.save(data := io.BytesIO(), array)
                info = tarfile.TarInfo(f"./{'é' * 60}/{document['__key__']}.{name}.npy")
                info.size = data.tell()
                tar.addfile(info, io.BytesIO(data.getvalue()))
    with pytest.raises(SystemExit, match="0"):
        main(["index", str(folder), "--processes", "1"])


def loader_of(place, options=None, **loader):
    source = {"name": "a", "path": str(place)}
    config = make_config(
        [source], 1024, packing={"overlong": "split"}, loader=loader, storage={"options": options or {}}
    )
    return PackedLoader(config, rank=3, world_size=8)


def index_answers(server):
    return [size for name, size in server.served if name.endswith(".index")]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("sparse"), [make_documents()])


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "data")


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    "kind", ["plain", "wide", "masks", "foreign", "foreign labels", "zstd", "zstd masks"]
)
def test_the_batches_are_the_local_ones_without_the_whole_index(tmp_path, monkeypatch, kind, is_kept):
    monkeypatch.setattr("streampack.loader.feed.fetch_policy._MIN_READS", 0 if is_kept else 2)
    folder = tmp_path / "data"
    if kind.startswith("foreign"):
        write_foreign(folder, "labels" in kind)
    else:
        documents = make_documents("masks" if "masks" in kind else kind.replace("zstd", "plain"))
        write_dataset(folder, [documents], compress="zstd" if "zstd" in kind else None)
    with FileServer(folder) as server:
        assert run_epoch(loader_of(server.url)) == run_epoch(loader_of(folder))
    size = next(folder.glob("*.index")).stat().st_size
    assert size not in index_answers(server)
    assert kind not in ("plain", "zstd") or sum(index_answers(server)) < size / 3


@pytest.mark.parametrize("column", ["lengths", "checksums", "chunk_checksums"])
def test_a_damaged_index_is_reported_as_one(folder, column):
    index = folder / f"{SHARD}.index"
    stored = Container.from_buffer(INDEX_FORMAT, index.read_bytes())
    overwrite(index, stored.place(column)[2], np.roll(stored.get(column), 1).tobytes())
    with (
        FileServer(folder) as server,
        pytest.raises(ShardError, match=f"column '{column}' fails its checksum"),
    ):
        run_epoch(loader_of(server.url))


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_sample_is_reported_as_one(folder, is_cut):
    keys = [key for batch in loader_of(folder) for key in batch.keys]
    key = next(key for key in keys if (int(key[1:]) % 100 == 0) == is_cut)
    flip_token(folder / SHARD, key)
    if is_cut:
        with tarfile.open(folder / SHARD) as tar:
            overwrite(
                folder / SHARD, tar.getmember(f"{key}.input_ids.npy").offset_data + 4096, b"\1" * 13_000
            )
            overwrite(folder / SHARD, tar.getmember(f"{key}.input_ids.npy").offset_data + 17_000, b"\1" * 999)
    with FileServer(folder) as server, pytest.raises(ShardError, match=f"sample '{key}' fails its checksum"):
        run_epoch(loader_of(server.url))


@pytest.mark.parametrize("turn", range(5))
def test_a_spoilt_answer_changes_no_batch(folder, turn):
    with FileServer(folder) as server:
        server.fault_for = lambda path, span: "flip" if span and next(turns) == turn else None
        turns = iter(range(10**6))
        assert run_epoch(loader_of(server.url)) == run_epoch(loader_of(folder))


def test_a_shard_that_is_replaced_with_its_index_is_not_delivered(folder, tmp_path):
    other = write_dataset(tmp_path / "other", [make_documents(seed=1)])
    with FileServer(folder) as server:
        len(loader := loader_of(server.url))
        server.folder = other
        with pytest.raises(ShardError, match="not the one that the dataset was opened with"):
            next(iter(loader))


def test_a_server_without_ranges_and_workers_give_the_same_batches(folder):
    expected = run_epoch(loader_of(folder))
    for ranges in (True, False):
        with FileServer(folder, ranges) as server, loader_of(server.url, num_workers=int(ranges)) as loader:
            assert run_epoch(loader) == expected


@pytest.mark.parametrize("kind", ["memory", "s3"])
def test_a_bucket_is_read_without_the_whole_index(folder, tmp_path, cache_dir, kind):
    url, options = s3_bucket() if kind == "s3" else (f"memory://{tmp_path.name}", {})
    for file in folder.glob("[!.]*"):
        Storage(options).write(f"{url}/data/{file.name}", file.read_bytes())
    assert run_epoch(loader_of(f"{url}/data", options)) == run_epoch(loader_of(folder))
    assert list(cache_dir.glob("blocks/*-columns-*"))
    assert not list(cache_dir.glob("blocks/*.index"))


@pytest.fixture
def masked(tmp_path):
    documents = [each | {"loss_mask": each["input_ids"] % 2 == 0} for each in make_documents()]
    return write_dataset(tmp_path / "data", [documents, documents[1:]])


@pytest.mark.parametrize(("width", "requests"), [(9000, 2), (1024, 4)])
def test_loss_edges_are_fetched_only_for_shards_whose_samples_are_cut(masked, monkeypatch, width, requests):
    """The edges and their offsets take a request each. The others are for the lengths, and for all."""
    monkeypatch.setattr("streampack.loader.feed.fetch_policy._SMALL_SOURCE_BYTES", 0)
    with FileServer(masked) as server:
        run_epoch(PackedLoader(make_config(server.url, width, packing={"overlong": "split"})))
    assert len(index_answers(server)) == 2 * requests


@pytest.mark.parametrize("width", [9000, 1024])
def test_a_node_that_reads_all_of_a_small_source_asks_once_for_each_index(masked, width):
    with FileServer(masked) as server:
        run_epoch(PackedLoader(make_config(server.url, width, packing={"overlong": "split"})))
    assert sorted(index_answers(server)) == sorted(path.stat().st_size for path in masked.glob("*.index"))


def test_a_node_of_many_asks_for_no_whole_index_of_a_small_source(masked):
    with FileServer(masked) as server:
        run_epoch(loader_of(server.url))
    assert max(index_answers(server)) < min(path.stat().st_size for path in masked.glob("*.index"))
