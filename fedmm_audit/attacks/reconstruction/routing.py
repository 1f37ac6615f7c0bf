"""A hidden convolution's input and its max pooling's routing, by mean-field inference.

The routing says which position of each window received a filter's error. Given it, the gradient
is linear in the input. Each least-squares step is weighted by the current residual, so windows
with small errors are resolved after those with large ones. A GRU's last state needs that: its
errors decay by orders of magnitude along the sequence.
"""

import numpy as np
from scipy.special import log_ndtr, softmax

from fedmm_audit.attacks.reconstruction.descent import LIKELY, SURE, Pooled
from fedmm_audit.attacks.reconstruction.window_order import find_permutations

_MAX_SWEEPS, _REORDER_INTERVAL, _RESET_INTERVAL = 300, 4, 20
_FINAL_SWEEPS = 5
"""After convergence, they remove the prior's remaining bias."""
_CONVERGED_VARIANCE, _UNRESOLVED_VARIANCE = 1e-6, 0.03
"""Of a window's output residuals, in units of the outputs' prior variance."""
_PRIOR_PRECISION, _SMOOTHNESS = 0.5, 1.0
_COVARIANCE_FLOOR = 0.05
_SHARED_VARIANCE = 0.03
"""The weight of all filters' mean residual in each filter's variance."""
_SHIFTS, _SHIFT_MARGIN = np.array([0, -1, 1, -2, 2]), 0.8


def infer_routed_inputs(pooled: Pooled) -> np.ndarray:
    """The input, as (steps, channels), of the sweep that fits `pooled.outputs` best."""
    inference, rng = _Inference(pooled), np.random.default_rng(0)
    inference.reset_windows(np.ones(len(pooled.outputs), bool), rng)
    best_inputs, best_loss, converged_sweeps = inference.inputs, np.inf, 0
    for sweep in range(1, _MAX_SWEEPS + 1):
        inference.update_inputs()
        variances = inference.compute_output_variances()
        if variances.sum() < best_loss:
            best_inputs, best_loss = inference.inputs, variances.sum()
        converged_sweeps += variances.max() < _CONVERGED_VARIANCE
        if converged_sweeps > _FINAL_SWEEPS:
            # The layer below reads ReLU's and dropout's masks from the zeros.
            threshold = SURE * np.sqrt(variances.max() * inference.prior_variance)
            return inference.inputs * (inference.inputs > threshold)
        inference.update_routing(variances, rng)
        if sweep % _REORDER_INTERVAL == 0:
            inference.permute_windows()
            inference.shift_windows()
        if sweep % _RESET_INTERVAL == 0:
            inference.reset_windows(variances > _UNRESOLVED_VARIANCE, rng)
    return best_inputs


