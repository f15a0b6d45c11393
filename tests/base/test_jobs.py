import threading

import pytest

from streampack.base import jobs, waiting


def test_results_and_errors_come_in_their_turn():
    ended = threading.Event()
    thread = jobs.JobThread("test", ended.set)
    first, second, third = (thread.submit(lambda n=n: 6 // n) for n in (2, 0, 3))
    assert first.result() == 3
    with pytest.raises(ZeroDivisionError):
        second.result()
    assert third.result() == 2 and not ended.is_set()
    thread.abandon()
    ended.wait()


def test_an_abandoned_job_stops_pausing_and_later_ones_never_begin():
    began, ended, seen = threading.Event(), threading.Event(), []
    thread = jobs.JobThread("test", ended.set)
    thread.submit(lambda: (began.set(), waiting.pause(3600)))
    thread.submit(lambda: seen.append("later"))
    began.wait()
    thread.abandon()
    assert ended.wait() and not seen


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_caller_that_waits_takes_offered_work_and_the_job_does_what_it_left(is_interrupted):
    taken, runs, thread = threading.Event(), [], jobs.JobThread("test", lambda: None)

    def work(first, end, is_helper):
        assert is_helper == (threading.current_thread().name != "test")
        if not first:
            taken.wait()
        if is_helper:
            taken.set()
            if is_interrupted and end == 100:
                raise KeyboardInterrupt
        runs.append((first, end, is_helper))

    job = thread.submit(lambda: jobs.share(100, work))
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            job.result()
    job.result()
    thread.abandon()
    assert [row for first, end, _ in sorted(runs) for row in range(first, end)] == list(range(100))
    assert max(runs)[2] != is_interrupted and not min(runs)[2]


def test_outside_a_job_shared_work_is_one_run():
    runs = []
    jobs.share(100, lambda *run: runs.append(run))
    assert runs == [(0, 100, False)]
