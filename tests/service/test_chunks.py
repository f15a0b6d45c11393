"""A rank that reads chunks keeps to one data worker, which then fetches only the chunks of its ranks."""

import itertools
import json

import pytest

from streampack import PackedLoader
from tests.formats.tokens.writers import write_index
from tests.service.workers import BATCHES, proxy, remote
from tests.support import make_config


@pytest.mark.slow
def test_ranks_that_read_chunks_keep_to_one_worker(tmp_path, start):
    write_index(tmp_path / "a.idx", [500] * 140_000)
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(2 * 500 * 140_000)
    config = make_config(tmp_path / "a.bin", 8192, loader={"batch_size": 8})
    worker = start(config).ready()
    with proxy(worker) as left, proxy(worker) as right:
        left.daemon_threads = right.daemon_threads = False  # so that requests in flight end before the worker
        for rank in range(2):
            with PackedLoader(remote(config, left, right), rank=rank, world_size=2) as loader:
                next(iter(loader))
                state = loader.state_dict()
            with PackedLoader(remote(config, left, right), rank=rank, world_size=2) as loader:
                loader.load_state_dict(state)
                assert sum(1 for _ in itertools.islice(loader, 20)) == 20
    for server, ranks in ((left, {0}), (right, {1})):
        requests = [json.loads(body) for path, body in server.seen if path == BATCHES]
        assert {request["rank"] for request in requests} == ranks
        assert len({request["position"] for request in requests}) > 2  # so turns would have shown