class _Inference:
    """Filters without an error are left out, and the others are scaled to errors of norm 1."""

    def __init__(self, pooled: Pooled) -> None:
        self.layer, self.live = pooled.layer, pooled.live
        errors = pooled.errors * pooled.above(LIKELY)
        norms = np.linalg.norm(errors, axis=0)
        used = norms > 0
        self.errors = errors[:, used] / norms[used]
        self.is_active = self.errors != 0
        self.targets = pooled.outputs[:, None, used]
        self.weights = self.layer.weights[used]
        self.gradient = self.layer.estimate[used, :-1] / norms[used, None]
        self.routing = np.zeros((len(errors), self.layer.window, used.sum()))
        """The probability of each position, as (windows, positions in one, filters)."""
        self.variances = np.ones(used.sum())
        """Of each filter's whitened gradient residual."""

        totals, by_tap = self.errors.sum(0), self._split_taps(self.gradient)
        self.mean = (totals @ by_tap.mean(1) / (totals @ totals)).clip(min=0)
        self.inputs = self.live[:, None] * self.mean
        centered = by_tap - totals[:, None, None] * self.mean
        self.prior_variance = np.square(centered).mean() + 1e-12 * np.square(by_tap).mean()
        self._fit_whitening(centered)
        self.output_scales = self.prior_variance * np.square(self.weights[:, :-1]).sum(1)

    def reset_windows(self, is_reset: np.ndarray, rng: np.random.Generator) -> None:
        """To nearly uniform routing. The noise breaks the symmetry among a window's positions."""
        self.routing[is_reset] = softmax(0.2 * rng.normal(size=self.routing[is_reset].shape), 1)

    def update_inputs(self) -> None:
        """The posterior mean under a smooth Gaussian prior, clipped at zero."""
        routed = self._route_errors()
        weighted = routed / self.variances
        length, inner, taps = self.layer.locate_inputs(len(self.live))
        differences = np.diff(np.eye(length), axis=0)
        normal = _PRIOR_PRECISION * np.eye(length) + _SMOOTHNESS * differences.T @ differences
        right = np.tile(_PRIOR_PRECISION * self.mean, (length, 1))
        gram, by_tap = weighted @ routed.T, self._split_taps(weighted @ self.gradient)
        for index, tap in enumerate(taps):
            normal[tap, tap] += gram
            right[tap] += by_tap[:, index]
        steps = inner.start + np.flatnonzero(self.live)
        self.inputs = np.zeros_like(self.inputs)
        solved = np.linalg.solve(normal[np.ix_(steps, steps)], right[steps])
        self.inputs[self.live] = solved.clip(min=0)
        self.patches = self.layer.extract_patches(self.inputs)
        self.outputs = self.patches @ self.weights.T

    def compute_output_variances(self) -> np.ndarray:
        """For each window. The input is not fitted to the outputs, so they validate it."""
        deviations = self.layer.split_windows(self.outputs) - self.targets
        return self._average_filters((self.routing * deviations**2).sum(1)) + 1e-12

    def update_routing(self, output_variances: np.ndarray, rng: np.random.Generator) -> None:
        """One window after another, each given the outputs and the others' residual."""
        window, routed = self.layer.window, self._route_errors()
        residuals = self.gradient - routed.T @ self.patches[:, :-1]
        self._fit_whitening(self._split_taps(residuals / np.sqrt(self.variances)[:, None]))
        patches, residuals = self._whiten(self.patches[:, :-1]), self._whiten(residuals)
        variances = np.square(residuals).mean(1)
        self.variances = variances + _SHARED_VARIANCE * variances.mean() + 1e-14
        gram, correlations = patches @ patches.T, patches @ residuals.T
        logits = self._compute_output_logits(output_variances)
        for index in rng.permutation(len(logits)):
            rows, errors = slice(index * window, (index + 1) * window), self.errors[index]
            block = gram[rows, rows]
            gains = (
                correlations[rows] + block @ routed[rows] - errors * block.diagonal()[:, None] / 2
            )
            self.routing[index] = softmax(logits[index] + gains * errors / self.variances, 0)
            correlations -= gram[:, rows] @ (self.routing[index] * errors - routed[rows])

    def permute_windows(self) -> None:
        """Escapes minima that group a window's filters correctly, but in the wrong order."""
        routed, patches = self._route_errors(), self.patches[:, :-1]
        weighted = routed / self.variances
        covariance = np.linalg.inv(weighted @ routed.T + np.eye(len(routed)))
        independent = patches + covariance @ weighted @ (self.gradient - routed.T @ patches)
        order = find_permutations(
            self.layer.block, self._split_taps(self._whiten(independent)), covariance.diagonal()
        )
        self.routing = np.take_along_axis(self.routing, order[..., None], 1)

    def shift_windows(self) -> None:
        """Escapes minima in which a range of the input is correct, but offset by a few steps."""
        rows = (np.arange(len(self.outputs)) + _SHIFTS[:, None]).clip(0, len(self.outputs) - 1)
        deviations = self.outputs[rows].reshape(-1, *self.routing.shape) - self.targets
        scores = -np.abs(deviations) if self.layer.block.drops_before_pooling else deviations
        losses = self._average_filters(scores.max(2) ** 2)
        losses[0] *= _SHIFT_MARGIN
        best = losses.argmin(0)
        windows = np.flatnonzero(best)
        winners = scores[best[windows], windows].argmax(1, keepdims=True)
        self.routing[windows] = winners == np.arange(self.layer.window)[:, None]

    def _compute_output_logits(self, variances: np.ndarray) -> np.ndarray:
        """The winner equals the target, and every other position is below it or was dropped."""
        block, outputs = self.layer.block, self.layer.split_windows(self.outputs)
        scores = (outputs - self.targets) / np.sqrt(variances[:, None, None] * self.output_scales)
        dropout = block.dropout if block.drops_before_pooling else 0.0
        return -(scores**2) / 2 - compute_log_losing(scores, dropout)

    def _average_filters(self, squares: np.ndarray) -> np.ndarray:
        counts = self.is_active.sum(1).clip(min=1)
        return (squares * self.is_active / self.output_scales).sum(-1) / counts

    def _fit_whitening(self, samples: np.ndarray) -> None:
        """For channels that are correlated like `samples`, with the prior's total variance."""
        samples = samples.reshape(-1, samples.shape[-1])
        covariance = samples.T @ samples / (np.square(samples).sum(0).mean() + 1e-300)
        covariance += _COVARIANCE_FLOOR * np.eye(len(covariance))
        self.whitening = np.linalg.inv(np.linalg.cholesky(self.prior_variance * covariance)).T

    def _whiten(self, rows: np.ndarray) -> np.ndarray:
        return (rows.reshape(-1, len(self.whitening)) @ self.whitening).reshape(rows.shape)

    def _split_taps(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self.layer.kernel, -1)

    def _route_errors(self) -> np.ndarray:
        return (self.routing * self.errors[:, None]).reshape(-1, self.errors.shape[1])


def compute_log_losing(scores: np.ndarray, dropout: np.ndarray | float) -> np.ndarray:
    """The log probability that a position was dropped at the rate `dropout`, or lies below its
    window's output. `scores` is its estimated excess over that output, in deviations."""
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log(dropout), np.log1p(-dropout) + log_ndtr(-scores))
