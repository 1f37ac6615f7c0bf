"""A census of a training's uploads: how little each differs from its undefended counterpart."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

_AGREEMENT_RATIO = 8
_SIGNAL_RATIO = 100
_NOISE_RATIO = 4
_COHORT_RATIO = 4
_CHANCE_DEVIATIONS = 3
_NEGLIGIBLE_SIGNAL = 10
_NEGLIGIBLE_DISTORTION = 1e-4
_TINY = 1e-60


@dataclass(frozen=True)
class Census:
    """A row for each upload. Where there are columns, each is a tensor, or all the small ones."""

    rounds: np.ndarray
    clients: np.ndarray
    """The sender, or the smallest honest client in an aggregate."""
    cohort_sizes: np.ndarray
    signal_energy: np.ndarray
    """Of the undefended update."""
    error_energy: np.ndarray
    """Of the upload minus that update."""
    sign_agreement: np.ndarray
    """The entries that kept their sign, minus those that reversed it."""
    column_sizes: np.ndarray

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(*(arrays[field.name] for field in fields(cls)))

    def compute_exposure(self) -> dict[str, np.ndarray]:
        """Measures that rise as protection falls, each as (uploads, columns)."""
        signal, error = (
            energy.astype(np.float64) + _TINY for energy in (self.signal_energy, self.error_energy)
        )
        signal_share = signal / (signal + error)
        distortion = (error.sum(1) + _TINY) / (signal.sum(1) + _TINY)
        chance = _CHANCE_DEVIATIONS * np.sqrt(self.column_sizes)
        return {
            "agreement": np.abs(self.sign_agreement) + chance,
            "signal": self.column_sizes * signal_share + _NEGLIGIBLE_SIGNAL,
            "signal_share": signal_share,
            "precision": 1 / error,
            "relative_precision": signal.sum(1, keepdims=True) / error,
            "fidelity": 1 / (distortion[:, None] + _NEGLIGIBLE_DISTORTION),
            "cohort_share": 1 / self.cohort_sizes[:, None],
        }


def compute_reference(census: Census, attacked_groups: list[np.ndarray]) -> dict[str, np.ndarray]:
    """The median exposure, or that of the most exposed attacked group if it is lower.

    The median alone would miss a defense that works only in the attacked round.
    """
    groups = [group for group in attacked_groups if group.any()]
    reference = {}
    for name, values in census.compute_exposure().items():
        reference[name] = np.median(values, 0)
        if groups:
            attacked = np.max([np.median(values[group], 0) for group in groups], 0)
            reference[name] = np.minimum(reference[name], attacked)
    return reference


def compute_severity(
    census: Census, reference: dict[str, np.ndarray], under_sum: bool
) -> np.ndarray:
    """For each upload, a factor that reaches 1 where it is protected markedly less. Uploads
    without any protection all get the same."""
    ratios = {name: values / reference[name] for name, values in census.compute_exposure().items()}
    # Updates differ in size by themselves. Noise that is fixed, or follows the update's norm or
    # the tensor's, then leaves one of these three unchanged.
    less_noise = np.min([ratios[k] for k in ("precision", "relative_precision", "signal_share")], 0)
    # Rounding alone flips the signs of negligible entries, and protects nothing.
    is_distorted = reference["signal_share"] < 1 - _NEGLIGIBLE_DISTORTION
    severities = (
        ratios["agreement"] / _AGREEMENT_RATIO * is_distorted,
        ratios["signal"] / _SIGNAL_RATIO,
        ratios["fidelity"] / _SIGNAL_RATIO,
        less_noise / _NOISE_RATIO,
        ratios["cohort_share"] / _COHORT_RATIO * under_sum,
    )
    return np.concatenate(severities, axis=1).max(1)
