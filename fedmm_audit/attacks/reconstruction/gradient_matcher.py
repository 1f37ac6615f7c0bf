"""Gradient matching: synthetic records are trained on as a client would, and changed until their
update lies near the upload. Every tensor leads with (searches, records), and lies on the device of
the matcher's weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import LABELS
from fedmm_audit.federation.local import clip_rows, shuffled_batches, train_locally
from fedmm_audit.gradients.batch import Batch
from fedmm_audit.layout import Layout
from fedmm_audit.products import multiply_matrices
from fedmm_audit.target.audit_target import AuditTarget

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From points as rows and the numbers of their problems, to losses and gradients."""
Optimizer = Callable[[Objective, Tensor], tuple[Tensor, Tensor]]
"""From an objective and starting points, to each problem's best point and its loss."""


@dataclass(frozen=True)
class Unknown:
    """A part of one upload's records that is searched for, in coordinates that suit the search."""

    shape: tuple[int, ...]
    decode: Callable[[Tensor], Tensor] = lambda coordinates: coordinates
    cost: Callable[[Tensor, Tensor], Tensor] | None = None
    """From the coordinates and the values that they stand for, to each search's penalty."""


@dataclass(frozen=True)
class DummyBatch:
    """Records for each of several uploads, by modality, dropout site, and `LABELS` for targets."""

    unknown: dict[str, Unknown]
    lengths: dict[str, Tensor]
    given: dict[str, Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> DummyBatch:
        lengths, given = (
            {k: v.to(device) for k, v in x.items()} for x in (self.lengths, self.given)
        )
        return DummyBatch(self.unknown, lengths, given)

    @cached_property
    def layout(self) -> Layout:
        return Layout({name: part.shape for name, part in self.unknown.items()})

    def decode_points(self, points: Tensor, uploads: Tensor) -> dict[str, Tensor]:
        decoded = {
            name: self.unknown[name].decode(x) for name, x in self.layout.split(points).items()
        }
        return {name: values[uploads] for name, values in self.given.items()} | decoded

    def compute_penalty(self, points: Tensor, records: dict[str, Tensor]) -> Tensor:
        total = points.new_zeros(len(points))
        for name, coordinates in self.layout.split(points).items():
            if cost := self.unknown[name].cost:
                total = total + cost(coordinates, records[name])
        return total


@dataclass(frozen=True)
class GradientMatcher:
    model: AuditTarget
    weights: Tensor
    train: TrainSettings
    dummies: DummyBatch
    distance: Objective
    """From updates and the numbers of their uploads."""

    def search(self, starts: Tensor, optimizer: Optimizer) -> tuple[Tensor, Tensor]:
        """Each upload's best point and its loss, from starts as (restarts, uploads, width)."""
        uploads = torch.arange(starts.shape[1], device=starts.device)
        points, losses = optimizer(
            lambda points, problems: self.objective(points, problems % len(uploads)),
            starts.flatten(0, 1),
        )
        least, restart = losses.view(starts.shape[:2]).min(0)
        return points.view_as(starts)[restart, uploads], least

    def objective(self, points: Tensor, uploads: Tensor) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        records = self.dummies.decode_points(points, uploads)
        is_one_sgd_step = len(self._batches) == 1 and not self.train.uses_adam
        trained = self._simulate_one_step if is_one_sgd_step else self._simulate_all_steps
        loss, output, output_gradient = trained(records, uploads)
        cost = self.dummies.compute_penalty(points, records)
        if not cost.requires_grad:
            return loss, torch.autograd.grad(output, points, output_gradient)[0]
        gradient = torch.autograd.grad(
            (output, cost), points, (output_gradient, torch.ones_like(cost))
        )[0]
        return loss + cost.detach(), gradient

    def compute_matching_loss(self, points: Tensor) -> Tensor:
        """The distance alone, at one point for each upload."""
        uploads = torch.arange(len(points), device=points.device)
        return self._simulate_all_steps(self.dummies.decode_points(points, uploads), uploads)[0]

    @cached_property
    def _batches(self) -> list[np.ndarray]:
        """Their order is a guess."""
        records = next(iter(self.dummies.lengths.values())).shape[1]
        return shuffled_batches(np.arange(records), self.train, np.random.default_rng(0))

    @cached_property
    def _decay(self) -> Tensor:
        return -self.train.lr * self.train.weight_decay * self.weights

    def _simulate_all_steps(
        self, records: dict[str, Tensor], uploads: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The distance of what training on the records sends, a tensor in autograd's graph on
        which that depends, and the distance's gradient for that tensor."""

        def compute_step_gradient(step: int, weights: Tensor) -> Tensor:
            step_gradient = self._compute_gradient(records, uploads, self._batches[step], weights)
            return clip_rows(step_gradient, self.train.max_grad_norm)

        steps = [len(self._batches)] * len(uploads)
        update = train_locally(self.weights, steps, compute_step_gradient, self.train)
        loss, output_gradient = self.distance(update.detach(), uploads)
        return loss, update, output_gradient

    def _simulate_one_step(
        self, records: dict[str, Tensor], uploads: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The same, with clipping and the step differentiated by hand. Autograd's passes over the
        whole update would take longer than the model does."""
        weights = self.weights.expand(len(uploads), -1)
        tracked = self._compute_gradient(records, uploads, slice(None), weights)
        gradient, limit = tracked.detach(), self.train.max_grad_norm or torch.inf
        norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        factors = -self.train.lr * (limit / norms).clamp(max=1)
        loss, output_gradient = self.distance(self._decay.addcmul(gradient, factors), uploads)
        if (clipped := norms > limit).any():
            along = multiply_matrices(output_gradient.unsqueeze(1), gradient.unsqueeze(2)).squeeze(
                2
            )
            output_gradient.addcmul_(gradient, torch.where(clipped, -along / norms.square(), 0))
        return loss, tracked, output_gradient.mul_(factors)

    def _compute_gradient(
        self, records: dict[str, Tensor], uploads: Tensor, rows: np.ndarray | slice, weights: Tensor
    ) -> Tensor:
        batch_values = {name: values[:, rows] for name, values in records.items()}
        shape = batch_values[LABELS].shape[:2]
        batch = Batch(
            {name: batch_values[name] for name in self.dummies.lengths},
            {name: lengths[uploads][:, rows] for name, lengths in self.dummies.lengths.items()},
            batch_values[LABELS],
            weights.new_full(shape, 1 / shape[1]),
            {name: x for name, x in batch_values.items() if name in self.model.dropout.sites},
        )
        return self.model.compute_gradients(weights, batch, create_graph=True)
