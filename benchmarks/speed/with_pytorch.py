"""Federated training as a plain PyTorch loop, one client after another."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from plain import PlainClassifier
from tasks import Participation, Training, Workload
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer


def build_training(task: Training, channels_last: bool, onednn: bool, step: str) -> Workload:
    model = PlainClassifier(task, channels_last)
    parameters = list(model.parameters())
    optimizer = build_client_optimizer(task, step, parameters, task.train["lr"])

    def train_step(rows: np.ndarray) -> None:
        optimizer.zero_grad()
        model.compute_loss(*model.build_batch(rows)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, task.train["max_grad_norm"], foreach=True)
        optimizer.step()

    return build_federated_loop(task, model, optimizer, train_step, onednn, step)


def build_federated_loop(
    task: Training,
    model: PlainClassifier,
    optimizer: Optimizer,
    train_step: Callable[[np.ndarray], None],
    onednn: bool,
    step: str,
) -> Workload:
    torch.backends.mkldnn.enabled = onednn
    local = [parameter.detach() for parameter in model.parameters()]
    shared = [parameter.clone() for parameter in local]
    for parameter in shared:
        parameter.grad = torch.zeros_like(parameter)
    descent = [parameter.grad for parameter in shared]
    server = build_server_optimizer(task, step, shared)

    def run_workload() -> np.ndarray:
        for cohort in task.rounds:
            torch._foreach_zero_(descent)
            weights = np.array([get_client_weight(task, participation) for participation in cohort])
            for participation, share in zip(cohort, weights / weights.sum(), strict=True):
                torch._foreach_copy_(local, shared)
                optimizer.state.clear()
                for rows in participation.batches:
                    train_step(rows)
                torch._foreach_sub_(local, shared)
                torch._foreach_sub_(descent, local, alpha=share)
            server.step()
        torch._foreach_copy_(local, shared)
        return model.compute_update()

    return run_workload


def get_client_weight(task: Training, participation: Participation) -> int:
    return (
        1 if task.privacy else {"size": participation.size, "uniform": 1}[task.train["weighting"]]
    )


def build_client_optimizer(
    task: Training, step: str, parameters: Iterable[Tensor], lr: float
) -> SGD:
    """`step` names torch's implementation: `foreach` or `fused`."""
    momentum, decay = task.train["momentum"], task.train["weight_decay"]
    return SGD(parameters, lr, momentum, weight_decay=decay, **{step: True})


def build_server_optimizer(task: Training, step: str, parameters: Iterable[Tensor]) -> Optimizer:
    lr, momentum = task.train["server_lr"], task.train["server_momentum"]
    if task.train["server_optimizer"] == "adam":
        return Adam(parameters, lr, (momentum, 0.999), task.train["server_epsilon"], **{step: True})
    return SGD(parameters, lr, momentum, **{step: True})
