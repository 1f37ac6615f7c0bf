"""Adam on a convolution's input, on which of its outputs passed, and on which won their windows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit import devices
from fedmm_audit.attacks.reconstruction.optimizers import Adam
from fedmm_audit.attacks.reconstruction.span import Filters
from fedmm_audit.products import multiply_matrices

POSSIBLE, LIKELY, SURE = 0.05, 2.0, 5.0
"""How many deviations an output lies above zero."""
_STEPS = 400
_TIED_SHARE = 0.6
"""Of the descent, in which winners follow the outputs. Later, near ties follow the gradient."""
_MIRRORED_SHARE = 0.4
"""The last part of the descent, which allows for dropout before pooling."""
_WHITENING_FLOOR = 0.3
_ZERO_WEIGHT = 0.002
"""A zero output may have been dropped, so it says less than a positive one."""


@dataclass(frozen=True)
class Pooled:
    """A layer's outputs after pooling and ReLU, zero where dropped, and their errors."""

    layer: Filters
    outputs: np.ndarray
    errors: np.ndarray
    """As if every output had been let through."""
    noise: float
    """The outputs' error, as a share of their size."""
    live: np.ndarray
    """Which steps of the input a record may have."""
    after_relu: bool
    """Whether the input is never negative."""

    @property
    def size(self) -> float:
        """Of a typical positive output."""
        squares = np.square(self.outputs.clip(min=0))
        return float(np.sqrt(2 * squares.mean())) + 1e-30

    def above(self, deviations: float) -> np.ndarray:
        return self.outputs > deviations * self.size * (self.noise + 1e-6)


