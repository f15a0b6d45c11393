import multiprocessing
import threading

import psutil
import pytest

from streampack import PackedLoader
from streampack.errors import ShardError, StateError
from streampack.loader.feed import schedule
from streampack.loader.feed.fetch import fetch_ahead
from tests.support import COMPRESSIONS, make_config, random_lengths, run_epoch, snapshot, write_lengths


class Inverter:
    def fetch(self, task):
        return 12 // task


@pytest.mark.parametrize("first_alone", [False, True])
def test_a_fault_in_planning_or_fetching_comes_after_the_batches_before_it(first_alone):
    def tasks():
        yield from (1, 2)
        raise ShardError

    for source, error in [(tasks(), ShardError), (iter([1, 2, 0, 3]), ZeroDivisionError)]:
        freed = threading.Event()
        fetched = fetch_ahead(source, Inverter(), freed.set, first_alone=first_alone)
        assert [next(fetched), next(fetched)] == [12, 6]
        with pytest.raises(error):
            next(fetched)
        freed.wait()


@pytest.mark.slow
@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_peeking_beside_the_thread_changes_nothing_and_closing_leaves_nothing(
    tmp_path, monkeypatch, compress
):
    monkeypatch.setattr(schedule, "_TASK_SLOTS", 1024)
    write_lengths(tmp_path, random_lengths(1500), 500, compress=compress)
    expected = run_epoch(PackedLoader(make_config(tmp_path, loader={"num_workers": 1})))
    before = set(threading.enumerate())
    with PackedLoader(make_config(tmp_path)) as loader:
        for step, batch in zip(range(len(expected) // 2), loader, strict=False):
            assert [snapshot(batch), snapshot(loader.peek())] == expected[step : step + 2]
        assert run_epoch(loader) == expected[step + 1 :]
        next(running := iter(loader))
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("streampack-"):
            thread.join()
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    del running


def test_a_fork_cannot_wait_for_its_parents_thread_and_a_new_loop_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_TASK_SLOTS", 64)
    write_lengths(tmp_path, random_lengths(100), 100)
    expected, loader = run_epoch(PackedLoader(make_config(tmp_path))), PackedLoader(make_config(tmp_path))
    next(batches := iter(loader))

    def go_on():
        with pytest.raises(StateError, match="Start a new loop"):
            next(batches)
        assert run_epoch(loader) == expected[1:]

    (child := multiprocessing.Process(target=go_on)).start()
    child.join()
    assert child.exitcode == 0 and list(map(snapshot, batches)) == expected[1:]
