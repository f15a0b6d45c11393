"""Frozen, killed and orphaned workers, and signals at any moment."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from streampack import PackedLoader, register_packer
from streampack.base.jit import kernel
from streampack.errors import ConfigError, WorkerError
from tests.plan.support import without_course
from tests.servers import FileServer
from tests.support import make_config, random_lengths, run_epoch, snapshot, write_lengths

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    monkeypatch.setattr("streampack.loader.feed.schedule._TASK_SLOTS", 256)


@pytest.fixture
def expected(tmp_path):
    write_lengths(tmp_path, random_lengths(300))
    return run_epoch(PackedLoader(make_config(tmp_path)))


def loader_for(source, transform=None, **settings):
    return PackedLoader(make_config(source, loader={"num_workers": 2} | settings), transform=transform)


def test_a_frozen_worker_is_warned_of_and_replaced(tmp_path, expected):
    with loader_for(tmp_path, worker_timeout=2) as loader, pytest.warns(UserWarning) as caught:
        seen = []
        for batch in loader:
            seen.append(snapshot(batch))
            if len(seen) == 2:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGSTOP)
        assert seen == expected
        loader.rewind()
        os.kill(multiprocessing.active_children()[1].pid, signal.SIGSTOP)  # between two epochs
        assert run_epoch(loader) == expected and loader.stats.worker_restarts == 2
    text = [
        str(each.message)
        for each in caught
        if "worker" in str(each.message) and "create" not in str(each.message)
    ]
    assert "no sign of life for 1 seconds" in text[0] and "froze" in text[1]


@pytest.mark.filterwarnings("ignore:A DataLoader worker")
def test_a_transform_that_always_sticks_ends_in_an_error(tmp_path, expected):
    loader = loader_for(tmp_path, lambda sample: time.sleep(600), worker_timeout=0.3, max_worker_restarts=1)
    with pytest.raises(WorkerError, match=r"froze .* after 1 restarts.*stuck transform"):
        run_epoch(loader)
    assert not multiprocessing.active_children()


def test_a_worker_that_is_slow_or_waits_for_storage_is_not_frozen(tmp_path):
    pytest.importorskip("aiohttp")
    write_lengths(tmp_path, [5] * 12, 12)
    with FileServer(tmp_path) as server:
        server.faults = [(429, "3")]
        with loader_for(server.url, lambda sample: time.sleep(0.25) or sample, worker_timeout=2) as loader:
            assert len(run_epoch(loader)) == 1 and loader.stats.worker_restarts == 0


def test_a_worker_killed_while_the_first_batches_are_planned_is_replaced(tmp_path):
    killed = []

    @register_packer("kills_a_worker")
    def alone(lengths, capacity):
        if not killed and (workers := multiprocessing.active_children()):
            killed.append(workers[0].kill())
            time.sleep(0.3)
        return [[index] for index in range(len(lengths))]

    write_lengths(tmp_path, [8] * 20)
    config = make_config(tmp_path, packing={"algorithm": "kills_a_worker"}, loader={"num_workers": 1})
    with PackedLoader(config) as loader, pytest.warns(UserWarning, match="is replaced"):
        assert len(run_epoch(loader)) == 20


TRAINER = """
import os, sys, time, streampack

class Large:
    def __init__(self):
        self.table = bytes(1 << 20)

    def __call__(self, sample):
        {transform}
        return sample

if __name__ == "__main__":
    loader = streampack.PackedLoader({config}, transform=Large())
    {body}
elif {dies} and not os.path.exists("died"):
    open("died", "w").close()
    os.kill(os.getpid(), 9)
