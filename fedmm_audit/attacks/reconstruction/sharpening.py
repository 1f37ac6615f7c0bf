"""Improving a convolution's input that the span attack found under noise or pruning.

The span attack leaves the errors free. In truth most are zero, because only a positive
output that wins its window has one, and a rough input already tells which those are likely to be.
"""

import numpy as np
from scipy.special import ndtr

from fedmm_audit.attacks.reconstruction.span import Filters, least_squares, rescale_by_bias

_ROUNDS = 60
_COMPLETIONS = 3
_CAUTION = 3.0
"""The residual understates the noise by about this factor, since the fit has absorbed some."""


def refine_inputs(layer: Filters, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The input and the output's gradient, by expectation-maximization from a rough input."""
    gradient, inputs = layer.estimate, inputs.clip(min=0)
    rows = layer.extract_patches(inputs)[:, :-1]
    errors = least_squares(rows @ rows.T, rows @ gradient[:, :-1].T, 0.1)
    noise = np.square(gradient[:, :-1] - errors.T @ rows).mean(1) + 1e-100
    sizes = np.ones_like(errors) * 4 * np.square(gradient).sum(1) / (np.square(rows).sum() + 1e-100)
    power = np.square(inputs).mean() + 1e-100
    for done in np.arange(_ROUNDS) / _ROUNDS:
        rows = layer.extract_patches(inputs)[:, :-1]
        probabilities = _compute_win_probabilities(
            layer.split_windows(layer.extract_patches(inputs) @ layer.weights.T), 0.55 - 0.5 * done
        )
        prior = probabilities * (sizes + 1e-4 * sizes.mean()) + 1e-100
        ridges = _CAUTION * noise / prior + 1e-12 * power
        inverses = np.linalg.inv(rows @ rows.T + ridges.T[..., None] * np.eye(len(rows)))
        for _ in range(_COMPLETIONS):
            errors = (inverses @ (gradient[:, :-1] @ rows.T)[..., None])[..., 0].T
            gradient, unexplained = layer.project_gradient(inputs, errors)
        noise = np.square(unexplained[:, :-1]).mean(1)
        noise += 0.3 * noise.mean() + 1e-100
        sizes = _estimate_error_variances(
            errors**2 + np.einsum("cii->ic", inverses) * noise, probabilities, layer.window
        )
        trust = noise**-0.5
        weighted = errors * trust, gradient * trust[:, None]
        inputs = layer.positive_inputs_for(*weighted, inputs, _CAUTION / power)
        # The ridge shrinks the input, and the errors would grow without end to make up for it.
        shrunk = np.square(inputs).mean() / power + 1e-12
        inputs, errors, sizes = inputs / shrunk**0.5, errors * shrunk**0.5, sizes * shrunk
    return rescale_by_bias(layer, inputs, errors)


def _compute_win_probabilities(outputs: np.ndarray, doubt: float) -> np.ndarray:
    """That each output is positive and wins its window. `outputs` is split into windows."""
    outputs = outputs / (doubt * outputs.std() + 1e-100)
    # Comparing an output with itself contributes a factor of one half.
    wins = 2 * ndtr(outputs[:, :, None] - outputs[:, None]).prod(2)
    return np.concatenate(wins * ndtr(outputs)) + 1e-3


def _estimate_error_variances(
    squares: np.ndarray, probabilities: np.ndarray, window: int
) -> np.ndarray:
    """The variance of a nonzero error, as a factor for its window and one for its filter."""
    by_filter = squares.sum(0) / probabilities.sum(0) + 1e-100
    by_step = (squares / by_filter).sum(1) / probabilities.sum(1)
    return np.outer(by_step.reshape(-1, window).mean(1).repeat(window), by_filter)
