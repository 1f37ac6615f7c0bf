import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import toy
from fedmm_audit import InputError
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring import similarity
from fedmm_audit.target.factory import build_target

THREE = toy.schema_of(["pixels", "tokens", "signal"])


def named(kind):
    return {"architecture": f"own_models:{kind}"}


def build_streams(*seeds):
    return [np.random.default_rng(seed) for seed in seeds]


def plain_gradient(model, records, rows):
    inputs = {
        name: torch.from_numpy(np.array(tensor[rows])) for name, tensor in records.values.items()
    }
    loss = model.module.loss(model.module(inputs), torch.from_numpy(records.labels[rows])).mean()
    trained = [tensor for tensor in model.module.parameters() if tensor.requires_grad]
    return torch.cat([tensor.flatten() for tensor in torch.autograd.grad(loss, trained)])


def test_gradients_and_their_clipping_equal_plain_pytorchs(tmp_path):
    data = toy.dataset(tmp_path, (3, 1), THREE)
    model, records = build_target(THREE, ModelSettings(**named("Mixed"))), data.open()
    assert not [name for name in model.layout.shapes if name.startswith("frozen")]
    batch = gather_batch(THREE, records, list(data.clients))
    weights = model.initial_weights.expand(2, -1)
    expected = [plain_gradient(model, records, rows) for rows in data.clients]
    torch.testing.assert_close(model.compute_gradients(weights, batch), torch.stack(expected))
    singles = [plain_gradient(model, records, [row]) for row in data.clients[0]]
    clipped = sum(0.1 * tensor / tensor.norm() for tensor in singles)
    actual = model.sum_clipped_gradients(
        weights, records, list(data.clients), build_streams(0, 1), 0.1
    )
    torch.testing.assert_close(actual[0], clipped)


def test_vectorized_clipping_equals_a_loop_over_records(tmp_path):
    data = toy.dataset(tmp_path, (5, 2, 0), toy.schema_of(["pixels"]))
    model = build_target(data.schema, ModelSettings(**named("WithoutDropout")))
    model.program = None
    records, weights = data.open(), model.initial_weights.expand(3, -1)
    actual = model.sum_clipped_gradients(
        weights, records, list(data.clients), build_streams(0, 1, 2), 0.9
    )
    assert not model.autograd._vmap_failures
    gradients = model.compute_record_gradients(weights[0], records, np.arange(7))
    gradients *= 0.9 / gradients.norm(dim=1, keepdim=True).clamp(min=0.9)
    expected = torch.stack([gradients[rows].sum(0) for rows in data.clients])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("defense", [[], [{"name": "dp_sgd", "noise_multiplier": 0}]], ids=str)
def test_a_clients_dropout_does_not_depend_on_its_cohort(tmp_path, defense):
    data = toy.dataset(tmp_path, (4, 4), toy.schema_of(["pixels"]), missing=0)
    federation, _ = toy.federation(data, defense, named("Convolutional"))
    alone, second = (
        federation.run_round(federation.initial_state(), Cohort(clients)).observation.uploads[-1]
        for clients in ((1,), (0, 1))
    )
    assert torch.equal(alone.update, second.update)
    weights, rows = federation.model.initial_weights.expand(2, -1), [data.clients[0]] * 2
    gradients = federation.model.compute_mean_gradients(
        weights, data.open(), rows, build_streams(0, 1)
    )
    assert not torch.allclose(*gradients)


def attacked(data, kind, attack):
    federation, _ = toy.federation(data, model=named(kind))
    observation = federation.run_round(federation.initial_state(), Cohort((0,))).observation
    knowledge = AttackerKnowledge(
        federation.model, federation.settings, (), sample_auxiliary_records(data)
    )
    return run_reconstruction(*resolve_attacks(attack), observation, knowledge, 0, lambda _: None)[
        0
    ][0]


def test_adaptive_finds_its_way_around_a_users_model(tmp_path):
    data = toy.dataset(tmp_path, (1,), THREE, missing=0)
    reconstruction = attacked(
        data, "Mixed", {"name": "adaptive", "steps": 100, "matching_steps": 3}
    )
    truth = data.open().take(np.arange(1))
    assert reconstruction["label"].values.argmax() == truth.labels[0]
    assert similarity.token_f1(truth.values["tokens"], reconstruction["tokens"].values) == 1
    # The baseline on these images of noise scores 10.8 dB.
    assert similarity.psnr(truth.values["pixels"], reconstruction["pixels"].values) > 13
    assert np.isfinite(attacked(data, "Mixed", {"name": "dlg", "steps": 2})["pixels"].loss)


def test_a_transformers_model_with_a_trainable_head_leaks_through_its_frozen_layers(tmp_path):
    data = toy.dataset(tmp_path, (1,), toy.schema_of(["pixels"]), missing=0)
    reconstruction = attacked(
        data, "Transformer", {"name": "adaptive", "steps": 100, "matching_steps": 20}
    )
    assert similarity.psnr(data.open().values["pixels"][:1], reconstruction["pixels"].values) > 12


def test_batch_normalization_is_refused_under_dp_and_never_vouched_for(tmp_path):
    data = toy.dataset(tmp_path, (2,), toy.schema_of(["pixels"]), missing=0)
    with pytest.raises(InputError, match=r"layers\.1"):
        toy.federation(data, ["dp_sgd"], named("Normalized"))
    reconstruction = attacked(
        data, "Normalized", {"name": "adaptive", "steps": 2, "matching_steps": 1}
    )
    assert all(guess.limitations for guess in reconstruction.values())


@pytest.mark.parametrize(
    ("kind", "forms", "cause"),
    [
        ("WrongShape", ["pixels"], r"logits of shape \(8, 3\)"),
        ("Normalized", ["vector"], "fails on"),
    ],
)
def test_a_model_that_does_not_fit_the_data_is_bad_input(kind, forms, cause):
    with pytest.raises(InputError, match=cause):
        build_target(toy.schema_of(forms), ModelSettings(**named(kind)))


def test_a_checkpoint_sets_trained_and_frozen_layers(tmp_path):
    saved = build_target(THREE, ModelSettings(**named("Mixed")), seed=1)
    save_file(saved.module.state_dict(), path := tmp_path / "saved.safetensors")
    model = build_target(THREE, ModelSettings(**named("Mixed"), checkpoint=path))
    assert torch.equal(model.initial_weights, saved.initial_weights)
    assert torch.equal(model.module.frozen.weight, saved.module.frozen.weight)
