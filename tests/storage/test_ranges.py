"""What a node fetches from remote storage: its chunks whole, and anything else by exact ranges."""

import numpy as np
import pytest

from streampack import PackedLoader
from streampack.errors import ShardError
from tests.catalog.test_recipe import server_with
from tests.formats.tar.tars import flip_token
from tests.formats.tokens.test_changes import add_checksums
from tests.formats.tokens.writers import overwrite, write_index
from tests.plan.support import shrink_chunks
from tests.support import make_config, run_epoch, write_dataset

pytest.importorskip("aiohttp")
WIDTH, VERSION = 8192, {"ETag": '"1"'}


def write_source(kind, folder, lengths):
    """Returns the source's path below the folder's URL, and the file with its tokens."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    if kind in ("tar", "zstd"):
        documents = [
            {
                "__key__": f"s{at}",
                "input_ids": rng.integers(1, 70_000, length),
                "loss_mask": rng.random(length) < 0.9,
            }
            for at, length in enumerate(lengths)
        ]
        shards = [documents[at : at + 1000] for at in range(0, len(lengths), 1000)]
        write_dataset(folder, shards, compress="zstd" if kind == "zstd" else None)
        return "", folder / ("shard-000000.tar" + ".zst" * (kind == "zstd"))
    rng.integers(1, 30_000, sum(lengths), np.uint16).tofile(folder / "a.bin")
    write_index(folder / "a.idx", lengths)
    if kind == "checksums":
        add_checksums(folder)
    return "/a.bin", folder / "a.bin"


def loader_of(source, rank=0, world_size=1, batch_size=1, **sections):
    sections["loader"] = {"batch_size": batch_size} | sections.get("loader", {})
    config = make_config(
        [source] if isinstance(source, dict) else source, WIDTH, packing={"overlong": "split"}, **sections
    )
    return PackedLoader(config, rank=rank, world_size=world_size)


def data_requests(server):
    """The sizes of the answers with tokens since the last call."""
    served, server.served = server.served, []
    return [size for name, size in served if name.endswith((".bin", ".tar", ".zst"))]


def fetched(kind, tmp_path, lengths, where=None, **options):
    """One rank's requests for an epoch, and the share of the data that it trains on."""
    path, file = write_source(kind, tmp_path / "data", lengths)
    with server_with(file.parent, VERSION) as server:
        local, remote = (
            loader_of({"name": "a", "path": f"{place}{path}", "where": where}, **options)
            for place in (file.parent, server.url)
        )
        data_requests(server)
        with local, remote:
            assert run_epoch(remote) == run_epoch(local)
            share = sum(batch.num_tokens for batch in local) / sum(lengths)
        sizes = data_requests(server)
    return len(sizes), sum(sizes) / (
        share * sum(each.stat().st_size for each in file.parent.glob(f"*{file.suffix}"))
    )


LENGTHS = np.random.default_rng(0).integers(500, 3000, 300).tolist()


@pytest.mark.parametrize("kind", ["tar", "zstd", "megatron"])
@pytest.mark.parametrize("lengths", [LENGTHS, [150_000] * 4], ids=["documents", "cuts"])
def test_one_rank_of_many_fetches_only_its_own_bytes(tmp_path, kind, lengths):
    assert fetched(kind, tmp_path, lengths, rank=3, world_size=8)[1] <= (1.35 if kind == "zstd" else 1.25)


@pytest.mark.parametrize("kind", ["tar", "zstd", "megatron"])
def test_a_narrow_selection_fetches_only_its_own_bytes(tmp_path, kind):
    assert fetched(kind, tmp_path, LENGTHS, where="length > 2800")[1] <= 1.25


@pytest.mark.parametrize("kind", ["tar", "zstd", "megatron", "checksums"])
def test_ranks_on_one_node_fetch_blocks(tmp_path, monkeypatch, kind):
    for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"):
        monkeypatch.setenv(name, "8")
    assert fetched(kind, tmp_path, LENGTHS, rank=3, world_size=8)[0] == 1


@pytest.mark.parametrize("kind", ["tar", "zstd", "megatron"])
def test_a_source_that_is_read_many_times_is_fetched_once(tmp_path, kind):
    path, file = write_source(kind, tmp_path / "data", LENGTHS[:50])
    with server_with(file.parent, VERSION) as server:
        loader = loader_of({"path": server.url + path, "passes": 8}, 3, 8)
        data_requests(server)
        run_epoch(loader)
        assert len(data_requests(server)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "zstd", "checksums"])
@pytest.mark.parametrize("lengths", [[4000] * 128, [256_000] * 2], ids=["documents", "cuts"])
def test_exact_ranges_are_checked(tmp_path, monkeypatch, kind, lengths):
    monkeypatch.setattr("streampack.loader.feed.fetch_policy._MIN_READS", np.inf)
    path, file = write_source(kind, tmp_path / "data", lengths)
    expected = run_epoch(loader_of({"name": "a", "path": f"{file.parent}{path}"}))
    with server_with(file.parent, VERSION) as server:
        loader = loader_of({"name": "a", "path": server.url + path})
        server.faults = ["flip", "drop", 503]
        assert run_epoch(loader) == expected
        assert not server.faults
        flip_token(file, "s1") if kind == "tar" else overwrite(file, 300_000, b"\1\1\1\1")
        with pytest.raises(ShardError, match="checksum"):
            run_epoch(loader)


@pytest.mark.parametrize("headers", [{}, VERSION])
def test_exact_ranges_of_a_replaced_file_are_refused(tmp_path, headers):
    path, file = write_source("megatron", tmp_path / "data", LENGTHS)
    with server_with(file.parent, headers := dict(headers)) as server:
        loader = loader_of(server.url + path, 3, 8)
        run_epoch(loader)
        overwrite(file, 0, b"\1\1\1\1")
        headers.update(dict.fromkeys(headers, '"2"'))
        with pytest.raises(ShardError, match="has changed since it was opened"):
            next(iter(loader))


def test_a_file_with_checksums_is_fetched_in_blocks_where_ranges_would_cost_more(tmp_path):
    assert fetched("checksums", tmp_path, LENGTHS, rank=3, world_size=8)[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "zstd", "megatron"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_node_fetches_its_chunks_once_and_other_packs_exactly(tmp_path, monkeypatch, kind, workers):
    shrink_chunks(monkeypatch)
    monkeypatch.setattr("streampack.plan.chunks._CHUNK_PACKS", 8)
    lengths = np.random.default_rng(1).integers(500, 3000, 2400).tolist()
    options = {"rank": 5, "world_size": 8, "batch_size": 2, "loader": {"num_workers": workers}}
    requests, ratio = fetched(kind, tmp_path, lengths, **options)
    assert ratio <= 1.5
    assert requests < len(lengths) / 8 / 2
