import json
from math import inf

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import planted
import toy
from fedmm_audit.config.attacks import CanaryAttack
from fedmm_audit.config.variants import resolve_setup
from fedmm_audit.runner.plan import RESULT

DP_SGD = {"name": "dp_sgd", "epsilon": 4, "client_size": 16}
DP_FEDAVG = {"name": "dp_fedavg", "epsilon": 4}
LAPLACE = {"name": "planted:ClippedLaplace", "clip": 0.05, "scale": 0.025}
GAUSSIAN_BOUNDS = {"nothing", "gaussian_tradeoff", "gaussian_dp"}


@pytest.fixture
def audit(tmp_path):
    schema = toy.schema_of(("tokens", "vector"))
    data = toy.dataset(tmp_path, (2, 4, 6, 4), schema, subjects=np.arange(56) // 2)

    def run_audit(defense, train=None, observer="server", edit=None, **settings):
        train = {"rounds": 2, "clients_per_round": 1.0, "evaluations": 1} | (train or {})
        model = toy.SMALL | {"hidden": 12, "dropout": 0.1}
        setup = resolve_setup(
            {"defense": defense, "train": train, "model": model, "observer": observer}
        )
        trained = planted.train(tmp_path / "trained", setup, data)
        if edit:
            result = trained / RESULT
            result.write_text(json.dumps(edit(json.loads(result.read_text()))))
        settings = CanaryAttack(**{"canaries": 1000} | settings)
        return planted.audit(trained, setup, data, settings)

    return run_audit


def select_values(result, **match):
    return {
        planted.name_of(row): row["value"]
        for row in result["rows"]
        if row["n"] and match.items() <= row.items()
    }


def test_canaries_measure_most_of_a_true_epsilon(audit):
    result = audit(DP_SGD, {"rounds": 10}, canaries=50_000)
    values = select_values(result)
    assert {row["verdict"] for row in result["rows"]} == {"consistent"}
    assert 1 < values["nothing"] < 2 < values["gaussian_tradeoff"] < 3.5 < values["gaussian_dp"] < 4
    assert values["sensitivity_ratio"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "defense", [DP_SGD, DP_FEDAVG], ids=lambda defense_settings: defense_settings["name"]
)
@pytest.mark.parametrize(
    ("bug", "direct_check"),
    [
        (planted.no_clipping, "sensitivity_ratio"),
        (planted.noise_divided_by_batch_size, "noise_ratio"),
        (planted.same_noise_every_round, "noise_correlation_rounds"),
        (planted.ledger_that_resets, "noise_ratio"),
    ],
)
def test_planted_bugs_are_detected_by_canaries_and_directly(
    audit, monkeypatch, defense, bug, direct_check
):
    bug(monkeypatch)
    caught = planted.violations(audit(defense, {"rounds": 10}, canaries=600))
    assert caught - GAUSSIAN_BOUNDS == {direct_check}
    # Repeated noise hides no more than one round's, so the observer's sum is as it should be.
    assert ("gaussian_dp" in caught) == (bug is not planted.same_noise_every_round)


@pytest.mark.parametrize(
    ("defense", "observer", "canaries"),
    [
        (DP_FEDAVG, "server", 1000),
        (["pruning", DP_FEDAVG | {"noise": "server"}], "model", 500),
        ([DP_FEDAVG | {"noise": "shared", "epsilon": 12}, "secagg"], "server", 150),
        (DP_SGD | {"unit": "subject"}, "server", 1000),
        ([DP_SGD, "sign"], "server", 5000),
    ],
)
def test_correct_mechanisms_leak_to_canaries_but_are_not_flagged(
    audit, defense, observer, canaries
):
    result = audit(defense, canaries=canaries)
    values = select_values(result, observer=observer)
    assert not planted.violations(result)
    assert values["gaussian_dp"] > 0.5
    assert values["noise_ratio"] == pytest.approx(1, abs=0.1)
    assert values["sensitivity_ratio"] == pytest.approx(1, abs=1e-3)


def test_each_claim_of_a_stack_is_audited(audit):
    result = audit([DP_SGD, DP_FEDAVG | {"noise": "server"}], canaries=200)
    bounds = {
        (r["unit"], r["observer"]): r for r in result["rows"] if r.get("assumes") == "nothing"
    }
    assert set(bounds) == {("record", "server"), ("client", "model"), ("client", "server")}
    assert bounds["client", "server"]["value"] > 2
    assert not planted.violations(result)


def test_sampled_noise_is_not_held_to_a_gaussian_curve(audit):
    result = audit(DP_SGD, {"batch_size": 8}, canaries=20_000)
    values = select_values(result)
    assert set(values) & GAUSSIAN_BOUNDS == {"nothing"}
    assert values["nothing"] > 0.5
    assert values["noise_ratio"] == pytest.approx(1, abs=0.1)
    assert not planted.violations(result)


@pytest.mark.parametrize(
    ("defense", "observer"),
    [([], "server"), ([], "model"), ("gaussian", "aggregate"), ("secagg", "server")],
)
def test_without_a_claim_canaries_are_detected_and_nothing_is_flagged(audit, defense, observer):
    result = audit(defense, {"rounds": 1, "optimizer": "scaffold"}, observer, canaries=200)
    assert {row["verdict"] for row in result["rows"]} == {"untested"}
    assert select_values(result, baseline=inf, observer=observer)["nothing"] > 2


def test_a_run_that_diverged_is_audited_for_the_rounds_that_it_took(audit):
    def mark_diverged(result):
        (claim,) = result["guarantees"]
        return result | {"diverged_at": 1, "guarantees": [claim | {"epsilon": 1.2}]}

    assert not planted.violations(audit(DP_SGD, {"rounds": 10}, edit=mark_diverged))


@pytest.mark.parametrize(
    ("claim", "caught"),
    [
        ({"epsilon": 4, "curve": "laplace", "clip": 0.05}, set()),
        ({"epsilon": 4}, set()),
        ({"epsilon": 0.5, "curve": "laplace"}, {"nothing", "laplace_tradeoff"}),
        ({"epsilon": 4, "curve": "laplace", "clip": 0.04}, {"sensitivity_ratio"}),
        ({"epsilon": 3, "curve": "laplace", "clip": 0.05}, {"noise_ratio"}),
    ],
)
def test_a_users_defense_is_held_to_the_users_claim(audit, claim, caught):
    assert planted.violations(audit(LAPLACE, **claim)) == caught


def test_noise_that_cannot_be_fixed_leaves_sensitivity_untested(audit, monkeypatch):
    shared_rng = np.random.default_rng(0)

    def add_unseeded_noise(self, update, context):
        return torch.from_numpy(shared_rng.laplace(0, self.scale, len(update)))

    monkeypatch.setattr(planted.ClippedLaplace, "client_update", add_unseeded_noise)
    result = audit(LAPLACE, canaries=100, epsilon=4, curve="laplace", clip=0.05)
    untested = {row["metric"] for row in result["rows"] if row["verdict"] == "untested"}
    assert (untested, planted.violations(result)) == ({"sensitivity_ratio"}, set())


def test_uploads_limit_the_canary_clients(audit):
    assert audit(DP_FEDAVG, max_uploads=300)["rows"][0]["n"] == 150


@pytest.mark.parametrize("claim", [{"clip": 1}, {"epsilon": 1, "curve": "gaussian", "delta": 0}])
def test_an_incomplete_claim_is_rejected(claim):
    with pytest.raises(ValidationError, match="epsilon"):
        CanaryAttack(**claim)
