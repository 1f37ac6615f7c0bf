import numpy as np
import pytest
import torch
from torch.nn import functional

import toy
from fedmm_audit.config.fedgen import FedGenSettings
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.defenses import accounting
from fedmm_audit.errors import InputError
from fedmm_audit.federation.fedgen.counts import CountRelease
from fedmm_audit.federation.fedgen.generator import Generator, Teachers
from fedmm_audit.federation.local import shuffled_batches
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.sharing import Head
from fedmm_audit.federation.state import State
from fedmm_audit.streams import derive_rng

SMALL = {"steps": 3, "hidden": 12, "noise": 4, "samples": 6}
GENERATOR_SIZE = (4 + 3 + 64) * 12 + 64


@pytest.fixture
def data(tmp_path):
    return toy.dataset(tmp_path, schema=toy.schema_of(["tokens", "vector"]))


def fedgen(data, defense=(), model=None, fedgen=None, **train):
    return toy.federation(
        data, defense, model, optimizer="fedgen", fedgen=SMALL | (fedgen or {}), **train
    )


def plain_features(generator, flat, noise, labels):
    settings = generator.settings
    first, second, bias = flat.split(
        [
            (settings.noise + generator.classes) * settings.hidden,
            generator.width * settings.hidden,
            generator.width,
        ]
    )
    inputs = torch.cat([noise, functional.one_hot(labels, generator.classes)], 1)
    return (inputs @ first.view(-1, settings.hidden)).relu() @ second.view(
        generator.width, -1
    ).T + bias


def test_the_generator_trains_as_with_autograd_and_torchs_adam():
    settings, rng = FedGenSettings(**SMALL, lr=0.01, diversity=3.0), np.random.default_rng(0)
    generator, prior = Generator(settings, 3, 5), np.array([0.5, 0.2, 0.3])
    weights = rng.standard_normal((2, 3, 5), np.float32)
    biases = rng.standard_normal((2, 3), np.float32)
    trust = np.array([[1, 0], [0.3, 0.7], [0.5, 0.5]], np.float32)
    teachers = Teachers(weights, biases, trust)
    optimizer_state = np.pad(generator.initialize_weights(rng)[None], ((0, 2), (0, 0)))
    flat = torch.tensor(optimizer_state[0], requires_grad=True)
    adam = torch.optim.Adam([flat], 0.01, weight_decay=0.01)
    actual_rng = derive_rng(0, "draws")
    reference_rng = derive_rng(0, "draws")
    for _ in range(6):
        noise, labels = map(torch.from_numpy, generator.sample_inputs(prior, 6, reference_rng))
        features = plain_features(generator, flat, noise, labels)
        gaps = (noise[:, None] - noise).square().mean(2) * (
            features[:, None] - features
        ).abs().mean(2)
        loss = 3 * (-gaps.mean()).exp()
        for weight, bias, shares in zip(
            *map(torch.tensor, (weights, biases, trust.T)), strict=True
        ):
            actual = functional.cross_entropy(features @ weight.T + bias, labels, reduction="none")
            loss = loss + (shares[labels] * actual).mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
    for done in (0, 3):
        optimizer_state = generator.train_round(optimizer_state, done, teachers, prior, actual_rng)
    np.testing.assert_allclose(optimizer_state[0], flat.detach(), atol=2e-5)
    np.testing.assert_allclose(optimizer_state[1], adam.state[flat]["exp_avg"], atol=1e-6)


def test_labels_follow_the_prior():
    _, labels = Generator(FedGenSettings(), 4, 5).sample_inputs(
        np.array([0.7, 0, 0.3, 0]), 4000, derive_rng(0, "x")
    )
    assert np.bincount(labels, minlength=4) / 4000 == pytest.approx([0.7, 0, 0.3, 0], abs=0.02)


