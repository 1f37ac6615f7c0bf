import numpy as np
import pytest
import torch
from torch import nn

import toy
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Modality, Schema
from fedmm_audit.errors import InputError
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.target.factory import build_target
from plain_model import PlainModel

FUSIONS = ["attention", "concat"]


def small(schema, **settings):
    return build_target(schema, ModelSettings(**toy.SMALL | settings))


def record_gradients(model, weights, records, rows):
    plain, gradients = PlainModel(model, weights), []
    for row in rows:
        plain.zero_grad()
        plain.loss(records, row).backward()
        gradients.append(plain.flat())
    return torch.stack(gradients)


def sum_clipped(model, weights, records, rows, clip):
    rngs = [np.random.default_rng(0) for _ in rows]
    return model.sum_clipped_gradients(weights, records, rows, rngs, clip)


def clipped_sum(gradients, clip):
    return (gradients * (clip / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


def test_har_attention_model_has_the_published_size():
    sensors = tuple(Modality(name, "signal", "signal", (128, 3)) for name in ("acc", "gyro"))
    assert build_target(Schema(sensors, tuple("abcdef")), ModelSettings()).layout.size == 420_684


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("multi_label", [False, True])
def test_padding_and_companions_change_no_output(fusion, multi_label):
    schema = toy.schema_of(multi_label=multi_label)
    model, records = small(schema, fusion=fusion), toy.random_records(schema, 40, missing=0.45)
    plain = PlainModel(model, model.initial_weights)
    expected = model.task.compute_probabilities(
        torch.cat([plain(records, row) for row in range(40)])
    ).detach()
    together = model.predict(model.initial_weights, records, np.arange(40))
    alone = [model.predict(model.initial_weights, records, np.array([row]))[0] for row in range(40)]
    np.testing.assert_allclose(together, expected, atol=1e-6)
    np.testing.assert_allclose(alone, expected, atol=1e-6)


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_each_model_gets_the_gradient_of_its_own_records(fusion, create_graph):
    schema = toy.schema_of()
    model, records = small(schema, fusion=fusion), toy.random_records(schema, 9)
    torch.manual_seed(0)
    weights = model.initial_weights + 0.1 * torch.randn(3, model.layout.size)
    rows = np.split(np.arange(9), [5, 6])
    actual = model.compute_gradients(weights, gather_batch(schema, records, rows), create_graph)
    for gradient, model_weights, model_rows in zip(actual, weights, rows, strict=True):
        torch.testing.assert_close(
            gradient, record_gradients(model, model_weights, records, model_rows).mean(0)
        )


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("forms", [*[(form,) for form in toy.MODALITIES], tuple(toy.MODALITIES)])
def test_clipped_sum_equals_a_loop_over_records(forms, fusion):
    schema = toy.schema_of(forms)
    model, records = small(schema, fusion=fusion), toy.random_records(schema, 12)
    torch.manual_seed(0)
    weights = model.initial_weights + 0.1 * torch.randn(3, model.layout.size)
    rows = [np.arange(8), np.arange(8, 12), np.arange(0)]
    loops = [record_gradients(model, weights[i], records, rows[i]) for i in range(2)]
    clip = float(loops[0].norm(dim=1).median())
    actual = sum_clipped(model, weights, records, rows, clip)
    expected = [*(clipped_sum(loop, clip) for loop in loops), torch.zeros(model.layout.size)]
    torch.testing.assert_close(actual, torch.stack(expected))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("form", toy.MODALITIES)
def test_clipped_sum_equals_opacus(form, fusion):
    from opacus import GradSampleModule
    from opacus.layers import DPGRU
    from opacus.optimizers import DPOptimizer

    schema = toy.schema_of([form])
    model, records = small(schema, fusion=fusion), toy.random_records(schema, 6, missing=0)
    plain = PlainModel(model, model.initial_weights, gru=DPGRU)
    GradSampleModule(plain, loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(plain.parameters(), lr=0),
        noise_multiplier=0,
        max_grad_norm=0.5,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    for row in range(6):
        plain.loss(records, row).backward()
    optimizer.step()
    actual = sum_clipped(model, model.initial_weights[None], records, [np.arange(6)], 0.5)
    torch.testing.assert_close(actual[0], plain.flat())


def test_dropout_has_the_set_rate_and_keeps_the_mean():
    model = small(toy.schema_of(), dropout=0.25)
    for mask in model.dropout.draw_masks([2000], [np.random.default_rng(0)]).values():
        assert (mask == 0).float().mean() == pytest.approx(0.25, abs=0.015)
        assert mask.mean() == pytest.approx(1, abs=0.02)


class GatedSum(nn.Module):
    def __init__(self, modalities, width):
        super().__init__()
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Sigmoid())

    def forward(self, hidden, present):
        means = [hidden[m].sum(1) / present[m].sum(1, keepdim=True).clamp(min=1) for m in hidden]
        return sum(self.gate(mean) * mean for mean in means)


class WithBatchNorm(GatedSum):
    def __init__(self, modalities, width):
        super().__init__(modalities, width)
        self.norm = nn.BatchNorm1d(width)


def test_a_users_fusion_trains_and_clips():
    schema = toy.schema_of()
    model, records = small(schema, fusion=f"{__name__}:GatedSum"), toy.random_records(schema, 4)
    weights = model.initial_weights[None]
    loop = torch.cat(
        [
            model.compute_gradients(weights, gather_batch(schema, records, [row]))
            for row in np.arange(4)[:, None]
        ]
    )
    assert model.layout.split(loop)["fusion.gate.1.weight"].abs().max() > 0
    actual = sum_clipped(model, weights, records, [np.arange(4)], 0.2)
    torch.testing.assert_close(actual[0], clipped_sum(loop, 0.2))


def test_dp_sgd_refuses_batch_norm_in_a_fusion_by_name(tmp_path):
    with pytest.raises(InputError, match=r"'fusion\.norm'"):
        toy.federation(toy.dataset(tmp_path), ["dp_sgd"], {"fusion": f"{__name__}:WithBatchNorm"})
