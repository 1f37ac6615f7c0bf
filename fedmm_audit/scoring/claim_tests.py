"""Tests of a claimed ε against canary scores and against samples of the mechanism's noise."""

from math import inf, nan
from typing import Any

import numpy as np

from fedmm_audit.scoring.epsilon_bounds import Assumption, lower_bound
from fedmm_audit.scoring.intervals import Interval
from fedmm_audit.scoring.mechanism_checks import (
    CORRECT,
    Measurement,
    build_noise_pairs,
    estimate_noise_scale,
    measure_correlation,
)

# Shares of a claim's false alarms. Through δ, the bound that assumes nothing needs the most.
_BOUND_SHARES: dict[Assumption, float] = {
    "nothing": 0.5,
    "gaussian_tradeoff": 0.25,
    "gaussian_dp": 0.15,
    "laplace_tradeoff": 0.4,
}
_SHARE_OF_EACH_NOISE_CHECK = 0.025
# Covers single precision, and the search for the noise that an ε calls for.
_TOLERANCE = 0.01


def measure_epsilon(
    scores: np.ndarray, members: np.ndarray, assumes: Assumption, delta: float, level: float
) -> Measurement:
    """`level` is the false alarm probability of all of a claim's tests together."""
    bound = lower_bound(scores, members, assumes, delta, level * _BOUND_SHARES[assumes])
    return Measurement(Interval(bound, bound, inf), len(members))


def measure_noise(
    noise: Any, tensors: list[slice], required_scale: float, power: int, level: float
) -> dict[str, Measurement | None]:
    """`noise` has a vector for each round and client."""
    level *= _SHARE_OF_EACH_NOISE_CHECK
    checks: dict[str, Measurement | None] = {
        f"noise_correlation_{across}": measure_correlation(pairs, level)
        for across, pairs in build_noise_pairs(noise, tensors).items()
    }
    samples = [vector[span] for clients in noise for vector in clients for span in tensors]
    scale = estimate_noise_scale(samples, power, level)
    return checks | {"noise_ratio": scale.divide_by(required_scale)}


def build_claim_row(epsilon: float, metric: str, measurement: Measurement | None) -> dict:
    (value, low, high), count = measurement or (Interval(nan, nan, nan), 0)
    baseline = CORRECT.get(metric, epsilon)
    # More noise or a lower sensitivity than claimed costs accuracy, but no privacy.
    violated = {
        "epsilon_lower": low > baseline,
        "sensitivity_ratio": low > baseline + _TOLERANCE,
        "noise_ratio": high < baseline - _TOLERANCE,
    }.get(metric, low > baseline or high < baseline)
    tested = measurement is not None and epsilon < inf
    return {
        "metric": metric,
        "value": value,
        "ci_low": low,
        "ci_high": high,
        "baseline": baseline,
        "n": count,
        "status": "ok" if count else "inconclusive",
        "verdict": "violated" if violated else "consistent" if tested else "untested",
    }