class Descent:
    """Lowers the misses of the outputs and of the layer's gradient, in units of `pooled.size`."""

    def __init__(self, pooled: Pooled) -> None:
        def to_tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).float().to(devices.current())

        def broadcast_windows(values: np.ndarray) -> Tensor:
            """As (pooled steps, 1, filters), to broadcast over a window."""
            return to_tensor(values[:, None])

        self.pooled, layer, size = pooled, pooled.layer, pooled.size
        self.weight, self.bias = (
            to_tensor(layer.weights[:, :-1]),
            to_tensor(layer.weights[:, -1] / size),
        )
        self.target, self.live = (
            broadcast_windows(pooled.outputs / size),
            to_tensor(pooled.live[:, None]),
        )
        self.gate_limits = (
            broadcast_windows(pooled.above(SURE)),
            broadcast_windows(pooled.above(POSSIBLE)),
        )
        likely = pooled.above(LIKELY)
        # Filters' errors differ in size and are much alike, which would hide all but their mean.
        norms = np.linalg.norm(pooled.errors * likely, axis=0)
        norms = norms.clip(min=0.1 * norms.mean() + 1e-6 * np.abs(pooled.errors).max() + 1e-30)
        self.errors, passed = (
            broadcast_windows(pooled.errors / norms),
            pooled.errors / norms * likely,
        )
        self.limits = [
            to_tensor(x[:, :-1] / size / norms[:, None]) for x in (layer.low, layer.high)
        ]
        self.metric = to_tensor(
            np.linalg.inv(passed.T @ passed + _WHITENING_FLOOR * np.eye(len(norms)))
        )

        length, inner, taps = layer.locate_inputs(len(self.live))
        width, block = self.weight.shape[1] // layer.kernel, layer.block
        padded, self.for_padded = (
            self.live.new_zeros(length, width),
            self.live.new_zeros(length, width),
        )
        self.inputs = padded[inner].add_(0.3 * pooled.after_relu * self.live)
        # Views are made once, since a step's time is mostly the overhead of its operations.
        self.patches = padded.as_strided(
            (layer.positions, layer.kernel, width),
            (block.stride[1] * width, block.dilation[1] * width, 1),
        )
        self.for_inputs, self.for_taps = (
            self.for_padded[inner],
            [self.for_padded[tap] for tap in taps],
        )
        self.gates, self.unlikely = broadcast_windows(likely), broadcast_windows(~likely)
        # The share of each position but the last in a window.
        self.winners = self.gates.new_zeros(len(likely), layer.window - 1, len(norms))

    def run(self, gradient_weight: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The input, and the errors of the outputs that passed. `gradient_weight` scales the
        gradient's term of the loss."""
        hidden = self.pooled.after_relu
        adam, late = Adam([self.inputs, self.gates], (0.9, 0.99)), Adam([self.winners], (0.9, 0.99))
        rate, emphases = (0.15, (0.2, 1.5)) if hidden else (0.3, (0.01, 1.0))
        for step, emphasis in enumerate(np.geomspace(*emphases, _STEPS).tolist()):
            remaining, tied = 1 - step / _STEPS, step < _TIED_SHARE * _STEPS
            *gradients, for_winners = self.gradients(remaining, gradient_weight * emphasis, tied)
            adam.step(gradients, (rate * min(1, 2 * remaining), 0.1 * (remaining < 0.7)))
            if not tied:
                late.step([for_winners], [0.05])
                _project_shares(self.winners)
            self.inputs.mul_(self.live).clamp_(min=0 if hidden else -torch.inf)
            self.gates.clamp_(*self.gate_limits)
        found = self.inputs.double().cpu().numpy() * self.pooled.size
        return found, self.pooled.errors * (self.gates[:, 0] > 0.5).cpu().numpy()

    def gradients(self, remaining: float, emphasis: float, tied: bool) -> tuple[Tensor, ...]:
        """Of half the loss, for the inputs, gates and winners. The tests spell the loss out."""
        layer, split = self.pooled.layer, (self.winners.shape[1], 1)
        patches = self.patches.contiguous().flatten(1)
        outputs = multiply_matrices(patches, self.weight.T).add_(self.bias)
        outputs = outputs.view(-1, layer.window, outputs.shape[1])
        signs = None
        if layer.block.drops_before_pooling and remaining < _MIRRORED_SHARE:
            # An output above the target was dropped. Mirroring it lets the closest one win.
            deviations = outputs - self.target
            outputs, signs = self.target - deviations.abs(), -deviations.sign()
        others, last = outputs.split_with_sizes(split, 1)
        leads = others - last
        # Choices start soft, since hard ones would settle on the wrong step of some windows.
        sharpness, softness = 1 / (remaining**2 + 1e-4), 0.3 * remaining
        largest = _compute_soft_maximum(leads, sharpness).add_(last)
        if tied:
            self.winners.copy_(_compute_soft_shares(leads / softness))
        won, passed = self.winners, self.errors * self.gates
        divided = _append_remainder(passed, passed * won)
        predicted = multiply_matrices(divided.T, patches)
        excess = multiply_matrices(
            emphasis * self.metric, predicted.sub_(predicted.clamp(*self.limits))
        )

        for_divided = multiply_matrices(patches, excess.T).view_as(outputs)
        for_others, for_last = for_divided.split_with_sizes(split, 1)
        contrast = for_others - for_last
        mean_contrast = _sum_window(won * contrast)
        for_winners, miss, raised = passed * contrast, largest - self.target, largest.relu_()
        for_gates = (for_last + mean_contrast).mul_(self.errors)
        for_gates.addcmul_(miss, miss, value=0.5)
        for_largest = miss.mul_(self.gates).addcdiv_(
            self.unlikely * raised, (raised * raised).add_(0.01), value=_ZERO_WEIGHT * remaining**2
        )
        for_leads = _compute_soft_shares(leads.mul_(sharpness)).mul_(for_largest)
        if tied:
            centered = for_winners.addcmul(passed, mean_contrast, value=-1)
            for_leads.addcmul_(won, centered, value=1 / softness)
        for_outputs = _append_remainder(for_largest, for_leads)
        if signs is not None:
            for_outputs.mul_(signs.flatten(0, 1))
        for_patches = multiply_matrices(for_outputs, self.weight)
        for_patches.add_(multiply_matrices(divided, excess))

        self.for_padded.zero_()
        for for_tap, part in zip(self.for_taps, for_patches.chunk(layer.kernel, 1), strict=True):
            for_tap.add_(part)
        for_inputs = self.for_inputs
        if not self.pooled.after_relu:
            rises = self.inputs.diff(dim=0).mul_(self.pooled.noise + 0.03 * remaining**3)
            for_inputs[1:].add_(rises)
            for_inputs[:-1].sub_(rises)
        return for_inputs, for_gates, for_winners


def _sum_window(parts: Tensor) -> Tensor:
    return parts if parts.shape[1] == 1 else parts.sum(1, keepdim=True)


def _project_shares(shares: Tensor) -> None:
    """In place, to the nearest shares that are not negative and sum to at most 1 in a window."""
    if shares.shape[1] > 1:
        counts = torch.arange(1, shares.shape[1] + 1, device=shares.device)[:, None]
        excess = (shares.sort(1, descending=True).values.cumsum(1) - 1) / counts
        shares.sub_(excess.amax(1, keepdim=True).clamp(min=0))
    shares.clamp_(0, 1)


def _append_remainder(totals: Tensor, parts: Tensor) -> Tensor:
    """A row for each position. The last in a window gets what `parts` leave of the total."""
    return torch.cat((parts, totals - _sum_window(parts)), dim=1).flatten(0, 1)


def _compute_soft_maximum(leads: Tensor, sharpness: float) -> Tensor:
    """Of a window's leads over its last position, and zero. Windows of two have a fast path."""
    if leads.shape[1] == 1:
        return functional.softplus(leads, sharpness)
    return (
        functional.pad(leads * sharpness, (0, 0, 0, 1)).logsumexp(1, keepdim=True).div_(sharpness)
    )


def _compute_soft_shares(leads: Tensor) -> Tensor:
    """The softmax over a window, without its last position."""
    if leads.shape[1] == 1:
        return leads.sigmoid()
    return functional.pad(leads, (0, 0, 0, 1)).softmax(1)[:, :-1]
