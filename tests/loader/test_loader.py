import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader
from streampack.errors import ConfigError, StateError, WorkerError
from streampack.loader.feed import schedule
from tests.support import (
    assert_delivers,
    keys_of,
    make_config,
    random_lengths,
    run_epoch,
    snapshot,
    write_dataset,
    write_lengths,
)


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_TASK_SLOTS", 400)  # many tasks, as on real data
    return write_lengths(tmp_path, random_lengths(300), 70)


def loader_for(folder, **loader):
    return PackedLoader(make_config(folder, loader={"batch_size": 2} | loader))


def workers_now():
    return multiprocessing.active_children()


def test_each_sample_arrives_once_an_epoch_and_len_is_exact(tmp_path, samples):
    loader, epochs = loader_for(tmp_path), []
    for epoch in range(3):
        assert loader.epoch == epoch
        length, batches = len(loader), [*iter(loader)]
        assert length == len(batches) == loader.count_steps(epoch)
        assert_delivers(batches, samples)
        epochs.append(tuple(keys_of(batches)))
    assert len(set(epochs)) == 3
    stats = loader.stats
    assert (stats.samples, stats.tokens) == (900, 3 * sum(random_lengths(300)))
    assert stats.loss_tokens == 3 * sum(int(sample["loss_mask"][1:].sum()) for sample in samples.values())
    assert stats.as_dict()["fill"] == stats.tokens / (stats.batches * 128) and stats.wait_seconds > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "method", "persistent"),
    [(1, "fork", True), (2, "fork", False), (5, "fork", True), (2, "spawn", True), (1, "spawn", False)],
)
def test_batches_are_the_same_for_any_workers(tmp_path, samples, workers, method, persistent):
    plain = loader_for(tmp_path)
    with loader_for(
        tmp_path, num_workers=workers, multiprocessing_context=method, persistent_workers=persistent
    ) as loader:
        for _ in range(2):
            # Batches are kept until the epoch is over, so reused shared memory would show.
            assert [snapshot(batch) for batch in [*iter(loader)]] == run_epoch(plain)
            assert len(workers_now()) == workers * persistent
    assert not workers_now()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "method", "persistent"),
    [(0, None, False), (2, "fork", False), (3, "fork", True), (2, "spawn", True)],
)
def test_the_dataset_gives_the_loaders_batches_under_a_users_dataloader(
    tmp_path, samples, workers, method, persistent
):
    dataset, plain = PackedDataset(make_config(tmp_path, loader={"batch_size": 2})), loader_for(tmp_path)
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )
    epochs = []
    for _ in range(2):
        torch.manual_seed(0)
        assert len(dataset) == len(plain)
        epochs.append(run_epoch(plain))
        assert run_epoch(loader) == epochs[-1]
    dataset.set_epoch(0)
    assert run_epoch(loader) == epochs[0] != epochs[1]


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_dataloader_around_the_loader_names_the_dataset(tmp_path, samples, batch_size):
    with pytest.raises(TypeError, match=r"is a data loader already.*PackedDataset"):
        next(iter(DataLoader(loader_for(tmp_path), batch_size=batch_size)))


def _mark(batch):
    batch.input_ids[:] = 7
    return batch


def test_a_users_collate_function_may_change_batches_in_workers(tmp_path, samples):
    loader = DataLoader(
        PackedDataset(make_config(tmp_path)), batch_size=None, num_workers=1, collate_fn=_mark
    )
    assert {token for batch in loader for token in batch.input_ids.flatten().tolist()} == {7}


def test_a_loop_that_is_left_is_continued_by_the_next(tmp_path, samples):
    expected, seen = run_epoch(loader_for(tmp_path)), []
    with loader_for(tmp_path, num_workers=2) as loader:
        for batch in loader:
            seen.append(snapshot(batch))
            if len(seen) == 5:
                break
        assert not workers_now()
        stale = iter(loader)
        seen.append(snapshot(next(stale)))
        assert seen + run_epoch(loader) == expected
        with pytest.raises(StateError, match="iterated again"):
            next(stale)


