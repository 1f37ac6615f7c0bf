import itertools
import math

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.stats import hypergeom

from fedmm_audit.errors import InputError
from fedmm_audit.secure_sum import Plan, make_plan
from fedmm_audit.secure_sum.graph import Ring


def build_adjacency_matrix(ring):
    matrix = np.zeros((ring.plan.clients,) * 2, bool)
    for client in range(ring.plan.clients):
        matrix[client, ring.get_neighbours(client)] = True
    return matrix


@pytest.mark.parametrize("fraction", [0.5, 2 / 3, 1])
def test_default_plans_meet_the_stated_risks(fraction):
    for clients in [*range(1, 101), 300, 1000]:
        threshold = math.ceil(fraction * clients)
        plan = make_plan(clients, threshold)
        assert plan.abort_risk <= 1e-6
        assert plan.colluders >= min(math.ceil(clients / 20), threshold - 1)


@pytest.mark.parametrize(
    ("clients", "threshold", "expected"),
    [
        (2, 2, (1, 2, 1)),
        (10, 7, (6, 4, 2)),
        (30, 20, (14, 5, 3)),
        (100, 67, (28, 7, 5)),
        (1000, 667, (72, 24, 52)),
    ],
)
def test_the_documented_plans(clients, threshold, expected):
    plan = make_plan(clients, threshold)
    assert (plan.neighbours, plan.shares_needed, plan.colluders) == expected


def test_risks_match_scipys_hypergeometric_tails():
    plan = Plan(clients=1000, threshold=667, neighbours=72, shares_needed=24)
    assert plan.abort_risk == pytest.approx(1000 * hypergeom.cdf(23, 999, 667, 72), rel=1e-6)
    assert plan.compute_exposure_risk(100) == pytest.approx(
        1000 * hypergeom.sf(23, 999, 100, 72), rel=1e-6
    )


def test_connectivity_and_the_abort_risk_hold_for_every_set_of_survivors():
    ring = Ring(Plan(clients=12, threshold=8, neighbours=4, shares_needed=1))
    edges = build_adjacency_matrix(ring)
    failures = []
    for members in map(np.array, itertools.product([False, True], repeat=12)):
        components, _ = connected_components(edges[members][:, members])
        assert ring.is_connected(members) == (components <= 1)
        if members.sum() == 8:
            failures.append(components > 1 or not edges[:, members].any(axis=1).all())
    assert 0 < np.mean(failures) <= ring.plan.abort_risk < 1


def test_each_round_draws_a_new_regular_undirected_graph():
    first, second = (build_adjacency_matrix(Ring(make_plan(100, 67))) for _ in range(2))
    np.testing.assert_array_equal(first, first.T)
    assert set(first.sum(axis=1)) == {28}
    assert not first.diagonal().any()
    assert (first != second).any()


@pytest.mark.parametrize("neighbours", [-2, 0, 3])
def test_a_degree_that_no_ring_has_is_rejected(neighbours):
    with pytest.raises(InputError, match="even"):
        make_plan(10, 7, neighbours)
