"""Time fedmm-audit beside its peers, and fail unless they all reach the same result.

python benchmarks/speed --peers FOLDER --hapt FOLDER
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from shutil import which
from statistics import median
from typing import Any

import numpy as np
from ours import build_aggregation_task, build_training_task
from pools import OURS, Contender, Timing, WorkerPools
from tasks import Training

from fedmm_audit.cache import Cache
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.errors import InputError

CHECKED_ROUNDS = 2
FINALISTS = 3
TRAINING_TOLERANCE = 2e-3
SUM_TOLERANCE = 1e-5


def list_contenders(name: str, function: str, **choices: Sequence[Any]) -> list[Contender]:
    return [
        Contender(name, "pytorch", function, dict(zip(choices, chosen, strict=True)))
        for chosen in product(*choices.values())
    ]


LOOP = list_contenders(
    "PyTorch loop",
    "with_pytorch:build_training",
    channels_last=(True, False),
    onednn=(True, False),
    step=("fused", "foreach"),
)
OPACUS = list_contenders(
    "Opacus",
    "with_opacus:build_training",
    mode=("hooks", "functorch", "ew", "ghost"),
    channels_last=(False,),  # its per-record gradients are wrong in the other layout
    onednn=(True, False),
)


@dataclass(frozen=True)
class TrainingRow:
    data: str
    rounds: int
    peer: list[Contender]
    trial_clients: int
    """How many clients each of the peer's variants trains, to find the fastest."""
    private: bool = False
    unit: str = "round"


TRAININGS = {
    "hapt": TrainingRow("hapt", 5, LOOP, trial_clients=2),
    "clipart": TrainingRow("clipart", 15, LOOP, trial_clients=15),
    "dp_sgd": TrainingRow("hapt", 1, OPACUS, trial_clients=1, private=True, unit="step"),
}
ROWS = [*TRAININGS, "secagg"]


def build_training_tasks(
    row: TrainingRow, options: argparse.Namespace, rounds: int, random: bool
) -> list[Training]:
    """One for each core. Without `random` there is no dropout and no noise."""
    changes: dict[str, Any] = {"data": row.data, "train.rounds": rounds}
    if row.data == "hapt":
        changes["data.root"] = str(options.hapt)
    if not random:
        changes["model.dropout"] = 0.0
    if row.private:
        changes["defense"] = {"name": "dp_sgd", "noise_multiplier": float(random)}
    scenario = load_scenario(Path(__file__).with_name("scenario.yaml"), changes)
    (setup,) = [v.setup for v in scenario.variants if bool(v.setup.defense) == row.private]
    data = prepare(setup.data, Cache.from_root(options.cache))
    return [build_training_task(setup, data, seed) for seed in range(options.cores)]


def select_fastest(
    pools: WorkerPools, choices: list[Contender], tasks: list[Training]
) -> Contender:
    """Near rivals get more passes. The winner then meets itself on threads."""

    def rank_contenders(candidates: list[Contender], passes: int, clock: str) -> list[Contender]:
        times = [
            [getattr(pools.run_timed(c, tasks), clock) for c in candidates] for _ in range(passes)
        ]
        return [candidates[index] for index in np.min(times, axis=0).argsort()]

    # A first pass also prepares kernels, so no variant is judged on that alone.
    best = rank_contenders(rank_contenders(choices, 2, "cpu")[:FINALISTS], 3, "cpu")[0]
    return (
        rank_contenders([best, replace(best, threaded=True)], 2, "wall")[0]
        if len(tasks) > 1
        else best
    )


def check_agreement(peer: Contender, ours: Timing, actual: Timing, tolerance: float) -> float:
    """The largest distance between two results, as a share of the length of ours."""
    pairs = zip(ours.results, actual.results, strict=True)
    share = np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs])
    if not share <= tolerance:
        raise SystemExit(f"{peer} differs from our result by {share:.1e}, above {tolerance:.0e}.")
    return float(share)


