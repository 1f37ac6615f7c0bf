"""An exact test of whether reconstructions depend on their victims.

If a reconstruction is independent of which candidate the client held, the true one's rank among
exchangeable decoys is uniform. Victims are combined by Fisher's statistic, whose null distribution
is convolved from theirs: the chi-squared approximation loses most of its power with few decoys.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from math import e
from typing import NamedTuple

import numpy as np

_SCORES_PER_NAT = 4
_TIE_TOLERANCE = 1e-9


class RankScore(NamedTuple):
    score: int
    """-log p, rounded down to a grid."""
    null_distribution: list[float]
    """The probability of each score, from 0, if nothing leaks."""


def compute_p_values(statistics: np.ndarray) -> np.ndarray:
    """For each candidate, the share of all candidates whose statistic is at least as large."""
    return 1 - np.searchsorted(np.sort(statistics), statistics - _TIE_TOLERANCE) / len(statistics)


def rank_victim(lineups: Sequence[np.ndarray]) -> RankScore:
    """Each lineup holds the statistic of one of the victim's records, then those of its decoys."""
    if len(lineups) == 1:
        scores = _quantize_log(compute_p_values(lineups[0]))
        return RankScore(int(scores[0]), (np.bincount(scores) / len(scores)).tolist())
    # A client's records are not independent. This multiple of the geometric mean is a p-value
    # under any dependence (Vovk and Wang, 2020).
    p_values = np.array([(compute_p_values(lineup)[0], 1 / len(lineup)) for lineup in lineups])
    merged = min(len(lineups), e) * np.exp(np.log(p_values).mean(0))
    score, max_score = _quantize_log(merged.clip(max=1))
    tail = np.exp(-np.arange(max_score + 1) / _SCORES_PER_NAT)
    return RankScore(int(score), (-np.diff(tail, append=0)).tolist())


def combine_victims(victims: Iterable[RankScore]) -> float:
    """The p-value of independent victims together."""
    scores, distributions = zip(*victims, strict=True)
    return min(1.0, float(np.sum(reduce(np.convolve, distributions)[sum(scores) :])))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Rejecting those at or below a level keeps the chance of any false rejection within it."""
    order = np.argsort(p_values, stable=True)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)[np.argsort(order)].tolist()


def _quantize_log(p_values: np.ndarray) -> np.ndarray:
    return np.floor(-_SCORES_PER_NAT * np.log(p_values) + _TIE_TOLERANCE).astype(np.int64)
