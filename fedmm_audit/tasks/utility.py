"""How good a model's predictions are, and how much that depends on the test records."""

import numpy as np

UTILITY_METRICS = ("accuracy", "macro_f1", "uar", "auc")
REGRESSION_METRICS = ("rmse", "r2")
_JACKKNIFE_GROUPS = 50


def compute_utility(
    probabilities: np.ndarray,
    predicted: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each metric under each row of record `weights`. Accuracy needs all of a record's labels."""
    weights = np.ones((1, len(truth))) if weights is None else weights
    hits, actual, claimed = (weights @ table for table in (predicted & truth, truth, predicted))
    areas = [
        _count_ordered_pairs(probabilities[:, c], truth[:, c], weights)
        for c in range(truth.shape[1])
    ]
    return {
        "accuracy": weights @ (predicted == truth).all(1) / weights.sum(1),
        "macro_f1": _mean_ratio(2 * hits, actual + claimed),
        "uar": _mean_ratio(hits, actual),
        "auc": _mean_ratio(*np.stack(areas, axis=2)),
    }


def compute_regression_utility(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Each metric under each row of record `weights`. R² is NaN for constant targets."""
    weights = np.ones((1, len(targets))) if weights is None else weights
    shares = weights / weights.sum(1, keepdims=True)
    error = shares @ np.square(predictions.astype(float) - targets)
    shifted = targets.astype(float) - targets[0]
    variance = (shares * np.square(shifted - (shares @ shifted)[:, None])).sum(1)
    return {"rmse": np.sqrt(error), "r2": 1 - error / np.where(variance > 0, variance, np.nan)}


def _count_ordered_pairs(
    scores: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The weight of pairs in the right order, with ties as half, and that of all pairs."""
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    above = np.add.reduceat((weights * positive)[:, order], starts, axis=1)
    below = np.add.reduceat((weights * ~positive)[:, order], starts, axis=1)
    ordered = (above * (below.cumsum(1) - below / 2)).sum(1)
    return np.stack((ordered, above.sum(1) * below.sum(1)))


def _mean_ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """The mean over the classes for which a ratio is defined."""
    defined = denominators > 0
    with np.errstate(invalid="ignore"):
        return (numerators / np.where(defined, denominators, 1)).sum(1) / defined.sum(1)


def compute_worst_tenth(
    predicted: np.ndarray, truth: np.ndarray, counts: np.ndarray, units: np.ndarray
) -> tuple[float, float]:
    """The mean accuracy of the tenth of clients with the lowest accuracy, and its variance.

    Clients have no test records of their own, so each weighs the classes' test recalls by its own
    `counts` of labels.
    """
    weights = build_jackknife_weights(units)
    actual = weights @ truth
    recalls = weights @ (predicted & truth) / actual.clip(min=1)
    with np.errstate(invalid="ignore"):
        by_client = np.sort(recalls @ counts.T / ((actual > 0) @ counts.T))
    # Clients whose classes were never tested sort last.
    evaluated_count = int(np.isfinite(by_client[0]).sum())
    return compute_jackknife_estimate(by_client[:, : max(1, evaluated_count // 10)].mean(1))


def build_jackknife_weights(units: np.ndarray) -> np.ndarray:
    """Record weights for a jackknife. The first row keeps every record."""
    distinct, numbers = np.unique(units, return_inverse=True)
    groups = min(len(distinct), _JACKKNIFE_GROUPS)
    shuffled = np.random.default_rng(0).permutation(len(distinct))[numbers]
    return 1.0 * (shuffled % groups != np.arange(-1, groups if groups > 1 else 0)[:, None])


def compute_jackknife_estimate(values: np.ndarray) -> tuple[float, float]:
    value, *left_out = values
    return float(value), float((len(left_out) - 1) * np.var(left_out)) if left_out else np.inf


def average_estimates(scores: list[dict[str, np.ndarray]]) -> dict[str, tuple[float, float]]:
    """Each metric's mean and variance over several models' jackknives. They share their test
    records, so the mean variance bounds that of the mean."""
    return {
        metric: tuple(np.mean([compute_jackknife_estimate(x[metric]) for x in scores], 0).tolist())
        for metric in scores[0]
    }


def jackknife_degrees(units: int) -> int:
    return min(units, _JACKKNIFE_GROUPS) - 1
