"""The span attack: a convolution's input, dropout included, from its gradient alone.

The gradient is `errors^T patches`. With fewer positions than output channels, every patch lies in
its row space. Patches overlap, so that makes one banded linear system for the whole input.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from fedmm_audit.tracing.specs import ConvBlockSpec

_COMPLETION_STEPS = 60
_INVERSE_ITERATIONS = 3
_POLISHING_STEPS = 500
_PROJECTED_STEPS = 30
_ROUNDING = 1e-8


@dataclass(frozen=True)
class Filters:
    """A 1-D convolution and bounds on its gradient. Each is a row for each output channel, in
    (step, channel) order with the bias last."""

    weights: np.ndarray
    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    block: ConvBlockSpec
    positions: int = 0
    """How many of the convolution's outputs are pooled."""

    @property
    def kernel(self) -> int:
        return self.block.kernel[1]

    @property
    def window(self) -> int:
        return self.block.window[1]

    def with_output_steps(self, pooled_steps: int) -> Filters:
        return replace(self, positions=pooled_steps * self.window)

    def locate_inputs(self, steps: int) -> tuple[int, slice, list[slice]]:
        """The length of the padded input, the range of the `steps` inputs in it, and the steps
        that each tap of a filter reads."""
        block = self.block
        left, reach = block.padding_before[1], (self.positions - 1) * block.stride[1] + 1
        offsets = range(0, block.extent, block.dilation[1])
        taps = [slice(offset, offset + reach, block.stride[1]) for offset in offsets]
        return max(left + steps, taps[-1].stop), slice(left, left + steps), taps

    def extract_patches(self, inputs: np.ndarray) -> np.ndarray:
        """A row for each position that is pooled, with a 1 for the bias."""
        length, inner, taps = self.locate_inputs(len(inputs))
        padded = np.zeros((length, inputs.shape[1]))
        padded[inner] = inputs
        return np.column_stack((*(padded[tap] for tap in taps), np.ones(self.positions)))

    def split_windows(self, rows: np.ndarray) -> np.ndarray:
        """From a row for each position to (pooled steps, window, columns)."""
        return rows.reshape(-1, self.window, rows.shape[-1])

    def backward(self, errors: np.ndarray, steps: int) -> np.ndarray:
        """The gradient of the input, from that of the output."""
        return self._scatter_errors(errors, steps).T @ self._by_offset(self.weights)

    def inputs_for(self, errors: np.ndarray, gradient: np.ndarray, live: np.ndarray) -> np.ndarray:
        """The input that comes nearest to giving this gradient under these errors. It is zero
        at steps that are not `live`."""
        system = self._scatter_errors(errors, len(live)) * live
        return least_squares(system.T @ system, system.T @ self._by_offset(gradient), 1e-9)

    def positive_inputs_for(
        self, errors: np.ndarray, gradient: np.ndarray, start: np.ndarray, ridge: float
    ) -> np.ndarray:
        """Like `inputs_for` but never negative, by accelerated projected steps from `start`."""
        system = self._scatter_errors(errors, len(start))
        normal = system.T @ system + ridge * np.eye(len(start))
        right, rates = system.T @ self._by_offset(gradient), 1 / np.abs(normal).sum(1)[:, None]
        inputs = previous = start
        for step in range(_PROJECTED_STEPS):
            ahead = inputs + step / (step + 3) * (inputs - previous)
            previous, inputs = inputs, (ahead - rates * (normal @ ahead - right)).clip(min=0)
        return inputs

    def project_gradient(
        self, inputs: np.ndarray, errors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient within the bounds that is nearest the predicted one, and what it adds."""
        predicted = errors.T @ self.extract_patches(inputs)
        allowed = predicted.clip(self.low, self.high)
        return allowed, allowed - predicted

    def _by_offset(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, :-1].reshape(len(rows) * self.kernel, -1)

    def _scatter_errors(self, errors: np.ndarray, steps: int) -> np.ndarray:
        """For each output channel and offset, the errors at the input steps that they read."""
        length, inner, taps = self.locate_inputs(steps)
        scattered = np.zeros((errors.shape[1], self.kernel, length))
        for offset, tap in enumerate(taps):
            scattered[:, offset, tap] = errors.T
        return scattered[..., inner].reshape(-1, steps)


def least_squares(normal: np.ndarray, right: np.ndarray, ridge: float) -> np.ndarray:
    """The ridge follows each unknown's own scale, as records' errors differ by many orders."""
    sizes = normal.diagonal(axis1=-2, axis2=-1)
    sizes = sizes + 1e-6 * sizes.mean(-1, keepdims=True)
    return np.linalg.solve(
        normal + (ridge * sizes + 1e-300)[..., None] * np.eye(len(sizes.T)), right
    )


def compute_energy_ratio(part: np.ndarray, whole: np.ndarray) -> float:
    """By sums of squares."""
    return float(np.square(part).sum() / (np.square(whole).sum() + 1e-200))


def apparent_rank(gradient: np.ndarray) -> int:
    """Where the singular values fall most steeply, ignoring those lost in rounding."""
    strengths = np.linalg.svd(gradient, compute_uv=False)
    strengths = strengths.clip(min=_ROUNDING * strengths[0])
    return 2 + int(np.argmax(strengths[1:-1] / strengths[2:]))


def supports_span_attack(block: ConvBlockSpec) -> bool:
    """Patches must overlap and be contiguous, and only a bias gives the input's scale."""
    return bool(block.affine.bias) and block.dilation[1] == 1 and block.stride[1] < block.extent


def solve_layer(layer: Filters, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The layer's input, which came through a ReLU, and its output's gradient."""
    gradient = _complete_low_rank(layer, layer.positions)
    inputs = _input_in_span(gradient[:, :-1], layer, steps)
    previous = inputs
    # Under noise or pruning the span is only near the truth, so fit the gradient itself.
    for step in range(_POLISHING_STEPS):
        ahead = (inputs + step / (step + 3) * (inputs - previous)).clip(min=0)
        rows = layer.extract_patches(ahead)[:, :-1]
        errors = least_squares(rows @ rows.T, rows @ gradient[:, :-1].T, 1e-10)
        gradient, _ = layer.project_gradient(ahead, errors)
        previous, inputs = inputs, layer.inputs_for(errors, gradient, np.ones(steps, bool))
        if np.abs(inputs - previous).max() < 1e-5 * inputs.max():
            break
    return rescale_by_bias(layer, inputs, errors)


def rescale_by_bias(
    layer: Filters, inputs: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Only the bias tells large inputs from large errors."""
    bias = errors.sum(0) * (layer.estimate[:, -1] != 0)
    scale = abs(bias @ layer.estimate[:, -1] / (bias @ bias + 1e-300)) or 1.0
    return inputs / scale, errors * scale


def _complete_low_rank(layer: Filters, rank: int) -> np.ndarray:
    """A matrix within the bounds that is near the given rank, which restores pruned entries."""
    matrix = previous = layer.estimate
    if (layer.high - layer.low).max() <= 1e-4 * np.abs(matrix).max():
        return matrix
    basis = np.linalg.svd(matrix, full_matrices=False)[0][:, :rank]
    for step in range(_COMPLETION_STEPS):
        ahead = matrix + step / (step + 3) * (matrix - previous)
        basis = np.linalg.qr(ahead @ (ahead.T @ basis))[0]
        previous, matrix = matrix, (basis @ (basis.T @ ahead)).clip(layer.low, layer.high)
    return matrix


def _input_in_span(gradient: np.ndarray, layer: Filters, steps: int) -> np.ndarray:
    """Up to its scale, the input whose patches lie nearest the gradient's row space."""
    width = gradient.shape[1]
    channels, (length, inner, taps) = width // layer.kernel, layer.locate_inputs(steps)
    basis = np.linalg.svd(gradient, full_matrices=False)[2][: layer.positions]
    outside = np.eye(width) - basis.T @ basis
    band = np.array([np.pad(outside.diagonal(-offset), (0, offset)) for offset in range(width)])
    normal = np.zeros((width, length * channels))
    for start in range(length)[taps[0]]:
        normal[:, start * channels :][:, :width] += band
    normal = normal[:, inner.start * channels : inner.stop * channels]
    normal[0] += 1e-9
    factor, inputs = cholesky_banded(normal, lower=True), np.ones(steps * channels)
    for _ in range(_INVERSE_ITERATIONS):
        inputs = cho_solve_banded((factor, True), inputs)
        inputs /= np.abs(inputs).max()
    return inputs.reshape(steps, channels)