@pytest.mark.parametrize("sharing", ["full", "head"])
def test_clients_descend_the_real_and_the_generated_loss(data, sharing):
    federation, schedule = fedgen(
        data, fedgen={"weight": 4, "decay": 0.5}, sharing=sharing, rounds=2, max_grad_norm=None
    )
    first, second = toy.train(federation, schedule)
    model, observed, head = federation.model, second.observation, Head(federation.model)
    generator = federation.algorithm.generator
    for upload in observed.uploads:
        (client,) = upload.clients
        start = observed.weights
        if sharing == "head":
            alone, _ = toy.federation(data, max_grad_norm=None)
            actual = alone.run_round(alone.initial_state(), Cohort((client,))).state.weights
            start = torch.cat([actual[: -head.layout.size], start[-head.layout.size :]])
        weights, rng = start.clone().requires_grad_(), derive_rng(0, "generated", 2, client)
        sgd = torch.optim.SGD([weights], 0.05, 0.9, weight_decay=1e-5)
        for rows in shuffled_batches(
            data.clients[client], federation.settings, derive_rng(0, "batches", 2, client)
        ):
            weights.grad = model.compute_mean_gradients(
                weights.detach()[None], federation.records, [rows], [None]
            )[0].clone()
            noise, labels = map(
                torch.from_numpy,
                generator.sample_inputs(observed.broadcast["prior"].numpy(), 6, rng),
            )
            features = plain_features(generator, observed.broadcast["generator"], noise, labels)
            named = model.layout.split(weights)
            logits = functional.linear(
                features, named["head.output.weight"], named["head.output.bias"]
            )
            (2 * functional.cross_entropy(logits, labels)).backward()
            sgd.step()
        expected = weights.detach() - start
        if sharing == "head":
            torch.testing.assert_close(
                second.state.clients[client, "body"]["weights"], weights.detach()
            )
            expected[: -head.layout.size] = 0
        torch.testing.assert_close(upload.update, expected)
    assert not first.observation.broadcast


@pytest.mark.parametrize("sharing", ["full", "head"])
def test_with_no_weight_it_is_fedavg_bit_for_bit(data, sharing):
    shared = {"model": {"dropout": 0.3}, "sharing": sharing, "clients_per_round": 3}
    plain = toy.train(*toy.federation(data, **shared))[-1].state.weights
    for weight in (0, 1):
        actual = toy.train(*fedgen(data, fedgen={"weight": weight}, **shared))[-1].state.weights
        assert torch.equal(actual, plain) == (weight == 0)


@pytest.mark.parametrize("teachers", ["mean", "by_label"])
def test_the_generator_learns_what_the_heads_take_for_each_label(data, teachers):
    federation, schedule = fedgen(
        data, fedgen={"steps": 60, "lr": 0.01, "teachers": teachers}, rounds=1
    )
    state, generator = toy.train(federation, schedule)[0].state, federation.algorithm.generator
    noise, labels = generator.sample_inputs(np.ones(3), 200, derive_rng(0, "x"))
    head = federation.algorithm.head
    weight, bias = head.split_affine(head.take(state.weights))
    features = torch.from_numpy(
        generator.generate_features(state.server["generator"][0].numpy(), noise, labels)
    )
    assert ((features @ weight.T + bias).argmax(1).numpy() == labels).mean() > 0.95


@pytest.mark.parametrize("sharing", ["full", "head"])
def test_all_that_travels_is_observed_and_counted(data, sharing):
    federation, schedule = fedgen(data, sharing=sharing, rounds=2)
    _, outcome = toy.train(federation, schedule)
    shared = 3 * 65 if sharing == "head" else federation.model.layout.size
    observed = outcome.observation
    assert outcome.costs["upload_bytes"] == 4 * (shared + 3)
    assert outcome.costs["download_bytes"] == 4 * (shared + GENERATOR_SIZE + 3)
    labels = federation.records.labels
    for upload in observed.uploads:
        held = np.bincount(labels[data.clients[upload.clients[0]]], minlength=3)
        assert upload.label_counts.values.tolist() == held.tolist()
    assert observed.broadcast["prior"].tolist() == pytest.approx(np.bincount(labels[:17]) / 17)


def test_defenses_and_secure_sums_act_on_the_head_alone(data):
    plain = toy.train(*toy.federation(data, ["gaussian"], sharing="head"))[-1]
    federation, schedule = toy.federation(data, ["gaussian", "secagg"], sharing="head")
    summed = toy.train(federation, schedule)[-1]
    torch.testing.assert_close(summed.state.weights, plain.state.weights, atol=1e-4, rtol=0)
    assert torch.equal(summed.state.weights[:-195], federation.model.initial_weights[:-195])
    assert summed.observation.uploads[0].update.count_nonzero() == 195


