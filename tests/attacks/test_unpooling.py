"""Inverting one pooled convolution, whose gradient autograd computes."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d
from torch.nn import functional

from fedmm_audit.attacks.reconstruction.descent import Pooled
from fedmm_audit.attacks.reconstruction.span import Filters, compute_energy_ratio
from fedmm_audit.attacks.reconstruction.unpooling import invert_pooled_layer, solve_locally
from fedmm_audit.attacks.reconstruction.window_order import find_permutations
from fedmm_audit.tracing.specs import AffineSpec, ConvBlockSpec


def build_block(window, dropout=0.0):
    padding = (0, 2)
    return ConvBlockSpec(
        AffineSpec("weight", "bias"),
        (1, 5),
        padding,
        padding,
        window=(1, window),
        dropout=dropout,
        drops_before_pooling=dropout > 0,
    )


def build_problem(inputs, block, decay, after_relu):
    """Each window's errors are `decay` times the size of the next one's."""
    torch.manual_seed(0)
    convolution = torch.nn.Conv1d(inputs.shape[1], 48, 5, padding=2).double()
    maps = functional.dropout(convolution(torch.from_numpy(inputs.T)).relu(), block.dropout)
    outputs = functional.max_pool1d(maps * (1 - block.dropout), block.window[1]).T
    errors = torch.randn_like(outputs) * decay ** torch.arange(len(outputs)).flip(0)[:, None]
    gradients = torch.autograd.grad(outputs, list(convolution.parameters()), errors)
    weights, gradient = (
        torch.column_stack((weight.mT.flatten(1), bias)).detach().numpy()
        for weight, bias in (convolution.parameters(), gradients)
    )
    layer = Filters(weights, gradient, gradient, gradient, block).with_output_steps(len(outputs))
    live = np.ones(len(inputs), bool)
    return Pooled(layer, outputs.detach().numpy(), errors.numpy(), 1e-6, live, after_relu)


@pytest.mark.parametrize(
    ("channel_count", "block", "after_relu"),
    [(24, build_block(4), True), (24, build_block(3, 0.2), True), (3, build_block(4, 0.2), False)],
)
def test_inference_recovers_inputs_that_the_descent_misses(channel_count, block, after_relu):
    inputs = gaussian_filter1d(np.random.default_rng(0).normal(size=(60, channel_count)), 1, 0)
    inputs = inputs.clip(min=0) if after_relu else 2 * inputs
    pooled = build_problem(inputs, block, 0.4, after_relu)
    assert compute_energy_ratio(solve_locally(pooled).inputs - inputs, inputs) > 1e-4
    assert compute_energy_ratio(invert_pooled_layer(pooled, 1).inputs - inputs, inputs) < 1e-6


@pytest.mark.parametrize(("window", "order"), [(3, [1, 2, 0]), (6, [0, 4, 2, 3, 1, 5])])
def test_permuted_patches_are_put_back_in_order(window, order):
    inputs = np.random.default_rng(0).normal(size=(3 * window + 4, 8))
    patches = np.lib.stride_tricks.sliding_window_view(inputs, 5, 0).mT
    indices = np.arange(3 * window).reshape(3, window)
    permuted = np.stack((indices[0], indices[1, order], indices[2]))
    orders = find_permutations(
        build_block(window), patches[permuted.ravel()], np.full(3 * window, 1e-3)
    )
    assert np.take_along_axis(permuted, orders, 1).tolist() == indices.tolist()
