"""What the audit of ε measures on `dp_audit`, which planted bugs it catches, and its false alarms.

Bugs and false alarms are tried on the tests' random data, over 10 rounds at a true ε of 4.

Usage: python benchmarks/epsilon_audit.py [power] [bugs] [alarms] [--seeds 40] [--clients 2000]
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from fedmm_audit.cache import Cache
from fedmm_audit.config.attacks import CanaryAttack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.config.variants import resolve_setup
from fedmm_audit.data.prepare import prepare
from fedmm_audit.runner.plan import RESULT

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import planted
import toy

ROUNDS = 10
GAUSSIAN = {
    "dp_sgd": {"name": "dp_sgd", "epsilon": 4, "client_size": 16},
    "dp_fedavg": {"name": "dp_fedavg", "epsilon": 4},
}
LAPLACE = {"name": "planted:ClippedLaplace", "clip": 0.05, "scale": 0.05 * ROUNDS / 4}


def build_toy_setup(defense: dict) -> ExperimentConfig:
    train = {"rounds": ROUNDS, "clients_per_round": 1.0, "evaluations": 1}
    return resolve_setup({"defense": defense, "train": train, "model": toy.SMALL | {"hidden": 24}})


def measure_power(directories: Iterator[Path], options: argparse.Namespace) -> None:
    settings = CanaryAttack(max_uploads=CanaryAttack().canaries * ROUNDS)
    for variant in load_scenario("dp_audit", {"attacks": []}).variants:
        data = prepare(variant.setup.data, Cache.from_root(None))
        trained = planted.train(next(directories), variant.setup, data)
        result = planted.audit(trained, variant.setup, data, settings)
        seconds = json.loads((trained / RESULT).read_text())["seconds"]
        print(f"{variant.name}: {seconds:.0f} s to train, {result['seconds']:.0f} s to audit")
        for row in result["rows"]:
            if row["n"]:
                print(
                    f"  {planted.name_of(row):<26}{row['value']:6.3f} against "
                    f"{row['baseline']:.3f}, n={row['n']}, {row['verdict']}"
                )


def detect_bugs(directories: Iterator[Path], options: argparse.Namespace) -> None:
    data = toy.dataset(next(directories))
    settings = CanaryAttack(max_uploads=options.clients * ROUNDS)
    for bug in planted.BUGS:
        for name, defense in GAUSSIAN.items():
            setup = build_toy_setup(defense)
            with pytest.MonkeyPatch.context() as patch:
                bug(patch)
                trained = planted.train(next(directories), setup, data)
                caught = planted.violations(planted.audit(trained, setup, data, settings))
            print(f"{bug.__name__} in {name}: {', '.join(sorted(caught)) or 'MISSED'}")


def count_false_alarms(directories: Iterator[Path], options: argparse.Namespace) -> None:
    data = toy.dataset(next(directories))
    settings = CanaryAttack(
        max_uploads=options.clients * ROUNDS, epsilon=4, curve="laplace", clip=LAPLACE["clip"]
    )
    for name, defense in (GAUSSIAN | {"laplace": LAPLACE}).items():
        # With every client in every round, the claim is the same for all seeds.
        setup = build_toy_setup(defense)
        trained = planted.train(next(directories), setup, data)
        results = [planted.audit(trained, setup, data, settings, s) for s in range(options.seeds)]
        accused = [caught for result in results if (caught := planted.violations(result))]
        print(f"{name}: accused in {len(accused)} of {options.seeds} seeds", *accused)
        for rows in zip(*(result["rows"] for result in results), strict=True):
            if rows[0]["metric"] == "epsilon_lower":
                bounds = [row["value"] for row in rows]
                print(f"  {rows[0]['assumes']:<18}{min(bounds):.2f} to {max(bounds):.2f}")


def main() -> None:
    parts = {"power": measure_power, "bugs": detect_bugs, "alarms": count_false_alarms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--clients", type=int, default=2000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        directories = (Path(scratch) / str(number) for number in count())
        for name in options.parts:
            parts[name](directories, options)


if __name__ == "__main__":
    main()
