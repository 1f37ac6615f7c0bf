import numpy as np
import pytest
import torch
from scipy.stats import binomtest, chisquare

import toy
from fedmm_audit import InputError
from fedmm_audit.config.robustness import NoiseSettings
from fedmm_audit.data.noise import apply_noise, draw_transition_matrix
from fedmm_audit.streams import derive_rng

PAIR = toy.schema_of(["vector", "tokens"])


def matches_rate(hits, rate):
    return binomtest(int(np.sum(hits)), np.size(hits), rate).pvalue > 0.002


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy.dataset(tmp_path_factory.mktemp("noise"), (10,) * 600, PAIR, missing=0)


def get_missing_mask(noisy):
    return np.array(
        [lengths[:6000].reshape(600, 10) == 0 for lengths in noisy.open().lengths.values()]
    )


@pytest.mark.parametrize("per", ["client", "record"])
def test_modalities_go_missing_independently(data, per):
    noisy = apply_noise(data, NoiseSettings(missing_modality=0.3, missing_per=per), 0)
    first, second = draws = get_missing_mask(noisy)
    assert noisy.realised == {"missing_modality_rate": pytest.approx(draws.mean())}
    assert matches_rate(draws[:, :, 0], 0.3)
    assert matches_rate(first[:, 0] & second[:, 0], 0.09)
    # Neither the next client's draw, nor that of the client with twice the number.
    assert matches_rate(first[::2, 0] & first[1::2, 0], 0.09)
    assert matches_rate(first[::2, 0] & second[:300, 0], 0.09)
    assert matches_rate(first[:, 0] & first[:, 1], 0.3 if per == "client" else 0.09)
    assert sum(map(len, noisy.clients)) == (~(first & second)).sum()


def test_each_emulator_has_a_separate_stream_and_spares_other_splits(data):
    one_noise = apply_noise(data, NoiseSettings(missing_modality=0.3), 0)
    all_noises = apply_noise(
        data, NoiseSettings(missing_modality=0.3, missing_label=0.2, label_error=0.4), 0
    )
    assert np.array_equal(get_missing_mask(one_noise), get_missing_mask(all_noises))
    assert not np.array_equal(
        get_missing_mask(one_noise),
        get_missing_mask(apply_noise(data, NoiseSettings(missing_modality=0.3), 1)),
    )
    kept = np.isin(np.concatenate(one_noise.clients), np.concatenate(all_noises.clients))
    is_mislabelled = (all_noises.open().labels != data.open().labels)[
        np.concatenate(one_noise.clients)
    ]
    assert matches_rate(~kept, 0.2)
    assert matches_rate(is_mislabelled[kept], 0.4)
    assert matches_rate(is_mislabelled[~kept], 0.4)
    others = np.arange(6000, 6040)
    np.testing.assert_equal(vars(all_noises.open().take(others)), vars(data.open().take(others)))


@pytest.mark.parametrize("classes", [2, 3, 4, 8, 51])
def test_a_matrix_has_the_requested_rate_and_sparsity(classes):
    matrix = draw_transition_matrix(
        classes, NoiseSettings(label_error=0.3), np.random.default_rng(0)
    )
    np.testing.assert_allclose([matrix.sum(1), matrix.diagonal() + 0.3], 1)
    assert (matrix == 0).sum() == (0 if classes == 2 else round(0.4 * classes * (classes - 1)))


def test_a_clients_labels_follow_its_matrix(tmp_path):
    data, noise = toy.dataset(tmp_path, (6000,), PAIR, missing=0), NoiseSettings(label_error=0.3)
    before, after = (
        variant.open().labels[:6000] for variant in (data, apply_noise(data, noise, 0))
    )
    for label, row in enumerate(draw_transition_matrix(3, noise, derive_rng(0, "label error", 0))):
        counts = np.bincount(after[before == label], minlength=3)
        assert not counts[row == 0].any()
        assert chisquare(counts[row > 0], counts.sum() * row[row > 0]).pvalue > 0.002


def test_each_of_several_labels_moves_by_itself(tmp_path):
    data = toy.dataset(tmp_path, (10,) * 300, toy.schema_of(["vector"], True), missing=0)
    before, after = (
        variant.open().labels[:3000]
        for variant in (data, apply_noise(data, NoiseSettings(label_error=0.3), 0))
    )
    assert matches_rate((before != after).any(1)[before.sum(1) == 1], 0.3)
    assert (after.sum(1) <= before.sum(1)).all()
    assert after[before.any(1)].any(1).all()


def test_rate_zero_is_the_clean_run_and_a_missing_modality_has_no_gradient(tmp_path):
    data = toy.dataset(tmp_path, (3,) * 8, PAIR, missing=0)
    assert apply_noise(data, NoiseSettings(missing_per="record"), 0) is data
    noisy = apply_noise(data, NoiseSettings(missing_modality=0.5), 0)
    federation, schedule = toy.federation(noisy, weight_decay=0, rounds=1)
    for upload in toy.train(federation, schedule)[0].observation.uploads:
        row = noisy.clients[upload.clients[0]][0]
        parts = federation.model.layout.split(upload.update)
        for name, lengths in noisy.open().lengths.items():
            assert torch.any(parts[f"encoder.{name}.entry.weight"]) == (lengths[row] > 0)
    assert noisy.realised["missing_modality_rate"] > 0


@pytest.mark.parametrize("key", ["missing_modality", "missing_label"])
def test_nothing_left_is_bad_input(data, key):
    with pytest.raises(InputError, match="leave no record to train on"):
        apply_noise(data, NoiseSettings(**{key: 1}), 0)
