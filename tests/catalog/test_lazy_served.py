"""A lazy source with units of their real size, over HTTP and through a data worker."""

import pytest

from streampack import PackedLoader
from tests.catalog.raw_text import put, shards_in, text_config
from tests.servers import FileServer
from tests.service.workers import remote
from tests.support import run_epoch

FILES = "{a.jsonl,b.parquet}"


@pytest.mark.slow
def test_urls_workers_and_data_workers_give_the_batches_of_local_files(tmp_path, start):
    pytest.importorskip("aiohttp")
    texts = [f"{number} " * 300 for number in range(250)]
    put(tmp_path / "text" / "a.jsonl", texts)
    put(tmp_path / "text" / "b.parquet", texts, compression="none", write_statistics=False)

    def config(root, cache, **loader):
        settings = text_config(f"{root}/{FILES}", tmp_path / cache, 4096, lazy=True)
        return settings | {"loader": {"batch_size": 16} | loader}

    expected = run_epoch(PackedLoader(config(tmp_path / "text", "local")))
    assert sum(len(keys) for keys, *_ in expected) == 500 and len(shards_in(tmp_path / "local")) > 5
    with (
        FileServer(tmp_path / "text") as server,
        PackedLoader(config(server.url, "http", num_workers=1)) as loader,
    ):
        assert run_epoch(loader) == expected
    worker = start(config(tmp_path / "text", "served")).ready()
    with PackedLoader(remote(config(tmp_path / "text", "unused"), worker)) as loader:
        with pytest.raises(TypeError, match=r"prepare\.lazy"):
            len(loader)
        assert run_epoch(loader) == expected and not shards_in(tmp_path / "unused")
