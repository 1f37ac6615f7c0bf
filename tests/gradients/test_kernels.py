"""Which modules get compiled kernels, and that those agree with autograd."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import toy
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.gradients.kernels.recurrence import tanh
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.target.factory import build_target
from fedmm_audit.tasks.factory import build_task
from fedmm_audit.tracing.inputs import ModelDefinition


class ConvNet(nn.Module):
    def __init__(self, schema, activation=torch.relu):
        super().__init__()
        self.activation, self.dropout = activation, nn.Dropout(0.2)
        self.first, self.second = nn.Conv2d(3, 5, 3), nn.Conv2d(5, 7, 3, padding=1, bias=False)
        self.hidden, self.output = nn.Linear(7 * 4 * 4, 9), nn.Linear(9, 3, bias=False)

    def forward(self, inputs):
        maps = functional.max_pool2d(self.first((inputs["pixels"] - 0.4) / 0.25).relu(), 2)
        maps = self.dropout(self.activation(self.second(maps)))
        return self.output(self.dropout(self.hidden(maps.flatten(1)).tanh())).log_softmax(1)


class ConvGru(nn.Module):
    """Treats padding as zeros, and keeps the last state."""

    def __init__(self, schema):
        super().__init__()
        self.block = nn.Sequential(nn.Conv1d(3, 6, 3), nn.ReLU(), nn.MaxPool1d(4), nn.Dropout(0.1))
        self.rnn, self.output = nn.GRU(6, 5), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.output(self.rnn(self.block(inputs["signal"].mT).permute(2, 0, 1))[1][0])


class BagOfWords(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.words, self.output = nn.Embedding(60, 4, padding_idx=0), nn.Linear(4 + 7, 3)

    def forward(self, inputs):
        means = self.words(inputs["tokens"]).mean(1)
        return self.output(torch.cat((means, inputs["vector"]), 1))


def drop_rarely(maps):
    return maps.relu() * (random.random() > 1e-9)


def branch_on_values(maps):
    return maps.relu() * (0 if maps.sum().item() > 1e9 else 1)


CASES = {
    "attention": (tuple(toy.MODALITIES), False, {}),
    "concat": (tuple(toy.MODALITIES), True, {"fusion": "concat"}),
    "deep signal": (("signal",), False, {"filters": (3, 17, 5, 4)}),
    "wide": (("pixels", "tokens"), False, {"image_filters": (18, 5, 3), "hidden": 35}),
    "mlp": (("vector",), False, {"architecture": "mlp"}),
    "ConvNet": (("pixels",), False, {"architecture": f"{__name__}:ConvNet"}),
    "ConvGru": (("signal",), False, {"architecture": f"{__name__}:ConvGru"}),
    "BagOfWords": (("tokens", "vector"), False, {"architecture": f"{__name__}:BagOfWords"}),
}


def build_pair(case):
    """The target with its kernels, and with autograd alone."""
    forms, multi_label, settings = CASES[case]
    schema = toy.schema_of(forms, multi_label)
    settings = ModelSettings(**toy.SMALL | {"dropout": 0.3} | settings)
    compiled, plain = build_target(schema, settings), build_target(schema, settings)
    assert compiled.program
    plain.program = None
    noise = torch.randn(4, compiled.layout.size, generator=torch.Generator().manual_seed(0))
    return (compiled, plain), compiled.initial_weights + 0.1 * noise


def draw_batches():
    rows = [np.arange(3, 22), np.array([1]), np.arange(0), np.array([29, 2, 2])]
    return rows, [np.random.default_rng(seed) for seed in range(4)]


@pytest.mark.parametrize("case", CASES)
def test_gradients_clipped_sums_and_predictions_equal_autograds(case):
    targets, weights = build_pair(case)
    scales, shared = list(torch.linspace(0.4, 1, 12).view(4, 3)), weights[0].expand(4, -1)
    if case == "ConvNet":
        scales = []  # Its log_softmax comes before the scaling.
    for missing in (0.0, 0.5, 1.0):
        records = toy.random_records(targets[0].schema, 30, missing=missing)
        for compute in (
            lambda model, r: model.compute_mean_gradients(weights, r, *draw_batches()),
            lambda model, r: model.compute_mean_gradients(shared, r, *draw_batches(), scales),
            lambda model, r: model.sum_clipped_gradients(weights, r, *draw_batches(), 0.1),
            lambda model, r: model.sum_clipped_gradients(shared, r, *draw_batches(), 1e6),
            lambda model, r: model.compute_record_gradients(weights[0], r, np.arange(2, 9)),
            lambda model, r: torch.from_numpy(model.predict(weights[0], r, np.arange(30))),
        ):
            actual, expected = (compute(target, records) for target in targets)
            assert expected.abs().max() > 0
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "activation",
    [
        functional.gelu,
        lambda maps: maps.clamp(0, 1e6),
        lambda maps: maps.relu() - (maps - 1e6).relu(),
        lambda maps: maps.relu() - maps.mean(0),
        drop_rarely,
        branch_on_values,
    ],
)
def test_a_module_that_could_differ_on_other_inputs_gets_no_kernels(activation):
    schema = toy.schema_of(["pixels"])
    target = AuditTarget(ModelDefinition(ConvNet(schema, activation), ""), build_task(schema))
    assert target.program is None


def test_a_weight_that_is_not_a_number_shows_in_the_predictions():
    (model, _), weights = build_pair("attention")
    records = toy.random_records(model.schema, 30, missing=0)
    for name, span in model.layout.slices.items():
        broken = weights[0].clone()
        broken[span] = torch.nan
        assert np.isnan(model.predict(broken, records, np.arange(30))).any(), name


def test_tanh_is_exact_to_single_precision():
    points = np.concatenate([np.linspace(-12, 12, 4001), [1e-20, 1e30, -np.inf]]).astype(np.float32)
    np.testing.assert_allclose([tanh(x) for x in points], np.tanh(points), rtol=6e-7)
