"""How well scores rank members above the rest: AUC, and TPR at a low FPR, with intervals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from fedmm_audit.data.splits import group_by
from fedmm_audit.scoring.intervals import (
    LEVEL,
    Interval,
    between_seeds,
    clopper_pearson,
    compute_satterthwaite_interval,
)
from fedmm_audit.scoring.verdicts import SCALES, Leak
from fedmm_audit.streams import derive_rng

FALSE_RATES = {"tpr_at_1pct_fpr": 0.01, "tpr_at_0.1pct_fpr": 0.001}
MEMBERSHIP_METRICS = (*FALSE_RATES, "auc", "worst_client_auc")
_RESAMPLES = 200
_MIN_FALSE_POSITIVES = 3
"""No false positive among n non-members bounds the rate only near 3 / n."""
_MIN_CANDIDATES_PER_CLIENT = 5


@dataclass(frozen=True)
class Ranking:
    """One entry for each seed and candidate."""

    scores: np.ndarray
    members: np.ndarray
    clusters: np.ndarray
    """Candidates of one client or person are resampled together."""
    seeds: np.ndarray

    @classmethod
    def from_samples(cls, samples: Mapping[str, ArrayLike]) -> Ranking:
        """From columns as `samples.csv` names them."""
        scores, members, clusters, seeds = (
            np.asarray(samples[name]) for name in ("value", "member", "victim", "seed")
        )
        return cls(scores, members.astype(bool), clusters, seeds)

    def select_rows(self, kept: np.ndarray) -> Ranking:
        return Ranking(*(field[kept] for field in vars(self).values()))

    def compute_roc_curve(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates, for each row of `weights`. Ties stay together."""
        order = np.argsort(-self.scores, stable=True)
        ends = np.flatnonzero(np.diff(self.scores[order], append=-np.inf))
        weights = np.ones((1, len(order))) if weights is None else weights[:, order]
        fpr, tpr = (
            np.pad((weights * side[order]).cumsum(1)[:, ends], ((0, 0), (1, 0)))
            for side in (~self.members, self.members)
        )
        with np.errstate(invalid="ignore"):
            return fpr / fpr[:, -1:], tpr / tpr[:, -1:]

    def compute_metric(self, metric: str, weights: np.ndarray | None = None) -> np.ndarray:
        fpr, tpr = self.compute_roc_curve(weights)
        if metric == "auc":
            return np.trapezoid(tpr, fpr)
        return (tpr * (fpr <= FALSE_RATES[metric] + 1e-12)).max(1)


def has_enough_nonmembers(ranking: Ranking, metric: str) -> bool:
    return (~ranking.members).sum() * FALSE_RATES.get(metric, 1) >= _MIN_FALSE_POSITIVES


def measure_ranking(
    metric: str,
    ranking: Ranking,
    attacks: int = 1,
    baseline_scores: np.ndarray | None = None,
    level: float = LEVEL,
) -> Leak | None:
    """None if there is nothing to measure.

    `baseline_scores` are computed without the update, for the same candidates under every seed.
    Without them, each seed has a different membership mask.
    """
    if ranking.members.all() or not ranking.members.any():
        return None
    baseline = FALSE_RATES.get(metric, 0.5)
    if metric == "worst_client_auc":
        if (score_at := _worst_client(ranking)) is None:
            return None
    else:
        score_at = _build_score_interval(metric, ranking, repeats=baseline_scores is not None)
    paired_at = None
    if (
        baseline_scores is not None
        and (baseline_ranking := replace(ranking, scores=baseline_scores)).compute_metric(metric)[0]
        > baseline
    ):
        baseline = float(baseline_ranking.compute_metric(metric)[0])
        paired_at = _build_bootstrap_interval(metric, ranking, baseline_ranking)

    def gain_at(level: float) -> Interval:
        gain = score_at(level).shift_by(-baseline)
        return gain.union_with(paired_at(level)) if paired_at else gain

    shown = gain_at(1 - (1 - level) / attacks).low > 0
    return Leak(score_at(level), baseline, gain_at(level), SCALES[metric].margin, shown)


def _build_score_interval(
    metric: str, ranking: Ranking, repeats: bool
) -> Callable[[float], Interval]:
    """Resampling sees no variation where every candidate is ranked right, or none is caught, so
    the interval also covers a binomial one of the same variance."""
    spread_at = _build_bootstrap_interval(metric, ranking)
    runs = len(set(ranking.seeds)) if repeats else 1
    members, others = ranking.members.sum() / runs, (~ranking.members).sum() / runs
    trials = 3 * members * others / (members + others + 1) if metric == "auc" else members

    def compute_interval(level: float) -> Interval:
        spread = spread_at(level)
        return spread.union_with(clopper_pearson(spread.value, trials, level)).clip_to(0, 1)

    return compute_interval


def _build_bootstrap_interval(
    metric: str, ranking: Ranking, baseline_ranking: Ranking | None = None
) -> Callable[[float], Interval]:
    """A t interval that adds the variance between seeds to that from resampling clusters."""

    def compute_statistic(weights: np.ndarray) -> np.ndarray:
        return ranking.compute_metric(metric, weights) - (
            baseline_ranking.compute_metric(metric, weights) if baseline_ranking else 0
        )

    names, cluster = np.unique(ranking.clusters, return_inverse=True)
    count = len(names)
    draws = derive_rng(0, "resampling").multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    resampled = np.concatenate(
        [compute_statistic(part[:, cluster]) for part in np.array_split(draws, 10)]
    )
    by_seed = compute_statistic(1.0 * (np.unique(ranking.seeds)[:, None] == ranking.seeds))
    resampled, by_seed = resampled[np.isfinite(resampled)], by_seed[np.isfinite(by_seed)]
    variance = float(resampled.var()) * count / max(1, count - 1)
    components = [between_seeds(by_seed), (variance, count - 1)]
    value = float(compute_statistic(np.ones((1, len(cluster))))[0])
    return lambda level: compute_satterthwaite_interval(value, components, level)


def _worst_client(ranking: Ranking) -> Callable[[float], Interval] | None:
    """The largest AUC of any client, with bounds that hold for all of them at once."""
    client_aucs = []
    for rows in group_by(np.arange(len(ranking.clusters)), ranking.clusters):
        client_ranking = ranking.select_rows(rows)
        if (
            trials := min(client_ranking.members.sum(), (~client_ranking.members).sum())
        ) >= _MIN_CANDIDATES_PER_CLIENT:
            client_aucs.append((float(client_ranking.compute_metric("auc")[0]), int(trials)))

    def compute_interval(level: float) -> Interval:
        intervals = [
            clopper_pearson(auc, trials, 1 - (1 - level) / len(client_aucs))
            for auc, trials in client_aucs
        ]
        return Interval(*map(max, zip(*intervals, strict=True)))

    return compute_interval if client_aucs else None


def allowed_tpr(false_rate: np.ndarray | float, epsilon: float, delta: float) -> np.ndarray:
    """The maximum TPR of any test at `false_rate`, under an (epsilon, delta) guarantee."""
    factor = np.exp(min(epsilon, 700))
    return np.minimum(factor * false_rate + delta, 1 - (1 - delta - false_rate) / factor).clip(0, 1)
