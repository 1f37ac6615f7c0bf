import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

import toy
from fedmm_audit.attacks.inference.attributes import Summary, label_shares
from fedmm_audit.attacks.inference.label_counts import with_label_counts
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction
from fedmm_audit.config.attacks import AdaptiveAttack, MatchingAttack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.membership_splits import (
    build_candidates,
    draw_membership_mask,
    select_members,
)
from fedmm_audit.data.records import LABELS
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.state import State
from fedmm_audit.limitations import Cause
from fedmm_audit.protocols import LabelCounts
from fedmm_audit.runner.local_models import compute_local_confidences
from fedmm_audit.runner.plan import RELEASED, RESULT
from fedmm_audit.runner.train_job import train

FEDGEN = {"optimizer": "fedgen", "fedgen": {"steps": 2, "hidden": 12, "weight": 5}, "rounds": 1}
QUICK = AdaptiveAttack(steps=3, prior_steps=0)
MATCHING_TOO = QUICK.model_copy(update={"matching_steps": 2})


def second_round(directory, forms, defense=(), model=None, **settings):
    """What is seen and known of a client with one record, and that record's true gradient."""
    data = toy.dataset(directory, schema=toy.schema_of(forms), missing=0)
    federation, schedule = toy.federation(
        data, defense, model, max_grad_norm=None, **FEDGEN | settings
    )
    state = toy.train(federation, schedule)[-1].state
    observation = federation.run_round(state, Cohort((0,))).observation
    knowledge = AttackerKnowledge(
        federation.model,
        federation.settings,
        federation.pipeline.defenses,
        data.open().take(data.aux),
    )
    start = torch.atleast_2d(federation.sharing.starts(state, [0], state.weights))
    gradient = federation.model.compute_mean_gradients(
        start, federation.records, [np.arange(1)], [np.random.default_rng(0)]
    )
    return observation, knowledge, federation.model.layout.split(gradient[0]), federation.records


@pytest.mark.parametrize("sharing", ["full", "head"])
def test_the_true_gradient_fits_what_the_attacker_concludes(tmp_path, sharing):
    observation, knowledge, truth, _ = second_round(tmp_path, ["vector"], sharing=sharing)

    def misses(observation, knowledge):
        evidence = (
            ObservationModel(observation, knowledge)
            .compute_gradient_bounds(observation.uploads[0])
            .tensors
        )
        return {
            name: bounds.excess(truth[name]) / (bounds.deviation + 1e-5)
            for name, bounds in evidence.items()
        }

    modelled = misses(observation, knowledge)
    assert 0.5 < modelled["head.output.weight"].square().mean() < 2
    assert all(residual.abs().max() < 5 for residual in modelled.values())
    assert (
        misses(replace(observation, broadcast={}), knowledge)["head.output.weight"].abs().max()
        > 100
    )


def test_a_record_still_comes_out_of_the_body(tmp_path):
    observation, knowledge, _, records = second_round(tmp_path, ["vector", "tokens"])
    (reconstruction,) = run_reconstruction(QUICK, observation, knowledge, 0, lambda share: None)[0]
    np.testing.assert_allclose(
        reconstruction["vector"].values, records.values["vector"][:1], atol=1e-3
    )
    assert set(reconstruction["tokens"].values) == set(records.values["tokens"][0]) - {0}
    assert reconstruction[LABELS].values.tolist() == np.eye(3)[records.labels[0]].tolist()
    assert all(not guess.limitations for guess in reconstruction.values())


