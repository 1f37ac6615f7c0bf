"""What records of a modality tend to look like, learned from auxiliary data."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmm_audit import devices
from fedmm_audit.attacks.reconstruction.denoiser import Denoiser, train_denoiser
from fedmm_audit.data.centres import decibel_centre
from fedmm_audit.data.records import Modality, Records
from fedmm_audit.products import multiply_matrices
from fedmm_audit.protocols import ProgressCallback

_COMPONENTS = 48
_GAUSSIAN_EXAMPLES = 256
_HUE_COST = 5.0
"""How much dearer an edge in hue is than one in brightness."""
_CORNER = 0.03
"""Steps smaller than this share of the spread count as squares."""
_NEIGHBOUR_AXES = {"pixels": (-2, -1), "signal": (-2,)}


def usual_length(aux: Records, name: str) -> int:
    """Victims' lengths are secret, so searches use the median of auxiliary records."""
    return int(np.median(aux.present(name)[1]))


def pad_records(guesses: Tensor, modality: Modality) -> np.ndarray:
    result = np.zeros((len(guesses), *modality.shape), np.float32)
    result[:, : guesses.shape[1]] = guesses.nan_to_num().cpu().numpy()
    return result


def total_variation(records: Tensor, form: str) -> Tensor:
    """For each first index, the absolute differences between neighbours, per value."""
    sums = [records.diff(dim=axis).abs().flatten(1).sum(1) for axis in _NEIGHBOUR_AXES[form]]
    return torch.stack(sums).sum(0) / records[0].numel()


class Prior:
    """A low-rank Gaussian; for images and signals also total variation and a denoiser.

    It lies on the current device.
    """

    def __init__(
        self, modality: Modality, aux: Records, priors: Mapping[str, Tensor] | None = None
    ) -> None:
        self.form, self._prefix = modality.form, f"{modality.name}/"
        values = aux.present(modality.name)[0]
        steps = usual_length(aux, modality.name) if modality.has_steps else None
        self.examples = torch.from_numpy(values[:, :steps].copy()).to(devices.current())
        self.mean = self.examples.mean(0)
        self.spread = max(float((self.examples - self.mean).square().mean().sqrt()), 0.01)
        self._level = float(self.mean.mean())
        self._limits = (0, 1) if self.form == "pixels" else self.examples.aminmax()
        self.denoiser: Denoiser | None = None
        denoiser_state = {
            k.removeprefix(self._prefix): v
            for k, v in (priors or {}).items()
            if k.startswith(self._prefix)
        }
        if denoiser_state:
            self.denoiser = Denoiser(self._as_maps(self.mean[None]).shape[1:])
            self.denoiser.load_state_dict(denoiser_state)
            self.denoiser.requires_grad_(False).to(self.mean.device)

    @property
    def is_smooth(self) -> bool:
        return self.form in ("pixels", "signal")

    @cached_property
    def baseline(self) -> Tensor:
        centre = decibel_centre(self.examples.flatten(1).cpu().numpy())
        return torch.from_numpy(centre).to(self.mean).view_as(self.mean)

    def fit_denoiser(self, steps: int, report_progress: ProgressCallback) -> dict[str, Tensor]:
        """A denoiser's weights, for `priors`."""
        if not (steps and self.is_smooth):
            return {}
        denoiser = train_denoiser(self._as_maps(self.examples), steps, report_progress)
        return {self._prefix + k: v.cpu().contiguous() for k, v in denoiser.state_dict().items()}

    def compute_gaussian_gradient(self, guesses: Tensor) -> Tensor:
        """The gradient of the Gaussian's negative log density, per value."""
        explained, rest = self._gaussian
        centred = (guesses - self.mean).flatten(1)
        unexplained = centred - multiply_matrices(
            multiply_matrices(centred, explained.T), explained
        )
        return (unexplained / (rest * centred.shape[1])).view_as(guesses)

    def compute_total_variation(self, images: Tensor) -> Tensor:
        """Each image's total variation."""
        sizes = (
            self._compute_differences(images, axis)[1].sqrt() for axis in _NEIGHBOUR_AXES[self.form]
        )
        return torch.stack([size.flatten(-3).sum(-1) for size in sizes]).sum(0)

    def compute_tv_gradient(self, guesses: Tensor) -> Tensor:
        """The gradient of total variation, per value."""
        gradient = torch.zeros_like(guesses)
        for axis in _NEIGHBOUR_AXES.get(self.form, ()):
            weighted, squares = self._compute_differences(guesses, axis)
            difference_gradient = weighted * squares.rsqrt()
            gradient.narrow(axis, 1, difference_gradient.shape[axis]).add_(difference_gradient)
            gradient.narrow(axis, 0, difference_gradient.shape[axis]).sub_(difference_gradient)
        return gradient / (self.spread * guesses[0].numel())

    def _compute_differences(self, guesses: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The weighted differences between neighbours, and their squared sizes."""
        steps = guesses.diff(dim=axis) / self.spread
        if self.form != "pixels":
            return steps, steps.square() + _CORNER**2
        # An edge lies in all channels at once.
        weighted = torch.lerp(steps.mean(-3, keepdim=True), steps, _HUE_COST)
        return weighted, (steps * weighted).sum(-3, keepdim=True) + _CORNER**2

    def denoise(self, noisy: Tensor, deviation: float) -> Tensor:
        """`deviation` is in units of `spread`."""
        assert self.denoiser
        maps = self.denoiser(self._as_maps(noisy), noisy.new_tensor(deviation))
        return self._level + self.spread * (maps if self.form == "pixels" else maps.squeeze(2).mT)

    def clamp_to_range(self, guesses: Tensor) -> Tensor:
        return guesses.clamp_(*self._limits)

    def _as_maps(self, records: Tensor) -> Tensor:
        standard = (records - self._level) / self.spread
        return standard if self.form == "pixels" else standard.mT.unsqueeze(2)

    @cached_property
    def _gaussian(self) -> tuple[Tensor, float]:
        """The main directions, each scaled by its share of signal, and the variance left."""
        centred = (self.examples[:_GAUSSIAN_EXAMPLES] - self.mean).flatten(1)
        variances, mixtures = torch.linalg.eigh(
            multiply_matrices(centred, centred.T) / len(centred)
        )
        variances, mixtures = variances.flip(0).clamp(min=0), mixtures.flip(1)
        rank = min(_COMPONENTS, len(centred) // 4)
        rest = float(variances[rank:].sum() / centred.shape[1]) + 0.01 * self.spread**2
        directions = torch.nn.functional.normalize(mixtures[:, :rank].T @ centred, dim=1)
        return directions * (variances[:rank] / (variances[:rank] + rest)).sqrt()[:, None], rest
