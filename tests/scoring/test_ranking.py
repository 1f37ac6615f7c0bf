import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from fedmm_audit.scoring.ranking import Ranking, allowed_tpr, has_enough_nonmembers, measure_ranking
from fedmm_audit.scoring.similarity import rouge_l


def simulate_game(shift, seed=0, count=400, clients=40, seeds=3):
    rng = np.random.default_rng(seed)
    members, clusters = rng.random(count * seeds) < 0.5, np.arange(count * seeds) % clients
    scores = rng.normal(size=len(members)) + shift * members
    return Ranking(scores, members, clusters, np.arange(len(members)) // count)


def test_measures_equal_scikit_learns_and_keep_ties_together():
    ranking = simulate_game(1.5)
    ranking = Ranking(ranking.scores.round(), ranking.members, ranking.clusters, ranking.seeds)
    false, true, _ = roc_curve(ranking.members, ranking.scores, drop_intermediate=False)
    assert ranking.compute_metric("auc")[0] == pytest.approx(
        roc_auc_score(ranking.members, ranking.scores)
    )
    assert ranking.compute_metric("tpr_at_1pct_fpr")[0] == pytest.approx(true[false <= 0.01].max())
    weights = np.random.default_rng(0).integers(0, 3, (1, len(ranking.scores)))
    expected = roc_auc_score(ranking.members, ranking.scores, sample_weight=weights[0])
    assert ranking.compute_metric("auc", weights)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "shift", "truth"),
    [
        ("auc", 0, 0.5),
        ("auc", 1, norm.cdf(0.5**0.5)),
        ("tpr_at_1pct_fpr", 0, 0.01),
        ("tpr_at_1pct_fpr", 2, norm.sf(norm.isf(0.01) - 2)),
        ("worst_client_auc", 0, 0.5),
    ],
)
def test_intervals_cover_the_truth(metric, shift, truth):
    actual = [
        measure_ranking(metric, simulate_game(shift, seed, 200, 20)).score for seed in range(40)
    ]
    assert np.mean([interval.low <= truth <= interval.high for interval in actual]) >= 0.925


def test_one_leaking_client_shows_where_the_mean_does_not():
    ranking = simulate_game(0)
    ranking.scores[(ranking.clusters == 7) & ranking.members] += 9
    assert measure_ranking("worst_client_auc", ranking).shown
    assert not measure_ranking("auc", ranking).shown


def test_an_attribute_that_labels_explain_is_no_leak():
    ranking = simulate_game(2, seeds=1)
    assert measure_ranking("auc", ranking, baseline_scores=np.zeros(400)).shown
    explained = measure_ranking("auc", ranking, baseline_scores=ranking.scores)
    assert not explained.shown
    assert explained.baseline > 0.85


def test_a_rate_needs_enough_nonmembers():
    assert has_enough_nonmembers(simulate_game(0), "tpr_at_1pct_fpr")
    assert not has_enough_nonmembers(simulate_game(0), "tpr_at_0.1pct_fpr")


def test_randomized_response_meets_the_bound():
    lie = 1 / (1 + np.e)
    assert allowed_tpr(lie, 1.0, 0.0) == pytest.approx(1 - lie)


def test_rouge_l_equals_the_table_of_common_subsequences():
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, 5, rng.integers(1, 80)) for _ in range(8)]

    def compute_reference_rouge(first, second):
        table = np.zeros((len(first) + 1, len(second) + 1))
        for i, j in np.ndindex(len(first), len(second)):
            grown = table[i, j] + (first[i] == second[j])
            table[i + 1, j + 1] = max(grown, table[i, j + 1], table[i + 1, j])
        return 2 * table[-1, -1] / (len(first) + len(second))

    np.testing.assert_allclose(
        rouge_l(texts, texts), [[compute_reference_rouge(a, b) for b in texts] for a in texts]
    )
