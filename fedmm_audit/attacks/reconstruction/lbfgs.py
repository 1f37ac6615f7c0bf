"""L-BFGS with unit steps, as `torch.optim.LBFGS` runs it, on many separate problems at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.gradient_matcher import Objective
from fedmm_audit.products import multiply_matrices

_HISTORY = 100
_LEAST_CURVATURE = 1e-10
_PROGRESS = 0.99


@dataclass
class _Search:
    """The problems that still run, one row each. Moves and changes of gradient lie in a ring."""

    problems: Tensor
    points: Tensor
    loss: Tensor
    gradient: Tensor
    move: Tensor
    moves: Tensor
    changes: Tensor
    inner: Tensor
    """The product of each move with each change that is no older."""
    scale: Tensor
    reach: Tensor
    milestone: Tensor
    stalled: Tensor

    @classmethod
    def starting_at(cls, start: Tensor, history: int) -> _Search:
        count, width = start.shape
        return cls(
            problems=torch.arange(count, device=start.device),
            points=start,
            loss=start.new_full((count,), torch.inf),
            gradient=torch.zeros_like(start),
            move=torch.zeros_like(start),
            moves=start.new_zeros(count, history, width),
            changes=start.new_zeros(count, history, width),
            inner=start.new_zeros(count, history, history),
            scale=start.new_ones(count, 1),
            reach=start.new_ones(count, 1),
            milestone=start.new_full((count,), torch.inf),
            stalled=start.new_zeros(count),
        )

    def select_rows(self, rows: Tensor) -> _Search:
        return _Search(**{name: value[rows] for name, value in vars(self).items()})

    def take_step(self, loss: Tensor, gradient: Tensor, step: int, cautious: bool) -> None:
        """Learn from the last move, take it unless caution forbids, and choose the next."""
        if step:
            self._update_history(gradient - self.gradient, step)
        taken = loss <= self.loss if cautious else torch.ones_like(loss, dtype=torch.bool)
        self.loss, taken = torch.where(taken, loss, self.loss), taken.unsqueeze(1)
        self.points = torch.where(taken, self.points + self.move, self.points)
        self.gradient = torch.where(taken, gradient, self.gradient)
        self.reach = torch.where(taken, 2 * self.reach, self.reach / 3).clamp(max=1)
        if step:
            self.move = -self.reach * self._inverse_hessian_times(self.gradient, step)
        else:
            self.move = -gradient / gradient.abs().sum(1, keepdim=True).clamp(min=1)

    def _update_history(self, change: Tensor, pairs: int) -> None:
        slot = (pairs - 1) % self.moves.shape[1]
        curvature = (self.move * change).sum(1, keepdim=True)
        usable = curvature > _LEAST_CURVATURE
        self.moves[:, slot], self.changes[:, slot] = self.move * usable, change * usable
        newest = self.changes[:, slot, :, None]
        self.inner[:, :pairs, slot] = multiply_matrices(self.moves[:, :pairs], newest).squeeze(2)
        self.scale = torch.where(usable, curvature / change.square().sum(1, True), self.scale)

    def _inverse_hessian_times(self, gradient: Tensor, pairs: int) -> Tensor:
        """The two-loop recursion, as two triangular solves."""
        moves, changes = self.moves[:, :pairs], self.changes[:, :pairs]
        age = (torch.arange(moves.shape[1], device=moves.device) - pairs) % self.moves.shape[1]
        oldest_first = age.argsort()
        back = oldest_first.argsort()
        inner = self.inner[:, oldest_first[:, None], oldest_first]
        curvature = inner.diagonal(dim1=1, dim2=2)
        upper = inner.triu() + torch.diag_embed((curvature == 0).float())

        gradient = gradient.unsqueeze(2)
        projections = multiply_matrices(moves, gradient)[:, oldest_first]
        alphas = torch.linalg.solve_triangular(upper, projections, upper=True)
        result = self.scale.unsqueeze(2) * (
            gradient - multiply_matrices(changes.mT, alphas[:, back])
        )
        expected = (
            curvature.unsqueeze(2) * alphas - multiply_matrices(changes, result)[:, oldest_first]
        )
        corrections = torch.linalg.solve_triangular(upper.mT, expected, upper=False)
        return (result + multiply_matrices(moves.mT, corrections[:, back])).squeeze(2)


def minimize_with_lbfgs(
    objective: Objective,
    start: Tensor,
    steps: int,
    stall_limit: int,
    cautious: bool = False,
    history: int = _HISTORY,
) -> tuple[Tensor, Tensor]:
    """Each problem's best point, and its loss, which is infinite if the search diverged.

    A problem stops if it diverges, or after `stall_limit` steps that gain less than 1%. A cautious
    search takes back any move that raises the loss, and tries a shorter one.
    """
    search = _Search.starting_at(start, history)
    best, best_loss = start.clone(), start.new_full((len(start),), torch.inf)
    for step in range(steps):
        points = search.points + search.move
        loss, gradient = objective(points, search.problems)
        better = loss < best_loss[search.problems]
        best[search.problems[better]] = points[better]
        best_loss[search.problems[better]] = loss[better]
        gained = loss < _PROGRESS * search.milestone
        search.milestone = torch.where(gained, loss, search.milestone)
        search.stalled = (search.stalled + 1) * ~gained
        finite = (loss + gradient.sum(1)).isfinite()
        best_loss[search.problems[~finite]] = torch.inf
        going = finite & (search.stalled < stall_limit)
        if not going.any():
            break
        if not going.all():
            search, loss, gradient = search.select_rows(going), loss[going], gradient[going]
        search.take_step(loss, gradient, step, cautious)
    return best, best_loss
