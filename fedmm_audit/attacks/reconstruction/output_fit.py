"""The first convolution's input from its pooled outputs alone, by annealed maximum likelihood.

A pooled output equals one position of its window, and every other position is below it or was
dropped. The likelihood sums over both, so a dropped maximum does not bias the input.
"""

import numpy as np
from scipy.linalg import solveh_banded
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.special import softmax

from fedmm_audit.attacks.reconstruction.descent import Pooled
from fedmm_audit.attacks.reconstruction.routing import compute_log_losing

_MAX_RESTARTS, _STEPS, _MERGE_STEPS = 40, 20, 4
_START_VARIANCES = (0.01, 0.3)
"""Variances and losses are in units of a typical positive output's square."""
_CONVERGED_LOSS = 1e-6
_COOLING, _MAX_COOLING = 0.8, 0.1
_PRIOR_PRECISION, _SMOOTHNESS = 0.3, 0.5
_MIN_OUTPUT = 0.02
"""A smaller share of a typical output may be a noisy zero, so it is only an upper bound."""
_JITTER = 1.5
_NEIGHBOURHOOD = 3
"""In windows, since adjacent ones read some of the same steps."""
_RESTART_SHARE = 0.4


def fit_pooled_outputs(pooled: Pooled, start: np.ndarray) -> np.ndarray:
    """Improves `start`, which is (steps, channels). Each restart anneals some windows that miss
    their outputs, and is kept wherever it fits better."""
    fit, rng = _OutputFit(pooled), np.random.default_rng(0)
    steps_per_window = pooled.layer.window * pooled.layer.block.stride[1]
    windows = (np.arange(len(start)) // steps_per_window).clip(max=len(pooled.outputs) - 1)
    best, losses = fit.anneal(start, np.full(len(pooled.outputs), _START_VARIANCES[0]))
    for _ in range(_MAX_RESTARTS):
        if losses.max() < _CONVERGED_LOSS:
            break
        is_reset = (losses > _CONVERGED_LOSS) & (rng.random(len(losses)) < _RESTART_SHARE)
        is_reset = maximum_filter1d(is_reset, _NEIGHBOURHOOD)
        variance = np.exp(rng.uniform(*np.log(_START_VARIANCES)))
        noise = _JITTER * rng.random() * fit.input_scale * rng.normal(size=best.shape)
        inputs, new_losses = fit.anneal(
            best + noise * is_reset[windows, None], np.where(is_reset, variance, losses)
        )
        is_better = uniform_filter1d(new_losses - losses, _NEIGHBOURHOOD) < 0
        merged = np.where(is_better[windows, None], inputs, best)
        merged, merged_losses = fit.anneal(
            merged, np.where(is_better, new_losses, losses), _MERGE_STEPS
        )
        if merged_losses.sum() < losses.sum():
            best, losses = merged, merged_losses
    return best


class _OutputFit:
    """Gauss-Newton steps on the padded input, flattened so that the system is banded."""

    def __init__(self, pooled: Pooled) -> None:
        layer = self.layer = pooled.layer
        self.live = pooled.live
        self.is_active = pooled.outputs[:, None] > _MIN_OUTPUT * pooled.size
        self.targets = pooled.outputs[:, None]
        # Dropout after pooling explains only a zero output.
        may_drop = ~self.is_active | layer.block.drops_before_pooling
        self.dropout = layer.block.dropout * may_drop
        self.weights = layer.weights[:, :-1]
        squared_norms = np.square(self.weights).sum(1) + 1e-30
        self.input_scale = pooled.size / np.sqrt(squared_norms.mean())
        self.output_scales = self.input_scale**2 * squared_norms

        self.channel_count = channels = self.weights.shape[1] // layer.kernel
        length, self.inner, taps = layer.locate_inputs(len(self.live))
        indices = np.arange(length * channels).reshape(length, channels)
        self.columns = np.hstack([indices[tap] for tap in taps])
        rows, columns = np.tril_indices(self.weights.shape[1])
        self.products = self.weights[:, rows] * self.weights[:, columns]
        rows, columns = self.columns[:, rows], self.columns[:, columns]
        self.band_indices = ((rows - columns) * indices.size + columns).ravel()

        is_free = np.pad(self.live, (self.inner.start, length - self.inner.stop)).repeat(channels)
        links = _SMOOTHNESS * (is_free[:-channels] & is_free[channels:])
        prior = np.zeros((max(layer.block.extent, 2) * channels, indices.size))
        prior[0] = np.where(is_free, _PRIOR_PRECISION, 1e20)
        prior[0] += np.pad(links, (0, channels)) + np.pad(links, (channels, 0))
        prior[channels, :-channels] = -links
        self.prior = prior / self.input_scale**2

    def anneal(
        self, inputs: np.ndarray, variances: np.ndarray, steps: int = _STEPS
    ) -> tuple[np.ndarray, np.ndarray]:
        """The input and each window's loss, from the windows' initial `variances`."""
        for _ in range(steps):
            inputs, losses = self._take_step(inputs, variances.clip(min=1e-8))
            variances = np.clip(2 * losses, _MAX_COOLING * variances, _COOLING * variances)
        return inputs, losses

    def _take_step(
        self, inputs: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next input, and each window's loss before the step."""
        layer = self.layer
        unbiased = layer.split_windows(layer.extract_patches(inputs)[:, :-1] @ self.weights.T)
        deviations = np.sqrt(variances[:, None, None] * self.output_scales)
        scores = (unbiased + layer.weights[:, -1] - self.targets) / deviations
        logits = -(scores**2) / 2 - compute_log_losing(scores, self.dropout)
        routing = softmax(logits, 1) * self.is_active
        # The slope of the negative log probability of losing the window.
        hazards = (1 - self.dropout) * np.exp(logits) / np.sqrt(2 * np.pi)
        slopes = (routing * scores + (1 - routing) * hazards) / deviations
        curvatures = routing + (1 - routing) * (hazards * (hazards - scores)).clip(0, 1)
        curvatures = curvatures / deviations**2

        normal = np.concatenate(curvatures) @ self.products
        normal = np.bincount(self.band_indices, normal.ravel(), self.prior.size)
        right = np.concatenate(curvatures * unbiased - slopes) @ self.weights
        right = np.bincount(self.columns.ravel(), right.ravel(), self.prior.shape[1])
        solved = solveh_banded(self.prior + normal.reshape(self.prior.shape), right, lower=True)
        counts = self.is_active.sum((1, 2)).clip(min=1)
        losses = variances * (routing * scores**2).sum((1, 2)) / counts
        return solved.reshape(-1, self.channel_count)[self.inner] * self.live[:, None], losses
