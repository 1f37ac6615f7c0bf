"""Strength of the analytic attacks on text order, frozen features, sensors, audio and ECG.

Victims hold training records and take one step with dropout; the attack gets no label, length or
mask. It is `solve` alone, without the search. Where it gives up, the victim scores its baseline.

Usage: python benchmarks/sequence_strength.py --data-root FOLDER [--cases words hapt]
FOLDER holds hapt/, fsdd/ and ptbxl/. `frozen` downloads DistilBERT and DINOv2.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from time import process_time

import numpy as np
import torch

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction.solving import solve_modality
from fedmm_audit.cache import Cache
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.parts import resolve_defenses
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import LABELS, Dataset, Modality
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring.intervals import over_victims
from fedmm_audit.scoring.scorer import Scorer

DEFENSES = {
    "none": [],
    **{f"pruning {r}": [{"name": "pruning", "ratio": r}] for r in (0.3, 0.7, 0.9)},
    "noise 1e-05": [{"name": "gaussian", "deviation": 1e-5}],
    "8 bits": [{"name": "quantization", "bits": 8}],
    # A sum of one, so that only its rounding is in the way.
    "rounding": [{"name": "secagg", "threshold": 1}],
}
FROZEN = {
    "data.features.text": "distilbert",
    "data.features.image": "facebook/dinov2-small",
    "model.hidden": 128,
}


@dataclass(frozen=True)
class Case:
    data: str
    rounds: int
    sizes: tuple[int, ...] = (1,)
    """Records of each victim."""
    defenses: tuple[str, ...] = ("none",)
    only: str | None = None
    """The one modality to attack."""
    overrides: dict = field(default_factory=dict)


CASES = {
    "words": Case("clipart", 200, (1, 3), ("none", "pruning 0.9", "noise 1e-05"), "text"),
    "frozen": Case("clipart", 50, (1, 4, 8), overrides=FROZEN),
    "hapt": Case("hapt", 200),
    "fsdd": Case("fsdd", 100),
    "ptbxl": Case("ptbxl", 60),
    "hapt_batches": Case("hapt", 200, (2, 3), only="acc"),
    "hapt_defended": Case(
        "hapt",
        200,
        defenses=("rounding", "pruning 0.3", "pruning 0.7", "pruning 0.9", "noise 1e-05", "8 bits"),
        only="acc",
    ),
}


def train_weights(
    setup: ExperimentConfig, data: Dataset, rounds: int, saved: Path | None
) -> torch.Tensor:
    if saved and saved.exists():
        return torch.load(saved)
    with assemble(setup, data, seed=0) as (federation, schedule):
        state = federation.initial_state()
        for number in range(1, rounds + 1):
            state = federation.run_round(state, schedule.cohort(number)).state
    if saved:
        torch.save(state.weights, saved)
    return state.weights


def sample_victims(data: Dataset, size: int, count: int) -> Dataset:
    """Victims that each hold records of one real client, of as many clients as there are."""
    rng = np.random.default_rng(0)
    pools = [rng.permutation(rows) for rows in data.clients if len(rows) >= size]
    pools = [pools[index] for index in rng.permutation(len(pools))]
    batches = [rows[n * size :][:size] for n in range(count) for rows in pools]
    return replace(data, clients=tuple(rows for rows in batches if len(rows) == size)[:count])


def measure_attack(
    setup: ExperimentConfig,
    data: Dataset,
    weights: torch.Tensor | None,
    modality: Modality,
    scorer: Scorer,
) -> str:
    """One line of the table. `weights` is None for the untrained model."""
    scorer = scorer.of(replace(data, schema=replace(data.schema, modalities=(modality,))))
    metric, name = "rouge_l" if modality.form == "tokens" else "snr", modality.name
    aux, measurements = sample_auxiliary_records(data), defaultdict(list)
    with assemble(setup, data, seed=0) as (federation, _):
        knowledge = AttackerKnowledge(
            federation.model, setup.train, federation.pipeline.defenses, aux
        )
        state = federation.initial_state()
        state = state if weights is None else replace(state, weights=weights)
        for victim, rows in enumerate(data.clients):
            observation = federation.run_round(state, Cohort((victim,))).observation
            evidence = ObservationModel(observation, knowledge).compute_gradient_bounds(
                observation.uploads[0]
            )
            started = process_time()
            guess = solve_modality(
                modality,
                knowledge.model.layout.split(observation.weights),
                evidence,
                len(rows),
                knowledge,
            )
            measurements["seconds"].append(process_time() - started)
            values = guess.values if guess else np.zeros((len(rows), *modality.shape))
            guesses = {name: values, LABELS: np.zeros(len(data.schema.classes))}
            scores, _ = scorer.score(
                victim, (victim,), guesses, {name: guess.texts if guess else ()}
            )
            for score in (column for column in scores if column["metric"] == metric):
                measurements["value"].append(score["value" if guess else "baseline"])
                measurements["baseline"].append(score["baseline"])
                measurements["solved"].append(guess is not None)
    count = len(measurements["value"])
    value, baseline = (
        "{:6.2f} [{:6.2f}, {:6.2f}]".format(*over_victims(np.array(column), np.zeros(count), count))
        for column in (measurements["value"], measurements["baseline"])
    )
    return (
        f"{metric:<8}{value}  baseline {baseline}  {sum(measurements['solved'])}/{count} answered  "
        f"{np.mean(measurements['seconds']):.3f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--victims", type=int, default=12)
    parser.add_argument("--cache", type=Path, help="keeps features and trained weights")
    options = parser.parse_args()
    for label in options.cases:
        case = CASES[label]
        root = {} if case.data == "clipart" else {"data.root": str(options.data_root / case.data)}
        scenario = load_scenario("sensor_leakage", {"data": case.data} | root | case.overrides)
        setup = scenario.variants[0].setup
        data = prepare(setup.data, Cache.from_root(options.cache))
        saved = options.cache and options.cache / f"{case.data}-{case.rounds}.pt"
        checkpoints = {0: None, case.rounds: train_weights(setup, data, case.rounds, saved)}
        scorer = Scorer(data, sample_auxiliary_records(data))
        modalities = [m for m in data.schema.modalities if case.only in (None, m.name)]
        for defense, size, rounds, modality in product(
            case.defenses, case.sizes, checkpoints, modalities
        ):
            defended = setup.model_copy(update={"defense": resolve_defenses(DEFENSES[defense])})
            victims = sample_victims(data, size, options.victims)
            line = measure_attack(defended, victims, checkpoints[rounds], modality, scorer)
            where = f"{label:<14}{modality.name:<6}{defense:<12} x{size} round {rounds:<4}"
            print(where, line, flush=True)


if __name__ == "__main__":
    main()
