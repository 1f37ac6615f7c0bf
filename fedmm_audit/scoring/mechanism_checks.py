"""Direct checks of a mechanism that clips and adds noise.

Each tests many samples and returns the worst. For a correct mechanism, all of their intervals
cover the truth except with probability `level`.
"""

from collections.abc import Sequence
from itertools import combinations
from math import inf
from typing import NamedTuple

import numpy as np
from scipy.special import gammainccinv, gammaincinv

from fedmm_audit.scoring.intervals import Interval

# Two shorter vectors could be equal without that being significant.
_MIN_ENTRIES = 64

CORRECT = {
    "sensitivity_ratio": 1.0,
    "noise_ratio": 1.0,
    "noise_correlation_tensors": 0.0,
    "noise_correlation_clients": 0.0,
    "noise_correlation_rounds": 0.0,
}
"""What each check gives for a correct mechanism."""
AUDIT_METRICS = ("epsilon_lower", *CORRECT)


class Measurement(NamedTuple):
    interval: Interval
    n: int

    def divide_by(self, unit: float) -> Measurement:
        return Measurement(Interval(*(end / unit for end in self.interval)), self.n)


def measure_sensitivity(present: np.ndarray, absent: np.ndarray, power: int) -> Measurement:
    """The largest distance, in the norm of that power, between rows with and without a unit."""
    gaps = np.abs(present - absent)
    # Heavy noise cancels only up to its rounding, which adds up over many entries.
    rounding = np.spacing(np.maximum(np.abs(present), np.abs(absent)))
    estimate, lower_limit = (
        float(np.linalg.norm(differences.astype(np.float64), power, axis=1).max())
        for differences in (gaps, np.maximum(gaps - rounding, 0))
    )
    return Measurement(Interval(estimate, lower_limit, inf), len(gaps))


def estimate_noise_scale(samples: Sequence[np.ndarray], power: int, level: float) -> Measurement:
    """The noise scale of the sample with the lowest upper confidence bound.

    The density is taken to fall as exp(-|x / scale|^power / power): Laplace at 1, Gaussian at 2.
    """
    sizes = np.array([sample.size for sample in samples])
    sums = np.array([(np.abs(sample, dtype=np.float64) ** power).sum() for sample in samples])
    shape, tail = sizes / power, level / (2 * len(samples))
    # At scale 1, each sum over `power` has a gamma distribution.
    pivots = np.stack([shape, gammainccinv(shape, tail), gammaincinv(shape, tail)])
    scales = (sums / power / pivots) ** (1 / power)
    min_index = scales[2].argmin()
    return Measurement(Interval(*scales[:, min_index].tolist()), int(sizes[min_index]))


def measure_correlation(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], level: float
) -> Measurement | None:
    """The cosine of the most significantly dependent pair, or None if no pair is usable.

    The interval is Hoeffding's, over the signs of the products, so it suits any symmetric noise.
    """
    statistics = []
    for pair in pairs:
        size = min(map(len, pair))
        first, second = (vector[:size].astype(np.float64) for vector in pair)
        products = first * second
        if size >= _MIN_ENTRIES and products.any():
            lengths = np.linalg.norm(first) * np.linalg.norm(second)
            statistics.append((products.sum() / lengths, np.linalg.norm(products) / lengths, size))
    if not statistics:
        return None
    cosine, error, size = max(statistics, key=lambda entry: abs(entry[0]) / entry[1])
    half_width = error * np.sqrt(2 * np.log(2 * len(statistics) / level))
    interval = Interval(float(cosine), float(cosine - half_width), float(cosine + half_width))
    return Measurement(interval.clip_to(-1.0, 1.0), size)


def build_noise_pairs(
    noise: np.ndarray, tensors: Sequence[slice]
) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
    """What must be independent in noise of shape (rounds, clients, weights), by what differs."""
    return {
        "tensors": list(combinations((noise[0, 0, span] for span in tensors), 2)),
        "clients": [pair for clients in noise for pair in combinations(clients, 2)],
        "rounds": [
            (first, second)
            for earlier, later in combinations(noise, 2)
            for first in earlier
            for second in later
        ],
    }
