import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import toy
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Modality, Schema
from fedmm_audit.errors import InputError
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.target.factory import build_target

LENET = ModelSettings(architecture="lenet")


def plain_gradients(model, records):
    """Of each record, from torch's own modules."""
    layers = [nn.Conv2d(c, 12, 5, stride, 2) for c, stride in ((3, 2), (12, 2), (12, 1))]
    output = nn.Linear(12 * 3 * 3, 3)
    parameters = list(nn.ModuleList([*layers, output]).parameters())
    nn.utils.vector_to_parameters(model.initial_weights.clone(), parameters)
    gradients = []
    for image, label in zip(records.values["pixels"], records.labels, strict=True):
        maps = torch.from_numpy(image)
        for layer in layers:
            maps = layer(maps).sigmoid()
        loss = functional.cross_entropy(
            output(maps.permute(1, 2, 0).flatten()), torch.tensor(label)
        )
        gradients.append(nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters)))
    return torch.stack(gradients)


def test_it_has_the_papers_size_and_weights():
    schema = Schema(
        (Modality("image", "image", "pixels", (3, 32, 32)),), tuple(map(str, range(100)))
    )
    model = build_target(schema, LENET)
    assert model.layout.size == 85_036
    assert model.initial_weights.abs().max() <= 0.5
    assert model.initial_weights.std() == pytest.approx(12**-0.5, rel=0.01)
    assert not model.dropout.sites


def test_its_gradients_and_their_clipped_sum_match_a_plain_network():
    schema = toy.schema_of(["pixels"])
    model, records = build_target(schema, LENET), toy.random_records(schema, 7, missing=0)
    each, rows = plain_gradients(model, records), [np.arange(5), np.arange(5, 7)]
    weights, batch = model.initial_weights.expand(2, -1), gather_batch(schema, records, rows)
    means = torch.stack([each[model_rows].mean(0) for model_rows in rows])
    torch.testing.assert_close(model.compute_gradients(weights, batch), means)

    clip = float(each.norm(dim=1).median())
    clipped = each * (clip / each.norm(dim=1, keepdim=True)).clamp(max=1)
    sums = torch.stack([clipped[model_rows].sum(0) for model_rows in rows])
    rngs = [np.random.default_rng(0)] * 2
    torch.testing.assert_close(
        model.sum_clipped_gradients(weights, records, rows, rngs, clip), sums
    )


@pytest.mark.parametrize("defense", [[], [{"name": "dp_sgd", "noise_multiplier": 0.01}]], ids=str)
def test_a_federation_trains_it(tmp_path, defense):
    data = toy.dataset(tmp_path, schema=toy.schema_of(["pixels"]), missing=0)
    federation, schedule = toy.federation(
        data, defense, {"architecture": "lenet"}, lr=0.02, rounds=8
    )
    rows, model = np.concatenate(data.clients), federation.model

    def loss(weights):
        return -np.log(
            model.predict(weights, data.open(), rows)[rows, data.open().labels[rows]]
        ).mean()

    assert loss(toy.train(federation, schedule)[-1].state.weights) < 0.9 * loss(
        model.initial_weights
    )


@pytest.mark.parametrize("forms", [["pixels", "tokens"], ["vector"]])
def test_other_data_are_refused(forms):
    with pytest.raises(InputError, match=f"one modality of pixels.*{forms[-1]}"):
        build_target(toy.schema_of(forms), LENET)
