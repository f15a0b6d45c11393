"""A trainer knows its state at every step, whatever becomes of its data workers."""

import itertools
import json
import pickle
import shutil

import pytest

from streampack import PackedLoader, load_config
from streampack.errors import WorkerError
from streampack.loader.feed.protocol import split_answer
from tests.service.workers import BATCHES, proxy, remote
from tests.support import endlessly, make_config, random_lengths, run_epoch, snapshot, write_lengths

pytestmark = pytest.mark.slow


def view(loader):
    """All that a checkpoint or a logger asks of a loader. The state is text, so that its order counts."""
    counts = loader.stats.as_dict() | {"wait_seconds": 0, "worker_restarts": 0}
    return json.dumps(loader.state_dict()), counts, loader.stats.sources, loader.source_names


def take(loader, steps):
    return [snapshot(batch) for batch in itertools.islice(endlessly(loader), steps)]


def load_a_changed_run(loader, config):
    with PackedLoader(load_config(config, ["data.sources.0.weight=1"])) as old:
        take(old, 3)
        loader.load_state_dict(old.state_dict(), allow_changes=True)


ACTIONS = {
    "nothing": lambda loader, config: None,
    "batches": lambda loader, config: take(loader, 5),
    "an epoch": lambda loader, config: run_epoch(loader),
    "skip": lambda loader, config: loader.skip(7),
    "set_epoch": lambda loader, config: loader.set_epoch(3),
    "load": load_a_changed_run,
    "load and batches": lambda loader, config: (load_a_changed_run(loader, config), take(loader, 2)),
    "load and rewind": lambda loader, config: (load_a_changed_run(loader, config), loader.rewind()),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_the_state_and_the_stats_need_no_worker(blend_config, blend_workers, action):
    with proxy(blend_workers[0]) as server:
        served, local = PackedLoader(remote(blend_config, server)), PackedLoader(blend_config)
        for loader in (served, local):
            ACTIONS[action](loader, blend_config)
    with served:
        assert view(served) == view(local)


def test_the_state_is_that_of_the_last_batch_once_the_only_worker_is_killed(plain_config, start):
    worker, local, steps = start(plain_config).ready(), PackedLoader(plain_config), 1
    with PackedLoader(remote(plain_config, worker, give_up_after=3)) as served:
        batches = endlessly(served)
        next(batches)
        worker.kill()
        with pytest.raises(WorkerError):
            for _ in batches:
                steps += 1
        take(local, steps)
        assert view(served) == view(local)


def test_a_skip_that_no_worker_answers_leaves_a_sound_loader(plain_config, worker):
    down = []
    with proxy(worker, lambda answer: b"" if down else answer, route="progress") as server:
        served, local = (
            PackedLoader(remote(plain_config, server, give_up_after=3)),
            PackedLoader(plain_config),
        )
        down.append(True)
        with pytest.raises(WorkerError):
            served.set_epoch(2)
        down.clear()
        local.set_epoch(2)
        assert view(served) == view(local) and take(served, 3) == take(local, 3)


def test_a_pickled_loader_has_the_state(blend_config, blend_workers):
    with PackedLoader(remote(blend_config, *blend_workers)) as loader:
        load_a_changed_run(loader, blend_config)
        take(loader, 3)
        loader.close()
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert view(copy) == view(loader) and take(copy, 9) == take(loader, 9)


def test_a_step_sends_only_the_sources_that_it_touches(tmp_path, start):
    write_lengths(tmp_path / "data", random_lengths(20))
    sources = [{"path": str(tmp_path / "data"), "name": f"s{n}", "weight": 1 + n % 3} for n in range(40)]
    config = make_config(sources, loader={"batch_size": 2})
    worker = start(config).ready()
    updates = json.loads(split_answer(worker.ask(BATCHES, worker.batch_request(steps=20))[1])[1])
    assert len(updates) == 20 and all(1 <= len(update["numbers"]) <= 2 for update in updates[1:])
    with PackedLoader(remote(config, worker)) as served, PackedLoader(config) as local:
        for _ in itertools.islice(zip(endlessly(served), endlessly(local), strict=True), 120):
            assert served.state_dict() == local.state_dict()
        assert served.epoch == 1


def test_a_worker_with_a_copy_of_the_data_takes_over_and_no_name_changes(
    plain_config, worker, start, tmp_path
):
    copy = shutil.copytree(plain_config["data"]["sources"], tmp_path / "elsewhere")
    other = start(plain_config | {"data": {"sources": str(copy)}}).ready()
    with proxy(worker) as server, PackedLoader(remote(plain_config, server)) as served:
        server.worker, local = other, PackedLoader(plain_config)
        for loader in (served, local):
            loader.skip(2)
        assert view(served) == view(local)
        assert take(served, 20) == take(local, 20) and view(served) == view(local)


def test_overlong_counts_that_take_many_indexes_are_asked_for_once(tmp_path, start):
    write_lengths(tmp_path / "data", [9] * 300, per_shard=1)
    config = make_config(tmp_path / "data", 8, packing={"overlong": "split"})
    worker, expected = start(config).ready(), PackedLoader(config).stats.overlong
    first = PackedLoader(remote(config, worker))
    with proxy(worker) as server:
        asking = PackedLoader(remote(config, server))
        assert asking.stats.overlong == asking.stats.overlong == expected
    assert sum(path.endswith("/overlong") for path, _ in server.seen) == 1
    later = PackedLoader(remote(config, worker))
    worker.kill()
    assert later.stats.overlong == expected and first.state_dict() == later.state_dict()
