from dataclasses import replace

import pytest
import torch

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.analytic import words_present
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.runner.captured_update import CapturedUpdate
from toy_attacks import first_round


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "optimizer",
    [
        {"lr": 0.05, "weight_decay": 0},
        {"lr": 0.003, "weight_decay": 0.01, "local_optimizer": "adamw"},
        {"lr": 0.003, "weight_decay": 0.01, "local_optimizer": "adamw", "epochs": 3},
    ],
    ids=str,
)
def test_words_are_read_from_saved_weights(tmp_path, optimizer, dtype):
    data = toy.dataset(tmp_path, (1,), toy.schema_of(["tokens"]), missing=0)
    federation, _ = toy.federation(data, model={"embedding": 24}, **optimizer)
    model, settings, observation = federation.model, federation.settings, first_round(federation)
    (upload,) = observation.uploads
    before = model.layout.split(observation.weights.to(dtype))
    after = model.layout.split((observation.weights + upload.update).to(dtype))
    captured = CapturedUpdate.from_weights(model, before, after)
    rounding_error = captured.compute_rounding_bounds(settings.epochs, "float32")
    aux = data.open().take(data.aux)
    knowledge = AttackerKnowledge(model, settings, (), aux, rounding_error=rounding_error)

    observation_model = ObservationModel(replace(observation, weights=captured.before), knowledge)
    evidence = observation_model.compute_gradient_bounds(replace(upload, update=captured.update))
    words = words_present(evidence.tensors[model.encoders["tokens"].table])
    assert set(words) == set(data.open().values["tokens"][0]) - {0}
