"""`adaptive` against breaching's Inverting Gradients, on the same weights and updates.

Each victim holds one record and trains the untrained model with dropout. Only the peer is given the
labels. It runs its preset, and the weight of total variation that suits dev records best. Its
schedule scales with its steps. breaching takes one input, so the images come without their text.

Usage: python benchmarks/against_breaching.py clipart --peer-python VENV/bin/python
       python benchmarks/against_breaching.py hapt --root FOLDER --peer-python VENV/bin/python

VENV needs `pip install torch torchvision breaching==0.1.2`.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.cache import Cache
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring.baselines import Baselines
from fedmm_audit.scoring.leakage import Truth, metrics_for

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from plain_model import PlainModel  # noqa: E402

PRESET_VARIATION = 0.2
VARIATIONS = (PRESET_VARIATION, 0.04, 0.008, 0.0)
TUNING_RECORDS = 2
OURS = (
    {"name": "adaptive", "steps": 30, "prior_steps": 0},
    {"name": "adaptive", "prior_steps": 0},
    {"name": "adaptive"},
)

Guesses = list[dict[str, np.ndarray]]


class Victims:
    """One client for each row, and what a server sees of their first round."""

    def __init__(self, setup: ExperimentConfig, data: Dataset, rows: np.ndarray) -> None:
        self.train, self.schema, self.aux = setup.train, data.schema, sample_auxiliary_records(data)
        self.records = data.open().take(rows)
        with assemble(setup, replace(data, clients=tuple(rows[:, None])), 0) as (federation, _):
            cohort = Cohort(tuple(range(len(rows))))
            self.observation = federation.run_round(federation.initial_state(), cohort).observation
        self.model = federation.model
        self.is_image = self.schema.modalities[0].form == "pixels"

    def compute_mean_psnr(self, guesses: Guesses) -> float:
        values, lengths = self.records.values, self.records.lengths
        scores = [
            Truth(m, values[m.name][[row]], lengths[m.name][[row]]).pair(guess[m.name])[2]
            for row, guess in enumerate(guesses)
            for m in self.schema.modalities
        ]
        return float(np.mean(scores))

    def build_baselines(self) -> Guesses:
        modalities = self.schema.modalities
        guess = {m.name: Baselines(m, self.aux).best(metrics_for(m)[0], 1, 1) for m in modalities}
        return [guess] * len(self.records)

    def run_our_attack(self, settings: dict) -> tuple[Guesses, float]:
        """The seconds include learning the priors."""
        attack, started = resolve_attacks(settings)[0], process_time()
        torch.manual_seed(0)
        priors = attack.fit_priors(self.schema, self.aux, lambda _: None)
        knowledge = AttackerKnowledge(self.model, self.train, (), self.aux, priors=priors)
        outputs = attack.run_attack(self.observation, knowledge, np.random.default_rng(0))
        guesses = [{k: v.values for k, v in output.items()} for output in outputs]
        return guesses, process_time() - started

    def run_peer_attack(self, python: Path, steps: int, variation: float) -> tuple[Guesses, float]:
        """The seconds leave out the peer's start-up."""
        plain, scale = PlainModel(self.model, self.observation.weights), self._compute_scale()
        first = self._join_modalities(self.records.values)[:1]
        task = {
            "layers": plain.layers,
            "modalities": list(self.records.values),
            "scale": scale,
            "check": (
                (first - scale[0]) / scale[1] if self.is_image else first,
                plain(self.records, 0).detach(),
            ),
            "gradients": [
                self._recover_gradients(upload.update) for upload in self.observation.uploads
            ],
            "labels": torch.from_numpy(self.records.labels),
            "overrides": [
                f"optim.max_iterations={steps}",
                f"regularization.total_variation.scale={variation}",
            ],
        }
        with TemporaryDirectory() as directory:
            files = [Path(directory, name) for name in ("task.pt", "result.pt")]
            torch.save(task, files[0])
            command = [python, "-W", "ignore", HERE / "breaching_peer.py", *files]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            inputs, seconds = torch.load(files[1])
        names = list(self.records.values)
        parts = inputs[:, :, 0].mT.chunk(len(names), dim=1)
        if self.is_image:
            parts = (scale[0] + scale[1] * inputs,)
        guesses = [[part[[row]].numpy() for part in parts] for row in range(len(inputs))]
        return [dict(zip(names, arrays, strict=True)) for arrays in guesses], seconds

    def _join_modalities(self, values: dict[str, np.ndarray]) -> Tensor:
        joined = torch.from_numpy(np.concatenate(list(values.values()), axis=1))
        return joined if self.is_image else joined.mT.unsqueeze(2)

    def _compute_scale(self) -> tuple[Tensor, Tensor]:
        """The mean and deviation of each channel, from which breaching also derives its box."""
        examples = self._join_modalities(self.aux.values)
        if self.is_image:
            return examples.mean((0, 2, 3), keepdim=True), examples.std((0, 2, 3), keepdim=True)
        # Signals are standardized already, so these only make the box their range.
        reach = examples.abs().amax((0, 2, 3), keepdim=True)
        return torch.full_like(reach, 0.5), 0.5 / reach

    def _recover_gradients(self, update: Tensor) -> list[Tensor]:
        gradient = -update / self.train.lr - self.train.weight_decay * self.observation.weights
        return [part.detach() for part in PlainModel(self.model, gradient).layers.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["clipart", "hapt"])
    parser.add_argument("--root", type=Path)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--victims", type=int, default=12)
    parser.add_argument("--steps", type=int, default=24_000, help="of the peer's preset")
    parser.add_argument("--tuned-steps", type=int, default=24_000)
    parser.add_argument("--tuning-steps", type=int, default=1000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    choice = {"modalities": ["image"]} if options.data == "clipart" else {"root": options.root}
    scenario = load_scenario("dlg_vs_pruning", {"data": {"name": options.data} | choice})
    setup = scenario.variants[0].setup
    data, rng = prepare(setup.data, Cache.from_root(None)), np.random.default_rng(0)

    def print_score(title: str, victims: Victims, guesses: Guesses, seconds: float) -> float:
        score = victims.compute_mean_psnr(guesses)
        print(f"{title:<64}{score:6.1f} dB{seconds / len(guesses):8.2f} s a victim", flush=True)
        return score

    def print_peer_score(title: str, victims: Victims, steps: int, variation: float) -> float:
        title = f"{title}, {steps} steps, total variation {variation}"
        return print_score(
            title, victims, *victims.run_peer_attack(options.peer_python, steps, variation)
        )

    rows = rng.permutation(np.concatenate(data.clients))[: options.victims]
    victims = Victims(setup, data, rows)
    print_score("baseline", victims, victims.build_baselines(), 0)
    for settings in OURS:
        print_score(str(settings), victims, *victims.run_our_attack(settings))
    dev = Victims(setup, data, rng.permutation(data.dev)[:TUNING_RECORDS])
    best = max(
        VARIATIONS, key=lambda v: print_peer_score("peer on dev", dev, options.tuning_steps, v)
    )
    print_peer_score("peer's preset", victims, options.steps, PRESET_VARIATION)
    if best != PRESET_VARIATION or options.tuned_steps != options.steps:
        print_peer_score("peer tuned", victims, options.tuned_steps, best)


if __name__ == "__main__":
    main()
