import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import toy
from fedmm_audit.attacks.inference.fedmia import compute_fedmia_scores
from fedmm_audit.attacks.inference.from_model import compute_lira_scores, compute_rmia_scores
from fedmm_audit.config.attacks import FedMiaAttack, RidgeAttributeAttack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.training import ModelSettings, TrainSettings
from fedmm_audit.data.membership_splits import (
    build_candidates,
    draw_membership_mask,
    select_members,
)
from fedmm_audit.runner import attribute_job, train_job
from fedmm_audit.tasks.factory import build_task


def simulated(count=4000, shadows=8):
    """Records differ in difficulty far more than membership moves them."""
    rng = np.random.default_rng(0)
    inside = np.repeat(rng.random((shadows // 2 + 1, count)) < 0.5, 2, 0)[1:]
    inside[2::2] ^= True
    inside[:, -500:] = False
    scores = 2 * rng.normal(size=count) + 1.0 * inside + 0.4 * rng.normal(size=inside.shape)
    return scores[0], inside[0], scores[1:], inside[1:]


def test_lira_ranks_as_the_ratio_of_two_pooled_gaussians():
    target, _, shadows, inside = (x[..., :300] for x in simulated())
    densities = []
    for side in (inside, ~inside):
        selected = np.array([column[used] for column, used in zip(shadows.T, side.T, strict=True)])
        densities.append(
            norm.logpdf(target, selected.mean(1), selected.var(1, ddof=1).mean() ** 0.5)
        )
    assert (
        np.ptp(compute_lira_scores(target, shadows, inside, True) - (densities[0] - densities[1]))
        < 1e-6
    )


@pytest.mark.parametrize("online", [True, False])
def test_shadows_remove_each_records_difficulty(online):
    target, members, shadows, inside = simulated()
    public = np.arange(len(target)) >= 3500

    def auc(scores):
        return roc_auc_score(members[:3500], scores[:3500])

    assert auc(target) < 0.67
    assert (
        auc(compute_lira_scores(target[:3500], shadows[:, :3500], inside[:, :3500], online)) > 0.9
    )
    assert auc(compute_rmia_scores(target, shadows, inside, public, online, 1.0)) > (
        0.85 if online else 0.7
    )


def test_confidence_stays_precise_near_certainty():
    chances = np.float32([[1, 1e-12, 1e-12], [0.5, 0.25, 0.25]])
    actual = build_task(toy.schema_of()).compute_confidences(
        torch.tensor(chances).log(), np.zeros(2, int), {}
    )
    np.testing.assert_allclose(actual, [-np.log(2e-12), 0], atol=1e-5)


@pytest.mark.parametrize("defense", [[], ["secagg"]], ids=str)
def test_fedmia_finds_the_members_of_the_run_that_it_watches_and_of_no_other(tmp_path, defense):
    data = toy.dataset(tmp_path, (6,) * 24, toy.schema_of(["pixels", "tokens"]), missing=0)
    candidates = build_candidates(data, "record")
    game, _ = select_members(data, candidates, draw_membership_mask(candidates, 0))
    federation, schedule = toy.federation(game, defense, rounds=30, clients_per_round=4)
    observations = (outcome.observation for outcome in toy.train(federation, schedule))
    scores = compute_fedmia_scores(
        observations, federation.model, data.open(), data.clients, FedMiaAttack()
    )[candidates.rows]
    assert roc_auc_score(draw_membership_mask(candidates, 0), scores) > 0.75
    assert abs(roc_auc_score(draw_membership_mask(candidates, 1), scores) - 0.5) < 0.15


def test_fedmia_gains_from_leaving_out_what_was_pruned(tmp_path):
    data = toy.dataset(tmp_path, (12,) * 12, toy.schema_of(["vector"]), missing=0)
    candidates = build_candidates(data, "record")
    game, _ = select_members(data, candidates, draw_membership_mask(candidates, 0))
    pruning = [{"name": "pruning", "ratio": 0.95}]
    federation, schedule = toy.federation(game, pruning, rounds=4, clients_per_round=12)
    observations = [outcome.observation for outcome in toy.train(federation, schedule)]
    knowledge = federation.model, data.open(), data.clients, FedMiaAttack()
    unaware, aware = (
        roc_auc_score(
            draw_membership_mask(candidates, 0),
            compute_fedmia_scores(observations, *knowledge, pruned=is_aware)[candidates.rows],
        )
        for is_aware in (False, True)
    )
    assert aware > unaware + 0.05


def test_a_planted_attribute_is_inferred_and_a_random_one_is_not(tmp_path):
    data = toy.dataset(tmp_path, (4,) * 160, toy.schema_of(["vector", "tokens"]), missing=0)
    data = replace(data, clients=data.clients[:100], aux_clients=data.clients[100:])
    planted, unrelated = (np.random.default_rng(0).random((2, 170)) < 0.5).repeat(4, 1)
    records = data.open().take(np.arange(680))
    records.values["vector"][:, 0] += planted
    records.save(tmp_path)
    data = replace(
        data, attributes={"planted": planted.astype(str), "random": unrelated.astype(str)}
    )
    setup = ExperimentConfig(model=ModelSettings(**toy.SMALL), train=TrainSettings(rounds=2))
    train_job.train(tmp_path, lambda _: None, setup, data, 0, [1, 2])
    attribute_job.run_attack(
        tmp_path, lambda _: None, setup, data, 0, RidgeAttributeAttack(), [1, 2], tmp_path
    )
    samples = json.loads((tmp_path / "result.json").read_text())["samples"]

    def column(modality, key):
        return np.array([row[key] for row in samples if row["modality"] == modality])

    def auc(name, key):
        return roc_auc_score(column(name, "member"), column(name, key))

    assert auc("attr_planted", "value") > 0.9
    assert abs(auc("attr_planted", "baseline") - 0.5) < 0.15
    assert abs(auc("attr_random", "value") - 0.5) < 0.15
    assert (
        column("label_distribution", "value").mean()
        > column("label_distribution", "baseline").mean() + 0.15
    )
