from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru
from fedmm_audit.attacks.reconstruction.solving import solve_modality
from fedmm_audit.data.records import Modality, Schema
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring.leakage import Truth

TEXT = replace(toy.MODALITIES["tokens"], shape=(7,))
FRAMES = Modality("frames", "video", "sequence", (9, 200))
VECTOR = Modality("vector", "image", "vector", (40,))
FILTERS = (32, 64, 128)


def pruning(ratio):
    return [{"name": "pruning", "ratio": ratio}]


def upload(directory, modality, size, defense=(), change=None, **model):
    """The arguments of `solve` for one client of `size` records, and those records."""
    data = toy.dataset(directory, (size,), Schema((modality,), ("a", "b", "c")), missing=0)
    records = data.open().take(np.arange(size + 40))
    if change:
        change(records.values[modality.name], records.lengths[modality.name])
        records.save(directory)
    model = {"hidden": 48, "embedding": 16, "dropout": 0.1} | model
    federation, _ = toy.federation(data, defense, model, batch_size=16)
    observation = federation.run_round(federation.initial_state(), Cohort((0,))).observation
    defenses = federation.pipeline.defenses
    knowledge = AttackerKnowledge(
        federation.model, federation.settings, defenses, sample_auxiliary_records(data)
    )
    evidence = ObservationModel(observation, knowledge).compute_gradient_bounds(
        observation.uploads[0]
    )
    truth = Truth(modality, *records.take(np.arange(size)).present(modality.name))
    return (
        modality,
        knowledge.model.layout.split(observation.weights),
        evidence,
        size,
        knowledge,
    ), truth


def texts(*rows):
    def change(values, lengths):
        for index, row in enumerate(rows):
            values[index], lengths[index] = np.pad(row, (0, 7 - len(row))), len(row)

    return change


def smooth(*signal_lengths):
    def change(values, lengths):
        lengths[:] = np.resize(signal_lengths, len(lengths))
        noise = np.random.default_rng(0).normal(size=values.shape)
        used = np.arange(values.shape[1]) < lengths[:, None]
        values[:] = gaussian_filter1d(2.7 * noise, 2, axis=1) * used[..., None]

    return change


def test_the_gru_follows_the_models_and_its_jacobian_follows_it(tmp_path):
    (_, weights, evidence, _, knowledge), _ = upload(tmp_path, FRAMES, 1)
    encoder, spec = knowledge.model.module.encoder.frames, knowledge.model.encoders["frames"].gru
    gru, inputs = Gru.read(spec, weights, evidence), np.random.default_rng(0).random((4, 200))
    expected = encoder(torch.tensor(inputs).float()[None], torch.tensor([4]))[0][0].detach()
    states = gru.compute_states(inputs, np.arange(4) == 0)
    np.testing.assert_allclose(states[1:], expected[:-1], atol=1e-5)

    by_input, by_state = gru.compute_jacobians(inputs[2], states[2])
    moved = gru.step(inputs[2] + 1e-6 * inputs[0], states[2] + 1e-6 * states[1])
    slope = by_input @ inputs[0] + by_state @ states[1]
    np.testing.assert_allclose((moved - states[3]) / 1e-6, slope, atol=1e-4)


@pytest.mark.parametrize(
    "rows",
    [[(9, 4, 9, 9, 30, 4, 2)], [(5, 6, 7, 8), (5, 6, 9), (8, 7, 6, 5, 5), (41,)]],
    ids=["repeats", "shared starts"],
)
def test_texts_come_back_in_order(tmp_path, rows):
    guess = solve_modality(*upload(tmp_path, TEXT, len(rows), change=texts(*rows))[0])
    assert sorted(tuple(text) for text in guess.texts) == sorted(rows)
    assert guess.loss < 1e-6


@pytest.mark.parametrize("rows", [[(9, 4, 30, 2, 17, 5)], [(9, 4, 30), (2, 17, 5)]], ids=str)
def test_word_order_outlives_pruning(tmp_path, rows):
    guess = solve_modality(*upload(tmp_path, TEXT, len(rows), pruning(0.7), texts(*rows))[0])
    assert sorted(tuple(text) for text in guess.texts) == sorted(rows)


@pytest.mark.parametrize(
    ("modality", "size"), [(FRAMES, 1), (FRAMES, 4), (VECTOR, 1), (VECTOR, 6)], ids=str
)
def test_frozen_features_are_exact_under_an_unknown_scale(tmp_path, modality, size):
    def change(values, lengths):
        lengths[:] = lengths.clip(min=2 if modality.has_steps else 1)
        values[:] = 0.6 * values - 0.2 * (values > 0)

    clipping = [{"name": "clipping", "clip": 0.01}]
    arguments, truth = upload(tmp_path, modality, size, clipping, change, hidden=96)
    guess = solve_modality(*arguments)
    assert truth.pair(guess.values)[2].min() > 50
    assert not guess.limitations


@pytest.mark.parametrize("modality", [FRAMES, VECTOR], ids=str)
def test_pruned_features_are_left_to_the_search(tmp_path, modality):
    assert solve_modality(*upload(tmp_path, modality, 2, pruning(0.9))[0]) is None


@pytest.mark.parametrize(
    ("shape", "lengths", "size", "least"),
    [((64, 3), (64,), 3, 25), ((60, 20), (40, 24, 60), 2, 20), ((560, 3), (560,), 1, 10)],
    ids=["batch", "unknown lengths", "more positions than channels"],
)
def test_signals_are_solved_through_the_gru(tmp_path, shape, lengths, size, least):
    signal = Modality("signal", "signal", "signal", shape)
    arguments, truth = upload(
        tmp_path, signal, size, (), smooth(*lengths), filters=FILTERS, hidden=96
    )
    assert truth.pair(solve_modality(*arguments).values)[2].min() > least


def test_a_blurred_signal_is_no_evidence_about_the_defense(tmp_path):
    signal, noise = Modality("signal", "signal", "signal", (64, 3)), {"name": "gaussian"}
    arguments, _ = upload(
        tmp_path, signal, 1, [noise | {"deviation": 3e-6}], smooth(64), filters=FILTERS
    )
    assert solve_modality(*arguments).limitations


@pytest.mark.parametrize(
    "modality", [TEXT, FRAMES, VECTOR, toy.MODALITIES["signal"]], ids=lambda m: m.form
)
def test_a_missing_modality_yields_nothing(tmp_path, modality):
    def change(values, lengths):
        values[:2], lengths[:2] = 0, 0

    guess = solve_modality(*upload(tmp_path, modality, 2, change=change)[0])
    assert guess is None or not len(guess.values)
