"""How far synthetic updates are from uploads.

Each is called on the updates and their uploads' numbers, and returns the distances and their
gradients. Those that take uploads at face value first get them as rows, and each entry's factor.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedmm_audit import devices
from fedmm_audit.attacks.reconstruction.evidence import TINY, Bounds, GradientBounds
from fedmm_audit.attacks.reconstruction.gradient_matcher import Objective

_LEAST_ENERGY = 1e-3


def compute_squared_distance(
    sent: Tensor, factors: Tensor, updates: Tensor, uploads: Tensor
) -> tuple[Tensor, Tensor]:
    difference = sent.index_select(0, uploads).sub_(updates).mul_(factors)
    return torch.linalg.vector_norm(difference, dim=1).square(), difference.mul_(-2 * factors)


def compute_cosine_distance(
    sent: Tensor, factors: Tensor, updates: Tensor, uploads: Tensor
) -> tuple[Tensor, Tensor]:
    """One minus the cosine of the angle."""
    predicted, expected = updates * factors, sent[uploads] * factors
    predicted_norm, expected_norm = (
        torch.linalg.vector_norm(rows, dim=1, keepdim=True) + TINY for rows in (predicted, expected)
    )
    predicted, expected = predicted.div_(predicted_norm), expected.div_(expected_norm)
    similarity = (predicted * expected).sum(1, keepdim=True)
    return 1 - similarity[:, 0], predicted.mul_(similarity).sub_(expected).mul_(factors).div_(
        predicted_norm
    )


DISTANCES = {"squared": compute_squared_distance, "cosine": compute_cosine_distance}


@dataclass(frozen=True)
class EvidenceDistance:
    """The negative log likelihood of what the defenses let through. An entry within its bounds
    costs nothing, and one outside them is weighed against the noise."""

    bounds: Bounds
    """On the updates, as (uploads, parameters)."""
    energy: Tensor
    """The mean square in each entry's tensor."""
    rescaled: bool

    @classmethod
    def from_evidence(
        cls, evidence: list[GradientBounds], effective_lr: float, rescaled: bool
    ) -> EvidenceDistance:
        """`effective_lr` is how far a gradient of 1 moves a weight in the synthetic training."""
        tensors = [[item.tensors[name] for item in evidence] for name in evidence[0].tensors]

        def stack_field(field: str) -> list[Tensor]:
            rows = ([getattr(bounds, field).flatten() for bounds in item] for item in tensors)
            return [-effective_lr * torch.stack(item) for item in rows]

        # An update opposes its gradient, so the bounds change places.
        fields = (
            torch.cat(stack_field(field), 1) for field in ("estimate", "high", "low", "deviation")
        )
        energies = [
            item.square().mean(1, keepdim=True).expand_as(item) for item in stack_field("estimate")
        ]
        energy = torch.cat(energies, dim=1)
        energy, device = energy + _LEAST_ENERGY * energy.mean(1, True), devices.current()
        return cls(Bounds(*fields).to(device), energy.to(device), rescaled)

    def build_objective(self, tolerance: float) -> Objective:
        """For a search that is expected to miss by the share `tolerance` of a tensor's energy."""
        precision = 1 / (self.bounds.deviation.square() + tolerance * self.energy + TINY)
        return partial(self._at_best_scale if self.rescaled else self._as_they_are, precision)

    def _as_they_are(
        self, precision: Tensor, updates: Tensor, uploads: Tensor
    ) -> tuple[Tensor, Tensor]:
        excess = updates - updates.clamp(self.bounds.low[uploads], self.bounds.high[uploads])
        gradient = excess * precision[uploads]
        return (gradient * excess).sum(1) / 2, gradient

    def _at_best_scale(
        self, precision: Tensor, updates: Tensor, uploads: Tensor
    ) -> tuple[Tensor, Tensor]:
        updates, estimate = updates.detach().requires_grad_(), self.bounds.estimate[uploads]
        energy = (updates * (estimate != 0)).square().sum(1, keepdim=True)
        scaled = updates * ((updates * estimate).sum(1, keepdim=True).abs() / (energy + TINY))
        loss, gradient = self._as_they_are(precision, scaled.detach(), uploads)
        return loss, torch.autograd.grad(scaled, updates, gradient)[0]
