"""Who gets which batch in a device mesh, and what stops ranks that would get wrong ones."""

import os
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader
from streampack.errors import ConfigError
from tests.support import make_config, random_lengths, write_lengths


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def keys_of(batches):
    return [batch.keys for batch in batches]


def stopped_in_turn(action):
    """What stopped each rank. They go one by one, since an earlier rank cannot know of a later one."""
    errors = []
    for turn in range(dist.get_world_size()):
        errors.append([None])
        if turn == dist.get_rank():
            try:
                action()
            except ConfigError as error:
                errors[-1] = [str(error)]
        dist.broadcast_object_list(errors[-1], turn)
    return "\n".join(filter(None, (each[0] for each in errors)))


def check_places(folder, sizes, data_rank, data_size):
    config, mesh = make_config(folder), mesh_of(**sizes)
    expected = keys_of(PackedLoader(config, rank=data_rank, world_size=data_size))
    loader = PackedLoader(config, mesh=mesh)
    assert (loader.rank, loader.world_size, keys_of(loader)) == (data_rank, data_size, expected)
    dataset = pickle.loads(pickle.dumps(PackedDataset(config, mesh=mesh).input_form)).mesh
    assert dataset.rank("data") == data_rank
    assert keys_of(DataLoader(PackedDataset(config, mesh=mesh), batch_size=None)) == expected
    told_later = PackedLoader(config)
    told_later.set_mesh(mesh)
    assert keys_of(told_later) == expected


def on_two_ranks(rank, folder):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    config = make_config(folder)
    for name in ("dp", "dp_replicate", "dp_shard", "fsdp"):
        check_places(folder, {name: 2, "tp": 1}, rank, 2)
    for name in ("tp", "pp", "cp", "sp"):
        check_places(folder, {"dp": 1, name: 2}, 0, 1)

    replica, data = mesh_of(dp=1, tp=2), mesh_of(dp=2, tp=1)
    assert PackedLoader(config, process_group=data["dp"]).rank == rank
    for arguments, message in [
        ({"process_group": data}, "give the whole mesh to the loader as mesh="),
        ({"process_group": replica["tp"]}, "not one dimension of data-parallel ranks"),
        ({"mesh": mesh_of(model=2)}, "a dimension 'model'. Name each dimension"),
        ({"mesh": init_device_mesh("cpu", (2,))}, "have no names"),
        ({"mesh": dist.group.WORLD}, "Pass a torch DeviceMesh"),
        ({"mesh": data, "rank": 0, "world_size": 1}, "Leave out rank"),
    ]:
        with pytest.raises(ConfigError, match=message):
            PackedLoader(config, **arguments)

    reseeded = make_config(folder, data={"seed": rank})
    assert "data.seed is" in stopped_in_turn(lambda: list(PackedLoader(reseeded, mesh=replica)))

    def by_rank(sample):
        return sample | {"input_ids": sample["input_ids"] + rank}

    changed = PackedLoader(config, mesh=replica, transform=by_rank)
    assert "Rank 1 and rank 0 are one replica" in stopped_in_turn(lambda: list(changed))
    assert not stopped_in_turn(lambda: list(PackedLoader(config, mesh=data, transform=by_rank)))

    model = parallelize_module(torch.nn.Linear(4, 4), replica["tp"], ColwiseParallel())
    for place in ({}, {"rank": rank, "world_size": 2}, {"mesh": data}):
        with pytest.raises(ConfigError, match=r"ranks \[0, 1\] each hold a part of the model.* mesh="):
            PackedLoader(config, model=model, **place)
    for place in ({"mesh": replica}, {"process_group": replica["dp"]}):
        with pytest.raises(ConfigError, match=r"data\.seed is 0 on rank 0 and 1 on rank 1"):
            PackedLoader(reseeded, model=model, **place)


def on_four_ranks(rank, folder):
    check_places(folder, {"dp": 2, "tp": 2}, rank // 2, 2)
    check_places(folder, {"pp": 2, "dp_shard": 2}, rank % 2, 2)
    check_places(folder, {"dp_replicate": 2, "dp_shard": 2, "cp": 1}, rank, 4)
    mesh, config = mesh_of(dp=2, tp=2), make_config(folder, data={"seed": rank % 2})
    assert "data.seed is" in stopped_in_turn(lambda: list(PackedLoader(config, mesh=mesh)))
    with pytest.raises(ConfigError, match="both cp and sp"):
        PackedLoader(config, mesh=mesh_of(cp=2, sp=2))


def start(rank, ranks, check, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    check(rank, folder / "shards")
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "check"), [(2, on_two_ranks), pytest.param(4, on_four_ranks, marks=pytest.mark.sharded)]
)
def test_a_replica_gets_one_batch_or_is_stopped(tmp_path, ranks, check):
    write_lengths(tmp_path / "shards", random_lengths(100))
    torch.multiprocessing.start_processes(start, (ranks, check, tmp_path), ranks, start_method="fork")
