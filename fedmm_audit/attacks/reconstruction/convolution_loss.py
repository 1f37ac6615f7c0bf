"""How far guessed inputs are from explaining the gradient of an encoder's last convolution.

Maps are (records, height, width, channels), with the records of each upload together.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit.attacks.reconstruction.evidence import TINY, GradientBounds, affine_bounds
from fedmm_audit.products import multiply_matrices
from fedmm_audit.tracing.specs import ConvBlockSpec

_WHITENING = 0.7
_TOLERATED_NOISE = 0.1
"""The share of the gradient's energy at which noise halves the trust in it."""


def patch_metric(layer: ConvBlockSpec, typical: Tensor) -> Tensor:
    """Patches are strongly correlated; whitening lets their fine detail count too."""
    constant = float(bool(layer.affine.bias))
    patches = functional.pad(layer.extract_patches(typical).flatten(0, 1), (0, 1), value=constant)
    strengths, directions = torch.linalg.eigh(multiply_matrices(patches.T, patches))
    gains = (strengths.clamp(min=0) / (strengths.mean() + TINY) + 0.01) ** -_WHITENING
    return (directions * gains) @ directions.T


class ConvolutionMatchingLoss:
    """For uploads with equally many guesses."""

    def __init__(
        self, evidence: list[GradientBounds], layer: ConvBlockSpec, metric: Tensor
    ) -> None:
        self.layer, self.metric, self.uploads = layer, metric, len(evidence)
        self.geometry = layer.stride, layer.symmetric_padding, layer.dilation
        bounds = affine_bounds(evidence, layer.affine).to(metric.device)
        self.bounds, self.unit = bounds.normalized()
        estimate = self.bounds.estimate
        energy = (multiply_matrices(estimate, metric) * estimate).sum((1, 2), keepdim=True) + TINY
        noise = (self.bounds.deviation.square() * metric.diagonal()).sum((1, 2), keepdim=True)
        trust = 1 / (1 + noise / (energy - noise).clamp(min=TINY) / _TOLERATED_NOISE)
        self.weight = trust / energy / self.unit

    def __call__(self, inputs: Tensor, errors: Tensor, cost: float) -> tuple[Tensor, Tensor]:
        """The gradients of `cost` times the loss, for the layer's inputs and for its errors."""
        inputs, errors = self._as_groups(self.layer.pad_asymmetric(inputs)), self._as_groups(errors)
        filters = inputs.new_empty(
            errors.shape[1], *self.layer.kernel, inputs.shape[1] // self.uploads
        ).permute(0, 3, 1, 2)
        _, for_weight, for_bias = self._run_backward(errors, inputs, filters, (False, True, True))
        bias_factor = float(bool(self.layer.affine.bias))
        predicted = torch.column_stack((for_weight.flatten(1), bias_factor * for_bias))
        excess = self.bounds.excess(predicted.view_as(self.bounds.low) / self.unit)
        gradient = (multiply_matrices(excess, self.metric) * (cost * self.weight)).flatten(0, 1)
        filters.copy_(gradient[:, :-1].view(filters.shape))
        for_errors = functional.conv2d(
            inputs, filters, bias_factor * gradient[:, -1], *self.geometry, self.uploads
        )
        for_inputs = self._run_backward(errors, inputs, filters, (True, False, False))[0]
        return self.layer.pad_asymmetric(self._from_groups(for_inputs), -1), self._from_groups(
            for_errors
        )

    def _run_backward(
        self, errors: Tensor, inputs: Tensor, filters: Tensor, output_mask: tuple[bool, bool, bool]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Autograd's own step, without the forward pass that autograd would need first."""
        geometry = *self.geometry, False, (0, 0), self.uploads
        return torch.ops.aten.convolution_backward(
            errors, inputs, filters, [len(filters)], *geometry, output_mask
        )

    def _as_groups(self, maps: Tensor) -> Tensor:
        joined = maps.unflatten(0, (self.uploads, -1)).permute(1, 2, 3, 0, 4).flatten(3)
        return joined.contiguous().permute(0, 3, 1, 2)

    def _from_groups(self, maps: Tensor) -> Tensor:
        return maps.unflatten(1, (self.uploads, -1)).permute(1, 0, 3, 4, 2).flatten(0, 1)
