"""FedGen against FedAvg on mnist5k: 20 clients at alpha 0.1, 10 active, 20 local steps of 32.

Each of the four methods gets six trials, judged on dev records with a seed of their own: three
learning rates, then three changes to the best of those. Five further seeds are then scored on the
test records. A score is the mean over checkpoints in the last quarter of training, and with
head-only sharing also over the clients' models. An interval covers the seeds and the test records.

Usage: python benchmarks/fedgen_mnist.py DATA_ROOT [--rounds 50]
"""

import argparse
from collections.abc import Callable
from time import process_time

import numpy as np
import torch

from fedmm_audit.cache import Cache
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.merging import merge_settings
from fedmm_audit.config.variants import resolve_setup
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.scoring.intervals import over_seeds

BASE = {
    "data": {
        "name": "mnist5k",
        "image_size": 14,
        "aux_fraction": 0,
        "partition": {"name": "dirichlet", "alpha": 0.1, "clients": 20, "min_records": 10},
    },
    "model": {"image_filters": [6, 16], "hidden": 32, "fusion": "concat", "dropout": 0},
    "train": {"clients_per_round": 10, "local_steps": 20, "batch_size": 32, "momentum": 0},
}
PAPER = {"full": 2.9, "head": 7.0}
TUNING_SEED, SEEDS, CHECKPOINTS = 100, range(5), 5
RATES = (0.03, 0.1, 0.3)
AS_IN_THE_CODE = {"weight": 10, "decay": 0.98}


def list_overrides(optimizer: str, rate: float) -> list[dict]:
    if optimizer == "fedavg":
        return [{"lr": round(rate / 3**0.5, 3)}, {"lr": round(rate * 3**0.5, 3)}, {"momentum": 0.5}]
    by_label = {"teachers": "by_label"}
    return [
        {"fedgen": overrides} for overrides in (AS_IN_THE_CODE, by_label, AS_IN_THE_CODE | by_label)
    ]


def measure_row_accuracy(
    setup: ExperimentConfig, data: Dataset, seed: int, rows: np.ndarray
) -> np.ndarray:
    """How often each of the rows is classified rightly."""
    rounds, is_correct = setup.train.rounds, []
    checkpoints = np.linspace(0.75 * rounds, rounds, CHECKPOINTS).round()
    with assemble(setup, data, seed) as (federation, schedule):
        state, records = federation.initial_state(), federation.records
        for number in range(1, rounds + 1):
            state = federation.run_round(state, schedule.cohort(number)).state
            if number in checkpoints:
                models = federation.sharing.starts(state, range(len(data.clients)), state.weights)
                is_correct += [
                    federation.model.predict(weights, records, rows).argmax(1)
                    == records.labels[rows]
                    for weights in torch.atleast_2d(models)
                ]
    return np.mean(is_correct, 0)


def tune_method(method: dict, selection_score: Callable[[dict], float]) -> dict:
    def run_trial(train: dict) -> tuple[float, dict]:
        print(f"  dev {(score := selection_score(train)):.4f} with {train}", flush=True)
        return score, train

    trials = [run_trial(method | {"lr": rate}) for rate in RATES]
    _, best = max(trials, key=lambda trial: trial[0])
    trials += [
        run_trial(best | change) for change in list_overrides(method["optimizer"], best["lr"])
    ]
    return max(trials, key=lambda trial: trial[0])[1]


def format_interval(table: np.ndarray) -> str:
    """The mean of a table of (seeds, records), with its 95% interval."""
    by_record = table.mean(0)
    interval = over_seeds(table.mean(1), by_record.var(ddof=1) / len(by_record), len(by_record) - 1)
    return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * end for end in interval))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    base = merge_settings(
        BASE, {"data": {"root": options.root}, "train": {"rounds": options.rounds}}
    )
    data = prepare(resolve_setup(base).data, Cache.from_root(None))

    def run_training(train: dict, seed: int, rows: np.ndarray) -> np.ndarray:
        return measure_row_accuracy(
            resolve_setup(merge_settings(base, {"train": train})), data, seed, rows
        )

    for sharing, reported in PAPER.items():
        tables = {}
        for optimizer in ("fedavg", "fedgen"):
            method = {"optimizer": optimizer, "sharing": sharing}
            train = tune_method(
                method, lambda train: run_training(train, TUNING_SEED, data.dev).mean()
            )
            tables[optimizer] = table = np.array(
                [run_training(train, seed, data.test) for seed in SEEDS]
            )
            print(
                f"{train}: {format_interval(table)}; by seed {table.mean(1).round(3)}", flush=True
            )
        gain = format_interval(tables["fedgen"] - tables["fedavg"])
        print(f"Gain with {sharing} sharing: {gain} points; the paper has {reported}.", flush=True)
    print(f"{process_time():.0f} s of processor time")


if __name__ == "__main__":
    main()
