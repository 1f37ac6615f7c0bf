"""Inverses for noise that fails its tests."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fedmm_audit.attacks.unknown.inverses import Inverse
from fedmm_audit.attacks.unknown.noise_tests import MIN_EIGENVALUE_SHARE
from fedmm_audit.layout import Layout

_MIN_REPEATS = 8
_MIN_SHARED_UPLOADS = 3
_MAX_SHARED_RESIDUAL = 0.1


def list_noise_inverses(layout: Layout, pure_noise: Tensor) -> Iterator[Inverse]:
    """`pure_noise` has the defense's outputs for an update of zeros, as rows."""
    yield partial(
        _remove_lattice, layout, [_find_lattice(v) for v in layout.split(pure_noise).values()]
    )
    ranks = [_estimate_rank(matrix) for matrix in layout.split(pure_noise[0]).values()]
    yield partial(_remove_low_rank, layout, ranks)


def estimate_shared_noise(uploads: list[Tensor]) -> Tensor | None:
    """Each entry's median, if the uploads differ far less from it than from zero."""
    if len(uploads) < _MIN_SHARED_UPLOADS:
        return None
    rows = torch.stack(uploads)
    median = rows.median(0).values
    residual = (rows - median).square().sum(1).median()
    return median if residual < _MAX_SHARED_RESIDUAL * median.square().sum() else None


def _find_lattice(samples: Tensor) -> tuple[float, float] | None:
    """A value and the step, if the samples take few values."""
    values = samples.unique()
    if not 1 < len(values) <= max(2, samples.numel() // _MIN_REPEATS):
        return None
    nearest = int(values.abs().argmin().clamp(max=len(values) - 2))
    return float(values[nearest]), float(values[nearest + 1] - values[nearest])


def _remove_lattice(
    layout: Layout, lattices: list[tuple[float, float] | None], sent: Tensor
) -> Tensor:
    # A small tensor has too few samples to show its lattice.
    shared = next(filter(None, lattices), None)
    parts = []
    for values, lattice in zip(sent.split(layout.sizes), lattices, strict=True):
        if removal := lattice or shared:
            offset, step = removal
            values = values - (offset + step * ((values - offset) / step).round())
        parts.append(values)
    return torch.cat(parts)


def _estimate_rank(noise: Tensor) -> int:
    """0 unless it is a matrix of at most half the full rank."""
    if noise.dim() < 2:
        return 0
    energies = torch.linalg.svdvals(noise.flatten(1)).square()
    rank = int((energies > MIN_EIGENVALUE_SHARE**2 * energies.mean()).sum())
    return rank if 2 * rank <= len(energies) else 0


def _remove_low_rank(layout: Layout, ranks: list[int], sent: Tensor) -> Tensor:
    parts = []
    for values, rank in zip(layout.split(sent).values(), ranks, strict=True):
        if rank:
            left, strengths, right = torch.linalg.svd(values.flatten(1).double(), False)
            values = (left[:, rank:] * strengths[rank:] @ right[rank:]).float()
        parts.append(values.flatten())
    return torch.cat(parts)
