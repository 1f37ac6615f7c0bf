from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from math import inf

import numpy as np
import pytest
import torch

import toy
from fedmm_audit.defenses.accounting import epsilon
from fedmm_audit.errors import InputError
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.protocols import Assignment
from fedmm_audit.secure_sum import require_installed

DP_SGD = {"name": "dp_sgd", "noise_multiplier": 2.0, "clip": 0.1, "client_size": 8}
WIDE = {"hidden": 24}


@pytest.fixture
def data(tmp_path):
    return toy.dataset(tmp_path, sizes=(2, 3, 6, 9, 4), subjects=None)


def guarantees(federation, outcomes):
    busiest = int(outcomes[-1].state.ledger.max())
    return [g for accountant in federation.pipeline.accountants for g in accountant(busiest)]


def sums(federation, *rows):
    weights = federation.model.initial_weights.expand(len(rows), -1)
    streams = [np.random.default_rng(0) for _ in rows]
    return federation.pipeline.procedure.clipped_sums(list(rows), streams, weights)


def test_one_record_moves_the_sum_by_at_most_the_clip(data):
    federation, _ = toy.federation(data, [DP_SGD])
    whole, *others = sums(federation, np.arange(9), *(np.delete(np.arange(9), i) for i in range(9)))
    distances = [(whole - other).norm() for other in others]
    assert 0.099 < max(distances) <= 0.1 * (1 + 1e-4)


