"""Attacks on CUDA take the steps that they take on the CPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import toy
from fedmm_audit import devices
from fedmm_audit.adversaries.imprint import build_imprint_target
from fedmm_audit.attacks.inference.fedmia import compute_fedmia_scores
from fedmm_audit.attacks.reconstruction.descent import Pooled
from fedmm_audit.attacks.reconstruction.distances import compute_squared_distance
from fedmm_audit.attacks.reconstruction.gradient_matcher import DummyBatch, GradientMatcher, Unknown
from fedmm_audit.attacks.reconstruction.span import Filters
from fedmm_audit.attacks.reconstruction.unpooling import invert_pooled_layer
from fedmm_audit.config.attacks import FedMiaAttack
from fedmm_audit.data.records import LABELS
from fedmm_audit.defenses.stack import build_defense_pipeline
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.tracing.specs import ConvBlockSpec
from toy_attacks import first_round, reconstruct

EVERY, THREE = tuple(toy.MODALITIES), ("pixels", "tokens", "signal")
CUSTOM_MODEL, LENET = {"architecture": "own_models:Mixed"}, {"architecture": "lenet"}
SEARCH = {"name": "adaptive", "steps": 3, "prior_steps": 3}
CASES = {
    "dlg": ({"name": "dlg", "steps": 3}, EVERY, {}),
    "dlg, two steps": ({"name": "dlg", "steps": 3}, EVERY, {"epochs": 2}),
    "idlg, own model": ({"name": "idlg", "steps": 3}, THREE, {"model": CUSTOM_MODEL}),
    "inverting_gradients": ({"name": "inverting_gradients", "steps": 2}, EVERY, {}),
    "search": (SEARCH, EVERY, {}),
    "search, pruned": (SEARCH, EVERY, {"defense": ["pruning"]}),
    "search, no denoiser": (SEARCH | {"prior_steps": 0}, EVERY, {"defense": ["sign"]}),
    "search, own model": (SEARCH | {"matching_steps": 2}, THREE, {"model": CUSTOM_MODEL}),
    "refinement": (SEARCH | {"matching_steps": 3}, THREE, {"model": {"dropout": 0.2}}),
    "refinement, lenet": (SEARCH | {"matching_steps": 5}, ("pixels",), {"model": LENET}),
}


@pytest.mark.parametrize("model", [{}, CUSTOM_MODEL], ids=str)
def test_a_step_of_inversion_through_a_gru(on_both, tmp_path, model):
    data = toy.dataset(tmp_path, (1,), toy.schema_of(THREE), missing=0)
    sent = first_round(toy.federation(data, model=model)[0]).uploads[0].update[None]
    client_records = data.open().take(data.clients[0])

    def step():
        federation, device = toy.federation(data, model=model)[0], devices.current()
        given = {name: torch.from_numpy(client_records.values[name])[None] for name in THREE[:2]}
        dummies = DummyBatch(
            {"signal": Unknown(client_records.values["signal"].shape)},
            {name: torch.from_numpy(client_records.lengths[name])[None] for name in THREE},
            given | {LABELS: torch.from_numpy(data.schema.targets(client_records.labels))[None]},
        )
        weights = federation.model.initial_weights
        distance = partial(compute_squared_distance, sent.to(device), 20)
        engine = GradientMatcher(
            federation.model, weights.to(device), federation.settings, dummies.to(device), distance
        )
        points = torch.linspace(-1, 1, dummies.layout.size, device=device)[None]
        return engine.objective(points, torch.zeros(1, dtype=torch.long, device=device))[1]

    on_cpu, on_gpu = on_both(step)
    assert not on_gpu.is_cpu
    assert (on_gpu.cpu() - on_cpu).norm() < 1e-3 * on_cpu.norm()


@pytest.mark.parametrize("case", CASES)
def test_short_attacks_end_where_they_do_on_the_cpu(on_both, tmp_path, case):
    attack, forms, settings = CASES[case]
    data = toy.dataset(tmp_path, (1, 1, 2), toy.schema_of(forms), missing=0)
    observation = first_round(toy.federation(data, **settings)[0])
    on_cpu, on_gpu = on_both(
        lambda: reconstruct(attack, toy.federation(data, **settings)[0], data, observation)
    )
    for expected, actual in zip(on_cpu, on_gpu, strict=True):
        assert actual.keys() == expected.keys()
        # Adam's first steps are signs, which rounding can flip for a few values.
        for name in actual.keys() & {"pixels", "signal", "vector"}:
            assert np.median(np.abs(actual[name].values - expected[name].values)) < 0.02, name


def test_a_signal_is_fitted_to_its_pooled_outputs(on_both):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(24, 11))
    inputs = rng.normal(size=(160, 2))
    errors = rng.normal(size=(80, 24))
    block = ConvBlockSpec(None, (1, 5), (0, 2), (0, 2), window=(1, 2))
    patches = Filters(weights, weights, weights, weights, block, 160).extract_patches(inputs)
    pairs = (patches @ weights.T).reshape(80, 2, 24)
    outputs = pairs.max(1).clip(min=0)
    routed = (pairs == outputs[:, None]) * errors[:, None]
    gradient = routed.reshape(160, 24).T @ patches
    layer = Filters(weights, gradient, gradient, gradient, block, 160)
    pooled = Pooled(layer, outputs, errors, 0.0, np.ones(160, bool), after_relu=False)
    for actual in on_both(lambda: invert_pooled_layer(pooled, record_count=1)):
        assert np.square(actual.inputs - inputs).mean() < 0.01


def test_an_imprint_and_fedmia(on_both, tmp_path):
    data = toy.dataset(tmp_path, missing=0)

    def imprinted():
        federation, schedule = toy.federation(data)
        aux = sample_auxiliary_records(data)
        model = build_imprint_target(federation.model, aux, 64)
        pipeline = build_defense_pipeline((), model, data, schedule, None)
        return first_round(replace(federation, model=model, pipeline=pipeline)).uploads[0].update

    torch.testing.assert_close(*on_both(imprinted), rtol=1e-3, atol=1e-5)
    federation, schedule = toy.federation(data)
    observations = [outcome.observation for outcome in toy.train(federation, schedule)]
    scores = on_both(
        lambda: compute_fedmia_scores(
            observations, toy.federation(data)[0].model, data.open(), data.clients, FedMiaAttack()
        )
    )
    np.testing.assert_allclose(*scores, atol=0.01)
