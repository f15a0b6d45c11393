"""A remote loader is a local one, as far as its user can tell."""

import gc
import itertools
import json
import pickle
import random
import threading
from pathlib import Path

import psutil
import pytest

from streampack import PackedLoader, load_config
from streampack.errors import ConfigError, ShardError, StateError
from streampack.loader.client.remote import preference
from streampack.plan.steps import RankLayout
from tests.service.workers import BATCHES, eventually, proxy, remote
from tests.support import (
    assert_resumes,
    endlessly,
    make_config,
    random_lengths,
    run_epoch,
    snapshot,
    write_lengths,
)

MODES = {
    "pad": [],
    "drop": ["loader.tail=drop"],
    "endless": ["loader.endless=true"],
    "balance": ["loader.balance=kk", "packing.pad_token_id=7"],
    "costs": ["loader.cost={token: 1, attention: 1}", "mb_spec.n_mbs=2", "mb_spec.static=true"],
    "micro": ["mb_spec.max_tokens_per_mb=64", "mb_spec.n_mbs_divisor=2", "mb_spec.packing_algorithm=kk"],
    "global": ["loader.batch_size=null", "loader.global_batch_size=6"],
}


def trace(config, steps, **ranks):
    """Batches, with the state after each, and the counts at the end."""
    with PackedLoader(config, **ranks) as loader:
        seen = [(snapshot(b), loader.state_dict()) for b in itertools.islice(endlessly(loader), steps)]
        return seen, loader.stats.as_dict() | {"wait_seconds": 0}, loader.stats.sources


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("data", ["plain", "blend"])
def test_remote_batches_states_and_counts_equal_local_ones(request, worker, blend_workers, data, mode):
    config = request.getfixturevalue(f"{data}_config")
    workers = [worker] if data == "plain" else blend_workers
    for rank in (0, 2):
        here = trace(load_config(config, MODES[mode]), 55, rank=rank, world_size=3)
        assert here[0][-1][1]["epoch"] >= 2
        assert trace(load_config(remote(config, *workers), MODES[mode]), 55, rank=rank, world_size=3) == here


def test_len_is_the_local_one_and_the_number_of_batches(plain_config, worker):
    with PackedLoader(remote(plain_config, worker)) as loader:
        assert len(loader) == len(PackedLoader(plain_config)) == len(run_epoch(loader)) == 38


def test_an_epoch_smaller_than_a_step_is_dropped_whole(plain_config, worker):
    config = remote(plain_config, worker) | {"loader": {"batch_size": 100, "tail": "drop"}}
    with PackedLoader(config, rank=1, world_size=2) as loader:
        assert run_epoch(loader) == []
        assert (loader.epoch, loader.stats.dropped_samples) == (1, 301)


def test_further_fields_and_transforms_work_as_they_do_locally(blend_config, blend_workers):
    def double(sample):
        return sample | {"reward": sample["reward"] * 2}

    def rewards(config, **options):
        return [list(batch.samples()["reward"]) for batch in PackedLoader(config, **options)]

    doubled = rewards(remote(blend_config, *blend_workers), transform=double)
    assert doubled == rewards(blend_config, transform=double) != rewards(blend_config)


@pytest.mark.slow
@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("route", ["remote-remote", "remote-local", "local-remote"])
def test_a_state_moves_between_local_and_remote(plain_config, worker, route, endless):
    config = plain_config | {"loader": {"batch_size": 5, "endless": endless}}
    configs = {"local": config, "remote": remote(config, worker)}
    saver, restorer = (configs[name] for name in route.split("-"))
    assert_resumes(
        lambda: PackedLoader(saver, rank=1, world_size=5),
        lambda: PackedLoader(restorer, rank=1, world_size=5),
        steps=7 if endless else None,
    )


def test_the_state_of_a_blend_moves_to_a_trainer_that_names_no_sources(blend_config, blend_workers):
    assert_resumes(
        lambda: PackedLoader(blend_config, rank=1, world_size=4),
        lambda: PackedLoader(remote(blend_config, *blend_workers), rank=1, world_size=4),
    )


def test_a_state_past_the_end_is_refused(plain_config, worker):
    with PackedLoader(remote(plain_config, worker)) as loader:
        loader.load_state_dict(loader.state_dict() | {"position": 200})
        with pytest.raises(StateError, match="200 lies past the 151 packs"):
            next(iter(loader))


def test_a_second_dataset_leaves_the_first_its_order(plain_config, blend_config, worker, blend_workers):
    first, second = PackedLoader(remote(plain_config, worker)), PackedLoader(remote(plain_config, worker))
    third, seen = PackedLoader(remote(blend_config, *blend_workers)), []
    for epoch, batch in enumerate(first):
        seen.append(snapshot(batch))
        for other in (second, third) if epoch % 5 == 0 else ():
            other.set_epoch(epoch + 1)
            next(iter(other))
    assert seen == run_epoch(PackedLoader(plain_config))


