from itertools import product

import numpy as np
import pytest
from scipy.stats import binom, combine_pvalues

import toy
from fedmm_audit.scoring.rank_test import adjust_holm, combine_victims, rank_victim
from fedmm_audit.scoring.scorer import Scorer


def test_victims_who_rank_first_have_the_product_of_their_chances():
    victims = [rank_victim([-np.arange(size)]) for size in (10, 7, 3)]
    assert combine_victims(victims) == pytest.approx(1 / 210)


def test_two_candidates_give_the_binomial_test():
    victims = [rank_victim([np.array([won, 0.5])]) for won in [1] * 9 + [0] * 3]
    assert combine_victims(victims) == pytest.approx(binom.sf(8, 12, 0.5))


def test_many_decoys_give_fishers_method():
    ranks = (30, 400, 2500, 90)
    victims = [rank_victim([np.roll(-np.arange(10**4), 1 - rank)]) for rank in ranks]
    expected = combine_pvalues(np.array(ranks) / 10**4).pvalue
    assert combine_victims(victims) == pytest.approx(expected, rel=0.5)


def test_it_is_exact_over_every_choice_of_true_records_with_ties():
    lineups = [np.array([3, 3, 2, 1, 1.0]), np.array([5, 4, 4, 0.0]), np.array([1, 1, 1.0])]
    p_values = np.array(
        [
            combine_victims(
                rank_victim([np.roll(lineup, -index)])
                for lineup, index in zip(lineups, choice, strict=True)
            )
            for choice in product(*map(range, map(len, lineups)))
        ]
    )
    for level in np.unique(p_values):
        assert np.mean(p_values <= level + 1e-12) == pytest.approx(level)


@pytest.mark.parametrize("record_count", [2, 12])
def test_records_that_always_agree_raise_no_false_alarms(record_count):
    lineup = np.arange(200.0)
    p_values = [
        combine_victims([rank_victim([np.roll(lineup, index)] * record_count)])
        for index in range(200)
    ]
    assert 0 < np.mean(np.array(p_values) <= 0.05) <= 0.05


def test_holm_matches_a_worked_example():
    assert adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


@pytest.mark.parametrize(("source", "is_copy"), [(0, True), (1, False)])
def test_a_near_copy_must_be_of_the_victims_record(tmp_path, source, is_copy):
    data = toy.dataset(tmp_path, (1,) * 40, toy.schema_of(["pixels", "signal"]), missing=0)
    records = data.open()
    guesses = {name: values[source : source + 1] for name, values in records.values.items()}
    guesses["label"] = np.eye(3)[records.labels[source]]
    scores, _ = Scorer(data, records.take(data.aux)).score(0, (0,), guesses)
    copies = {row["modality"]: row["near_copy"] for row in scores}
    assert copies == {"label": False, "pixels": is_copy, "signal": is_copy}


def test_a_copy_that_matches_a_decoy_as_well_is_no_near_copy(tmp_path):
    data = toy.dataset(tmp_path, (1,) * 6, toy.schema_of(["pixels"]), missing=0)
    records = toy.random_records(data.schema, 46, missing=0)
    records.values["pixels"][3], records.labels[3] = records.values["pixels"][0], records.labels[0]
    records.save(tmp_path)
    guesses = {"pixels": records.values["pixels"][:1], "label": np.eye(3)[0]}
    scores, _ = Scorer(data, records.take(data.aux)).score(0, (0,), guesses)
    assert not any(row["near_copy"] for row in scores)
