"""Chooses the inverse of a user's defense that does best on auxiliary updates.

An attack's failure counts only if the defense is undone, or drops information entry by entry, or
adds noise that passes its tests to one of those. Anything else may be a disguise that these
inverses miss.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedmm_audit.attacks.unknown.calibration import Calibration
from fedmm_audit.attacks.unknown.inverses import Inverse, generate_inverses
from fedmm_audit.attacks.unknown.noise_removal import list_noise_inverses
from fedmm_audit.attacks.unknown.noise_tests import (
    are_rows_correlated,
    check_noise,
    find_quiet_entries,
)
from fedmm_audit.attacks.unknown.oracle import Oracle
from fedmm_audit.defenses.command import Command
from fedmm_audit.limitations import Cause, Limitation, Limitations, limit_if
from fedmm_audit.protocols import Evidence

_NOISE_DRAWS = 8
_MAX_DIMENSIONS_PER_DRAW = 4
_MIN_QUIET_SHARE = 0.01
_PROBE_GAIN = 100


@dataclass(frozen=True)
class NoiseProfile:
    outputs: Tensor
    """For one update, a row for each draw."""
    pure_noise: Tensor
    """Outputs from which the update has been cancelled or left out."""
    is_repeatable: bool
    """Whether the context determines it."""
    scales_with_update: bool
    limitations: Limitations


@dataclass(frozen=True)
class DefenseProfile:
    oracle: Oracle
    inverse: Inverse
    calibration: Calibration
    limitations: Limitations
    noise: NoiseProfile | None = None
    discarded: Tensor | None = None
    """The entries that the inverse zeroes, because only the others are free of noise."""

    def explain_output(self, sent: Tensor) -> Evidence:
        proportional = bool(self.noise and self.noise.scales_with_update)
        evidence = self.calibration.build_evidence(self.inverse(sent), proportional)
        if self.discarded is None:
            return evidence
        tensors = self.oracle.layout.split(evidence.estimate).values()
        largest = torch.cat([values.abs().max().expand(values.numel()) for values in tensors])
        return evidence.widened(largest * self.discarded)


def profile_noise(oracle: Oracle, updates: Tensor) -> NoiseProfile | None:
    """None if the defense is deterministic."""
    update = updates[0]
    first_two = [oracle(update, draw) for draw in range(2)]
    if torch.equal(*first_two):
        return None
    outputs = torch.stack([*first_two, *(oracle(update, n) for n in range(2, _NOISE_DRAWS))])
    silence = torch.stack([oracle(torch.zeros_like(update), draw) for draw in range(2)])
    is_repeatable = torch.equal(oracle(update, 0), outputs[0])
    pure_noise = torch.stack([*silence, _split_by_parity(oracle, update)[0]])
    limitations = check_noise(oracle.layout, outputs, pure_noise[1:])
    if is_repeatable and not (limitations or isinstance(oracle.defense, Command)):
        needed = int((outputs[0] != outputs[1]).sum()) // _MAX_DIMENSIONS_PER_DRAW
        is_short = oracle.count_draws(update, needed) < needed
        limitations = limit_if(is_short, Cause.NOISE_SEED, oracle.defense.name)
    at_zero, at_update = ((rows[0] - rows[1]).norm() for rows in (silence, outputs))
    scales_with_update = bool(at_zero < 0.9 * at_update)
    return NoiseProfile(outputs, pure_noise, is_repeatable, scales_with_update, limitations)


def profile_defense(oracle: Oracle, examples: Tensor) -> DefenseProfile:
    """Half of `examples` fit each inverse, and the others judge it."""
    fitting, held_out = examples.chunk(2)
    sent = [oracle(update, draw) for draw, update in enumerate(held_out, 100)]
    noise = profile_noise(oracle, held_out)
    unmodelled = (Limitation(Cause.DEFENSE_NOT_MODELLED, oracle.defense.name),)

    def evaluate_inverse(inverse: Inverse, limitations: Limitations) -> DefenseProfile:
        estimates = torch.stack(list(map(inverse, sent)))
        calibration = Calibration.from_estimates(oracle.layout, held_out, estimates)
        limitations = () if calibration.is_nearly_exact else limitations
        return DefenseProfile(oracle, inverse, calibration, limitations, noise)

    candidates: list[DefenseProfile] = []
    is_additive = not noise or not noise.is_repeatable or is_noise_additive(oracle, held_out)
    for inverse in generate_inverses(oracle, fitting, noise is not None):
        profile = evaluate_inverse(inverse, unmodelled)
        if profile.calibration.exact or (
            is_additive and _is_lossy(oracle, inverse, held_out, noise)
        ):
            profile = replace(profile, limitations=())
            best = _choose_best([*candidates, profile])
            is_close = profile.calibration.error <= 1.05 * best.calibration.error + 1e-6
            candidates = [profile if is_close else best]
            break
        candidates.append(profile)
    best = _choose_best(candidates)
    if not (noise and noise.limitations) or best.calibration.exact:
        return best

    limitations = () if best.calibration.is_nearly_exact else noise.limitations + best.limitations
    removals = list_noise_inverses(oracle.layout, noise.pure_noise[:2])
    best = _choose_best(
        [
            replace(best, limitations=limitations),
            *(evaluate_inverse(i, limitations) for i in removals),
        ]
    )
    quiet = oracle.layout.split(find_quiet_entries(oracle.layout, noise.outputs)).values()
    discarded = torch.cat([~q.flatten() & (q.float().mean() > _MIN_QUIET_SHARE) for q in quiet])
    masked = evaluate_inverse(lambda output: output * ~discarded, limitations)
    if _choose_best([best, masked]) is best:
        return best
    estimates = torch.stack(sent) * ~discarded
    calibration = Calibration.from_estimates(oracle.layout, held_out * ~discarded, estimates)
    return replace(masked, calibration=calibration, discarded=discarded)


def _choose_best(profiles: list[DefenseProfile]) -> DefenseProfile:
    """Later ones are costlier, so each must gain 1%."""
    best = profiles[0]
    for profile in profiles[1:]:
        best = profile if profile.calibration.error < 0.99 * best.calibration.error else best
    return best


def _split_by_parity(oracle: Oracle, update: Tensor) -> tuple[Tensor, Tensor]:
    """The output's even and odd parts under one draw. Noise is even, also if a norm scales it."""
    positive, negative = oracle(update), oracle(-update)
    return (positive + negative) / 2, (positive - negative) / 2


