"""The inputs of a dense layer before a ReLU, after SPEAR (Dimitrov et al., 2024).

The gradient is `errors^T inputs`, so each record's errors lie in its column space. ReLU and dropout
zero about half of them, which makes them the sparsest vectors there.
"""

import numpy as np

from fedmm_audit.attacks.reconstruction.span import compute_energy_ratio

_ROUNDING = 1e-6
"""Singular values below this share of the largest are not told from zero."""
_STARTS = 8
"""Times the square of the rank, since each record's basin shrinks as others join."""
_RECTIFIED_STARTS = 16
_NEGATIVE_COST = 1000.0
_ZEROS_BEYOND_CHANCE = 3
_REWEIGHTINGS = 40
_ZERO = 1e-4
_INDEPENDENT = 1e-2


def unmix_inputs(
    weights: np.ndarray | None, gradient: np.ndarray, records: int
) -> tuple[np.ndarray, float] | None:
    """Up to `records` inputs, and the share of the gradient that they leave unexplained. Both
    matrices have a row for each unit, with the bias last. None if the rank is too high.
    `weights` is None if no ReLU follows the layer."""
    columns, strengths, _ = np.linalg.svd(gradient, full_matrices=False)
    rank = int((strengths > _ROUNDING * strengths[0]).sum())
    if not 0 < rank <= min(records, len(strengths) - 1):
        return None
    errors = columns[:, :rank] @ _find_sparsest(columns[:, :rank]).T
    rows = np.linalg.lstsq(errors, gradient)[0]
    inputs = rows / np.where(rows[:, -1:] == 0, 1, rows[:, -1:])
    # A mixture of records would have errors at units that it does not switch on.
    errors = errors if weights is None else errors * (weights @ inputs.T > 0)
    return inputs[:, :-1], compute_energy_ratio(gradient - errors @ rows, gradient)


def rectified_inputs(gradient: np.ndarray, records: int) -> np.ndarray:
    """Those inputs that can be told apart, if they came through a ReLU themselves. They are the
    sparsest vectors in the gradient's row space that are nowhere negative."""
    _, strengths, directions = np.linalg.svd(gradient, full_matrices=False)
    rank = int((strengths > _ROUNDING * strengths[0]).sum())
    if not 2 < rank <= min(records, len(strengths) - 1):
        return np.empty((0, gradient.shape[1] - 1))
    # A flat background repeats its entries, and would make a mixture look sparse.
    rows = _unit_rows(directions[:rank].T)
    rows = rows[np.unique(rows.round(4), axis=0, return_index=True)[1]]
    rng, starts = np.random.default_rng(0), _RECTIFIED_STARTS * rank
    candidates = rng.choice(rows, starts) + 0.1 * rng.normal(size=(starts, rank))
    candidates = _run_irls(rows, candidates, _NEGATIVE_COST)
    values = candidates @ rows.T
    sparse = (np.abs(values) < _ZERO).sum(1) > _ZEROS_BEYOND_CHANCE * rank
    inputs = (
        _select_independent(candidates[sparse & (values.min(1) > -10 * _ZERO)], rows)
        @ directions[:rank]
    )
    inputs = inputs[inputs[:, -1] > 0]
    return inputs[:, :-1] / inputs[:, -1:]


def _find_sparsest(basis: np.ndarray) -> np.ndarray:
    """Independent combinations of the columns with the most zeros."""
    rank, rows = basis.shape[1], _unit_rows(basis)
    starts = np.random.default_rng(0).normal(size=(_STARTS * rank**2, rank))
    return _select_independent(_run_irls(rows, starts), rows)


def _unit_rows(basis: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(basis, axis=1)
    used = norms > _ZERO * norms.max()
    return basis[used] / norms[used, None]


def _run_irls(rows: np.ndarray, directions: np.ndarray, negative_cost: float = 0.0) -> np.ndarray:
    """From each start, a unit vector that many rows are orthogonal to, by least squares."""
    rank, pairs = rows.shape[1], (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1)
    for softness in np.geomspace(0.3, _ZERO / 10, _REWEIGHTINGS):
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        values = directions @ rows.T
        trust = 1 / (np.square(values) + softness**2)
        if negative_cost:
            trust = np.maximum(trust, negative_cost * (values < 0) / (np.abs(values) + softness))
        normal = (trust @ pairs).reshape(-1, rank, rank) + 1e-9 * np.eye(rank)
        directions = np.linalg.solve(normal, directions[..., None])[..., 0]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _select_independent(directions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those with the most zeros first."""
    directions = directions[np.argsort(-(np.abs(directions @ rows.T) < _ZERO).sum(1), stable=True)]
    chosen, rest = [], directions.copy()
    while (novelty := np.linalg.norm(rest, axis=1)).max(initial=0) > _INDEPENDENT:
        chosen.append(best := int((novelty > _INDEPENDENT).argmax()))
        rest -= np.outer(rest @ rest[best], rest[best]) / novelty[best] ** 2
    return directions[chosen]
