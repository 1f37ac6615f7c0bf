"""Environments, and the processes that run a contender in one of them on every core at once."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedmm_audit.jobs.job import WORKER_ENVIRONMENT

OURS = "fedmm-audit"
_TORCH = f"torch=={version('torch').split('+')[0]}"
REQUIREMENTS = {
    "pytorch": [_TORCH, "opacus==1.6.0"],
    "pfl": [_TORCH, "pfl[pytorch]==0.6.0"],
    "flower": ["flwr==1.42.0"],
}
_VARIABLES = WORKER_ENVIRONMENT | {"FLWR_TELEMETRY_ENABLED": "0", "PFL_PYTORCH_DEVICE": "cpu"}


@dataclass(frozen=True)
class Contender:
    name: str
    environment: str
    function: str
    options: dict[str, Any] = field(default_factory=dict)
    threaded: bool = False
    """One process with a thread for each core takes the tasks in turn."""

    def __str__(self) -> str:
        options = [f"{key}={value}" for key, value in self.options.items()]
        return ", ".join([self.name, *options, *["threads"] * self.threaded])


@dataclass(frozen=True)
class Timing:
    wall: float
    """Seconds until the last task ends."""
    cpu: float
    """Processor seconds for each task."""
    results: list[np.ndarray]


class WorkerPools(ExitStack):
    def __init__(self, directory: Path, cores: int, pfl_python: str) -> None:
        super().__init__()
        self.directory, self.cores = directory, cores
        self._interpreters = {"pfl": pfl_python}
        self._processes: dict[str, list[subprocess.Popen]] = {}

    def run_timed(self, contender: Contender, tasks: Sequence[object]) -> Timing:
        """`tasks` has one for each core."""
        shares = [list(tasks)] if contender.threaded else [[task] for task in tasks]
        processes = self._get_processes(contender.environment)[: len(shares)]
        job = contender.function, contender.options
        try:
            _exchange_messages(processes, [(job[0], share, job[1], len(share)) for share in shares])
            walls, cpus, results = zip(
                *_exchange_messages(processes, ["start"] * len(processes)), strict=True
            )
        except EOFError, BrokenPipeError:
            raise SystemExit(f"{contender} crashed.") from None
        return Timing(max(walls), sum(cpus) / len(tasks), [r for batch in results for r in batch])

    def _get_processes(self, environment: str) -> list[subprocess.Popen]:
        if environment not in self._processes:
            command = [self._prepare_python(environment), Path(__file__).with_name("worker.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._processes[environment] = [
                self.enter_context(subprocess.Popen(command, env=os.environ | _VARIABLES, **pipes))
                for _ in range(self.cores)
            ]
        return self._processes[environment]

    def _prepare_python(self, environment: str) -> Path:
        if environment == OURS:
            return Path(sys.executable)
        root, requirements = self.directory / environment, REQUIREMENTS[environment]
        python, installed = root / "bin" / "python", root / "installed.txt"
        if not installed.exists() or installed.read_text().split() != requirements:
            print(f"Installing {' '.join(requirements)} in {root}", file=sys.stderr)
            interpreter = self._interpreters.get(environment, sys.executable)
            subprocess.run([interpreter, "-m", "venv", root], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
            installed.write_text("\n".join(requirements))
        return python


def _exchange_messages(processes: list[subprocess.Popen], messages: Sequence[object]) -> list:
    for process, message in zip(processes, messages, strict=True):
        pickle.dump(message, process.stdin)
        process.stdin.flush()
    return [pickle.load(process.stdout) for process in processes]
