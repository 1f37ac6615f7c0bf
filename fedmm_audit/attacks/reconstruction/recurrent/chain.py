"""Continuous inputs of a GRU, one step after another.

A known state leaves one input whose row is in the span, and that input gives the next state. On
its own this chain multiplies its error at every step. So it runs as a Kalman filter, in which the
equations that the input does not need correct the state.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.optimize import nnls

from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru
from fedmm_audit.attacks.reconstruction.recurrent.mixtures import Mixtures

_MAX_LOSS = 1e-3
_ROOM = 100.0
"""The doubt about what unmixing found, which is less exact than a step."""
_SURELY_POSITIVE = 2.0
"""In deviations."""


@dataclass(frozen=True)
class _Step:
    inputs: np.ndarray
    miss: float
    """How far its row lies outside the span, for each spare equation."""
    state: np.ndarray
    doubt: np.ndarray
    """A square root of that next state's covariance, in units of the span's noise."""


def is_determined(gru: Gru, after_relu: bool) -> bool:
    """Whether the span leaves a step more equations than it has unknowns."""
    equations = gru.width + gru.hidden + 1 - gru.rank
    return 0 < gru.rank < 2 * gru.hidden and equations > gru.width / (2 if after_relu else 1)


def recover_sequences(
    gru: Gru, record_count: int, max_steps: int
) -> tuple[list[np.ndarray], float] | None:
    """Inputs of any sign, and their matching loss. None if the gradient does not determine them."""
    if not 0 < gru.rank <= record_count * max_steps + record_count:
        return None
    # Wide inputs lie in the row space of the input weights' gradient, which leaves few unknowns.
    basis = np.linalg.svd(gru.gradient[:, : gru.width], full_matrices=False)[2][: gru.rank]
    reduced = gru.project_inputs(basis)
    if not is_determined(reduced, after_relu=False):
        return None
    records = decode_sequences(reduced, record_count, max_steps, after_relu=False)
    _, matching_loss = reduced.fit_records(records)
    return (
        ([record @ basis for record in records], matching_loss)
        if matching_loss < _MAX_LOSS
        else None
    )


def decode_sequences(gru: Gru, records: int, longest: int, after_relu: bool) -> list[np.ndarray]:
    """Up to `records` sequences of inputs, with as many steps in all as the gradient's rank."""
    mixtures = Mixtures(gru, records)
    # After a ReLU the zeros tell an input from its mixtures, and no direction is left free.
    plane = mixtures.plane[: 0 if after_relu else None]

    def solve_successor(last: _Step) -> _Step:
        step = _solve_next_step(gru, last, plane, np.zeros(len(plane)), after_relu)
        if not len(plane):
            return step
        return _solve_next_step(
            gru, last, plane, plane @ mixtures.resolve_input(step.inputs, last.state), False
        )

    zero = np.zeros(gru.hidden)
    chains = [
        [_Step(candidate, 0.0, gru.step(candidate, zero), _ROOM * np.eye(gru.hidden))]
        for candidate in (mixtures.first_inputs() if len(mixtures.plane) else [])
    ] or [[solve_successor(_Step(zero, 0.0, zero, np.zeros((gru.hidden, 0))))]]
    # A record's last state starts no step, so what follows it misses the span and never wins.
    waiting = {
        index: solve_successor(chain[0]) for index, chain in enumerate(chains) if longest > 1
    }
    for _ in range(min(gru.rank, len(chains) * longest) - len(chains)):
        index = min(waiting, key=lambda candidate: waiting[candidate].miss)
        chains[index].append(waiting.pop(index))
        if len(chains[index]) < longest:
            waiting[index] = solve_successor(chains[index][-1])
    found = [np.stack([step.inputs for step in chain]) for chain in chains]
    if len(plane):
        mixtures.resolve_last_inputs(found)
    return found


def _solve_next_step(
    gru: Gru, last: _Step, plane: np.ndarray, plane_coordinates: np.ndarray, after_relu: bool
) -> _Step:
    """Solves for the input together with a correction to the state, at a cost set by the doubt.
    In `plane`, of which the span says nothing, the input stays at `place`."""
    (on_input, on_state, constant), free = gru.equations, last.doubt.shape[1]
    equations = np.column_stack((on_state @ last.doubt, on_input, on_state @ last.state + constant))
    held = np.column_stack((np.zeros((len(plane), free)), plane, -plane_coordinates)) / _ROOM
    triangle = _triangularize(np.vstack((np.eye(free, equations.shape[1]), equations, held)))
    used = np.arange(gru.width)
    if after_relu:
        # Each input that is known to be zero frees an equation.
        used = _find_positive_unknowns(triangle[free:, free:], len(constant) - gru.rank)
        triangle = _triangularize(triangle[:, [*range(free), *(free + used), -1]])
    root = solve_triangular(triangle[:-1, :-1], np.eye(len(triangle) - 1), check_finite=False)
    solution = -root @ triangle[:-1, -1]
    inputs, state = np.zeros(gru.width), last.state + last.doubt @ solution[:free]
    inputs[used] = solution[free:]
    by_input, by_state = gru.compute_jacobians(inputs, state)
    doubt = by_state @ last.doubt @ root[:free] + by_input[:, used] @ root[free:]
    miss = abs(triangle[-1, -1]) / np.sqrt(max(1, len(constant) - gru.rank - len(used)))
    return _Step(inputs, miss, gru.step(inputs, state), _triangularize(doubt.T).T)


def _find_positive_unknowns(triangle: np.ndarray, equations: int) -> np.ndarray:
    """Which unknowns of a triangular system are clearly above zero, if none is below."""
    values, miss = nnls(triangle[:, :-1], -triangle[:, -1], maxiter=30 * len(triangle))
    used = np.flatnonzero(values)
    deviations = np.linalg.norm(np.linalg.inv(_triangularize(triangle[:, used])), axis=1)
    noise = miss / np.sqrt(max(1, equations - len(used)))
    return used[values[used] > _SURELY_POSITIVE * noise * deviations]


def _triangularize(matrix: np.ndarray) -> np.ndarray:
    return qr(matrix, mode="r", check_finite=False)[0][: matrix.shape[1]]
