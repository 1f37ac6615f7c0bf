"""Update rules that are handed their gradients.

`torch.optim.Adam` takes 2 s to load in each worker, and even fused, 1.5 to 3 times as long a step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedmm_audit.products import multiply_matrices

_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Adam:
    def __init__(
        self, points: Sequence[Tensor], decays: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        self.points, self.decays, self.steps = [tensor.detach() for tensor in points], decays, 0
        self.moments = [(torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in points]

    def step(self, gradients: Sequence[Tensor], rates: Sequence[float]) -> None:
        """Moves the points in place, each at its own rate."""
        self.steps += 1
        # A share that starts at 1 does what the usual correction of the bias does.
        fast, slow = ((1 - decay) / (1 - decay**self.steps) for decay in self.decays)
        for point, (mean, square), gradient, rate in zip(
            self.points, self.moments, gradients, rates, strict=True
        ):
            mean.lerp_(gradient, fast)
            square.mul_(1 - slow).addcmul_(gradient, gradient, value=slow)
            point.addcdiv_(mean, square.sqrt().add_(1e-8), value=-rate)


class Muon:
    """Momentum whose singular values are evened out, for layers of one shape."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = [tensor.detach() for tensor in weights]
        self.momentum = torch.zeros_like(torch.stack(self.weights))

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        stacked = torch.stack(list(gradients))
        self.momentum.lerp_(stacked, 1 - _MUON_MOMENTUM)
        moves = stacked.lerp_(self.momentum, _MUON_MOMENTUM).flatten(2)
        moves = moves / (torch.linalg.matrix_norm(moves, keepdim=True) + 1e-12)
        linear, cubic, quintic = _NEWTON_SCHULZ
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = multiply_matrices(moves, moves.mT)
            moves = linear * moves + multiply_matrices(
                cubic * gram + quintic * multiply_matrices(gram, gram), moves
            )
        for weight, move in zip(self.weights, moves, strict=True):
            weight.sub_(move.view(weight.shape), alpha=rate)
