"""The ε of the Poisson-subsampled Gaussian mechanism, when one unit is added or removed.

The minimum of three upper bounds is reported: the exact curve of the Gaussian mechanism without
sampling (Balle and Wang, 2018), Opacus's Rényi accountant, and Opacus's numerical composition of
privacy loss random variables, or PRVs (Gopi et al., 2021).
"""

import math
import warnings
from functools import lru_cache

import numpy as np
from scipy.fft import next_fast_len
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtri

from fedmm_audit.config.defenses import PrivacySettings
from fedmm_audit.errors import InputError

_INTEGER_ORDERS = [2.0, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 128, 256, 512, 1024]
_FRACTIONAL_ORDERS = [1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2.5, 3.5]
_MAX_LOSS = 600.0  # Opacus exponentiates the privacy loss, which overflows a little above 700
_MIN_POINTS, _MAX_POINTS = 2**16, 2**21
_NOISE_TOLERANCE = 0.002


@lru_cache(maxsize=4096)
def epsilon(noise_multiplier: float, sample_rate: float, steps: int, delta: float) -> float:
    """An upper bound on ε after `steps` steps that each include a unit at `sample_rate`."""
    _check_schedule(sample_rate, steps, delta)
    if not 0 <= noise_multiplier < math.inf:
        raise InputError(
            f"The noise multiplier must be finite and not negative, got {noise_multiplier}."
        )
    if steps == 0 or sample_rate == 0:
        return 0.0
    if noise_multiplier == 0:
        return math.inf
    unsampled = _gaussian_epsilon(math.sqrt(steps) / noise_multiplier, delta)
    if sample_rate == 1 or unsampled in (0, math.inf):
        return unsampled
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return min(unsampled, _sampled_epsilon(noise_multiplier, sample_rate, steps, delta))


@lru_cache(maxsize=1024)
def calibrate_noise(epsilon: float, sample_rate: float, steps: int, delta: float) -> float:
    """The minimum noise multiplier, to within 0.5%, whose ε does not exceed `epsilon`."""
    _check_schedule(sample_rate, steps, delta)
    if not epsilon > 0:
        raise InputError(f"The target epsilon must be above 0, got {epsilon}.")
    if steps == 0 or sample_rate == 0 or epsilon == math.inf:
        return 0.0
    return _search_noise(epsilon, sample_rate, steps, delta)


def resolve_noise_multiplier(
    settings: PrivacySettings, sample_rate: float, steps: int, unit_count: int
) -> float:
    """Return `settings.noise_multiplier`, or calibrate one to `settings.epsilon`."""
    if settings.epsilon is None:
        return settings.noise_multiplier or 0.0
    return calibrate_noise(settings.epsilon, sample_rate, steps, settings.get_delta(unit_count))


def _check_schedule(sample_rate: float, steps: int, delta: float) -> None:
    if not 0 <= sample_rate <= 1:
        raise InputError(f"The sampling rate must be from 0 to 1, got {sample_rate}.")
    if not (steps >= 0 and float(steps).is_integer()):
        raise InputError(f"The number of steps must be whole and not negative, got {steps}.")
    if not 0 < delta < 1:
        raise InputError(f"Delta must be above 0 and below 1, got {delta}.")


def _search_noise(target: float, sample_rate: float, steps: int, delta: float) -> float:
    sufficient = []

    def log_epsilon_ratio(log_noise: float) -> float:
        noise = math.exp(log_noise)
        spent = epsilon(noise, sample_rate, steps, delta)
        if spent <= target:
            sufficient.append(noise)
        # Nearly linear in the log of the noise, so that the root takes few evaluations.
        return math.log(min(max(spent / target, 1e-9), 1e9))

    near = math.log(max(1.0, sample_rate * math.sqrt(steps)))
    too_little = log_epsilon_ratio(near) > 0
    stride = 1.0 if too_little else -0.7
    while (log_epsilon_ratio(near + stride) > 0) == too_little:
        near += stride
    brentq(log_epsilon_ratio, near, near + stride, xtol=_NOISE_TOLERANCE)
    # The root itself may lie on the wrong side of the target.
    return min(sufficient)


