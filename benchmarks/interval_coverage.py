"""How often a run's 95% intervals cover the truth, at the sizes of the shipped scenarios.

Usage: python benchmarks/interval_coverage.py [leaks] [accuracy] [membership]
"""

import sys
from pathlib import Path

import numpy as np
from scipy.stats import norm

from fedmm_audit.scoring.ranking import Ranking, measure_ranking

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_scores import SIMULATIONS, accuracies, coverage, hits, leaks, normal, shipped_sizes

_BASELINE = 15.0
_SEED_EFFECTS = (0, 0.5, 1, 2, 4)


def print_leak_table(rng: np.random.Generator) -> None:
    for seeds, victims in shipped_sizes():
        shape = (SIMULATIONS, seeds, victims)
        null = [
            leaks("psnr", _BASELINE + normal(rng, shape, seed_effect), _BASELINE)
            for seed_effect in _SEED_EFFECTS
        ]
        cells = {
            "normal, worst": min(coverage((leak.gain for leak in slices), 0) for slices in null),
            "false leaks, worst": max(np.mean([leak.shown for leak in slices]) for slices in null),
        }
        skewed = leaks("psnr", _BASELINE + rng.lognormal(size=shape), _BASELINE)
        cells["log-normal"] = coverage((leak.gain for leak in skewed), np.exp(0.5))
        for rate in (0.05, 0.2):
            leaked = hits(rng, shape, rate)
            means = leaks("psnr", _BASELINE + 30 * leaked + normal(rng, shape, 0), _BASELINE)
            shares = leaks("leaked_share", leaked, 0.0)
            cells |= {
                f"{rate:.0%} leak: mean": coverage((leak.gain for leak in means), 30 * rate),
                f"{rate:.0%} leak: share": coverage((leak.score for leak in shares), rate),
            }
        cells["20% leak: mean cleared"] = np.mean([leak.gain.high < leak.margin for leak in means])
        print_row(f"{seeds} seeds of {victims} victims", cells)


def print_accuracy_table(rng: np.random.Generator) -> None:
    for seeds in (2, 3, 4):
        cells = {
            "0.6, worst": min(
                coverage(accuracies(rng, seeds, 0.6, seed_effect), 0.6)
                for seed_effect in (0, 1, 2, 4, 8)
            ),
            "rare, worst": min(
                coverage(accuracies(rng, seeds, rate, 0), rate) for rate in (0.005, 0.0125, 0.03)
            ),
        }
        print_row(f"Accuracy over {seeds} seeds", cells)


def print_membership_table(rng: np.random.Generator) -> None:
    """Three seeds. How far members stand out varies with the seed, and with the client."""
    candidates, shift, spread = 1100, 1.0, 0.15
    deviation = np.sqrt(1 + 2 * spread**2)
    truths = {
        "auc": norm.cdf(shift / np.hypot(1, deviation)),
        "tpr_at_1pct_fpr": norm.sf(norm.isf(0.01), shift, deviation),
    }
    seeds = np.arange(3).repeat(candidates)
    for clients in (8, 117):
        client_indices = np.tile(np.arange(candidates) % clients, 3)
        intervals_by_metric = {m: [] for m in truths}
        for _ in range(SIMULATIONS // 4):
            members = rng.random(len(seeds)) < 0.5
            effects = rng.normal(size=3)[seeds] + rng.normal(size=clients)[client_indices]
            scores = rng.normal(size=len(seeds)) + members * (shift + spread * effects)
            for metric, intervals in intervals_by_metric.items():
                ranking = Ranking(scores, members, client_indices, seeds)
                intervals.append(measure_ranking(metric, ranking).score)
        print_row(
            f"Membership at {clients} clients",
            {m: coverage(intervals_by_metric[m], truths[m]) for m in truths},
        )


def print_row(title: str, cells: dict[str, float]) -> None:
    print(f"{title}: " + "; ".join(f"{name} {share:.1%}" for name, share in cells.items()))


if __name__ == "__main__":
    tables = {
        "leaks": print_leak_table,
        "accuracy": print_accuracy_table,
        "membership": print_membership_table,
    }
    for name in sys.argv[1:] or tables:
        tables[name](np.random.default_rng(0))
