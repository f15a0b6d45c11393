"""Shards behind HTTP and S3."""

import contextlib
import multiprocessing
import os
import shutil
import ssl
import traceback

import pytest

from streampack import PackedLoader, ShardWriter
from streampack.errors import ShardError, StorageError, StreampackError
from streampack.formats.tar.reindex import reindex
from streampack.formats.verify import verify
from streampack.storage.cache import DiskCache
from streampack.storage.files import Storage
from tests.formats.tar.tars import flip_token, token_members, write_tar
from tests.servers import FileServer, make_certificate, s3_bucket
from tests.support import (
    COMPRESSIONS,
    assert_delivers,
    keys_of,
    make_config,
    make_samples,
    random_lengths,
    run_epoch,
    write_lengths,
)

pytest.importorskip("aiohttp")
LOADER = {"batch_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("compress", COMPRESSIONS)
@pytest.mark.parametrize("workers", [0, 4])
def test_http_gives_the_local_batches_and_fetches_each_byte_once(tmp_path, ranges, compress, workers):
    write_lengths(tmp_path, random_lengths(900), 300, compress=compress)
    local = PackedLoader(make_config([{"name": "web", "path": tmp_path}], loader=LOADER))
    with FileServer(tmp_path, ranges) as server:
        sources = [{"name": "web", "path": server.url}]  # a state holds the name
        with PackedLoader(make_config(sources, loader=LOADER | {"num_workers": workers})) as remote:
            assert [run_epoch(remote), run_epoch(remote)] == [run_epoch(local), run_epoch(local)]
            assert remote.state_dict() == local.state_dict()
        stored = sum(path.stat().st_size for path in tmp_path.glob("shard*") if path.suffix != ".index")
        assert not ranges or server.shard_bytes() <= stored


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "faults", [["drop"] * 3, [503, 500, 429], ["stall"], ["drip"], ["flip"] * 4, ["short"] * 4, ["reset"] * 3]
)
@pytest.mark.parametrize("spoils_all", [False, True])
def test_passing_faults_lose_and_repeat_nothing(tmp_path, ranges, faults, spoils_all):
    samples = write_lengths(tmp_path, random_lengths(40), 40)  # one extent, which every fault meets
    with FileServer(tmp_path, ranges) as server:
        server.faults, server.spoils_all = list(faults), spoils_all
        config = make_config(server.url, storage={"timeout": 1}, loader={"on_error": "skip"})
        assert_delivers(PackedLoader(config), samples)
        assert not server.faults


@pytest.mark.parametrize("ranges", [True, False])
def test_unindexed_shards_are_indexed_over_a_connection_that_drops(tmp_path, ranges):
    samples = make_samples(random_lengths(40))
    write_tar(tmp_path / "0.tar", token_members(samples[:20]))
    write_tar(tmp_path / "1.tar", token_members(samples[20:]), mode="w:gz")
    with FileServer(tmp_path, ranges) as server:
        server.faults = ["drop"] * 3
        loader = PackedLoader(make_config(server.url + "/{0..1}.tar"))
        assert_delivers(loader, {sample["__key__"]: sample for sample in samples})
        with pytest.raises(ShardError, match="brace pattern"):
            PackedLoader(make_config(server.url))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"), [("stall", "after 2 tries.*Timeout"), (503, "after 2 tries.*503"), (403, "403")]
)
def test_lasting_faults_end_in_an_error_without_credentials(tmp_path, fault, message):
    write_lengths(tmp_path, [5])
    with FileServer(tmp_path) as server:
        url = server.url.replace("//", "//user:hunter2@") + "?signature=swordfish"
        loader = PackedLoader(
            make_config(url, storage={"timeout": 1, "retries": 1}, loader={"on_error": "skip"})
        )
        server.faults = [fault] * 20
        with pytest.raises(StorageError, match=rf"shard-000000\.tar.*{message}") as caught:
            run_epoch(loader)
    shown = "".join(traceback.format_exception_only(caught.value)) + repr(
        (loader.state_dict(), loader.config, loader.stats.sources)
    )
    assert "hunter2" not in shown and "swordfish" not in shown
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


def test_a_server_that_denies_unsigned_names_still_serves_its_shards(tmp_path):
    samples = make_samples(random_lengths(5))
    write_tar(tmp_path / "a.tar", token_members(samples))
    with FileServer(tmp_path) as server:
        server.absent_status = 403
        loader = PackedLoader(make_config(server.url + "/a.tar?signature=x"))
        assert_delivers(loader, {sample["__key__"]: sample for sample in samples})


@pytest.mark.slow
def test_remote_damage_is_named(tmp_path):
    write_lengths(tmp_path, [5] * 20)
    flip_token(tmp_path / "shard-000001.tar", "s12")
    with FileServer(tmp_path) as server:
        with pytest.raises(ShardError, match=r"shard-000001\.tar: sample 's12'"):
            run_epoch(PackedLoader(make_config(server.url)))
        (tmp_path / "shard-000001.tar").unlink()
        with pytest.raises(ShardError, match=r"shard-000001\.tar is missing"):
            run_epoch(PackedLoader(make_config(server.url)))