@pytest.mark.slow
def test_a_damaged_sample_is_an_error_or_a_skip_as_the_trainer_chooses(tmp_path, start):
    samples = write_lengths(tmp_path / "data", random_lengths(40))
    shard = min((tmp_path / "data").glob("*.tar"))
    data = bytearray(shard.read_bytes())
    data[data.index(b"\x93NUMPY") + 129] ^= 1
    shard.write_bytes(data)
    config = make_config(tmp_path / "data")
    worker = start(config).ready()
    with pytest.raises(ShardError, match=rf"(?s){worker.url}.*'s0' fails its checksum"):
        run_epoch(PackedLoader(remote(config, worker)))
    config["loader"] = {"on_error": "skip"}
    with pytest.warns(UserWarning, match="'s0' fails"):
        expected = run_epoch(PackedLoader(config))
    with pytest.warns(UserWarning, match="'s0' fails"), PackedLoader(remote(config, worker)) as loader:
        assert run_epoch(loader) == expected
    assert (loader.stats.skipped_samples, loader.stats.samples) == (1, len(samples) - 1)
    eventually(lambda: worker.metric("skipped_samples_total") == 1)


def test_other_settings_are_refused_with_both_values(plain_config, worker):
    with pytest.raises(ConfigError, match=r"data\.seed is 5 in the trainer and 0 in the worker"):
        PackedLoader(load_config(remote(plain_config, worker), ["data.seed=5"]))


def test_other_weights_are_refused_where_the_trainer_names_sources(blend_config, blend_workers):
    config = remote(blend_config, *blend_workers, fingerprint=blend_workers[0].fingerprint)
    config["data"]["sources"] = [{"path": "/absent/a", "weight": 3}, {"path": "/absent/b", "weight": 0.5}]
    assert PackedLoader(config).state_dict() == PackedLoader(blend_config).state_dict()
    with pytest.raises(ConfigError, match=r"1\.0}\]' in the trainer and .*0\.5}\]' in the worker"):
        PackedLoader(load_config(config, ["data.sources.1.weight=1"]))


def test_other_data_is_refused_with_both_fingerprints(plain_config, worker, tmp_path):
    with pytest.raises(ConfigError, match=f"'abc' in the trainer and '{worker.fingerprint}' in the worker"):
        PackedLoader(remote(plain_config, worker, fingerprint="abc"))
    write_lengths(tmp_path, [3, 4])
    with pytest.raises(ConfigError, match=f"in the trainer and '{worker.fingerprint}' in the worker"):
        PackedLoader(load_config(remote(plain_config, worker), [f"data.sources={tmp_path}"]))


def test_a_cap_below_the_longest_sample_fails_at_construction(plain_config, worker):
    with pytest.raises(ConfigError, match=r"max_tokens_per_mb is 8, but a sample takes up to 30"):
        PackedLoader(remote(plain_config, worker) | {"mb_spec": {"max_tokens_per_mb": 8}})


def test_ranks_go_to_the_replica_of_their_lanes(blend_config, blend_workers):
    with proxy(blend_workers[0]) as left, proxy(blend_workers[1]) as right:
        for rank in range(8):
            run_epoch(PackedLoader(remote(blend_config, left, right), rank=rank, world_size=8))
    for server, ranks in ((left, {0, 1, 2, 3}), (right, {4, 5, 6, 7})):
        assert {json.loads(body)["rank"] for path, body in server.seen if path == BATCHES} == ranks


def test_without_lanes_all_ranks_take_the_same_turns_among_replicas():
    for rank in range(4):
        assert [preference(RankLayout(rank, 4, 1), 1, 3, turn)[0] for turn in range(4)] == [0, 1, 2, 0]


def test_the_ranks_of_a_lost_replica_spread_over_the_others():
    orders = [preference(RankLayout(rank, 12, 1), 12, 4, 0) for rank in range(3)]
    assert orders == [[0, 1, 2, 3], [0, 2, 3, 1], [0, 3, 1, 2]]


def test_requests_are_kept_in_flight_and_name_no_place(plain_config, worker):
    with proxy(worker) as server, PackedLoader(plain_config | {"service": {"urls": server.url}}) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: sum(path == BATCHES for path, _ in server.seen) == 1 + 4)
    assert not any(b"/" in body for _, body in server.seen)


def test_leaving_loops_early_leaks_nothing_and_draws_no_random_numbers(plain_config, worker):
    gc.collect()
    before, state = psutil.Process().num_fds(), random.getstate()
    with PackedLoader(remote(plain_config, worker)) as loader:
        for _ in range(30):
            next(iter(loader))
    eventually(lambda: not any(thread.name == "streampack-request" for thread in threading.enumerate()))
    assert psutil.Process().num_fds() <= before
    assert random.getstate() == state


def test_a_pickled_loader_continues(plain_config, worker):
    with PackedLoader(remote(plain_config, worker)) as loader:
        run_epoch(loader)
        loader.close()
        assert run_epoch(pickle.loads(pickle.dumps(loader))) == run_epoch(loader)


def test_a_pickled_loader_deals_by_the_same_costs(plain_config, worker):
    config = load_config(remote(plain_config, worker), ["loader.cost={token: 1, attention: 1}"])
    with PackedLoader(config, rank=1, world_size=3) as loader, pickle.loads(pickle.dumps(loader)) as copy:
        assert run_epoch(copy) == run_epoch(loader)


def test_the_example_config_asks_for_what_its_worker_serves():
    configs = Path(__file__).parents[2] / "configs"
    trainer, served = load_config(configs / "remote.yaml"), load_config(configs / "sft.yaml")
    assert not trainer.data.sources
    assert (trainer.data, trainer.packing) == (served.data.model_copy(update={"sources": ()}), served.packing)
