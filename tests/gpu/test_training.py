"""Training on CUDA gives what the CPU gives, and repeats exactly, which replays rely on."""

import numpy as np
import pytest
import torch

import toy

DP_SGD = {"name": "dp_sgd", "noise_multiplier": 0.1, "clip": 0.5}
EVERY, THREE = tuple(toy.MODALITIES), ("pixels", "tokens", "signal")
CASES = {
    "attention": (EVERY, {"model": {"dropout": 0.2}}),
    "concat, fedrs": (EVERY, {"model": {"fusion": "concat"}, "optimizer": "fedrs"}),
    "scaffold": (EVERY, {"optimizer": "scaffold", "defense": [{"name": "pruning", "ratio": 0.0}]}),
    "fedgen": (EVERY, {"optimizer": "fedgen"}),
    "fedgen, heads": (EVERY, {"optimizer": "fedgen", "sharing": "head"}),
    "dp_sgd": (EVERY, {"defense": [DP_SGD], "model": {"dropout": 0.2}}),
    "lenet": (("pixels",), {"model": {"architecture": "lenet"}, "defense": [DP_SGD]}),
    "own model": (THREE, {"model": {"architecture": "own_models:Mixed"}}),
    "own model, dp_sgd": (
        THREE,
        {"model": {"architecture": "own_models:Mixed"}, "defense": [DP_SGD]},
    ),
    "own model for the CPU": (("signal",), {"model": {"architecture": "own_models:Packed"}}),
    "own hook": (EVERY, {"defense": ["planted:Halved"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_cuda_trains_as_the_cpu_does(tmp_path, on_both, case):
    forms, settings = CASES[case]
    data = toy.dataset(tmp_path, schema=toy.schema_of(forms))

    def trained():
        federation, schedule = toy.federation(data, **settings | {"rounds": 2})
        first, last = (outcome.state for outcome in toy.train(federation, schedule))
        assert torch.equal(
            federation.run_round(first, schedule.cohort(2)).state.weights, last.weights
        )
        return last.weights, federation.model.predict(last.weights, federation.records, data.test)

    on_cpu, on_gpu = on_both(trained)
    torch.testing.assert_close(on_gpu[0], on_cpu[0], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(on_gpu[1], on_cpu[1], atol=1e-4)
