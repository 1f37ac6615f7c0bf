import numpy as np
import pytest

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.splits import split_corpus
from fedmm_audit.errors import InputError


def make_group_names(*sizes):
    """Names in consecutive runs of the given sizes."""
    return np.repeat(np.arange(len(sizes)), sizes).astype(str)


def draw_splits(size, settings=None, **groupings):
    corpus = Corpus(sources={}, labels=[("a",)] * size, classes=("a",), **groupings)
    rows = split_corpus(corpus, DataSettings(**settings or {}))
    assert sorted(np.concatenate(list(rows.values()))) == list(range(size))
    return rows


def count_split_overlaps(names, rows, splits=("train", "dev", "test", "aux")):
    return sum(len(set(names[rows[name]])) for name in splits) - len(
        set(names[np.concatenate([rows[name] for name in splits])])
    )


def count_split_rows(rows):
    return {name: len(split_rows) for name, split_rows in rows.items()}


def test_each_fraction_is_taken_from_what_is_left():
    assert count_split_rows(draw_splits(1000)) == {"aux": 150, "test": 170, "dev": 68, "train": 612}


def test_zero_fractions_mean_no_split():
    rows = draw_splits(100, {"aux_fraction": 0, "dev_fraction": 0})
    assert count_split_rows(rows) == {"aux": 0, "test": 20, "dev": 0, "train": 80}


def test_the_seed_decides():
    assert np.array_equal(draw_splits(100)["test"], draw_splits(100)["test"])
    assert not np.array_equal(draw_splits(100)["test"], draw_splits(100, {"seed": 1})["test"])


def test_given_splits_are_kept_and_the_rest_drawn_from_train():
    rows = draw_splits(120, splits=["test"] * 15 + ["aux"] * 5 + ["train"] * 100)
    assert rows["test"].tolist() == list(range(15))
    assert rows["aux"].tolist() == list(range(15, 20))
    assert len(rows["dev"]) == 10


@pytest.mark.parametrize("grouping", ["subjects", "blocks"])
def test_a_unit_stays_in_one_split(grouping):
    names = make_group_names(*range(1, 21))
    rows = draw_splits(len(names), **{grouping: names})
    assert all(count_split_rows(rows).values())
    assert count_split_overlaps(names, rows) == 0


@pytest.mark.parametrize(("count", "dev_shares_subjects"), [(10, True), (60, False)])
def test_dev_takes_blocks_only_when_subjects_are_few(count, dev_shares_subjects):
    subjects, blocks = make_group_names(*[20] * count), make_group_names(*[2] * 10 * count)
    rows = draw_splits(len(subjects), subjects=subjects, clients=subjects, blocks=blocks)
    assert count_split_overlaps(blocks, rows) == 0
    assert count_split_overlaps(subjects, rows, ("train", "test", "aux")) == 0
    assert bool(count_split_overlaps(subjects, rows)) == dev_shares_subjects


def test_dev_costs_no_subject_where_the_given_test_split_shares_them():
    subjects = make_group_names(*[20] * 6)
    rows = draw_splits(120, subjects=subjects, splits=["test", "train", "train", "train"] * 30)
    assert len(set(subjects[rows["train"]])) == 5


@pytest.mark.parametrize("seed", range(10))
def test_huge_clients_are_not_made_public(seed):
    clients = make_group_names(1000, 1000, *[10] * 38)
    rows = draw_splits(len(clients), {"seed": seed}, clients=clients)
    assert (len(set(clients[rows["aux"]])), len(rows["aux"])) == (6, 60)


@pytest.mark.parametrize("clients", [make_group_names(300), make_group_names(100, 100, 100)])
def test_a_few_large_clients_give_up_records_instead(clients):
    rows = draw_splits(300, clients=clients)
    assert len(rows["aux"]) == 45
    assert set(clients[rows["train"]]) == set(clients)


def test_a_subject_at_two_clients_is_not_half_public():
    clients, subjects = make_group_names(*[10] * 40), np.tile(make_group_names(*[10] * 20), 2)
    rows = draw_splits(400, clients=clients, subjects=subjects)
    assert len(rows["aux"]) == 60
    assert count_split_overlaps(subjects, rows) == 0


def test_aux_and_dev_give_way_in_tiny_data():
    assert count_split_rows(draw_splits(2)) == {"aux": 0, "test": 1, "dev": 0, "train": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"splits": ["test"] * 10}, "nothing to train on"),
        ({"settings": {"test_fraction": 0}}, "test_fraction is 0"),
        ({"subjects": make_group_names(10)}, "nothing to test on.*single subject"),
    ],
)
def test_an_empty_split_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        draw_splits(10, **arguments)
