"""Bounds on the mean gradient behind an upload, as the `ObservationModel` computes them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedmm_audit.limitations import Limitations
from fedmm_audit.tracing.specs import AffineSpec

TINY = 1e-30


@dataclass(frozen=True)
class Bounds:
    """Evidence about one gradient tensor."""

    estimate: Tensor
    low: Tensor
    high: Tensor
    deviation: Tensor

    @property
    def certain(self) -> Tensor:
        """The value nearest zero that the evidence allows, noise aside."""
        return torch.zeros_like(self.low).clamp(self.low, self.high)

    @property
    def variance(self) -> Tensor:
        return self.deviation.square() + (self.high - self.low).square() / 12

    def normalized(self) -> tuple[Bounds, Tensor]:
        """A stack of matrices, each divided by its largest estimate, and those divisors."""
        unit = self.estimate.abs().amax((1, 2), keepdim=True)
        unit = torch.where(unit > TINY, unit, 1)
        return self.map_fields(lambda field: field / unit), unit

    def map_fields(self, change: Callable[[Tensor], Tensor]) -> Bounds:
        return Bounds(*map(change, (self.estimate, self.low, self.high, self.deviation)))

    def to(self, device: torch.device) -> Bounds:
        return self.map_fields(lambda field: field.to(device))

    def excess(self, values: Tensor) -> Tensor:
        """How far each value lies outside its bounds."""
        return values - values.clamp(self.low, self.high)


@dataclass(frozen=True)
class GradientBounds:
    tensors: dict[str, Bounds]
    limitations: Limitations
    rescaled: bool = False
    """Whether it holds only up to an unknown positive factor."""
    is_perturbed: bool = False
    """Whether anything but local training on the records shaped the upload."""


def affine_bounds(
    evidence: list[GradientBounds], layer: AffineSpec, bias_scale: Tensor | float = 1
) -> Bounds:
    """A layer's bounds as (uploads, outputs, inputs + 1), with the scaled bias last."""

    def stack_field(field: str) -> Tensor:
        by_upload = (
            {name: getattr(upload.tensors[name], field) for name in layer.parameter_names}
            for upload in evidence
        )
        matrices = torch.stack([layer.build_matrix(tensors) for tensors in by_upload])
        matrices[..., -1:] *= bias_scale
        return matrices

    return Bounds(*map(stack_field, ("estimate", "low", "high", "deviation")))


def estimate_scale(estimate: Tensor, drift: Tensor) -> float:
    """A defense's unknown scale, from the many entries that only weight decay moved."""
    ratios = (estimate / drift)[(estimate != 0) & (drift != 0)]
    ratios = ratios[(ratios > 0) & (ratios < 1.01)]
    if not len(ratios):
        return 1.0
    median = ratios.median()
    return float(median) if ((ratios / median - 1).abs() < 0.01).float().mean() > 0.5 else 1.0
