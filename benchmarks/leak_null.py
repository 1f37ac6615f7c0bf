"""How often a run shows a leak when every victim is scored against another client's update.

A simulated run has the slices of dlg_vs_pruning: five variants, two rounds and four bands, on
clipart. Its reconstructions are real ones, from undefended clients of the victim's band.

Usage: python benchmarks/leak_null.py [--runs 200] [--decoy-clients N]
"""

import argparse
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction
from fedmm_audit.cache import Cache
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.limitations import encode_limitations
from fedmm_audit.protocols import Reconstruction
from fedmm_audit.runner import attack_job
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.victims import find_band
from fedmm_audit.scoring.leak_measurements import apply_rank_tests, measure_scores
from fedmm_audit.scoring.scorer import Scorer

VICTIM_COUNTS = {"1": 12, "2-4": 3, "5-16": 3, "17+": 3}
SOURCE_COUNTS = {"1": 36, "2-4": 8, "5-16": 8, "17+": 8}
VARIANTS_AND_ROUNDS = 10


def reconstruct_clients(
    setup: ExperimentConfig, data: Dataset, clients: list[int], scratch: Path
) -> dict[int, Reconstruction]:
    (settings,) = resolve_attacks({"name": "adaptive", "prior_steps": 0, "steps": 100})
    attack_job.fit_priors(scratch, lambda _: None, settings, data)
    with assemble(setup, data, 0) as (federation, _):
        aux = attack_job.sample_auxiliary_records(data)
        knowledge = attack_job.build_knowledge(federation, federation.model, aux, scratch)
        observation = federation.run_round(
            federation.initial_state(), Cohort(tuple(clients))
        ).observation
    output = run_reconstruction(settings, observation, knowledge, 0, lambda _: None)
    return dict(zip(clients, output[0], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--decoy-clients", type=int, help="keep only this many clients as decoys")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    setup = load_scenario("dlg_vs_pruning").variants[0].setup
    with TemporaryDirectory() as scratch:
        data = prepare(setup.data, Cache.from_root(Path(scratch)), print)
        bands = np.array([find_band(len(rows)) for rows in data.clients])
        members = {band: np.flatnonzero(bands == band) for band in VICTIM_COUNTS}
        sources = {band: rng.permutation(members[band])[:n] for band, n in SOURCE_COUNTS.items()}
        attacked = np.concatenate(list(sources.values())).tolist()
        reconstructions = reconstruct_clients(setup, data, attacked, Path(scratch))
        scorer = Scorer(data, attack_job.sample_auxiliary_records(data))

        @cache
        def score_pair(victim: int, source: int) -> list[dict]:
            guesses = reconstructions[source]
            others = np.delete(np.arange(len(bands)), victim)
            if options.decoy_clients is not None:
                others = rng.permutation(others[others != source])[: options.decoy_clients]
            federation = replace(data, clients=tuple(data.clients[c] for c in (victim, *others)))
            values, texts = (
                {k: getattr(g, f) for k, g in guesses.items()} for f in ("values", "texts")
            )
            labels = {"victim": victim, "seed": 0, "worst_case": False} | encode_limitations(())
            return [row | labels for row in scorer.of(federation).score(0, (0,), values, texts)[0]]

        leaking_runs = near_copy_runs = 0
        for _ in range(options.runs):
            slices: dict[tuple, list[dict]] = {}
            for repeat, band in product(range(VARIANTS_AND_ROUNDS), VICTIM_COUNTS):
                # As in a real run, no client and no update occurs twice in a slice.
                chosen = rng.permutation(sources[band])[: VICTIM_COUNTS[band]].tolist()
                victims = rng.permutation(np.setdiff1d(members[band], chosen)).tolist()
                for row in (
                    r for pair in zip(victims, chosen, strict=False) for r in score_pair(*pair)
                ):
                    slices.setdefault((repeat, band, row["modality"], row["metric"]), []).append(
                        row
                    )
            (leaks,) = apply_rank_tests([{k: measure_scores(rows) for k, rows in slices.items()}])
            leaking_runs += any(measured.leak.shown for measured in leaks.values())
            near_copy_runs += any(measured.has_near_copy for measured in leaks.values())
    print(f"{leaking_runs} of {options.runs} runs show a leak, {near_copy_runs} by a near-copy.")


if __name__ == "__main__":
    main()