@pytest.mark.slow
@pytest.mark.long
def test_leaving_loops_early_leaks_nothing(tmp_path, samples):
    def resources():
        gc.collect()
        process = psutil.Process()
        shared = [
            region.path for region in process.memory_maps(grouped=False) if "memfd:streampack" in region.path
        ]
        return process.num_fds(), len(process.children()), len(shared)

    def leave(loader):
        for _ in loader:
            break

    leave(loader_for(tmp_path, num_workers=2))
    time.sleep(0.2)  # the queues' threads close their pipes as they end
    before, loader = resources(), loader_for(tmp_path, num_workers=2)
    for _ in range(100):
        leave(loader)
    leave(loader_for(tmp_path))
    run_epoch(loader)
    del loader
    for _ in range(100):
        if all(now <= then for now, then in zip(resources(), before, strict=True)):
            break
        time.sleep(0.1)
    else:
        pytest.fail(f"{resources()} are held, and {before} were before")


def test_two_loaders_at_once_do_not_collide(tmp_path, samples):
    expected = run_epoch(loader_for(tmp_path))
    with loader_for(tmp_path, num_workers=2) as one, loader_for(tmp_path, num_workers=2) as other:
        assert [(snapshot(a), snapshot(b)) for a, b in zip(one, other, strict=True)] == list(
            zip(expected, expected, strict=True)
        )


def test_iterating_leaves_the_users_random_stream_alone(tmp_path, samples):
    before = torch.get_rng_state()
    with loader_for(tmp_path, num_workers=1) as loader:
        run_epoch(loader)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize("fatal_signal", [signal.SIGKILL, signal.SIGSEGV])
def test_killed_workers_are_replaced_and_the_stream_goes_on(tmp_path, samples, fatal_signal):
    plain, seen = loader_for(tmp_path), []
    with loader_for(tmp_path, num_workers=2) as loader, pytest.warns(UserWarning, match="died.*is replaced"):
        for step, batch in enumerate(loader):
            seen.append(snapshot(batch))
            if step == 2:
                os.kill(workers_now()[0].pid, fatal_signal)
                time.sleep(0.3)  # the training step, in which torch would raise
        assert seen == run_epoch(plain)
        os.kill(workers_now()[1].pid, fatal_signal)  # between two epochs
        assert run_epoch(loader) == run_epoch(plain)
        assert loader.stats.worker_restarts == 2


def _die(sample):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:A DataLoader worker died")
def test_workers_that_keep_dying_end_in_an_error(tmp_path, samples):
    loader = PackedLoader(
        make_config(tmp_path, loader={"num_workers": 1, "max_worker_restarts": 2}), transform=_die
    )
    with pytest.raises(WorkerError, match=r"got signal 9\) after 2 restarts"):
        run_epoch(loader)
    assert not workers_now()


@pytest.mark.slow
@pytest.mark.long
def test_two_thousand_shards_are_read_with_256_descriptors(tmp_path):
    write_lengths(tmp_path, [3] * 2000, 1)
    script = (
        "import resource, streampack; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256));"
        f"print(len({{k for b in streampack.PackedLoader({make_config(tmp_path)}) for k in b.keys}}))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "2000\n"


@pytest.mark.slow
def test_workers_private_memory_stays_flat_over_a_million_samples(tmp_path):
    write_dataset(tmp_path / "seed", [[{"input_ids": np.ones(8, np.int32)}] * 10_000])
    for number, suffix in itertools.product(range(100), ("", ".index")):
        os.link(tmp_path / f"seed/shard-000000.tar{suffix}", tmp_path / f"{number}.tar{suffix}")
    config = make_config(tmp_path / "*.tar", 512, loader={"batch_size": 64, "num_workers": 4})
    sizes = []
    with PackedLoader(config) as loader:
        for step, _ in enumerate(loader):
            if step in (120, 240):
                sizes.append([psutil.Process(worker.pid).memory_full_info().uss for worker in workers_now()])
        assert loader.stats.samples == 1_000_000
    # Keeping the indexes of the 50 shards in between would take 50 MB.
    assert max(sizes[1]) - max(sizes[0]) < 25e6


def test_each_shard_is_opened_once_an_epoch(tmp_path, samples, monkeypatch):
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real_open(path, *rest))
    run_epoch(loader_for(tmp_path))
    assert sorted(path for path in opened if path.endswith(".tar")) == sorted(
        map(str, tmp_path.glob("*.tar"))
    )


def test_batches_go_to_the_device(tmp_path, samples):
    loader = PackedLoader(make_config(tmp_path), device="meta")
    assert {tensor.device.type for batch in loader for tensor in (batch.labels, batch.cu_seqlens)} == {"meta"}
    assert loader.stats.samples == 300
    with pytest.raises(ConfigError, match="device is 'gpu'"):
        PackedLoader(make_config(tmp_path), device="gpu")
