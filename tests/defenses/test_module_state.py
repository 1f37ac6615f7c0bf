"""State that a user's module writes outside the gradient, under differential privacy."""

import numpy as np
import pytest
import torch
from torch import nn

import toy
from fedmm_audit import InputError
from fedmm_audit.federation.schedule import Cohort

PIXELS = toy.schema_of(["pixels"])


class Centering(nn.Module):
    """Subtracts a running mean, which each subclass stores in another way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, values):
        if self.training:
            self.update_mean(values.detach().mean())
        return values if self.mean is None else values - self.mean

    def update_mean(self, mean):
        self.mean.lerp_(mean, 0.5)


class Reassigned(Centering):
    def update_mean(self, mean):
        self.mean = (self.mean + mean) / 2


class WrittenThroughData(Centering):
    def update_mean(self, mean):
        self.mean.data.lerp_(mean, 0.5)


class NonPersistent(Centering):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()), persistent=False)


class InitiallyNone(Centering):
    def __init__(self):
        super().__init__()
        self.mean = None

    def update_mean(self, mean):
        self.mean = mean if self.mean is None else self.mean


class UnchangedByExamples(Centering):
    def update_mean(self, mean):
        self.mean.data = torch.minimum(self.mean, mean)


class WrittenInBackward(Centering):
    def forward(self, values):
        def accumulate_gradient(gradient):
            self.mean.add_(gradient.abs().mean())

        if values.requires_grad:
            values.register_hook(accumulate_gradient)
        return values - self.mean


class FrozenParameter(WrittenThroughData):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()), requires_grad=False)


class TrainedParameter(WrittenThroughData):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()))


class InitializedByFirstBatch(InitiallyNone):
    def forward(self, values):
        self.update_mean(values.detach().mean())
        return values - self.mean


class PlainAttribute(Reassigned):
    def __init__(self):
        nn.Module.__init__(self)
        self.mean = 0.0


class ListAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = [0.0]

    def forward(self, values):
        if self.training:
            self.means.append(values.detach().mean())
        return values - sum(self.means)


class Constant(Centering):
    def __init__(self):
        super().__init__()
        self.register_buffer("unused", torch.tensor([torch.nan]))

    def update_mean(self, mean):
        pass


class WithDropout(Centering):
    def forward(self, values):
        return nn.functional.dropout(super().forward(values), 0.5, self.training)


WRITING_LAYERS = [
    Centering,
    Reassigned,
    WrittenThroughData,
    NonPersistent,
    InitiallyNone,
    UnchangedByExamples,
    WrittenInBackward,
    FrozenParameter,
    TrainedParameter,
    InitializedByFirstBatch,
]


class Network(nn.Module):
    build_scaler = None

    def __init__(self, schema):
        super().__init__()
        self.convolution, self.scaler = nn.Conv2d(3, 3, 1), Network.build_scaler()
        self.head = nn.Linear(300, len(schema.classes))

    def forward(self, inputs):
        return self.head(self.scaler(self.convolution(inputs["pixels"]) + 2).flatten(1))


@pytest.fixture
def data(tmp_path):
    return toy.dataset(tmp_path, (3, 3), PIXELS, missing=0)


@pytest.fixture
def build_federation(data, monkeypatch):
    def build(build_scaler, defense, buffers="upload"):
        monkeypatch.setattr(Network, "build_scaler", build_scaler)
        model = {"architecture": f"{__name__}:Network", "buffers": buffers}
        return toy.federation(data, [defense], model)[0]

    return build


def build_instance_norm():
    return nn.InstanceNorm2d(3, track_running_stats=True)


def get_update(federation, client):
    outcome = federation.run_round(federation.initial_state(), Cohort((client,)))
    return outcome.observation.uploads[0].update


def predict(model, data):
    return model.predict(model.initial_weights, data.open(), data.test)


@pytest.mark.parametrize("layer", [*WRITING_LAYERS, build_instance_norm])
def test_dp_sgd_refuses_a_layer_that_writes_a_tensor(build_federation, layer):
    with pytest.raises(InputError, match=r"layer 'scaler' of \S+Network writes '\w*mean'"):
        build_federation(layer, "dp_sgd")


@pytest.mark.parametrize(
    "layer",
    [
        Constant,
        lambda: nn.InstanceNorm2d(3),
        lambda: nn.BatchNorm2d(3).requires_grad_(False),
        lambda: nn.LazyConv2d(3, 1),
    ],
)
def test_dp_sgd_accepts_constant_buffers(build_federation, layer):
    federation = build_federation(layer, {"name": "dp_sgd", "noise_multiplier": 0})
    assert get_update(federation, 0).any()


@pytest.mark.parametrize(
    "layer", [*WRITING_LAYERS, PlainAttribute, ListAttribute, build_instance_norm]
)
def test_a_clients_training_reaches_no_other_update_or_prediction(build_federation, data, layer):
    defense = {"name": "dp_fedavg", "noise_multiplier": 0}
    federation = build_federation(layer, defense)
    state = {name: value.clone() for name, value in federation.model.module.state_dict().items()}
    get_update(federation, 0)
    torch.testing.assert_close(federation.model.module.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(get_update(federation, 1), get_update(build_federation(layer, defense), 1))
    np.testing.assert_array_equal(
        predict(federation.model, data), predict(build_federation(layer, defense).model, data)
    )


def test_a_layer_with_local_statistics_evaluates_as_it_trains(build_federation, data):
    model = build_federation(build_instance_norm, "dp_fedavg", "local").model
    expected = build_federation(lambda: nn.InstanceNorm2d(3), "dp_fedavg").model
    np.testing.assert_allclose(predict(model, data), predict(expected, data), atol=1e-6)


def test_evaluation_applies_no_dropout(build_federation, data):
    model = build_federation(WithDropout, "dp_fedavg").model
    np.testing.assert_array_equal(predict(model, data), predict(model, data))


def test_loaded_buffers_outlast_a_pass(build_federation, data):
    model = build_federation(Constant, "dp_fedavg").model
    before = predict(model, data)
    model.module.load_state_dict({"scaler.mean": torch.tensor(5.0)}, strict=False)
    assert not np.allclose(predict(model, data), before)
    assert model.module.scaler.mean == 5


class CenteringFusion(nn.Module):
    def __init__(self, modalities, width):
        super().__init__()
        self.scaler = Reassigned()

    def forward(self, hidden, present):
        return self.scaler(hidden["pixels"].mean(1))


def test_dp_sgd_refuses_a_fusion_that_writes_a_buffer(data):
    with pytest.raises(InputError, match=r"layer 'fusion\.scaler' of multimodal writes 'mean'"):
        toy.federation(data, ["dp_sgd"], {"fusion": f"{__name__}:CenteringFusion"})
