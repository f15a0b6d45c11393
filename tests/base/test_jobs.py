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
    taken, takers, thread = threading.Event(), [], jobs.JobThread("test", lambda: None)

    def offered():
        takers.append(threading.current_thread().name)
        taken.set()
        if is_interrupted and len(takers) == 1:
            raise KeyboardInterrupt

    job = thread.submit(lambda: jobs.share(taken.wait, offered))
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            job.result()
    job.result()
    thread.abandon()
    assert takers == [threading.current_thread().name, *["test"] * is_interrupted]
