"""Peak memory with many clients, and how time grows with records, clients and rounds.

python benchmarks/speed/scale.py
"""

import argparse
import json
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from fedmm_audit import audit

CLASSES, WORDS, SIDE = 10, 2000, 32
STATEFUL = {
    "FedAvg": {"train.optimizer": "fedavg"},
    "SCAFFOLD": {"train.optimizer": "scaffold"},
    "pruning with error feedback": {"defense": {"name": "pruning", "error_feedback": True}},
}
_GIGABYTE = 10**9 / (1 if sys.platform == "darwin" else 1024)  # in the units of ru_maxrss


@dataclass(frozen=True)
class Case:
    records: int
    clients: int
    rounds: int
    cohort: int | float
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Cost:
    seconds: float
    training_seconds: float
    gigabytes: float
    """The peaks of the caller and of its one worker, added."""


def build_manifest(case: Case) -> pd.DataFrame:
    """Random images and words. A tenth as many records again are the test split."""
    rng, count = np.random.default_rng(0), case.records + max(CLASSES, case.records // 10)
    indices = np.arange(count)
    return pd.DataFrame(
        {
            "label": rng.integers(CLASSES, size=count).astype(str),
            "client": (indices % case.clients).astype(str),
            "split": np.where(indices < case.records, "train", "test"),
            "image": list(rng.integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)),
            "text": [
                " ".join(f"w{w}" for w in words) for words in rng.integers(WORDS, size=(count, 6))
            ],
        }
    )


def run_case(case: Case) -> Cost:
    table = build_manifest(case)
    with TemporaryDirectory() as directory:
        settings = {
            "data": table,
            "data.aux_fraction": 0,
            "data.dev_fraction": 0,
            "train.rounds": case.rounds,
            "train.clients_per_round": case.cohort,
            "train.evaluations": 2,
            "seeds": [0],
            "workers": 1,
            "cache": Path(directory, "cache"),
            "out": Path(directory, "run"),
        }
        start_time = perf_counter()
        result = audit(Path(__file__).with_name("scenario.yaml"), settings | case.settings)
        seconds = perf_counter() - start_time
        metadata = json.loads((result.folder / "run.json").read_text())
    trainings = [training for variant in metadata["variants"] for training in variant["trainings"]]
    if any(training["diverged_at"] for training in trainings):
        raise SystemExit(f"Training diverged, and so stopped early: {case}")
    peaks = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return Cost(
        seconds,
        sum(training["seconds"] for training in trainings),
        sum(peak.ru_maxrss for peak in peaks) / _GIGABYTE,
    )


def measure_case(case: Case) -> Cost:
    """In a new process, since a peak never falls."""
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        return pool.submit(run_case, case).result()


def measure_memory(clients: int) -> None:
    # Each client is chosen twice on average, so about seven in eight come to hold state.
    cohort = min(100, max(1, clients // 10))
    base = Case(2 * clients, clients, 2 * clients // cohort, cohort)
    for name, settings in STATEFUL.items():
        cost = measure_case(replace(base, settings=settings))
        print(f"{clients:,} clients, {name}: {cost.gigabytes:.2f} GB, {cost.seconds:.0f} s")


def measure_growth(base: Case) -> None:
    first = measure_case(base)
    print(
        f"{base.records:,} records, {base.clients:,} clients, {base.rounds} rounds: "
        f"{first.seconds:.1f} s in all, {first.training_seconds:.1f} CPU s of training"
    )
    for size in ("records", "clients", "rounds"):
        cost = measure_case(replace(base, **{size: 10 * getattr(base, size)}))
        print(
            f"ten times the {size}: {cost.seconds / first.seconds:.1f}x in all, "
            f"{cost.training_seconds / first.training_seconds:.1f}x in training"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["memory", "growth"])
    parser.add_argument("--population", type=int, default=10_000, help="clients, for memory")
    parser.add_argument("--clients", type=int, default=200, help="for growth; 10 records each")
    parser.add_argument("--rounds", type=int, default=40, help="for growth")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.only != "growth":
        measure_memory(options.population)
    if options.only != "memory":
        measure_growth(Case(10 * options.clients, options.clients, options.rounds, cohort=0.1))


if __name__ == "__main__":
    main()
