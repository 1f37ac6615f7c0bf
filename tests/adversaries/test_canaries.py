import numpy as np
import torch

from fedmm_audit.adversaries.canaries import build_canary_target, canary_records, shrink_layout
from fedmm_audit.layout import Layout

LAYOUT = Layout({"table": (40, 30), "bias": (3,)})


def test_a_canary_pushes_its_own_weight_and_is_clipped_alone():
    model, positions = build_canary_target(LAYOUT, strength=60.0), np.array([0, 1199, 1200, 1202])
    rows, rngs = [np.array([1, 2, 3]), np.array([0])], [np.random.default_rng(0)] * 2
    arguments = (canary_records(positions), rows, rngs)
    assert model.program
    weights, pushed = model.initial_weights.expand(2, -1), torch.zeros(2, LAYOUT.size)
    pushed[[0, 0, 0, 1], [1199, 1200, 1202, 0]] = -1
    torch.testing.assert_close(
        model.compute_mean_gradients(weights, *arguments), pushed * torch.tensor([[20], [60]])
    )
    torch.testing.assert_close(model.sum_clipped_gradients(weights, *arguments, 0.5), 0.5 * pushed)


def test_a_shrunken_layout_keeps_its_tensors():
    assert shrink_layout(LAYOUT, 50).shapes == {"table": (8, 8), "bias": (3,)}
    assert shrink_layout(LAYOUT, 10**6) == LAYOUT
