"""Pure, cached jobs, and the processes or cluster that run them."""

from fedmm_audit.jobs.job import Job
from fedmm_audit.jobs.workers import Workers

__all__ = ["Job", "Workers"]
