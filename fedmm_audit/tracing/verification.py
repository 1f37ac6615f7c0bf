"""Numerical checks that a description reproduces a module's activations."""

import torch
from torch import Tensor

from fedmm_audit.tracing.specs import InputScaling

_RELATIVE_TOLERANCE = 1e-4


def is_reproduced(expected: Tensor, observed: Tensor) -> bool:
    """False for activations that are all zero, which any description reproduces."""
    if expected.shape != observed.shape or not observed.any():
        return False
    return bool((expected - observed).abs().max() <= _RELATIVE_TOLERANCE * observed.abs().max())


def fit_input_scaling(records: Tensor, observed: Tensor, form: str) -> InputScaling | None:
    """The invertible scale and offset of each channel that turn `records` into `observed`."""
    if records.shape != observed.shape:
        return None
    axes = (0, 2, 3) if form == "pixels" else tuple(range(records.dim() - 1))
    inputs, outputs = records.double(), observed.double()
    centered = inputs - inputs.mean(axes, keepdim=True)
    scale = (centered * outputs).sum(axes, keepdim=True) / centered.square().sum(axes, keepdim=True)
    offset = (outputs - scale * inputs).mean(axes, keepdim=True)
    scaling = InputScaling(scale[0].float(), offset[0].float())
    return scaling if scale.all() and is_reproduced(scaling.apply(records), observed) else None


def locate_flattened_maps(maps: Tensor, observed: Tensor) -> Tensor | None:
    """The columns of `observed` that hold the flattened `maps`, which a module may have flattened
    with the channels first or last, and concatenated with other features."""
    expected, indices = maps.flatten(1), torch.arange(maps[0].numel())
    _, height, width, channels = maps.shape
    anchor = int(expected.var(0).argmax())
    distances = (observed - expected[:, anchor, None]).abs().amax(0)
    for order in (indices, indices.view(channels, height, width).permute(1, 2, 0).flatten()):
        columns = order + (int(distances.argmin()) - int(order[anchor]))
        is_inside = columns.min() >= 0 and columns.max() < observed.shape[1]
        if is_inside and is_reproduced(expected, observed[:, columns]):
            return columns
    return None
