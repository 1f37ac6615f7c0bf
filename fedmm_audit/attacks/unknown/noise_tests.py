"""Goodness-of-fit tests of a defense's noise. The attacks assume independent entries, one scale
for each tensor, and a smooth distribution; noise of any other kind may be removable."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedmm_audit.layout import Layout
from fedmm_audit.limitations import Cause, Limitation, Limitations, limit_if

_MIN_TENSOR_SIZE = 256
_MAX_SAMPLE_COUNT = 2**13
_MAX_MATRIX_SIDE = 1024
_CROPPED_SIDE = 256
_QUIET_VARIANCE_SHARE = 1e-4
_CHANCE_DEVIATIONS = 7
_TOLERATED_CORRELATION = 0.02
_TIE_WIDTH = 1e-6
_MAX_TIE_SHARE = 0.03
_MIN_SPACING = 0.5
"""The median gap between sorted samples, times their count, in standard deviations. It is about 2
for Gaussian, Laplace and uniform noise."""
MIN_EIGENVALUE_SHARE = 0.01


def find_quiet_entries(layout: Layout, outputs: Tensor) -> Tensor:
    """The entries that vary far less than their tensor does, over outputs as rows."""
    variances = layout.split(outputs.var(0)).values()
    return torch.cat([(v < _QUIET_VARIANCE_SHARE * v.mean()).flatten() for v in variances])


def check_noise(layout: Layout, outputs: Tensor, pure_noise: Tensor) -> Limitations:
    """`outputs` has at least eight rows for one update, and `pure_noise` rows without it."""
    differences = outputs[::2] - outputs[1::2]
    quiet = layout.split(find_quiet_entries(layout, outputs))
    limitations: list[Limitation] = []
    for name, samples in layout.split(differences).items():
        if not samples.any():
            continue
        limitations += limit_if(
            quiet[name].sum() > 1 + 1e-4 * quiet[name].numel(), Cause.NOISE_SCALE, name
        )
        if samples[0].numel() >= _MIN_TENSOR_SIZE:
            vectors = (samples[0].flatten(), *pure_noise[:, layout.slices[name]])
            limitations += limit_if(_has_uneven_scale(samples), Cause.NOISE_SCALE, name)
            limitations += limit_if(any(map(_is_concentrated, vectors)), Cause.NOISE_SHAPE, name)
            limitations += limit_if(any(_find_rank_defects(samples)), Cause.NOISE_RANK, name)
    is_correlated = _has_autocorrelation(differences[0]) or are_rows_correlated(differences)
    limitations += limit_if(is_correlated, Cause.NOISE_RANK)
    # One tensor is enough to name each cause.
    return tuple({item.cause: item for item in reversed(limitations)}.values())[::-1]


def are_rows_correlated(rows: Tensor) -> bool:
    """By their signs, so that each entry's scale does not matter."""
    signs = rows.sign()
    products = (signs @ signs.T)[*torch.triu_indices(len(rows), len(rows), 1)]
    chance = float(signs.any(0).sum()) ** 0.5
    is_shared = products.mean().abs() > _CHANCE_DEVIATIONS * chance / len(products) ** 0.5
    return bool(is_shared or products.abs().max() > _CHANCE_DEVIATIONS * chance)


def _has_uneven_scale(samples: Tensor) -> bool:
    """Whether entries that are large in some draws are large in the others too."""
    first, second = (half.square().sum(0).flatten() for half in samples.chunk(2))
    agreement = ((first - first.median()).sign() * (second - second.median()).sign()).mean()
    return bool(agreement > _TOLERATED_CORRELATION + _CHANCE_DEVIATIONS / len(first) ** 0.5)


def _is_concentrated(values: Tensor) -> bool:
    """A lattice, a repeated block, a spike at zero or very heavy tails."""
    generator = torch.Generator().manual_seed(0)
    values = values[torch.randperm(len(values), generator=generator)[:_MAX_SAMPLE_COUNT]].double()
    if not (deviation := values.std()):
        return False
    gaps = values.sort().values.diff() / deviation
    has_ties = (gaps < _TIE_WIDTH).double().mean() > _MAX_TIE_SHARE
    return bool(has_ties or gaps.median() * len(values) < _MIN_SPACING)


def _find_rank_defects(samples: Tensor) -> Iterator[bool]:
    """For a matrix: whether one draw has low rank, and whether all avoid some row or column mix."""
    if samples.dim() < 3:
        return
    matrices = samples.flatten(2).double()
    energies = torch.linalg.svdvals(matrices[0, :_CROPPED_SIDE, :_CROPPED_SIDE]).square()
    yield len(energies) >= 8 and bool(energies.median() < MIN_EIGENVALUE_SHARE * energies.mean())
    for stack in (matrices, matrices.mT):
        vectors = stack.flatten(0, 1)
        if vectors.shape[1] <= _MAX_MATRIX_SIDE and len(vectors) >= 2 * vectors.shape[1] + 16:
            energies = torch.linalg.eigvalsh(vectors.T @ vectors)
            yield bool(energies[0] < MIN_EIGENVALUE_SHARE * energies.mean())


def _has_autocorrelation(noise: Tensor) -> bool:
    """At any lag, as smoothing, tiling, or reseeding for each tensor causes."""
    signs = noise.sign()
    size, count = 1 << (2 * len(signs)).bit_length(), float(signs.abs().sum())
    sums = torch.fft.irfft(torch.fft.rfft(signs, size).abs().square(), size)[1:]
    return bool(sums.abs().max() > _CHANCE_DEVIATIONS * count**0.5 + 1)
