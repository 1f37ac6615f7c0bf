"""A negative control: membership attacks on models that were trained without any candidate.

Each seed flips coins as usual, but trains only on the records that every client keeps. Each
attack's 95% interval for the AUC should then cover 0.5 about 19 times in 20.

Usage: python benchmarks/membership_null.py [--seeds 20] [--rounds 10]
"""

import argparse
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedmm_audit.cache import Cache
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.membership_splits import (
    build_candidates,
    draw_membership_mask,
    draw_shadow_membership_mask,
    select_members,
)
from fedmm_audit.data.prepare import prepare
from fedmm_audit.runner.membership_job import compute_scores
from fedmm_audit.runner.plan import ATTACKERS_SEED
from fedmm_audit.runner.train_job import train
from fedmm_audit.scoring.ranking import Ranking, measure_ranking


def ignore_progress(share: float) -> None:
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    scenario = load_scenario("mia_vs_dp", {"train.rounds": options.rounds, "train.evaluations": 1})
    setup = scenario.variants[0].setup
    data = prepare(setup.data, Cache.from_root(None))
    candidates = build_candidates(data, "record")
    no_members, covered = np.zeros(len(candidates), bool), Counter[str]()
    with TemporaryDirectory() as scratch:

        def train_on_members(members: np.ndarray, seed: int) -> Path:
            (directory := Path(scratch, str(seed))).mkdir()
            train(
                directory,
                ignore_progress,
                setup,
                select_members(data, candidates, members)[0],
                seed,
                [],
            )
            return directory

        shadows = tuple(
            train_on_members(draw_shadow_membership_mask(candidates, n), ATTACKERS_SEED + n)
            for n in range(8)
        )
        for seed in range(options.seeds):
            target = train_on_members(no_members, seed)
            members = draw_membership_mask(candidates, seed)
            for attack in scenario.plan.attacks:
                trainings = (target, *shadows[: attack.shadow_model_count])
                scores, _ = compute_scores(
                    ignore_progress, setup, data, seed, attack, candidates, no_members, trainings
                )
                clients = candidates.select_first_by_candidate(candidates.client_indices)
                ranking = Ranking(
                    candidates.average_by_candidate(scores), members, clients, 0 * clients
                )
                auc = measure_ranking("auc", ranking).score
                covered[attack.label] += auc.low <= 0.5 <= auc.high
    for label, count in covered.items():
        print(f"{label}: covers 0.5 in {count} of {options.seeds} seeds")


if __name__ == "__main__":
    main()
