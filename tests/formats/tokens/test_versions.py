"""A start from a shared summary asks for no remote file, and yet never trains on one that has changed."""

import pytest

from streampack import PackedLoader, load_config
from streampack.catalog.opening import open_sources
from streampack.catalog.summaries import summarise_sources
from streampack.errors import ShardError
from streampack.formats.tokens.documents import FileDescription
from streampack.formats.verify import index_file
from streampack.storage.files import Storage
from tests.catalog.test_recipe import server_with
from tests.formats.tokens.test_changes import ids_of
from tests.formats.tokens.writers import write_megatron
from tests.servers import s3_bucket
from tests.support import make_config

pytest.importorskip("aiohttp")


@pytest.fixture(autouse=True)
def few_files_are_many(monkeypatch):
    monkeypatch.setattr("streampack.formats.tokens.source._FEW_FILES", 1)


def write_file(tmp_path, number, token=1):
    write_megatron(tmp_path / "data", [[token] * 64] * 2, name=f"n{number}")


def add_checksums(folder):
    index_file(Storage(), FileDescription(), False, str(folder / "n1.bin"))


def config_of(path, tmp_path, node="second", **storage):
    storage = {"cache_dir": tmp_path / node, "plan_dir": tmp_path / "plans"} | storage
    return load_config(make_config(path, storage=storage))


@pytest.fixture(params=[{"ETag": '"1"'}, {}], ids=["ETag", "no ETag"])
def server(request, tmp_path):
    for number in range(4):
        write_file(tmp_path, number)
    with server_with(tmp_path / "data", headers := dict(request.param)) as server:
        server.headers = headers
        yield server


@pytest.mark.parametrize("has_checksums", [False, True])
@pytest.mark.parametrize("pattern", ["n{0..3}.bin?sig=secret", "n{0..3}"])
def test_a_start_asks_for_no_file(tmp_path, server, pattern, has_checksums):
    if has_checksums:
        add_checksums(tmp_path / "data")
    summarise_sources(config_of(path := f"{server.url}/{pattern}", tmp_path, "first"))
    server.asked.clear()
    assert open_sources(config := config_of(path, tmp_path)).totals.samples == 8
    assert all(url.startswith("/n0") for url, _ in server.asked)  # which shows that the names are prefixes
    assert ids_of(PackedLoader(config)) == {1}
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "plans").glob("token-summaries/*"))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_replaced_file_stops_one_start_and_is_read_by_the_next(tmp_path, server, is_warm):
    summarise_sources(config := config_of(f"{server.url}/n{{0..3}}.bin", tmp_path))
    if is_warm:
        assert ids_of(PackedLoader(config)) == {1}
    write_file(tmp_path, 2, token=5)
    server.headers.update(dict.fromkeys(server.headers, '"2"'))
    with pytest.raises(ShardError, match="has changed since it was summarised"):
        ids_of(PackedLoader(config))
    assert ids_of(PackedLoader(config)) == {1, 5}


@pytest.mark.parametrize("change", ["lost index", "new checksums"])
def test_a_companion_that_comes_or_goes_is_a_change(tmp_path, server, change):
    summarise_sources(config := config_of(f"{server.url}/n{{0..3}}.bin", tmp_path))
    (tmp_path / "data/n1.idx").unlink() if change == "lost index" else add_checksums(tmp_path / "data")
    with pytest.raises(ShardError, match="has changed since it was summarised"):
        ids_of(PackedLoader(config))


@pytest.mark.parametrize("is_shared", [False, True])
def test_planning_again_and_a_node_on_its_own_find_a_replaced_file_at_once(tmp_path, server, is_shared):
    config = config_of(f"{server.url}/n{{0..3}}.bin", tmp_path, **({} if is_shared else {"plan_dir": None}))
    open_sources(config)
    server.served.clear()
    summarise_sources(config) if is_shared else open_sources(config)
    assert len(server.served) == 8
    assert not server.headers or {size for _, size in server.served} == {1}
    write_file(tmp_path, 2, token=5)
    server.headers.update(dict.fromkeys(server.headers, '"2"'))
    if is_shared:
        summarise_sources(config)
    assert ids_of(PackedLoader(config)) == {1, 5}


@pytest.mark.parametrize("kind", ["memory", "s3"])
def test_a_folder_in_a_bucket_is_only_listed(tmp_path, monkeypatch, kind):
    folder, options = s3_bucket() if kind == "s3" else (f"memory://{tmp_path.name}", {})

    def upload(number, token):
        write_file(tmp_path, number, token)
        for file in (tmp_path / "data").glob(f"n{number}.*"):
            Storage(options).write(f"{folder}/data/{file.name}", file.read_bytes())

    for number in range(3):
        upload(number, 1)
    summarise_sources(config := config_of(f"{folder}/data", tmp_path, options=options))
    asked, stamp = [], Storage.stamp
    monkeypatch.setattr(
        Storage, "stamp", lambda self, url, **more: asked.append(url) or stamp(self, url, **more)
    )
    open_sources(config)
    assert not [url for url in asked if "/data/n" in url]
    upload(3, 4)
    assert ids_of(PackedLoader(config)) == {1, 4}
    upload(1, 5)
    with pytest.raises(ShardError, match=r"n1\.bin has changed since it was summarised"):
        ids_of(PackedLoader(config))
    assert ids_of(PackedLoader(config)) == {1, 4, 5}
