"""`adaptive` on the built-in networks, on the same networks as plain modules, and on others.

Victims are one-record clients that take one step with dropout. A twin has the built-in model's
weights, but its own dropout masks. The attack has no denoiser.

Usage: python benchmarks/plain_modules.py --data-root DIRECTORY [--cases sensor text image]
DIRECTORY holds hapt/.
"""

import argparse
import sys
from pathlib import Path
from time import process_time

import numpy as np
from torch import Tensor

from fedmm_audit.cache import Cache
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.scoring.intervals import over_victims

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import toy
from held_out_models import SIGNAL_MODELS, TEXT_MODELS
from module_scores import BUILT_IN, build_federation, score_adaptive, select_victims
from twin_models import convert_weights

CASES = {
    "sensor": ("hapt", "acc", "SensorTwin", SIGNAL_MODELS),
    "text": ("clipart", "text", "TextTwin", TEXT_MODELS),
    "image": ("clipart", "image", "ImageTwin", ()),
}


def train_weights(data: Dataset, architecture: str | None, rounds: int) -> Tensor:
    """FedAvg on the real clients, four in a round."""
    model = {"architecture": architecture} if architecture else BUILT_IN
    federation, schedule = toy.federation(
        data, model=model, rounds=max(1, rounds), clients_per_round=4, batch_size=16
    )
    state = federation.initial_state()
    for number in range(1, rounds + 1):
        state = federation.run_round(state, schedule.cohort(number)).state
    return state.weights


def print_scores(title: str, victims: Dataset, architecture: str | None, weights: Tensor) -> None:
    federation, started = build_federation(victims, architecture), process_time()
    scores = score_adaptive(federation, victims, weights)
    mean, low, high = over_victims(scores, np.zeros(len(scores)), len(scores))
    print(
        f"{title:<18}{(architecture or 'built in').split(':')[-1]:<20}{mean:6.2f} "
        f"[{low:6.2f}, {high:6.2f}]  min {scores.min():6.2f}  "
        f"{(process_time() - started) / len(scores):.2f} s a victim",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--victims", type=int, default=12)
    parser.add_argument("--rounds", type=int, nargs="+", default=[0])
    parser.add_argument("--cache", type=Path, help="keeps the prepared data")
    options = parser.parse_args()
    for case in options.cases:
        source, modality_name, twin_name, held_out_names = CASES[case]
        root = {} if source == "clipart" else {"data.root": str(options.data_root / source)}
        overrides = {"data": source, "data.modalities": [modality_name]} | root
        setup = load_scenario("sensor_leakage", overrides).variants[0].setup
        data = prepare(setup.data, Cache.from_root(options.cache))
        victims, twin = select_victims(data, options.victims), f"twin_models:{twin_name}"
        models = [build_federation(victims, name).model for name in (None, twin)]
        for rounds in options.rounds:
            title, weights = f"{case}, round {rounds}", train_weights(data, None, rounds)
            print_scores(title, victims, None, weights)
            print_scores(title, victims, twin, convert_weights(models[0], weights, models[1]))
            for name in held_out_names:
                module = f"held_out_models:{name}"
                print_scores(title, victims, module, train_weights(data, module, rounds))


if __name__ == "__main__":
    main()
