import numpy as np
import pandas as pd
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn import metrics

import toy
from fedmm_audit.data.records import Schema
from fedmm_audit.scoring import similarity
from fedmm_audit.scoring.baselines import Baselines, compute_baseline_label_counts, intern_baselines
from fedmm_audit.scoring.leakage import Truth, compute_reidentification
from fedmm_audit.scoring.scorer import Scorer
from fedmm_audit.tasks.factory import build_task
from fedmm_audit.tasks.utility import average_estimates, build_jackknife_weights


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("channels", [1, 3])
def test_image_scores_match_scikit_image(rng, channels):
    truth = rng.random((1, channels, 20, 20))
    guess = (truth + 0.2 * rng.normal(size=truth.shape)).clip(0, 1)
    assert similarity.psnr(truth, guess)[0, 0] == pytest.approx(
        peak_signal_noise_ratio(truth, guess)
    )
    expected = structural_similarity(truth[0], guess[0], channel_axis=0, data_range=1)
    assert similarity.ssim(truth, guess)[0] == pytest.approx(expected)
    assert similarity.psnr(truth, truth)[0, 0] == 60


def test_snr_leaves_out_padding(rng):
    truth = rng.normal(size=(1, 10, 2)) * (np.arange(10) < 6)[:, None]
    guesses = np.concatenate([0 * truth, 0.9 * truth])
    guesses[:, 6:] = 99
    np.testing.assert_allclose(similarity.snr(truth, guesses, np.array([6])), [[0, 20]], atol=1e-6)


def test_a_flat_signal_scores_as_the_baseline_does():
    guesses = np.float32([0, 0.1]).reshape(2, 1, 1).repeat(4, 1)
    assert similarity.snr(np.zeros((1, 4, 1)), guesses, np.array([4])).tolist() == [[0, 0]]


def test_token_f1_ignores_padding_and_repeats():
    assert similarity.token_f1(np.array([[4, 4, 7, 0], [9, 0, 0, 0]]), np.array([4, 5])) == 0.4


def test_each_reconstruction_serves_one_record(rng):
    values = rng.random((3, 3, 10, 10))
    truth = Truth(toy.MODALITIES["pixels"], values, np.ones(3, int))
    assert truth.compute_quality("psnr", values[::-1]) == 60
    assert truth.compute_quality("psnr", values[[0, 0, 0]]) < 26


def test_reidentification_is_chance_for_a_reconstruction_that_says_nothing(rng):
    values = rng.random((10, 3, 10, 10))
    lineup = Truth(toy.MODALITIES["pixels"], values, np.ones(10, int))
    guesses = (values[:1] / 2, values[1:2], np.ones_like(values[:1]))
    shares = [compute_reidentification([lineup.compute_similarity(guess)]) for guess in guesses]
    assert shares == pytest.approx([1, 0, 0.1])


def test_baselines_are_shared_only_between_equal_auxiliary_records():
    schema = toy.schema_of(["pixels"])
    first, again, other = (
        intern_baselines(Baselines(schema.modalities[0], toy.random_records(schema, 9, seed)))
        for seed in (0, 0, 1)
    )
    assert first is again
    assert first is not other


def test_the_baseline_is_the_best_candidate_on_auxiliary_data():
    schema = toy.schema_of(["pixels", "tokens"])
    aux = toy.random_records(schema, 60, missing=0)
    aux.values["pixels"][:40] = 1
    aux.values["tokens"][:, 0] = 7
    assert Baselines(schema.modalities[0], aux).best("psnr", 1, 1).min() > 0.99
    assert Baselines(schema.modalities[1], aux).best("token_f1", 1, 1).tolist() == [7]
    assert compute_baseline_label_counts(np.array([0.2, 0.5, 0.3]), 1, False).tolist() == [0, 1, 0]
    assert compute_baseline_label_counts(np.array([0.2, 0.5, 0.3]), 10, False).tolist() == [2, 5, 3]


def test_a_perfect_attack_gets_full_marks_and_skips_missing_modalities(tmp_path):
    data = toy.dataset(tmp_path, sizes=(1,) * 40)
    records = data.open()
    scorer = Scorer(data, records.take(data.aux))
    for victim in range(8):
        victim_records = records.take(data.clients[victim])
        guesses = victim_records.values | {
            "tokens": similarity.token_set(victim_records.values["tokens"])
        }
        scores, _ = scorer.score(
            victim,
            (victim,),
            guesses | {"label": np.bincount(victim_records.labels, minlength=3)},
            {"tokens": [row[row > 0] for row in victim_records.values["tokens"]]},
        )
        assert {s["modality"] for s in scores} == {
            "label",
            *(m for m, n in victim_records.lengths.items() if n[0]),
        }
        for score in scores:
            assert score["value"] == pytest.approx(
                60 if score["metric"] in ("psnr", "snr") else 1
            ), score


def test_a_reconstruction_that_saw_no_update_shows_no_leak_in_any_metric(tmp_path):
    data = toy.dataset(tmp_path, (1,) * 200, toy.schema_of(["pixels", "tokens"]), missing=0)
    records = data.open().take(np.arange(240))
    # White is the better guess for a third of the images, and no word is found.
    records.values["pixels"][::3] = 0.97
    records.save(tmp_path)
    records.values["pixels"][data.aux] *= 0.5
    scorer = Scorer(data, records.take(data.aux))
    guesses = {
        "pixels": np.ones((1, 3, 10, 10)),
        "tokens": np.arange(0),
        "label": np.array([1, 0, 0]),
    }
    scores = pd.DataFrame(s for v in range(96) for s in scorer.score(v, (v,), guesses)[0])
    means = scores.groupby(["modality", "metric"])[["value", "baseline"]].mean()
    assert means.value["pixels", "leaked_share"] > 0.3
    shares = means[
        means.index.get_level_values("metric").isin(["leaked_share", "reidentification"])
    ]
    assert (shares.value - shares.baseline).abs().max() < 0.06


def make_task(classes, multi_label=False):
    return build_task(Schema((), tuple(classes), multi_label))


def test_utility_matches_scikit_learn(rng):
    labels, scores = rng.integers(0, 4, 200), rng.integers(0, 5, (200, 4)).astype(float)
    scores[np.arange(200), labels] += 1
    actual, guessed = make_task("abcd").score_predictions(scores, labels), scores.argmax(1)
    assert {name: value[0] for name, value in actual.items()} == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, guessed),
            "macro_f1": metrics.f1_score(labels, guessed, average="macro"),
            "uar": metrics.balanced_accuracy_score(labels, guessed),
            "auc": metrics.roc_auc_score(np.eye(4)[labels], scores),
        }
    )


def test_multi_label_utility_matches_scikit_learn(rng):
    targets = rng.random((100, 3)) < 0.4
    scores = 0.3 * targets + 0.7 * rng.random((100, 3))
    task = make_task("abc", multi_label=True)
    actual = task.score_predictions(scores, targets)
    assert actual["macro_f1"] == pytest.approx(
        metrics.f1_score(targets, scores > 0.5, average="macro")
    )
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(targets, scores > 0.5))
    assert task.score_predictions(task.predict_baseline(targets, 100), targets)["auc"] == 0.5


def test_the_test_sets_variance_counts_subjects_not_records():
    right = np.repeat([1, 1, 1, 0, 1, 0, 1, 1], 25)
    weights = build_jackknife_weights(np.arange(200) // 25)
    scores = make_task("ab").score_predictions(np.eye(2)[right], np.ones(200, int), weights)
    _, variance = average_estimates([scores])["accuracy"]
    assert variance == pytest.approx(0.75 * 0.25 / 7)
