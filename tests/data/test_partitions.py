import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmm_audit.config.data import PartitionSettings
from fedmm_audit.data.partitions import partition_rows
from fedmm_audit.errors import InputError

LABELS = np.arange(1200) % 6


def make_partition(labels=LABELS, owners=None, aux=0, seed=0, **options):
    rows = np.arange(len(labels))
    return partition_rows(
        rows[aux:], rows[:aux], labels, owners, PartitionSettings(**options), seed
    )


def mean_majority_fraction(clients):
    return np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in clients])


def test_natural_clients_are_kept_and_small_ones_dropped():
    owners = np.array([2, 2, 0, 1, 0, 1, 3, 1])
    clients, aux_clients = make_partition(LABELS[:8], owners, aux=2, min_records=2, shards=5)
    assert [rows.tolist() for rows in clients] == [[2, 4], [3, 5, 7]]
    assert [rows.tolist() for rows in aux_clients] == [[0, 1]]


def test_natural_is_dirichlet_without_clients():
    natural, dirichlet = make_partition()[0], make_partition(name="dirichlet")[0]
    assert [rows.tolist() for rows in natural] == [rows.tolist() for rows in dirichlet]


def test_iid_pools_clients_and_partitions_aux_at_the_same_size():
    clients, aux_clients = make_partition(
        owners=np.arange(1200) % 3, aux=200, name="iid", clients=10
    )
    assert [len(rows) for rows in clients] == [100] * 10
    assert [len(rows) for rows in aux_clients] == [100] * 2


def test_a_smaller_alpha_skews_more():
    assert mean_majority_fraction(make_partition(name="dirichlet", alpha=0.1)[0]) > 0.65
    assert mean_majority_fraction(make_partition(name="dirichlet", alpha=100)[0]) < 0.25


def test_multi_label_records_are_skewed_by_their_rarest_label():
    labels = np.column_stack([np.ones(1200), np.eye(6)[LABELS]])
    assert mean_majority_fraction(make_partition(labels, name="dirichlet", alpha=0.1)[0]) > 0.65


def test_shards_divide_each_natural_client():
    owners = np.arange(1200) * 21 // 1200
    clients, _ = make_partition(owners=owners, name="dirichlet", alpha=0.1, shards=5, min_records=5)
    assert len(clients) == 105
    assert all(len(set(owners[rows])) == 1 and len(rows) >= 5 for rows in clients)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    name=st.sampled_from(["iid", "dirichlet"]),
    alpha=st.sampled_from([1e-6, 0.1, 5]),
    classes=st.integers(1, 6),
    count=st.integers(1, 40),
    min_records=st.integers(1, 5),
    surplus=st.integers(0, 100),
    seed=st.integers(0, 99),
)
def test_any_possible_partition_is_found(name, alpha, classes, count, min_records, surplus, seed):
    labels = np.arange(count * min_records + surplus) % classes
    clients, _ = make_partition(
        labels, seed=seed, name=name, alpha=alpha, clients=count, min_records=min_records
    )
    assert len(clients) == count
    assert min(map(len, clients)) >= min_records
    assert sorted(np.concatenate(clients)) == list(range(len(labels)))


def test_an_impossible_partition_is_rejected():
    with pytest.raises(InputError, match="1200 training records cannot give 300 clients 5 each"):
        make_partition(name="dirichlet", clients=300, min_records=5)
    with pytest.raises(InputError, match="No client holds 2"):
        make_partition(owners=np.arange(1200), min_records=2)