def test_one_subject_moves_the_sum_by_at_most_the_clip(tmp_path):
    data = toy.dataset(tmp_path, sizes=(6, 6), subjects=np.arange(52) // 3)
    federation, _ = toy.federation(data, [DP_SGD | {"unit": "subject"}])
    both, one = sums(federation, np.arange(6), np.arange(3))
    assert (both - one).norm() == pytest.approx(0.1, rel=1e-4)
    procedure, rng = federation.pipeline.procedure, np.random.default_rng(0)
    batches = [tuple(b) for _ in range(30) for b in procedure.batches(np.arange(6), rng)]
    assert set(batches) == {(), (0, 1, 2), (3, 4, 5), (0, 1, 2, 3, 4, 5)}


@pytest.mark.parametrize(
    ("subjects", "cause"), [(None, "subject column"), (np.arange(52) // 4, "at several")]
)
def test_subjects_must_be_known_and_stay_at_one_client(tmp_path, subjects, cause):
    data = toy.dataset(tmp_path, sizes=(6, 6), subjects=subjects)
    with pytest.raises(InputError, match=cause):
        toy.federation(data, [DP_SGD | {"unit": "subject"}])


def test_sampling_is_poisson_at_the_accounted_rate_whatever_the_size(data):
    procedure = toy.federation(data, [DP_SGD], batch_size=2)[0].pipeline.procedure
    rng = np.random.default_rng(0)
    for size in (2, 3, 40):
        rounds = [procedure.batches(np.arange(size), rng) for _ in range(1000)]
        assert {len(batches) for batches in rounds} == {4}
        drawn = [len(batch) for batches in rounds for batch in batches]
        assert np.mean(drawn) / size == pytest.approx(0.25, abs=0.015)
        assert np.var(drawn) == pytest.approx(size * 0.25 * 0.75, rel=0.1)
    assert procedure.compute_guarantees(5)[0].epsilon == epsilon(2.0, 0.25, 20, 1e-5)


def test_empty_batches_get_independent_noise_of_the_stated_size(data):
    federation, _ = toy.federation(data, [DP_SGD], WIDE, batch_size=8)
    work = [Assignment([np.arange(0)] * 2, np.random.default_rng(seed)) for seed in (0, 1)]
    weights = federation.model.initial_weights.expand(2, -1)
    noise = torch.cat([federation.pipeline.procedure.gradient(work, s, weights) for s in (0, 1)])
    assert noise.all()
    assert noise.std() == pytest.approx(2.0 * 0.1 / 8, rel=0.01)
    tensors = federation.model.layout.split(noise)
    twins = [
        tensors[f"encoder.{name}.recurrence.weight"].flatten() for name in ("tokens", "signal")
    ]
    for pair in (*combinations(noise, 2), twins):
        assert abs(np.corrcoef(*pair)[0, 1]) < 0.04


def test_attackers_are_told_the_real_noise_in_an_update(data):
    federation, schedule = toy.federation(
        data, [DP_SGD | {"noise_multiplier": 500}], WIDE, batch_size=2, rounds=2
    )
    uploads = [
        u.update for outcome in toy.train(federation, schedule) for u in outcome.observation.uploads
    ]
    assert torch.stack(uploads).std() == pytest.approx(
        federation.pipeline.defenses[0].deviation, rel=0.01
    )
    assert np.abs(np.corrcoef(uploads) - np.eye(len(uploads))).max() < 0.03


@pytest.mark.parametrize("name", ["dp_sgd", "dp_fedavg"])
def test_the_busiest_client_spends_the_whole_budget(data, name):
    federation, schedule = toy.federation(
        data, [{"name": name, "epsilon": 3}], rounds=6, clients_per_round=2
    )
    outcomes = toy.train(federation, schedule)
    taken = np.bincount([c for n in range(1, 7) for c in schedule.cohort(n).clients], minlength=5)
    assert outcomes[-1].state.ledger.tolist() == taken.tolist()
    assert taken.min() < taken.max() < 6
    assert 2.95 < guarantees(federation, outcomes)[0].epsilon <= 3


@pytest.mark.parametrize("name", ["dp_sgd", "dp_fedavg"])
def test_no_noise_is_infinite_epsilon(data, name):
    federation, schedule = toy.federation(data, [{"name": name, "noise_multiplier": 0}], rounds=1)
    assert guarantees(federation, toy.train(federation, schedule))[0].epsilon == inf


def client_privacy(noise, multiplier=20.0, **more):
    return {
        "name": "dp_fedavg",
        "noise": noise,
        "noise_multiplier": multiplier,
        "clip": 0.01,
    } | more


@pytest.mark.parametrize(
    ("stack", "in_sum", "in_view"),
    [
        ([client_privacy("clients")], 3**0.5, 1),
        ([client_privacy("server")], 1, 0),
        ([client_privacy("shared"), {"name": "secagg", "threshold": 3}], 1, 1 / 3),
        (
            [client_privacy("shared", colluders=2), {"name": "secagg", "threshold": 3}],
            3**0.5,
            3**-0.5,
        ),
    ],
)
def test_client_level_noise_with_the_fewest_survivors(data, stack, in_sum, in_view):
    federation, _ = toy.federation(data, stack, WIDE)
    state = federation.initial_state()
    outcome = federation.run_round(state, Cohort((0, 2, 3), absent=2))
    assert 5 * (outcome.state.weights - state.weights).std() == pytest.approx(
        0.2 * in_sum, rel=0.02
    )
    assert outcome.observation.uploads[0].update.std() == pytest.approx(
        0.2 * in_view, rel=0.02, abs=1e-4
    )


def test_clients_weigh_the_same_and_stay_within_the_clip(data):
    federation, schedule = toy.federation(data, [client_privacy("clients", 0)], rounds=1)
    (outcome,) = toy.train(federation, schedule)
    updates = torch.stack([upload.update for upload in outcome.observation.uploads])
    torch.testing.assert_close(updates.norm(dim=1), torch.full((5,), 0.01))
    torch.testing.assert_close(
        outcome.state.weights - federation.model.initial_weights, updates.mean(0), atol=1e-7, rtol=0
    )


def test_noise_at_the_server_promises_nothing_against_the_server(data):
    federation, schedule = toy.federation(data, [client_privacy("server")])
    bounds = {
        g.observer: g.epsilon for g in guarantees(federation, toy.train(federation, schedule))
    }
    assert bounds == {"model": epsilon(20.0, 1.0, 3, 1e-5), "server": inf}


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        ([client_privacy("shared"), {"name": "secagg", "range": 0.1}], "voids epsilon"),
        ([client_privacy("shared", 0.01), {"name": "secagg", "range": 1e8}], "voids epsilon"),
        ([client_privacy("shared", colluders=4), "secagg"], "no honest client"),
        ([{"name": "secagg", "threshold": 6}], "every round would abort"),
    ],
)
def test_unsound_secure_sums_are_refused(data, stack, cause):
    with pytest.raises(InputError, match=cause):
        toy.federation(data, stack)


@pytest.mark.parametrize("backend", ["masking", "crypten"])
def test_secure_training_equals_plain_training(data, backend):
    if backend == "crypten":
        try:
            require_installed()
        except InputError as error:
            pytest.skip(str(error))
    settings = {
        "optimizer": "scaffold" if backend == "masking" else "fedavg",
        "client_dropout": 0.2,
    }
    plain = toy.train(*toy.federation(data, **settings))
    with ExitStack() as cleanup:
        stack = [{"name": "secagg", "threshold": 2, "backend": backend}]
        secure = toy.train(*toy.federation(data, stack, cleanup=cleanup, **settings))
    torch.testing.assert_close(secure[-1].state.weights, plain[-1].state.weights, atol=1e-6, rtol=0)
    assert [len(outcome.observation.uploads) for outcome in secure] == [1, 1, 1]
    assert secure[0].costs["upload_bytes"] > 0.7 * plain[0].costs["upload_bytes"]


def test_a_round_below_the_threshold_shows_and_changes_nothing(data):
    federation, _ = toy.federation(data, [{"name": "secagg", "threshold": 4}])
    outcome = federation.run_round(federation.initial_state(), Cohort((0, 1, 2), absent=2))
    assert (outcome.observation.uploads, outcome.costs["aborted_rounds"]) == ((), 1)
    assert torch.equal(outcome.state.weights, federation.model.initial_weights)


def test_saturated_values_are_counted(data):
    federation, schedule = toy.federation(
        data, [{"name": "secagg", "range": 0.001}], weighting="uniform"
    )
    state, cohort = federation.initial_state(), schedule.cohort(1)
    uploads = toy.federation(data)[0].run_round(state, cohort).observation.uploads
    expected = sum(int((upload.update.abs() > 0.001).sum()) for upload in uploads)
    assert federation.run_round(state, cohort).costs["saturated_values"] == expected > 0


def test_a_secure_sum_of_nan_diverges_rather_than_crashes(data):
    federation, schedule = toy.federation(data, ["secagg"])
    state = federation.initial_state()
    broken = replace(state, weights=state.weights * torch.nan)
    assert federation.run_round(broken, schedule.cohort(1)).state.weights.isnan().all()
