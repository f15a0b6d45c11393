import math
import multiprocessing
import os
import signal
import threading
from concurrent.futures import CancelledError

import pytest

from streampack.base import waiting
from streampack.base.locks import acquire_lock, locked


def test_a_lock_keeps_out_its_own_process_until_any_thread_releases_it(tmp_path):
    lock = acquire_lock(path := str(tmp_path / "new" / "a.lock"), 0)
    with locked(path, 0.01) as is_held:
        assert not is_held
    (other := threading.Thread(target=lock.release)).start()
    other.join()
    acquire_lock(path, 0).release()


def test_a_folder_that_cannot_be_written_stops_nobody(tmp_path):
    (tmp_path / "file").touch()
    with locked(str(tmp_path / "file" / "a.lock"), math.inf) as is_held:
        assert not is_held


def test_the_fork_of_a_killed_holder_keeps_no_lock(tmp_path):
    path, (ours, theirs) = str(tmp_path / "a.lock"), multiprocessing.Pipe()

    def hold():
        with locked(path, 0):
            if not os.fork():
                theirs.send(os.getpid())
            signal.pause()

    (holder := multiprocessing.Process(target=hold)).start()
    fork = ours.recv()
    try:
        with pytest.raises(TimeoutError):
            acquire_lock(path, 0)
        holder.kill()
        holder.join()
        acquire_lock(path, 0).release()
    finally:
        holder.kill()
        os.kill(fork, signal.SIGKILL)


def test_a_wait_shows_signs_of_life_and_ends_with_its_pool(tmp_path, monkeypatch):
    path, has_beaten, pool = str(tmp_path / "a.lock"), threading.Event(), waiting.ThreadPool(1)
    monkeypatch.setattr(waiting, "beat", has_beaten.set)
    with locked(path, 0):
        wait = pool.submit(acquire_lock, path, math.inf)
        has_beaten.wait()
        pool.abandon()
        assert isinstance(wait.exception(), CancelledError)
