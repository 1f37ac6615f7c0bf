"""The job specification, and its execution in a worker."""

import gc
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from time import monotonic
from typing import Any

import cloudpickle

from fedmm_audit.cache import Cache
from fedmm_audit.errors import InputError, RunError

REPORT_SECONDS = 0.5
WORKER_ENVIRONMENT = {
    # One thread a job: processes scale better, and sums come out the same for any worker count.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "VECLIB_MAXIMUM_THREADS": "1",
    # Keep freed memory: reallocating it from the OS costs more than the arithmetic on it.
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**28)),
}


@dataclass(frozen=True)
class Job:
    kind: str
    key: str
    title: str
    function: str
    """As `module:name`, so that only workers import torch. It takes the output directory, a
    `ProgressCallback`, and then `arguments`."""
    arguments: tuple[Any, ...]
    inputs: tuple[Job, ...] = ()
    """Dependencies. Their output directories are appended to `arguments`."""
    family: str = ""
    """Jobs of one family have similar durations."""


class Task:
    """A picklable job. Calling it in a worker returns the error, or None on success."""

    def __init__(self, job: Job, cache: Cache, device: str, progress_file: Path) -> None:
        self.kind, self.key, self.title, self.function = job.kind, job.key, job.title, job.function
        self.cache_root, self.device, self.progress_file = cache.root, device, progress_file
        self.working_directory = Path.cwd()
        input_directories = [
            cache.get_path(dependency.kind, dependency.key) for dependency in job.inputs
        ]
        # Plug-ins among the arguments are importable only from `working_directory`.
        self.arguments = cloudpickle.dumps((*job.arguments, *input_directories))
        self._last_report_time = 0.0

    def __call__(self) -> InputError | RunError | None:
        try:
            self._run_job()
        except InputError as error:
            return InputError(f"{self.title}: {error}")
        except RunError as error:
            return RunError(f"{self.title} failed: {error}")
        except Exception, SystemExit:
            return RunError(f"{self.title} crashed.\n{traceback.format_exc()}")
        return None

    def _run_job(self) -> None:
        function = load_function(self.function)

        import torch

        from fedmm_audit import devices

        devices.use(self.device)
        # Denormal gradients would make matrix products many times slower.
        torch.set_flush_denormal(True)
        os.chdir(self.working_directory)
        if str(self.working_directory) not in sys.path:
            sys.path.insert(0, str(self.working_directory))
        arguments = pickle.loads(self.arguments)
        self._last_report_time = monotonic()
        Cache(self.cache_root).get_or_build(
            self.kind,
            self.key,
            lambda directory: function(directory, self._report_progress, *arguments),
        )

    def _report_progress(self, progress: float) -> None:
        if monotonic() - self._last_report_time > REPORT_SECONDS:
            self._last_report_time = monotonic()
            with suppress(OSError):
                self.progress_file.write_text(f"{progress:.3f}")


@cache
def load_function(function: str) -> Callable:
    """Import a job's function, and exclude the imported objects from garbage collection.

    Each full collection would otherwise take a tenth of a second, and one follows each job.
    """
    gc.collect()
    gc.disable()
    try:
        return resolve_name(function)
    finally:
        gc.freeze()
        gc.enable()
