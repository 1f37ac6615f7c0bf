"""One convolution's input, from its gradient, its pooled outputs and their errors.

Unknown besides the input are the step that won each pooling window, and whether the smallest
outputs are truly above zero. A descent that starts with soft choices settles most of them, and
least squares finishes where it has the equations. Wide windows, dropout before pooling and errors
of very different sizes leave both in local minima, and slower inference then takes over.
"""

from dataclasses import dataclass

import numpy as np

from fedmm_audit.attacks.reconstruction.descent import LIKELY, SURE, Descent, Pooled
from fedmm_audit.attacks.reconstruction.output_fit import fit_pooled_outputs
from fedmm_audit.attacks.reconstruction.routing import infer_routed_inputs
from fedmm_audit.attacks.reconstruction.span import compute_energy_ratio, least_squares

_EXACT = 1e-8
_RETRY_FACTOR = 1e3
"""How far the outputs' matching loss must exceed their noise for another attempt."""
MAX_EXACT_NOISE = 1e-3
"""Inference assumes exact outputs and an exact gradient."""
_MAX_FITTED_VALUES = 2048
"""Each restart's cost grows with the input, and a longer one needs more restarts."""
_ALTERNATIONS = 60
_MAX_ALTERNATED_SHARES = 70


@dataclass(frozen=True)
class Solution:
    inputs: np.ndarray
    errors: np.ndarray
    """Before pooling."""
    gradient_loss: float
    output_loss: float

    @classmethod
    def from_estimate(cls, pooled: Pooled, inputs: np.ndarray, errors: np.ndarray) -> Solution:
        layer = pooled.layer
        outputs = layer.split_windows(layer.extract_patches(inputs) @ layer.weights.T)
        # Dropout before pooling may have removed the largest output, so the closest one won.
        deviations = outputs - pooled.outputs[:, None]
        scores = -np.abs(deviations) if layer.block.drops_before_pooling else outputs
        winners = scores.argmax(1, keepdims=True)
        errors = _route_errors(errors, winners == np.arange(layer.window - 1)[:, None])
        misses = np.take_along_axis(deviations, winners, 1)[:, 0] * pooled.above(SURE)
        unexplained = layer.project_gradient(inputs, errors)[1]
        losses = (
            compute_energy_ratio(unexplained, layer.estimate),
            compute_energy_ratio(misses, pooled.outputs),
        )
        return cls(inputs, errors, *losses)

    @property
    def matching_loss(self) -> float:
        return self.gradient_loss + self.output_loss


def invert_pooled_layer(pooled: Pooled, record_count: int) -> Solution:
    solution, layer = solve_locally(pooled), pooled.layer
    # Batches with windows of two miss often, and inference would multiply their cost.
    is_affordable = record_count == 1 or layer.window > 2
    is_exact = pooled.noise < MAX_EXACT_NOISE
    if not (is_affordable and is_exact and _misses_outputs(pooled, solution)):
        return solution
    is_short = solution.inputs.size <= _MAX_FITTED_VALUES
    if pooled.after_relu and pooled.live.sum() < len(layer.weights) * layer.kernel:
        inputs = infer_routed_inputs(pooled)
    elif not pooled.after_relu and _has_enough_outputs(pooled) and is_short:
        inputs = fit_pooled_outputs(pooled, solution.inputs)
    else:
        return solution
    inferred = Solution.from_estimate(pooled, inputs, pooled.errors * pooled.above(LIKELY))
    return min(solution, inferred, key=lambda candidate: candidate.matching_loss)


def _has_enough_outputs(pooled: Pooled) -> bool:
    """Whether the positive outputs outnumber the input's values."""
    channel_count = pooled.layer.weights.shape[1] // pooled.layer.kernel
    return bool(pooled.above(SURE).sum() > pooled.live.sum() * channel_count)


def _misses_outputs(pooled: Pooled, solution: Solution) -> bool:
    return solution.output_loss > _RETRY_FACTOR * (pooled.noise**2 + _EXACT)


def solve_locally(pooled: Pooled) -> Solution:
    layer, steps = pooled.layer, pooled.live.sum()
    (filters, width), window = layer.weights.shape, layer.window
    share_count = steps * (window - 1) / (window * layer.block.stride[1])
    # Each input channel has one equation for each filter and tap, and each filter has `width`.
    if steps > filters * layer.kernel or share_count > min(width, _MAX_ALTERNATED_SHARES):
        return _run_descent(pooled)
    errors = pooled.errors * pooled.above(LIKELY)
    uniform = np.full((len(errors), window - 1, filters), 1 / window)
    direct = _run_alternating_least_squares(pooled, errors, uniform)
    if direct.matching_loss < _EXACT:
        return direct
    descended = _run_descent(pooled)
    routed = layer.split_windows(descended.errors)
    finished = _run_alternating_least_squares(
        pooled, routed.sum(1), (routed[:, :-1] != 0).astype(float)
    )
    return min((direct, descended, finished), key=lambda solution: solution.matching_loss)


def _route_errors(errors: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each pooled step's error, divided among its window. `shares` is (pooled steps, window - 1,
    filters), and the last position gets the remainder."""
    shares = np.concatenate((shares, 1.0 - shares.sum(1, keepdims=True)), axis=1)
    return (errors[:, None] * shares).reshape(-1, errors.shape[1])


def _run_alternating_least_squares(
    pooled: Pooled, errors: np.ndarray, shares: np.ndarray
) -> Solution:
    """Solves in turn for the input, and for the share of each error that each position got."""
    layer, gradient = pooled.layer, pooled.layer.estimate
    factors = errors.repeat(layer.window - 1, axis=0).T
    for _ in range(_ALTERNATIONS):
        routed = _route_errors(errors, shares)
        inputs = layer.inputs_for(routed, gradient, pooled.live)
        inputs = inputs.clip(min=0) if pooled.after_relu else inputs
        if layer.window == 1:
            break
        gradient, unexplained = layer.project_gradient(inputs, routed)
        rows = layer.split_windows(layer.extract_patches(inputs))
        contrast = (rows[:, :-1] - rows[:, -1:]).reshape(-1, rows.shape[-1])
        normal = (contrast @ contrast.T) * factors[:, :, None] * factors[:, None, :]
        change = least_squares(normal, (unexplained @ contrast.T * factors)[..., None], 1e-6)
        shares, previous = (shares + change[..., 0].T.reshape(shares.shape)).clip(0, 1), shares
        shares /= shares.sum(1, keepdims=True).clip(min=1)
        if np.abs(shares - previous).max() < 1e-5:
            break
    return Solution.from_estimate(pooled, inputs, errors)


def _run_descent(pooled: Pooled) -> Solution:
    solution = Solution.from_estimate(pooled, *Descent(pooled).run())
    if not (_has_enough_outputs(pooled) and _misses_outputs(pooled, solution)):
        return solution
    # The outputs alone determine the input, and wrong winners in the gradient's term biased it.
    retried = Solution.from_estimate(pooled, *Descent(pooled).run(gradient_weight=0))
    return min(solution, retried, key=lambda candidate: candidate.matching_loss)
