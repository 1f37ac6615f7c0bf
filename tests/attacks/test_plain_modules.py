"""`adaptive` on users' modules."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

import toy
from fedmm_audit.attacks.reconstruction import signals
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Modality, Schema
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.limitations import Cause, Limitation
from held_out_models import SIGNAL_MODELS, TEXT_MODELS
from module_scores import build_federation, score_adaptive, select_victims
from toy_attacks import first_round, reconstruct
from twin_models import convert_weights

CLASSES = ("a", "b", "c")
TEXT = replace(toy.MODALITIES["tokens"], shape=(16,))


def build_signal_data(directory, client_count, steps=64):
    schema = Schema((Modality("signal", "signal", "signal", (steps, 3)),), CLASSES)
    data = toy.dataset(directory, (1,) * client_count, schema, missing=0)
    records = data.open().take(np.arange(client_count + 40))
    noise = np.random.default_rng(0).normal(size=records.values["signal"].shape)
    records.values["signal"][:] = gaussian_filter1d(2.7 * noise, 2, axis=1)
    records.lengths["signal"][:] = steps
    records.save(directory)
    return data


def build_data(directory, modality, sizes):
    return toy.dataset(directory, sizes, Schema((modality,), CLASSES), missing=0)


def assert_twin_scores_alike(data, twin_name, tolerance, min_score):
    built_in, twin = build_federation(data), build_federation(data, f"twin_models:{twin_name}")
    weights = convert_weights(built_in.model, built_in.model.initial_weights, twin.model)
    batch = gather_batch(data.schema, data.open(), [data.clients[0]])
    gradient = built_in.model.compute_gradients(built_in.model.initial_weights[None], batch)[0]
    torch.testing.assert_close(
        twin.model.compute_gradients(weights[None], batch)[0],
        convert_weights(built_in.model, gradient, twin.model),
    )
    expected = score_adaptive(built_in, data).mean()
    assert expected > min_score
    assert score_adaptive(twin, data, weights).mean() == pytest.approx(expected, abs=tolerance)


def test_the_sensor_network_leaks_alike_as_a_plain_module(tmp_path):
    assert_twin_scores_alike(build_signal_data(tmp_path, 4), "SensorTwin", 1, 50)


def test_the_text_network_leaks_alike_as_a_plain_module(tmp_path):
    assert_twin_scores_alike(build_data(tmp_path, TEXT, (1,) * 8), "TextTwin", 0.02, 0.95)


def test_the_image_network_leaks_alike_as_a_plain_module(cache):
    scenario = load_scenario("dlg_vs_pruning", {"data.modalities": ["image"]})
    data = select_victims(prepare(scenario.variants[0].setup.data, cache), 4)
    assert_twin_scores_alike(data, "ImageTwin", 1, 25)


@pytest.mark.parametrize("name", SIGNAL_MODELS)
def test_other_conv_gru_modules_reach_30_db(tmp_path, name):
    data = build_signal_data(tmp_path, 2)
    assert score_adaptive(build_federation(data, f"held_out_models:{name}"), data).min() > 30


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_other_embedding_gru_modules_reveal_word_order(tmp_path, name):
    data = build_data(tmp_path, TEXT, (1,) * 8)
    assert score_adaptive(build_federation(data, f"held_out_models:{name}"), data).mean() > 0.9


@pytest.mark.parametrize("name", ["GeluGru", "UnbiasedGru", "FlattenedSignal", "ConvLstm"])
def test_signals_are_solved_beyond_the_conv_gru_pattern(tmp_path, name):
    data = build_signal_data(tmp_path, 1, steps=32)
    assert score_adaptive(build_federation(data, f"pattern_models:{name}"), data).min() > 30


def test_an_unmatched_layer_is_named_and_attacked_by_gradient_matching(tmp_path):
    data = build_signal_data(tmp_path, 1, steps=8)
    federation = build_federation(data, "pattern_models:RawLstm")
    assert score_adaptive(federation, data, steps=5, matching_steps=150).min() > 15
    attack = {"name": "adaptive", "steps": 1, "prior_steps": 0, "matching_steps": 1}
    (guesses,) = reconstruct(attack, federation, data, first_round(federation))
    expected = Limitation(Cause.UNSUPPORTED_LAYER, "LSTM at `encoder.rnn`")
    assert expected in guesses["signal"].limitations


def test_a_signal_reports_the_tensors_that_were_read(tmp_path):
    data = build_signal_data(tmp_path, 1, steps=32)
    federation = build_federation(data, "held_out_models:WideKernels")
    attack = {"name": "adaptive", "prior_steps": 0}
    (guesses,) = reconstruct(attack, federation, data, first_round(federation))
    assert guesses["label"].tensors_read == {"output.weight"}
    assert guesses["signal"].tensors_read == set(federation.model.layout.shapes) - {"output.weight"}
    assert not guesses["signal"].limitations


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_labels_are_read_from_signed_features_with_or_without_a_bias(tmp_path, name):
    data = build_data(tmp_path, TEXT, (1,) * 10)
    federation = build_federation(data, f"held_out_models:{name}")
    results = reconstruct("adaptive", federation, data, first_round(federation))
    assert [result["label"].values.argmax() for result in results] == list(data.open().labels[:10])


def test_label_counts_of_a_batch_need_no_bias(tmp_path):
    data = build_data(tmp_path, toy.MODALITIES["vector"], (4, 4, 4))
    federation = build_federation(data, "pattern_models:Perceptron")
    results = reconstruct("adaptive", federation, data, first_round(federation))
    for rows, result in zip(data.clients, results, strict=True):
        expected = np.bincount(data.open().labels[rows], minlength=3)
        assert result["label"].values.tolist() == expected.tolist()


@pytest.mark.parametrize("form", ["vector", "pixels", "signal"])
def test_a_perceptron_reveals_its_scaled_input(tmp_path, form):
    data = build_data(tmp_path, toy.MODALITIES[form], (1, 1))
    assert score_adaptive(build_federation(data, "pattern_models:Perceptron"), data).min() > 50


def test_the_image_search_follows_strides_and_uneven_padding(tmp_path):
    data = build_data(tmp_path, toy.MODALITIES["pixels"], (1, 1))
    # The mean of these images of noise scores 10.8 dB.
    assert score_adaptive(build_federation(data, "pattern_models:StridedImage"), data).min() > 20


@pytest.mark.parametrize("defense", [[], [{"name": "gaussian", "deviation": 1e-7}]], ids=str)
def test_the_image_search_reads_the_dropout_mask_of_its_features(tmp_path, defense):
    data = build_data(tmp_path, toy.MODALITIES["pixels"], (1, 1))
    federation, _ = toy.federation(
        data, defense, {"architecture": "pattern_models:DroppedFeatures"}
    )
    assert score_adaptive(federation, data).min() > 18


@pytest.mark.parametrize("matching_loss", [0.1, 1.0], ids=["accepted", "rejected"])
def test_a_signal_that_misses_an_exact_gradient_has_a_limitation(
    tmp_path, monkeypatch, matching_loss
):
    monkeypatch.setattr(
        signals, "invert_conv_stack", lambda *_: ([np.zeros((32, 3))], matching_loss)
    )
    data = build_signal_data(tmp_path, 1, steps=32)
    federation = build_federation(data, "held_out_models:WideKernels")
    attack = {"name": "adaptive", "steps": 1, "prior_steps": 0}
    (guesses,) = reconstruct(attack, federation, data, first_round(federation))
    assert Limitation(Cause.SOLVER_NOT_CONVERGED) in guesses["signal"].limitations
