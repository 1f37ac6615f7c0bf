"""The constant baseline that maximizes a mean score in decibels."""

import numpy as np


def decibel_centre(flat: np.ndarray) -> np.ndarray:
    """Minimize the mean log squared error to the rows of `flat`, by iterative reweighting."""
    centre = flat.mean(0)
    for _ in range(8):
        errors = np.square(flat - centre).mean(1)
        centre = np.average(flat, axis=0, weights=1 / (errors + 0.02 * errors.mean() + 1e-12))
    return centre
