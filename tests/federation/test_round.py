from dataclasses import replace

import numpy as np
import pytest
import torch

import toy
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.errors import RunError
from fedmm_audit.federation.local import shuffled_batches
from fedmm_audit.federation.schedule import Cohort, Schedule
from fedmm_audit.federation.state import State
from fedmm_audit.streams import derive_rng
from plain_model import PlainModel


@pytest.fixture
def data(tmp_path):
    return toy.dataset(tmp_path, schema=toy.schema_of(["tokens", "signal"]))


def naive_client(federation, start, client, number, correction):
    """The weights after local training by torch.optim, and its momentum-weighted step count."""
    s, records, rows = federation.settings, federation.records, federation.clients[client]
    plain = PlainModel(federation.model, start)
    optimizer = torch.optim.SGD(plain.order, s.lr, s.momentum, weight_decay=s.weight_decay)
    if s.uses_adam:
        adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[s.local_optimizer]
        optimizer = adam(plain.order, s.lr, s.adam_betas, s.adam_eps, s.weight_decay)
    held = torch.tensor([c in records.labels[rows] for c in range(3)])
    scale = torch.where(held, 1.0, s.absent_scale) if s.optimizer == "fedrs" else 1.0
    speed = distance = 0
    for batch in shuffled_batches(rows, s, derive_rng(0, "batches", number, client)):
        before = plain.flat(lambda p: p)
        optimizer.zero_grad()
        (sum(plain.loss(records, row, scale) for row in batch) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(plain.order, s.max_grad_norm)
        proximal = s.mu * (before - start) if s.uses_adam and s.optimizer == "fedprox" else 0
        for p, g in zip(
            plain.order,
            (plain.flat() + correction + proximal).split(federation.model.layout.sizes),
            strict=True,
        ):
            p.grad = g.view_as(p)
        optimizer.step()
        if s.optimizer == "fedprox" and not s.uses_adam:
            pulled = plain.flat(lambda p: p) - s.lr * s.mu * (before - start)
            torch.nn.utils.vector_to_parameters(pulled, plain.order)
        speed = s.momentum * speed + 1
        distance += speed
    return plain.flat(lambda p: p), distance


def naive_training(federation, schedule):
    s, weights = federation.settings, federation.model.initial_weights.clone()
    if s.server_optimizer == "adam":
        server = torch.optim.Adam([weights], s.server_lr, eps=s.server_epsilon)
    else:
        server = torch.optim.SGD(
            [weights], *((s.server_lr, 0.9) if s.optimizer == "fedopt" else (1,))
        )
    controls = torch.zeros(len(federation.clients), len(weights))
    for number in (1, 2, 3):
        control, total, mass = controls.mean(0), 0, 0
        for client in schedule.cohort(number).clients:
            correction = control - controls[client]
            local, steps = naive_client(federation, weights, client, number, correction)
            if s.optimizer == "scaffold":
                controls[client] = (weights - local) / (steps * s.lr) - correction
            share = 1 if s.optimizer == "scaffold" else len(federation.clients[client])
            total, mass = total + share * (weights - local), mass + share
        weights.grad = total / mass
        server.step()
    return weights


# With a smaller eps, Adam amplifies the rounding errors of gradients near zero.
ADAM = {"lr": 0.01, "adam_eps": 1e-3, "batch_size": 2}


@pytest.mark.parametrize(
    "settings",
    [
        ADAM | {"optimizer": "fedavg", "local_optimizer": "adam"},
        ADAM | {"optimizer": "fedopt", "local_optimizer": "adamw", "adam_betas": (0.5, 0.9)},
        ADAM | {"optimizer": "fedprox", "local_optimizer": "adamw", "mu": 0.05},
        {"optimizer": "fedsgd"},
        {"optimizer": "fedavg", "epochs": 2},
        {"optimizer": "fedprox", "mu": 2.0},
        {"optimizer": "fedrs", "absent_scale": 0.5},
        {"optimizer": "fedopt"},
        {
            "optimizer": "fedopt",
            "server_optimizer": "adam",
            "server_lr": 0.01,
            "server_epsilon": 1e-3,
        },
        {"optimizer": "scaffold"},
        {"optimizer": "scaffold", "client_dropout": 0.3},
    ],
    ids=str,
)
def test_optimizers_match_a_naive_reference(data, settings):
    shared = {"clients_per_round": 3, "weight_decay": 0.01, "max_grad_norm": 0.8}
    federation, schedule = toy.federation(data, **shared, **settings)
    actual = toy.train(federation, schedule)[-1].state.weights
    assert (actual - federation.model.initial_weights).abs().max() > 0.01
    torch.testing.assert_close(actual, naive_training(federation, schedule), atol=5e-6, rtol=0)


def test_batches_cover_each_record_once_an_epoch():
    rows, rng = np.arange(10, 20), np.random.default_rng(0)
    batches = shuffled_batches(rows, TrainSettings(batch_size=4, epochs=2), rng)
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2
    assert sorted(np.concatenate(batches[:3])) == sorted(np.concatenate(batches[3:])) == list(rows)
    assert len(shuffled_batches(rows, TrainSettings(batch_size=4, optimizer="fedsgd"), rng)) == 1


def test_an_update_does_not_depend_on_the_rest_of_the_cohort(data):
    federation, _ = toy.federation(data, model={"dropout": 0.3})
    state = federation.initial_state()
    for upload in federation.run_round(state, Cohort((0, 1, 2, 3))).observation.uploads:
        (alone,) = federation.run_round(state, Cohort(upload.clients)).observation.uploads
        torch.testing.assert_close(alone.update, upload.update)


def test_a_saved_state_replays_the_round_exactly(data, tmp_path):
    defense = [{"name": "pruning", "error_feedback": True}, "gaussian"]
    federation, schedule = toy.federation(data, defense, {"dropout": 0.3}, optimizer="scaffold")
    *_, second, third = toy.train(federation, schedule)
    second.state.save(tmp_path / "state")
    replayed = federation.run_round(State.load(tmp_path / "state", 3), schedule.cohort(3))
    assert torch.equal(replayed.state.weights, third.state.weights)
    assert torch.equal(replayed.observation.uploads[0].update, third.observation.uploads[0].update)


def test_scaffold_keeps_nothing_that_the_defense_removed(data):
    federation, schedule = toy.federation(data, ["pruning"], optimizer="scaffold", rounds=1)
    (outcome,) = toy.train(federation, schedule)
    for upload in outcome.observation.uploads:
        control = outcome.state.clients[upload.clients[0], "algorithm"]["control"]
        assert torch.equal(control != 0, upload.update != 0)


def test_an_observer_of_sums_sees_only_the_weighted_mean(data):
    federation, schedule = toy.federation(data)
    state = federation.initial_state()
    outcome = replace(federation, sums_only=True).run_round(state, schedule.cohort(1))
    (upload,) = outcome.observation.uploads
    torch.testing.assert_close(upload.update, outcome.state.weights - state.weights)


def test_a_round_that_everyone_left_changes_nothing(data):
    federation, _ = toy.federation(data)
    outcome = federation.run_round(federation.initial_state(), Cohort((), absent=3))
    assert torch.equal(outcome.state.weights, federation.model.initial_weights)
    assert (outcome.state.round, outcome.costs) == (2, {"aborted_rounds": 1})


def test_schedules_differ_by_seed_and_drop_out_at_the_set_rate():
    settings = TrainSettings(clients_per_round=0.1, client_dropout=0.25)
    cohorts = [Schedule(105, settings, 0).cohort(number) for number in range(1, 400)]
    assert {cohort.chosen for cohort in cohorts} == {10}
    assert np.mean([cohort.absent for cohort in cohorts]) == pytest.approx(2.5, abs=0.2)
    assert cohorts[0] != Schedule(105, settings, 1).cohort(1)


class Truncating(Defense):
    def client_update(self, update, context):
        return update[1:]


def test_a_defense_that_returns_another_shape_is_named(data):
    with pytest.raises(RunError, match="Truncating: client_update must return a flat tensor"):
        toy.train(*toy.federation(data, [f"{__name__}:Truncating"]))


@pytest.mark.parametrize("optimizer", ["fedopt", "scaffold", "fedgen"])
def test_a_round_that_nobody_observes_ends_in_the_same_state(tmp_path, optimizer):
    federation, schedule = toy.federation(toy.dataset(tmp_path), ["pruning"], optimizer=optimizer)
    observed, unobserved = (
        toy.train(replace(federation, observed=observed), schedule)[-1]
        for observed in (True, False)
    )
    assert torch.equal(observed.state.weights, unobserved.state.weights)
    assert observed.costs["upload_bytes"] == unobserved.costs["upload_bytes"]
    assert bool(unobserved.observation.uploads) == (optimizer == "fedgen")
