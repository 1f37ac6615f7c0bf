from dataclasses import asdict, replace

import numpy as np
import pytest

import toy
from fedmm_audit.data.membership_splits import (
    build_candidates,
    draw_membership_mask,
    select_members,
)
from fedmm_audit.defenses import accounting
from fedmm_audit.runner.tuning import _public_federation
from fedmm_audit.scoring.costs import cost_rows

DP_SGD = {"name": "dp_sgd", "epsilon": 2, "client_size": 4}


@pytest.fixture
def data(tmp_path):
    """80,000 records of 40,000 subjects at 20,000 clients."""
    subjects = np.arange(80_040) // 2
    return toy.dataset(tmp_path, (4,) * 20_000, toy.schema_of(["vector"]), subjects)


def get_guarantee(data, defense, **train):
    federation, _ = toy.federation(data, [defense], rounds=1, **train)
    return federation.pipeline.accountants[0](1)[0]


@pytest.mark.parametrize("optimizer", ["fedavg", "fedgen"])
@pytest.mark.parametrize(
    ("defense", "unit_count"),
    [
        (DP_SGD, 80_000),
        (DP_SGD | {"unit": "subject"}, 40_000),
        ({"name": "dp_fedavg", "epsilon": 2}, 20_000),
    ],
)
def test_default_delta_follows_the_unit_count(data, defense, unit_count, optimizer):
    guarantee = get_guarantee(data, defense, optimizer=optimizer)
    assert (guarantee.unit_count, guarantee.delta) == (unit_count, pytest.approx(0.1 / unit_count))
    assert guarantee.epsilon == pytest.approx(2, rel=0.01)
    assert guarantee.noise_multiplier > 1.05 * accounting.calibrate_noise(2, 1.0, 1, 3e-5)


def test_default_delta_is_capped_in_a_small_federation(tmp_path):
    assert get_guarantee(toy.dataset(tmp_path), DP_SGD).delta == 1e-5


def test_explicit_delta_is_kept(data):
    assert get_guarantee(data, DP_SGD | {"delta": 1e-5}).delta == 1e-5


def test_membership_splits_and_tuning_keep_the_federations_delta(data):
    candidates = build_candidates(data, "record")
    expected = get_guarantee(data, DP_SGD)
    for changed in (
        select_members(data, candidates, draw_membership_mask(candidates, 0))[0],
        _public_federation(data),
    ):
        assert get_guarantee(changed, DP_SGD) == expected
        assert get_guarantee(replace(changed, original_clients=()), DP_SGD) != expected


def test_the_epsilon_row_counts_protected_units(data):
    training = {"majority": {}, "curve": [], "costs": {}, "further": [], "diverged_at": None}
    training["guarantees"] = [asdict(get_guarantee(data, DP_SGD))]
    rows, _ = cost_rows({0: training, 1: training}, "accuracy", 0.5)
    (row,) = (row for row in rows if row["metric"] == "epsilon")
    assert (row["n"], row["unit"], row["delta"]) == (80_000, "record", 1.25e-6)