"""


def start_trainer(folder, method, body, transform="pass", dies=False):
    write_lengths(folder / "data", [8] * 20)
    config = make_config("data", 8, loader={"num_workers": 1, "multiprocessing_context": method})
    (folder / "train.py").write_text(TRAINER.format(config=config, body=body, transform=transform, dies=dies))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "train.py"], cwd=folder, text=True, **pipes)


def test_a_spawned_worker_that_dies_before_it_has_read_its_work_is_replaced(tmp_path):
    out, errors = start_trainer(tmp_path, "spawn", "print(sum(1 for _ in loader))", dies=True).communicate()
    assert out == "20\n" and "is replaced" in errors


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_no_worker_outlives_a_killed_trainer_even_in_the_middle_of_a_task(tmp_path, method):
    with start_trainer(tmp_path, method, "list(loader)", "print(flush=True), time.sleep(600)") as trainer:
        assert trainer.stdout.readline() == "\n"
        children = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
        try:
            trainer.communicate(timeout=60)  # the pipes close when the last process that has them ends
        finally:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


def test_a_loop_that_is_open_at_exit_prints_nothing(tmp_path):
    trainer = start_trainer(tmp_path, "fork", "batches = iter(loader); next(batches)")
    assert (*trainer.communicate(), trainer.returncode) == ("", "", 0)


@kernel
def two_arrays(size):
    return np.zeros(size), np.zeros(size, np.int32)


def test_no_signal_handler_can_run_while_a_kernel_returns():
    two_arrays(1)
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        two_arrays(1)
    finally:
        sys.setprofile(None)
    assert set(entered) - {"two_arrays"} == {"__call__"}  # numba reports the kernel itself too


def interrupt_at_random(folder, workers, rounds):
    """In a process of its own, since pytest's time limit has the timer."""
    config = make_config(folder, 4096, loader={"batch_size": 2, "endless": True, "num_workers": workers})
    loader, rng, lost = PackedLoader(config), random.Random(0), []
    loader.peek().micro_batches()

    def unraisable(event):  # Python drops what a finalizer raises, whoever wrote it
        lost.append(event)
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    sys.unraisablehook = unraisable
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for number in range(rounds):
        loader.rewind(number % 8)
        received = []
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0005, 0.2 if workers else 0.02))
            received.extend(loader)  # no Python runs between a batch's arrival and its being counted
        plain = PackedLoader(make_config(folder, 4096, loader={"batch_size": 2, "endless": True}))
        plain.rewind(number % 8)
        assert all(torch.equal(a.input_ids, b.input_ids) for a, b in zip(received, plain, strict=False))
        assert without_course(plain.state_dict()) == without_course(loader.state_dict())
        assert not multiprocessing.active_children()
    assert len(lost) <= rounds // 25, lost


@pytest.mark.parametrize(("workers", "rounds"), [(0, 500), (2, 50)])
def test_an_interrupt_is_a_keyboard_interrupt_and_the_state_counts_what_arrived(tmp_path, workers, rounds):
    write_lengths(tmp_path, random_lengths(1000, 500), 500)
    code = f"from {__name__} import *; interrupt_at_random({str(tmp_path)!r}, {workers}, {rounds})"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_fork_does_not_collect_its_parents_garbage(tmp_path, expected):
    class Pinned:
        def __del__(self):
            (tmp_path / f"freed-{os.getpid()}").touch()

    def collecting(sample):
        gc.collect(0)
        assert gc.isenabled() == was_enabled
        return sample

    was_enabled, threshold = gc.isenabled(), gc.get_threshold()
    with loader_for(tmp_path, collecting) as loader:
        try:
            gc.set_threshold(0)
            cycle = Pinned()
            cycle.itself = cycle
            del cycle
            assert run_epoch(loader) == expected
        finally:
            gc.set_threshold(*threshold)
    assert {path.name for path in tmp_path.glob("freed-*")} <= {f"freed-{os.getpid()}"}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_default_device_does_not_matter(tmp_path, expected, workers):
    with torch.device("meta"), loader_for(tmp_path, num_workers=workers) as loader:
        batches = list(loader)
        parts = batches[0].micro_batches()[0], batches[0].samples()["input_ids"]
    assert list(map(snapshot, batches)) == expected
    assert {part.device.type for part in parts} == {"cpu"}


def test_a_transform_that_cannot_reach_a_spawned_worker_is_named(tmp_path, expected):
    with pytest.raises(ConfigError, match="transform must be picklable"):
        run_epoch(loader_for(tmp_path, lambda sample: sample, multiprocessing_context="spawn"))


def test_what_a_handler_raises_comes_out_although_its_signal_has_killed_the_workers_too(tmp_path, expected):
    def preempted(*_):
        raise TimeoutError("preempted")

    def kill_all(sample):
        os.kill(os.getppid(), signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGKILL)

    previous = signal.signal(signal.SIGUSR1, preempted)
    try:
        with pytest.raises(TimeoutError, match="preempted"):
            run_epoch(loader_for(tmp_path, kill_all, num_workers=1))
    finally:
        signal.signal(signal.SIGUSR1, previous)
