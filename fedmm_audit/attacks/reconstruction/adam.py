"""Adam within a box, on many separate problems at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.gradient_matcher import Objective
from fedmm_audit.attacks.reconstruction.optimizers import Adam

_DECAY_AT = (3 / 8, 5 / 8, 7 / 8)


def step_decay(progress: float) -> float:
    return 0.1 ** sum(progress >= share for share in _DECAY_AT)


def minimize_with_adam(
    objective: Objective,
    start: Tensor,
    steps: int,
    rate: Callable[[float], float],
    signed: bool = False,
    box: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each problem's best point, and its loss, which is infinite if the search diverged.

    `rate` is given the share of the steps that is done.
    """
    points, problems = start.clone(), torch.arange(len(start), device=start.device)
    best, best_loss = start.clone(), start.new_full((len(start),), torch.inf)
    diverged = start.new_zeros(len(start), dtype=torch.bool)
    optimizer = Adam([points])
    for step in range(steps):
        loss, gradient = objective(points, problems)
        diverged |= ~(loss + gradient.sum(1)).isfinite()
        better = loss < best_loss
        best, best_loss = points.where(better[:, None], best), loss.where(better, best_loss)
        direction = (gradient.sign() if signed else gradient).nan_to_num(0, 0, 0)
        optimizer.step([direction], [rate(step / steps)])
        if box:
            points.clamp_(*box)
    return best, best_loss.masked_fill(diverged, torch.inf)
