"""Scores with a known truth, put through the interval code of a run."""

import numpy as np

from fedmm_audit.config.presets import find_presets
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.scoring.costs import cost_interval
from fedmm_audit.scoring.verdicts import measure_leak
from fedmm_audit.tasks.utility import jackknife_degrees

SIMULATIONS = 2000
TEST_RECORDS = 396
"""As in `clipart`."""


def shipped_sizes():
    """Each (seeds, victims of one band for each seed) with which a shipped scenario attacks."""
    sizes = set()
    for name in find_presets("scenarios").keys() - {"captured_update"}:
        plan = load_scenario(name).plan
        for attack in (
            candidate for candidate in plan.attacks if candidate.goal == "reconstruction"
        ):
            limits = attack.bands or plan.victims.bands
            counts = (min(n, limits.get(band, 0)) for band, n in plan.victims.bands.items())
            sizes |= {(len(plan.seeds), count) for count in counts if count}
    return sorted(sizes)


def normal(rng, shape, seed_effect):
    """With a mean of 0, and a deviation of 1 between the victims of one seed."""
    return rng.normal(size=shape) + seed_effect * rng.normal(size=(*shape[:2], 1))


def hits(rng, shape, rate):
    """Zeros and ones. Each seed has a rate of its own, with a deviation about half of `rate`."""
    return 1.0 * (rng.random(shape) < rng.beta(4, 4 / rate - 4, (*shape[:2], 1)))


def leaks(metric, values, baseline):
    """From values as (simulations, seeds, victims)."""
    seeds = np.arange(values.shape[1]).repeat(values.shape[2])
    baselines = np.full(len(seeds), baseline)
    return [
        measure_leak(metric, run_values.ravel(), baselines, seeds, len(seeds))
        for run_values in values
    ]


def accuracies(rng, seeds, rate, seed_effect):
    """Seeds agree on which test records are right, and then differ by `seed_effect` times the
    test set's standard error."""
    shared = rng.binomial(TEST_RECORDS, rate, (SIMULATIONS, 1)) / TEST_RECORDS
    error = np.sqrt(rate * (1 - rate) / TEST_RECORDS)
    values = (shared + seed_effect * error * rng.normal(size=(SIMULATIONS, seeds))).clip(0, 1)
    degrees = jackknife_degrees(TEST_RECORDS)
    unsureness = rng.chisquare(degrees, (SIMULATIONS, 1)) / degrees
    variances = values * (1 - values) / (TEST_RECORDS - 1) * unsureness
    fixed = {"metric": "accuracy", "test_units": TEST_RECORDS}
    return [
        cost_interval([fixed | {"value": v, "test_variance": s} for v, s in zip(*run, strict=True)])
        for run in zip(values, variances, strict=True)
    ]


def coverage(intervals, truth):
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])