def _gaussian_epsilon(shift: float, delta: float) -> float:
    """The exact ε of distinguishing two unit normals whose means differ by `shift`."""

    def excess_delta(loss: float) -> float:
        above = log_ndtr(shift / 2 - loss / shift)
        below = log_ndtr(-shift / 2 - loss / shift)
        return -math.exp(above) * math.expm1(loss + below - above) - delta

    # The loss exceeds this with probability delta, so it is a bound, and tight for large shifts.
    quantile = shift * (shift / 2 - float(ndtri(delta)))
    if shift > 1e4:
        return quantile
    if math.erf(shift / math.sqrt(8)) <= delta:
        return 0.0
    return float(brentq(excess_delta, 0, quantile, xtol=1e-300, rtol=1e-12, maxiter=500))


def _sampled_epsilon(noise: float, sample_rate: float, steps: int, delta: float) -> float:
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent

    if not 1e-100 < noise < 1e100:  # Opacus's series would overflow
        return math.inf
    # Under heavy noise, fractional orders are of no use and their series take seconds.
    orders = _INTEGER_ORDERS + (_FRACTIONAL_ORDERS if noise < 100 else [])
    per_step = compute_rdp(q=sample_rate, noise_multiplier=noise, steps=1, orders=orders)

    def compute_renyi_epsilon(count: int, at_delta: float) -> float:
        spent, _ = get_privacy_spent(orders=orders, rdp=count * per_step, delta=at_delta)
        return max(float(spent), 0.0)

    bound = compute_renyi_epsilon(steps, delta)
    # Each step's tail is known only to rounding error, which must fit in the slack on delta.
    delta_error = max(delta / 1000, steps * 1e-15)
    # Opacus's rule for truncating the loss, applied to the Rényi curve computed above.
    max_loss = 3 + max(
        compute_renyi_epsilon(steps, delta_error / 4),
        compute_renyi_epsilon(1, delta_error / (8 * steps)),
    )
    if max_loss > _MAX_LOSS or delta_error > delta / 2:
        return bound
    target_error = max(0.002 * bound, 0.001)
    tight = _prv_epsilon(noise, sample_rate, steps, delta, delta_error, max_loss, target_error)
    return min(bound, tight)


def _prv_epsilon(
    noise: float,
    sample_rate: float,
    steps: int,
    delta: float,
    delta_error: float,
    max_loss: float,
    target_error: float,
) -> float:
    """Opacus's PRV bound on a grid of capped size; infinity where it cannot give one."""
    from opacus.accountants.analysis import prv

    # `PRVAccountant` fixes the error and lets the grid grow. Here a capped grid sets the error,
    # which is added to the result, so that a coarse grid loosens the bound and never breaks it.
    error_per_spacing = math.sqrt(steps * math.log(12 / delta_error) / 2)
    points = min(max(2 * max_loss * error_per_spacing / target_error, _MIN_POINTS), _MAX_POINTS)
    half = next_fast_len(int(points / 2), real=True)
    spacing = max_loss / (half - 1)
    domain = prv.Domain(-max_loss, max_loss + spacing, 2 * half)
    loss = prv.PoissonSubsampledGaussianPRV(sample_rate, noise)
    truncated = prv.TruncatedPrivacyRandomVariable(loss, domain.t_min, domain.t_max)
    try:
        composed = prv.compose_heterogeneous([prv.discretize(truncated, domain)], [int(steps)])
        _, _, upper = composed.compute_epsilon(delta, delta_error, spacing * error_per_spacing)
    except RuntimeError, ValueError, IndexError:
        return math.inf
    return max(float(upper), 0.0) if math.isfinite(upper) else math.inf
