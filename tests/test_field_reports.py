"""Faults that users met in other tools of this kind.

These have their test beside the code that they concern:

ReLU defeats the attack             test_only_a_victims_own_update_beats_the_baseline
Mismatched names or shapes          test_weights_that_do_not_fit_are_refused_by_name
Several steps under a secure sum    test_a_secure_sum_of_multi_step_clients_gives_away_their_words
DP-SGD with batch normalization     test_batch_normalization_is_refused_under_dp_and_never_...
A GRU's gradients by record         test_clipped_sum_equals_a_loop_over_records
A distorted sampling rate           test_sampling_is_poisson_at_the_accounted_rate_whatever_...
Clipping a zero update              test_a_zero_update_stays_zero
Silent saturation                   test_saturated_values_are_counted
Noise for a sum, added to a mean    test_empty_batches_get_independent_noise_of_the_stated_size
One random key for all tensors      test_noise_follows_its_law_in_each_tensor_alone
Figures that cannot be reproduced   test_results_depend_on_neither_workers_nor_cache_and_...
"""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import toy
from fedmm_audit.attacks.inference.fedmia import compute_fedmia_scores
from fedmm_audit.attacks.inference.from_model import compute_lira_scores, compute_rmia_scores
from fedmm_audit.cli import main
from fedmm_audit.config.attacks import FedMiaAttack, RmiaAttack
from fedmm_audit.config.defenses import SecAggSettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.defenses.accounting import epsilon
from fedmm_audit.defenses.secagg import SecureAggregator
from fedmm_audit.errors import RunError
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.protocols import Assignment
from fedmm_audit.runner.membership_job import compute_scores
from fedmm_audit.scoring import similarity
from fedmm_audit.scoring.ranking import Ranking, measure_ranking
from fedmm_audit.scoring.verdicts import check_control, decide_verdict, measure_leak
from toy_attacks import first_round, reconstruct

DP_SGD = {"name": "dp_sgd", "noise_multiplier": 2.0, "clip": 0.1}


def test_on_ten_seeds_an_undefended_update_is_rebuilt_or_inconclusive(tmp_path):
    data = toy.dataset(tmp_path, (1,) * 6, toy.schema_of(["vector"]), missing=0)
    truth, verdicts = data.open().values["vector"][:6], {"adaptive": set(), "dlg": set()}
    baseline = similarity.snr(truth, np.full((1, 7), 0.5), None)[:, 0]
    for seed in range(10):
        federation, _ = toy.federation(data, model={"hidden": 32, "fusion": "concat"}, seed=seed)
        for name, settings in {"adaptive": "adaptive", "dlg": {"name": "dlg", "steps": 5}}.items():
            reconstructions = reconstruct(settings, federation, data, first_round(federation))
            guesses = np.concatenate(
                [reconstruction["vector"].values for reconstruction in reconstructions]
            )
            scores = np.diag(similarity.snr(truth, guesses, None))
            leak = measure_leak("snr", scores, baseline, np.zeros(6), 6)
            verdicts[name].add(decide_verdict(leak, check_control(leak)))
    assert verdicts["adaptive"] == {("ok", "leak")}
    assert verdicts["dlg"] - {("ok", "leak")} == {("inconclusive", "undecided")}


def test_a_victim_in_train_mode_is_rebuilt(tmp_path):
    data = toy.dataset(tmp_path, (1,), toy.schema_of(["vector"]), missing=0)
    federation, _ = toy.federation(data, model={"hidden": 32, "dropout": 0.1})
    observation, other_masks = first_round(federation), first_round(replace(federation, seed=1))
    assert not torch.equal(observation.uploads[0].update, other_masks.uploads[0].update)
    (reconstruction,) = reconstruct("adaptive", federation, data, observation)
    assert (
        similarity.snr(data.open().values["vector"][:1], reconstruction["vector"].values, None) > 25
    )


def test_an_attack_leaves_buffers_and_weights_untouched(tmp_path):
    data = toy.dataset(tmp_path, (2,), toy.schema_of(["pixels"]), missing=0)
    federation, _ = toy.federation(data, model={"architecture": "own_models:Normalized"})
    observation = first_round(federation)
    held = (
        federation.model.module.state_dict(),
        observation.weights,
        observation.uploads[0].update,
    )
    before = deepcopy(held)
    for settings in (
        {"name": "dlg", "steps": 2},
        {"name": "adaptive", "steps": 2, "prior_steps": 0, "matching_steps": 1},
    ):
        reconstruct(settings, federation, data, observation)
    torch.testing.assert_close(held, before, rtol=0, atol=0)


def test_a_missing_modalitys_parameters_still_get_noise(tmp_path):
    data = toy.dataset(tmp_path, (4,), toy.schema_of(["tokens", "signal"]), missing=0)
    records = data.open().take(np.arange(44))
    records.lengths["signal"][:4], records.values["signal"][:4] = 0, 0
    records.save(tmp_path)
    federation, _ = toy.federation(data, [DP_SGD | {"client_size": 4}], weight_decay=0)
    tensors = federation.model.layout.split(first_round(federation).uploads[0].update)
    unused = torch.cat([tensor.flatten() for name, tensor in tensors.items() if ".signal." in name])
    assert unused.all()
    assert unused.std() == pytest.approx(federation.settings.lr * 2.0 * 0.1 / 4, rel=0.1)