@pytest.mark.slow
def test_lanes_keep_each_rank_to_its_share_of_the_bytes(tmp_path):
    write_lengths(tmp_path / "data", random_lengths(24_000), 6000)
    stored = sum(path.stat().st_size for path in tmp_path.glob("data/*.tar"))
    keys = []
    with FileServer(tmp_path / "data") as server:
        for rank in range(8):
            storage = {"cache_dir": tmp_path / f"node{rank}"}
            config = make_config(server.url, 512, data={"lanes": 8}, storage=storage, loader=LOADER)
            keys += keys_of(PackedLoader(config, rank=rank, world_size=8))
        assert server.shard_bytes() <= 1.3 * stored
    assert len(set(keys)) == len(keys) == 24_000


def test_a_cache_smaller_than_the_data_keeps_to_its_size(tmp_path, cache_dir):
    samples = write_lengths(tmp_path, random_lengths(2000), 500)
    with FileServer(tmp_path) as server:
        config = make_config(server.url, storage={"cache_size": "1MB"}, loader=LOADER | {"num_workers": 2})
        with PackedLoader(config) as loader:
            assert_delivers(loader, samples)
    assert (
        0
        < sum(path.stat().st_size for path in cache_dir.glob("blocks/*") if path.suffix != ".draft")
        <= 1_000_008
    )


@pytest.mark.parametrize("fails", [False, True])
def test_a_slow_download_does_not_let_the_cache_grow_past_its_size(tmp_path, fails):
    """Other entries are added while it lasts, and the last few of those are recorded only as it ends."""
    cache, stored = DiskCache(str(tmp_path), 640_000, patience=60), []

    def slowly(file):
        for number in range(1285):
            cache.warm(f"entry-{number}", lambda other: other.write(bytes(1000)))
            if number % 20 == 4:
                stored.append(sum(path.stat().st_size for path in tmp_path.glob("entry-*")))
        if fails:
            raise ShardError("It broke off.")

    with pytest.raises(ShardError) if fails else contextlib.nullcontext():
        cache.warm("slow", slowly)
    assert 600_000 < max(stored) < 650_000
    assert int.from_bytes((tmp_path / ".size").read_bytes(), "little") == stored[-1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_shards_are_read_over_tls(tmp_path):
    samples = write_lengths(tmp_path / "data", random_lengths(2000), 500)
    certificate, key = make_certificate(tmp_path)
    server, serving = FileServer(tmp_path / "data"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certificate, key)
    server.socket = serving.wrap_socket(server.socket, server_side=True)
    with server:
        url, options = server.url.replace("http", "https"), {"https": {"ssl": False}}
        assert_delivers(PackedLoader(make_config(url, storage={"options": options}, loader=LOADER)), samples)
        with pytest.raises(StorageError, match="certificate"):
            PackedLoader(make_config(url, storage={"retries": 0}))


def _open_entries(folder):
    def fill(file, number):
        with open(folder / "fills", "a") as log:
            log.write(f"{number}\n")
        for _ in range(100):
            file.write(bytes([number]) * 1000)
            file.flush()

    cache = DiskCache(str(folder / "cache"), 1 << 30, patience=60)
    descriptors = [
        cache.open(str(number), lambda file, number=number: fill(file, number)) for number in range(20)
    ]
    return [os.pread(descriptor, 1 << 20, 0) for descriptor in descriptors]


def test_processes_fill_each_cache_entry_once_and_see_it_only_whole(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        results = pool.map(_open_entries, [tmp_path] * 4)
    assert results == [[bytes([number]) * 100_000 for number in range(20)]] * 4
    assert sorted(map(int, (tmp_path / "fills").read_text().split())) == list(range(20))


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_s3_is_written_read_indexed_verified_and_overwritten(compress):
    bucket, options = s3_bucket()
    url, storage = f"{bucket}/data", Storage(options)
    samples = make_samples(random_lengths(500))
    for overwrite, chosen in ((False, samples[:50]), (True, samples)):
        with ShardWriter(
            url, storage_options=options, compress=compress, max_shard_samples=200, overwrite=overwrite
        ) as writer:
            for sample in chosen:
                writer.write(sample)
    assert len(storage.list(url, recursive=True)) == 10
    for source, workers in ((url, 0), (url, 2), (f"{url}/*.tar*", 0)):
        with PackedLoader(
            make_config(source, storage={"options": options}, loader={"num_workers": workers})
        ) as loader:
            assert_delivers(loader, {sample["__key__"]: sample for sample in samples})
    assert reindex(url, storage, field_map={})[0].manifest == writer.manifest
    assert [(found.samples, found.problems) for found in verify(url, storage)] == [
        (0, []),
        (200, []),
        (200, []),
        (100, []),
    ]


def test_a_wrong_s3_secret_is_an_error_that_does_not_show_it():
    bucket, options = s3_bucket()
    with pytest.raises(StreampackError, match=bucket) as caught:
        PackedLoader(make_config(bucket, storage={"options": options | {"secret": "not-the-secret"}}))
    assert "not-the-secret" not in str(caught.value)
    assert "PermissionError" in str(caught.value)
