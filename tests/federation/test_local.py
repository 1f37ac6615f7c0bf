from functools import partial

import pytest
import torch

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.federation.local import train_locally

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
# Gradients from far below Adam's eps to far above it, and one that is always zero.
SCALES = torch.cat([torch.logspace(-11, 1, 13), torch.zeros(1)]).double()


def compute_gradient(targets, step, weights):
    return SCALES * (weights - targets[: len(weights), step]).sin()


def make_problem():
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float64)
    return draw(len(SCALES)), draw(3, 4, len(SCALES))


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_three_rounds_match_torch_optim_with_its_defaults(name, weight_decay):
    settings = TrainSettings(local_optimizer=name, lr=0.01, weight_decay=weight_decay)
    start, targets = make_problem()
    steps = [4, 2, 1]
    for _ in range(3):
        updates = train_locally(start, steps, partial(compute_gradient, targets), settings)
        for client, step_count in enumerate(steps):
            weights = start[None].clone()
            optimizer = OPTIMIZERS[name]([weights], lr=0.01, weight_decay=weight_decay)
            for step in range(step_count):
                weights.grad = compute_gradient(targets[client:], step, weights)
                optimizer.step()
            torch.testing.assert_close(updates[client], weights[0] - start, atol=1e-14, rtol=1e-9)
        start = start + updates.mean(0)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_adam_is_differentiable_where_a_gradient_is_zero(name):
    settings = TrainSettings(local_optimizer=name, optimizer="fedprox", weight_decay=0)
    start, targets = make_problem()

    def compute_updates(targets):
        return train_locally(start, [3, 2], partial(compute_gradient, targets), settings)

    assert torch.autograd.gradcheck(compute_updates, targets.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("algorithm", ["scaffold", "fedgen"])
def test_algorithms_that_need_a_linear_update_reject_adam(algorithm):
    with pytest.raises(ValueError, match=f"{algorithm} needs train.local_optimizer=sgd, not adamw"):
        TrainSettings(optimizer=algorithm, local_optimizer="adamw")