def benchmark_training(name: str, pools: WorkerPools, options: argparse.Namespace) -> None:
    row, ours = TRAININGS[name], Contender(OURS, OURS, "ours:build_training")
    tasks = build_training_tasks(row, options, options.rounds or row.rounds, random=True)
    trial = [task.truncate_to_clients(row.trial_clients) for task in tasks]
    peers = [select_fastest(pools, row.peer, trial)]
    if not row.private:
        # pfl runs the same module and optimizers, so the same options suit it.
        peers.append(
            replace(peers[0], name="pfl", environment="pfl", function="with_pfl:build_training")
        )

    exact = build_training_tasks(row, options, CHECKED_ROUNDS, random=False)
    expected = pools.run_timed(ours, exact)
    differences = [
        check_agreement(p, expected, pools.run_timed(p, exact), TRAINING_TOLERANCE) for p in peers
    ]

    passes = [[pools.run_timed(c, tasks) for c in (ours, *peers)] for _ in range(options.repeats)]
    floor = pools.run_timed(Contender("floor", OURS, "floors:build_product_floor"), tasks)
    units = np.mean([len(task.batches if row.private else task.rounds) for task in tasks])
    print_timings(f"{name}, one {row.unit}", [ours, *peers], passes, differences, floor, units)


def benchmark_aggregation(pools: WorkerPools, options: argparse.Namespace) -> None:
    tasks = [
        build_aggregation_task(options.clients, options.values, seed)
        for seed in range(options.cores)
    ]
    ours = Contender(OURS, OURS, "ours:aggregate_securely")
    flower = Contender("Flower SecAgg+", "flower", "with_flower:aggregate_securely")
    passes = [[pools.run_timed(c, tasks) for c in (ours, flower)] for _ in range(options.repeats)]
    differences = [max(check_agreement(flower, *timings, SUM_TOLERANCE) for timings in passes)]
    floor = pools.run_timed(Contender("floor", OURS, "floors:build_mask_floor"), tasks)
    title = f"secagg, one round with {tasks[0].neighbours} neighbours"
    print_timings(title, [ours, flower], passes, differences, floor, 1)


def print_timings(
    title: str,
    contenders: list[Contender],
    passes: list[list[Timing]],
    differences: list[float],
    floor: Timing,
    units: float,
) -> None:
    """Ours comes first. Each figure is a median over the passes."""
    timings = list(zip(*passes, strict=True))
    walls = [1000 * median(timing.wall for timing in series) / units for series in timings]
    cpus = [1000 * median(timing.cpu for timing in series) / units for series in timings]
    least = 1000 * np.mean(floor.results) / units
    print(f"\n{title}\n{'wall ms':>11} {'CPU ms':>11} {'differs by':>11}")
    notes = ["", *(f"{gap:.1e}" for gap in differences)]
    for contender, wall, cpu, note in zip(contenders, walls, cpus, notes, strict=True):
        print(f"{wall:11.2f} {cpu:11.2f} {note:>11}  {contender}")
    print(f"{'':11} {least:11.2f} {'':11}  floor")
    print(
        f"The fastest peer takes {min(walls[1:]) / walls[0]:.2f}x our wall time and "
        f"{min(cpus[1:]) / cpus[0]:.2f}x our CPU time. We take {cpus[0] / least:.2f}x the floor.",
        flush=True,
    )


def parse_positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/speed", description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=Path, required=True, help="folder for their environments")
    parser.add_argument("--pfl-python", default="python3.12", help="pfl supports none newer")
    parser.add_argument("--hapt", type=Path, help="the HAPT dataset's folder")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=parse_positive, help="of each timed training")
    parser.add_argument("--repeats", type=parse_positive, default=3)
    parser.add_argument("--cores", type=parse_positive, default=2, help="each trains one seed")
    parser.add_argument("--clients", type=parse_positive, default=100, help="for secagg")
    parser.add_argument("--values", type=parse_positive, default=420_000, help="for secagg")
    parser.add_argument("--cache", type=Path, help="for prepared data")
    options = parser.parse_args()
    if not options.hapt and {"hapt", "dp_sgd"} & set(options.rows):
        parser.error("the rows hapt and dp_sgd need --hapt")
    if {"hapt", "clipart"} & set(options.rows) and not which(options.pfl_python):
        parser.error(f"--pfl-python={options.pfl_python} was not found")
    directory = options.peers.expanduser().absolute()
    with WorkerPools(directory, options.cores, options.pfl_python) as pools:
        for name in options.rows:
            if name in TRAININGS:
                benchmark_training(name, pools, options)
            else:
                benchmark_aggregation(pools, options)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