def is_noise_additive(oracle: Oracle, updates: Tensor) -> bool:
    """Whether one draw adds the same noise to any update, up to a factor for each tensor."""
    target, other = (_split_by_parity(oracle, update)[0] for update in updates[:2])
    basis = torch.stack([other, oracle(torch.zeros_like(other))], dim=1).double()
    for span in oracle.layout.slices.values():
        noise = target[span, None].double()
        fitted = basis[span] @ torch.linalg.lstsq(basis[span], noise, 1e-6, driver="gelsd").solution
        if (noise - fitted).norm() > 1e-3 * noise.norm() + 1e-6 * updates[0, span].norm():
            return False
    return True


def _is_lossy(
    oracle: Oracle, inverse: Inverse, updates: Tensor, noise: NoiseProfile | None
) -> bool:
    """Whether, noise aside, the estimate keeps signs and gives the same output as the truth, so
    that no inverse could tell the two apart."""
    if noise and not noise.is_repeatable:
        return all(_leaves_only_noise(oracle, inverse, g * updates[0]) for g in (1, _PROBE_GAIN))
    outputs = [oracle(update) for update in updates]
    estimates = torch.stack([inverse(output) for output in outputs])
    if noise:
        estimates = (estimates - torch.stack([inverse(oracle(-u)) for u in updates])) / 2
    calibration = Calibration.from_estimates(oracle.layout, updates, estimates)
    if noise and calibration.is_nearly_exact:
        return True
    return calibration.keeps_signs and all(
        torch.allclose(oracle(estimate), output, rtol=1e-3, atol=0)
        for estimate, output in zip(estimates, outputs, strict=True)
    )


def _leaves_only_noise(oracle: Oracle, inverse: Inverse, update: Tensor) -> bool:
    """For noise that cannot be repeated, and so cancelled: whether estimates have nothing in
    common but a multiple of the update."""
    estimates = torch.stack([inverse(oracle(update)) for _ in range(_NOISE_DRAWS)]).double()
    truth = update.double()
    gain = estimates.mean(0) @ truth / (truth @ truth + 1e-60)
    return not are_rows_correlated(estimates - gain * truth)
