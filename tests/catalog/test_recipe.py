import json

import pytest

from streampack import PackedLoader
from tests.servers import FileServer
from tests.support import make_config


def server_with(folder, headers):
    """It gives every file these headers."""
    server = FileServer(folder)

    class Handler(server.RequestHandlerClass):
        def end_headers(self):
            for name, value in headers.items():
                self.send_header(name, value)
            super().end_headers()

    server.RequestHandlerClass = Handler
    return server


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, {}])
def test_two_urls_whose_files_look_alike_are_prepared_apart(tmp_path, cache_dir, headers):
    def last_id(url):
        (batch,) = PackedLoader(make_config(url, 16_384, prepare={}))
        return int(batch.input_ids.max())

    for folder, last in (("en", 2), ("de", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.jsonl").write_text(json.dumps({"input_ids": [1] * 10_000 + [last]}))
    with server_with(tmp_path, headers) as server:
        assert last_id(f"{server.url}/en/train.jsonl?signature=a") == 2
        assert last_id(f"{server.url}/de/train.jsonl") == 3
        assert last_id(f"{server.url}/en/train.jsonl?signature=b") == 2
    assert len(list(cache_dir.glob("prepared/*/"))) == 2
