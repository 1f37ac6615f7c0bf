"""What a gradient gives away without any search: the words of a text."""

import numpy as np
import torch
from scipy.special import chdtri

from fedmm_audit.attacks.reconstruction.evidence import Bounds

# The chance that noise alone makes some absent word look present.
_FALSE_WORD_CHANCE = 0.2


def words_present(table: Bounds, padding_id: int = 0) -> np.ndarray:
    """The rows of an embedding table that have a gradient, strongest first."""
    rows, width = table.low.shape
    squares = table.certain.double().square()
    energy = squares.sum(1)
    noise = table.deviation.double().square().mean(1)
    # Noise need not be Gaussian: rounding leaves a few large entries, so one alone proves nothing.
    support = torch.where(noise > 0, energy - squares.amax(1), energy) if width > 1 else energy
    is_detected = support > noise * chdtri(max(1, width - 1), _FALSE_WORD_CHANCE / rows)
    is_detected[padding_id] = False
    order = energy.argsort(descending=True, stable=True)
    return order[is_detected[order]].numpy()
