"""Buffers that training writes are uploaded, as in a `state_dict`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import toy
from fedmm_audit.federation.local import shuffled_batches
from fedmm_audit.streams import derive_rng


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, values):
        if self.training:
            self.mean = 0.5 * (self.mean + values.detach().mean())
        return values


class Normalized(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), RunningMean()),
            *(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, momentum=None), nn.ReLU()),
            *(nn.InstanceNorm2d(4, track_running_stats=True), nn.Flatten(), nn.Linear(144, 3)),
        )

    def forward(self, inputs):
        return self.layers(inputs["pixels"])


MODEL = {"architecture": f"{__name__}:Normalized"}


@pytest.fixture
def data(tmp_path):
    return toy.dataset(tmp_path, (6, 6, 6), toy.schema_of(["pixels"]), missing=0)


def average_state_dicts(module, federation, build_optimizer):
    """Three rounds of FedAvg in plain PyTorch."""
    images = torch.tensor(federation.records.values["pixels"])
    labels = torch.tensor(federation.records.labels)
    for round_number in (1, 2, 3):
        states = []
        for client, client_rows in enumerate(federation.clients):
            local, rng = deepcopy(module).train(), derive_rng(0, "batches", round_number, client)
            optimizer = build_optimizer(local.parameters())
            for rows in shuffled_batches(client_rows, federation.settings, rng):
                optimizer.zero_grad()
                functional.cross_entropy(local({"pixels": images[rows]}), labels[rows]).backward()
                nn.utils.clip_grad_norm_(local.parameters(), 0.5)
                optimizer.step()
            states.append(local.state_dict())
        module.load_state_dict({name: sum(s[name] for s in states) / 3 for name in states[0]})
    return module.eval()


def test_a_federation_equals_a_plain_average_of_state_dicts(data):
    federation, schedule = toy.federation(data, model=MODEL, max_grad_norm=0.5)
    model, reference = federation.model, Normalized(data.schema)
    reference.load_state_dict(model.module.state_dict())
    average_state_dicts(
        reference, federation, lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=1e-5)
    )
    outcome = toy.train(federation, schedule)[-1]
    actual, expected = model.layout.split(outcome.state.weights), reference.state_dict()
    assert expected.keys() - actual.keys() == {f"layers.{n}.num_batches_tracked" for n in (1, 7)}
    for name, tensor in actual.items():
        torch.testing.assert_close(tensor, expected[name].float(), atol=1e-4, rtol=1e-4)
    logits = reference({"pixels": torch.tensor(data.open().values["pixels"][data.test])})
    predictions = model.predict(outcome.state.weights, data.open(), data.test)
    np.testing.assert_allclose(predictions, logits.softmax(1).detach(), atol=1e-4)
    assert outcome.costs["upload_bytes"] == 4 * model.layout.size


def get_buffer_update(data, defense=(), **train):
    federation, schedule = toy.federation(data, defense, MODEL, rounds=2, **train)
    outcome, count = toy.train(federation, schedule)[-1], federation.model.layout.parameter_count
    sent = torch.stack([upload.update[count:] for upload in outcome.observation.uploads])
    return sent, (outcome.state.weights - outcome.observation.weights)[count:]


@pytest.mark.parametrize(
    "train", [{"optimizer": "fedopt"}, {"optimizer": "scaffold"}, {"local_optimizer": "adamw"}]
)
def test_no_optimizer_changes_their_average(data, train):
    sent, applied = get_buffer_update(data, **train)
    assert sent.all()
    torch.testing.assert_close(applied, sent.mean(0))


def test_they_pass_through_defenses(data):
    sent, _ = get_buffer_update(data, [{"name": "dp_fedavg", "noise_multiplier": 0, "clip": 0.01}])
    assert 0 < sent.norm(dim=1).max() <= 0.01
    sent, _ = get_buffer_update(data, [{"name": "gaussian", "deviation": 5}])
    assert sent.isfinite().all() and sent.std() > 3


def test_local_buffers_are_not_in_the_update(data):
    layout = toy.federation(data, model=MODEL | {"buffers": "local"})[0].model.layout
    assert list(layout.shapes) == [name for name, _ in Normalized(None).named_parameters()]
