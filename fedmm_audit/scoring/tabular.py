"""Comparing table rows cell by cell, as TabLeak does (Vero et al., 2023).

A cell is a category's index or a standardized number. A missing number is infinite.
"""

import warnings
from collections.abc import Iterator

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.optimize import linear_sum_assignment

from fedmm_audit.data.records import Modality, TabularColumn

TOLERANCE = 0.319
"""In standard deviations of the auxiliary rows."""
METRICS = ("cell_accuracy", "row_match")

_MIN_NEAR_COPY_DECOYS = 20
_MAX_NEAR_COPY_DECOYS = 200
_ROUNDING_ERROR = 1e-9


def decode_cells(modality: Modality, values: np.ndarray) -> np.ndarray:
    """As (rows, columns). A guess need not be one-hot: its largest feature is its category."""
    cells = np.empty((len(values), len(modality.columns)))
    for index, (column, span) in enumerate(modality.column_slices):
        features = values[:, span]
        if column.kind == "category":
            cells[:, index] = features.argmax(1)
        else:
            is_missing = column.has_missing & (features[:, -1] > 0.5)
            cells[:, index] = np.where(is_missing, np.inf, features[:, 0])
    return cells


def _compute_errors(column: TabularColumn, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Absolute differences. Other categories differ by 1, as do a number and a missing cell."""
    if column.kind == "category":
        return (left != right).astype(float)
    with np.errstate(invalid="ignore"):
        return np.where(left == right, 0, np.nan_to_num(np.abs(left - right), nan=1, posinf=1))


def _iter_pairwise_errors(
    modality: Modality, records: np.ndarray, guesses: np.ndarray
) -> Iterator[np.ndarray]:
    """For each column, (records, guesses)."""
    cells = (decode_cells(modality, values).T for values in (records, guesses))
    for column, left, right in zip(modality.columns, *cells, strict=True):
        yield _compute_errors(column, left[:, None], right)


def compute_cell_shares(modality: Modality, records: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """The share of cells that match, as (records, guesses)."""
    matches = (errors <= TOLERANCE for errors in _iter_pairwise_errors(modality, records, guesses))
    return sum(matches, np.zeros(1)) / len(modality.columns)


def match_cells(
    modality: Modality, records: np.ndarray, guesses: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The records and guesses of the best assignment, and its matches as (pairs, columns)."""
    shares = compute_cell_shares(modality, records, guesses)
    rows, chosen = linear_sum_assignment(shares, maximize=True)
    cells = (decode_cells(modality, values).T for values in (records[rows], guesses[chosen]))
    errors = [_compute_errors(*item) for item in zip(modality.columns, *cells, strict=True)]
    return rows, chosen, np.column_stack(errors) <= TOLERANCE


def score_rows(metric: str, modality: Modality, records: np.ndarray, guesses: np.ndarray) -> float:
    """Each metric has its own assignment, since that of cells may split a fully matching pair."""
    shares = compute_cell_shares(modality, records, guesses)
    scores = shares == 1 if metric == "row_match" else shares
    return float(scores[linear_sum_assignment(scores, maximize=True)].mean())


def is_near_copy(
    modality: Modality, lineup: np.ndarray, guesses: np.ndarray, decibels: float
) -> bool:
    """Whether a guess is nearer to `lineup[0]`, by `decibels`, than any two rows of the lineup are
    to each other. Among few possible rows, even an exact match may be chance."""

    def compute_distances(records: np.ndarray, others: np.ndarray) -> np.ndarray:
        return sum(map(np.square, _iter_pairwise_errors(modality, records, others)), np.zeros(1))

    if len(lineup) <= _MIN_NEAR_COPY_DECOYS:
        return False
    error = compute_distances(lineup[:1], guesses).min() + _ROUNDING_ERROR
    threshold = error * 10 ** (decibels / 10)
    if compute_distances(lineup[:1], lineup[1:]).min() <= threshold:
        return False
    decoys = lineup[1 : 1 + _MAX_NEAR_COPY_DECOYS]
    return bool(
        compute_distances(decoys, decoys)[np.triu_indices(len(decoys), 1)].min() > threshold
    )


def build_baseline_candidates(modality: Modality, aux: np.ndarray, count: int) -> list[np.ndarray]:
    """Sets of `count` rows: the mode of each column, the modes within clusters, and a sample."""
    mode = _compute_mode_row(modality, aux)
    candidates = [np.tile(mode, (count, 1)), np.resize(aux, (count, aux.shape[1]))]
    if 1 < count <= len(aux):
        with warnings.catch_warnings(action="ignore"):  # An empty cluster gets the overall mode.
            _, clusters = kmeans2(aux, count, minit="points", seed=0)
        members = (aux[clusters == index] for index in range(count))
        candidates.append(
            np.array([_compute_mode_row(modality, m) if len(m) else mode for m in members])
        )
    return candidates


def _compute_mode_row(modality: Modality, values: np.ndarray) -> np.ndarray:
    """The row that matches the most cells of `values`."""
    row = np.zeros(values.shape[1], values.dtype)
    all_cells = decode_cells(modality, values).T
    for (column, span), cells in zip(modality.column_slices, all_cells, strict=True):
        if column.kind == "category":
            row[span][np.bincount(cells.astype(int)).argmax()] = 1
            continue
        numbers = np.sort(cells)
        ends = np.searchsorted(numbers, numbers + 2 * TOLERANCE, side="right")
        start = (ends - np.arange(len(numbers))).argmax()
        if np.isinf(numbers[start]):
            row[span][-1] = 1
        else:
            row[span][0] = (numbers[start] + numbers[ends[start] - 1]) / 2
    return row
