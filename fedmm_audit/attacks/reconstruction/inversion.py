"""Searching for the inputs of one encoder: Adam on their matching loss, in turns with a denoiser.

The constants were tuned on records that are never victims. A pair gives a value at the first and
at the last step.
"""

from dataclasses import dataclass
from math import cos, inf, pi

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.evidence import GradientBounds
from fedmm_audit.attacks.reconstruction.priors import Prior
from fedmm_audit.attacks.reconstruction.projection_loss import Fit
from fedmm_audit.attacks.reconstruction.stem_loss import Stem, StemMatchingLoss
from fedmm_audit.streams import standard_normal

_RATE = 1.8
_RATE_WITHOUT_DENOISER = 0.6
_JITTER = 0.02
_ROUGHNESS_COST = (0.09, 0.005)
_GAUSSIAN_COST = (9e-4, 6.5e-5)
_CONVOLUTION_COST = 0.03
_CONVOLUTION_FROM = 0.1
_SOFTNESS = (0.04, 0.03)
_EARLIER_SOFTNESS = (0.35, 0.12)
_NOISE_LEVEL = (9.0, 0.023)
_NOISE_ADDED = 0.65
_BRIGHTNESS_FIRST = 0.4
_ADAM_UPDATES = (0.125, 0.08)
_AVERAGED_SHARE = 0.08
_TYPICAL_RECORDS = 32
_LEAST_HOLD = 0.5


@dataclass(frozen=True)
class Inversion:
    """What was found for one upload."""

    guesses: Tensor
    loss: float
    is_identifiable: bool
    """Whether the defenses left enough entries for the search's failure to mean anything."""

    @classmethod
    def from_prior(cls, prior: Prior, count: int) -> Inversion:
        return cls(prior.baseline.cpu().expand(count, *prior.mean.shape), inf, True)


def invert_stem(
    stem: Stem,
    evidence: list[GradientBounds],
    counts: list[int],
    prior: Prior,
    steps: int,
    rng: np.random.Generator,
) -> list[Inversion]:
    """With `counts` guesses for the uploads. The stem's weights are on the prior's device."""
    inversions = [Inversion.from_prior(prior, count) for count in counts]
    # With as many positions as features, errors can be found that explain any guess.
    features, _ = stem(prior.examples[:1].clone().requires_grad_())
    _, positions, width = features.shape
    indices = [index for index, count in enumerate(counts) if count * positions < width]
    # A module may run its frozen layers without autograd.
    if not (indices and features.requires_grad):
        return inversions
    counts = [counts[index] for index in indices]
    matching_loss = StemMatchingLoss(
        stem, [evidence[index] for index in indices], counts, prior.examples[:_TYPICAL_RECORDS]
    )
    guesses, fits = _optimize_inputs(matching_loss, prior, sum(counts), steps, rng)
    outcomes = (
        outcome
        for group, fit in zip(matching_loss.groups, fits, strict=True)
        for outcome in zip(
            *group.entry.compute_loss_and_signal(fit),
            group.entry.identifiability,
            group.entry.is_whole,
            strict=True,
        )
    )
    for index, inputs, (loss, signal, identifiability, whole) in zip(
        indices, guesses.split(counts), outcomes, strict=True
    ):
        # As far as noise drowned the upload, or too little of it is left, the search has only
        # followed the denoiser's habits.
        inputs = prior.baseline.lerp(inputs, signal * identifiability).cpu()
        inversions[index] = Inversion(
            inputs, float(loss), bool(whole or identifiability >= _LEAST_HOLD)
        )
    return inversions


def _optimize_inputs(
    matching_loss: StemMatchingLoss, prior: Prior, count: int, steps: int, rng: np.random.Generator
) -> tuple[Tensor, list[Fit]]:
    shape, size = (count, *prior.mean.shape), count * prior.mean.numel()
    # Windows on one draw are as good as new draws here, and cost nothing.
    noise = standard_normal(rng, 2 * size).to(prior.mean.device)

    def with_noise(values: Tensor, deviation: float) -> Tensor:
        window = noise[rng.integers(size) :][:size].view(shape)
        return values.add(window, alpha=deviation * prior.spread)

    guesses = prior.clamp_to_range(with_noise(prior.mean, 0.3))
    first, second, average = (torch.zeros_like(guesses) for _ in range(3))
    averaged = max(1, round(_AVERAGED_SHARE * steps))
    rate = prior.spread * (_RATE if prior.denoiser else _RATE_WITHOUT_DENOISER)
    for step in range(steps):
        progress = step / steps
        softness = (
            _interpolate_geometric(_EARLIER_SOFTNESS, progress),
            _interpolate_geometric(_SOFTNESS, progress),
        )
        cost = _CONVOLUTION_COST * (progress >= _CONVOLUTION_FROM)
        matching_gradient, fits = matching_loss(guesses, cost, softness)
        gradient = (
            prior.compute_tv_gradient(guesses)
            .mul_(_interpolate_geometric(_ROUGHNESS_COST, progress))
            .add_(matching_gradient)
        )
        if not prior.denoiser:
            gradient.add_(
                prior.compute_gaussian_gradient(guesses),
                alpha=_interpolate_geometric(_GAUSSIAN_COST, progress),
            )
        if prior.form == "pixels":
            gradient.add_(gradient.mean(1, keepdim=True), alpha=_BRIGHTNESS_FIRST)

        first.lerp_(gradient, _ADAM_UPDATES[0])
        second.lerp_(gradient.square_(), max(_ADAM_UPDATES[1], 1 / (step + 1)))
        pace = ((1 + cos(pi * progress)) / 2) ** 0.8
        guesses = guesses.addcdiv(first, (second + 1e-24).sqrt_(), value=-rate * pace)
        guesses = with_noise(guesses, _JITTER * (1 - progress) ** 2)
        if prior.denoiser and step % 2 == 0:
            level = _interpolate_geometric(_NOISE_LEVEL, progress)
            clean = prior.denoise(with_noise(guesses, _NOISE_ADDED * level), level)
            guesses.lerp_(clean, min(1, (1.7 * pace) ** 0.5))
        prior.clamp_to_range(guesses)
        if step >= steps - averaged:
            average.add_(guesses, alpha=1 / averaged)
    return average, fits


def _interpolate_geometric(ends: tuple[float, float], progress: float) -> float:
    return ends[0] * (ends[1] / ends[0]) ** progress
