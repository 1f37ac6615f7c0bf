"""Attack strength on one band of clients at one round, with a negative control.

Each attack gets the victims' own updates, and then each victim is scored against what the attack
made of another client's update. That second gain on the baseline should not be above zero.

Usage: python benchmarks/attack_strength.py --band 2-4 --rounds 1 200 --pruning 0 0.99
       python benchmarks/attack_strength.py --scenario dlg_paper --photographs GROCERY

GROCERY is the Grocery Store dataset's folder, with `val.txt` and the images that it lists.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd
import torch

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.cache import Cache
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.parts import resolve_defenses
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.config.victims import band_limits
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import Reconstruction
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring.intervals import over_victims
from fedmm_audit.scoring.scorer import Scorer


def write_manifest(photographs: Path, directory: Path) -> Path:
    """With a client for each photograph."""
    listed = pd.read_csv(photographs / "val.txt", names=["path", "fine", "label"])
    images = [photographs.absolute() / path for path in listed.path]
    table = pd.DataFrame({"image": images, "label": listed.label, "client": listed.index})
    table.to_csv(manifest := directory / "manifest.csv", index=False)
    return manifest


def iter_states(setup: ExperimentConfig, data: Dataset, rounds: list[int]) -> Iterator[State]:
    """Those before the given rounds."""
    with assemble(setup, data, seed=0) as (federation, schedule):
        state = federation.initial_state()
        for number in sorted(rounds):
            while state.round < number:
                state = federation.run_round(state, schedule.cohort(state.round)).state
            yield state


def print_scores(scorer: Scorer, victims: list[int], reconstructions: list[Reconstruction]) -> None:
    for source, guesses in (
        ("own update", reconstructions),
        ("another's", reconstructions[1:] + reconstructions[:1]),
    ):
        scores = pd.DataFrame(
            score
            for victim, guess in zip(victims, guesses, strict=True)
            for score in scorer.score(victim, (victim,), {k: v.values for k, v in guess.items()})[0]
        )
        for metric, metric_scores in scores[scores.metric.isin(["psnr", "token_f1"])].groupby(
            "metric"
        ):
            gains = (metric_scores.value - metric_scores.baseline).to_numpy()
            gain = over_victims(gains, np.zeros(len(metric_scores)), len(metric_scores))
            print(
                f"  {source:<11}{metric:<9}{metric_scores.value.mean():6.2f}, "
                f"gain {gain.value:+.2f} [{gain.low:+.2f}, {gain.high:+.2f}]",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", default="dlg_vs_pruning")
    parser.add_argument("--photographs", type=Path)
    parser.add_argument("--attacks", nargs="+", help="by default all of the scenario's")
    parser.add_argument("--victims", type=int, default=48)
    parser.add_argument("--band", default="1")
    parser.add_argument("--rounds", type=int, nargs="+", default=[1])
    parser.add_argument("--pruning", type=float, nargs="+", default=[0])
    parser.add_argument("--dlg-patience", type=int, default=60)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        overrides = {"attacks.dlg.patience": options.dlg_patience}
        if options.photographs:
            overrides["data"] = str(write_manifest(options.photographs, Path(directory)))
        scenario = load_scenario(options.scenario, overrides)
        labels = [attack.label for attack in scenario.plan.attacks]
        if set(options.attacks or ()) - set(labels):
            parser.error(f"--attacks must be among the scenario's: {', '.join(labels)}")
        data = prepare(scenario.variants[0].setup.data, Cache.from_root(None))
    aux, (least, most) = sample_auxiliary_records(data), band_limits(options.band)
    members = [client for client, rows in enumerate(data.clients) if least <= len(rows) <= most]
    victims = np.random.default_rng(0).permutation(members)[: options.victims].tolist()
    chosen = [a for a in scenario.plan.attacks if not options.attacks or a.label in options.attacks]
    torch.manual_seed(0)
    priors = [a.fit_priors(data.schema, aux, lambda _: None) for a in chosen]

    for ratio in options.pruning:
        defense = resolve_defenses({"name": "pruning", "ratio": ratio} if ratio else [])
        setup = scenario.variants[0].setup.model_copy(update={"defense": defense})
        for state in iter_states(setup, data, options.rounds):
            with assemble(setup, data, seed=0) as (federation, _):
                observation = federation.run_round(state, Cohort(tuple(victims))).observation
            defenses = federation.pipeline.defenses
            for settings, fitted_priors in zip(chosen, priors, strict=True):
                knowledge = AttackerKnowledge(
                    federation.model, setup.train, defenses, aux, priors=fitted_priors
                )
                attack, started = settings, process_time()
                reconstructions = attack.run_attack(
                    observation, knowledge, np.random.default_rng(0)
                )
                seconds = (process_time() - started) / len(victims)
                title = f"{settings.label}, round {state.round}, pruning {ratio}"
                print(f"{title}: {seconds:.2f} s a victim")
                print_scores(Scorer(data, aux), victims, reconstructions)


if __name__ == "__main__":
    main()