@pytest.mark.parametrize(
    ("attack", "forms", "changes"),
    [
        (MATCHING_TOO, tuple(toy.MODALITIES), {"sharing": "head"}),
        (QUICK, ["vector"], {"sharing": "head", "optimizer": "fedavg", "defense": ["pruning"]}),
        (MATCHING_TOO, ["pixels"], {"model": {"architecture": "lenet"}}),
        (MatchingAttack(steps=2), ["vector"], {}),
    ],
)
def test_an_attack_without_all_it_needs_vouches_for_nothing(tmp_path, attack, forms, changes):
    observation, knowledge, *_ = second_round(tmp_path, forms, **changes)
    (reconstruction,) = run_reconstruction(attack, observation, knowledge, 0, lambda share: None)[0]
    assert all(reconstruction[form].limitations for form in forms)
    assert all(np.isfinite(reconstruction[form].values).all() for form in forms)


def test_matching_under_fedgen_reports_the_drift_and_no_defense(tmp_path):
    observation, knowledge, *_ = second_round(tmp_path, ["vector"])
    (reconstruction,) = run_reconstruction(
        MatchingAttack(steps=2), observation, knowledge, 0, print
    )[0]
    assert [limitation.cause for limitation in reconstruction["vector"].limitations] == [
        Cause.UNKNOWN_DRIFT
    ]


def test_counts_settle_membership_unless_noise_drowns_them():
    scores = np.array([0, 1, 0.9, -1, -0.9, 0.2, 0.1, 0])
    labels = np.array([0, 0, 0, 1, 1, 2, 2, 1])
    counts, holdings = torch.tensor([1.0, 3, 1]), [np.arange(8)]

    def judged(deviation):
        stated = {0: LabelCounts(counts, deviation, "record")}
        return with_label_counts(scores, stated, holdings, labels, np.arange(1, 7))[1:7]

    assert judged(0).argsort().tolist() == [1, 0, 5, 4, 2, 3]
    np.testing.assert_allclose(judged(100), scores[1:7], atol=1e-3)


@pytest.mark.parametrize(("deviation", "trusted"), [(0, True), (10, False)])
def test_stated_shares_count_as_far_as_they_are_precise(deviation, trusted):
    rng = np.random.default_rng(0)
    shares, stated = rng.dirichlet(np.ones(3), 40), np.array([0.1, 0.1, 0.8])
    shadows = [
        Summary((), class_shares[:, None] + rng.normal(0, 0.1, (3, 2))) for class_shares in shares
    ]
    victims = [shadows[0], shadows[0]._replace(stated=(stated, deviation))]
    alone, told = label_shares(shadows, shares, victims)
    np.testing.assert_allclose(told, stated if trusted else alone, atol=1e-3)


def test_with_heads_alone_each_client_is_evaluated_and_queried_with_its_local_model(tmp_path):
    data = toy.dataset(tmp_path / "data", (4, 4, 6), toy.schema_of(["vector"]), missing=0)
    settings = {
        "optimizer": "fedavg",
        "sharing": "head",
        "clients_per_round": 3,
        "rounds": 2,
        "epochs": 20,
        "evaluations": 1,
    }
    setup = ExperimentConfig(model=toy.SMALL, train=settings, membership="record")
    candidates = build_candidates(data, "record")
    members = draw_membership_mask(candidates, 0)
    train(tmp_path, lambda share: None, setup, select_members(data, candidates, members)[0], 0, [])
    federation, _ = toy.federation(data, **settings)
    models = federation.sharing.starts(
        state := State.load(tmp_path / RELEASED, 3), range(3), state.weights
    )
    labels = federation.records.labels
    chances = np.array(
        [
            federation.model.predict(client_weights, federation.records, np.arange(len(labels)))
            for client_weights in models
        ]
    )

    accuracies = (chances.argmax(2) == labels)[:, data.test].mean(1)
    assert np.ptp(accuracies) > 0
    result = json.loads((tmp_path / RESULT).read_text())
    assert result["utility"]["accuracy"][0] == pytest.approx(accuracies.mean())
    asked = compute_local_confidences(setup, data, candidates, members, tmp_path, None)
    for probabilities, rows in zip(chances, data.clients, strict=True):
        np.testing.assert_allclose(expit(asked[rows]), probabilities[rows, labels[rows]], atol=1e-5)
