"""Job ordering and progress estimation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import inf
from statistics import fmean
from time import monotonic

from fedmm_audit.jobs.job import Job

_MIN_RELIABLE_PROGRESS = 0.1
"""Below this progress, elapsed time is mostly start-up and predicts the duration poorly."""


class JobQueue:
    """Schedules dependencies first, then the longest jobs, so that workers finish together.

    Durations are estimated per `Job.family`, so one job of each family starts early.
    """

    def __init__(
        self,
        jobs: Iterable[Job],
        is_done: Callable[[Job], bool],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.unfinished: dict[str, Job] = {}
        self._clock, self._dependency_keys = clock, set[str]()
        self._started: dict[str, float] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._add_jobs(jobs, is_done, set())

    @property
    def running(self) -> list[str]:
        return list(self._started)

    def start_next(self) -> Job | None:
        """Return None if every unfinished job is running or blocked on its inputs."""
        ready = (
            job
            for key, job in self.unfinished.items()
            if key not in self._started and not any(i.key in self.unfinished for i in job.inputs)
        )
        durations = self._estimate_durations()
        job = max(
            ready,
            key=lambda j: (j.key in self._dependency_keys, durations.get(j.family, inf)),
            default=None,
        )
        if job:
            self._started[job.key] = self._clock()
        return job

    def mark_finished(self, key: str) -> None:
        seconds = self._clock() - self._started.pop(key)
        self._seconds[self.unfinished.pop(key).family].append(seconds)

    def requeue_job(self, key: str) -> None:
        del self._started[key]

    def estimate_progress(self, reported: Mapping[str, float]) -> float:
        """Estimate the fraction of total time elapsed, from running jobs' `reported` progress."""
        elapsed = {key: self._clock() - started for key, started in self._started.items()}
        spent = sum(map(sum, self._seconds.values())) + sum(elapsed.values())
        projected = {
            key: elapsed[key] / progress
            for key, progress in reported.items()
            if progress > _MIN_RELIABLE_PROGRESS
        }
        durations = {self.unfinished[key].family: seconds for key, seconds in projected.items()}
        durations |= {family: fmean(seconds) for family, seconds in self._seconds.items()}
        if not durations:
            return 0.0
        default_duration = fmean(durations.values())
        remaining = sum(
            max(
                0,
                projected.get(key, durations.get(job.family, default_duration))
                - elapsed.get(key, 0),
            )
            for key, job in self.unfinished.items()
        )
        return spent / (spent + remaining) if remaining else 1.0

    def _add_jobs(
        self, jobs: Iterable[Job], is_done: Callable[[Job], bool], visited: set[str]
    ) -> None:
        for job in jobs:
            if job.key not in visited:
                visited.add(job.key)
                if not is_done(job):
                    self._add_jobs(job.inputs, is_done, visited)
                    self._dependency_keys.update(dependency.key for dependency in job.inputs)
                    self.unfinished[job.key] = job

    def _estimate_durations(self) -> dict[str, float]:
        """Seconds by family. Until one of its jobs finishes, elapsed time is a lower bound."""
        running = {
            self.unfinished[k].family: self._clock() - start_time
            for k, start_time in self._started.items()
        }
        return running | {family: fmean(seconds) for family, seconds in self._seconds.items()}
