import pytest
import torch

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.gradients.batch import gather_batch
from toy_attacks import first_round, reconstruct

OPTIMIZERS = [
    {"local_optimizer": "adam", "weight_decay": 0},
    {"local_optimizer": "adam", "weight_decay": 1e-5},
    {"local_optimizer": "adamw", "weight_decay": 0.01},
]


def compute_bounds(federation, data):
    """The first client's estimate, lower and upper bounds and deviation, as flat vectors."""
    observation = first_round(federation)
    knowledge = AttackerKnowledge(
        federation.model,
        federation.settings,
        federation.pipeline.defenses,
        data.open().take(data.aux),
        federation.pipeline.fixed_steps,
    )
    model = ObservationModel(observation, knowledge)
    tensors = model.compute_gradient_bounds(observation.uploads[0]).tensors.values()
    return [
        torch.cat([getattr(bounds, field).flatten() for bounds in tensors])
        for field in ("estimate", "low", "high", "deviation")
    ]


@pytest.mark.parametrize("defense", [[], ["pruning"]], ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_one_step_brackets_the_gradient_and_resolves_small_entries(tmp_path, optimizer, defense):
    data = toy.dataset(tmp_path, sizes=(3,))
    federation, _ = toy.federation(data, defense, lr=1e-3, **optimizer)
    estimate, low, high, _ = compute_bounds(federation, data)
    batch = gather_batch(data.schema, data.open(), [data.clients[0]])
    gradient = federation.model.compute_gradients(federation.model.initial_weights[None], batch)[0]
    # The client's gradient comes from other kernels, with other rounding errors.
    tolerance = 1e-7 * gradient.abs().max()
    assert ((low - tolerance <= gradient) & (gradient <= high + tolerance)).all()
    if not defense:
        is_large = gradient.abs() > 1e-6
        assert torch.equal(estimate[is_large].sign(), gradient[is_large].sign())
        is_small = is_large & (gradient.abs() < 1e-4)
        assert is_small.sum() > 100
        torch.testing.assert_close(estimate[is_small], gradient[is_small], rtol=0.01, atol=1e-8)


def test_dp_sgd_noise_is_described_on_the_gradient(tmp_path):
    data = toy.dataset(tmp_path, (4,), toy.schema_of(["vector"]))
    defense = {"name": "dp_sgd", "noise_multiplier": 1e-3, "clip": 0.01, "client_size": 4}
    adam, _ = toy.federation(data, [defense], lr=1e-3, **OPTIMIZERS[0])
    sgd, _ = toy.federation(data, [defense], weight_decay=0)
    estimate, _, _, deviation = compute_bounds(adam, data)
    noised_gradient, _, _, expected_deviation = compute_bounds(sgd, data)
    torch.testing.assert_close(deviation, expected_deviation, rtol=1e-5, atol=0)
    torch.testing.assert_close(estimate, noised_gradient, rtol=0.1, atol=1e-9)


@pytest.mark.parametrize(
    ("epochs", "defense"),
    [
        (1, []),
        (3, []),
        (1, [{"name": "clipping", "clip": 1e-3}]),
        (1, [{"name": "gaussian", "deviation": 1e-5}]),
    ],
    ids=str,
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_words_and_labels_are_read(tmp_path, optimizer, epochs, defense):
    data = toy.dataset(tmp_path, (1, 1, 1), toy.schema_of(["tokens"]), missing=0)
    federation, _ = toy.federation(
        data, defense, {"embedding": 24}, lr=1e-3, epochs=epochs, **optimizer
    )
    reconstructions = reconstruct("adaptive", federation, data, first_round(federation))
    for rows, reconstruction in zip(data.clients, reconstructions, strict=True):
        record = data.open().take(rows)
        expected = set(record.values["tokens"].flat) - {0}
        words = reconstruction["tokens"].values
        assert set(words[: len(expected)]) == expected
        assert len(words) <= len(expected) + ("gaussian" in str(defense))
        assert reconstruction["label"].values.argmax() == record.labels[0]
