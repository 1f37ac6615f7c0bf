from types import SimpleNamespace

import pytest

from fedmm_audit.jobs import Job
from fedmm_audit.jobs.job_queue import JobQueue


def job(key, *inputs):
    return Job("kind", key, key, "", (), inputs, family=key.rstrip("0123456789"))


def simulate_schedule(jobs, seconds, workers, done=()):
    """When each job starts, and when the last ends."""
    clock, starts, ends = SimpleNamespace(now=0), {}, {}
    queue = JobQueue(jobs, lambda queued: queued.key in done, lambda: clock.now)
    while queue.unfinished:
        while len(ends) < workers and (queued := queue.start_next()):
            starts[queued.key], ends[queued.key] = clock.now, clock.now + seconds[queued.family]
        key = min(ends, key=ends.get)
        clock.now = ends.pop(key)
        queue.mark_finished(key)
    return starts, clock.now


def test_a_job_waits_for_its_own_inputs_and_no_others():
    slow, quick = job("slow"), job("quick")
    jobs = [job("attack1", slow, quick), job("attack2", quick)]
    starts, _ = simulate_schedule(jobs, {"slow": 10, "quick": 1, "attack": 2}, workers=2)
    assert starts == {"slow": 0, "quick": 0, "attack2": 1, "attack1": 10}


def test_long_jobs_are_detected_and_do_not_come_last():
    jobs = [*(job(f"short{n}") for n in range(10)), *(job(f"long{n}") for n in range(3))]
    _, end = simulate_schedule(jobs, {"short": 1, "long": 10}, workers=2)
    assert end == 20  # In the given order it would be 25.


def test_the_inputs_of_a_finished_job_are_not_made_again():
    shadow, training = job("shadow"), job("training")
    jobs = [training, job("attack1", training, shadow), job("attack2", training), training]
    starts, _ = simulate_schedule(jobs, {"training": 1, "attack": 1}, workers=1, done={"attack1"})
    assert list(starts) == ["training", "attack2"]


def test_progress_is_a_share_of_the_time():
    clock = SimpleNamespace(now=0)
    queue = JobQueue([job("a1"), job("b1"), job("b2")], lambda _: False, lambda: clock.now)
    queue.start_next()
    clock.now = 2
    assert queue.estimate_progress({"a1": 0.01}) == 0
    queue.mark_finished("a1")
    queue.start_next()
    clock.now = 4
    assert queue.estimate_progress({"b1": 0.25}) == pytest.approx(4 / (2 + 8 + 8))
