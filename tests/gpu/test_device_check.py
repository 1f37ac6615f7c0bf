"""The check that precedes a run on a GPU accepts sound models and names the fault in others."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import gpu_models
import toy
from fedmm_audit import devices
from fedmm_audit.config.captured import Pair
from fedmm_audit.config.variants import resolve_setup
from fedmm_audit.errors import RunError
from fedmm_audit.runner.captured_job import check_update
from fedmm_audit.runner.device_check import check_device
from fedmm_audit.runner.plan import RESULT
from fedmm_audit.runner.train_job import check_setup

ALL_FORMS, MIXED_FORMS = tuple(toy.MODALITIES), ("pixels", "tokens", "signal")
DP_SGD = {"name": "dp_sgd", "noise_multiplier": 0.1}
SOUND_CASES = {
    "built-in": (ALL_FORMS, {"model": toy.SMALL | {"dropout": 0.2}}),
    "dp_sgd": (ALL_FORMS, {"defense": [DP_SGD, "pruning"]}),
    "user module": (MIXED_FORMS, {"model": {"architecture": "own_models:Mixed"}}),
    "batch normalization": (("pixels",), {"model": {"architecture": "own_models:Normalized"}}),
    "dropout": (("vector",), {"model": {"architecture": "gpu_models:WithDropout"}}),
}
FAULTY_CASES = {
    "ReducedPrecision": "disagree on the logits: the relative error is",
    "WrongTrainingGradient": "disagree on a training step's gradient",
    "WrongReplayGradient": "disagree on a replayed step's gradient",
    "Nondeterministic": "a replayed round differs from the trained one",
}


def build_inputs(directory, forms, settings):
    defaults = {"data": "clipart", "model": toy.SMALL, "train": {"clients_per_round": 1.0}}
    return resolve_setup(defaults | settings), toy.dataset(directory, schema=toy.schema_of(forms))


@pytest.mark.parametrize("case", SOUND_CASES)
def test_a_sound_model_passes(gpu, tmp_path, case):
    config, data = build_inputs(tmp_path, *SOUND_CASES[case])
    operation_count = gpu.count_operations()
    check_setup(tmp_path, None, config, data, 0, [4])
    assert (tmp_path / RESULT).exists()
    assert gpu.count_operations() > operation_count + 20
    assert devices.current().type == gpu.device_type


@pytest.mark.parametrize("model", FAULTY_CASES)
def test_a_faulty_model_stops_the_run_on_the_gpu_only(gpu, tmp_path, model):
    settings = {"model": {"architecture": f"gpu_models:{model}"}}
    config, data = build_inputs(tmp_path, ("vector",), settings)
    with pytest.raises(RunError, match=FAULTY_CASES[model]):
        check_setup(tmp_path, None, config, data, 0, [4])
    assert not (tmp_path / RESULT).exists()
    with devices.use_cpu():
        check_setup(tmp_path, None, config, data, 0, [4])
    assert (tmp_path / RESULT).exists()


def test_centralized_training_needs_no_exact_replay(gpu, tmp_path):
    settings = {
        "model": {"architecture": "gpu_models:Nondeterministic"},
        "train": {"optimizer": "centralized"},
    }
    check_setup(tmp_path, None, *build_inputs(tmp_path, ("vector",), settings), 0, [4])
    assert (tmp_path / RESULT).exists()


def test_a_faulty_model_stops_the_audit_of_a_captured_update(gpu, tmp_path):
    settings = {"model": {"architecture": "gpu_models:WrongReplayGradient"}}
    config, data = build_inputs(tmp_path, ("vector",), settings)
    pair = Pair("", tmp_path / "before.safetensors", tmp_path / "after.safetensors")
    for path in (pair.before, pair.after):
        save_file(gpu_models.Perceptron(data.schema).state_dict(), path)
    with pytest.raises(RunError, match=FAULTY_CASES["WrongReplayGradient"]):
        check_update(tmp_path, None, config, data, pair)


def test_tf32_convolutions_stop_the_run(gpu, tmp_path, monkeypatch):
    convolve = nn.functional.conv2d

    def convolve_in_tf32(*tensors):
        # TF32 has the ten mantissa bits of float16.
        return convolve(*(x if x.is_cpu else x.to(torch.float16).float() for x in tensors))

    monkeypatch.setattr(nn.functional, "conv2d", convolve_in_tf32)
    with pytest.raises(RunError, match=r"float32 convolution.*TF32"):
        check_device(*build_inputs(tmp_path, ("vector",), {}), 0)


def test_a_run_on_the_cpu_builds_no_model_for_the_check(tmp_path):
    settings = {"model": {"architecture": "gpu_models:Perceptron"}}
    config, data = build_inputs(tmp_path, ("vector",), settings)
    with patch.object(gpu_models, "Perceptron") as constructor:
        check_device(config, data, 0)
    constructor.assert_not_called()
