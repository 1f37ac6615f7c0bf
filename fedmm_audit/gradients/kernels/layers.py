"""The kernel interface, and the kernels of dense layers, embeddings and activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmm_audit.gradients.kernels.accumulators import GradientAccumulator
from fedmm_audit.gradients.kernels.compilation import Backward, kernel
from fedmm_audit.gradients.kernels.packing import Packing
from fedmm_audit.tracing.specs import AffineSpec


@dataclass(frozen=True)
class Tape:
    """What one pass of one model runs with."""

    weights: dict[str, np.ndarray]
    accumulator: GradientAccumulator
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    """By site, which units dropout keeps, with a first axis of records. Empty in evaluation."""

    def get_affine(self, affine: AffineSpec) -> tuple[np.ndarray, np.ndarray]:
        weight = self.weights[affine.weight]
        bias = self.weights[affine.bias] if affine.bias else np.zeros(len(weight), np.float32)
        return weight, bias

    def add_affine_gradients(
        self, affine: AffineSpec, outputs: np.ndarray, inputs: np.ndarray, packing: Packing
    ) -> None:
        """`outputs` is the gradient of the layer's outputs, and must not change afterwards."""
        self.accumulator.add_weight(affine.weight, outputs, inputs, packing)
        if affine.bias:
            self.accumulator.add_bias(affine.bias, outputs, packing)


Result = tuple[np.ndarray, Packing, Backward]
Kernel = Callable[[Tape, np.ndarray, Packing], Result]
"""Maps packed rows to packed rows."""


def run_kernels(
    kernels: Sequence[Kernel], tape: Tape, rows: np.ndarray, packing: Packing
) -> Result:
    passes = []
    for run_kernel in kernels:
        rows, packing, backward = run_kernel(tape, rows, packing)
        passes.append(backward)

    def run_backward(grad: np.ndarray) -> np.ndarray:
        for backward in reversed(passes):
            if grad is not NO_GRADIENT:
                grad = backward(grad)
        return grad

    return rows, packing, run_backward


NO_GRADIENT = np.empty(0, np.float32)
"""What the backward pass of a first layer returns, since records need no gradient."""


def apply_linear(
    affine: AffineSpec, is_first: bool, tape: Tape, inputs: np.ndarray, packing: Packing
) -> Result:
    weight, bias = tape.get_affine(affine)
    outputs = np.dot(inputs, weight.T)
    outputs += bias

    def run_backward(grad: np.ndarray) -> np.ndarray:
        tape.add_affine_gradients(affine, grad, inputs, packing)
        return NO_GRADIENT if is_first else np.dot(grad, weight)

    return outputs, packing, run_backward


def apply_embedding(
    table: str, padding_index: int | None, tape: Tape, tokens: np.ndarray, packing: Packing
) -> Result:
    def run_backward(grad: np.ndarray) -> np.ndarray:
        if padding_index is not None:
            grad[tokens == padding_index] = 0
        tape.accumulator.add_table(table, grad, tokens, packing)
        return NO_GRADIENT

    return tape.weights[table][tokens], packing, run_backward


def apply_relu(tape: Tape, inputs: np.ndarray, packing: Packing) -> Result:
    outputs = _mask_by_sign(inputs, inputs)
    return outputs, packing, lambda grad: _mask_by_sign(grad, outputs)


def apply_tanh(tape: Tape, inputs: np.ndarray, packing: Packing) -> Result:
    outputs = np.tanh(inputs)
    return outputs, packing, lambda grad: _differentiate_tanh(grad, outputs)


def apply_dropout(
    site: str, rate: float, tape: Tape, inputs: np.ndarray, packing: Packing
) -> Result:
    if site not in tape.kept:
        return inputs, packing, lambda grad: grad
    kept = np.ascontiguousarray(tape.kept[site].reshape(len(packing.lengths), -1))
    bounds, scale = packing.bounds * inputs.shape[1], np.float32(1 / (1 - rate))
    if packing.lengths.max() * inputs.shape[1] > kept.shape[1]:
        raise ValueError(f"the mask of {site} is smaller than its input")

    def apply_mask(values: np.ndarray) -> np.ndarray:
        return _scale_kept(values.reshape(-1), kept, bounds, scale).reshape(values.shape)

    return apply_mask(inputs), packing, apply_mask


@kernel
def _scale_kept(
    values: np.ndarray, kept: np.ndarray, bounds: np.ndarray, scale: np.float32
) -> np.ndarray:
    scaled = np.empty(len(values), np.float32)
    for record in range(len(kept)):
        first = np.uintp(bounds[record])
        for i in range(np.uintp(bounds[record + 1] - bounds[record])):
            scaled[first + i] = values[first + i] * (scale * np.float32(kept[record, i]))
    return scaled


@kernel
def _mask_by_sign(values: np.ndarray, signs: np.ndarray) -> np.ndarray:
    masked = np.empty(values.shape, np.float32)
    for row in range(len(values)):
        for i in range(values.shape[1]):
            # A product, so that NaN stays NaN.
            masked[row, i] = values[row, i] * np.float32(signs[row, i] > 0)
    return masked


@kernel
def _differentiate_tanh(grad: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    for row in range(len(grad)):
        for i in range(grad.shape[1]):
            grad[row, i] *= np.float32(1) - outputs[row, i] * outputs[row, i]
    return grad
