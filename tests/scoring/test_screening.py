from dataclasses import replace

import numpy as np
import pytest
import torch

import toy
from fedmm_audit.layout import Layout
from fedmm_audit.runner.train_job import build_screen
from fedmm_audit.scoring.attack_coverage import (
    check_model_fit,
    check_unread_tensors,
    estimate_information,
)
from fedmm_audit.scoring.exposure import compute_reference, compute_severity
from fedmm_audit.scoring.screening import UploadScreen

LAYOUT = Layout({"input": (40, 50), "bias": (7,), "output": (30, 20), "scale": (3,)})
MODEL = {"hidden": 24, "embedding": 16, "fusion": "concat"}


@pytest.fixture
def screen_training(tmp_path):
    data = toy.dataset(tmp_path, (1,) * 12, toy.schema_of(["vector", "tokens"]), missing=0)

    def screen(*stack, **train):
        federation, schedule = toy.federation(data, stack, MODEL, rounds=8, **train)
        monitor = build_screen(federation, data)
        outcomes = toy.train(replace(federation, monitor=monitor), schedule)
        census = monitor.pop_census()
        reference = compute_reference(census, [census.rounds == 1])
        severity = compute_severity(census, reference, federation.hides_updates)
        return set(census.rounds[severity >= 1]), monitor.noise_faults, outcomes[-1].state

    return screen


def make_noise(kind):
    return {"name": "faulty_defenses:Noise", "kind": kind}


def test_adam_under_dp_sgd_shows_no_noise_fault(screen_training):
    dp_sgd = {"name": "dp_sgd", "noise_multiplier": 1.0, "client_size": 1}
    _, noise_faults, _ = screen_training(
        dp_sgd, local_optimizer="adamw", lr=1e-3, weight_decay=0.01
    )
    assert not noise_faults


def test_the_measures_match_numpy():
    undefended, sent = np.random.default_rng(0).normal(size=(2, LAYOUT.size)).astype(np.float32)
    undefended[::5] = 0
    screen = UploadScreen(LAYOUT, [1], aggregates=False)
    screen.record_update(1, [0], 0, 1.0, undefended, sent)
    census = screen.pop_census()
    terms = (undefended**2, (sent - undefended) ** 2, np.sign(undefended) * np.sign(sent))
    measured = (census.signal_energy, census.error_energy, census.sign_agreement)
    for values, (row,) in zip(terms, measured, strict=True):
        sums = {name: tensor.sum() for name, tensor in LAYOUT.arrays(values).items()}
        expected = [sums["input"], sums["output"], sums["bias"] + sums["scale"]]
        np.testing.assert_allclose(row, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "stack",
    [
        *([name] for name in ("pruning", "sign", "quantization", "clipping", "secagg", "dp_sgd")),
        [{"name": "gaussian", "deviation": 0.05}],
        [make_noise("norm_scaled")],
        ["dp_fedavg", "secagg"],
        [{"name": "gaussian", "deviation": 0.05}, "quantization"],
    ],
    ids=str,
)
def test_an_even_defense_has_no_outlier_and_no_noise_fault(screen_training, stack):
    assert screen_training(*stack)[:2] == (set(), set())


@pytest.mark.parametrize(
    ("stack", "rounds"),
    [
        ([make_noise("one_round_skipped")], {7}),
        ([make_noise("one_round_skipped"), "secagg"], {7}),
        ([make_noise("disguised_when_skipped")], {5}),
        # The median upload is unprotected here, so only the attacked round gives the reference.
        ([{"name": "faulty_defenses:LateGradientNoise"}], {3, 4, 5, 6, 7, 8}),
    ],
    ids=str,
)
def test_weakly_protected_rounds_stand_out(screen_training, stack, rounds):
    assert screen_training(*stack)[0] == rounds


def test_rounding_a_sparser_update_is_no_protection():
    screen, rng = UploadScreen(LAYOUT, [1], aggregates=False), np.random.default_rng(0)
    for number, density in enumerate((1, 0.01, 0.01, 0.01), 1):
        scales = np.where(rng.random(LAYOUT.size) < density, 1, 1e-9)
        update = (scales * rng.normal(size=LAYOUT.size)).astype(np.float32)
        screen.record_update(number, [0], 0, 1.0, update, update.round(6))
    census = screen.pop_census()
    assert compute_severity(census, compute_reference(census, []), under_sum=False).max() < 1


def test_an_aggregate_of_one_client_stands_out(screen_training):
    secure_sum = {"name": "secagg", "threshold": 1}
    assert not screen_training(secure_sum)[0]
    screen = UploadScreen(LAYOUT, [1] * 8, aggregates=True)
    update = np.ones(LAYOUT.size, np.float32)
    for number, size in enumerate((8, 8, 1, 7, 8), 1):
        for client in range(size):
            screen.record_update(number, range(size), client, 1 / size, update, update)
        screen.record_aggregate(number, range(size), update)
    census = screen.pop_census()
    severity = compute_severity(census, compute_reference(census, []), under_sum=True)
    assert census.rounds[severity >= 1].tolist() == [3]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("kept_in_state", "noise_reuse"),
        ("seeded_by_round", "noise_reuse"),
        ("rounded_after_warm_up", "noise_shape"),
    ],
)
def test_faulty_noise_is_detected_in_any_round(screen_training, kind, cause):
    assert screen_training(make_noise(kind))[1] == {cause}


@pytest.mark.parametrize("stack", [["dp_sgd"], [make_noise("global_generator")]], ids=str)
def test_screening_changes_no_weight(screen_training, tmp_path, stack):
    data = toy.dataset(tmp_path / "same", (1,) * 12, toy.schema_of(["vector", "tokens"]), missing=0)
    expected = toy.train(*toy.federation(data, stack, MODEL, rounds=8))[-1].state.weights
    assert torch.equal(screen_training(*stack)[2].weights, expected)


@pytest.mark.parametrize(
    ("input_noise", "output_noise", "is_limited"),
    [(100, 0, True), (100, 100, False), (1, 1, False)],
)
def test_unread_tensors_matter_only_if_they_hold_more(input_noise, output_noise, is_limited):
    undefended, noise = np.random.default_rng(0).normal(size=(2, LAYOUT.size))
    scales = np.repeat([input_noise, input_noise, output_noise, output_noise], LAYOUT.sizes)
    bits = estimate_information(LAYOUT, undefended, [undefended + scales * noise])
    read = frozenset({"input", "bias"})
    assert bool(check_unread_tensors(LAYOUT, bits, read, frozenset())) == is_limited
    assert not check_unread_tensors(LAYOUT, bits, read, frozenset({"output"}))


@pytest.mark.parametrize(
    ("actual", "claimed", "is_limited"), [(5, 5, False), (0, 0, False), (0, 5, True), (5, 0, True)]
)
def test_the_attacks_noise_level_must_fit_the_real_upload(actual, claimed, is_limited):
    undefended, noise = np.random.default_rng(0).normal(size=(2, LAYOUT.size))
    estimate, deviation = undefended / 3 + actual * noise, np.full(LAYOUT.size, claimed)
    limitations = check_model_fit(LAYOUT, undefended, estimate, (estimate, estimate), deviation)
    assert bool(limitations) == is_limited
