"""Recovering the input of a stack of 1-D convolutions, from the layer after it or from its last
convolution."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmm_audit.attacks.reconstruction.conv_stack import ConvStack, Features, invert_conv_stack
from fedmm_audit.attacks.reconstruction.recurrent.chain import decode_sequences, is_determined
from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru
from fedmm_audit.attacks.reconstruction.sharpening import refine_inputs
from fedmm_audit.attacks.reconstruction.span import (
    apparent_rank,
    compute_energy_ratio,
    solve_layer,
    supports_span_attack,
)

_MAX_FEATURE_LOSS = 1e-6
_MAX_BATCH_LOSS = 1e-3
"""More than for one record, since no other solver applies to a batch."""
GOOD_LOSS = 3e-3
"""No other method is tried on a solution with a lower matching loss."""
MAX_LOSS = 0.6
_CHAIN_NOISE, _SPAN_NOISE = 30, 12
"""How much less exact features are than the chain's fit, or their negative values, suggest."""
_SHARPENED_NOISES = (0.015, 0.05)
"""Nothing tells how exact sharpened features are, so each of these is tried."""


def solve_signals(
    stack: ConvStack, features: Features | None, record_count: int, length_varies: bool
) -> tuple[list[np.ndarray], float] | None:
    """Up to `record_count` signals and their loss, or None if no solver applies. `features`
    are the stack's outputs, if they were recovered."""
    solutions = []
    if features:
        solutions.append(invert_conv_stack(stack, features))
    elif record_count == 1 and len(stack.layers) > 1:
        lower_stack = replace(stack, layers=stack.layers[:-1])
        for candidate in _recover_last_convolution_inputs(stack, length_varies):
            solutions.append(invert_conv_stack(lower_stack, candidate))
            if solutions[-1][1] < GOOD_LOSS:
                break
    accepted = (solution for solution in solutions if solution[1] < MAX_LOSS)
    return min(accepted, key=lambda solution: solution[1], default=None)


def recover_gru_inputs(
    gru: Gru, reverse: Gru | None, record_count: int, max_steps: int
) -> Features | None:
    # Without a bias, adding the first input to another keeps it in the span and non-negative.
    if not is_determined(gru, after_relu=gru.has_bias):
        return None
    records = decode_sequences(gru, record_count, max_steps, after_relu=gru.has_bias)
    errors, matching_loss = gru.fit_records(records)
    if not matching_loss < (_MAX_FEATURE_LOSS if record_count == 1 else _MAX_BATCH_LOSS):
        return None
    if reverse:
        reversed_errors, _ = reverse.fit_records([record[::-1] for record in records])
        errors = [ahead + back[::-1] for ahead, back in zip(errors, reversed_errors, strict=True)]
    return Features(records, errors, _estimate_noise(matching_loss))


def recover_dense_inputs(
    weights: np.ndarray, gradient: np.ndarray, channels: int
) -> Features | None:
    """One record's flattened features, from a gradient of rank one. Both matrices have a row for
    each output, with the bias last."""
    errors = gradient[:, -1]
    if not errors.any():
        return None
    inputs = errors @ gradient / (errors @ errors)
    matching_loss = compute_energy_ratio(gradient - np.outer(errors, inputs), gradient)
    if not matching_loss < _MAX_FEATURE_LOSS:
        return None
    values, input_errors = (row[:-1].reshape(-1, channels) for row in (inputs, errors @ weights))
    return Features([values], [input_errors], _estimate_noise(matching_loss))


def _estimate_noise(matching_loss: float) -> float:
    return min(0.01, _CHAIN_NOISE * matching_loss**0.5)


def _recover_last_convolution_inputs(stack: ConvStack, length_varies: bool) -> Iterator[Features]:
    layer, output_steps = stack.layers[-1], stack.count_steps()[-1]
    max_rank = min(int(layer.estimate.any(1).sum()), layer.estimate.shape[1] - 1)
    if length_varies and max_rank > 2:
        output_steps = min(output_steps, -(-apparent_rank(layer.estimate) // layer.window))
    layer, steps = layer.with_output_steps(output_steps), stack.bound_lengths(output_steps)[-2]
    if not (supports_span_attack(layer.block) and 0 < layer.positions < max_rank):
        return
    inputs, errors = solve_layer(layer, steps)
    noise = min(0.08, _SPAN_NOISE * compute_energy_ratio(inputs.clip(max=0), inputs) ** 0.5)
    yield Features([inputs], [layer.backward(errors, steps)], noise)
    inputs, errors = refine_inputs(layer, inputs)
    for noise in _SHARPENED_NOISES:
        yield Features([inputs], [layer.backward(errors, steps)], noise)
