"""Lower bounds on ε from one run, in which a fair coin decided whether each canary took part.

Each bound exceeds the true ε with probability `level` at most, if its assumption holds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import erfc, exp, expm1, log, log1p, sqrt
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import bdtrc, expit, log_ndtr, ndtri

from fedmm_audit.scoring.intervals import clopper_pearson

Assumption = Literal["nothing", "gaussian_tradeoff", "laplace_tradeoff", "gaussian_dp"]
Game = tuple[np.ndarray, np.ndarray]
"""Each canary's score, and whether it was a member."""

_HELD_OUT = 0.2
_GUESSED_SHARES = 0.95 * 0.6 ** np.arange(11)
_PRECISION = 1e-4


class GuessCounts(NamedTuple):
    canaries: int
    guesses: int
    correct: int


@dataclass(frozen=True)
class Noise:
    """A family of trade-off curves: those of telling this noise from itself, shifted."""

    cdf: Callable[[float], float]
    quantile: Callable[[float], float]
    epsilon: Callable[[float, float], float]
    """From a shift and δ."""


def _gaussian_epsilon(shift: float, delta: float) -> float:
    # Apart from the accountant's own conversion, so that an error there cannot cancel out.
    def exceeds_delta(epsilon: float) -> bool:
        member, other = (log_ndtr(side * shift / 2 - epsilon / shift) for side in (1, -1))
        return -exp(member) * expm1(epsilon + other - member) > delta

    return _bisect_threshold(exceeds_delta) if shift > 0 else 0.0


GAUSSIAN = Noise(lambda x: erfc(-x / sqrt(2)) / 2, NormalDist().inv_cdf, _gaussian_epsilon)
LAPLACE = Noise(
    lambda x: exp(x) / 2 if x < 0 else 1 - exp(-x) / 2,
    lambda p: log(2 * p) if p < 0.5 else -log(2 * (1 - p)),
    lambda shift, delta: max(0.0, shift + 2 * log1p(-delta)),
)


def lower_bound(
    scores: np.ndarray, members: np.ndarray, assumes: Assumption, delta: float, level: float
) -> float:
    """Members should score higher. The first fifth only choose how the others are guessed."""
    split_index = int(_HELD_OUT * len(scores))
    held_out = (scores[:split_index], members[:split_index])
    rest = (scores[split_index:], members[split_index:])
    if assumes == "gaussian_dp":
        return gaussian_dp_bound(*rest, float(scores[:split_index].mean()), delta, level)
    if assumes == "nothing":
        return _compute_tuned_bound(
            partial(binomial_bound, delta=delta, level=level), held_out, rest
        )
    noise = GAUSSIAN if assumes == "gaussian_tradeoff" else LAPLACE
    # The best guesses lie in tails that the held-out scores are too few to show.
    ideal = _build_ideal_game(noise, *held_out, len(scores) - split_index)
    return _compute_tuned_bound(
        partial(tradeoff_bound, noise=noise, delta=delta, level=level), ideal, rest
    )


def binomial_bound(counts: GuessCounts, delta: float, level: float) -> float:
    """Steinke, Nasr and Jagielski (2023). It holds for any mechanism."""
    shortfalls = np.arange(counts.correct + 1)

    def is_refuted(epsilon: float) -> bool:
        # The chance of at least `correct - shortfall` right guesses under randomized response.
        tails = bdtrc(counts.correct - shortfalls - 1, counts.guesses, expit(epsilon))
        lift = np.max((tails[1:] - tails[0]) / shortfalls[1:], initial=0)
        return tails[0] + 2 * counts.canaries * delta * lift < level

    return _bisect_threshold(is_refuted)


def tradeoff_bound(counts: GuessCounts, noise: Noise, delta: float, level: float) -> float:
    """Mahloujifar, Melis and Chaudhuri (2024), for a mechanism with one of `noise`'s curves."""
    canaries, guesses, correct = counts

    def is_refuted(shift: float) -> bool:
        # Were this many right guesses as likely as `level`, the curve would force mass onto
        # every smaller number too. `right` and `wrong` are what that mass adds up to.
        right, wrong = level * correct / canaries, level * (guesses - correct) / canaries
        for count in range(correct - 1, -1, -1):
            forced = noise.cdf(noise.quantile(right) - shift) - wrong
            if forced <= 0:
                return False
            right, wrong = right + forced * count / (guesses - count), wrong + forced
            if right + wrong > guesses / canaries:
                return True
        return False

    return noise.epsilon(_bisect_threshold(is_refuted), delta)


def gaussian_dp_bound(
    scores: np.ndarray, members: np.ndarray, threshold: float, delta: float, level: float
) -> float:
    """For a Gaussian curve and independent scores, from Clopper-Pearson limits on both errors."""
    if members.all() or not members.any():
        return 0.0
    errors = (scores[members] <= threshold, scores[~members] > threshold)
    limits = [
        clopper_pearson(float(error_mask.mean()), len(error_mask), 1 - level).high
        for error_mask in errors
    ]
    return GAUSSIAN.epsilon(-float(ndtri(limits).sum()), delta)


def _compute_tuned_bound(
    bound: Callable[[GuessCounts], float], tuning_game: Game, game: Game
) -> float:
    """Return the bound on `game` at the guessed share that maximizes it on `tuning_game`."""
    share = max(_GUESSED_SHARES, key=lambda share: bound(_count_guesses(*tuning_game, share)))
    return bound(_count_guesses(*game, share))


def _build_ideal_game(noise: Noise, scores: np.ndarray, members: np.ndarray, size: int) -> Game:
    """Scores at the noise's own quantiles, which tell members apart as well as the given ones."""
    accuracy = (((scores > scores.mean()) == members).sum() + 1) / (len(scores) + 2)
    half = size // 2
    others = np.array([noise.quantile((rank + 0.5) / half) for rank in range(half)])
    return np.r_[others, others + 2 * noise.quantile(accuracy)], np.arange(2 * half) >= half


def _count_guesses(scores: np.ndarray, members: np.ndarray, share: float) -> GuessCounts:
    """Call the highest scores members, and as many of the lowest non-members."""
    ranked = members[np.argsort(scores, stable=True)]
    tail_size = int(share * len(scores) / 2)
    correct = (~ranked[:tail_size]).sum() + ranked[len(ranked) - tail_size :].sum()
    return GuessCounts(len(scores), 2 * tail_size, int(correct))


def _bisect_threshold(predicate: Callable[[float], bool]) -> float:
    """Just below the point where `predicate` turns false, and 0 if it never holds."""
    low, high = 0.0, 1.0
    while predicate(high):
        low, high = high, 2 * high
    while high - low > _PRECISION:
        middle = (low + high) / 2
        low, high = (middle, high) if predicate(middle) else (low, middle)
    return low
