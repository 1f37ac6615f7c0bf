"""Local training, written once: clients run it, and attackers differentiate through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Records
from fedmm_audit.protocols import Assignment
from fedmm_audit.target.audit_target import AuditTarget

GradientFunction = Callable[[int, Tensor], Tensor]
"""Maps a step index and the active clients' weights to their gradients, which the caller may
overwrite."""


def train_locally(
    start: Tensor,
    steps: Sequence[int],
    gradient: GradientFunction,
    settings: TrainSettings,
    correction: Tensor | None = None,
    parameter_count: int | None = None,
) -> Tensor:
    """Run the local optimizer from `start` for several clients, and return their updates as rows.

    `start` is one vector, or a row per client. `steps` holds each client's step count, in
    descending order. `correction` is SCAFFOLD's, which only SGD supports. Entries from
    `parameter_count` on are buffers, which fall by their "gradient" itself.
    """
    start = start.expand(len(steps), -1)
    if parameter_count is None or parameter_count == start.shape[1]:
        if settings.uses_adam:
            return _run_adam(start, steps, gradient, settings)
        return _run_sgd(start, steps, gradient, settings, correction)
    parameters, buffers = start.tensor_split([parameter_count], dim=1)
    changes = torch.zeros_like(buffers)

    def update_buffers(step: int, weights: Tensor) -> Tensor:
        active = len(weights)
        result = gradient(step, torch.cat((weights, buffers[:active] + changes[:active]), dim=1))
        changes[:active] -= result[:, parameter_count:]
        return result[:, :parameter_count]

    correction = None if correction is None else correction[:, :parameter_count]
    updates = train_locally(parameters, steps, update_buffers, settings, correction)
    return torch.cat((updates, changes), dim=1)


def _run_sgd(
    start: Tensor,
    steps: Sequence[int],
    gradient: GradientFunction,
    settings: TrainSettings,
    correction: Tensor | None,
) -> Tensor:
    updates = update = velocity = start.new_zeros(()).expand_as(start)
    for step in range(steps[0]):
        if (active := sum(step_count > step for step_count in steps)) < len(update):
            start, update, velocity = start[:active], update[:active], velocity[:active]
        weights = start + update if step else start
        direction = gradient(step, weights).add_(weights, alpha=settings.weight_decay)
        if correction is not None:
            direction += correction[:active]
        if step == 0:
            velocity = direction.clone() if steps[0] > 1 else direction
            updates = update = direction.mul_(-settings.lr)
            continue
        velocity = direction.add_(velocity, alpha=settings.momentum)
        if settings.optimizer == "fedprox":
            update.mul_(1 - settings.lr * settings.mu)
        update.sub_(velocity, alpha=settings.lr)
    return updates


def _run_adam(
    start: Tensor, steps: Sequence[int], gradient: GradientFunction, settings: TrainSettings
) -> Tensor:
    beta1, beta2 = settings.adam_betas
    updates = update = torch.zeros_like(start)
    first_moment = second_moment = start.new_zeros(()).expand_as(start)
    for step in range(steps[0]):
        if (active := sum(step_count > step for step_count in steps)) < len(update):
            start, update = start[:active], update[:active]
            first_moment, second_moment = first_moment[:active], second_moment[:active]
        weights = start + update if step else start
        direction = gradient(step, weights)
        if settings.optimizer == "fedprox":
            direction.add_(update, alpha=settings.mu)
        if settings.local_optimizer == "adamw":
            update.sub_(weights, alpha=settings.lr * settings.weight_decay)
        else:
            direction.add_(weights, alpha=settings.weight_decay)
        first_moment = first_moment.lerp(direction, 1 - beta1)
        second_moment = second_moment.lerp(direction.square(), 1 - beta2)
        # Attacks differentiate through this, and the derivative of sqrt is infinite at 0.
        root = second_moment.clamp(min=torch.finfo(start.dtype).tiny).sqrt()
        denominator = root / sqrt(1 - beta2 ** (step + 1)) + settings.adam_eps
        update.addcdiv_(first_moment, denominator, value=-settings.lr / (1 - beta1 ** (step + 1)))
    return updates


def clip_rows(rows: Tensor, limit: float | None, in_place: bool = False) -> Tensor:
    if limit is None:
        return rows
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    if not norms.max().item() > limit:
        return rows
    factors = limit / norms.clamp(min=limit)
    return rows.mul_(factors) if in_place else rows * factors


def step_weights(steps: int, settings: TrainSettings) -> np.ndarray:
    """How far each step's gradient moves the weights by the end, momentum included.

    Adam has no such factors, so it gets those of `settings.linearize()`.
    """
    momentum = settings.linearize().momentum
    return settings.lr * (1 - momentum ** np.arange(steps, 0, -1)) / (1 - momentum)


def sum_step_weights(steps: int, settings: TrainSettings) -> float:
    """How far a constant gradient of 1 moves a weight."""
    return float(step_weights(steps, settings).sum())


def shuffled_batches(
    rows: np.ndarray, settings: TrainSettings, randomness: np.random.Generator
) -> list[np.ndarray]:
    if settings.optimizer == "fedsgd":
        return [rows]
    cuts = range(settings.batch_size, len(rows), settings.batch_size)
    epochs = (np.split(randomness.permutation(rows), cuts) for _ in count())
    steps = settings.local_steps or settings.epochs * (len(cuts) + 1)
    return list(islice(chain.from_iterable(epochs), steps))


def count_steps(size: int, settings: TrainSettings) -> int:
    return len(shuffled_batches(np.arange(size), settings, np.random.default_rng(0)))


@dataclass(frozen=True)
class Minibatches:
    """Ordinary training: shuffled batches and the clipped gradient of their mean loss."""

    model: AuditTarget
    records: Records
    settings: TrainSettings

    def batches(self, rows: np.ndarray, randomness: np.random.Generator) -> list[np.ndarray]:
        return shuffled_batches(rows, self.settings, randomness)

    def gradient(self, assignments: list[Assignment], step: int, weights: Tensor) -> Tensor:
        active = assignments[: len(weights)]
        rows, streams = [a.batches[step] for a in active], [a.randomness for a in active]
        scales = [a.logit_scale for a in active if a.logit_scale is not None]
        gradients = self.model.compute_mean_gradients(weights, self.records, rows, streams, scales)
        parameters = gradients[:, : self.model.layout.parameter_count]
        clip_rows(parameters, self.settings.max_grad_norm, in_place=True)
        return gradients
