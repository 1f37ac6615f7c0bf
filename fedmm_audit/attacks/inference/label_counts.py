"""What FedGen's label counts add to other evidence: how many of a client's candidates with each
label are members."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from fedmm_audit.protocols import LabelCounts

_SLOPE = 2.0
"""A score's log odds for each unit, as if members scored two deviations above the others."""
_MOST_LOG_ODDS = 40.0
_LEAST_VARIANCE = 1e-6


def with_label_counts(
    scores: np.ndarray,
    stated: Mapping[int, LabelCounts],
    holdings: Sequence[np.ndarray],
    labels: np.ndarray,
    candidates: np.ndarray,
) -> np.ndarray:
    """Shifts the scores of each client's candidates with one label, until they imply as many
    members as the client stated, give or take its noise. Its other records are surely in."""
    doubtful = np.isin(np.arange(len(scores)), candidates)
    asked = [scores[rows[doubtful[rows]]] for rows in (holdings[client] for client in stated)]
    middle, result = np.median(np.concatenate(asked)), scores.copy()
    for client, label_counts in stated.items():
        rows = holdings[client]
        counts, deviation = label_counts.in_records(round(len(rows) - doubtful[rows].sum() / 2))
        # Shares of subjects or of a client give records only roughly.
        variance = deviation**2 + (_LEAST_VARIANCE if label_counts.unit == "record" else len(rows))
        for label in np.unique(labels[rows]):
            label_rows = rows[labels[rows] == label]
            group = label_rows[doubtful[label_rows]]
            members = counts[label] - (~doubtful[label_rows]).sum()
            result[group] += (
                _solve_shift(_SLOPE * (scores[group] - middle), members, variance) / _SLOPE
            )
    return result


def _solve_shift(log_odds: np.ndarray, members: float, variance: float) -> float:
    def compute_excess(shift: float) -> float:
        return expit(log_odds + shift).sum() + variance * shift - members

    if compute_excess(-_MOST_LOG_ODDS) * compute_excess(_MOST_LOG_ODDS) >= 0:
        return -np.sign(compute_excess(0)) * _MOST_LOG_ODDS
    return brentq(compute_excess, -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
