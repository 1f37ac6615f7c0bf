"""The hand-written parts of the search, against autograd and torch's own."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.convolution_loss import (
    ConvolutionMatchingLoss,
    patch_metric,
)
from fedmm_audit.attacks.reconstruction.descent import Descent, Pooled
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction.optimizers import Adam, Muon
from fedmm_audit.attacks.reconstruction.soft_pooling import SoftPooling
from fedmm_audit.attacks.reconstruction.span import Filters
from fedmm_audit.attacks.reconstruction.unmixing import rectified_inputs
from fedmm_audit.tracing.specs import ConvBlockSpec
from toy_attacks import first_round


@pytest.mark.parametrize("form", ["pixels", "signal"])
def test_the_convolutions_misfit_matches_autograd(tmp_path, form):
    data = toy.dataset(tmp_path, (2, 2, 2), toy.schema_of([form]), missing=0)
    federation, _ = toy.federation(data, ["pruning"])
    observation, layer = first_round(federation), federation.model.encoders[form].blocks[-1]
    knowledge = AttackerKnowledge(
        federation.model, federation.settings, federation.pipeline.defenses, None
    )
    evidence = [
        ObservationModel(observation, knowledge).compute_gradient_bounds(upload)
        for upload in observation.uploads
    ]
    torch.manual_seed(0)
    inputs = torch.rand(6, layer.kernel[0], 5, 4, requires_grad=True)
    errors = (1e-3 * torch.randn(6, layer.kernel[0], 5, 6)).requires_grad_()
    misfit = ConvolutionMatchingLoss(evidence, layer, patch_metric(layer, inputs.detach()))

    patches = functional.pad(layer.extract_patches(inputs), (0, 1), value=1)
    predicted = errors.view(3, -1, 6).mT @ patches.reshape(3, -1, patches.shape[-1])
    predicted = predicted / misfit.unit
    excess = predicted - predicted.detach().clamp(misfit.bounds.low, misfit.bounds.high)
    loss = (excess @ misfit.metric * excess * misfit.weight * misfit.unit).sum() / 2
    expected = torch.autograd.grad(0.3 * loss, (inputs, errors))
    for actual, reference in zip(
        misfit(inputs.detach(), errors.detach(), 0.3), expected, strict=True
    ):
        assert (actual - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.parametrize(("window", "size"), [((2, 2), (4, 6)), ((2, 2), (5, 5)), ((1, 2), (1, 7))])
def test_soft_pooling_matches_autograd(window, size):
    torch.manual_seed(0)
    outputs, for_errors = torch.randn(2, *size, 3, requires_grad=True), torch.randn(2, *size, 3)
    sums = functional.avg_pool2d(
        (outputs / 0.5).exp().permute(0, 3, 1, 2), window, None, 0, False, True, 1
    )
    sums = sums.permute(0, 2, 3, 1)
    upstream, for_features = torch.randn(2, *sums.shape)
    softplus = (0.5 * sums.log1p() * upstream).sum()
    (errors,) = torch.autograd.grad(softplus, outputs, create_graph=True)
    loss = (errors * for_errors).sum() + (0.5 * sums.log() * for_features).sum()

    pooling = SoftPooling(outputs.detach(), window, 0.5)
    torch.testing.assert_close(routed := pooling.route(upstream), errors)
    expected = torch.autograd.grad(loss, outputs)[0]
    torch.testing.assert_close(pooling.backward(for_features, routed, for_errors), expected)


def test_rectified_inputs_are_unmixed_and_others_are_left_alone():
    rng = np.random.default_rng(0)
    inputs, errors = rng.normal(size=(5, 300)), rng.normal(size=(20, 5)) * np.logspace(0, -2, 5)

    def unmixed(values, records):
        return rectified_inputs(errors @ np.column_stack((values, np.ones(5))), records)

    misses = np.abs(unmixed(inputs.clip(min=0), 5)[:, None] - inputs.clip(min=0)).max(2)
    assert misses.shape == (5, 5)
    assert misses.min(0).max() < 1e-3
    assert not len(unmixed(np.abs(inputs) + 0.01, 5))
    assert not len(unmixed(inputs.clip(min=0), 4))


@pytest.mark.parametrize(
    ("tied", "after_relu", "window", "stride"),
    [(True, True, 2, 1), (False, False, 2, 1), (True, False, 3, 2), (False, True, 1, 2)],
)
def test_the_descent_on_a_signal_matches_autograd(tied, after_relu, window, stride):
    rng = np.random.default_rng(0)
    (weights, gradient), (outputs, errors) = rng.normal(size=(2, 6, 16)), rng.normal(size=(2, 7, 6))
    block = ConvBlockSpec(None, (1, 5), (0, 2), (0, 2), (1, stride), window=(1, window))
    layer = Filters(weights / 3, gradient, gradient - 0.2, gradient + 0.2, block, 7 * window)
    live = np.ones(7 * window * stride, bool)
    descent = Descent(Pooled(layer, outputs.clip(min=0), errors, 0.1, live, after_relu))
    torch.manual_seed(0)
    unknowns = descent.inputs, descent.gates, descent.winners
    inputs, gates, won = (x.uniform_().clone().requires_grad_() for x in unknowns)
    remaining, emphasis = 0.7, 0.4

    patches = functional.pad(inputs, (0, 0, 2, 2)).unfold(0, 5, stride).mT.flatten(1)
    windows = (patches @ descent.weight.T + descent.bias).unflatten(0, (-1, window))
    temperature = remaining**2 + 1e-4
    largest = temperature * (windows / temperature).logsumexp(1, keepdim=True)
    won = (windows / (0.3 * remaining)).softmax(1)[:, :-1] if tied else won
    shares = torch.cat((won, 1 - won.sum(1, keepdim=True)), 1)
    predicted = (descent.errors * gates * shares).flatten(0, 1).T @ patches
    excess = predicted - predicted.detach().clamp(*descent.limits)
    raised = descent.unlikely * (largest.relu().square() / 0.01).log1p()
    loss = (gates * (largest - descent.target).square() + 0.002 * remaining**2 * raised).sum()
    loss += emphasis * (excess * (descent.metric @ excess)).sum()
    loss += (not after_relu) * (0.1 + 0.03 * remaining**3) * inputs.diff(dim=0).square().sum()
    expected = torch.autograd.grad(loss / 2, (inputs, gates, won))
    actual = descent.gradients(remaining, emphasis, tied)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_adam_follows_torchs():
    torch.manual_seed(0)
    ours, theirs = torch.zeros(2, 9)
    adam, reference = Adam([ours], (0.8, 0.99)), torch.optim.Adam([theirs], 0.1, (0.8, 0.99))
    for gradient in torch.randn(7, 9):
        theirs.grad = gradient
        reference.step()
        adam.step([gradient], [0.1])
    torch.testing.assert_close(ours, theirs)


def test_muon_moves_about_as_far_along_every_singular_direction():
    torch.manual_seed(0)
    weight = torch.zeros(6, 4, 3, 3)
    gradient = torch.randn(6, 36) * torch.logspace(0, -1.5, 6)[:, None]
    Muon([weight]).step([gradient.view_as(weight)], 1.0)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    torch.testing.assert_close(
        left.T @ -weight.flatten(1) @ right.T, torch.eye(6), atol=0.35, rtol=0
    )
