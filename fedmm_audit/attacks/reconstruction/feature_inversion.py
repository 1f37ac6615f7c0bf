"""The input behind recovered features, for layers of any kind that autograd can differentiate."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_ADAM_STEPS, _LBFGS_STEPS = 400, 100
_RATE = 0.5
_JITTER = 0.5
"""Noise on the input smooths the local minima of pooling and ReLU. Signals are standardized."""
_SMOOTHNESS = (0.3, 1e-5)
"""The weight of squared differences, at the first and the last step."""
_ZERO_SHARE = 1e-3
"""Of the features' root mean square."""


def invert_features(
    extract_features: Callable[[Tensor], Tensor],
    features: np.ndarray,
    shape: tuple[int, ...],
    dropout: float,
) -> tuple[np.ndarray, float]:
    """The record of `shape` whose first steps give `features`, and the share of their variance
    that it leaves unexplained. `dropout` is the rate directly before the features. Dropout in
    earlier layers acts as noise."""
    target = torch.from_numpy(features * (1 - dropout)).float()
    # A zero may have been dropped, so it says nothing about the input.
    mask = target.abs() >= bool(dropout) * _ZERO_SHARE * target.square().mean().sqrt()
    variation = (target - (target * mask).sum(0) / mask.sum(0).clamp(min=1)) * mask
    energy = variation.square().sum() + 1e-30
    record = torch.zeros(1, *shape, requires_grad=True)
    generator = torch.Generator().manual_seed(0)

    def compute_feature_loss(inputs: Tensor) -> Tensor:
        predicted = extract_features(inputs)[0, : len(target)]
        residuals = predicted - target[: len(predicted)]
        return (residuals * mask[: len(predicted)]).square().sum() / energy

    def compute_loss(jitter: float = 0.0, smoothness: float = _SMOOTHNESS[1]) -> Tensor:
        noise = jitter * torch.randn(record.shape, generator=generator)
        loss = (
            compute_feature_loss(record + noise) + smoothness * record.diff(dim=1).square().mean()
        )
        record.grad = torch.autograd.grad(loss, record)[0].contiguous()
        return loss.detach()

    adam = torch.optim.Adam([record], _RATE, (0.9, 0.99))
    for step, smoothness in enumerate(np.geomspace(*_SMOOTHNESS, _ADAM_STEPS).tolist()):
        remaining = 1 - step / _ADAM_STEPS
        adam.param_groups[0]["lr"] = _RATE * min(1, 2 * remaining)
        compute_loss(_JITTER * remaining, smoothness)
        adam.step()
    torch.optim.LBFGS(
        [record], max_iter=_LBFGS_STEPS, history_size=20, line_search_fn="strong_wolfe"
    ).step(compute_loss)
    return record.detach()[0].double().numpy(), float(
        compute_feature_loss(record.detach()).detach()
    )
