"""Modules as people write them: their outputs, heads and parameters."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.data.records import Schema
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.limitations import Cause
from fedmm_audit.protocols import Observation
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.runner.uploads import observe

BINARY = Schema((toy.MODALITIES["vector"],), ("no", "yes"))


class Perceptron(nn.Module):
    output_count, has_bias, activation = 2, True, staticmethod(torch.relu)

    def __init__(self, schema):
        super().__init__()
        self.hidden = nn.Linear(7, 32)
        self.output = nn.Linear(32, self.output_count, bias=self.has_bias)

    def forward(self, inputs):
        features = self.activation(self.hidden(inputs["vector"]))
        return self.wrap_output(self.output(features), features)

    def wrap_output(self, logits, features):
        return logits


class TupleOutput(Perceptron):
    def wrap_output(self, logits, features):
        return logits, features


class DictOutput(Perceptron):
    def wrap_output(self, logits, features):
        return {"features": features, "logits": logits}


class ObjectOutput(Perceptron):
    def wrap_output(self, logits, features):
        return SimpleNamespace(logits=logits)


class WithoutBias(Perceptron):
    has_bias = False


class BinaryHead(Perceptron):
    output_count = 1

    def wrap_output(self, logits, features):
        return logits.squeeze(1)


class UnusedAndTied(Perceptron):
    def __init__(self, schema):
        super().__init__(schema)
        self.unused, self.alias = nn.Linear(2, 2), self.output


class Sigmoid(Perceptron):
    activation = staticmethod(torch.sigmoid)


class Recurrent(nn.Module):
    layer_class = nn.GRU

    def __init__(self, schema):
        super().__init__()
        self.rnn, self.output = self.layer_class(3, 4, 2, batch_first=True), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.output(self.rnn(inputs["signal"])[0].amax(1))


class LongShortTerm(Recurrent):
    layer_class = nn.LSTM


FORMS = [TupleOutput, DictOutput, ObjectOutput, WithoutBias, BinaryHead, UnusedAndTied]


@pytest.fixture
def data(tmp_path):
    data = toy.dataset(tmp_path, (1, 3, 4), BINARY, missing=0)
    np.save(tmp_path / "labels.npy", np.arange(48) % 2)
    return data


def build_federation(data, module_class, defense=(), **train):
    return toy.federation(
        data, defense, {"architecture": f"{__name__}:{module_class.__name__}"}, **train
    )


def reconstruct_upload(federation, data, observation, attack="adaptive"):
    knowledge = AttackerKnowledge(
        federation.model, federation.settings, (), sample_auxiliary_records(data)
    )
    return run_reconstruction(*resolve_attacks(attack), observation, knowledge, 0, lambda _: None)[
        0
    ][0]


@pytest.mark.parametrize("module_class", FORMS)
def test_its_record_and_label_are_recovered(data, module_class):
    federation, _ = build_federation(data, module_class)
    observation = federation.run_round(federation.initial_state(), Cohort((0,))).observation
    guesses = reconstruct_upload(federation, data, observation)
    np.testing.assert_allclose(
        guesses["vector"].values, data.open().values["vector"][:1], atol=1e-3
    )
    assert guesses["label"].values.tolist() == [1, 0]


def test_a_binary_head_trains_as_with_binary_cross_entropy(data):
    model, records = build_federation(data, BinaryHead)[0].model, data.open().take(np.arange(6))
    logits = model.module({"vector": torch.from_numpy(records.values["vector"])})
    loss = functional.binary_cross_entropy_with_logits(logits, torch.tensor(records.labels).float())
    expected = nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.module.parameters()))
    weights, rngs = model.initial_weights[None], [np.random.default_rng(0)]
    actual = model.compute_mean_gradients(weights, records, [np.arange(6)], rngs)
    torch.testing.assert_close(actual[0], expected)


@pytest.mark.parametrize("module_class", [WithoutBias, BinaryHead, TupleOutput])
def test_fedgen_changes_only_the_head_and_head_sharing_sends_only_that(data, module_class):
    updates = []
    for weight in (0, 1):
        fedgen = {"weight": weight, "steps": 2}
        pair = build_federation(data, module_class, optimizer="fedgen", rounds=2, fedgen=fedgen)
        updates.append(toy.train(*pair)[1].observation.uploads[0].update)
    layout = pair[0].model.layout
    head_names = [name for name in layout.shapes if name.startswith("output")]
    assert [k for k, v in layout.split(updates[1] - updates[0]).items() if v.any()] == head_names
    outcome = toy.train(*build_federation(data, module_class, sharing="head"))[-1]
    sent = layout.split(outcome.observation.uploads[0].update)
    assert [name for name, tensor in sent.items() if tensor.any()] == head_names


@pytest.mark.parametrize(("module_class", "is_silenced"), [(WithoutBias, True), (Sigmoid, False)])
def test_inconsistent_models_isolate_a_victim_of_any_module(data, module_class, is_silenced):
    federation, schedule = build_federation(data, module_class, ["secagg"])
    state = federation.initial_state()
    upload, *_ = observe(federation, schedule, state, [0], replay=False, silencing=True)[0]
    observation = Observation(1, state.weights, (upload,))
    guess = reconstruct_upload(federation, data, observation, "inconsistent_models")["vector"]
    np.testing.assert_allclose(guess.values, data.open().values["vector"][:1], atol=0.02)
    assert (Cause.UNSILENCED_LAYER in [item.cause for item in guess.limitations]) != is_silenced


@pytest.mark.parametrize("module_class", [Recurrent, LongShortTerm])
def test_recurrent_layers_are_clipped_without_a_loop_over_records(tmp_path, module_class):
    data = toy.dataset(tmp_path, (5,), toy.schema_of(["signal"]))
    model, records = build_federation(data, module_class)[0].model, data.open()
    weights, rngs = model.initial_weights[None], [np.random.default_rng(0)]
    actual = model.sum_clipped_gradients(weights, records, [np.arange(5)], rngs, 0.01)
    assert not model.autograd._vmap_failures
    singles = [model.compute_mean_gradients(weights, records, [[i]], rngs) for i in range(5)]
    torch.testing.assert_close(actual, sum(0.01 * x / x.norm() for x in singles))
