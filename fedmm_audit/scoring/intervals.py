"""95% intervals that count the variation between seeds as well as that between victims."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, chdtri, stdtrit

LEVEL = 0.95
_VARIANCE_CONFIDENCE = 0.8


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def clip_to(self, minimum: float, maximum: float) -> Interval:
        return Interval(self.value, max(self.low, minimum), min(self.high, maximum))

    def union_with(self, other: Interval) -> Interval:
        return Interval(self.value, min(self.low, other.low), max(self.high, other.high))

    def shift_by(self, offset: float) -> Interval:
        return Interval(self.value + offset, self.low + offset, self.high + offset)


def compute_satterthwaite_interval(
    value: float, components: Sequence[tuple[float, float]], level: float = LEVEL
) -> Interval:
    """A t interval for a sum of independent variances, each with its degrees of freedom."""
    estimated = [(variance, degrees) for variance, degrees in components if degrees > 0]
    total = sum(variance for variance, _ in estimated)
    if not estimated or not np.isfinite(total):
        return Interval(value, -np.inf, np.inf)
    if total == 0:
        return Interval(value, value, value)
    # The variance of two or three seeds is often far too low, and would then be underweighted in
    # the degrees of freedom. So each variance is weighted there by an upper confidence bound.
    bounds = [
        (
            v / total * component_degrees / chdtri(component_degrees, _VARIANCE_CONFIDENCE),
            component_degrees,
        )
        for v, component_degrees in estimated
    ]
    degrees = sum(bound for bound, _ in bounds) ** 2 / sum(
        bound**2 / component_degrees for bound, component_degrees in bounds
    )
    half_width = float(stdtrit(degrees, (1 + level) / 2) * np.sqrt(total))
    return Interval(value, value - half_width, value + half_width)


def between_seeds(means: np.ndarray) -> tuple[float, int]:
    return float(means.var(ddof=1)) / len(means) if len(means) > 1 else 0.0, len(means) - 1


def over_seeds(
    values: np.ndarray, test_variance: float = 0.0, test_degrees: int = 0, level: float = LEVEL
) -> Interval:
    """For one figure per seed. All seeds share the test set, so its variance does not shrink."""
    return compute_satterthwaite_interval(
        float(values.mean()), [between_seeds(values), (test_variance, test_degrees)], level
    )


def over_victims(
    values: np.ndarray, seeds: np.ndarray, victims: int, level: float = LEVEL
) -> Interval:
    """For one figure per seed and victim. A client that several seeds attack counts once."""
    _, runs, sizes = np.unique(seeds, return_inverse=True, return_counts=True)
    means = np.bincount(runs, values) / sizes
    degrees = len(values) - len(means)
    if victims < 2:
        return Interval(float(values.mean()), -np.inf, np.inf)
    within = float(np.square(values - means[runs]).sum()) / max(1, degrees)
    components = [between_seeds(means), (within / victims, min(degrees, victims - 1))]
    return compute_satterthwaite_interval(float(values.mean()), components, level)


def clopper_pearson(share: float, trials: float, level: float = LEVEL) -> Interval:
    """Also valid, if wide, where each trial is itself a share."""
    hits, tail = share * trials, (1 - level) / 2
    low = betaincinv(hits, trials - hits + 1, tail) if hits > 0 else 0.0
    high = betaincinv(hits + 1, trials - hits, 1 - tail) if hits < trials else 1.0
    return Interval(share, float(low), float(high))