def test_a_saved_state_replays_the_round_exactly(data, tmp_path):
    federation, schedule = fedgen(data, sharing="head", clients_per_round=3)
    *_, second, third = toy.train(federation, schedule)
    second.state.save(tmp_path / "state")
    replayed = federation.run_round(State.load(tmp_path / "state", 3), schedule.cohort(3)).state
    assert torch.equal(replayed.weights, third.state.weights)
    assert torch.equal(replayed.server["generator"], third.state.server["generator"])


@pytest.mark.parametrize("architecture", ["lenet", "own_models:Normalized"])
def test_other_models_train(tmp_path, architecture):
    data = toy.dataset(tmp_path, schema=toy.schema_of(["pixels"]))
    actual = [
        toy.train(
            *fedgen(
                data,
                model={"architecture": architecture},
                fedgen={"weight": weight},
                sharing="head",
                rounds=2,
            )
        )[-1].state.weights
        for weight in (0, 1)
    ]
    assert actual[1].isfinite().all()
    assert not torch.equal(*actual)


@pytest.mark.parametrize("name", ["dp_sgd", "dp_fedavg"])
def test_label_counts_are_noised_once_and_paid_for(data, name):
    federation, schedule = fedgen(
        data, [{"name": name, "epsilon": 4, "delta": 1e-5}], batch_size=64
    )
    (bound,) = federation.pipeline.accountants[0](3)
    counts = [
        {upload.clients: upload.label_counts for upload in outcome.observation.uploads}
        for outcome in toy.train(federation, schedule)
    ]
    deviation = counts[0][(0,)].deviation
    assert all(
        torch.equal(actual.values, counts[2][key].values) for key, actual in counts[0].items()
    )
    noise = torch.stack([actual.values for actual in counts[0].values()])
    assert 0.5 < noise.std() / deviation < 2
    training = accounting.epsilon(bound.noise_multiplier, 1.0, 3, 9e-6)
    assert accounting.epsilon(deviation, 1.0, 1, 1e-6) == pytest.approx(0.4, rel=0.01)
    assert (training, bound.epsilon, bound.delta) == pytest.approx((3.6, 4, 1e-5), rel=0.01)
    assert training + 0.39 < bound.epsilon <= 4 + 1e-9


@pytest.mark.parametrize("unit", ["record", "subject", "client"])
def test_no_unit_moves_the_counts_by_more_than_one(unit):
    rng = np.random.default_rng(0)
    for size in (1, 2, 3, 30) * 10:
        labels, subjects, rows = rng.integers(0, 2, size), rng.integers(0, 3, size), np.arange(size)
        release = CountRelease(unit, 0.0, subjects if unit == "subject" else None)
        rest = {"record": rows[1:], "subject": rows[subjects != subjects[0]], "client": rows[:0]}[
            unit
        ]
        both = [release.count_labels(labels, subset, 3, 0, 0).values for subset in (rows, rest)]
        assert 0 < (both[0] - both[1]).norm() <= 1 + 1e-6


def test_local_steps_go_through_as_many_passes_as_they_need():
    batches = shuffled_batches(
        np.arange(5), TrainSettings(batch_size=4, local_steps=5), derive_rng(0, "x")
    )
    assert [len(batch) for batch in batches] == [4, 1, 4, 1, 4]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"defense": "secagg"}, "cannot pass through secagg"),
        ({"observer": "aggregate"}, "nobody sees only sums"),
        ({"defense": {"name": "dp_fedavg", "epsilon": 1, "noise": "server"}}, "voids epsilon"),
        ({"train.aggregator": "krum"}, "krum rejects"),
        ({"train.sharing": "head", "train.optimizer": "scaffold"}, "one model"),
        ({"train.sharing": "head", "observer": "malicious_server"}, "only the head"),
    ],
    ids=str,
)
def test_set_ups_that_cannot_work_are_refused(changes, reason):
    with pytest.raises(InputError, match=reason):
        load_scenario("label_noise", {"train.optimizer": "fedgen"} | changes)


def test_multi_label_data_are_refused(tmp_path):
    with pytest.raises(InputError, match="multi-label"):
        fedgen(toy.dataset(tmp_path, schema=toy.schema_of(["vector"], multi_label=True)))