def test_steps_on_empty_batches_add_noise_and_are_counted(tmp_path):
    data = toy.dataset(tmp_path, (3,), toy.schema_of(["vector"]), missing=0)
    settings = {"batch_size": 1, "momentum": 0, "weight_decay": 0}
    federation, _ = toy.federation(
        data, [DP_SGD | {"client_size": 100}], {"hidden": 32}, **settings
    )
    spread = first_round(federation).uploads[0].update.std()
    assert spread == pytest.approx(federation.settings.lr * 2.0 * 0.1 * 100**0.5, rel=0.05)
    assert federation.pipeline.accountants[0](1)[0].epsilon == epsilon(2.0, 0.01, 100, 1e-5)


def test_two_and_three_records_share_one_divisor(tmp_path):
    data = toy.dataset(tmp_path, (2, 3), toy.schema_of(["vector"]), missing=0)
    federation, _ = toy.federation(data, [DP_SGD | {"client_size": 4, "noise_multiplier": 0}])
    procedure, weights = federation.pipeline.procedure, federation.model.initial_weights[None]
    for rows in data.clients:
        rng = np.random.default_rng(0)
        total = procedure.clipped_sums([rows], [rng], weights)
        torch.testing.assert_close(
            procedure.gradient([Assignment([rows], rng)], 0, weights), total / 4
        )


def test_shuffled_batches_and_chosen_cohorts_earn_no_amplification(tmp_path):
    data = toy.dataset(tmp_path, (8,) * 10, toy.schema_of(["vector"]))
    defense = {"name": "dp_fedavg", "noise_multiplier": 2.0}
    federation, _ = toy.federation(data, [defense], batch_size=1, clients_per_round=1)
    assert federation.pipeline.accountants[0](3)[0].epsilon == epsilon(2.0, 1.0, 3, 1e-5)


def test_each_client_has_a_separate_ledger(tmp_path):
    data = toy.dataset(tmp_path, (1, 1), toy.schema_of(["vector"]), missing=0)
    federation, _ = toy.federation(data, [{"name": "dp_fedavg", "noise_multiplier": 2.0}], rounds=5)
    state = federation.initial_state()
    for clients in [(0, 1), *[(1,)] * 4]:
        state = federation.run_round(state, Cohort(clients)).state
    spent = [federation.pipeline.accountants[0](n)[0].epsilon for n in state.ledger.tolist()]
    assert spent == [epsilon(2.0, 1.0, rounds, 1e-5) for rounds in (1, 5)]


def test_heavy_weights_do_not_overflow_a_masked_sum():
    updates, weights = torch.tensor([[8.0, -8.0, 0.3]]).repeat(10, 1), torch.full((10,), 60_000.0)
    actual = SecureAggregator(SecAggSettings(), 10, ExitStack()).combine(
        {"update": updates}, weights, 0
    )
    torch.testing.assert_close(actual.total["update"], weights @ updates)


@pytest.mark.parametrize("online", [True, False])
def test_permuting_candidates_permutes_the_scores_from_a_model(online):
    rng = np.random.default_rng(0)
    inside = np.repeat(rng.random((4, 50)) < 0.5, 2, 0) ^ (np.arange(8)[:, None] % 2 == 1)
    arrays = rng.normal(size=50), rng.normal(size=(8, 50)), inside, np.arange(50) >= 30
    order = rng.permutation(50)
    permuted = [tensor[..., order] for tensor in arrays]
    np.testing.assert_allclose(
        compute_lira_scores(*permuted[:3], online), compute_lira_scores(*arrays[:3], online)[order]
    )
    np.testing.assert_allclose(
        compute_rmia_scores(*permuted, online, 1), compute_rmia_scores(*arrays, online, 1)[order]
    )


def test_the_order_of_candidates_changes_no_score_from_updates(tmp_path):
    data = toy.dataset(tmp_path, (4,) * 5, toy.schema_of(["vector"]), missing=0)
    federation, schedule = toy.federation(data)
    observations = [outcome.observation for outcome in toy.train(federation, schedule)]
    first, second = (
        compute_fedmia_scores(
            iter(observations), federation.model, data.open(), clients, FedMiaAttack()
        )[:20]
        for clients in (data.clients, tuple(rows[::-1].copy() for rows in data.clients))
    )
    assert len(set(first)) == 20
    np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-3)


def test_fewer_shadows_than_were_asked_for_is_an_error(tmp_path):
    data = toy.dataset(tmp_path)
    with pytest.raises(RunError, match="needs 254 shadow models, and got 8"):
        setup, attack = ExperimentConfig(membership="record"), RmiaAttack(shadows=254)
        compute_scores(print, setup, data, 0, attack, None, None, (tmp_path,) * 9)


def test_one_command_tests_membership_among_three_clients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{row % 2},{row % 3},word{row} common\n" for row in range(120))
    (tmp_path / "three.csv").write_text("label,client,text\n" + "".join(rows))
    command = "scenario=mia_vs_dp data=three.csv variants={} attacks=[fedmia] train.rounds=3"
    assert main([*command.split(), "model.hidden=8", "seeds=[0]", "workers=1", "out=run"]) == 0
    (auc,) = (
        pd.read_csv("run/results.csv").query("attack == 'fedmia' and metric == 'auc'").itertuples()
    )
    assert (auc.n, auc.verdict) == (3, "leak")


@pytest.mark.parametrize(("metric", "expected"), [("auc", 0.5), ("tpr_at_1pct_fpr", 0)])
def test_constant_scores_have_a_defined_risk(metric, expected):
    indices = np.arange(800)
    ranking = Ranking(np.ones(800), indices % 2 == 0, indices // 20, 0 * indices)
    leak = measure_ranking(metric, ranking)
    assert (leak.score.value, leak.shown) == (expected, False)
    assert np.isfinite([*leak.score, *leak.gain]).all()
