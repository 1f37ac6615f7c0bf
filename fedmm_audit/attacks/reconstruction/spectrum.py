"""Coordinates in which gradient matching converges quickly, and a prior on them."""

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from fedmm_audit.attacks.reconstruction.gradient_matcher import Unknown
from fedmm_audit.attacks.reconstruction.priors import Prior

_LEAST_VARIANCE = 1e-5
_FLAT_STEP = 0.5 / 255
_EDGE_COST = 4.0
_OVERSHOOT_COST = 1e3


class ImageSpectrum:
    """Cosine waves in each of the auxiliary images' principal colours, around the prior baseline.

    A coordinate's unit is the root of its wave's deviation. With a unit of 1 the search is slow to
    find the broad shapes, and with the whole deviation it is slow to find the detail.
    """

    def __init__(self, prior: Prior) -> None:
        self.prior, centred = prior, prior.examples - prior.mean.mean((1, 2), keepdim=True)
        self.row_waves, self.column_waves = (
            torch.from_numpy(dct(np.eye(side), norm="ortho", axis=0)).to(centred)
            for side in centred.shape[-2:]
        )
        pixels = centred.transpose(0, 1).flatten(1)
        self.colours = torch.linalg.eigh(pixels @ pixels.T).eigenvectors
        variances = self._compute_amplitudes(centred).square().mean(0)
        if variances.shape == variances.mT.shape:
            variances = (variances + variances.mT) / 2
        self.units = (variances + _LEAST_VARIANCE) ** 0.25
        # Drawings are mostly flat, which total variation describes. Photographs are not.
        self.flatness = float((prior.examples.diff().abs() < _FLAT_STEP).float().mean())

    def unknown(self, count: int) -> Unknown:
        return Unknown((count, *self.units.shape), self.decode, self._compute_cost)

    def encode(self, images: Tensor) -> Tensor:
        return self._compute_amplitudes(images - self.prior.baseline) / self.units

    def decode(self, coordinates: Tensor) -> Tensor:
        planes = self.row_waves.T @ (coordinates * self.units) @ self.column_waves
        return self.prior.baseline + (self.colours @ planes.flatten(-2)).view_as(planes)

    def _compute_amplitudes(self, images: Tensor) -> Tensor:
        planes = (self.colours.T @ images.flatten(-2)).view_as(images)
        return self.row_waves @ planes @ self.column_waves.T

    def _compute_cost(self, coordinates: Tensor, images: Tensor) -> Tensor:
        """The negative log density."""
        gaussian = (1 - self.flatness) ** 2 / 2 * (coordinates / self.units).square()
        overshoot = _OVERSHOOT_COST * (images - images.clamp(0, 1)).square()
        edges = _EDGE_COST * self.flatness * self.prior.compute_total_variation(images)
        return (gaussian + overshoot).flatten(1).sum(1) + edges.sum(1)


class FeatureSpectrum:
    """Deviations from the auxiliary records' mean, with a Gaussian prior. A signal's are cosine
    waves along its steps. Records have the auxiliary records' median length."""

    def __init__(self, prior: Prior) -> None:
        self.mean, self.waves = prior.baseline, None
        if prior.form == "signal":
            waves = dct(np.eye(len(self.mean)), norm="ortho", axis=0)
            self.waves = torch.from_numpy(waves).to(self.mean)
        variances = self._compute_amplitudes(prior.examples).square().mean(0)
        self.units = (variances + _LEAST_VARIANCE) ** 0.25

    def unknown(self, count: int) -> Unknown:
        return Unknown((count, *self.units.shape), self.decode, self._compute_cost)

    def encode(self, records: Tensor) -> Tensor:
        return self._compute_amplitudes(records) / self.units

    def decode(self, coordinates: Tensor) -> Tensor:
        amplitudes = coordinates * self.units
        return self.mean + (amplitudes if self.waves is None else self.waves.T @ amplitudes)

    def _compute_amplitudes(self, records: Tensor) -> Tensor:
        return records - self.mean if self.waves is None else self.waves @ (records - self.mean)

    def _compute_cost(self, coordinates: Tensor, records: Tensor) -> Tensor:
        return (coordinates / self.units).square().flatten(1).sum(1) / 2


type Spectrum = ImageSpectrum | FeatureSpectrum


def build_spectrum(prior: Prior) -> Spectrum:
    return ImageSpectrum(prior) if prior.form == "pixels" else FeatureSpectrum(prior)
