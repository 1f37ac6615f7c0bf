"""Reconstructing signals by inverting their encoder's convolutions, from the last to the first.

A span attack gives the input and the errors of the GRU, or of the last convolution. The errors
flow back exactly, because a recovered input shows what ReLU and dropout let through. Several
records are laid end to end, with gaps that no filter reaches across.
"""

from dataclasses import dataclass
from itertools import accumulate, permutations
from math import gcd

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.descent import Pooled
from fedmm_audit.attacks.reconstruction.evidence import GradientBounds, affine_bounds
from fedmm_audit.attacks.reconstruction.span import Filters
from fedmm_audit.attacks.reconstruction.unpooling import (
    MAX_EXACT_NOISE,
    invert_pooled_layer,
    solve_locally,
)
from fedmm_audit.tracing.specs import ConvBlockSpec, Weights

_MIN_GAP = 2
_MAX_PHASES = 4
_ABSURD = 1e12
"""Larger features come from a failed solution, and would overflow in the next."""


@dataclass(frozen=True)
class Features:
    """For each record, what some convolution passed on after dropout, and its gradient."""

    values: list[np.ndarray]
    errors: list[np.ndarray]
    noise: float
    """The values' error, as a share of their size."""


@dataclass(frozen=True)
class ConvStack:
    """An encoder's convolutions with their gradients, first to last."""

    layers: list[Filters]
    max_steps: int
    """Of a record."""
    skips_padding: bool

    def count_steps(self) -> list[int]:
        """The most steps that each layer reads, and then that the last one returns."""
        return list(
            accumulate(
                self.layers,
                lambda steps, layer: layer.block.count_outputs(steps),
                initial=self.max_steps,
            )
        )

    def bound_lengths(self, output_steps: int) -> list[int]:
        """The same for one record, of which the last layer returned `output_steps`."""
        lengths = [output_steps]
        for layer, limit in zip(self.layers[::-1], self.count_steps()[-2::-1], strict=True):
            lengths.append(min(limit, layer.block.count_inputs(lengths[-1], self.skips_padding)))
        return lengths[::-1]

    def count_gap_steps(self, output_steps: int) -> int:
        """The output steps to leave after a record, so that no filter reads two records."""
        gap, factor, lengths = _MIN_GAP, 1, self.bound_lengths(output_steps)
        for depth, layer in reversed(list(enumerate(self.layers))):
            block = layer.block
            factor *= layer.window * block.stride[1]
            required = max(
                lengths[depth] + block.padding_before[1],
                block.count_inputs(lengths[depth + 1], skips_padding=False),
            )
            gap = max(gap, -(-required // factor) - output_steps)
        return gap


def invert_conv_stack(stack: ConvStack, features: Features) -> tuple[list[np.ndarray], float]:
    """Each record as (steps, channels), and the largest share of a layer's gradient or exact
    outputs that they leave unexplained. `features` came from the stack's last layer."""
    lengths = np.array([stack.bound_lengths(len(record)) for record in features.values]).T
    gap = max(stack.count_gap_steps(len(record)) for record in features.values)
    slots, noise, matching_loss = lengths[-1] + gap, features.noise, 0.0
    values, errors = (
        np.concatenate([np.pad(record, ((0, gap), (0, 0))) for record in records])
        for records in (features.values, features.errors)
    )
    orders = [np.arange(len(values))]
    for depth, layer in reversed(list(enumerate(stack.layers))):
        if not (np.isfinite(errors).all() and 0 < values.max() < _ABSURD):
            return [], 1.0
        layer, keep_rate = layer.with_output_steps(len(values)), 1 - layer.block.dropout
        slots = slots * layer.window * layer.block.stride[1]
        live = np.concatenate(
            [np.arange(slot) < length for length, slot in zip(lengths[depth], slots, strict=True)]
        )
        candidates = [
            Pooled(
                layer, values[order] * keep_rate, errors[order] / keep_rate, noise, live, depth > 0
            )
            for order in orders
        ]
        pooled = candidates[0]
        if len(candidates) > 1:
            pooled = min(candidates, key=lambda candidate: solve_locally(candidate).output_loss)
        solution = invert_pooled_layer(pooled, len(slots))
        values, errors = solution.inputs, layer.backward(solution.errors, len(live))
        orders = _list_phase_orders(layer.block, values, slots)
        noise = np.sqrt(solution.output_loss)
        matching_loss = np.maximum(matching_loss, solution.gradient_loss)
        if features.noise < MAX_EXACT_NOISE:
            # Steps with small errors hardly affect the gradient, so only their outputs show a miss.
            matching_loss = np.maximum(matching_loss, solution.output_loss)
    records = zip(np.split(values[orders[0]], np.cumsum(slots)[:-1]), lengths[0], strict=True)
    return [record[:length] for record, length in records], float(matching_loss)


def _list_phase_orders(
    block: ConvBlockSpec, inputs: np.ndarray, slots: np.ndarray
) -> list[np.ndarray]:
    """A dilated filter reads each phase of its input apart, and pooling hides which is which.
    Returns indices into `inputs`: first those that put each record's phases in the smoothest
    order and, for one record, then the other orders, which the layer below can tell apart."""
    indices, phase_count = np.arange(len(inputs)), gcd(block.dilation[1], block.window[1])
    is_aligned = block.stride[1] == 1 and block.padding_before[1] % phase_count == 0
    if not (is_aligned and 1 < phase_count <= _MAX_PHASES):
        return [indices]
    orders = [list(order) for order in permutations(range(phase_count))]
    by_record = [
        sorted(
            (record.reshape(-1, phase_count)[:, order].ravel() for order in orders),
            key=lambda steps: np.square(np.diff(inputs[steps], axis=0)).sum(),
        )
        for record in np.split(indices, np.cumsum(slots)[:-1])
    ]
    if len(by_record) == 1:
        return by_record[0]
    return [np.concatenate([record_orders[0] for record_orders in by_record])]


def read_filters(block: ConvBlockSpec, weights: Weights, evidence: GradientBounds) -> Filters:
    def order_by_step(rows: Tensor) -> np.ndarray:
        reordered = rows[:, :-1].unflatten(1, (-1, block.kernel[1])).mT.flatten(1)
        return torch.column_stack((reordered, rows[:, -1])).double().numpy()

    bounds = affine_bounds([evidence], block.affine)
    estimate, low, high = (
        order_by_step(field[0]) for field in (bounds.estimate, bounds.low, bounds.high)
    )
    if not block.affine.bias:
        low[:, -1], high[:, -1] = -np.inf, np.inf
    return Filters(order_by_step(block.affine.build_matrix(weights)), estimate, low, high, block)
