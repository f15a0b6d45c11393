import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from streampack import PackedLoader
from streampack.errors import ConfigError
from tests.support import (
    assert_delivers,
    endlessly,
    keys_of,
    make_config,
    make_samples,
    pack_keys,
    random_lengths,
    write_dataset,
    write_lengths,
)


def steps_of(config, world_size):
    """For each step, the batches of all ranks."""
    loaders = [PackedLoader(config, rank=rank, world_size=world_size) for rank in range(world_size)]
    lengths = {len(loader) for loader in loaders}
    steps = list(zip(*(list(loader) for loader in loaders), strict=True))
    assert lengths == {len(steps)}
    assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1
    return steps, loaders


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "per_shard", "world_size", "workers"),
    [(3, 3, 2, 4), (10, 3, 4, 0), (200, 200, 8, 1), (1, 1, 8, 0)],
)
@pytest.mark.parametrize("balance", ["none", "kk"])
def test_ranks_take_equal_steps_and_micro_batches_and_each_sample_once(
    tmp_path, count, per_shard, world_size, workers, balance
):
    samples = write_lengths(tmp_path, random_lengths(count), per_shard)
    loader = {"batch_size": 2, "num_workers": workers, "balance": balance, "persistent_workers": False}
    spec = {"max_tokens_per_mb": 40, "n_mbs_divisor": 2, "packing_algorithm": "kk"}
    steps, _ = steps_of(make_config(tmp_path, loader=loader, mb_spec=spec), world_size)
    assert_delivers(itertools.chain(*steps), samples)
    micros = [[batch.micro_batches() for batch in step] for step in steps]
    assert_delivers([micro for step in micros for rank in step for micro in rank], samples)
    for step, cut in zip(steps, micros, strict=True):
        (micro_count,) = {len(rank) for rank in cut}
        assert micro_count % 2 == 0 and all(micro.input_ids.numel() <= 40 for rank in cut for micro in rank)
        assert {batch.global_loss_tokens for batch in step} == {
            sum(int((batch.labels != -100).sum()) for batch in step)
        }


def test_long_and_short_shards_give_equal_steps(tmp_path):
    write_dataset(tmp_path, [make_samples([8] * 4, "a"), make_samples([2] * 4, "b")])
    steps, loaders = steps_of(make_config(tmp_path, 8), 2)
    assert len(steps) == 3 and sum(loader.stats.filler_packs for loader in loaders) == 1


@pytest.mark.parametrize(("packs", "steps"), [(1, 0), (4, 1), (7, 1), (9, 2)])
def test_a_dropped_tail_is_counted(tmp_path, packs, steps):
    write_lengths(tmp_path, [8] * packs)
    found, loaders = steps_of(make_config(tmp_path, 8, loader={"batch_size": 2, "tail": "drop"}), 2)
    assert len(found) == steps
    for loader in loaders:
        stats = loader.stats
        assert (stats.dropped_packs, stats.dropped_samples, stats.dropped_tokens) == (
            packs % 4,
            packs % 4,
            packs % 4 * 8,
        )
        assert (loader.epoch, stats.filler_packs) == (1, 0)


@pytest.mark.parametrize("settings", [{}, {"data": {"lanes": 4}}, {"loader": {"balance": "kk"}}])
def test_a_steps_global_batch_does_not_depend_on_the_world_size(tmp_path, settings):
    write_lengths(tmp_path, random_lengths(200), 50)
    config = make_config(
        tmp_path, **settings | {"loader": {"global_batch_size": 12} | settings.get("loader", {})}
    )
    streams = [
        [
            sorted(row for batch in step for row in pack_keys(batch))
            for step in steps_of(config, world_size)[0]
        ]
        for world_size in (1, 2, 3, 12)
    ]
    assert streams == [streams[0]] * 4
    with pytest.raises(
        ConfigError, match=r"global_batch_size \(12\) must be a multiple of the world size \(5\)"
    ):
        PackedLoader(config, rank=0, world_size=5)


def test_kk_evens_out_the_attention_cost_of_ranks(tmp_path):
    write_lengths(tmp_path, np.random.RandomState(0).choice([6, 64], 1500, p=[0.9, 0.1]).tolist(), 500)

    def slowest(balance):
        steps, _ = steps_of(make_config(tmp_path, loader={"batch_size": 4, "balance": balance}), 4)
        costs = np.array([[int((batch.cu_seqlens.diff() ** 2).sum()) for batch in step] for step in steps])
        return (costs.max(1) - costs.min(1)).max()

    assert slowest("kk") <= 64**2 < slowest("none")


def test_an_endless_stream_runs_across_epochs_with_no_tail(tmp_path):
    write_lengths(tmp_path, random_lengths(40))
    by_epoch = [
        row
        for batch in itertools.islice(endlessly(PackedLoader(make_config(tmp_path))), 120)
        for row in pack_keys(batch)
    ]
    for batch_size in (3, 40):
        loader = PackedLoader(make_config(tmp_path, loader={"batch_size": batch_size, "endless": True}))
        assert [
            row for batch in itertools.islice(loader, 120 // batch_size) for row in pack_keys(batch)
        ] == by_epoch
        assert loader.epoch > 5
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@pytest.mark.slow
def test_ranks_are_found_in_the_environment_whatever_the_hash_seed(tmp_path):
    samples = write_lengths(tmp_path, random_lengths(50))
    script = f"import streampack; loader = streampack.PackedLoader({make_config(tmp_path)})"
    script += "; print(*(key for batch in loader for key in batch.keys))"
    keys = []
    for rank in "01":
        environment = os.environ | {"RANK": rank, "WORLD_SIZE": "2", "PYTHONHASHSEED": rank}
        keys.append(
            subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
        )
        assert keys[-1] == keys_of(PackedLoader(make_config(tmp_path), rank=int(rank), world_size=2))
    assert sorted(keys[0] + keys[1]) == sorted(samples)


def _in_groups(rank, folder, results):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=4)
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]  # two tensor-parallel ranks each
    loaders = (
        PackedLoader(make_config(folder)),
        PackedLoader(make_config(folder), process_group=groups[rank % 2]),
    )
    results.put((rank, [(loader.rank, loader.world_size) for loader in loaders]))
    dist.barrier()


def test_a_process_group_gives_the_data_parallel_rank(tmp_path):
    import torch.multiprocessing

    write_lengths(tmp_path, [3])
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(_in_groups, (tmp_path, results), 4, start_method="fork")
    assert dict(results.get() for _ in range(4)) == {rank: [(rank, 4), (rank // 2, 2)] for rank in range(4)}


def test_a_rank_that_is_unknown_or_out_of_range_is_refused(tmp_path, monkeypatch):
    write_lengths(tmp_path, [3])
    with pytest.raises(ConfigError, match="both rank and world_size"):
        PackedLoader(make_config(tmp_path), rank=1)
    with pytest.raises(ConfigError, match="rank is 2 and world_size is 2"):
        PackedLoader(make_config(tmp_path), rank=2, world_size=2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="rank is unknown"):
        PackedLoader(make_config(tmp_path))
