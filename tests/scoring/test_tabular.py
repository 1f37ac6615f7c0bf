from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

import toy
from fedmm_audit.data.records import Schema
from fedmm_audit.scoring import tabular
from fedmm_audit.scoring.baselines import Baselines
from fedmm_audit.scoring.examples import describe_example, describe_unscored
from fedmm_audit.scoring.leakage import Truth, metrics_for
from fedmm_audit.scoring.rank_test import combine_victims
from fedmm_audit.scoring.scorer import Scorer

TABLE = toy.TABLE


def draw_records(count, seed=0, modality=TABLE):
    return toy.random_records(Schema((modality,), ("a",)), count, seed, missing=0)


def draw_rows(count, seed=0, modality=TABLE):
    return draw_records(count, seed, modality).values["tabular"]


def match_naively(row, guess):
    is_missing = guess[7] > 0.5
    return [
        abs(row[0] - guess[0]) <= 0.319,
        row[1 + guess[1:6].argmax()] == 1,
        is_missing if row[7] else not is_missing and abs(row[6] - guess[6]) <= 0.319,
        abs(row[8] - guess[8]) <= 0.319,
        row[9 + guess[9:].argmax()] == 1,
    ]


@pytest.mark.parametrize("seed", range(8))
def test_scores_equal_the_best_of_all_assignments(seed):
    rows, rng = draw_rows(5, seed), np.random.default_rng(seed)
    guesses = rng.permutation(rows + 0.3 * rng.normal(size=rows.shape))[: 3 + seed % 3]
    assignments = np.array(
        [
            [match_naively(rows[row], guess) for row, guess in zip(order, guesses, strict=True)]
            for order in permutations(range(5), len(guesses))
        ]
    )
    truth = Truth(TABLE, rows, np.ones(5, int))
    expected = assignments.mean((1, 2)).max()
    assert truth.compute_quality("cell_accuracy", guesses) == pytest.approx(expected)
    assert tabular.match_cells(TABLE, rows, guesses)[2].mean() == pytest.approx(expected)
    assert truth.compute_quality("row_match", guesses) == assignments.all(2).mean(1).max()


def test_a_number_matches_within_the_tolerance():
    guesses = draw_rows(1).repeat(5, 0)
    guesses[:, 0] += [0.318, -0.318, 0.32, np.nan, np.inf]
    shares = tabular.compute_cell_shares(TABLE, draw_rows(1), guesses)
    assert shares.tolist() == [[1, 1, 0.8, 0.8, 0.8]]


@pytest.mark.parametrize("count", [1, 16])
def test_the_baseline_beats_the_mean_and_random_rows(count):
    aux = draw_records(400)
    baseline = Baselines(TABLE, aux).best("cell_accuracy", count, count)
    clients = draw_rows(1600, seed=1).reshape(-1, count, 12)[:400]

    def score_clients(guesses):
        return np.mean([tabular.score_rows("cell_accuracy", TABLE, c, guesses) for c in clients])

    mean = np.tile(aux.values["tabular"].mean(0), (count, 1))
    rivals = (mean, draw_rows(count, seed=2))
    assert score_clients(baseline) >= max(map(score_clients, rivals)) - 0.03


def score_victims(directory, make_guesses):
    data = toy.table_dataset(directory, (1,) * 150)
    records = data.open()
    scorer = Scorer(data, records.take(data.aux))
    for victim in range(12):
        guesses = make_guesses(records.values["tabular"][data.clients[victim]], victim)
        rows, _ = scorer.score(victim, (victim,), {"tabular": guesses, "label": np.ones(3)})
        yield {row["metric"]: row for row in rows if row["modality"] == "tabular"}


def test_true_rows_are_a_leak_and_independent_rows_are_none(tmp_path):
    exact = list(score_victims(tmp_path, lambda rows, _: rows))
    assert tuple(exact[0]) == metrics_for(TABLE)
    assert all(row["value"] == 1 for scores in exact for row in scores.values())
    assert all(scores["cell_accuracy"]["near_copy"] for scores in exact)
    assert combine_victims(scores["cell_accuracy"]["rank_score"] for scores in exact) < 1e-6

    baseline_scores = list(score_victims(tmp_path, lambda _, victim: draw_rows(1, 100 + victim)))
    assert not any(scores["cell_accuracy"]["near_copy"] for scores in baseline_scores)
    assert (
        combine_victims(scores["cell_accuracy"]["rank_score"] for scores in baseline_scores) > 0.01
    )


def test_column_scores_single_out_the_recovered_column(tmp_path):
    def keep_age(rows, _):
        return np.column_stack([rows[:, :1], np.tile([0, 0, 0, 0, 1, 9, 0, 9, 0, 0, 1], (1, 1))])

    for scores in score_victims(tmp_path, keep_age):
        names, values, baselines = zip(*scores["cell_accuracy"]["by_column"], strict=True)
        assert dict(zip(names, values, strict=True)) == {name: name == "age" for name in names}
        assert np.mean(baselines) == pytest.approx(scores["cell_accuracy"]["baseline"])


def test_an_exact_match_among_few_possible_rows_is_no_near_copy():
    columns = (toy.COLUMNS[1],) * 3
    modality = replace(TABLE, shape=(15,), columns=columns)
    rows = draw_rows(60, modality=modality)
    lineup = np.vstack([rows[:1], rows[(rows != rows[0]).any(1)]])
    assert not tabular.is_near_copy(modality, lineup, rows[:1], 10)


def test_an_example_holds_cells_as_text():
    row = np.float32([[0.5, 0, 1, 0, 0, 0, 0, 1, 0.31, 1, 0, 0]])
    guess = np.float32([[0.62345, 0, 0, 0, 0, 1, -1, 0, 0.31, 0.6, 0.4, 0]])
    example = describe_example(Truth(TABLE, row, np.ones(1, int)), guess, guess)
    assert example["original"] == ["45", "Oslo", "(missing)", "2020-02-01", "false"]
    assert example["reconstruction"] == ["46.23", "(other)", "58", "2020-02-01", "false"]
    assert example["matches"] == [True, False, False, True, True]
    assert not describe_unscored(TABLE, guess).keys() & {"original", "matches"}
