"""How an inverse's estimates stood to the attacker's own updates, and so what they prove."""

from dataclasses import dataclass
from math import hypot

import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.evidence import TINY
from fedmm_audit.layout import Layout
from fedmm_audit.protocols import Evidence

_NEARLY_ALL = 0.99
_EXACT = 1e-6
"""A squared error below this share of a tensor is rounding."""
_BLURRED = 1e-3
_NEARLY_EXACT = 0.01
_FEW_DROPPED = 0.1
_ABSENT_NOISE = 0.1
_DROWNED = 0.5


@dataclass(frozen=True)
class TensorFit:
    gain: float
    error: float
    """The share of the tensor that the scaled estimate leaves unexplained."""
    deviation: float
    """Of that part, where estimates do not even keep signs."""
    ratios: tuple[float, float]
    """Else, how the truth stood to the nonzero estimates,"""
    dropped: float
    """and how large it was where they were zero, in units of the smallest other one."""


@dataclass(frozen=True)
class Calibration:
    layout: Layout
    fits: list[TensorFit]
    norms: list[float]
    """The mean norm of each tensor's estimates."""

    @classmethod
    def from_estimates(cls, layout: Layout, truths: Tensor, estimates: Tensor) -> Calibration:
        spans = layout.slices.values()
        fits = [_fit_tensor(truths[:, s].double(), estimates[:, s].double()) for s in spans]
        return cls(layout, fits, [float(estimates[:, s].norm(dim=1).mean()) for s in spans])

    @property
    def error(self) -> float:
        return sum(fit.error for fit in self.fits) / len(self.fits)

    @property
    def exact(self) -> bool:
        return max(fit.error for fit in self.fits) < _EXACT

    @property
    def is_nearly_exact(self) -> bool:
        return max(fit.error for fit in self.fits) < _NEARLY_EXACT

    @property
    def keeps_signs(self) -> bool:
        """Whether each entry is only shrunk, stretched or dropped."""
        return not any(fit.deviation and fit.error >= _BLURRED for fit in self.fits)

    def build_evidence(self, estimate: Tensor, proportional: bool = False) -> Evidence:
        """With `proportional`, the noise is taken to grow with each tensor's norm."""
        # An upload far smaller than the usual noise cannot hold that noise.
        is_quiet = estimate.norm() < _ABSENT_NOISE * hypot(*self.norms) and self.error > _DROWNED
        parts = []
        for span, fit, norm in zip(self.layout.slices.values(), self.fits, self.norms, strict=True):
            factor = (
                float(estimate[span].norm()) / (norm + TINY)
                if proportional
                else float(not is_quiet)
            )
            scaled_estimate = fit.gain * estimate[span]
            ends = torch.stack([ratio * scaled_estimate for ratio in fit.ratios])
            smallest = (
                scaled_estimate.abs()[scaled_estimate != 0].min() if scaled_estimate.any() else 0
            )
            slack = fit.dropped * smallest * (scaled_estimate == 0)
            parts.append(
                (
                    scaled_estimate,
                    ends.amin(0) - slack,
                    ends.amax(0) + slack,
                    torch.full_like(scaled_estimate, factor * fit.deviation),
                )
            )
        estimate, low, high, deviation = map(torch.cat, zip(*parts, strict=True))
        return Evidence(estimate, low, high, deviation, rescaled=True)


def _fit_tensor(truths: Tensor, estimates: Tensor) -> TensorFit:
    products, squares = (truths * estimates).sum(1), estimates.square().sum(1)
    gain = float(products.sum() / (squares.sum() + TINY))
    if not truths.any() or not gain:
        return TensorFit(1.0, float(truths.any()), 0.0, (1.0, 1.0), 0.0)
    # Each update gets a scale of its own, since a defense may clip or normalize.
    scaled = estimates * (products / (squares + TINY)).unsqueeze(1)
    energy = truths.square().sum(1)
    error = float(((truths - scaled).square().sum(1) / (energy + TINY)).mean())
    kept = scaled != 0
    ratios = truths[kept] / scaled[kept]
    if error < _BLURRED and ((truths != 0) & ~kept).double().mean() < _FEW_DROPPED:
        # An inverse's rounding also stirs entries that were all but zero.
        residual = float((truths - scaled).square().mean().sqrt())
        return TensorFit(gain, error, 2 * residual, (1.0, 1.0), 0.0)
    if (ratios > 0).double().mean() < _NEARLY_ALL:
        # Noise is measured on the estimate's side, where shrinking towards zero cannot hide it.
        response = float(products.sum() / energy.sum())
        believed = response if error < 0.5 else 1.0
        deviation = float((estimates / believed - truths).square().mean().sqrt())
        return TensorFit(1 / believed, error, deviation + TINY, (1.0, 1.0), 0.0)
    ordered, spare = ratios.sort().values, int((1 - _NEARLY_ALL) / 2 * len(ratios))
    low, high = float(ordered[spare]), float(ordered[-1 - spare])
    smallest = scaled.abs().masked_fill(~kept, torch.inf).amin(1, keepdim=True)
    dropped = float((truths.abs() * ~kept / smallest).max())
    # Signs alone bound nothing from below, whatever the smallest entry was in these updates.
    return TensorFit(
        gain, error, 0.0, (low if low > 0.01 else 0.0, high), max(dropped, float(0 < dropped < 1))
    )
