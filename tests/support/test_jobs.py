"""Jobs run on several threads, and leave none behind."""

import threading

import pytest

from weftgrad.support.jobs import Jobs


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "weftgrad-compiler"]


def run_all(jobs, most_threads):
    with Jobs(most_threads) as running:
        for i, job in enumerate(jobs):
            running.add(i, job)
        return dict(running.rest())


def test_the_caller_and_its_helpers_work_at_once():
    meeting, go = threading.Barrier(3, timeout=30), threading.Event()
    with Jobs(2) as jobs:
        for i in range(6):
            jobs.add(i, lambda: (go.wait(), meeting.wait(), threading.get_ident())[-1])
        go.set()
        results = dict(jobs.rest())
    assert sorted(results) == list(range(6))
    assert len(set(results.values())) == 3
    assert not helpers()


@pytest.mark.parametrize(("count", "most_threads"), [(1, 8), (5, 0)])
def test_one_job_or_no_room_starts_no_thread(count, most_threads):
    assert run_all([helpers] * count, most_threads) == {i: [] for i in range(count)}


def test_the_caller_does_it_all_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run_all([threading.get_ident] * 4, 3) == dict.fromkeys(range(4), threading.get_ident())


def test_a_helpers_error_is_raised_in_the_caller():
    has_failed = threading.Event()

    def fail():
        has_failed.set()
        raise ValueError("bad kernel")

    with Jobs(1) as jobs:
        jobs.add(0, fail)
        jobs.add(1, int)
        assert has_failed.wait(30)
        with pytest.raises(ValueError, match="bad kernel"):
            list(jobs.rest())
    assert not helpers()


def test_an_interrupt_drops_the_jobs_that_wait():
    ran, has_begun, jobs = [], threading.Event(), Jobs(1)

    def first():
        has_begun.set()
        while not jobs._is_closed:
            pass

    def interrupted():
        with jobs:
            for i, job in enumerate([first, *[lambda: ran.append(1)] * 5]):
                jobs.add(i, job)
            has_begun.wait(30)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not ran
    assert not helpers()
